"""What a refusal offers instead of the budget: a harsher tier, a smaller batch or a larger card."""

from collections.abc import Callable, Sequence

from shrink.tiers import Tier

CARD_GIGABYTES = (4, 6, 8, 12, 16, 24, 32, 40, 48, 80)
_BATCH_TRIALS = 2
# Of the limit. The planner starts again at the smaller batch, and may find another schedule.
_BATCH_SHARE = 0.95
_PRICES = {
    "approximate": "which changes the arithmetic",
    "structural": "which changes the architecture",
}


def smaller_batch(
    rows: int, peak: int, fixed: int, limit: int, peak_at: Callable[[int], int]
) -> int | None:
    """A power of two below `rows` whose estimate was seen to fit, after two estimates at most.

    `peak` is that of `rows`, and at least `fixed` of it does not depend on the batch.
    """
    target, per_row, best = _BATCH_SHARE * limit, (peak - fixed) / rows, None
    tried: list[int] = []
    while len(tried) < _BATCH_TRIALS and per_row > 0 and fixed < target:
        guess = min(int(rows - (peak - target) / per_row), rows - 1)
        if guess < 1:
            break
        guess = 1 << (guess.bit_length() - 1)
        if tried and not best and guess >= tried[-1]:
            guess = tried[-1] // 2
        if not (best or 0) < guess < rows:
            break
        tried.append(guess)
        found = peak_at(guess)
        best = guess if found <= target else best
        per_row = (peak - found) / (rows - guess)
    return best


def smallest_card(peak: int, reserve: Callable[[int], int]) -> int | None:
    """In GB. A card sold as 8 GB has 8 GiB, and its driver and display take the difference."""
    return next((n for n in CARD_GIGABYTES if peak <= n * 10**9 - reserve(n * 10**9)), None)


def what_would_fit(
    budget: int, tier: Tier | None, rows: int | None, card: int | None, others: Sequence[str] = ()
) -> list[str]:
    """The closing lines of a refusal. Each remedy is enough by itself."""
    found = []
    if tier:
        found.append(f'the {tier} tier, {_PRICES[tier]}: --allow {tier}, or allow="{tier}"')
    if rows:
        found.append(f"a batch size of {rows}")
    if card:
        found.append(f"a card of {card} GB" + (", all of it free" if card * 1e9 <= budget else ""))
    found += others
    if not found:
        return []
    opening = "By the estimate, it fits with" + (" any one of these:" if found[1:] else ":")
    return [opening, *(f"  - {each}" for each in found)]
