"""Measures the lossy variants of an exported file for the quality gate."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shrink.export.session import Feed
from shrink.export.source import Source
from shrink.internals import keras_fit
from shrink.ir.data import Data
from shrink.quality.scoring import Score, Scorer
from shrink.quality.verdict import Verdict, decide

_MOST_ROWS = 4096
_MOST_ELEMENTS = 2**25  # of all the rows' inputs and outputs
_BATCH_ELEMENTS = 2**18


class Judge:
    """Compares a variant's outputs for `feeds` with those of `baseline`, by the model's metric.

    An export trains nothing, so no rows are held out. Without data, the only feed is `fallback`.
    """

    def __init__(
        self,
        source: Source,
        fallback: Feed,
        max_quality_loss: float,
        baseline: Callable[[Sequence[Feed]], list[np.ndarray]],
    ) -> None:
        self.source, self.allowed = source, max_quality_loss
        batches, names = _batches(source), source.batch_shapes(1)
        feeds: list[Feed] = [dict(zip(names, source.rows(rows), strict=True)) for rows in batches]
        self.feeds = feeds or [fallback]
        self.expected = baseline(self.feeds)
        self._inputs = f"{sum(map(len, batches)):,} rows" if batches else "random inputs"
        self._scoring: tuple[Scorer, Score] | None = None
        if source.data is not None and source.data.y is not None:
            scored = source.data.subset(np.concatenate(batches))
            self._scoring = _scoring(source, scored, self.expected)

    def verdict(self, outputs: Sequence[np.ndarray]) -> Verdict:
        scores = None
        if self._scoring:
            scorer, before = self._scoring
            scores = before, scorer.score_predictions(outputs)
        return decide(
            outputs, self.expected, scores, self.allowed, inputs=self._inputs, strict=True
        )


def _batches(source: Source) -> list[np.ndarray]:
    """The indices of as many rows as are cheap to run. Each batch draws on all the data."""
    if source.data is None:
        return []
    inputs = sum(math.prod(shape[1:]) for shape in source.batch_shapes(1).values())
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
