"""`shrink.auto` in this process, held against plain Keras."""

import gc
import weakref
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from shrink.automatic import lossy
from tests.automatic.models import QUIET, X, Y, assert_same_state, auto, build, lines
from tests.automatic.running import SHRINK_RUN, run
from tests.helpers import peak_of

ROOT = {"PYTHONPATH": str(Path(__file__).parents[2])}
pytestmark = pytest.mark.filterwarnings("error::shrink.ShrinkWarning")


def fine_tune(folder):
    """Callbacks, a second fit, and then unfreezing."""
    model, seen = build(), []
    model.layers[0].trainable = False
    model.compile("adam", "mse", metrics=["mae"])
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(type(model))),
        keras.callbacks.ModelCheckpoint(folder / "model.keras"),
    ]
    history = model.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=callbacks, **QUIET)
    assert history is model.history and history.model is model and set(seen) == {keras.Sequential}
    model.fit(X, Y, **QUIET)
    model.trainable = True
    model.compile("sgd", "mse")
    model.fit(X, Y, **QUIET)
    return model, history.history, layers.Dense(1).kernel_initializer.seed


def test_the_model_trains_as_in_keras_and_stays_a_stock_one(tmp_path, capsys):
    expected, logs, seed = fine_tune(tmp_path)
    with auto():
        model, found, later_seed = fine_tune(tmp_path)
        predictions = model.predict(X, **QUIET)
        assert peak_of(lambda: model.train_on_batch(X[:256], Y[:256])) < 2e6
    assert peak_of(lambda: expected.train_on_batch(X[:256], Y[:256])) > 2e6
    assert_same_state(model, expected)
    assert found == {key: pytest.approx(values, rel=1e-4) for key, values in logs.items()}
    assert predictions.shape == Y.shape and later_seed == seed
    assert ["(exact)" in line for line in lines(capsys)] == [True, True]
    with zipfile.ZipFile(tmp_path / "model.keras") as saved:
        assert b"shrink" not in saved.read("config.json")
    assert peak_of(lambda: model.train_on_batch(X[:256], Y[:256])) > 2e6  # it is off again

    gone, model = weakref.ref(model), None
    gc.collect()
    assert gone() is None


def test_nothing_is_patched_unless_asked():
    before = keras.Model.make_train_function
    with auto():
        assert keras.Model.make_train_function is not before
        with shrink.auto(False):
            assert keras.Model.make_train_function is before
        assert keras.Model.make_train_function is not before
    assert keras.Model.make_train_function is before
    with pytest.raises(shrink.InputError, match="lots"):
        shrink.auto("lots")
    assert keras.Model.make_train_function is before


def test_a_model_that_fits_gets_one_line_and_its_arrays_stay_on_the_host(capsys):
    x, model = np.zeros((40_000, 16, 4)), build(width=4)
    with auto("1GB", validate=True):
        names = [layers.Dense(1).name]
        model.fit(x, x[:, 0, 0], steps_per_epoch=2, validation_split=0.01, **QUIET)
        names.append(layers.Dense(1).name)
        assert peak_of(lambda: model.predict(x, 4_000, verbose=0), runs=1) < x.nbytes / 2
    (line,) = lines(capsys)
    assert "fits 1 GB as it is" in line
    assert np.diff([int(name.partition("_")[2]) for name in names]) == 1


def test_a_generator_loses_no_batch_and_a_longer_one_is_planned_for(capsys):
    def batches():
        for length in (4, 16, 12, 16):
            yield X[:256, :length], Y[:256]

    expected, model = build(), build()
    expected.fit(batches(), shuffle=False, steps_per_epoch=4, verbose=0)
    with auto():
        model.fit(batches(), shuffle=False, steps_per_epoch=4, verbose=0)
    assert_same_state(model, expected)
    first, second = lines(capsys)
    assert "as it is" in first and "(exact)" in second


def test_a_new_plan_trains_the_layers_that_keras_would(capsys):
    def train():
        model = build("sgd")
        for rows in (8, 16):  # Keras then has a trace for any number of rows
            model.train_on_batch(X[:rows], Y[:rows])
        model.layers[0].trainable = False
        model.train_on_batch(X[:256], Y[:256])
        model.train_on_batch(X[:8, :4], Y[:8])  # and for this length it makes another
        return model

    expected = train()
    with auto():
        assert_same_state(train(), expected)
    assert "(exact)" in lines(capsys)[1]
    with auto(), pytest.warns(shrink.ShrinkWarning, match="frozen or unfrozen"):
        expected.train_on_batch(X[:256], Y[:256])


def test_a_generator_may_predict_with_the_model_that_it_feeds():
    def batches():
        while True:
            yield X[:256], model.predict(X[:256], verbose=0) + 1

    model = build()
    with auto():
        history = model.fit(batches(), steps_per_epoch=3, shuffle=False, verbose=0).history
    assert history["loss"] == [pytest.approx(1, abs=0.2)]


