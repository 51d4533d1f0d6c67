"""Finds the passes, and orders them by what they declare."""

import graphlib
from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import TypeVar

from shrink.errors import InputError
from shrink.pass_api.passes import ModelPass, Pass, PassError, SchedulePass, running
from shrink.tiers import TIERS

_GROUP = "shrink.passes"
_registered: dict[str, type[Pass]] = {}

P = TypeVar("P", bound=type[Pass])


def register(cls: P) -> P:
    """A class decorator that adds a pass in this process. A package uses an entry point instead."""
    _check(getattr(cls, "name", cls.__name__), cls)
    if cls.name in entry_points(group=_GROUP).names:
        raise PassError(cls.name, "is installed already. Give yours another name.")
    _registered[cls.name] = cls  # a notebook's cell may run again
    return cls


def check_names(names: Iterable[str]) -> None:
    known = sorted({*entry_points(group=_GROUP).names, *_registered})
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no pass {unknown[0]!r}. The passes are: {', '.join(known)}.")


def load_passes() -> dict[str, Pass]:
    """An instance of each pass by name, in the order in which they apply."""
    classes, passes = dict(_registered), {}
    for point in entry_points(group=_GROUP):
        with running(point.name):
            classes[point.name] = point.load()
    for name, cls in classes.items():
        _check(name, cls)
        with running(name):
            passes[name] = cls()
    return {name: passes[name] for name in _in_order(passes)}


def _check(name: str, cls: object) -> None:
    if not (isinstance(cls, type) and issubclass(cls, ModelPass | SchedulePass)):
        raise PassError(name, "must be a subclass of ModelPass or SchedulePass.")
    if getattr(cls, "name", None) != name:
        raise PassError(name, f"must have the attribute `name = {name!r}`.")
    tiers = TIERS if issubclass(cls, ModelPass) else ("exact",)
    if getattr(cls, "tier", None) not in tiers:
        raise PassError(name, f"must have a `tier` among {', '.join(tiers)}.")
    if not isinstance(cls.after, tuple | list):
        raise PassError(name, "must have a tuple of names as `after`.")


def _in_order(passes: dict[str, Pass]) -> list[str]:
    """Model passes from the harshest tier to the gentlest, and then schedule passes.

    Within each of those phases, a pass follows those in its `after`, and else goes by name.
    """

    def phase(name: str) -> int:
        return 1 if isinstance(passes[name], SchedulePass) else -TIERS.index(passes[name].tier)

    earlier = {name: set(each.after) & passes.keys() for name, each in passes.items()}
    for name, others in earlier.items():
        if later := [other for other in others if phase(other) > phase(name)]:
            raise PassError(name, f"cannot come after {later[0]!r}, which has a later phase.")
    depths: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(earlier).static_order():
            depths[name] = 1 + max((depths[other] for other in earlier[name]), default=0)
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise PassError(cycle[0], f"is in a cycle of `after`: {', '.join(cycle)}.") from error
    return sorted(passes, key=lambda name: (phase(name), depths[name], name))
