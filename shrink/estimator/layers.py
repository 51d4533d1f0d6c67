"""What each node of a graph costs, for the planner's solver."""

import json
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from shrink.estimator.costs.ops import op_scratch
from shrink.estimator.profiles import Profile
from shrink.estimator.simulate import split_step
from shrink.estimator.tracer import trace_for
from shrink.internals import keras_api
from shrink.ir.shapes import ShapeInfo, ValueSpec
from shrink.pass_api.costs import Chain, LayerProfile, NodeCost
from shrink.runtime.analysis.graph import Node, ValueRef
from shrink.runtime.analysis.stock import has_stock_activations, is_stock
from shrink.runtime.analysis.traits import takes_batch_statistics
from shrink.runtime.capture.instructions import Fragment
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.scheduling import convolution
from shrink.runtime.snapshot import Snapshot, gradients_of

# TensorFlow's executor makes each term of an update whole, where XLA fuses them.
_UPDATE_COPIES = {False: 3.0, True: 1.0}
# By whether the times are an A100's, on which launches are a far larger share of a small step.
_SLOWEST = {False: 100, True: 500}


@dataclass(frozen=True)
class KernelScratch:
    """What TensorFlow's kernels for one node take while they run."""

    per_row: float = 0
    unfolded: float = 0  # the CPU's convolution gradients unfold a sample, whatever the batch size

    def __call__(self, rows: float, share: float) -> float:
        sample = self.unfolded * share
        # The kernel's gradient fills a working set with samples, and the input's takes one.
        of_kernel = sample and sample * math.ceil(convolution.WORKING_SET / sample)
        return rows * share * self.per_row + of_kernel + sample


