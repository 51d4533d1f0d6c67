import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.runtime.analysis.graph import Graph
from shrink.runtime.plan import Block
from shrink.runtime.scheduling.chunk import chunk_kind
from tests.cudnn import emulated_cudnn
from tests.helpers import assert_same_step, random_batch, scheduled, take_step

WORDS = np.array([[1, 2, 0, 0, 3, 4, 1], [0, 0, 0, 0, 2, 2, 0], [4, 3, 0, 0, 0, 0, 0]], "int32")


def chunked(model, length, count=None):
    nodes = Graph(model).nodes
    blocks = [
        Block("chunk", i, i + 1, length=length, count=count)
        for i, n in enumerate(nodes)
        if chunk_kind(n)
    ]
    assert blocks
    return scheduled(model, *blocks)


def on_words(apply):
    inputs = keras.Input((7,), dtype="int32")
    # With the default's small vectors, the queries' and keys' gradients would be lost in rounding.
    embedding = layers.Embedding(5, 4, keras.initializers.RandomUniform(-1, 1), mask_zero=True)
    model = keras.Model(inputs, apply(embedding(inputs)))
    return model, (WORDS, np.random.default_rng(0).random((3, *model.output_shape[1:]), "float32"))


@pytest.mark.parametrize(("causal", "mode"), [(False, "graph"), (True, "graph"), (True, "xla")])
def test_attention_by_blocks_of_queries_heeds_masks(causal, mode):
    attention = layers.MultiHeadAttention(2, 3)
    model, batch = on_words(lambda h: layers.Add()([h, attention(h, h, use_causal_mask=causal)]))
    assert_same_step(model, chunked(model, 3), batch, mode=mode)


@pytest.mark.parametrize("mask_shape", [(5, 4), (2, 5, 4)])
def test_cross_attention_takes_an_explicit_mask(mask_shape):
    query, value, mask = keras.Input((5, 3)), keras.Input((4, 3)), keras.Input(mask_shape)
    output = layers.MultiHeadAttention(2, 3)(query, value, attention_mask=mask)
    model, rng = keras.Model([query, value, mask], output), np.random.default_rng(0)
    x = [rng.random((2, *t.shape[1:]), "float32") for t in model.inputs]
    x[2] = (x[2] > 0.3).astype("float32")
    assert_same_step(model, chunked(model, 2), (x, x[0]))


def test_attention_dropout_is_the_same_forwards_and_backwards():
    inputs = keras.Input((8, 3))
    attention = layers.MultiHeadAttention(2, 3, dropout=0.5, use_bias=False)
    model = keras.Model(inputs, attention(inputs, inputs))
    x = random_batch(model, 2)[0]
    changes, logs = take_step(chunked(model, 3), (x, 0 * x), keras.optimizers.SGD(1.0), loss="mse")
    # The loss is quadratic in the value kernel, so kernel . gradient is twice the loss.
    kernel = attention.value_dense.kernel
    product = np.sum(-changes[kernel.path, id(kernel)] * kernel.numpy())
    assert product == pytest.approx(2 * logs["loss"], rel=1e-3)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.LSTM(3, dropout=0.3, recurrent_dropout=0.3),
        lambda: layers.GRU(3, return_sequences=True, go_backwards=True),
        lambda: layers.Bidirectional(layers.SimpleRNN(3, return_sequences=True)),
    ],
)
def test_recurrence_by_chunks_heeds_masks_and_dropout(layer):
    model, batch = on_words(layer())
    assert_same_step(model, chunked(model, 4), batch)


@pytest.mark.parametrize(
    "layer", [lambda: layers.ConvLSTM1D(2, 3), lambda: layers.TimeDistributed(layers.Conv1D(2, 3))]
)
def test_frames_run_in_chunks(layer):
    model = keras.Sequential([keras.Input((5, 6, 2)), layers.Dense(2), layer()])
    assert_same_step(model, chunked(model, 3), random_batch(model, 2))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.GRU(3),
        lambda: layers.Bidirectional(layers.SimpleRNN(3, return_sequences=True)),
        lambda: layers.TimeDistributed(layers.Dense(3, "tanh")),
    ],
)
def test_a_trace_with_a_free_length_takes_any_number_of_steps(layer, compiled):
    stack = [layers.Embedding(5, 4, mask_zero=True), layer()]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    small = chunked(model, 3, count=3)

    def step(model, words):
        with tf.GradientTape() as tape:
            outputs = model(words, training=True)
        return [outputs, *map(tf.convert_to_tensor, tape.gradient(outputs, model.weights))]

    spec = tf.TensorSpec((None, None), "int32")
    traced = tf.function(lambda words: step(small, words), [spec], False, jit_compile=compiled)
    for steps in (7, 2):  # two steps leave a chunk empty
        words = WORDS[:, :steps]
        for found, expected in zip(traced(words), step(model, words), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)


RIGHT_PADDED = np.array([[1, 2, 3, 4, 1, 2, 3], [2, 2, 0, 0, 0, 0, 0], [4, 3, 1, 1, 0, 0, 0]])


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.LSTM(3, dropout=0.3),
        lambda: layers.GRU(3, go_backwards=True),
        lambda: layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
        lambda: lambda h: layers.Flatten()(layers.GRU(3, return_sequences=True)(h)),
    ],
)
def test_chunks_under_cudnn_take_rows_that_have_ended(layer):
    model, (_, y) = on_words(layer())
    plain = model(RIGHT_PADDED[:1])
    with emulated_cudnn():
        np.testing.assert_allclose(model(RIGHT_PADDED[:1]), plain, atol=1e-6)
        assert_same_step(model, chunked(model, 3), (RIGHT_PADDED, y))
