"""What runs in place of Keras's functions of the same names. Each gets that function first."""

import functools
from typing import Any

import keras
import numpy as np
import scipy.sparse

from shrink import card
from shrink.automatic.steps import PlannedSteps
from shrink.internals import keras_hooks
from shrink.runtime.feeding.host_arrays import HostArrays, are_host_arrays
from shrink.runtime.feeding.rows import concatenated
from shrink.runtime.model import Rewritten
from shrink.runtime.plan import StepKind


def _make_function(kind: StepKind, original: Any, model: keras.Model, force: bool = False) -> Any:
    if isinstance(model, Rewritten):  # it has its own plan
        return original(model, force)
    name = f"{kind}_function"
    if force or not isinstance(getattr(model, name), PlannedSteps):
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


def potentially_ragged_concat(original: Any, parts: list[Any]) -> Any:
    is_on_host = all(isinstance(part, np.ndarray) for part in parts)
    is_even = is_on_host and parts[0].ndim and len({part.shape[1:] for part in parts}) == 1
    if is_even:
        return concatenated(parts)
    with keras.device("cpu"):
        return original([keras.ops.convert_to_tensor(part) for part in parts])


def convert_to_np_if_not_ragged(original: Any, result: Any) -> Any:
    return result if isinstance(result, np.ndarray | np.generic | bytes) else original(result)
