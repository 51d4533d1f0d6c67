"""Workloads with custom blocks, subclasses and their own steps, and KerasHub tasks.

python benchmarks/measure.py vae --cases custom_workloads --device gpu
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L
from keras import ops
from workloads import Builder, Case

_registered = keras.saving.register_keras_serializable("benchmarks")


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, dtype=np.float32)


@_registered
class EncoderBlock(keras.Layer):
    def __init__(self, width: int, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self.attention = L.MultiHeadAttention(heads, width // heads)
        self.expand, self.project = L.Dense(4 * width, activation="gelu"), L.Dense(width)
        self.norms = [L.LayerNormalization() for _ in range(2)]
        self.dropout = L.Dropout(0.1)

    def call(self, h: Any, training: bool = False) -> Any:
        h = self.norms[0](h + self.dropout(self.attention(h, h), training=training))
        return self.norms[1](h + self.project(self.expand(h)))


def block_transformer(small: bool) -> Case:
    """Attention inside a custom block, over one long sequence."""
    tokens, width, depth = (2_048, 64, 3) if small else (8_192, 512, 6)
    inputs = keras.Input((tokens,), dtype="int32")
    h = L.Embedding(10_000, width)(inputs)
    for _ in range(depth):
        h = EncoderBlock(width, 8)(h)
    model = keras.Model(inputs, L.Dense(4, activation="softmax")(L.GlobalAveragePooling1D()(h)))
    model.compile("adam", "sparse_categorical_crossentropy")
    return Case(model, 1, classes=4, vocabulary=10_000)


@_registered
class UNet(keras.Model):
    def __init__(self, widths: list[int], **options: Any) -> None:
        super().__init__(**options)

        def pair(width: int) -> list[keras.Layer]:
            return [L.Conv2D(width, 3, padding="same", activation="relu") for _ in range(2)]

        self.down = [pair(width) for width in widths]
        self.up = [pair(width) for width in reversed(widths[:-1])]
        self.pool, self.upsample = L.MaxPooling2D(2), L.UpSampling2D(2)
        self.head, self.widths = L.Conv2D(1, 1, activation="sigmoid"), tuple(widths)

    def get_config(self) -> dict[str, Any]:
        return {"widths": list(self.widths)}

    def call(self, h: Any) -> Any:
        skips: list[Any] = []
        for first, second in self.down:
            skips.append(second(first(self.pool(skips[-1]) if skips else h)))
        h = skips.pop()
        for first, second in self.up:
            h = second(first(ops.concatenate([skips.pop(), self.upsample(h)], axis=-1)))
        return self.head(h)


def subclassed_unet(small: bool) -> Case:
    """A model with its own `call`, on one large image."""
    side, widths = (512, [16, 32, 64]) if small else (2_048, [64, 128, 256, 512])
    model = UNet(widths)
    model(np.zeros((1, 16, 16, 1), "float32"))
    model.compile("adam", "binary_crossentropy")
    return Case(model, 1, data=(_random(1, side, side, 1),) * 2)


@_registered
class ResidualBlock(keras.Layer):
    def __init__(self, width: int, **options: Any) -> None:
        super().__init__(**options)
        self.norms = [L.GroupNormalization(8) for _ in range(2)]
        self.convs = [L.Conv2D(width, 3, padding="same") for _ in range(2)]
        self.shortcut, self.shift = L.Conv2D(width, 1), L.Dense(width)

    def call(self, h: Any, time: Any) -> Any:
        branch = self.convs[0](ops.silu(self.norms[0](h))) + self.shift(time)[:, None, None, :]
        return self.shortcut(h) + self.convs[1](ops.silu(self.norms[1](branch)))


def diffusion_unet(small: bool) -> Case:
    """GroupNormalization and a time embedding, on one large image."""
    side, widths = (256, (32, 64)) if small else (1_024, (128, 256, 512))
    image, step = keras.Input((side, side, 3)), keras.Input((1,))
    time = L.Dense(128, activation="silu")(step)
    h, skips = L.Conv2D(widths[0], 3, padding="same")(image), []
    for width in widths:
        skips.append(ResidualBlock(width)(h, time))
        h = L.AveragePooling2D(2)(skips[-1])
    for width in reversed(widths):
        h = ResidualBlock(width)(L.Concatenate()([L.UpSampling2D(2)(h), skips.pop()]), time)
    model = keras.Model([image, step], L.Conv2D(3, 3, padding="same")(h))
    model.compile("adam", "mse")
    images = _random(1, side, side, 3)
    return Case(model, 1, data=((images, _random(1, 1)), images))


def _encoder(side: int, width: int, outputs: int) -> keras.Model:
    convs = (L.Conv2D(width, 3, s, "same", activation="relu") for s in (1, 1, 2, 1, 2, 1, 2))
    head = (L.GlobalAveragePooling2D(), L.Dense(outputs))
    return keras.Sequential([keras.Input((side, side, 3)), *convs, *head])


def _decoder(side: int, width: int) -> keras.Model:
    model = keras.Sequential([keras.Input((64,)), L.Dense((side // 8) ** 2 * 8)])
    model.add(L.Reshape((side // 8, side // 8, 8)))
    for _ in range(3):
        model.add(L.Conv2DTranspose(width, 4, 2, padding="same", activation="relu"))
        model.add(L.Conv2D(width, 3, padding="same", activation="relu"))
    model.add(L.Conv2D(3, 3, padding="same", activation="sigmoid"))
    return model


class VariationalAutoencoder(keras.Model):
    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.encoder, self.decoder = _encoder(side, width, 128), _decoder(side, width)
        self.seed = keras.random.SeedGenerator(1)

    def train_step(self, images: Any) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(images, training=True), 2, axis=-1)
            noise = keras.random.normal(ops.shape(mean), seed=self.seed)
            rebuilt = self.decoder(mean + noise * ops.exp(log_variance / 2), training=True)
            divergence = ops.mean(mean**2 + ops.exp(log_variance) - log_variance - 1) / 2
            loss = ops.mean((rebuilt - images) ** 2) + divergence
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def vae(small: bool) -> Case:
    """A subclassed model with its own `train_step`, and no `call`."""
    side, width = (64, 32) if small else (256, 128)
    model = VariationalAutoencoder(side, width)
    model.compile("adam")
    return Case(model, 64, data=_random(64, side, side, 3), saved=False)


class Adversarial(keras.Model):
    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.generator, self.critic = _decoder(side, width), _encoder(side, width, 1)
        self.seed = keras.random.SeedGenerator(1)

    def compile(self, generator_optimizer: Any, critic_optimizer: Any) -> None:
        super().compile()
        self.generator_optimizer, self.critic_optimizer = generator_optimizer, critic_optimizer

    def train_step(self, images: Any) -> dict[str, Any]:
        noise = keras.random.normal((ops.shape(images)[0], 64), seed=self.seed)
        fakes = self.generator(noise, training=True)
        with tf.GradientTape() as tape:
            real, fake = (self.critic(batch, training=True) for batch in (images, fakes))
            critic_loss = ops.mean(ops.softplus(-real) + ops.softplus(fake))
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply(tape.gradient(critic_loss, weights), weights)
        with tf.GradientTape() as tape:
            verdict = self.critic(self.generator(noise, training=True), training=True)
            loss = ops.mean(ops.softplus(-verdict))
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss, "critic_loss": critic_loss}


def gan(small: bool) -> Case:
    """Two networks, two optimizers and its own `compile`."""
    side, width = (64, 32) if small else (256, 128)
    model = Adversarial(side, width)
    model.compile(keras.optimizers.Adam(2e-4), keras.optimizers.Adam(2e-4))
    return Case(model, 64, data=_random(64, side, side, 3), saved=False)


def hub_bert(small: bool) -> Case:
    """BERT base with random weights, fine-tuned whole as a classifier. It needs the `hub` extra."""
    from keras_hub import models

    sizes = (2_000, 2, 128, 32, 256) if small else (30_522, 12, 768, 64, 512)
    words, depth, width, rows, tokens = sizes
    backbone = models.BertBackbone(words, depth, width // 64, width, 4 * width)
    model = models.BertTextClassifier(backbone, num_classes=2, preprocessor=None)
    ids = (words * _random(rows, tokens)).astype("int32")
    x = {"token_ids": ids, "padding_mask": np.ones_like(ids), "segment_ids": np.zeros_like(ids)}
    return Case(model, rows, data=(x, ids[:, 0] % 2))


def _next_words(rows: int, tokens: int, words: int) -> tuple[Any, ...]:
    ids = (words * _random(rows, tokens)).astype("int32")
    x = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
    return x, np.roll(ids, -1, axis=1), np.ones(ids.shape, "float32")


def hub_gpt2(small: bool) -> Case:
    """GPT-2 with random weights, trained whole."""
    from keras_hub import models

    words, depth, width, tokens = (10_000, 2, 128, 256) if small else (50_257, 12, 768, 1_024)
    backbone = models.GPT2Backbone(words, depth, width // 64, width, 4 * width)
    model = models.GPT2CausalLM(backbone, preprocessor=None)
    return Case(model, 8, data=_next_words(8, tokens, words))


def hub_llama_lora(small: bool) -> Case:
    """TinyLlama's 1.1 billion weights, random and frozen, with LoRA on one long sequence."""
    from keras_hub import models

    sizes = (8_000, 2, 256, 704, 2_048) if small else (32_000, 22, 2_048, 5_632, 4_096)
    words, depth, width, inner, tokens = sizes
    backbone = models.LlamaBackbone(words, depth, width // 64, width, inner, num_key_value_heads=4)
    backbone.enable_lora(8)
    model = models.LlamaCausalLM(backbone, preprocessor=None)
    # Keras would save the plain model without its adapters, and with nothing frozen.
    return Case(model, 1, data=_next_words(1, tokens, words), saved=False)


_CUSTOM = block_transformer, subclassed_unet, diffusion_unet, vae, gan
CASES: dict[str, Builder] = {
    build.__name__: build for build in (*_CUSTOM, hub_bert, hub_gpt2, hub_llama_lora)
}
