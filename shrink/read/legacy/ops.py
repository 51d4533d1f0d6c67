"""Translates TFOpLambda and TensorFlowOpLayer into Keras operations, or else into TensorFlowOp."""

import inspect
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from google.protobuf import json_format
from keras import layers, ops

from shrink.errors import InputError
from shrink.internals import keras_api, keras_io
from shrink.read.files import limits
from shrink.read.files.opened import Reading
from shrink.runtime.legacy import TensorFlowOp, evaluate, tensorflow_function

OP_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")

_SIZE_ARITHMETIC = re.compile(
    "getitem|stridedslice|(un)?(stack|pack)|concat|cast|add|sub(tract)?|mul(tiply)?|floordiv"
    "|(reduce)?prod"
)
# Shape arithmetic runs twice, with these values for a free batch size and for other free sizes.
_TRIALS = ((12, 20), (1_000_003, 999_983))
_LONGEST_EXPRESSION = 4000
_ALIASES = {"reduction_indices": "axis", "keep_dims": "keepdims", "dim": "axis", "DstT": "dtype"}


@dataclass(frozen=True, eq=False)
class SymbolicSize:
    """Arithmetic on `tf.shape`. It joins the operation that uses it, so that shapes stay known."""

    expression: Any  # with KerasTensors for leaves
    trials: tuple[np.ndarray, ...]

    @property
    def known(self) -> Any:
        """The value, with None wherever it depends on a free size."""
        return np.where(self.trials[0] == self.trials[1], self.trials[0], np.array(None))


def function_name(kind: str, config: dict[str, Any]) -> str:
    """The TensorFlow function that an op layer calls, which must be plain arithmetic."""
    name = f"raw_ops.{_node(config).op}" if kind == "TensorFlowOpLayer" else config["function"]
    if tensorflow_function(name) is None:
        raise InputError(
            f"The layer {config.get('name')!r} calls tf.{name}, which shrink does not run from a "
            "file. Put that step in a custom layer, or take it out of the model."
        )
    return str(name)


def _node(config: dict[str, Any]) -> Any:
    stored = config["node_def"]
    if isinstance(stored, str):
        return tf.compat.v1.NodeDef.FromString(stored.encode())
    return json_format.ParseDict(stored, tf.compat.v1.NodeDef(), ignore_unknown_fields=True)


def call_op(kind: str, config: dict[str, Any], first: Any, kwargs: Any, reading: Reading) -> Any:
    """The results of one call of an op layer: tensors, or sizes."""
    function, name = function_name(kind, config), config["name"]
    parameters = list(inspect.signature(tensorflow_function(function)).parameters)  # type: ignore[arg-type]
    if kind == "TensorFlowOpLayer":
        arguments = _raw_arguments(config, first, parameters)
    else:
        arguments = {parameters[0]: first, **kwargs}
        if "slice_spec" in arguments:
            arguments["slice_spec"] = _slices(arguments["slice_spec"])
    arguments = {key: value for key, value in arguments.items() if key != "name"}
    expression = {"function": function, "kwargs": _encode(arguments)}
    # The same name for tf.math.add, tf.compat.v1.add and the raw AddV2.
    key = re.sub(r"^(compat\.v1\.)?((math|nn|raw_ops|__operators__)\.)?|_|V2$", "", function)
    key = key.lower()
    leaves = keras.tree.flatten(arguments)
    tensors = [leaf for leaf in leaves if isinstance(leaf, keras.KerasTensor)]
    if key == "shape" and tensors:
        shape = tensors[0].shape
        trials = ([size or free[axis > 0] for axis, size in enumerate(shape)] for free in _TRIALS)
        dtype = arguments.get("out_type") or "int32"
        return SymbolicSize(expression, tuple(np.array(trial, dtype) for trial in trials))
    is_arithmetic = not _has_tensor(arguments) and _SIZE_ARITHMETIC.fullmatch(key)
    if is_arithmetic and len(repr(expression)) < _LONGEST_EXPRESSION:
        return _calculate(expression, arguments)
    if key in _STOCK and tensors:
        try:
            result = _STOCK[key](**_plain_arguments(arguments, parameters, tensors[0].dtype))
        except (TypeError, ValueError, AttributeError):
            pass  # an argument that only TensorFlow's own function understands
        else:
            if keras_api.mask_of(result) is not None:  # a mask ended at an op layer
                result = ops.multiply(result, 1)
            keras_io.name_operation(result, name)
            return result
    return _custom_op(expression, name, reading)


def as_tensor(value: Any, name: str, reading: Reading) -> Any:
    """`value`, or the tensor that holds it if it is a size."""
    if not isinstance(value, SymbolicSize):
        return value
    return _custom_op(value.expression, f"{name}_size_{keras.backend.get_uid('size')}", reading)


