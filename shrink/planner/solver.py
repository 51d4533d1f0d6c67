"""Chooses where to place blocks, for every memory limit at once.

A span's Pareto front lists the ways to run it forwards and backwards that no other beats in both
peak and time. Each starts with a first block, which leaves some bytes behind while the rest of
the span runs:

    peak = max(first.peak, first.retained + rest.peak)      time = first.time + rest.time

A block may hold any point of its own span's front, which is how gradient checkpoints nest. Blocks
begin and end at a bounded number of cuts, so beyond that number the work grows linearly with the
nodes. A block that begins at a minor cut ends at the next cut, or at the next minor one. So there
may be any number of those, as around each attention layer of a deep model.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shrink.pass_api.costs import Spans
from shrink.pass_api.schedules import TIME_DIGITS, ParetoPoint, prune_dominated

MOST_CUTS = 40


class FirstBlock(NamedTuple):
    """Ways to run a first block that all retain the same bytes. Fastest first."""

    retained: float
    points: Sequence[ParetoPoint]


Blocks = Callable[[int, int], Iterable[FirstBlock]]
BlocksAround = Callable[[int, int, Callable[[], list[ParetoPoint]]], Iterable[FirstBlock]]


class Solver:
    """A dynamic program over the spans between cuts. It sees only numbers.

    `blocks` gives the blocks for a span, and `blocks_around` those that hold a point of its front.
    `landmarks` are cuts worth having, and `minor` those that must exist, at least as minor ones.
    `floor` is the memory that no schedule saves.
    """

    def __init__(
        self,
        spans: Spans,
        blocks: Blocks,
        blocks_around: BlocksAround,
        landmarks: Iterable[int] = (),
        floor: float = 0,
        minor: Iterable[int] = (),
    ) -> None:
        self._spans, self._floor = spans, floor
        self._blocks, self._blocks_around = blocks, blocks_around
        self.cuts = choose_cuts(spans, landmarks)
        self._minor = sorted(set(minor))
        self._all_cuts = sorted({*self.cuts, *self._minor})
        self._fronts: dict[tuple[int, int], list[ParetoPoint]] = {}
        self._flat: dict[tuple[int, int], list[FirstBlock]] = {}
        self._nesting: dict[tuple[int, int], list[FirstBlock]] = {}
        self._tables: dict[int, np.ndarray] = {}

    def pareto_front(self, start: int, stop: int) -> list[ParetoPoint]:
        """Fastest first, and so with falling peaks."""
        if (start, stop) not in self._fronts:
            ends = self._ends(start)
            whole = self._flat_blocks(start, stop) if stop in ends else ()
            points = [point for first in whole for point in first.points]
            pairs = [
                (first, self.pareto_front(cut, stop))
                for cut in ends[: bisect.bisect_left(ends, stop)]
                for first in (*self._flat_blocks(start, cut), *self._nesting_blocks(start, cut))
            ]
            points += self._joined(pairs) if pairs else []
            self._fronts[start, stop] = prune_dominated(points, self._floor)
        return self._fronts[start, stop]

    def _ends(self, start: int) -> list[int]:
        """The cuts at which a first block from `start` may end."""
        following = self._all_cuts[bisect.bisect(self._all_cuts, start)]
        later = self.cuts[bisect.bisect(self.cuts, following) :] if start in self.cuts else []
        next_minor = self._minor[bisect.bisect(self._minor, start) :][:1]
        return sorted({following, *later, *(next_minor if start in self._minor else ())})

    def _joined(
        self, pairs: Sequence[tuple[FirstBlock, Sequence[ParetoPoint]]]
    ) -> Iterator[ParetoPoint]:
        """Of the points made of a first block and its rest, those that no faster one undercuts."""
        ahead, owners, firsts = _side_by_side([self._table(first.points) for first, _ in pairs])
        behind, followed, laters = _side_by_side([self._table(rest) for _, rest in pairs])
        behind[0] += np.array([first.retained for first, _ in pairs])[followed]
        i, j = _matches(owners - 1j * ahead[0], followed - 1j * behind[0])
        peaks, seconds = np.maximum(ahead[0, i], behind[0, j]), ahead[1, i] + behind[1, j]
        times = seconds.round(TIME_DIGITS)
        # Sorting by one key is much faster, and leaves few points to sort by all.
        order = times.argsort()
        order = order[peaks[order] == np.minimum.accumulate(peaks[order])]
        blocks = ahead[2, i[order]] + behind[2, j[order]]
        order = order[np.lexsort((order, owners[i[order]], blocks, peaks[order], times[order]))]
        order = order[np.diff(np.minimum.accumulate(peaks[order]), prepend=math.inf) < 0]
        columns = (
            peaks[order],
            seconds[order],
            owners[i[order]],
            firsts[i[order]],
            laters[j[order]],
        )
        for peak, time, owner, one, other in zip(*(each.tolist() for each in columns), strict=True):
            first, rest = pairs[owner]
            yield ParetoPoint(peak, time, first.points[one].blocks + rest[other].blocks)

    def _table(self, points: Sequence[ParetoPoint]) -> np.ndarray:
        """Peaks, times and numbers of blocks. Every front lives as long as the solver."""
        if id(points) not in self._tables:
            self._tables[id(points)] = np.array([(p, s, len(b)) for p, s, b in points], float).T
        return self._tables[id(points)]

    def _flat_blocks(self, start: int, stop: int) -> list[FirstBlock]:
        """The span as Keras runs it, and as each block that holds no other."""
        if (start, stop) not in self._flat:
            plain = self._spans.plain(start, stop)
            point = ParetoPoint(plain.peak, self._spans.seconds(start, stop), ())
            self._flat[start, stop] = [
                FirstBlock(plain.retained, [point]),
                *self._blocks(start, stop),
            ]
        return self._flat[start, stop]

    def _nesting_blocks(self, start: int, stop: int) -> list[FirstBlock]:
        if (start, stop) not in self._nesting:
            found = self._blocks_around(start, stop, lambda: self.pareto_front(start, stop))
            self._nesting[start, stop] = list(found)
        return self._nesting[start, stop]


def _side_by_side(tables: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One table, and for each of its points the table that it is from and its position there."""
    lengths = np.array([table.shape[1] for table in tables])
    owners = np.repeat(np.arange(len(tables)), lengths)
    positions = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
    return np.concatenate(tables, axis=1), owners, positions


