"""Finds the installed passes."""

from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import Any

from shrink.errors import InputError, ShrinkError, first_line

GROUP = "shrink.passes"


def pass_names() -> list[str]:
    return list(dict.fromkeys(point.name for point in entry_points(group=GROUP)))


def check_names(names: Iterable[str]) -> None:
    known = pass_names()
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no pass {unknown[0]!r}. The passes are: {', '.join(known)}.")


def load_passes() -> dict[str, Any]:
    """An instance of each pass, by name."""
    passes = {}
    for point in entry_points(group=GROUP):
        try:
            passes[point.name] = point.load()()
        except Exception as error:
            message = f"The pass {point.name!r} ({point.value}) failed to load: {first_line(error)}"
            raise ShrinkError(message) from error
    return passes
