"""Ordinary models that a careless rewrite would train otherwise, and how to shrink them."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import shrink
from tests.differential import custom

ROWS, STEPS = 32, 64


def hidden(count):
    return [layers.Dense(32, "tanh") for _ in range(count)]


def chain(*parts, loss="mse", optimizer=None, **options):
    model = keras.Sequential([keras.Input((STEPS, 8)), *parts])
    model.compile(optimizer or keras.optimizers.SGD(0.2), loss, **options)
    return model


def loss_reads_a_weight():
    (first,) = hidden(1)

    def contractive(y, p):
        return ops.mean((y - p) ** 2, -1) + 0.1 * ops.sum(first.kernel**2)

    return chain(first, *hidden(2), layers.Dense(1), loss=contractive)


def clipped_gradient():
    clip = custom.Apply(custom.COUPLING["clipped gradient"])
    clip.name = "clip"
    return chain(*hidden(2), clip, *hidden(1), layers.Dense(1))


def spectral_norm():
    return chain(*map(layers.SpectralNormalization, hidden(8)), layers.Dense(1))


def metric_over_rows():
    metrics = [keras.metrics.PearsonCorrelation(axis=0), keras.metrics.CosineSimilarity(axis=0)]
    return chain(*hidden(3), layers.GlobalAveragePooling1D(), layers.Dense(1), metrics=metrics)


def wide_softmax():
    model = keras.Sequential([keras.Input((None, 8)), layers.Dense(500, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def own_loss_scale():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 8.0, 100)
    return chain(*hidden(3), layers.Dense(1), optimizer=optimizer)


def position_table():
    """Adam squares each slice of a sparse gradient on its own."""
    positions, adam = custom.Positions(STEPS, 32), keras.optimizers.Adam(0.01, epsilon=1e-3)
    return chain(*hidden(1), positions, *hidden(2), layers.Dense(1), optimizer=adam)


def learned_temperature():
    inputs = keras.Input((STEPS, 8))
    model = Tempered(inputs, keras.Sequential([*hidden(3), layers.Dense(1)])(inputs))

    def tempered(y, p):
        return ops.mean((y - p) ** 2, -1) * ops.exp(-model.log_var) + model.log_var

    model.compile(keras.optimizers.SGD(0.2), tempered)
    return model


class Tempered(keras.Model):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.log_var = self.add_weight(shape=(), initializer="ones")


@keras.saving.register_keras_serializable("tests")
class Classifier(keras.Model):
    """It trains on logits, and predicts probabilities."""

    def __init__(self, **options):
        super().__init__(**options)
        self.stack = [*hidden(3), layers.Dense(3)]
        self.gain = self.add_weight(shape=(), initializer="ones")
        self.seen = keras.metrics.Sum(name="seen")

    def call(self, x):
        self.seen.update_state(ops.ones_like(x[:, 0, 0]))
        for layer in self.stack:
            x = layer(x)
        return self.gain * x

    def predict_step(self, data):
        return ops.softmax(super().predict_step(data))

    def labels(self, x):
        return tf.argmax(self(x), -1)


def subclassed():
    model = Classifier()
    model(keras.Input((STEPS, 8)))
    model.compile(keras.optimizers.SGD(0.2), "mse")
    return model


def batch_for(model, rows=ROWS, steps=STEPS):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, steps, 8)).astype("float32")
    shape = model(keras.Input((steps, 8))).shape[1:]
    if "sparse" in str(model.loss):
        return x, rng.integers(shape[-1], size=(rows, *shape[:-1]), dtype="int32")
    return x, rng.normal(size=(rows, *shape)).astype("float32")


def shrunk(model, share, data=None, **options):
    """An exact plan for a GPU, for which validation starts no worker.

    `share` is of the peak without cuBLAS's workspace, which outweighs these models.
    """
    workload = {"batch_size": ROWS, "input_shape": (STEPS, 8), "device": "gpu", "data": data}
    found = shrink.estimate(model, **workload)
    budget = int(share * found.peak_bytes + (1 - share) * found.parts["scratch"])
    options = {"allow": "exact", "reserve": 0, "verbose": False, **options}
    return shrink.rewrite(model, budget, **workload, **options)


def passes_of(model):
    return [each["name"] for each in shrink.report(model).to_dict()["passes"]]
