"""microbatch: gradient accumulation within one step. Run a few rows at a time, for one update.

Where every layer treats the rows independently, the whole step loops. Otherwise stretches of
layers do, with BatchNormalization's statistics gathered over the whole batch in extra loops.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api import Block, BlockOption, Declined, Rewrite, ScheduleOptions, SchedulePass
from shrink.pass_api.costs import LayerProfile
from shrink.pass_api.schedules import ParetoPoint, StepCosts, StepOption
from shrink.runtime.plan import Schedule
from shrink.runtime.scheduling.split import is_bare_convolution, may_split
from shrink.tiers import Tier

from ._loops import (
    Tiles,
    layers_in,
    loop_sizes,
    looping_twice,
    span_of,
    split_blocks,
    summary,
    uneven_sizes,
)

_UNEVEN = 1.005  # of the time, where the last micro-batch is smaller and needs a trace of its own
_UNTILED = Tiles((), 1, 1.0)


class Microbatch(SchedulePass):
    name = "microbatch"
    after = ("conv-gradients",)

    def propose(self, workload: Workload, shapes: ShapeInfo) -> ScheduleOptions | Declined:
        if workload.batch_size == 1:
            return Declined("the batch has one row")
        traits = [shapes.executor.traits(node) for node in shapes.nodes]
        nodes = frozenset(
            index
            for index, node in enumerate(shapes.nodes)
            if may_split(node, traits[index], True)
            and all(
                shapes.specs[value_id].shape[:1] == (shapes.rows,)
                for value_id in (*node.inputs, *node.outputs)
            )
        )
        if reason := _why_no_loop(workload, shapes):
            return _MicroBatches(shapes, nodes, None) if nodes else Declined(reason)
        whole = map(shapes.whole.traits, shapes.whole.graph.nodes)
        if all(found.independent or found.tallies for found in whole):
            return _MicroBatches(shapes, nodes, "exact")
        return _MicroBatches(shapes, nodes, "approximate" if workload.replicas == 1 else None)

    def obstacles(self, workload: Workload, shapes: ShapeInfo) -> Iterator[str]:
        is_theirs = workload.own_step is not None or workload.own_loop  # its layers still may
        if workload.batch_size > 1 and not is_theirs and (reason := _why_no_loop(workload, shapes)):
            yield f"The step cannot run in micro-batches: {reason}."


class _MicroBatches(ScheduleOptions):
    def __init__(self, shapes: ShapeInfo, nodes: frozenset[int], loop: Tier | None) -> None:
        """`loop` is the tier of a loop over the whole step, if there may be one."""
        self._shapes, self.nodes, self._loop = shapes, nodes, loop
        if loop == "approximate":
            self.approximation = "Taking BatchNormalization's statistics per micro-batch"

    def blocks(self, costs: StepCosts, start: int, stop: int) -> Iterable[BlockOption]:
        is_tiled = stop == start + 1 and start in costs.legal.get("tile", ())
        if is_tiled and is_bare_convolution(self._shapes.nodes[start]):
            return ()  # tiles save as much, without running it twice
        splits = [(rows, _UNTILED) for rows in loop_sizes(costs.rows)]
        return split_blocks(costs, start, stop, splits)

    def steps(self, profile: LayerProfile, step: StepOption) -> Iterator[StepOption]:
        if not self._loop:
            return
        sizes = looping_twice(loop_sizes(step.rows), step.rows)
        for rows in looping_twice([*sizes, *uneven_sizes(step.rows)], step.rows):
            yield dataclasses.replace(
                step.changed_by(
                    Microbatch.name, micro_rows=rows, micro_statistics=self._loop == "approximate"
                ),
                rows=rows,
                # Solving is slow, and the next smaller size mostly serves as well as blocks do.
                with_blocks=rows in (sizes[0], sizes[len(sizes) // 2], sizes[-1]),
                accumulates=True,
                overheads=(self._looped, *step.overheads),
            )

    def _looped(
        self, costs: StepCosts, step: StepOption, points: list[ParetoPoint]
    ) -> list[ParetoPoint]:
        profile, spans, count = costs.profile, costs.spans, len(self._shapes.nodes)
        sums = spans.weight_gradients(0, count)
        update = max(node.weight_gradients for node in spans.chain.nodes) * (step.update_copies - 1)
        extra = profile.accumulation_seconds(sums) + profile.loop_seconds
        # A loss that couples the rows needs all outputs first.
        again = spans.forward(0, count) if self._shapes.objective.weighting == "coupled" else 0
        iterations = profile.batch_size / step.rows
        iterations *= 1 if iterations.is_integer() else _UNEVEN
        return [
            ParetoPoint(sums + max(peak, update), (seconds + extra + again) * iterations, blocks)
            for peak, seconds, blocks in points
        ]

    def describe(self, schedule: Schedule, blocks: Sequence[Block]) -> Rewrite:
        shapes, names = self._shapes, layers_in(self._shapes, blocks)
        parts = [f"{span_of(shapes, block)} in micro-batches of {block.rows}" for block in blocks]
        if schedule.micro_rows:
            names = tuple(node.name for node in shapes.nodes)
            parts.insert(0, f"the batch in micro-batches of {schedule.micro_rows}, for one update")
        if schedule.micro_statistics:
            text = (
                f"{summary(parts)} BatchNormalization takes its statistics from each micro-batch."
            )
            return Rewrite(Microbatch.name, "approximate", names, text)
        return Rewrite(Microbatch.name, "exact", names, summary(parts))


def _why_no_loop(workload: Workload, shapes: ShapeInfo) -> str:
    """Why the whole step cannot loop, even with BatchNormalization's statistics from each part."""
    if workload.own_step is not None:
        return "the model has its own training step"
    if workload.own_loop:
        return "the plan is for a loop of your own"
    traits = {node.name: shapes.whole.traits(node) for node in shapes.whole.graph.nodes}
    for name, found in traits.items():
        if not (found.independent or found.normalizes or found.tallies):
            return f"the layer '{name}' needs all rows of a batch at once: {found.why_coupled}"
    objective = shapes.objective
    if reason := objective.obstacle or objective.why_batch_whole:
        return f"the model's step cannot be split, as {reason}"
    for name, found in traits.items():
        if objective.weighting == "coupled" and not found.replayable:
            cause = f"the layer '{name}' cannot run twice: {found.why_not_replayable}"
            return f"{objective.why_outputs_whole}; and {cause}"
    return ""
