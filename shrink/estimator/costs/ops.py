"""The time and the scratch memory of single operations."""

import math
from typing import Any

from shrink.estimator.costs.scratch import Scratch, scratch_by_rows, scratch_bytes
from shrink.estimator.profiles import Profile
from shrink.estimator.program import kinds
from shrink.estimator.program.geometry import convolution_parts, einsum_labels
from shrink.estimator.program.nodes import Op
from shrink.estimator.program.reader import read_op

_FREE = kinds.VIEWS | kinds.SHAPE_QUERIES | {"Const", "Folded", "Fill", "NoOp", "ReadVariableOp"}
# Under XLA, about this many pointwise operations share one pass over memory.
_FUSED_OPS = 4
_COSTLY_FLOPS = 20.0  # for each element of an exponential, a logarithm or a random draw


def op_scratch(op: Any, profile: Profile) -> Scratch:
    """What a tf.Operation takes while it runs, beyond its inputs and results."""
    nodes = read_op(op)
    nodes += [inner for node in nodes for body in node.bodies for inner in body.walk()]
    largest = max(nodes, key=lambda node: scratch_bytes(node, profile), default=None)
    return scratch_by_rows(largest, profile) if largest else Scratch(0, 0)


def node_seconds(node: Op, profile: Profile) -> float:
    """A roofline estimate, with all that the node loops over."""
    if node.bodies:
        once = max(sum(node_seconds(n, profile) for n in body.nodes) for body in node.bodies)
        return node.trips * (once + profile.iteration_overhead_seconds)
    if node.type in _FREE:
        return 0.0
    itemsize = node.outputs[0].itemsize if node.outputs else 4
    seconds = roofline(node_flops(node), _traffic(node), profile, itemsize)
    fuses = node.type in kinds.POINTWISE or node.type in kinds.MOVES
    return seconds / _FUSED_OPS if profile.xla and fuses else seconds


def roofline(flops: float, traffic: float, profile: Profile, itemsize: int = 4) -> float:
    computing, moving = flops / profile.flops_per_second, traffic / profile.bytes_per_second
    if profile.device == "cpu":
        return computing + moving + profile.op_overhead_seconds
    # A card does both at once, and its tensor cores are twice as fast in 16 bits.
    return max(computing / (2 if itemsize == 2 else 1), moving) + profile.op_overhead_seconds


def _traffic(node: Op) -> int:
    written = sum(value.bytes for value in node.outputs)
    if node.type in kinds.SLICES:
        return 2 * written
    if node.type in kinds.UPDATES or kinds.is_sparse_access(node.type):
        return 2 * sum(value.bytes for value in node.inputs[1:])
    return written + sum(value.bytes for value in node.inputs)


def node_flops(node: Op) -> float:
    if node.type in kinds.CONVOLUTIONS:
        _, kernel, output = convolution_parts(node)
        taps = kernel.shape[:-2] if node.type.startswith("Depthwise") else kernel.shape[:-1]
        return 2.0 * output.size * math.prod(taps)
    if node.type in kinds.MATMULS and len(node.inputs) == 2:
        return 2.0 * node.outputs[0].size * _contracted(node)
    if node.type.startswith("CudnnRNN") and len(node.inputs) > 3:
        passes = 2 if "Backprop" in node.type else 1
        return 2.0 * passes * math.prod(node.inputs[0].shape[:2]) * node.inputs[3].size
    if node.type in kinds.COSTLY_POINTWISE or "Softmax" in node.type or node.type in kinds.RANDOM:
        return _COSTLY_FLOPS * max(value.size for value in node.outputs)
    return 0.0


def _contracted(node: Op) -> int:
    left = node.inputs[0].shape
    if node.type != "Einsum":
        transposed = node.attribute("transpose_a" if node.type == "MatMul" else "adj_x")
        return left[-2 if transposed else -1] if len(left) > 1 else 1
    labels, _, result = einsum_labels(node)
    return math.prod(size for label, size in zip(labels, left, strict=False) if label not in result)
