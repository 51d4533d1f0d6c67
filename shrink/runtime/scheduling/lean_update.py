"""An optimizer's step with no temporary the size of a large weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_fit, tf_api
from shrink.runtime.optimizers import COMPACT_FORMS, Compact
from shrink.runtime.snapshot import barrier
from shrink.runtime.updates.blocks import (
    InPlace,
    RowBlock,
    Store,
    gradient_rows,
    map_values,
    scaled,
    sum_over_blocks,
    update_in_blocks,
)
from shrink.runtime.updates.rules import Gradient, moment_names, rule_for

_LARGE_ELEMENTS = 2**18
# Exact types: a subclass may have another rule.
_KNOWN = {keras.optimizers.SGD, *COMPACT_FORMS, *COMPACT_FORMS.values()}


@dataclass(frozen=True)
class OuterProduct:
    """A kernel's gradient, `inputs^T @ output_gradient`, left unmultiplied.

    It leaves out the kernel's own regularizer, which must be a sum over elements.
    """

    inputs: tf.Tensor
    output_gradient: tf.Tensor
    # Whatever else is computed from the kernel. A write would copy it while a read is alive.
    after: Sequence[tf.Tensor] = ()


def is_large(variable: Any) -> bool:
    """Whether `apply_in_blocks` updates this variable itself, rather than leave it to Keras."""
    shape = tuple(variable.shape)
    if getattr(variable, "overwrite_with_gradient", False):
        return False
    return len(shape) > 1 and shape[0] > 1 and math.prod(shape) >= _LARGE_ELEMENTS


def why_not_in_blocks(optimizer: keras.Optimizer) -> str | None:
    """Why `apply_in_blocks` cannot take `optimizer`, or None if it can."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return "loss scaling checks every gradient before any weight may change"
    if type(optimizer) not in _KNOWN:
        kind = type(optimizer).__name__
        return f"updates in blocks cover SGD, RMSprop, Adam and AdamW, not {kind}"
    if optimizer.use_ema:
        return "the optimizer's moving average of the weights (use_ema) is updated whole"
    if optimizer.gradient_accumulation_steps:
        return "gradient_accumulation_steps keeps every gradient whole"
    strategies = (keras_fit.optimizer_strategy(optimizer), tf.distribute.get_strategy())
    if any(strategy.num_replicas_in_sync > 1 for strategy in strategies):
        return "replicas add up whole gradients before any weight may change"
    return None


def apply_in_blocks(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[keras.Variable]
) -> None:
    """Do what `optimizer.apply` does. A gradient may also be an `OuterProduct`."""
    if reason := why_not_in_blocks(optimizer):
        raise ValueError(f"This optimizer cannot update in blocks: {reason}.")
    if not optimizer.built:
        with keras.name_scope(optimizer.name):
            optimizer.build(list(variables))
    gradients, done = _after_backward_pass(gradients)
    large, rest, scale = [], [], optimizer.loss_scale_factor or 1.0
    for gradient, variable in zip(gradients, variables, strict=True):
        if _needs_blocks(optimizer, gradient, variable):
            large.append(_LargeUpdate(optimizer, gradient, variable))
        else:
            rest.append((multiplied_out(gradient, variable, scale), variable))

    factor = None
    if optimizer.global_clipnorm and large:
        factor = _global_clip_factor(optimizer, large, [gradient for gradient, _ in rest], done)
        # Keras clips these again, which does nothing to what is within the limit already.
        rest = [(scaled(gradient, factor), variable) for gradient, variable in rest]

    # In the order in which gradients appear, and one at a time, or the temporaries would add up.
    for update in reversed(large):
        done = update.apply(factor, after=done)
    if large and all(gradient is None for gradient, _ in rest):
        optimizer.iterations.assign_add(1)
    else:
        optimizer.apply([gradient for gradient, _ in rest], [variable for _, variable in rest])


def _needs_blocks(optimizer: keras.Optimizer, gradient: Any, variable: keras.Variable) -> bool:
    if gradient is None or not is_large(variable):
        return False
    # XLA fuses a stock step on a dense gradient into one pass in place, which cannot be bettered.
    is_dense = not isinstance(gradient, OuterProduct | tf.IndexedSlices)
    return not (is_dense and tf_api.tracing_for_xla() and not isinstance(optimizer, Compact))


