"""Keeps a large Dense kernel's gradient as its two factors, for an update in blocks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, tf_api
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.analysis.stock import is_plain
from shrink.runtime.scheduling.calls import Values
from shrink.runtime.scheduling.lean_update import OuterProduct, is_large

_ELEMENTWISE = (type(None), keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


def factorable_nodes(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.nodes
        if type(layer := node.operation) is keras.layers.Dense
        and is_plain(layer)
        and any(layer.kernel is weight for weight in layer.trainable_weights)
        and is_large(layer.kernel)
        and layer.compute_dtype == layer.variable_dtype
        and layer.kernel.constraint is None
        and type(layer.kernel.regularizer) in _ELEMENTWISE
        and not graph.tensors[node.inputs[0]].sparse
    ]


class FactoredKernels:
    def __init__(self, graph: Graph | None) -> None:
        self._nodes = factorable_nodes(graph) if graph else []
        # By the kernel's id, for each call of its layer.
        self._inputs: dict[int, list[tf.Tensor]] = {}
        # Likewise: the product, and the layer's input if that needs a gradient.
        self.sources: dict[int, list[list[tf.Tensor]]] = {}

    def replacements(
        self, watch: Callable[[tf.Tensor], None]
    ) -> dict[Node, Callable[[Values], None]]:
        return {node: functools.partial(self._run, node, watch) for node in self._nodes}

    def _run(self, node: Node, watch: Callable[[tf.Tensor], None], values: Values) -> None:
        layer, given = node.operation, values[node.inputs[0]]
        with tf.name_scope(layer.name):
            x = tf.identity(tf.cast(given, layer.compute_dtype))
            product = keras.ops.matmul(x, tf.stop_gradient(keras_api.current_value(layer.kernel)))
            watch(product)
            self._inputs.setdefault(id(layer.kernel), []).append(x)
            sources = [product, x] if tf_api.is_watched(x) else [product]
            self.sources.setdefault(id(layer.kernel), []).append(sources)
            output = layer.activation(
                product + layer.bias if layer.use_bias else tf.identity(product)
            )
        keras_api.set_mask(output, keras_api.mask_of(given))
        values[node.outputs[0]] = output

    def complete(self, gradients: dict[int, Any], factors: dict[int, Any]) -> dict[int, Any]:
        """Add the kernels' gradients, given the gradients of `sources`."""
        gradients = dict(gradients)
        for key, found in factors.items():
            calls = [
                (x, g) for x, g in zip(self._inputs[key], found, strict=True) if g[0] is not None
            ]
            if not calls:
                continue
            # The sum of the calls' products is one product over all their rows.
            x, dy = (
                tf.concat([tf.reshape(t, [-1, t.shape[-1]]) for t in tensors], axis=0)
                for tensors in ([x for x, _ in calls], [g[0] for _, g in calls])
            )
            if gradients.get(key) is None:
                outgoing = [g for _, (_, *later) in calls for g in later if g is not None]
                gradients[key] = OuterProduct(x, dy, outgoing)
            else:  # a block, the loss or another layer uses this kernel too
                gradients[key] = tf.matmul(x, dy, transpose_a=True) + gradients[key]
        return gradients

    @staticmethod
    def hold_back(gradient: Any, auxiliary: tf.Tensor) -> bool:
        """Whether the update adds the regularizer's gradient itself, once `auxiliary` is known."""
        if isinstance(gradient, OuterProduct) and isinstance(gradient.after, list):
            gradient.after.append(auxiliary)
            return True
        return False

    @staticmethod
    def scaled(gradient: OuterProduct, factor: tf.Tensor) -> OuterProduct:
        return dataclasses.replace(gradient, output_gradient=gradient.output_gradient * factor)
