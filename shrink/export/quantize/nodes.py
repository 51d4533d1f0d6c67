"""The operators of a graph whose weights can be stored in fewer bits, and their inputs' ranges."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
from onnx import NodeProto

from shrink.export.graph.network import (
    Builder,
    Network,
    attribute,
    declare_tokens,
    layer_of,
    value_info,
)

# How a site computes. "fast" is in the narrow type; "stored" widens its weights when it loads.
Form = Literal["fast", "stored", "float32"]
Range = tuple[float, float]

# For each operator: the inputs that are weights, and the axis of their output channels.
_WEIGHTS = {
    "Conv": ((1,), 0),
    "ConvTranspose": ((1,), 1),
    "MatMul": ((1,), 1),
    "Gather": ((0,), 0),
    "LSTM": ((1, 2), 1),
    "GRU": ((1, 2), 1),
    "RNN": ((1, 2), 1),
}
# These only move or select the values of their first input.
MOVERS = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "DepthToSpace"}
_LEAST_ELEMENTS = 128  # below this, the scales and extra operators outweigh the saving


@dataclass(frozen=True)
class QuantizableNode:
    kind: str
    layer: str
    weights: tuple[int, ...]  # positions among the node's inputs
    axis: int


def quantizable_nodes(network: Network) -> dict[str, QuantizableNode]:
    """By the name of the node."""
    found = {}
    for node in network.graph.node:
        positions, axis = _WEIGHTS.get(node.op_type, ((), 0))
        arrays = [network.weights.get(node.input[i], np.zeros(())) for i in positions]
        if not arrays or any(array.dtype != np.float32 for array in arrays):
            continue
        if node.op_type in ("MatMul", "Gather") and (
            arrays[0].ndim != 2 or attribute(node, "axis")
        ):
            continue
        if node.op_type == "Conv" or sum(array.size for array in arrays) >= _LEAST_ELEMENTS:
            found[node.name] = QuantizableNode(node.op_type, layer_of(node), positions, axis)
    return found


def moves_values(node: NodeProto) -> bool:
    is_nearest = node.op_type == "Resize" and attribute(node, "mode", b"nearest") == b"nearest"
    return node.op_type in MOVERS or is_nearest


def with_range_outputs(network: Network, tensors: list[str]) -> Network:
    """A graph whose outputs are the least and the greatest value of each tensor in turn."""
    probe = network.copy()
    add = Builder(probe)
    names = [add(kind, name, keepdims=0) for name in tensors for kind in ("ReduceMin", "ReduceMax")]
    del probe.graph.output[:]
    probe.graph.output.extend(value_info(name, np.float32, ()) for name in names)
    probe.set_nodes([*probe.graph.node, *add.nodes])
    return probe


def float_tensors(network: Network) -> list[str]:
    """Those that are computed, or fed, as float32."""
    draft = network.copy()
    draft.graph.input.extend(value_info(n, w.dtype, w.shape) for n, w in network.weights.items())
    declare_tokens(draft.graph)
    graph = onnx.shape_inference.infer_shapes(draft.model).graph
    values = (*network.graph.input, *graph.value_info, *graph.output)
    names = (v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT)
    return list(dict.fromkeys(names))


def without_rounding(network: Network) -> tuple[Network, dict[str, Range]]:
    """Take out quantization-aware training's simulated rounding, and return its ranges."""
    network, ranges = network.copy(), {}
    consumers = network.consumers()
    for clip in (node for node in network.graph.node if node.op_type == "Clip"):
        chain = [clip]
        for kind in ("Div", "Round", "Mul"):
            chain += [n for n in consumers[chain[-1].output[0]][:1] if n.op_type == kind]
        sole = all(len(consumers[node.output[0]]) == 1 for node in chain[:-1])
        if len(chain) == 4 and sole:
            names = (*clip.input[1:], chain[1].input[1], chain[3].input[1])
            values = [network.weights.get(name, np.zeros(0)) for name in names]
            if [value.size for value in values] == [1] * 4 and values[2] == values[3]:
                clip.output[0], chain[3].output[0] = chain[3].output[0], ""
                ranges[clip.output[0]] = (values[0].item(), values[1].item())
    network.set_nodes(network.graph.node)
    return network, ranges


def learned_ranges(
    network: Network, by_layer: Mapping[str, Range], known: Mapping[str, Range]
) -> dict[str, Range]:
    """The ranges of the `known` tensors, the outputs of `by_layer`, and what is made of them."""
    ranges = {v.name: by_layer[v.name] for v in network.graph.input if v.name in by_layer}
    consumers = network.consumers()

    def ends_layer(name: str, layer: str) -> bool:
        return all(
            ends_layer(node.output[0], layer) if moves_values(node) else layer_of(node) != layer
            for node in consumers[name]
        )

    for node in network.graph.node:
        layer, output = layer_of(node), node.output[0]
        learned = by_layer.get(layer, by_layer.get(layer.rpartition("/")[2]))
        if output in known:
            learned = known[output]
        elif moves_values(node):
            learned = ranges.get(node.input[0])
        elif learned and not ends_layer(output, layer):
            continue
        if learned:
            ranges[output] = learned
    return ranges
