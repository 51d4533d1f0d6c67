"""The result is still the user's model: its class, settings, weight files and data."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import shrink
from shrink.internals import keras_api
from tests import pitfalls
from tests.pitfalls import batch_for, passes_of, shrunk


def test_a_subclass_keeps_its_methods_attributes_and_predict_step(tmp_path):
    model = pitfalls.subclassed()
    model.class_names, (x, _) = ("cat", "dog", "eel"), batch_for(model)
    small = shrunk(model, 0.5, validate=False)
    assert small.class_names == model.class_names and small.gain is model.gain
    assert (small.input_shape, small.output_shape) == ((None, 64, 8), (None, 64, 3))
    small.save(tmp_path / "small.keras")
    copied = pickle.loads(pickle.dumps(small))
    for each in (small, shrink.load(tmp_path / "small.keras"), shrink.strip(small), copied):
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


class Traced(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = keras.Sequential([*pitfalls.hidden(3), layers.Dropout(0.5), layers.Dense(1)])

    @tf.function
    def call(self, x, training=None):
        return self.body(x, training=training)


class TracedStep(keras.Sequential):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


def test_validation_leaves_no_trace_in_a_tf_function_of_the_models():
    dropping = Traced()
    dropping.compile(keras.optimizers.SGD(0.0), "mse")
    batch = batch_for(dropping)
    small = shrunk(dropping, 0.5)
    assert passes_of(small) == ["microbatch", "recompute"]
    assert small.evaluate(*batch) == pytest.approx(dropping.evaluate(*batch))
    assert len(set(dropping.fit(*batch, epochs=3, shuffle=False).history["loss"])) == 3
    stepping = TracedStep([keras.Input((64, 8)), layers.Dense(1)])
    stepping.compile("sgd", "mse")
    assert not shrink.report(shrunk(stepping, 2)).to_dict()["warnings"]
    losses = stepping.fit(*batch, epochs=2).history["loss"]
    assert losses[1] < 0.999 * losses[0]


def test_validation_does_not_settle_what_the_originals_accuracy_means():
    def either(y, p):
        return ops.mean(p**2, -1)

    model = pitfalls.chain(layers.Dense(3, "softmax"), loss=either, metrics=["accuracy"])
    shrunk(model, 2)
    x = np.ones((2, 64, 8), "float32")
    assert model.evaluate(x, np.argmax(model(x), -1))[1] == 1


class Variational(keras.Model):
    """Its layer and its loss hold methods of this very object."""

    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential(pitfalls.hidden(3))
        self.auxiliary_loss, self.head = layers.Lambda(self.penalize), layers.Dense(1)

    def penalize(self, z):
        self.add_loss(ops.mean(z**2))
        return z

    def call(self, x):
        self.z = self.encoder(x)
        return self.head(self.z)

    def evidence(self, y, p):
        return ops.mean((y - p) ** 2 + self.z**2, -1)


class Penalized(Variational):
    def call(self, x):
        return self.head(self.auxiliary_loss(self.encoder(x)))


class ByLayer(keras.optimizers.SGD):
    def __init__(self, factors=None, **options):
        super().__init__(**options)
        self.factors = factors or {}

    def update_step(self, gradient, variable, rate):
        super().update_step(gradient, variable, rate * self.factors.get(variable.name, 1))


@pytest.mark.parametrize(("cls", "share"), [(Variational, 2), (Penalized, 0.5)])
def test_methods_that_are_bound_to_the_original_and_an_optimizers_dict_count(cls, share):
    plain, model = cls(), cls()
    for each in (plain, model):
        each(np.ones((1, 64, 8), "float32"))
        each.compile(ByLayer({"kernel": 30}), each.evidence if cls is Variational else "mse")
    model.set_weights(plain.get_weights())
    small, batch = shrunk(model, share), batch_for(plain)
    expected, found = (m.fit(*batch, epochs=3, shuffle=False).history for m in (plain, small))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)


class Described(keras.Model):
    def describe(self):
        return self.label


class Built(keras.Sequential):
    def __init__(self):
        super().__init__([keras.Input((600,)), layers.Dense(600), layers.Dense(1)])


def test_a_rebuilt_model_keeps_what_it_can_and_names_the_rest():
    inputs, wide = keras.Input((600,)), layers.Dense(600)
    model = Described(inputs, layers.Dense(1)(wide(inputs)))
    model.label, model.prepare, model.encoder = "wide", lambda x: x / 255, wide
    options = {"device": "cpu", "passes": "low-rank", "reserve": 0, "validate": False}
    with pytest.warns(shrink.ShrinkWarning) as caught:
        small, other = (shrink.rewrite(each, "2MB", **options) for each in (model, Built()))
    assert passes_of(small) == passes_of(other) == ["low-rank"]
    assert (small.describe(), small.prepare(255)) == ("wide", 1) and not hasattr(small, "encoder")
    said = " ".join(str(warning.message) for warning in caught)
    assert "attribute 'encoder'" in said and "class Built" in said


@pytest.mark.parametrize(("name", "share"), [("recompute", 2), ("float16", 0.8)])
def test_a_layer_that_declines_cudnn_still_does_after_saving(name, share, tmp_path):
    stack = [*pitfalls.hidden(6), layers.LSTM(32, use_cudnn=False), layers.Dense(1)]
    small = shrunk(pitfalls.chain(*stack), share, passes=name, allow="approximate", validate=False)
    small.save(tmp_path / "small.keras")
    with keras_api.cudnn(True):
        loaded = shrink.load(tmp_path / "small.keras")
    (lstm,) = (layer for layer in loaded.layers if isinstance(layer, layers.LSTM))
    assert lstm.use_cudnn is False and lstm.supports_jit
