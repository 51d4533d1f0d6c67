"""Tiles through each sample's statistics, broadcast values and channels-first layers."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import shrink
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.analysis.locality import locality
from shrink.runtime.plan import Block, Plan
from shrink.runtime.scheduling.executor import Executor
from tests.helpers import assert_same_step, scheduled, take_step, training_peak

FIRST = {"data_format": "channels_first"}
pytestmark = pytest.mark.filterwarnings("error:.*can no longer run")


class Shift(keras.Layer):
    def call(self, image, vector):
        return image + vector[:, None, None, :]


def tiled(model, **how):
    block = Block("split", 0, len(Graph(model).nodes), **how)
    executor = Executor(Graph(model), Plan())
    assert executor.spans.span(block.start, block.stop, len(block.tile))
    return scheduled(model, block)


def batch_for(model, rows):
    """Rows differ in mean and spread, and no weight keeps a start that would hide a mistake."""
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign_add(rng.normal(0, 0.1, weight.shape))

    def draw(tensor):
        values = rng.normal(1, size=(rows, *tensor.shape[1:]))
        return (values.T * np.arange(1, rows + 1) / rows).T.astype("float32")

    inputs = tuple(map(draw, model.inputs))
    return inputs if len(inputs) > 1 else inputs[0], draw(model.outputs[0])


def diffusion_block(shape=(13, 11, 2), width=4):
    image, step = keras.Input(shape), keras.Input((1,))
    h = ops.silu(layers.GroupNormalization(2)(layers.Dense(width)(image)))
    h = layers.Conv2D(width, 3, padding="same")(h)
    h = Shift()(h, layers.Dense(width)(layers.Dense(3, "silu")(step)))
    h = layers.Conv2D(2, 3, padding="same")(ops.silu(layers.GroupNormalization(2)(h)))
    return keras.Model([image, step], h + image)


def channels_first(shape=(2, 14, 10), width=4):
    image = keras.Input(shape)
    skip = layers.Conv2D(width, 3, padding="same", activation="tanh", **FIRST)(image)
    h = layers.BatchNormalization(axis=1)(layers.AveragePooling2D(2, **FIRST)(skip))
    h = layers.Concatenate(axis=1)([skip, layers.UpSampling2D(2, **FIRST)(ops.tanh(h))])
    h = layers.GroupNormalization(2, axis=1)(h)
    return keras.Model(image, layers.Conv2D(2, 3, **FIRST)(h))


def last_node(model):
    graph = Graph(model)
    return graph.nodes[-1], graph


def test_group_normalization_and_a_time_embedding_run_in_uneven_tiles():
    model = diffusion_block()
    small, batch = tiled(model, rows=2, tile=(4, 5)), batch_for(model, 3)
    assert_same_step(model, small, batch, free_batch=True)
    found, expected = (each.evaluate(*batch, verbose=0) for each in (small, model))
    assert found == pytest.approx(expected, rel=1e-5)


def test_xla_gathers_each_samples_statistics():
    stack = [layers.Dense(4, "tanh"), layers.GroupNormalization(2), layers.Conv1D(1, 3)]
    model = keras.Sequential([keras.Input((17, 2)), *stack])
    assert_same_step(model, tiled(model, rows=2, tile=(6,)), batch_for(model, 3), mode="xla")


@pytest.mark.parametrize(
    "normalization",
    [
        lambda: layers.GroupNormalization(-1, axis=2, scale=False),
        lambda: layers.LayerNormalization([1, 2], center=False, scale=False),
        lambda: layers.LayerNormalization(1, center=False, scale=False),
    ],
)
def test_other_statistics_of_a_sample_are_gathered(normalization):
    stack = [layers.Conv1D(4, 3, activation="tanh"), normalization(), layers.Conv1D(2, 3)]
    model = keras.Sequential([keras.Input((23, 2)), *stack])
    assert_same_step(model, tiled(model, tile=(7,)), batch_for(model, 2), mode="eager")


def test_group_normalization_hands_its_mask_on():
    stack = [layers.Dense(4), layers.GroupNormalization(2), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((12, 2)), layers.Masking(), *stack])
    x, y = batch_for(model, 2)
    x[0, 7:] = 0
    names = [node.name for node in Graph(model).nodes]
    block = Block("split", names.index(stack[0].name), len(names), tile=(5,))
    assert_same_step(model, scheduled(model, block), (x, y), mode="eager")


def test_mixed_precision_gathers_in_float32():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = diffusion_block()
    finally:
        keras.config.set_dtype_policy("float32")
    (image, step), y = batch_for(model, 2)
    options = {"loss": "mse", "auto_scale_loss": False, "mode": "eager"}
    # Its squares overflow float16.
    model.layers[1].kernel.assign(300 * model.layers[1].kernel)
    (expected, _), (found, _) = (
        take_step(each, ((image, step), y), keras.optimizers.SGD(1.0), **options)
        for each in (model, tiled(model, rows=1, tile=(7, None)))
    )
    largest = max(np.abs(change).max() for change in expected.values())
    for key, change in expected.items():
        np.testing.assert_allclose(found[key], change, atol=0.01 * largest)


def test_a_gate_is_hoisted_only_past_the_pooling_that_it_reads():
    image, label = keras.Input((9, 8, 2)), keras.Input((), dtype="int32")
    h = layers.Conv2D(3, 3, padding="same")(image)
    gate = layers.Dense(3, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(h))
    scale, shift = ops.split(layers.Embedding(4, 6)(label)[:, None, None, :], 2, axis=-1)
    model = keras.Model([image, label], layers.Conv2D(1, 3)(h * gate * scale + shift))
    executor = Executor(Graph(model), Plan())
    middle, count = executor.longest_stretch(0), len(executor.graph.nodes)
    assert executor.graph.nodes[middle].operation.activation is keras.activations.sigmoid
    assert executor.longest_stretch(middle) == count
    blocks = (Block("split", *ends, rows=2, tile=(4, 3)) for ends in ((0, middle), (middle, count)))
    (x, _), y = batch_for(model, 3)
    batch = (x, np.array([0, 3, 3], "int32")), y
    assert_same_step(model, scheduled(model, *blocks), batch)


@pytest.mark.parametrize(
    ("function", "is_local"),
    [
        (lambda a, b: a + b[:, None, None, :], True),
        (lambda a, b: a + b[:, :, None, None], False),
        (lambda a, b: a + b[:, None, :, None], False),
        (lambda a, b: tf.cumsum(a, 2) + b[:, None, None, :], False),
        (lambda a, b: a - tf.reduce_mean(a, 1, keepdims=True) * b[:, None, None, :], False),
    ],
)
def test_a_plain_function_is_local_only_if_its_trace_proves_it(function, is_local):
    inputs = [keras.Input((4, 4, 4)), keras.Input((4,))]
    node, graph = last_node(keras.Model(inputs, Shift()(*inputs)))
    assert bool(locality(dataclasses.replace(node, operation=function), graph)) == is_local


def test_channels_first_runs_in_tiles():
    model = channels_first()
    assert_same_step(model, tiled(model, rows=2, tile=(None, 4, 4)), batch_for(model, 3))


def test_a_softmax_before_the_tiles_spans_the_whole_last_axis():
    stack = [layers.Dense(12, "softmax"), layers.AveragePooling1D(2, **FIRST)]
    model = keras.Sequential([keras.Input((2, 12)), *stack])
    small = scheduled(model, Block("split", 1, 2, tile=(None, 4)))
    assert_same_step(model, small, batch_for(model, 2))


@pytest.mark.parametrize("pooling", [layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D])
def test_channels_first_ends_in_a_global_pooling(pooling):
    stack = [layers.MaxPooling1D(3, 2, **FIRST), pooling(keepdims=True, **FIRST)]
    model = keras.Sequential([keras.Input((2, 21)), layers.LayerNormalization(axis=1), *stack])
    assert_same_step(model, tiled(model, tile=(None, 6)), batch_for(model, 2), mode="eager")


@pytest.mark.parametrize(
    ("call", "is_first"),
    [
        (lambda x, v: layers.Dense(4)(x), True),
        (lambda x, v: layers.Activation("softmax")(x), True),
        (lambda x, v: layers.Conv2D(4, 1, activation="softmax", **FIRST)(x), True),
        (lambda x, v: layers.Multiply()([x, v]), True),
        (lambda x, v: layers.Conv2D(4, 1)(x), True),
        (lambda x, v: layers.GroupNormalization(2)(x), True),
        (lambda x, v: layers.GroupNormalization(2, axis=1)(x), False),
        (lambda x, v: layers.LayerNormalization([1, 2, 3])(x), False),
    ],
)
def test_what_works_along_a_spatial_axis_is_declined(call, is_first):
    inputs = [keras.Input((4, 4, 4)), keras.Input((4,))]
    output = call(*inputs)
    graph = Graph(keras.Model(inputs, [output, ops.sum(inputs[1], 1)]))
    (node,) = (node for node in graph.nodes if len(graph.tensors[node.outputs[0]].shape) == 4)
    assert locality(node, graph, is_first) is None


def test_the_planner_tiles_through_group_normalization_and_memory_falls():
    model = diffusion_block((160, 150, 2), 32)
    model.compile("sgd", "mse")
    options, batch = {"batch_size": 1, "device": "cpu"}, batch_for(model, 1)
    budget = shrink.estimate(model, **options).peak_bytes // 3
    options |= {"passes": "tile,conv-gradients", "reserve": 0, "validate": False}
    small = shrink.rewrite(model, budget, **options, max_slowdown=10)
    assert training_peak(small, batch) < 0.45 * training_peak(model, batch)


def test_the_planner_tiles_channels_first():
    stack = [layers.Conv2D(width, 3, activation="tanh", **FIRST) for width in (32, 32, 1)]
    model = keras.Sequential([keras.Input((1, 1024, 1024)), *stack])
    model.compile("sgd", "mse")
    options = {"batch_size": 1, "device": "gpu"}
    budget = shrink.estimate(model, **options).peak_bytes // 4
    small = shrink.rewrite(model, budget, **options, passes="tile", reserve=0, validate=False)
    (block,) = small.get_config()["shrink"]["schedule"]["blocks"]
    assert len(block["tile"]) == 3
    assert block["tile"][0] is None
