"""A small language model, written as people write their own."""

import keras
import numpy as np
from keras import layers, ops

registered = keras.saving.register_keras_serializable("decoders")


@registered
class Decoder(keras.Layer):
    """Its attention is written out, and has a causal mask that is made at the top."""

    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.width = width
        self.query, self.key, self.value = (
            layers.EinsumDense("btd,dhk->bthk", (None, 4, width // 4)) for _ in range(3)
        )
        self.merge = layers.EinsumDense("bthk,hkd->btd", (None, width), bias_axes="d")
        self.up, self.down = layers.Dense(4 * width, "silu"), layers.Dense(width)
        self.norm = layers.LayerNormalization()

    def get_config(self):
        return {**super().get_config(), "width": self.width}

    def call(self, h, ids):
        at = ops.arange(ops.shape(h)[1])
        allowed = ops.logical_and(at[:, None] >= at, ops.not_equal(ids, 0)[:, None, None, :])
        x = self.norm(h)
        q, k, v = self.query(x), self.key(x), self.value(x)
        scores = ops.where(allowed, ops.einsum("bqhd,bkhd->bhqk", q, k) / 4, -1e4)
        h = h + self.merge(ops.einsum("bhqk,bkhd->bqhd", ops.softmax(scores), v))
        return h + self.down(self.up(h))


@registered
class TiedByHand(keras.Model):
    def __init__(self, words, width, **kwargs):
        super().__init__(**kwargs)
        self.table, self.mix = layers.Embedding(words, width), layers.Dense(width, "tanh")

    def call(self, ids):
        logits = ops.matmul(self.mix(self.table(ids)), ops.transpose(self.table.embeddings))
        return 5 * ops.tanh(logits / 5)


def language_model(tokens, words, width, *, lora=0, **table):
    keras.utils.set_random_seed(0)
    ids, embedding = keras.Input((tokens,), dtype="int32"), layers.ReversibleEmbedding
    embedding, block = embedding(words, width, **table), Decoder(width)
    model = keras.Model(ids, embedding(block(embedding(ids), ids), reverse=True))
    if lora:
        embedding.trainable = block.trainable = False
        for layer in (block.query, block.down):
            layer.trainable = True
            layer.enable_lora(lora, 2 * lora)
            layer.lora_kernel_b.assign(keras.random.normal(layer.lora_kernel_b.shape, 0, 0.02))
    model.compile(keras.optimizers.SGD(1.0), **objective())
    return model


def objective():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return {"loss": loss, "weighted_metrics": ["sparse_categorical_accuracy"]}


def text(rows, tokens, words):
    rng = np.random.default_rng(0)
    ids = rng.integers(1, words, size=(rows, tokens), dtype="int32")
    ids[0, -tokens // 4 :] = 0
    return ids, np.roll(ids, -1, 1), (ids > 0) * rng.random(ids.shape, "float32")
