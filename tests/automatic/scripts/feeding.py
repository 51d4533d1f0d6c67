"""One model, fed by tf.data, by a generator or in a loop, as the first argument says."""

import sys

import numpy as np
import tensorflow as tf
from tensorflow import keras

STEPS, FILTERS = (200_000, 128) if "--full" in sys.argv else (4_096, 32)
keras.utils.set_random_seed(0)


class Residual(keras.layers.Layer):
    def build(self, shape):
        self.first = keras.layers.Conv1D(FILTERS, 3, padding="same", activation="relu")
        self.second = keras.layers.Conv1D(FILTERS, 3, padding="same", activation="relu")

    def call(self, x):
        return x + self.second(self.first(x))


class Regressor(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem, self.head = keras.layers.Conv1D(FILTERS, 1), keras.layers.Dense(1)
        self.blocks = [Residual() for _ in range(3)]

    def call(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(keras.ops.mean(x, axis=1))


def batches():
    for _ in range(4):
        x = np.random.rand(32, STEPS, 1).astype("float32")
        yield x, x.mean(axis=1)


model = Regressor()
model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
if sys.argv[1] == "dataset":
    x = np.random.rand(80, STEPS, 1).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, x.mean(axis=1)))
    model.fit(rows.shuffle(80).batch(32).prefetch(1), epochs=2)
elif sys.argv[1] == "generator":
    model.fit(batches(), steps_per_epoch=2, epochs=2)
else:
    for x, y in batches():
        print(model.train_on_batch(x, y))
model.save_weights("model.weights.h5")
