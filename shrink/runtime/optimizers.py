"""Adam, AdamW and RMSprop with their moments in 8 bits.

Each row of a moment is cut into equal groups of at most 256 numbers that share one float scale.
A signed moment is `scale * code * |code|` and a second moment is `(scale * code**2)**2`, so both
resolve gradients down to 6e-5 of their group's largest.

A step moves a second moment by a thousandth, far less than one code, and rounding to the nearest
would freeze it. Codes are dithered instead, so that they are right on average. The dither depends
only on the step and the position: replicas agree, and a resumed run repeats an unbroken one.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_fit, tf_api
from shrink.runtime.analysis.traits import leaves
from shrink.runtime.snapshot import barrier
from shrink.runtime.updates.blocks import (
    InPlace,
    RowBlock,
    Store,
    gradient_rows,
    map_values,
    update_in_blocks,
)
from shrink.runtime.updates.rules import moment_names, rule_for

# These three are part of the stored format.
_GROUP = 256
_FEWEST_ELEMENTS = 4096
_NARROWEST_ROW = 8

_SECOND_MOMENTS = ("velocity", "velocity_hat")
# As fine as a momentum's finest step, so that no momentum is divided by a velocity rounded to 0.
_LEAST_SECOND_CODE = 2.0
# Multiples of these spread evenly over [0, 1): the golden ratio's fraction, in 16 bits, and 1/rho.
_STEP_STRIDE, _PERIOD = 40503, 2**16
_POSITION_STRIDE = 0.7548776662
_NO_BROADCAST = "TensorFlow cannot broadcast 8-bit moments to other workers"


def is_compacted(variable: Any) -> bool:
    """Whether a compact optimizer keeps this weight's moments in 8 bits."""
    width = math.prod(variable.shape[1:])
    is_big = math.prod(variable.shape) >= _FEWEST_ELEMENTS and width >= _NARROWEST_ROW
    return is_big and variable.dtype in ("float32", "float64")


class _EightBits:
    """A moment as codes (rows, groups, size) and scales (rows, groups, 1)."""

    def __init__(
        self, codes: keras.Variable, scales: keras.Variable, shape: Sequence[int], step: tf.Tensor
    ) -> None:
        self._codes, self._scales = InPlace(codes), InPlace(scales)
        self._is_signed = codes.dtype == "int8"
        self._row_shape = tuple(shape[1:])
        self._width = math.prod(self._row_shape)
        _, self._groups, self._size = codes.shape
        self._padding = self._groups * self._size - self._width
        phase = tf.cast(tf.cast(step, tf.int64) * _STEP_STRIDE % _PERIOD, scales.dtype) / _PERIOD
        offsets = tf.range(self._size, dtype=scales.dtype) * _POSITION_STRIDE
        self._dither = tf.math.floormod(phase + offsets, 1.0)

    def read(self, rows: RowBlock) -> tf.Tensor:
        scales = self._scales.read(rows)
        codes = tf.cast(self._codes.read(rows), scales.dtype)
        if self._is_signed:
            values = codes * tf.abs(codes) * scales
        else:
            values = tf.square(tf.square(codes) * scales)
        if self._padding:
            values = tf.reshape(values, (rows.count, -1))[:, : self._width]
        return tf.reshape(values, (rows.count, *self._row_shape))

    def write(self, rows: RowBlock, value: tf.Tensor) -> None:
        if self._padding:
            value = tf.pad(tf.reshape(value, (rows.count, -1)), [(0, 0), (0, self._padding)])
        value = tf.reshape(value, (rows.count, self._groups, self._size))
        top = 127.0 if self._is_signed else 255.0
        magnitudes = tf.abs(value) if self._is_signed else tf.sqrt(value)
        scales = tf.reduce_max(magnitudes, axis=-1, keepdims=True) / top**2
        # A scale that has decayed to nothing has no finite inverse.
        levels = tf.sqrt(magnitudes * (1 / tf.maximum(scales, 1e-36)))
        levels = tf.minimum(levels + self._dither, top)  # the cast rounds towards zero
        if self._is_signed:
            codes = tf.cast(levels * tf.sign(value), tf.int8)
        else:
            codes = tf.cast(tf.maximum(levels, _LEAST_SECOND_CODE), tf.uint8)
        self._scales.write(rows, scales)
        self._codes.write(rows, codes)

    def close(self) -> None:
        self._codes.close()
        self._scales.close()


