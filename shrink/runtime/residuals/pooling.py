"""Max pooling that keeps one byte for each window: which of its taps was the largest.

TensorFlow's gradient keeps the whole input, searches it again, and scatters into zeros. With the
index, the gradient of each input is a choice among the few windows that hold it, and XLA fuses that
into whatever reads it. Ties go to the first tap, as they do in TensorFlow.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

MOST_TAPS = 9
NO_TAP = -1  # of a window that passes no gradient on


@dataclass(frozen=True)
class Windows:
    """Those of one pooling. Each tuple has an entry for every axis of its input."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    lengths: tuple[int | None, ...]  # of the input
    is_padded: bool

    @classmethod
    def of(cls, op: tf.Operation) -> "Windows | None":
        """None unless `op` is a max pooling with few taps, over axes of known length."""
        if op.type not in ("MaxPool", "MaxPool3D") or op.get_attr("padding") == b"EXPLICIT":
            return None
        sizes, strides = tuple(op.get_attr("ksize")), tuple(op.get_attr("strides"))
        shape, is_padded = op.inputs[0].shape, op.get_attr("padding") == b"SAME"
        if shape.rank is None or not 1 < math.prod(sizes) <= MOST_TAPS:
            return None
        if is_padded and any(n is None and k * s > 1 for n, k, s in zip(shape, sizes, strides)):
            return None
        return cls(sizes, strides, tuple(shape), is_padded)

    def pool(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The maxima, and the tap of each."""
        if any(map(any, padding := self._padding())):
            x = tf.pad(x, padding, constant_values=tf.constant(-math.inf, x.dtype))
        first, *others = (tf.strided_slice(x, **where) for where in self._taps())
        largest, index = first, tf.constant(0, tf.int8)
        for tap, values in enumerate(others, 1):
            index = tf.where(values > largest, tf.constant(tap, tf.int8), index)
            largest = tf.maximum(largest, values)
        return largest, index

    def gradient(self, shape: tf.Tensor, index: tf.Tensor, incoming: tf.Tensor) -> tf.Tensor:
        """Of the input, which has this `shape`."""
        padding, zero = self._padding(), tf.zeros((), incoming.dtype)
        padded = shape + [sum(pair) for pair in padding]
        parts = (
            tf.raw_ops.StridedSliceGrad(
                shape=padded, dy=tf.where(tf.equal(index, tap), incoming, zero), **where
            )
            for tap, where in enumerate(self._taps())
        )
        total = functools.reduce(tf.add, parts)
        if any(map(any, padding)):
            total = total[tuple(slice(before, -after or None) for before, after in padding)]
        total.set_shape(self.lengths)
        return total

    def _taps(self) -> Iterator[dict[str, object]]:
        """For each tap, the strided slice that holds it of every window."""
        for offsets in itertools.product(*map(range, self.sizes)):
            ends = [offset + 1 - size for offset, size in zip(offsets, self.sizes, strict=True)]
            to_the_end = sum(1 << axis for axis, end in enumerate(ends) if not end)
            yield {"begin": offsets, "end": ends, "strides": self.strides, "end_mask": to_the_end}

    def _padding(self) -> list[tuple[int, int]]:
        totals = (
            max(size - 1 - (length - 1) % stride, 0) if self.is_padded and length else 0
            for size, stride, length in zip(self.sizes, self.strides, self.lengths, strict=True)
        )
        return [(total // 2, total - total // 2) for total in totals]
