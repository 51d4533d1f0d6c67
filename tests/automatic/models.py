"""Small models, and data for them, that need a plan within a few megabytes."""

import keras
import numpy as np
from keras import layers

import shrink

BUDGET = "2MB"  # a step on 256 rows takes about 3 MB
X = np.random.default_rng(0).normal(size=(512, 16, 4)).astype("float32")
Y = X.mean(axis=1)[:, :1]
QUIET = {"batch_size": 256, "verbose": 0}


def auto(budget=BUDGET, **options):
    return shrink.auto(budget, **{"validate": False, "reserve": 0, **options})


def build(optimizer="adam", width=48, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None, 4)), layers.Dense(width, "tanh")])
    model.add(layers.Dense(width, "tanh"))
    model.add(layers.GlobalAveragePooling1D())
    model.add(layers.Dense(1))
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


def lines(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("shrink:")]


def assert_same_state(model, expected):
    pairs = [[*each.weights, *each.optimizer.variables] for each in (model, expected)]
    for found, wanted in zip(*pairs, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-3, atol=1e-5)
