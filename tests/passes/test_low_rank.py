import itertools

import keras
import numpy as np
import pytest
from keras import layers

from shrink.internals import deferred
from shrink.pass_api.rewrites import Declined
from shrink.passes.low_rank import LowRank
from tests.quality.support import applied, error, noise, reloaded, workload


def at_rank(before, rank):
    rewrites = LowRank().propose(before).rewrites
    rewrite = next(r for r in rewrites if max(r.settings["ranks"].values()) <= rank)
    return applied(LowRank(), before, rewrite), rewrite


def set_rank(weight, rank, rows):
    columns = np.prod(weight.shape) // rows
    weight.assign((noise(rows, rank) @ noise(rank, columns, seed=1) / 30).reshape(weight.shape))


KINDS = {
    "Dense": ((96,), 96, lambda: layers.Dense(128, "tanh", bias_initializer="ones")),
    "strided 1x1": ((4, 4, 96), 96, lambda: layers.Conv2D(128, 1, strides=2, activation="relu")),
    "EinsumDense": (
        (3, 96),
        96,
        lambda: layers.EinsumDense("abc,cde->abde", (3, 8, 16), None, "e"),
    ),
    "ellipsis": ((3, 8, 12), 96, lambda: layers.EinsumDense("...hd,hdf->...f", 128)),
    "Embedding": ((5,), 200, lambda: layers.Embedding(200, 64)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_matrix_of_low_rank_is_carried_over_exactly(kind, tmp_path):
    shape, rows, make = KINDS[kind]
    model = keras.Sequential([keras.Input(shape), make()])
    set_rank(model.weights[0], 6, rows)
    x = np.arange(20).reshape(4, 5) if kind == "Embedding" else noise(4, *shape)
    for data in (None, x):
        small = at_rank(workload(model, data=data), 8)[0].model
        assert small.count_params() < model.count_params() / 4
        assert small.layers[-1].name == model.layers[-1].name
        assert error(small(x), model(x)) < 1e-4
    np.testing.assert_array_equal(reloaded(small, tmp_path)(x), small(x))


def test_the_alternatives_descend_in_small_steps():
    with deferred.deferred_weights():
        model = keras.Sequential([keras.Input((4000,)), layers.Dense(2000), layers.Dense(4000)])
    ranks = [r.settings["ranks"] for r in LowRank().propose(workload(model)).rewrites]
    sizes = [min(each.values()) for each in ranks if min(each.values()) > 50]
    assert all(0.965 < b / a < 1 for a, b in itertools.pairwise(sizes))
    assert sizes[0] * 6000 < 4000 * 2000


def test_fresh_factors_have_the_scale_of_the_original_which_is_never_materialised():
    with deferred.deferred_weights():
        model = keras.Sequential([keras.Input((173_056,)), layers.Dense(4096)])
    small = at_rank(workload(model), 16)[0].model
    assert not deferred.has_value(model.weights[0])
    product = small.weights[0][:500] @ small.weights[1].value
    assert np.std(product) == pytest.approx(np.sqrt(2 / (173_056 + 4096)), rel=0.05)


def test_ranks_move_to_the_layer_that_needs_them_without_growing_the_model():
    model = keras.Sequential([keras.Input((64,)), layers.Dense(256), layers.Dense(256)])
    set_rank(model.layers[1].kernel, 4, 256)
    before = workload(model)
    after, rewrite = at_rank(before, 16)
    first, second = LowRank().describe(before, after, rewrite).settings["ranks"].values()
    assert first > 16 > second >= 4
    assert first * 320 + second * 512 <= 16 * (320 + 512)
    assert first * 320 <= 16 * 512


def test_data_keeps_the_directions_that_the_inputs_use():
    model = keras.Sequential([keras.Input((128,)), layers.Dense(128)])
    x = noise(300, 6) @ noise(6, 128, seed=1)
    plain, informed = (at_rank(workload(model, data=d), 8)[0].model for d in (None, x[:200]))
    assert error(informed(x[200:]), model(x[200:])) < 0.1 * error(plain(x[200:]), model(x[200:]))


def test_the_penalty_and_the_constraint_still_apply_to_the_product():
    dense = layers.Dense(96, kernel_regularizer="l2", kernel_constraint="max_norm")
    model = keras.Sequential([keras.Input((96,)), dense])
    set_rank(dense.kernel, 6, 96)
    dense.kernel.assign(dense.kernel * 4)
    small = at_rank(workload(model), 8)[0].model
    assert float(sum(small.losses)) == pytest.approx(float(sum(model.losses)), rel=1e-4)
    first, second = (weight.constraint(weight).numpy() for weight in small.weights[:2])
    assert error(first @ second, dense.kernel.constraint(dense.kernel).numpy()) < 1e-4
    assert error(first @ second, dense.kernel.numpy()) > 0.1


def test_a_constraint_that_factors_cannot_keep_is_a_reason_to_decline():
    model = keras.Sequential([keras.Input((96,)), layers.Dense(96, kernel_constraint="non_neg")])
    assert "constraints" in LowRank().propose(workload(model)).reason


def test_a_table_that_a_lambda_reads_is_left_whole():
    table = layers.Embedding(200, 64)
    decode = layers.Lambda(lambda h: h @ keras.ops.transpose(table.embeddings))
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table, decode])
    assert "tied" in LowRank().propose(workload(model)).reason


def test_a_mask_passes_through_a_factored_table():
    table = layers.Embedding(200, 64, mask_zero=True)
    model = keras.Sequential([keras.Input((None,)), table, layers.GlobalAveragePooling1D()])
    small = at_rank(workload(model, input_shapes=((4,),)), 8)[0].model
    assert error(small(np.array([[5, 7, 0, 0]])), small(np.array([[5, 7]]))) < 1e-6


def test_it_declines_small_layers():
    model = keras.Sequential([keras.Input((8,)), layers.Dense(8)])
    assert isinstance(LowRank().propose(workload(model)), Declined)


def test_a_frozen_kernel_stays_frozen_and_is_carried_over_among_fresh_weights():
    model = keras.Sequential([keras.Input((96,)), layers.Dense(96)])
    set_rank(model.weights[0], 6, 96)
    model.weights[0].trainable = False
    small, x = at_rank(workload(model, fresh_weights=True), 8)[0].model, noise(4, 96)
    assert [weight.name for weight in small.trainable_weights] == ["bias"]
    assert error(small(x), model(x)) < 1e-4
