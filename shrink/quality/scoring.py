"""Score predictions with a model's own metric, or else its loss, a few rows at a time."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.errors import InputError
from shrink.internals import hub, keras_api
from shrink.ir import probe
from shrink.ir.data import Data
from shrink.ir.host_weights import is_on_host, on_host

# Takes one array for each of the model's inputs, and returns one for each output.
Predict = Callable[[list[np.ndarray]], Sequence[Any]]
# The same, for a batch that is also given by its position in the data.
_PredictRows = Callable[[list[np.ndarray], slice], Sequence[Any]]

_LOWER = re.compile(r"loss|error|entropy|diverg|hinge|poisson|false_|perplex|(^|_)r?m[sa][elp]e?$")
_HIGHER = re.compile(r"(^|_)(acc|auc|precision|recall|f1|fbeta|io_?u|psnr|ssim|r2|cosine|true_)")


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    higher_is_better: bool

    def loss_from(self, before: "Score") -> float:
        """How much worse this is than `before`, as a fraction of it. Negative where better."""
        if self.value == before.value:
            return 0.0
        worse = before.value - self.value if self.higher_is_better else self.value - before.value
        relative = worse / max(abs(before.value), 1e-12)
        return math.inf if math.isnan(relative) else relative


class Scorer:
    """Scores anything that predicts as `model` does: a rewrite of it, or an ONNX file.

    The metric is the first in `compile_arguments` whose direction can be told. A model with several
    outputs is scored by its loss, which weighs them all. Regularizers never count.
    """

    def __init__(
        self, model: keras.Model, compile_arguments: dict[str, Any], data: Data, rows: int = 32
    ) -> None:
        if data.y is None:
            raise InputError("Quality cannot be scored on data without targets. Give y as well.")
        self.model, self.data, self.rows = model, data, rows
        names = ("loss", "loss_weights", "metrics", "weighted_metrics")
        self._evaluator = keras.Model()
        self._evaluator.output_names = getattr(keras_api.functional(model), "output_names", None)
        self._evaluator.compile(
            optimizer=None, **{name: compile_arguments.get(name) for name in names}
        )
        self._choice: tuple[str, bool] | None = None

    def score(self, predict: Predict) -> Score:
        """The first call settles the metric, so give it the original."""
        return self._score(lambda x, rows: predict(x))

    def score_predictions(self, predictions: Sequence[np.ndarray]) -> Score:
        """`predictions` has one array for each output, over all the rows."""
        return self._score(lambda x, rows: [array[rows] for array in predictions])

    def loss(self, predict: Predict) -> float:
        return self._results(lambda x, rows: predict(x))["loss"]

    def _score(self, predict: _PredictRows) -> Score:
        results = self._results(predict)
        self._choice = self._choice or self._choose(results, predict)
        name, higher = self._choice
        return Score(name, results[name], higher)

    def _choose(self, results: dict[str, float], predict: _PredictRows) -> tuple[str, bool]:
        x, y = self.data.take(slice(0, 1))
        outputs = predict(x, slice(0, 1))
        if y is None or len(outputs) > 1:
            return "loss", False
        for name in (name for name in results if name != "loss"):
            if _LOWER.search(name.lower()) or _HIGHER.search(name.lower()):
                return name, not _LOWER.search(name.lower())
            if tuple(outputs[0].shape) == y[0].shape:
                # A metric of the user's own shows its direction on perfect predictions.
                ideal = self._results(lambda x, rows: self.data.take(rows)[1] or ())[name]
                if ideal > results[name] or ideal < results[name]:
                    return name, ideal > results[name]
        return "loss", False

    def _results(self, predict: _PredictRows) -> dict[str, float]:
        evaluator, total = self._evaluator, 0.0
        evaluator.reset_metrics()
        for rows in slices(self.data.rows, self.rows):
            x, y = self.data.take(rows)
            made = [_as_tensor(output) for output in predict(x, rows)]
            given = as_outputs(self.model, [_as_tensor(target) for target in y or ()])
            batch = None, given, as_outputs(self.model, made), weights(self.model, self.data, rows)
            total += float(evaluator.compute_loss(*batch)) * len(x[0])
            results = evaluator.compute_metrics(*batch)
        values = {name: float(np.mean(value)) for name, value in results.items()}
        evaluator.reset_metrics()  # the metric objects may be the user's
        return {**values, "loss": total / self.data.rows}


class PerplexityScorer(Scorer):
    """Scores a language model, over the tokens that its sample weights and masks count."""

    next_word_loss: keras.losses.Loss

    def _score(self, predict: _PredictRows) -> Score:
        total = count = 0.0
        for rows in slices(self.data.rows, self.rows):
            x, y = self.data.take(rows)
            (made,), (given,) = map(_as_tensor, predict(x, rows)), map(_as_tensor, y or ())
            losses = self.next_word_loss.call(given, tf.cast(made, "float32"))
            shares = np.ones(losses.shape)
            (weight,) = keras.tree.flatten(weights(self.model, self.data, rows))
            for factor in (weight, keras_api.mask_of(made), keras_api.mask_of(losses)):
                if factor is not None:  # for each row, or for each token
                    shares *= np.reshape(factor, (len(shares), -1))
            total += float(np.sum(shares * losses.numpy(), where=shares != 0))
            count += float(shares.sum())
        with np.errstate(all="ignore"):
            return Score("perplexity", float(np.exp(np.divide(total, count))), False)

    @classmethod
    def for_model(
        cls, model: keras.Model, compile_arguments: dict[str, Any], data: Data, rows: int
    ) -> Scorer:
        """An ordinary scorer, unless the model gives each position a word of its own vocabulary."""
        loss = compile_arguments.get("loss")
        if loss in (
            "sparse_categorical_crossentropy",
            keras.losses.sparse_categorical_crossentropy,
        ):
            loss = keras.losses.SparseCategoricalCrossentropy()
        words = {getattr(layer, "input_dim", None) for layer in keras_api.all_layers(model)}
        shapes = [tensor.shape for tensor in model.outputs]
        gives_words = len(shapes) == 1 and len(shapes[0]) == 3 and shapes[0][-1] in words - {None}
        if not gives_words or type(loss) is not keras.losses.SparseCategoricalCrossentropy:
            return Scorer(model, compile_arguments, data, rows)
        scorer = cls(model, compile_arguments, data, rows)
        scorer.next_word_loss = loss
        return scorer


def predictor(model: keras.Model) -> Predict:
    """Run `model` for a Scorer."""
    masking = any(
        getattr(layer, "mask_zero", False) or isinstance(layer, keras.layers.Masking)
        for layer in keras_api.all_layers(model)
    )

    # Only a direct call leaves the masks on the outputs, where the loss and metrics find them, and
    # only it takes weights from two devices.
    is_off_card = any(map(is_on_host, model.weights))
    is_direct = masking or is_off_card

    def predict(x: list[np.ndarray]) -> Sequence[Any]:
        inputs = as_inputs(model, x)
        with hub.without_preprocessing(model), on_host() if is_off_card else nullcontext():
            made = model(inputs, training=False) if is_direct else model.predict_on_batch(inputs)
        return list(keras.tree.flatten(made))

    def predict_stateful(x: list[np.ndarray]) -> Sequence[Any]:
        """Repeat rows up to the fixed batch size, and leave the recurrent state as it was."""
        states = [
            state
            for layer in keras_api.all_layers(model)
            for state in keras.tree.flatten(getattr(layer, "states", None))
            if isinstance(state, keras.Variable)
        ]
        values, rows = [state.numpy() for state in states], len(x[0])
        made = predict([array[np.arange(fixed or rows) % rows] for array in x])
        for state, value in zip(states, values, strict=True):
            state.assign(value)
        return [output[:rows] for output in made]

    fixed = probe.fixed_rows(model)
    return predict_stateful if fixed else predict


def slices(rows: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def as_inputs(model: keras.Model, arrays: Sequence[Any]) -> Any:
    return _pack(getattr(keras_api.functional(model), "input", None), arrays)


def as_outputs(model: keras.Model, arrays: Sequence[Any]) -> Any:
    return _pack(getattr(keras_api.functional(model), "output", None), arrays)


def weights(model: keras.Model, data: Data, rows: Any) -> Any:
    """The sample weights of some rows, as `fit` takes them."""
    if not isinstance(data.sample_weight, list):
        return None if data.sample_weight is None else data.sample_weight[rows]
    parts = [np.ones(data.rows, np.float32) if w is None else w for w in data.sample_weight]
    return as_outputs(model, [part[rows] for part in parts])


def _pack(structure: Any, arrays: Sequence[Any]) -> Any:
    if structure is None or (isinstance(structure, list | tuple) and len(arrays) == 1):
        return arrays[0] if len(arrays) == 1 else list(arrays)
    return keras.tree.pack_sequence_as(structure, list(arrays))


def _as_tensor(value: Any) -> Any:
    if tf.is_tensor(value):
        return value
    return tf.constant(value, "float32" if value.dtype == np.float64 else None)
