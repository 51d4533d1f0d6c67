"""`shrink.rewrite` on the kinds of model that people have."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import shrink
from shrink.worker import NO_GPU, run_in_worker
from tests.helpers import assert_same_step, random_batch, training_peak

ROWS = 32
WORKLOAD = {"batch_size": ROWS, "device": "cpu"}


def hidden(count=2):
    return [layers.Dense(64, "tanh") for _ in range(count)]


def plain(loss="mse"):
    model = keras.Sequential([keras.Input((256, 2)), *hidden(), layers.Dense(1)])
    model.compile("adam", loss)
    return model


def rewritten(model, share=0.5, **options):
    described = WORKLOAD | {
        k: options[k] for k in ("input_shape", "data", "device") if k in options
    }
    budget = int(share * shrink.estimate(model, **described).peak_bytes)
    return shrink.rewrite(model, budget, **{**WORKLOAD, "reserve": 0, "validate": False, **options})


def names(model, key="passes"):
    return {each["name"]: each for each in shrink.report(model).to_dict()[key]}


def test_a_model_that_fits_gets_no_pass_and_is_left_as_it_was():
    model = plain()
    config, optimizer = model.get_config(), model.optimizer
    small = rewritten(model, 2)
    assert not names(small) and "fits as it is" in names(small, "skipped")["tile"]["reason"]
    assert model.get_config() == config and model.optimizer is optimizer is not small.optimizer
    assert all(ours is theirs for ours, theirs in zip(small.weights, model.weights, strict=True))
    assert shrink.report(small).to_dict()["validation"] is None
    assert "not measured" in str(shrink.report(small))


def test_savings_survive_saving_and_another_compile(tmp_path):
    model = plain()
    batch = random_batch(model, ROWS)
    small = rewritten(model, 0.3)
    small.fit(*batch, verbose=0)
    small.save(tmp_path / "small.keras")
    loaded = shrink.load(tmp_path / "small.keras")
    assert int(loaded.optimizer.iterations) == 1
    loaded.compile("rmsprop", "mae")
    assert training_peak(loaded, batch) < 0.4 * training_peak(model, batch)
    stock = shrink.strip(loaded)
    assert type(stock) is keras.Sequential and "shrink" not in stock.to_json()


def test_training_goes_on_from_the_optimizers_state():
    model, twin = plain(), plain()
    twin.set_weights(model.get_weights())
    batch = random_batch(model, ROWS)
    for each in (model, twin):
        each.fit(*batch, epochs=3, shuffle=False, verbose=0)
    for each in (rewritten(model), twin):
        each.fit(*batch, shuffle=False, verbose=0)
    for ours, theirs in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_branches_shared_layers_masks_and_named_outputs_take_the_same_step():
    words, side = keras.Input((200,), dtype="int32", name="words"), keras.Input((200, 64), name="x")
    shared = keras.Sequential([keras.Input((200, 64)), *hidden()])
    h = shared(layers.Embedding(50, 64, mask_zero=True)(words)) + shared(side)
    pooled = layers.GlobalAveragePooling1D()(layers.Dense(8, trainable=False)(h))
    outputs = {"tags": layers.Dense(3, "softmax")(h), "score": layers.Dense(1)(pooled)}
    model = keras.Model({"words": words, "x": side}, outputs)
    loss = {"tags": "sparse_categorical_crossentropy", "score": "mse"}
    model.compile("adam", loss)
    rng = np.random.default_rng(0)
    x = {"words": rng.integers(50, size=(ROWS, 200)), "x": rng.random((ROWS, 200, 64), "float32")}
    y = {"tags": rng.integers(3, size=(ROWS, 200)), "score": rng.random((ROWS, 1), "float32")}
    assert_same_step(model, rewritten(model, allow="exact"), (x, y), loss=loss)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.stack = [*hidden(), layers.Dense(1)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def test_a_subclassed_model_is_split_by_rows(tmp_path):
    model, batch = Subclassed(), random_batch(plain(), ROWS)
    model.compile("adam", "mse")
    small = rewritten(model, 0.3, data=batch)
    assert "microbatch" in names(small, "passes")
    assert training_peak(small, batch) < 0.6 * training_peak(model, batch)
    small.save(tmp_path / "small.keras")
    loaded = shrink.load(tmp_path / "small.keras")
    np.testing.assert_allclose(loaded.predict(batch[0], verbose=0), model(batch[0]), atol=1e-6)


@keras.saving.register_keras_serializable("tests")
class Ascending(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = ops.mean((self(data[0], training=True) - data[1]) ** 2)
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply([-gradient for gradient in gradients], self.trainable_weights)
        return {"loss": loss}


def test_a_model_keeps_its_own_training_step(tmp_path):
    inputs = keras.Input((256, 2))
    model = Ascending(inputs, keras.Sequential([*hidden(6), layers.Dense(1)])(inputs))
    model.compile("sgd", "mse")
    small, batch = rewritten(model, validate=True, allow="exact"), random_batch(model, ROWS)
    assert isinstance(small, Ascending) and names(small)
    assert shrink.report(small).to_dict()["validation"]["measured_peak_bytes"]
    assert training_peak(small, batch) < 0.6 * training_peak(model, batch)
    small.save(tmp_path / "small.keras")
    assert isinstance(shrink.load(tmp_path / "small.keras"), Ascending)
    assert_same_step(model, small, batch)


@pytest.mark.parametrize("allow", ["exact", "structural"])
def test_the_smallest_budget_that_the_error_names_is_within_reach(allow):
    model = keras.Sequential([keras.Input((600,)), layers.Dense(600), layers.Dense(1)])
    options = {**WORKLOAD, "allow": allow, "validate": False, "fresh_weights": True}
    with pytest.raises(shrink.BudgetError, match="optimizer") as caught:
        shrink.rewrite(model, "1kB", **options)
    small = shrink.rewrite(model, caught.value.smallest_bytes, **options)
    assert shrink.report(small).to_dict()["tier"] == allow


def test_an_unmeasured_structural_change_is_flagged():
    model = keras.Sequential([keras.Input((600,)), layers.Dense(600), layers.Dense(1)])
    with pytest.warns(shrink.ShrinkWarning, match="not measured"):
        small = rewritten(model, 0.3, passes="low-rank")
    assert "WARNING" in str(shrink.report(small)) and small.count_params() < model.count_params()


def test_the_largest_batch_fits_and_the_next_does_not():
    model = plain()
    rows = shrink.estimate(model, "20MB", **WORKLOAD).largest_batch
    fits = [shrink.estimate(model, "20MB", batch_size=rows + n, device="cpu").fits for n in (0, 1)]
    assert fits == [True, False]


NOTEBOOK = """
import keras, numpy as np, tensorflow as tf, shrink

