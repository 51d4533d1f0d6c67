"""tile: run stretches of spatially local layers one window at a time, with halos."""

import functools
import math
from collections.abc import Iterator

from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api.passes import SchedulePass
from shrink.pass_api.rewrites import Declined
from shrink.planner.offers import Tiling, Windows
from shrink.runtime.analysis.locality import is_spatial, links_along
from shrink.runtime.scheduling.split import is_bare_convolution, may_split
from shrink.runtime.tiling.windows import Extent, divide, measure

_MOST_WINDOWS = 4096
_MOST_REDUNDANCY = 6  # the windows' total area, over the whole's
_GROWTH = 1.4  # of an axis's number of windows from one option to the next
_STRIDED = 0.08  # the waste that a cut on a later axis adds, whose windows are not contiguous


class Tile(SchedulePass):
    name = "tile"

    def propose(self, workload: Workload, layout: ShapeInfo) -> Tiling | Declined:
        executor = layout.executor
        nodes = frozenset(
            index
            for index, node in enumerate(layout.nodes)
            if executor.local(node) and may_split(node, executor.traits(node), True)
        )
        if not nodes:
            return Declined("no layer works on each neighbourhood of an image or signal alone")
        reach = functools.cache(executor.longest_stretch)

        @functools.cache
        def windows(start: int, stop: int) -> list[Windows]:
            return list(_windows(layout, start, stop)) if stop <= reach(start) else []

        bare = frozenset(index for index in nodes if is_bare_convolution(layout.nodes[index]))
        return Tiling(nodes, windows, bare)


def _windows(layout: ShapeInfo, start: int, stop: int) -> Iterator[Windows]:
    """Ever smaller windows, each time cut on the axis where that wastes least."""
    graph, nodes = layout.graph, layout.nodes[start:stop]
    locals_ = [local for node in nodes if (local := layout.executor.local(node))]
    taken = [
        value_id
        for value_id in graph.boundary(start, stop)[0]
        if is_spatial(graph.tensors[value_id])
    ]
    ladders = []
    for axis in range(len(locals_[0].reaches)):
        sizes = {value_id: layout.specs[value_id].shape[axis + 1] for value_id in taken}
        extents = measure(links_along(axis, nodes, locals_, graph), sizes)
        if extents is None:
            return
        ladders.append(_cuts(set(extents.values())))
    chosen = [ladder.pop(0) for ladder in ladders]
    while open_axes := [axis for axis, ladder in enumerate(ladders) if ladder]:
        axis = min(open_axes, key=lambda a: _waste(chosen[a], ladders[a][0]) + _STRIDED * a)
        chosen[axis] = ladders[axis].pop(0)
        count, share = (
            math.prod(cut.count for cut in chosen),
            math.prod(cut.share for cut in chosen),
        )
        if count > _MOST_WINDOWS or count * share > _MOST_REDUNDANCY:
            return
        yield Windows(tuple(cut.tile[0] for cut in chosen), count, share)


def _cuts(extents: set[Extent]) -> list[Windows]:
    finest = max(extents, key=lambda extent: (extent.unit, extent.size))
    cuts, most = [Windows((None,), 1, 1.0)], finest.size / 2
    while most >= finest.unit:
        division = divide(extents, math.ceil(most))
        share = division.length(finest) / finest.size
        if share < 0.95 * cuts[-1].share:
            cuts.append(Windows((division.step * finest.unit,), division.count, share))
        most /= _GROWTH
    return cuts


def _waste(present: Windows, finer: Windows) -> float:
    """How much more work a finer cut takes for the memory that it saves."""
    work = (finer.count * finer.share) / (present.count * present.share)
    return math.log(work) / math.log(present.share / finer.share)
