import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.runtime.plan import Block
from tests.helpers import assert_same_step, random_batch, scheduled


def residual_model():
    inputs = keras.Input((6,))
    shared = layers.Dense(8, activation="tanh", activity_regularizer="l2")
    h = layers.Dense(8)(inputs)
    inner = keras.Sequential([keras.Input((8,)), layers.BatchNormalization(), layers.Dropout(0.4)])
    h = shared(h) + inner(shared(h * 2))
    return keras.Model(inputs, layers.Dense(3, activation="softmax")(layers.Dropout(0.2)(h)))


@pytest.mark.parametrize("mode", ["graph", "xla", "eager"])
def test_nested_segments_draw_the_same_masks_and_update_statistics_once(mode):
    model = residual_model()
    small = scheduled(model, Block("recompute", 0, 7, inner=(Block("recompute", 1, 5),)))
    assert_same_step(model, small, random_batch(model, 5), mode=mode)


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_saturated_outputs_keep_their_gradient(mode):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, activation="softmax")])
    x = 100 * random_batch(model, 6)[0]
    wrong = np.argmin(model(x), axis=1)
    small = scheduled(model, Block("recompute", 0, 1))
    assert_same_step(model, small, (x, wrong), loss="sparse_categorical_crossentropy", mode=mode)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_masks_and_sparse_gradients_cross_a_segment(mode):
    model = keras.Sequential([
        keras.Input((5,), dtype="int32"),
        layers.Embedding(4, 3, mask_zero=True),
        layers.Dense(3),
        layers.GlobalAveragePooling1D(),
    ])  # fmt: skip
    batch = np.array([[1, 1, 2, 0, 0], [3, 1, 1, 1, 0]], "int32"), np.ones((2, 3), "float32")
    small = scheduled(model, Block("recompute", 0, 2))
    assert_same_step(model, small, batch, optimizer=keras.optimizers.RMSprop, mode=mode)


def test_xla_keeps_the_second_run_behind_a_barrier():
    model = residual_model()
    small = scheduled(model, Block("recompute", 0, 7))
    small.compile("sgd", "mse")
    batch = tuple(map(tf.constant, random_batch(model, 4)))
    small.optimizer.build(small.trainable_variables)
    step = tf.function(small.train_step, jit_compile=True, autograph=False)
    assert step.experimental_get_compiler_ir(batch)(stage="hlo").count(" opt-barrier(") == 2


def test_under_xla_the_second_run_waits_for_the_filter_gradients_of_later_layers():
    model = keras.Sequential([keras.Input((6, 6, 1)), *(layers.Conv2D(2, 2) for _ in range(3))])
    small = scheduled(model, Block("recompute", 0, 1))
    batch = random_batch(model, 2)
    assert_same_step(model, small, batch, mode="xla")
    step = tf.function(small.train_step, jit_compile=True, autograph=False)
    ops = step.get_concrete_function(tuple(map(tf.constant, batch))).graph.get_operations()
    first = next(op for op in ops if op.type == "XlaOptimizationBarrier")
    assert [tensor.op.type for tensor in first.inputs].count("Conv2DBackpropFilter") == 2