class Compact(keras.optimizers.Optimizer):
    """Replaces the state and the step of the Keras optimizer that follows it among the bases."""

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        if _is_for_workers(self):
            raise ValueError(f"{_NO_BROADCAST}. Rewrite the model in this strategy's scope.")
        keras.optimizers.Optimizer.build(self, variables)
        self._moments = [
            {name: self._add_moment(variable, name) for name in moment_names(self)}
            for variable in variables
        ]

    def _add_moment(self, variable: keras.Variable, name: str) -> list[keras.Variable]:
        if not is_compacted(variable):
            return [self.add_variable_from_reference(variable, name)]
        width = math.prod(variable.shape[1:])
        groups = math.ceil(width / _GROUP)
        leading = (variable.shape[0], groups)
        prefix = f"{getattr(variable, 'path', 'variable').replace('/', '_')}_{name}"
        dtype = "uint8" if name in _SECOND_MOMENTS else "int8"
        return [
            self.add_variable(
                (*leading, math.ceil(width / groups)), dtype=dtype, name=f"{prefix}_codes"
            ),
            self.add_variable((*leading, 1), dtype=variable.dtype, name=f"{prefix}_scales"),
        ]

    def moments(self, variable: Any) -> dict[str, Store]:
        """The state for `variable`, to be read and written in blocks."""
        kept = self._moments[keras_fit.variable_index(self, variable)]
        if not is_compacted(variable):
            return {name: InPlace(moment) for name, (moment,) in kept.items()}
        return {
            name: _EightBits(codes, scales, variable.shape, self.iterations)
            for name, (codes, scales) in kept.items()
        }

    def apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        # TensorFlow copies a weight that is written while the backward pass still reads it.
        ready = grads if tf_api.tracing_for_xla() else barrier(grads)
        return super().apply(ready, trainable_variables)

    def update_step(self, gradient: Any, variable: tf.Variable, learning_rate: Any) -> None:
        gradient = map_values(lambda values: tf.cast(values, variable.dtype), gradient)
        # Even the first block's read copies the weight, so that too waits for the gradient.
        with tf.control_dependencies([getattr(gradient, "values", gradient)]):
            ready = tf.identity(0.0)
        update_in_blocks(
            variable,
            self.moments(variable),
            lambda rows, _: gradient_rows(gradient, rows),
            rule_for(self, tf.cast(learning_rate, variable.dtype)),
            after=ready,
        )


@keras.saving.register_keras_serializable(package="shrink")
class CompactAdam(Compact, keras.optimizers.Adam):
    """Adam with 8-bit moments."""


@keras.saving.register_keras_serializable(package="shrink")
class CompactAdamW(Compact, keras.optimizers.AdamW):
    """AdamW with 8-bit moments."""


@keras.saving.register_keras_serializable(package="shrink")
class CompactRMSprop(Compact, keras.optimizers.RMSprop):
    """RMSprop with 8-bit moments."""


COMPACT_FORMS = {
    keras.optimizers.Adam: CompactAdam,
    keras.optimizers.AdamW: CompactAdamW,
    keras.optimizers.RMSprop: CompactRMSprop,
}


def why_not_compact(optimizer: keras.Optimizer) -> str | None:
    """Why `compact` cannot take `optimizer`, or None if it can."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return why_not_compact(optimizer.inner_optimizer)
    if type(optimizer) not in (*COMPACT_FORMS, *COMPACT_FORMS.values()):
        return f"8-bit moments cover Adam, AdamW and RMSprop, not {type(optimizer).__name__}"
    if getattr(optimizer, "centered", False):
        return "centered RMSprop subtracts two moments, which 8 bits could make negative"
    return _NO_BROADCAST if _is_for_workers(optimizer) else None


def _is_for_workers(optimizer: keras.Optimizer) -> bool:
    strategies = (keras_fit.optimizer_strategy(optimizer), tf.distribute.get_strategy())
    return any(map(keras_fit.has_several_workers, strategies))


def compact(optimizer: keras.Optimizer) -> keras.Optimizer:
    """An unbuilt optimizer with the same settings and 8-bit moments. A compact one is kept."""
    if reason := why_not_compact(optimizer):
        raise ValueError(f"This optimizer cannot be made compact: {reason}.")
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = compact(optimizer.inner_optimizer)
        is_kept = inner is optimizer.inner_optimizer
        return optimizer if is_kept else keras_fit.copy_optimizer_settings(optimizer, inner)
    kind: Any = COMPACT_FORMS.get(type(optimizer))
    if kind is None:
        return optimizer
    # Not by its config, which needs a serializable schedule.
    names = set(inspect.signature(kind.__init__).parameters) - {"self", "kwargs", "learning_rate"}
    settings = {name: getattr(optimizer, name) for name in names}
    converted = kind(learning_rate=keras_fit.learning_rate_setting(optimizer), **settings)
    keras_fit.copy_decay_exclusions(optimizer, converted)
    return converted


def optimizers_of(model: keras.Layer) -> dict[str, keras.Optimizer]:
    """The optimizers among a model's attributes, and in its lists and dicts, by path."""
    return {
        "/".join(map(str, (name, *path))): item
        for name, value in holding_optimizers(model).items()
        for path, item in keras.tree.flatten_with_path(untracked(value))
        if isinstance(item, keras.Optimizer)
    }


def untracked(value: Any) -> Any:
    """In plain containers. `keras.tree` takes a layer's tracked tuple for one item."""
    if isinstance(value, dict):
        return {key: untracked(item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    items = list(map(untracked, value))
    return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)


def holding_optimizers(layer: keras.Layer) -> dict[str, Any]:
    """The attributes of `layer` that are or hold an optimizer."""
    return {
        name: value
        for name, value in vars(layer).items()
        if not name.startswith("_self_")
        and any(isinstance(item, keras.Optimizer) for item in leaves(value))
    }
