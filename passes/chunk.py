"""chunk: run attention, feed-forward layers, recurrence, frames and the head in chunks."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import keras

from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api import Block, BlockOption, Declined, Rewrite, ScheduleOptions, SchedulePass
from shrink.pass_api.costs import LayerProfile
from shrink.pass_api.schedules import ParetoPoint, StepCosts, StepOption, prune_dominated
from shrink.runtime.analysis.graph import Node
from shrink.runtime.plan import Schedule
from shrink.runtime.scheduling.chunk import MOST_STRETCHES, chunk_kind, may_chunk
from shrink.runtime.scheduling.head import head_start

from ._loops import layers_in, loop_sizes, looping_twice, span_of, summary
from ._stretches import Stretch, find_stretches, stretch_blocks

# While a chunked attention runs backwards: its projections, their gradients, and a sum in progress.
_PROJECTION_COPIES = 2.5


class _Chunks(NamedTuple):
    length: int
    number: int
    kept_bytes_per_row: int  # that exist whole all the same


class Chunk(SchedulePass):
    name = "chunk"
    after = ("microbatch",)

    def propose(self, workload: Workload, shapes: ShapeInfo) -> ScheduleOptions | Declined:
        chunked = {
            index: options
            for index, node in enumerate(shapes.nodes)
            if (options := _options(node, shapes))
        }
        head = _head_of(workload, shapes)
        stretches, reasons = find_stretches(shapes, chunked.keys())
        refusals = [*_refusals(shapes, head), *reasons]
        if head is not None and (not shapes.objective.positionwise or _why_no_head(shapes, head)):
            head = None
        if not (chunked or stretches) and head is None:
            return Declined(
                "; ".join(refusals)
                or "the model has no attention, recurrent or TimeDistributed layer, "
                "and does not end in a Dense layer with a cross-entropy"
            )
        return _Chunkings(shapes, chunked, stretches, head)

    def obstacles(self, workload: Workload, shapes: ShapeInfo) -> Iterator[str]:
        if reason := _why_no_head(shapes, _head_of(workload, shapes)):
            yield f"The outputs cannot be made in chunks: {reason}."


class _Chunkings(ScheduleOptions):
    def __init__(
        self,
        shapes: ShapeInfo,
        chunked: dict[int, list[_Chunks]],
        stretches: Sequence[Stretch],
        head: int | None,
    ) -> None:
        self._shapes, self._chunked, self._head = shapes, chunked, head
        self._stretches: dict[tuple[int, int], list[Stretch]] = {}
        for each in stretches:
            self._stretches.setdefault((each.start, each.stop), []).append(each)
        self._spans = [*((index, index + 1) for index in chunked), *self._stretches]
        self.nodes = frozenset(index for span in self._spans for index in range(*span))
        self.stops = () if head is None else (head,)

    def landmarks(self, count: int) -> Iterable[int]:
        return (cut for span in self._spans for cut in span)

    def blocks(self, costs: StepCosts, start: int, stop: int) -> Iterable[BlockOption]:
        if loops := self._stretches.get((start, stop)):
            return (block for loop in loops for block in stretch_blocks(costs, loop))
        is_layer = start in self._chunked and stop == start + 1
        return self._layer_blocks(costs, start, stop) if is_layer else ()

    def _layer_blocks(self, costs: StepCosts, start: int, stop: int) -> Iterator[BlockOption]:
        spans, profile, node = costs.spans, costs.profile, costs.spans.chain.nodes[start]
        # Gradients that exist whole. The weights' do so twice: the sum, and this chunk's.
        whole = spans.gradients[stop] + spans.entering_gradients(start, stop)
        whole += 2 * node.weight_gradients
        for length, number, kept_per_row in self._chunked[start]:
            kept = kept_per_row * costs.rows
            inside = max(node.residuals + node.backward_work - kept, 0) / number
            # Each chunk starts about ten kernels, and reads the kept tensors in both directions.
            iteration = 10 * profile.loop_seconds + 2 * kept / profile.bytes_per_second
            yield BlockOption(
                Block("chunk", start, stop, length=length, count=number),
                whole + _PROJECTION_COPIES * kept + inside + node.scratch(costs.rows, 1),
                spans.seconds(start, stop) + node.forward_seconds + number * iteration,
                kept,
            )

    def steps(self, profile: LayerProfile, step: StepOption) -> Iterator[StepOption]:
        if self._head is None or not step.with_blocks:
            return
        output = self._shapes.specs[self._shapes.graph.outputs[0]]
        positions = step.rows * math.prod(output.shape[1:-1])
        for size in looping_twice(loop_sizes(positions), positions):
            yield dataclasses.replace(
                step.changed_by(Chunk.name, head_start=self._head, head_rows=size),
                stop=self._head,
                overheads=(functools.partial(_with_head, positions, size), *step.overheads),
            )

    def describe(self, schedule: Schedule, blocks: Sequence[Block]) -> Rewrite:
        shapes, names = self._shapes, layers_in(self._shapes, blocks)
        parts = [f"{span_of(shapes, block)} {_pace(block)}" for block in blocks]
        if schedule.head_rows:
            names += tuple(node.name for node in shapes.nodes[schedule.head_start :])
            parts.append(f"the output layer and loss {schedule.head_rows} positions at a time")
        return Rewrite(Chunk.name, "exact", names, summary(parts))


def _pace(block: Block) -> str:
    """A stretch's axis may hold heads as well as positions."""
    if block.is_stock_chunk:
        return f"{block.length} positions at a time"
    return f"in {block.count} chunks"


