"""Gradient accumulation: loops over the micro-batches of a batch, and adds up the gradients."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, tf_api
from shrink.runtime.tiling.grid import fold, put, window, zeros_after
from shrink.runtime.tiling.windows import Size, larger, size_of, smaller


@dataclass(frozen=True)
class MicroBatch:
    """`count` rows from `start`, of a batch of `total`."""

    start: Size
    count: Size
    total: Size
    number: tf.Tensor | None = None  # within the loop. None for the rows left over.

    @property
    def share(self) -> Any:
        count, total = self.count, larger(self.total, 1)  # a replica may get no rows
        if isinstance(count, int) and isinstance(total, int):
            return count / total
        return tf.cast(count, keras.config.floatx()) / tf.cast(total, keras.config.floatx())

    def take(self, tensors: Any) -> Any:
        return tf.nest.map_structure(lambda t: None if t is None else self._slice(t), tensors)

    def put(self, whole: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
        return put(whole, part, [self.start])

    def _slice(self, tensor: tf.Tensor) -> tf.Tensor:
        sizes = [size_of(tensor, axis) for axis in range(1, tensor.shape.rank)]
        if len(sizes) > 1 and tf_api.tracing_for_xla():
            # Cut from a matrix, or XLA would transpose the whole batch for a convolution's sake.
            flat = tf.reshape(tensor, [size_of(tensor, 0), math.prod(sizes)])
            part = tf.reshape(self._slice(flat), [self.count, *sizes])
        else:
            part = window(tensor, [self.start, *[0] * len(sizes)], [self.count, *sizes])
        if (mask := keras_api.mask_of(tensor)) is not None:
            keras_api.set_mask(part, self._slice(mask))
        return part


def _full_micro_batches(total: Size, most: int) -> Size:
    # Where the size is free, some rows are always left over, so no branch is needed.
    return total // most if isinstance(total, int) else larger(total - 1, 0) // most


def over_rows(total: Size, most: int, step: Callable[[MicroBatch, Any], Any], carried: Any) -> Any:
    """`step` on the rows left over and then on each `most` rows, one after another."""
    iterations = _full_micro_batches(total, most)
    if not isinstance(total, int) or total % most or not total:
        shapes = [getattr(item, "shape", None) for item in tf.nest.flatten(carried)]
        carried = step(MicroBatch(iterations * most, total - iterations * most, total), carried)
        for item, shape in zip(tf.nest.flatten(carried), shapes, strict=True):
            if shape is not None:
                item.set_shape(shape)
        iterations = _hidden_if_one(iterations)
    if isinstance(iterations, int) and not iterations:
        return carried
    # XLA checks the slice's size even if the loop never runs.
    count = smaller(most, total) if tf_api.tracing_for_xla() else most
    return _fold_unsorted(
        iterations, lambda i, kept: step(MicroBatch(i * most, count, total, i), kept), carried
    )


def _hidden_if_one(count: Size) -> Size:
    """XLA dissolves a loop of one iteration, and then runs it beside the rows left over."""
    if not tf_api.tracing_for_xla() or (isinstance(count, int) and count != 1):
        return count
    (hidden,) = tf_api.xla_barrier([tf.convert_to_tensor(count)])
    return hidden if isinstance(count, int) else tf.where(tf.equal(count, 1), hidden, count)


def _fold_unsorted(count: Size, step: Callable[[tf.Tensor, Any], Any], initial: Any) -> Any:
    """`fold` over a tuple, with each dict in it carried in its own order.

    TensorFlow would sort the keys. They are addresses, so the graph, and the plan that is estimated
    from it, would differ from one trace to the next.
    """

    def listed(items: Any) -> tuple[Any, ...]:
        pairs = zip(items, initial, strict=True)
        return tuple([i[key] for key in like] if isinstance(like, dict) else i for i, like in pairs)

    def keyed(items: Any) -> tuple[Any, ...]:
        return tuple(
            dict(zip(like, item, strict=True)) if isinstance(like, dict) else item
            for item, like in zip(items, initial, strict=True)
        )

    return keyed(fold(count, lambda i, items: listed(step(i, keyed(items))), listed(initial)))


class Accumulator:
    """Dense gradients are added. Sparse ones are kept side by side, as one batch gives them.

    `sparse` tells for each such weight whether all rows look up the same slices, as of a table of
    positions. Those are added too.
    """

    def __init__(
        self,
        weights: Mapping[int, tf.Tensor],
        sparse: Mapping[int, bool],
        total: Size,
        most: int,
        after: Sequence[tf.Tensor | None],
    ) -> None:
        self._weights, self._sparse = weights, sparse
        self._reached: set[int] = set()
        self._looped: dict[int, int | None] = {}  # the slices in one micro-batch
        self._left_over: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}
        self._iterations = iterations = _full_micro_batches(total, most)
        ready = [tensor for tensor in after if tensor is not None]
        self.initial = {
            key: (
                tf.TensorArray(weight.dtype, iterations, element_shape=[None, *weight.shape[1:]]),
                tf.TensorArray(tf.int64, iterations, element_shape=[None]),
            )
            if key in sparse
            else zeros_after(weight, after=ready)
            for key, weight in weights.items()
        }

    def add(
        self, sums: dict[int, Any], gradients: Mapping[int, Any], rows: MicroBatch
    ) -> dict[int, Any]:
        sums = dict(sums)
        for key, gradient in gradients.items():
            if gradient is None:
                continue
            self._reached.add(key)
            if not isinstance(sums[key], tuple):
                sums[key] += tf.convert_to_tensor(gradient)
                continue
            slices = (gradient.values, tf.cast(gradient.indices, tf.int64))
            if rows.number is None:
                self._left_over[key] = slices
            else:
                self._looped[key] = gradient.values.shape[0]
                pairs = zip(sums[key], slices, strict=True)
                sums[key] = tuple(array.write(rows.number, part) for array, part in pairs)
        return sums

    def result(self, sums: dict[int, Any]) -> dict[int, Any]:
        return {
            key: self._finish(key, total) for key, total in sums.items() if key in self._reached
        }

    def _finish(self, key: int, total: Any) -> Any:
        if not isinstance(total, tuple):
            return total
        groups = [[array.concat() for array in total]] if key in self._looped else []
        looped = self._iterations if isinstance(self._iterations, int) else 0
        if count := looped * (self._looped.get(key) or 0):
            for part in groups[0]:  # so that the estimator knows the size
                part.set_shape([count, *part.shape[1:]])
        groups += [list(self._left_over[key])] if key in self._left_over else []
        values, indices = (tf.concat(parts, axis=0) for parts in zip(*groups, strict=True))
        if self._sparse[key]:
            runs = self._iterations + (key in self._left_over)
            values = tf.reduce_sum(tf.reshape(values, [runs, -1, *values.shape[1:]]), axis=0)
            indices = tf.reshape(indices, [runs, -1])[0]
        shape = tf.constant(self._weights[key].shape.as_list(), tf.int64)
        return tf.IndexedSlices(values, indices, shape)
