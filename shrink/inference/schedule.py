"""Fits a session's activations in a given room, with micro-batches and with tiles.

The tiles are strips along the first spatial axis. A stretch is a span of nodes that runs in strips.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shrink.export.tracing.strips import StripSpan
from shrink.inference.footprint import FLOPS_PER_BYTE, Footprint
from shrink.runtime.analysis.locality import Local, is_spatial, links_along, locality
from shrink.runtime.tiling import windows

_CUTS = 8  # the most places at which a run of local layers may be cut
_START_FLOPS = 1e6  # what it costs to start a layer, for each micro-batch or strip
_STRIP_RATIO = 1.3  # between one height of strip that is tried and the next


@dataclass(frozen=True)
class InferenceSchedule:
    rows: int  # of a micro-batch
    stretches: tuple[StripSpan, ...]
    peak_bytes: int  # with the batch and its results, without the weights
    cost: float  # in floating-point operations


@dataclass(frozen=True)
class _Option:
    peak: float  # for the whole batch
    cost: float
    stretches: tuple[StripSpan, ...] = ()


class Scheduler:
    """Finds the fastest schedule within a room. It tiles only if micro-batches fall short."""

    def __init__(self, footprint: Footprint, batch_size: int, *, split: bool, tile: bool) -> None:
        self.footprint, self.batch_size, self.split, self.tile = footprint, batch_size, split, tile
        self.bytes, self.padding, self.step, self.born, self.dies = (
            np.array([getattr(buffer, name) for buffer in footprint.buffers], dtype=np.int64)
            for name in ("bytes", "padding", "step", "born", "dies")
        )
        self.timeline = self._timeline(self.bytes)
        self._whole = _Option(self.timeline.max(), sum(footprint.costs))
        reread = sum(weight.bytes for weight in footprint.weights if weight.role != "table")
        self._micro_batch_cost = FLOPS_PER_BYTE * reread + _START_FLOPS * len(footprint.costs)

    @functools.cached_property
    def locals(self) -> list[Local | None]:
        graph = self.footprint.graph
        found = (locality(node, graph) for node in graph.nodes)
        # Strips have no loop that gathers a sample's statistics.
        return [None if local is None or local.groups else local for local in found]

    def plain(self, width: float = 1, rows: int | None = None) -> InferenceSchedule:
        """Without strips. `width` scales the activations: a half in float16."""
        return self._schedule(rows or self.batch_size, self._whole, width)

    def fastest_within(self, room: float, width: float = 1) -> InferenceSchedule | None:
        counts = range(1, self.batch_size + 1) if self.split else [1]
        for rows in dict.fromkeys(-(-self.batch_size // count) for count in counts):
            if (schedule := self.plain(width, rows)).peak_bytes <= room:
                return schedule
        if not self.tile:
            return None
        # Joining the micro-batches' results copies them, so the whole batch may need less.
        return self._tiled(rows, room, width) or self._tiled(self.batch_size, room, width)

    def _tiled(self, rows: int, room: float, width: float) -> InferenceSchedule | None:
        best = {0: _Option(0, 0)}
        for (first, end), options in self._options.items():
            fitting = [o for o in options if self._schedule(rows, o, width).peak_bytes <= room]
            if fitting and first in best:
                joined = _joined(best[first], min(fitting, key=lambda option: option.cost))
                best[end] = min(best.get(end, joined), joined, key=lambda option: option.cost)
        found = best.get(len(self.footprint.costs))
        return self._schedule(rows, found, width) if found else None

    def least_peak(self, width: float = 1) -> int:
        least = float(self.timeline.max())
        if self.tile:
            best = {0: 0.0}
            for (first, end), options in self._options.items():
                peak = max(best[first], min(option.peak for option in options))
                best[end] = min(best.get(end, math.inf), peak)
            least = best[len(self.footprint.costs)]
        rows = {self.batch_size, 1 if self.split else self.batch_size}
        tried = (self._schedule(count, _Option(least, 0), width) for count in rows)
        return min(schedule.peak_bytes for schedule in tried)

    def _schedule(self, rows: int, option: _Option, width: float) -> InferenceSchedule:
        inputs, outputs = self.footprint.input_bytes, self.footprint.output_bytes
        peak, share = option.peak * width, rows / self.batch_size
        if share < 1:  # the results collect, and are copied once to join them
            peak = max((peak + inputs) * share + outputs * (1 - share), 2 * outputs)
        cost = option.cost + -(-self.batch_size // rows) * self._micro_batch_cost
        return InferenceSchedule(
            rows, option.stretches, math.ceil(inputs + max(peak, outputs)), cost
        )

    def _timeline(self, sizes: np.ndarray) -> np.ndarray:
        length = self.footprint.starts[-1] + 2
        gained = np.bincount(self.born, sizes, length)
        return np.cumsum(gained - np.bincount(self.dies + 1, sizes, length))

    def _alive_before(self, node: int) -> np.ndarray:
        return (self.step < node) & (self.dies >= self.footprint.starts[node])

    @functools.cached_property
    def _options(self) -> dict[tuple[int, int], list[_Option]]:
        """The options for the nodes between two cuts, sorted by the first cut."""
        starts, costs = self.footprint.starts, self.footprint.costs
        runs = [self._cuts(first, end) for first, end in self._local_runs()]
        options: dict[tuple[int, int], list[_Option]] = {}
        for first, end in itertools.pairwise(sorted({0, len(costs)}.union(*runs))):
            peak = self.timeline[starts[first] : starts[end]].max(initial=0)
            options[first, end] = [_Option(peak, sum(costs[first:end]))]
        for first, end in (pair for cuts in runs for pair in itertools.combinations(cuts, 2)):
            if strips := list(self._strips(first, end)):
                options.setdefault((first, end), []).extend(strips)
        return dict(sorted(options.items()))

    def _local_runs(self) -> Iterator[tuple[int, int]]:
        first = 0
        for index, local in enumerate([*self.locals, None]):
            if local is None or local.role.startswith("global"):
                if (end := index + (local is not None)) > first:
                    yield first, end
                first = index + 1

    def _cuts(self, first: int, end: int) -> list[int]:
        """Cut where few bytes are live, and never before a node that is fused to an earlier one."""
        inner = sorted(set(range(first + 1, end)) & set(self.step.tolist()))
        groups = np.array_split(inner, min(_CUTS, len(inner))) if inner else []
        best = (
            min(group, key=lambda n: self.bytes[self._alive_before(n)].sum()) for group in groups
        )
        return [first, *map(int, best), end]

    def _strips(self, first: int, end: int) -> Iterator[_Option]:
        graph, shapes = self.footprint.graph, self.footprint.shapes
        nodes, locals_ = graph.nodes[first:end], list(filter(None, self.locals[first:end]))
        links = links_along(0, nodes, locals_, graph)
        sources = windows.sources_of(links)
        extents = windows.measure(links, {value_id: shapes[value_id][1] for value_id in sources})
        if extents is None or not all(is_spatial(graph.tensors[value_id]) for value_id in sources):
            return
        inside = (first <= self.step) & (self.step < end)
        held = self.bytes[self._alive_before(first)].sum()
        results = (self.bytes - self.padding)[inside & self._alive_before(end)].sum()
        longest, tried = max(extent.size for extent in extents.values()), {1}
        for most in dict.fromkeys(math.ceil(longest / _STRIP_RATIO**n) for n in range(1, 40)):
            division = windows.divide(extents.values(), most)
            if division.count in tried:
                continue
            tried.add(division.count)
            share = {value_id: division.length(e) / e.size for value_id, e in extents.items()}
            shares = np.zeros(len(graph.nodes))
            shares[first:end] = [share[link.output] for link in links]
            # Each strip is cut from the inputs, and transposed.
            cut = 2 * sum(4 * math.prod(shapes[value_id]) * share[value_id] for value_id in sources)
            strip = self._timeline(self.bytes * shares[self.step]).max() + cut
            work = np.dot(shares, self.footprint.costs) + _START_FLOPS * len(nodes)
            yield _Option(
                held + max(results + strip, 2 * results),
                division.count * work + FLOPS_PER_BYTE * 4 * results,
                (StripSpan(first, end, most, division.count),),
            )


def _joined(before: _Option, after: _Option) -> _Option:
    peak, cost = max(before.peak, after.peak), before.cost + after.cost
    return _Option(peak, cost, before.stretches + after.stretches)
