"""The schedules worth trying for one version of a model."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from shrink.pass_api.costs import LayerProfile, Spans
from shrink.planner.offers import Offers
from shrink.planner.pieces import Pieces, piece_sizes
from shrink.planner.solver import ParetoPoint, Solver, prune_dominated
from shrink.runtime.plan import Block, Schedule

# Every rewrite must pay for itself, so that none is applied where another alone would do.
_REWRITE_PENALTY = 1.02
_SLOWEST = 100


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    lean_update: bool
    working_bytes: float  # predicted, beyond what is resident
    seconds: float

    @property
    def passes(self) -> frozenset[str]:
        names = {name for block in flatten(self.schedule.blocks) for name in passes_of(block)}
        names |= {"microbatch"} if self.schedule.micro_rows else set()
        names |= {"chunk"} if self.schedule.head_rows else set()
        return frozenset(names | ({"lean-update"} if self.lean_update else set()))


def flatten(blocks: tuple[Block, ...]) -> Iterator[Block]:
    for block in blocks:
        yield block
        yield from flatten(block.inner)


def passes_of(block: Block) -> list[str]:
    if block.kind != "split":
        return [block.kind]
    return [name for name, used in (("microbatch", block.rows), ("tile", any(block.tile))) if used]


def only(schedule: Schedule, names: Collection[str]) -> Schedule:
    """The part of `schedule` that these passes make."""

    def kept(blocks: tuple[Block, ...]) -> Iterator[Block]:
        for block in blocks:
            if not any(name in names for name in passes_of(block)):
                yield from kept(block.inner)
                continue
            rows = block.rows if "microbatch" in names else None
            tile = block.tile if "tile" in names else ()
            yield replace(block, inner=tuple(kept(block.inner)), rows=rows, tile=tile)

    if "microbatch" not in names:
        schedule = replace(schedule, micro_rows=None, micro_statistics=False)
    if "chunk" not in names:
        schedule = replace(schedule, head_start=None, head_rows=None)
    return replace(schedule, blocks=tuple(kept(schedule.blocks)))


def list_candidates(
    survey: LayerProfile, offers: Offers, micro_statistics: bool
) -> list[Candidate]:
    """The first is the model as it is. With `micro_statistics`, the others all use them."""
    batch, rows = survey.batch_size, offers.rows
    loops = rows is not None and (
        rows.with_micro_statistics if micro_statistics else rows.whole_step
    )
    sizes = piece_sizes(batch) if loops else []
    solved = {batch, *sizes[:1], *sizes[len(sizes) // 2 :][:1], *sizes[-1:]}
    largest = max(node.weight_gradients for node in survey.high.nodes)
    found: list[Candidate] = []
    for lean in (False, True) if offers.lean and 20 * largest > survey.resident_bytes else (False,):
        for size in (batch, *sizes):
            solve = size in solved and not (micro_statistics and size == batch)
            found += _at_size(survey, offers, size, lean, solve, micro_statistics)
    plain, *others = found
    return [plain] + [
        candidate
        for candidate in others
        if candidate.seconds <= _SLOWEST * plain.seconds
        and (candidate.schedule.micro_rows or not micro_statistics)
    ]


def _at_size(
    survey: LayerProfile, offers: Offers, rows: int, lean: bool, solve: bool, micro_statistics: bool
) -> Iterator[Candidate]:
    chain, looped = survey.at(rows), rows < survey.batch_size
    count, floor = len(chain.nodes), survey.resident_bytes
    factored = offers.lean.factored if lean and offers.lean and not looped else frozenset()
    copies = 1 if lean or looped else survey.update_copies
    updates = [copies * n.weight_gradients * (i not in factored) for i, n in enumerate(chain.nodes)]
    spans, empty = Spans(chain, updates), Spans(survey.at(0), updates)
    head = offers.chunk.head_start if offers.chunk else None
    solver = Solver(
        spans,
        offers.recompute.nodes - factored if offers.recompute else (),
        Pieces(survey, spans, empty, offers, factored).openings,
        landmarks=[head or 0, *_landmarks(spans, offers, factored)],
        floor=floor,
    )

    def front(stop: int) -> list[ParetoPoint]:
        if stop and solve:
            return solver.front(0, stop)
        return [ParetoPoint(spans.plain(0, stop).peak if stop else 0, spans.seconds(0, stop), ())]

    def candidate(way: ParetoPoint, head_rows: int | None) -> Candidate:
        peak, seconds = way.peak, way.seconds
        if looped:
            weights, pieces = spans.weight_gradients(0, count), survey.batch_size / rows
            update = 0 if lean else max(updates) * (survey.update_copies - 1)
            peak = weights + max(peak, update)
            seconds += 3 * weights / survey.bytes_per_second + survey.loop_seconds
            seconds += spans.forward(0, count) if offers.rows and offers.rows.runs_twice else 0
            seconds *= pieces if pieces.is_integer() else pieces * _REWRITE_PENALTY
        schedule = Schedule(
            way.blocks,
            rows if looped else None,
            micro_statistics and looped,
            head if head_rows else None,
            head_rows,
        )
        draft = Candidate(schedule, lean, peak, seconds)
        return Candidate(schedule, lean, peak, seconds * _REWRITE_PENALTY ** len(draft.passes))

    yield from (candidate(way, None) for way in front(count))
    if head is None or not offers.chunk or not solve:
        return
    positions, weights = rows * offers.chunk.head_positions, spans.weight_gradients(head, count)
    turn = empty.seconds(head, count) + 3 * weights / survey.bytes_per_second + survey.loop_seconds
    for size in piece_sizes(positions):
        extra_bytes = 2 * weights + size / positions * spans.plain(head, count).bare_peak
        extra_seconds = spans.seconds(head, count) + positions / size * turn
        ways = [
            ParetoPoint(p + extra_bytes, s + extra_seconds, blocks) for p, s, blocks in front(head)
        ]
        yield from (candidate(way, size) for way in prune_dominated(ways, floor))


def _landmarks(spans: Spans, offers: Offers, factored: frozenset[int]) -> list[int]:
    """Cuts around the nodes that only some blocks may hold, the heaviest first."""
    nodes, everything = spans.chain.nodes, frozenset(range(len(spans.chain.nodes)))
    special = {*factored, *(offers.chunk.layers if offers.chunk else ())}
    cuts = {cut for index in special for cut in (index, index + 1)}
    for offer in (offers.recompute, offers.rows, offers.tile):
        allowed = offer.nodes if offer else everything
        cuts |= {i for i in range(1, len(nodes)) if (i in allowed) != (i - 1 in allowed)}

    def weight(cut: int) -> float:
        around = nodes[max(cut - 1, 0) : cut + 1]
        return spans.crossing[cut] + sum(node.hidden + node.weight_gradients for node in around)

    return sorted(cuts, key=weight, reverse=True)
