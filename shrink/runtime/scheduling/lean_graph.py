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
from shrink.runtime.analysis.stock import CONVOLUTIONS, is_plain
from shrink.runtime.residuals.moments import lean_moments
from shrink.runtime.residuals.pooling import IndexedPool, has_few_taps
from shrink.runtime.residuals.saved import is_saving, saved, with_gradient
from shrink.runtime.snapshot import barrier

ReluForm = Literal["result", "mask", "index"]
NORMALIZATIONS = (layers.BatchNormalization, layers.GroupNormalization)
PRODUCTS = CONVOLUTIONS | {layers.Dense, layers.EinsumDense}
MAX_POOLINGS = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
# The backward passes of these do not read their inputs.
_FORGETFUL = ("dropout", "spatial-dropout", "upsampling", "concatenate", "pooling")
_RESHAPES = (layers.Flatten, layers.Reshape)
_ONLY_POOLED = "_shrink_only_pooled"  # marks the result of a ReLU whose form is "index"


class LeanGraph:
    """What each value of one graph is best kept as."""

    def __init__(self, graph: Graph) -> None:
        self._outputs = graph.outputs
        self._makers = {value_id: node for node in graph.nodes for value_id in node.outputs}
        self._readers: dict[int, list[Node]] = {}
        for node in graph.nodes:
            for value_id in node.inputs:
                self._readers.setdefault(value_id, []).append(node)

    def relu_form(self, value_id: int) -> ReluForm:
        """What a ReLU keeps that makes this value."""
        readers = [node.operation for node in self._readers.get(value_id, ())]
        if value_id in self._outputs or not all(map(_forgets_input, readers)):
            return "result"
        if len(readers) == 1 and type(readers[0]) in MAX_POOLINGS:
            return "index"
        # After anything but a product, XLA makes the result again from what is kept anyway.
        relu = self._makers[value_id]
        makers = [relu, *(self._makers[v] for v in relu.inputs if v in self._makers)]
        follows_product = type(relu.operation) in PRODUCTS or any(map(is_product, makers))
        return "mask" if follows_product else "result"

    def _is_reshaped(self, value_id: int) -> bool:
        return all(type(node.operation) in _RESHAPES for node in self._readers.get(value_id, ()))

    def kept(self, live_out: Iterable[int], sparing: Iterable[Node]) -> set[Hashable]:
        """What a checkpointed segment keeps, so that it need not make all of these values again.

        Of the nodes in `sparing`, it keeps the products' results too.
        """
        made = (v for node in sparing if is_product(node) for v in node.outputs)
        return {(self, v) for v in live_out} | {(self, v, "product") for v in made}

    @contextlib.contextmanager
    def running(self, node: Node, values: MutableMapping[int, Any]) -> Iterator[None]:
        """Around a call of `node`, which adds its results to `values`."""
        given, layer = [values[value_id] for value_id in node.inputs], node.operation
        # Eager tensors have no operation to look at, and inference has no backward pass.
        applies = any(map(tf.is_symbolic_tensor, given)) and (tf_api.is_recording() or is_saving())
        normalizes = applies and type(layer) in NORMALIZATIONS
        with lean_moments(node) if normalizes else contextlib.nullcontext():
            yield
        # Code of the user's may hold on to the result, and ask for its gradient.
        if not applies or (isinstance(layer, keras.Layer) and not is_plain(layer)):
            return
        for value_id in node.outputs:
            y = values.get(value_id)
            is_new = tf.is_symbolic_tensor(y) and not any(y is x for x in given)
            if is_new and not tf_api.has_tangents([y]):  # these forms have only a gradient
                lean = self._lean(node, value_id, given[0], y)
                if lean is not y and (mask := keras_api.mask_of(y)) is not None:
                    keras_api.set_mask(lean, mask)
                values[value_id] = lean

    def _lean(self, node: Node, value_id: int, x: Any, y: tf.Tensor) -> tf.Tensor:
        key = (self, value_id, "product") if is_product(node) else (self, value_id)
        if not (tf_api.is_watched(y) or is_saving(key)) and y.op.type != "Relu":
            return y
        scope = y.op.name.rpartition("/")[0] or "lean"
        with tf.name_scope(f"{scope}/"):  # the report finds a tensor's layer by its name
            if y.op.type == "Relu" and not tf_api.has_custom_gradient(y.op):
                return _relu(key, y, self.relu_form(value_id), self._is_reshaped(value_id))
            if type(node.operation) in MAX_POOLINGS:
                return _max_pool(key, x, y)
            if is_product(node):
                (first,) = saved(key, lambda: [y], is_large=True)
                return y if first is y else with_gradient([first], y, lambda g: g)[0]
        return y


