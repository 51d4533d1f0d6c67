"""A custom op for any ONNX operator: a `PyFunc` that never runs, whose token names it."""

import json
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

TOKEN = "onnx:"
TOKENIZER = "com.microsoft.Tokenizer"  # the one operator from outside the standard


def operator(
    kind: str,
    inputs: Sequence[Any],
    shapes: Sequence[Sequence[int | None]],
    dtype: Any = None,
    **attributes: Any,
) -> list[tf.Tensor]:
    """The outputs of ONNX's operator `kind`. None stands for an optional input."""
    absent = [index for index, tensor in enumerate(inputs) if tensor is None]
    tensors = [tf.convert_to_tensor(tensor) for tensor in inputs if tensor is not None]
    token = TOKEN + json.dumps([kind, absent, attributes])
    dtypes = [dtype or tensors[0].dtype] * len(shapes)
    outputs = tf.raw_ops.PyFunc(input=tensors, token=token, Tout=dtypes)
    return [tf.ensure_shape(tensor, shape) for tensor, shape in zip(outputs, shapes, strict=True)]


def read_token(token: bytes, inputs: Sequence[str]) -> tuple[str, list[str], dict[str, Any]]:
    """The operator, its inputs and its attributes."""
    kind, absent, attributes = json.loads(token[len(TOKEN) :])
    names = list(inputs)
    for index in absent:
        names.insert(index, "")
    return kind, names, attributes
