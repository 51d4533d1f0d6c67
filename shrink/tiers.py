"""The tiers of rewrites, from the gentlest to the harshest."""

from collections.abc import Collection, Iterable
from typing import Literal

Tier = Literal["exact", "approximate", "structural"]
TIERS: tuple[Tier, ...] = ("exact", "approximate", "structural")


def up_to(allow: Tier) -> tuple[Tier, ...]:
    return TIERS[: TIERS.index(allow) + 1]


def harshest(tiers: Iterable[Tier]) -> Tier:
    return max(tiers, key=TIERS.index, default="exact")


def why_not_permitted(name: str, tier: Tier, allow: Tier, chosen: Collection[str] | None) -> str:
    """Why the user's options rule a pass out. Empty if they do not."""
    if chosen is not None and name not in chosen:
        return "it is not among the chosen passes"
    if tier not in up_to(allow):
        return f"it is {tier}, and nothing harsher than {allow} is allowed"
    return ""
