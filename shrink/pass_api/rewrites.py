"""What a pass proposes for a model, as plain data."""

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


@dataclass(frozen=True)
class Alternatives:
    """A pass's settings, the mildest first. The planner applies at most one."""

    rewrites: Sequence[Rewrite]
    # Each needs less memory than the one before, so the planner may bisect.
    descending: bool = True
    # The later ones save no more than the first, and serve only once validation has refused it.
    fallbacks: bool = False


@dataclass(frozen=True)
class Declined:
    """Why a pass cannot help this model. The report shows the reason."""

    reason: str
