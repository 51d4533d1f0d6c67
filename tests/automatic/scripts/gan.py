"""A GAN with its own `compile` and `train_step`, and two optimizers."""

import sys

import numpy as np
import tensorflow as tf
from tensorflow import keras
from tensorflow.keras import layers

SIDE, FILTERS, BATCH = (256, 128, 48) if "--full" in sys.argv else (48, 24, 32)
keras.utils.set_random_seed(0)


def convolutions(count):
    return [layers.Conv2D(FILTERS, 3, padding="same", activation="relu") for _ in range(count)]


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        start = [layers.Dense(SIDE * SIDE), layers.Reshape((SIDE, SIDE, 1))]
        self.generator = keras.Sequential([*start, *convolutions(6), layers.Conv2D(1, 1)])
        end = [layers.GlobalAveragePooling2D(), layers.Dense(1)]
        self.critic = keras.Sequential([*convolutions(6), *end])
        self.seeds = keras.random.SeedGenerator(1)

    def compile(self, critic_optimizer, generator_optimizer):
        super().compile()
        self.critic_optimizer, self.generator_optimizer = critic_optimizer, generator_optimizer

    def train_step(self, real):
        noise = keras.random.normal((tf.shape(real)[0], 16), seed=self.seeds)
        fake = self.generator(noise)
        with tf.GradientTape() as tape:
            scores = tf.nn.softplus(self.critic(fake)) + tf.nn.softplus(-self.critic(real))
            critic_loss = tf.reduce_mean(scores)
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply(tape.gradient(critic_loss, weights), weights)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.softplus(-self.critic(self.generator(noise))))
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(loss, weights), weights)
        return {"critic_loss": critic_loss, "generator_loss": loss}


gan = GAN()
gan.compile(keras.optimizers.SGD(0.05), keras.optimizers.SGD(0.05))
gan.fit(np.random.rand(2 * BATCH, SIDE, SIDE, 1), batch_size=BATCH, epochs=2)
gan.generator.save("model.keras")
