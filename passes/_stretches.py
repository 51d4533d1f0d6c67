"""Finds the stretches of nodes that hold far more inside than at their ends, and can loop.

Attention's scores and the wide half of a feed-forward layer are such, however they are written.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import keras
import tensorflow as tf

from shrink.internals import keras_api
from shrink.ir.shapes import ShapeInfo
from shrink.pass_api import Block, BlockOption
from shrink.pass_api.schedules import StepCosts
from shrink.runtime.analysis.graph import Node
from shrink.runtime.analysis.layer_kinds import TILES, kind_of
from shrink.runtime.analysis.stock import is_plain
from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.capture.fusion import Fusion
from shrink.runtime.capture.instructions import Fragment
from shrink.runtime.capture.op_trace import OpTrace

from ._loops import Tiles, loop_sizes, split_blocks

_GROWTH = 1.5  # a tensor is large if it has this many times the elements of a stretch's ends
_MOST_NODES = 24
_SPATIAL = ("convolution", "transposed", "pooling", "upsampling", "global")  # these are for `tile`


@dataclass(frozen=True)
class Stretch:
    """Amounts are the bytes for one row of the batch."""

    start: int
    stop: int
    axis: int
    positions: int
    outside: float  # made in the stretch, and whole all the same
    shared: float  # read by every chunk, as attention's keys and values are


def find_stretches(shapes: ShapeInfo, taken: Collection[int]) -> tuple[list[Stretch], list[str]]:
    """Loops over spans that neither overlap nor hold a `taken` node, and why others have none."""
    found, reasons, used = [], dict[str, str](), set(taken)
    known: dict[Hashable, list[Stretch] | str] = {}  # identical blocks are analyzed once
    for _, _, start, stop in sorted(_candidates(shapes)):
        if not used.isdisjoint(range(start, stop)):
            continue
        if (key := _identity(shapes, start, stop)) not in known:
            known[key] = _analyzed(shapes, start, stop)
        if isinstance(outcome := known[key], list):
            found += [replace(each, start=start, stop=stop) for each in outcome]
            used.update(range(start, stop))
        elif outcome and stop > start + 1:
            name = shapes.nodes[start].name
            reasons.setdefault(outcome, f"the layers from '{name}' must run whole: {outcome}")
    return found, list(reasons.values())


def stretch_blocks(costs: StepCosts, stretch: Stretch) -> Iterator[BlockOption]:
    start, stop, lengths = stretch.start, stretch.stop, loop_sizes(stretch.positions)
    counts = [-(-stretch.positions // length) for length in lengths]
    splits = [(costs.rows, Tiles((), count, 1 / count)) for count in counts]
    outside, shared = stretch.outside * costs.rows, stretch.shared * costs.rows
    loops = split_blocks(costs, start, stop, splits)
    for loop, length, count in zip(loops, lengths, counts, strict=False):
        # Each chunk rearranges what is shared, in both directions, and adds to its gradient.
        yield BlockOption(
            Block("chunk", start, stop, length=length, count=count, axis=stretch.axis),
            loop.peak_bytes + 2 * (outside + shared),
            loop.seconds + 2 * count * costs.profile.accumulation_seconds(shared),
            outside or None,
        )


def _candidates(shapes: ShapeInfo) -> Iterator[tuple[int, int, int, int]]:
    """Spans, as a sort key that puts the largest tensor first and then the fewest nodes."""
    nodes, outputs = shapes.nodes, set(shapes.graph.outputs)
    last_use = {value_id: index for index, node in enumerate(nodes) for value_id in node.inputs}

    def elements(value_id: int) -> int:
        return math.prod(shapes.specs[value_id].shape)

    for start, first in enumerate(nodes):
        if all(len(shapes.specs[value_id].shape) < 3 for value_id in first.inputs):
            continue
        if _is_opaque(first):
            yield 0, 1, start, start + 1
        limit, large = _GROWTH * max(map(elements, first.inputs)), list[int]()
        for stop, node in enumerate(nodes[start : start + _MOST_NODES], start + 1):
            large += [value_id for value_id in node.outputs if elements(value_id) >= limit]
            if not large or _is_spatial(node) or not outputs.isdisjoint(large):
                break
            if all(last_use.get(value_id, 0) < stop for value_id in large):
                yield -max(map(elements, large)), stop - start, start, stop
                break


def _is_opaque(node: Node) -> bool:
    """Whether only a trace tells what a single node holds inside."""
    layer = node.operation
    is_attention = isinstance(layer, keras.layers.MultiHeadAttention)
    is_known = isinstance(layer, Fragment) or is_plain(layer) or kind_of(layer, TILES)
    return is_attention or not is_known


def _is_spatial(node: Node) -> bool:
    layer = node.operation
    return kind_of(layer, TILES) in _SPATIAL or isinstance(layer, keras.layers.BatchNormalization)


def _identity(shapes: ShapeInfo, start: int, stop: int) -> Hashable:
    def outline(node: Node) -> tuple[object, ...]:
        what = node.operation
        weights = tuple((tuple(v.shape), v.trainable) for v in node.variables)
        code = tuple(each.name for each in getattr(what, "instructions", ()))
        specs = tuple(shapes.specs[value_id] for value_id in (*node.inputs, *node.outputs))
        replayable = shapes.executor.effects(node).replayable
        function = getattr(what, "function", None) or getattr(what, "activation", None)
        return type(what), weights, code, specs, replayable, id(function)

    return tuple(map(outline, shapes.nodes[start:stop]))


def _analyzed(shapes: ShapeInfo, start: int, stop: int) -> list[Stretch] | str:
    """The loops worth having, or else the reason why there is none, if there is one."""
    for node in shapes.nodes[start:stop]:
        if reason := shapes.executor.effects(node).why_not_replayable:
            return reason
    live_in, _ = shapes.graph.boundary(start, stop)
    function = shapes.executor.as_function(Block("chunk", start, stop), True)
    try:
        trace = OpTrace(function, _placeholders(shapes, live_in))
    except UntraceableError as error:
        return str(error)
    parts, loops = trace.results.parts, []
    ends = max(map(_elements, (*trace.inputs, *parts)))
    for axis in range(1, (parts[0].shape.rank or 0) if parts else 0):
        try:
            fusion = Fusion(trace, axis)
        except UntraceableError:
            continue
        inside = [t for op in fusion.needs for t in op.outputs if t.name in fusion.cuts]
        outside, largest = _outside(fusion), max(map(_elements, inside))
        if largest >= _GROWTH * max([ends, *map(_elements, outside)]):
            shared = [
                tensor
                for tensor, cut in fusion.body.entering
                if not cut and tensor.dtype.is_floating and not fusion.is_weight(tensor)
            ]
            amounts = (_bytes(each) / shapes.rows for each in (outside, shared))
            loops.append(Stretch(start, stop, axis, fusion.length, *amounts))
    if not loops:
        return ""
    # The longest axis can be cut finest. Another may be faster: heads share no keys and values.
    finest = max(loops, key=lambda loop: (loop.positions, -loop.outside))
    fastest = min(loops, key=lambda loop: loop.shared)
    return [finest, fastest] if fastest.shared < finest.shared else [finest]


def _outside(fusion: Fusion) -> list[tf.Tensor]:
    """What the stretch computes whole, for the loop to read."""
    tensors = {tensor.name: tensor for tensor, _ in fusion.body.entering}.values()
    made = (tensor for tensor in tensors if not fusion.is_weight(tensor))
    return [t for t in made if _source(t).op.type not in ("Placeholder", "Const")]


def _source(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _placeholders(shapes: ShapeInfo, value_ids: Sequence[int]) -> list[tf.Tensor]:
    with tf.Graph().as_default():
        specs = [shapes.specs[value_id] for value_id in value_ids]
        tensors = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        for tensor, spec in zip(tensors, specs, strict=True):
            if spec.mask_shape is not None:
                keras_api.set_mask(tensor, tf.compat.v1.placeholder(tf.bool, spec.mask_shape))
    return tensors


def _elements(tensor: tf.Tensor) -> int:
    return int(tensor.shape.num_elements() or 0)


def _bytes(tensors: Sequence[tf.Tensor]) -> int:
    return sum(_elements(tensor) * (tensor.dtype.size or 1) for tensor in tensors)
