"""Asks the passes for their blocks, checks them, and hands them to the solver."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import get_args

from shrink.pass_api.costs import LayerProfile, Spans
from shrink.pass_api.passes import PassError, running
from shrink.pass_api.schedules import (
    BlockOption,
    ParetoPoint,
    ScheduleOptions,
    StepCosts,
    prune_dominated,
)
from shrink.planner.solver import MOST_CUTS, FirstBlock, Solver
from shrink.runtime.plan import BlockKind

Proposals = Mapping[str, ScheduleOptions]  # by pass, in the order in which they apply
_KINDS = get_args(BlockKind)


class Placement:
    """The problem of placing blocks on a model's nodes, when they see `rows` at once.

    `StepOption` explains the other arguments.
    """

    def __init__(
        self,
        profile: LayerProfile,
        proposals: Proposals,
        rows: int,
        update_copies: float,
        pinned: frozenset[int],
    ) -> None:
        self._proposals, self._floor = proposals, profile.resident_bytes
        chain = profile.at(rows)
        updates = [
            0 if index in pinned else update_copies * node.weight_gradients
            for index, node in enumerate(chain.nodes)
        ]
        legal = {name: frozenset(options.nodes) - pinned for name, options in proposals.items()}
        spans = Spans(chain, updates)
        self.costs = StepCosts(profile, rows, spans, Spans(profile.at(0), updates), legal)
        stops = [stop for options in proposals.values() for stop in options.stops]
        needed = self._needed_cuts()
        around_pinned = {cut for index in pinned for cut in (index, index + 1)}
        # In a deep model, the few cuts that any block may end at are better spent between layers.
        worth = around_pinned | (needed if len(needed) <= MOST_CUTS // 2 else set())
        landmarks = [*(stops or [0]), *sorted(worth, key=self._weight)]
        self.solver = Solver(
            spans, self._blocks, self._blocks_around, landmarks, self._floor, minor=needed
        )

    def _blocks(self, start: int, stop: int) -> Iterator[FirstBlock]:
        return self._first_blocks(
            start,
            stop,
            lambda options: options.blocks(self.costs, start, stop),
            lambda points: prune_dominated(points, self._floor),
        )

    def _blocks_around(
        self, start: int, stop: int, inner: Callable[[], list[ParetoPoint]]
    ) -> Iterator[FirstBlock]:
        return self._first_blocks(
            start,
            stop,
            lambda options: options.blocks_around(self.costs, start, stop, inner),
            lambda points: prune_dominated(points, self._floor, resolution=0),
        )

    def _first_blocks(
        self,
        start: int,
        stop: int,
        ask: Callable[[ScheduleOptions], Iterable[BlockOption]],
        prune: Callable[[list[ParetoPoint]], list[ParetoPoint]],
    ) -> Iterator[FirstBlock]:
        """The options without residuals compete with each other, and the rest stand alone."""
        live_out = self.costs.spans.plain(start, stop).live_out
        competing, alone = [], []
        for name, options in self._proposals.items():
            if not self.costs.legal[name].issuperset(range(start, stop)):
                continue
            with running(name):
                for option in ask(options):
                    point = _checked(name, option, start, stop)
                    if option.residual_bytes is None:
                        competing.append(point)
                    else:
                        alone.append(FirstBlock(live_out + option.residual_bytes, [point]))
        if competing:
            yield FirstBlock(live_out, prune(competing))
        yield from alone

    def _needed_cuts(self) -> set[int]:
        """Those around the nodes that some blocks can only hold alone."""
        cuts = set[int]()
        for name, options in self._proposals.items():
            with running(name):
                cuts |= set(options.landmarks(len(self.costs.spans.chain.nodes)))
        return cuts

    def _weight(self, cut: int) -> float:
        """Negative, so that the heaviest cut sorts first."""
        spans = self.costs.spans
        around = spans.chain.nodes[max(cut - 1, 0) : cut + 1]
        return -spans.live_at_cut[cut] - sum(n.residuals + n.weight_gradients for n in around)


def _checked(name: str, option: BlockOption, start: int, stop: int) -> ParetoPoint:
    block, peak, seconds, _ = option
    if (block.start, block.stop) != (start, stop) or block.kind not in _KINDS:
        raise PassError(name, f"gave {block}, which is no block from node {start} up to {stop}.")
    if not (0 <= peak < math.inf and 0 <= seconds < math.inf):
        raise PassError(name, f"gave a block with a peak of {peak} and a time of {seconds}.")
    if name not in block.owners:
        block = dataclasses.replace(block, owners={name: ()})
    return ParetoPoint(peak, seconds, (block,))
