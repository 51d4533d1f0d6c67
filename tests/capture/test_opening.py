"""Custom blocks and subclasses are opened by a trace, and compute what they did."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from shrink.runtime.analysis.graph import CallGraph, Graph
from shrink.runtime.capture.opening import open_blocks, signature_of
from shrink.runtime.model import with_plan
from shrink.runtime.plan import Block, Call, Plan, Schedule
from shrink.runtime.scheduling.executor import Executor
from shrink.runtime.scheduling.planned_calls import align
from shrink.runtime.scheduling.split import may_split
from tests.capture.styles import CLOSED, OPENED, RANDOM, STEPS, WIDTH, Written
from tests.helpers import assert_same_step

pytestmark = pytest.mark.filterwarnings("error::shrink.ShrinkWarning", "ignore:Gradients do not")
NUMBERS = np.random.default_rng(0)
X, Y = NUMBERS.normal(size=(2, 6, STEPS, WIDTH)).astype("float32")


class Outer(keras.Model):
    def __init__(self, style, first=None):
        super().__init__()
        self.first, self.block = first or layers.Dense(WIDTH), Written(style)

    def call(self, x, training=None):
        return self.block(self.first(x), training=training) * 2


def subclassed(style, x=X):
    model = Outer(style)
    model(x)
    return model


def opened(model, x=X):
    spec = tf.TensorSpec(x.shape, x.dtype)
    whole = CallGraph(model, ((spec,), {}), True) if isinstance(model, Outer) else Graph(model)
    return open_blocks(whole, signature_of([spec]), True)


def in_blocks(model, kind, x=X, **schedule):
    """With each longest run of nodes that may be one as a block."""
    graph = opened(model, x).graph
    executor = Executor(graph, Plan())

    def is_legal(index):
        traits = executor.traits(node := graph.nodes[index])
        return traits.replayable if kind == "recompute" else may_split(node, traits, True)

    runs = itertools.groupby(range(len(graph.nodes)), is_legal)
    runs = [list(run) for legal, run in runs if legal]
    rows = {"rows": 4} if kind == "split" else {}
    blocks = tuple(Block(kind, run[0], run[-1] + 1, **rows) for run in runs)
    assert blocks
    calls = (Call("", tuple(node.name for node in graph.nodes)),)
    return with_plan(model, Plan(Schedule(blocks, calls=calls, **schedule)))


def test_a_tensordot_is_opened_for_any_number_of_rows():
    graph, _ = opened(subclassed(lambda b, x, _: tf.tensordot(x, b.gain, 1)))
    assert graph.tensors[graph.outputs[0]].shape == (None, STEPS, WIDTH)


@pytest.mark.parametrize("name", [*OPENED, *RANDOM])
def test_an_opened_block_takes_the_same_step(name):
    model = subclassed({**OPENED, **RANDOM}[name])
    graph, refusals = opened(model)
    assert not refusals
    assert {"first", "block/dense.0", "block/dense.2"} <= {node.name for node in graph.nodes}
    small = in_blocks(model, "recompute" if name in RANDOM else "split")
    assert_same_step(model, small, (X, Y))
    if name not in RANDOM:  # eagerly, in the other mode, and on other rows
        np.testing.assert_allclose(small(X[:5]), model(X[:5]), atol=1e-5)


@pytest.mark.parametrize("name", CLOSED)
def test_a_block_that_is_no_program_stays_whole_and_says_why(name):
    style, reason = CLOSED[name]
    graph, (refusal,) = opened(subclassed(style))
    assert [node.name for node in graph.nodes] == ["first", "block", "mul"]
    assert refusal.startswith("The block 'block' stays whole") and reason in refusal


def test_a_size_from_the_top_of_a_call_ties_no_nodes_together():
    graph = opened(subclassed(OPENED["raw attention"])).graph
    executor = Executor(graph, Plan())
    assert len(graph.nodes) > 6 and all(executor.traits(node).independent for node in graph.nodes)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_operations_run_again_in_every_mode(mode):
    model = subclassed(lambda *given: OPENED["raw attention"](*given) + OPENED["skips"](*given))
    assert_same_step(model, in_blocks(model, "recompute"), (X, Y), mode=mode)


@pytest.mark.parametrize("name", ["stock attention", "skips"])
def test_masks_and_logits_reach_the_layers_and_the_loss(name):
    class Head(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.supports_masking = layers.Dense(3), True

        def call(self, x):
            return keras.activations.softmax(300 * self.dense(x))  # saturated

    ids = keras.Input((STEPS,), dtype="int32")
    h = Written(OPENED[name])(layers.Embedding(9, WIDTH, mask_zero=True)(ids))
    model = keras.Model(ids, Head()(Written(OPENED[name])(h)))
    x = NUMBERS.integers(1, 9, (6, STEPS), dtype="int32")
    x[::2, 5:] = 0
    assert not opened(model, x).refusals
    small, loss = in_blocks(model, "recompute", x), "sparse_categorical_crossentropy"
    assert_same_step(model, small, (x, x % 3), loss=loss, tolerance=1e-3)


def test_mixed_precision_casts_are_kept():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = subclassed(OPENED["own weight"])
    finally:
        keras.config.set_dtype_policy("float32")
    np.testing.assert_array_equal(in_blocks(model, "recompute")(X), model(X))


def test_each_run_of_a_random_operation_draws_anew():
    keras.utils.set_random_seed(0)  # which fixes each operation's seed
    model = subclassed(lambda b, x, _: b.dense[1](x + tf.random.normal(tf.shape(x))))
    small = in_blocks(model, "recompute")
    first, second = tf.function(lambda: (small(X), small(X)))()
    assert np.abs(first - second).max() > 0.1


def test_a_changed_attribute_is_seen_by_the_next_call(monkeypatch):
    monkeypatch.setattr(Written, "heat", 1, raising=False)
    model = subclassed(lambda b, x, _: b.dense[1](x) * b.calls + b.heat)
    small = in_blocks(model, "recompute")
    for model.block.calls, Written.heat in ((1, 1), (3, 1), (3, 2)):
        np.testing.assert_allclose(small(X), model(X), atol=1e-6)


def test_a_call_that_runs_other_layers_than_planned_warns_and_stays_right():
    def growing(b, x, _):
        for _ in range(b.calls):
            x = b.dense[1](x)
        return x

    model = subclassed(growing)
    small, model.block.calls = in_blocks(model, "split"), 3
    with pytest.warns(shrink.ShrinkWarning, match="other layers than planned"):
        assert_same_step(model, small, (X, Y))


def test_planned_cuts_are_found_among_other_nodes():
    planned = ["a_3", "b/drop", "b/mul", "c_4"]
    assert align(planned, ["a_7", "b/drop", "b/mul", "c_8"]) == ([0, 1, 2, 3, 4], True)
    assert align(planned, ["a", "b/mul", "c"]) == ([0, 1, 1, 2, 3], True)
    assert not align(planned, ["a", "b", "c"])[1]
