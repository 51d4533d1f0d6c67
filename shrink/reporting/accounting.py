"""What each pass saved and cost, or why it was not used. Training and inference both report so."""

from collections.abc import Iterable
from typing import NamedTuple, TypedDict

from shrink.pass_api.rewrites import Rewrite
from shrink.tiers import Tier


class Stage(NamedTuple):
    """A plan's estimated cost once `rewrite` and all before it are applied."""

    rewrite: Rewrite
    peak_bytes: int
    slowdown: float


class AppliedPass(TypedDict):
    name: str
    tier: Tier
    layers: list[str]
    summary: str
    saved_bytes: int
    slowdown: float


class SkippedPass(TypedDict):
    name: str
    reason: str


def applied_passes(plain_peak_bytes: int, stages: Iterable[Stage]) -> list[AppliedPass]:
    """Each rewrite, with what it saves and costs on top of those before it."""
    entries: list[AppliedPass] = []
    peak_before, slowdown_before = plain_peak_bytes, 1.0
    for rewrite, peak, slowdown in stages:
        entries.append({
            "name": rewrite.name,
            "tier": rewrite.tier,
            "layers": list(rewrite.layers),
            "summary": rewrite.summary,
            "saved_bytes": peak_before - peak,
            "slowdown": round(slowdown / slowdown_before, 3),
        })  # fmt: skip
        peak_before, slowdown_before = peak, slowdown
    return entries
