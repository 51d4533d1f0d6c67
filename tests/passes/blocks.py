"""Two networks, each written flat, with custom blocks and as a subclass."""

import keras
import tensorflow as tf
from keras import layers

WIDTH, LENGTH, WORDS = 64, 6, 100
register = keras.saving.register_keras_serializable("blocks")


@register
class Residual(keras.Layer):
    """It holds its layers in a list and a nested model, and adds with TensorFlow's own operator."""

    def __init__(self, width=WIDTH, **options):
        super().__init__(**options)
        self.norms = [layers.LayerNormalization()]
        self.wide = layers.Dense(2 * width)
        self.back = keras.Sequential([layers.Dense(width)])

    def call(self, x):
        return x + self.back(tf.nn.relu(self.wide(self.norms[0](x))))

    def get_config(self):
        return {**super().get_config(), "width": self.wide.units // 2}


@register
class Network(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.ends = {"words": layers.Embedding(WORDS, WIDTH), "head": layers.Dense(3)}
        self.block, self.stem = Residual(), layers.Dense(WIDTH)

    def call(self, ids):
        return self.ends["head"](self.encode(ids))

    def encode(self, ids):
        return keras.ops.tanh(self.stem(self.block(self.ends["words"](ids))))


def flat_residual(x):
    x1 = keras.ops.relu(layers.Dense(2 * WIDTH)(layers.LayerNormalization()(x)))
    return x + layers.Dense(WIDTH)(x1)


def network(style):
    """Each style has the same weights."""
    ids = keras.Input((LENGTH,), dtype="int32")
    if style == "subclass":
        model = Network()
        model(ids)
    else:
        block = flat_residual if style == "flat" else lambda x: Residual()(x)
        x = block(layers.Embedding(WORDS, WIDTH)(ids))
        model = keras.Model(ids, layers.Dense(3)(keras.ops.tanh(layers.Dense(WIDTH)(x))))
    weights = model.weights
    if style == "subclass":  # the head is made second, and called last
        weights = [weights[0], *weights[3:], *weights[1:3]]
    for seed, weight in enumerate(weights):
        weight.assign(keras.random.normal(weight.shape, stddev=0.15, seed=seed))
    return model


@register
class Convolutions(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.convs = [layers.Conv2D(8, 3, padding="same") for _ in range(2)]

    def call(self, x):
        first = tf.nn.relu(self.convs[0](x))
        return first + self.convs[1](first)


@register
class Classifier(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.stages = [Convolutions(), layers.MaxPooling2D(), Convolutions()]
        self.head = layers.Dense(3)

    def call(self, x):
        for stage in self.stages:
            x = stage(x)
        return self.head(tf.reduce_mean(x, (1, 2)))


def flat_convolutions(x):
    first = layers.ReLU()(layers.Conv2D(8, 3, padding="same")(x))
    return layers.Add()([first, layers.Conv2D(8, 3, padding="same")(first)])


def classifier(style):
    image = keras.Input((16, 16, 3))
    if style == "subclass":
        model = Classifier()
        model(image)
    else:
        block = flat_convolutions if style == "flat" else lambda x: Convolutions()(x)
        x = layers.GlobalAveragePooling2D()(block(layers.MaxPooling2D()(block(image))))
        model = keras.Model(image, layers.Dense(3)(x))
    for seed, weight in enumerate(model.weights):
        weight.assign(keras.random.normal(weight.shape, stddev=0.15, seed=seed))
    return model
