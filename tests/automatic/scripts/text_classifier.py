"""An LSTM over a frozen table of words, with many classes."""

import sys

import numpy as np
from tensorflow import keras
from tensorflow.keras import layers

FULL = "--full" in sys.argv
WORDS, STEPS, CLASSES, UNITS, BATCH = (
    (2_000_000, 200, 50_000, 512, 256) if FULL else (5_000, 200, 500, 96, 128)
)

keras.utils.set_random_seed(0)
x = np.random.randint(WORDS, size=(3 * BATCH, STEPS))
y = np.random.randint(CLASSES, size=len(x))

text = keras.Input((STEPS,), dtype="int32")
vectors = layers.Dense(UNITS)(layers.Embedding(WORDS, 300, trainable=False)(text))
summary = layers.LSTM(UNITS, use_cudnn=False)(vectors)
model = keras.Model(text, layers.Dense(CLASSES, activation="softmax")(summary))
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
stop = keras.callbacks.EarlyStopping("val_loss", patience=2)
model.fit(x, y, batch_size=BATCH, epochs=2, validation_split=0.25, callbacks=[stop])
if not FULL:
    model.save("model.keras")
