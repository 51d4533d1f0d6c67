"""Cuts tensors into equal tiles inside a loop, and puts the tiles together in place."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from shrink.internals import tf_api
from shrink.runtime.tiling.windows import Division, Extent, Size, size_of

# The axes on which a tensor is cut. On the others, each tile sees all of it.
Placement = Mapping[int, Extent]
_NOT_SLICED_ON_A_GPU = (tf.uint8, tf.int16, tf.uint16)


@dataclass(frozen=True)
class Piece:
    """What one iteration of a loop covers: a micro-batch, a spatial tile or a sequence's chunk."""

    divisions: Mapping[int, Division]  # by axis
    number: Size

    def index(self, axis: int) -> Size:
        later = [division.count for other, division in self.divisions.items() if other > axis]
        return self.number // math.prod(later) % self.divisions[axis].count

    def start(self, axis: int, placement: Placement) -> Size:
        if axis not in placement:
            return 0
        return self.divisions[axis].start(self.index(axis), placement[axis])

    def take(self, whole: tf.Tensor, placement: Placement) -> tf.Tensor:
        if not placement:
            return whole
        axes, cut = range(whole.shape.rank), self.divisions
        sizes = [cut[a].length(placement[a]) if a in placement else size_of(whole, a) for a in axes]
        return window(whole, [self.start(axis, placement) for axis in axes], sizes)

    def owned(self, part: tf.Tensor, placement: Placement) -> tf.Tensor | None:
        """A mask that broadcasts to `part`, or None if the tile owns all of it."""
        mask = None
        for axis, extent in placement.items():
            division = self.divisions[axis]
            if division.overlaps(extent):
                first, last = map(as_index, division.owned(self.index(axis), extent))
                positions = self.positions(part, axis, placement)
                inside = (positions >= first) & (positions < last)
                mask = inside if mask is None else mask & inside
        return mask

    def positions(self, part: tf.Tensor, axis: int, placement: Placement) -> tf.Tensor:
        """Where `part` lies in the whole along `axis`, shaped to broadcast to it."""
        shape = [-1 if other == axis else 1 for other in range(part.shape.rank)]
        start = as_index(self.start(axis, placement))
        return tf.reshape(indices(size_of(part, axis)), shape) + start

    def keep_owned(self, part: tf.Tensor, placement: Placement, other: Any = None) -> tf.Tensor:
        mask = self.owned(part, placement)
        other = tf.zeros((), part.dtype) if other is None else other
        return part if mask is None else tf.where(mask, part, other)

    def add(self, whole: tf.Tensor, part: tf.Tensor, placement: Placement) -> tf.Tensor:
        starts = [self.start(axis, placement) for axis in range(max(placement, default=-1) + 1)]
        if starts and _has_runs(whole, starts):
            return _by_runs(tf.raw_ops.InplaceAdd, whole, part, starts)
        present = self.take(whole, placement)
        total = present | part if part.dtype == tf.bool else present + part
        return put(whole, total, starts) if starts else total


def indices(count: Size) -> tf.Tensor:
    return tf.range(as_index(count))


def as_index(value: Size) -> tf.Tensor:
    """Without XLA, TensorFlow computes with int32 on the host, and would copy each mask over."""
    return tf.cast(value, tf.int32 if tf_api.tracing_for_xla() else tf.int64)


def reshape_leading(tensor: tf.Tensor, lead: Sequence[Size], replaced: int) -> tf.Tensor:
    """`tensor` with the sizes `lead` in place of its first `replaced` axes."""
    return tf.reshape(tensor, [*lead, *(size_of(tensor, a) for a in range(replaced, tensor.ndim))])


def window(whole: tf.Tensor, starts: Sequence[Size], sizes: Sequence[Size]) -> tf.Tensor:
    if whole.dtype in _NOT_SLICED_ON_A_GPU and not tf_api.tracing_for_xla():
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        part = tf.strided_slice(whole, starts, ends)
    else:
        part = tf.slice(whole, starts, sizes)
    part.set_shape([size if isinstance(size, int) else None for size in sizes])
    return part


def put(whole: tf.Tensor, part: tf.Tensor, starts: Sequence[Size]) -> tf.Tensor:
    """Write `part` into `whole`, which came from `zeros_after`, at `starts` of its first axes."""
    if _has_runs(whole, starts):
        return _by_runs(tf.raw_ops.InplaceUpdate, whole, part, starts)
    begin = tf.stack([*starts, *[0] * (part.shape.rank - len(starts))])
    if tf_api.tracing_for_xla():
        return tf_api.xla_update_slice(whole, part, begin)
    return tf.raw_ops.TensorStridedSliceUpdate(
        input=whole,
        begin=begin,
        end=begin + tf.shape(part),
        strides=[1] * begin.shape[0],
        value=part,
    )


