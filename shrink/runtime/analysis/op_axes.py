"""The TensorFlow operations that shrink understands, each with what it does to its axes.

An operation is written as an einsum would be. Axes with one label run side by side: index i of a
result depends on index i of the operands alone. `None` marks an axis along which data moves. An
operation that is not listed here is never split.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from shrink.internals import tf_api

Labels = Sequence[Hashable | None]
# "size" is a shape, which may grow with the data. "setting" is anything else that is not data.
Operand = Labels | Literal["size", "setting"]


@dataclass(frozen=True)
class Axes:
    operands: Sequence[Operand]
    results: Sequence[Labels]
    sums: bool = False  # over the labels that no result has


_RULES: dict[str, Callable[[tf.Operation], Axes | None]] = {}


def axes_of(op: tf.Operation) -> Axes | None:
    """None for an operation that is not listed, or whose ranks or settings are not constant."""
    ranks = [tensor.shape.rank for tensor in (*op.inputs, *op.outputs)]
    if op.type not in _RULES or None in ranks:
        return None
    try:
        return _RULES[op.type](op)
    except _NotConstant:
        return None


class _NotConstant(Exception):
    pass


def _rule(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _constant(tensor: tf.Tensor) -> list[Any]:
    value = tf_api.folded(tensor)
    if value is None:
        raise _NotConstant
    return list(np.ravel(value))


def _named_axes(op: tf.Operation, operand: int, rank: int) -> list[int]:
    return [int(axis) % max(rank, 1) for axis in _constant(op.inputs[operand])]


def _all(tensor: tf.Tensor, but: Sequence[int] = ()) -> list[Any]:
    """Labels that count from the last axis, as broadcasting does."""
    rank = tensor.shape.rank
    moved = {axis % rank for axis in but} if rank else set()
    return [None if axis in moved else axis - rank for axis in range(rank)]


def _first(tensor: tf.Tensor) -> list[Any]:
    return ["row", *[None] * tensor.shape.rank][: tensor.shape.rank]


def _unary(op: tf.Operation, operand: Labels, result: Labels, sums: bool = False) -> Axes:
    """The first operand is the data, and the others are settings."""
    settings: list[Operand] = ["setting"] * (len(op.inputs) - 1)
    return Axes([operand, *settings], [result] * len(op.outputs), sums)


@_rule("""
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0
    BesselI0e BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil
    CheckNumerics ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu EluGrad
    EnsureShape Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor FloorDiv FloorMod
    Greater GreaterEqual Identity Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike Polygamma Pow PreventGradient
    Real RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt
    RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Snapshot Softplus
    SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference StopGradient
    StringLength StringLower StringToHashBucketFast StringToHashBucketStrong StaticRegexReplace Sub
    Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike Zeta AsString
""")
def _elementwise(op: tf.Operation) -> Axes:
    return Axes([_all(tensor) for tensor in op.inputs], [_all(op.outputs[0])])


@_rule("Bitcast")
def _bitcast(op: tf.Operation) -> Axes | None:
    return _elementwise(op) if op.inputs[0].shape.rank == op.outputs[0].shape.rank else None


@_rule("Select")
def _select(op: tf.Operation) -> Axes:
    labels = _all(op.outputs[0])  # its condition may stand for whole rows
    return Axes([labels[: op.inputs[0].shape.rank], labels, labels], [labels])


@_rule("BiasAdd")
def _bias_add(op: tf.Operation) -> Axes:
    labels, channels = _all(op.inputs[0]), 1 if op.get_attr("data_format") == b"NCHW" else -1
    return Axes([labels, [labels[channels]]], [labels])


@_rule("LookupTableFindV2")
def _lookup(op: tf.Operation) -> Axes:
    labels = list(range(op.outputs[0].shape.rank))
    return Axes(["setting", labels[: op.inputs[1].shape.rank], "setting"], [labels])


@_rule("Sum Mean Max Min Prod All Any EuclideanNorm ArgMax ArgMin")
def _reduction(op: tf.Operation) -> Axes:
    labels = _all(op.inputs[0])
    reduced = _named_axes(op, 1, len(labels))
    kept = _all(op.inputs[0], reduced)
    if op.outputs[0].shape.rank < len(labels):
        kept = [label for label in kept if label is not None]
    return _unary(op, labels, kept, sums=op.type in ("Sum", "Mean"))


@_rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_named_axes(op: tf.Operation) -> Axes:
    labels = _all(op.inputs[0], _named_axes(op, -1, op.inputs[0].shape.rank))
    return _unary(op, labels, labels)


def _along_last(count: int) -> Callable[[tf.Operation], Axes]:
    """The last `count` axes of the first operand are worked on. The others are a batch."""

    def rule(op: tf.Operation) -> Axes:
        batch = op.inputs[0].shape.rank - count

        def labels(tensor: tf.Tensor) -> list[Any]:
            return [axis if axis < batch else None for axis in range(tensor.shape.rank)]

        settings: list[Operand] = ["setting"] * (len(op.inputs) - 1)
        return Axes([labels(op.inputs[0]), *settings], [labels(t) for t in op.outputs])

    return rule


_rule("Softmax LogSoftmax TopKV2 NthElement LRN FFT IFFT RFFT IRFFT")(_along_last(1))
_rule("RGBToHSV HSVToRGB AdjustHue AdjustSaturation MatrixDiagV3")(_along_last(1))
_rule("""
    FFT2D IFFT2D RFFT2D IRFFT2D Cholesky Qr Svd SelfAdjointEigV2 MatrixInverse MatrixDeterminant
    LogMatrixDeterminant MatrixBandPart MatrixDiagPartV3 MatrixSquareRoot