class _LargeUpdate:
    """One large variable's step."""

    def __init__(self, optimizer: keras.Optimizer, gradient: Any, variable: keras.Variable) -> None:
        self._optimizer, self._variable = optimizer, variable
        self._gradient = _in_type(gradient, variable.dtype)
        self._is_sparse = isinstance(gradient, tf.IndexedSlices)

    def squared_norm(self, after: tf.Tensor) -> tf.Tensor:
        """The gradient's squared norm, added to `after`."""
        if self._is_sparse:  # as in Keras, of the slices before repeated rows are added up
            squares = tf.square(_unscaled(self._optimizer, self._gradient.values))
            return after + tf.cast(tf.reduce_sum(squares), after.dtype)
        weights = InPlace(self._variable)
        is_regularized = isinstance(self._gradient, OuterProduct) and self._variable.regularizer

        def visit(rows: RowBlock) -> tf.Tensor:
            block = self._dense_rows(rows, weights.read(rows) if is_regularized else None)
            return tf.cast(tf.reduce_sum(tf.square(block)), after.dtype)

        return sum_over_blocks(self._variable.shape, visit, after)

    def apply(self, factor: tf.Tensor | None, after: tf.Tensor) -> tf.Tensor:
        """Take the step, with the gradient times `factor`. Returns `after`, once it is done."""
        optimizer, variable = self._optimizer, self._variable
        if optimizer.clipnorm:
            norm = tf.sqrt(self.squared_norm(after))
            factor = optimizer.clipnorm / tf.maximum(norm, optimizer.clipnorm)

        def clipped(values: tf.Tensor) -> tf.Tensor:
            if optimizer.clipvalue:
                return tf.clip_by_value(values, -optimizer.clipvalue, optimizer.clipvalue)
            return values if factor is None else values * tf.cast(factor, values.dtype)

        if self._is_sparse:
            slices = map_values(lambda part: clipped(_unscaled(optimizer, part)), self._gradient)

        def gradient(rows: RowBlock, weights: tf.Tensor) -> Gradient:
            if not self._is_sparse:
                return Gradient.of(clipped(self._dense_rows(rows, weights)))
            block = gradient_rows(slices, rows)
            # Keras's global clipping makes a sparse gradient dense.
            return Gradient.of(block.value) if optimizer.global_clipnorm else block

        rate = tf.cast(optimizer.learning_rate, variable.dtype)
        decay = None
        if keras_fit.decays(optimizer, variable):
            decay = rate * tf.cast(optimizer.weight_decay, variable.dtype)
        moments = self._moments()
        if self._is_sparse and not moments and decay is None:  # only the rows looked up change
            with tf.control_dependencies([after]):
                variable.value.scatter_sub(map_values(lambda part: part * rate, slices))
            InPlace(variable).close()
        else:
            rule = rule_for(optimizer, rate)
            after = update_in_blocks(variable, moments, gradient, rule, decay=decay, after=after)
        if variable.constraint is not None:
            variable.assign(variable.constraint(variable))
        return after

    def _moments(self) -> dict[str, Store]:
        optimizer, variable = self._optimizer, self._variable
        if isinstance(optimizer, Compact):
            return optimizer.moments(variable)
        names = moment_names(optimizer)
        return {name: InPlace(keras_fit.stock_slot(optimizer, variable, name)) for name in names}

    def _dense_rows(self, rows: RowBlock, weights: tf.Tensor | None) -> tf.Tensor:
        if not isinstance(self._gradient, OuterProduct):
            return _unscaled(self._optimizer, rows.of(self._gradient))
        inputs = rows.of(self._gradient.inputs, axis=1)
        block = tf.matmul(inputs, self._gradient.output_gradient, transpose_a=True)
        block = _unscaled(self._optimizer, block)
        regularizer = self._variable.regularizer
        return block if regularizer is None else block + _regularizer_gradient(regularizer, weights)


def _after_backward_pass(gradients: Sequence[Any]) -> tuple[list[Any], tf.Tensor]:
    """The same gradients, and a zero, usable only once the weights have been read."""

    def awaited(gradient: Any) -> list[tf.Tensor]:
        if isinstance(gradient, OuterProduct):
            after = tf.nest.flatten(gradient.after, expand_composites=True)
            factors = [gradient.inputs, gradient.output_gradient]
            return factors + [each for each in after if each is not None]
        # XLA frees each gradient after its update, unless it is made to wait for the others.
        if gradient is None or tf_api.tracing_for_xla():
            return []
        return [gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient]

    groups = [*map(awaited, gradients), [tf.constant(0.0)]]
    flat = barrier(tf.nest.flatten(groups))
    *ready, (zero,) = tf.nest.pack_sequence_as(groups, flat)
    return [
        OuterProduct(*group[:2]) if isinstance(gradient, OuterProduct) else gradient
        for gradient, group in zip(gradients, ready, strict=True)
    ], zero


def _global_clip_factor(
    optimizer: keras.Optimizer, large: Sequence[_LargeUpdate], rest: Sequence[Any], zero: tf.Tensor
) -> tf.Tensor:
    total = zero
    for gradient in rest:
        if gradient is not None:
            values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
            total += tf.cast(tf.reduce_sum(tf.square(_unscaled(optimizer, values))), total.dtype)
    for update in large:
        total = update.squared_norm(total)
    norm = tf.sqrt(total)
    # As in Keras, an infinite norm gives NaN rather than a step of zero.
    return optimizer.global_clipnorm / tf.maximum(norm, optimizer.global_clipnorm) + (norm - norm)


def multiplied_out(gradient: Any, variable: keras.Variable, scale: Any) -> Any:
    """A gradient as Keras takes it, of a loss that was multiplied by `scale`."""
    if not isinstance(gradient, OuterProduct):
        return gradient
    gradient = _in_type(gradient, variable.dtype)
    product = tf.matmul(gradient.inputs, gradient.output_gradient, transpose_a=True)
    if variable.regularizer is None:
        return product
    weights = tf.convert_to_tensor(variable)
    return product + scaled(_regularizer_gradient(variable.regularizer, weights), scale)


def _in_type(gradient: Any, dtype: str) -> Any:
    if isinstance(gradient, OuterProduct):
        factors = (tf.cast(each, dtype) for each in (gradient.inputs, gradient.output_gradient))
        return OuterProduct(*factors)
    return map_values(lambda values: tf.cast(values, dtype), gradient)


def _regularizer_gradient(regularizer: keras.Regularizer, weights: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch(weights)
        penalty = regularizer(weights)
    return tape.gradient(penalty, weights, unconnected_gradients="zero")


def _unscaled(optimizer: keras.Optimizer, values: tf.Tensor) -> tf.Tensor:
    return values if optimizer.loss_scale_factor is None else values / optimizer.loss_scale_factor
