"""What is called exact trains as plain Keras does, on models that invite a mistake."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from tests import pitfalls
from tests.pitfalls import batch_for, passes_of, shrunk


def twins(make):
    plain, model = make(), make()
    model.set_weights(plain.get_weights())
    return plain, model


def assert_same_training(plain, small, *batches):
    start = plain.get_weights()
    for batch in batches * 2:
        logs = (m.train_on_batch(*batch, return_dict=True) for m in (plain, small))
        # Keras 3.13 gives arrays, which `approx` refuses in a dict.
        expected, found = (keras.tree.map_structure(float, each) for each in logs)
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-6)
    for weight, before, after in zip(small.weights, start, plain.get_weights(), strict=True):
        gap = np.linalg.norm(weight.numpy() - after)
        assert gap <= 1e-3 * np.linalg.norm(after - before) + 1e-6, weight.path


@pytest.mark.parametrize(
    ("make", "name", "share"),
    [
        (pitfalls.loss_reads_a_weight, "microbatch", 0.5),
        (pitfalls.learned_temperature, "microbatch", 0.5),
        (pitfalls.clipped_gradient, "microbatch", 0.9),
        (pitfalls.spectral_norm, "recompute", 0.75),
        (pitfalls.metric_over_rows, "microbatch", 0.5),
        (pitfalls.position_table, "microbatch", 0.5),
        (pitfalls.own_loss_scale, "microbatch", 0.5),
        (pitfalls.subclassed, "microbatch", 0.5),
    ],
)
def test_the_first_plan_passes_validation_and_trains_as_keras_does(make, name, share):
    plain, model = twins(make)
    small = shrunk(model, share, passes=name)
    report = shrink.report(small).to_dict()
    assert passes_of(small) == [name] and report["validation"]["relative_error"] < 1e-3
    assert not report["warnings"] and "failed" not in str(report["notes"])
    assert_same_training(plain, small, batch_for(plain), batch_for(plain, rows=29))


def test_a_budget_that_a_coupling_layer_rules_out_names_the_layer():
    with pytest.raises(shrink.BudgetError, match=r"'clip'.*custom gradient"):
        shrunk(pitfalls.clipped_gradient(), 0.2)


def test_a_chunked_head_averages_its_metrics_over_rows_as_keras_does():
    model = pitfalls.wide_softmax()
    small = shrunk(model, 0.4, passes="chunk", validate=False)
    short, long = np.ones((8, 4, 8), "float32"), np.ones((8, 64, 8), "float32")
    best = int(np.argmax(model(short)[0, 0]))
    batches = [(short, np.full((8, 4), best)), (long, np.full((8, 64), (best + 1) % 500))]
    expected, found = (m.evaluate((b for b in batches * 2), steps=4) for m in (model, small))
    assert found == pytest.approx(expected, rel=1e-4) and found[1] == pytest.approx(0.5)


def test_lean_update_serves_a_layer_that_is_called_several_times():
    def siamese():
        wide, inputs = layers.Dense(512, "tanh"), [keras.Input((8192,)) for _ in range(3)]
        model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()([*map(wide, inputs)])))
        model.compile(keras.optimizers.SGD(0.01, 0.9), "mse")
        return model

    (plain, model), kernel = twins(siamese), 8192 * 512 * 4
    options = {"batch_size": 4, "device": "gpu", "reserve": 0, "allow": "exact"}
    small = shrink.rewrite(model, int(3.5 * kernel), **options)  # it, its momentum, and padding
    x = list(np.random.default_rng(0).normal(size=(3, 4, 8192)).astype("float32"))
    assert passes_of(small) == ["lean-update"]
    assert_same_training(plain, small, (x, np.ones((4, 1), "float32")))


def test_a_stateful_recurrent_layer_takes_a_batch_of_one():
    def stateful():
        stack = [layers.LSTM(8, stateful=True), layers.Dense(1)]
        model = keras.Sequential([keras.Input(batch_shape=(1, 20, 3)), *stack])
        model.compile("sgd", "mse")
        return model

    plain, model = twins(stateful)
    small = shrink.rewrite(model, "8GB", device="gpu")
    assert_same_training(plain, small, (np.ones((1, 20, 3), "float32"), np.ones((1, 1))))


def test_a_text_model_is_planned_and_checked_without_data():
    def reader():
        words = layers.TextVectorization(vocabulary=["good", "bad"], output_sequence_length=2048)
        stack = [words, layers.Embedding(4, 8), *pitfalls.hidden(6)]
        stack += [layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((), dtype="string"), *stack])
        model.compile("sgd", "mse")
        return model

    (plain, model), options = twins(reader), {"batch_size": 16, "device": "gpu", "reserve": 0}
    budget = int(0.7 * shrink.estimate(model, **options).peak_bytes)
    small = shrink.rewrite(model, budget, **options, allow="exact")
    assert passes_of(small) and not shrink.report(small).to_dict()["warnings"]
    batch = (tf.constant(["good film", "bad bad"] * 8), np.ones((16, 1), "float32"))
    assert_same_training(plain, small, batch)


def test_a_model_from_a_remat_scope_is_told_to_drop_it():
    with keras.RematScope(mode="full"):
        stack = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.Flatten()]
        model = keras.Sequential([keras.Input((8, 8, 3)), *stack, layers.Dense(1)])
    with pytest.raises(shrink.InputError, match="RematScope"):
        shrink.estimate(model, device="gpu")
