"""Keras 3.13 writes masks into the graph, and a model saved there keeps them on a later Keras."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from shrink.runtime.analysis.graph import Graph
from shrink.runtime.model import plan_of, with_plan
from shrink.runtime.plan import Block, Plan, Schedule
from tests.helpers import assert_same_step, scheduled

WORDS = np.array([[1, 2, 3, 0, 0], [4, 3, 0, 0, 0]], "int32")
BATCH = (WORDS, np.ones((2, 5, 4), "float32"))


def attention():
    inputs = keras.Input((5, 4))
    outputs = layers.MultiHeadAttention(2, 2, name="attend")(inputs, inputs)
    return keras.Model(inputs, outputs, name="block")


def embedding():
    return layers.Embedding(5, 4, mask_zero=True, name="embed")


def on_words(apply):
    words = keras.Input((5,), dtype="int32")
    return keras.Model(words, apply(words, embedding()(words)))


def sequential(*stack):
    return keras.Sequential([keras.Input((5,), dtype="int32"), embedding(), *stack])


def names(model):
    return [node.name for node in Graph(model).nodes]


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@pytest.mark.parametrize(
    "make",
    [
        lambda: sequential(layers.Dense(4), attention()),
        lambda: on_words(lambda _, h: attention()(h)),
        lambda: on_words(lambda words, h: attention()(h, mask=ops.not_equal(words, 0))),
    ],
)
def test_a_nested_model_that_is_passed_its_inputs_own_mask_is_opened(make, tmp_path):
    model = make()
    at = names(model).index("block/attend")
    blocks = (Block("recompute", 0, at), Block("chunk", at, at + 1, length=2))
    assert_same_step(model, scheduled(model, *blocks), BATCH)
    assert "block/attend" in names(reloaded(model, tmp_path))


class Restless(keras.Layer):
    """Its result bears another mask than the one that it declares."""

    def call(self, x):
        return layers.Masking(1.0)(x)

    def compute_mask(self, inputs, previous_mask):
        return previous_mask


def stripped_first(words, h):
    first = layers.Dense(4)(layers.Dense(4)(layers.MultiHeadAttention(2, 2)(h, h)))
    return first + attention()(h, mask=ops.not_equal(words, 0))


@pytest.mark.parametrize(
    "apply",
    [
        lambda words, h: attention()(h, mask=ops.not_equal(words, 3)),
        lambda words, h: attention()(h * 2, mask=ops.not_equal(words, 0)),
        lambda words, h: attention()(Restless()(h), mask=ops.not_equal(words, 0)),
        stripped_first,
    ],
)
def test_a_nested_model_that_may_need_the_mask_it_is_passed_stays_whole(apply):
    model = on_words(apply)
    assert "block" in names(model)
    assert_same_step(model, scheduled(model, Block("recompute", 0, len(names(model)))), BATCH)


def test_a_plan_that_counts_a_nested_model_as_one_node_still_runs():
    model = on_words(lambda words, h: attention()(h, mask=ops.not_equal(words, 0)))
    order = tuple(name.removesuffix("/attend") for name in names(model))
    small = with_plan(model, Plan(Schedule((Block("recompute", 0, 3),)), order))
    assert_same_step(model, small, BATCH)


@pytest.mark.parametrize("nested", [False, True])
def test_a_masked_sequential_keeps_its_blocks_through_saving(nested, tmp_path):
    model = sequential(layers.GRU(4, return_sequences=True))
    if nested:
        words = keras.Input((5,), dtype="int32")
        model = keras.Model(words, model(words))
    last = len(names(model)) - 1
    small = scheduled(model, Block("chunk", last, last + 1, length=2))
    loaded = reloaded(small, tmp_path)
    assert plan_of(loaded).schedule == plan_of(small).schedule
    np.testing.assert_allclose(loaded(WORDS, training=True), model(WORDS), atol=1e-6)


def test_a_plan_from_a_keras_that_makes_masks_in_the_graph_runs_on_any():
    model = sequential(
        layers.GRU(4, return_sequences=True, name="gru"), layers.Dense(4, name="end")
    )
    blocks = (Block("recompute", 0, 3, (Block("chunk", 2, 3, length=2),)),)
    order = ("embed", "not_equal_99999", "gru", "end")
    small = with_plan(model, Plan(Schedule(blocks, head_start=3), order))
    plan = plan_of(small)
    (outer,) = plan.schedule.blocks
    assert plan.order[outer.inner[0].start] == plan.order[outer.stop - 1] == "gru"
    assert plan.order[plan.schedule.head_start] == "end"
    assert_same_step(model, small, BATCH)
    with pytest.raises(ValueError, match="not those that shrink planned for"):
        with_plan(model, Plan(Schedule(blocks), ("embed", "not_equal_99999", "other", "end")))


def test_a_masked_sequential_keeps_its_blocks_when_a_layer_is_added():
    model = sequential(layers.GRU(4, return_sequences=True))
    block = Block("recompute", 0, len(names(model)))
    small = scheduled(model, block)
    with pytest.warns(match="layers have changed"):
        small.add(layers.Dense(2))
        assert plan_of(small).schedule.blocks == (block,)
