import keras
import pytest
import tensorflow as tf

from shrink.estimator.profiles import profile_for
from shrink.estimator.simulate import split_step

CPU, GPU = profile_for("cpu", jit_compile=False), profile_for("gpu", jit_compile=True)
INPUT, GRADIENT = 0, 1


def split(layer, shape, profile):
    layer.build(shape)
    boundaries = []

    def both_passes(x, incoming):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        boundaries.append(len(x.graph.get_operations()))
        return y, tape.gradient(y, [x, *(v.value for v in layer.trainable_variables)], incoming)

    specs = tf.TensorSpec(shape), tf.TensorSpec(layer.compute_output_shape(shape))
    traced = tf.function(both_passes, jit_compile=profile.xla, autograph=False)
    return split_step(traced.get_concrete_function(*specs), boundaries[0], profile)


def test_a_convolution_with_relu_needs_its_input_and_its_result():
    memory = split(
        keras.layers.Conv2D(8, 3, padding="same", activation="relu"), (4, 32, 32, 3), CPU
    )
    assert (memory.needed_arguments, memory.needed_results) == ({INPUT, GRADIENT}, {0})
    assert memory.saved_bytes == memory.forward_transient_bytes == 0
    assert memory.backward_transient_bytes == pytest.approx(4 * 32 * 32 * 8 * 4, rel=0.05)
    assert memory.backward_seconds > memory.forward_seconds > 0


def test_under_xla_relu_keeps_what_it_was_given_instead():
    layer = keras.layers.Conv2D(64, 3, padding="same", activation="relu")
    memory = split(layer, (32, 64, 64, 3), GPU)
    assert (memory.needed_arguments, memory.needed_results) == ({INPUT, GRADIENT}, set())
    assert memory.saved_bytes == pytest.approx(32 * 64 * 64 * 64 * 4, rel=0.01)


@pytest.mark.parametrize("profile", [CPU, GPU])
def test_dropout_keeps_only_its_mask(profile):
    memory = split(keras.layers.Dropout(0.5), (4096, 4096), profile)
    assert INPUT not in memory.needed_arguments
    assert not memory.needed_results
    assert memory.saved_bytes == pytest.approx(4096 * 4096, rel=0.01)


def test_fusion_recomputes_what_normalisation_keeps_on_the_cpu():
    shape, size = (4096, 4096), 4096 * 4096 * 4
    assert split(keras.layers.RMSNormalization(), shape, CPU).saved_bytes >= size
    assert split(keras.layers.RMSNormalization(), shape, GPU).saved_bytes < size / 100


@pytest.mark.parametrize("profile", [CPU, GPU])
def test_a_recurrent_layer_keeps_its_gates_for_every_step(profile):
    memory = split(keras.layers.LSTM(16, use_cudnn=False), (512, 50, 16), profile)
    assert 6 < memory.saved_bytes / (512 * 50 * 16 * 4) < 12
