"""Which part of its operands an operation needs, to compute a part of its result.

This is the rule that tile-and-fuse compilers apply from a result back to its producers. The part is
a range of positions on one axis. An operation without a rule is computed whole, and then sliced, so
a missing rule costs memory and never correctness.
"""

import math
from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

from shrink.runtime.analysis.coupling import SEEDED_DRAWS
from shrink.runtime.analysis.op_axes import axes_of


@dataclass(frozen=True)
class Cut:
    """Where a tensor holds the positions.

    After a reshape, other axes may be merged into theirs. Each position then has `run` entries in
    a row, and all positions may come several times over.
    """

    axis: int
    run: int = 1


# None is the whole operand. "size" is a shape, which must shrink on the result's cut axis.
Need = Cut | Literal["size"] | None


def needs_of(op: tf.Operation, result: int, cut: Cut, length: int) -> list[Need] | None:
    """What `op` needs of each operand, for a range of the `length` positions. None if all of it."""
    if not all(tensor.shape.is_fully_defined() for tensor in (*op.inputs, *op.outputs)):
        return None
    shape, whole = op.outputs[result].shape, list[Need]([None] * len(op.inputs))
    if op.type == "Reshape":
        found = _before_reshape(op.inputs[0].shape, shape, cut, length)
        return [found, "size"] if found else None
    if op.type in SEEDED_DRAWS:
        return ["size", *whole[1:]]
    if depends_on_position(op, cut):
        is_plain = shape[cut.axis] == length and (op.type != "Cumsum" or _counts(op))
        return [cut, *whole[1:]] if is_plain else None
    axes = axes_of(op)
    labels = axes.results[result] if axes else ()
    if axes is None or len(labels) != shape.rank or (label := labels[cut.axis]) is None:
        return None
    needs, is_carried = whole, False
    for index, (operand, tensor) in enumerate(zip(axes.operands, op.inputs, strict=True)):
        if isinstance(operand, str) or label not in operand:
            continue
        size = tensor.shape[axis := list(operand).index(label)]
        if list(operand).count(label) > 1 or size not in (1, shape[cut.axis]):
            return None
        if size != 1:
            needs[index], is_carried = Cut(axis, cut.run), True
    # A slice's end is clipped by itself, and a tile's count is 1 on an axis that it carries.
    if "size" in axes.operands and not (is_carried and op.type in ("StridedSlice", "Tile")):
        needs[list(axes.operands).index("size")] = "size"
    return needs if any(needs) else None


def depends_on_position(op: tf.Operation, cut: Cut) -> bool:
    """Whether `op` is one of the two that causal masks are made with, along the cut axis."""
    rank = op.outputs[0].shape.rank
    if op.type == "Cumsum":
        axis = tf.get_static_value(op.inputs[1])
        return axis is not None and bool(axis % rank == cut.axis)
    return bool(op.type == "MatrixBandPart" and cut.axis >= rank - 2)


def _counts(op: tf.Operation) -> bool:
    """Whether a cumulative sum runs forwards over one number, and so is a multiple of that."""
    source = op.inputs[0].op
    while source.type in ("Cast", "Identity"):
        source = source.inputs[0].op
    return source.type == "Fill" and not (op.get_attr("exclusive") or op.get_attr("reverse"))


def _before_reshape(
    before: tf.TensorShape, after: tf.TensorShape, cut: Cut, length: int
) -> Cut | None:
    """A reshape keeps the distance in memory between two positions."""
    stride = cut.run * math.prod(after[cut.axis + 1 :])
    for axis, size in enumerate(before):
        run, rest = divmod(stride, math.prod(before[axis + 1 :]) or 1)
        if run and not rest and size % (run * length) == 0:
            return Cut(axis, run)
    return None
