"""Max pooling that keeps one byte for each window: which of its taps was the largest.

TensorFlow's gradient keeps the whole input, searches it again, and scatters into zeros. With the
index, the gradient of each input is a choice among the few windows that hold it, and XLA fuses that
into whatever reads it. Ties go to the first tap, as they do in TensorFlow.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shrink.internals import tf_api

MOST_TAPS = 9
_NO_TAP = -1


def has_few_taps(op: tf.Operation) -> bool:
    """Whether `op` is a max pooling that `IndexedPool` can stand in for."""
    if op.type not in ("MaxPool", "MaxPool3D") or op.get_attr("padding") == b"EXPLICIT":
        return False
    # Without XLA, the gradient in three dimensions takes values within 1e-5 for a tie.
    if op.type == "MaxPool3D" and not tf_api.tracing_for_xla():
        return False
    return op.inputs[0].shape.rank is not None and math.prod(op.get_attr("ksize")) <= MOST_TAPS


class IndexedPool:
    """One max pooling, as a strided slice of its input for each tap."""

    def __init__(self, op: tf.Operation) -> None:
        self._x, self._sizes = op.inputs[0], op.get_attr("ksize")
        self._strides, is_padded = op.get_attr("strides"), op.get_attr("padding") == b"SAME"
        self._lengths = [n or tf.shape(self._x)[axis] for axis, n in enumerate(self._x.shape)]
        totals = (
            _at_least_zero(size - 1 - (length - 1) % stride) if is_padded and size > 1 else 0
            for size, stride, length in zip(self._sizes, self._strides, self._lengths, strict=True)
        )
        self._padding: list[list[Any]] = [[total // 2, total - total // 2] for total in totals]
        self._pads = any(tf.is_tensor(after) or after for _, after in self._padding)

    def forward(self, *, is_rectified: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """The maxima, and the tap of each. After a ReLU, a window of zeros has no tap."""
        x = self._x
        if self._pads:
            x = tf.pad(x, self._padding, constant_values=tf.constant(-math.inf, x.dtype))
        largest, *others = (tf.strided_slice(x, **where) for where in self._taps())
        index = tf.zeros_like(largest, tf.int8)
        for tap, values in enumerate(others, 1):
            index = tf.where(values > largest, tf.constant(tap, tf.int8), index)
            largest = tf.maximum(largest, values)
        if is_rectified:
            index = tf.where(largest > 0, index, tf.constant(_NO_TAP, tf.int8))
        return largest, index

    def backward(self, index: tf.Tensor, incoming: tf.Tensor) -> tf.Tensor:
        pairs = zip(self._lengths, self._padding, strict=True)
        shape = tf.stack([length + before + after for length, (before, after) in pairs])
        zero = tf.zeros((), incoming.dtype)
        parts = (
            tf.raw_ops.StridedSliceGrad(
                shape=shape, dy=tf.where(tf.equal(index, tap), incoming, zero), **where
            )
            for tap, where in enumerate(self._taps())
        )
        total = functools.reduce(tf.add, parts)
        if self._pads:
            total = tf.slice(total, [before for before, _ in self._padding], self._lengths)
        total.set_shape(self._x.shape)
        return total

    def _taps(self) -> Iterator[dict[str, object]]:
        for offsets in itertools.product(*map(range, self._sizes)):
            ends = [offset + 1 - size for offset, size in zip(offsets, self._sizes, strict=True)]
            to_the_end = sum(1 << axis for axis, end in enumerate(ends) if not end)
            yield {"begin": offsets, "end": ends, "strides": self._strides, "end_mask": to_the_end}


def _at_least_zero(size: Any) -> Any:
    return tf.maximum(size, 0) if tf.is_tensor(size) else max(size, 0)
