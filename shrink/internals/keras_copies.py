"""Keras's private APIs for giving a copy of a layer other sublayers."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
from keras.src.backend.common import global_state
from tensorflow.python.trackable import data_structures

from shrink.internals import keras_api

_GRAPH = """
    _inputs _outputs _inputs_struct _outputs_struct _nodes _nodes_by_depth _operations
    _operations_by_depth
"""
_CALLING = """
    _call_signature call_signature_parameters _call_has_training_arg _call_has_mask_arg
    _call_context_args _call_has_context_arg _allow_non_tensor_positional_args
"""
_PENDING_BUILDS = "serialization_deferred_build_state"


def swap_sublayers(copy: keras.Layer, swapped: Mapping[keras.Layer, keras.Layer]) -> None:
    """Have a shallow copy track other layers, in the places of the old ones."""
    _, tracked = copy._tracker.config["layers"]
    for layers in (tracked, copy._layers):
        layers[:] = [swapped.get(layer, layer) for layer in layers]
    copy._tracker.stored_ids["layers"] = set(map(id, tracked))
    # The lists that checkpoints follow would report each new layer to the original.
    for name, value in vars(copy).items():
        if keras_api.is_checkpoint_state(name) and hasattr(value, "tracker"):
            value.tracker = None


def adopt_graph(copy: keras.Model, graph: keras.Model) -> None:
    """Have a shallow copy of a Sequential or a Functional model run `graph`."""
    if isinstance(copy, keras.Sequential):
        swap_sublayers(copy, {copy._layers[0]: graph.layers[0], copy._functional: graph})
        state = {"_functional": graph, "_layers": copy._layers}
    else:
        swap_sublayers(copy, dict(zip(_input_layers(copy), _input_layers(graph), strict=True)))
        state = {name: vars(graph)[name] for name in _GRAPH.split()}
    vars(copy).update(state)
    for name in state.keys() & copy._unconditional_dependency_names.keys():
        copy._track_trackable(data_structures.wrap_or_unwrap(state[name]), name, overwrite=True)


def _input_layers(model: keras.Model) -> list[keras.Layer]:
    return [tensor._keras_history.operation for tensor in model.inputs]


def take_arguments_of(wrapper: keras.Layer, layer: keras.Layer) -> None:
    """Have `wrapper` accept what `layer` does, and hand it on unconverted."""
    vars(wrapper).update({k: v for k, v in vars(layer).items() if k in _CALLING.split()})
    vars(wrapper)["_convert_input_args"] = False


@contextlib.contextmanager
def building_at_once() -> Iterator[None]:
    """Keras 3.16 builds deserialized layers only once the outermost one is whole."""
    outer: Any = global_state.get_global_attribute(_PENDING_BUILDS)
    global_state.set_global_attribute(_PENDING_BUILDS, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(_PENDING_BUILDS, outer)
