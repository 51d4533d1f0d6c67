"""Reading and writing a variable in place, a block of rows at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import keras
import tensorflow as tf

from shrink.internals.tf_api import tracing_for_xla
from shrink.runtime.tiling.grid import as_index, indices, loop
from shrink.runtime.updates.rules import Gradient, Rule

# A weight is cut into this many blocks, so that a block's temporaries stay small...
_BLOCKS = 32
# ...but a block must be worth a kernel's launch, and no more than 16 MB of float32.
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 2**16, 2**22


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows of a weight."""

    start: Any  # an integer or a scalar tensor
    count: int
    is_whole: bool = False

    def indices(self) -> tf.Tensor:
        return as_index(self.start) + indices(self.count)

    def of(self, tensor: tf.Tensor, axis: int = 0) -> tf.Tensor:
        if self.is_whole:
            return tensor
        # Not -1: with a start that is a tensor, it would make the size dynamic too.
        sizes = [size or tf.shape(tensor)[each] for each, size in enumerate(tensor.shape)]
        begin = [0] * len(sizes)
        begin[axis], sizes[axis] = self.start, self.count
        return tf.slice(tensor, begin, sizes)


class Store(Protocol):
    """An array of a weight's shape, however it is kept."""

    def read(self, rows: RowBlock) -> tf.Tensor: ...

    def write(self, rows: RowBlock, value: tf.Tensor) -> None: ...

    def close(self) -> None: ...


class InPlace:
    """A variable, accessed without a copy of the whole."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable.value if isinstance(variable, keras.Variable) else variable

    def read(self, rows: RowBlock) -> tf.Tensor:
        if rows.is_whole:
            return tf.convert_to_tensor(self._variable)
        handle, dtype = self._variable.handle, self._variable.dtype
        block = tf.raw_ops.ResourceGather(resource=handle, indices=rows.indices(), dtype=dtype)
        return tf.ensure_shape(block, (rows.count, *self._variable.shape[1:]))

    def write(self, rows: RowBlock, value: tf.Tensor) -> None:
        handle = self._variable.handle
        if rows.is_whole:
            self._variable.assign(value)
        elif "GPU" in handle.device and not tracing_for_xla():
            # A scatter of integers, or a deterministic one, takes the whole variable to the host.
            run = {"begin": [rows.start], "end": [rows.start + rows.count], "strides": [1]}
            tf.raw_ops.ResourceStridedSliceAssign(ref=handle, value=value, **run)
        else:
            tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=rows.indices(), updates=value)

    def close(self) -> None:
        # After a gather or a scatter, TensorFlow would copy the variable at every plain read.
        if not tracing_for_xla():
            tf.raw_ops.DisableCopyOnRead(resource=self._variable.handle)


def block_rows(shape: Sequence[int]) -> int:
    """How many rows of a weight are updated at once."""
    elements = min(max(math.prod(shape) // _BLOCKS, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
    return max(1, elements // max(1, math.prod(shape[1:])))


def sum_over_blocks(
    shape: Sequence[int], visit: Callable[[RowBlock], tf.Tensor], zero: tf.Tensor
) -> tf.Tensor:
    """Visit one block after another, once `zero` is computed, and add up the results."""
    count = block_rows(shape)
    if not shape or count >= shape[0]:
        with tf.control_dependencies([zero]):
            return zero + visit(RowBlock(0, shape[0] if shape else 1, is_whole=True))
    blocks, left_over = divmod(shape[0], count)

    def advance(start: tf.Tensor, total: tf.Tensor, rows: int) -> tuple[tf.Tensor, tf.Tensor]:
        total += visit(RowBlock(start, rows))
        with tf.control_dependencies([total]):
            return start + rows, total

    with tf.control_dependencies([zero]):
        first = tf.identity(0)
    start, total = loop(
        lambda start, _: start < blocks * count,
        lambda start, total: advance(start, total, count),
        (first, zero),
        blocks,
    )
    return advance(start, total, left_over)[1] if left_over else total


def update_in_blocks(
    variable: Any,
    moments: Mapping[str, Store],
    gradient: Callable[[RowBlock, tf.Tensor], Gradient],
    rule: Rule,
    *,
    decay: tf.Tensor | None = None,
    after: tf.Tensor,
) -> tf.Tensor:
    """Take one step. `gradient` gets the rows and their weights; `decay` is the share to drop.

    Returns a zero that exists once the step is done, for the next variable's `after`.
    """
    weights = InPlace(variable)
    stores = [weights, *moments.values()]

    def visit(rows: RowBlock) -> tf.Tensor:
        block = weights.read(rows)
        old = {name: store.read(rows) for name, store in moments.items()}
        change, new = rule(gradient(rows, block), old)
        if decay is not None:
            block -= block * decay
        block -= change
        for name, store in moments.items():
            store.write(rows, new[name])
        weights.write(rows, block)
        with tf.control_dependencies([block]):
            return tf.identity(0.0)

    done = sum_over_blocks(variable.shape, visit, after)
    if variable.shape and block_rows(variable.shape) < variable.shape[0]:
        for store in stores:
            store.close()
    return done


def gradient_rows(gradient: tf.Tensor | tf.IndexedSlices, rows: RowBlock) -> Gradient:
    """The dense block of a dense or sparse gradient."""
    if not isinstance(gradient, tf.IndexedSlices):
        return Gradient.of(rows.of(gradient))
    places = as_index(gradient.indices) - as_index(rows.start)
    places = tf.where(places < rows.count, places, -1)  # negative places are dropped

    def spread(values: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(values, places, rows.count)

    return Gradient(spread(gradient.values), lambda: spread(tf.square(gradient.values)))


def map_values(function: Callable[[tf.Tensor], tf.Tensor], gradient: Any) -> Any:
    """Apply `function` to a dense gradient, or to the slices of a sparse one."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return function(gradient)


def scaled(gradient: Any, factor: tf.Tensor) -> Any:
    """A dense or sparse gradient times `factor`. None stays None."""
    if gradient is None:
        return None
    return map_values(lambda values: values * tf.cast(factor, values.dtype), gradient)
