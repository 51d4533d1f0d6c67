"""Tells, before a step runs, whether its batch or its weights have outgrown the plan."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import deferred, keras_api, keras_fit
from shrink.runtime.plan import Allowance


def why_state_outgrown(model: keras.Model, allowance: Allowance) -> str | None:
    if len(model.trainable_weights) > allowance.trainable_count:
        # Unfrozen layers also keep their activations, which the plan has not counted.
        return "it has more trainable weights than planned"
    if training_bytes(model) - allowance.training_bytes > allowance.spare_bytes:
        return "it has more optimizer state than planned"
    return None


def why_too_many_rows(
    allowance: Allowance, rows: int, scale: float = 1, more: int = 0
) -> str | None:
    """For `rows` on one device, each `scale` times the planned size, beside `more` other bytes."""
    extra = max(0, rows * scale - allowance.batch_size) * allowance.bytes_per_row
    if extra and extra + more > allowance.spare_bytes:
        return f"its plan is for batches of {allowance.batch_size}, not {rows}"
    return None


def why_batch_outgrown(
    model: keras.Model, allowance: Allowance, batch: Any, *, rows: bool = True
) -> str | None:
    """`batch` holds one device's tensors, or their specs. A free size counts as the planned one."""
    x = keras.utils.unpack_x_y_sample_weight(batch)[0]
    names = [tensor.name for tensor in model.inputs] if keras_api.functional(model) else []
    if isinstance(x, Mapping) and names and all(name in x for name in names):
        x = [x[name] for name in names]
    shapes = [tf.TensorShape(getattr(leaf, "shape", None)) for leaf in keras.tree.flatten(x)]
    scales = [
        ((shape[1:].num_elements() or math.prod(planned)) / math.prod(planned), shape, planned)
        for shape, planned in zip(shapes, allowance.input_shapes, strict=False)
        if shape.rank
    ]
    if not scales:
        return None
    scale, shape, planned = max(scales, key=lambda each: each[0])
    working = allowance.budget_bytes - allowance.spare_bytes - allowance.training_bytes
    is_free = not names or any(None in tensor.shape[1:] for tensor in model.inputs)
    scale = scale if is_free else 1
    if scale > 1 and (scale**2 - 1) * working > allowance.spare_bytes:  # as attention grows
        return f"its plan is for samples of shape {planned}, and this batch has larger ones"
    return why_too_many_rows(allowance, shape[0] or 0, scale) if rows else None


def training_bytes(model: keras.Model) -> int:
    """The trainable weights, and the state that the optimizer has or will have for them."""
    weights, optimizer = model.trainable_weights, getattr(model, "optimizer", None)
    if optimizer is not None and not optimizer.built and weights:
        with model.distribute_strategy.scope(), deferred.deferred_weights():
            optimizer = keras_fit.copy_optimizer_settings(optimizer)
            optimizer.build(weights)
    return sum(map(variable_bytes, [*weights, *(optimizer.variables if optimizer else ())]))


def variable_bytes(variable: keras.Variable) -> int:
    return int(math.prod(variable.shape) * tf.as_dtype(variable.dtype).size)
