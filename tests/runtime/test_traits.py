import keras
import pytest
import tensorflow as tf
from keras import layers, ops

from shrink.runtime.analysis.graph import Graph
from shrink.runtime.analysis.tracing import Trace, prove
from shrink.runtime.analysis.traits import traits_of
from tests.differential import custom

FUNCTIONS = {
    "pointwise": (lambda x: tf.tanh(x) * 2, "each"),
    "softmax within a row": (tf.nn.softmax, "each"),
    "a total": (tf.reduce_sum, "sum"),
    "a mean": (lambda x: tf.reduce_mean(x**2), "mean"),
    "a mean spelled out": (lambda x: tf.reduce_sum(x) / tf.cast(tf.shape(x)[0], x.dtype), "mean"),
    "reshaped by its rows": (lambda x: tf.reshape(x, (tf.shape(x)[0], 2, 2)), "each"),
    "centred": (lambda x: x - tf.reduce_mean(x, axis=0), "coupled"),
    "a ratio of totals": (lambda x: tf.reduce_sum(x) / tf.reduce_sum(x**2), "coupled"),
    "all pairs": (lambda x: tf.reduce_sum(x @ tf.transpose(x), axis=1), "coupled"),
    "reversed": (lambda x: x[::-1], "coupled"),
    "rolled": (lambda x: tf.roll(x, 1, 0), "coupled"),
    "a running total": (tf.cumsum, "coupled"),
    "softmax over the rows": (lambda x: tf.nn.softmax(x, axis=0), "coupled"),
    "the first row": (lambda x: x + x[:1], "coupled"),
    "by position": (lambda x: x * tf.range(x.shape[0], dtype=x.dtype)[:, None], "coupled"),
    "one draw for all": (lambda x: x + tf.random.normal((1, 4)), "coupled"),
    "shuffled": (tf.random.shuffle, "coupled"),
    "orthogonalised": (lambda x: tf.linalg.qr(x)[0], "coupled"),
    "a band": (lambda x: tf.linalg.band_part(x, 1, 1), "coupled"),
    "sorted": (lambda x: tf.sort(x, 0), "coupled"),
    "in Python": (lambda x: tf.numpy_function(abs, [x], x.dtype, stateful=False), "coupled"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rows_count_as_independent_only_where_that_is_proved(name):
    function, expected = FUNCTIONS[name]
    proof = prove(lambda rows: Trace(lambda x: [function(x)], tf.TensorSpec((rows, 4))), None)
    (found,) = proof.results
    assert (found.adds_up_as or found.kind) == expected


def traits(layer, shape=(4,), **options):
    graph = Graph(keras.Sequential([keras.Input(shape), layer]))
    return traits_of(graph.nodes[0], graph, **options)


@pytest.mark.parametrize("name", custom.ROW_WISE)
def test_a_custom_layer_that_treats_each_row_alone_is_proved_to(name):
    assert traits(custom.Apply(custom.ROW_WISE[name]), (24, 8)).why_coupled == ""


@pytest.mark.parametrize("name", custom.COUPLING)
def test_a_custom_layer_that_mixes_rows_is_declined(name):
    assert traits(custom.Apply(custom.COUPLING[name]), (24, 8)).why_coupled


def test_code_that_turns_at_the_real_batch_size_is_declined():
    layer = custom.Apply(lambda x: x - ops.mean(x, 0) if (x.shape[0] or 0) > 20 else x)
    assert traits(layer, length=16).independent and not traits(layer, length=64).independent


def picky(x):
    if x.shape[0] not in (None, 8):
        raise RuntimeError("eight rows, please")
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (picky, "eight rows, please"),
        (lambda x: tf.linalg.qr(x)[0], "Qr moves data"),
        (custom.COUPLING["clipped gradient"], "custom gradient"),
    ],
)
def test_a_refusal_gives_its_real_reason(function, reason):
    assert reason in traits(custom.Apply(function)).why_coupled


def test_a_stock_class_name_earns_no_trust():
    call = {"call": lambda self, x: x - ops.mean(x, 0), "__module__": "keras.src.layers"}
    assert not traits(type("Dropout", (layers.Dropout,), call)(0.5)).independent
    assert not traits(layers.Dense(4, lambda x: ops.softmax(x, axis=0))).independent


def test_a_layer_is_seen_to_use_a_weight_that_is_not_its_own():
    (dense := layers.Dense(4)).build((None, 4))
    assert [id(variable) for variable in traits(custom.tied_to(dense)).variables] == [
        id(dense.kernel)
    ]
    raw = tf.Variable(1.0, name="gain")
    assert "gain" in traits(custom.Apply(lambda x: x * raw)).why_not_replayable


class Counting(keras.Layer):
    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1)
        return x


class Penalised(keras.Layer):
    def call(self, x):
        self.add_loss(ops.mean(x**2))
        return x


def test_a_recurrent_layer_with_an_activation_of_its_own_is_traced_through_its_loop():
    layer = layers.LSTM(2, recurrent_activation=lambda x: ops.clip(x, 0, 1))
    assert traits(layer, (5, 4)).independent


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: layers.Dropout(0.5), {"independent": True, "replayable": True, "random": True}),
        (lambda: layers.Dropout(0.5, noise_shape=(1, 4)), {"independent": False}),
        (layers.BatchNormalization, {"independent": False, "normalizes": True}),
        (lambda: layers.BatchNormalization(trainable=False), {"independent": True}),
        (lambda: layers.Softmax(axis=0), {"independent": False}),
        (lambda: layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))), {"replayable": False}),
        (Counting, {"independent": False, "replayable": True}),
        (Penalised, {"independent": True, "auxiliary_loss": "mean"}),
    ],
)
def test_a_layer_shows_what_may_be_done_with_it(make, expected):
    found = traits(make())
    assert {name: getattr(found, name) for name in expected} == expected
