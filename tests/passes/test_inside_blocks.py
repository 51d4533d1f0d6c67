"""The model passes reach a layer inside a block as they reach it in a flat model."""

import types
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from shrink.estimator.step import estimate_step
from shrink.export.reference import run_in_keras
from shrink.export.source import source_of
from shrink.internals import keras_api
from shrink.ir.assemble import assemble
from shrink.options import Options
from shrink.passes.early_pool import EarlyPool
from shrink.passes.float16 import Float16
from shrink.passes.int8 import Int8
from shrink.passes.low_rank import LowRank
from shrink.quality.gate import judge
from shrink.read.frontend import read_job
from shrink.runtime.model import plan_of
from tests.passes.blocks import LENGTH, WORDS, classifier, network
from tests.quality.support import applied, error, noise, reloaded

IDS = np.random.default_rng(0).integers(WORDS, size=(8, LENGTH), dtype="int32")
PASSES = {"float16": (Float16(), 0), "int8": (Int8(), 0), "low-rank": (LowRank(), -4)}


def task(model, x=IDS, rows=8):
    options = Options(batch_size=rows, data=x, loss="mse", device="gpu", jit_compile=False)
    return read_job(model, options).workload


def rewrite(name, style):
    model = network(style)
    model.trainable = name != "int8"
    model.weights[-1].trainable = True
    before = task(model, rows=512)
    return model, before, applied(PASSES[name][0], before, PASSES[name][1])


def share_left(before, after):
    return estimate_step(after).peak_bytes / estimate_step(before).peak_bytes


def flat_result(name):
    _, before, after = rewrite(name, "flat")
    return after.model(IDS), after.model.count_params(), share_left(before, after)


@pytest.mark.parametrize(
    ("name", "style"), [("float16", "subclass"), ("int8", "subclass"), ("low-rank", "blocks")]
)
def test_the_result_is_the_flat_one_and_survives_saving_and_stripping(name, style, tmp_path):
    model, before, after = rewrite(name, style)
    small, (expected, count, share) = assemble(after), flat_result(name)
    assert isinstance(small, type(model)) and small.count_params() == count
    assert error(small(IDS), expected) < 1e-5 < error(small(IDS), model(IDS))
    assert share_left(before, after) < share + 0.05
    np.testing.assert_array_equal(model(IDS), network(style)(IDS))

    loaded = reloaded(small, tmp_path)
    assert isinstance(loaded, type(model))
    np.testing.assert_array_equal(loaded(IDS), small(IDS))
    small.save_weights(file := tmp_path / "model.weights.h5")
    (network(style) if name == "float16" else loaded).load_weights(file)

    stock = shrink.strip(loaded)
    assert {part.compute_dtype for part in keras_api.all_layers(stock)} == {"float32"}
    assert (plan_of(stock) is None) == (name != "low-rank")
    expected = model(IDS) if name == "float16" else small(IDS)
    assert error(stock(IDS), expected) < 1e-5
    (exported,) = run_in_keras(source_of(small, Options()).signature, [[IDS]])[0]
    assert error(exported, expected) < 1e-5


def test_early_pooling_goes_through_blocks_as_through_the_flat_model(tmp_path):
    images, results = noise(4, 16, 16, 3), []
    for style in ("flat", "subclass"):
        before = replace(task(classifier(style), images), data=None)
        rewrites = EarlyPool().propose(before).rewrites
        wanted = {"depth": 0, "factor": 2, "moved": True}
        (chosen,) = (each for each in rewrites if each.settings.items() >= wanted.items())
        results.append(assemble(applied(EarlyPool(), before, chosen)))
    flat, small = results
    assert error(small(images), flat(images)) < 1e-5 < error(small(images), before.model(images))
    np.testing.assert_array_equal(reloaded(small, tmp_path)(images), small(images))


class Prying(keras.Layer):
    """Besides calling its first layer, it does `more` with it."""

    def __init__(self, more):
        super().__init__(name="block")
        self.first, self.second, self.more = layers.Dense(96), layers.Dense(96), more
        self.hidden = types.SimpleNamespace(layer=self.first)

    def call(self, x, training=None):
        return self.second(self.more(self, self.first(x), training))


PRYING = {
    "kernel": lambda block, x, _: x @ block.first.kernel,
    "weights in inference": lambda block, x, training: (
        x if training else x * tf.reduce_max(block.first.weights[0])
    ),
    "class": lambda block, x, _: 2 * x if type(block.first) is layers.Dense else x,
    "other reference": lambda block, x, _: block.hidden.layer(x),
}


@pytest.mark.parametrize("how", PRYING)
def test_a_layer_stays_if_its_block_does_more_than_call_it(how):
    model = keras.Sequential([keras.Input((96,)), Prying(PRYING[how])])
    (first, *_) = LowRank().propose(task(model, noise(8, 96))).rewrites
    assert first.layers == ("block/second",)
    assert ("'block/first' cannot be replaced" in first.summary) == (
        how in ("class", "other reference")
    )


def test_a_block_that_cannot_be_opened_is_named():
    def branch(block, x, _):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: block.first(x), lambda: x)

    model = keras.Sequential([keras.Input((96,)), Prying(branch)])
    with pytest.raises(shrink.BudgetError, match="The block 'block' stays whole"):
        shrink.rewrite(model, 1, batch_size=8, passes="low-rank", device="cpu")


class OwnStep(keras.Model):
    def __init__(self, penalty=lambda model: 0.0):
        super().__init__()
        self.encoder, self.decoder, self.penalty = layers.Dense(96), layers.Dense(96), penalty

    def call(self, x):
        return self.decoder(self.encoder(x))

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.decoder(self.encoder(x)) - y) ** 2) + self.penalty(self)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"error": loss}


def stepping(model):
    x = noise(40, 96)
    y = model(x).numpy() + 0.1 * noise(40, 96, seed=1)
    model.encoder.bias.assign(np.full(96, 0.001))  # as if it were trained
    model.compile("adam", "mse")
    return read_job(model, Options(batch_size=8, data=(x, y), device="cpu")).workload, x, y


def test_an_own_step_trains_the_new_layers_and_the_gate_judges_its_call():
    before, x, y = stepping(model := OwnStep())
    expected, after = model(x), applied(LowRank(), before, -1)
    verdict = judge(before, after, assemble, train=None, held_out=before.data, max_quality_loss=0.1)
    assert verdict.metric == "loss" and not verdict.passed
    small = assemble(after)
    old = small.get_weights()
    small.fit(x, y, verbose=0)
    assert isinstance(small, OwnStep) and small.count_params() < model.count_params() / 4
    assert not any(map(np.array_equal, old, small.get_weights()))
    np.testing.assert_array_equal(model(x), expected)


def test_a_layer_stays_if_an_own_step_reads_its_weights():
    before, *_ = stepping(OwnStep(lambda model: tf.reduce_sum(model.encoder.weights[0] ** 2)))
    (first, *_) = LowRank().propose(before).rewrites
    assert first.layers == ("decoder",) and "own step uses its weights" in first.summary