def test_prediction_is_planned_though_training_would_not_fit(capsys):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(64), layers.BatchNormalization(), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((16, 4)), *stack])
    model.compile(loss="mse")
    expected = model.predict(X, 512, verbose=0), model.evaluate(X, Y, 512, verbose=0)
    with auto("1MB"):
        np.testing.assert_allclose(model.predict(X, 512, verbose=0), expected[0], atol=1e-5)
        assert model.evaluate(X, Y, 512, verbose=0) == pytest.approx(expected[1], rel=1e-4)
        assert peak_of(lambda: model.predict_on_batch(X)) < 1e6
    assert ["microbatch" in line for line in lines(capsys)] == [True, True]
    with auto("1KB", passes="microbatch"), pytest.raises(shrink.BudgetError, match="`predict`"):
        model.predict(X[:2], verbose=0)


def test_a_first_step_that_runs_out_of_memory_is_undone_and_planned_tighter(capsys):
    calls = []

    def fail_once():
        calls.append(None)
        if len(calls) == 1:
            raise MemoryError("RESOURCE_EXHAUSTED")

    class Failing(keras.optimizers.Adagrad):
        def apply(self, gradients, variables=None):
            super().apply(gradients, variables)
            with tf.control_dependencies([tf.identity(weight) for weight in variables]):
                tf.py_function(fail_once, [], [])

    expected, model = build("adagrad"), build(Failing())
    logs = expected.fit(X, Y, **QUIET).history
    with auto("100MB"):
        assert model.fit(X, Y, **QUIET).history["loss"] == pytest.approx(logs["loss"], rel=1e-4)
    assert_same_state(model, expected)
    first, second = lines(capsys)
    assert "tighter" in first and "(exact)" in second


@pytest.mark.slow
def test_mirrored_variables_train_as_in_keras(tmp_path):
    done = run([*SHRINK_RUN, "--budget", "2MB", "-m", "tests.automatic.mirrored"], tmp_path, ROOT)
    assert done.returncode == 0 and "(exact)" in done.stderr, done.stderr[-3000:]


def test_a_model_that_cannot_be_planned_runs_with_a_warning(capsys):
    expected, model = build(), build(run_eagerly=True)
    expected.train_on_batch(X, Y)
    with auto(), pytest.warns(shrink.ShrinkWarning, match="no plan.*run_eagerly"):
        model.train_on_batch(X, Y)
    assert_same_state(model, expected)
    assert not lines(capsys)


def test_shrinks_own_models_and_trials_are_left_alone(capsys):
    with auto("1KB"):
        small = shrink.rewrite(build(), "1GB", data=(X, Y), validate=False, verbose=False)
        small.fit(X, Y, verbose=0, steps_per_epoch=1, batch_size=32)
    assert int(small.optimizer.iterations) == 1 and not lines(capsys)


def wide(optimizer="adam"):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((1024,)), layers.Dense(1024), layers.Dense(1024)])
    model.compile(optimizer, "mse")
    return model


def test_fewer_bits_need_the_flag_and_then_train_the_models_own_weights(tmp_path, capsys):
    model, x = wide(), np.random.default_rng(0).normal(size=(8, 1024))
    passes = {"passes": "optimizer-state,lean-update"}
    with auto("24MB", **passes), pytest.raises(shrink.BudgetError, match="--allow approximate"):
        model.fit(x, x, verbose=0)
    stop = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.0 if epoch > 1 else rate)
    with auto("24MB", allow="approximate", **passes):
        losses = model.fit(x, x, epochs=4, verbose=0, callbacks=[stop]).history["loss"]
    assert "(approximate)" in lines(capsys)[0] and int(model.optimizer.iterations) == 4
    assert losses[0] > losses[2] == pytest.approx(losses[3], rel=1e-5)
    moments = lossy._in_eight_bits[model.optimizer]
    with auto("23MB", allow="approximate", **passes):
        model.train_on_batch(x, x)
    assert lossy._in_eight_bits[model.optimizer] is moments
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is keras.Sequential
    assert loaded.evaluate(x, x, verbose=0) == pytest.approx(losses[3], rel=1e-4)
    with pytest.warns(shrink.ShrinkWarning, match="afresh"):
        model.train_on_batch(x, x)
    with auto("24MB", allow="approximate", **passes), pytest.raises(shrink.BudgetError):
        model.train_on_batch(x, x)  # its float moments would be lost


@pytest.mark.slow
def test_a_frozen_table_in_fewer_bits_follows_the_scripts_new_values():
    table = layers.Embedding(20_000, 64, trainable=False)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), table, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x, y = np.arange(32).reshape(8, 4), np.zeros((8, 4, 1))
    with auto("3MB", allow="approximate", passes="int8"):
        before = model.train_on_batch(x, y)
        table.set_weights([10 * table.get_weights()[0]])
        assert model.train_on_batch(x, y) == pytest.approx(100 * before, rel=0.05)


@pytest.mark.slow
def test_the_model_takes_on_another_architecture_where_that_is_allowed(tmp_path):
    model, x = wide("sgd"), np.random.default_rng(0).normal(size=(8, 1024))
    count = model.count_params()
    with pytest.warns(shrink.ShrinkWarning), auto("7MB", allow="structural", passes="low-rank"):
        losses = model.fit(x, x, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and model.count_params() < count / 2
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is keras.Sequential
    assert loaded.evaluate(x, x, verbose=0) < losses[-1]