def _has_tensor(value: Any) -> bool:
    if isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    return isinstance(value, keras.KerasTensor) or any(map(_has_tensor, limits.children(value)))


def _raw_arguments(config: dict[str, Any], first: Any, parameters: list[str]) -> dict[str, Any]:
    node, inputs = _node(config), keras.tree.flatten(first)
    for index, constant in sorted((int(k), v) for k, v in (config.get("constants") or {}).items()):
        inputs.insert(index, constant)
    if "N" in node.attr:
        inputs = [inputs[: node.attr["N"].i], *inputs[node.attr["N"].i :]]
    arguments = dict(zip(parameters, inputs, strict=False))
    for key, attribute in node.attr.items():
        field = attribute.WhichOneof("value")
        if key in parameters:
            value = list(attribute.list.i) if field == "list" else getattr(attribute, field)
            value = tf.as_dtype(value).name if field == "type" else value
            arguments[key] = value.decode() if isinstance(value, bytes) else value
    return arguments


def _slices(spec: Any) -> Any:
    if isinstance(spec, dict):
        return slice(spec["start"], spec["stop"], spec["step"])
    return tuple(map(_slices, spec)) if isinstance(spec, list | tuple) else spec


def _encode(value: Any, size: Callable[[SymbolicSize], Any] = lambda size: size.expression) -> Any:
    if isinstance(value, SymbolicSize):
        return size(value)
    if isinstance(value, dict):
        return {key: _encode(item, size) for key, item in value.items()}
    if isinstance(value, slice):
        return {"slice": _encode([value.start, value.stop, value.step], size)}
    if isinstance(value, list | tuple):
        items = [_encode(item, size) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    return {"ellipsis": True} if value is Ellipsis else value


def _calculate(expression: dict[str, Any], arguments: dict[str, Any]) -> Any:
    def trial(index: int) -> Any:
        kwargs = _encode(arguments, lambda size: tf.constant(size.trials[index]))
        return evaluate({**expression, "kwargs": kwargs}, [])

    results = [trial(index) for index in range(len(_TRIALS))]
    if not isinstance(results[0], list):
        return SymbolicSize(expression, tuple(np.asarray(result) for result in results))
    whole = {"function": "stack", "kwargs": {"values": expression}}
    return [
        SymbolicSize(
            {"function": "gather", "kwargs": {"params": whole, "indices": index}},
            tuple(np.asarray(part) for part in parts),
        )
        for index, parts in enumerate(zip(*results, strict=True))
    ]


def _custom_op(expression: Any, name: str, reading: Reading) -> Any:
    tensors: list[keras.KerasTensor] = []

    def number(tensor: Any) -> dict[str, int]:
        if not isinstance(tensor, keras.KerasTensor):
            raise TypeError(f"{tensor!r} is not an argument that a file can hold")
        if not any(tensor is known for known in tensors):
            tensors.append(tensor)
        return {"input": [id(known) for known in tensors].index(id(tensor))}

    text = json.dumps(expression, default=number)
    floats = [tensor.dtype for tensor in tensors if "float" in tensor.dtype]
    layer = TensorFlowOp(text, name=name, dtype=floats[0] if floats else None)
    reading.note(NEEDS_SHRINK)
    return layer(tensors if len(tensors) > 1 else tensors[0])


NEEDS_SHRINK = (
    "Some steps have no stock layer in Keras 3. Layers from shrink run them, so the "
    "model needs shrink to load, even after `strip`."
)


def _plain_arguments(arguments: dict[str, Any], parameters: list[str], dtype: str) -> Any:
    """Arguments under the names that `_STOCK` uses. Sizes become numbers where they are known."""

    def plain(value: Any) -> Any:
        if isinstance(value, SymbolicSize):
            known = value.known.tolist()
            return value if None in keras.tree.flatten(known) else known
        if isinstance(value, slice):
            return slice(*plain([value.start, value.stop, value.step]))
        return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value

    names = {**_ALIASES, parameters[0]: "x"}
    found = {names.get(k, k): plain(v) for k, v in arguments.items() if v is not None}
    for key, value in found.items():
        inner = [[v.start, v.stop, v.step] for v in keras.tree.flatten(value) if type(v) is slice]
        if key != "shape" and any(
            isinstance(v, SymbolicSize) for v in keras.tree.flatten([value, inner])
        ):
            raise ValueError("a size that is only known at run time")
        if key in ("x", "y") and isinstance(value, list) and not _has_tensor(value):
            found[key] = np.asarray(value, dtype)
    return found


def _add(x: Any, y: Any) -> Any:
    is_merge = all(isinstance(t, keras.KerasTensor) and "float" in t.dtype for t in (x, y))
    return layers.Add(dtype=x.dtype)([x, y]) if is_merge and x.shape == y.shape else ops.add(x, y)


def _reshape(x: Any, shape: Any) -> Any:
    if isinstance(shape, SymbolicSize):
        sizes = shape.known.tolist()
    else:
        sizes = [size.known.tolist() if isinstance(size, SymbolicSize) else size for size in shape]
    rest, own = sizes[1:], x.shape[1:]
    if None not in (*rest, *own) and -1 not in rest and math.prod(rest) == math.prod(own):
        return layers.Reshape(rest, dtype=x.dtype)(x)
    if sum(size in (None, -1) for size in sizes) > 1:
        raise ValueError("more than one size is only known at run time")
    if None in x.shape and None not in sizes and -1 not in sizes:
        raise ValueError("Keras would assume a value for the free size")
    return ops.reshape(x, [-1 if size is None else size for size in sizes])


def _getitem(x: Any, slice_spec: Any) -> Any:
    items = slice_spec if isinstance(slice_spec, tuple) else (slice_spec,)
    if _has_tensor(items) or any(isinstance(item, tuple) for item in items):
        raise ValueError("Keras indexes by numbers only")
    return x[slice_spec]


def _softmax(x: Any, axis: int = -1) -> Any:
    is_last = axis in (-1, x.ndim - 1)
    return _activation("softmax")(x) if is_last else layers.Softmax(axis, dtype=x.dtype)(x)


def _activation(name: str) -> Callable[..., Any]:
    return lambda x: layers.Activation(name, dtype=x.dtype)(x)


def _unary(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: op(x)


def _binary(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: op(x, y)


def _reduction(op: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        if "float" not in x.dtype:
            raise ValueError("Keras promotes integers")
        return op(x, axis=tuple(axis) if isinstance(axis, list) else axis, keepdims=keepdims)

    return reduce


def _depth_to_space(x: Any, block_size: int, data_format: str = "NHWC") -> Any:
    if data_format != "NHWC":
        raise ValueError("channels first")
    return ops.depth_to_space(x, block_size, data_format="channels_last")


def _squeeze(x: Any, axis: Any = ()) -> Any:
    if axis in ((), []):
        raise ValueError("which axes go depends on the batch size")
    return ops.squeeze(x, tuple(axis) if isinstance(axis, list) else axis)


_UNARY = "abs ceil cos erf exp floor log log1p negative reciprocal rsqrt sign sin sqrt square"
_ACTIVATIONS = "elu relu relu6 selu sigmoid silu softplus softsign tanh"
_REDUCTIONS = "max mean min prod sum"
_STOCK: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(ops, name)) for name in _UNARY.split()},
    **{name: _activation(name) for name in _ACTIVATIONS.split()},
    **{p + n: _reduction(getattr(ops, n)) for n in _REDUCTIONS.split() for p in ("", "reduce")},
    **dict.fromkeys(("sub", "subtract"), _binary(ops.subtract)),
    **dict.fromkeys(("mul", "multiply"), _binary(ops.multiply)),
    **dict.fromkeys(("truediv", "divide", "realdiv"), _binary(ops.true_divide)),
    **dict.fromkeys(("identity", "converttotensor"), lambda x: layers.Identity(dtype=x.dtype)(x)),
    **dict.fromkeys(("stack", "pack"), lambda x, axis=0: ops.stack(x, axis)),
    "add": _add,
    "maximum": _binary(ops.maximum),
    "minimum": _binary(ops.minimum),
    "pow": _binary(ops.power),
    "neg": _unary(ops.negative),
    "stopgradient": _unary(ops.stop_gradient),
    "squareddifference": lambda x, y: ops.square(ops.subtract(x, y)),
    "swish": _activation("silu"),
    "softmax": _softmax,
    "gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "leakyrelu": lambda x, alpha=0.2: layers.LeakyReLU(alpha, dtype=x.dtype)(x),
    "clipbyvalue": lambda x, clip_value_min, clip_value_max: ops.clip(
        x, float(clip_value_min), float(clip_value_max)
    ),
    "cast": lambda x, dtype, Truncate=False: ops.cast(x, dtype),
    "concat": lambda x, axis: layers.Concatenate(axis, dtype=x[0].dtype)(list(x)),
    "expanddims": lambda x, axis: ops.expand_dims(x, int(axis)),
    "squeeze": _squeeze,
    "transpose": lambda x, perm=None, conjugate=False: ops.transpose(x, perm),
    "reshape": _reshape,
    "getitem": _getitem,
    "depthtospace": _depth_to_space,
}
