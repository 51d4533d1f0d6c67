"""Keras's recurrent layers as ONNX's LSTM, GRU and RNN operators, with any mask."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.export.custom_op import operator

_RANGE = np.linspace(-12, 12, 97, dtype=np.float32)
# The activations of ONNX's recurrent operators: name, alpha and beta, and values over _RANGE.
_ACTIVATIONS: list[tuple[str, tuple[float, ...], np.ndarray]] = [
    ("Sigmoid", (), 1 / (1 + np.exp(-_RANGE))),
    ("Tanh", (), np.tanh(_RANGE)),
    ("Relu", (), np.maximum(_RANGE, 0)),
    ("HardSigmoid", (0.2, 0.5), np.clip(0.2 * _RANGE + 0.5, 0, 1)),
    ("HardSigmoid", (1 / 6, 0.5), np.clip(_RANGE / 6 + 0.5, 0, 1)),
    ("Softsign", (), _RANGE / (1 + np.abs(_RANGE))),
    ("Affine", (1.0, 0.0), _RANGE),
]
# For each cell: the operator, and where each of its gates lies in Keras's kernel.
_CELLS = {
    keras.layers.LSTMCell: ("LSTM", (0, 3, 1, 2)),
    keras.layers.GRUCell: ("GRU", (0, 1, 2)),
    keras.layers.SimpleRNNCell: ("RNN", (0,)),
}


def inner_loop(layer: Any) -> Callable[..., Any] | None:
    """A replacement for `layer.inner_loop`, or None where its cell needs a general loop."""
    cell = layer.cell
    kind = next((k for k in _CELLS if isinstance(cell, k) and type(cell).call is k.call), None)
    if kind is None or cell.compute_dtype != "float32":
        return None
    name, gates = _CELLS[kind]
    functions = [cell.activation] * (2 if name == "LSTM" else 1)
    if name != "RNN":
        functions.insert(0, cell.recurrent_activation)
    activations = [match for f in functions if (match := _activation(f))]
    if len(activations) < len(functions):
        return None
    attributes = {"hidden_size": cell.units, "activations": [name for name, _ in activations]}
    if numbers := [pair for _, pair in activations if pair]:
        attributes["activation_alpha"], attributes["activation_beta"] = zip(*numbers, strict=True)
    if name == "GRU":
        attributes["linear_before_reset"] = int(cell.reset_after)
    return functools.partial(_recur, layer, name, gates, attributes)


def _activation(function: Callable[[Any], Any]) -> tuple[str, tuple[float, ...]] | None:
    # By value, since `hard_sigmoid` has meant two functions and either may be wrapped.
    values = np.asarray(function(tf.constant(_RANGE[None])))[0]
    matches = (a for a in _ACTIVATIONS if np.allclose(values, a[2], rtol=0, atol=1e-6))
    return next((match[:2] for match in matches), None)


def _recur(
    layer: Any,
    name: str,
    gates: Sequence[int],
    attributes: dict[str, Any],
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: bool = False,
) -> Any:
    """`RNN.inner_loop`: the last output, all outputs, and the final states."""
    cell, initial = layer.cell, keras.tree.flatten(initial_state)
    mask = keras.tree.flatten(mask)[0]
    if (cell.dropout or cell.recurrent_dropout) and training:
        return type(layer).inner_loop(layer, sequences, initial, mask, training)
    if layer.go_backwards:
        sequences = tf.reverse(sequences, [1])
    rows, steps = tf.shape(sequences)[0], tf.shape(sequences)[1]
    batch, length = sequences.shape[:2]
    if mask is None:
        lengths = None
    else:
        # ONNX knows only padding at the end, so the unmasked steps move to the front.
        kept = tf.reshape(tf.cast(mask, tf.int32), [rows, steps])
        kept = tf.reverse(kept, [1]) if layer.go_backwards else kept
        counts = tf.reduce_sum(kept, axis=1)
        order = tf.math.top_k(tf.cast(kept * steps - tf.range(steps), tf.float32), steps).indices
        sequences, lengths = _take_steps(sequences, order), tf.maximum(counts, 1)

    def arrange(weight: Any) -> Any:
        index = np.concatenate([np.arange(cell.units) + gate * cell.units for gate in gates])
        return tf.gather(tf.convert_to_tensor(weight), index.astype(np.int32), axis=-1)

    width = len(gates) * cell.units
    bias = tf.reshape(arrange(cell.bias), [-1]) if cell.use_bias else tf.zeros([width])
    bias = tf.pad(bias, [[0, 2 * width - bias.shape[0]]])
    kernels = [tf.transpose(arrange(k)) for k in (cell.kernel, cell.recurrent_kernel)]
    weights = [tf.expand_dims(weight, 0) for weight in (*kernels, bias)]
    starts = [tf.expand_dims(state, 0) for state in initial]
    outputs, *finals = operator(
        name,
        [tf.transpose(sequences, [1, 0, 2]), *weights, lengths, *starts],
        [[length, 1, batch, cell.units]] + [[1, batch, cell.units]] * len(initial),
        **attributes,
    )
    outputs = tf.transpose(tf.squeeze(outputs, 1), [1, 0, 2])
    states = [tf.squeeze(state, 0) for state in finals]
    if mask is None:
        return states[0], outputs, states
    # A masked step repeats the output before it, or gives zeros.
    seen = tf.cumsum(kept, axis=1)
    shown = (kept if layer.zero_output_for_mask else seen) > 0
    outputs = tf.where(shown[:, :, None], _take_steps(outputs, tf.maximum(seen - 1, 0)), 0.0)
    outputs.set_shape([batch, length, cell.units])
    last = tf.where(shown[:, -1:], states[0], 0.0)
    ran = (counts > 0)[:, None]
    return last, outputs, [tf.where(ran, *pair) for pair in zip(states, initial, strict=True)]


def _take_steps(sequences: Any, steps: Any) -> Any:
    """`sequences[row, steps[row, t]]` for every row and t."""
    rows, length = tf.shape(sequences)[0], tf.shape(sequences)[1]
    flat = tf.reshape(sequences, [-1, sequences.shape[-1]])
    return tf.gather(flat, steps + (tf.range(rows) * length)[:, None])
