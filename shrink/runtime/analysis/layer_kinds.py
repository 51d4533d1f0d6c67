"""The one table of layer classes that shrink knows without tracing them.

A row gives some classes their kind, and names the analyses that may rely on it. Each analysis
still checks a layer's settings. Only the exact class counts, since a subclass may do anything.
"""

import enum
from typing import Any, Literal

from keras import layers

from shrink.internals import keras_api
from shrink.runtime.layers import Int8Conv, Int8ConvTranspose, Int8Dense, Int8Embedding
from shrink.runtime.packing.layers import PackedDense, PackedEinsumDense, PackedEmbedding

Kind = Literal[
    "activation", "along-axes", "concatenate", "convolution", "cropping", "dense", "dropout",
    "flatten", "global", "merge", "noise", "other", "padding", "pooling", "prelu", "recurrent",
    "spatial-dropout", "transposed", "upsampling",
]  # fmt: skip


class Analysis(enum.Flag):
    ROWS = enum.auto()  # it treats each row of a batch alone, so it may run in micro-batches
    TILES = enum.auto()  # its receptive field is known, so it may run in tiles
    GRIDS = enum.auto()  # it can be adapted to a coarser grid


ROWS, TILES, GRIDS = Analysis
_ALL = ROWS | TILES | GRIDS


def _named(names: str) -> list[type]:
    """Stock layers by name. A `#` stands for each of 1, 2 and 3 dimensions that Keras has."""
    spelled = {name.replace("#", f"{rank}D") for name in names.split() for rank in (1, 2, 3)}
    return [getattr(layers, name) for name in spelled if hasattr(layers, name)]


_TABLE: list[tuple[Kind, Analysis, list[type]]] = [
    ("activation", _ALL, _named("Activation ReLU LeakyReLU ELU Identity")),
    ("prelu", ROWS | GRIDS, _named("PReLU")),
    ("dense", _ALL, _named("Dense")),
    ("dense", ROWS | TILES, [Int8Dense, PackedDense]),
    ("dropout", _ALL, _named("Dropout")),
    ("spatial-dropout", ROWS | TILES, _named("SpatialDropout#")),
    ("noise", GRIDS, _named("GaussianNoise GaussianDropout AlphaDropout")),
    ("merge", _ALL, _named("Add Subtract Multiply Average")),
    ("merge", ROWS | GRIDS, _named("Maximum Minimum")),
    ("concatenate", _ALL, _named("Concatenate")),
    # These work along the axes that their `axis` names.
    ("along-axes", _ALL, _named("LayerNormalization GroupNormalization")),
    ("along-axes", TILES | GRIDS, _named("BatchNormalization")),
    ("along-axes", ROWS | GRIDS, _named("Softmax")),
    ("along-axes", GRIDS, _named("UnitNormalization Normalization")),
    ("convolution", _ALL, _named("Conv# DepthwiseConv# SeparableConv#")),
    ("convolution", ROWS | TILES, [Int8Conv]),
    ("transposed", _ALL, _named("Conv#Transpose")),
    ("transposed", ROWS | TILES, [Int8ConvTranspose]),
    ("pooling", _ALL, _named("MaxPooling# AveragePooling#")),
    ("global", _ALL, _named("GlobalMaxPooling# GlobalAveragePooling#")),
    ("upsampling", _ALL, _named("UpSampling#")),
    ("padding", _ALL, _named("ZeroPadding#")),
    ("cropping", ROWS | TILES, _named("Cropping#")),
    ("flatten", ROWS | GRIDS, _named("Flatten")),
    ("recurrent", ROWS | GRIDS, _named("LSTM GRU SimpleRNN Bidirectional")),
    ("recurrent", ROWS, _named("ConvLSTM#")),
    ("other", ROWS, [*_named("LSTMCell GRUCell SimpleRNNCell"), keras_api.ConvLSTMCell]),
    ("other", ROWS, [*_named("Embedding EinsumDense MultiHeadAttention"), Int8Embedding]),
    ("other", ROWS, [PackedEmbedding, PackedEinsumDense]),
    ("other", ROWS, _named("Masking Reshape Permute TimeDistributed")),
]
_BY_CLASS = {cls: (kind, analyses) for kind, analyses, classes in _TABLE for cls in classes}


def kind_of(layer: Any, analysis: Analysis) -> Kind | None:
    """The layer's kind, or None if `analysis` does not know its class."""
    kind, analyses = _BY_CLASS.get(type(layer), (None, _ALL))
    return kind if analysis in analyses else None


def stock_classes(*kinds: Kind) -> frozenset[type]:
    """Keras's own classes of these kinds."""
    found = (cls for cls, (kind, _) in _BY_CLASS.items() if kind in kinds)
    return frozenset(cls for cls in found if cls.__module__.startswith("keras."))
