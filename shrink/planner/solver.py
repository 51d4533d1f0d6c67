"""Chooses where to recompute, split and chunk, for every memory limit at once.

A span's front lists the ways to run it forwards and backwards that no other way beats in both
peak and time. A way starts with a first block, which leaves some bytes behind while the rest of
the span runs:

    peak = max(first.peak, first.retained + rest.peak)      time = first.time + rest.time

A recomputed block retains only what it hands on, and is itself any way from its own front, which
is how nesting arises. Blocks begin and end at a bounded number of cuts, so beyond that number the
work grows linearly with the nodes.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shrink.pass_api.costs import Spans
from shrink.runtime.plan import Block

MOST_CUTS = 40
# A way stays on a front only if it saves this share of the peak over a faster one.
_RESOLUTION = 0.015
# Rounding times lets a way with fewer blocks win a tie that is only floating-point noise.
_DIGITS = 10


class ParetoPoint(NamedTuple):
    peak: float
    seconds: float
    blocks: tuple[Block, ...]


class FirstBlock(NamedTuple):
    """Ways to run a first block that all retain the same bytes. Fastest first."""

    retained: float
    ways: Sequence[ParetoPoint]


class Solver:
    def __init__(
        self,
        spans: Spans,
        recomputable: Collection[int],
        openings: Callable[[int, int], Iterable[FirstBlock]] = lambda start, stop: (),
        *,
        landmarks: Iterable[int] = (),
        floor: float = 0,
    ) -> None:
        """`landmarks` are cuts worth having. `floor` is the memory that no schedule saves."""
        self._spans, self._other_openings, self._floor = spans, openings, floor
        count = len(spans.chain.nodes)
        self._barred = [0, *itertools.accumulate(i not in recomputable for i in range(count))]
        self.cuts = choose_cuts(spans, landmarks)
        self._fronts: dict[tuple[int, int], list[ParetoPoint]] = {}
        self._openings: dict[tuple[int, int], list[FirstBlock]] = {}
        self._tables: dict[int, np.ndarray] = {}

    def front(self, start: int, stop: int) -> list[ParetoPoint]:
        """Fastest first, and so with falling peaks."""
        if (start, stop) not in self._fronts:
            ways = [way for opening in self._unrepeated(start, stop) for way in opening.ways]
            inner = self.cuts[bisect.bisect(self.cuts, start) : bisect.bisect_left(self.cuts, stop)]
            pairs = [
                (opening, self.front(cut, stop))
                for cut in inner
                for opening in (*self._unrepeated(start, cut), *self._recomputed(start, cut))
            ]
            ways += self._joined(pairs) if pairs else []
            self._fronts[start, stop] = prune_dominated(ways, self._floor)
        return self._fronts[start, stop]

    def _joined(
        self, pairs: Sequence[tuple[FirstBlock, Sequence[ParetoPoint]]]
    ) -> Iterator[ParetoPoint]:
        """Of all ways to run an opening and then its rest, those that no faster one undercuts."""
        tables = [
            _followed_by(self._table(opening.ways), opening.retained, self._table(rest))
            for opening, rest in pairs
        ]
        owners = np.repeat(np.arange(len(pairs)), [table.shape[1] for table in tables])
        peaks, seconds, blocks, firsts, laters = np.concatenate(tables, axis=1)
        order = np.lexsort((blocks, peaks, seconds.round(_DIGITS)))
        least = np.minimum.accumulate(peaks[order])
        for index in order[np.diff(least, prepend=math.inf) < 0]:
            opening, rest = pairs[owners[index]]
            both = opening.ways[int(firsts[index])].blocks + rest[int(laters[index])].blocks
            yield ParetoPoint(float(peaks[index]), float(seconds[index]), both)

    def _table(self, ways: Sequence[ParetoPoint]) -> np.ndarray:
        """Peaks, times and numbers of blocks. Every front lives as long as the solver."""
        if id(ways) not in self._tables:
            self._tables[id(ways)] = np.array([(p, s, len(blocks)) for p, s, blocks in ways]).T
        return self._tables[id(ways)]

    def _unrepeated(self, start: int, stop: int) -> list[FirstBlock]:
        if (start, stop) not in self._openings:
            plain = self._spans.plain(start, stop)
            way = ParetoPoint(plain.peak, self._spans.seconds(start, stop), ())
            others = self._other_openings(start, stop)
            self._openings[start, stop] = [
                FirstBlock(plain.retained, [way]),
                *(
                    FirstBlock(kept, prune_dominated(ways, self._floor))
                    for kept, ways in others
                    if ways
                ),
            ]
        return self._openings[start, stop]

    def _recomputed(self, start: int, stop: int) -> list[FirstBlock]:
        plain = self._spans.plain(start, stop)
        if self._barred[start] != self._barred[stop] or plain.handed >= plain.retained:
            return []
        if (-1 - start, stop) not in self._openings:
            again, held = (
                self._spans.forward(start, stop),
                self._spans.weight_gradients(start, stop),
            )
            ways = [
                ParetoPoint(peak + held, seconds + again, (Block("recompute", start, stop, inner),))
                for peak, seconds, inner in self.front(start, stop)
            ]
            self._openings[-1 - start, stop] = [FirstBlock(plain.handed, ways)]
        return self._openings[-1 - start, stop]


def _followed_by(first: np.ndarray, retained: float, rest: np.ndarray) -> np.ndarray:
    """Each way of either side, with the other's fastest that does not raise its peak.

    The rows are those of a table, and then the two ways' positions.
    """
    ahead, behind = first[0], retained + rest[0]
    i = np.concatenate([np.arange(len(ahead)), np.searchsorted(-ahead, -behind)])
    j = np.concatenate([np.searchsorted(-behind, -ahead), np.arange(len(behind))])
    exists = (i < len(ahead)) & (j < len(behind))
    i, j = i[exists], j[exists]
    return np.array([np.maximum(ahead[i], behind[j]), *(first[1:, i] + rest[1:, j]), i, j])


def prune_dominated(ways: Iterable[ParetoPoint], floor: float) -> list[ParetoPoint]:
    kept: list[ParetoPoint] = []
    least = math.inf
    for way in sorted(ways, key=lambda w: (round(w.seconds, _DIGITS), w.peak, len(w.blocks))):
        if way.peak + floor < (least + floor) * (1 - _RESOLUTION):
            kept.append(way)
            least = way.peak
    return kept


def choose_cuts(spans: Spans, landmarks: Iterable[int] = ()) -> list[int]:
    """Every position in a small graph. In a large one, the narrowest in each neighbourhood."""
    count = len(spans.chain.nodes)
    if count < MOST_CUTS:
        return list(range(count + 1))
    cuts = {0, count, *itertools.islice(dict.fromkeys(landmarks), MOST_CUTS // 3)}
    # Neighbourhoods hold equal shares of the memory, and the light nodes count for a little.
    weights = [
        node.hidden + sum(map(spans.chain.sizes.__getitem__, node.outputs))
        for node in spans.chain.nodes
    ]
    mean = sum(weights) / count or 1.0
    totals = list(itertools.accumulate(weight + mean / 4 for weight in weights))
    groups = MOST_CUTS + 1 - len(cuts)
    neighbourhoods = itertools.groupby(
        range(1, count), lambda i: int(totals[i - 1] / totals[-1] * groups)
    )
    cuts.update(
        min(near, key=lambda cut: (spans.crossing[cut], -cut)) for _, near in neighbourhoods
    )
    return sorted(cuts)
