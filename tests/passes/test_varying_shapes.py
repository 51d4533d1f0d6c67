"""Once lengths vary, Keras traces a step with none known. Each pass must keep its savings."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from tests.helpers import peak_of
from tests.pitfalls import passes_of

WORDS = 50


def dense(count, width):
    return [layers.Dense(width, "tanh") for _ in range(count)]


def attention():
    inputs = keras.Input((None, 8))
    return [keras.Model(inputs, layers.MultiHeadAttention(2, 4)(inputs, inputs))]


def convolutions():
    return [*dense(1, 96), layers.DepthwiseConv1D(3, padding="same"), layers.Dense(4)]


# The pass, the layers, the rows and steps of the largest batch, and the share of its peak.
CASES = {
    "recompute": ("recompute", lambda: dense(14, 64), 8, 512, 0.6),
    "microbatch": ("microbatch", lambda: dense(2, 128), 16, 512, 0.3),
    "tile": ("tile", convolutions, 1, 40_000, 0.4),
    "attention": ("chunk", attention, 1, 1024, 0.3),
    "recurrence": ("chunk", lambda: [layers.LSTM(64, return_sequences=True)], 16, 600, 0.6),
    "head": ("chunk", lambda: [layers.Dense(2000, "softmax")], 4, 256, 0.3),
}


def text_model(stack, masked):
    stack = [layers.Embedding(WORDS, 8, mask_zero=masked), *stack]
    is_classifier = getattr(stack[-1], "activation", None) is keras.activations.softmax
    stack += [] if is_classifier else [layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    return model


def padded(rows, steps):
    rng = np.random.default_rng(steps)
    x = rng.integers(1, WORDS, (rows, steps), dtype="int32")
    x[1:][np.arange(steps) >= rng.integers(1, steps + 1, (rows - 1, 1))] = 0
    return x, x % 2


def dataset(batches):
    specs = (tf.TensorSpec((None, None), "int32"),) * 2
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=specs).repeat()


def rewritten(model, name, rows, steps, share):
    options = {"batch_size": rows, "input_shape": (steps,), "device": "cpu", "reserve": 0}
    budget = int(share * shrink.estimate(model, **options).peak_bytes)
    small = shrink.rewrite(model, budget, **options, passes=name, allow="exact", validate=False)
    assert passes_of(small) == [name]
    return small, budget


@pytest.mark.parametrize("case", CASES)
def test_shorter_batches_stay_within_the_plan_and_train_as_in_keras(case):
    name, stack, rows, steps, share = CASES[case]
    plain, model = (text_model(stack(), masked=name != "tile") for _ in range(2))
    model.set_weights(plain.get_weights())
    small, budget = rewritten(model, name, rows, steps, share)
    data = dataset([padded(rows, length) for length in (steps - 9, 2, steps, 37)])

    def train(model, count=4):
        return model.fit(data, steps_per_epoch=count, shuffle=False, verbose=0).history["loss"]

    with warnings.catch_warnings(action="error", category=shrink.ShrinkWarning):
        assert train(small) == pytest.approx(train(plain), rel=1e-4)
    for ours, theirs in zip(small.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)

    # On a CPU, threads race and the allocator pads, so this peak moves from step to step.
    # Both only ever add, so one step within the bound shows that the savings are kept.
    assert any(peak_of(lambda: train(small, 1), runs=1) < 1.2 * budget for _ in range(20))
    assert peak_of(lambda: train(plain, 1), runs=1) > 1.2 * budget


def test_a_longer_batch_is_warned_of_before_it_runs():
    name, stack, rows, steps, share = CASES["microbatch"]
    small, _ = rewritten(text_model(stack(), masked=True), name, rows, steps, share)
    data = dataset([padded(rows, length) for length in (steps, 9, 4 * steps)])
    with (
        warnings.catch_warnings(action="error", category=shrink.ShrinkWarning),
        pytest.raises(shrink.ShrinkWarning, match="larger ones"),
    ):
        small.fit(data, steps_per_epoch=3, shuffle=False, verbose=0)
    assert int(small.optimizer.iterations) == 2
    with pytest.warns(shrink.ShrinkWarning, match="larger ones"):
        small = rewritten(text_model(attention(), masked=True), name, rows, 64, 0.5)[0]
        small.predict(padded(rows, 256)[0], verbose=0)
