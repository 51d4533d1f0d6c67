"""Calls one layer, with the same result as Keras's call, in a way that suits TensorFlow's executor.

XLA orders and fuses its own work, so it gets the plain call, but for LoRA's adapters.
"""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, tf_api
from shrink.runtime import lora
from shrink.runtime.analysis.graph import Node
from shrink.runtime.analysis.stock import CONVOLUTIONS, is_plain
from shrink.runtime.scheduling import convolution
from shrink.runtime.scheduling.lean_graph import LeanGraph
from shrink.runtime.snapshot import barrier

Values = MutableMapping[int, Any]


@dataclass(frozen=True)
class NodeRunner:
    """Runs single nodes of one graph as a schedule says."""

    conv_gradients: bool
    lean: LeanGraph | None

    def __call__(self, node: Node, values: Values, training: bool | None) -> None:
        if self.lean is None:
            _run_node(node, values, training, self.conv_gradients)
            return
        with self.lean.running(node, values):
            _run_node(node, values, training, self.conv_gradients)


def _run_node(node: Node, values: Values, training: bool | None, conv_gradients: bool) -> None:
    layer, x = node.operation, values[node.inputs[0]] if node.inputs else None
    is_traced = tf.is_symbolic_tensor(x) and not tf_api.tracing_for_xla()
    if isinstance(x, tf.Tensor) and lora.has_stock_adapters(layer):
        with lora.as_thin_products(layer):
            node.run(values, training)
    elif not is_traced or not is_plain(layer) or keras_api.mask_of(x) is not None:
        node.run(values, training)
    elif type(layer) in CONVOLUTIONS:
        _convolve_in_turn(node, values, training, conv_gradients)
    elif type(layer) is keras.layers.Embedding and x is not None and x.dtype == tf.int32:
        # TensorFlow keeps int32 on the host, and the ids would cross to the card and back.
        own = {node.inputs[0]: tf.cast(x, tf.int64)}
        node.run(own, training)
        values[node.outputs[0]] = own[node.outputs[0]]
    elif _pools_by_bands(layer, x):
        values[node.outputs[0]] = _pool_by_bands(layer, x)
    else:
        node.run(values, training)


def _convolve_in_turn(
    node: Node, values: Values, training: bool | None, conv_gradients: bool
) -> None:
    """The input's gradient is held back until the weights' are done.

    Otherwise the executor goes on to the next layer while a kernel's gradient is still being
    computed, and each of those holds scratch memory and its operands.
    """
    layer = node.operation
    sources = [values[node.inputs[0]], *map(keras_api.current_value, layer.weights)]
    if not all(map(tf_api.is_watched, sources)):
        _convolve(node, values, training, conv_gradients)
        return
    with tf_api.unrecorded():
        held = [tf.identity(source) for source in sources]
    tf_api.record_gradient(held, sources, lambda *gradients: barrier(gradients))
    own = {node.inputs[0]: held[0]}
    with keras.StatelessScope(list(zip(layer.weights, held[1:], strict=True))):
        _convolve(node, own, training, conv_gradients)
    values[node.outputs[0]] = own[node.outputs[0]]


def _convolve(node: Node, values: Values, training: bool | None, conv_gradients: bool) -> None:
    layer = node.operation
    if conv_gradients and convolution.has_own_gradients(layer):
        linear = convolution.convolve(layer, values[node.inputs[0]], own_gradients=True)
        values[node.outputs[0]] = convolution.finish(layer, linear)
    else:
        node.run(values, training)


def _pools_by_bands(layer: Any, x: Any) -> bool:
    return (
        type(layer) is keras.layers.MaxPooling2D
        and convolution.kernels_unfold()
        and layer.data_format == "channels_last"
        and layer.pool_size[0] == layer.strides[0]
        and x.shape[0] == 1
        and None not in x.shape[1:]
        and x.shape[1] % layer.strides[0] == 0
    )


def _pool_by_bands(layer: Any, x: Any) -> tf.Tensor:
    """The CPU's kernel gives each row one thread, so a lone row is passed as a batch of bands."""
    bands = layer(tf.reshape(x, [-1, layer.strides[0], *x.shape[2:]]))
    return tf.reshape(bands, [1, -1, *bands.shape[2:]])
