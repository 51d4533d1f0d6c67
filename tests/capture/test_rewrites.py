"""`rewrite` saves as much on blocks, subclasses, own steps and own loops as on flat models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import shrink
from shrink.runtime.model import plan_of
from tests.helpers import assert_same_step, peak_of, training_peak

pytestmark = pytest.mark.filterwarnings("error::shrink.ShrinkWarning")
NUMBERS = np.random.default_rng(0)
X = NUMBERS.normal(size=(16, 256, 8)).astype("float32")
OPTIONS = {"allow": "exact", "reserve": 0, "device": "cpu", "verbose": False, "validate": False}


def rewrite(model, batch, share=0.5, **options):
    given = {"batch_size": len(keras.tree.flatten(batch)[0]), "data": batch}
    peak = shrink.estimate(model, device="cpu", **given).peak_bytes
    return shrink.rewrite(model, int(share * peak), **given, **OPTIONS | options)


def passes_of(model):
    return {each["name"] for each in shrink.report(model).to_dict()["passes"]}


def tower(outputs, *more):
    hidden = (layers.Dense(128, "tanh") for _ in range(3))
    return keras.Sequential([keras.Input(X.shape[1:]), *hidden, *more, layers.Dense(outputs)])


@keras.saving.register_keras_serializable("capture")
class Encoder(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.attend, self.norm = layers.MultiHeadAttention(4, 2), layers.LayerNormalization()

    def call(self, h):
        return self.norm(h + self.attend(query=h, value=h))


@keras.saving.register_keras_serializable("capture")
class Tagger(keras.Model):
    def __init__(self, blocks=2, classes=8, **options):
        super().__init__(**options)
        self.blocks, self.head = (
            [Encoder() for _ in range(blocks)],
            layers.Dense(classes, "softmax"),
        )

    def call(self, h):
        for block in self.blocks:
            h = block(tf.reshape(h, (tf.shape(h)[0], -1, 8)))
        return self.head(h)


def tagger(**options):
    model = Tagger(**options)
    model(X[:1])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


LABELS = NUMBERS.integers(8, size=X.shape[:2], dtype="int32")


def test_attention_in_a_block_of_a_subclass_is_chunked_and_stays_so_in_a_file(tmp_path):
    model, batch = tagger(), (X[:1], LABELS[:1])
    small = rewrite(model, batch, passes="chunk")
    assert "blocks.0/attend" in shrink.report(small).to_dict()["passes"][0]["layers"]
    assert isinstance(small, Tagger) and small.blocks[0] is model.blocks[0]
    small.save(tmp_path / "small.keras")
    loaded = shrink.load(tmp_path / "small.keras")
    assert training_peak(loaded, batch) < 0.6 * training_peak(model, batch)
    assert_same_step(model, small, batch, loss=model.loss)


@pytest.mark.parametrize(
    ("name", "rows", "share", "classes"), [("chunk", 16, 0.5, 2048), ("lean-update", 1, 0.8, 2**15)]
)
def test_the_head_of_a_subclass_is_reached(name, rows, share, classes):
    model = tagger(blocks=0, classes=classes)
    model.compile("adam", model.loss)
    batch = (X[:rows, :rows], LABELS[:rows, :rows])
    small = rewrite(model, batch, share, passes=name)
    assert passes_of(small) == {name}
    assert training_peak(small, batch) < 0.9 * training_peak(model, batch)
    assert_same_step(model, small, batch, loss=model.loss)


def test_the_report_names_a_block_that_stays_whole():
    class Keeping(Encoder):
        def call(self, h):
            self.last = super().call(h)
            return self.last

    model = keras.Sequential([keras.Input(X.shape[1:]), Encoder(), Keeping(name="keeping")])
    model.compile("sgd", "mse")
    notes = shrink.report(rewrite(model, (X[:1], X[:1]), 0.9, passes="chunk")).to_dict()["notes"]
    assert "The block 'keeping' stays whole: it leaves a tensor in its attribute 'last'." in notes


class Adversarial(keras.Model):
    def __init__(self, penalty):
        super().__init__()
        self.generator, self.critic = tower(8, layers.BatchNormalization()), tower(1)
        self.penalty = penalty

    def compile(self, *optimizers):
        super().compile()
        self.updaters = optimizers

    def train_step(self, real):
        with tf.GradientTape() as first, tf.GradientTape() as second:
            fake = self.generator(ops.flip(real, 1), training=True)
            verdict = ops.mean(self.critic(fake, training=True))
            losses = [-verdict, verdict - ops.mean(self.critic(real, training=True))]
            if self.penalty:
                with tf.GradientTape() as inner:
                    some = real[:2]
                    inner.watch(some)
                    scores = self.critic(some, training=True)
                losses[1] += ops.mean(inner.gradient(scores, some) ** 2)
        parts = zip(
            (first, second), losses, (self.generator, self.critic), self.updaters, strict=True
        )
        for tape, loss, part, optimizer in parts:
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"critic": losses[1]}


@pytest.mark.parametrize("penalty", [False, True])
def test_the_sub_models_of_an_own_step_share_one_budget(penalty):
    models = [Adversarial(penalty) for _ in range(2)]
    start = models[0].get_weights()
    for model in models:
        model.compile(keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.2, 0.5))
        model.set_weights(start)
    plain, small = models[0], rewrite(models[1], X, passes="microbatch")
    calls = {call.path: call.plain for call in plan_of(small).schedule.calls}
    assert calls == {"generator": (), "critic": (2,) if penalty else ()}
    assert small.critic is models[1].critic and type(small.critic) is keras.Sequential
    steps = [tf.function(model.train_step) for model in (plain, small)]
    assert float(steps[1](X)["critic"]) == pytest.approx(float(steps[0](X)["critic"]), abs=1e-5)
    for found, expected, old in zip(small.get_weights(), plain.get_weights(), start, strict=True):
        np.testing.assert_allclose(found - old, expected - old, rtol=1e-2, atol=1e-6)
    assert peak_of(lambda: steps[1](X)) < 0.6 * peak_of(lambda: steps[0](X))


def test_planning_builds_no_optimizer_that_the_step_finds_elsewhere():
    optimizer = keras.optimizers.Adam()

    class Stepping(keras.Model):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = ops.mean(self.net(x) ** 2)
            optimizer.apply(tape.gradient(loss, self.net.weights), self.net.weights)
            return {"squares": loss}

    model = Stepping()
    model.net = tower(8)
    model.compile()
    small = rewrite(model, X, passes="microbatch")
    assert not optimizer.built
    first, last = small.fit(X, batch_size=16, epochs=2, verbose=0).history["squares"]
    assert last < first


@tf.function
def squares(net, x):
    return ops.mean(net(x, training=True) ** 2)


class Helped(keras.Model):
    def __init__(self):
        super().__init__()
        self.net, self.other = tower(8), keras.Sequential([keras.Input((1, 8)), layers.Dense(1)])

    @tf.function
    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = squares(self.net, x)
            for row in tf.range(2):
                loss += squares(self.other, x[:, row, None])
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"squares": loss}


def test_a_step_may_call_its_sub_models_in_a_tf_function_and_in_a_loop():
    model = Helped()
    model.compile(keras.optimizers.SGD(0.1))
    start, changed, peaks = model.get_weights(), [], []
    model.fit(X, verbose=0)  # which leaves plain traces in the functions' caches
    small = rewrite(model, X, passes="microbatch")
    assert "'other' stays whole: it is in a loop" in str(shrink.report(small).to_dict()["notes"])
    for each in (small, model):
        each.set_weights(start)
        step = tf.function(each.train_step)
        step(X)
        changed.append(each.get_weights())
        peaks.append(peak_of(lambda step=step: step(X)))
    for found, expected in zip(*changed, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert peaks[0] < 0.6 * peaks[1]


def gradients_in_a_loop(model):
    @tf.function
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = ops.mean(model(x, training=True) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    return gradients


def test_an_own_loop_keeps_the_savings_of_a_plan_for_it_and_else_is_warned():
    model = tower(8)
    model.compile("sgd", "mse")
    for_fit = rewrite(model, (X, X))
    for_fit.train_on_batch(X, X), for_fit(X)  # neither warns
    with pytest.warns(shrink.ShrinkWarning, match="own_loop=True"):
        gradients_in_a_loop(for_fit)(X)

    small = rewrite(model, (X, X), own_loop=True)
    theirs, ours = map(gradients_in_a_loop, (model, small))
    for found, expected in zip(ours(X), theirs(X), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert peak_of(lambda: ours(X)) < 0.6 * peak_of(lambda: theirs(X))


def test_an_own_loop_is_told_when_it_must_use_the_new_optimizer():
    model = keras.Sequential([keras.Input((512,)), layers.Dense(2048), layers.Dense(512)])
    model.compile("adam", "mse")
    batch, options = (X.reshape(-1, 512)[:1],) * 2, {"allow": "approximate", "own_loop": True}
    with pytest.warns(shrink.ShrinkWarning, match="train with the result's `optimizer`"):
        rewrite(model, batch, 0.9, passes="optimizer-state", **options)


def test_other_derivatives_in_an_own_loop_are_right_or_refused():
    def penalty_gradient(model):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x := tf.constant(X))
                y = model(x, training=True)
            penalty = ops.mean(inner.gradient(y, x) ** 2)
        return outer.gradient(penalty, model.weights[0])

    model = tower(8, *(layers.Dense(128, "tanh") for _ in range(5)))
    model.compile("sgd", "mse")
    small = rewrite(model, (X, X), 0.8, own_loop=True, passes="recompute")
    np.testing.assert_allclose(penalty_gradient(small), penalty_gradient(model), atol=1e-6)
    x = tf.constant(X)
    with tf.autodiff.ForwardAccumulator(x, x) as forward, pytest.warns(match="ForwardAccumulator"):
        outputs = [each(x, training=True) for each in (small, model)]
    np.testing.assert_allclose(*forward.jvp(outputs), atol=1e-6)
    with pytest.raises(shrink.ShrinkError, match="gradient of a gradient"):
        penalty_gradient(rewrite(model, (X, X), own_loop=True, passes="microbatch"))
