"""Two wide Dense layers, on a dense array made from a sparse matrix."""

import sys

import scipy.sparse
from tensorflow import keras

FULL = "--full" in sys.argv
ROWS, FEATURES, HIDDEN = (1_024, 24_995, 12_500) if FULL else (6_400, 4_000, 1_500)

keras.utils.set_random_seed(0)
x = scipy.sparse.random(ROWS, FEATURES, density=0.01, format="csr", random_state=0).toarray()

row = keras.Input((FEATURES,))
code = keras.layers.Dense(HIDDEN, activation="relu")(row)
model = keras.Model(row, keras.layers.Dense(FEATURES, activation="sigmoid")(code))
model.compile(optimizer="adam", loss="binary_crossentropy")
model.fit(x, x, batch_size=64, steps_per_epoch=4, shuffle=True, validation_data=(x[:64], x[:64]))
if not FULL:
    model.save("model.keras")
