"""Shape inference: the shapes that a model's tensors really have, and those of its batches.

Keras leaves a size free wherever an input's is, and takes a layer's word for the rest. So shapes
are inferred by tracing the graph's nodes on inputs of the planned size. Nothing is run.
"""

import functools
import warnings
import weakref
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api
from shrink.ir.opened import OpenedGraph, open_model, open_step
from shrink.ir.reach import FEWEST_ROWS, batch_shapes, input_specs
from shrink.ir.workload import Shape, Workload
from shrink.runtime.analysis.coupling import EACH_ROW
from shrink.runtime.analysis.graph import CallGraph, Graph, pack_outputs
from shrink.runtime.analysis.objective import Objective, analyze_loss
from shrink.runtime.analysis.tracing import Trace, UntraceableError, prove
from shrink.runtime.capture.opening import avoiding_cudnn, signature_of
from shrink.runtime.capture.recording import Signature, with_masks
from shrink.runtime.model import overrides
from shrink.runtime.plan import Plan
from shrink.runtime.scheduling.executor import Executor
from shrink.runtime.snapshot import Snapshot

PartialShape = tuple[int | None, ...]  # None is a size that depends on the data
# By value id: a tensor's shape, its dtype, and its mask's shape.
_Inferred = dict[int, tuple[PartialShape, str, PartialShape | None]]
_known: MutableMapping[keras.Model, dict[Any, _Inferred]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class ValueSpec:
    """One tensor, batch axis included, and the shape of its Keras mask if it has one."""

    shape: tuple[int, ...]
    dtype: str
    mask_shape: tuple[int, ...] | None

    @property
    def bytes(self) -> int:
        return int(tf.TensorShape(self.shape).num_elements() * tf.as_dtype(self.dtype).size)


class ShapeInfo:
    """What a pass may know about a workload's graph. Passes share it, so they only read it.

    Attributes:
        graph: The model as a flat list of calls. Custom blocks and subclasses are opened. For a
            model with its own step, these are the calls of the sub-models that the step uses.
        nodes: Those calls, in order. A block names a span of them by position.
        specs: The `ValueSpec` of each tensor in training, by value id, so that
            `specs[node.outputs[0]]` describes a node's result. A size that depends on the data
            counts as 1, or as `rows` on the first axis.
        rows: The batch size in `specs`: the model's fixed one, or the workload's but at least 2.
        executor: Proves what may be done to a node, with `effects`, `traits` and `local`.
        whole: Likewise for the model's graph with its blocks unopened, for facts about all of it.
    """

    def __init__(self, workload: Workload, compiled: keras.Model) -> None:
        self._workload, self._compiled = workload, compiled
        self._x, *self._rest = keras.utils.unpack_x_y_sample_weight(batch_specs(workload))
        shapes = batch_shapes(workload)
        self.rows = shapes[0][0]
        is_called = workload.wraps_call and workload.own_step is None
        whole = CallGraph(compiled, ((self._x,), {}), True) if is_called else Graph(workload.model)
        if workload.own_step is None:
            opened = open_model(whole, input_specs(workload.model, shapes))
        else:
            opened = open_step(compiled, whole, batch_specs(workload))
        self.graph, self.calls, self.refusals = opened.graph, opened.calls, opened.refusals
        self.nodes, self.watched = self.graph.nodes, opened.watched
        self.executor = self.whole = Executor(whole, Plan(), workload.batch_size)
        if self.graph is not whole:
            self.executor = Executor(self.graph, Plan(), workload.batch_size)
        if opened.inputs:
            found = _per_batch(_traced(self.graph, opened.inputs, True), opened, self.rows)
        else:  # afresh, since the user may have changed a layer's dtype or masking since a plan
            found = _infer(workload.model, self.graph, shapes, training=True, afresh=True)

        def filled(shape: PartialShape) -> Shape:  # a guess only blurs the ranking of schedules
            return tuple(size or (1 if axis else self.rows) for axis, size in enumerate(shape))

        self.specs = {
            value_id: ValueSpec(filled(shape), dtype, None if mask is None else filled(mask))
            for value_id, (shape, dtype, mask) in found.items()
        }

    @functools.cached_property
    def objective(self) -> Objective:
        """Whether, and how, the loss and metrics add up over micro-batches."""
        batch = (keras.tree.flatten(self._x), *self._rest)
        effects = list(map(self.whole.effects, self.whole.graph.nodes))
        rows = self._workload.batch_size
        return analyze_loss(self._compiled, self.whole.graph, batch, True, effects, rows=rows)

    def predicts_each_row_alone(self) -> bool:
        """Whether `predict` is proved to give the same results on a batch that is split."""
        model = self._workload.subject
        if not (self._workload.wraps_call or overrides(model, "predict_step")):
            return all(self.whole.traits(n, False).independent for n in self.whole.graph.nodes)

        def trace(rows: int) -> Trace:
            x = keras.tree.map_structure(
                lambda spec: tf.TensorSpec((rows, *spec.shape[1:]), spec.dtype), self._x
            )
            return Trace(lambda x: keras.tree.flatten(model.predict_step((x,))), x)

        try:
            with keras_api.cudnn(False, model):
                proof = prove(trace, self._workload.batch_size)
        except UntraceableError:  # `predict` then takes its batches whole
            return False
        return not proof.why_stateful and all(value == EACH_ROW for value in proof.results)


def sample_shapes(graph: Graph, workload: Workload) -> list[PartialShape]:
    """The shape of each tensor of the workload's `graph` for a batch of one, by value id."""
    shapes = [tensor.shape for tensor in graph.tensors]
    if any(None in shapes[value_id][1:] for value_id in graph.inputs):
        found = _infer(workload.model, graph, batch_shapes(workload), training=True)
        shapes = [found[value_id][0] for value_id in range(len(shapes))]
    return [(1, *shape[1:]) for shape in shapes]


def output_shapes(model: keras.Model, input_shapes: Sequence[Shape]) -> list[Shape]:
    """One sample's shape for each output. A size that depends on the data counts as 1."""
    shapes = [tensor.shape for tensor in model.outputs]
    if any(None in shape[1:] for shape in shapes):
        # Nested models stay whole, so that they raise a ValueError for a size that they refuse.
        graph = Graph(model, [layer.name for layer in model.layers])
        pairs = zip(model.inputs, input_shapes, strict=True)
        batch = [(tensor.shape[0] or FEWEST_ROWS, *shape) for tensor, shape in pairs]
        found = _infer(model, graph, batch, training=None)
        shapes = [found[value_id][0] for value_id in graph.outputs]
    return [tuple(size or 1 for size in shape[1:]) for shape in shapes]


def _infer(
    model: keras.Model,
    graph: Graph,
    shapes: Sequence[Shape],
    *,
    training: bool | None,
    afresh: bool = False,
) -> _Inferred:
    """Trace on inputs of these `shapes`. It is cached, as passes ask for each alternative."""
    known = _known.setdefault(model, {})
    key = (*shapes, training, *(id(node.operation) for node in graph.nodes))  # layers may be added
    if afresh or key not in known:
        known[key] = _traced(graph, signature_of(input_specs(model, shapes)), training)
    return known[key]


def _per_batch(found: _Inferred, opened: OpenedGraph, rows: int) -> _Inferred:
    """A step may join two batches for a call, or take part of one. Each counts as `rows`."""
    scaled: _Inferred = {}
    for value_id, (shape, dtype, mask) in found.items():
        has_rows = shape[:1] == (opened.rows[value_id],)
        lead = (rows,) if has_rows else shape[:1]
        scaled[value_id] = (*lead, *shape[1:]), dtype, mask and (*lead, *mask[1:])
    return scaled


def _traced(graph: Graph, signature: Signature, training: bool | None) -> _Inferred:
    found: _Inferred = {}

    def shape_of(tensor: tf.Tensor) -> PartialShape:
        return () if tensor.shape.rank is None else tuple(tensor.shape)

    def note(value_ids: Sequence[int], values: dict[int, Any]) -> None:
        for value_id in value_ids:  # at once, since a later layer may strip the mask
            tensor, mask = values[value_id], keras_api.mask_of(values[value_id])
            mask_shape = None if mask is None else shape_of(mask)
            found[value_id] = shape_of(tensor), tensor.dtype.name, mask_shape

    def forward(inputs: Any) -> None:
        values = dict(zip(graph.inputs, with_masks(inputs), strict=True))
        note(graph.inputs, values)
        with Snapshot(v for node in graph.nodes for v in node.variables).scope():
            for node in graph.nodes:
                node.run(values, training)
                note(node.outputs, values)

    with warnings.catch_warnings(action="ignore"), avoiding_cudnn(graph):
        tf.function(forward, autograph=False).get_concrete_function(list(signature))
    return found


def batch_specs(workload: Workload) -> Any:
    """One batch as TensorSpecs, in the structure in which `fit` hands it to a step."""

    def spec(shape: Any, dtype: str) -> tf.TensorSpec:
        return tf.TensorSpec((workload.batch_size, *shape), dtype)

    if workload.step_data is not None:
        return keras.tree.map_structure(lambda c: c and spec(c.shape, c.dtype), workload.step_data)
    pairs = zip(workload.input_shapes, workload.model.inputs, strict=True)
    targets, weights = (
        [each and spec(*each) for each in specs or ()]
        for specs in (workload.target_specs, workload.weight_specs)
    )
    return pack_batch(workload, [spec(shape, t.dtype) for shape, t in pairs], targets, weights)


def pack_batch(workload: Workload, inputs: list[Any], targets: Any, weights: Any) -> Any:
    """Put flat lists of inputs, targets and sample weights into that structure."""
    graph: Any = keras_api.functional(workload.model)

    def as_outputs(values: Any) -> Any:
        return pack_outputs(graph, values) if len(values) == len(graph.outputs) else tuple(values)

    x, y, weight = keras.tree.pack_sequence_as(graph.input, inputs), None, None
    if targets:
        y = as_outputs(targets)
    if targets and weights:
        weight = weights[0] if len(weights) == 1 else as_outputs(weights)
    return keras.utils.pack_x_y_sample_weight(*keras.tree.lists_to_tuples((x, y, weight)))
