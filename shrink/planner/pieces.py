"""What a span costs when it runs in pieces: by rows, by windows, or as a chunked layer."""

from collections.abc import Iterator

from shrink.pass_api.costs import LayerProfile, Spans
from shrink.planner.offers import Offers, Windows
from shrink.planner.solver import FirstBlock, ParetoPoint
from shrink.runtime.plan import Block

# Each level of BatchNormalization in a block adds two loops over it to the traced step.
_MOST_NORMALIZATIONS = 3
_WHOLE = Windows((), 1, 1.0)


class Pieces:
    def __init__(
        self,
        survey: LayerProfile,
        spans: Spans,
        empty: Spans,
        offers: Offers,
        barred: frozenset[int],
    ) -> None:
        """`empty` is the chain at no rows: what a piece costs however small it is."""
        self._survey, self._spans, self._empty, self._offers = survey, spans, empty, offers
        self._barred, self._rows = barred, round(spans.chain.rows)

    def openings(self, start: int, stop: int) -> Iterator[FirstBlock]:
        if self._barred.isdisjoint(range(start, stop)):
            yield FirstBlock(self._spans.plain(start, stop).handed, list(self._splits(start, stop)))
        if self._offers.chunk and stop == start + 1:
            yield from self._chunks(start)

    def _splits(self, start: int, stop: int) -> Iterator[ParetoPoint]:
        offers, positions, spans = self._offers, range(start, stop), self._spans
        nodes = spans.chain.nodes[start:stop]
        norms = [index for index in positions if spans.chain.nodes[index].normalizes]
        if len(norms) > _MOST_NORMALIZATIONS:
            return
        by_rows = offers.rows is not None and offers.rows.nodes.issuperset(positions)
        ways = [(rows, _WHOLE) for rows in piece_sizes(self._rows)] if by_rows else []
        if offers.tile and offers.tile.nodes.issuperset(positions):
            rows = 1 if by_rows else self._rows
            ways += [(rows, windows) for windows in offers.tile.windows(start, stop)]
        once = offers.tile and stop == start + 1 and start in offers.tile.run_once
        ways = [(rows, windows) for rows, windows in ways if windows.tile or not once]
        if not ways:
            return

        def passes(costs: Spans) -> float:
            gathering = sum(
                costs.forward(start, norm + 1)
                + costs.forward(start, stop)
                + costs.backward(norm, stop) / 2
                for norm in norms
            )
            return gathering + (not once) * costs.forward(start, stop) + costs.seconds(start, stop)

        weights, entering = (
            spans.weight_gradients(start, stop),
            spans.entering_gradients(start, stop),
        )
        edges = spans.gradients[stop] + entering
        fixed_bytes, fixed_seconds = self._empty.plain(start, stop).bare_peak, passes(self._empty)
        varying_bytes = spans.plain(start, stop).bare_peak - fixed_bytes + entering
        loops = 1 if once else 2 + 2 * len(norms)
        varying_seconds = (
            passes(spans) - fixed_seconds + 3 * loops * edges / self._survey.bytes_per_second
        )
        turn = fixed_seconds + 3 * weights / self._survey.bytes_per_second
        turn += 4 * loops * self._survey.loop_seconds
        hungry = sorted(nodes, key=lambda node: -node.scratch(1))[:3]
        for rows, windows in ways:
            count = -(-self._rows // rows) * windows.count
            share = rows / self._rows * windows.share
            piece = (
                fixed_bytes
                + share * varying_bytes
                + max(n.scratch(rows, windows.share) for n in hungry)
            )
            block = Block(
                "split", start, stop, (), rows if rows < self._rows else None, windows.tile
            )
            yield ParetoPoint(
                edges + 2 * weights + piece, count * (turn + share * varying_seconds), (block,)
            )

    def _chunks(self, index: int) -> Iterator[FirstBlock]:
        spans, stop = self._spans, index + 1
        options = self._offers.chunk.layers.get(index, ()) if self._offers.chunk else ()
        node, handed = spans.chain.nodes[index], spans.plain(index, stop).handed
        edges = spans.gradients[stop] + spans.entering_gradients(index, stop)
        for chunks in options:
            kept = chunks.kept_bytes_per_row * self._rows
            inside = max(node.hidden + node.backward_work - kept, 0) / chunks.count
            peak = (
                edges + 2 * node.weight_gradients + 2.5 * kept + inside + node.scratch(self._rows)
            )
            turn = 10 * self._survey.loop_seconds + 2 * kept / self._survey.bytes_per_second
            seconds = spans.seconds(index, stop) + node.forward_seconds + chunks.count * turn
            block = Block("chunk", index, stop, length=chunks.length, count=chunks.count)
            yield FirstBlock(handed + kept, [ParetoPoint(peak, seconds, (block,))])


def piece_sizes(total: int) -> list[int]:
    """Sizes below `total`, falling by about a fifth at a time. Divisors leave no odd piece."""
    sizes = {-(-total // round(1.25**step + 1)) for step in range(total.bit_length() * 4)} - {total}
    divisors = [size for size in range(1, min(total // 2, 4096) + 1) if total % size == 0]
    near = {size: [d for d in divisors if 0.85 * size <= d <= size] for size in sizes}
    return sorted({max(found, default=size) for size, found in near.items()}, reverse=True)
