"""A softmax in a chunk, whose second run takes each row's maximum and sum from the first.

Its gradient is p * (g - sum(p * g)). In attention, that sum could be had from the result and its
gradient, which are far smaller. But their rounding in 16 bits, and so in TF32, then swamps the
queries' gradient wherever the keys have much in common.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shrink.internals import tf_api
from shrink.internals.patching import Patch
from shrink.runtime.residuals.saved import saved, with_gradient

# From Ampere on, XLA makes one kernel of a softmax over rows up to this long, which is faster.
_LONGEST_FUSED = 16_384
_softmax = Patch(tf.nn, "softmax")


def is_long(keys: int | None) -> bool:
    return keys is not None and keys > _LONGEST_FUSED


def softmax(logits: tf.Tensor) -> tf.Tensor:
    """Along the last axis."""
    powers, sums = _powers(logits)
    result = tf.cast(powers / sums, logits.dtype)

    def backward(incoming: tf.Tensor) -> tf.Tensor:
        return result * (incoming - tf.reduce_sum(incoming * result, -1, keepdims=True))

    return with_gradient([result], logits, backward)[0]


def attention(attend: Callable[[], tf.Tensor], dtype: str) -> tf.Tensor:
    """`attend()`, which is [batch, queries, heads, features], and linear in a softmax's rows.

    Where the softmax needs no gradient, that small result is divided by the rows' sums in place of
    the scores. In 16 bits it could overflow before.
    """
    divisors: list[tf.Tensor] = []

    def lean(plain: Any, logits: Any, axis: Any = None, name: Any = None) -> tf.Tensor:
        if logits.shape.rank != 4 or axis not in (None, -1, 3) or not is_long(logits.shape[-1]):
            return plain(logits, axis, name)
        if tf_api.is_watched(logits) or dtype not in ("float32", "float64"):
            return softmax(logits)
        powers, sums = _powers(logits)
        divisors.append(tf.transpose(sums, (0, 2, 1, 3)))
        return powers

    with _softmax(lean):
        output = attend()
    return output / divisors[0] if divisors else output


def _powers(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The exponentials, of at most 1, and each row's sum of them."""
    wide = tf.cast(logits, tf.float64 if logits.dtype == tf.float64 else tf.float32)

    def statistics() -> list[tf.Tensor]:
        top = tf.stop_gradient(tf.reduce_max(wide, -1, keepdims=True))
        return [top, tf.reduce_sum(tf.exp(wide - top), -1, keepdims=True)]

    top, sums = saved("softmax", statistics)
    return tf.exp(wide - top), sums
