"""Rewrites a graph's sites in int8, with standard operators only.

A fast Conv sits between QuantizeLinear and DequantizeLinear pairs, which runtimes fuse, and needs
its input's and output's ranges. A fast MatMul is a MatMulInteger, on a calibrated input where its
range is known and a dynamic one otherwise. A fast Gather widens only the rows that it reads.

onnxruntime's own quantizer has one method for a whole graph, and loads every weight for each try.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto

from shrink.export.graph.network import Builder, Network, blocks, from_blocks, layer_of, read_blocks
from shrink.export.quantize.nodes import Form, QuantizableNode, Range, moves_values

# Without VNNI, x86 adds pairs of products in 16 bits, which weights of eight bits overflow.
_FAST_LEVELS, _STORED_LEVELS = 63, 127
_JOINS = ("Add", "Concat")

Scale = tuple[np.float32, np.uint8]  # and zero point


class Int8Rewriter:
    """Makes variants of one network, and rounds each weight once."""

    def __init__(
        self,
        network: Network,
        sites: Mapping[str, QuantizableNode],
        ranges: Mapping[str, Range],
        folder: Path,
    ) -> None:
        self.network, self.sites, self.ranges, self.folder = network, sites, ranges, folder
        self.consumers, self.producers = network.consumers(), network.producers()
        self._rounded: dict[tuple[str, int, int], tuple[np.ndarray, np.ndarray]] = {}

    def has_fast_form(self, node: NodeProto) -> bool:
        if node.op_type == "Conv":
            known = node.input[0] in self.ranges and self.activated(node) in self.ranges
            return known and set(node.input[2:]) <= self.network.weights.keys()
        return node.op_type in ("MatMul", "Gather")

    def describe(self, node: NodeProto, form: Form) -> str:
        if form == "stored" or node.op_type == "Gather":
            return "int8 weights"
        return "calibrated int8" if node.input[0] in self.ranges else "dynamic int8"

    def activated(self, node: NodeProto) -> str:
        """The node's output, after the clipping that quantization does anyway."""
        (after, *others) = self.consumers[node.output[0]]
        clips = after.op_type in ("Relu", "Clip") and not others
        return str(after.output[0] if clips else node.output[0])

    def rounded(self, name: str, axis: int, levels: int) -> tuple[np.ndarray, np.ndarray]:
        """A weight in int8, and the scale of each channel, shaped to multiply it."""
        if (name, axis, levels) not in self._rounded:
            weight = self.network.weights[name]
            others = tuple(a for a in range(weight.ndim) if a != axis)
            peaks = [np.abs(part).max(others, keepdims=True) for part in read_blocks(weight)]
            peak = np.concatenate(peaks) if axis == 0 else np.max(peaks, axis=0)
            scale = np.where(peak > 1e-30, peak / levels, 1).astype(np.float32)
            parts = (
                np.rint(part / (scale[rows] if axis == 0 else scale)).astype(np.int8)
                for rows, part in zip(blocks(weight.shape), read_blocks(weight), strict=True)
            )
            self._rounded[name, axis, levels] = from_blocks(parts, weight.shape, self.folder), scale
        return self._rounded[name, axis, levels]

    def variant(self, forms: Mapping[str, Form]) -> Network:
        return _Variant(self, forms).network


