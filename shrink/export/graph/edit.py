"""Edits of an `onnx_ir` graph. A node's name is its Keras layer's, a slash and a number."""

import uuid
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

OPSET = 18  # the highest that tf2onnx writes

Uses = Collection[tuple[ir.Node, int]]  # nodes, each with the position of its input


class Builder:
    """Appends nodes to a graph, which `prune` then sorts. Arrays become weights."""

    def __init__(self, graph: ir.Graph, layer: str = "") -> None:
        self.graph, self.layer = graph, layer

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def several(self, kind: str, count: int, *inputs: Any, **attrs: Any) -> Sequence[ir.Value]:
        values = [x if isinstance(x, ir.Value) else self.weight(x) for x in inputs]
        name = f"{self.layer}/"  # numbered when it is saved
        return ir.node(kind, values, attrs, num_outputs=count, name=name, graph=self.graph).outputs

    def weight(self, array: Any) -> ir.Value:
        value = ir.val(uuid.uuid4().hex, const_value=ir.tensor(array))
        self.graph.register_initializer(value)
        return value


def layer_of(node: ir.Node) -> str:
    """The Keras layer that the node came from, or an empty string."""
    return (node.name or "").rpartition("/")[0]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Without the optional ones that are absent."""
    return [value for value in node.inputs if value is not None]


def weight_of(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value


def is_float_weight(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.dtype == ir.DataType.FLOAT


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if no other node, loop or caller does."""
    nodes = value.consumers()
    is_sole = len(nodes) == 1 and nodes[0].graph is value.graph and not value.is_graph_output()
    return nodes[0] if is_sole else None


def freeze(graph: ir.Graph, value: ir.Value, weight: ir.TensorProtocol | np.ndarray) -> None:
    """Turn an input of the graph into a weight."""
    graph.inputs.remove(value)
    value.const_value = ir.tensor(weight)
    graph.register_initializer(value)


def replace(old: ir.Value, new: ir.Value, uses: Uses | None = None) -> None:
    """Give `new` the name, type, range and readers of `old`: all of them, or only `uses`."""
    for node, index in old.uses() if uses is None else uses:
        node.replace_input_with(index, new)
    if old.is_graph_output() and (graph := old.graph) is not None:
        graph.outputs[graph.outputs.index(old)] = new
    new.name, old.name, new.type, new.shape = old.name, uuid.uuid4().hex, old.type, old.shape
    new.meta.update(old.meta)


def prune(model: ir.Model) -> ir.Model:
    """Sort the nodes, and drop the nodes and weights that no output needs.

    `RemoveUnusedNodesPass` would also drop a recurrent operator's unread states, whose ranges
    decide whether it is safe in float16.
    """
    graph = model.graph
    graph.sort()
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output()):
            del graph.initializers[name]
    return model


def forget_types(model: ir.Model) -> None:
    """Keep only the types that inference cannot find. An edit may have made the others stale."""
    for graph in model.graphs():
        for value in (*graph.initializers.values(), *(v for node in graph for v in node.outputs)):
            if not value.is_graph_output():
                value.type = value.shape = None
        for node in graph:
            if node.op_type == "Tokenizer":  # without its type, onnx up to 1.22 crashes
                node.outputs[0].dtype = ir.DataType.STRING
