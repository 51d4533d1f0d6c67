"""Read weights that may be too large to copy, or that have no value yet."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import deferred
from shrink.ir.workload import Workload

TRAINING_COPIES = 4  # of a trainable weight, roughly: itself, its gradient and two moments
_BLOCK_ELEMENTS = 2**23


class Matrix:
    """A layer's main weight, seen as rows of `columns` numbers and read to the host in blocks."""

    def __init__(self, layer: keras.Layer, weight: keras.Variable, columns: int) -> None:
        self.shape = (math.prod(weight.shape) // columns, columns)
        self._weight = weight
        kinds = (weight.name.removesuffix("_kernel"), "kernel", "depthwise")
        names = [f"{kind}_initializer" for kind in kinds]
        self._initializer = next(getattr(layer, name) for name in names if hasattr(layer, name))

    @property
    def _given(self) -> Any:
        """A pretrained table often arrives as a Constant initializer."""
        value: Any = getattr(self._initializer, "value", None)
        return value if np.shape(value) == tuple(self._weight.shape) else None

    @property
    def has_value(self) -> bool:
        return deferred.has_value(self._weight) or self._given is not None

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Consecutive rows, as float32."""
        if deferred.has_value(self._weight):
            whole = tf.reshape(self._weight.value, self.shape)  # the same memory
        else:
            whole = np.reshape(self._given, self.shape)
        step = max(1, _BLOCK_ELEMENTS // self.shape[1])
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            yield rows, np.asarray(whole[rows], dtype=np.float32)

    def initial_spread(self) -> tuple[float, float]:
        """The mean and standard deviation that the initializer would give, without running it."""
        initializer, (rows, columns) = self._initializer, self.shape
        if isinstance(initializer, keras.initializers.VarianceScaling):
            window = math.prod(self._weight.shape[:-2]) if self._is_convolution else 1
            fans = {"fan_in": rows, "fan_out": columns * window}
            fan = fans.get(initializer.mode, sum(fans.values()) / 2)
            return 0.0, math.sqrt(initializer.scale / fan)
        if isinstance(initializer, keras.initializers.Orthogonal | keras.initializers.Identity):
            return 0.0, initializer.gain / math.sqrt(max(rows, columns))
        sample = self._given
        if sample is None:
            sample = initializer((min(rows, 256), min(columns, 256)), dtype="float32")
        return float(np.mean(sample)), float(np.std(sample))

    @property
    def _is_convolution(self) -> bool:
        return bool(self._weight.shape[-1] == self.shape[1] and len(self._weight.shape) > 2)


def is_plain(layer: keras.Layer) -> bool:
    """Whether the layer's kernel is an ordinary float32 weight, without LoRA or quantization."""
    adapted = getattr(layer, "lora_enabled", False) or layer.quantization_mode
    return bool(layer.built and layer.variable_dtype == "float32" and not adapted)


def is_trained(workload: Workload) -> bool:
    return not workload.fresh_weights and all_have_values(workload.model)


def all_have_values(model: keras.Model) -> bool:
    return all(map(deferred.has_value, model.weights))


def worth_carrying(workload: Workload, weight: keras.Variable) -> bool:
    """A frozen weight is carried over even among fresh ones, since training cannot restore it."""
    return not workload.fresh_weights or not weight.trainable


def copy_small(target: keras.Variable | None, source: keras.Variable | None) -> None:
    if target is not None and source is not None and deferred.has_value(source):
        target.assign(source.numpy())
