import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.runtime.plan import Block
from shrink.runtime.scheduling import convolution
from tests.helpers import assert_same_step, peak_of, random_batch, scheduled

KINDS = {1: layers.Conv1D, 2: layers.Conv2D, 3: layers.Conv3D}


def built(shape, *arguments, **options):
    layer = KINDS[len(shape) - 2](*arguments, **options)
    layer.build(shape)
    return layer


def gradients(layer, spec, unfolds):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.sin(convolution.convolve(layer, x, own_gradients=True))
        return tape.gradient(loss, [x, layer.kernel.value])

    with convolution.for_kernels_that_unfold(unfolds):
        return tf.function(both, autograph=False).get_concrete_function(tf.TensorSpec(spec))


def op_types(function):
    return {op.type for op in function.graph.get_operations()}


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(
    ("shape", "taps", "rate"),
    [
        ((2, 31, 8), 4, 1),
        ((3, 9, 8, 16), (3, 3), 1),
        ((2, 9, 8, 9), (2, 5), 1),
        ((2, 9, 8, 2), (3, 1), 1),
        ((2, 4, 5, 3), (1, 1), 1),
        ((2, 5, 6, 7, 8), (3, 2, 3), 1),
        ((1, 4, 4, 4, 1), (3, 3, 3), 1),
        ((2, 31, 8), 2, 3),
        ((2, 11, 12, 3), (3, 2), (2, 3)),
        ((2, 11, 12, 9), 3, 4),
        ((1, 6, 6, 7, 2), 2, (1, 2, 3)),
    ],
)
def test_the_gradients_are_those_of_the_stock_kernels(shape, taps, rate, padding, free):
    layer = built(shape, 3, taps, padding=padding, dilation_rate=rate)
    x = tf.random.normal(shape, seed=0)
    spec = [None] * (len(shape) - 1) + [shape[-1]] if free else shape
    own, stock = gradients(layer, spec, True), gradients(layer, spec, False)
    assert op_types(own) != op_types(stock)
    for found, expected in zip(own(x), stock(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def test_they_take_a_fraction_of_the_memory():
    shape = (1, 200, 200, 16)
    layer, x = built(shape, 16, 3, padding="same"), tf.ones(shape)
    own, stock = gradients(layer, shape, True), gradients(layer, shape, False)
    assert peak_of(lambda: own(x)) < 0.5 * peak_of(lambda: stock(x))


@pytest.mark.parametrize("rows", [700, None])
def test_a_large_batch_of_small_samples_is_not_copied(rows):
    shape = (700, 32, 32, 16)
    layer, x = built(shape, 16, 3, padding="same"), tf.ones(shape)
    own, stock = (gradients(layer, (rows, *shape[1:]), unfolds) for unfolds in (True, False))
    assert peak_of(lambda: own(x)) < 1.05 * peak_of(lambda: stock(x))


@pytest.mark.parametrize("rate", [1, 2])
def test_a_replica_with_no_rows_gets_a_gradient_of_zero(rate):
    layer = built((1, 6, 6, 8), 2, 3, padding="same", dilation_rate=rate)
    _, of_kernel = gradients(layer, (None, 6, 6, 8), True)(tf.ones((0, 6, 6, 8)))
    np.testing.assert_array_equal(of_kernel, np.zeros((3, 3, 8, 2)))


@pytest.mark.parametrize("how", ["micro", "blocks"])
def test_frozen_and_adapted_convolutions_take_the_same_step(how):
    frozen, adapted = (layers.Conv2D(8, 3, padding="same", activation="tanh") for _ in range(2))
    last = layers.Conv2D(1, 1, activation="sigmoid")
    model = keras.Sequential([keras.Input((9, 9, 2)), layers.Conv2D(8, 2), frozen, adapted, last])
    frozen.trainable = False
    adapted.enable_lora(2)
    small = scheduled(model, Block("recompute", 0, 2))
    if how == "micro":
        small = scheduled(model, micro_rows=2)
    batch = random_batch(model, 5)
    assert_same_step(model, small, batch, loss="binary_crossentropy", free_batch=True)
