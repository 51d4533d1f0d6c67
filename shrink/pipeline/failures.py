"""What to plan differently after a plan has failed validation."""

import math
from collections.abc import Sequence

from shrink.errors import ValidationError
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.pass_manager import PassManager
from shrink.planner.choice import Choice
from shrink.sizes import format_size
from shrink.validate.results import Failure

_TIGHTER = 0.85  # what a plan may take after one has run out of memory, as a share of that one


def avoid(
    failure: Failure, choice: Choice, limit: int, manager: PassManager, costs: CostModel
) -> int:
    """Rule out what failed. Returns the limit for the next plan's peak."""
    excuse = f"it failed validation: {failure.reason}"
    if failure.cause == "memory":
        return int(min(limit, choice.peak_bytes) * _TIGHTER)
    if failure.cause == "copy":
        raise ValidationError(
            f"shrink cannot reproduce this model, whatever the plan: {failure.reason}."
        )
    if failure.cause == "inexact":
        manager.excluded[failure.culprit] = excuse
    elif choice.stack and (harshest := choice.stack[0]).tier != "exact":
        others = manager.alternatives((), harshest.name)
        if others and not others.descending and len(others.rewrites) > 1:
            manager.rejected.append(harshest)
        else:  # its later settings can only be worse
            manager.excluded[harshest.name] = excuse
    elif choice.schedule.is_approximate:
        costs.may_approximate = False
    else:
        raise ValidationError(f"The model does not train, whatever the plan: {failure.reason}.")
    return limit


def all_failed(failures: Sequence[Failure], budget: int) -> ValidationError:
    lines = [f"No plan that fits {format_size(budget)} passed validation."]
    lines += [f"  {failure.plan}: {failure.reason}." for failure in failures]
    if scored := [(f.quality_loss, f.plan) for f in failures if f.quality_loss is not None]:
        loss, plan = min(scored)
        needed = math.ceil(1000 * loss) / 10
        accept = f"Accept it with --max-quality-loss {needed}%, or raise"
        lines.append(
            f"The best trade-off was {plan}. {accept if needed <= 100 else 'Raise'} the budget."
        )
    return ValidationError("\n".join(lines))
