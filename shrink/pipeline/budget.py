"""What a plan may take of a budget, and what to say when none fits."""

import functools
from collections import defaultdict
from collections.abc import Iterator

from shrink.errors import BudgetError
from shrink.estimator.profiles import default_reserve
from shrink.estimator.simulate import Simulation
from shrink.ir.workload import Workload
from shrink.options import Options
from shrink.pass_api import Declined, ScheduleOptions, SchedulePass
from shrink.pipeline import bounds
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.explain import obstacles
from shrink.pipeline.pass_manager import PassManager
from shrink.pipeline.remedies import remedies
from shrink.planner.choice import Choice
from shrink.reporting.contents import tensor_groups
from shrink.reporting.text import some_of
from shrink.sizes import format_budget, format_size, least_budget
from shrink.tiers import up_to

_LISTED_GROUPS = 3


def reserve_for(budget: int, workload: Workload, options: Options) -> int:
    """With what the rest of the process holds."""
    reserve = options.reserve_bytes
    if reserve is None:
        reserve = default_reserve(workload.device, budget, workload.card)
    return reserve + options.held_bytes


def nothing_fits(
    manager: PassManager, costs: CostModel, budget: int, options: Options
) -> BudgetError:
    """Says what holds the peak, why the passes leave it, and what would fit."""
    best = bounds.smallest(costs, options.allow)
    reserve = functools.partial(reserve_for, workload=manager.workload, options=options)
    smallest, held = least_budget(best.peak_bytes, reserve), reserve(budget)
    after, resident = costs.estimate(best.stack, best.schedule), costs.resident_bytes(best.stack)
    taken = f"{format_size(held - options.held_bytes)} is held in reserve"
    if options.held_bytes:
        taken += f" and {format_size(options.held_bytes)} by other tensors of this process"
    lines = [
        f"No plan fits {format_size(budget)}, of which {taken}.",
        f"As it is, the model takes {_in_parts(costs.before)}.",
    ]
    if best.passes:
        lines.append(f"With {', '.join(best.passes)} it takes {_in_parts(after)}.")
    lines += ["The largest tensors at that peak:", *_largest(after)]
    is_too_heavy = resident > budget - held
    if is_too_heavy:
        lines.append(
            f"The weights, the optimizer's state and the batch alone take {format_size(resident)}, "
            "however the step is run."
        )
    found = obstacles(manager)
    reasons = list(_why_not_less(manager, best, after, found, is_too_heavy=is_too_heavy))
    if harsher := _beyond_the_tier(manager, options):
        reasons.append(f"  - {', '.join(harsher)}: harsher than the {options.allow} tier")
    if reasons:
        lines += ["Why the passes save no more:", *reasons]
    lines += found
    left_out = sorted(manager.kept_from_own_step)
    lines += [f"{name} was left out because {manager.excluded[name]}." for name in left_out]
    if options.passes is not None and (others := manager.passes.keys() - set(options.passes)):
        lines.append(f"These passes were not chosen: {', '.join(sorted(others))}.")
    lines.append(f"The smallest budget within reach is {format_budget(smallest)}.")
    lines += remedies(manager, costs, best, budget, held, options)
    return BudgetError("\n".join(lines), smallest)


def _in_parts(simulation: Simulation) -> str:
    parts = sorted(simulation.parts.items(), key=lambda part: -part[1])
    shares = ", ".join(f"{name} {format_size(size)}" for name, size in parts if size)
    return f"{format_size(simulation.peak_bytes)}: {shares}"


def _largest(simulation: Simulation) -> Iterator[str]:
    for group in tensor_groups(simulation.live)[:_LISTED_GROUPS]:
        count = f"{group['count']} of " if group["count"] > 1 else ""
        yield (
            f"  - {format_size(group['bytes'])}: {count}{group['shape']} in "
            f"{some_of(group['layers'])} ({group['part']})"
        )


def _why_not_less(
    manager: PassManager, best: Choice, after: Simulation, said: list[str], *, is_too_heavy: bool
) -> Iterator[str]:
    """A line for each reason. Where the weights alone are too large, no schedule is relevant."""
    by_reason, holder = defaultdict(list), _holder(after)
    for name, each in manager.passes.items():
        is_schedule = isinstance(each, SchedulePass)
        if name in manager.excluded or (is_schedule and is_too_heavy):
            continue
        proposal = manager.proposal(best.stack if is_schedule else (), name)
        if isinstance(proposal, Declined):
            if not any(proposal.reason in sentence for sentence in said):
                by_reason[proposal.reason].append(name)
        elif isinstance(proposal, ScheduleOptions) and _leaves_out(manager, best, proposal, holder):
            by_reason[f"does not apply to {holder!r}"].append(name)
        elif name not in best.passes:
            by_reason["the smallest plan gains nothing from it"].append(name)
    return (f"  - {', '.join(names)}: {reason}" for reason, names in by_reason.items())


def _beyond_the_tier(manager: PassManager, options: Options) -> list[str]:
    chosen = manager.passes if options.passes is None else options.passes
    return [name for name in chosen if manager.passes[name].tier not in up_to(options.allow)]


def _holder(simulation: Simulation) -> str | None:
    """The layer with the largest tensor that a schedule could save."""
    return next((t.layer for t in simulation.live if t.part in ("activations", "scratch")), None)


def _leaves_out(
    manager: PassManager, best: Choice, proposal: ScheduleOptions, layer: str | None
) -> bool:
    nodes = manager.variant(best.stack).shapes.nodes
    calls = {index for index, node in enumerate(nodes) if node.operation.name == layer}
    # A pass with `stops` also takes the last nodes, outside any block.
    is_last = any(index >= stop for index in calls for stop in proposal.stops)
    return bool(calls and proposal.nodes) and calls.isdisjoint(proposal.nodes) and not is_last
