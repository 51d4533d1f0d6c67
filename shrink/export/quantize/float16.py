"""Rewrites a graph's quantizable nodes in float16, and with them the cheap operators that follow.

Inputs, outputs, softmax, reductions and normalisation stay float32. So does any operator whose
values come near float16's limit: a CPU computes in float32 regardless, and would not show it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from shrink.export.graph import edit, files
from shrink.export.graph.edit import Builder, inputs_of, layer_of, weight_of
from shrink.export.quantize.nodes import RANGE, WEIGHTS, Form, moves_values, quantizable_nodes

_LIMIT = 65504 / 4  # with room for inputs that the calibration did not see
_FOLLOWERS = {
    *("Add", "Sub", "Mul", "Concat", "Pad", "AveragePool", "MatMul"),
    *("Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "HardSigmoid", "Tanh"),
}


class Float16Rewriter:
    """Makes variants of one model whose tensors have ranges, and rounds each weight once."""

    def __init__(self, model: ir.Model, folder: Path) -> None:
        self.model, self.quantizable = model, quantizable_nodes(model)
        self._rounded: Callable[..., ir.TensorProtocol | None]
        self._rounded = functools.cache(functools.partial(_rounded, folder=folder))

    def has_fast_form(self, node: ir.Node) -> bool:
        return all(map(self._fits, (*_float_inputs(node), *_floats(node.outputs))))

    def describe(self, node: ir.Node, form: Form) -> str:
        return "float16" if form == "fast" else "float16 weights"

    def variant(self, forms: Mapping[ir.Node, Form]) -> ir.Model:
        model = self.model.clone()
        add = Builder(model.graph)
        narrow: dict[ir.Value, ir.Value] = {}  # each tensor in float16
        computed_narrow: set[ir.Value] = set()

        def narrowed(value: ir.Value) -> ir.Value:
            if value not in narrow and value.is_initializer():
                narrow[value] = add.weight(self._rounded(weight_of(value)))
            elif value not in narrow:
                narrow[value] = add("Cast", value, to=ir.DataType.FLOAT16)
            return narrow[value]

        for original, node in zip(self.model.graph, list(model.graph), strict=True):
            add.layer, form = layer_of(node), forms.get(original)
            inputs, outputs = _float_inputs(node), _floats(node.outputs)
            follows = original not in self.quantizable and not computed_narrow.isdisjoint(inputs)
            follows &= node.op_type in _FOLLOWERS or moves_values(node)
            if form == "stored":
                for position in WEIGHTS[node.op_type][0]:
                    if self._fits(value := inputs_of(node)[position]):
                        wide = add("Cast", narrowed(value), to=ir.DataType.FLOAT)
                        node.replace_input_with(position, wide)
            elif form == "fast" or (follows and outputs and self.has_fast_form(node)):
                for position, given in enumerate(node.inputs):
                    if given is not None and given in inputs:
                        node.replace_input_with(position, narrowed(given))
                for value in outputs:  # `prune` drops the casts that nothing reads
                    uses, wide = value.uses(), add("Cast", value, to=ir.DataType.FLOAT)
                    edit.replace(value, wide, uses)
                    narrow[wide] = value
                    computed_narrow.add(wide)
        return edit.prune(model)

    def _fits(self, value: ir.Value) -> bool:
        if RANGE in value.meta:
            return bool(np.abs(value.meta[RANGE]).max() < _LIMIT)
        return self._rounded(weight_of(value)) is not None


def _float_inputs(node: ir.Node) -> list[ir.Value]:
    return _floats(inputs_of(node)[:1] if moves_values(node) else inputs_of(node))


def _floats(values: Sequence[ir.Value]) -> list[ir.Value]:
    return [value for value in values if RANGE in value.meta or edit.is_float_weight(value)]


def _rounded(weight: ir.TensorProtocol, folder: Path) -> ir.TensorProtocol | None:
    """The weight in float16, or None where it would overflow or vanish."""
    peak = max((np.abs(part).max(initial=0) for part in files.read_blocks(weight)), default=0)
    if not (peak == 0 or np.finfo(np.float16).tiny < peak < _LIMIT):
        return None
    if not isinstance(weight, ir.ExternalTensor):
        return ir.tensor(weight.numpy().astype(np.float16))
    parts = (part.astype(np.float16) for part in files.read_blocks(weight))
    return files.from_blocks(parts, weight.shape.numpy(), folder)
