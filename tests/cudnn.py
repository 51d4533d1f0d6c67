"""Keras's cuDNN branch for LSTM and GRU on the CPU, with real values.

Only the kernel is replaced. So the masks' assertion, the weights' layout and the reversals are
Keras's own. Like cuDNN, the kernel writes zeros after a row's end.
"""

import contextlib
from unittest import mock

import tensorflow as tf

from shrink.internals import keras_api


def _lstm(from_input, from_state, h, c):
    i, f, g, o = tf.split(from_input + from_state, 4, axis=1)
    c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
    return tf.sigmoid(o) * tf.tanh(c), c


def _gru(from_input, from_state, h, c):
    (xr, xz, xh), (hr, hz, hh) = tf.split(from_input, 3, axis=1), tf.split(from_state, 3, axis=1)
    keep = tf.sigmoid(xz + hz)
    return keep * h + (1 - keep) * tf.tanh(xh + tf.sigmoid(xr + hr) * hh), c


def _kernel(input, input_h, input_c, params, sequence_lengths, rnn_mode, time_major, **_):
    assert not time_major
    cell, gates = (_lstm, 4) if rnn_mode == "lstm" else (_gru, 3)
    features, units = input.shape[-1], input_h.shape[-1]
    width = gates * units
    kernel, recurrent, bias, recurrent_bias = tf.split(
        params, [width * features, width * units, width, width]
    )
    kernel, recurrent = tf.reshape(kernel, (width, features)), tf.reshape(recurrent, (width, units))

    def step(carried, given):
        (h, c, _), (x, time) = carried, given
        from_state = tf.matmul(h, recurrent, transpose_b=True) + recurrent_bias
        new_h, new_c = cell(tf.matmul(x, kernel, transpose_b=True) + bias, from_state, h, c)
        live = (time < sequence_lengths)[:, None]
        found = tf.where(live, new_h, h), tf.where(live, new_c, c), tf.where(live, new_h, 0.0)
        return tuple(tf.ensure_shape(tensor, h.shape) for tensor in found)

    h = input_h[:, 0]
    steps = (tf.transpose(input, (1, 0, 2)), tf.range(tf.shape(input)[1]))
    h, c, outputs = tf.scan(step, steps, (h, input_c[:, 0] if rnn_mode == "lstm" else h, h))
    return tf.transpose(outputs, (1, 0, 2)), h[-1][:, None], c[-1][:, None], None, None


@contextlib.contextmanager
def emulated_cudnn():
    with keras_api.cudnn(True), mock.patch.object(tf.raw_ops, "CudnnRNNV3", _kernel):
        yield
