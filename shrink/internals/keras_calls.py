"""Keras's private APIs for watching, and taking over, the calls of layers."""

import keras
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from shrink.internals.patching import Patch

# A layer's whole call, and the part of it after casts, masks and the mode are settled.
layer_call = Patch(keras.Layer, "__call__")
settled_call = Patch(keras.Operation, "__call__")
add_loss = Patch(keras.Layer, "add_loss")
dropout = Patch(backend.random, "dropout")


def call_context() -> dict[str, object]:
    """What the calls in progress hand down to the layers inside them, such as `training`."""
    context = global_state.get_global_attribute("current_call_ctx")
    values = vars(context) if context else {}
    return {k: v for k, v in values.items() if k != "entry_layer" and v is not None}


def is_outermost(layer: keras.Layer) -> bool:
    """Whether `layer` is being called, and not by another layer."""
    context = global_state.get_global_attribute("current_call_ctx")
    return context is not None and context.entry_layer is layer


def is_in_a_call() -> bool:
    return global_state.get_global_attribute("current_call_ctx") is not None


def is_inferring_shapes() -> bool:
    """Whether Keras is calling layers only to learn their outputs' shapes."""
    return bool(in_symbolic_scope())


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that `layer` holds itself."""
    return list(layer._flatten_layers(include_self=False, recursive=False))
