"""Classifies long recordings. It gives `steps_per_epoch`, so all rows are one batch."""

import sys

import numpy as np
from tensorflow import keras

SAMPLES, ROWS = (160_000, 1_148) if "--full" in sys.argv else (4_000, 400)

keras.utils.set_random_seed(0)
x = np.random.randn(ROWS, SAMPLES, 1)
y = np.random.randint(9, size=ROWS)

model = keras.Sequential([keras.Input((SAMPLES, 1))])
model.add(keras.layers.Conv1D(9, 3, activation="relu"))
model.add(keras.layers.Flatten())
model.add(keras.layers.Dense(9, activation="softmax"))
model.compile("rmsprop", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, steps_per_epoch=1, epochs=3)
print(model.evaluate(x, y))
model.save("model.keras")
