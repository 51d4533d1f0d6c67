from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from shrink.ir import reach
from shrink.ir.strip import strip
from shrink.options import Options
from shrink.passes import float16
from shrink.passes.float16 import Float16
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.pass_manager import PassManager
from shrink.planner.policy import TierPolicy
from tests.quality.support import applied, error, noise, reloaded, workload


def halved(model):
    named = reach.outer_layers(model)
    return {name for layer, name in named.items() if layer.compute_dtype == "float16"}


def test_hidden_layers_compute_in_16_bits_over_the_same_weights(tmp_path):
    block = [layers.Conv2D(4, 3, name="conv"), layers.BatchNormalization(name="norm")]
    model = keras.Sequential([
        keras.Input((6, 6, 1)),
        layers.Rescaling(0.5),
        layers.Conv2D(2, 1, name="first"),
        keras.Sequential(block, name="base"),
        layers.Flatten(name="flat"),
        layers.Dense(3, "softmax"),
    ])  # fmt: skip
    after, x = applied(Float16(), workload(model)), noise(4, 6, 6, 1)
    small = after.model
    assert after.loss_scaling
    assert halved(small) == {"first", "base/conv", "base/norm", "flat"} and not halved(model)
    assert [id(w.value) for w in small.weights] == [id(w.value) for w in model.weights]
    assert small(x).dtype == "float32" and 0 < error(small(x), model(x)) < 0.01
    assert halved(reloaded(small, tmp_path)) == halved(small)
    assert not halved(strip(small))
    np.testing.assert_array_equal(strip(small)(x), model(x))


def test_a_confidently_wrong_sample_still_has_a_gradient():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dense(2, "softmax")])
    model.set_weights([np.eye(2), np.zeros(2), np.eye(2), np.zeros(2)])
    small = applied(Float16(), workload(model)).model
    with tf.GradientTape() as tape:
        loss = keras.losses.sparse_categorical_crossentropy(
            np.array([1]), small(np.array([[60.0, 0]]))
        )
    assert float(loss[0]) == 60
    assert np.abs(tape.gradient(loss, small.weights[0])).max() == 60


def test_indices_softmax_and_sums_stay_float32():
    ids = keras.Input((2, 2))
    h = layers.Embedding(5000, 4)(layers.Flatten()(ids))
    h = layers.Bidirectional(layers.LSTM(4, return_sequences=True), name="both_ways")(h)
    h = layers.Dense(4, "softmax")(layers.Dense(4, name="added")(h) + 1)
    model = keras.Model(ids, layers.Dense(1)(keras.ops.sum(layers.Dense(4)(h), axis=1)))
    small, x = applied(Float16(), workload(model)).model, np.full((1, 2, 2), 4097.0)
    assert halved(small) == {"both_ways", "added"}
    assert small.get_layer("both_ways").backward_layer.cell.compute_dtype == "float16"
    assert error(small(x), model(x)) < 0.01


class Scaled(keras.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor


class Forgetful(Scaled):
    def get_config(self):
        return {"name": self.name}


class Strict(keras.Layer):
    def call(self, x):
        return x * tf.constant(2.0)


class Normalising(keras.Layer):
    def call(self, x):
        return tf.square(1000 * x) / tf.reduce_sum(tf.square(1000 * x))


def test_a_custom_layer_is_converted_only_if_its_clone_is_faithful_and_runs():
    custom = [Scaled(3.0, name="scaled"), Forgetful(3.0), Strict(), Normalising()]
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4, name="first"), *custom])
    model.add(layers.Dense(1))
    assert halved(applied(Float16(), workload(model)).model) == {"first", "scaled"}


def test_layers_that_overflow_on_the_data_stay_float32_and_the_report_says_so():
    hidden = [layers.Dense(4, name="raw"), layers.LayerNormalization(name="norm")]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(4, name="safe")])
    model.add(layers.Dense(1))
    x = noise(16, 4) * 1e6
    before = workload(model, data=x)
    rewrite = Float16().propose(before).rewrites[0]
    after = applied(Float16(), before, rewrite)
    assert error(after.model(x), model(x)) < 0.01
    actual = Float16().describe(before, after, rewrite)
    assert actual.layers == ("safe",) and "overflow: raw, norm" in actual.summary


def test_bfloat16_is_not_offered_without_a_card_and_needs_no_loss_scaling():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Dense(1)])
    (rewrite,) = Float16().propose(workload(model)).rewrites
    after = applied(Float16(), workload(model), Float16()._rewrite(rewrite.layers, "bfloat16"))
    assert after.model.layers[0].compute_dtype == "bfloat16" and not after.loss_scaling


def test_on_a_card_with_bfloat16_float16_is_planned_until_it_is_refused(monkeypatch):
    monkeypatch.setattr(float16, "_has_bfloat16", lambda workload: True)
    hidden = [layers.Dense(64, "tanh") for _ in range(4)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    task = replace(workload(model, batch_size=4096, jit_compile=False), device="gpu")
    task = replace(task, target_specs=(((1,), "float32"),))
    options = Options(passes="float16")
    manager = PassManager(task, options)
    costs = CostModel(manager, options, lambda message: None)
    for dtype in ("float16", "bfloat16"):
        (rewrite,) = TierPolicy(costs, costs.before.peak_bytes - 1, "approximate", 3).choose().stack
        assert rewrite.settings["dtype"] == dtype
        manager.rejected.append(rewrite)


def test_layers_that_add_a_loss_stay_float32():
    class Penalised(keras.Layer):
        def call(self, x):
            self.add_loss(keras.ops.sum(x))
            return x

    hidden = [
        layers.Dense(4, name="plain"),
        layers.Dense(4, activity_regularizer="l2"),
        Penalised(),
    ]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    assert halved(applied(Float16(), workload(model)).model) == {"plain"}
