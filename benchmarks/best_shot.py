"""The setting in which each of rivals.py does best within a budget."""

import dataclasses
from collections.abc import Callable, Iterable

from measure import Facts, Job

Measure = Callable[[Job], Facts]
NOT_APPLICABLE = "does not apply"
_LEEWAY = 1.1  # a compiler may need less for a micro-batch than its share of the whole
_NEAR_MISS = 2  # within this many budgets, more checkpoints are worth a try
_ROUNDING = 1.02  # the batch may grow by this much, so that it divides


def fits(facts: Facts, budget: float) -> bool:
    return "error" not in facts and facts["peak_bytes"] <= budget


def best(tries: Iterable[Facts], budget: float, time: str) -> Facts:
    """The fastest that fits, or else the smallest, or else the first failure."""

    def rank(facts: Facts) -> tuple[int, float]:
        if "error" in facts:
            return 2, 0
        return (0, facts[time]) if fits(facts, budget) else (1, facts["peak_bytes"])

    return min(tries, key=rank)


def best_shots(
    measured: Measure, job: Job, plain: Facts, budget: float, time: str
) -> dict[str, Facts]:
    """For a `job` without a rival, whose facts are `plain`. `time` is the key to compare by."""

    def attempt(rival: str, setting: object) -> Facts:
        return measured(dataclasses.replace(job, rival=rival, setting=str(setting)))

    placements = "blocks" if plain["blocks"] else "sqrt", "balanced"
    recomputed = best((attempt("recompute_grad", at) for at in placements), budget, time)
    if not fits(recomputed, budget) and fits(recomputed, _NEAR_MISS * budget):
        recomputed = best([recomputed, attempt("recompute_grad", "fine")], budget, time)
    modes = ["activations", "full", *(["blocks"] if plain["blocks"] else [])]
    return {
        "recompute_grad": recomputed,
        "accumulation": largest_micro_batch(lambda n: attempt("accumulation", n), plain, budget),
        "RematScope": best((attempt("RematScope", mode) for mode in modes), budget, time),
    }


def largest_micro_batch(attempt: Callable[[int], Facts], plain: Facts, budget: float) -> Facts:
    """Micro-batches are of one size, since Keras weighs them all alike."""
    whole, facts = plain["batch_size"], {"error": NOT_APPLICABLE}
    for steps in range(2, whole + 1):
        rows = -(-whole // steps)
        hopeless = rows > 1 and plain["peak_bytes"] * rows / whole > _LEEWAY * budget
        if steps == -(-whole // rows) and rows * steps <= _ROUNDING * whole and not hopeless:
            facts = attempt(rows)
            if "error" in facts or fits(facts, budget):
                break
    return facts
