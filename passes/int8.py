"""Store frozen Embedding, Dense and convolution weights as int8.

Each output channel, or each row of a table, has its own scale: its largest magnitude over 127.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from shrink.ir import edit, faithful, reach
from shrink.ir.weights import Matrix, copy_small, is_plain
from shrink.ir.workload import Workload
from shrink.pass_api import Alternatives, Declined, ModelPass, Rewrite
from shrink.runtime.analysis.layer_kinds import stock_classes
from shrink.runtime.layers import Int8Conv, Int8ConvTranspose, Int8Dense, Int8Embedding, Int8Layer
from shrink.sizes import format_size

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
_SMALLEST = 4096  # elements: smaller weights save nothing, and first layers are the most delicate
_LIMIT = 127


class Int8(ModelPass):
    name = "int8"
    tier = "approximate"

    def why_not_with_own_step(self, workload: Workload) -> str:
        return edit.obstacle(workload) or ""

    def propose(self, workload: Workload) -> Alternatives | Declined:
        if reason := edit.obstacle(workload):
            return Declined(reason)
        graph = reach.graph_of(workload)
        irregular = {
            id(node.operation)
            for node in graph.nodes
            if any(tensor.sparse or tensor.ragged for tensor in graph.tensors_of(node.inputs))
        }
        frozen = {
            name: layer
            for name, layer in reach.named_layers(workload).items()
            if type(layer) in _QUANTIZED and is_plain(layer) and not layer.trainable_weights
            if _size(layer) >= _SMALLEST and id(layer) not in irregular
        }
        if not frozen:
            return Declined("no large Embedding, Dense or convolution layer is frozen")
        tied = edit.tied_layers(workload)
        names = tuple(name for name, layer in frozen.items() if id(layer) not in tied)
        if not names:
            return Declined(
                "the frozen weights are tied to other layers, which need them as floats"
            )
        kept = faithful.unreplaceable(
            workload, names, lambda name: _quantized_layers(frozen[name], str)
        )
        if not (names := tuple(name for name in names if name not in kept)):
            return Declined(faithful.why_none(kept))
        count = sum(_size(frozen[name]) for name in names)
        summary = (
            f"Stores {format_size(4 * count)} of frozen weights as {format_size(count)} of int8."
        )
        return Alternatives(
            [Rewrite(self.name, self.tier, names, summary + faithful.note_on(kept))]
        )

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        named, new_name = reach.named_layers(workload), edit.name_maker(workload.model)
        chosen = [named[name] for name in rewrite.layers]
        edits = {id(layer): edit.Edit(_quantized_layers(layer, new_name)) for layer in chosen}
        result = edit.rewritten(workload, edits)
        for layer in chosen if values else ():
            *depthwise, quantized = edits[id(layer)].layers
            _quantize(layer, quantized)
            copy_small(getattr(quantized, "bias", None), getattr(layer, "bias", None))
            if depthwise:
                copy_small(depthwise[0].kernel, layer.depthwise_kernel)
        return result


def _kernel(layer: keras.Layer) -> keras.Variable:
    return layer.pointwise_kernel if type(layer) in _SEPARABLE else layer.weights[0]


def _size(layer: keras.Layer) -> int:
    return int(math.prod(_kernel(layer).shape))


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
