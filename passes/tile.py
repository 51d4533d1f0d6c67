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
from shrink.runtime.analysis.tiled_spans import TiledSpan
from shrink.runtime.plan import Schedule
from shrink.runtime.scheduling.split import is_bare_convolution, may_split
from shrink.runtime.tiling.windows import Extent, divide

from ._loops import Tiles, layers_in, span_of, split_blocks, summary

_MOST_TILES = 4096
_MOST_REDUNDANCY = 6  # the tiles' total area, over the whole's
_GROWTH = 1.4  # of an axis's number of tiles from one option to the next
_STRIDED = 0.08  # the waste that a cut on a later axis adds, whose tiles are not contiguous


class Tile(SchedulePass):
    name = "tile"
    after = ("chunk",)

    def propose(self, workload: Workload, shapes: ShapeInfo) -> ScheduleOptions | Declined:
        nodes = frozenset(
            i for layout in shapes.executor.spans.layouts for i in _legal(shapes, layout)
        )
        if not nodes:
            return Declined("no layer works on each neighbourhood of an image or signal alone")
        return _Tilings(shapes, nodes)


class _Tilings(ScheduleOptions):
    def __init__(self, shapes: ShapeInfo, nodes: frozenset[int]) -> None:
        self._shapes, self.nodes = shapes, nodes
        self._positions = {node: index for index, node in enumerate(shapes.nodes)}
        self._longest = functools.cache(shapes.executor.longest_stretch)
        self._span = functools.cache(shapes.executor.spans.span)
        self._tilings = functools.cache(lambda span: list(_tilings(shapes, span)))

    def blocks(self, costs: StepCosts, start: int, stop: int) -> Iterable[BlockOption]:
        if stop > self._longest(start) or not (span := self._span(start, stop)):
            return ()
        looped = {self._positions[node]: local for node, local in span.looped.items()}
        # One row at a time wastes no halo, so it comes first where it is legal.
        by_rows = costs.legal.get("microbatch", frozenset()).issuperset(looped)
        splits = [(1 if by_rows else costs.rows, tiles) for tiles in self._tilings(span)]
        is_bare = len(looped) == 1 and is_bare_convolution(*span.looped)
        gathering = [index for index, local in looped.items() if local.groups]
        return split_blocks(costs, start, stop, splits, runs_once=is_bare, gathering=gathering)

    def describe(self, schedule: Schedule, blocks: Sequence[Block]) -> Rewrite:
        def part(block: Block) -> str:
            span = self._span(block.start, block.stop)
            tile = block.tile[span.axes.start - 1 :] if span else block.tile
            sides = "×".join(str(side or "all") for side in tile)  # noqa: RUF001
            return f"{span_of(self._shapes, block)} in tiles of {sides}"

        text = summary([part(block) for block in blocks])
        return Rewrite(Tile.name, "exact", layers_in(self._shapes, blocks), text)


def _legal(shapes: ShapeInfo, channels_first: bool) -> Iterator[int]:
    """The local nodes, and those that may be hoisted and make a value to broadcast to them."""
    executor, wanted = shapes.executor, set[int]()
    for index, node in reversed(list(enumerate(shapes.nodes))):
        if local := executor.spans.local(node, channels_first):
            if may_split(node, executor.traits(node), True):
                wanted.update(() if local.role.startswith("global") else node.inputs)
                yield index
        elif wanted.intersection(node.outputs) and executor.spans.may_hoist(node, channels_first):
            wanted.update(node.inputs)
            yield index


def _tilings(shapes: ShapeInfo, span: TiledSpan) -> Iterator[Tiles]:
    """Ever smaller tiles, each time cut on the axis where that wastes least."""
    cuts = []
    for axis in span.axes:
        extents = span.extents(axis, lambda value_id, at: shapes.specs[value_id].shape[at])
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
        yield Tiles(span.as_tile(tuple(cut.sides[0] for cut in chosen)), count, share)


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