def _is_own_memory(whole: tf.Tensor) -> bool:
    """Whether `zeros_after` makes such a tensor anew in each step, so it may be overwritten."""
    is_plain = whole.dtype in (tf.float16, tf.float32, tf.float64) and bool(whole.shape.rank)
    return is_plain and not tf_api.tracing_for_xla()


def _has_runs(whole: tf.Tensor, starts: Sequence[Size]) -> bool:
    """A cut on an image's last axis leaves runs of one element, too many for int32 to number."""
    return _is_own_memory(whole) and len(starts) < max(whole.shape.rank, 3)


def _by_runs(write: Any, whole: tf.Tensor, part: tf.Tensor, starts: Sequence[Size]) -> tf.Tensor:
    """Write `part` as contiguous runs, which is many times faster than as a strided slice."""
    sizes = [size_of(whole, axis) for axis in range(whole.shape.rank)]
    first = runs = as_index(0)
    for axis, start in enumerate(starts):
        first = first * as_index(sizes[axis]) + as_index(start)
        runs = runs[..., None] * as_index(sizes[axis]) + indices(size_of(part, axis))
    # A cast right after the reshape would be moved before it, and so onto the host.
    runs, flat = tf.cast(tf.reshape(runs, [-1]) + first, tf.int32), [-1, *sizes[len(starts) :]]
    result = write(x=tf.reshape(whole, flat), i=runs, v=tf.reshape(part, flat))
    return tf.reshape(result, sizes)


def zeros_after(
    like: tf.Tensor, sizes: Mapping[int, Size] | None = None, after: Sequence[tf.Tensor] = ()
) -> tf.Tensor:
    """Zeros shaped as `like`, but for `sizes`, and allocated only once `after` exist."""
    shape = [(sizes or {}).get(axis) for axis in range(like.shape.rank)]
    shape = [size_of(like, axis) if size is None else size for axis, size in enumerate(shape)]
    with tf.control_dependencies(after):
        if _is_own_memory(like):
            # The graph optimiser would turn tf.zeros into a constant that is never freed.
            zeros = tf.raw_ops.Empty(shape=shape, dtype=like.dtype, init=True)
        elif after and tf_api.tracing_for_xla():
            zeros = tf.broadcast_to(_zero_after(after, like.dtype), shape)
        else:
            zeros = tf.zeros(shape, like.dtype)
    zeros.set_shape([size if isinstance(size, int) else None for size in shape])
    return zeros


def _zero_after(tensors: Sequence[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    """A zero that waits for `tensors`. XLA would fill all equal tensors at once, at the start."""
    never = tf_api.xla_barrier([tf.constant(False), *tensors])[0]
    # XLA may drop a barrier's unused inputs, but not a number that it might have to return.
    first = tf.stop_gradient(tensors[0])
    corner = first[(slice(1),) * first.shape.rank]
    number = tf.reduce_sum(tf.cast(corner, tf.float32))
    return tf.cast(tf.where(never, number, 0.0), dtype)


def fold(count: Size, step: Callable[[tf.Tensor, Any], Any], initial: Any) -> Any:
    """`step(index, carried)` for each index, strictly one after another."""

    def once_done(index: Any, carried: Any) -> tuple[tf.Tensor, Any]:
        # Without this the executor starts the next iteration while the last is finishing.
        done = [item for item in tf.nest.flatten(carried) if isinstance(item, tf.Tensor)]
        with tf.control_dependencies([] if tf_api.tracing_for_xla() else done):
            return tf.add(index, 1), carried

    def body(index: tf.Tensor, carried: Any) -> tuple[tf.Tensor, Any]:
        result = step(index, carried)
        for after, before in zip(tf.nest.flatten(result), tf.nest.flatten(carried), strict=True):
            if isinstance(after, tf.Tensor):
                after.set_shape(before.shape)
        return once_done(index, result)

    return loop(lambda index, _: index < count, body, once_done(-1, initial), count)[1]


def loop(condition: Any, body: Any, initial: Any, count: Size) -> Any:
    """A `tf.while_loop` whose `condition` holds for exactly `count` iterations, run in turn.

    XLA gets that count alone: of a loop with two tests it cannot always tell how often it runs, and
    the host then waits for the card each time. Without XLA, the count would make the host wait.
    """
    if not tf_api.tracing_for_xla():
        return tf.while_loop(condition, body, initial, parallel_iterations=1)
    return tf.while_loop(
        lambda *_: True, body, initial, parallel_iterations=1, maximum_iterations=count
    )
