"""Wraps parts of an ONNX graph in loops, which run a batch in pieces or an image in strips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper

from shrink.export.graph.network import Builder, Network, needed, reads, rename, value_info

_ONE_STRIP = 2**30


@dataclass(frozen=True)
class LoopEntry:
    """The tensors through which one stretch is traced. See `strips`."""

    index: str
    most: str
    count: str
    parts: tuple[str, ...]
    wholes: tuple[str, ...]


def link(network: Network, openings: Sequence[LoopEntry]) -> None:
    """Close the openings so that each stretch runs as a single strip. Counts stay outputs."""
    add, closed = Builder(network), set()
    for opening in openings:
        network.weights[opening.index] = np.array(0, np.int32)
        network.weights[opening.most] = np.array(_ONE_STRIP, np.int32)
        for part, whole in zip(opening.parts, opening.wholes, strict=True):
            add("Identity", part, output=whole)
        closed |= {opening.index, opening.most, *opening.wholes, *opening.parts}
    for values in (network.graph.input, network.graph.output):
        for position in reversed(range(len(values))):
            if values[position].name in closed:
                del values[position]
    network.set_nodes([*network.graph.node, *add.nodes])


def in_strips(network: Network, openings: Sequence[LoopEntry], heights: Sequence[int]) -> Network:
    """Run each stretch of a linked network in a loop over its strips."""
    network = network.copy()
    for opening, most in zip(openings, heights, strict=True):
        network.weights[opening.most] = np.array(most, np.int32)
        del network.weights[opening.index]
        add = Builder(network)
        number = network.fresh("t")
        add("Cast", number, to=TensorProto.INT32, output=opening.index)
        varying, body = {opening.index}, add.nodes
        for node in needed(network.graph.node, opening.parts):
            if not varying.isdisjoint(reads(node)):
                varying.update(node.output)
                body.append(node)
        body = _with_own_widening(network, body)
        add = Builder(network)
        count = add("Cast", opening.count, to=TensorProto.INT64)
        floats = [TensorProto.FLOAT] * len(opening.parts)
        _loop(add, count, number, body, opening.parts, floats, opening.wholes, axis=1)
        _drop_output(network, opening.count)
        network.set_nodes([*network.graph.node, *add.nodes])
    return network


def in_pieces(network: Network, rows: int) -> Network:
    """Run the whole graph on at most `rows` samples at a time."""
    network = network.copy()
    inputs = [value.name for value in network.graph.input]
    outputs = [value.name for value in network.graph.output]
    types = [value.type.tensor_type.elem_type for value in network.graph.output]
    inner = {name: network.fresh("t") for name in (*inputs, *outputs)}
    body = helper.make_graph(network.graph.node, "piece", [], [])
    rename(body, inner)
    add, number = Builder(network), network.fresh("t")
    start = add("Mul", number, np.array([rows]))
    end = add("Add", start, np.array([rows]))
    for name in inputs:
        add("Slice", name, start, end, np.array([0]), output=inner[name])
    nodes, add = [*add.nodes, *body.node], Builder(network)
    # An empty batch runs once too, since nothing can be joined from no pieces.
    size = add("Max", add("Gather", add("Shape", inputs[0]), np.array(0)), np.array(1))
    count = add("Div", add("Add", size, np.array(rows - 1)), np.array(rows))
    _loop(add, count, number, nodes, [inner[name] for name in outputs], types, outputs, axis=0)
    network.set_nodes(add.nodes)
    return network


def _with_own_widening(network: Network, body: list[NodeProto]) -> list[NodeProto]:
    """Add the nodes that widen `body`'s weights and inputs, which fuse only within one graph."""
    makers, made = network.producers(), {name for node in body for name in node.output}
    outer = (makers.get(name) for node in body for name in node.input if name not in made)
    return [*{n.name: n for n in outer if n and n.op_type == "DequantizeLinear"}.values(), *body]


def _drop_output(network: Network, name: str) -> None:
    del network.graph.output[[value.name for value in network.graph.output].index(name)]


def _loop(
    add: Builder,
    count: str,
    number: str,
    nodes: Sequence[NodeProto],
    parts: Sequence[str],
    types: Sequence[int],
    wholes: Sequence[str],
    axis: int,
) -> None:
    """Run `nodes` for each `number` below `count`, and join their `parts` into `wholes`."""
    fresh, inside = add.network.fresh, Builder(add.network)
    going, lists = fresh("t"), [fresh("t") for _ in parts]
    longer = [inside("SequenceInsert", *pair) for pair in zip(lists, parts, strict=True)]
    body = helper.make_graph(
        [*nodes, *inside.nodes, helper.make_node("Identity", [going], [again := fresh("t")])],
        "loop",
        [value_info(number, np.int64, ()), value_info(going, bool, ())],
        [value_info(again, bool, ())],
    )
    for before, after, kind in zip(lists, longer, types, strict=True):
        body.input.append(helper.make_tensor_sequence_value_info(before, kind, None))
        body.output.append(helper.make_tensor_sequence_value_info(after, kind, None))
    # A name may be made once in a graph and those around it.
    rename(body, {name: fresh("t") for node in nodes for name in node.output if name})
    empty = [add("SequenceEmpty", dtype=kind) for kind in types]
    full = add.several(
        "Loop", [fresh("t") for _ in parts], count, np.array(True), *empty, body=body
    )
    for name, whole in zip(full, wholes, strict=True):
        add("ConcatFromSequence", name, axis=axis, output=whole)
