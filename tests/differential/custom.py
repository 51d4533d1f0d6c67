"""Layers, losses and metrics as people write them. Layers keep the shape [rows, time, features]."""

import keras
import tensorflow as tf
from keras import layers, ops


def rows_of(x):
    return tf.cast(tf.shape(x)[0], x.dtype)


def with_gradient(backward):
    return tf.custom_gradient(lambda x: (tf.identity(x), backward))


def over_rows(function):
    """`function` on [time, features, rows]."""
    return lambda x: tf.transpose(function(tf.transpose(x, (1, 2, 0))), (2, 0, 1))


def folded(function):
    """`function` on [rows * time, features]."""
    return lambda x: tf.reshape(function(tf.reshape(x, (-1, x.shape[-1]))), tf.shape(x))


def sliced_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.tanh(x)
    return tape.gradient(y, x)


def orthogonalised(x):
    # TensorFlow has no gradient for this where the number of rows is free.
    return x + tf.square(tf.linalg.qr(tf.stop_gradient(x + tf.sin(9 * x)))[0])


ROW_WISE = {
    "swish": tf.nn.silu,
    "gated": lambda x: x * ops.sigmoid(ops.roll(x, 1, -1)),
    "softmax over features": lambda x: 3 * ops.softmax(x),
    "softmax over time": lambda x: 3 * ops.softmax(x, axis=1),
    "centred in time": lambda x: x - 0.5 * ops.mean(x, 1, keepdims=True),
    "running mean": lambda x: ops.cumsum(x, 1) / 8,
    "reversed in time": lambda x: x[:, ::-1],
    "shifted in time": lambda x: tf.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1],
    "self-attention": lambda x: ops.softmax(tf.einsum("btc,bsc->bts", x, x)) @ x,
    "causal sum": lambda x: tf.linalg.band_part(x @ tf.transpose(x, (0, 2, 1)), -1, 0) @ x / 16,
    "folded": folded(lambda x: tf.nn.l2_normalize(x, -1)),
    "halves": lambda x: tf.concat(tf.split(x, 2, -1)[::-1], -1),
    "fourier": lambda x: tf.signal.irfft(tf.signal.rfft(x) * 0.5, [x.shape[-1]]),
    "gathered": lambda x: tf.gather(x, tf.range(x.shape[-1])[::-1], axis=2),
    "by position in time": lambda x: x + tf.sin(tf.range(tf.shape(x)[1], dtype=x.dtype))[:, None],
    "reversed gradient": with_gradient(lambda g: -0.5 * g),
    "straight through": lambda x: x + tf.stop_gradient(tf.tanh(x) - x),
    "its own slope": sliced_gradient,
    "ones by the rows": lambda x: x * tf.ones((tf.shape(x)[0], 1, 1)) + tf.zeros_like(x),
    "in a function": tf.function(tf.tanh),
}
COUPLING = {
    "centred": lambda x: x - ops.mean(x, 0),
    "standardised": lambda x: x / (1 + ops.std(x)),
    "over the maximum": lambda x: x / (1 + ops.max(ops.abs(x))),
    "softmax over rows": lambda x: 3 * ops.softmax(x, axis=0),
    "softmax, rows last": over_rows(lambda x: 3 * tf.nn.softmax(x)),
    "softmax, all folded": folded(lambda x: 30 * tf.transpose(tf.nn.softmax(tf.transpose(x)))),
    "lower triangle": folded(lambda x: x + tf.linalg.band_part(x, 0, -1)),
    "band of rows": over_rows(lambda x: tf.linalg.band_part(x, 3, 3)),
    "orthogonalised": folded(orthogonalised),
    "mixed up": lambda x: 0.7 * x + 0.3 * x[::-1],
    "rolled": lambda x: x + tf.roll(x, 1, 0),
    "running total": lambda x: tf.cumsum(x) / 4,
    "first row": lambda x: x + x[:1],
    "all pairs": lambda x: tf.einsum("atc,bsc,btd->atd", x, x[:, :1], x) / 16,
    "by row number": lambda x: x * (1 + tf.range(rows_of(x)) / 8)[:, None, None],
    "times the rows": lambda x: x * rows_of(x) / 8,
    "root of the rows": lambda x: x / tf.sqrt(rows_of(x)),
    "large batches only": lambda x: tf.cond(rows_of(x) > 4, lambda: x / 2, lambda: x),
    "reshaped across rows": lambda x: tf.reshape(tf.transpose(x, (1, 0, 2)), tf.shape(x)),
    "local response": over_rows(lambda x: tf.nn.lrn(x[None], 2)[0]),
    "clipped gradient": with_gradient(lambda g: tf.clip_by_norm(g, 1e-2)),
    "centred gradient": with_gradient(lambda g: g - tf.reduce_mean(g, 0)),
    "squashed gradient": with_gradient(lambda g: tf.tanh(300 * g) / 300),
}


