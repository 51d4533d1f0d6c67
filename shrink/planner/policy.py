"""The tier policy: the gentlest tier that fits wins, and within it the fastest plan."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from shrink.pass_api.rewrites import Alternatives, Rewrite
from shrink.tiers import Tier, up_to

# Rewrites of the model, in the order in which they are applied.
Stack = tuple[Rewrite, ...]
_NEAR = 1.1  # times the limit. A milder plan may be a little smaller than the harshest.


class Costed(Protocol):
    @property
    def peak_bytes(self) -> int: ...

    @property
    def slowdown(self) -> float: ...


P = TypeVar("P", bound=Costed)
P_co = TypeVar("P_co", bound=Costed, covariant=True)


class PlanSpace(Protocol[P_co]):
    """The plans for one model, for training or for inference, as the policy sees them."""

    def names(self, tier: Tier) -> Sequence[str]:
        """The passes of a tier that rewrite the model, in the order in which they apply."""

    def alternatives(self, stack: Stack, name: str) -> Alternatives | None:
        """What the pass proposes for the model after `stack`, if anything."""

    def has_approximate_schedules(self) -> bool:
        """Whether some schedule changes the arithmetic, without a rewrite of the model."""

    def resident_bytes(self, stack: Stack) -> int:
        """What no schedule can save."""

    def schedule(self, stack: Stack, approximate: bool, limit: int) -> P_co:
        """The fastest plan within `limit`, or else the smallest."""


class TierPolicy(Generic[P]):
    """Chooses among the plans whose peak is at most `limit`.

    A plan is quick if its step takes at most `max_slowdown` times the plain model's. `may_fit` says
    whether a stack is worth a search, with approximate schedules or exact ones, for a limit.
    """

    def __init__(
        self,
        space: PlanSpace[P],
        limit: int,
        allow: Tier,
        max_slowdown: float,
        may_fit: Callable[[Stack, bool, int], bool] | None = None,
    ) -> None:
        self._space, self._limit, self._max_slowdown = space, limit, max_slowdown
        self._tiers, self._may_fit = up_to(allow), may_fit

    def choose(self, clearly_faster: float = 0.75) -> P | None:
        """Where no plan is quick, an approximate one must take under that share of the time."""
        exact = self._fit((), False)
        if self._is_quick(exact) or "approximate" not in self._tiers:
            return exact
        approximate = self._approximate() if exact or self._has_hope("approximate") else None
        if exact and approximate and not self._is_quick(approximate):
            return approximate if approximate.slowdown < clearly_faster * exact.slowdown else exact
        if approximate or exact or "structural" not in self._tiers:
            return approximate or exact
        return self._structural() if self._has_hope("structural") else None

    def smallest(self, enough: int = 0) -> P:
        """The least memory that the allowed passes reach, or the first plan within `enough`."""
        space, may_approximate = self._space, "approximate" in self._tiers
        stacks = [(), self._approximated(())] if may_approximate else [()]
        for names in self._structural_sets() if "structural" in self._tiers else ():
            if harshest := self._harshest((), names):
                stacks += [harshest, self._approximated(harshest)]
        approximate = may_approximate and space.has_approximate_schedules()
        options = [((), False), *((stack, approximate) for stack in stacks if stack or approximate)]
        options = [(more, flag) for stack, flag in options for more in self._with_exact(stack)]
        first, *others = sorted(options, key=lambda option: space.resident_bytes(option[0]))
        best = space.schedule(*first, enough)
        for stack, flag in others:
            if max(space.resident_bytes(stack), enough) < best.peak_bytes:
                best = min(best, space.schedule(stack, flag, enough), key=lambda p: p.peak_bytes)
        return best

    def last_resorts(self) -> Iterator[Stack]:
        """The stacks likeliest to fit in a lossy tier, unless their weights alone do not."""
        stacks = self._harshest_stacks(self._tiers[-1])
        return (stack for stack in stacks if self._space.resident_bytes(stack) <= self._limit)

    def extremes(self) -> list[tuple[Stack, bool]]:
        """Where the least memory is to be had: stacks, and whether their schedules approximate."""
        forms: list[tuple[Stack, bool]] = [(stack, False) for stack in self._with_exact(())]
        for tier in reversed(self._tiers[1:]):
            if lossy := self._harshest_forms(tier):
                return forms + [form for form in lossy if form not in forms]
        return forms

    def _has_hope(self, tier: Tier) -> bool:
        """Where a tier's harshest plans are far too large, its milder ones are not tried."""
        may_fit, limit = self._may_fit, int(_NEAR * self._limit)
        return may_fit is None or any(may_fit(*form, limit) for form in self._harshest_forms(tier))

    def _harshest_forms(self, tier: Tier) -> list[tuple[Stack, bool]]:
        approximate = self._space.has_approximate_schedules()
        stacks = self._harshest_stacks(tier)
        return [(more, approximate) for stack in stacks for more in self._with_exact(stack)]

    def _harshest_stacks(self, tier: Tier) -> Iterator[Stack]:
        """The first has only the approximations that store less, as the others may hinder them."""
        space, is_structural = self._space, tier == "structural"
        base = self._harshest((), self._proposing("structural") if is_structural else ())
        if is_structural and not base:
            return
        lighter = base
        for name in space.names("approximate"):
            more = self._harshest(lighter, [name])
            lighter = min(lighter, more, key=space.resident_bytes)
        everything = self._approximated(base)
        yield from [lighter] if lighter == everything else [lighter, everything]

    def _fit(self, stack: Stack, approximate: bool) -> P | None:
        """The fastest plan that fits, with whichever exact rewrites make it so."""
        plans = []
        for each in self._with_exact(stack):
            is_light = self._space.resident_bytes(each) <= self._limit
            if is_light and (
                self._may_fit is None or self._may_fit(each, approximate, self._limit)
            ):
                plan = self._space.schedule(each, approximate, self._limit)
                if plan.peak_bytes <= self._limit:
                    plans.append(plan)
                    if plan.slowdown <= 1:
                        break  # no further rewrite is needed
        return _fastest(plans)

    def _with_exact(self, stack: Stack) -> Iterator[Stack]:
        """The stack as it is, and then with every set of exact rewrites, the fewest first."""
        yield stack
        names = self._proposing("exact", stack)
        for size in range(1, len(names) + 1):
            for subset in itertools.combinations(names, size):
                yield self._harshest(stack, subset)

    def _is_quick(self, plan: P | None) -> bool:
        return plan is not None and plan.slowdown <= self._max_slowdown

    def _approximate(self) -> P | None:
        """The fewest approximations that fit in good time, and of those the fastest."""
        names: list[str | None] = [*self._proposing("approximate")]
        if self._space.has_approximate_schedules():
            names.append(None)
        found: list[tuple[float, P]] = []
        for size in range(1, len(names) + 1):
            for subset in sorted(itertools.combinations(names, size), key=self._handicap):
                handicap = self._handicap(subset)
                if handicap > 1 and any(cost <= handicap for cost, _ in found):
                    break  # it would have to be faster than the plain step
                stack = self._harshest((), [name for name in subset if name])
                if plan := self._fit(stack, None in subset):
                    found.append((handicap * plan.slowdown, plan))
            if quick := [each for each in found if self._is_quick(each[1])]:
                found = quick
                break
        return min(found, key=lambda each: each[0])[1] if found else None

    def _handicap(self, names: Iterable[str | None]) -> float:
        proposals = (self._space.alternatives((), name) for name in names if name)
        return math.prod(each.handicap for each in proposals if each)

    def _structural(self) -> P | None:
        """One structural pass before several, and without approximations before with them."""
        slow = None
        for _, group in itertools.groupby(self._structural_sets(), len):
            name_sets = list(group)
            for approximate in (False, True):
                tried = [self._mildest(names, approximate, quick=True) for names in name_sets]
                if found := [each for each in tried if each]:
                    return min(found, key=lambda each: each[0])[1]
                for names in name_sets:
                    slow = slow or self._mildest(names, approximate, quick=False)
        return slow[1] if slow else None

    def _structural_sets(self) -> Iterator[Sequence[str]]:
        names = self._proposing("structural")
        yield from ([name] for name in names)
        if len(names) > 1:
            yield names

    def _mildest(
        self, names: Sequence[str], approximate: bool, *, quick: bool
    ) -> tuple[float, P] | None:
        """The mildest setting of the last pass that fits, and its position among that pass's."""
        base = self._harshest((), names[:-1])
        alternatives = self._space.alternatives(base, names[-1])
        if alternatives is None:
            return None

        def attempt(rewrite: Rewrite) -> P | None:
            stack = self._approximated((*base, rewrite)) if approximate else (*base, rewrite)
            plan = self._fit(stack, approximate and self._space.has_approximate_schedules())
            return plan if not quick or self._is_quick(plan) else None

        rewrites, first = alternatives.rewrites, 0
        if alternatives.descending:
            if attempt(rewrites[-1]) is None:
                return None
            last = len(rewrites) - 1
            first = bisect.bisect_left(rewrites, True, hi=last, key=lambda r: bool(attempt(r)))
        for position in range(first, len(rewrites)):
            if plan := attempt(rewrites[position]):
                return (position + 1) / len(rewrites), plan
        return None

    def _proposing(self, tier: Tier, stack: Stack = ()) -> list[str]:
        return [name for name in self._space.names(tier) if self._space.alternatives(stack, name)]

    def _approximated(self, stack: Stack) -> Stack:
        return self._harshest(stack, self._space.names("approximate"))

    def _harshest(self, stack: Stack, names: Iterable[str]) -> Stack:
        """The stack, and after it the setting of each pass that saves most."""
        for name in names:
            if found := self._space.alternatives(stack, name):
                stack = (*stack, found.rewrites[0 if found.fallbacks else -1])
        return stack


def _fastest(plans: Iterable[P]) -> P | None:
    return min(plans, key=lambda plan: plan.slowdown, default=None)
