"""A normalization's mean and variance in one pass over its input, and only in a block's first run.

With a shift c, mean = c + E[x - c] and variance = E[(x - c)^2] - E[x - c]^2. That difference
cancels unless c is near the mean. So c is the mean of a sixteenth of the elements, which is within
four standard deviations of it whatever the data.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from shrink.internals import tf_api
from shrink.internals.patching import Patch
from shrink.runtime.residuals.saved import saved, with_gradient

_SAMPLED = 16
_moments = Patch(tf.nn, "moments")


@contextlib.contextmanager
def lean_moments(key: Hashable) -> Iterator[None]:
    """Around the call of a normalization layer, which `key` stands for."""

    def moments(plain: Any, x: Any, axes: Any, *, keepdims: bool = False) -> Sequence[tf.Tensor]:
        if x.dtype not in (tf.float32, tf.float64) or tf_api.has_tangents([x]):
            return list(plain(x, axes, keepdims=keepdims))
        axes = [axis % x.shape.rank for axis in tf.nest.flatten(axes)]
        found = saved(key, lambda: one_pass_moments(x, axes))

        def backward(*incoming: tf.Tensor | None) -> tf.Tensor:
            if not tf_api.is_recording():
                return _input_gradient(x, found[0], *incoming)
            # An outer tape wants the second derivative, on which TensorFlow's versions differ.
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(x)
                usual = list(plain(x, axes, keepdims=True))
            pairs = zip(incoming, usual, strict=True)
            return tape.gradient(usual, x, [tf.zeros_like(m) if g is None else g for g, m in pairs])

        both = with_gradient(found, x, backward)
        return [each if keepdims else tf.squeeze(each, axes) for each in both]

    with _moments(moments):
        yield


def one_pass_moments(x: tf.Tensor, axes: Sequence[int]) -> tuple[tf.Tensor, tf.Tensor]:
    """They keep the reduced axes."""
    axis = max(axes, key=lambda axis: x.shape[axis] or 0)
    if (length := x.shape[axis] or 0) < _SAMPLED // 4:  # no part of it is much smaller than all
        mean = tf.reduce_mean(x, axes, keepdims=True)
        return mean, tf.reduce_mean(tf.square(x - tf.stop_gradient(mean)), axes, keepdims=True)
    sample = x[(*[slice(None)] * axis, slice(-(-length // _SAMPLED)))]
    shift = tf.stop_gradient(tf.reduce_mean(sample, axes, keepdims=True))
    gaps = x - shift
    gap, square = (tf.reduce_mean(each, axes, keepdims=True) for each in (gaps, tf.square(gaps)))
    return shift + gap, tf.maximum(square - tf.square(gap), 0)


def _input_gradient(
    x: tf.Tensor, mean: tf.Tensor, of_mean: tf.Tensor | None, of_variance: tf.Tensor | None
) -> tf.Tensor:
    of_mean, of_variance = (tf.zeros_like(mean) if g is None else g for g in (of_mean, of_variance))
    count = tf.cast(tf.size(x, tf.int64) // tf.maximum(tf.size(mean, tf.int64), 1), x.dtype)
    return of_mean / count + 2 * of_variance / count * (x - mean)
