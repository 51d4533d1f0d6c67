"""Weights that take no memory until they are needed."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

# Smaller variables (counters, seeds, biases) cost nothing, and Keras reads some of them early.
_DEFERRED_ELEMENTS = 4096
_deferring = contextvars.ContextVar("deferring", default=False)


class _DeferredVariable(resource_variable_ops.UninitializedVariable):
    """A handle with a shape and no memory. It can be traced, and assigned to."""

    make_initial_value: Callable[[], Any]


@contextlib.contextmanager
def deferred_weights() -> Iterator[None]:
    """Weights created inside take no memory until they are assigned to or materialised."""

    def create(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        initial: Any = kwargs.get("initial_value")
        owner = _keras_variable_behind(initial)
        if owner is None or math.prod(owner.shape) < _DEFERRED_ELEMENTS:
            return next_creator(**kwargs)
        with tf.init_scope():
            variable = _DeferredVariable(
                shape=owner.shape, dtype=owner.dtype, name=owner.name, trainable=owner.trainable
            )
        variable.make_initial_value = initial
        return variable

    token = _deferring.set(True)
    try:
        with tf.variable_creator_scope(create):
            yield
    finally:
        _deferring.reset(token)


@contextlib.contextmanager
def outside_traces() -> Iterator[None]:
    """Keras's variables are made eagerly. A `tf.function` that makes one is traced twice."""

    def create(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        is_keras = _keras_variable_behind(kwargs.get("initial_value")) is not None
        if not is_keras or tf.distribute.has_strategy():
            return next_creator(**kwargs)
        with tf.init_scope():
            return resource_variable_ops.default_variable_creator_v2(None, **kwargs)

    with tf.variable_creator_scope(create):
        yield


def is_deferring() -> bool:
    return _deferring.get()


def _keras_variable_behind(initial_value: Any) -> keras.Variable | None:
    # Keras passes a closure over its own variable, and no shape.
    cells = getattr(initial_value, "__closure__", None) or ()
    owners = (cell.cell_contents for cell in cells)
    return next((owner for owner in owners if isinstance(owner, keras.Variable)), None)


def has_value(variable: keras.Variable) -> bool:
    """False for a deferred weight that nothing has assigned to."""
    backing = variable._value
    return not isinstance(backing, _DeferredVariable) or bool(backing.is_initialized())


def value_on_host(variable: keras.Variable) -> np.ndarray:
    """The weight's value, or else an initial one, which it does not keep."""
    with tf.device("CPU:0"):
        value = variable._value if has_value(variable) else variable._value.make_initial_value()
    return np.asarray(tf.convert_to_tensor(value))


def materialize(variables: Iterable[keras.Variable]) -> None:
    """Make deferred weights ordinary, with their assigned or else their initial values.

    Call it outside `deferred_weights`, and in the strategy's scope where there is one.
    """
    for variable in variables:
        if isinstance(variable._value, _DeferredVariable):
            remake(variable)


def remake(variable: keras.Variable) -> None:
    """Give the variable new, ordinary memory on the default device."""
    backing = variable._value
    variable._initialize(backing.value() if has_value(variable) else backing.make_initial_value())
    # An optimizer that is already built knows the weight by this key.
    getattr(variable._value, "_primary", variable._value)._unique_id = backing._unique_id


@contextlib.contextmanager
def lazy_weights() -> Iterator[None]:
    """As `deferred_weights`, but a weight that is read eagerly first takes its initial value.

    TensorFlow would return an empty tensor for it, and raise nothing.
    """
    watched = []

    def create(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        variable = next_creator(**kwargs)
        read: Any = getattr(variable, "_read_variable_op", None)

        def read_initialised(*args: Any, **options: Any) -> Any:
            if tf.executing_eagerly() and not variable.is_initialized():
                variable.assign(variable.make_initial_value())
            return read(*args, **options)

        if read is not None and hasattr(variable, "make_initial_value"):
            variable._read_variable_op = read_initialised
            watched.append(variable)
        return variable

    try:
        with deferred_weights(), tf.variable_creator_scope(create):
            yield
    finally:
        for variable in watched:
            del variable._read_variable_op
