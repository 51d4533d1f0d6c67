"""What each pass did for a chosen plan, or why it did nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

from shrink.estimator.simulate import Simulation
from shrink.pass_api.rewrites import Declined, Rewrite
from shrink.pipeline.bench import Bench
from shrink.planner.candidates import flatten, only, passes_of
from shrink.planner.ladder import Choice
from shrink.runtime.plan import Block, Schedule

_ORDER = ("microbatch", "chunk", "tile", "recompute", "lean-update")
# Worth a note: the approximate way to split BatchNormalization would take this share of the time.
_MUCH_FASTER = 0.75
_MOST_OBSTACLES = 4


def applied(bench: Bench, choice: Choice, described: Sequence[Rewrite]) -> list[dict[str, Any]]:
    """Each rewrite, with what it saves and costs on top of those listed before it."""
    steps = [(r, bench.variant(choice.stack[: i + 1]).estimate()) for i, r in enumerate(described)]
    steps += _scheduled(bench, choice)
    entries, before = [], bench.before
    for rewrite, after in steps:
        entries.append({
            "name": rewrite.name,
            "tier": rewrite.tier,
            "layers": list(rewrite.layers),
            "summary": rewrite.summary,
            "saved_bytes": before.peak_bytes - after.peak_bytes,
            "slowdown": round(after.seconds / before.seconds, 3),
        })  # fmt: skip
        before = after
    return entries


def skipped(bench: Bench, choice: Choice) -> list[dict[str, str]]:
    used = {rewrite.name for rewrite in choice.stack} | choice.trial.candidate.passes

    def reason(name: str) -> str:
        if name in bench.excluded:
            return bench.excluded[name]
        if not used:
            return "the model fits as it is"
        tier = bench.passes[name].tier
        if tier != "exact" and choice.tier in ("exact", "approximate") and tier != choice.tier:
            return f"an {choice.tier} plan fits"
        proposal = bench.proposal(choice.stack if tier == "exact" else (), name)
        return (
            proposal.reason if isinstance(proposal, Declined) else "the best plan does without it"
        )

    return [{"name": name, "reason": reason(name)} for name in bench.passes if name not in used]


def obstacles(bench: Bench) -> list[str]:
    """The user's code that exact passes had to leave whole, and why."""
    variant = bench.variant(())
    if all(name in bench.excluded for name in ("recompute", "microbatch")):
        return []
    rows = bench.proposal((), "microbatch")
    reason = rows.reason if isinstance(rows, Declined) else rows.why_no_loop
    is_obstacle = "microbatch" not in bench.excluded and variant.workload.batch_size > 1
    found = [f"The step cannot run in micro-batches: {reason}."] if reason and is_obstacle else []
    for node in variant.layout.nodes if len(variant.layout.nodes) > 1 else ():
        if reason := variant.layout.executor.effects(node).why_not_replayable:
            found.append(f"The layer '{node.name}' cannot be recomputed: {reason}.")
    return found[:_MOST_OBSTACLES]


def statistics_note(bench: Bench, choice: Choice) -> list[str]:
    """Mentions per-micro-batch statistics where they would be much faster."""
    chosen = choice.trial.candidate
    if choice.slowdown * _MUCH_FASTER < 1 or chosen.schedule.micro_statistics:
        return []
    rows = bench.proposal(choice.stack, "microbatch") if "microbatch" in bench.passes else None
    if not getattr(rows, "with_micro_statistics", False):
        return []
    others = [
        c for c in bench.candidates(choice.stack, True) if c.working_bytes <= chosen.working_bytes
    ]
    share = min((other.seconds for other in others), default=chosen.seconds) / chosen.seconds
    if share > _MUCH_FASTER:
        return []
    return [
        f"Taking BatchNormalization's statistics per micro-batch would need about {share:.0%} of "
        "this plan's time, but is approximate. To choose it, allow the approximate tier and set "
        f"max_slowdown below {choice.slowdown:.1f}."
    ]


def _scheduled(bench: Bench, choice: Choice) -> Iterator[tuple[Rewrite, Simulation]]:
    candidate, variant = choice.trial.candidate, bench.variant(choice.stack)
    schedule, so_far = candidate.schedule, set()
    for name in (name for name in _ORDER if name in candidate.passes):
        so_far.add(name)
        if name == "lean-update":
            rewrite = bench.proposal(choice.stack, name).rewrites[0]
        else:
            rewrite = _describe(name, schedule, [node.name for node in variant.layout.nodes])
        yield rewrite, variant.estimate(only(schedule, so_far), "lean-update" in so_far)


def _describe(name: str, schedule: Schedule, nodes: Sequence[str]) -> Rewrite:
    blocks = [block for block in flatten(schedule.blocks) if name in passes_of(block)]
    layers = [node for block in blocks for node in nodes[block.start : block.stop]]

    def span(block: Block) -> str:
        return " to ".join(dict.fromkeys([nodes[block.start], nodes[block.stop - 1]]))

    if name == "recompute":
        count = f"{len(blocks)} segments" if len(blocks) > 1 else span(blocks[0])
        parts = [f"{count} again in the backward pass"]
    elif name == "tile":
        sides = ("×".join(str(side or "all") for side in block.tile) for block in blocks)  # noqa: RUF001
        parts = [f"{span(b)} in windows of {side}" for b, side in zip(blocks, sides, strict=True)]
    elif name == "chunk":
        parts = [f"{span(block)} {block.length} positions at a time" for block in blocks]
        if schedule.head_rows:
            layers += nodes[schedule.head_start :]
            parts.append(f"the output layer and loss {schedule.head_rows} positions at a time")
    else:
        parts = [f"{span(block)} in pieces of {block.rows}" for block in blocks]
        if schedule.micro_rows:
            layers = list(nodes)
            parts.insert(0, f"the batch in pieces of {schedule.micro_rows}, for one update")
    if len(parts) > 4:
        parts[3:] = [f"{len(parts) - 3} more likewise"]
    summary, unique = f"Runs {'; '.join(parts)}.", tuple(dict.fromkeys(layers))
    if name == "microbatch" and schedule.micro_statistics:
        summary += " BatchNormalization takes its statistics from each piece."
        return Rewrite(name, "approximate", unique, summary)
    return Rewrite(name, "exact", unique, summary)
