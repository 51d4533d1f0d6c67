"""Frozen weights in 16, 8 and 4 bits: inside blocks, under LoRA, and in a tied embedding."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from shrink.ir.packing import kernels_of, pack_values, packed, unpacked
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.packing import product
from tests.helpers import training_peak
from tests.passes.decoders import language_model, text

# The largest error, as a share of the weights' norm. Normal weights lose 9% in blocks of 4 bits.
ERRORS = {16: 3e-4, 8: 8e-3, 4: 0.095}
BITS = {"half-weights": 16, "int8": 8, "int4": 4}
LAYERS = {
    "dense": (lambda: layers.Dense(33, "tanh"), (5, 131)),
    "heads": (
        lambda: layers.EinsumDense("btd,dhk->bthk", (None, 3, 6), bias_axes="hk"),
        (2, 5, 70),
    ),
    "heads first": (lambda: layers.EinsumDense("btd,hdk->bthk", (None, 3, 6)), (2, 5, 70)),
    "merge": (lambda: layers.EinsumDense("...hk,hkd->...d", (9,)), (2, 5, 4, 20)),
    "transposed": (lambda: layers.EinsumDense("btd,ed->bet", (9, None)), (2, 5, 70)),
    "by position": (lambda: layers.EinsumDense("btd,tde->bte", (5, 9)), (2, 5, 70)),
}


def converted(layer, bits):
    result = packed(layer, bits)
    pack_values(result, layer)
    return result


def error(found, expected):
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize("bits", ERRORS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_packed_layer_is_the_stock_one_with_rounded_weights(name, bits, monkeypatch):
    monkeypatch.setattr(product, "_LARGEST_SLAB", 500)
    keras.utils.set_random_seed(0)
    layer, x = LAYERS[name][0](), tf.random.normal(LAYERS[name][1])
    layer(x)
    layer.kernel.assign(keras.random.normal(layer.kernel.shape, 0, 0.05))
    layer.enable_lora(2, 6)
    layer.lora_kernel_b.assign(keras.random.normal(layer.lora_kernel_b.shape, 0, 0.02))
    small = converted(layer, bits)
    stock, results = unpacked(small), []
    assert 0 < error(kernels_of(stock)[0].numpy(), kernels_of(layer)[0]) < ERRORS[bits]
    assert small.compute_output_shape(x.shape) == tuple(stock(x).shape)
    for each in (small, stock):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(each(x))
        results.append([y, *tape.gradient(y, [x, each.lora_kernel_a, each.lora_kernel_b])])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("bits", ERRORS)
def test_rows_of_any_magnitude_keep_their_precision(bits):
    table = layers.Embedding(4, 128, mask_zero=True)
    table.build()
    rows = np.random.default_rng(0).normal(size=128) * np.array([[0], [1e-9], [1], [1e9]])
    table.set_weights([rows])
    found = converted(table, bits)(np.arange(4))
    assert found._keras_mask.numpy().tolist() == [False, True, True, True] and not np.any(found[0])
    assert max(map(error, found[1:], rows[1:])) < 1.1 * ERRORS[bits]


def smallest(model, batch, name, **options):
    options = {"passes": name, "device": "gpu", "reserve": 0, "validate": False, **options}
    options |= {"data": batch, "batch_size": 2, "verbose": False, "jit_compile": False}
    with pytest.raises(shrink.BudgetError) as refusal:
        shrink.rewrite(model, 1, **{**options, "validate": False})
    return shrink.rewrite(model, refusal.value.smallest_bytes, **options)


@pytest.mark.parametrize(
    ("name", "tied"), [("half-weights", True), ("int8", False), ("int4", True)]
)
def test_a_frozen_decoder_shrinks_trains_its_adapters_and_is_saved(name, tied, tmp_path):
    model, batch = language_model(8, 500, 128, lora=2, tie_weights=tied), text(2, 8, 500)
    small = smallest(model, batch, name)
    before, after = (sum(map(variable_bytes, each.weights)) for each in (model, small))
    assert after < before * (BITS[name] + 1.6) / 32
    assert error(small(batch[0]), model(batch[0])) < 3 * ERRORS[BITS[name]]
    assert [
        w.value is v.value
        for w, v in zip(*(m.trainable_weights for m in (small, model)), strict=True)
    ] == [True] * 5
    small.save(tmp_path / "model.keras")
    loaded, stock = shrink.load(tmp_path / "model.keras"), shrink.strip(small)
    np.testing.assert_allclose(stock(batch[0]), small(batch[0]), atol=1e-5)
    logs = [each.train_on_batch(*batch) for each in (loaded, loaded, small, small)]
    assert logs[1][0] < logs[0][0] and np.allclose(logs[:2], logs[2:])
    np.testing.assert_allclose(loaded(batch[0]), small(batch[0]), atol=1e-5)
    assert error(stock(batch[0]), small(batch[0])) < 1e-4  # it has the same adapters


def test_only_one_kernel_is_expanded_at_a_time():
    frozen = [layers.Dense(512, "tanh", trainable=False) for _ in range(12)]
    model = keras.Sequential([keras.Input((4, 8)), layers.Dense(512), *frozen])
    model.compile("sgd", "mse")
    rng = np.random.default_rng(0)
    batch = rng.random((2, 4, 8), "float32"), rng.random((2, 4, 512), "float32")
    assert training_peak(smallest(model, batch, "int4"), batch) < 3 * 4 * 512**2


def test_the_projections_of_stock_attention_are_packed(tmp_path):
    x = keras.Input((4, 128))
    h = layers.Dense(128)(x)
    for attention in [layers.MultiHeadAttention(2, 64) for _ in range(3)]:
        h = h + attention(h, h)
        attention.trainable = False
    model = keras.Model(x, h)
    model.compile("sgd", "mse")
    batch = tuple(np.random.default_rng(0).random((2, 2, 4, 128), "float32"))
    small = smallest(model, batch, "int8")
    assert sum(weight.dtype == "int8" for weight in small.weights) == 12
    small.save(tmp_path / "model.keras")
    loaded = shrink.load(tmp_path / "model.keras")
    assert error(loaded(batch[0]), model(batch[0])) < 0.02
    stock = shrink.strip(small)
    expected = stock(batch[0])
    np.testing.assert_allclose(loaded(batch[0]), expected, atol=1e-5)


def test_a_language_model_is_judged_by_its_perplexity():
    model, (x, y, weights) = language_model(8, 64, 128, lora=2), text(6, 8, 64)
    model.layers[1].embeddings.assign(model.layers[1].embeddings * 4)
    options = {"validation_data": (x, y, weights), "validate": True, "max_quality_loss": 1e-6}
    y[:] = np.argmax(model(x), -1)  # so that rounding can only do harm
    with pytest.raises(shrink.ValidationError, match="perplexity went from") as refusal:
        smallest(model, (x, y, weights), "int4", **options)
    losses = keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True)
    assert f"from {np.exp(np.average(losses, weights=weights)):.4g} to" in str(refusal.value)


@pytest.mark.parametrize(("share", "name"), [(0.7, "half-weights"), (0.4, "int8"), (0.22, "int4")])
def test_the_planner_keeps_as_many_bits_as_fit(share, name):
    table = layers.Embedding(20_000, 64, trainable=False)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), table, layers.Dense(1)])
    model.compile("sgd", "mse")
    options = {"passes": list(BITS), "reserve": 0, "validate": False, "jit_compile": False}
    small = shrink.rewrite(model, share * 4 * 64 * 20_000, batch_size=2, device="gpu", **options)
    assert [each["name"] for each in shrink.report(small).to_dict()["passes"]] == [name]