class LayerProfiler:
    """Traces each distinct layer once, also across the versions of a model."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._known: dict[Any, NodeCost] = {}  # `saved` holds positions among a node's values

    def profile(self, info: ShapeInfo, batch_size: int, resident_bytes: int) -> LayerProfile:
        differentiable = set(info.watched)
        for node in info.nodes:
            if _weights(node) or not differentiable.isdisjoint(node.inputs):
                floats = (v for v in node.outputs if tf.as_dtype(info.specs[v].dtype).is_floating)
                differentiable.update(floats)
        low, high = (self._chain(info, n, differentiable) for n in (1, max(info.rows, 2)))
        profile = self._profile
        return LayerProfile(
            low,
            high,
            batch_size,
            resident_bytes,
            _UPDATE_COPIES[profile.xla],
            profile.iteration_overhead_seconds + 10 * profile.op_overhead_seconds,
            profile.bytes_per_second,
            _SLOWEST[profile.xla and profile.device == "gpu"],
        )

    def _chain(self, info: ShapeInfo, rows: int, differentiable: set[int]) -> Chain:
        tensors = info.graph.tensors
        is_free = all(tensors[value_id].shape[:1] == (None,) for value_id in info.graph.inputs)

        def resized(shape: tuple[int, ...], value_id: int) -> tuple[int, ...]:
            is_shared = is_free and tensors[value_id].shape[:1] != (None,)  # as a table is
            by_row = shape and shape[0] % info.rows == 0 and not is_shared
            return (shape[0] // info.rows * rows, *shape[1:]) if by_row else shape

        specs = {
            value_id: ValueSpec(
                resized(spec.shape, value_id),
                spec.dtype,
                spec.mask_shape and resized(spec.mask_shape, value_id),
            )
            for value_id, spec in info.specs.items()
        }
        costs = [self._cost(node, specs, differentiable) for node in info.nodes]
        sizes = {made: float(specs[made].bytes) for node in info.nodes for made in node.outputs}
        return Chain(costs, sizes, frozenset(differentiable), frozenset(info.graph.outputs), rows)

    def _cost(self, node: Node, specs: dict[int, ValueSpec], differentiable: set[int]) -> NodeCost:
        inputs = tuple(dict.fromkeys(node.inputs))
        value_ids = (*inputs, *node.outputs)
        shapes = tuple((specs[value_id], value_id in differentiable) for value_id in value_ids)
        key = (_identity(node, inputs), shapes)
        if key not in self._known:
            try:
                self._known[key] = self._measure(node, specs, differentiable)
            except (ValueError, tf.errors.InvalidArgumentError):  # it takes one batch size only
                everything = tuple(range(len(value_ids)))
                self._known[key] = NodeCost((), (), everything, scratch=KernelScratch())
        return replace(
            self._known[key],
            inputs=inputs,
            outputs=node.outputs,
            saved=tuple(value_ids[position] for position in self._known[key].saved),
            weight_gradients=sum(map(variable_bytes, _weights(node))),
            output_bytes=sum(specs[value_id].bytes for value_id in node.outputs),
            normalizes=takes_batch_statistics(node, True),
        )

    def _measure(
        self, node: Node, specs: dict[int, ValueSpec], differentiable: set[int]
    ) -> NodeCost:
        inputs, boundary = tuple(dict.fromkeys(node.inputs)), 0

        def step(tensors: list[Any], incoming: list[Any], masks: list[Any]) -> list[Any]:
            nonlocal boundary
            values, snapshot = dict(zip(inputs, tensors, strict=True)), Snapshot(node.variables)
            sources = [values[value_id] for value_id in inputs if value_id in differentiable]
            sources += [snapshot.values[id(weight)] for weight in _weights(node)]
            for tensor, mask in zip(tensors, masks, strict=True):
                keras_api.set_mask(tensor, mask)
            with tf.GradientTape(watch_accessed_variables=False) as tape, snapshot.scope():
                tape.watch(sources)
                node.run(values, True)
                outputs = [tf.identity(values[value_id]) for value_id in node.outputs]
            boundary = len(tf.compat.v1.get_default_graph().get_operations())
            seeds = zip(outputs, incoming, strict=True)
            found = gradients_of(tape, seeds, sources) if sources else []
            return outputs + [getattr(g, "values", g) for g in found if g is not None]

        def spec(value_id: int) -> tf.TensorSpec:
            return tf.TensorSpec(specs[value_id].shape, specs[value_id].dtype)

        masks = [specs[value_id].mask_shape for value_id in inputs]
        with (
            warnings.catch_warnings(action="ignore"),
            keras_api.cudnn(self._profile.device == "gpu", node.operation),
        ):
            function = trace_for(
                self._profile,
                step,
                [spec(value_id) for value_id in inputs],
                [spec(output) if output in differentiable else None for output in node.outputs],
                [shape and tf.TensorSpec(shape, tf.bool) for shape in masks],
            )
        memory = split_step(function, boundary, self._profile)
        ops = (
            [] if self._profile.xla else function.graph.get_operations()
        )  # XLA has its own kernels
        scratches = [op_scratch(op, self._profile) for op in ops]
        fixed = [s.cap_bytes for s in scratches if s.cap_bytes == s.per_sample_bytes > 0]
        growing = [s.per_sample_bytes for s in scratches if s.cap_bytes != s.per_sample_bytes]
        saved = [position for position in memory.needed_arguments if position < len(inputs)]
        saved += [len(inputs) + i for i in memory.needed_results if i < len(node.outputs)]
        return NodeCost(
            (),
            (),
            tuple(saved),
            residuals=memory.saved_bytes,
            forward_work=memory.forward_transient_bytes,
            backward_work=memory.backward_transient_bytes,
            forward_seconds=memory.forward_seconds,
            backward_seconds=memory.backward_seconds,
            # In a composite layer, the kernels that unfold most; of those, the input's gradient.
            scratch=KernelScratch(max(growing, default=0), min(sorted(fixed)[-2:], default=0)),
        )


def _weights(node: Node) -> list[keras.Variable]:
    return list(getattr(node.operation, "trainable_weights", ()))


def _identity(node: Node, inputs: tuple[int, ...]) -> Any:
    """Equal for calls that trace alike."""
    arguments = keras.tree.map_structure(
        lambda item: f"#{inputs.index(item.index)}" if isinstance(item, ValueRef) else item,
        node.arguments,
    )
    layers = keras_api.all_layers(node.operation)
    what: Any = node.operation
    is_alone = len(layers) == 1 or type(what) is keras.layers.MultiHeadAttention
    is_theirs = isinstance(what, keras.layers.Lambda) or not has_stock_activations(what)
    if isinstance(what, Fragment):
        what = what.key
    elif is_alone and is_stock(what) and not is_theirs:
        settings = {key: value for key, value in what.get_config().items() if key != "name"}
        what = (type(what), json.dumps(settings, default=repr))
    return what, repr(arguments), node.fixed_training
