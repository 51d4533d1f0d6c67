"""Keeps the search short near the smallest budget, where every schedule is slow to find and trace.

Predictions only decide what is worth a trace. A plan is taken, and a budget is named, by its trace.
"""

import dataclasses
import math
from collections.abc import Iterable

from shrink.options import Options
from shrink.pipeline.cost_model import CostModel
from shrink.planner.candidates import Candidate
from shrink.planner.choice import Choice
from shrink.planner.policy import Stack, TierPolicy
from shrink.planner.search import fewest_rows_of, leanest
from shrink.tiers import Tier

# How far a traced step's working memory is taken to be from its prediction, at most and as a rule.
_LEAST_RATIO, _USUAL_RATIO = 0.5, 1.25
# The least share of the plain step's working memory that rewrites leave without a schedule.
_LEAST_SHARE = 0.25
_WORTH_A_TRACE = 0.9  # a schedule must promise this share of the least peak so far, or less
_SPREAD = 0.9  # one model's ratios are taken to be no lower than this share of those seen
_MOST_TRACES = 3


def choose(costs: CostModel, limit: int, options: Options) -> Choice | None:
    """The tier policy's plan. Failing that the smallest, so that a budget once named works."""
    policy = TierPolicy(costs, limit, options.allow, options.max_slowdown, _Screen(costs).may_fit)
    if choice := policy.choose():
        return choice
    least = smallest(costs, options.allow)
    return least if least.peak_bytes <= limit else None


class _Screen:
    """Tells where a search would be in vain. It learns from the lean plans that it has traced."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._ratios: list[float] = []  # of their working memory to its prediction

    def may_fit(self, stack: Stack, approximate: bool, limit: int) -> bool:
        """The cheapest evidence comes first."""
        costs = self._costs
        if costs.demand(costs.before) <= limit:
            return True
        resident = costs.resident_bytes(stack)
        if (room := limit - resident) < 0:
            return False
        if stack and _LEAST_SHARE * _plain_working_bytes(costs) <= room:
            return True
        if _USUAL_RATIO * _least_working(costs.unblocked_candidates(stack, approximate)) <= room:
            return True
        working = _least_working(costs.lean_candidates(stack, approximate))
        if max([_USUAL_RATIO, *self._ratios]) * working <= room:
            return True
        if self._least_ratio() * working > room:
            return False
        peak = _least_of(costs, [(stack, approximate)], limit).peak_bytes
        if peak > limit:
            last = fewest_rows_of(costs.lean_candidates(stack, approximate))
            peak = min(peak, costs.choice(stack, last).peak_bytes)
        self._ratios.append((peak - resident) / working)
        return peak <= limit

    def _least_ratio(self) -> float:
        if self._ratios:
            return min(_USUAL_RATIO, _SPREAD * min(self._ratios))
        predicted = self._costs.unblocked_candidates((), False)[0].working_bytes
        return _LEAST_RATIO * min(1, _plain_working_bytes(self._costs) / max(predicted, 1))


def smallest(costs: CostModel, allow: Tier, enough: int = 0) -> Choice:
    """The least memory that the allowed passes reach, or the first plan within `enough`."""
    if costs.demand(costs.before) <= enough:
        return costs.as_it_is()
    policy = TierPolicy(costs, 0, allow, math.inf)
    return _least_of(costs, policy.extremes(), enough)


def _least_of(costs: CostModel, forms: Iterable[tuple[Stack, bool]], enough: int) -> Choice:
    """Traces the leanest schedule of all, and others only if that takes far more than predicted."""
    pool: list[tuple[int, Candidate, Stack]] = []

    def predicted(entry: tuple[int, Candidate, Stack]) -> float:
        return entry[0] + entry[1].working_bytes

    for stack, approximate in sorted(forms, key=lambda form: costs.resident_bytes(form[0])):
        resident = costs.resident_bytes(stack)
        if resident < min(map(predicted, pool), default=math.inf):
            for each in leanest(costs.lean_candidates(stack, approximate)):
                # Where no schedule pass applies, there is no prediction.
                working = each.working_bytes or costs.choice(stack, each).peak_bytes - resident
                pool.append((resident, dataclasses.replace(each, working_bytes=working), stack))
    (_, candidate, stack), *others = sorted(pool, key=predicted)[:_MOST_TRACES]
    best = costs.choice(stack, candidate)
    for resident, candidate, stack in others:
        expected = resident + _USUAL_RATIO * candidate.working_bytes
        if enough < best.peak_bytes and expected < _WORTH_A_TRACE * best.peak_bytes:
            best = min(best, costs.choice(stack, candidate), key=lambda each: each.peak_bytes)
    if best.peak_bytes >= costs.demand(costs.before):
        return costs.as_it_is()
    return best


def _least_working(candidates: Iterable[Candidate]) -> float:
    return min(each.working_bytes for each in candidates)


def _plain_working_bytes(costs: CostModel) -> int:
    return costs.before.peak_bytes - costs.resident_bytes(())