def _relu(key: Hashable, y: tf.Tensor, form: ReluForm, is_reshaped: bool) -> tf.Tensor:
    x = y.op.inputs[0]
    if form == "index":
        setattr(y, _ONLY_POOLED, True)
    if form == "index" or not (tf_api.is_watched(y) or is_saving(key)):
        return y
    if form == "mask":
        with tf_api.unrecorded():
            made = tf.not_equal(y, 0)
        if is_reshaped:  # XLA makes the mask while it changes y's layout, so y must not wait for it
            made = barrier([made])[0]
        else:
            y, made = _together(y, made)
        (is_on,) = saved(key, lambda: [made], is_large=True)
        return with_gradient([y], x, lambda g: _where(is_on, g))[0]
    (y,) = saved(key, lambda: [y], is_large=True)
    return with_gradient([y], x, lambda g: _where(tf.not_equal(y, 0), g))[0]


def _max_pool(key: Hashable, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    pooled, after = _without_rearranging(y, x)
    if not has_few_taps(pooled.op):
        return y
    given, before = _without_rearranging(pooled.op.inputs[0], x)
    is_rectified = hasattr(given, _ONLY_POOLED)
    source = _rearranged(given.op.inputs[0], before) if is_rectified else pooled.op.inputs[0]
    with tf_api.unrecorded():
        pool = IndexedPool(pooled.op)
        largest, made = pool.forward(is_rectified=is_rectified)
        largest.set_shape(pooled.shape)
    largest, made = _together(largest, made)
    (index,) = saved(key, lambda: [made], is_large=True)
    (largest,) = with_gradient([largest], source, lambda g: pool.backward(index, g))
    return _rearranged(largest, after)


def _without_rearranging(tensor: tf.Tensor, first: tf.Tensor) -> tuple[tf.Tensor, list[Any]]:
    """Keras adds an axis to pool in one dimension, and puts the channels last. Those steps, too."""
    steps: list[tf.Operation] = []
    while tensor is not first and tensor.op.type in ("Squeeze", "ExpandDims", "Transpose"):
        steps.insert(0, tensor.op)
        tensor = tensor.op.inputs[0]
    return tensor, steps


def _rearranged(tensor: tf.Tensor, steps: Iterable[tf.Operation]) -> tf.Tensor:
    for op in steps:
        if op.type == "Squeeze":
            tensor = tf.squeeze(tensor, op.get_attr("squeeze_dims"))
        else:
            tensor = (tf.transpose if op.type == "Transpose" else tf.expand_dims)(
                tensor, op.inputs[1]
            )
    return tensor


def _together(result: tf.Tensor, residual: tf.Tensor) -> list[tf.Tensor]:
    """Otherwise XLA may keep a residual's large source, and make it in the backward pass."""
    # A tape outside the traced function differentiates the graph, barrier and all.
    as_identity = {"XlaOptimizationBarrier": "IdentityN"}
    with tf_api.unrecorded(), result.graph.gradient_override_map(as_identity):
        return barrier([result, residual])


def is_product(node: Node) -> bool:
    """Without an activation, whose gradient would need the product again."""
    layer = node.operation
    return type(layer) in PRODUCTS and layer.activation is keras.activations.linear


def _forgets_input(layer: Any) -> bool:
    return kind_of(layer, ROWS) in _FORGETFUL or type(layer) in (layers.Add, *_RESHAPES)


def _where(is_on: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    return tf.where(is_on, gradient, tf.zeros((), gradient.dtype))
