"""The shapes and layouts of the operands of convolutions and Einsums."""

from typing import Any

from shrink.estimator.program import kinds
from shrink.estimator.program.nodes import Op, Shape, Value


def convolution_parts(node: Op) -> tuple[Value, Value, Value]:
    """The input, kernel and output of the forward convolution that `node` is or differentiates."""
    if node.type in kinds.INPUT_GRADIENTS:
        return node.outputs[0], node.inputs[1], node.inputs[2]
    if node.type in kinds.FILTER_GRADIENTS:
        return node.inputs[0], node.outputs[0], node.inputs[2]
    return node.inputs[0], node.inputs[1], node.outputs[0]


def einsum_labels(node: Op) -> list[str]:
    """One letter for each axis of each operand, and of the result."""
    terms = node.attribute("equation").decode().replace("->", ",").split(",")
    labels = []
    for term, value in zip(terms, (*node.inputs, *node.outputs), strict=True):
        elided = len(value.shape) - len(term) + len("...")  # these axes get digits
        labels.append(term.replace("...", "9876543210"[10 - elided :]))
    return labels


def uneven_padding(node: Op, image: Value, kernel: Value, output: Value) -> Shape | None:
    """The shape of the input's padded copy, if it needs one: cuDNN pads both ends alike."""
    if node.attribute("padding") != b"SAME" or node.attribute("data_format", b"")[1:2] == b"C":
        return None
    strides, dilations = node.attribute("strides")[1:], node.attribute("dilations")[1:]
    axes = zip(image.shape[1:-1], output.shape[1:], kernel.shape, strides, dilations, strict=False)
    sizes = [
        size + max((steps - 1) * stride + (taps - 1) * dilation + 1 - size, 0) % 2
        for size, steps, taps, stride, dilation in axes
    ]
    padded = (image.shape[0], *sizes, image.shape[-1])
    return None if padded == image.shape else padded


def einsum_layouts(node: Op) -> tuple[list[tuple[int, ...] | None], bool]:
    """The transposition that each operand needs for cuBLAS, and whether the result needs one."""
    left, right, result = einsum_labels(node)
    sizes = dict(zip(left + right, node.inputs[0].shape + node.inputs[1].shape, strict=False))

    def major(labels: Any) -> list[str]:
        return [label for label in labels if sizes.get(label, 1) > 1]

    batch = major(label for label in left if label in right and label in result)
    summed = major(label for label in left if label in right and label not in result)
    free = [major(x for x in labels if x not in batch + summed) for labels in (left, right)]
    orders: list[tuple[int, ...] | None] = []
    for labels, own in zip((left, right), free, strict=True):
        fits = major(labels) in (batch + own + summed, batch + summed + own)
        orders.append(None if fits else tuple(labels.find(x) for x in batch + own + summed))
    return orders, major(result) not in (batch + free[0] + free[1], batch + free[1] + free[0])
