"""The private places in Keras's `fit`, `evaluate` and `predict` where `shrink.auto` steps in.

This is imported as soon as Keras is, so it must not need more of TensorFlow than Keras does.
"""

import collections
import contextlib
import copy
import functools
import importlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.backend.tensorflow import trainer
from keras.src.random import seed_generator
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

_DATASET = importlib.import_module("tensorflow.python.data.ops.dataset_ops").DatasetV2
_PLACES = {
    "make_train_function": keras.Model,
    "make_test_function": keras.Model,
    "make_predict_function": keras.Model,
    "get_tf_dataset": ArrayDataAdapter,  # copies whole arrays to the device
    "potentially_ragged_concat": trainer,  # joins predictions there
    "convert_to_np_if_not_ragged": trainer,
    "_initialize_with_initializer": keras.Variable,  # takes three times the weight's size there
    "from_tensor_slices": _DATASET,  # copies whole arrays there
}
NAMES = tuple(_PLACES)
_NAME_COUNTS, _SEEDS = "object_name_uids", "global_seed_generator"


def install(hooks: Mapping[str, Callable[..., Any]]) -> Callable[[], None]:
    """Each hook gets Keras's function before its arguments. Returns what undoes this."""
    undo = contextlib.ExitStack()
    for name, hook in hooks.items():
        owner = _PLACES[name]
        original = getattr(owner, name)
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        is_static = isinstance(vars(owner).get(name), staticmethod)
        call = _hooked(original, hook)
        setattr(owner, name, staticmethod(call) if is_static else call)
    return undo.close


def _hooked(original: Any, hook: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return call


def arrays_of(adapter: Any) -> Any:
    """The (x, y, sample_weight) that Keras's adapter for arrays was given."""
    return adapter._inputs


def over_row_numbers(adapter: Any) -> Any:
    """An adapter whose batches name the rows that this one's would hold."""
    numbers = copy.copy(adapter)
    numbers._inputs = np.arange(adapter._num_samples)
    return numbers


def compiled_state(model: keras.Model) -> dict[str, Any]:
    """The attributes in which a compiled model keeps its loss and adds up its metrics."""
    names = ("_compile_loss", "_compile_metrics", "_loss_tracker")
    return {name: vars(model)[name] for name in names if name in vars(model)}


def share_progress(optimizer: keras.Optimizer, source: keras.Optimizer) -> None:
    """Give an optimizer that is not built the very learning rate and step count of `source`."""
    for name in ("_learning_rate", "_iterations"):
        if isinstance(variable := getattr(optimizer, name), keras.Variable):
            variable._value = getattr(source, name)._value


@contextlib.contextmanager
def sparing_seeds_and_names() -> Iterator[None]:
    """Layers and operations that are made after the block get the seeds and names that they would
    have got without it.
    """
    context = importlib.import_module("tensorflow.python.eager.context").context()
    kept = {name: global_state.get_global_attribute(name) for name in (_NAME_COUNTS, _SEEDS)}
    python_random, tf_random = seed_generator.python_random, getattr(context, "_rng", None)
    try:
        # Python's own generator is not put back afterwards: a data thread may be drawing from it.
        seed_generator.python_random = random.Random(0)
        context._rng = copy.copy(tf_random)
        counts = collections.defaultdict(int, kept[_NAME_COUNTS] or {})
        global_state.set_global_attribute(_NAME_COUNTS, counts)
        global_state.set_global_attribute(_SEEDS, None)
        yield
    finally:
        seed_generator.python_random, context._rng = python_random, tf_random
        for name, value in kept.items():
            global_state.set_global_attribute(name, value)
