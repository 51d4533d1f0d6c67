"""What runs in place of Keras's functions of the same names. Each gets that function first."""

import contextlib
import functools
from typing import Any

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf

from shrink import card
from shrink.automatic.freezing import was_frozen_since_its_trace
from shrink.automatic.messages import warn
from shrink.automatic.steps import PlannedSteps
from shrink.internals import keras_hooks
from shrink.ir.host_weights import on_host
from shrink.runtime.feeding.host_arrays import HostArrays, are_host_arrays
from shrink.runtime.feeding.rows import concatenated
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.model import Rewritten, is_lent
from shrink.runtime.plan import StepKind

_LARGE_WEIGHT_BYTES = 2**26
_LARGE_SHARE = 1 / 16  # of the pool


def _make_function(kind: StepKind, original: Any, model: keras.Model, force: bool = False) -> Any:
    if isinstance(model, Rewritten) and not is_lent(model):  # it has its own plan
        return original(model, force)
    name = f"{kind}_function"
    if force or not isinstance(getattr(model, name), PlannedSteps):
        if kind == "train" and not force and was_frozen_since_its_trace(model):
            warn(
                f"'{model.name}' trains with no plan, and may not fit. Layers were frozen or "
                "unfrozen after it last trained, which a new plan would heed. Compile it again."
            )
            return model.train_function
        setattr(model, name, PlannedSteps(model, kind, original))
    return getattr(model, name)


make_train_function = functools.partial(_make_function, "train")
make_test_function = functools.partial(_make_function, "test")
make_predict_function = functools.partial(_make_function, "predict")


def get_tf_dataset(original: Any, adapter: Any) -> Any:
    """Keras's own batches in Keras's own order, read from the host one at a time."""
    arrays = keras_hooks.arrays_of(adapter)
    is_sparse = any(map(scipy.sparse.issparse, keras.tree.flatten(arrays)))
    if is_sparse or not are_host_arrays(arrays):  # the model may count on sparse tensors
        return original(adapter)
    source = HostArrays.of(*keras.utils.unpack_x_y_sample_weight(arrays))
    batches = source.at(original(keras_hooks.over_row_numbers(adapter)))
    return batches.prefetch(1) if card.holds_gpu() else batches


def from_tensor_slices(original: Any, *args: Any, **kwargs: Any) -> Any:
    with on_host() if card.holds_gpu() and tf.executing_eagerly() else contextlib.nullcontext():
        return original(*args, **kwargs)


def initialize_with_initializer(original: Any, variable: keras.Variable, initializer: Any) -> Any:
    """A large weight is drawn on the host. On the card, its temporaries would leave holes."""

    def drawn_on_host(*args: Any, **kwargs: Any) -> Any:
        with on_host():
            return initializer(*args, **kwargs)

    size = variable_bytes(variable)
    is_large = size > _LARGE_WEIGHT_BYTES and card.holds_gpu()
    is_large = is_large and size > _LARGE_SHARE * card.own_pool_bytes()
    return original(variable, drawn_on_host if is_large else initializer)


def potentially_ragged_concat(original: Any, parts: list[Any]) -> Any:
    is_on_host = all(isinstance(part, np.ndarray) for part in parts)
    is_even = is_on_host and parts[0].ndim and len({part.shape[1:] for part in parts}) == 1
    if is_even:
        return concatenated(parts)
    with on_host():
        return original([keras.ops.convert_to_tensor(part) for part in parts])


def convert_to_np_if_not_ragged(original: Any, result: Any) -> Any:
    return result if isinstance(result, np.ndarray | np.generic | bytes) else original(result)
