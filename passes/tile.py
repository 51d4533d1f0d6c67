"""tile: run stretches of spatially local layers one tile at a time.

Each tile has a halo as wide as the stretch's receptive field, so the result is that of the whole.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api import Block, BlockOption, Declined, Rewrite, ScheduleOptions, SchedulePass
from shrink.pass_api.schedules import StepCosts
from shrink.runtime.analysis.locality import links_along, spatial_among
from shrink.runtime.plan import Schedule
from shrink.runtime.scheduling.split import is_bare_convolution, may_split
from shrink.runtime.tiling.windows import Extent, divide, measure

from ._loops import Tiles, layers_in, span_of, split_blocks, summary

_MOST_TILES = 4096
_MOST_REDUNDANCY = 6  # the tiles' total area, over the whole's
_GROWTH = 1.4  # of an axis's number of tiles from one option to the next
_STRIDED = 0.08  # the waste that a cut on a later axis adds, whose tiles are not contiguous


class Tile(SchedulePass):
    name = "tile"
    after = ("chunk",)

    def propose(self, workload: Workload, shapes: ShapeInfo) -> ScheduleOptions | Declined:
        executor = shapes.executor
        nodes = frozenset(
            index
            for index, node in enumerate(shapes.nodes)
            if executor.local(node) and may_split(node, executor.traits(node), True)
        )
        if not nodes:
            return Declined("no layer works on each neighbourhood of an image or signal alone")
        return _Tilings(shapes, nodes)


class _Tilings(ScheduleOptions):
    def __init__(self, shapes: ShapeInfo, nodes: frozenset[int]) -> None:
        self._shapes, self.nodes = shapes, nodes
        self._longest = functools.cache(shapes.executor.longest_stretch)
        self._tilings = functools.cache(lambda start, stop: list(_tilings(shapes, start, stop)))

    def blocks(self, costs: StepCosts, start: int, stop: int) -> Iterable[BlockOption]:
        if stop > self._longest(start):
            return ()
        # One row at a time wastes no halo, so it comes first where it is legal.
        by_rows = costs.legal.get("microbatch", frozenset()).issuperset(range(start, stop))
        splits = [(1 if by_rows else costs.rows, tiles) for tiles in self._tilings(start, stop)]
        is_bare = stop == start + 1 and is_bare_convolution(self._shapes.nodes[start])
        return split_blocks(costs, start, stop, splits, runs_once=is_bare)

    def describe(self, schedule: Schedule, blocks: Sequence[Block]) -> Rewrite:
        def part(block: Block) -> str:
            sides = "×".join(str(side or "all") for side in block.tile)  # noqa: RUF001
            return f"{span_of(self._shapes, block)} in tiles of {sides}"

        text = summary([part(block) for block in blocks])
        return Rewrite(Tile.name, "exact", layers_in(self._shapes, blocks), text)


def _tilings(shapes: ShapeInfo, start: int, stop: int) -> Iterator[Tiles]:
    """Ever smaller tiles, each time cut on the axis where that wastes least."""
    graph, nodes = shapes.graph, shapes.nodes[start:stop]
    locals_ = [local for node in nodes if (local := shapes.executor.local(node))]
    live_in = spatial_among(graph.boundary(start, stop)[0], graph)
    cuts = []
    for axis in range(len(locals_[0].reaches)):
        sizes = {value_id: shapes.specs[value_id].shape[axis + 1] for value_id in live_in}
        extents = measure(links_along(axis, nodes, locals_, graph), sizes)
        if extents is None:
            return
        cuts.append(_cuts(set(extents.values())))
    chosen = [finer.pop(0) for finer in cuts]
    while open_axes := [axis for axis, finer in enumerate(cuts) if finer]:
        axis = min(open_axes, key=lambda a: _waste(chosen[a], cuts[a][0]) + _STRIDED * a)
        chosen[axis] = cuts[axis].pop(0)
        count, share = (
            math.prod(cut.number for cut in chosen),
            math.prod(cut.share for cut in chosen),
        )
        if count > _MOST_TILES or count * share > _MOST_REDUNDANCY:
            return
        yield Tiles(tuple(cut.sides[0] for cut in chosen), count, share)


def _cuts(extents: set[Extent]) -> list[Tiles]:
    finest = max(extents, key=lambda extent: (extent.unit, extent.size))
    cuts, most = [Tiles((None,), 1, 1.0)], finest.size / 2
    while most >= finest.unit:
        division = divide(extents, math.ceil(most))
        share = division.length(finest) / finest.size
        if share < 0.95 * cuts[-1].share:
            cuts.append(Tiles((division.step * finest.unit,), division.count, share))
        most /= _GROWTH
    return cuts


def _waste(present: Tiles, finer: Tiles) -> float:
    """How much more work a finer cut takes for the memory that it saves."""
    work = (finer.number * finer.share) / (present.number * present.share)
    return math.log(work) / math.log(present.share / finer.share)
