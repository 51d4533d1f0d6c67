"""The user's classes that the saved files name."""

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("formats")
class Tagger(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.words = keras.layers.Embedding(9, 2)
        self.hidden, self.tags = keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)

    def call(self, ids):
        return self.tags(self.hidden(self.words(ids)))


@keras.saving.register_keras_serializable("formats")
class Stepping(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.tagger = Tagger()

    def call(self, ids):
        return self.tagger(ids)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self.tagger(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"error": loss}


@keras.saving.register_keras_serializable("formats")
class Gated(keras.Layer):
    def build(self, shape):
        self.frozen = keras.layers.Dense(64, lambda x: x * 0.5, trainable=False)
        self.parts = [keras.layers.Dense(192, "tanh"), keras.layers.Dense(64)]

    def call(self, x):
        return x * keras.ops.sigmoid(self.parts[1](self.parts[0](self.frozen(x))))
