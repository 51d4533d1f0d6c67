"""Gives a node's result a gradient that keeps less than TensorFlow's, and is the same.

The node runs as always. If a ReLU or a max pooling made its result, a copy takes that result's
place on the tape. So it does not matter which layer made it.

XLA rewrites a ReLU's test `y > 0` as `x > 0`. It then keeps both tensors, and cannot leave the ReLU
to cuDNN. Here the test is `y != 0` where a reader keeps y anyway, a mask of one byte where none
does, and part of the index where only a max pooling reads y.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from typing import Any, Literal

import keras
import tensorflow as tf
from keras import layers

from shrink.internals import keras_api, tf_api
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.analysis.layer_kinds import ROWS, kind_of
from shrink.runtime.analysis.stock import CONVOLUTIONS
from shrink.runtime.residuals.moments import lean_moments
from shrink.runtime.residuals.pooling import NO_TAP, Windows
from shrink.runtime.residuals.saved import saved, with_gradient
from shrink.runtime.snapshot import barrier

ReluForm = Literal["result", "mask", "index"]
NORMALIZATIONS = (layers.BatchNormalization, layers.GroupNormalization)
PRODUCTS = CONVOLUTIONS | {layers.Dense, layers.EinsumDense}
MAX_POOLINGS = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
# The backward passes of these do not read their inputs.
_FORGETFUL = ("dropout", "spatial-dropout", "flatten", "upsampling", "concatenate", "pooling")
_RESHAPES = ("Squeeze", "ExpandDims")  # around a pooling in one dimension


class LeanGraph:
    """What each value of one graph is best kept as."""

    def __init__(self, graph: Graph) -> None:
        self._outputs = graph.outputs
        self._readers: dict[int, list[Node]] = {}
        for node in graph.nodes:
            for value_id in node.inputs:
                self._readers.setdefault(value_id, []).append(node)

    def relu_form(self, value_id: int) -> ReluForm:
        """What a ReLU keeps that makes this value."""
        readers = [node.operation for node in self._readers.get(value_id, ())]
        if value_id in self._outputs or not all(map(_forgets_input, readers)):
            return "result"
        return "index" if len(readers) == 1 and type(readers[0]) in MAX_POOLINGS else "mask"

    def kept(self, live_out: Iterable[int], sparing: Iterable[Node]) -> set[Hashable]:
        """What a checkpointed segment keeps, so that it need not make all of these values again.

        Of the nodes in `sparing`, it keeps the products' results too.
        """
        made = (v for node in sparing if is_product(node) for v in node.outputs)
        return {(self, v) for v in live_out} | {(self, v, "product") for v in made}

    @contextlib.contextmanager
    def running(self, node: Node, values: MutableMapping[int, Any]) -> Iterator[None]:
        """Around a call of `node`, which adds its results to `values`."""
        given = [values[value_id] for value_id in node.inputs]
        is_traced = any(map(tf.is_symbolic_tensor, given))
        normalizes = is_traced and type(node.operation) in NORMALIZATIONS
        with lean_moments(node) if normalizes else contextlib.nullcontext():
            yield
        for value_id in node.outputs if is_traced else ():
            y = values.get(value_id)
            if not tf.is_symbolic_tensor(y) or any(y is x for x in given):
                continue
            if not y.dtype.is_floating or tf_api.has_custom_gradient(y.op):
                continue
            with tf.name_scope(y.op.name.rpartition("/")[0] + "/" if "/" in y.op.name else "lean"):
                if y.op.type == "Relu":
                    lean = self._relu(value_id, y)
                elif type(node.operation) in MAX_POOLINGS:
                    lean = self._max_pool(node, y)
                else:
                    lean = y
                if lean is y and is_product(node):
                    (first,) = saved((self, value_id, "product"), lambda: [lean], is_large=True)
                    lean = lean if first is lean else with_gradient([first], lean, lambda g: g)[0]
            if lean is y:
                continue
            if (mask := keras_api.mask_of(y)) is not None:
                keras_api.set_mask(lean, mask)
            values[value_id] = lean

    def _relu(self, value_id: int, y: tf.Tensor) -> tf.Tensor:
        x, form = y.op.inputs[0], self.relu_form(value_id)
        if form == "index":
            return y
        if form == "mask":
            (is_on,) = saved((self, value_id), lambda: barrier([tf.not_equal(y, 0)]), is_large=True)
            return with_gradient([y], x, lambda g: _where(is_on, g))[0]
        (y,) = saved((self, value_id), lambda: [y], is_large=True)
        return with_gradient([y], x, lambda g: _where(tf.not_equal(y, 0), g))[0]

    def _max_pool(self, node: Node, y: tf.Tensor) -> tf.Tensor:
        pooled = y.op.inputs[0] if y.op.type == "Squeeze" else y
        if not (windows := Windows.of(pooled.op)):
            return y
        x = pooled.op.inputs[0]
        source = x.op.inputs[0] if y is not pooled and x.op.type == "ExpandDims" else x
        is_rectified = source.op.type == "Relu" and self.relu_form(node.inputs[0]) == "index"
        source = source.op.inputs[0] if is_rectified else source
        with tf_api.unrecorded():
            largest, index = windows.pool(x)
            if is_rectified:
                index = tf.where(largest > 0, index, tf.constant(NO_TAP, index.dtype))
            shapes = tf.shape(x), tf.shape(source), tf.shape(pooled)
            if y is not pooled:
                largest = tf.squeeze(largest, y.op.get_attr("squeeze_dims"))
        (index,) = saved((self, node.outputs[0]), lambda: barrier([index]), is_large=True)

        def backward(incoming: tf.Tensor) -> tf.Tensor:
            if y is pooled:
                return windows.gradient(shapes[0], index, incoming)
            found = windows.gradient(shapes[0], index, tf.reshape(incoming, shapes[2]))
            return tf.ensure_shape(tf.reshape(found, shapes[1]), source.shape)

        return with_gradient([largest], source, backward)[0]


def is_product(node: Node) -> bool:
    """Without an activation, whose gradient would need the product again."""
    layer = node.operation
    return type(layer) in PRODUCTS and layer.activation is keras.activations.linear


def _forgets_input(layer: Any) -> bool:
    return kind_of(layer, ROWS) in _FORGETFUL or type(layer) in (layers.Add, layers.Reshape)


def _where(is_on: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    return tf.where(is_on, gradient, tf.zeros((), gradient.dtype))
