"""Finds the fastest candidate that fits, with as few costly estimates as it can.

Predictions come from a rough model. Each estimate of a traced step corrects the predictions for
the candidates that resemble it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shrink.planner.candidates import Candidate

_MOST_ESTIMATES = 6
_WORTH_TRYING = 0.97  # a candidate must promise this share of the best one's time, or less
_SAFER = 0.75  # of the fastest candidate's memory
_CAUTION = 1.025  # by which each miss raises the predictions


@dataclass(frozen=True)
class Trial:
    """A candidate with the estimate of its traced step."""

    candidate: Candidate
    peak_bytes: int
    seconds: float


def search(
    candidates: Sequence[Candidate],
    estimate: Callable[[Candidate], Trial],
    resident_bytes: int,
    limit: int,
    *,
    costly: bool = False,
) -> Trial:
    """The fastest trial that fits, or else the smallest. The first candidate is the plain model.

    Where estimates are `costly`, a little speed is given up to make a miss less likely.
    """
    trials = [estimate(candidates[0])]
    untried = list(candidates[1:])

    def expected(candidate: Candidate) -> float:
        alike = min(trials, key=lambda trial: _distance(trial.candidate, candidate))
        ratio = (alike.peak_bytes - resident_bytes) / max(alike.candidate.working_bytes, 1)
        misses = sum(trial.peak_bytes > limit for trial in trials) - 1
        return resident_bytes + candidate.working_bytes * ratio * _CAUTION**misses

    def fitting() -> list[Trial]:
        return [trial for trial in trials if trial.peak_bytes <= limit]

    def attempt(candidate: Candidate) -> None:
        untried.remove(candidate)
        trials.append(estimate(candidate))

    while len(trials) <= _MOST_ESTIMATES and resident_bytes <= limit:
        best = min((trial.candidate.seconds for trial in fitting()), default=math.inf)
        faster = [c for c in untried if c.seconds < _WORTH_TRYING * best]
        hopeful = [c for c in faster if expected(c) <= limit]
        if hopeful:
            fastest = min(hopeful, key=lambda c: (c.seconds, c.working_bytes))
            attempt(_safer(fastest, hopeful) if costly else fastest)
        elif fitting():
            break
        elif last_resorts := [c for c in leanest(candidates) if c in untried]:
            attempt(last_resorts[0])
        else:
            break
    # These do not depend on the limit, so a budget that was once within reach always is.
    for candidate in leanest(candidates):
        if candidate in untried and not fitting():
            attempt(candidate)
    if fitting():
        return min(fitting(), key=lambda trial: trial.candidate.seconds)
    steady = [t for t in trials if t is trials[0] or t.candidate in leanest(candidates)]
    return min(steady, key=lambda trial: trial.peak_bytes)


def _safer(fastest: Candidate, others: Sequence[Candidate]) -> Candidate:
    least = _SAFER * fastest.working_bytes
    as_fast = [c for c in others if _WORTH_TRYING * c.seconds <= fastest.seconds]
    return min((c for c in as_fast if c.working_bytes >= least), key=lambda c: c.working_bytes)


def leanest(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The smallest of all, and the smallest that uses other passes."""
    ranked = sorted(candidates, key=lambda candidate: (candidate.working_bytes, candidate.seconds))
    return [ranked[0], *[c for c in ranked if c.passes != ranked[0].passes][:1]]


def fewest_rows_of(candidates: Sequence[Candidate]) -> Candidate:
    """Of those that are predicted to be smallest. A trace often tells them apart."""
    return min(
        candidates, key=lambda c: (c.working_bytes, c.schedule.micro_rows or math.inf, c.seconds)
    )


def _distance(first: Candidate, second: Candidate) -> float:
    sizes = abs(math.log(max(first.working_bytes, 1) / max(second.working_bytes, 1)))
    return len(first.passes ^ second.passes) + sizes
