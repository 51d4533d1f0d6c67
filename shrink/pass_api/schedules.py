"""What a schedule pass gives the solver: blocks over spans of nodes, and forms of the whole step.

A span is the nodes from `start` up to `stop`. Amounts are bytes and seconds.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from shrink.pass_api.costs import LayerProfile, NodeCost, Spans
from shrink.pass_api.rewrites import Rewrite
from shrink.runtime.plan import Block, Schedule

# A point stays on a Pareto front only if it saves this share of the peak over a faster one.
_RESOLUTION = 0.015
# Rounding times lets fewer blocks win a tie that is only floating-point noise.
TIME_DIGITS = 10


class ParetoPoint(NamedTuple):
    """One way to run a span forwards and backwards."""

    peak: float
    seconds: float
    blocks: tuple[Block, ...]


class BlockOption(NamedTuple):
    """A block that the solver may place, with its cost over the forward and backward passes."""

    block: Block
    peak_bytes: float
    seconds: float
    # While later nodes run, beyond the values that they read. None if it saves no residuals.
    residual_bytes: float | None = None


Overhead = Callable[["StepCosts", "StepOption", list[ParetoPoint]], list[ParetoPoint]]


@dataclass(frozen=True)
class StepOption:
    """One form of the whole step, within which the solver places blocks."""

    rows: int  # that the layers see at once
    stop: int  # the solver places blocks only before this node
    update_copies: float  # of a weight's gradient that its update takes at once
    schedule: Schedule = field(default_factory=Schedule)  # without blocks
    with_blocks: bool = True  # False spares the solver's work
    accumulates: bool = False  # gradients are summed over a loop, and applied after it
    # No block may hold these nodes, and their weights' gradients never exist.
    pinned: frozenset[int] = frozenset()
    # Each adds to the cost of the layers, the innermost first.
    overheads: tuple[Overhead, ...] = ()

    def changed_by(self, name: str, **fields: object) -> Self:
        """With these fields of the schedule set, and credited to the pass `name`."""
        return dataclasses.replace(self, schedule=self.schedule.changed_by(name, **fields))


@dataclass(frozen=True)
class StepCosts:
    """What a pass needs to know to cost its options, for one form of the step."""

    profile: LayerProfile
    rows: int  # that the layers see at once
    spans: Spans  # at those rows
    fixed: Spans  # at no rows: what a loop's iteration costs, however small it is
    legal: Mapping[str, frozenset[int]]  # the `nodes` of each pass that has options


class ScheduleOptions(ABC):
    """What a schedule pass can do for one model. Override what applies."""

    nodes: frozenset[int] = frozenset()  # that its blocks may hold
    stops: Sequence[int] = ()  # the values of `StepOption.stop` that its `steps` may give
    # Set in every schedule that the solver makes. The pass then has no options to choose among.
    constant_fields: Mapping[str, object] = {}
    is_baseline = False  # those fields are also tried alone, and slowdowns count from there
    stands_alone = False  # those fields are also tried alone, as one plan among the others
    # If it has approximate forms of the step: what they do, as the subject of a sentence.
    approximation = ""

    @abstractmethod
    def describe(self, schedule: Schedule, blocks: Sequence[Block]) -> Rewrite:
        """For the report: what the pass does in `schedule`, of which it placed `blocks`."""

    def blocks(self, costs: StepCosts, start: int, stop: int) -> Iterable[BlockOption]:
        """Blocks for exactly this span. It is asked only of spans within `nodes`."""
        return ()

    def blocks_around(
        self, costs: StepCosts, start: int, stop: int, inner: Callable[[], list[ParetoPoint]]
    ) -> Iterable[BlockOption]:
        """Likewise, for blocks that hold others. `inner` gives the span's best, fastest first."""
        return ()

    def steps(self, profile: LayerProfile, step: StepOption) -> Iterable[StepOption]:
        """Other forms of `step`, which earlier passes may have changed."""
        return ()

    def fields_for(self, schedule: Schedule) -> Mapping[str, object]:
        """The `constant_fields`, or none where they would do nothing in this schedule."""
        return self.constant_fields

    def node_cost(self, index: int, cost: NodeCost) -> NodeCost:
        """What a node costs under `constant_fields`."""
        return cost

    def landmarks(self, count: int) -> Iterable[int]:
        """Positions where blocks should be able to begin or end, in a graph of `count` nodes."""
        return (i for i in range(1, count) if (i in self.nodes) != (i - 1 in self.nodes))


def prune_dominated(
    points: Iterable[ParetoPoint], floor: float, resolution: float = _RESOLUTION
) -> list[ParetoPoint]:
    """Fastest first, and so with falling peaks. `floor` is the memory that none of them saves."""
    kept: list[ParetoPoint] = []
    least = math.inf
    for point in sorted(
        points, key=lambda p: (round(p.seconds, TIME_DIGITS), p.peak, len(p.blocks))
    ):
        if point.peak + floor < (least + floor) * (1 - resolution):
            kept.append(point)
            least = point.peak
    return kept
