"""Traces a model so that stretches of it can run in strips, at any size.

A stretch is traced for one strip, whose number and height are inputs. What the strip owns of each
result is an output, and the whole result comes back in as an input. `loops.link` and
`loops.in_strips` connect these ports in the ONNX graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from shrink.export.graph.loops import LoopPorts
from shrink.export.tracing.signature import Port, Signature, spatial_axes
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.analysis.locality import Local, links_along, locality
from shrink.runtime.tiling import windows


@dataclass(frozen=True)
class StripSpan:
    """The nodes from `first` until before `end` run in strips along axis 1."""

    first: int
    end: int
    most: int  # the most positions that a strip owns, in the tensor of the highest resolution
    count: int  # of strips, at the planned shape


@dataclass(frozen=True)
class _TracedStretch:
    stretch: StripSpan
    ports: LoopPorts
    locals: list[Local]
    results: list[int]  # the tensors that are read after the stretch


def with_ports(
    signature: Signature, stretches: Sequence[StripSpan]
) -> tuple[Signature, list[LoopPorts]]:
    """The signature with each stretch's extra inputs and outputs, and their names."""
    if not stretches:
        return signature, []
    graph = Graph(signature.model)
    plans = {stretch.first: _plan(graph, stretch) for stretch in stretches}
    declared = [tuple(tensor.shape) for tensor in signature.model.inputs]
    is_freed = declared != [port.shape for port in signature.inputs]
    inputs, outputs = list(signature.inputs), list(signature.output_names)
    for plan in plans.values():
        inputs += [Port(name, "int32", ()) for name in (plan.ports.index, plan.ports.height)]
        for value_id, whole in zip(plan.results, plan.ports.wholes, strict=True):
            shape = _whole_shape(graph, plan, value_id, is_freed)
            inputs.append(Port(whole, graph.tensors[value_id].dtype, shape))
        outputs += [plan.ports.count, *plan.ports.parts]

    def call(tensors: Sequence[Any]) -> list[Any]:
        named = dict(zip((port.name for port in inputs), tensors, strict=True))
        values, extra, position = dict(zip(graph.inputs, tensors, strict=False)), [], 0
        while position < len(graph.nodes):
            if plan := plans.get(position):
                extra += _one_strip(graph, plan, values, named)
                position = plan.stretch.end
            else:
                graph.nodes[position].run(values, training=False)
                position += 1
        return [values[value_id] for value_id in graph.outputs] + extra

    result = replace(signature, inputs=tuple(inputs), output_names=tuple(outputs), call=call)
    return result, [plan.ports for plan in plans.values()]


def _plan(graph: Graph, stretch: StripSpan) -> _TracedStretch:
    nodes = graph.nodes[stretch.first : stretch.end]
    results = graph.boundary(stretch.first, stretch.end)[1]
    stem = f"strips{stretch.first}/"
    ports = LoopPorts(
        index=stem + "index",
        height=stem + "height",
        count=stem + "count",
        parts=tuple(f"{stem}part{value_id}" for value_id in results),
        wholes=tuple(f"{stem}whole{value_id}" for value_id in results),
    )
    locals_ = [local for node in nodes if (local := locality(node, graph))]
    return _TracedStretch(stretch, ports, locals_, results)


def _is_pooled(graph: Graph, plan: _TracedStretch, value_id: int) -> bool:
    last = graph.nodes[plan.stretch.end - 1]
    return value_id == last.outputs[0] and plan.locals[-1].role.startswith("global")


def _whole_shape(
    graph: Graph, plan: _TracedStretch, value_id: int, is_freed: bool
) -> tuple[int | None, ...]:
    shape = tuple(graph.tensors[value_id].shape)
    if _is_pooled(graph, plan, value_id):
        return (shape[0], None, shape[-1])  # a row for each strip
    free = spatial_axes(shape) if is_freed else ()
    return tuple(None if axis in free else size for axis, size in enumerate(shape))


def _one_strip(
    graph: Graph, plan: _TracedStretch, values: dict[int, Any], named: dict[str, Any]
) -> list[Any]:
    """Return the number of strips and this one's parts, and put the whole results in `values`."""
    nodes = graph.nodes[plan.stretch.first : plan.stretch.end]
    links = links_along(0, nodes, plan.locals, graph)
    sources = windows.sources_of(links)
    extents = windows.measure(links, {each: windows.size_of(values[each], 1) for each in sources})
    assert extents is not None
    index, division = named[plan.ports.index], _divide(extents, named[plan.ports.height])
    strip = dict(values)
    for value_id in sources:
        start = division.start(index, extents[value_id])
        strip[value_id] = values[value_id][:, start : start + division.length(extents[value_id])]
    for node, local in zip(nodes, plan.locals, strict=True):
        if local.role.startswith("global"):
            strip[node.outputs[0]] = strip[node.inputs[0]]
        else:
            node.run(strip, training=False)
    parts = []
    for value_id, name in zip(plan.results, plan.ports.wholes, strict=True):
        extent = extents[value_id]
        start, (first, last) = division.start(index, extent), division.owned(index, extent)
        part, values[value_id] = strip[value_id][:, first - start : last - start], named[name]
        if _is_pooled(graph, plan, value_id):
            axes = list(spatial_axes(part.shape))
            if plan.locals[-1].role == "global-max":
                part, whole = tf.reduce_max(part, axes), tf.reduce_max(named[name], 1)
            else:
                owned, total = (tf.cast(n, part.dtype) for n in (last - first, extent.size))
                part, whole = (
                    tf.reduce_mean(part, axes) * (owned / total),
                    tf.reduce_sum(named[name], 1),
                )
            part = tf.expand_dims(part, 1)
            values[value_id] = tf.reshape(whole, [-1, *graph.tensors[value_id].shape[1:]])
        parts.append(part)
    return [tf.identity(division.count), *parts]


def _divide(extents: dict[int, windows.Extent], most: Any) -> windows.Division:
    """`windows.divide`, for a `most` that is a tensor."""
    room = windows.divide(extents.values(), 1).count
    finest = max(extent.unit for extent in extents.values())
    count = -(-room // tf.maximum(1, most // finest))
    step = -(-room // count)
    return windows.Division(count, step, room - step)
