"""What a plan may take of a budget, and what to say when none fits."""

import functools

from shrink.errors import BudgetError
from shrink.estimator.profiles import default_reserve
from shrink.estimator.simulate import Simulation
from shrink.ir.workload import Workload
from shrink.options import Options
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.explain import obstacles
from shrink.pipeline.pass_manager import PassManager
from shrink.planner.policy import TierPolicy
from shrink.sizes import format_budget, format_size, least_budget


def reserve_for(budget: int, workload: Workload, options: Options) -> int:
    if options.reserve_bytes is not None:
        return options.reserve_bytes
    return default_reserve(workload.device, budget, workload.card)


def nothing_fits(
    manager: PassManager, costs: CostModel, budget: int, options: Options
) -> BudgetError:
    best = TierPolicy(costs, 0, options.allow, options.max_slowdown).smallest()
    reserve = functools.partial(reserve_for, workload=manager.workload, options=options)
    smallest, held = least_budget(best.peak_bytes, reserve), reserve(budget)
    lines = [
        f"No plan fits {format_size(budget)}, of which {format_size(held)} is held in reserve.",
        f"As it is, the model takes {_described(costs.before)}",
    ]
    if best.passes:
        after = costs.estimate(best.stack, best.schedule)
        lines.append(f"With {', '.join(best.passes)} it takes {_described(after)}")
    lines.append(f"The smallest budget within reach is {format_budget(smallest)}.")
    lines += obstacles(manager)
    left_out = sorted(manager.kept_from_own_step)
    lines += [f"{name} was left out because {manager.excluded[name]}." for name in left_out]
    if options.passes is not None and (others := manager.passes.keys() - set(options.passes)):
        lines.append(f"These passes were not chosen: {', '.join(sorted(others))}.")
    return BudgetError("\n".join(lines), smallest)


def _described(simulation: Simulation) -> str:
    parts = sorted(simulation.parts.items(), key=lambda part: -part[1])
    shares = ", ".join(f"{name} {format_size(size)}" for name, size in parts if size)
    largest = simulation.live[0]
    return (
        f"{format_size(simulation.peak_bytes)}: {shares}. The largest tensor is "
        f"{list(largest.shape)} in {largest.layer} ({format_size(largest.bytes)})."
    )