""")(_along_last(2))
_rule("FFT3D IFFT3D RFFT3D IRFFT3D AdjustContrastv2")(_along_last(3))


@_rule("MatrixSolve MatrixTriangularSolve")
def _solve(op: tf.Operation) -> Axes:
    return Axes([_all(t, (-2, -1)) for t in op.inputs], [_all(op.outputs[0], (-2, -1))])


@_rule("""
    Conv2D Conv3D DepthwiseConv2dNative Dilation2D AvgPool AvgPool3D MaxPool MaxPoolV2 MaxPool3D
    ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate DepthToSpace
    SpaceToDepth ExtractImagePatches ExtractVolumePatches SpaceToBatchND BatchToSpaceND
""")
def _within_each_image(op: tf.Operation) -> Axes | None:
    windows = [name for name in ("ksize", "ksizes", "strides") if name in op.node_def.attr]
    if any(op.get_attr(name)[0] != 1 for name in windows):
        return None
    return _unary(op, _first(op.inputs[0]), _first(op.outputs[0]))


@_rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(op: tf.Operation) -> Axes:
    return Axes(["size", "setting", _first(op.inputs[2])], [_first(op.outputs[0])])


@_rule("ImageProjectiveTransformV3")
def _warp(op: tf.Operation) -> Axes:
    images, transforms = (_first(tensor) for tensor in op.inputs[:2])
    return Axes([images, transforms, "setting", "setting"], [images])


@_rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits InTopKV2")
def _by_rows(op: tf.Operation) -> Axes:
    return Axes([_first(t) for t in op.inputs], [_first(t) for t in op.outputs])


@_rule("FusedBatchNormV3")
def _fused_normalization(op: tf.Operation) -> Axes | None:
    if op.get_attr("is_training"):
        return None
    axes = _unary(op, _first(op.inputs[0]), [])
    return Axes(axes.operands, [_first(op.outputs[0]), *axes.results[1:]])


@_rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matrix_product(op: tf.Operation) -> Axes:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    operands = [
        [*_all(tensor)[:-2], *(labels[::-1] if op.get_attr(flag) else labels)]
        for tensor, labels, flag in zip(op.inputs, ("ik", "kj"), flags, strict=True)
    ]
    return Axes(operands, [[*_all(op.outputs[0])[:-2], "i", "j"]], sums=True)


@_rule("Einsum")
def _einsum(op: tf.Operation) -> Axes:
    def labels(term: str, tensor: tf.Tensor) -> list[Any]:
        before, _, after = term.partition("...")
        hidden = range(len(before) + len(after) - tensor.shape.rank, 0)
        return [*before, *hidden, *after]

    terms, result = op.get_attr("equation").decode().split("->")
    operands = [labels(*pair) for pair in zip(terms.split(","), op.inputs, strict=True)]
    return Axes(operands, [labels(result, op.outputs[0])], sums=True)


@_rule("Transpose ConjugateTranspose")
def _transpose(op: tf.Operation) -> Axes:
    labels = _all(op.inputs[0])
    return _unary(op, labels, [labels[axis] for axis in _constant(op.inputs[1])])


def _inserted(labels: Labels, axis: int) -> list[Any]:
    axis %= len(labels) + 1
    return [*labels[:axis], None, *labels[axis:]]


@_rule("ExpandDims")
def _expand_dims(op: tf.Operation) -> Axes:
    labels = _all(op.inputs[0])
    return _unary(op, labels, _inserted(labels, _constant(op.inputs[1])[0]))


@_rule("OneHot")
def _one_hot(op: tf.Operation) -> Axes:
    labels = _all(op.inputs[0])
    return _unary(op, labels, _inserted(labels, op.get_attr("axis")))


@_rule("Squeeze")
def _squeeze(op: tf.Operation) -> Axes:
    named = op.get_attr("squeeze_dims")
    if not named:  # it would also drop the axis of a micro-batch of one row
        return _unary(op, [None] * op.inputs[0].shape.rank, [])
    labels = _all(op.inputs[0], named)
    return _unary(op, labels, [label for label in labels if label is not None])


@_rule("Pack")
def _pack(op: tf.Operation) -> Axes:
    labels = _all(op.inputs[0])
    return Axes([labels] * len(op.inputs), [_inserted(labels, op.get_attr("axis"))])


@_rule("Unpack")
def _unpack(op: tf.Operation) -> Axes:
    labels = _all(op.inputs[0], [op.get_attr("axis")])
    return _unary(op, labels, [label for label in labels if label is not None])


@_rule("ConcatV2")
def _concatenate(op: tf.Operation) -> Axes:
    labels = _all(op.outputs[0], _constant(op.inputs[-1]))
    operands: list[Operand] = [labels] * (len(op.inputs) - 1)
    return Axes([*operands, "setting"], [labels])


@_rule("Split")
def _split(op: tf.Operation) -> Axes:
    labels = _all(op.inputs[1], _constant(op.inputs[0]))
    return Axes(["setting", labels], [labels] * len(op.outputs))


_rule("SplitV")(_along_named_axes)


@_rule("Pad PadV2 MirrorPad")
def _pad(op: tf.Operation) -> Axes:
    padded = np.flatnonzero(np.reshape(_constant(op.inputs[1]), (-1, 2)).any(axis=1))
    labels = _all(op.inputs[0], list(padded))
    return _unary(op, labels, labels)


@_rule("Tile BroadcastTo")
def _repeat(op: tf.Operation) -> Axes:
    return Axes([_all(op.inputs[0]), "size"], [_all(op.outputs[0])])


@_rule("Fill")
def _fill(op: tf.Operation) -> Axes:
    return Axes(["size", []], [_all(op.outputs[0])])


@_rule("Slice")
def _slice(op: tf.Operation) -> Axes:
    labels = _all(op.inputs[0], list(np.flatnonzero(_constant(op.inputs[1]))))
    for axis, size in enumerate(op.inputs[0].shape):
        if size is None or op.outputs[0].shape[axis] != size:
            labels[axis] = None
    return Axes([labels, "setting", "size"], [labels])


@_rule("StridedSlice")
def _strided_slice(op: tf.Operation) -> Axes:
    def flagged(mask: str, position: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> position & 1)

    labels, strides = _all(op.inputs[0]), _constant(op.inputs[3])
    ends = tf.get_static_value(op.inputs[2])
    begins = tf.get_static_value(op.inputs[1])
    named = sum(not (flagged("new_axis", i) or flagged("ellipsis", i)) for i in range(len(strides)))
    result, axis = [], 0
    for position, stride in enumerate(strides):
        if flagged("ellipsis", position):
            result += labels[axis : axis + len(labels) - named]
            axis += len(labels) - named
        elif flagged("new_axis", position):
            result.append(None)
        else:
            size = op.inputs[0].shape[axis]
            from_start = flagged("begin", position) or (begins is not None and not begins[position])
            to_end = flagged("end", position) or (ends is not None and ends[position] == size)
            if flagged("shrink_axis", position) or not (from_start and to_end and stride == 1):
                labels[axis] = None
            if not flagged("shrink_axis", position):
                result.append(labels[axis])
            axis += 1
    # An end that grows with the data is the whole axis, or else it changes the result's shape.
    return Axes([labels, "setting", "size", "setting"], [[*result, *labels[axis:]]])


@_rule("GatherV2 ResourceGather")
def _gather(op: tf.Operation) -> Axes:
    batch, indices = op.get_attr("batch_dims"), list(range(op.inputs[1].shape.rank))
    batch += len(indices) if batch < 0 else 0
    if op.type == "ResourceGather":
        rest = [None] * (op.outputs[0].shape.rank - len(indices))
        return Axes(["setting", indices], [[*indices, *rest]])
    (axis,) = _named_axes(op, 2, op.inputs[0].shape.rank)
    table = [*indices[:batch], *_all(op.inputs[0], [axis])[batch:]]
    return Axes(
        [table, indices, "setting"], [[*table[:axis], *indices[batch:], *table[axis + 1 :]]]
    )


@_rule("GatherNd")
def _gather_nd(op: tf.Operation) -> Axes | None:
    if (depth := op.inputs[1].shape[-1]) is None:
        return None
    table, indices = _all(op.inputs[0], range(depth)), list(range(op.inputs[1].shape.rank - 1))
    return Axes([table, [*indices, None]], [[*indices, *table[depth:]]])


@_rule("UnsortedSegmentSum")
def _segment_sum(op: tf.Operation) -> Axes:
    labels, count = _all(op.inputs[0]), op.inputs[1].shape.rank
    return Axes([labels, labels[:count], "setting"], [[None, *labels[count:]]], sums=True)


@_rule("ScatterNd")
def _scatter_sum(op: tf.Operation) -> Axes:
    updates, count = _all(op.inputs[1]), op.inputs[0].shape.rank - 1
    slices = updates[count:]
    result = [*[None] * (op.outputs[0].shape.rank - len(slices)), *slices]
    return Axes([[*updates[:count], None], updates, "setting"], [result], sums=True)


# How an operation passes on a factor of its operands. It must, to take a sum over micro-batches
# apart, or to let a gradient be scaled afterwards.
_ADDS = {"Add", "AddV2", "AddN", "Sub", "Pack", "BiasAdd"}
_LINEAR_IN_FIRST = frozenset(
    """
    AvgPool AvgPool3D BroadcastTo CheckNumerics Conj Cumsum DepthToSpace Div DivNoNan EluGrad
    EnsureShape ExpandDims GatherNd GatherV2 Identity LeakyReluGrad MatrixBandPart Mean MirrorPad
    Neg Pad RealDiv Relu6Grad ReluGrad Reshape ReverseV2 Roll SeluGrad Slice Snapshot SoftplusGrad
    SpaceToDepth SplitV Squeeze StopGradient StridedSlice Sum Tile Transpose Unpack
    UnsortedSegmentSum
    """.split()  # noqa: SIM905
)
_LINEAR_IN_SECOND = {"Fill", "ScatterNd", "SigmoidGrad", "Split", "TanhGrad"}
_PRODUCTS = {"Mul", "MulNoNan", "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"}
QUOTIENTS = {"Div", "DivNoNan", "RealDiv"}


def linear_operands(op: tf.Operation) -> list[list[int]]:
    """Groups of operands. The operation is linear in each group, while the rest is held."""
    count = len(op.inputs)
    if op.type in _ADDS or op.type == "ConcatV2":
        return [list(range(count - (op.type == "ConcatV2")))]
    if op.type in _PRODUCTS:
        return [[index] for index in range(count)]
    if op.type in ("Select", "SelectV2"):
        return [[1, 2]]
    if op.type == "Cast":
        rounds = op.inputs[0].dtype.is_floating and not op.outputs[0].dtype.is_floating
        return [] if rounds or op.outputs[0].dtype.is_bool else [[0]]
    if op.type in _LINEAR_IN_SECOND:
        return [[1]]
    is_rounded = op.type in ("Div", "Mean") and op.outputs[0].dtype.is_integer
    return [[0]] if op.type in _LINEAR_IN_FIRST and not is_rounded else []