def _with_head(
    positions: int, size: int, costs: StepCosts, step: StepOption, points: list[ParetoPoint]
) -> list[ParetoPoint]:
    """Adds the nodes from `step.stop` on, which run with the loss on `size` positions at a time."""
    profile, spans, head = costs.profile, costs.spans, (step.stop, len(costs.spans.chain.nodes))
    weights = spans.weight_gradients(*head)
    iteration = costs.fixed.seconds(*head) + profile.accumulation_seconds(weights)
    iteration += profile.loop_seconds
    peak = 2 * weights + size / positions * spans.plain(*head).bare_peak
    seconds = spans.seconds(*head) + positions / size * iteration
    added = (ParetoPoint(p + peak, s + seconds, blocks) for p, s, blocks in points)
    return prune_dominated(added, profile.resident_bytes)


def _head_of(workload: Workload, shapes: ShapeInfo) -> int | None:
    return None if workload.own_step or workload.own_loop else head_start(shapes.graph)


def _why_no_head(shapes: ShapeInfo, head: int | None) -> str:
    """What in the last layers rules out a loop that the loss and the metrics would allow."""
    if head is None or not shapes.objective.positionwise:
        return ""
    return shapes.executor.head(head, True).obstacle(shapes.objective)


def _refusals(shapes: ShapeInfo, head: int | None) -> Iterator[str]:
    for node in filter(chunk_kind, shapes.nodes):
        traits = shapes.executor.traits(node)
        if reason := traits.why_coupled or traits.why_not_replayable:
            yield f"the layer '{node.name}' must run whole: {reason}"
    if head is None:
        return
    objective = shapes.objective
    if reason := objective.obstacle or objective.why_outputs_whole or _why_no_head(shapes, head):
        yield f"the outputs must exist whole, as {reason}"


def _options(node: Node, shapes: ShapeInfo) -> list[_Chunks]:
    kind = chunk_kind(node)
    if kind is None or not may_chunk(node, shapes.executor.traits(node)):
        return []
    steps = shapes.specs[node.inputs[0]].shape[1]
    kept = _projections(node, shapes) if kind == "queries" else 0
    options = [_Chunks(length, -(-steps // length), kept) for length in loop_sizes(steps)]
    return [option for option in options if kind != "steps" or option.number <= MOST_STRETCHES]


def _projections(node: Node, shapes: ShapeInfo) -> int:
    """The bytes, in one row, of the projected queries, keys and values, and of the result."""
    layer, specs = node.operation, [shapes.specs[value_id] for value_id in node.inputs[:2]]
    width = layer.num_heads * (layer.key_dim + layer.value_dim)
    itemsize = keras.ops.zeros((), layer.compute_dtype).dtype.size
    return int(sum(spec.shape[1] for spec in specs) * width * itemsize)
