"""Cleans scanned pages. Stops early on validation data."""

import sys

import numpy as np
from tensorflow import keras
from tensorflow.keras import layers

FULL = "--full" in sys.argv
HEIGHT, WIDTH, BATCH = (420, 540, 24) if FULL else (64, 80, 12)

keras.utils.set_random_seed(0)
clean = np.random.rand(3 * BATCH, HEIGHT, WIDTH, 1)
noisy = clean + 0.1 * np.random.randn(*clean.shape)

model = keras.Sequential([keras.Input((HEIGHT, WIDTH, 1))])
for filters in (48, 72, 144):
    model.add(layers.Conv2D(filters, 3, padding="same", activation="relu"))
model.add(layers.BatchNormalization())
model.add(layers.MaxPooling2D(2, padding="same"))
model.add(layers.Dropout(0.5))
for filters in (144, 72, 48):
    model.add(layers.Conv2D(filters, 3, padding="same", activation="relu"))
model.add(layers.BatchNormalization())
model.add(layers.UpSampling2D(2))
model.add(layers.Conv2D(1, 3, padding="same", activation="sigmoid"))
model.compile(optimizer="adam", loss="mean_squared_error", metrics=["mae"])

stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
history = model.fit(
    noisy[BATCH:],
    clean[BATCH:],
    batch_size=BATCH,
    epochs=2,
    validation_data=(noisy[:BATCH], clean[:BATCH]),
    callbacks=[stop],
)
print(sorted(history.history), model.predict(noisy, batch_size=16).shape)
model.save("model.keras")
