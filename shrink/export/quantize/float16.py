"""Rewrites a graph's sites in float16, and with them the cheap operators that follow.

Inputs, outputs, softmax, reductions and normalisation stay float32. So does any operator whose
values come near float16's limit: a CPU computes in float32 regardless, and would not show it.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto

from shrink.export.graph.network import Builder, Network, from_blocks, layer_of, read_blocks
from shrink.export.quantize.nodes import Form, QuantizableNode, Range, moves_values

_LIMIT = 65504 / 4  # with room for inputs that the calibration did not see
_FOLLOWERS = {
    *("Add", "Sub", "Mul", "Concat", "Pad", "AveragePool", "MatMul"),
    *("Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "HardSigmoid", "Tanh"),
}


class Float16Rewriter:
    """Makes variants of one network, and rounds each weight once."""

    def __init__(
        self,
        network: Network,
        sites: Mapping[str, QuantizableNode],
        ranges: Mapping[str, Range],
        folder: Path,
    ) -> None:
        self.network, self.sites, self.ranges, self.folder = network, sites, ranges, folder
        self._rounded: dict[str, np.ndarray | None] = {}

    def has_fast_form(self, node: NodeProto) -> bool:
        return all(
            self._fits(name) for name in (*self._float_inputs(node), *self._floats(node.output))
        )

    def describe(self, node: NodeProto, form: Form) -> str:
        return "float16" if form == "fast" else "float16 weights"

    def variant(self, forms: Mapping[str, Form]) -> Network:
        network = self.network.copy()
        add = Builder(network)
        narrow: dict[str, str] = {}  # each tensor's name in float16
        made_narrow: set[str] = set()

        def narrowed(name: str) -> str:
            if name not in narrow and name in network.weights:
                narrow[name] = network.constant(self._round(name))
            elif name not in narrow:
                narrow[name] = add("Cast", name, to=TensorProto.FLOAT16)
            return narrow[name]

        for node in network.graph.node:
            add.layer, form = layer_of(node), forms.get(node.name)
            inputs, outputs = self._float_inputs(node), self._floats(node.output)
            follows = node.name not in self.sites and not made_narrow.isdisjoint(inputs)
            follows &= node.op_type in _FOLLOWERS or moves_values(node)
            if form == "stored":
                for position in self.sites[node.name].weights:
                    if self._fits(name := node.input[position]):
                        node.input[position] = add("Cast", narrowed(name), to=TensorProto.FLOAT)
            elif form == "fast" or (follows and outputs and self.has_fast_form(node)):
                node.input[:] = [narrowed(name) if name in inputs else name for name in node.input]
                for name in outputs:  # `set_nodes` drops the casts that nothing reads
                    narrow[name] = network.fresh("t")
                    add("Cast", narrow[name], to=TensorProto.FLOAT, output=name)
                node.output[:] = [narrow.get(name, name) for name in node.output]
                made_narrow.update(outputs)
            add.nodes.append(node)
        network.set_nodes(add.nodes)
        return network

    def _float_inputs(self, node: NodeProto) -> list[str]:
        return self._floats(node.input[:1] if moves_values(node) else node.input)

    def _floats(self, names: list[str]) -> list[str]:
        weights = self.network.weights
        return [n for n in names if n in self.ranges or (n in weights and weights[n].dtype == "f4")]

    def _fits(self, name: str) -> bool:
        if name in self.ranges:
            return max(map(abs, self.ranges[name])) < _LIMIT
        return self._round(name) is not None

    def _round(self, name: str) -> np.ndarray | None:
        """The weight in float16, or None where it would overflow or vanish."""
        if name not in self._rounded:
            weight = self.network.weights[name]
            parts = read_blocks(weight) if weight.ndim else [weight]
            peak = max((np.abs(part).max(initial=0) for part in parts), default=0)
            if not (peak == 0 or np.finfo(np.float16).tiny < peak < _LIMIT):
                self._rounded[name] = None
            elif isinstance(weight, np.memmap):
                narrow = (part.astype(np.float16) for part in read_blocks(weight))
                self._rounded[name] = from_blocks(narrow, weight.shape, self.folder)
            else:
                self._rounded[name] = weight.astype(np.float16)
        return self._rounded[name]
