"""A class that only overrides `compile` keeps Keras's step, and so gets every pass."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import shrink
from shrink.runtime.model import plan_of
from tests import pitfalls
from tests.pitfalls import batch_for, shrunk


@keras.saving.register_keras_serializable("tests")
class Opinionated(keras.Model):
    """Its `compile` changes its arguments, so that calling it on its own results would show."""

    def compile(self, rate=0.01, loss="mse", *, weight=1.0, style="plain", **kwargs):
        optimizer = keras.optimizers.Adam(rate / 2)
        super().compile(optimizer, loss, 3 * weight, **{"metrics": ["mae"], **kwargs})
        self.style = style


class ByName(keras.Model):
    def compile(self, loss="mse"):
        keras.Model.compile(self, "sgd", loss)


def make(cls=Opinionated, **settings):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((pitfalls.STEPS, 8))
    model = cls(inputs, keras.Sequential([*pitfalls.hidden(4), layers.Dense(1)])(inputs))
    model.compile(**settings)
    return model


def assert_trains_alike(model, plain):
    runs = (m.fit(*batch_for(plain), epochs=3, shuffle=False, verbose=0) for m in (plain, model))
    expected, found = (run.history for run in runs)
    assert found.keys() == expected.keys()
    np.testing.assert_allclose(list(found.values()), list(expected.values()), rtol=1e-3)


def test_it_gets_micro_batches_and_keeps_its_settings(tmp_path):
    settings = {"rate": 0.004, "weight": 2.0, "style": keras.initializers.Constant(4)}
    model = make(**settings)
    optimizer, small = model.optimizer, shrunk(model, 0.3)
    assert plan_of(small).schedule.micro_rows
    assert model.optimizer is optimizer and not optimizer.built and small.style is model.style
    small.save(tmp_path / "small.keras")
    model.save(tmp_path / "plain.keras")
    loaded = [load(tmp_path / "small.keras") for load in (shrink.load, keras.saving.load_model)]
    assert [each.style.value for each in loaded] == [4, 4]
    for each in (small, *loaded, shrink.load(tmp_path / "plain.keras")):
        assert_trains_alike(each, make(**settings))
    plain = make(loss="mae")
    small.set_weights(plain.get_weights())
    small.compile(loss="mae", style="bold")
    assert (small.style, model.style.value) == ("bold", 4)
    assert_trains_alike(small, plain)


def test_it_gets_a_chunked_head():
    def tagger():
        keras.utils.set_random_seed(0)
        inputs = keras.Input((pitfalls.STEPS, 8))
        model = Opinionated(inputs, layers.Dense(500, "softmax")(inputs))
        model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    small = shrunk(tagger(), 0.5, passes="chunk")
    assert plan_of(small).schedule.head_rows


def test_loading_says_what_it_could_not_restore(tmp_path):
    shrunk(make(style=lambda: 1), 0.3, validate=False).save(tmp_path / "small.keras")
    with pytest.warns(shrink.ShrinkWarning, match="style"):
        assert shrink.load(tmp_path / "small.keras").compiled


def test_a_compile_that_calls_keras_by_name_still_has_its_loss_analyzed():
    def centered(y, predicted):
        return ops.mean((predicted - ops.mean(predicted) - y) ** 2, axis=-1)

    small, plain = shrunk(make(ByName), 0.3, validate=False), make(ByName, loss=centered)
    small.fit(*batch_for(plain), verbose=0)
    small.set_weights(plain.get_weights())
    small.compile(centered)
    assert_trains_alike(small, plain)