class _Variant:
    def __init__(self, source: Int8Rewriter, forms: Mapping[str, Form]) -> None:
        self.source, self.network = source, source.network.copy()
        self.add = Builder(self.network)
        self.scales: dict[str, Scale] = {}  # of the tensors that a DequantizeLinear makes
        self.copies: dict[str, str] = {}  # of float tensors, in 8 bits
        for node in self.network.graph.node:
            self.add.layer = layer_of(node)
            form, scale = forms.get(node.name, "float32"), None
            if form == "fast" and node.op_type == "MatMul":
                self._matmul(node)
            elif form == "fast" and node.op_type == "Gather":
                self._gather(node)
            else:
                if form == "fast":
                    self._conv(node)
                elif form == "stored":
                    self._stored(node, source.sites[node.name])
                elif moves_values(node):
                    scale = self.scales.get(node.input[0])
                elif node.op_type in _JOINS and set(node.input) <= self.scales.keys():
                    self._quantize_result(node)
                self._keep(node, scale or self.scales.get(node.output[0]))
        self.network.set_nodes(self.add.nodes)

    def _keep(self, node: NodeProto, scale: Scale | None) -> None:
        self.add.nodes.append(node)
        if scale:
            name, node.output[0] = node.output[0], self.network.fresh("t")
            self._round_trip(node.output[0], scale, name)

    def _round_trip(self, name: str, scale: Scale, output: str | None = None) -> str:
        narrow = self._quantize(name, scale)
        output = self.add("DequantizeLinear", narrow, *scale, output=output)
        self.scales[output] = scale
        return output

    def _quantize(self, name: str, scale: Scale) -> str:
        maker = self.source.producers.get(name)
        while maker and maker.op_type != "MaxPool" and moves_values(maker):
            maker = self.source.producers.get(maker.input[0])
        if maker and maker.op_type == "MaxPool" and name not in self.scales:
            # onnxruntime would quantize before the pooling, which is then many times slower.
            name, scale = self.add("Mul", name, 1 / scale[0]), (np.float32(1), scale[1])
        return self.add("QuantizeLinear", name, *scale)

    def _scale_of(self, name: str) -> Scale:
        if name in self.scales:
            return self.scales[name]
        low, high = min(self.source.ranges[name][0], 0), max(self.source.ranges[name][1], 0)
        step = (high - low) / 255 or 1.0
        return np.float32(step), np.uint8(round(-low / step))

    def _quantize_result(self, node: NodeProto) -> None:
        if (name := self.source.activated(node)) in self.source.ranges:
            self.scales[name] = self._scale_of(name)

    def _conv(self, node: NodeProto) -> None:
        x = node.input[0]
        scale = self._scale_of(x)
        if x not in self.scales:
            node.input[0] = self.copies[x] = self.copies.get(x) or self._round_trip(x, scale)
        kernel, steps = self.source.rounded(node.input[1], 0, _FAST_LEVELS)
        if len(node.input) > 2:
            bias = self.network.weights[node.input[2]]
            # A channel whose weights have all but vanished would overflow its bias.
            least = (np.abs(bias) / (scale[0] * 2**30)).reshape(steps.shape)
            if (least > steps).any():
                wider = np.maximum(steps, least)
                kernel, steps = np.rint(kernel * (steps / wider)).astype(np.int8), wider
            unit = scale[0] * steps.ravel()
            whole = np.rint(bias / unit).astype(np.int32)
            node.input[2] = self.add("DequantizeLinear", whole, unit, axis=0)
        zeros = np.zeros(len(kernel), np.int8)
        node.input[1] = self.add("DequantizeLinear", kernel, steps.ravel(), zeros, axis=0)
        self._quantize_result(node)

    def _matmul(self, node: NodeProto) -> None:
        add, x = self.add, node.input[0]
        kernel, steps = self.source.rounded(node.input[1], 1, _FAST_LEVELS)
        if x in self.source.ranges:
            step, zero = map(self.network.constant, self._scale_of(x))
            narrow = self._quantize(x, self._scale_of(x))
        else:
            names = [self.network.fresh("t") for _ in range(3)]
            narrow, step, zero = add.several("DynamicQuantizeLinear", names, x)
        product = add("Cast", add("MatMulInteger", narrow, kernel, zero), to=TensorProto.FLOAT)
        add("Mul", product, add("Mul", step, steps.ravel()), output=node.output[0])

    def _gather(self, node: NodeProto) -> None:
        add, indices = self.add, node.input[1]
        table, steps = self.source.rounded(node.input[0], 0, _STORED_LEVELS)
        rows = add("Cast", add("Gather", table, indices), to=TensorProto.FLOAT)
        add("Mul", rows, add("Gather", steps, indices), output=node.output[0])

    def _stored(self, node: NodeProto, site: QuantizableNode) -> None:
        # Runtimes fold Cast and Mul once, at loading. They would run DequantizeLinear every time.
        for position in site.weights:
            weight, steps = self.source.rounded(node.input[position], site.axis, _STORED_LEVELS)
            widened = self.add("Cast", weight, to=TensorProto.FLOAT)
            node.input[position] = self.add("Mul", widened, steps)
