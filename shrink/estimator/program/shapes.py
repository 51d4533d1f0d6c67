"""Shapes and small constants that TensorFlow's own inference leaves open."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shrink.estimator.program import kinds
from shrink.estimator.program.nodes import Shape, Value

LARGEST_KNOWN = 64  # elements; enough for any shape, axis list or padding
# Which input holds the result's shape.
_SHAPE_INPUT = {
    **dict.fromkeys(kinds.INPUT_GRADIENTS | kinds.RANDOM, 0),
    **dict.fromkeys(kinds.FILTER_GRADIENTS, 1),
    **dict.fromkeys(("Fill", "Empty", "StridedSliceGrad", "AvgPoolGrad", "AvgPool3DGrad"), 0),
    **dict.fromkeys(("Reshape", "BroadcastTo"), 1),
    **dict.fromkeys(("ScatterNd", "XlaDynamicSlice"), 2),
}


def _slices(op: Any, begin: Any, end: Any, strides: Any) -> tuple[Any, ...]:
    names = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    masks = [op.get_attr(f"{name}_mask") for name in names]
    index: list[Any] = []
    for axis, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        ellipsis, new, shrink, open_start, open_stop = (mask >> axis & 1 for mask in masks)
        span = slice(None if open_start else start, None if open_stop else stop, step)
        index.append(... if ellipsis else None if new else start if shrink else span)
    return tuple(index)


def _stitch(_: Any, *parts: Any) -> Any:
    half = len(parts) // 2
    indices, data = (np.concatenate([np.ravel(p) for p in s]) for s in (parts[:half], parts[half:]))
    merged = np.zeros(indices.max() + 1, data.dtype)
    merged[indices] = data
    return merged


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *inputs: function(*inputs)


_EVALUATE: dict[str, Callable[..., Any]] = {
    "AddV2": _plain(np.add),
    "Sub": _plain(np.subtract),
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "FloorDiv": _plain(np.floor_divide),
    "FloorMod": _plain(np.mod),
    "Maximum": _plain(np.maximum),
    "Minimum": _plain(np.minimum),
    "Less": _plain(np.less),
    "Greater": _plain(np.greater),
    "GreaterEqual": _plain(np.greater_equal),
    "Equal": _plain(np.equal),
    "SelectV2": _plain(np.where),
    "Reshape": _plain(np.reshape),
    "Fill": _plain(np.full),
    "Range": _plain(np.arange),
    "Identity": _plain(np.asarray),
    "Cast": lambda op, x: x.astype(op.outputs[0].dtype.as_numpy_dtype),
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, axis.item()),
    "Pack": lambda op, *parts: np.stack(parts, op.get_attr("axis")),
    "ConcatV2": lambda _, *parts: np.concatenate(parts[:-1], parts[-1].item()),
    "GatherV2": lambda _, x, indices, axis: np.take(x, indices, axis.item()),
    "Prod": lambda op, x, axes: x.prod(tuple(np.ravel(axes)), keepdims=op.get_attr("keep_dims")),
    "StridedSlice": lambda op, x, *bounds: x[_slices(op, *bounds)],
    "BroadcastArgs": lambda _, a, b: np.broadcast_shapes(tuple(a), tuple(b)),
    "DynamicStitch": _stitch,
}


def evaluate(op: Any, op_type: str, inputs: Sequence[Value]) -> list[Any] | None:
    """The results of an operation on small known integers, or None."""
    if op_type in ("Shape", "ShapeN", "VariableShape"):
        return [np.array(value.shape, np.int64) for value in inputs]
    if op_type in ("Size", "Rank"):
        return [np.array(inputs[0].size if op_type == "Size" else len(inputs[0].shape))]
    if any(value.known is None for value in inputs):
        return None
    known = [value.known for value in inputs]
    if op_type == "BroadcastGradientArgs":
        return _broadcast_axes(*known)
    if op_type == "Unpack":
        return list(np.moveaxis(known[0], op.get_attr("axis"), 0))
    if op_type not in _EVALUATE or (op_type == "Fill" and known[0].prod() > LARGEST_KNOWN):
        return None
    if op_type == "Range" and abs(int(known[1]) - int(known[0])) > LARGEST_KNOWN * abs(
        int(known[2])
    ):
        return None
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(_EVALUATE[op_type](op, *known))
    except (ValueError, IndexError):  # in a branch that never runs, or after a guessed shape
        return None
    return [result] if result.size <= LARGEST_KNOWN and result.dtype.kind in "iub" else None


def _broadcast_axes(*shapes: Any) -> list[Any]:
    rank = max(map(len, shapes))
    padded = (np.concatenate([np.ones(rank - len(shape)), shape]) for shape in shapes)
    return [np.flatnonzero(shape == 1) for shape in padded]


def complete(
    op: Any, op_type: str, inputs: Sequence[Value], partial: Sequence[int | None] | None
) -> Shape:
    """Fill in what is unknown of a result's shape. Where no rule applies, the guess is large."""
    derived = _derive(op, op_type, inputs)
    if derived is not None and (partial is None or len(derived) == len(partial)):
        return derived
    tensors = sorted(inputs, key=lambda value: value.size, reverse=True)
    if partial is None:
        return tensors[0].shape if tensors else ()
    for value in tensors:
        if len(value.shape) == len(partial):
            pairs = zip(partial, value.shape, strict=True)
            return tuple(theirs if ours is None else ours for ours, theirs in pairs)
    # As many elements as the largest input, all put in the first open dimension.
    elements = tensors[0].size if tensors else 1
    rest = iter([max(1, -(-elements // math.prod(size or 1 for size in partial)))])
    return tuple(next(rest, 1) if size is None else size for size in partial)


def _derive(op: Any, op_type: str, inputs: Sequence[Value]) -> Shape | None:
    if not inputs:
        return None
    shape, known = inputs[0].shape, [value.known for value in inputs]
    if op_type in kinds.POINTWISE and op_type not in ("BiasAdd", "Select"):
        return functools.reduce(_broadcast, (value.shape for value in inputs))
    if op_type in _SHAPE_INPUT and (sizes := known[_SHAPE_INPUT[op_type]]) is not None:
        given = math.prod(int(size) for size in np.ravel(sizes) if size > 0)
        return tuple(int(s) if s >= 0 else inputs[0].size // given for s in np.ravel(sizes))
    if op_type in kinds.REDUCTIONS and len(inputs) == 2 and known[1] is not None and shape:
        axes = {int(axis) % len(shape) for axis in np.ravel(known[1])}
        keep = not op_type.startswith("Arg") and op.get_attr("keep_dims")
        return tuple(1 if i in axes else s for i, s in enumerate(shape) if keep or i not in axes)
    if op_type in ("Gather", "GatherV2", "ResourceGather") and shape:
        axis = int(known[2]) % len(shape) if len(known) > 2 and known[2] is not None else 0
        skipped = 0 if op_type == "Gather" else op.get_attr("batch_dims")
        return shape[:axis] + inputs[1].shape[skipped:] + shape[axis + 1 :]
    if op_type == "ConcatV2" and known[-1] is not None and shape:
        axis = int(known[-1]) % len(shape)
        length = sum(sum(value.shape[axis:][:1]) for value in inputs[:-1])
        return (*shape[:axis], length, *shape[axis + 1 :])
    if op_type == "UnsortedSegmentSum":
        rows = inputs[1].size if known[2] is None else int(known[2])
        return (rows, *shape[len(inputs[1].shape) :])
    if op_type == "Slice" and known[2] is not None and len(known[2]) == len(shape):
        return tuple(int(n) if n >= 0 else s for n, s in zip(known[2], shape, strict=True))
    if len(inputs) < 2 or any(contents is None for contents in known[1:]):
        return None
    try:
        return _derive_from_constants(op, op_type, shape, known[1:])
    except (ValueError, IndexError):  # an earlier guess had the wrong rank
        return None


def _derive_from_constants(op: Any, op_type: str, shape: Shape, known: list[Any]) -> Shape | None:
    if op_type == "StridedSlice":
        return tuple(np.broadcast_to(False, shape)[_slices(op, *known)].shape)
    if op_type == "Transpose":
        return tuple(shape[axis] for axis in known[0])
    if op_type == "Tile":
        return tuple(size * int(times) for size, times in zip(shape, known[0], strict=True))
    if op_type in ("Pad", "MirrorPad"):
        return tuple(size + int(pad.sum()) for size, pad in zip(shape, known[0], strict=True))
    if op_type == "ResizeBicubic" or op_type.startswith(("ResizeBilinear", "ResizeNearest")):
        return (shape[0], *map(int, known[0]), shape[3])
    return None


def _broadcast(a: Shape, b: Shape) -> Shape:
    rank = max(len(a), len(b))
    return tuple(map(max, (1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b))
