"""lean-activations: under XLA, keep less for the backward pass, and compute less a second time.

It goes with every schedule, and may be one alone. runtime/residuals has the algebra.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from shrink.estimator.step import profile_of
from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api import Block, Declined, Rewrite, ScheduleOptions, SchedulePass
from shrink.pass_api.costs import NodeCost
from shrink.runtime.analysis.graph import Node
from shrink.runtime.analysis.stock import CONVOLUTIONS, is_plain, is_stock
from shrink.runtime.capture.instructions import Fragment
from shrink.runtime.plan import Schedule
from shrink.runtime.residuals.pooling import MOST_TAPS
from shrink.runtime.residuals.softmax import is_long
from shrink.runtime.scheduling.lean_graph import (
    MAX_POOLINGS,
    NORMALIZATIONS,
    PRODUCTS,
    LeanGraph,
    is_product,
)

_PHRASES = {
    "relu": "keeps only the result or the sign of each ReLU",
    "pool": "keeps an index for each max pooling",
    "norm": "takes each normalization's statistics once",
    "softmax": "takes a chunked softmax's sums once",
    "product": "lets segments keep their products",
}


class LeanActivations(SchedulePass):
    name = "lean-activations"

    def propose(self, workload: Workload, shapes: ShapeInfo) -> ScheduleOptions | Declined:
        profile = profile_of(workload)
        if not profile.xla:
            return Declined("it needs XLA, which fuses its many small operations")
        kinds = {node: kind for node in shapes.nodes if (kind := _kind(node))}
        for node in [node for node, kind in kinds.items() if kind == "softmax"]:
            specs = (shapes.specs[value_id] for value_id in (*node.inputs, *node.outputs))
            if not any(is_long(size) for spec in specs for size in spec.shape[1:]):
                del kinds[node]
        if not kinds:
            return Declined(
                "the model has no ReLU, max pooling, normalization, long attention or linear layer"
            )
        return _Lean(shapes, kinds, profile.bytes_per_second)


class _Lean(ScheduleOptions):
    def __init__(self, shapes: ShapeInfo, kinds: dict[Node, str], bytes_per_second: float) -> None:
        self._shapes, self._kinds, self._bytes_per_second = shapes, kinds, bytes_per_second
        self._graph, self.constant_fields = LeanGraph(shapes.graph), {"lean_activations": True}
        self.stands_alone = not {"relu", "pool"}.isdisjoint(kinds.values())

    def fields_for(self, schedule: Schedule) -> Mapping[str, object]:
        return self.constant_fields if self._used(schedule) else {}

    def _used(self, schedule: Schedule) -> dict[Node, str]:
        blocks = list(_nested(schedule.blocks))
        idle = {
            "softmax": all(block.kind != "chunk" for block in blocks),
            "product": not any(block.keeps_products for block in blocks),
        }
        return {node: kind for node, kind in self._kinds.items() if not idle.get(kind)}

    def node_cost(self, index: int, cost: NodeCost) -> NodeCost:
        node = self._shapes.nodes[index]
        kind = self._kinds.get(node)
        if len(getattr(node.operation, "instructions", ())) > 1:
            return cost  # what it keeps may be for its other operations
        if kind == "relu" and cost.backward_seconds:
            cost = self._relu_cost(node, cost)
        elif kind == "pool" and cost.backward_seconds:
            cost = self._pool_cost(node, cost)
        elif kind == "norm":  # one pass for both moments
            cost = dataclasses.replace(cost, forward_seconds=cost.forward_seconds * 3 / 4)
        return dataclasses.replace(cost, is_product=kind == "product")

    def _relu_cost(self, node: Node, cost: NodeCost) -> NodeCost:
        form, layer = self._graph.relu_form(node.outputs[0]), node.operation
        one_pass = cost.output_bytes / self._bytes_per_second
        is_fused = form != "mask" and type(layer) in PRODUCTS  # into cuDNN's or cuBLAS's kernel
        forward = max(
            cost.forward_seconds - 2 * one_pass * is_fused, min(one_pass, cost.forward_seconds)
        )
        inputs = tuple(v for v in cost.saved if v in cost.inputs and node.variables)
        return dataclasses.replace(
            cost,
            saved=(*inputs, *(cost.outputs if form == "result" else ())),
            residuals=self._one_byte_each(node, cost) if form == "mask" else 0,
            forward_seconds=forward,
            backward_seconds=max(
                cost.backward_seconds - (2 * one_pass if form == "index" else 0), 0
            ),
            outlasts_block=True,
        )

    def _pool_cost(self, node: Node, cost: NodeCost) -> NodeCost:
        given, made = (self._shapes.specs[ids[0]].bytes for ids in (node.inputs, node.outputs))
        index = self._one_byte_each(node, cost)
        seconds = (cost.output_bytes * (1 + given / made) + index) / self._bytes_per_second
        return dataclasses.replace(
            cost,
            saved=(),
            residuals=index,
            backward_work=0,
            backward_seconds=seconds,
            outlasts_block=True,
        )

    def _one_byte_each(self, node: Node, cost: NodeCost) -> float:
        return cost.output_bytes / int(tf.as_dtype(self._shapes.specs[node.outputs[0]].dtype).size)

    def describe(self, schedule: Schedule, blocks: Sequence[Block]) -> Rewrite:
        used = self._used(schedule)
        parts = [phrase for kind, phrase in _PHRASES.items() if kind in used.values()]
        text, names = "; ".join(parts), tuple(node.name for node in used)
        return Rewrite(LeanActivations.name, "exact", names, f"{text[0].upper()}{text[1:]}.")


def _nested(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        yield block
        yield from _nested(block.inner)


def _kind(node: Node) -> str | None:
    layer = node.operation
    if isinstance(layer, Fragment):
        names = [instruction.name for instruction in layer.instructions]
        return "relu" if names[-1:] == ["Relu"] else "softmax" if "Softmax" in names else None
    if type(layer) in NORMALIZATIONS:
        return "norm"
    if isinstance(layer, keras.layers.MultiHeadAttention | keras.layers.Softmax):
        return "softmax"
    if not isinstance(layer, keras.Layer):  # as `keras.ops.relu` makes
        return "relu" if type(layer).__name__ == "Relu" and is_stock(layer) else None
    if not is_plain(layer):
        return None
    if is_product(node):
        return "product"
    if type(layer) in MAX_POOLINGS:
        return "pool" if math.prod(layer.pool_size) <= MOST_TAPS else None
    if type(layer) is keras.layers.ReLU:
        is_usual = layer.max_value is None and not (layer.negative_slope or layer.threshold)
        return "relu" if is_usual else None
    has_activation = type(layer) in (*CONVOLUTIONS, keras.layers.Dense, keras.layers.Activation)
    return "relu" if has_activation and layer.activation is keras.activations.relu else None
