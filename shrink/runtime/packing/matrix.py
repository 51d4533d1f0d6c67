"""A frozen matrix in fewer bits, with one row for each output channel or word.

    weight = scale[row] * code                                   in 16 and 8 bits
    weight = scale[row] * (step[block] * code + offset[block])   in 4 bits

A block is 64 neighbours in a row. Its codes run from 0 to 15, two in a byte with the first in the
low half, as Keras packs them. With a float16 step and offset, that makes 4.5 bits for a weight.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import keras_api, tf_api

BLOCK = 64
_LARGEST_CODE = {8: 127, 4: 15}
_ELEMENTS_AT_ONCE = 2**20  # that are converted, so that they stay in the processor's cache
_REFITS = 2


def _width(columns: int, bits: int) -> int:
    """A row is padded to whole blocks, and in 8 bits to an even number of bytes."""
    multiple = {16: 1, 8: 2, 4: BLOCK}[bits]
    return -(-columns // multiple) * multiple


class PackedMatrix:
    """Adds its weights to `layer`. Their names begin with `prefix`."""

    def __init__(self, layer: keras.Layer, prefix: str, rows: int, columns: int, bits: int) -> None:
        self.rows, self.columns, self.bits = rows, columns, bits
        self._width = width = _width(columns, bits)
        codes = (width // 2 if bits == 4 else width, "float16" if bits == 16 else "int8")
        layout = {"codes": codes, "scale": (1, "float32")}
        if bits == 4:
            layout |= dict.fromkeys(("step", "offset"), (width // BLOCK, "float16"))
        self.weights = [
            layer.add_weight(
                (rows, size), "zeros", dtype, name=prefix + name, trainable=False, autocast=False
            )
            for name, (size, dtype) in layout.items()
        ]

    def read(self, rows: slice = slice(None)) -> list[tf.Tensor]:
        """What `expand` takes, for these rows."""
        parts = [keras_api.current_value(weight) for weight in self.weights]
        return parts if rows.indices(self.rows)[:2] == (0, self.rows) else [p[rows] for p in parts]

    def look_up(self, ids: tf.Tensor) -> list[tf.Tensor]:
        """What `expand` takes, for the rows with these numbers."""

        def take(table: tf.Tensor) -> tf.Tensor:
            if table.dtype != tf.int8 or tf_api.tracing_for_xla():
                return keras.ops.take(table, ids, axis=0)
            # TensorFlow cannot gather int8 on a GPU, and would send the table to the host.
            pairs = tf.bitcast(tf.reshape(table, (self.rows, -1, 2)), tf.float16)
            return _reshaped(tf.bitcast(take(pairs), tf.int8), 2, [table.shape[1]])

        return list(map(take, self.read()))

    def expand(self, parts: Sequence[tf.Tensor], dtype: Any) -> tf.Tensor:
        codes, scale, *blocks = parts
        if self.bits == 4:
            shifted = tf.bitwise.right_shift(codes[..., None], tf.constant([0, 4], tf.int8))
            codes = tf.bitwise.bitwise_and(shifted, tf.constant(15, tf.int8))
            codes = _reshaped(tf.cast(codes, tf.float32), 2, [self._width // BLOCK, BLOCK])
            step, offset = ((tf.cast(each, tf.float32) * scale)[..., None] for each in blocks)
            values = _reshaped(codes * step + offset, 2, [self._width])
        else:
            values = tf.cast(codes, tf.float32) * scale
        return tf.cast(
            values if self._width == self.columns else values[..., : self.columns], dtype
        )

    def assign(self, matrix: np.ndarray) -> None:
        """Convert on the host, so that the device never holds the floats."""
        arrays = [np.empty(weight.shape, weight.dtype) for weight in self.weights]
        step, padding = max(1, _ELEMENTS_AT_ONCE // self.columns), self._width - self.columns
        for rows in (slice(start, start + step) for start in range(0, self.rows, step)):
            values = np.pad(matrix[rows].astype(np.float32), [(0, 0), (0, padding)], "edge")
            for array, part in zip(arrays, _ENCODERS[self.bits](values), strict=True):
                array[rows] = part
        for weight, array in zip(self.weights, arrays, strict=True):
            weight.assign(array)


def _reshaped(tensor: tf.Tensor, replaced: int, sizes: Sequence[int]) -> tf.Tensor:
    """With `sizes` in place of its last axes."""
    return keras.ops.reshape(tensor, (*keras.ops.shape(tensor)[:-replaced], *sizes))


def _peaks(values: np.ndarray) -> np.ndarray:
    peaks = np.abs(values).max(axis=1, keepdims=True)
    return np.where(peaks > 0, peaks, 1)


def _in_16_bits(values: np.ndarray) -> list[np.ndarray]:
    """A power of two brings each row into float16's range, and rounds nothing."""
    scale = np.ldexp(np.float32(1), np.frexp(_peaks(values))[1] - 15)
    return [values / scale, scale]


def _in_8_bits(values: np.ndarray) -> list[np.ndarray]:
    scale = _peaks(values) / _LARGEST_CODE[8]
    return [np.rint(values / scale), scale]


def _in_4_bits(values: np.ndarray) -> list[np.ndarray]:
    """Each block's grid first spans its values, and is then refitted by least squares."""
    scale = _peaks(values)
    blocks = (values / scale).reshape(len(values), -1, BLOCK)
    offset, mean = blocks.min(axis=2, keepdims=True), blocks.mean(axis=2, keepdims=True)
    step = (blocks.max(axis=2, keepdims=True) - offset) / _LARGEST_CODE[4]

    def nearest() -> np.ndarray:
        codes = np.rint((blocks - offset) / np.where(step > 0, step, 1))
        return np.clip(codes, 0, _LARGEST_CODE[4], out=codes)  # type: ignore[no-any-return]

    for _ in range(_REFITS):
        codes = nearest()
        codes -= (centre := codes.mean(axis=2, keepdims=True))
        spread, slope = (np.einsum("rbi,rbi->rb", codes, x)[..., None] for x in (codes, blocks))
        step = slope / np.where(spread > 0, spread, 1)
        offset = mean - step * centre
    step, offset = (each.astype(np.float16).astype(np.float32) for each in (step, offset))
    codes = nearest().astype(np.uint8).reshape(len(values), -1)
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    return [pairs.view(np.int8), scale, step[..., 0], offset[..., 0]]


_ENCODERS: dict[int, Callable[[np.ndarray], list[np.ndarray]]] = {
    16: _in_16_bits,
    8: _in_8_bits,
    4: _in_4_bits,
}
