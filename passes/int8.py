"""Store frozen Embedding, Dense, EinsumDense and convolution weights as int8.

Each output channel, or each row of a table, has its own scale: its largest magnitude over 127.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from shrink.ir.weights import Matrix, copy_small, is_plain
from shrink.runtime.analysis.layer_kinds import stock_classes
from shrink.runtime.layers import Int8Conv, Int8ConvTranspose, Int8Dense, Int8Embedding, Int8Layer

from ._frozen import FrozenWeights

_SEPARABLE = {
    layers.SeparableConv1D: layers.DepthwiseConv1D,
    layers.SeparableConv2D: layers.DepthwiseConv2D,
}
_QUANTIZED: dict[type, Any] = {
    layers.Embedding: Int8Embedding,
    layers.Dense: Int8Dense,
    **dict.fromkeys((layers.Conv1D, layers.Conv2D, layers.Conv3D, *_SEPARABLE), Int8Conv),
    **dict.fromkeys(stock_classes("transposed"), Int8ConvTranspose),
}
_LIMIT = 127


class Int8(FrozenWeights):
    """Sequences, adapters and einsums take packed layers, whose products can run in chunks."""

    name = "int8"
    after = ("int4",)
    bits = 8
    kinds = "Embedding, Dense or convolution"

    def describe_storage(self) -> str:
        return "int8"

    def weights_of(self, layer: keras.Layer) -> Sequence[keras.Variable]:
        return [_kernel(layer)] if _has_own_class(layer) else super().weights_of(layer)

    def replacement(
        self, layer: keras.Layer, rank: int, new_name: Callable[[str], str]
    ) -> list[keras.Layer]:
        if _has_own_class(layer) and not (type(layer) is layers.Dense and rank == 3):
            return _quantized_layers(layer, new_name)
        return super().replacement(layer, rank, new_name)

    def fill(self, layer: keras.Layer, new: Sequence[keras.Layer]) -> None:
        *depthwise, quantized = new
        if not isinstance(quantized, Int8Layer):
            super().fill(layer, new)
            return
        _quantize(layer, quantized)
        copy_small(getattr(quantized, "bias", None), getattr(layer, "bias", None))
        if depthwise:
            copy_small(depthwise[0].kernel, layer.depthwise_kernel)


def _has_own_class(layer: keras.Layer) -> bool:
    return type(layer) in _QUANTIZED and is_plain(layer) and not layer.trainable_weights


def _kernel(layer: keras.Layer) -> keras.Variable:
    return layer.pointwise_kernel if type(layer) in _SEPARABLE else layer.weights[0]


def _quantized_layers(layer: keras.Layer, new_name: Callable[[str], str]) -> list[keras.Layer]:
    kind = _QUANTIZED[type(layer)]
    common = {"dtype": layer.dtype_policy, "trainable": False}
    own = {"name": layer.name, "activity_regularizer": layer.activity_regularizer, **common}
    if kind is Int8Embedding:
        return [kind(layer.input_dim, layer.output_dim, layer.mask_zero, padded=True, **own)]
    own |= {name: getattr(layer, name, 1) for name in (*kind.settings, "activation", "use_bias")}
    if type(layer) not in _SEPARABLE:
        return [kind(**own)]
    # The depthwise half is tiny, and stays float32.
    window = ("kernel_size", "strides", "dilation_rate")
    depthwise = _SEPARABLE[type(layer)](
        **{name: own[name] for name in (*window, "padding", "data_format")},
        depth_multiplier=layer.depth_multiplier,
        depthwise_initializer=layer.depthwise_initializer,
        use_bias=False,
        name=new_name(f"{layer.name}_depthwise"),
        **common,
    )
    return [depthwise, kind(**own | dict.fromkeys(window, (1,) * layer.rank))]


def _quantize(layer: keras.Layer, target: Int8Layer) -> None:
    matrix = Matrix(layer, _kernel(layer), target.kernel_shape[-1])
    if not matrix.has_value:
        _draw(matrix, target)
        return
    # The scales run along the columns, or else along the rows, again for each place in a window.
    by_column = target.scale.shape[-1] == matrix.shape[1]
    peaks = [np.abs(block).max(axis=0 if by_column else 1) for _, block in matrix.blocks()]
    channels = math.prod(target.scale.shape)
    scale = np.concatenate(peaks).reshape(-1, channels).max(axis=0) / _LIMIT
    divisor = np.where(scale > 0, scale, 1)
    codes = np.empty(matrix.shape, np.int8)
    for rows, block in matrix.blocks():
        own = divisor if by_column else divisor[np.arange(rows.start, rows.stop) % channels, None]
        codes[rows] = np.rint(block / own)
    target.assign_codes(codes)
    target.scale.assign(scale.reshape(target.scale.shape))


def _draw(matrix: Matrix, target: Int8Layer) -> None:
    """Draw codes with the initializer's mean and spread, without the float weight ever existing."""
    mean, deviation = matrix.initial_spread()
    bound = deviation * math.sqrt(3)  # the bound of a uniform draw with that deviation
    scale = (abs(mean) + bound) / _LIMIT or 1.0
    low, high = round((mean - bound) / scale), round((mean + bound) / scale)
    rng = np.random.default_rng(np.random.randint(2**31))  # follows keras.utils.set_random_seed
    target.assign_codes(rng.integers(low, high, target.kernel_shape, np.int8, endpoint=True))
    target.scale.assign(np.full(target.scale.shape, scale, np.float32))
