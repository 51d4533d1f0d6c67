import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from shrink.runtime.model import plan_of
from shrink.runtime.plan import Block
from shrink.runtime.residuals.moments import one_pass_moments
from tests.helpers import assert_same_step, random_batch, scheduled

ON_A_GPU = {"device": "gpu", "reserve": 0, "batch_size": 32}


def lean(model, *blocks, **schedule):
    return scheduled(model, *blocks, conv_gradients=False, lean_activations=True, **schedule)


def lowered(model, batch):
    """Gives the step as XLA has it at a `stage`."""
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step, jit_compile=True, autograph=False)
    return step.experimental_get_compiler_ir(tf.nest.map_structure(tf.constant, batch))


def convolutions_run(model, batch):
    return lowered(model, batch)(stage="optimized_hlo").count(" convolution(")


def maxima_in_loops(model, batch):
    model.compile("sgd", "mse")
    graph = tf.function(model.train_step, autograph=False).get_concrete_function(batch).graph
    bodies = graph.as_graph_def().library.function
    return sum(node.op in ("Max", "Softmax") for body in bodies for node in body.node_def)


def convolution(filters=4, activation="relu", **options):
    return layers.Conv2D(filters, 3, padding="same", activation=activation, **options)


@pytest.mark.parametrize(
    ("shape", "pool", "mode"),
    [
        ((7, 6, 2), layers.MaxPooling2D(2), "xla"),
        ((7, 6, 2), layers.MaxPooling2D(2, padding="same"), "graph"),
        ((8, 7, 2), layers.MaxPooling2D(3, 2, padding="same"), "xla"),
        ((7, 9, 2), layers.MaxPooling2D((3, 1), (1, 3)), "graph"),
        ((4, 7, 2), layers.MaxPooling2D(2, data_format="channels_first"), "graph"),
        ((9, 2), layers.MaxPooling1D(3, 2, padding="same"), "graph"),
        ((5, 4, 4, 2), layers.MaxPooling3D(2), "xla"),
    ],
)
@pytest.mark.parametrize("activation", ["relu", None])
def test_a_pooling_keeps_an_index_and_breaks_ties_as_tensorflow_does(shape, pool, mode, activation):
    first = layers.Dense(3, activation, kernel_initializer=keras.initializers.Constant([[1], [-1]]))
    model = keras.Sequential([keras.Input(shape), first, pool.from_config(pool.get_config())])
    x, y = random_batch(model, 3)
    batch = x.round(), y  # unequal inputs now give equal results, so a tie's winner shows
    assert_same_step(model, lean(model), batch, mode=mode, free_batch=True)
    assert "select-and-scatter" not in lowered(lean(model), batch)(stage="hlo")


def test_a_pooling_of_free_size_keeps_an_index_too():
    stack = [convolution(), layers.MaxPooling2D(3, 2, "same"), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((None, None, 2)), *stack])
    x, small = random_batch(model, 2, shape=(6, 7, 2))[0], lean(model)

    def traced(model):
        @tf.function(input_signature=[tf.TensorSpec([None, None, None, 2])], autograph=False)
        def gradient(x):
            with tf.GradientTape() as tape:
                y = model(x, training=True) ** 2
            return tape.gradient(y, model.trainable_weights[0])

        return gradient.get_concrete_function()

    assert "MaxPoolGrad" not in {op.type for op in traced(small).graph.get_operations()}
    np.testing.assert_allclose(traced(small)(x), traced(model)(x), rtol=1e-4, atol=1e-6)


def u_net():
    """With a ReLU in each form, and both kinds of normalization."""
    image = keras.Input((8, 8, 2))
    skip = convolution()(layers.BatchNormalization()(convolution()(image)))
    h = layers.MaxPooling2D()(convolution()(layers.MaxPooling2D()(skip)))
    h = layers.ReLU()(layers.GroupNormalization(2)(convolution(activation=None)(h)))
    h = layers.Concatenate()([layers.UpSampling2D(4)(h), skip])
    return keras.Model(image, layers.Dense(2)(keras.ops.relu(layers.Dense(5)(h))))


@pytest.mark.parametrize(
    ("blocks", "mode"),
    [
        ((), "graph"),
        ((Block("recompute", 0, 6, (Block("recompute", 0, 3),)), Block("recompute", 6, 9)), "xla"),
        ((Block("recompute", 0, 12, keeps_products=True),), "graph"),
        ((Block("recompute", 0, 9, (Block("split", 0, 8, rows=2),)),), "graph"),
        ((Block("split", 2, 6, tile=(4, None)),), "graph"),
        ((Block("recompute", 0, 9),), "eager"),
    ],
)
def test_it_takes_the_same_step_in_every_kind_of_block(blocks, mode):
    model = u_net()
    assert_same_step(model, lean(model, *blocks), random_batch(model, 4), mode=mode)


def test_a_segment_does_not_run_its_last_convolution_again():
    stack = [convolution(), convolution(), layers.MaxPooling2D(), convolution()]
    model = keras.Sequential([keras.Input((6, 6, 2)), *stack])
    batch, block = random_batch(model, 2), Block("recompute", 0, 3)
    plain = convolutions_run(model, batch)
    assert convolutions_run(scheduled(model, block), batch) == plain + 2
    assert convolutions_run(lean(model, block), batch) == plain + 1


def test_a_segment_that_keeps_its_products_runs_only_the_cheap_layers_again():
    stack = [convolution(activation=None), layers.BatchNormalization(), layers.ReLU()]
    model = keras.Sequential([keras.Input((6, 6, 2)), *stack, convolution(), layers.Dense(1)])
    batch = random_batch(model, 2)
    small = lean(model, Block("recompute", 0, 4, keeps_products=True))
    assert convolutions_run(small, batch) == convolutions_run(model, batch)
    assert convolutions_run(lean(model, Block("recompute", 0, 4)), batch) > convolutions_run(
        model, batch
    )


