"""Layers that are traced straight to the ONNX operator that means the same.

Keras compiles grouped convolutions with XLA, shuffles dilated ones into the batch, and spells
upsampling and normalisation in dozens of steps. tf2onnx fails on some of that and copies the rest.
Weights are rearranged by ordinary operations, which are folded later.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from shrink.export.custom_op import operator
from shrink.export.tracing import lookup, recurrent, text
from shrink.runtime.analysis.layer_kinds import stock_classes

_RESIZING = {
    "nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "bilinear": {"mode": "linear", "coordinate_transformation_mode": "half_pixel"},
}


def replacements(layer: keras.Layer) -> dict[str, Any]:
    """The attributes that `layer` should have while it is traced."""
    if isinstance(layer, layers.RNN):
        return {"inner_loop": loop} if (loop := recurrent.inner_loop(layer)) else {}
    if isinstance(layer, layers.IntegerLookup | layers.StringLookup):
        if lookup.is_stock(layer) and not lookup.obstacle(layer):
            return {"call": functools.partial(lookup.call, layer)}
        return {} if lookup.takes_text(layer) else {"lookup_table": lookup.Table.of(layer)}
    if isinstance(layer, layers.TextVectorization) and not text.obstacle(layer):
        return {"call": functools.partial(text.call, layer)}
    kind: Any = type(layer)
    if kind in _CALLS:
        return {"call": _or_else(_CALLS[kind], layer, layer.call)}
    if getattr(kind, "convolution_op", None) is layers.Conv2D.convolution_op:  # a subclass
        return {"convolution_op": _or_else(_convolution_op, layer, layer.convolution_op)}
    return {}


def _or_else(native: Callable[..., Any], layer: Any, stock: Callable[..., Any]) -> Any:
    """`native` returns None for settings that its operator lacks."""

    @functools.wraps(stock)
    def call(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        result = native(layer, inputs, *args) if inputs.dtype == tf.float32 else None
        return stock(inputs, *args, **kwargs) if result is None else result

    return call


def _channels_first(layer: Any, x: Any) -> Any:
    if getattr(layer, "data_format", "") == "channels_first":
        return x
    return tf.transpose(x, [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


def _channels_back(layer: Any, y: Any) -> Any:
    if getattr(layer, "data_format", "") == "channels_first":
        return y
    return tf.transpose(y, [0, *range(2, len(y.shape)), 1])


def _spatial_last(kernel: Any) -> Any:
    rank = len(kernel.shape) - 2
    return tf.transpose(kernel, [rank + 1, rank, *range(rank)])


def _convolve(layer: Any, x: Any, kernel: Any, bias: Any = None) -> Any:
    """On channels-first `x`, with a kernel in Keras's layout."""
    sizes, padding = [], []
    for size, width, stride, rate in zip(
        x.shape[2:], kernel.shape[:-2], layer.strides, layer.dilation_rate, strict=True
    ):
        span = (width - 1) * rate + 1
        if layer.padding in ("same", "causal"):
            sizes.append(size and -(-size // stride))
            known = size or stride == 1
            padding.append(max(span - ((size or 1) - 1) % stride - 1, 0) if known else -1)
        else:
            sizes.append(size and (size - span) // stride + 1)
            padding.append(0)
    if layer.padding == "causal":
        padding = [span - 1]
    if -1 in padding and max(layer.dilation_rate) > 1:
        return None
    before = padding if layer.padding == "causal" else [p // 2 for p in padding]
    pads = before + [p - lead for p, lead in zip(padding, before, strict=True)]
    return operator(
        "Conv",
        [x, _spatial_last(kernel), *([] if bias is None else [bias])],
        [[x.shape[0], kernel.shape[-1], *sizes]],
        strides=list(layer.strides),
        dilations=list(layer.dilation_rate),
        group=x.shape[1] // kernel.shape[-2],
        kernel_shape=list(kernel.shape[:-2]),
        **({"auto_pad": "SAME_UPPER"} if -1 in padding else {"pads": pads}),
    )[0]


def _convolution_op(layer: Any, inputs: Any, kernel: Any) -> Any:
    if layer.padding == "causal":  # whoever calls this has padded in a way of their own
        return None
    y = _convolve(layer, _channels_first(layer, inputs), kernel)
    return None if y is None else _channels_back(layer, y)


def _per_channel(layer: Any, inputs: Any, kernel: Any, bias: Any = None) -> Any:
    kernel = tf.reshape(kernel, [*kernel.shape[:-2], 1, -1])
    return _convolve(layer, _channels_first(layer, inputs), kernel, bias)


def _activated(layer: Any, y: Any) -> Any:
    y = _channels_back(layer, y)
    return layer.activation(y) if layer.activation else y


def _convolution(layer: Any, inputs: Any) -> Any:
    y = _convolve(layer, _channels_first(layer, inputs), layer.kernel, layer.bias)
    return None if y is None else _activated(layer, y)


def _depthwise(layer: Any, inputs: Any) -> Any:
    y = _per_channel(layer, inputs, layer.kernel, layer.bias)
    return None if y is None else _activated(layer, y)


def _separable(layer: Any, inputs: Any) -> Any:
    if (y := _per_channel(layer, inputs, layer.depthwise_kernel)) is None:
        return None
    weights = [_spatial_last(layer.pointwise_kernel), *([layer.bias] if layer.use_bias else [])]
    shape = [y.shape[0], layer.filters, *y.shape[2:]]
    return _activated(layer, operator("Conv", [y, *weights], [shape])[0])


def _transposed(layer: Any, inputs: Any) -> Any:
    x = _channels_first(layer, inputs)
    sizes, before, after, extra = [], [], [], []
    for axis, (width, stride, rate) in enumerate(
        zip(layer.kernel_size, layer.strides, layer.dilation_rate, strict=True)
    ):
        span = (width - 1) * rate + 1
        # Past (size - 1) * stride, the full output has `span` positions, and Keras's has `tail`.
        if layer.output_padding is None:
            tail = stride if layer.padding == "same" else max(span, stride)
        else:
            tail = layer.output_padding[axis] + (span % 2 if layer.padding == "same" else span)
        cut = max(span - tail, 0)
        before.append(cut // 2)
        after.append(cut - cut // 2)
        extra.append(max(tail - span, 0))
        sizes.append(x.shape[2 + axis] and (x.shape[2 + axis] - 1) * stride + tail)
    (y,) = operator(
        "ConvTranspose",
        [x, _spatial_last(layer.kernel), *([layer.bias] if layer.use_bias else [])],
        [[x.shape[0], layer.filters, *sizes]],
        strides=list(layer.strides),
        dilations=list(layer.dilation_rate),
        kernel_shape=list(layer.kernel_size),
        pads=before + after,
        output_padding=extra,
    )
    return _activated(layer, y)


def _upsampling(layer: Any, inputs: Any) -> Any:
    factors = [1, 1, *np.ravel(layer.size).tolist()]
    settings: Any = _RESIZING.get(getattr(layer, "interpolation", "nearest"))
    if settings is None:
        return None
    x = _channels_first(layer, inputs)
    shape = [size and size * factor for size, factor in zip(x.shape, factors, strict=True)]
    (y,) = operator("Resize", [x, None, np.array(factors, np.float32)], [shape], **settings)
    return _channels_back(layer, y)


def _layer_norm(layer: Any, inputs: Any) -> Any:
    rank = len(inputs.shape)
    axes = [axis % rank for axis in np.ravel(layer.axis).tolist()]
    if axes != [rank - 1] or not (layer.scale and layer.center) or layer.rms_scaling:
        return None
    arguments = [inputs, layer.gamma, layer.beta]
    return operator("LayerNormalization", arguments, [inputs.shape], epsilon=layer.epsilon)[0]


def _prelu(layer: Any, inputs: Any) -> Any:
    return operator("PRelu", [inputs, layer.alpha], [inputs.shape])[0]


_CALLS: dict[type, Callable[..., Any]] = {
    **dict.fromkeys((layers.Conv1D, layers.Conv2D, layers.Conv3D), _convolution),
    **dict.fromkeys((layers.DepthwiseConv1D, layers.DepthwiseConv2D), _depthwise),
    **dict.fromkeys((layers.SeparableConv1D, layers.SeparableConv2D), _separable),
    **dict.fromkeys(stock_classes("transposed"), _transposed),
    **dict.fromkeys(stock_classes("upsampling"), _upsampling),
    layers.LayerNormalization: _layer_norm,
    layers.PReLU: _prelu,
}
