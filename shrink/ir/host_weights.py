"""For a model that waits on the host, since its weights are too large for the card as they are.

Passes convert its weights from there, one at a time. Only those that the result uses then move.
"""

import contextlib
import copy
import gc
from collections.abc import Iterable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from shrink import card
from shrink.internals import deferred, keras_api
from shrink.runtime.optimizers import optimizers_of


def is_on_host(variable: keras.Variable) -> bool:
    """False where the host is the only device."""
    return card.holds_gpu() and "CPU" in keras_api.storage_of(variable).device


def waits_on_host(model: keras.Model) -> bool:
    """Whether all its weights do. If only some do, the user has placed those on purpose."""
    is_placed = model.distribute_strategy is not tf.distribute.get_strategy()
    weights = [] if is_placed or tf.distribute.has_strategy() else model.weights
    return bool(weights) and all(map(is_on_host, weights))


def on_host() -> contextlib.AbstractContextManager[None]:
    return tf.device("CPU:0")  # type: ignore[no-any-return]


def move_to_card(model: keras.Model, original: keras.Model) -> None:
    """Move the variables of `model`. Those that it shares with `original` stay shared."""
    moved: dict[int, tuple[object, keras.Variable]] = {}
    for variable in _variables(model):
        storage = keras_api.storage_of(variable)
        if is_on_host(variable) and id(storage) not in moved:
            deferred.remake(variable)
            moved[id(storage)] = storage, variable
    for variable in (*_variables(model), *_variables(original)):
        if found := moved.get(id(keras_api.storage_of(variable))):
            keras_api.share_storage(variable, found[1])


@contextlib.contextmanager
def copied_to_host(variables: Iterable[keras.Variable]) -> Iterator[None]:
    """Inside, those that are on a card are copies on the host. What is on the card is untouched."""
    copies: dict[int, keras.Variable] = {}
    with contextlib.ExitStack() as undo:
        for variable in {id(each): each for each in variables}.values():
            storage = keras_api.storage_of(variable)
            if _is_on_card(variable):
                undo.callback(keras_api.share_storage, variable, copy.copy(variable))
                if copies.setdefault(id(storage), variable) is variable:
                    with on_host():
                        deferred.remake(variable)
                keras_api.share_storage(variable, copies[id(storage)])
        yield


def put_back(values: Sequence[tuple[keras.Variable, np.ndarray]]) -> None:
    """Assign values from the host. On a card, all the variables first give up their memory.

    A trial can leave them in the middle of the pool, where they split the block that XLA needs.
    """
    on_card = {id(keras_api.storage_of(v)): (v, value) for v, value in values if _is_on_card(v)}
    if on_card:
        gc.collect()
    for is_empty in (True, False):
        for variable, value in on_card.values():
            storage = keras_api.storage_of(variable)
            with tf.device(storage.device):
                tensor = tf.constant([] if is_empty else value, storage.dtype)
                tf.raw_ops.AssignVariableOp(resource=storage.handle, value=tensor)
    for variable, value in values:
        if not _is_on_card(variable):
            variable.assign(value)


def _is_on_card(variable: keras.Variable) -> bool:
    """On one card, and with a value there."""
    storage = keras_api.storage_of(variable)
    is_plain = not isinstance(storage, tf.distribute.DistributedValues)
    return is_plain and "GPU" in storage.device and deferred.has_value(variable)


def _variables(model: keras.Model) -> list[keras.Variable]:
    state = (variable for each in optimizers_of(model).values() for variable in each.variables)
    return [*model.variables, *state]
