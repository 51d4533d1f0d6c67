"""Ways to write a block's `call`. Each takes and gives [rows, 12, 8], with the block as `b`."""

import itertools
import random

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

STEPS, WIDTH = 12, 8


class Written(keras.Layer):
    def __init__(self, style):
        super().__init__()
        self.style, self.supports_masking = style, True
        self.dense = [layers.Dense(WIDTH, "tanh") for _ in range(3)]
        self.parts = {
            "norm": layers.BatchNormalization(),
            "attend": layers.MultiHeadAttention(2, 4),
        }
        self.table, self.drop = layers.Embedding(STEPS, WIDTH), layers.Dropout(0.3, seed=1)
        self.gain = self.add_weight(shape=(WIDTH, WIDTH))
        self.average = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.seed, self.calls = keras.random.SeedGenerator(2), 0

    def build(self, shape):
        for layer in (*self.dense, self.parts["norm"], self.table):
            layer.build(shape)
        self.parts["attend"].build(shape, shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=None):
        return self.dense[2](self.style(self, self.dense[0](x), training))


def raw_attention(b, x, _):
    rows = tf.shape(x)[0]
    heads = tf.transpose(tf.reshape(b.dense[1](x), (rows, -1, 2, 4)), (0, 2, 1, 3))
    scores = tf.matmul(heads, heads, transpose_b=True) / tf.sqrt(
        tf.cast(tf.shape(heads)[-1], x.dtype)
    )
    causal = tf.linalg.band_part(tf.ones((STEPS, STEPS)), -1, 0)
    mixed = tf.matmul(tf.nn.softmax(scores - 1e9 * (1 - causal)), heads)
    return tf.reshape(tf.transpose(mixed, (0, 2, 1, 3)), (rows, -1, WIDTH))


def skips(b, x, _):
    kept = []
    for _ in range(2):
        kept.append(x := ops.silu(b.dense[1](x)))
    return x + sum(ops.split(ops.concatenate(kept, -1), 2, -1))


def with_state(b, x, training):
    if training:
        b.average.assign(0.5 * b.average + 0.5 * ops.mean(x))
    return b.dense[1](x - b.average)


def with_loss(b, x, _):
    b.add_loss(ops.mean(x**2))
    return b.dense[1](x)


def branching_on_rows(b, x, _):
    return b.dense[1](x) * (2 if x.shape[0] == 6 else 1)


def counting(b, x, _):
    b.calls += 1
    return b.dense[1](x)


def remembering(b, x, _):
    b.last = b.dense[1](x)
    return b.last


def switching(b, x, _):
    for b.dense[1].activation in (ops.relu, ops.tanh):
        x = b.dense[1](x)
    return x


def closing_over(b, x, _):
    return layers.Lambda(lambda h: h + x)(b.dense[1](x))


OPENED = {
    "raw attention": raw_attention,
    "skips": skips,
    "stock attention": lambda b, x, _: x + b.parts["attend"](value=x, query=b.dense[1](x)),
    "own weight": lambda b, x, _: ops.gelu(x @ b.gain) @ ops.transpose(b.gain),
    "tied": lambda b, x, _: b.dense[1](x) @ ops.transpose(b.dense[0].kernel),
    "positions": lambda b, x, _: x + b.table(tf.range(tf.shape(x)[1])),
    "batch norm": lambda b, x, training: b.parts["norm"](x, training=training),
    "frozen batch norm": lambda b, x, _: b.parts["norm"](x, training=False),
    "by mode": lambda b, x, training: b.dense[1](x) * 2 if training else x,
    "state": with_state,
    "loss": with_loss,
    "static rows": lambda b, x, _: tf.reshape(b.dense[1](x), (int(x.shape[0]), STEPS, WIDTH)),
    "branch on rows": branching_on_rows,
    "made in call": lambda b, x, _: layers.Add()([x, layers.ReLU()(b.dense[1](x))]),
    "centred": lambda b, x, _: b.dense[1](x - tf.reduce_mean(x, 0)),
    "function": lambda b, x, _: tf.function(lambda h: b.dense[1](h) * np.arange(8, dtype="f"))(x),
}
# Only `recompute` draws the very masks that Keras does.
RANDOM = {
    "dropout": lambda b, x, _: b.drop(b.dense[1](x)),
    "noise": lambda b, x, _: b.dense[1](x + keras.random.normal(ops.shape(x), seed=b.seed)),
}
TICKS = itertools.count()
# With a word of the reason.
CLOSED = {
    "branch": (lambda b, x, _: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: x / 2), "branch"),
    "numpy random": (lambda b, x, _: x + 0 * np.random.rand(), "random numbers"),
    "rare skip": (lambda b, x, _: x if random.random() < 1e-9 else b.dense[1](x), "random numbers"),
    "ticking": (lambda b, x, _: x + 1e-9 * (next(TICKS) % 1000), "each call"),
    "counting": (counting, "'calls'"),
    "remembering": (remembering, "'last'"),
    "switching": (switching, "does not repeat"),
    "closure": (closing_over, "not given as an argument"),
}
