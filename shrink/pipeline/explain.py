"""The report on a plan: what each pass did, or why it did nothing."""

import dataclasses
import itertools
from collections.abc import Iterator

import keras

from shrink import card, process_memory
from shrink.estimator.step import profile_of
from shrink.ir.carry import what_was_lost
from shrink.pass_api import Declined, SchedulePass
from shrink.pass_api.passes import Pass
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.pass_manager import PassManager
from shrink.planner.choice import Choice
from shrink.planner.ownership import only
from shrink.read.frontend import Job
from shrink.reporting.accounting import SkippedPass, Stage, applied_passes
from shrink.reporting.contents import FORMAT, ReportData, memory_of
from shrink.runtime.model import plan_of
from shrink.runtime.plan import Allowance
from shrink.validate.results import AppliedPlan, Validation

# Worth a note: an approximate schedule would take this share of the time.
_MUCH_FASTER = 0.75
_MOST_OBSTACLES = 4
_SLACK = 0.06  # of what a plan may take: the most that other tensors may use without a warning


def report_on(
    plan: AppliedPlan,
    job: Job,
    manager: PassManager,
    costs: CostModel,
    allowance: Allowance,
    validation: Validation | None,
    notes: list[str],
    warnings: list[str],
) -> ReportData:
    workload, choice = job.workload, plan.choice
    notes = [*job.notes, *notes, *_faster_approximation(manager, costs, choice)]
    return {
        "format": FORMAT,
        "model": job.opened.model.name,
        "mode": "train",
        "budget_bytes": allowance.budget_bytes,
        "reserve_bytes": _reserve(plan, allowance),
        "device": workload.device,
        "xla": profile_of(workload).xla,
        "batch_size": job.batch_size,
        "replicas": workload.replicas,
        "tier": choice.tier,
        "weights": "fresh" if workload.fresh_weights or job.is_untrained else "trained",
        "before": memory_of(plan.before),
        "after": memory_of(plan.after)
        | {"slowdown": round(plan.after.seconds / plan.before.seconds, 3)},
        "passes": applied_passes(plan.before.peak_bytes, _stages(plan, manager, costs)),
        "skipped": _skipped(manager, choice),
        "validation": validation.summary if validation else None,
        "export": None,
        "notes": notes + (obstacles(manager) if choice.passes else []),
        "warnings": warnings,
    }


def warnings_on(
    plan: AppliedPlan, job: Job, model: keras.Model, budget: int, validation: Validation | None
) -> list[str]:
    found = [*what_was_lost(job.opened.model, model), *job.alerts]
    found += card.alerts(budget, plan.workload.card) + (validation.unchecked if validation else [])
    how = plan_of(model)
    if plan.workload.own_loop and how and (how.loss_scaling or how.compact_optimizer):
        found.append(
            "This plan changed the optimizer. In your loop, train with the result's `optimizer`, "
            "and pass the loss through its `scale_loss`."
        )
    if validation and validation.summary["quality"]:
        return found
    return found + [
        f"{rewrite.name} changed the model's architecture, and what that costs in quality was "
        f"not measured. {rewrite.summary} Give data to measure it, or allow only gentler tiers."
        for rewrite in plan.rewrites
        if rewrite.tier == "structural"
    ]


def held_beside(plan: AppliedPlan, job: Job, model: keras.Model, allowance: Allowance) -> list[str]:
    """A warning if this process holds more on the device than the budget has to spare."""
    held = process_memory.foreign_bytes(model, job.opened.model, plan.workload.device)
    reserve = _reserve(plan, allowance)
    # Most of a GPU's reserve lies outside the pool.
    slack = min(reserve / 4, _SLACK * (allowance.budget_bytes - reserve))
    return [process_memory.how_to_free(held)] if held > allowance.spare_bytes + slack else []


def obstacles(manager: PassManager) -> list[str]:
    """The user's code that exact passes had to leave whole, and why."""
    return list(itertools.islice(manager.obstacles(), _MOST_OBSTACLES))


def _reserve(plan: AppliedPlan, allowance: Allowance) -> int:
    return allowance.budget_bytes - allowance.spare_bytes - plan.after.peak_bytes


def _stages(plan: AppliedPlan, manager: PassManager, costs: CostModel) -> Iterator[Stage]:
    stack, names, found = plan.choice.stack, list[str](), plan.before
    rewrites, untraced = [*plan.rewrites, *plan.scheduled], set[str]()
    if plan.scheduled and costs.is_costly(stack):  # a trace only for the report is not worth it
        options = manager.schedule_options(stack)
        untraced = {each.name for each in plan.scheduled[:-1] if options[each.name].constant_fields}
    for count, rewrite in enumerate(rewrites, start=1):
        names.append(rewrite.name)
        if rewrite.name in untraced:
            summary = f"{rewrite.summary} What it saves is counted with the next pass."
            rewrite = dataclasses.replace(rewrite, summary=summary)
        else:
            found = costs.estimate(stack[:count], only(plan.choice.schedule, names))
        yield Stage(rewrite, found.peak_bytes, found.seconds / plan.before.seconds)


def _skipped(manager: PassManager, choice: Choice) -> list[SkippedPass]:
    def reason(name: str, each: Pass) -> str:
        if name in manager.excluded:
            return manager.excluded[name]
        if not choice.passes:
            return "the model fits as it is"
        if each.tier != "exact" and choice.tier not in ("structural", each.tier):
            return f"an {choice.tier} plan fits"
        found = manager.proposal(choice.stack if isinstance(each, SchedulePass) else (), name)
        return found.reason if isinstance(found, Declined) else "the best plan does without it"

    unused = {name: each for name, each in manager.passes.items() if name not in choice.passes}
    return [{"name": name, "reason": reason(name, each)} for name, each in unused.items()]


def _faster_approximation(manager: PassManager, costs: CostModel, choice: Choice) -> list[str]:
    if choice.slowdown * _MUCH_FASTER < 1 or choice.schedule.is_approximate:
        return []
    options = manager.schedule_options(choice.stack).values()
    subject = next((each.approximation for each in options if each.approximation), "")
    chosen, times = choice.candidate, []
    # A note is not worth solving for every size of micro-batch.
    for listing in (costs.unblocked_candidates, costs.lean_candidates) if subject else ():
        others = listing(choice.stack, True)
        if times := [each.seconds for each in others if each.working_bytes <= chosen.working_bytes]:
            break
    if not times or (share := min(times) / chosen.seconds) > _MUCH_FASTER:
        return []
    return [
        f"{subject} would need about {share:.0%} of this plan's time, but is approximate. To "
        f"choose it, allow the approximate tier and set max_slowdown below {choice.slowdown:.1f}."
    ]
