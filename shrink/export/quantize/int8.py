"""Rewrites a graph's quantizable nodes in int8, with standard operators only.

A fast Conv sits between QuantizeLinear and DequantizeLinear pairs, which runtimes fuse, and needs
its input's and output's ranges. A fast MatMul is a MatMulInteger, on a calibrated input where its
range is known and a dynamic one otherwise. A fast Gather widens only the rows that it reads.

onnxruntime's own quantizer has one method for a whole graph, and loads every weight for each try.
"""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from shrink.export.graph import edit, files
from shrink.export.graph.edit import Builder, inputs_of, layer_of, weight_of
from shrink.export.quantize.nodes import RANGE, WEIGHTS, Form, moves_values

# Without VNNI, x86 adds pairs of products in 16 bits, which weights of eight bits overflow.
_FAST_LEVELS, _STORED_LEVELS = 63, 127
_LARGEST_BIAS = 2**30  # in int32, with room for the products that are added to it
_JOINS = ("Add", "Concat")

Scale = tuple[np.float32, np.uint8]  # and zero point


class Int8Rewriter:
    """Makes variants of one model, and rounds each weight once."""

    def __init__(self, model: ir.Model, folder: Path) -> None:
        self.model = model
        self.rounded: Callable[..., tuple[ir.TensorProtocol, np.ndarray]]
        self.rounded = functools.cache(functools.partial(_rounded, folder=folder))

    def has_fast_form(self, node: ir.Node) -> bool:
        if node.op_type == "Conv":
            x, *weights = inputs_of(node)
            is_calibrated = RANGE in x.meta and RANGE in _activated(node).meta
            return is_calibrated and all(value.is_initializer() for value in weights)
        return node.op_type in ("MatMul", "Gather")

    def describe(self, node: ir.Node, form: Form) -> str:
        if form == "stored" or node.op_type == "Gather":
            return "int8 weights"
        return "calibrated int8" if RANGE in inputs_of(node)[0].meta else "dynamic int8"

    def variant(self, forms: Mapping[ir.Node, Form]) -> ir.Model:
        model = self.model.clone()
        variant = _Variant(self, Builder(model.graph))
        for original, node in zip(self.model.graph, list(model.graph), strict=True):
            variant.rewrite(node, forms.get(original, "float32"))
        return edit.prune(model)


