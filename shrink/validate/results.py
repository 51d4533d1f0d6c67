"""What validation is given, and what it finds."""

from dataclasses import dataclass
from typing import Literal

from shrink.estimator.simulate import Simulation
from shrink.ir.workload import Workload
from shrink.pass_api import Rewrite
from shrink.planner.choice import Choice
from shrink.reporting.contents import ValidationData


@dataclass(frozen=True)
class AppliedPlan:
    """A chosen plan, carried out on the real weights."""

    choice: Choice
    workloads: list[Workload]  # the user's, and then the result of each rewrite
    rewrites: list[Rewrite]  # of the model, as they turned out. The exact ones come last.
    scheduled: list[Rewrite]  # what each pass does in the schedule
    before: Simulation
    after: Simulation

    @property
    def workload(self) -> Workload:
        return self.workloads[-1]


@dataclass(frozen=True)
class Validation:
    summary: ValidationData
    unchecked: list[str]  # warnings about what could not be held against the original


@dataclass(eq=False)
class Failure(Exception):
    """Why a plan cannot be used. A check raises it, and `validate` returns it."""

    # "inexact": an exact pass changed the step. "quality": the result is too poor, or does not
    # train. "copy": the result differs from the original even with no pass.
    cause: Literal["memory", "inexact", "quality", "copy"]
    reason: str
    quality_loss: float | None = None
    culprit: str = ""  # the pass that was inexact
    plan: str = ""  # its passes and its peak
