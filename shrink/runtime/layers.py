"""Frozen layers whose weights are stored as int8, with a float32 scale for each channel or row.

A weight is `codes * scale`. Its float form exists only briefly: a table is expanded at the rows
looked up, a Dense kernel a block at a time, and the backward pass expands again instead of
keeping the forward pass's copy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import tf_api
from shrink.runtime.tiling.grid import loop

_register = keras.saving.register_keras_serializable(package="shrink")
_BLOCKS = 16
_SMALLEST_BLOCK = 2**18  # elements


class Int8Layer(keras.Layer):
    """What the int8 layers have in common."""

    padding_columns = 0

    def add_codes(self, shape: Sequence[int], scale_shape: Sequence[int]) -> None:
        self.codes = self.add_weight(
            name="codes", shape=shape, dtype="int8", initializer="zeros", trainable=False
        )
        self.scale = self.add_weight(
            name="scale", shape=scale_shape, initializer="ones", trainable=False, autocast=False
        )

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] - self.padding_columns)

    def assign_codes(self, codes: np.ndarray) -> None:
        codes = codes.reshape(self.kernel_shape)
        if self.padding_columns:
            codes = np.pad(codes, [(0, 0), (0, self.padding_columns)])
        self.codes.assign(codes)

    def expand(self, codes: tf.Tensor, scale: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
        # Without the dependency, TensorFlow expands every layer at the start of the step.
        with tf.control_dependencies([after] if isinstance(after, tf.Tensor) else []):
            return tf.cast(tf.cast(codes, scale.dtype) * scale, self.compute_dtype)


@_register
class Int8Embedding(Int8Layer):
    """With `padded`, the rows of `codes` have an even length. Format 1 never pads."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        mask_zero: bool = False,
        padded: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.padded, self.padding_columns = padded, output_dim % 2 if padded else 0
        self.input_dim, self.output_dim, self.mask_zero = input_dim, output_dim, mask_zero
        self.supports_masking = mask_zero
        self.autocast = False  # float indices must not be rounded to 16 bits

    def build(self, input_shape: Any = None) -> None:
        width = self.output_dim + self.padding_columns
        self.add_codes((self.input_dim, width), (self.input_dim, 1))

    def call(self, inputs: Any) -> Any:
        if inputs.dtype not in (tf.int32, tf.int64):
            inputs = keras.ops.cast(inputs, "int32")
        if not tf_api.tracing_for_xla():  # int32 would go back and forth between host and card
            inputs = keras.ops.cast(inputs, "int64")
        scale = keras.ops.take(self.scale, inputs, axis=0)
        width = self.codes.shape[1]
        if width % 2 or tf_api.tracing_for_xla():
            codes = keras.ops.take(self.codes, inputs, axis=0)
        else:  # TensorFlow cannot gather int8 on a GPU, and would send the table to the host
            pairs = tf.bitcast(tf.reshape(self.codes, (self.input_dim, -1, 2)), tf.float16)
            codes = tf.bitcast(keras.ops.take(pairs, inputs, axis=0), tf.int8)
            codes = keras.ops.reshape(codes, (*keras.ops.shape(inputs), width))
        codes = codes[..., : self.output_dim] if self.padding_columns else codes
        return self.expand(codes, scale, inputs)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return keras.ops.not_equal(inputs, 0) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape, self.output_dim)

    def get_config(self) -> dict[str, Any]:
        names = ("input_dim", "output_dim", "mask_zero", "padded")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


class _Int8Projection(Int8Layer):
    """A linear map, a bias and an activation."""

    settings: tuple[str, ...]  # constructor arguments, named as in the stock layer

    def __init__(self, activation: Any = None, use_bias: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias

    def add_bias(self, channels: int) -> None:
        if self.use_bias:
            self.bias = self.add_weight(name="bias", shape=(channels,), initializer="zeros")

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in self.settings},
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
        }


