"""A plan for training: rewrites of the model, and a schedule for the model that results."""

from dataclasses import dataclass

from shrink.planner.candidates import Candidate
from shrink.planner.ownership import passes_of
from shrink.planner.policy import Stack
from shrink.runtime.plan import Schedule
from shrink.tiers import Tier, harshest


@dataclass(frozen=True)
class Choice:
    stack: Stack
    candidate: Candidate
    peak_bytes: int  # estimated, as the times are
    seconds: float
    slowdown: float

    @property
    def schedule(self) -> Schedule:
        return self.candidate.schedule

    @property
    def tier(self) -> Tier:
        of_schedule: Tier = "approximate" if self.schedule.is_approximate else "exact"
        return harshest([of_schedule, *(rewrite.tier for rewrite in self.stack)])

    @property
    def passes(self) -> list[str]:
        return [*(rewrite.name for rewrite in self.stack), *sorted(passes_of(self.schedule))]
