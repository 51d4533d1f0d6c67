"""What a pass proposes for a model, as plain data."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shrink.tiers import Tier


@dataclass(frozen=True)
class Rewrite:
    """One change to a model, as the planner weighs it and the report lists it."""

    name: str  # of the pass
    tier: Tier
    layers: tuple[str, ...]
    summary: str  # one sentence for the report
    settings: Mapping[str, Any] = field(default_factory=dict)  # JSON, for the pass's `apply`

    def __post_init__(self) -> None:
        names = self.layers if isinstance(self.layers, tuple | list) else [None]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"`layers` must be a tuple of names, but is {self.layers!r}.")
        json.dumps([self.summary, dict(self.settings)])  # the report will hold them


@dataclass(frozen=True)
class Alternatives:
    """A pass's settings, the mildest first. The planner applies at most one."""

    rewrites: Sequence[Rewrite]
    # Each needs less memory than the one before, so the planner may bisect.
    descending: bool = True
    # The later ones save no more than the first, and serve only once validation has refused it.
    fallbacks: bool = False
    # Among approximations, a plan with this pass counts as taking so many times its time.
    handicap: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "rewrites", tuple(self.rewrites))  # it may be a generator


@dataclass(frozen=True)
class Declined:
    """Why a pass cannot help this model. The report shows the reason."""

    reason: str

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise TypeError(f"`reason` must be a string, but is {self.reason!r}.")
