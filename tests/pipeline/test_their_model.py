"""The result is still the user's model: its class, settings, weight files and data."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import shrink
from tests import pitfalls
from tests.pitfalls import batch_for, passes_of, shrunk


def test_a_subclass_keeps_its_methods_attributes_and_predict_step(tmp_path):
    model = pitfalls.subclassed()
    model.class_names, (x, _) = ("cat", "dog", "eel"), batch_for(model)
    small = shrunk(model, 0.5, validate=False)
    assert small.class_names == model.class_names and small.gain is model.gain
    small.save(tmp_path / "small.keras")
    for each in (small, shrink.load(tmp_path / "small.keras"), shrink.strip(small)):
        assert isinstance(each, pitfalls.Classifier)
        np.testing.assert_array_equal(each.labels(x), model.labels(x))
        np.testing.assert_allclose(each.predict(x, verbose=0), ops.softmax(model(x)), atol=1e-6)


@pytest.mark.parametrize("make", [pitfalls.subclassed, pitfalls.learned_temperature])
def test_weight_files_load_both_ways(make, tmp_path):
    small, path = shrunk(make(), 0.5, validate=False), tmp_path / "m.weights.h5"
    for source, target in [(small, make()), (make(), small), (shrink.strip(small), make())]:
        if source.compiled:
            source.train_on_batch(*batch_for(source))
        source.save_weights(path)
        target.load_weights(path)
        assert all(map(np.array_equal, source.get_weights(), target.get_weights()))


@pytest.mark.parametrize("scaled", [True, False])
def test_loss_scaling_stays_as_it_was_compiled(scaled):
    def mixed():
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(units, dtype="mixed_float16") for units in (16, 1)]
        model, optimizer = keras.Sequential([keras.Input((8,)), *stack]), keras.optimizers.SGD(1e-3)
        model.dtype_policy = "mixed_float16"
        if scaled:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 8.0, 100)
        model.compile(optimizer, "mse", auto_scale_loss=False, steps_per_execution=2)
        return model

    plain, small = mixed(), shrink.rewrite(mixed(), "8GB", device="gpu", validate=False)
    assert type(small.optimizer) is type(plain.optimizer)
    for name in ("initial_scale", "dynamic_growth_steps") if scaled else ():
        assert getattr(small.optimizer, name) == getattr(plain.optimizer, name)
    x, y = np.ones((32, 8), "float32"), np.full((32, 1), 50, "float32")
    expected, found = (m.fit(x, y, epochs=3, verbose=0).history["loss"] for m in (plain, small))
    assert found == expected and found[-1] < found[0] and small.steps_per_execution == 2


@pytest.mark.parametrize("name", ["recompute", "microbatch"])
def test_a_new_head_runs_in_place_of_the_old_one(name):
    model = pitfalls.chain(*pitfalls.hidden(8), layers.Dense(3))
    small, (x, _) = shrunk(model, 0.75, passes=name, validate=False), batch_for(model)
    small.predict(x, verbose=0)
    small.pop()
    small.add(head := layers.Dense(5))
    with pytest.warns(shrink.ShrinkWarning, match="layers"):
        found = small.predict(x, verbose=0)
    expected = keras.Sequential([*model.layers[:-1], head])(x)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert model.output_shape[-1] == 3 and model.layers[-1].units == 3


class Recording(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = keras.Sequential([keras.Input((8,)), layers.Dense(1)])
        vars(self)["seen"] = set()

    def train_step(self, data):
        self.seen.add(str(tf.nest.map_structure(lambda t: (t.dtype, t.shape[1:]), data)))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.net(tf.nest.flatten(data)[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


X, IDS = np.ones((6, 8)), np.arange(6)


@pytest.mark.parametrize(
    ("data", "arguments"),
    [
        (lambda: X, lambda: (X,)),
        (lambda: (X, IDS), lambda: (X, IDS)),
        (lambda: {"a": X, "b": IDS}, None),
        (
            lambda: tf.data.Dataset.from_tensor_slices((X.astype("float32"), IDS, IDS)).batch(3),
            None,
        ),
    ],
)
def test_data_reaches_an_own_step_as_fit_hands_it_over(data, arguments):
    fitted, planned = Recording(), Recording()
    for model in (fitted, planned):
        model.compile("sgd")
    fitted.fit(*(arguments() if arguments else [data()]), verbose=0)
    shrink.estimate(planned, data=data(), batch_size=3)
    assert planned.seen == fitted.seen


class Duel(keras.Model):
    def compile(self, first, second):
        super().compile()
        self.first, self.second = first, second

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = ops.mean((self(data[0], training=True) - data[1]) ** 2)
        pairs = list(zip(tape.gradient(loss, self.weights), self.weights, strict=True))
        self.first.apply_gradients(pairs[:-2])
        self.second.apply_gradients(pairs[-2:])
        return {"loss": loss}


def duel():
    inputs = keras.Input((pitfalls.STEPS, 8))
    model = Duel(inputs, keras.Sequential([*pitfalls.hidden(8), layers.Dense(1)])(inputs))
    model.compile(keras.optimizers.Adam(0.01, 0.5), keras.optimizers.Adam(0.02))
    return model


def test_a_model_with_optimizers_of_its_own_is_checked_without_a_step():
    model, plain = duel(), duel()
    plain.set_weights(model.get_weights())
    small = shrunk(model, 0.75, passes="recompute", data=batch_for(plain))
    assert passes_of(small) == ["recompute"] and not model.first.built
    assert shrink.report(small).to_dict()["validation"]["relative_error"] < 1e-4
    expected, found = (m.fit(*batch_for(plain), epochs=3, shuffle=False) for m in (plain, small))
    assert found.history["loss"] == pytest.approx(expected.history["loss"], rel=1e-3)
