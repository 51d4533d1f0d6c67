"""Which stock layers work on a grid of any size, and layers that change a grid's size."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers

from shrink.ir.weights import is_plain
from shrink.runtime.analysis.layer_kinds import GRIDS, Kind, kind_of

_OPERATIONS = frozenset({
    "Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Maximum", "Minimum", "Negative", "Relu",
    "Relu6", "LeakyRelu", "Elu", "Gelu", "Silu", "Sigmoid", "Tanh", "HardSigmoid", "HardSilu",
})  # fmt: skip
# Each of these kinds has a repair of its own in `Coarsening`.
_FAMILIES = (
    "convolution", "transposed", "pooling", "global", "upsampling", "padding", "recurrent",
    "flatten",
)  # fmt: skip


def family(layer: Any) -> Kind | None:
    """The kind of a stock layer that works across positions, if it can be repaired."""
    kind = kind_of(layer, GRIDS)
    return kind if kind in _FAMILIES and is_plain(layer) else None


def is_elementwise(layer: Any) -> bool:
    """Whether the layer treats every number alike, whatever the shape."""
    fixed_mask = any(size not in (None, 1) for size in getattr(layer, "noise_shape", None) or ())
    across = "softmax" in getattr(getattr(layer, "activation", None), "__name__", "")
    is_known = kind_of(layer, GRIDS) in ("activation", "dropout", "noise")
    return is_known and not fixed_mask and not across


def is_pixelwise(operation: Any, channel_axis: int, ndim: int) -> bool:
    """Whether the operation treats every position alike."""
    kind, name = kind_of(operation, GRIDS), type(operation).__name__
    if not isinstance(operation, keras.Layer):
        joins_channels = name == "Concatenate" and operation.axis % ndim == channel_axis
        return name in _OPERATIONS or joins_channels
    if kind in ("along-axes", "concatenate"):
        axes = keras.tree.flatten(operation.axis)
        return all(axis is not None and axis % ndim == channel_axis for axis in axes)
    if kind == "prelu":
        return {*range(1, ndim)} - {channel_axis} <= set(operation.shared_axes or ())
    if kind in ("dense", "activation") and channel_axis == ndim - 1:
        return True
    spatial_dropout = isinstance(operation, layers.Dropout) and "Spatial" in name
    return kind == "merge" or spatial_dropout or is_elementwise(operation)


class Resizers:
    """Makes the layers that move a tensor between grids."""

    def __init__(self, rank: int, data_format: str, new_name: Callable[[str], str]) -> None:
        self.rank, self.data_format, self.new_name = rank, data_format, new_name

    def pool(self, kind: str, factors: Sequence[int], beside: keras.Layer) -> list[keras.Layer]:
        return self._make(f"{kind.title()}Pooling", "pool", beside, factors, padding="same")

    def upsample(self, factors: Sequence[int], beside: keras.Layer) -> list[keras.Layer]:
        return self._make("UpSampling", "upsample", beside, factors) if max(factors) > 1 else []

    def fit(self, have: Sequence[int], want: Sequence[int], beside: Any) -> list[keras.Layer]:
        """Grids share their first pixel, so they are cut or filled at the far end."""
        made = []
        for kind, word, sign in (("Cropping", "crop", 1), ("ZeroPadding", "pad", -1)):
            ends = [(0, max(sign * (a - b), 0)) for a, b in zip(have, want, strict=True)]
            if any(end for _, end in ends):
                made += self._make(kind, word, beside, ends)
        return made

    def _make(
        self, kind: str, word: str, beside: Any, sizes: Any, **more: Any
    ) -> list[keras.Layer]:
        if self.rank > 1:
            more["data_format"] = self.data_format
        layer = getattr(layers, f"{kind}{self.rank}D")(
            tuple(sizes) if self.rank > 1 else sizes[0],
            name=self.new_name(f"{beside.name}_{word}"),
            dtype=getattr(beside, "dtype_policy", "float32"),
            **more,
        )
        return [layer]
