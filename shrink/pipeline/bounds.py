"""Keeps the search short near the smallest budget, where every schedule is slow to find and trace.

Predictions only decide what is worth a trace. A plan is taken, and a budget is named, by its trace.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

from shrink.options import Options
from shrink.pipeline.cost_model import CostModel
from shrink.planner.candidates import Candidate
from shrink.planner.choice import Choice
from shrink.planner.policy import Stack, TierPolicy
from shrink.tiers import Tier

# How far a traced step's working memory is taken to be from its prediction, at most and as a rule.
_LEAST_RATIO, _USUAL_RATIO = 0.5, 1.25
# The least share of the plain step's working memory that rewrites leave without a schedule.
_LEAST_SHARE = 0.25
_NEAR = 1.1  # a leanest plan within this share of the limit leaves hope for one like it
_MOST_TRACES = 3


def choose(costs: CostModel, limit: int, options: Options) -> Choice | None:
    """The tier policy's plan. Failing that the smallest, so that a budget once named works."""
    hope = functools.partial(may_fit, costs, limit)
    if choice := TierPolicy(costs, limit, options.allow, options.max_slowdown, hope).choose():
        return choice
    least = smallest(costs, options.allow)
    return least if least.peak_bytes <= limit else None


def may_fit(costs: CostModel, limit: int, stack: Stack, approximate: bool) -> bool:
    """False where the search would be in vain. The cheapest evidence comes first."""
    if costs.demand(costs.before) <= limit:
        return True
    room = limit - costs.resident_bytes(stack)
    if room < 0:
        return False
    if stack and _LEAST_SHARE * (costs.before.peak_bytes - costs.resident_bytes(())) <= room:
        return True
    for listing in (costs.unblocked_candidates, costs.lean_candidates):
        working = min(each.working_bytes for each in listing(stack, approximate))
        if _USUAL_RATIO * working <= room:
            return True
    if _LEAST_RATIO * working * min(1, _plain_ratio(costs)) > room:
        return False
    return _least_of(costs, [(stack, approximate)], limit).peak_bytes <= _NEAR * limit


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
            for each in _leanest(costs.lean_candidates(stack, approximate)):
                # Where no schedule pass applies, there is no prediction.
                working = each.working_bytes or costs.choice(stack, each).peak_bytes - resident
                pool.append((resident, dataclasses.replace(each, working_bytes=working), stack))
    (_, candidate, stack), *others = sorted(pool, key=predicted)[:_MOST_TRACES]
    best = costs.choice(stack, candidate)
    for resident, candidate, stack in others:
        if max(resident + _USUAL_RATIO * candidate.working_bytes, enough) < best.peak_bytes:
            best = min(best, costs.choice(stack, candidate), key=lambda each: each.peak_bytes)
    if best.peak_bytes >= costs.demand(costs.before):
        return costs.as_it_is()
    return best


def _leanest(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """The smallest of all, and the smallest that uses other passes."""
    first, *others = sorted(candidates, key=lambda each: (each.working_bytes, each.seconds))
    yield first
    yield from [each for each in others if each.passes != first.passes][:1]


def _plain_ratio(costs: CostModel) -> float:
    """Of the plain step's working memory to its prediction."""
    predicted = costs.unblocked_candidates((), False)[0].working_bytes
    return (costs.before.peak_bytes - costs.resident_bytes(())) / max(predicted, 1)
