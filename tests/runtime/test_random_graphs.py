"""The proof of exactness: random graphs under random schedules take the original's step."""

import os
import random

import keras
import pytest
from keras import layers

from shrink.runtime.analysis.graph import Graph
from shrink.runtime.plan import Block, Plan
from shrink.runtime.scheduling.executor import Executor
from tests.helpers import assert_same_step, random_batch, scheduled

SEEDS = range(int(os.environ.get("SHRINK_TEST_GRAPHS", "12")))


def stock(name, rank):
    return getattr(layers, name.replace("#", f"{rank}D"))


def random_layer(rng, h, activation):
    rank, channels = h.ndim - 2, h.shape[-1]
    size, stride = rng.choice([1, 2, 3, 4]), rng.choice([1, 1, 2, 3])
    padding = rng.choice(["same", "valid"]) if min(h.shape[1:-1]) > 8 else "same"
    roomy, small = min(h.shape[1:-1]) > 8, max(h.shape[1:-1]) < 120 // rank

    def conv(name="Conv#", **kwargs):
        return stock(name, rank)(rng.choice([2, 3]), size, activation=activation, **kwargs)

    def skip(h):
        inner = stock("Conv#", rank)(channels, 3, padding="same")(h)
        return rng.choice([layers.Add, layers.Multiply, layers.Concatenate])()([h, inner])

    def u_skip(h):
        odd = [(0, side % 2) for side in h.shape[1:-1]]
        up = stock("UpSampling#", rank)(2)(conv(strides=2, padding="same")(h))
        up = stock("Cropping#", rank)(odd[0] if rank == 1 else odd)(up)
        return layers.Concatenate()([h, up])

    choices = [
        lambda: conv(strides=stride if roomy else 1, padding=padding),
        lambda: conv(dilation_rate=2, padding="causal" if rank == 1 else padding),
        lambda: conv("Conv#Transpose", strides=stride if small else 1, padding=padding),
        lambda: stock("DepthwiseConv#", rank)(size, padding=padding) if rank < 3 else skip,
        lambda: stock("AveragePooling#", rank)(size, stride if roomy else 1, padding),
        lambda: stock("MaxPooling#", rank)(2, 2 if roomy else 1, padding),
        lambda: layers.UpSampling2D(2, interpolation="bilinear") if rank == 2 and small else skip,
        lambda: stock("ZeroPadding#", rank)(rng.choice([1, 2])),
        layers.BatchNormalization,
        layers.BatchNormalization,
        lambda: lambda h: keras.ops.sin(h) * h,
        lambda: layers.GroupNormalization(1),
        lambda: layers.Dense(3, activation="softplus"),
        lambda: skip,
        lambda: u_skip,
    ]
    return rng.choice(choices)()(h)


def random_model(rng, activation):
    # TensorFlow does not pool float64 in three dimensions.
    rank = rng.choice([1, 2, 2, 3 if keras.config.floatx() == "float32" else 2])
    h = inputs = keras.Input((*(rng.randint(40 // rank, 90 // rank) for _ in range(rank)), 2))
    h = layers.Dense(2)(h)
    for _ in range(rng.randint(2, 5)):
        h = random_layer(rng, h, activation)
        if activation == "relu":
            pool = stock("MaxPooling#", rank)(2, 1 + (min(h.shape[1:-1]) > 8), "same")
            h = rng.choice([layers.Identity(), layers.ReLU(), pool])(h)
    if rng.random() < 0.4:
        h = stock(rng.choice(["GlobalAveragePooling#", "GlobalMaxPooling#"]), rank)()(h)
    return keras.Model(inputs, layers.Dense(2, activation="sigmoid")(h))


def random_blocks(rng, executor, start, stop):
    blocks = []
    while start < stop:
        end, kind = (
            rng.randint(start + 1, stop),
            rng.choice(["tile"] * 4 + ["rows", "recompute", ""]),
        )
        local_end = min(stop, executor.longest_stretch(start))
        if kind == "tile" and local_end > start:
            end = rng.choice([local_end, min(end, local_end)])
            rank = len(executor.local(executor.graph.nodes[start]).reaches)
            tile = (rng.randint(3, 12), *(rng.choice([None, 9]) for _ in range(rank - 1)))
            blocks.append(Block("split", start, end, rows=rng.choice([None, 2]), tile=tile))
        elif kind == "rows":
            blocks.append(Block("split", start, end, rows=rng.choice([1, 2])))
        elif kind == "recompute" and end - start > 1:
            inner = random_blocks(rng, executor, start, end - 1)
            blocks.append(Block("recompute", start, end, inner=inner, keeps_products=end % 2 == 0))
        start = end
    return tuple(blocks)


def check(seed, activation, **schedule):
    rng = random.Random(seed)
    keras.utils.set_random_seed(seed)
    model = random_model(rng, activation)
    executor, blocks = Executor(Graph(model), Plan()), ()
    while not blocks:
        blocks = random_blocks(rng, executor, 0, len(executor.graph.nodes))
    normalizes = any(isinstance(layer, layers.BatchNormalization) for layer in model.layers)
    micro_rows = None if normalizes else rng.choice([None, None, 2])
    small = scheduled(model, *blocks, micro_rows=micro_rows, **schedule)
    batch = tuple(array.astype(keras.config.floatx()) for array in random_batch(model, 3, seed))
    assert_same_step(model, small, batch, loss="binary_crossentropy")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_schedule_takes_the_originals_step(seed):
    check(seed, "tanh")


@pytest.fixture
def in_float64():
    """In float32, rounding turns some ReLUs the other way, as between Keras's own modes."""
    floatx, policy = keras.config.floatx(), keras.config.dtype_policy()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(policy)


@pytest.mark.parametrize("seed", SEEDS[3::4])
def test_so_does_one_with_lean_activations(seed, in_float64):
    check(seed, "relu", lean_activations=True)
