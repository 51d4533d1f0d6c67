"""Decides whether a lossy variant is still good enough."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from shrink.errors import InputError
from shrink.export.session import Feed
from shrink.export.source import Source
from shrink.internals import keras_fit
from shrink.ir.data import Data
from shrink.quality.scoring import Score, Scorer

_MOST_ROWS = 4096
_MOST_ELEMENTS = 2**25  # of all the rows' inputs and outputs
_BATCH_ELEMENTS = 2**18
# Without targets there is no score. Outputs may then move by this many times the allowed loss.
_DRIFT_FACTOR = 5


@dataclass(frozen=True)
class Verdict:
    passed: bool
    quality: dict[str, Any] | None  # metric, before, after
    summary: str


class Judge:
    """Compares outputs for `feeds` with those of `baseline`, by the model's own metric."""

    def __init__(
        self,
        source: Source,
        fallback: Feed,
        max_quality_loss: float,
        baseline: Callable[[Sequence[Feed]], list[np.ndarray]],
    ) -> None:
        self.source, self.allowed = source, max_quality_loss
        self.feeds: list[Feed] = [fallback]
        batches = _batches(source)
        if batches:
            names = [port.name for port in source.signature.inputs]
            self.feeds = [dict(zip(names, source.rows(rows), strict=True)) for rows in batches]
        self.expected = baseline(self.feeds)
        self._scoring: tuple[Scorer, Score] | None = None
        if batches and source.data is not None and source.data.y is not None:
            self._scoring = _scoring(
                source, source.data.subset(np.concatenate(batches)), self.expected
            )

    def verdict(self, outputs: Sequence[np.ndarray]) -> Verdict:
        if self._scoring is None:
            moved, limit = drift(outputs, self.expected), _DRIFT_FACTOR * self.allowed
            inputs = "random inputs" if self.source.data is None else "the data"
            summary = (
                f"On {inputs} the outputs move by {moved:.2%}. A score needs data with targets."
            )
            return Verdict(moved <= limit, None, summary)
        scorer, before = self._scoring
        after = scorer.score_predictions(outputs)
        return Verdict(
            after.loss_from(before) <= self.allowed,
            {"metric": before.metric, "before": before.value, "after": after.value},
            f"Over {scorer.data.rows:,} rows, {before.metric} goes from {before.value:.4g} to "
            f"{after.value:.4g}, and may lose {self.allowed:.2%}.",
        )


def drift(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The root mean square of the difference over that of the output, for the worst output."""
    ratios = []
    for got, want in zip(outputs, expected, strict=False):
        if want.dtype.kind != "f":
            ratios.append(float(np.mean(got != want)))
        else:
            sound = np.isfinite(want)
            gap, size = (np.linalg.norm(v) for v in (got[sound] - want[sound], want[sound]))
            ratios.append(float(gap / size) if size else float(gap))
    return max(math.inf if math.isnan(ratio) else ratio for ratio in ratios)


def _batches(source: Source) -> list[np.ndarray]:
    """The indices of as many rows as are cheap to run. Each batch draws on all the data."""
    if source.data is None:
        return []
    inputs = sum(map(math.prod, source.shapes))
    made = sum(math.prod(n or 1 for n in t.shape[1:]) for t in source.signature.model.outputs)
    count = max(1, min(source.data.rows, _MOST_ROWS, _MOST_ELEMENTS // (inputs + made)))
    size = source.fixed_batch or max(1, min(256, _BATCH_ELEMENTS // inputs))
    rows = np.random.default_rng(0).permutation(source.data.rows)
    rows = np.resize(rows, max(size, count - count % size) if source.fixed_batch else count)
    return [np.sort(rows[start : start + size]) for start in range(0, len(rows), size)]


def _scoring(source: Source, data: Data, expected: list[np.ndarray]) -> tuple[Scorer, Score] | None:
    model = source.original
    arguments = keras_fit.compile_arguments(model)
    if arguments.get("loss") is None:
        arguments = _assumed_measures(data.take(slice(0, 256))[1] or [], expected)
    scorer = Scorer(source.signature.model, arguments, data, rows=512)
    try:
        return scorer, scorer.score_predictions(expected)
    except (ValueError, TypeError, tf.errors.OpError):  # the targets are not for these outputs
        return None


def _assumed_measures(targets: list[np.ndarray], outputs: list[np.ndarray]) -> dict[str, Any]:
    """For a model that was never compiled: accuracy where the targets are classes."""
    pairs = zip(targets, outputs, strict=False)
    sparse = [y[0].size != made[0].size for y, made in pairs]
    losses = [
        "sparse_categorical_crossentropy" if kind else "mean_squared_error" for kind in sparse
    ]
    if len(losses) > 1:
        return {"loss": losses}
    classes = sparse[0] or np.isin(targets[0], (0, 1)).all()
    return {"loss": losses[0], "metrics": ["accuracy"] if classes else None}


def check_quality_loss(value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(f"max_quality_loss is a fraction such as 0.01, but is {value!r}.")