def call(layer, x):
    return layer(x, x) if isinstance(layer, layers.MultiHeadAttention) else layer(x)


class Apply(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.supports_masking = function, True

    def call(self, x):
        return tf.ensure_shape(self.function(x), x.shape)

    def compute_output_shape(self, shape):
        return shape


class Counting(Apply):
    """Reads what it has just written, which must carry no gradient."""

    def __init__(self):
        super().__init__(self.centre)
        self.mean = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def centre(self, x):
        self.mean.assign(0.5 * self.mean + 0.5 * ops.mean(x))
        return x - self.mean


class Tracking(Apply):
    def __init__(self, reduce):
        super().__init__(lambda x: (self.activity.update_state(reduce(x**2)), x)[1])
        self.activity = keras.metrics.Mean(name=f"{self.name}_activity")


class Penalized(Apply):
    def __init__(self, reduce):
        super().__init__(lambda x: (self.add_loss(0.01 * reduce(x**2)), x)[1])


class Positions(Apply):
    """A table that all rows look up at the same places."""

    def __init__(self, steps, width):
        super().__init__(lambda x: x + self.table(tf.range(tf.shape(x)[1])))
        self.table = layers.Embedding(steps, width)
        self.table.build()


class Block(layers.Layer):
    def __init__(self, parts):
        super().__init__()
        self.parts, self.supports_masking = parts, True

    def call(self, x):
        h = x
        for part in self.parts:
            h = call(part, h)
        return (x + h) / 2


def tied_to(dense):
    """Uses the kernel of a layer that it does not hold."""
    return Apply(lambda x: ops.tanh(ops.matmul(x, ops.transpose(dense.kernel))))


def dice(y, p):
    return 1 - 2 * ops.sum(y * p) / (ops.sum(y**2) + ops.sum(p**2))


def contrastive(y, p):
    y, p = (ops.reshape(t, (ops.shape(t)[0], -1)) for t in (y, p))
    return ops.logsumexp(ops.matmul(p, ops.transpose(y)) / 4, axis=1) - ops.sum(y * p, axis=1) / 4


def worst(y, p):
    return ops.max(ops.abs(y - p))


class RunningScale(keras.Loss):
    """Keeps state of its own."""

    def __init__(self):
        super().__init__()
        self.scale = keras.Variable(1.0, trainable=False)

    def call(self, y, p):
        error = ops.mean((y - p) ** 2, -1)
        self.scale.assign(0.5 * self.scale + 0.5 * ops.mean(error))
        return error / self.scale


class Largest(keras.metrics.Metric):
    """Its constructor's argument is not in its config."""

    def __init__(self, power=1):
        super().__init__(name="largest")
        self.power, self.value = power, self.add_variable((), "zeros")

    def update_state(self, y, p, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.mean(ops.abs(p)) ** self.power))

    def result(self):
        return self.value
