"""What a layer's Python attributes hold: its sublayers, and the settings that its `call` reads."""

import inspect
import pickle
import random
import types
from collections.abc import Hashable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import keras_api, keras_calls
from shrink.runtime.analysis.stock import is_keras_attribute, is_stock

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic)
_LIBRARIES = ("keras.", "tensorflow.", "builtins")
_DEPTH = 3  # of the containers and objects that are looked into
_MOST_ITEMS = 256


def own_attributes(layer: keras.Layer) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(layer).items()
        if not (is_keras_attribute(name) or keras_api.is_checkpoint_state(name))
        and not name.startswith(("_shrink", "_functional"))
    }


def labels_in(layer: keras.Layer) -> dict[keras.Layer, str]:
    """The sublayers by the attributes that hold them, as in `convs.0`.

    Their own names would not do: Keras numbers them anew whenever a saved model is opened.
    """

    def held(value: Any, label: str) -> Iterator[tuple[keras.Layer, str]]:
        if isinstance(value, keras.Layer):
            yield value, label
        elif isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from held(item, f"{label}.{key}")

    listed = layer.layers if isinstance(layer, keras.Model) else keras_calls.sublayers(layer)
    labels: dict[keras.Layer, str] = {}
    for name, value in (*own_attributes(layer).items(), ("layers", listed)):
        for part, label in held(value, name):
            labels.setdefault(part, label)
    return labels


def paths_in(model: keras.Model) -> dict[keras.Layer, str]:
    """Every layer by its shortest path of labels, as in `encoder/convs.0`. The model's is empty."""
    paths, pending = {model: ""}, [model]
    for parent in pending:
        for part, label in labels_in(parent).items():
            if part not in paths:
                paths[part] = f"{paths[parent]}/{label}".lstrip("/")
                pending.append(part)
    return paths


def settings_of(layer: keras.Layer) -> dict[str, Hashable]:
    """The Python values that a trace of the layer's own `call` may have baked in."""
    values = _class_attributes(type(layer)) | own_attributes(layer)
    values |= {"trainable": layer.trainable, "dtype": layer.compute_dtype}
    call = inspect.unwrap(type(layer).call)
    if not is_stock(call) and isinstance(call, types.FunctionType):
        names = (name for name in call.__code__.co_names if name in call.__globals__)
        values |= {f"global {name}": call.__globals__[name] for name in names}
        values["closure"] = closure_of(call)
    return {name: summary(value) for name, value in values.items()}


def _class_attributes(cls: type) -> dict[str, Any]:
    theirs = (c for c in reversed(cls.__mro__) if not c.__module__.startswith(_LIBRARIES))
    found = {name: value for each in theirs for name, value in vars(each).items()}
    return {k: v for k, v in found.items() if not (k.startswith("__") or hasattr(v, "__get__"))}


def random_state() -> Hashable:
    """Of Python's and NumPy's global generators."""
    return hash((random.getstate(), pickle.dumps(np.random.get_state())))


def all_settings(layer: keras.Layer) -> Hashable:
    return tuple(tuple(settings_of(part).items()) for part in keras_api.all_layers(layer))


def likeness(layer: Hashable) -> Hashable:
    """Equal for layers that are built alike, and differ only in their names and weights' values."""
    if not isinstance(layer, keras.Layer):
        return layer
    parts, variables = keras_api.all_layers(layer), layer.variables
    places = {id(each): ("own", index) for index, each in enumerate([*parts, *variables])}

    def renumbered(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(renumbered, value))
        return places.get(value, value) if isinstance(value, int) else value

    weights = tuple((tuple(each.shape), each.dtype, each.trainable) for each in variables)
    # Two functions with the same code may still hold other values.
    theirs = tuple(id(each) for part in parts for each in _functions_in(own_attributes(part)))
    return tuple(map(type, parts)), weights, theirs, renumbered(all_settings(layer))


def _functions_in(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The user's, also inside containers."""
    if isinstance(value, dict | list | tuple):
        for item in (value.values() if isinstance(value, dict) else value) if depth else ():
            yield from _functions_in(item, depth - 1)
    elif callable(value) and not (isinstance(value, keras.Layer) or is_stock(value)):
        yield value


def closure_of(function: Any) -> list[Any]:
    """The values that a function takes from the one that defined it."""
    return list(inspect.getclosurevars(function).nonlocals.values())


def summary(value: Any, depth: int = _DEPTH) -> Hashable:
    """Equal for values that a trace would take alike. Traced tensors all count as None."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if tf.is_symbolic_tensor(value):
        return repr(None)
    if isinstance(value, np.ndarray | tf.Tensor):
        is_small = np.prod(value.shape) <= _MOST_ITEMS
        return repr(np.asarray(value).tolist()) if is_small else id(value)
    if isinstance(value, types.FunctionType):
        return value.__code__
    if type(value) in (random.Random, np.random.Generator, np.random.RandomState):
        return hash(pickle.dumps(value))
    if isinstance(value, keras.Layer | keras.Variable | tf.Variable):
        return id(value)
    if isinstance(value, dict | list | tuple) and depth and len(value) <= _MOST_ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return tuple((repr(key), summary(item, depth - 1)) for key, item in items)
    is_library = type(value).__module__.startswith(_LIBRARIES)
    if hasattr(value, "__dict__") and depth and not is_library:  # such as a configuration
        return summary(vars(value), depth - 1)
    return repr(value) if isinstance(value, tf.DType | slice) else type(value).__name__
