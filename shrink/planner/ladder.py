"""Climbs from the gentlest tier to the harshest, and stops at the first that fits."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from shrink.pass_api.rewrites import Alternatives, Rewrite
from shrink.planner.search import Trial
from shrink.tiers import TIERS, Tier

Stack = tuple[Rewrite, ...]
# Where even an approximate plan is too slow, it must save this much of the exact one's time.
_CLEARLY_FASTER = 0.75


@dataclass(frozen=True)
class Choice:
    stack: Stack  # the changes to the model, in the order in which they are applied
    trial: Trial  # the schedule of the changed model
    slowdown: float

    @property
    def tier(self) -> Tier:
        tiers = ["exact", *(rewrite.tier for rewrite in self.stack)]
        tiers += ["approximate"] if self.trial.candidate.schedule.micro_statistics else []
        return TIERS[max(map(TIERS.index, tiers))]


class Bench(Protocol):
    """The planner's view of a model."""

    def names(self, tier: Tier) -> Sequence[str]:
        """The passes of a tier that change the model, in the order in which they apply."""

    def ladder(self, stack: Stack, name: str) -> Alternatives | None: ...

    def has_statistics(self) -> bool:
        """Whether micro-batches with their own BatchNormalization statistics are an option."""

    def resident_bytes(self, stack: Stack) -> int: ...

    def schedule(self, stack: Stack, micro_statistics: bool, limit: int) -> Choice:
        """The fastest that fits, or else the smallest."""


class Planner:
    def __init__(self, bench: Bench, limit: int, allow: Tier, max_slowdown: float) -> None:
        self._bench, self._limit, self._max_slowdown = bench, limit, max_slowdown
        self._tiers = TIERS[: TIERS.index(allow) + 1]

    def choose(self) -> Choice | None:
        exact = self._fit((), False)
        if self._is_quick(exact) or "approximate" not in self._tiers:
            return exact
        approximate = self._approximate()
        if exact and approximate and not self._is_quick(approximate):
            return approximate if approximate.slowdown < _CLEARLY_FASTER * exact.slowdown else exact
        if approximate or exact or "structural" not in self._tiers:
            return approximate or exact
        return self._structural()

    def smallest(self, enough: int = 0) -> Choice:
        """The least memory that the allowed passes reach, or the first plan within `enough`."""
        stacks = [(), self._with_approximations(())] if "approximate" in self._tiers else [()]
        for names in self._structural_sets() if "structural" in self._tiers else ():
            if harshest := self._harshest((), names):
                stacks += [harshest, self._with_approximations(harshest)]
        statistics = "approximate" in self._tiers and self._bench.has_statistics()
        options = [((), False)] + [(stack, statistics) for stack in stacks]
        best = None
        for stack, micro in sorted(
            options, key=lambda option: self._bench.resident_bytes(option[0])
        ):
            if (
                best is None
                or max(self._bench.resident_bytes(stack), enough) < best.trial.peak_bytes
            ):
                choice = self._bench.schedule(stack, micro, enough)
                if best is None or choice.trial.peak_bytes < best.trial.peak_bytes:
                    best = choice
        assert best is not None
        return best

    def _fit(self, stack: Stack, micro_statistics: bool) -> Choice | None:
        if self._bench.resident_bytes(stack) > self._limit:
            return None
        choice = self._bench.schedule(stack, micro_statistics, self._limit)
        return choice if choice.trial.peak_bytes <= self._limit else None

    def _is_quick(self, choice: Choice | None) -> bool:
        return choice is not None and choice.slowdown <= self._max_slowdown

    def _approximate(self) -> Choice | None:
        """The fewest approximations that fit in good time, and of those the fastest."""
        names = [name for name in self._bench.names("approximate") if self._bench.ladder((), name)]
        options: list[str | None] = [*names, *([None] if self._bench.has_statistics() else [])]
        found: list[Choice] = []
        for size in range(1, len(options) + 1):
            for subset in itertools.combinations(options, size):
                stack = self._harshest((), [name for name in subset if name])
                found += filter(None, [self._fit(stack, None in subset)])
            if any(map(self._is_quick, found)):
                break
        return min(found, key=lambda choice: choice.slowdown, default=None)

    def _structural(self) -> Choice | None:
        slow = None
        for sets in itertools.groupby(self._structural_sets(), len):
            name_sets = list(sets[1])
            for approximate in (False, True):
                climbs = [self._climb(names, approximate, quick=True) for names in name_sets]
                if found := [climb for climb in climbs if climb]:
                    return min(found, key=lambda climb: climb[0])[1]
                for names in name_sets:
                    slow = slow or self._climb(names, approximate, quick=False)
        return slow[1] if slow else None

    def _structural_sets(self) -> Iterator[Sequence[str]]:
        names = [name for name in self._bench.names("structural") if self._bench.ladder((), name)]
        yield from ([name] for name in names)
        if len(names) > 1:
            yield names

    def _climb(
        self, names: Sequence[str], approximate: bool, *, quick: bool
    ) -> tuple[float, Choice] | None:
        """The gentlest rung of the last pass that fits, and how far down its ladder that is."""
        base = self._harshest((), names[:-1])
        ladder = self._bench.ladder(base, names[-1])
        if ladder is None:
            return None

        def attempt(rung: Rewrite) -> Choice | None:
            stack = self._with_approximations((*base, rung)) if approximate else (*base, rung)
            choice = self._fit(stack, approximate and self._bench.has_statistics())
            return choice if not quick or self._is_quick(choice) else None

        rewrites, first = ladder.rewrites, 0
        if ladder.descending:
            if attempt(rewrites[-1]) is None:
                return None
            first = bisect.bisect_left(
                rewrites, True, hi=len(rewrites) - 1, key=lambda r: bool(attempt(r))
            )
        for position in range(first, len(rewrites)):
            if choice := attempt(rewrites[position]):
                return (position + 1) / len(rewrites), choice
        return None

    def _with_approximations(self, stack: Stack) -> Stack:
        return self._harshest(stack, self._bench.names("approximate"))

    def _harshest(self, stack: Stack, names: Sequence[str]) -> Stack:
        for name in names:
            if ladder := self._bench.ladder(stack, name):
                stack = (*stack, ladder.rewrites[0 if ladder.fallbacks else -1])
        return stack
