"""The quality gate: whether a lossy rewrite is good enough, for training and export alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shrink.quality.scoring import Score

# Without a score, a strict gate lets the outputs move by this many times the allowed loss.
_DRIFT_FACTOR = 5
_ROUNDING = 1e-6  # metrics are float32


@dataclass(frozen=True)
class Verdict:
    """The gate's decision, with its evidence. What was not measured is None."""

    passed: bool
    metric: str | None = None
    before: float | None = None
    after: float | None = None
    relative_loss: float | None = None  # negative where the rewrite is better
    output_drift: float | None = None
    notes: tuple[str, ...] = ()
    # The loss at each step of the original and the rewrite, where both were trained afresh.
    curves: tuple[tuple[float, ...], tuple[float, ...]] | None = None

    @property
    def quality(self) -> dict[str, Any] | None:
        """The scores, as a report gives them."""
        scores = {"metric": self.metric, "before": self.before, "after": self.after}
        return scores if self.metric else None

    @property
    def summary(self) -> str:
        return " ".join(self.notes)


def decide(
    outputs: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    scores: tuple[Score, Score] | None,
    max_quality_loss: float,
    *,
    inputs: str,
    strict: bool,
) -> Verdict:
    """Judge a rewrite by its score or, where there is none, by how far its outputs moved.

    `expected` and the first of `scores` are the original's. `inputs` names the rows, for the note.

    `strict` settles doubtful cases. An export is strict, since a refused layer can stay in float32:
    it bounds the drift, and compares any score exactly. In training a refusal can leave no plan,
    so there a score may miss by rounding, and without a finite score any finite outputs pass.
    """
    moved, why = drift(outputs, expected), "a score needs data with targets"
    if scores:
        before, after = scores
        if strict or math.isfinite(before.value):
            loss = after.loss_from(before)
            note = (
                f"On {inputs}, {before.metric} goes from {before.value:.4g} to {after.value:.4g}, "
                f"and may lose {max_quality_loss:.2%}."
            )
            passed = loss <= max_quality_loss + (0 if strict else _ROUNDING)
            return Verdict(passed, before.metric, before.value, after.value, loss, moved, (note,))
        why = f"the original's {before.metric} is {before.value}"
    if strict:
        passed = moved <= _DRIFT_FACTOR * max_quality_loss
    else:
        passed = all(np.isfinite(array).all() for array in (*outputs, *expected))
    note = f"Quality was not measured: {why}. On {inputs}, the outputs move by {moved:.2%}."
    return Verdict(passed, output_drift=moved, notes=(note,))


def drift(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The norm of the difference over that of `expected`, for the output where it is largest.

    Of integers and strings, it is the share that differ. Values that the original does not make
    finite, such as masked logits, are left out.
    """
    ratios = []
    for got, want in zip(outputs, expected, strict=True):
        if want.dtype.kind in "biuOSU":
            ratios.append(float(np.mean(got != want)))
        else:
            finite = np.isfinite(want)
            values = want[finite].astype(np.float64)
            gap = np.linalg.norm(got[finite] - values)
            ratios.append(float(gap / (np.linalg.norm(values) or 1)))
    return max(math.inf if math.isnan(ratio) else ratio for ratio in ratios)
