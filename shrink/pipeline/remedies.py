"""Looks for the nearest change that makes a refused model fit, at the cost of a few estimates."""

import contextlib
import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from shrink.errors import ShrinkError
from shrink.estimator.profiles import default_reserve, guarded_peak
from shrink.estimator.step import batch_bytes, estimate_step
from shrink.options import Options
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.pass_manager import PassManager
from shrink.planner.choice import Choice
from shrink.planner.policy import Stack, TierPolicy
from shrink.progress import announce
from shrink.reporting.remedies import smaller_batch, smallest_card, what_would_fit
from shrink.sizes import format_size
from shrink.tiers import TIERS, Tier, up_to

# Of a pass that the user did not ask for, or of a trace at another size. The refusal matters more.
_FAULTS = (ShrinkError, ValueError, TypeError, tf.errors.OpError)
# A schedule's predicted memory, as a share of the room beside the weights.
_EASY, _HOPELESS = 0.7, 1.1


def remedies(
    manager: PassManager, costs: CostModel, best: Choice, budget: int, held: int, options: Options
) -> list[str]:
    """`best` is the smallest plan that the options allow, and `held` the reserve."""
    announce("No plan fits. Looking for what would")
    workload, limit, tier, rows, card = manager.workload, budget - held, None, None, None
    with contextlib.suppress(*_FAULTS):
        tier = _gentlest_tier(manager, costs, best, limit, options)
    with contextlib.suppress(*_FAULTS):
        rows = _batch_size(manager, costs, best, limit)
    # A reserve above the usual one may be for other tensors, which any card would hold too.
    extra = max(0, held - default_reserve(workload.device, budget, workload.card))
    after = costs.estimate(best.stack, best.schedule)
    peak = guarded_peak(workload.device, after.peak_bytes, after.margin_bytes)
    if workload.device == "gpu":
        card = smallest_card(peak, lambda size: max(held, default_reserve("gpu", size) + extra))
    others = []
    if options.held_bytes and best.peak_bytes <= limit + options.held_bytes:
        others.append(f"the {format_size(options.held_bytes)} that other tensors hold, once freed")
    elif extra and peak <= limit + extra:
        others.append(f"the usual reserve of {format_size(held - extra)}")
    return what_would_fit(budget, tier, rows, card, others)


def _gentlest_tier(
    manager: PassManager, costs: CostModel, best: Choice, limit: int, options: Options
) -> Tier | None:
    if batch_bytes(manager.workload) > limit:
        return None
    for tier in TIERS[len(up_to(options.allow)) :]:
        with _allowing(tier, manager, costs, options):
            stacks = TierPolicy(costs, limit, tier, options.max_slowdown).last_resorts()
            if any(_fits(manager, costs, stack, best, limit) for stack in stacks):
                return tier
    return None


def _fits(manager: PassManager, costs: CostModel, stack: Stack, best: Choice, limit: int) -> bool:
    """The profile of single layers rules out what is hopeless, and picks what to trace."""
    room, approximate = limit - costs.resident_bytes(stack), costs.has_approximate_schedules()
    working = best.peak_bytes - costs.resident_bytes(best.stack)
    has_same_layers = len({id(manager.variant(s).workload.model) for s in (stack, best.stack)}) == 1
    if has_same_layers and not approximate and working > _HOPELESS * room:
        return False
    candidates = costs.lean_candidates(stack, approximate)
    # How far off the profile was for the one plan that is known.
    ratio = working / max(best.candidate.working_bytes, 1)
    least = min(candidates, key=lambda each: (each.working_bytes, each.seconds))
    if least.working_bytes * min(ratio, 1) > _HOPELESS * room:
        return False
    # A faster schedule has fewer loops, so it is also traced sooner.
    easy = [each for each in candidates if each.working_bytes * max(ratio, 1) <= _EASY * room]
    trials = [min(easy, key=lambda each: each.seconds, default=least), least]
    return any(costs.demand(costs.estimate(stack, each.schedule)) <= limit for each in trials)


@contextlib.contextmanager
def _allowing(
    tier: Tier, manager: PassManager, costs: CostModel, options: Options
) -> Iterator[None]:
    """The same manager and cost model go on, so that nothing is traced twice."""
    before = manager.excluded, costs.may_approximate
    manager.excluded = PassManager(
        manager.workload, dataclasses.replace(options, allow=tier)
    ).excluded
    costs.may_approximate = True
    try:
        yield
    finally:
        manager.excluded, costs.may_approximate = before


def _batch_size(manager: PassManager, costs: CostModel, best: Choice, limit: int) -> int | None:
    """Over all replicas. A schedule also runs batches that are smaller than its own."""
    workload = manager.variant(best.stack).workload
    if workload.model.inputs[0].shape[0]:
        return None

    def peak_at(rows: int) -> int:
        smaller = dataclasses.replace(workload, batch_size=rows)
        return costs.demand(estimate_step(smaller, best.schedule))

    fixed = costs.resident_bytes(best.stack) - batch_bytes(workload)
    if best.schedule.micro_rows == 1:  # only what holds the whole batch can shrink further
        live = costs.estimate(best.stack, best.schedule).live
        whole = (t.bytes for t in live if workload.batch_size in t.shape[:1])
        fixed = max(fixed, best.peak_bytes - sum(whole))
    rows = smaller_batch(workload.batch_size, best.peak_bytes, fixed, limit, peak_at)
    return rows and rows * workload.replicas
