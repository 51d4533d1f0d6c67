import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.internals import deferred
from shrink.ir.strip import strip
from shrink.passes.int8 import Int8
from tests.quality.support import applied, error, noise, reloaded, workload

KINDS = {
    "Dense in blocks": ((2, 1100), lambda: layers.Dense(1000, "tanh", bias_initializer="ones")),
    "causal": ((9, 32), lambda: layers.Conv1D(48, 3, padding="causal", dilation_rate=2)),
    "strided": ((7, 7, 16), lambda: layers.Conv2D(32, 3, strides=2, bias_initializer="ones")),
    "3D": ((4, 4, 4, 16), lambda: layers.Conv3D(16, 3, padding="same", use_bias=False)),
    "transposed": ((4, 4, 24), lambda: layers.Conv2DTranspose(24, 3, strides=2)),
    "separable": ((6, 6, 64), lambda: layers.SeparableConv2D(64, 3, strides=2, padding="same")),
}


def outputs_and_gradient(model, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
        loss = tf.reduce_sum(y**2)
    return y, tape.gradient(loss, x)


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_stay_close_and_survive_saving_and_stripping(kind, tmp_path):
    shape, make = KINDS[kind]
    model = keras.Sequential([keras.Input(shape), make()])
    model.trainable = False
    x = tf.constant(noise(3, *shape))
    small = applied(Int8(), workload(model)).model
    assert max(small.weights, key=lambda weight: np.prod(weight.shape)).dtype == "int8"
    actual = tf.function(lambda x: outputs_and_gradient(small, x))(x)
    for ours, theirs in zip(actual, outputs_and_gradient(model, x), strict=True):
        assert 0 < error(ours, theirs) < 0.01
    assert error(reloaded(small, tmp_path)(x), actual[0]) < 1e-5
    stock = strip(small)
    assert all(type(layer).__module__.startswith("keras.") for layer in stock.layers)
    assert error(stock(x), actual[0]) < 1e-5


def test_a_dense_layer_trains_what_is_before_it_under_xla():
    frozen = layers.Dense(1000, trainable=False)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(600), frozen])
    small = applied(Int8(), workload(model)).model
    small.compile("adam", "mse", jit_compile=True)
    x, y = noise(8, 4), np.zeros((8, 1000), "float32")
    losses = small.fit(x, y, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_a_dense_layer_sums_each_block_once_under_xla():
    model = keras.Sequential([keras.Input((1100,)), layers.Dense(1000, trainable=False)])
    small, x = applied(Int8(), workload(model)).model, tf.constant(noise(2, 1100))
    assert error(tf.function(small, jit_compile=True)(x), small(x)) < 1e-5


def test_each_row_of_a_table_has_its_own_scale_and_the_mask_is_kept():
    values = noise(200, 32) * np.logspace(-4, 2, 200, dtype="float32")[:, None]
    with deferred.deferred_weights():
        given = keras.initializers.Constant(values)
        table = layers.Embedding(200, 32, given, mask_zero=True, trainable=False)
        model = keras.Sequential([keras.Input((2,)), table, layers.GlobalAveragePooling1D()])
    small = applied(Int8(), workload(model, fresh_weights=True)).model
    for row in (1, 199):
        assert error(small(np.array([[row, 0]]))[0], values[row]) < 0.01


@pytest.mark.parametrize("kind", ["Embedding", "Dense"])
def test_the_float_weight_never_exists_whole(kind):
    with deferred.deferred_weights():
        layer = layers.Embedding(4000, 2000) if kind == "Embedding" else layers.Dense(2000)
        layer.trainable = False
        model = keras.Sequential([keras.Input((4,) if kind == "Embedding" else (4000,)), layer])
    small = applied(Int8(), workload(model)).model
    assert not deferred.has_value(layer.weights[0])
    x = tf.ones((2, *model.input_shape[1:]))
    step = tf.function(lambda x: outputs_and_gradient(small, x) if kind == "Dense" else small(x))
    tf.config.experimental.reset_memory_stats("CPU:0")
    resident = tf.config.experimental.get_memory_info("CPU:0")["current"]
    step(x)
    assert tf.config.experimental.get_memory_info("CPU:0")["peak"] - resident < 4000 * 2000 * 4 / 3
    spread = 0.05 / np.sqrt(3) if kind == "Embedding" else np.sqrt(2 / 6000)
    assert np.std(strip(small).weights[0][:100]) == pytest.approx(spread, rel=0.03)


def test_it_leaves_trainable_layers_alone():
    model = keras.Sequential([keras.Input((100,)), layers.Dense(100)])
    assert "frozen" in Int8().propose(workload(model)).reason
