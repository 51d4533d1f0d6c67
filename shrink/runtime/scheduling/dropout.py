"""Dropout whose draw is a hash of the seed and the position, in place of a random generator's."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, keras_calls, tf_api
from shrink.runtime.snapshot import is_seed
from shrink.runtime.tiling.grid import Piece, Placement
from shrink.runtime.tiling.windows import Size

_GOLDEN = 0x9E3779B1
_MANTISSA_BITS = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}


def dropout_in_tile(layer: Any, x: tf.Tensor, piece: Piece, placement: Placement) -> tf.Tensor:
    """It is the same where tiles overlap."""
    mask, x = keras_api.mask_of(x), tf.cast(x, layer.compute_dtype)
    (state,) = filter(is_seed, layer.variables)
    seed = keras_api.current_value(state)
    state.assign(seed + tf.constant([0, 1], seed.dtype))
    seed = tf.cast(seed, tf.uint32)
    bits = _scramble(_scramble(seed[0]) + seed[1])
    for axis, size in enumerate(layer.noise_shape or [None] * x.shape.rank):
        if size != 1:
            positions = tf.cast(piece.positions(x, axis, placement), tf.uint32)
            bits = _scramble(bits + positions * tf.constant(_GOLDEN, tf.uint32))
    result = _dropped(x, bits, layer.rate)
    keras_api.set_mask(result, mask)
    return result


@contextlib.contextmanager
def fused_dropout() -> Iterator[None]:
    """For the body of a loop under XLA, where a generator takes seven launches for each draw.

    A hash fuses into the kernels that read it. Graphs that are traced inside, as for a proof, keep
    the generator.
    """
    graph = tf.compat.v1.get_default_graph()

    def hashed(plain: Any, x: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Any:
        is_ours = tf.compat.v1.get_default_graph() is graph and isinstance(x, tf.Tensor)
        is_usual = noise_shape is None and isinstance(rate, float) and 0 < rate < 1
        if not (is_ours and is_usual and isinstance(seed, keras.random.SeedGenerator)):
            return plain(x, rate, noise_shape, seed)
        if (x.shape.num_elements() or 0) > tf.uint32.max:  # the positions would repeat
            return plain(x, rate, noise_shape, seed)
        key, golden = tf.cast(seed.next(), tf.uint32), tf.constant(_GOLDEN, tf.uint32)
        is_small = x.shape.is_fully_defined() and math.prod(x.shape) <= tf.int32.max
        shape = tf.shape(x, tf.int32 if is_small else tf.int64)
        positions = tf.cast(tf.reshape(tf.range(tf.size(x, shape.dtype)), shape), tf.uint32)
        positions.set_shape(x.shape)
        return _dropped(
            x, _scramble(_scramble(positions + key[0] * golden) + key[1] * golden), rate
        )

    with keras_calls.dropout(hashed) if tf_api.tracing_for_xla() else contextlib.nullcontext():
        yield


def draw_in_chunk(
    op: tf.Operation,
    operands: Sequence[tf.Tensor],
    number: Size,
    draw: Callable[[Sequence[tf.Tensor]], tf.Tensor],
) -> tf.Tensor:
    """A stateless random operation for one chunk of its result. Each chunk draws other numbers."""
    shape, key, *rest = operands
    dtype = op.outputs[0].dtype
    is_uniform = op.type == "StatelessRandomUniformV2" and dtype in _MANTISSA_BITS
    if not (is_uniform and tf_api.tracing_for_xla()):
        offset = tf.cast(tf.cast(number, tf.int64) * _GOLDEN, key.dtype)
        return draw([shape, key + offset, *rest])
    words = tf.reshape(tf.bitcast(tf.concat([key, rest[0]], 0), tf.uint32), [-1])
    golden, salt = tf.constant(_GOLDEN, tf.uint32), tf.cast(number, tf.uint32)
    for word in tf.unstack(words):
        salt = _scramble(salt * golden + word)
    positions = tf.cast(tf.reshape(tf.range(tf.reduce_prod(shape)), shape), tf.uint32)
    bits, digits = _scramble(_scramble(positions + salt) + salt * golden), _MANTISSA_BITS[dtype]
    kept = tf.bitwise.right_shift(bits, tf.constant(32 - digits, tf.uint32))
    return tf.cast(kept, dtype) * 2.0**-digits


def _dropped(x: tf.Tensor, bits: tf.Tensor, rate: float) -> tf.Tensor:
    kept = bits >= tf.constant(min(int(rate * 2**32), 2**32 - 1), tf.uint32)
    return tf.where(kept, x / (1 - rate), tf.zeros((), x.dtype))


def _scramble(bits: tf.Tensor) -> tf.Tensor:
    """Two multiply and xor-shift rounds, with MurmurHash3's multipliers."""
    for multiplier, shift in ((0x85EBCA6B, 16), (0xC2B2AE35, 13)):
        shifted = tf.bitwise.right_shift(bits, tf.constant(shift, tf.uint32))
        bits = tf.bitwise.bitwise_xor(bits, shifted) * tf.constant(multiplier, tf.uint32)
    return bits
