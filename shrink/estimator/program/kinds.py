"""TensorFlow's operations, grouped by what they do to memory."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


IDENTITIES = _names("Identity IdentityN StopGradient PreventGradient EnsureShape Snapshot")
# The result is the first input's buffer under another shape.
VIEWS = IDENTITIES | _names("Reshape ExpandDims Squeeze Bitcast CheckNumerics")
SHAPE_QUERIES = _names("Shape ShapeN Size Rank VariableShape")
FILLS = _names("Fill ZerosLike OnesLike")
CALLS = _names("PartitionedCall StatefulPartitionedCall")
LOOPS = _names("While StatelessWhile")
BRANCHES = _names("If StatelessIf Case StatelessCase")

COSTLY_POINTWISE = _names("""
    Acos Acosh Asin Asinh Atan Atan2 Atanh Cos Cosh Digamma Elu Erf Erfc Erfinv Exp Expm1 Lgamma
    Log Log1p Pow Selu Sigmoid Sin Sinh Softplus SoftplusGrad Tan Tanh Xlog1py Xlogy
""")
POINTWISE = COSTLY_POINTWISE | _names("""
    Abs Add AddN AddV2 BiasAdd BitwiseAnd BitwiseOr BitwiseXor Cast Ceil ClipByValue Div DivNoNan
    EluGrad Equal Floor FloorDiv FloorMod Greater GreaterEqual Inv Invert IsFinite IsInf IsNan
    LeakyRelu LeakyReluGrad LeftShift Less LessEqual LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Neg NotEqual RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad
    ReluGrad RightShift Rint Round Rsqrt RsqrtGrad Select SelectV2 SeluGrad SigmoidGrad Sign
    Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference Sub TanhGrad TruncateDiv Xdivy
""")
REDUCTIONS = _names("All Any ArgMax ArgMin BiasAddGrad EuclideanNorm L2Loss Max Mean Min Prod Sum")
# Each element of the result is a copy of one element of an input, or a constant.
MOVES = _names("""
    BatchToSpaceND BroadcastTo ConcatV2 DepthToSpace Gather GatherNd GatherV2 MatrixBandPart
    MirrorPad OneHot Pack Pad PadV2 Range ResizeNearestNeighbor ReverseV2 Roll Slice SpaceToBatchND
    SpaceToDepth Split SplitV StridedSlice StridedSliceGrad Tile Transpose Unpack XlaDynamicSlice
    XlaPad
""")
# These read only as many bytes as they write.
SLICES = _names("""
    Gather GatherNd GatherV2 ResourceGather ResourceGatherNd Slice StridedSlice XlaDynamicSlice
    TensorListGetItem TensorListPopBack
""")
# These change a part of their first input, in place if nothing else needs it.
UPDATES = _names("""
    TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate
    TensorStridedSliceUpdate XlaDynamicUpdateSlice InplaceUpdate InplaceAdd
""")
RANDOM = _names("""
    RandomStandardNormal RandomUniform RandomUniformInt StatelessRandomNormal
    StatelessRandomNormalV2 StatelessRandomUniform StatelessRandomUniformIntV2
    StatelessRandomUniformV2 StatelessTruncatedNormalV2 TruncatedNormal
""")

MATMULS = _names("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
FORWARD_CONVOLUTIONS = _names("Conv2D Conv3D DepthwiseConv2dNative")
INPUT_GRADIENTS = _names(
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput"
)
FILTER_GRADIENTS = _names(
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter"
)
CONVOLUTIONS = FORWARD_CONVOLUTIONS | INPUT_GRADIENTS | FILTER_GRADIENTS
POOLS = _names("AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2")
MAX_POOL_GRADIENTS = _names("MaxPoolGrad MaxPool3DGrad MaxPoolGradV2")
CROSS_ENTROPIES = _names("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
NEW_LISTS = _names("EmptyTensorList TensorListReserve")
RNN_GATES = 4  # an LSTM's; a GRU has three


def writes_variable(op_type: str) -> bool:
    """Whether the operation changes the variable that is its first input."""
    return op_type.startswith(
        ("Assign", "ResourceScatter", "ResourceApply", "ResourceSparseApply", "ResourceStrided")
    )


def is_sparse_access(op_type: str) -> bool:
    """Whether the operation reads or writes some rows of a variable."""
    return op_type.startswith(
        ("ResourceGather", "ResourceScatter", "ResourceSparseApply", "ResourceStrided")
    )
