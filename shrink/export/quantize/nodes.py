"""The quantizable nodes of a graph, and the ranges of its tensors.

A tensor's range lies in its `meta`, so that it follows the tensor into every clone of the model.
"""

from collections.abc import Mapping
from typing import Literal

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from shrink.export.graph import edit
from shrink.export.graph.edit import inputs_of, layer_of, weight_of

# How a node computes: "fast" in the narrow type, "stored" in float32 on weights widened at loading.
Form = Literal["fast", "stored", "float32"]
Range = tuple[float, float]
LayerRanges = Mapping[str, Range] | None  # that quantization-aware training learned
RANGE = "range"  # the key in `meta`

# For each operator: the inputs that are weights, and the axis of their output channels.
WEIGHTS = {
    "Conv": ((1,), 0),
    "ConvTranspose": ((1,), 1),
    "MatMul": ((1,), 1),
    "Gather": ((0,), 0),
    "LSTM": ((1, 2), 1),
    "GRU": ((1, 2), 1),
    "RNN": ((1, 2), 1),
}
_MOVERS = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "DepthToSpace"}
LEAST_ELEMENTS = 128  # below this, the scales and extra operators outweigh the saving


def quantizable_nodes(model: ir.Model) -> dict[ir.Node, list[ir.TensorProtocol]]:
    """The nodes whose weights can be stored in fewer bits, each with those weights."""
    found = {}
    for node in (node for node in model.graph if node.op_type in WEIGHTS):
        values = [inputs_of(node)[position] for position in WEIGHTS[node.op_type][0]]
        if not all(map(edit.is_float_weight, values)):
            continue
        weights = list(map(weight_of, values))
        is_matrix = weights[0].shape.rank() == 2 and not node.attributes.get_int("axis")
        if node.op_type in ("MatMul", "Gather") and not is_matrix:
            continue
        if node.op_type == "Conv" or sum(weight.size for weight in weights) >= LEAST_ELEMENTS:
            found[node] = weights
    return found


def moves_values(node: ir.Node) -> bool:
    """Whether the node only moves or selects the values of its first input."""
    if node.op_type == "Resize":
        return node.attributes.get_string("mode", "nearest") == "nearest"
    return node.op_type in _MOVERS


def activations(model: ir.Model) -> list[ir.Value]:
    """The tensors that are fed or computed, outside loops."""
    return [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]


def range_probe(model: ir.Model) -> tuple[ir.Model, list[ir.Value]]:
    """A model whose outputs are the least and greatest value of each float32 tensor, and those."""
    probe, floats = model.clone(), []
    edit.forget_types(probe)
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(probe)
    probe.graph.outputs.clear()
    for value, clone in zip(activations(model), activations(probe), strict=True):
        if clone.dtype == ir.DataType.FLOAT:
            floats.append(value)
            for kind in ("ReduceMin", "ReduceMax"):
                bound = edit.Builder(probe.graph)(kind, clone, keepdims=0)
                bound.dtype, bound.shape = ir.DataType.FLOAT, ir.Shape(())
                probe.graph.outputs.append(bound)
    return edit.prune(probe), floats


def remove_fake_quantization(model: ir.Model) -> None:
    """Take out quantization-aware training's simulated rounding, and keep its ranges."""
    for clip in [node for node in model.graph if node.op_type == "Clip"]:
        chain = [clip]
        for kind in ("Div", "Round", "Mul"):
            if (after := edit.sole_consumer(chain[-1].outputs[0])) and after.op_type == kind:
                chain.append(after)
        if len(chain) == 4:
            values = [*inputs_of(clip)[1:], inputs_of(chain[1])[1], inputs_of(chain[3])[1]]
            scalars = (w for value in values if (w := value.const_value) and w.size == 1)
            numbers = [scalar.numpy().item() for scalar in scalars]
            if len(numbers) == 4 and numbers[2] == numbers[3]:
                edit.replace(chain[3].outputs[0], clip.outputs[0])
                clip.outputs[0].meta[RANGE] = (numbers[0], numbers[1])
    edit.prune(model)


def apply_layer_ranges(model: ir.Model, by_layer: Mapping[str, Range]) -> None:
    """Give inputs and layers' outputs their ranges, and pass ranges on where values only move."""

    def ends_layer(value: ir.Value, layer: str) -> bool:
        return all(
            ends_layer(node.outputs[0], layer) if moves_values(node) else layer_of(node) != layer
            for node in value.consumers()
        )

    for value in model.graph.inputs:
        if value.name in by_layer:
            value.meta[RANGE] = by_layer[str(value.name)]
    for node in model.graph:
        layer, output = layer_of(node), node.outputs[0]
        learned = by_layer.get(layer, by_layer.get(layer.rpartition("/")[2]))
        if moves_values(node):
            learned = inputs_of(node)[0].meta.get(RANGE)
        if learned and (moves_values(node) or ends_layer(output, layer)):
            output.meta.setdefault(RANGE, learned)
