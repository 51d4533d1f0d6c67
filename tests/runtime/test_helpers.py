"""The comparison that the tests of exactness rely on must be able to fail."""

import keras
import pytest
import tensorflow as tf
from keras import layers

from tests.helpers import assert_same_step, random_batch


def with_a_faint_branch(gradient_factors):
    """Models over the same layers. One branch's gradient is about 1e-4 of the other's."""
    keras.utils.set_random_seed(0)
    strong, faint = layers.Dense(2), layers.Dense(2, kernel_initializer="zeros", name="faint")

    def build(factor):
        inputs = keras.Input((4,))
        skew = layers.Lambda(lambda h: factor * h + tf.stop_gradient((1 - factor) * h))
        return keras.Model(inputs, strong(inputs) + 1e-4 * skew(faint(inputs)))

    return map(build, gradient_factors)


def test_a_small_gradient_that_is_five_percent_wrong_fails():
    model, right, wrong = with_a_faint_branch([1.0, 1.0, 1.05])
    batch = random_batch(model, 6)
    assert_same_step(model, right, batch)
    with pytest.raises(AssertionError, match="faint/kernel"):
        assert_same_step(model, wrong, batch)


def test_the_noise_in_a_gradient_that_cancels_passes():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.BatchNormalization()])
    x, y = random_batch(model, 6)
    reversing = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Lambda(lambda h: h[::-1]),
            model,
            layers.Lambda(lambda h: h[::-1]),
        ]
    )
    assert_same_step(model, reversing, (x, y))
