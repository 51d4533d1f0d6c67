"""How steps of one size are to run, as data that the cache can keep."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from shrink.runtime.plan import Plan, Schedule
from shrink.tiers import Tier

_MARGIN = 1.25  # times its estimate: room enough for a plan that was made with more


@dataclass(frozen=True)
class Decision:
    peak_bytes: int  # estimated
    resident_bytes: int  # the part of it that no batch changes
    limit: int  # that it was made for
    schedule: Schedule
    predict_rows: int | None = None  # the most that `predict` sends to the device at once
    passes: tuple[str, ...] = ()
    tier: Tier = "exact"
    plain_bytes: int = 0  # the peak with no pass
    slowdown: float | None = None
    warnings: tuple[str, ...] = ()
    digest: str | None = None  # of the traced step, once the cache has it
    is_final: bool = False  # its limit was lowered on purpose, so more room calls for no new plan

    @property
    def needed_bytes(self) -> int:
        """The least limit under which it holds."""
        return min(self.limit, int(_MARGIN * self.peak_bytes))

    def to_config(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        stored = Plan(self.schedule).to_config()
        return fields | {"schedule": [stored, self.schedule.conv_gradients]}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Decision":
        stored, own_gradients = config["schedule"]
        schedule = Plan.from_config(stored).schedule
        schedule = dataclasses.replace(schedule, conv_gradients=own_gradients)
        lists = {name: tuple(config[name]) for name in ("passes", "warnings")}
        fields: dict[str, Any] = {**config, **lists, "schedule": schedule}
        return cls(**fields)