class _Variant:
    """Rewrites the nodes of one graph, in their order."""

    def __init__(self, rewriter: Int8Rewriter, add: Builder) -> None:
        self.rounded, self.add = rewriter.rounded, add
        self.scales: dict[ir.Value, Scale] = {}  # of tensors that are, or will be, in 8 bits
        self.copies: dict[ir.Value, ir.Value] = {}  # of float tensors, in 8 bits

    def rewrite(self, node: ir.Node, form: Form) -> None:
        self.add.layer, inputs, output = layer_of(node), inputs_of(node), node.outputs[0]
        if form == "fast" and node.op_type != "Conv":
            edit.replace(output, (self._gather if node.op_type == "Gather" else self._matmul)(node))
        elif form == "fast":
            self._conv(node)
        elif form == "stored":
            self._stored(node)
        elif moves_values(node) and inputs[0] in self.scales:
            self.scales[output] = self.scales[inputs[0]]
        elif node.op_type in _JOINS and set(inputs) <= self.scales.keys():
            self._quantize_result(node)
        if output in self.scales:
            uses = output.uses()
            edit.replace(output, self._round_trip(output), uses)

    def _round_trip(self, value: ir.Value) -> ir.Value:
        scale = self._scale_of(value)
        result = self.add("DequantizeLinear", self._quantize(value), *scale)
        self.scales[result] = scale
        return result

    def _quantize(self, value: ir.Value) -> ir.Value:
        maker, (step, zero) = value.producer(), self._scale_of(value)
        while maker and maker.op_type != "MaxPool" and moves_values(maker):
            maker = inputs_of(maker)[0].producer()
        if maker and maker.op_type == "MaxPool" and value not in self.scales:
            # onnxruntime would quantize before the pooling, which is then many times slower.
            value, step = self.add("Mul", value, 1 / step), np.float32(1)
        return self.add("QuantizeLinear", value, step, zero)

    def _scale_of(self, value: ir.Value) -> Scale:
        if value in self.scales:
            return self.scales[value]
        low, high = min(value.meta[RANGE][0], 0), max(value.meta[RANGE][1], 0)
        step = (high - low) / 255 or 1.0
        return np.float32(step), np.uint8(round(-low / step))

    def _quantize_result(self, node: ir.Node) -> None:
        if RANGE in (value := _activated(node)).meta:
            self.scales[value] = self._scale_of(value)

    def _conv(self, node: ir.Node) -> None:
        x, weight, *biases = inputs_of(node)
        x_step, _ = self._scale_of(x)
        if x not in self.scales:
            self.copies[x] = self.copies.get(x) or self._round_trip(x)
            node.replace_input_with(0, self.copies[x])
        kernel, steps = self.rounded(weight_of(weight), 0, _FAST_LEVELS)
        if biases:
            bias = files.array_of(weight_of(biases[0]))
            # A channel whose weights have all but vanished would overflow its bias.
            least = (np.abs(bias) / (x_step * _LARGEST_BIAS)).reshape(steps.shape)
            if (least > steps).any():
                wider = np.maximum(steps, least)
                codes = np.rint(files.array_of(kernel) * (steps / wider)).astype(np.int8)
                kernel, steps = ir.tensor(codes), wider
            unit = x_step * steps.ravel()
            whole = np.rint(bias / unit).astype(np.int32)
            node.replace_input_with(2, self.add("DequantizeLinear", whole, unit, axis=0))
        scale = steps.ravel(), np.zeros(steps.size, np.int8)
        node.replace_input_with(1, self.add("DequantizeLinear", kernel, *scale, axis=0))
        self._quantize_result(node)

    def _matmul(self, node: ir.Node) -> ir.Value:
        add, (x, weight) = self.add, inputs_of(node)
        kernel, steps = self.rounded(weight_of(weight), 1, _FAST_LEVELS)
        if RANGE in x.meta:
            narrow, step, zero = self._quantize(x), *map(add.weight, self._scale_of(x))
        else:
            narrow, step, zero = add.several("DynamicQuantizeLinear", 3, x)
        product = add("Cast", add("MatMulInteger", narrow, kernel, zero), to=ir.DataType.FLOAT)
        return add("Mul", product, add("Mul", step, steps.ravel()))

    def _gather(self, node: ir.Node) -> ir.Value:
        add, (weight, indices) = self.add, inputs_of(node)
        table, steps = self.rounded(weight_of(weight), 0, _STORED_LEVELS)
        rows = add("Cast", add("Gather", table, indices), to=ir.DataType.FLOAT)
        return add("Mul", rows, add("Gather", steps, indices))

    def _stored(self, node: ir.Node) -> None:
        # Runtimes fold Cast and Mul once, at loading. They would run DequantizeLinear every time.
        positions, axis = WEIGHTS[node.op_type]
        for position in positions:
            codes, steps = self.rounded(weight_of(inputs_of(node)[position]), axis, _STORED_LEVELS)
            widened = self.add("Cast", codes, to=ir.DataType.FLOAT)
            node.replace_input_with(position, self.add("Mul", widened, steps))


def _activated(node: ir.Node) -> ir.Value:
    """The node's output, after a Relu or Clip, whose clipping quantization does anyway."""
    after = edit.sole_consumer(node.outputs[0])
    return (after if after and after.op_type in ("Relu", "Clip") else node).outputs[0]


def _rounded(
    weight: ir.TensorProtocol, axis: int, levels: int, folder: Path
) -> tuple[ir.TensorProtocol, np.ndarray]:
    """A weight in int8, and the scale of each channel, shaped to multiply it."""
    shape = weight.shape.numpy()
    others = tuple(a for a in range(len(shape)) if a != axis)
    peaks = [np.abs(part).max(others, keepdims=True) for part in files.read_blocks(weight)]
    peak = np.concatenate(peaks) if axis == 0 else np.max(peaks, axis=0)
    scale = np.where(peak > 1e-30, peak / levels, 1).astype(np.float32)
    parts = (
        np.rint(part / (scale[rows] if axis == 0 else scale)).astype(np.int8)
        for rows, part in zip(files.blocks(shape), files.read_blocks(weight), strict=True)
    )
    return files.from_blocks(parts, shape, folder), scale
