"""`chunk` on attention that is written out and on tied heads, and LoRA in a plan and a file."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from shrink.runtime.model import plan_of
from shrink.runtime.plan import Schedule
from tests.helpers import assert_same_step, scheduled, training_peak
from tests.passes.decoders import TiedByHand, language_model, objective, text


def shrunk(model, batch, share, passes="chunk"):
    workload = {"data": batch, "batch_size": len(batch[0]), "device": "gpu", "jit_compile": False}
    budget = int(share * shrink.estimate(model, **workload).peak_bytes)
    options = {"passes": passes, "reserve": 0, "validate": False, "verbose": False}
    return shrink.rewrite(model, budget, **workload, **options)


def test_attention_that_is_written_out_takes_less_memory_and_the_same_step():
    model, batch = language_model(None, 50, 16, lora=2), text(2, 384, 50)
    small = shrunk(model, batch, 0.25)
    assert training_peak(small, batch) < 0.3 * training_peak(model, batch)
    assert_same_step(model, small, batch, free_batch=True, **objective())


def test_a_wide_feed_forward_layer_runs_in_chunks():
    keras.utils.set_random_seed(0)
    wide = [layers.Dense(512, "gelu"), layers.Dense(8)]
    model = keras.Sequential([keras.Input((1024, 8)), *wide])
    model.compile("sgd", "mse")
    batch = tuple(np.random.default_rng(0).random((2, 1, 1024, 8), "float32"))
    small = shrunk(model, batch, 0.3)
    assert training_peak(small, batch) < 0.35 * training_peak(model, batch)
    assert_same_step(model, small, batch)


def test_a_stock_layer_that_holds_scores_is_chunked_from_its_trace():
    keras.utils.set_random_seed(0)
    x = keras.Input((256, 8))
    model = keras.Model(x, layers.GroupQueryAttention(4, 4, 2)(x, x, use_causal_mask=True))
    model.compile("sgd", "mse")
    batch = tuple(np.random.default_rng(0).random((2, 1, 256, 8), "float32"))
    small = shrunk(model, batch, 0.3)
    assert training_peak(small, batch) < 0.35 * training_peak(model, batch)
    assert_same_step(model, small, batch)


def tied_by_hand():
    keras.utils.set_random_seed(0)
    model = TiedByHand(4000, 8)
    model.compile("sgd", **objective())
    return model


@pytest.mark.parametrize(
    "make", [tied_by_hand, lambda: language_model(32, 4000, 8, logit_soft_cap=2.0)]
)
def test_a_tied_head_with_a_soft_cap_runs_with_its_loss_in_chunks(make):
    model, batch = make(), text(7, 32, 4000)
    model(batch[0])
    small = shrunk(model, batch, 0.3)
    assert plan_of(small).schedule.head_rows
    assert training_peak(small, batch) < 0.4 * training_peak(model, batch)
    assert_same_step(model, small, batch, **objective())


@pytest.mark.slow
def test_a_packed_head_runs_in_chunks_under_xla_too():
    model, batch = language_model(64, 4000, 16, lora=2), text(1, 64, 4000)
    options = {"data": batch, "batch_size": 1, "device": "gpu", "jit_compile": True, "reserve": 0}
    options |= {"passes": ["int4", "chunk"], "validate": False, "verbose": False}
    with pytest.raises(shrink.BudgetError) as refusal:
        shrink.rewrite(model, 1, **options)
    small = shrink.rewrite(model, refusal.value.smallest_bytes, **options)
    assert "int4" in str(shrink.report(small)) and plan_of(small).schedule.head_rows


def test_a_head_that_tells_positions_apart_stays_whole():
    class ByPosition(keras.Layer):
        def call(self, logits):
            return logits * tf.cast(tf.range(tf.shape(logits)[1]), "float32")[:, None]

    stack = [layers.Embedding(50, 8), layers.Dense(4000), ByPosition()]
    model = keras.Sequential([keras.Input((32,), dtype="int32"), *stack])
    model.compile("sgd", **objective())
    with pytest.raises(shrink.BudgetError, match="treat all positions alike"):
        shrunk(model, text(7, 32, 50), 0.5)


def test_stock_adapters_never_join_their_kernel():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((1024,)), layers.Dense(1024), layers.Dense(1024)])
    for layer in model.layers:
        layer.enable_lora(2)
    small = scheduled(model, conv_gradients=True)
    batch = tuple(np.random.default_rng(0).random((2, 4, 1024), "float32"))
    assert_same_step(model, small, batch)
    assert training_peak(small, batch) < 0.1 * training_peak(model, batch)


@pytest.fixture(scope="module")
def adapted():
    model, batch = language_model(16, 50, 8, lora=2), text(2, 16, 50)
    small = shrink.rewrite(model, "1GB", data=batch, validate=False, verbose=False)
    assert plan_of(small).schedule == Schedule()
    return small, batch


def test_a_saved_model_goes_on_training_the_same_adapters(adapted, tmp_path):
    small, _ = adapted
    small.save(tmp_path / "model.keras")
    for loaded in (
        load(tmp_path / "model.keras") for load in (shrink.load, keras.models.load_model)
    ):
        assert [w.trainable for w in loaded.weights] == [w.trainable for w in small.weights]
        for ours, theirs in zip(loaded.get_weights(), small.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_its_weight_files_go_both_ways(adapted, tmp_path):
    (small, batch), path = adapted, tmp_path / "model.weights.h5"
    plain, expected = language_model(16, 50, 8), adapted[0](adapted[1][0])
    small.save_weights(path)
    plain.load_weights(path)
    np.testing.assert_allclose(plain(batch[0]), expected, atol=1e-5)
    other = shrink.rewrite(language_model(16, 50, 8, lora=2), "1GB", validate=False, verbose=False)
    plain.save_weights(path)
    other.load_weights(path)
    np.testing.assert_allclose(other(batch[0]), expected, atol=1e-5)


class TiedInACall(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.mix = layers.ReversibleEmbedding(4000, 16), layers.Dense(16)

    def call(self, ids):
        return self.table(self.mix(self.table(ids)), reverse=True)


def tied_in_a_graph():
    ids = keras.Input((32,), dtype="int32")
    return keras.Model(ids, TiedInACall().call(ids))


@pytest.fixture
def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.mark.parametrize(
    ("make", "name", "rows", "share"),
    [
        (TiedInACall, "chunk", 4, 0.5),
        (tied_in_a_graph, "microbatch", 4, 0.6),
        (tied_in_a_graph, "half-weights", 1, 0.97),
    ],
)
def test_a_tied_head_in_a_mixed_model_keeps_float32(mixed_precision, make, name, rows, share):
    model, (ids, _, _) = make(), text(rows, 32, 4000)
    wrong = (np.argmax(model(ids), -1) + 1).astype("int32") % 4000  # 16 bits would round it right
    next(each for each in model.layers if hasattr(each, "embeddings")).trainable = False
    model.compile("sgd", **objective())
    small = shrunk(model, (ids, wrong), share, name)
    assert small(ids).dtype == model(ids).dtype == tf.float32
    assert small.evaluate(ids, wrong, rows, verbose=0)[1] < 0.05


def test_labels_that_the_loss_ignores_are_taken():
    model, (ids, labels, _) = language_model(32, 4000, 8), text(2, 32, 4000)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-100)
    model.compile("sgd", **(scoring := objective() | {"loss": loss}))
    batch = ids, np.where(ids > 0, labels, -100)
    assert_same_step(model, shrunk(model, batch, 0.7), batch, **scoring)
