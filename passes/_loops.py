"""What the passes that loop share: sizes, the cost of a split block, and their summaries."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from shrink.ir.shapes import ShapeInfo
from shrink.pass_api import Block, BlockOption
from shrink.pass_api.costs import Spans
from shrink.pass_api.schedules import StepCosts
from shrink.runtime.analysis.tiled_spans import MOST_NORMALIZATIONS

_MOST_PARTS = 4  # of a summary


class Tiles(NamedTuple):
    sides: tuple[int | None, ...]
    number: int
    share: float  # of the whole that one covers, with its halo


def uneven_sizes(total: int) -> set[int]:
    """Sizes below `total`, falling by about a fifth at a time."""
    return {-(-total // round(1.25**step + 1)) for step in range(total.bit_length() * 4)} - {total}


def loop_sizes(total: int) -> list[int]:
    """Those, or divisors that are nearly as large, since they leave no remainder."""
    sizes = uneven_sizes(total)
    divisors = [size for size in range(1, min(total // 2, 4096) + 1) if total % size == 0]
    near = {size: [d for d in divisors if 0.85 * size <= d <= size] for size in sizes}
    return sorted({max(found, default=size) for size, found in near.items()}, reverse=True)


def looping_twice(sizes: Iterable[int], total: int) -> list[int]:
    """For a loop that takes the rows left over apart. XLA must not see a count of one."""
    return sorted({min(size, total // 2) for size in sizes}, reverse=True)


def split_blocks(
    costs: StepCosts,
    start: int,
    stop: int,
    splits: Sequence[tuple[int, Tiles]],
    *,
    runs_once: bool = False,
    gathering: Container[int] = (),
) -> Iterator[BlockOption]:
    """A block for each of `splits`: the rows of a micro-batch, and the tiles of a sample.

    The block loops forwards, and then again for its gradients, unless it `runs_once`. More loops
    gather the batch's statistics, and each sample's for the nodes in `gathering`.
    """
    spans, profile = costs.spans, costs.profile
    nodes = spans.chain.nodes[start:stop]
    norms = [i for i, node in enumerate(nodes, start) if node.normalizes or i in gathering]
    if not splits or len(norms) > MOST_NORMALIZATIONS:
        return

    def all_loops(of: Spans) -> float:
        # One loop gathers a layer's moments, and one their gradients, which skips the weights'.
        moments = sum(
            of.forward(start, norm + 1) + of.forward(start, stop) + of.backward(norm, stop) / 2
            for norm in norms
        )
        return (
            moments + (0 if runs_once else of.forward_again(start, stop)) + of.seconds(start, stop)
        )

    weights, entering = spans.weight_gradients(start, stop), spans.entering_gradients(start, stop)
    edges = spans.gradients[stop] + entering  # these gradients exist whole
    fixed_bytes, fixed_seconds = costs.fixed.plain(start, stop).bare_peak, all_loops(costs.fixed)
    varying_bytes = spans.plain(start, stop).bare_peak - fixed_bytes + entering
    loops = 1 if runs_once else 2 + 2 * len(norms)
    varying_seconds = all_loops(spans) - fixed_seconds + profile.accumulation_seconds(loops * edges)
    iteration = fixed_seconds + profile.accumulation_seconds(weights)
    iteration += 4 * loops * profile.loop_seconds  # slices and pastes in and out
    hungriest = sorted(nodes, key=lambda node: -node.scratch(1, 1))[:3]
    for rows, tiles in splits:
        iterations = -(-costs.rows // rows) * tiles.number
        share = rows / costs.rows * tiles.share
        scratch = max(node.scratch(rows, tiles.share) for node in hungriest)
        owners: dict[str, tuple[str, ...]] = {"microbatch": ("rows",)} if rows < costs.rows else {}
        owners |= {"tile": ("tile",)} if tiles.sides else {}
        micro_rows = rows if rows < costs.rows else None
        yield BlockOption(
            Block("split", start, stop, rows=micro_rows, tile=tiles.sides, owners=owners),
            # The weights' gradients exist twice: the sum, and this iteration's.
            edges + 2 * weights + (fixed_bytes + share * varying_bytes + scratch),
            iterations * (iteration + share * varying_seconds),
        )


def layers_in(shapes: ShapeInfo, blocks: Sequence[Block]) -> tuple[str, ...]:
    names = (node.name for block in blocks for node in shapes.nodes[block.start : block.stop])
    return tuple(dict.fromkeys(names))


def span_of(shapes: ShapeInfo, block: Block) -> str:
    return " to ".join(dict.fromkeys(shapes.nodes[i].name for i in (block.start, block.stop - 1)))


def summary(parts: Sequence[str]) -> str:
    if len(parts) > _MOST_PARTS:
        parts = [*parts[: _MOST_PARTS - 1], f"{len(parts) - _MOST_PARTS + 1} more likewise"]
    return f"Runs {'; '.join(parts)}."
