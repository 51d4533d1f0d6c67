"""Every private TensorFlow and Keras API that shrink uses. Each has a test."""

import contextlib
import copy
import ctypes
import importlib
import inspect
import math
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf
from keras.src import ops as private_ops
from keras.src.applications import convnext, inception_resnet_v2
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.tensorflow import trainer
from keras.src.layers import layer as keras_layer
from keras.src.layers.rnn.conv_lstm import ConvLSTMCell as ConvLSTMCell
from keras.src.losses.loss import unscale_loss_for_distribution
from keras.src.models.functional import Functional as Functional
from keras.src.saving import saving_lib, serialization_lib
from keras.src.trainers import data_adapters
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import config as tf_config
from tensorflow.python.framework import op_callbacks, op_def_registry, tensor_util
from tensorflow.python.framework.ops import _gradient_registry, get_gradient_function
from tensorflow.python.ops import control_flow_util, resource_variable_ops
from tensorflow.python.util import _pywrap_util_port

from shrink.runtime.patching import Patch

if TYPE_CHECKING:
    from keras import Model as _Base
else:
    _Base = object

_SLOT_LISTS = {
    keras.optimizers.SGD: {"momentum": "momentums"},
    keras.optimizers.Adam: {
        "momentum": "_momentums",
        "velocity": "_velocities",
        "velocity_hat": "_velocity_hats",
    },
    keras.optimizers.RMSprop: {
        "velocity": "_velocities",
        "momentum": "_momentums",
        "average_gradient": "_average_gradients",
    },
}
# Smaller variables (counters, seeds, biases) cost nothing, and Keras reads some of them early.
_DEFERRED_ELEMENTS = 4096
# Keras 3.13 hides this module behind its function of the same name.
rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
_gpu_in_sight, _function_call = Patch(rnn, "_is_gpu_available"), Patch(Function, "__call__")


class _DeferredVariable(resource_variable_ops.UninitializedVariable):
    """A handle with a shape and no memory. It can be traced, and assigned to."""

    make_initial_value: Callable[[], Any]


