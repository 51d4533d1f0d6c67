import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.runtime.analysis.graph import Graph
from shrink.runtime.plan import Block
from shrink.runtime.tiling.grid import Piece, fold, zeros_after
from shrink.runtime.tiling.windows import Extent, divide
from tests.helpers import assert_same_step, peak_of, random_batch, scheduled, take_step


def split(model, **how):
    return scheduled(model, Block("split", 0, len(Graph(model).nodes), **how))


def unet(shape):
    inputs = keras.Input(shape)
    skip = layers.Conv2D(2, 3, padding="same", activation="tanh")(inputs)
    h = layers.BatchNormalization()(
        layers.Conv2D(2, 3, padding="same")(layers.MaxPooling2D()(skip))
    )
    h = layers.Concatenate()([skip, layers.Conv2DTranspose(2, 3, 2, padding="same")(h)])
    return keras.Model(inputs, layers.Conv2D(1, 3, padding="same", activation="sigmoid")(h))


@pytest.mark.parametrize("mode", ["graph", "xla", "eager"])
def test_a_u_net_runs_in_windows_and_rows_with_exact_statistics(mode):
    model = unet((30, 26, 1))
    small = split(model, rows=2, tile=(6, 8))
    assert_same_step(model, small, random_batch(model, 3), loss="binary_crossentropy", mode=mode)


def test_sizes_may_be_free_even_in_the_trace():
    model = unet((None, None, 1))
    small = split(model, tile=(6, 8))
    free = tf.function(small, [tf.TensorSpec([None, None, None, 1])], autograph=False)
    for shape in [(4, 6, 1), (40, 34, 1)]:
        x, _ = random_batch(model, 2, shape=shape)
        np.testing.assert_allclose(free(x), model(x), atol=1e-6)


def test_a_maximum_tied_across_windows_shares_its_gradient_as_keras_does():
    model = keras.Sequential([keras.Input((12, 2)), layers.Dense(1), layers.GlobalMaxPooling1D()])
    model.set_weights([np.ones((2, 1)), np.zeros(1)])
    x = np.zeros((1, 12, 2), "float32")
    x[0, [0, 1], 0] = x[0, 11, 1] = 1
    assert_same_step(model, split(model, tile=(4,)), (x, np.zeros((1, 1), "float32")))


@pytest.mark.parametrize("dropout", [layers.Dropout, layers.SpatialDropout1D])
def test_overlapping_windows_see_one_dropout_mask(dropout):
    window = layers.Conv1D(200, 2, groups=200, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((40, 200)), dropout(0.25), window])
    small, x = split(model, rows=1, tile=(5,)), np.full((2, 40, 200), 0.75, "float32")
    pairs = small(x, training=True).numpy().round()
    assert pairs.mean() == pytest.approx(1.5, abs=0.15)
    assert not np.array_equal(pairs[0], pairs[1])
    assert not np.array_equal(pairs, small(x, training=True).numpy().round())
    # Sums of neighbours in one 0/1 mask have an alternating sum that spans at most one.
    alternating = np.cumsum(pairs * (-1.0) ** np.arange(39)[:, None], axis=1)
    assert np.ptp(alternating, axis=1).max() <= 2


def test_micro_batches_draw_the_same_masks_in_every_pass():
    model = keras.Sequential(
        [keras.Input((8,)), layers.Dropout(0.5), layers.Dense(1, use_bias=False)]
    )
    x = np.ones((5, 8), "float32")
    sgd = keras.optimizers.SGD(1.0)
    changes, logs = take_step(split(model, rows=2), (x, 0 * x[:, :1]), sgd, loss="mse")
    gradient = -next(iter(changes.values()))
    assert np.sum(gradient * model.weights[0].numpy()) == pytest.approx(2 * logs["loss"], rel=1e-4)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_lone_convolution_tiles_only_its_gradients_and_keeps_its_logits(mode):
    last = layers.Conv2D(2, 3, strides=2, padding="same", activation="sigmoid")
    model = keras.Sequential([keras.Input((21, 18, 2)), layers.Dense(3), last])
    last.bias.assign([40, -40])
    small = scheduled(model, Block("split", 1, 2, rows=1, tile=(6, None)))
    assert_same_step(model, small, random_batch(model, 2), loss="binary_crossentropy", mode=mode)


def test_a_tile_is_added_in_place():
    whole, part = (2000, 50, 10), tf.ones((20, 50, 10))
    divisions = {0: divide([Extent(2000)], 20)}

    def step(number, total):
        return Piece(divisions, number).add(total, part, {0: Extent(2000)})

    run = tf.function(lambda: fold(100, step, zeros_after(part, {0: 2000})), autograph=False)
    assert run().numpy().sum() == np.prod(whole)
    assert peak_of(run) < 1.9 * 4 * np.prod(whole)


@pytest.mark.parametrize(
    ("height", "size", "strides", "padding"),
    [(12, 2, 2, "valid"), (12, (3, 2), (3, 1), "same"), (13, 2, 2, "same"), (12, 3, 2, "same")],
)
def test_pooling_one_row_at_a_time_breaks_ties_as_keras_does(height, size, strides, padding):
    pool = layers.MaxPooling2D(size, strides, padding)
    model = keras.Sequential([keras.Input((height, 7, 2)), layers.Dense(1), pool])
    model.set_weights([np.ones((2, 1)), np.zeros(1)])
    x, y = random_batch(model, 2)
    assert_same_step(model, split(model, rows=1), (np.sign(x), y))


@pytest.mark.parametrize("dtype", [tf.float32, tf.bool])
@pytest.mark.parametrize("awaited", [np.full((2, 3), np.nan, "float32"), np.ones((0, 2)), True])
def test_zeros_under_xla_take_nothing_from_what_they_wait_for(awaited, dtype):
    zeros = tf.function(lambda x: zeros_after(tf.ones((4, 2), dtype), after=[x]), jit_compile=True)
    np.testing.assert_array_equal(zeros(tf.constant(awaited)), np.zeros((4, 2)))
