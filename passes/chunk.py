"""chunk: run attention, recurrence, frames and a wide softmax along the sequence in pieces."""

import math
from collections.abc import Iterator

import keras
from keras import layers

from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api.passes import SchedulePass
from shrink.pass_api.rewrites import Declined
from shrink.planner.offers import Chunking, Chunks
from shrink.planner.pieces import piece_sizes
from shrink.runtime.analysis.graph import Node
from shrink.runtime.analysis.stock import is_plain
from shrink.runtime.scheduling.chunk import MOST_STRETCHES, chunk_kind, may_chunk
from shrink.runtime.scheduling.step import head_layer


class Chunk(SchedulePass):
    name = "chunk"

    def propose(self, workload: Workload, layout: ShapeInfo) -> Chunking | Declined:
        chunked = {
            index: options
            for index, node in enumerate(layout.nodes)
            if (options := _options(node, layout))
        }
        head = None if workload.own_step else _head_start(layout)
        refusals = list(_refusals(layout, head))
        if head is not None and not layout.objective.positionwise:
            head = None
        if not chunked and head is None:
            return Declined(
                "; ".join(refusals)
                or "the model has no attention, recurrent or TimeDistributed layer, "
                "and does not end in a Dense layer with a cross-entropy"
            )
        positions = math.prod(layout.specs[layout.graph.outputs[0]].shape[1:-1])
        return Chunking(chunked, head, positions)


def _refusals(layout: ShapeInfo, head: int | None) -> Iterator[str]:
    for node in filter(chunk_kind, layout.nodes):
        traits = layout.executor.traits(node)
        if reason := traits.why_coupled or traits.why_not_replayable:
            yield f"the layer '{node.name}' must run whole: {reason}"
    objective = layout.objective if head is not None else None
    if objective and (reason := objective.obstacle or objective.why_outputs_whole):
        yield f"the outputs must exist whole, as {reason}"


def _options(node: Node, layout: ShapeInfo) -> list[Chunks]:
    kind = chunk_kind(node)
    if kind is None or not may_chunk(node, layout.executor.traits(node)):
        return []
    steps = layout.specs[node.inputs[0]].shape[1]
    kept = _projections(node, layout) if kind == "queries" else 0
    options = [Chunks(length, -(-steps // length), kept) for length in piece_sizes(steps)]
    return [option for option in options if kind != "steps" or option.count <= MOST_STRETCHES]


def _projections(node: Node, layout: ShapeInfo) -> int:
    """The bytes, in one row, of the projected queries, keys and values, and of the result."""
    layer, specs = node.operation, [layout.specs[value_id] for value_id in node.inputs[:2]]
    width = layer.num_heads * (layer.key_dim + layer.value_dim)
    itemsize = keras.ops.zeros((), layer.compute_dtype).dtype.size
    return int(sum(spec.shape[1] for spec in specs) * width * itemsize)


def _head_start(layout: ShapeInfo) -> int | None:
    """The position of a last Dense layer that only a softmax may follow."""
    result = layout.graph.outputs[0]
    for index in reversed(range(len(layout.nodes))):
        node = layout.nodes[index]
        layer = head_layer(node.operation)
        if node.outputs != (result,) or len(node.inputs) != 1:
            return None
        if not (is_plain(layer) and is_plain(node.operation)):
            return None
        if type(layer) is layers.Dense:
            return index
        over_classes = type(layer) is layers.Softmax and layer.axis == -1
        if not (over_classes or type(layer) is layers.Activation):
            return None
        result = node.inputs[0]
    return None
