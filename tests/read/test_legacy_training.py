import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers
from tf_keras import optimizers as new
from tf_keras.optimizers import legacy as old

from shrink.read.model import open_model

pytestmark = pytest.mark.usefixtures("unverified")
X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def reopened(model, path):
    model.save(path, **({} if path.suffix else {"save_traces": False}))
    return open_model(path)


@pytest.mark.parametrize(
    ("make", "suffix"),
    [
        (lambda: old.Adam(0.1, amsgrad=True, decay=0.5), ".h5"),
        (lambda: old.Adam(0.1, clipnorm=0.1), ""),
        (lambda: old.SGD(0.1, 0.9, nesterov=True), ".h5"),
        (lambda: old.RMSprop(0.1, momentum=0.5, centered=True), ""),
        (lambda: old.Adadelta(10.0), ".h5"),
        (lambda: old.Adadelta(10.0), ""),
        (lambda: old.Adagrad(0.1), ".h5"),
        (lambda: old.Adamax(0.1), ".h5"),
        (lambda: new.Adam(new.schedules.ExponentialDecay(0.1, 1, 0.5), amsgrad=True), ".h5"),
        (lambda: new.AdamW(0.1, 0.1), ".keras"),
        (lambda: new.Adam(0.1), ""),
        (lambda: new.Nadam(0.1), ".h5"),
        (lambda: new.RMSprop(0.1, momentum=0.5, centered=True), ".keras"),
        (lambda: new.SGD(0.1), ".h5"),
    ],
)
def test_training_goes_on_as_it_would_have_in_keras_2(tmp_path, make, suffix):
    tf_keras.utils.set_random_seed(0)
    model = tf_keras.Sequential([layers.Dense(3, "tanh", input_shape=(3,)), layers.Dense(3)])
    model.compile(make(), "mse", run_eagerly=True)
    model.optimizer.jit_compile = False
    for scale in (1, 3):
        model.train_on_batch(X, scale * X)
    opened = reopened(model, tmp_path / f"m{suffix}")
    before = model.get_weights()
    opened.model.run_eagerly = True
    for one in (model, opened.model):
        one.train_on_batch(X, -X)
    assert int(opened.model.optimizer.iterations) == 3
    for start, theirs, ours in zip(
        before, model.get_weights(), opened.model.get_weights(), strict=True
    ):
        np.testing.assert_allclose(ours - start, theirs - start, rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
@pytest.mark.parametrize("is_used", [False, True])
def test_losses_weights_and_metrics_of_several_outputs_are_carried(tmp_path, suffix, is_used):
    inputs = tf_keras.Input(3)
    model = tf_keras.Model(inputs, [layers.Dense(3, name=name)(inputs) for name in ("z", "a")])
    loss = {"a": "logcosh", "z": tf_keras.losses.CategoricalCrossentropy(True, 0.1)}
    metrics = ["accuracy", tf_keras.metrics.MeanAbsoluteError()]
    model.compile("sgd", loss, metrics, loss_weights={"a": 2.0, "z": 0.5}, run_eagerly=True)
    y = [np.eye(3, dtype="float32")[X.argmax(1)]] * 2
    if is_used:
        model.train_on_batch(X, y)
    opened = reopened(model, tmp_path / f"m{suffix}").model
    opened.run_eagerly = True
    expected = model.test_on_batch(X, y, return_dict=True)
    assert opened.test_on_batch(X, y, return_dict=True) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("library", "suffix"), [(tf_keras, ".h5"), (keras, ".keras"), (keras, ".h5")]
)
def test_an_unknown_loss_or_metric_does_not_stop_the_model_from_opening(tmp_path, library, suffix):
    def odd_loss(y, guess):
        return tf.abs(y - guess)

    def odd_metric(y, guess):
        return y - guess

    model = library.Sequential([library.Input((3,)), library.layers.Dense(3)])
    model.compile(library.optimizers.SGD(0.25), odd_loss, metrics=["mae", odd_metric])
    opened = reopened(model, tmp_path / f"m{suffix}")
    assert opened.model.loss is None
    assert float(opened.model.optimizer.learning_rate) == 0.25
    assert "'odd_loss' is unknown" in str(opened.notes)
    assert "'odd_metric' is unknown" in str(opened.notes)
    supplied = open_model(tmp_path / f"m{suffix}", custom_objects={"odd_loss": odd_loss})
    assert supplied.model.loss is odd_loss


def test_state_that_has_no_place_is_dropped_with_a_note(tmp_path):
    model = tf_keras.Sequential([layers.Dense(3, input_shape=(3,))])
    model.compile(new.Adafactor(jit_compile=False), "mse", run_eagerly=True)
    model.train_on_batch(X, X)
    opened = reopened(model, tmp_path / "m.h5")
    assert isinstance(opened.model.optimizer, keras.optimizers.Adafactor)
    assert int(opened.model.optimizer.iterations) == 0
    assert "state was dropped" in str(opened.notes)