def _matches(ahead: np.ndarray, behind: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each point of either side, with the other's fastest in its pair that does not raise its peak.

    A point is its pair's number less i times its peak. NumPy orders complex numbers by their real
    part first, so one search serves all pairs.
    """
    i = np.concatenate([np.arange(len(ahead)), np.searchsorted(ahead, behind)])
    j = np.concatenate([np.searchsorted(behind, ahead), np.arange(len(behind))])
    exists = np.append(ahead.real, -1)[i] == np.append(behind.real, -2)[j]
    return i[exists], j[exists]


def choose_cuts(spans: Spans, landmarks: Iterable[int] = ()) -> list[int]:
    """Every position in a small graph. In a large one, the narrowest in each neighbourhood."""
    count = len(spans.chain.nodes)
    if count < MOST_CUTS:
        return list(range(count + 1))
    cuts = {0, count, *itertools.islice(dict.fromkeys(landmarks), MOST_CUTS // 3)}
    # Neighbourhoods hold equal shares of the memory, and the light nodes count for a little.
    weights = [
        node.residuals + sum(map(spans.chain.sizes.__getitem__, node.outputs))
        for node in spans.chain.nodes
    ]
    mean = sum(weights) / count or 1.0
    totals = list(itertools.accumulate(weight + mean / 4 for weight in weights))
    groups = MOST_CUTS + 1 - len(cuts)
    neighbourhoods = itertools.groupby(
        range(1, count), lambda i: int(totals[i - 1] / totals[-1] * groups)
    )
    cuts.update(
        min(near, key=lambda cut: (spans.live_at_cut[cut], -cut)) for _, near in neighbourhoods
    )
    return sorted(cuts)
