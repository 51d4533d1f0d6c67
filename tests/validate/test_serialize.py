"""Models reach a worker by their state, whether or not a config can rebuild them."""

import dataclasses
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import shrink
from shrink.internals import keras_api, keras_pickle
from shrink.options import Options
from shrink.read.frontend import read_job
from shrink.runtime.model import with_plan
from shrink.runtime.plan import Plan, Schedule
from shrink.validate import trials
from shrink.validate.serialize import NotSerializable, SerializedWorkload

ROWS = np.random.default_rng(0).random((8, 6), dtype=np.float32)
SET_AT_RUN_TIME = None


def gan(rate=0.01):
    class Adversarial(keras.Model):  # no worker can import it, as in a notebook
        def __init__(self, width):
            super().__init__()
            self.parts = {
                "generator": keras.Sequential([keras.Input((2,)), layers.Dense(width)]),
                "critic": keras.Sequential([keras.Input((width,)), layers.Dense(1)]),
            }
            self.seed, self.gap = keras.random.SeedGenerator(1), keras.metrics.Mean()

        def compile(self, optimizers):
            super().compile()
            self.optimizers = optimizers

        @tf.function
        def judge(self, rows):
            return ops.mean(self.parts["critic"](rows))

        def train_step(self, rows):
            noise = keras.random.normal((ops.shape(rows)[0], 2), seed=self.seed)
            for sign, name in ((1, "critic"), (-1, "generator")):
                weights = self.parts[name].trainable_weights
                with tf.GradientTape() as tape:
                    self.last = self.judge(self.parts["generator"](noise)) - self.judge(rows)
                    loss = sign * self.last
                self.optimizers[name].apply(tape.gradient(loss, weights), weights)
            self.gap.update_state(self.last)
            return {"loss": 0.0, "gap": self.gap.result()}

    model = Adversarial(6)
    model.compile({name: keras.optimizers.Adam(rate) for name in model.parts})
    return model


def workload_of(model, data=ROWS):
    return read_job(model, Options(batch_size=8, data=data, device="cpu")).workload


def checked(model, data):
    small = shrink.rewrite(model, "1GB", batch_size=8, data=data, device="cpu")
    return shrink.report(small).to_dict()["validation"]


@pytest.fixture
def copy(tmp_path):
    return lambda root: keras_pickle.loads(keras_pickle.dumps(root, tmp_path / "values"))


def test_a_gan_from_a_notebook_is_validated_under_the_cap():
    model = gan()
    model.fit(ROWS, verbose=0)
    before = [v.numpy() for v in (*model.variables, *model.optimizers["critic"].variables)]
    found = checked(model, ROWS)
    assert found["measured_peak_bytes"] and "this process" not in " ".join(found["notes"])
    after = [v.numpy() for v in (*model.variables, *model.optimizers["critic"].variables)]
    assert all(map(np.array_equal, before, after))


def test_the_copy_takes_the_same_step_and_leaves_the_data_behind(tmp_path):
    model = gan()
    workload = workload_of(model, np.tile(ROWS, (100, 1)))
    opened = SerializedWorkload(workload, tmp_path / "values").open()
    assert opened.subject is opened.own_step is not model
    assert [len(column.array) for column in keras.tree.flatten(opened.step_data)] == [1]
    models = (model, opened.subject)
    first, second = ([layer.name for layer in keras_api.all_layers(each)] for each in models)
    assert first == second
    for each in models:
        each.fit(ROWS, shuffle=False, verbose=0)
    for mine, theirs in zip(*(each.variables for each in models), strict=True):
        assert mine.path == theirs.path and not keras_api.same_storage(mine, theirs)
        np.testing.assert_array_equal(mine.numpy(), theirs.numpy())


def test_a_step_of_ones_own_learns_if_its_weights_move():
    assert trials.learning(workload_of(gan()), Schedule(), ROWS).learns
    assert not trials.learning(workload_of(gan(rate=0.0)), Schedule(), ROWS).learns


def test_a_deep_graph_travels_without_the_models_that_share_its_layers(copy, tmp_path):
    shared, other = layers.Dense(6), layers.Dense(10_000)
    other(shared(layers.Dense(6)(layers.Dense(10_000)(keras.Input((6,))))))
    inputs = keras.Input((6,))
    h = shared(inputs)
    for _ in range(150):
        h = layers.Identity()(h)
    model = keras.Model(inputs, shared(h))
    opened = copy(model)
    assert (tmp_path / "values").stat().st_size < 10_000
    assert opened.get_config() == model.get_config()
    np.testing.assert_array_equal(opened(ROWS), model(ROWS))


def test_tables_locks_and_planned_models_travel(copy):
    inputs = keras.Input((1,), dtype="string")
    lookup = layers.StringLookup()
    lookup.adapt(["a", "b", "b"])
    lookup.lock = threading.Lock()
    head = keras.Sequential([keras.Input((1,)), layers.Embedding(3, 2, dtype="bfloat16")])
    model = keras.Model(inputs, with_plan(head, Plan())(lookup(inputs)))
    words = tf.constant([["a"], ["b"], ["c"]])
    np.testing.assert_array_equal(copy(model)(words), model(words))


def test_what_cannot_be_pickled_is_refused(tmp_path):
    workload = dataclasses.replace(workload_of(gan()), compile_arguments={"loss": (n for n in "a")})
    with pytest.raises(NotSerializable, match="generator"):
        SerializedWorkload(workload, tmp_path / "values")


class Scaled(keras.Model):
    def train_step(self, data):
        return super().train_step((data[0] * SET_AT_RUN_TIME, data[1]))


def test_a_step_that_cannot_run_in_a_worker_is_checked_here(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "SET_AT_RUN_TIME", 2.0)
    inputs = keras.Input((6,))
    model = Scaled(inputs, layers.Dense(6)(inputs))
    model.compile("sgd", "mse")
    notes = " ".join(checked(model, (ROWS, ROWS))["notes"])
    assert "ran in this process" in notes and "a worker cannot run the model" in notes