class Gate(keras.layers.Layer):
    def build(self, shape):
        self.slope = self.add_weight(shape=shape[-1:], initializer="ones")
    def call(self, x):
        return x * tf.sigmoid(self.slope * x)

model = keras.Sequential(
    [keras.Input((4096, 1)), keras.layers.Dense(64), Gate(), keras.layers.Dense(1)]
)
model.compile("adam", lambda y, p: tf.reduce_mean(tf.abs(y - p)))
x = np.random.default_rng(0).random((64, 4096, 1), "float32")
try:
    model.fit(x, x, verbose=0)
except tf.errors.ResourceExhaustedError:
    small = shrink.rewrite(model, "60MB")
    losses = small.fit(x, x, epochs=3, verbose=0).history["loss"]
"""


def run_notebook():
    cells = {"__name__": "__main__"}
    exec(NOTEBOOK, cells)
    return cells["losses"], shrink.report(cells["small"]).to_dict()


def test_a_notebook_that_has_just_run_out_of_memory_goes_on_to_train():
    capped = NO_GPU | {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": "57"}
    losses, report = run_in_worker(f"{__name__}:run_notebook", environment=capped)
    assert losses[-1] < losses[0] and report["tier"] == "exact"
    assert 0 < report["validation"]["measured_peak_bytes"] < 60e6


def test_a_tensor_that_would_take_all_of_the_free_chunk_does_not_fit():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(20_000)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    workload = {"batch_size": 512, "device": "cpu"}
    peak = shrink.estimate(model, **workload).peak_bytes
    assert [shrink.estimate(model, n * peak, **workload).fits for n in (1.4, 2.1)] == [False, True]
    assert shrink.estimate(model, peak, **workload, reserve=0).fits


def test_a_model_rewritten_for_inference_is_exported_within_its_budget(tmp_path):
    options = {"mode": "infer", "batch_size": 2048, "device": "cpu", "validate": False}
    small = shrink.rewrite(plain(), "80MB", **options)
    assert shrink.report(small).to_dict()["before"]["peak_bytes"] > 80e6
    assert shrink.export_onnx(small, tmp_path / "model.onnx").peak_bytes < 80e6
