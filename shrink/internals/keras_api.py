"""Keras's private APIs for layers, models and their variables."""

import contextlib
import copy
import importlib
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import AutocastScope as AutocastScope
from keras.src.backend.common import get_autocast_scope, global_state
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.layers import layer as keras_layer
from keras.src.layers.rnn.conv_lstm import ConvLSTMCell as ConvLSTMCell
from keras.src.models.functional import Functional as Functional

from shrink.internals.patching import Patch

# Keras 3.13 hides this module behind its function of the same name.
rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
_gpu_available = Patch(rnn, "_is_gpu_available")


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
    stock_calls = (Functional.call, keras.Sequential.call)
    return type(layer).call in stock_calls and "call" not in vars(layer)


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
    """The innermost `keras.StatelessScope`, or None."""
    return get_stateless_scope()


def stored_dtype(variable: keras.Variable) -> str:
    """The type in which it is stored. Under mixed precision, `dtype` is the type of its cast."""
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
def inside_a_call(**handed_down: Any) -> Iterator[None]:
    """Layers called here act as parts of a model, and keep their earlier auxiliary losses."""
    outer = global_state.get_global_attribute("current_call_ctx")
    context = keras_layer.CallContext(entry_layer=None)
    vars(context).update(handed_down)
    global_state.set_global_attribute("current_call_ctx", context)
    try:
        yield
    finally:
        global_state.set_global_attribute("current_call_ctx", outer)


def added_loss(layer: keras.Layer, loss: tf.Tensor) -> bool:
    """Whether `layer` itself passed `loss` to `add_loss` within a stateless scope."""
    return id(loss) in layer._loss_ids


def clear_losses(layer: keras.Layer) -> None:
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


def built_shape(model: keras.Model) -> Any:
    """The shape, or structure of shapes, that a subclassed model was first called on."""
    return next(iter((model._build_shapes_dict or {}).values()), None)


def autocast_dtype() -> str | None:
    """The dtype that weights are read in: "" for their own, and None outside any mixed layer.

    The two differ for a mixed Embedding, which reads its table in 16 bits only in the second.
    """
    scope = get_autocast_scope()
    return None if scope is None else scope.dtype or ""


def attend(layer: keras.Layer, query: Any, key: Any, value: Any, mask: Any, training: Any) -> Any:
    """MultiHeadAttention between its input projections and its output projection."""
    return layer._compute_attention(query, key, value, mask, training)[0]


def run_recurrence(
    layer: keras.Layer, sequences: Any, states: Sequence[Any], mask: Any, training: Any
) -> tuple[Any, Any, list[Any]]:
    """A recurrent layer's last output, all outputs and final states, whatever it returns."""
    with AutocastScope(layer.compute_dtype):
        layer._maybe_config_dropout_masks(layer.cell, sequences[:, 0], list(states))
        last, every, after = layer.inner_loop(sequences, list(states), mask, training=training)
        layer._maybe_reset_dropout_masks(layer.cell)
    return last, every, keras.tree.flatten(after)


@contextlib.contextmanager
def cudnn(available: bool, model: Any = None) -> Iterator[None]:
    """In this thread, LSTM and GRU run as if a GPU were `available`, or as if none were.

    The layers of `model` do so even if they insist on cuDNN, and are left as they were.
    """
    recurrent = [layer for layer in all_layers(model) if hasattr(layer, "use_cudnn")]
    saved = [{"use_cudnn": r.use_cudnn, "supports_jit": r.supports_jit} for r in recurrent]
    try:
        for layer in recurrent:
            layer.use_cudnn = layer.use_cudnn and "auto"
        with _gpu_available(lambda _: available):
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


def set_own_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Set the flag without handing it down to the layers inside."""
    layer._trainable = trainable


def is_checkpoint_state(name: str) -> bool:
    """Whether tf.train.Checkpoint keeps this attribute. A layer's `_self_attention` is its own."""
    ours = ("unconditional_", "update_uid", "name_based_", "saveable_", "setattr_", "tracked_")
    return name.startswith(tuple(f"_self_{each}" for each in ours))


def shallow_copy(model: keras.Model, cls: type) -> keras.Model:
    """An instance of `cls` with `model`'s attributes, and none of its traced functions.

    What is added to one of them afterwards does not appear in the other. Only their auxiliary
    losses are shared, since a layer may hold a method of `model`.
    """
    clone: Any = keras.Layer.__new__(cls)  # which binds its `build`
    state = {name: value for name, value in vars(model).items() if name != "build"}
    tracker = state["_tracker"] = copy.copy(model._tracker)
    tracker.stored_ids = {name: set(ids) for name, ids in tracker.stored_ids.items()}
    tracker.config = {name: (test, list(items)) for name, (test, items) in tracker.config.items()}
    for name, (_, items) in tracker.config.items():
        is_store = state[f"_{name}"] is model._tracker.config[name][1]
        state[f"_{name}"] = items if is_store else list(state[f"_{name}"])
    for name, value in state.items():
        if isinstance(value, types.MethodType) and value.__self__ is model:
            state[name] = types.MethodType(value.__func__, clone)
        elif is_checkpoint_state(name):
            state[name] = copy.copy(value)
    state.update(_tracked=list(state["_tracked"]), _inbound_nodes=[], _outbound_nodes=[])
    state["_shrink_sources"] = weakref.WeakSet([model, *state.get("_shrink_sources", ())])
    vars(clone).update(state, train_function=None, test_function=None, predict_function=None)
    return clone


def sources_of(model: keras.Model) -> list[keras.Model]:
    """The models that `model` is a shallow copy of, as far as they still exist."""
    return list(vars(model).get("_shrink_sources", ()))


def unpickler(cls: type) -> Any:
    return cls._unpickle_model  # type: ignore[attr-defined]


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's variables, without those of the layers inside it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def trainable_as_made(layer: keras.Layer) -> list[keras.Variable]:
    """Those of its own variables that follow the layer's `trainable`."""
    return list(layer._trainable_variables)


@contextlib.contextmanager
def adding_weights(layer: keras.Layer) -> Iterator[None]:
    """Keras refuses new weights in a layer that is built."""
    was_locked = layer._tracker.locked
    layer._tracker.unlock()
    try:
        yield
    finally:
        if was_locked:
            layer._tracker.lock()


def remat_mode(layer: keras.Layer) -> str | None:
    """The mode of the RematScope in which the layer was made."""
    return getattr(getattr(layer, "_remat_mode", None), "mode", None)


def same_storage(first: keras.Variable, second: keras.Variable) -> bool:
    return first._value is second._value


def storage_of(variable: keras.Variable) -> tf.Variable:
    return variable._value
