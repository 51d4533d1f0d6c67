"""Writes files of the current format version. Run it once, when FORMAT has been raised.

python -m tests.formats.write every_block lean_activations
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from keras import layers

import shrink
from shrink.runtime.plan import FORMAT, Block
from tests.formats.classes import Gated, Stepping, Tagger
from tests.helpers import scheduled
from tests.passes.decoders import language_model, objective, text

RANDOM = np.random.default_rng(0)


def every_block():
    image = keras.Input((12, 12, 1))
    h = keras.Sequential([layers.Conv2D(2, 3), layers.BatchNormalization(trainable=False)])(image)
    shared = layers.Dense(2, "tanh")
    h = layers.Reshape((10, 20))(shared(shared(h)))
    model = keras.Model(image, layers.Dense(5, "softmax")(layers.GRU(3, return_sequences=True)(h)))
    first = Block("recompute", 0, 4, (Block("split", 0, 2, rows=1, tile=(4, None)),))
    loops = {"micro_rows": 2, "head_start": 6, "head_rows": 7}
    small = scheduled(
        model, first, Block("chunk", 5, 6, length=4, count=3), lean_update=True, **loops
    )
    small.compile("adam", "sparse_categorical_crossentropy")
    return small, RANDOM.random((4, 12, 12, 1)), RANDOM.integers(5, size=(4, 10))


def lean_activations():
    stack = [layers.Conv2D(2, 3), layers.BatchNormalization(), layers.ReLU(), layers.Conv2D(2, 3)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *stack, layers.MaxPooling2D()])
    segment = Block("recompute", 0, 4, keeps_products=True)
    small = scheduled(model, segment, lean_activations=True)
    small.compile(keras.optimizers.SGD(0.1), "mse")
    return small, RANDOM.random((4, 8, 8, 1)), RANDOM.random((4, 2, 2, 2))


def every_approximation():
    frozen = [layers.Embedding(256, 16), layers.Conv1D(86, 3), layers.Conv1DTranspose(16, 3)]
    frozen += [layers.Flatten(), layers.Dense(64)]
    for layer in frozen:
        layer.trainable = False
    model = keras.Sequential([keras.Input((8,), dtype="int32"), *frozen, layers.Dense(64)])
    model.compile("adam", "mse")
    model = smallest(model, "int8", "float16", "optimizer-state")
    return model, RANDOM.integers(256, size=(4, 8)), RANDOM.random((4, 64))


def inside_blocks():
    model = keras.Sequential([keras.Input((64,)), Gated(), layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model = smallest(model, "int8", "low-rank", "float16")
    return model, RANDOM.random((4, 64)), RANDOM.random((4, 2))


def packed():
    model = language_model(16, 64, 64, lora=2)
    model.compile(keras.optimizers.SGD(0.1), **objective())
    return smallest(model, "int4"), *text(4, 16, 64)[:2]


def stretches():
    model = language_model(64, 200, 8, lora=2)
    model.compile(keras.optimizers.SGD(0.1), **objective())
    return smallest(model, "chunk"), *text(1, 64, 200)[:2]


def smallest(model, *passes):
    for name in passes:
        options = {"device": "gpu", "reserve": 0, "validate": False, "passes": name}
        options["batch_size"] = 4096 if name == "float16" else 1
        try:
            shrink.rewrite(model, 1, **options)
        except shrink.BudgetError as error:
            model = shrink.rewrite(model, error.smallest_bytes, **options)
    return model


def converted():
    inputs = tf_keras.Input((3,))
    h = tf_keras.layers.Dense(3)(inputs)
    old = tf_keras.Model(inputs, tf.math.lgamma(h * h + 1))
    old.add_loss(tf.reduce_mean(h * h))
    old.compile("sgd", "mse")
    return shrink.rewrite(old, "1GB", validate=False), RANDOM.random((4, 3)), RANDOM.random((4, 3))


def subclassed(cls=Tagger, **options):
    model, x = cls(), RANDOM.integers(9, size=(8, 64), dtype="int32")
    model.compile("adam", "mse")
    batch = (x, RANDOM.random((8, 64, 1), "float32"))
    workload = {"data": batch, "batch_size": 8, "device": "cpu", "reserve": 0}
    budget = shrink.estimate(model, **workload).peak_bytes * 3 // 4
    options |= {"allow": "exact", "validate": False}
    return shrink.rewrite(model, budget, **workload, **options), *batch


def opened_call():
    return subclassed(own_loop=True)


def own_step():
    return subclassed(Stepping)


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    # A version needs files only for what it stores differently from the one before it.
    for make in [globals()[name] for name in sys.argv[1:]]:
        path = Path(__file__).with_name(f"{FORMAT}-{make.__name__}.keras")
        if not path.exists():
            model, x, y = make()
            model.fit(x, y, epochs=2, verbose=0)
            model.save(path)
            before = model.predict_on_batch(x)
            model.train_on_batch(x, y)
            after = model.predict_on_batch(x)
            np.savez(path.with_suffix(".npz"), x=x, y=y, before=before, after=after)
