"""Compiled models to measure: ten reported workloads, and further architectures.

Each builder gives the full size, or with `small=True` one that trains in seconds on two cores.
Recurrent layers decline cuDNN, since Keras would otherwise turn XLA off on a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers as L

Tensor = keras.KerasTensor
_SPARSE = "sparse_categorical_crossentropy"


@dataclass(frozen=True)
class Case:
    model: keras.Model
    batch_size: int
    classes: int = 0  # targets are integers below this, or else floats
    vocabulary: int = 0  # likewise for the inputs
    data: Any = None  # one batch, where the model does not state its shapes
    saved: bool = True  # False where the model has no config to be saved by

    def batch(self) -> Any:
        """The same random inputs and targets every time."""
        if self.data is not None:
            return self.data
        generator = np.random.default_rng(0)

        def draw(shape: tuple[int, ...], below: int) -> np.ndarray:
            if below:
                return generator.integers(below, size=(self.batch_size, *shape), dtype=np.int32)
            return generator.random((self.batch_size, *shape), dtype=np.float32)

        target = self.model.output_shape[1 : -1 if self.classes else None]
        return draw(self.model.input_shape[1:], self.vocabulary), draw(target, self.classes)


Builder = Callable[[bool], Case]
CASES: dict[str, Builder] = {}
GROUPS: dict[str, str] = {}  # "reported", "tuning", or "held out" from the estimator's tuning


def _group(name: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        CASES[builder.__name__], GROUPS[builder.__name__] = builder, name
        return builder

    return register


def _case(
    model: keras.Model,
    batch_size: int,
    loss: str = _SPARSE,
    optimizer: str = "adam",
    words: int = 0,
) -> Case:
    model.compile(optimizer=optimizer, loss=loss)
    return Case(model, batch_size, model.output_shape[-1] if loss == _SPARSE else 0, words)


def _chain(shape: tuple[int, ...], *layers: keras.Layer, dtype: str = "float32") -> keras.Model:
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


def _same(width: int, kernel: int = 3, **options: object) -> keras.Layer:
    return L.Conv2D(width, kernel, padding="same", **{"activation": "relu", **options})


def _classify(inputs: Tensor, features: Tensor, classes: int = 10) -> keras.Model:
    pools = (L.GlobalAveragePooling1D, L.GlobalAveragePooling2D, L.GlobalAveragePooling3D)
    pooled = pools[features.ndim - 3]()(features)
    return keras.Model(inputs, L.Dense(classes, activation="softmax")(pooled))


def _unet(shape: tuple[int, ...], widths: list[int]) -> keras.Model:
    conv, pool, upsample = (
        getattr(L, f"{kind}{len(shape) - 1}D") for kind in ("Conv", "MaxPooling", "UpSampling")
    )

    def twice(x: Tensor, width: int) -> Tensor:
        x = conv(width, 3, padding="same", activation="relu")(x)
        return conv(width, 3, padding="same", activation="relu")(x)

    def level(x: Tensor, width: int, *deeper: int) -> Tensor:
        x = twice(x, width)
        if not deeper:
            return x
        below = level(pool(2)(x), *deeper)
        below = upsample(2)(conv(width, 1, activation="relu")(below))
        return twice(L.Concatenate()([x, below]), width)

    inputs = keras.Input(shape)
    features = level(inputs, *widths)
    return keras.Model(inputs, conv(1, 1, activation="sigmoid")(features))


@_group("reported")
def denoiser(small: bool) -> Case:
    down = [*map(_same, (48, 72, 144)), L.BatchNormalization(), L.MaxPooling2D(2, padding="same")]
    up = [*map(_same, (144, 72, 48)), L.BatchNormalization(), L.UpSampling2D(2)]
    shape = (84, 108, 1) if small else (420, 540, 1)
    model = _chain(shape, *down, L.Dropout(0.5), *up, _same(1, activation="sigmoid"))
    return _case(model, 24, "mean_squared_error")


@_group("reported")
def long_signal(small: bool) -> Case:
    layers = L.Conv1D(9, 3, activation="relu"), L.Flatten(), L.Dense(9, activation="softmax")
    return _case(_chain((8_000 if small else 160_000, 1), *layers), 1148, optimizer="rmsprop")


@_group("reported")
def wide_autoencoder(small: bool) -> Case:
    widths = (5_000, 9_998) if small else (12_500, 24_995)
    model = _chain(widths[1:], *(L.Dense(width, activation="relu") for width in widths))
    return _case(model, 64, "binary_crossentropy")


@_group("reported")
def text_classifier(small: bool) -> Case:
    words = 200_000 if small else 2_000_000
    model = _chain(
        (50 if small else 200,),
        L.Embedding(words, 300, trainable=False),
        L.Dense(512),
        L.LSTM(512, use_cudnn=False),
        L.Dense(5_000 if small else 50_000, activation="softmax"),
        dtype="int32",
    )
    return _case(model, 128 if small else 256, words=words)


@_group("reported")
def volume_unet(small: bool) -> Case:
    side, widths = (96, [8, 16]) if small else (144, [64, 128, 256])
    return _case(_unet((side, side, side, 1), widths), 1, "binary_crossentropy")


@_group("reported")
def image_unet(small: bool) -> Case:
    side, widths = (256, [16, 32, 64, 128]) if small else (512, [64, 128, 256, 512, 1024])
    return _case(_unet((side, side, 1), widths), 4, "binary_crossentropy")


@_group("reported")
def photograph(small: bool) -> Case:
    side, width = (1_020, 16) if small else (4_892, 64)
    layers = []
    for factor in (1, 1, 2):
        layers += [L.Conv2D(factor * width, 3, activation="relu"), L.MaxPooling2D(2)]
    layers += [L.GlobalAveragePooling2D(), L.Dense(4, activation="softmax")]
    return _case(_chain((side, side, 3), *layers), 1 if small else 5)


@_group("reported")
def resnet50(small: bool) -> Case:
    side = 96 if small else 224
    model = keras.applications.ResNet50(weights=None, input_shape=(side, side, 3))
    return _case(model, 32 if small else 184, optimizer="sgd")


@_group("reported")
def long_attention(small: bool) -> Case:
    width = 64 if small else 1_024
    tokens = keras.Input((2_048 if small else 20_000,), dtype="int32")
    x = L.Embedding(10_000, width)(tokens)
    x = L.Dense(512, activation="relu")(L.MultiHeadAttention(8, width // 8)(x, x))
    model = keras.Model(tokens, L.Dense(4, activation="softmax")(x))
    return _case(model, 1 if small else 2, words=10_000)


@_group("reported")
def big_softmax(small: bool) -> Case:
    words, width = (10_000, 64) if small else (50_000, 512)
    model = _chain(
        (15,),
        L.Embedding(words, width),
        L.LSTM(width, return_sequences=True, use_cudnn=False),
        L.Dense(words, activation="softmax"),
        dtype="int32",
    )
    return _case(model, 256 if small else 1_024, words=words)


@_group("tuning")
def deep_mlp(small: bool) -> Case:
    width, layers = 512 if small else 4_096, []
    for _ in range(6):
        layers += [L.Dense(width), L.BatchNormalization(), L.ReLU(), L.Dropout(0.2)]
    model = _chain((256,), *layers, L.Dense(10, activation="softmax"))
    return _case(model, 2_048 if small else 16_384, optimizer="adamw")


@_group("tuning")
def vgg(small: bool) -> Case:
    side, width, layers = 64 if small else 224, 16 if small else 64, []
    for factor in (1, 2, 4, 8):
        layers += [_same(factor * width), _same(factor * width), L.MaxPooling2D(2)]
    head = L.Flatten(), L.Dense(16 * width, activation="relu"), L.Dropout(0.5)
    model = _chain((side, side, 3), *layers, *head, L.Dense(100, activation="softmax"))
    return _case(model, 48 if small else 64, optimizer="sgd")


@_group("tuning")
def inverted_residuals(small: bool) -> Case:
    def normalised(layer: keras.Layer, x: Tensor) -> Tensor:
        return L.BatchNormalization()(layer(x))

    inputs = keras.Input((96, 96, 3) if small else (224, 224, 3))
    x = L.ReLU(6)(normalised(_same(16, strides=2, activation=None), inputs))
    for width, stride in ((24, 2), (24, 1), (32, 2), (32, 1)):
        y = L.ReLU(6)(normalised(L.Conv2D(6 * x.shape[-1], 1, use_bias=False), x))
        y = L.ReLU(6)(normalised(L.DepthwiseConv2D(3, stride, "same", use_bias=False), y))
        y = normalised(L.Conv2D(width, 1, use_bias=False), y)
        x = x + y if stride == 1 else y
    return _case(_classify(inputs, x), 16 if small else 128, optimizer="rmsprop")


@_group("tuning")
def transformer(small: bool) -> Case:
    width = 128 if small else 768
    tokens = keras.Input((128 if small else 512,), dtype="int32")
    x = L.Embedding(8_000, width)(tokens)
    for _ in range(3):
        attended = L.MultiHeadAttention(4, width // 4, dropout=0.1)(x, x)
        x = L.LayerNormalization()(x + L.Dropout(0.1)(attended))
        fed = L.Dense(width)(L.Dense(4 * width, activation="gelu")(x))
        x = L.LayerNormalization()(x + L.Dropout(0.1)(fed))
    return _case(_classify(tokens, x), 16 if small else 64, words=8_000)


@_group("tuning")
def gru_tagger(small: bool) -> Case:
    width = 96 if small else 512
    model = _chain(
        (80 if small else 300,),
        L.Embedding(5_000, width, mask_zero=True),
        L.Bidirectional(L.GRU(width, return_sequences=True, use_cudnn=False)),
        L.Dense(20, activation="softmax"),
        dtype="int32",
    )
    return _case(model, 128 if small else 256, words=5_000)


@_group("tuning")
def generator(small: bool) -> Case:
    side, width = (8, 64) if small else (32, 512)
    layers = [L.Dense(side * side * width), L.Reshape((side, side, width))]
    for divisor in (1, 2, 4):
        layers += [L.Conv2DTranspose(width // divisor, 4, 2, "same"), L.LeakyReLU(0.2)]
    model = _chain((100,), *layers, _same(3, activation="tanh"))
    return _case(model, 48 if small else 64, "mean_absolute_error")


@_group("tuning")
def wavenet(small: bool) -> Case:
    width = 32 if small else 128
    inputs = keras.Input((4_000 if small else 32_000, 1))
    x, skips = L.Conv1D(width, 1)(inputs), []
    for rate in (1, 2, 4, 8):
        signal, gate = (
            L.Conv1D(width, 2, padding="causal", dilation_rate=rate, activation=activation)(x)
            for activation in ("tanh", "sigmoid")
        )
        skips.append(L.Conv1D(width, 1)(signal * gate))
        x = x + skips[-1]
    outputs = L.Conv1D(64, 1, activation="softmax")(L.ReLU()(L.Add()(skips)))
    return _case(keras.Model(inputs, outputs), 8)


@_group("tuning")
def dense_blocks(small: bool) -> Case:
    growth = 12 if small else 32
    inputs = keras.Input((32, 32, 3) if small else (112, 112, 3))
    x = _same(2 * growth, activation=None)(inputs)
    for _ in range(2):
        for _ in range(4):
            new = _same(growth, activation=None)(L.ReLU()(L.BatchNormalization()(x)))
            x = L.Concatenate()([x, new])
        x = L.AveragePooling2D(2)(L.Conv2D(x.shape[-1] // 2, 1)(x))
    return _case(_classify(inputs, x), 32 if small else 64, optimizer="sgd")


@_group("tuning")
def squeeze_excite(small: bool) -> Case:
    inputs = keras.Input((64, 64, 3) if small else (256, 256, 3))
    x = _same(24, strides=2, activation="swish")(inputs)
    for _ in range(3):
        y = L.Activation("swish")(L.BatchNormalization()(L.Conv2D(96, 1)(x)))
        y = L.DepthwiseConv2D(5, padding="same", activation="swish")(y)
        gate = L.Conv2D(6, 1, activation="swish")(L.GlobalAveragePooling2D(keepdims=True)(y))
        x = x + L.Conv2D(24, 1)(y * L.Conv2D(96, 1, activation="sigmoid")(gate))
    return _case(_classify(inputs, x), 16 if small else 64)


@_group("tuning")
def patch_mixer(small: bool) -> Case:
    side, width = (64, 96) if small else (224, 512)
    inputs = keras.Input((side, side, 3))
    x = L.Reshape((-1, width))(L.Conv2D(width, 8, strides=8)(inputs))
    for _ in range(3):
        y = L.Permute((2, 1))(L.LayerNormalization()(x))
        x = x + L.Permute((2, 1))(L.Dense(x.shape[1])(L.Dense(width, activation="gelu")(y)))
        x = x + L.Dense(width)(L.Dense(4 * width, activation="gelu")(L.LayerNormalization()(x)))
    return _case(_classify(inputs, x), 64 if small else 128, optimizer="adamw")


@_group("tuning")
def video(small: bool) -> Case:
    inputs = keras.Input((8, 32, 32, 3) if small else (16, 112, 112, 3))
    x = inputs
    for width in (12, 24, 48) if small else (64, 128, 256):
        x = L.BatchNormalization()(L.Conv3D(width, 3, padding="same")(x))
        x = L.MaxPooling3D((1, 2, 2))(L.ReLU()(x))
    return _case(_classify(inputs, x), 8 if small else 16, optimizer="sgd")


@_group("tuning")
def inception(small: bool) -> Case:
    width = 16 if small else 64
    inputs = keras.Input((48, 48, 3) if small else (150, 150, 3))
    x = _same(2 * width)(inputs)
    for _ in range(2):
        towers = [_same(width, kernel)(_same(width, 1)(x)) for kernel in (3, 5)]
        towers += [_same(width, 1)(x), _same(width, 1)(L.MaxPooling2D(3, 1, "same")(x))]
        x = L.Concatenate()(towers)
    return _case(_classify(inputs, x), 16 if small else 48, optimizer="rmsprop")


@_group("tuning")
def recommender(small: bool) -> Case:
    items = 100_000 if small else 2_000_000
    layers = L.Embedding(items, 64), L.Flatten(), L.Dense(256, activation="relu")
    model = _chain((24,), *layers, L.Dense(1, activation="sigmoid"), dtype="int32")
    return _case(model, 2_048 if small else 16_384, "binary_crossentropy", words=items)


@_group("tuning")
def segmenter(small: bool) -> Case:
    width = 24 if small else 128
    inputs = keras.Input((128, 128, 3) if small else (512, 512, 3))
    x = L.SeparableConv2D(width, 3, 2, "same", activation="relu")(_same(width, strides=2)(inputs))
    x = L.Concatenate()([_same(width, dilation_rate=rate)(x) for rate in (1, 3, 6)])
    x = L.UpSampling2D(4, interpolation="bilinear")(L.GroupNormalization(4)(_same(width, 1)(x)))
    return _case(keras.Model(inputs, L.Conv2D(21, 1, activation="softmax")(x)), 12)


@_group("tuning")
def forecaster(small: bool) -> Case:
    side, width = (24, 12) if small else (64, 64)
    recurrent = L.ConvLSTM2D(width, 3, padding="same", return_sequences=True)
    model = _chain((10, side, side, 1), recurrent, L.Dense(1, activation="sigmoid"))
    return _case(model, 16 if small else 32, "binary_crossentropy")


@_group("tuning")
def speech(small: bool) -> Case:
    width = 96 if small else 512
    layers = [L.Conv1D(width, 5, strides=2, activation="relu"), L.SpatialDropout1D(0.1)]
    layers += [L.LSTM(width, return_sequences=True, use_cudnn=False) for _ in range(2)]
    model = _chain((200 if small else 1_000, 40), *layers, L.Dense(30, activation="softmax"))
    return _case(model, 64)


@_group("tuning")
def style_transfer(small: bool) -> Case:
    width = 16 if small else 64
    inputs = keras.Input((96, 96, 3) if small else (384, 384, 3))
    x = _same(2 * width, strides=2)(_same(width, 5)(inputs))
    for _ in range(2):
        x = x + _same(2 * width, activation=None)(L.LayerNormalization()(_same(2 * width)(x)))
    x = L.Conv2DTranspose(width, 3, 2, "same", activation="elu")(x)
    return _case(keras.Model(inputs, _same(3, activation="sigmoid")(x)), 16, "huber")


@_group("tuning")
def point_cloud(small: bool) -> Case:
    layers = [L.Dense(width, activation="relu") for width in (64, 128, 256 if small else 1_024)]
    head = L.GlobalMaxPooling1D(), L.Dense(128, activation="relu"), L.Dense(40, "softmax")
    return _case(_chain((1_024 if small else 8_192, 3), *layers, *head), 32 if small else 64)


@_group("tuning")
def keyword_spotter(small: bool) -> Case:
    width, frames = (24, 200) if small else (128, 800)
    layers = [_same(width, 5, strides=(1, 2)), L.LayerNormalization(), _same(width)]
    layers += [L.AveragePooling2D(2), L.Reshape((frames // 2, -1))]
    layers += [L.Bidirectional(L.GRU(2 * width, use_cudnn=False)), L.Dense(35, "softmax")]
    return _case(_chain((frames, 40, 1), *layers), 48 if small else 96)


@_group("tuning")
def upscaler(small: bool) -> Case:
    width, side = (32, 48) if small else (128, 192)
    inputs = keras.Input((side, side, 3))
    x = first = _same(width, activation=None)(inputs)
    for rate in (1, 2, 1):
        x = x + _same(width, activation=None)(L.LeakyReLU()(_same(width, dilation_rate=rate)(x)))
    x = L.Conv2DTranspose(width, 4, 2, "same", activation="relu")(x + first)
    return _case(keras.Model(inputs, _same(3, activation=None)(x)), 32, "mean_absolute_error")


@_group("tuning")
def dense_dropout(small: bool) -> Case:
    growth = 8 if small else 24
    inputs = keras.Input((32, 32, 3) if small else (128, 128, 3))
    x = _same(2 * growth)(inputs)
    for _ in range(6):
        new = _same(growth, activation=None)(L.ReLU()(L.BatchNormalization()(x)))
        x = L.Concatenate()([x, L.Dropout(0.2)(new)])
    return _case(keras.Model(inputs, L.Conv2D(8, 1, activation="softmax")(x)), 32)


@_group("tuning")
def frame_predictor(small: bool) -> Case:
    width, side = (8, 24) if small else (48, 64)
    layers = [L.TimeDistributed(_same(width)), L.LayerNormalization()]
    layers += [L.TimeDistributed(_same(width, strides=2)), L.LayerNormalization()]
    layers += [L.ConvLSTM2D(width, 3, padding="same"), _same(3, activation="sigmoid")]
    return _case(_chain((12, side, side, 3), *layers), 8 if small else 32, "mse")


@_group("held out")
def convnext(small: bool) -> Case:
    width = 16 if small else 96
    inputs = keras.Input((64, 64, 3) if small else (224, 224, 3))
    x = L.LayerNormalization()(L.Conv2D(width, 4, 4)(inputs))
    for _ in range(4):
        y = L.LayerNormalization()(L.DepthwiseConv2D(7, padding="same")(x))
        x = x + L.Dense(width)(L.Dense(4 * width, activation="gelu")(y))
    return _case(_classify(inputs, x), 16 if small else 96, optimizer="adamw")


@_group("held out")
def group_norm_encoder(small: bool) -> Case:
    inputs = x = keras.Input((48, 48, 3) if small else (256, 256, 3))
    for width in (16, 32) if small else (64, 128, 256):
        x = _same(width, strides=2, activation=None)(x)
        x = x + _same(width, activation=None)(L.Activation("swish")(L.GroupNormalization(8)(x)))
    return _case(_classify(inputs, x), 16 if small else 64)


@_group("held out")
def translator(small: bool) -> Case:
    width, length = (32, 64) if small else (384, 384)
    inputs = keras.Input((length,), dtype="int32")
    x = L.Embedding(8_000, width)(inputs)
    for _ in range(2):
        attended = L.MultiHeadAttention(4, width // 4, dropout=0.1)(x, x, use_causal_mask=True)
        x = L.LayerNormalization()(x + attended)
        gated = L.Dense(2 * width, activation="swish")(x) * L.Dense(2 * width)(x)
        x = L.LayerNormalization()(x + L.Dense(width)(gated))
    outputs = L.Dense(500 if small else 8_000, activation="softmax")(x)
    return _case(keras.Model(inputs, outputs), 16 if small else 96, words=8_000)


@_group("tuning")
def separable_net(small: bool) -> Case:
    inputs = keras.Input((64, 64, 3) if small else (200, 200, 3))
    x = _same(16 if small else 32, strides=2)(inputs)
    for width in (24, 48) if small else (96, 192, 384):
        y = x
        for _ in range(2):
            y = L.ReLU()(L.BatchNormalization()(L.SeparableConv2D(width, 3, padding="same")(y)))
        x = L.MaxPooling2D(3, 2, "same")(y) + L.Conv2D(width, 1, 2, "same")(x)
    return _case(_classify(inputs, x), 16 if small else 96, optimizer="rmsprop")


@_group("tuning")
def heartbeat(small: bool) -> Case:
    layers = []
    for width in (16, 32) if small else (64, 128, 256):
        layers += [L.Conv1D(width, 9, padding="same"), L.BatchNormalization(), L.ELU()]
        layers += [L.Dropout(0.2), L.AveragePooling1D(2)]
    head = L.GlobalMaxPooling1D(), L.Dense(5, activation="softmax")
    return _case(_chain((2_000 if small else 30_000, 12), *layers, *head), 16 if small else 128)


@_group("held out")
def tabular_gates(small: bool) -> Case:
    width = 128 if small else 2_048
    inputs = keras.Input((512,))
    x = L.Dense(width)(inputs)
    for _ in range(5):
        gate = L.Dense(width, activation="sigmoid")(x)
        x = x + gate * L.Dropout(0.1)(L.Dense(width, activation="selu")(L.BatchNormalization()(x)))
    return _case(keras.Model(inputs, L.Dense(1)(x)), 2_048 if small else 16_384, "mse", "nadam")


@_group("held out")
def pyramid_detector(small: bool) -> Case:
    width, side = (8, 64) if small else (48, 384)
    inputs = x = keras.Input((side, side, 3))
    levels = []
    for factor in (1, 2, 4):
        x = _same(factor * width, strides=2, activation=None, use_bias=False)(x)
        x = L.LeakyReLU(0.1)(L.BatchNormalization()(x))
        levels.append(x := x + _same(factor * width)(_same(width, 1)(x)))
    x = _same(width, 1)(levels.pop())
    for level in reversed(levels):
        x = _same(width)(L.UpSampling2D(2)(x) + _same(width, 1, activation=None)(level))
    return _case(keras.Model(inputs, _same(6, 1, activation=None)(x)), 16 if small else 32, "huber")


@_group("tuning")
def conformer(small: bool) -> Case:
    width, frames = (32, 128) if small else (256, 1_024)
    inputs = keras.Input((frames, 80))
    x = L.Conv1D(width, 3, 2, "same", activation="swish")(inputs)
    for _ in range(2):
        x = x + L.Dense(width)(L.Dense(4 * width, activation="swish")(L.LayerNormalization()(x)))
        y = L.LayerNormalization()(x)
        x = x + L.MultiHeadAttention(4, width // 4)(y, y)
        y = L.BatchNormalization()(L.DepthwiseConv1D(15, padding="same")(x))
        x = x + L.Dense(width)(L.Activation("swish")(y))
    outputs = L.Dense(32, activation="softmax")(x)
    return _case(keras.Model(inputs, outputs), 16 if small else 128, optimizer="adamw")


@_group("held out")
def sentence_cnn(small: bool) -> Case:
    width, length = (24, 96) if small else (256, 1_024)
    inputs = keras.Input((length,), dtype="int32")
    x = L.SpatialDropout1D(0.1)(L.Embedding(20_000, width)(inputs))
    towers = [L.Conv1D(width, taps, padding="same", activation="relu")(x) for taps in (3, 4, 5)]
    x = L.MaxPooling1D(2)(L.Concatenate()(towers))
    x = L.LayerNormalization()(L.SeparableConv1D(2 * width, 5, activation="gelu")(x))
    return _case(_classify(inputs, x), 32 if small else 384, words=20_000)
