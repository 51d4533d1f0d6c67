"""The memory that TensorFlow's own kernels take while they run."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from shrink.estimator.costs.cache_size import working_set_3d
from shrink.estimator.profiles import Profile
from shrink.estimator.program import kinds
from shrink.estimator.program.geometry import convolution_parts, einsum_layouts, uneven_padding
from shrink.estimator.program.nodes import Op
from shrink.runtime.scheduling.convolution import WORKING_SET

# Conv2D's input gradient unfolds one image at a time, if that gives each thread this much work.
_WORK_PER_THREAD = 256 * 2**10
# Conv3D's gradients use Eigen instead, where unfolding takes over this many times their tensors.
_UNFOLDING_LIMIT = 25
_UNCAPPED = 2**50


class Scratch(NamedTuple):
    """A kernel's workspace: min(rows * per_sample, cap) bytes. A fixed one has both equal."""

    per_sample_bytes: int
    cap_bytes: int


def scratch_bytes(node: Op, profile: Profile) -> int:
    return _fixed(node, profile) + _proportional(node, profile)


def scratch_by_rows(node: Op, profile: Profile) -> Scratch:
    fixed, proportional = _fixed(node, profile), _proportional(node, profile)
    if fixed >= proportional:
        return Scratch(fixed + proportional, fixed + proportional)
    largest = max(node.inputs, key=lambda value: value.bytes)
    rows = convolution_parts(node)[0].shape if node.type in kinds.CONVOLUTIONS else largest.shape
    return Scratch(-(-(fixed + proportional) // math.prod(rows[:1])), _UNCAPPED)


def _fixed(node: Op, profile: Profile) -> int:
    """The im2col buffer of the CPU's own gradient kernels, whatever the batch size."""
    unfolds = node.type in kinds.INPUT_GRADIENTS or node.type in kinds.FILTER_GRADIENTS
    if not unfolds or profile.xla or profile.device != "cpu" or _by_onednn(node, profile):
        return 0
    image, kernel, output = convolution_parts(node)
    if node.type.startswith("Depthwise") or not output.size:
        return 0
    rows = image.shape[0]
    columns = math.prod(output.shape[1:-1]) * math.prod(kernel.shape[:-1]) * image.itemsize
    work = columns + kernel.bytes + output.bytes // rows
    images = math.ceil((working_set_3d() if "3D" in node.type else WORKING_SET) / work) or 1
    if node.type in kinds.INPUT_GRADIENTS and rows == 1:
        images = 1
    if node.type == "Conv2DBackpropInput" and work // profile.cores >= _WORK_PER_THREAD:
        images = 1
    tensors = image.bytes + kernel.bytes + output.bytes
    if node.type.startswith("Conv3D") and columns * images // tensors > _UNFOLDING_LIMIT:
        return 0
    return columns * images


def _by_onednn(node: Op, profile: Profile) -> bool:
    return profile.onednn and any(value.dtype == "float32" for value in node.outputs)


def _proportional(node: Op, profile: Profile) -> int:
    if profile.xla:
        return 0
    if node.type == "Einsum" and len(node.inputs) == 2:
        orders, reordered = einsum_layouts(node)
        operands = zip((*node.inputs, *node.outputs), (*orders, reordered), strict=True)
        return sum(value.bytes for value, is_transposed in operands if is_transposed)
    if node.type in kinds.REDUCTIONS and len(node.inputs) == 2:
        return node.inputs[0].bytes if _needs_shuffle(node) else 0
    if profile.device == "gpu":
        return _on_a_gpu(node)
    if _by_onednn(node, profile):  # a byte for each maximum
        return node.inputs[2].size if node.type in kinds.MAX_POOL_GRADIENTS else 0
    if node.type in ("MaxPoolGrad", "MaxPoolGradV2"):  # the maxima again, and their int64 indices
        return node.inputs[2].bytes + 8 * node.inputs[2].size
    if node.type in kinds.MATMULS and node.outputs[0].itemsize == 2:  # multiplied as float32
        return 2 * sum(value.bytes for value in (*node.inputs, *node.outputs))
    return 0


def _needs_shuffle(node: Op) -> bool:
    """A reduction transposes its input where kept and summed axes alternate more than twice."""
    shape, axes = node.inputs[0].shape, node.inputs[1].known
    if axes is None or len(shape) < 4:
        return False
    summed = {int(axis) % len(shape) for axis in np.ravel(axes)}
    runs = itertools.groupby(axis in summed for axis, size in enumerate(shape) if size > 1)
    return len(list(runs)) > 3


def _on_a_gpu(node: Op) -> int:
    if node.type in ("Softmax", "LogSoftmax"):  # the maxima and the sums, each at the full size
        return node.outputs[0].bytes + node.outputs[0].size * max(node.outputs[0].itemsize, 4)
    if node.type == "AvgPoolGrad":  # cuDNN asks for an input and an output
        return node.outputs[0].bytes + node.inputs[1].bytes
    if node.type in ("AvgPool3D", "MaxPool3D"):  # both, in cuDNN's layout
        return node.inputs[0].bytes + node.outputs[0].bytes
    if node.type in ("AvgPool3DGrad", "MaxPool3DGrad"):  # and their gradients too
        return 2 * (node.outputs[0].bytes + node.inputs[-1].bytes)
    if node.type in kinds.CONVOLUTIONS:
        # The kernel is copied into cuDNN's order, and an input's gradient is made in a temporary.
        image, kernel, output = convolution_parts(node)
        padded = uneven_padding(node, image, kernel, output)
        temporary = image.bytes if node.type in kinds.INPUT_GRADIENTS else 0
        return kernel.bytes + temporary + (image.like(padded).bytes if padded else 0)
    if node.type == "MirrorPadGrad":
        return node.inputs[0].bytes
    if node.type == "TopKV2":  # sorts whole rows, with two buffers of values and three of indices
        return 2 * node.inputs[0].bytes + 3 * 4 * node.inputs[0].size
    if node.type.startswith("CudnnRNN") and len(node.inputs) > 3:
        # The workspace holds the gates, or their gradients, for every step.
        steps_and_rows, units = node.inputs[0].shape[:2], node.inputs[1].shape[-1]
        return kinds.RNN_GATES * math.prod(steps_and_rows) * units * node.inputs[0].itemsize
    return 0
