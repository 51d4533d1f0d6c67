"""A function as single TensorFlow operations, which can be run again on other tensors."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shrink.internals import tf_api, tf_ops
from shrink.runtime.analysis.graph import spec_of
from shrink.runtime.analysis.tracing import Trace, UntraceableError
from shrink.runtime.snapshot import Bundle

# Free sizes are analyzed at these. A prime is seldom the size of another axis, or a factor of one.
SAMPLE_ROWS, SAMPLE_LENGTH = 61, 251
# Its custom gradient only saves memory.
_SILU = inspect.unwrap(tf.nn.silu).__module__, "swish_impl"


class OpTrace:
    """The operations of `function(inputs)`, down to those of the stock layers that it calls.

    Raises `UntraceableError` unless running them again does all that the function does, apart
    from `writes`, which the caller assigns.
    """

    def __init__(self, function: Callable[[list[Any]], list[Any]], inputs: Sequence[Any]) -> None:
        self.given = Bundle(inputs)

        def call(parts: list[tf.Tensor]) -> list[tf.Tensor]:
            self.inputs, self.rebuilt = parts, self.given.rebuild(parts)
            with tf_ops.custom_gradient_call(_without_silus_gradient):
                self.results = Bundle(function(self.rebuilt))
            return []

        with tf.init_scope(), tf_api.as_without_xla():
            trace = Trace(call, list(map(spec_of, self.given.parts)))
        self.reads, self.writes = trace.reads, trace.writes
        self.ops = [op for op in trace.graph.get_operations() if op.type != "NoOp"]
        self.captures = {inner.name: outer for outer, inner in trace.graph.captures}
        if trace.auxiliary_losses:
            raise UntraceableError("it adds a loss")
        if any(map(tf.is_symbolic_tensor, self.captures.values())):
            raise UntraceableError("it uses a tensor that it is not given")
        if reason := next(filter(None, map(_why_not_repeated, self.ops)), ""):
            raise UntraceableError(reason)

    def sized(self, tensor: tf.Tensor) -> tf.Tensor:
        """The same tensor in a trace whose free sizes are the sample ones."""
        return self._sized.get(tensor.name, tensor)

    @functools.cached_property
    def _sized(self) -> dict[str, tf.Tensor]:
        if all(tensor.shape.is_fully_defined() for tensor in self.inputs):
            return {}
        found: dict[str, tf.Tensor] = {}
        with tf.init_scope(), tf.Graph().as_default():
            for op in self.ops:
                try:
                    made = _at_sample_sizes(op, [found[tensor.name] for tensor in op.inputs])
                except (ValueError, TypeError) as error:
                    raise UntraceableError(f"its {op.type} takes only some sizes") from error
                found.update(zip((tensor.name for tensor in op.outputs), made, strict=True))
        return found


def run_again(op: tf.Operation, inputs: Sequence[Any]) -> list[tf.Tensor]:
    """The results of an operation like `op` on `inputs`."""
    if op.type == "Const":
        return [tf.constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype)]
    with tf.device(op.device) if op.device else contextlib.nullcontext():
        return tf_ops.run_op(op.type, inputs, tf_ops.attributes_of(op), len(op.outputs))


def _at_sample_sizes(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if op.type == "Placeholder":
        sizes = enumerate(op.outputs[0].shape)
        shape = [(SAMPLE_LENGTH if a else SAMPLE_ROWS) if n is None else n for a, n in sizes]
        return [tf.compat.v1.placeholder(op.outputs[0].dtype, shape)]
    if op.type == "Shape" and inputs[0].shape.is_fully_defined():
        return [tf.constant(inputs[0].shape.as_list(), op.outputs[0].dtype)]
    return run_again(op, inputs)


def _without_silus_gradient(call: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if (getattr(function, "__module__", ""), getattr(function, "__name__", "")) == _SILU:
        return function(*args, **kwargs)[0]
    return call(function, args, kwargs)


def _why_not_repeated(op: tf.Operation) -> str:
    if tf_ops.calls_functions(op):
        return f"it has a loop, a branch or a compiled function of TensorFlow's ({op.type})"
    if tf_api.has_custom_gradient(op):
        return "it has a custom gradient"
    if any(tensor.dtype.is_complex for tensor in op.outputs):  # a loop would lose their gradients
        return "it computes with complex numbers"
    has_effect = tf_api.is_stateful(op.type) and op.type != "CheckNumerics"
    return f"it has a side effect ({op.type})" if has_effect else ""
