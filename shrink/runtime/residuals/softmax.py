"""A softmax in a chunk, whose second run takes each row's maximum and sum from the first.

Its gradient is p * (g - sum(p * g)). In attention that sum equals sum(output * output's gradient)
over one head's features, which are far fewer than the keys.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shrink.internals.patching import Patch
from shrink.runtime.residuals.saved import saved, with_gradient

# From Ampere on, XLA makes one kernel of a softmax over rows up to this long, which is faster.
_LONGEST_FUSED = 16_384
_softmax = Patch(tf.nn, "softmax")


def is_long(keys: int | None) -> bool:
    """A free length is not, since this softmax holds one more tensor than the usual one."""
    return keys is not None and keys > _LONGEST_FUSED


def softmax(logits: tf.Tensor, row_sums: Callable[[], tf.Tensor] | None = None) -> tf.Tensor:
    """Along the last axis. `row_sums` gives sum(p * g), once the backward pass has got there."""
    dtype = tf.float64 if logits.dtype == tf.float64 else tf.float32

    def statistics() -> list[tf.Tensor]:
        top = tf.stop_gradient(tf.reduce_max(wide, -1, keepdims=True))
        return [top, tf.reduce_sum(tf.exp(wide - top), -1, keepdims=True)]

    def backward(incoming: tf.Tensor) -> tf.Tensor:
        p, g = tf.cast(result, dtype), tf.cast(incoming, dtype)
        sums = tf.cast(row_sums(), dtype) if row_sums else tf.reduce_sum(p * g, -1, keepdims=True)
        return tf.cast(p * (g - sums), logits.dtype)

    wide = tf.cast(logits, dtype)
    top, total = saved("softmax", statistics)
    (result,) = with_gradient([tf.cast(tf.exp(wide - top) / total, logits.dtype)], logits, backward)
    return result


def attention(attend: Callable[[], tf.Tensor], known: tf.Tensor | None) -> tf.Tensor:
    """`attend()`, which is [batch, queries, heads, features], and linear in each row of a softmax.

    In a second run, its result is `known`.
    """
    sums: list[tf.Tensor] = []

    def lean(plain: Any, logits: Any, axis: Any = None, name: Any = None) -> tf.Tensor:
        if logits.shape.rank != 4 or axis not in (None, -1, 3):
            return plain(logits, axis, name)
        return softmax(logits, None if known is None else lambda: sums[-1])

    def backward(incoming: tf.Tensor) -> tf.Tensor:
        dtype = tf.float64 if incoming.dtype == tf.float64 else tf.float32
        products = tf.cast(incoming, dtype) * tf.cast(known, dtype)
        sums.append(tf.transpose(tf.reduce_sum(products, -1, keepdims=True), (0, 2, 1, 3)))
        return incoming

    with _softmax(lean):
        output = attend()
    return output if known is None else with_gradient([output], output, backward)[0]
