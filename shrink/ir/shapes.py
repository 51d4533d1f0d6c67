"""A workload's flat graph with the shapes that its tensors really have."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api
from shrink.ir.targets import batch_specs
from shrink.ir.workload import Workload
from shrink.runtime.analysis.coupling import EACH_ROW
from shrink.runtime.analysis.graph import CallGraph, Graph
from shrink.runtime.analysis.objective import Objective, analyze_loss
from shrink.runtime.analysis.tracing import Trace, UntraceableError, prove
from shrink.runtime.model import overrides
from shrink.runtime.plan import Plan
from shrink.runtime.scheduling.executor import Executor
from shrink.runtime.snapshot import Snapshot


@dataclass(frozen=True)
class ValueSpec:
    shape: tuple[int, ...]
    dtype: str
    mask_shape: tuple[int, ...] | None

    @property
    def bytes(self) -> int:
        return int(tf.TensorShape(self.shape).num_elements() * tf.as_dtype(self.dtype).size)


class ShapeInfo:
    def __init__(self, workload: Workload, compiled: keras.Model) -> None:
        self._workload, self._compiled = workload, compiled
        self._x, *self._rest = keras.utils.unpack_x_y_sample_weight(batch_specs(workload))
        is_whole = workload.wraps_call and workload.own_step is None
        graph = CallGraph(compiled, self._x, True) if is_whole else Graph(workload.model)
        self.executor = Executor(graph, Plan(), workload.batch_size)
        self.graph, self.nodes = graph, graph.nodes
        # Of `specs`. One row could not be told from an axis that is broadcast.
        self.rows = workload.model.inputs[0].shape[0] or max(workload.batch_size, 2)
        self.specs = self._trace_specs()

    @functools.cached_property
    def objective(self) -> Objective:
        batch = (keras.tree.flatten(self._x), *self._rest)
        effects = list(map(self.executor.effects, self.nodes))
        rows = self._workload.batch_size
        return analyze_loss(self._compiled, self.graph, batch, True, effects, rows=rows)

    def predicts_each_row_alone(self) -> bool:
        model = self._workload.subject
        if not (self._workload.wraps_call or overrides(model, "predict_step")):
            return all(self.executor.traits(node, False).independent for node in self.nodes)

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

    def _trace_specs(self) -> dict[int, ValueSpec]:
        specs: dict[int, ValueSpec] = {}

        def note(value_ids: Any, values: dict[int, Any]) -> None:
            for value_id in value_ids:
                tensor, mask = values[value_id], keras_api.mask_of(values[value_id])
                mask_shape = None if mask is None else self._known(mask.shape)
                specs[value_id] = ValueSpec(
                    self._known(tensor.shape), tensor.dtype.name, mask_shape
                )

        def forward(inputs: list[tf.Tensor]) -> None:
            values = dict(zip(self.graph.inputs, inputs, strict=True))
            note(self.graph.inputs, values)
            with Snapshot(v for node in self.nodes for v in node.variables).scope():
                for node in self.nodes:
                    node.run(values, True)
                    note(node.outputs, values)

        shapes = zip(self._workload.input_shapes, self._workload.model.inputs, strict=True)
        inputs = [tf.TensorSpec((self.rows, *shape), tensor.dtype) for shape, tensor in shapes]
        with warnings.catch_warnings(action="ignore"), keras_api.cudnn(False, self._workload.model):
            tf.function(forward, autograph=False).get_concrete_function(inputs)
        return specs

    def _known(self, shape: tf.TensorShape) -> tuple[int, ...]:
        """A size that depends on the data only blurs the ranking of schedules."""
        sizes = shape.as_list() if shape.rank is not None else []
        return tuple(size or (1 if axis else self.rows) for axis, size in enumerate(sizes))
