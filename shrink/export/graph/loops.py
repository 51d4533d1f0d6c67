"""Wraps parts of an ONNX graph in loops, over micro-batches or over the strips of an image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from shrink.export.graph import edit
from shrink.export.graph.edit import Builder, inputs_of

_ONE_STRIP = 2**30  # a height that no image reaches


@dataclass(frozen=True)
class LoopPorts:
    """The names of the extra inputs and outputs that a stretch is traced with. See `strips`."""

    index: str  # input: the strip's number
    height: str  # input: the most positions that a strip owns
    count: str  # output: the number of strips
    parts: tuple[str, ...]  # outputs: what the strip owns of each result
    wholes: tuple[str, ...]  # inputs: each result, joined over all strips


def link(model: ir.Model, stretches: Sequence[LoopPorts]) -> ir.Model:
    """Connect the ports so that each stretch runs as a single strip. Counts stay outputs."""
    graph, values = model.graph, ir.convenience.create_value_mapping(model.graph)
    for ports in stretches:
        edit.freeze(graph, values[ports.index], np.array(0, np.int32))
        edit.freeze(graph, values[ports.height], np.array(_ONE_STRIP, np.int32))
        for part, whole in zip(ports.parts, ports.wholes, strict=True):
            graph.inputs.remove(values[whole])
            graph.outputs.remove(values[part])
            edit.replace(values[whole], Builder(graph)("Identity", values[part]))
    return edit.prune(model)


def in_strips(model: ir.Model, stretches: Sequence[LoopPorts], heights: Sequence[int]) -> ir.Model:
    """Run each stretch of a linked model in a loop over its strips."""
    model = model.clone()
    graph = model.graph
    for ports, height in zip(stretches, heights, strict=True):
        values = ir.convenience.create_value_mapping(graph)
        values[ports.height].const_value = ir.tensor(np.array(height, np.int32))
        links = [node for node in graph if node.outputs[0].name in ports.wholes]
        varying, nodes = {values[ports.index]}, []
        for node in graph:
            if node not in links and not varying.isdisjoint(_reads(node)):
                varying.update(node.outputs)
                nodes.append(node)
        inside, number = _body(graph, nodes)
        edit.replace(values[ports.index], inside("Cast", number, to=ir.DataType.INT32))
        _copy_dequantizers(inside, nodes)
        add, parts = Builder(graph), [inputs_of(node)[0] for node in links]
        for part in parts:
            part.type = ir.TensorType(ir.DataType.FLOAT)
        count = add("Cast", values[ports.count], to=ir.DataType.INT64)
        for node, whole in zip(links, _loop(add, count, inside, parts, axis=1), strict=True):
            edit.replace(node.outputs[0], whole)
        graph.remove(links, safe=True)
        graph.outputs.remove(values[ports.count])
        edit.prune(model)
    return model


def in_micro_batches(model: ir.Model, rows: int) -> ir.Model:
    """Run the whole graph on at most `rows` samples at a time."""
    model = model.clone()
    graph, parts = model.graph, list(model.graph.outputs)
    inside, number = _body(graph, list(graph))
    start = inside("Mul", number, [rows])
    end = inside("Add", start, [rows])
    for value in graph.inputs:
        uses, sliced = value.uses(), inside("Slice", value, start, end, [0])
        for node, index in uses:
            node.replace_input_with(index, sliced)
    add = Builder(graph)
    # An empty batch runs once too, since an empty sequence cannot be concatenated.
    size = add("Max", add("Gather", add("Shape", graph.inputs[0]), 0), 1)
    count = add("Div", add("Add", size, rows - 1), rows)
    for part, whole in zip(parts, _loop(add, count, inside, parts, axis=0), strict=True):
        edit.replace(part, whole, uses=())
    return edit.prune(model)


def _reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and whatever its loops and branches read."""
    bodies = (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    return inputs_of(node) + [value for body in bodies for each in body for value in _reads(each)]


def _copy_dequantizers(inside: Builder, nodes: Sequence[ir.Node]) -> None:
    """Dequantize weights and inputs inside the loop: operators fuse only within one graph."""
    for value in dict.fromkeys(value for node in nodes for value in inputs_of(node)):
        maker = value.producer()
        if maker and maker.op_type == "DequantizeLinear" and maker.graph is not inside.graph:
            copy = inside(maker.op_type, *maker.inputs, **maker.attributes)
            for node, index in value.uses():
                if node.graph is inside.graph:
                    node.replace_input_with(index, copy)


def _body(graph: ir.Graph, nodes: Sequence[ir.Node]) -> tuple[Builder, ir.Value]:
    """Move `nodes` into a loop's body. Return its builder and the iteration's number."""
    graph.remove(nodes)
    number, going = ir.val(None, ir.DataType.INT64, ()), ir.val(None, ir.DataType.BOOL, ())
    inside = Builder(ir.Graph([number, going], [], nodes=nodes))
    again = inside("Identity", going)
    again.type, again.shape = going.type, going.shape
    inside.graph.outputs.append(again)
    return inside, number


def _loop(
    add: Builder, count: ir.Value, inside: Builder, parts: Sequence[ir.Value], axis: int
) -> list[ir.Value]:
    """Run the body `count` times, and concatenate each of its `parts` along `axis`."""
    for part in parts:
        assert part.type is not None
        before = ir.val(None, type=ir.SequenceType(part.type))
        after = inside("SequenceInsert", before, part)
        after.type = before.type
        inside.graph.inputs.append(before)
        inside.graph.outputs.append(after)
    empty = [add("SequenceEmpty", dtype=part.dtype) for part in parts]
    full = add.several("Loop", len(parts), count, np.array(True), *empty, body=inside.graph)
    return [add("ConcatFromSequence", sequence, axis=axis) for sequence in full]
