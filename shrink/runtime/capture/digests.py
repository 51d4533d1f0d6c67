"""Names each traced tensor by how it is computed, so that two traces can be compared.

Small tensors that follow from constants and shapes are named by their values. So it does not
matter whether Python worked out a size, or TensorFlow.
"""

import hashlib
from collections.abc import Hashable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import keras_api, tf_api, tf_ops
from shrink.runtime.capture.attributes import summary

SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank"})
_MOST_FOLDED = 1024  # elements. `tf.zeros` makes a constant of fewer, and an operation of more.


class Digests:
    def __init__(self) -> None:
        self._digests: dict[Any, Hashable] = {}
        self._constants: set[Any] = set()

    def name(self, tensor: tf.Tensor, label: Hashable) -> None:
        """For a tensor that is given. One that was only passed through keeps its digest."""
        self._digests.setdefault(tensor.ref(), hash(label))

    def constant(self, tensor: tf.Tensor, value: Any) -> None:
        self._constants.add(tensor.ref())
        self._digests[tensor.ref()] = digest_of(value)

    def follow(self, op: tf.Operation) -> None:
        """Name the results of `op`, whose inputs have their names."""
        if op.type in SHAPE_OPS:
            is_constant = all(tensor.shape.is_fully_defined() for tensor in op.inputs)
        else:
            is_constant = all(tensor.ref() in self._constants for tensor in op.inputs)
            is_constant = is_constant and not tf_api.is_stateful(op.type)
        operands = tuple(self._digests.get(tensor.ref()) for tensor in op.inputs)
        settings = {k: v for k, v in tf_ops.attributes_of(op).items() if not k.startswith("seed")}
        for index, tensor in enumerate(op.outputs):
            digest = hash((op.type, repr(settings), operands, index))
            self._digests[tensor.ref()] = operands[0] if _changes_nothing(op) else digest
            if is_constant:
                self._constants.add(tensor.ref())
                is_small = (tensor.shape.num_elements() or 0) <= _MOST_FOLDED
                if is_small and (value := tf_api.folded(tensor)) is not None:
                    self.constant(tensor, np.asarray(value, tensor.dtype.as_numpy_dtype))

    def of(self, structure: Any) -> Hashable:
        """Of arguments or results, with the masks and logits that their tensors carry."""

        def one(item: Any) -> Hashable:
            if not tf.is_symbolic_tensor(item):
                return summary(item)
            parts: Any = (item, keras_api.mask_of(item), keras_api.logits_of(item))
            return tuple(
                self._digests.get(part.ref()) if tf.is_symbolic_tensor(part) else summary(part)
                for part in parts
            )

        return tuple((path, one(item)) for path, item in keras.tree.flatten_with_path(structure))


def _changes_nothing(op: tf.Operation) -> bool:
    """`tf.tensordot`, behind Keras's `matmul`, leaves such steps out only where it knows sizes."""
    if op.type == "Transpose":
        order = tf_api.folded(op.inputs[1])
        return order is not None and list(order) == list(range(len(order)))
    if op.type == "Reshape":
        shape = op.inputs[0].shape
        return bool(shape.is_fully_defined() and shape == op.outputs[0].shape)
    return bool(op.type == "Identity")


def digest_of(value: Any) -> Hashable:
    array = np.asarray(value)
    contents = repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes()
    return str(array.dtype), array.shape, hashlib.sha256(contents).digest()
