"""The key of a step in the cache, which is found without tracing the step.

It holds the layers with their settings, code and connections, how the model is compiled, and the
libraries. Weights' values, seeds, learning rates and layers' names do not count, so a model that
is built again has the same key. What else the user's code reads shows in the traced step, which
is therefore compared too before a cached plan runs.
"""

import functools
import hashlib
import importlib
import os
import sys
import types
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import keras_api, keras_fit, tf_api
from shrink.runtime.capture.attributes import own_attributes
from shrink.runtime.optimizers import untracked

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic)
_LIBRARIES = ("keras.", "tensorflow.", "builtins")  # their code goes by their versions
_SKIPPED = {"name", "seed", "train_function", "test_function", "predict_function"}
_VARIABLES = ("TF_XLA_FLAGS", "XLA_FLAGS", "TF_GPU_ALLOCATOR", "TF_FORCE_GPU_ALLOW_GROWTH")
_MOST_ITEMS, _DEPTH = 256, 5


def fingerprint(model: keras.Model, *more: object) -> str:
    layers = keras_api.all_layers(model)
    describe = _Describer(layers)
    parts = [describe.layer(layer) for layer in layers]
    compiled = describe(keras_fit.compile_arguments(model)), model.jit_compile
    runtime = tf_api.is_deterministic(), tf_api.uses_onednn(), list(map(os.getenv, _VARIABLES))
    text = repr((parts, compiled, runtime, _libraries(), more))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


@functools.cache
def _libraries() -> object:
    """shrink goes by its files, since a clone changes without a new version."""
    packages = map(importlib.import_module, ("shrink", "shrink.passes"))
    folders = (Path(folder) for package in packages for folder in package.__path__)
    stats = (file.stat() for folder in folders for file in folder.rglob("*.py"))
    files = sorted({(stat.st_size, stat.st_mtime_ns) for stat in stats})
    return sys.version, tf.__version__, keras.__version__, files


class _Describer:
    """Turns values into plain ones that are equal in every process."""

    def __init__(self, layers: list[keras.Layer]) -> None:
        self._places = {id(layer): index for index, layer in enumerate(layers)}
        self._names = {layer.name: index for index, layer in enumerate(layers)}

    def layer(self, layer: keras.Layer) -> object:
        variables = self(keras_api.own_variables(layer))
        flags = layer.trainable, layer.dtype_policy.name, layer.supports_jit
        wiring = self._wiring(layer) if keras_api.functional(layer) else None
        return _class_key(type(layer)), self(own_attributes(layer)), variables, flags, wiring

    def _wiring(self, model: keras.Model) -> object:
        numbers = {id(tensor): index for index, tensor in enumerate(model.inputs)}

        def source(item: Any) -> object:
            return numbers.get(id(item)) if isinstance(item, keras.KerasTensor) else self(item)

        calls = []
        for operation, args, kwargs, outputs in keras_api.layer_calls(model):
            calls.append((self(operation), list(map(source, keras.tree.flatten((args, kwargs))))))
            for tensor in outputs:
                numbers[id(tensor)] = len(numbers)
        return calls, list(map(source, model.outputs))

    def __call__(self, value: Any, depth: int = _DEPTH) -> object:
        if isinstance(value, str) and value in self._names:
            return "name", self._names[value]
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._places:
            return "layer", self._places[id(value)]
        if isinstance(value, keras.Variable):
            return tuple(value.shape), value.dtype, value.trainable
        if isinstance(value, keras.Optimizer):
            settings = self(keras_fit.plain_settings(value))
            return _class_key(type(value)), settings, self(getattr(value, "inner_optimizer", None))
        if isinstance(value, types.FunctionType):
            return value.__qualname__, value.__code__.co_code, value.__code__.co_names
        if isinstance(value, dict | list | tuple) and depth and len(value) <= _MOST_ITEMS:
            value = untracked(value)
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return [(self(k), self(item, depth - 1)) for k, item in items if k not in _SKIPPED]
        return _class_key(type(value))


def _class_key(cls: type) -> object:
    theirs = (c for c in cls.__mro__ if not str(c.__module__).startswith(_LIBRARIES))
    members = (member for each in theirs for member in vars(each).values())
    codes = (member.__code__ for member in members if isinstance(member, types.FunctionType))
    package = sys.modules.get(str(cls.__module__).partition(".")[0], sys)
    version = str(vars(package).get("__version__"))
    code = repr([(each.co_code, each.co_names) for each in codes])
    return cls.__qualname__, version, hashlib.sha256(code.encode()).digest()
