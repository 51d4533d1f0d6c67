"""TensorFlow's private APIs that a rewritten model runs on."""

import contextlib
import contextvars
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.eager import context, forwardprop_util, record
from tensorflow.python.framework import op_def_registry, tensor_util
from tensorflow.python.framework.ops import get_gradient_function
from tensorflow.python.ops import control_flow_util
from tensorflow.python.util import _pywrap_util_port

_heeds_xla = contextvars.ContextVar("heeds_xla", default=True)


def tracing_for_xla() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return _heeds_xla.get() and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


@contextlib.contextmanager
def as_without_xla() -> Iterator[None]:
    """Inside, shrink's own code uses none of XLA's operations, which have no gradients."""
    token = _heeds_xla.set(False)
    try:
        yield
    finally:
        _heeds_xla.reset(token)


def xla_barrier(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """XLA moves nothing across this, and merges nothing after it with anything before."""
    return list(xla.optimization_barrier(*tensors))


def xla_update_slice(whole: tf.Tensor, part: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    return xla.dynamic_update_slice(whole, part, starts)


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a gradient tape would record an operation on `tensor`."""
    return bool(tensor.dtype.is_floating and record.should_record_backprop([tensor]))


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def has_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether a `tf.autodiff.ForwardAccumulator` follows any of these, or of variables' handles."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def unrecorded() -> contextlib.AbstractContextManager[None]:
    return record.stop_recording()  # type: ignore[no-any-return]


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Let new tapes work inside `unrecorded` and `tf.init_scope`, which stop all of them."""
    was_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if was_stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def record_gradient(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Callable[..., Any]
) -> None:
    """Tell the active tapes that `backward(*output_gradients)` gives the inputs' gradients.

    `tf.custom_gradient` does the same, but its global registry keeps every traced graph alive.
    """
    record.record_operation("ShrinkBlock", list(outputs), list(inputs), backward)


def has_custom_gradient(op: tf.Operation) -> bool:
    name = op.node_def.attr.get("_gradient_op_type")
    return name is not None and name.s != b"PartitionedCall" and op.type != name.s.decode()


def trace_custom_gradient(op: tf.Operation) -> tuple[list[Any], list[Any]]:
    """Adds the gradient of `op` to its graph. Returns what it receives, and what it gives."""
    with op.graph.as_default():
        incoming = [
            tf.compat.v1.placeholder(output.dtype, output.shape)
            if output.dtype.is_floating
            else None
            for output in op.outputs
        ]
        found = get_gradient_function(op)(op, *incoming)
        return incoming, [None if each is None else tf.convert_to_tensor(each) for each in found]


def serialize_loop(loop: tf.Operation) -> None:
    loop._set_attr("parallel_iterations", tf.compat.v1.AttrValue(i=1))


def folded(tensor: tf.Tensor) -> Any:
    """The value of a traced tensor that depends on constants and static shapes alone, or None."""
    value = tf.get_static_value(tensor)
    is_open = value is None and tensor.dtype.is_numeric
    return tensor_util.try_evaluate_constant(tensor) if is_open else value


def is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is not None and bool(definition.is_stateful)


def is_deterministic() -> bool:
    """Whether `enable_op_determinism` is in force, which turns XLA off."""
    from tensorflow.python.framework import config  # only the estimator asks

    return bool(config.is_op_determinism_enabled())


def is_started() -> bool:
    """Whether TensorFlow has made its devices, and so taken its share of a card."""
    return bool(context.context()._initialized)


@contextlib.contextmanager
def without_swapping() -> Iterator[None]:
    """Stop the graph optimizer from swapping activations to the host and back in each step.

    It does so near a card's limit, by its own estimate, which is far too high for a planned step.
    """
    runtime = context.context()
    usual = runtime.function_call_options
    if runtime.num_gpus():
        config = tf.compat.v1.ConfigProto.FromString(usual.config_proto_serialized)
        rewriter = config.graph_options.rewrite_options
        rewriter.memory_optimization = rewriter.MANUAL
        runtime.function_call_options = context.FunctionCallOptions(usual.executor_type, config)
    try:
        yield
    finally:
        runtime.function_call_options = usual


def serial_number(storage: tf.Variable) -> int:
    """A number that is larger for a variable that was made later."""
    return int(storage.handle._id)


def buffer_of(tensor: tf.Tensor) -> tuple[int, int]:
    """An id that only the tensors of one allocation share, and the address of this one's data."""
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    # A DLManagedTensor starts with its data. TensorFlow's context for it starts with its buffer.
    data, *_, manager = (ctypes.c_uint64 * 7).from_address(pointer_in(capsule, b"dltensor"))
    return ctypes.c_uint64.from_address(manager).value, int(data)


def declared_batch_size(data: Any) -> int | None:
    """The batch size of a data set, where it can be told without reading a batch."""
    if isinstance(data, tf.data.Dataset):
        shape: Any = getattr(tf.nest.flatten(data.element_spec)[0], "shape", None)
        is_batched = shape is not None and bool(shape.rank)
        size = (shape[0] or int(distribute.compute_batch_size(data))) if is_batched else None
    else:
        size = getattr(data, "batch_size", None)
    return size if isinstance(size, int) and size > 0 else None


def traced_graph(op: tf.Operation, function_name: str) -> Any:
    """The traced graph of a function that `op` names: a loop's body, a branch or a callee."""
    graph = op.graph
    while (function := graph._get_function(function_name)) is None:
        graph = graph.outer_graph
    return function.graph


def uses_onednn() -> bool:
    """Whether this process runs oneDNN's kernels, by the processor and TF_ENABLE_ONEDNN_OPTS."""
    return bool(_pywrap_util_port.IsMklEnabled())
