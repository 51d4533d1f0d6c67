"""Sizes in bytes, as people write and read them."""

import numbers
import re
from collections.abc import Callable
from decimal import Decimal

from shrink.errors import InputError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgt])(i)?)?(b)?", re.ASCII)
_PREFIXES = "kmgt"
# Below this, a number without a unit is far likelier gigabytes or megabytes than bytes.
_SMALLEST_BARE_NUMBER = 100_000


def parse_size(size: str | float, what: str = "budget", *, allow_zero: bool = False) -> int:
    """Read `8GB` (8e9), `8GiB` (8 * 2**30), `8G`, `7.5 gb` or a number of bytes."""
    advice = "Give a size with its unit, such as 8GB, 7.5GiB or 512MB."
    is_integer = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match:
        raise InputError(f"The {what} {size!r} is not a size. {advice}")
    digits, exponent, prefix, binary, byte = match.groups()
    unit = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    count = int(Decimal(digits + (exponent or "")) * unit)
    if count == 0 and not allow_zero:
        raise InputError(f"The {what} must be above zero, but is {size!r}. {advice}")
    if 0 < count < _SMALLEST_BARE_NUMBER and not (prefix or byte or is_integer):
        raise InputError(f"The {what} {size!r} has no unit. {advice}")
    return count


def format_size(count: float) -> str:
    """Three significant digits, in the decimal units that `parse_size` reads."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB" if abs(count) < 999.5 else f"{count:.0f} TB"


def format_budget(least: int) -> str:
    """Rounded up, so that the printed figure is itself enough."""
    return format_size(least * 1.005)


def least_budget(peak: int, reserve: Callable[[int], int]) -> int:
    """The least budget that holds `peak` and its own reserve."""
    budget = peak
    while budget - reserve(budget) < peak:
        budget = peak + reserve(budget)
    return budget
