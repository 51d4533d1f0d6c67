"""The mean and variance that a normalization takes of a tensor that exists only in tiles."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.runtime.residuals.moments import one_pass_moments
from shrink.runtime.tiling.grid import Piece, Placement
from shrink.runtime.tiling.windows import Size, size_of

Moments = tuple[tf.Tensor, tf.Tensor]
# The number of elements, their mean, and the sum of their squared deviations from it.
Totals = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


@dataclass(frozen=True, eq=False)
class Statistic(ABC):
    """One call of a normalization in a loop over tiles."""

    layer: Any
    placement: Placement  # of its input

    @abstractmethod
    def zeros(self) -> Totals:
        """The totals before the first tile."""

    @abstractmethod
    def totals_of(self, tile: Piece, x: tf.Tensor) -> Totals:
        """Of the positions that the tile owns, shaped as the whole's."""

    @abstractmethod
    def spread(self, moment: tf.Tensor, rank: int) -> tf.Tensor:
        """A tile's part of a moment, shaped to broadcast to the tile."""

    @abstractmethod
    def normalize(self, x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        """The layer's result, from a tile's parts of the moments."""

    def part(self, tile: Piece, moment: tf.Tensor) -> tf.Tensor:
        """What the tile reads of a moment."""
        return moment

    def whole(self, tile: Piece, part: tf.Tensor) -> tf.Tensor:
        """The reverse of `part`, with zeros for the rest."""
        return part

    def merge(self, totals: Totals, tile: Piece, x: tf.Tensor) -> Totals:
        """Chan's pairwise update, which stays accurate when the mean dwarfs the spread."""
        elements, mean, squares = totals
        count, own_mean, own_squares = self.totals_of(tile, tf.cast(x, mean.dtype))
        share, gap = tf.math.divide_no_nan(count, elements + count), own_mean - mean
        return (
            elements + count,
            mean + gap * share,
            squares + own_squares + gap**2 * elements * share,
        )

    def input_gradient(
        self, tile: Piece, x: tf.Tensor, mean: tf.Tensor, elements: tf.Tensor, gradients: Moments
    ) -> tf.Tensor:
        """What the tile `x` receives from the `gradients` of the whole's mean and variance."""
        mean, shift, slope = (
            self.spread(self.part(tile, moment), x.shape.rank)
            for moment in (mean, gradients[0], 2 * gradients[1])
        )
        if elements.shape.rank:
            elements = self.spread(self.part(tile, elements), x.shape.rank)
        gradient = shift / elements + slope / elements * (tf.cast(x, mean.dtype) - mean)
        return tile.keep_owned(tf.cast(gradient, x.dtype), self.placement)


@dataclass(frozen=True, eq=False)
class BatchStatistic(Statistic):
    """BatchNormalization's. A moment has one number for each channel."""

    in_one_pass: bool = False  # which takes less time only where XLA fuses the two sums

    def zeros(self) -> Totals:
        zeros = tf.zeros(self.layer.moving_mean.shape, self.layer.moving_mean.dtype)
        return tf.zeros((), zeros.dtype), zeros, zeros

    def totals_of(self, tile: Piece, x: tf.Tensor) -> Totals:
        axes, mask = self._other_axes(x.shape.rank), tile.owned(x, self.placement)
        count = math.prod(tf.cast(size_of(x, axis), x.dtype) for axis in axes)
        if mask is not None:
            count = tf.round(count * tf.reduce_mean(tf.cast(mask, x.dtype)))
        elif self.in_one_pass:
            mean, variance = (tf.reshape(each, [-1]) for each in one_pass_moments(x, axes))
            return count, mean, count * variance
        mean = tf.math.divide_no_nan(tf.reduce_sum(tile.keep_owned(x, self.placement), axes), count)
        deviations = tf.math.squared_difference(x, self.spread(mean, x.shape.rank))
        return count, mean, tf.reduce_sum(tile.keep_owned(deviations, self.placement), axes)

    def spread(self, moment: tf.Tensor, rank: int) -> tf.Tensor:
        return tf.reshape(moment, [1 if a in self._other_axes(rank) else -1 for a in range(rank)])

    def normalize(self, x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        layer = self.layer
        offset, scale = (
            None if w is None else tf.cast(w, mean.dtype) for w in (layer.beta, layer.gamma)
        )
        normalized = keras.ops.batch_normalization(
            tf.cast(x, mean.dtype), mean, variance, layer.axis, offset, scale, layer.epsilon
        )
        return tf.cast(normalized, layer.compute_dtype)

    def _other_axes(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis != self.layer.axis % rank]


@dataclass(frozen=True, eq=False)
class GroupStatistic(Statistic):
    """Each sample's, over its positions and a group of channels. A moment is [rows, groups]."""

    rows: Size  # of the whole
    groups: int
    channels: int
    channel_axis: int
    dtype: tf.DType

    def zeros(self) -> Totals:
        zeros = tf.zeros([self.rows, self.groups], self.dtype)
        return zeros, zeros, zeros

    def totals_of(self, tile: Piece, x: tf.Tensor) -> Totals:
        axes = [axis for axis in range(1, x.shape.rank) if axis != self.channel_axis]
        width = self.channels // self.groups

        def owned_sum(terms: tf.Tensor) -> tf.Tensor:
            by_channel = tf.reduce_sum(tile.keep_owned(terms, self.placement), axes)
            return tf.reduce_sum(tf.reshape(by_channel, [-1, self.groups, width]), 2)

        total, mask = owned_sum(x), tile.owned(x, self.placement)
        count = width * math.prod(tf.cast(size_of(x, axis), x.dtype) for axis in axes)
        if mask is not None:
            count = tf.round(count * tf.reduce_mean(tf.cast(mask, x.dtype), axes))
        count += tf.zeros_like(total)
        mean = tf.math.divide_no_nan(total, count)
        squares = owned_sum(tf.math.squared_difference(x, self.spread(mean, x.shape.rank)))
        return self.whole(tile, count), self.whole(tile, mean), self.whole(tile, squares)

    def spread(self, moment: tf.Tensor, rank: int) -> tf.Tensor:
        repeated = tf.tile(moment[:, :, None], [1, 1, self.channels // self.groups])
        return self._along_channels(repeated, rank)

    def normalize(self, x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        layer, rank = self.layer, x.shape.rank
        scale = self.spread(tf.math.rsqrt(variance + layer.epsilon), rank)
        if layer.gamma is not None:
            scale *= self._along_channels(tf.cast(layer.gamma, self.dtype), rank)
        normalized = (tf.cast(x, self.dtype) - self.spread(mean, rank)) * scale
        if layer.beta is not None:
            normalized += self._along_channels(tf.cast(layer.beta, self.dtype), rank)
        return tf.cast(normalized, layer.compute_dtype)

    def part(self, tile: Piece, moment: tf.Tensor) -> tf.Tensor:
        return tile.take(moment, {0: self.placement[0]} if 0 in self.placement else {})

    def whole(self, tile: Piece, part: tf.Tensor) -> tf.Tensor:
        if 0 not in self.placement:
            return part
        rows = tile.positions(part, 0, self.placement)
        return tf.scatter_nd(rows, part, tf.cast([self.rows, self.groups], rows.dtype))

    def _along_channels(self, values: tf.Tensor, rank: int) -> tf.Tensor:
        sizes = [self.channels if axis == self.channel_axis else 1 for axis in range(1, rank)]
        return tf.reshape(values, [-1, *sizes])