@contextlib.contextmanager
def deferred_weights() -> Iterator[None]:
    """Weights created inside take no memory until they are assigned to or materialised."""

    def create(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        initial: Any = kwargs.get("initial_value")
        owner = _keras_variable_behind(initial)
        if owner is None or math.prod(owner.shape) < _DEFERRED_ELEMENTS:
            return next_creator(**kwargs)
        with tf.init_scope():
            variable = _DeferredVariable(
                shape=owner.shape, dtype=owner.dtype, name=owner.name, trainable=owner.trainable
            )
        variable.make_initial_value = initial
        return variable

    with tf.variable_creator_scope(create):
        yield


def _keras_variable_behind(initial_value: Any) -> keras.Variable | None:
    # Keras passes a closure over its own variable, and no shape.
    cells = getattr(initial_value, "__closure__", None) or ()
    owners = (cell.cell_contents for cell in cells)
    return next((owner for owner in owners if isinstance(owner, keras.Variable)), None)


def has_value(variable: keras.Variable) -> bool:
    """False for a deferred weight that nothing has assigned to."""
    backing = variable._value
    return not isinstance(backing, _DeferredVariable) or bool(backing.is_initialized())


def materialize(variables: Iterable[keras.Variable]) -> None:
    """Make deferred weights ordinary, with their assigned or else their initial values.

    Call it outside `deferred_weights`, and in the strategy's scope where there is one.
    """
    for variable in variables:
        backing = variable._value
        if isinstance(backing, _DeferredVariable):
            value = backing.value() if has_value(variable) else backing.make_initial_value()
            variable._initialize(value)
            # An optimizer that is already built knows the weight by this key.
            getattr(variable._value, "_primary", variable._value)._unique_id = backing._unique_id


def share_storage(variable: keras.Variable, source: keras.Variable) -> None:
    """Make `variable` another name for the memory of `source`."""
    variable._value = source._value


def functional(model: keras.Model) -> keras.Model | None:
    """The graph that `model` runs, or None for a subclassed or unbuilt model."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, Functional) else None


def is_stock_graph(layer: Any) -> bool:
    """Whether `layer` is a model whose `call` just runs its graph."""
    if not isinstance(layer, keras.Model) or functional(layer) is None:
        return False
    return type(layer).call in (Functional.call, keras.Sequential.call) and "call" not in vars(
        layer
    )


def layer_calls(model: keras.Model) -> Iterator[tuple[Any, tuple[Any, ...], dict[str, Any], Any]]:
    """Each call's operation, arguments, keywords and flat results, in Keras's order."""
    graph: Any = functional(model)
    for _, nodes in sorted(graph._nodes_by_depth.items(), reverse=True):
        for node in nodes:
            if node.operation and not node.is_input:
                yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def origin_of(tensor: keras.KerasTensor) -> tuple[Any, tuple[Any, ...], dict[str, Any], int]:
    """The operation that made `tensor`, its arguments and keywords, and which result it is."""
    operation, call, result = tensor._keras_history
    arguments = operation._inbound_nodes[call].arguments
    return operation, arguments.args, arguments.kwargs, result


def all_layers(operation: Any) -> list[keras.Layer]:
    """A layer and the layers inside it. Empty for a bare operation."""
    return operation._flatten_layers() if isinstance(operation, keras.Layer) else []


def stateless_scope() -> Any:
    """The innermost one, or None."""
    return get_stateless_scope()


def stored_dtype(variable: keras.Variable) -> str:
    """Its `dtype` is another one wherever mixed precision casts it."""
    return str(variable._dtype)


def current_value(variable: keras.Variable) -> tf.Tensor:
    """The variable as a stateless scope sees it, and without mixed precision's cast."""
    scope = get_stateless_scope()
    value = scope.get_current_value(variable) if scope else None
    return tf.convert_to_tensor(variable._value if value is None else value)


def takes_training(model: keras.Model) -> bool:
    """Whether Keras's steps tell `model` their mode. If not, its layers run as at inference."""
    return bool(model._call_has_training_arg)


def standardize_inputs(model: keras.Model, inputs: Any) -> list[Any]:
    """A batch in any structure that the model accepts, as tensors in the order of its inputs."""
    graph: Any = functional(model)
    return list(graph._standardize_inputs(inputs))


@contextlib.contextmanager
def inside_a_call() -> Iterator[None]:
    """Layers called here act as parts of a model, so they keep their earlier penalties."""
    outer = global_state.get_global_attribute("current_call_ctx")
    global_state.set_global_attribute("current_call_ctx", keras_layer.CallContext(entry_layer=None))
    try:
        yield
    finally:
        global_state.set_global_attribute("current_call_ctx", outer)


def added_penalty(layer: keras.Layer, penalty: tf.Tensor) -> bool:
    """Whether `layer` itself passed `penalty` to `add_loss` within a stateless scope."""
    return id(penalty) in layer._loss_ids


def clear_penalties(layer: keras.Layer) -> None:
    layer._clear_losses()


def mask_of(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    tensor._keras_mask = mask


def logits_of(tensor: Any) -> tf.Tensor | None:
    """What went into the softmax or sigmoid that made `tensor`. Cross-entropies read it."""
    return getattr(tensor, "_keras_logits", None)


def set_logits(tensor: tf.Tensor, logits: tf.Tensor) -> None:
    tensor._keras_logits = logits


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What `compile` was given. Empty for a model that is not compiled."""
    config = getattr(model, "_compile_config", None)
    return dict(config.config) if config else {}


def forget_compile(model: keras.Model) -> None:
    """Undo `compile`, which by itself keeps an earlier call's loss and metrics."""
    for name in ("optimizer", "_compile_config", "_compiled_trainable_state", "history"):
        vars(model).pop(name, None)
    empty = ("loss", "_compile_loss", "_compile_metrics", "_loss_tracker", "_jit_compile")
    vars(model).update(dict.fromkeys(empty), compiled=False)


@contextlib.contextmanager
def sparing_loss_and_metrics(model: keras.Model) -> Iterator[None]:
    """On its first batch, Keras settles for good what "accuracy" means. This batch is not that."""
    loss, metrics = model._compile_loss, model._compile_metrics
    try:
        if loss is not None and not loss.built:
            given = (loss._user_loss, loss._user_loss_weights)
            vars(model)["_compile_loss"] = type(loss)(*given, output_names=loss.output_names)
        if metrics is not None and not metrics.built:
            given = (metrics._user_metrics, metrics._user_weighted_metrics)
            fresh = type(metrics)(*given, output_names=metrics.output_names)
            vars(model)["_compile_metrics"] = fresh
        yield
    finally:
        vars(model).update(_compile_loss=loss, _compile_metrics=metrics)


def compiled_loss(model: keras.Model) -> Any:
    """The callable that applies `compile`'s losses and loss weights, or None."""
    return model._compile_loss


def resolved_losses(model: keras.Model) -> list[keras.losses.Loss]:
    """One Loss for each output that has one, once the compiled loss has been called."""
    return [entry.loss for entry in model._compile_loss._flat_losses]


def compiled_metrics(model: keras.Model) -> Any:
    """The Metric that holds `compile`'s metrics, or None."""
    return model._compile_metrics


def penalty_term(model: keras.Model, penalty: tf.Tensor) -> tf.Tensor:
    """What a penalty adds to this replica's loss."""
    return tf.cast(model._aggregate_additional_loss(penalty), keras.config.floatx())


def track_loss(model: keras.Model, loss: tf.Tensor, rows: Any) -> None:
    model._loss_tracker.update_state(unscale_loss_for_distribution(loss), sample_weight=rows)


def built_shape(model: keras.Model) -> Any:
    """The shape, or structure of shapes, that a subclassed model was first called on."""
    return next(iter((model._build_shapes_dict or {}).values()), None)


def attend(layer: keras.Layer, query: Any, key: Any, value: Any, mask: Any, training: Any) -> Any:
    """MultiHeadAttention between its input projections and its output projection."""
    return layer._compute_attention(query, key, value, mask, training)[0]


def tracing_for_xla() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def xla_barrier(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """XLA moves nothing across this, and merges nothing after it with anything before."""
    return list(xla.optimization_barrier(*tensors))


def xla_update_slice(whole: tf.Tensor, part: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    return xla.dynamic_update_slice(whole, part, starts)


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a gradient tape would record an operation on `tensor`."""
    return bool(tensor.dtype.is_floating and record.should_record_backprop([tensor]))


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    with record.stop_recording():
        yield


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


def forget_custom_gradients(graph: tf.Graph) -> None:
    """For a graph that will not be differentiated. TensorFlow 2.19's registry keeps it alive."""
    for op in graph.get_operations():
        if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
            name = op.get_attr("_gradient_op_type").decode()
            if name.startswith("CustomGradient-"):
                _gradient_registry._registry.pop(name, None)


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


def inlining_functions() -> contextlib.AbstractContextManager[None]:
    """Within a trace or a stateless scope, a `tf.function` neither reads nor fills its cache.

    That cache knows nothing of scopes, or of what shrink replaces while it traces.
    """

    def call(cached: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (tf.inside_function() or get_stateless_scope()):
            return cached(function, *args, **kwargs)
        code = function.python_function
        if function._jit_compile or function.input_signature:
            return cached(function._clone(code), *args, **kwargs)
        if function._autograph:
            enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
            code = autograph.convert(recursive=True, conversion_ctx=enabled)(code)
        return code(*args, **kwargs)

    return _function_call(call)


def run_kernel(kind: str, inputs: Sequence[Any], attrs: dict[str, Any], results: int) -> list[Any]:
    """Run one operation eagerly, by its name."""
    flat = tuple(item for pair in attrs.items() for item in pair)
    found = execute.execute(kind.encode(), results, list(inputs), flat or None, context.context())
    return list(found or ())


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


def run_recurrence(
    layer: keras.Layer, sequences: Any, states: Sequence[Any], mask: Any, training: Any
) -> tuple[Any, Any, list[Any]]:
    """A recurrent layer's last output, all outputs and final states, whatever it returns."""
    scope = getattr(keras_layer, "AutocastScope", None) or keras_layer.backend.AutocastScope
    with scope(layer.compute_dtype):
        layer._maybe_config_dropout_masks(layer.cell, sequences[:, 0], list(states))
        last, every, after = layer.inner_loop(sequences, list(states), mask, training=training)
        layer._maybe_reset_dropout_masks(layer.cell)
    return last, every, keras.tree.flatten(after)


@contextlib.contextmanager
def cudnn(available: bool, model: Any = None) -> Iterator[None]:
    """In this thread, LSTM and GRU run as with a GPU in sight, or as without.

    The layers of `model` do so even if they insist on cuDNN, and are left as they were.
    """
    recurrent = [layer for layer in all_layers(model) if hasattr(layer, "use_cudnn")]
    saved = [{"use_cudnn": r.use_cudnn, "supports_jit": r.supports_jit} for r in recurrent]
    try:
        for layer in recurrent:
            layer.use_cudnn = layer.use_cudnn and "auto"
        with _gpu_in_sight(lambda _: available):
            yield
    finally:
        for layer, settings in zip(recurrent, saved, strict=True):
            vars(layer).update(settings)


def may_use_cudnn(layer: Any) -> bool:
    """Whether Keras turns XLA off for this layer. Recurrent dropout still rules cuDNN out."""
    if not getattr(layer, "use_cudnn", False):
        return False
    cell = layer.cell
    settings = (cell.activation, cell.recurrent_activation, layer.unroll, cell.use_bias)
    return bool(rnn.cudnn_ok(*settings, reset_after=getattr(cell, "reset_after", None)))


def is_deterministic() -> bool:
    """Whether `enable_op_determinism` is in force, which turns XLA off."""
    return bool(tf_config.is_op_determinism_enabled())


def is_started() -> bool:
    """Whether TensorFlow has made its devices, and so taken its share of a card."""
    return bool(context.context()._initialized)


@contextlib.contextmanager
def without_swapping() -> Iterator[None]:
    """Near a card's limit, the graph optimizer sends activations to the host and back in each step.

    It goes by its own estimate of the peak, which is far too high for a step that has a plan.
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


def wrapped_function(wrapper: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside a stock loss or metric, if there is one, and its keywords."""
    function = getattr(wrapper, "fn", None) or getattr(wrapper, "_fn", None)
    return function, dict(getattr(wrapper, "_fn_kwargs", {}))


def set_own_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Set the flag without handing it down to the layers inside."""
    layer._trainable = trainable


def shallow_copy(model: keras.Model, cls: type) -> keras.Model:
    """An instance of `cls` with `model`'s attributes, and none of its traced functions.

    What is added to one of them afterwards does not appear in the other. Only what they pass to
    `add_loss` is shared, since a layer may hold a method of `model`.
    """
    twin: Any = keras.Layer.__new__(cls)  # which binds its `build`
    state = {name: value for name, value in vars(model).items() if name != "build"}
    tracker = state["_tracker"] = copy.copy(model._tracker)
    tracker.stored_ids = {name: set(ids) for name, ids in tracker.stored_ids.items()}
    tracker.config = {name: (test, list(items)) for name, (test, items) in tracker.config.items()}
    for name, (_, items) in tracker.config.items():
        is_store = state[f"_{name}"] is model._tracker.config[name][1]
        state[f"_{name}"] = items if is_store else list(state[f"_{name}"])
    for name, value in state.items():
        if isinstance(value, types.MethodType) and value.__self__ is model:
            state[name] = types.MethodType(value.__func__, twin)
        elif name.startswith("_self_"):  # what tf.train.Checkpoint follows
            state[name] = copy.copy(value)
    state.update(_tracked=list(state["_tracked"]), _inbound_nodes=[], _outbound_nodes=[])
    state["_shrink_sources"] = weakref.WeakSet([model, *state.get("_shrink_sources", ())])
    vars(twin).update(state, train_function=None, test_function=None, predict_function=None)
    return twin


def sources_of(model: keras.Model) -> list[keras.Model]:
    """The models that `model` is a shallow copy of, as far as they still exist."""
    return list(vars(model).get("_shrink_sources", ()))


def unpickler(cls: type) -> Any:
    return cls._unpickle_model  # type: ignore[attr-defined]


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Those that no layer inside it holds."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def remat_mode(layer: keras.Layer) -> str | None:
    """The mode of the RematScope in which the layer was made."""
    return getattr(getattr(layer, "_remat_mode", None), "mode", None)


def copy_optimizer_settings(optimizer: keras.Optimizer, inner: Any = None) -> keras.Optimizer:
    """An unbuilt twin, with what `get_config` leaves out or cannot bring back.

    The twin of a LossScaleOptimizer wraps `inner`, if that is given.
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = inner or copy_optimizer_settings(optimizer.inner_optimizer)
        twin = type(optimizer)(inner, name=optimizer.name)
    else:
        rate, stand_in = optimizer._learning_rate, object.__new__(type(optimizer))
        # A schedule need not have a config, so the twin is given the same object.
        vars(stand_in).update(vars(optimizer), _learning_rate=1.0 if callable(rate) else rate)
        twin = type(optimizer).from_config(stand_in.get_config())
        if callable(rate):
            twin = type(optimizer)(**{**twin.get_config(), "learning_rate": rate})
        copy_decay_exclusions(optimizer, twin)
    vars(twin).update(plain_settings(optimizer) | _own_settings(optimizer))
    return twin


def _own_settings(optimizer: keras.Optimizer) -> dict[str, Any]:
    """What a subclass keeps of its arguments, or has before it is built, in any type."""
    classes = [cls for cls in type(optimizer).__mro__ if issubclass(cls, keras.Optimizer)]
    classes = [cls for cls in classes if not cls.__module__.startswith("keras.")]
    arguments = {name for cls in classes for name in inspect.signature(cls).parameters}
    if not classes:
        return {}
    state = (keras.Variable, tf.Variable, keras.Optimizer)
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name.lstrip("_") in arguments or not (optimizer.built or name.startswith("_"))
        if not isinstance(value, dict | list | set) or value  # an empty one is filled by `build`
        if not any(isinstance(item, state) for item in keras.tree.flatten(value))
    }


def plain_settings(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Its numbers, names and functions, whether or not its config has them."""
    plain = (int, float, str, types.FunctionType)
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, plain) and name != "built" and not name.startswith("_self_")
    }


def same_storage(first: keras.Variable, second: keras.Variable) -> bool:
    return first._value is second._value


def storage_of(variable: keras.Variable) -> tf.Variable:
    return variable._value


def serial_number(storage: tf.Variable) -> int:
    """It is larger for a variable that was made later."""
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


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """What a built optimizer was built for."""
    return list(optimizer._trainable_variables)


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """The place of `variable`, or of one replica of it, among those the optimizer is built for."""
    optimizer._check_variables_are_known([variable])
    return int(optimizer._get_variable_index(variable))


def stock_slot(optimizer: keras.Optimizer, variable: Any, name: str) -> keras.Variable:
    """The state called `name` that one of Keras's own optimizers keeps for `variable`."""
    lists = next(lists for kind, lists in _SLOT_LISTS.items() if isinstance(optimizer, kind))
    return getattr(optimizer, lists[name])[variable_index(optimizer, variable)]


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Whether weight decay applies to `variable`."""
    return optimizer.weight_decay is not None and bool(optimizer._use_weight_decay(variable.value))


def copy_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """Repeat `exclude_from_weight_decay`, which an optimizer's config leaves out."""
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(source, name):
            setattr(target, name, copy.copy(getattr(source, name)))


def learning_rate_setting(optimizer: keras.Optimizer) -> Any:
    """The number, schedule or function, where `learning_rate` gives only the present value."""
    rate = optimizer._learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else rate


def optimizer_strategy(optimizer: keras.Optimizer) -> tf.distribute.Strategy:
    """The strategy in whose scope the optimizer was made."""
    return optimizer._distribution_strategy


def has_several_workers(strategy: tf.distribute.Strategy) -> bool:
    return bool(trainer._collective_all_reduce_multi_worker(strategy))


def declared_batch_size(data: Any) -> int | None:
    """The batch size of a data set, where it can be told without reading a batch."""
    if isinstance(data, tf.data.Dataset):
        shape: Any = getattr(tf.nest.flatten(data.element_spec)[0], "shape", None)
        is_batched = shape is not None and bool(shape.rank)
        size = (shape[0] or int(distribute.compute_batch_size(data))) if is_batched else None
    else:
        size = getattr(data, "batch_size", None)
    return size if isinstance(size, int) and size > 0 else None


@contextlib.contextmanager
def keras_batches(x: Any, batch_size: int) -> Iterator[tuple[Iterator[Any], int | None]]:
    """One pass over anything that Keras's `predict` takes, and its number of batches."""
    adapter = data_adapters.get_data_adapter(x, batch_size=batch_size)
    dataset = adapter.get_tf_dataset()
    adapter.on_epoch_begin()
    try:
        yield iter(dataset), adapter.num_batches
    finally:
        adapter.on_epoch_end()


def concatenate_like_keras(tensors: list[Any]) -> Any:
    """Join batches of results that are ragged, sparse, scalar or of differing shapes."""
    return trainer.potentially_ragged_concat(tensors)


class ReplicaRepairs(_Base):
    """A model mixin. Keras's `fit` fails on several workers, and on an unevenly shared batch."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras averages the replicas' batches, only to learn their shapes.
        if iterator is not None and self._distribute_strategy is not None:
            _, _, batches = next(iter(iterator))
            data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(data_batch=data_batch)

    def _make_function(self, step_function: Callable[[Any], Any]) -> Any:
        if not has_several_workers(self.distribute_strategy):
            return super()._make_function(step_function)

        def step_with_stacked_logs(data: Any) -> Any:
            # Keras averages the workers' logs along a first axis.
            return keras.tree.map_structure(lambda log: tf.expand_dims(log, 0), step_function(data))

        return super()._make_function(step_with_stacked_logs)


def traced_graph(op: tf.Operation, function_name: str) -> Any:
    """The traced graph of a function that `op` names: a loop's body, a branch or a callee."""
    graph = op.graph
    while (function := graph._get_function(function_name)) is None:
        graph = graph.outer_graph
    return function.graph


def handle_contents(handle: tf.Tensor) -> tuple[tuple[int, ...], tf.DType] | None:
    """The shape and type of the variable behind a resource handle, if it is one."""
    described = getattr(getattr(handle, "_handle_data", None), "shape_and_type", None)
    if not described:
        return None
    shape = tuple(max(dimension.size, 1) for dimension in described[0].shape.dim)
    return shape, tf.as_dtype(described[0].dtype)


def uses_onednn() -> bool:
    """Whether this process runs oneDNN's kernels, by the processor and TF_ENABLE_ONEDNN_OPTS."""
    return bool(_pywrap_util_port.IsMklEnabled())


def safe_mode(enabled: bool) -> Any:
    """A scope in which Keras refuses, or accepts, stored bytecode."""
    return serialization_lib.SafeModeScope(enabled)


def deserialize_model(config: Any, custom_objects: dict[str, Any], trust_code: bool) -> Any:
    """Build from a Keras 3 configuration, keeping shared layers shared."""
    with serialization_lib.ObjectSharingScope(), safe_mode(not trust_code):
        return keras.saving.deserialize_keras_object(config, custom_objects, not trust_code)


def load_state(model: keras.Model, weights: Any, assets: Path | None) -> None:
    """Assign from an open Keras 3 weights file, one array at a time.

    Keras's public loaders copy the whole file into memory, or next to the original.
    """
    archive = types.SimpleNamespace(open=lambda *_: weights)
    store = saving_lib.H5IOStore("model.weights.h5", archive=archive, mode="r")
    folder = saving_lib.DiskIOStore(str(assets), mode="r") if assets else None
    failures: dict[int, tuple[Any, Exception]] = {}
    try:
        saving_lib._load_state(
            model, store, folder, "", False, set(), failed_saveables=set(), error_msgs=failures
        )
    finally:
        store.h5_file.close()
    for _, error in failures.values():
        raise error


def name_operation(tensor: keras.KerasTensor, name: str) -> None:
    """Name the operation that made `tensor`."""
    tensor._keras_history.operation.name = name


def application_layer(name: str) -> Any:
    """The unexported layer of this name that a model in `keras.applications` uses, or None."""
    own = (convnext.LayerScale, convnext.StochasticDepth, inception_resnet_v2.CustomScaleLayer)
    return next((cls for cls in own if cls.__name__ == name), None)


def operation(name: str, config: dict[str, Any]) -> Any:
    """The operation behind `keras.ops`, which an .h5 file names by its class alone, or None."""
    for module in ("numpy", "nn", "core", "math", "linalg", "image"):
        cls: Any = getattr(getattr(private_ops, module), name, None)
        if keras.Operation in getattr(cls, "__mro__", ()):
            return cls.from_config(dict(config))
    return None


def momentum_product(nadam: keras.Optimizer) -> keras.Variable:
    return nadam._u_product


@contextlib.contextmanager
def lazy_weights() -> Iterator[None]:
    """As `deferred_weights`, but a weight that is read eagerly first takes its initial value.

    TensorFlow would return an empty tensor for it, and raise nothing.
    """
    watched = []

    def create(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        variable = next_creator(**kwargs)
        read: Any = getattr(variable, "_read_variable_op", None)

        def read_initialised(*args: Any, **options: Any) -> Any:
            if tf.executing_eagerly() and not variable.is_initialized():
                variable.assign(variable.make_initial_value())
            return read(*args, **options)

        if read is not None and hasattr(variable, "make_initial_value"):
            variable._read_variable_op = read_initialised
            watched.append(variable)
        return variable

    try:
        with deferred_weights(), tf.variable_creator_scope(create):
            yield
    finally:
        for variable in watched:
            del variable._read_variable_op
