"""Attention and other stretches, however they are written, run in chunks with the same result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.scheduling.stretch import run_in_chunks

ROWS, TOKENS, HEADS, WIDTH, CHUNK = 2, 23, 2, 4, 5


def grouped_with_a_soft_cap(q, k, v, padding):
    k, v = (ops.repeat(each[:, :, :1], HEADS, axis=2) for each in (k, v))
    angles = ops.arange(ops.shape(q)[1], dtype="float32")[:, None, None]
    q = q * ops.cos(angles) + ops.roll(q, 1, -1) * ops.sin(angles)
    scores = 3 * ops.tanh(ops.einsum("bqhd,bkhd->bhqk", q, k) / 3)
    at = ops.arange(ops.shape(q)[1])
    distance = at[:, None] - at
    allowed = (distance >= 0) & (distance < 7) & padding[:, None, None, :]
    return ops.einsum("bhqk,bkhd->bqhd", ops.softmax(ops.where(allowed, scores, -1e9)), v)


def raw_with_heads_in_the_batch(q, k, v, padding):
    rows, tokens = tf.shape(q)[0], tf.shape(q)[1]
    q, k, v = (tf.reshape(tf.transpose(t, (0, 2, 1, 3)), (-1, tokens, WIDTH)) for t in (q, k, v))
    scores = tf.matmul(q, k, transpose_b=True)
    size = tf.shape(scores)[-1]
    scores += (1 - tf.linalg.band_part(tf.ones((size, size)), 2, 0)) * -1e9
    mixed = tf.reshape(tf.nn.softmax(scores) @ v, (rows, HEADS, tokens, WIDTH))
    return tf.transpose(mixed, (0, 2, 1, 3))


def counted_mask(q, k, v, padding):
    ones = tf.fill([1, tf.shape(q)[1], tf.shape(q)[1]], 1)
    causal = tf.tile(tf.cumsum(ones, 1) >= tf.cumsum(ones, 2), [tf.shape(q)[0], 1, 1])
    return ops.dot_product_attention(q, k, v, mask=causal[:, None])


def flattened_positions(q, k, v, padding):
    scores = tf.einsum("bqhd,bkhd->bqhk", q, k)
    weights = tf.nn.silu(tf.reshape(scores, (-1, tf.shape(k)[1])))
    return tf.einsum("bqhk,bkhd->bqhd", tf.reshape(weights, tf.shape(scores)), v)


def normalized_over_queries(q, k, v, padding):
    """Each query needs all the others, so only what follows the softmax can loop."""
    return ops.einsum("bhqk,bkhd->bqhd", ops.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k), 2), v)


def running_sum(q, k, v, padding):
    return tf.tanh(tf.cumsum(q, 1) + tf.reverse(k, [1]) * tf.roll(v, 1, 1))


FRUGAL = [grouped_with_a_soft_cap, raw_with_heads_in_the_batch, counted_mask, flattened_positions]


def operands(tokens=TOKENS):
    rng = np.random.default_rng(0)
    floats = rng.normal(size=(3, ROWS, tokens, HEADS, WIDTH)).astype("float32")
    return [*map(tf.constant, floats), tf.constant(np.arange(tokens) < [[tokens], [tokens - 4]])]


def with_gradients(function):
    def run(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs[:3])
            result = function(*inputs)
            loss = tf.reduce_sum(tf.sin(result))
        return [result, *tape.gradient(loss, inputs[:3])]

    return run


def chunked(function):
    return lambda *inputs: run_in_chunks(lambda given: [function(*given)], inputs, 1, CHUNK)[0]


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, tf.convert_to_tensor(theirs), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("function", [*FRUGAL, normalized_over_queries, running_sum])
def test_results_and_gradients_are_those_of_the_whole(function):
    inputs = operands()
    found = tf.function(with_gradients(chunked(function)), autograph=False)(*inputs)
    assert_close(found, with_gradients(function)(*inputs))


@pytest.mark.parametrize("function", [*FRUGAL, normalized_over_queries])
def test_attention_also_runs_one_head_at_a_time(function):
    def by_heads(*inputs):
        return run_in_chunks(lambda given: [function(*given)], inputs, 2, 1)[0]

    found = tf.function(with_gradients(by_heads), autograph=False)(*operands())
    assert_close(found, with_gradients(function)(*operands()))


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("function", FRUGAL)
def test_one_trace_takes_any_number_of_rows_and_positions(function, xla):
    free = [tf.TensorSpec([None, None, *t.shape[2:]], t.dtype) for t in operands()]
    run = tf.function(with_gradients(chunked(function)), free, autograph=False, jit_compile=xla)
    for tokens in (TOKENS,) if xla else (TOKENS, 2 * CHUNK, 2):
        assert_close(run(*operands(tokens)), with_gradients(function)(*operands(tokens)))


@pytest.mark.parametrize("function", FRUGAL)
def test_no_tensor_holds_every_pair_of_positions(function):
    def holds_pairs(run):
        traced = tf.function(run, autograph=False).get_concrete_function(*operands(50))
        shapes = (t.shape for op in traced.graph.get_operations() for t in op.outputs)
        return any(shape.rank and shape.as_list().count(50) > 1 for shape in shapes)

    assert holds_pairs(with_gradients(function))
    assert not holds_pairs(with_gradients(chunked(function)))


@pytest.mark.parametrize("xla", [False, True])
def test_dropout_draws_anew_in_each_chunk_and_step_and_alike_in_both_passes(xla):
    dropout, x = layers.Dropout(0.25, seed=1), tf.ones((2, 4 * CHUNK, 500))

    @tf.function(autograph=False, jit_compile=xla)
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = chunked(lambda x: dropout(x, training=True))(x)
        return y, tape.gradient(y, x)

    (first, gradient), (second, _) = run(x), run(x)
    np.testing.assert_allclose(first, gradient, rtol=1e-6)
    kept = [np.asarray(each) > 0 for each in (first, second)]
    assert kept[0].mean() == pytest.approx(0.75, abs=0.02)
    by_chance = pytest.approx(0.75**2 + 0.25**2, abs=0.02)
    assert (kept[0] == kept[1]).mean() == by_chance
    assert (kept[0][:, CHUNK:] == kept[0][:, :-CHUNK]).mean() == by_chance


def test_a_trained_table_keeps_its_sparse_gradient():
    table = layers.Embedding(2 * TOKENS, 1)
    table.build()

    def biased(q):
        at = tf.range(TOKENS)
        return tf.einsum("qk,bkhd->bqhd", table(at[:, None] - at + TOKENS)[..., 0], q) * q

    gradients = []
    for function in (biased, chunked(biased)):
        with tf.GradientTape() as tape:
            result = function(operands()[0])
        gradients.append(tape.gradient(result, table.embeddings))
    assert_close([gradients[1].values], [gradients[0].values])


@tf.custom_gradient
def rounded(x):
    return tf.round(x), lambda upstream: upstream


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (rounded, "custom gradient"),
        (lambda x: tf.nn.dropout(x, 0.5), "side effect"),
        (lambda x: tf.map_fn(tf.tanh, x), "a loop"),
        (lambda x: tf.cumsum(x, 1), "depends on all"),
    ],
)
def test_what_cannot_loop_is_refused_with_the_reason(function, reason):
    with pytest.raises(UntraceableError, match=reason):
        chunked(function)(operands()[0])


def test_a_layers_state_changes_once():
    norm, x = layers.BatchNormalization(momentum=0.5), operands()[0] + 3
    norm.build(x.shape)
    found = chunked(lambda x: keras.activations.gelu(norm(x, training=True)))(x)
    np.testing.assert_allclose(norm.moving_mean, np.mean(x, (0, 1, 2)) / 2, rtol=1e-5)
    assert_close([found], [keras.activations.gelu(norm(x, training=True))])


def test_results_of_two_free_lengths_share_no_loop():
    def attend(given):
        x, memory = given
        return [tf.nn.softmax(tf.matmul(x, memory, transpose_b=True)) @ memory, 2 * memory]

    free = tf.TensorSpec((ROWS, None, WIDTH))
    traced = tf.function(lambda *given: run_in_chunks(attend, given, 1, CHUNK), autograph=False)
    with pytest.raises(UntraceableError, match="different lengths"):
        traced.get_concrete_function(free, free)
