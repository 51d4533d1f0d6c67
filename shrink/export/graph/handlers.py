"""Teaches tf2onnx the operations that Keras 3 emits. Importing this registers them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto
from tf2onnx import tfonnx, utils  # noqa: F401  (tfonnx registers tf2onnx's own handlers)
from tf2onnx.handler import tf_op

from shrink.export.custom_op import read_token
from shrink.export.graph.edit import OPSET

_STOCK = dict(tf_op.create_mapping(OPSET, None))
# What onnxruntime's Where takes.
_SELECTABLE = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)


def known_operations() -> list[str]:
    return list(tf_op.create_mapping(OPSET, None))


class _TfNode:
    """A node of tf2onnx's graph. A call adds an ONNX node, and `become` replaces this one."""

    def __init__(self, graph: Any, node: Any) -> None:
        self.graph, self.node, self.inputs = graph, node, list(node.input)

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        names = [self._named(item) for item in inputs]
        return str(
            self.graph.make_node(kind, names, attributes, op_name_scope=self.node.name).output[0]
        )

    def become(self, kind: str, *inputs: Any, **attributes: Any) -> bool:
        node, (domain, _, kind) = self.node, kind.rpartition(".")
        typed = {"shapes": node.output_shapes, "dtypes": node.output_dtypes, "domain": domain}
        names = [self._named(item) for item in inputs]
        self.graph.remove_node(node.name)
        self.graph.make_node(kind, names, attributes, name=node.name, outputs=node.output, **typed)
        return True

    def _named(self, item: Any) -> str:
        """A number takes the type of the node's result, and a list is one of indices."""
        if isinstance(item, str):
            return item
        own = utils.map_onnx_to_numpy_type(self.node.output_dtypes[0])
        value = np.array(item, np.int64 if isinstance(item, list) else own)
        return str(self.graph.make_const(utils.make_name("c"), value).output[0])


def _handles(*operations: str) -> Callable[[Callable[[_TfNode], bool]], None]:
    """Register a function that returns False to leave a node to tf2onnx."""

    def register(function: Callable[[_TfNode], bool]) -> None:
        def convert(_: Any, /, graph: Any, node: Any, **settings: Any) -> None:
            operation = node.type
            if not function(_TfNode(graph, node)):
                stock, own = _STOCK[operation]
                node.type = own.get("onnx_op") or operation
                stock(graph, node, **{**settings, **own, "tf_op": operation})

        tf_op(list(operations))(type("Handler", (), {f"version_{OPSET}": classmethod(convert)}))

    return register


@_handles("PyFunc")
def _custom_op(op: _TfNode) -> bool:
    kind, inputs, attributes = read_token(op.node.get_attr_value("token"), op.inputs)
    return op.become(kind, *inputs, **attributes)


@_handles("Erfc")
def _erfc(op: _TfNode) -> bool:
    # Exact gelu has erfc(-x * c). As 1 + erf(x / (1 / c)), runtimes know it and fuse it.
    if (product := op.node.inputs[0]).type == "Mul":
        for negated, factor in (product.inputs, product.inputs[::-1]):
            if negated.type == "Neg" and factor.is_const() and factor.is_scalar():
                scaled = op("Div", negated.input[0], 1 / factor.get_tensor_value())
                return op.become("Add", op("Erf", scaled), 1)
    return op.become("Sub", 1, op("Erf", op.inputs[0]))


@_handles("Expm1")
def _expm1(op: _TfNode) -> bool:
    return op.become("Sub", op("Exp", op.inputs[0]), 1)


@_handles("Log1p")
def _log1p(op: _TfNode) -> bool:
    return op.become("Log", op("Add", op.inputs[0], 1))


@_handles("SelectV2")
def _select(op: _TfNode) -> bool:
    # tf2onnx multiplies by the condition, which lets a NaN through from the other branch.
    return op.node.output_dtypes[0] in _SELECTABLE and op.become("Where", *op.inputs)


