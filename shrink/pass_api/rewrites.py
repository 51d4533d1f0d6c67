"""What passes propose, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shrink.tiers import Tier


@dataclass(frozen=True)
class Rewrite:
    """One change to a model."""

    name: str  # of the pass
    tier: Tier
    layers: tuple[str, ...]
    summary: str  # one sentence for the report
    settings: Mapping[str, Any] = field(default_factory=dict)  # JSON, for the pass's `apply`


@dataclass(frozen=True)
class Alternatives:
    """A pass's alternatives, least harmful first. The planner takes the first that fits."""

    rewrites: Sequence[Rewrite]
    # True where each rung needs less memory than the one before, so the planner may bisect.
    descending: bool = True
    # True where the later rungs save no more than the first, and serve only once it is refused.
    fallbacks: bool = False


@dataclass(frozen=True)
class Declined:
    """Why a pass has nothing to offer."""

    reason: str
