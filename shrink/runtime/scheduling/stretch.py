"""Runs any stretch of operations in chunks along one axis, as far as they allow it.

The layers' code runs once, on whole shapes, to be traced. Its operations then run on chunks, so
whatever that code derives from a position, such as a causal mask or a rotation, stays right.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from shrink.internals import keras_api
from shrink.runtime.analysis.coupling import SEEDED_DRAWS
from shrink.runtime.analysis.slicing import Cut, depends_on_position
from shrink.runtime.capture.digests import SHAPE_OPS
from shrink.runtime.capture.fusion import Fusion, LoopBody
from shrink.runtime.capture.op_trace import OpTrace, run_again
from shrink.runtime.residuals.softmax import is_long, softmax
from shrink.runtime.scheduling.dropout import draw_in_chunk
from shrink.runtime.tiling.grid import Piece, as_index, indices, window
from shrink.runtime.tiling.piecewise import Piecewise
from shrink.runtime.tiling.windows import Extent, Size, divide, size_of

_MOST_COPIED = 64  # elements of a constant that the loop's body gets its own copy of


def run_in_chunks(
    function: Callable[[list[Any]], list[Any]],
    inputs: Sequence[Any],
    axis: int,
    length: int,
    *,
    is_lean: bool = False,
) -> list[Any]:
    """`function(inputs)`, with `length` positions of its first result's `axis` made at a time.

    The backward pass runs each chunk again. Raises `UntraceableError`, before anything has run,
    if there can be no such loop.
    """
    trace = OpTrace(function, inputs)
    run = _ChunkedRun(Fusion(trace, axis), is_lean)
    parts = run.results(length)
    for variable, value in trace.writes:
        variable.assign(run.whole(value))
    trace.given.follow_masks(trace.rebuilt)
    return trace.results.rebuild(parts)


class _ChunkedRun:
    """Computes the tensors of a trace, each either whole or in the loop.

    A cut tensor crosses the loop's edge with three axes: before, the positions, and after.
    """

    def __init__(self, fusion: Fusion, is_lean: bool) -> None:
        self._fusion, self._is_lean, trace = fusion, is_lean, fusion.trace
        self._values = dict(zip((t.name for t in trace.inputs), trace.given.parts, strict=True))
        self._values |= {t.name: keras_api.current_value(variable) for variable, t in trace.reads}
        self._values |= trace.captures
        ruler, axis = fusion.ruler
        self._total: Size = size_of(self.whole(ruler), axis)

    def results(self, length: int) -> list[tf.Tensor]:
        fusion, body = self._fusion, self._fusion.body
        placement = {1: Extent(self._total)}
        division, run = divide(placement.values(), length), self._prepared(body)
        looped = [(t, cut) for t, cut in body.entering if cut or _may_have_gradient(t)]

        def step(chunk: Piece, parts: list[Any], _: Any) -> tuple[list[Any], dict[Any, Any]]:
            given = {(t.name, cut): part for (t, cut), part in zip(looped, parts, strict=True)}
            count = division.length(placement[1])
            made = run(given, chunk.number, chunk.start(1, placement), count)
            return [_folded(made[t.name], fusion.cuts[t.name], count) for t in fusion.results], {}

        inputs = [self._entering(tensor, cut) for tensor, cut in looped]
        places = [placement if cut else {} for _, cut in looped]
        loop = Piecewise(step, {1: division}, places, [placement] * len(fusion.results), ())
        for tensor, folded in zip(fusion.results, loop(inputs), strict=True):
            self._values[tensor.name] = tf.reshape(folded, self._shape(tensor))
        return [self.whole(part) for part in fusion.trace.results.parts]

    def whole(self, tensor: tf.Tensor) -> tf.Tensor:
        pending = [tensor]
        while pending:  # a long chain would overflow Python's stack
            op = pending[-1].op
            if pending[-1].name in self._values:
                pending.pop()
                continue
            if op.type in SHAPE_OPS:
                made = [
                    self._measure(op, *pair) for pair in zip(op.inputs, op.outputs, strict=True)
                ]
            elif missing := [each for each in op.inputs if each.name not in self._values]:
                pending += missing
                continue
            else:
                made = run_again(op, [self._values[each.name] for each in op.inputs])
            for traced, value in zip(op.outputs, made, strict=True):
                value.set_shape(traced.shape)
                self._values[traced.name] = value
        return self._values[tensor.name]

    def _measure(self, op: tf.Operation, tensor: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
        """A shape, a size or a rank, without making a tensor of the loop whole."""
        is_free = tensor.name not in self._fusion.cuts and not tensor.shape.is_fully_defined()
        shape = tf.shape(self.whole(tensor)) if is_free else _vector(self._shape(tensor), tf.int32)
        shape = tf.cast(shape, result.dtype)
        if op.type == "Size":
            return tf.reduce_prod(shape)
        return tf.size(shape) if op.type == "Rank" else shape

    def _shape(self, tensor: tf.Tensor) -> list[Size]:
        """The whole shape of a tensor in the loop. Free sizes are those of its first position."""
        if tensor.shape.is_fully_defined():
            return list(tensor.shape)
        body = self._fusion.body_for([tensor])
        folded = {(t.name, cut): self._entering(t, cut) for t, cut in body.entering if cut}
        first = {
            k: window(t, [0] * 3, [size_of(t, 0), 1, size_of(t, 2)]) for k, t in folded.items()
        }
        part = self._prepared(body)(first, 0, 0, 1)[tensor.name]
        sizes = _sizes(part)
        sizes[self._fusion.cuts[tensor.name].axis] *= self._total
        return sizes

    def _entering(self, tensor: tf.Tensor, cut: Cut | None) -> tf.Tensor:
        """A copy, without the mask or the logits that Keras may have attached."""
        whole = self.whole(tensor)
        return _folded(whole, cut, self._total) if cut else tf.identity(whole)

    def _prepared(self, body: LoopBody) -> Callable[..., dict[str, tf.Tensor]]:
        """A function that runs `body` on one chunk. What it needs from outside is made here."""
        fusion, total = self._fusion, self._total
        shapes = {t.name: _sizes(self.whole(t)) for t, cut in body.entering if cut}
        wholes = {t.name: self.whole(t) for t, cut in body.entering if not cut}
        sizes = {
            op: self._size_operand(op, op.inputs[fusion.needs[op].index("size")])
            for op in body.ops
            if "size" in fusion.needs.get(op, ())
        }

        def run(
            given: Mapping[tuple[str, Cut | None], tf.Tensor],
            number: Size,
            start: Size,
            count: Size,
        ) -> dict[str, tf.Tensor]:
            def shrunk(whole: Sequence[Size], tensor: tf.Tensor, axis: int) -> list[Size]:
                is_plain = fusion.trace.sized(tensor).shape[axis] == fusion.length
                size = count if is_plain else _scaled(whole[axis], total, count)
                return [size if other == axis else each for other, each in enumerate(whole)]

            parts: dict[tuple[str, Any], tf.Tensor] = dict(given)
            for tensor, cut in body.entering:
                key = tensor.name, cut
                if cut:
                    parts[key] = tf.reshape(parts[key], shrunk(shapes[key[0]], tensor, cut.axis))
                elif _is_small_constant(tensor):  # gradients and shape inference read its value
                    parts[key] = tf.constant(tf.get_static_value(tensor), tensor.dtype)
                else:
                    parts.setdefault(key, wholes[tensor.name])
            for op in body.ops:
                cuts = [fusion.cuts.get(made.name) for made in op.outputs]
                cut = next(filter(None, cuts), None)
                needs = fusion.needs.get(op, [None] * len(op.inputs))
                operands = [
                    _vector(shrunk(sizes[op], op.outputs[0], cut.axis), tensor.dtype)
                    if cut and need == "size"
                    else parts[tensor.name, need]
                    for tensor, need in zip(op.inputs, needs, strict=True)
                ]
                if self._is_lean and op.type == "Softmax" and is_long(op.outputs[0].shape[-1]):
                    made = [softmax(operands[0])]
                else:
                    made = _run_on_chunk(op, operands, cut, number, start)
                for tensor, value, own in zip(op.outputs, made, cuts, strict=True):
                    if own and tensor.shape.rank is not None:
                        shape = shrunk(list(tensor.shape), tensor, own.axis)
                        value.set_shape([n if isinstance(n, int) else None for n in shape])
                    parts[tensor.name, own] = value
            return {name: value for (name, cut), value in parts.items() if name in fusion.cuts}

        return run

    def _size_operand(self, op: tf.Operation, vector: tf.Tensor) -> list[Size]:
        if op.type != "Tile" and op.outputs[0].shape.is_fully_defined():
            return list(op.outputs[0].shape)
        if (known := tf.get_static_value(vector)) is not None:
            return list(known.tolist())
        rank = self._fusion.trace.sized(op.outputs[0]).shape.rank
        return list(tf.unstack(tf.cast(self.whole(vector), tf.int32), rank))


def _run_on_chunk(
    op: tf.Operation, operands: list[tf.Tensor], cut: Cut | None, number: Size, start: Size
) -> list[tf.Tensor]:
    if cut and op.type in SEEDED_DRAWS:
        return [draw_in_chunk(op, operands, number, lambda given: run_again(op, given)[0])]
    if cut and op.type == "EnsureShape":
        return [tf.identity(operands[0])]
    if not (cut and depends_on_position(op, cut)):
        return run_again(op, operands)
    x, rank = operands[0], op.outputs[0].shape.rank

    def positions(axis: int) -> tf.Tensor:
        found = indices(size_of(x, axis)) + as_index(start if axis == cut.axis else 0)
        return tf.reshape(found, [-1, *[1] * (rank - axis - 1)])

    if op.type == "Cumsum":
        return [x * tf.cast(positions(cut.axis) + 1, x.dtype)]
    below, (lower, upper) = positions(rank - 2) - positions(rank - 1), map(as_index, operands[1:])
    inside = ((lower < 0) | (below <= lower)) & ((upper < 0) | (-below <= upper))
    return [tf.where(inside, x, tf.zeros((), x.dtype))]


def _sizes(tensor: tf.Tensor) -> list[Size]:
    return [size_of(tensor, axis) for axis in range(tensor.shape.rank)]


def _folded(tensor: tf.Tensor, cut: Cut, positions: Size) -> tf.Tensor:
    sizes = _sizes(tensor)
    before = math.prod(sizes[: cut.axis + 1]) // (positions * cut.run)
    return tf.reshape(tensor, [before, positions, cut.run * math.prod(sizes[cut.axis + 1 :])])


def _scaled(size: Size, total: Size, count: Size) -> Size:
    """A size that holds `total` positions, for `count` of them. -1 and None stay as they are."""
    if size is None or (isinstance(size, int) and size < 0):
        return size
    scaled = size // total * count
    return scaled if isinstance(size, int) else tf.where(size < 0, size, scaled)


def _vector(sizes: Sequence[Size], dtype: tf.DType) -> tf.Tensor:
    if all(isinstance(size, int) for size in sizes):
        return tf.constant(sizes, dtype)
    return tf.cast(tf.stack(sizes), dtype)


def _is_small_constant(tensor: tf.Tensor) -> bool:
    count = tensor.shape.num_elements()
    return count is not None and count <= _MOST_COPIED and tf.get_static_value(tensor) is not None


def _may_have_gradient(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating and not _is_small_constant(tensor)
