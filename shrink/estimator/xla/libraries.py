"""Calls to cuDNN and cuBLAS, with the copies that their layouts and paddings need."""

import math

from shrink.estimator.costs.ops import node_flops
from shrink.estimator.program import kinds
from shrink.estimator.program.geometry import convolution_parts, einsum_layouts, uneven_padding
from shrink.estimator.program.nodes import Op, Value
from shrink.estimator.xla.emitter import Emitter
from shrink.estimator.xla.kernels import Kind

_TAKE_A_BIAS = kinds.MATMULS | {"Conv2D", "Conv3D"}  # XLA leaves out depthwise convolutions
_CUBLAS_WORKSPACE = 4 * 2**20
_TENSOR_CORE_CHANNELS = 8
_MOST_CHANNEL_GROWTH = 1.35  # XLA's limit on padding channels
_TILE, _TILES_TO_FILL = (64, 128), 64  # for a mid-range card
_LEAST_SPLIT_SUM, _SPLIT_MULTIPLE = 1536, 16


def convolution(emitter: Emitter, node: Op) -> Value:
    image, kernel, output = convolution_parts(node)
    result, transposed = node.outputs[0], emitter.shared.channels_first
    is_16_bit = image.itemsize == 2  # tensor cores read channels last, in groups of eight
    padding = uneven_padding(node, image, kernel, output)
    operands = []
    for part in (image, kernel, output):
        if part is result:
            continue
        value, shape = emitter.values[part], part.shape
        if part is kernel:
            value = emitter.copy(value, "filter") if math.prod(shape[:-2]) > 1 else value
        elif emitter.shared.layouts and not is_16_bit and value not in transposed and shape[-1] > 1:
            if whole := emitter.shared.sliced_from.get(value):
                emitter.shared.transposed_whole.add(whole)
            value = emitter.copy(value, "first")
        if part is image and padding:
            shape = padding
        if part is output and node.type == "DepthwiseConv2dNativeBackpropInput":
            shape = (*image.shape[:-1], shape[-1])  # strides become zeros between the rows
        if is_16_bit and part is not kernel and not node.type.startswith("Depthwise"):
            shape = (*shape[:-1], _padded_channels(shape[-1]))
        if math.prod(shape) > part.size:
            value = emitter.copy(value, shape, part.like(shape))
        operands.append(value)
    (value,) = emitter.emit(Kind.OPAQUE, operands, [result], flops=node_flops(node)).outputs
    if result is kernel:
        return emitter.copy(value, "filter") if math.prod(kernel.shape[:-2]) > 1 else value
    if emitter.shared.layouts and not is_16_bit and result.shape[-1] > 1:
        transposed.add(value)
    return value


def matmul(emitter: Emitter, node: Op, inputs: list[Value]) -> Value:
    inputs, reordered = [emitter.channels_last(value) for value in inputs], False
    if node.type == "Einsum" and len(inputs) == 2:
        orders, reordered = einsum_layouts(node)
        inputs = [emitter.copy(v, o) if o else v for v, o in zip(inputs, orders, strict=True)]
    if node.type == "MatMul" and _pads_to_split(node):
        inputs = [emitter.copy(v, ("split", node), v.like((v.size + 1,))) for v in inputs]
    facts = {"flops": node_flops(node), "scratch": _CUBLAS_WORKSPACE}
    (product,) = emitter.emit(Kind.OPAQUE, inputs, node.outputs, **facts).outputs
    return emitter.copy(product, "result") if reordered else product


def _pads_to_split(product: Op) -> bool:
    """From Ampere on, XLA splits a long sum where the result has too few tiles to fill the card.

    It pads both operands for that, unless the sum's length divides evenly.
    """
    rows, columns = product.outputs[0].shape
    length = product.inputs[0].size // (rows or 1)
    tiles = math.ceil(rows / _TILE[0]) * math.ceil(columns / _TILE[1])
    return tiles < _TILES_TO_FILL and length >= _LEAST_SPLIT_SUM and length % _SPLIT_MULTIPLE > 0


def fuse_epilogue(emitter: Emitter, node: Op, inputs: list[Value]) -> Value | None:
    """Fuse an addition or a ReLU into the cuDNN or cuBLAS call that it reads, if possible."""
    if node.type == "Relu":
        call, source = emitter.producers.get(inputs[0]), node.inputs[0]
        is_biased = call and call.kind is Kind.OPAQUE and call.source.type in ("AddV2", "BiasAdd")
        if node.outputs[0] in emitter.tested_relus:  # its gradient reads its input
            return None
        if not (call and is_biased and _is_only_use(emitter, source, call.source)):
            return None
        facts = {"flops": call.flops, "scratch": call.scratch, "updates": call.updates}
        return emitter.emit(Kind.OPAQUE, list(call.reads), inputs, **facts).outputs[0]
    if node.type not in ("AddV2", "BiasAdd", "AddN") or len(inputs) != 2:
        return None
    for index, product in enumerate(inputs):
        call, other = emitter.producers.get(product), inputs[1 - index]
        original = node.inputs[index]
        if not call or call.kind is not Kind.OPAQUE or product.size != node.outputs[0].size:
            continue
        if call.updates or not _is_only_use(emitter, original, call.source):
            continue
        is_bias = other.size == node.outputs[0].shape[-1]
        if is_bias and call.source.type in _TAKE_A_BIAS:
            updates = []
        elif other.size == product.size and call.source.type == "MatMul":
            updates = [other]
        else:
            continue
        both = [*call.reads, other]
        facts = {"flops": call.flops, "scratch": call.scratch, "updates": updates}
        return emitter.emit(Kind.OPAQUE, both, [product], **facts).outputs[0]
    return None


def _is_only_use(emitter: Emitter, value: Value, producer: Op) -> bool:
    while emitter.uses[value] == 1 and value.node:
        if value.node.type not in kinds.VIEWS:
            return value.node is producer
        value = value.node.inputs[0]
    return False


def _padded_channels(channels: int) -> int:
    if channels == 3:
        return 4
    padded = -(-channels // _TENSOR_CORE_CHANNELS) * _TENSOR_CORE_CHANNELS
    return padded if padded <= _MOST_CHANNEL_GROWTH * channels else channels
