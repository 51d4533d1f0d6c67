import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from shrink.runtime.outgrown import ShrinkWarning
from shrink.runtime.plan import Block
from shrink.runtime.scheduling.accumulate import over_rows
from tests.helpers import assert_same_step, random_batch, scheduled, take_step


class Penalized(layers.Layer):
    def __init__(self, reduce, **kwargs):
        super().__init__(**kwargs)
        self.reduce = reduce

    def call(self, x):
        self.add_loss(0.1 * self.reduce(x**2))
        return x


def penalized_model():
    return keras.Sequential([
        keras.Input((4,)),
        layers.Dense(5, activity_regularizer="l2", kernel_regularizer="l1"),
        Penalized(ops.sum),
        layers.Dense(5, activation="tanh"),
        Penalized(ops.mean),
        layers.Dense(3, activation="sigmoid"),
    ])  # fmt: skip


def language_model(**dense):
    return keras.Sequential([
        keras.Input((5,), dtype="int32"),
        layers.Embedding(6, 4, mask_zero=True),
        layers.Dense(6, activation="softmax", **dense),
    ])  # fmt: skip


def sentences(rows=7):
    rng = np.random.default_rng(0)
    x = rng.integers(1, 6, (rows, 5), dtype="int32")
    x[np.arange(5) >= rng.integers(1, 6, (rows, 1))] = 0
    return x, rng.integers(6, size=(rows, 5), dtype="int32"), rng.random((rows, 5), "float32")


def dice_score(y_true, y_pred):
    return 2 * ops.sum(y_true * y_pred) / (ops.sum(y_true) + ops.sum(y_pred))


def contrastive(y_true, y_pred):
    similarity = ops.matmul(y_pred, ops.transpose(y_true))
    return ops.logsumexp(similarity, axis=1) - ops.sum(y_true * y_pred, axis=1)


@pytest.mark.parametrize(
    "loss",
    [
        "binary_crossentropy",
        keras.losses.MeanSquaredError(reduction="sum"),
        keras.losses.MeanSquaredError(reduction="mean_with_sample_weight"),
        keras.losses.Dice(),
        contrastive,
    ],
)
def test_uneven_micro_batches_match_with_weights_auxiliary_losses_and_metrics(loss):
    model = penalized_model()
    batch = (*random_batch(model, 7), np.linspace(0, 2, 7, dtype="float32"))
    small = scheduled(model, Block("recompute", 0, 3), micro_rows=3)
    assert_same_step(model, small, batch, loss=loss, metrics=[dice_score], weighted_metrics=["mae"])


@pytest.mark.parametrize(("mode", "rows"), [("graph", 2), ("xla", 2), ("xla", 7), ("eager", 7)])
def test_a_free_batch_size_works_above_and_below_the_micro_batch(mode, rows):
    model = language_model()
    assert_same_step(
        model,
        scheduled(model, micro_rows=3),
        sentences(rows),
        loss="sparse_categorical_crossentropy",
        optimizer=keras.optimizers.RMSprop,
        mode=mode,
        free_batch=True,
    )


@pytest.mark.parametrize(
    "schedule",
    [
        {"micro_rows": 2},
        {"head_start": 1, "head_rows": 8},
        {"head_start": 1, "head_rows": 4, "micro_rows": 3},
    ],
)
def test_masks_ignored_classes_and_repeated_words_come_out_right(schedule):
    model = language_model(kernel_regularizer="l2")
    assert_same_step(
        model,
        scheduled(model, **schedule),
        sentences(),
        loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=2),
        metrics=["accuracy"],
        optimizer=keras.optimizers.RMSprop,
    )


def test_several_inputs_and_outputs_keep_their_weights_and_logs():
    a, b = keras.Input((3,), name="a"), keras.Input((2,), name="b")
    h = layers.Dense(4)(layers.Concatenate()([a, b]))
    unused = layers.Dense(1, name="unused")(h)
    outputs = {"p": layers.Dense(2, name="p")(h), "q": layers.Dense(1, name="q")(h), "r": unused}
    model = keras.Model({"a": a, "b": b}, outputs)
    rng = np.random.default_rng(0)
    x = {"a": rng.random((5, 3), "float32"), "b": rng.random((5, 2), "float32")}
    y = {name: rng.random((5, out.shape[1]), "float32") for name, out in outputs.items()}
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        assert_same_step(
            model,
            scheduled(model, micro_rows=2),
            (x, y),
            loss={"p": "mse", "q": "mae"},
            loss_weights={"p": 0.3, "q": 2.0},
            optimizer=lambda: keras.optimizers.SGD(1.0, weight_decay=0.1),
        )


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_coupled_loss_backpropagates_through_the_masks_that_it_saw(mode):
    model = keras.Sequential(
        [keras.Input((8,)), layers.Dropout(0.5), layers.Dense(1, use_bias=False)]
    )
    x = np.ones((6, 8), "float32")

    def squared_total(_, y_pred):
        return ops.sum(y_pred) ** 2

    small = scheduled(model, Block("recompute", 0, 1), micro_rows=4)
    changes, logs = take_step(
        small, (x, x[:, :1]), keras.optimizers.SGD(1.0), loss=squared_total, mode=mode
    )
    # The loss is quadratic in the kernel, so kernel . gradient is twice the loss.
    gradient = -next(iter(changes.values()))
    assert np.sum(gradient * model.weights[0].numpy()) == pytest.approx(2 * logs["loss"], rel=1e-4)


