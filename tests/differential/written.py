"""One random graph from a seed, written flat, in blocks, as a subclass or with its own step."""

import random

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.differential import custom

ROWS, STEPS, WIDTH = 6, 192, 16
FORMS = ("blocks", "subclass", "own step")
# How a branch joins what it started from: with `keras.ops`, and with raw `tf.*`.
JOINS = {
    "residual": (lambda x, h: x + ops.tanh(h), lambda x, h: tf.add(x, tf.tanh(h))),
    "gate": (lambda x, h: x * ops.sigmoid(h), lambda x, h: x * tf.sigmoid(h)),
    "swish": (lambda x, h: ops.silu(h), lambda x, h: tf.nn.silu(h)),
    "skip": (
        lambda x, h: ops.concatenate([x[..., ::2], h[..., 1::2]], -1),
        lambda x, h: tf.concat([x[..., ::2], h[..., 1::2]], -1),
    ),
    "heads": (
        lambda x, h: ops.reshape(
            ops.flip(ops.reshape(h, (-1, STEPS, 4, 4)), 2), (-1, STEPS, WIDTH)
        ),
        lambda x, h: tf.reshape(tf.reshape(h, (tf.shape(x)[0], -1, 4, 4))[:, :, ::-1], tf.shape(x)),
    ),
}
BRANCHES = {
    "wide": lambda: [layers.Dense(8 * WIDTH, "tanh"), layers.Dense(WIDTH)],
    "conv": lambda: [layers.Conv1D(n, 3, 1, "same", activation="tanh") for n in (96, WIDTH)],
    "batch norm": lambda: [
        layers.Dense(4 * WIDTH, use_bias=False),
        layers.BatchNormalization(),
        layers.Dense(WIDTH, "tanh"),
    ],
    "attention": lambda: [layers.LayerNormalization(), layers.MultiHeadAttention(2, 4)],
    "coupling": lambda: [custom.Apply(custom.COUPLING["centred"]), layers.Dense(WIDTH, "tanh")],
}


def run_stage(parts, join, x):
    h = x
    for part in parts:
        h = custom.call(part, h)
    return join(x, h)


class Stage(keras.Layer):
    def __init__(self, parts, join):
        super().__init__()
        self.parts, self.join = parts, join

    def call(self, x):
        return run_stage(self.parts, self.join, x)


class Stages(keras.Model):
    def __init__(self, stages):
        super().__init__()
        self.stages = stages

    def call(self, x, training=None):
        for stage in self.stages:
            x = stage(x)
        return x


class Stepping(keras.Model):
    """It has no `call`."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def train_step(self, data):
        with tf.GradientTape() as tape:
            outputs = self.second(self.first(data[0], training=True), training=True)
            loss = tf.reduce_mean((outputs - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"error": loss}


def build(seed, form="flat", raw=False):
    """The model, and its weights in an order that all forms share."""
    keras.utils.set_random_seed(seed)
    rng = random.Random(seed)
    names = rng.choices(list(BRANCHES), [3, 3, 2, 2, 1], k=rng.randint(3, 4))
    stages = [(BRANCHES[name](), JOINS[rng.choice(list(JOINS))][raw]) for name in names]
    h = inputs = keras.Input((STEPS, WIDTH))
    for stage in stages:
        h = run_stage(*stage, h) if form == "flat" else Stage(*stage)(h)
    blocks = [Stage(*stage) for stage in stages]
    if form == "subclass":
        (model := Stages([Stages(blocks[:2]), *blocks[2:]]))(inputs)
    elif form == "own step":
        model = Stepping(Stages(blocks[:2]), keras.Sequential(blocks[2:]))
        model.second(model.first(inputs))
    else:
        model = keras.Model(inputs, h)
    model.compile(keras.optimizers.SGD(0.1), None if form == "own step" else "mse")
    return model, [weight for parts, _ in stages for part in parts for weight in part.weights]


def batch(seed):
    return tuple(np.random.default_rng(seed).normal(size=(2, ROWS, STEPS, WIDTH)).astype("float32"))