@_handles("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars")
def _fake_quantize(op: _TfNode) -> bool:
    # tf2onnx writes QuantizeLinear, and onnxruntime then rounds the float weights around it too.
    node, limits = op.node, op.node.inputs[1:]
    if not all(limit.is_const() for limit in limits):
        return False
    stated = [node.get_attr_value("min", -6.0), node.get_attr_value("max", 6.0)]
    low, high = [limit.get_tensor_value() for limit in limits] or stated
    levels = 2 ** node.get_attr_value("num_bits", 8) - 1 - node.get_attr_value("narrow_range", 0)
    step = (high - low) / levels
    low = -min(max(math.floor(-low / step + 0.5), 0), levels) * step  # zero lies on a level
    clipped = op("Clip", op.inputs[0], low, low + levels * step)
    return op.become("Mul", op("Round", op("Div", clipped, step)), step)


@_handles("FloorDiv")
def _floor_divide(op: _TfNode) -> bool:
    # ONNX's Div rounds integers towards zero. Its Mod has the sign of the divisor.
    if op.node.output_dtypes[0] not in (TensorProto.INT32, TensorProto.INT64):
        return False
    top, bottom = op.inputs
    return op.become("Div", op("Sub", top, op("Mod", top, bottom)), bottom)


@_handles("Reshape")
def _reshape(op: _TfNode) -> bool:
    # Keras computes the target from the batch size, in six operators that -1 replaces.
    shape = op.node.output_shapes[0]
    is_known = shape and 0 not in shape and shape.count(-1) <= 1
    return bool(is_known) and op.become("Reshape", op.inputs[0], list(shape))


@_handles("ReverseV2")
def _reverse(op: _TfNode) -> bool:
    if not op.node.inputs[1].is_const():
        return False
    axes = op.node.inputs[1].get_tensor_value()
    back, start = [-1] * len(axes), [-(2**62)] * len(axes)
    return op.become("Slice", op.inputs[0], back, start, axes, back)


@_handles("StatelessRandomNormalV2", "StatelessRandomUniformV2")
def _random(op: _TfNode) -> bool:
    kind = "RandomNormalLike" if "Normal" in op.node.type else "RandomUniformLike"
    shape = op("Cast", op.inputs[0], to=TensorProto.INT64)
    return op.become(kind, op("ConstantOfShape", shape), dtype=op.node.output_dtypes[0])


@_handles("StatelessRandomGetKeyCounter")
def _random_key(op: _TfNode) -> bool:
    return True  # nothing reads it once `_random` has run


@_handles("Einsum")
def _einsum(op: _TfNode) -> bool:
    """As a MatMul, which is faster and can be quantized."""
    operands, _, result = op.node.get_attr_value("equation").decode().partition("->")
    terms = operands.split(",")
    if len(terms) != 2 or "." in operands or any(len(set(t)) < len(t) for t in terms):
        return False
    left, right = terms
    sizes = dict(zip(right, op.graph.get_shape(op.inputs[1]) or (), strict=False))
    batch = [c for c in result if c in left and c in right]
    inner = [c for c in left if c not in result]
    rows = [c for c in left if c not in right]
    columns = [c for c in right if c not in left]
    if not set(inner) <= set(right) or not set(columns) <= set(result):
        return False

    def arranged(name: str, have: Any, want: Any) -> str:
        return op("Transpose", name, perm=[have.index(c) for c in want])

    a = arranged(op.inputs[0], left, batch + rows + inner)
    b = arranged(op.inputs[1], right, batch + inner + columns)
    if len(rows) == len(inner) == len(columns) == 1:
        product = op("MatMul", a, b)
    elif not batch and all(sizes.get(c, -1) > 0 for c in right):
        depth, kept = math.prod(sizes[c] for c in inner), [0] * len(rows)
        a = a if len(inner) == 1 else op("Reshape", a, [*kept, depth])
        product = op("MatMul", a, op("Reshape", b, [depth, -1]))
        if len(columns) != 1:
            product = op("Reshape", product, [*kept, *(sizes[c] for c in columns)])
    else:
        return False
    return op.become("Transpose", product, perm=[(batch + rows + columns).index(c) for c in result])
