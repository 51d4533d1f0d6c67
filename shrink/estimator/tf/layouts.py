"""The transposes that TensorFlow's graph optimizer adds on a GPU, without XLA.

It runs convolutions and poolings with channels first, and so too the simple operations that follow
them. Every other operation gets a copy with channels last, so a tensor may be kept in both layouts.
"""

import math

from shrink.estimator.program import kinds
from shrink.estimator.program.nodes import Op, Program, Value

_SENSITIVE = kinds.CONVOLUTIONS | {
    *("AvgPool", "AvgPoolGrad", "MaxPool", "MaxPoolV2", "MaxPoolGrad", "MaxPoolGradV2"),
    *("BiasAdd", "BiasAddGrad", "DepthToSpace", "SpaceToDepth"),
}
_AGNOSTIC = (kinds.POINTWISE | kinds.REDUCTIONS | kinds.IDENTITIES) | {
    *("ConcatV2", "MirrorPad", "MirrorPadGrad", "Pad", "PadV2", "ReverseV2", "Slice", "Split"),
    *("SplitV", "StridedSlice", "Tile"),
}


def add_transposes(program: Program, outer: dict[Value, Value] | None = None) -> None:
    """`outer` gives the copies that a body reads in place of the values around it."""
    channels_first: set[Value] = set()
    copies: dict[Value, Value] = {}
    nodes: list[Op] = []

    def laid_out(value: Value, first: bool) -> Value:
        value = (outer or {}).get(value, value)
        if not _is_image(value) or (value in channels_first) == first:
            return value
        if value not in copies:
            copies[value] = value.like()
            name = value.node.name if value.node else "transpose"
            nodes.append(Op("Transpose", name, [value], [copies[value]]))
        return copies[value]

    for node in program.nodes:
        given, first = node.inputs, _runs_channels_first(node, channels_first)
        kernel = _kernel_of(node)
        node.inputs = [laid_out(value, first and value is not kernel) for value in given]
        for body in node.bodies:
            add_transposes(body, dict(zip(given, node.inputs, strict=True)))
        if first:
            channels_first.update(value for value in node.outputs if value is not kernel)
        nodes.append(node)
    program.results = [laid_out(value, False) for value in program.results]
    program.nodes = nodes


def _runs_channels_first(node: Op, channels_first: set[Value]) -> bool:
    if node.type not in _SENSITIVE:
        return node.type in _AGNOSTIC and not channels_first.isdisjoint(node.inputs)
    # Tensor cores read 16 bits with channels last, and a channels-first model needs no change.
    is_last = node.attribute("data_format", b"")[1:2] != b"C"
    return is_last and node.outputs[0].itemsize > 2 and any(len(v.shape) > 3 for v in node.inputs)


def _kernel_of(node: Op) -> Value | None:
    if node.type in kinds.FILTER_GRADIENTS:
        return node.outputs[0]
    return node.inputs[1] if node.type in kinds.CONVOLUTIONS else None


def _is_image(value: Value) -> bool:
    """Whether channels first and channels last order its elements differently."""
    shape = value.shape
    return len(shape) in (4, 5) and not value.is_handle and 1 < shape[-1] < math.prod(shape[1:])
