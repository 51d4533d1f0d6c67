"""The setting in which each of rivals.py does best within a budget."""

import dataclasses
from collections.abc import Callable, Iterable

from measure import Facts, Job

Measure = Callable[[Job], Facts]
NOT_APPLICABLE = "does not apply"
_LEEWAY = 1.1  # a compiler may need less for a micro-batch than its share of the whole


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
    modes = ["activations", "full", *(["blocks"] if plain["blocks"] else [])]
    return {
        "recompute_grad": best((attempt("recompute_grad", at) for at in placements), budget, time),
        "accumulation": largest_micro_batch(lambda n: attempt("accumulation", n), plain, budget),
        "RematScope": best((attempt("RematScope", mode) for mode in modes), budget, time),
    }


def largest_micro_batch(attempt: Callable[[int], Facts], plain: Facts, budget: float) -> Facts:
    """Among the batch's divisors, since Keras weighs all micro-batches alike."""
    whole, facts = plain["batch_size"], {"error": NOT_APPLICABLE}
    for rows in range(whole // 2, 0, -1):
        hopeless = rows > 1 and plain["peak_bytes"] * rows / whole > _LEEWAY * budget
        if whole % rows == 0 and not hopeless:
            facts = attempt(rows)
            if "error" in facts or fits(facts, budget):
                break
    return facts
