"""Segments volumes, from a function that runs under `__main__`."""

import argparse

import numpy as np
from tensorflow import keras
from tensorflow.keras import layers


def level(x, width, *deeper):
    def twice(x):
        for _ in range(2):
            x = layers.Conv3D(width, 3, padding="same", activation="relu")(x)
        return x

    x = twice(x)
    if not deeper:
        return x
    coarse = layers.Conv3D(width, 1, activation="relu")(level(layers.MaxPooling3D()(x), *deeper))
    return twice(layers.Concatenate()([x, layers.UpSampling3D()(coarse)]))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--full", action="store_true")
    side, *widths = (144, 64, 128, 256) if parser.parse_args().full else (64, 8, 16, 32)
    keras.utils.set_random_seed(0)
    x = np.random.rand(2, side, side, side, 1).astype("float32")
    volume = keras.Input(x.shape[1:])
    model = keras.Model(volume, layers.Conv3D(1, 1, activation="sigmoid")(level(volume, *widths)))
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy")
    checkpoint = keras.callbacks.ModelCheckpoint("model.keras")
    model.fit(x, x > 0.5, batch_size=1, epochs=2, callbacks=[checkpoint])


if __name__ == "__main__":
    main()