@pytest.mark.parametrize("outlier", [0, 1000])
def test_moments_in_one_pass_stay_accurate_when_the_mean_dwarfs_the_spread(outlier):
    x = 1000 + np.random.default_rng(0).normal(size=(64, 256, 256)).astype("float32")
    x[:4] += outlier  # the rows from which the shift is taken
    mean, variance = (each[0, 0] for each in one_pass_moments(tf.constant(x), [0, 1]))
    np.testing.assert_allclose(mean, x.mean((0, 1), "float64"), rtol=1e-5)
    np.testing.assert_allclose(variance, x.var((0, 1), "float64"), rtol=2e-3)


@pytest.fixture
def short_rows_count_as_long(monkeypatch):
    monkeypatch.setattr("shrink.runtime.residuals.softmax._LONGEST_FUSED", 64)


@pytest.mark.usefixtures("short_rows_count_as_long")
@pytest.mark.parametrize(("axis", "mode"), [(None, "xla"), (1, "graph")])
def test_chunked_attention_takes_its_gradient_from_saved_rows(axis, mode):
    words = keras.Input((70,), dtype="int32")
    h = layers.Embedding(5, 4, keras.initializers.RandomUniform(-1, 1), mask_zero=True)(words)
    model = keras.Model(words, layers.MultiHeadAttention(2, 3)(h, h, use_causal_mask=True))
    rng, at = np.random.default_rng(0), len(model.operations) - 2
    batch = rng.integers(5, size=(2, 70), dtype="int32"), rng.random((2, 70, 4), "float32")
    block = Block("chunk", at, at + 1, length=24, count=3, axis=axis)
    assert_same_step(model, lean(model, block), batch, mode=mode)
    assert maxima_in_loops(lean(model, block), batch) == 1  # and none in the backward pass


@pytest.mark.usefixtures("short_rows_count_as_long")
def test_chunked_attention_with_dropout_has_the_gradient_of_its_own_draws():
    inputs = keras.Input((70, 3))
    model = keras.Model(inputs, layers.MultiHeadAttention(2, 3, dropout=0.5)(inputs, inputs))
    block, batch = Block("chunk", 0, 1, length=24, count=3), random_batch(model, 2)
    assert_same_step(scheduled(model, block), lean(model, block), batch)


def test_a_gradient_of_a_gradient_is_the_same():
    model = u_net()
    x = tf.constant(random_batch(model, 3)[0])

    @tf.function(autograph=False)
    def penalty_gradient(model):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = model(x, training=True) ** 2
            penalty = tf.reduce_sum(inner.gradient(y, x) ** 2)
        return outer.gradient(penalty, model.trainable_weights[0])

    expected = penalty_gradient(model)
    np.testing.assert_allclose(
        penalty_gradient(lean(model)), expected, atol=1e-3 * np.abs(expected).max()
    )


def test_forward_mode_gives_the_same_tangents():
    stack = [layers.Dense(3, "relu"), layers.BatchNormalization(), layers.MaxPooling1D()]
    model = keras.Sequential([keras.Input((4, 2)), *stack])
    x = tf.constant(random_batch(model, 3)[0])

    @tf.function(autograph=False)
    def tangent(model):
        with tf.autodiff.ForwardAccumulator(x, x * x) as accumulator:
            return accumulator.jvp(model(x, training=True))

    np.testing.assert_allclose(tangent(lean(model)), tangent(model), atol=1e-5)


def test_a_tape_outside_the_compiled_call_gets_the_same_gradient():
    model = u_net()
    x = tf.constant(random_batch(model, 3)[0])

    def gradient(model):
        with tf.GradientTape() as tape:
            y = tf.function(model, jit_compile=True, autograph=False)(x, training=True) ** 2
        return tape.gradient(y, model.trainable_weights[0])

    np.testing.assert_allclose(gradient(lean(model)), gradient(model), rtol=1e-3, atol=1e-3)


def test_alone_it_lowers_the_peak_and_is_saved_with_the_model(tmp_path):
    stack = [convolution(16), convolution(16), layers.MaxPooling2D(), convolution(16)]
    model = keras.Sequential([keras.Input((64, 64, 3)), *stack, layers.Dense(1)])
    model.compile("sgd", "mse")
    budget = 0.8 * shrink.estimate(model, **ON_A_GPU).peak_bytes
    small = shrink.rewrite(model, budget, validate=False, **ON_A_GPU)
    small.save(tmp_path / "model.keras")
    assert plan_of(shrink.load(tmp_path / "model.keras")).schedule.lean_activations
    report = shrink.report(small).to_dict()
    assert [each["name"] for each in report["passes"]] == ["lean-activations"]
    assert report["after"]["slowdown"] < 1
    assert_same_step(model, small, random_batch(model, 2))


@pytest.mark.parametrize(
    ("activation", "options", "reason"),
    [("relu", {"jit_compile": False}, "it needs XLA"), ("tanh", {}, "has no ReLU")],
)
def test_it_is_left_out_where_it_would_gain_nothing(activation, options, reason):
    model = keras.Sequential([keras.Input((64, 64, 3)), convolution(16, activation)])
    model.compile("sgd", "mse")
    budget = shrink.estimate(model, **ON_A_GPU, **options).peak_bytes * 0.8
    small = shrink.rewrite(model, budget, validate=False, **ON_A_GPU, **options)
    skipped = {each["name"]: each["reason"] for each in shrink.report(small).to_dict()["skipped"]}
    assert reason in skipped["lean-activations"] and not plan_of(small).schedule.lean_activations