@_register
class Int8Dense(_Int8Projection):
    settings = ("units",)

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        self.add_codes((input_shape[-1], self.units), (1, self.units))
        self.add_bias(self.units)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        codes, scale = tf.convert_to_tensor(self.codes), tf.convert_to_tensor(self.scale)
        features = codes.shape[0]
        size = min(features, max(features // _BLOCKS, _SMALLEST_BLOCK // self.units, 1))
        whole, rest = divmod(features, size)

        def block(start: Any, count: int, after: tf.Tensor) -> tf.Tensor:
            return self.expand(tf.slice(codes, [start, 0], [count, self.units]), scale, after)

        @tf.custom_gradient
        def product(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def forward(start: Any, count: int) -> tf.Tensor:
                return tf.slice(rows, [0, start], [-1, count]) @ block(start, count, rows)

            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                upstream = tf.convert_to_tensor(upstream)

                def backward(start: Any, count: int) -> tf.Tensor:
                    return tf.matmul(block(start, count, upstream), upstream, transpose_b=True)

                parts = tf.map_fn(
                    lambda index: backward(index * size, size),
                    tf.range(whole),
                    fn_output_signature=upstream.dtype,
                    parallel_iterations=1,
                )
                parts = [tf.reshape(parts, (whole * size, -1))]
                parts += [backward(whole * size, rest)] if rest else []
                return tf.transpose(tf.concat(parts, axis=0))

            total = forward(whole * size, rest) + forward(0, size) if rest else forward(0, size)
            if whole > 1:
                _, total = loop(
                    lambda index, _: index < whole,
                    lambda index, sum_: (index + 1, sum_ + forward(index * size, size)),
                    (1, total),
                    whole - 1,
                )
            return total, gradient

        outputs = product(tf.reshape(inputs, (-1, features)))
        outputs = keras.ops.reshape(outputs, (*keras.ops.shape(inputs)[:-1], self.units))
        return self.activation(outputs + self.bias.value if self.use_bias else outputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.units)


class _Int8Convolution(_Int8Projection):
    def __init__(
        self,
        filters: int,
        kernel_size: Sequence[int],
        strides: Sequence[int],
        padding: str,
        data_format: str,
        dilation_rate: Sequence[int],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters, self.padding, self.data_format = filters, padding, data_format
        self.kernel_size, self.strides = tuple(kernel_size), tuple(strides)
        self.dilation_rate, self.rank = tuple(dilation_rate), len(kernel_size)
        self.channel_axis = -1 if data_format == "channels_last" else 1

    def convolve(self, inputs: Any, kernel: Any) -> Any:
        raise NotImplementedError

    def call(self, inputs: Any) -> Any:
        codes, scale = tf.convert_to_tensor(self.codes), tf.convert_to_tensor(self.scale)

        @tf.custom_gradient
        def linear(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                upstream = tf.convert_to_tensor(upstream)
                # In a graph this convolution is pruned: its gradient needs only the kernel.
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    y = self.convolve(x, self.expand(codes, scale, upstream))
                return tape.gradient(y, x, upstream)

            return self.convolve(x, self.expand(codes, scale, x)), gradient

        outputs = linear(inputs)
        if self.use_bias:
            trailing = 0 if self.channel_axis == -1 else self.rank
            outputs += tf.reshape(self.bias.value, (self.filters, *[1] * trailing))
        return self.activation(outputs)


_GEOMETRY = ("filters", "kernel_size", "strides", "padding", "data_format", "dilation_rate")


@_register
class Int8Conv(_Int8Convolution):
    """Conv1D, Conv2D or Conv3D, by the length of `kernel_size`."""

    settings = (*_GEOMETRY, "groups")

    def __init__(self, groups: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups = groups

    def build(self, input_shape: Any) -> None:
        shape = (*self.kernel_size, input_shape[self.channel_axis] // self.groups, self.filters)
        self.add_codes(shape, (*[1] * (self.rank + 1), self.filters))
        self.add_bias(self.filters)

    def convolve(self, inputs: Any, kernel: Any) -> Any:
        padding = self.padding
        if padding == "causal":
            past, padding = [self.dilation_rate[0] * (self.kernel_size[0] - 1), 0], "valid"
            pads = [past, [0, 0]] if self.channel_axis == -1 else [[0, 0], past]
            inputs = tf.pad(inputs, [[0, 0], *pads])
        strides = list(self.strides)
        return keras.ops.conv(
            inputs, kernel, strides, padding, self.data_format, self.dilation_rate
        )


@_register
class Int8ConvTranspose(_Int8Convolution):
    settings = (*_GEOMETRY, "output_padding")

    def __init__(self, output_padding: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_padding = output_padding

    def build(self, input_shape: Any) -> None:
        shape = (*self.kernel_size, self.filters, input_shape[self.channel_axis])
        self.add_codes(shape, (*[1] * self.rank, self.filters, 1))
        self.add_bias(self.filters)

    def convolve(self, inputs: Any, kernel: Any) -> Any:
        return keras.ops.conv_transpose(
            inputs,
            kernel,
            strides=list(self.strides),
            padding=self.padding,
            output_padding=self.output_padding,
            data_format=self.data_format,
            dilation_rate=self.dilation_rate,
        )