def test_dropout_in_a_compiled_loop_needs_no_generator_and_draws_independent_masks():
    class Total(keras.metrics.Metric):
        """It keeps the outputs, so that they can be looked at."""

        def __init__(self):
            super().__init__()
            self.seen = self.add_variable((4, 3, 2**14), "zeros")

        def update_state(self, _, y_pred, sample_weight=None):
            self.seen.assign(y_pred)

        def result(self):
            return self.seen

    inputs = keras.Input((1, 2**14))
    h = layers.PReLU(shared_axes=[1, 2])(inputs)
    model = keras.Model(
        inputs, layers.Concatenate(1)([layers.Dropout(0.3, seed=s)(h) for s in (0, 1, 2)])
    )
    small, batch = scheduled(model, micro_rows=1), (tf.ones((4, 1, 2**14)), tf.ones((4, 3, 1)))
    small.compile("sgd", "mse", metrics=[Total()])
    step = tf.function(small.train_step, jit_compile=True, autograph=False)
    outputs = np.reshape([step(batch)["total"] for _ in range(3)], (36, -1))
    assert "rng" not in step.experimental_get_compiler_ir(batch)(stage="hlo").lower()
    np.testing.assert_allclose(np.unique(outputs), [0, 1 / 0.7], rtol=1e-6)
    # Each bound is five standard errors. A mask is compared with all others, and their shifts.
    kept = outputs > 0
    assert np.abs(kept.mean(1) - 0.7).max() < 5 * (0.21 / 2**14) ** 0.5
    correlations = np.corrcoef([*kept, *np.roll(kept, 1, 1), *np.roll(kept, 128, 1)])
    assert np.abs(correlations - np.eye(108)).max() < 5 / 2**7


def test_unfreezing_batch_normalization_warns_and_stays_exact():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.BatchNormalization()])
    with pytest.warns(ShrinkWarning, match="needs the whole batch"):
        assert_same_step(model, scheduled(model, micro_rows=2), random_batch(model, 6))


def test_evaluate_and_predict_are_split_and_agree():
    model, (x, y, _) = language_model(), sentences()
    small = scheduled(model, micro_rows=3)
    for each in (model, small):
        each.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    np.testing.assert_allclose(small.test_on_batch(x, y), model.test_on_batch(x, y), rtol=1e-5)
    np.testing.assert_allclose(small.predict_on_batch(x), model.predict_on_batch(x), rtol=1e-5)
    for step in (small.test_step, small.predict_step):
        graph = tf.function(step).get_concrete_function((tf.constant(x), tf.constant(y))).graph
        assert any("While" in op.type for op in graph.get_operations())


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_factored_kernel_gradients_give_the_same_update(mode):
    model = keras.Sequential([
        keras.Input((600,)),
        layers.Dense(500, activation="relu", kernel_regularizer="l2"),
        layers.Dense(600, activation="sigmoid"),
    ])  # fmt: skip
    assert_same_step(
        model,
        scheduled(model, lean_update=True),
        random_batch(model, 4),
        loss="binary_crossentropy",
        optimizer=lambda: keras.optimizers.SGD(1.0, momentum=0.9),
        mode=mode,
    )


def test_the_traced_loop_does_not_depend_on_where_the_variables_lie_in_memory():
    def carried_shapes(first_key, second_key):
        def loop():
            sums = {first_key: tf.zeros(2), second_key: tf.zeros(3)}
            (sums,) = over_rows(4, 1, lambda rows, kept: kept, (sums,))
            return sums[first_key], sums[second_key]

        function = tf.function(loop, autograph=False).get_concrete_function()
        assert [len(total) for total in function()] == [2, 3]
        (op,) = (op for op in function.graph.get_operations() if "While" in op.type)
        return [tensor.shape for tensor in op.inputs]

    assert carried_shapes(1, 2) == carried_shapes(2, 1)


def test_xla_knows_how_often_each_loop_runs_though_the_batch_size_is_free():
    stack = [layers.Dense(4, "tanh"), layers.Dense(2)]
    model = keras.Sequential([keras.Input((3,)), *stack])
    small = scheduled(model, Block("split", 0, 1, rows=2), micro_rows=6)
    small.compile("sgd", "mse")
    small.optimizer.build(small.trainable_variables)
    specs = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 2])
    step = tf.function(small.train_step, [specs], jit_compile=True, autograph=False)
    batch = tuple(map(tf.constant, random_batch(model, 24)))
    loops = step.experimental_get_compiler_ir(batch)(stage="optimized_hlo").split("\n")
    loops = [line for line in loops if " while(" in line]
    assert loops and all("known_trip_count" in line for line in loops)
