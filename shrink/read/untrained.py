"""Tells whether a model's weights are still as their initializers made them."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import deferred, keras_api

_SAMPLED = 1024  # elements of each weight. Training or loading changes nearly all of them.
_START_AT_ZERO_OR_ONE = ("bias", "beta", "gamma")


class InitialValues:
    """Remembers a sample of each new variable, to see later whether anything has changed it."""

    def __init__(self) -> None:
        self._samples: dict[int, tuple[weakref.ref[Any], bytes]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Enter it inside `lazy_weights`, whose variables get a value only when they are read."""
        initializers = []

        def create(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
            variable = next_creator(**kwargs)
            if make := getattr(variable, "make_initial_value", None):
                initializers.append((variable, make))
                variable.make_initial_value = lambda: self._record(variable, make())
            elif tf.executing_eagerly() and variable.is_initialized():  # a SavedModel's is not
                self._record(variable, variable)
            return variable

        try:
            with tf.variable_creator_scope(create):
                yield
        finally:
            for variable, make in initializers:
                variable.make_initial_value = make

    def are_kept_in(self, model: Any) -> bool | None:
        """None if some weight of the Keras or tf_keras model was made out of sight."""
        if not isinstance(model, keras.Model):
            variables = model.weights
        elif _starts_from_given_values(model):
            return False
        else:
            variables = list(map(keras_api.storage_of, _learned_weights(model)))
        verdict: bool | None = True
        for variable in map(_first_copy, variables):
            if not variable.is_initialized():
                continue
            known, sample = self._samples.get(id(variable), (lambda: None, b""))
            if known() is variable:
                if sample != _sample(variable):
                    return False
            elif hasattr(variable, "make_initial_value"):  # deferred, and then assigned to
                return False
            else:
                verdict = None
        return verdict

    def _record(self, variable: Any, value: Any) -> Any:
        with contextlib.suppress(tf.errors.OpError, TypeError, ValueError):  # not an array
            self._samples[id(variable)] = weakref.ref(variable), _sample(value)
        return value


def looks_untrained(model: keras.Model) -> bool:
    """For a model whose past is unknown: whether its biases and scales are all still 0 or 1."""
    layers = keras_api.all_layers(model)
    if _starts_from_given_values(model) or any(x.weights and not x.trainable for x in layers):
        return False
    weights = _learned_weights(model)
    telling = [w for w in weights if w.name in _START_AT_ZERO_OR_ONE and deferred.has_value(w)]
    if not telling:
        return not any(map(deferred.has_value, weights))
    return all(np.isin(weight.numpy(), (0, 1)).all() for weight in telling)


def _learned_weights(model: keras.Model) -> list[keras.Variable]:
    """Without statistics, which `adapt` or one call sets."""
    layers = keras_api.all_layers(model)
    adapted = {
        id(weight) for layer in layers if hasattr(layer, "adapt") for weight in layer.weights
    }
    return [w for w in model.weights if id(w) not in adapted and not w.name.startswith("moving_")]


def _starts_from_given_values(model: keras.Model) -> bool:
    """A pretrained table often arrives as a Constant initializer."""
    members = (value for layer in keras_api.all_layers(model) for value in vars(layer).values())
    return any(isinstance(m, keras.initializers.Constant) and np.ndim(m.value) > 1 for m in members)


def _first_copy(variable: Any) -> Any:
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable


def _sample(value: Any) -> bytes:
    flat = tf.reshape(value, [-1])
    return np.asarray(flat[:: len(flat) // _SAMPLED + 1]).tobytes()
