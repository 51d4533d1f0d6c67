"""TensorFlow's private APIs that only the estimator and validation use."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_callbacks
from tensorflow.python.framework.ops import _gradient_registry


def forget_custom_gradients(graph: tf.Graph) -> None:
    """For a graph that will not be differentiated. TensorFlow 2.19's registry keeps it alive."""
    for op in graph.get_operations():
        if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
            name = op.get_attr("_gradient_op_type").decode()
            if name.startswith("CustomGradient-"):
                _gradient_registry._registry.pop(name, None)


@contextlib.contextmanager
def replacing_results(replace: Callable[[tf.Operation], tf.Tensor | None]) -> Iterator[None]:
    """Whatever this thread traces gets `replace(op)` for an operation's result, unless None."""

    def callback(kind: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        if len(outputs) != 1 or not tf.is_symbolic_tensor(outputs[0]):
            return None
        result = replace(outputs[0].op)
        return None if result is None else [result]

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def run_kernel(kind: str, inputs: Sequence[Any], attrs: dict[str, Any], results: int) -> list[Any]:
    """Run one operation eagerly, by its name."""
    flat = tuple(item for pair in attrs.items() for item in pair)
    found = execute.execute(kind.encode(), results, list(inputs), flat or None, context.context())
    return list(found or ())


def handle_contents(handle: tf.Tensor) -> tuple[tuple[int, ...], tf.DType] | None:
    """The shape and type of the variable behind a resource handle, if it is one."""
    described = getattr(getattr(handle, "_handle_data", None), "shape_and_type", None)
    if not described:
        return None
    shape = tuple(max(dimension.size, 1) for dimension in described[0].shape.dim)
    return shape, tf.as_dtype(described[0].dtype)


def static_type(tensor: tf.Tensor) -> tuple[Any, int]:
    """A traced tensor's shape as a tuple or None, and the number of its dtype."""
    sizes, has_no_rank = tensor._shape
    shape = None if has_no_rank else tuple([None if size == -1 else size for size in sizes])
    return shape, tensor.dtype._type_enum
