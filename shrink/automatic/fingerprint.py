"""Names a model's step by all that decides its memory, without tracing it.

That is the layers with their settings and connections, the user's code with the globals that it
reads, how the model is compiled, and the libraries. Weights' values, seeds, learning rates and
layers' names do not count, so a model that is built again has the same fingerprint.
"""

import functools
import hashlib
import importlib
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import keras_api, keras_fit, tf_api
from shrink.runtime.capture.attributes import own_attributes
from shrink.runtime.optimizers import untracked

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic, np.dtype, tf.DType, slice, range)
_WITHOUT_EFFECT = (keras.Initializer, keras.random.SeedGenerator, keras.callbacks.Callback)
_SKIPPED = {"name", "seed", "learning_rate", "history", "stop_training", "stop_evaluating"}
_SKIPPED |= {"stop_predicting", "train_function", "test_function", "predict_function"}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_VARIABLES = ("TF_XLA_FLAGS", "XLA_FLAGS", "TF_GPU_ALLOCATOR", "TF_FORCE_GPU_ALLOW_GROWTH")
_MOST_ITEMS, _DEPTH = 256, 8


def fingerprint(model: keras.Model, *more: object) -> str:
    layers = keras_api.all_layers(model)
    describe = _Describer(layers)
    parts = [describe.layer(layer) for layer in layers]
    compiled = describe(keras_fit.compile_arguments(model)), model.jit_compile
    precision = keras.config.floatx(), tf_api.is_deterministic()
    flags = [os.environ.get(name) for name in _VARIABLES]
    text = repr((parts, compiled, precision, flags, _libraries(), more))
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
        self._met: dict[int, tuple[int, object]] = {}  # the object stays, so that its id does

    def layer(self, layer: keras.Layer) -> object:
        shapes = [self(variable) for variable in keras_api.own_variables(layer)]
        flags = (layer.trainable, layer.dtype_policy.name, layer.supports_jit)
        wiring = self._wiring(layer) if keras_api.functional(layer) else None
        extras = self(layer.activity_regularizer), keras_api.remat_mode(layer)
        return self(type(layer)), self(own_attributes(layer)), shapes, flags, wiring, extras

    def _wiring(self, model: keras.Model) -> object:
        numbers = {id(tensor): index for index, tensor in enumerate(model.inputs)}

        def source(item: Any) -> object:
            return numbers.get(id(item)) if isinstance(item, keras.KerasTensor) else self(item)

        calls = []
        for operation, args, kwargs, outputs in keras_api.layer_calls(model):
            calls.append((self(operation), list(map(source, keras.tree.flatten((args, kwargs))))))
            for tensor in outputs:
                numbers[id(tensor)] = len(numbers)
        return self(model.inputs), calls, list(map(source, model.outputs))

    def __call__(self, value: Any, depth: int = _DEPTH) -> object:
        if isinstance(value, str) and value in self._names:
            return "name", self._names[value]
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._places:
            return "layer", self._places[id(value)]
        if isinstance(value, _WITHOUT_EFFECT) or not depth:
            return None
        if isinstance(value, keras.Variable):
            return tuple(value.shape), value.dtype, value.trainable, self(value.regularizer)
        if isinstance(value, np.ndarray | tf.Tensor | tf.Variable | keras.KerasTensor):
            return str(value.shape), str(value.dtype)
        if isinstance(value, dict | list | tuple | set | frozenset):
            return self._items(untracked(value), depth) if len(value) <= _MOST_ITEMS else len(value)
        if id(value) in self._met:
            return "as", self._met[id(value)][0]
        self._met[id(value)] = len(self._met), value
        return self._object(value, depth - 1)

    def _items(self, value: Any, depth: int) -> object:
        if isinstance(value, dict):
            kept = {key: item for key, item in value.items() if key not in _SKIPPED}
            return [(self(key), self(item, depth - 1)) for key, item in kept.items()]
        items = [self(item, depth - 1) for item in value]
        return sorted(map(repr, items)) if isinstance(value, set | frozenset) else items

    def _object(self, value: Any, depth: int) -> object:
        if isinstance(value, keras.Layer):  # one that the model does not hold, as in a loss
            return [self.layer(layer) for layer in keras_api.all_layers(value)]
        if isinstance(value, keras.Optimizer):
            inner = getattr(value, "inner_optimizer", None)
            return self(type(value)), self(keras_fit.plain_settings(value)), self(inner)
        if isinstance(value, types.MethodType):
            return self(value.__func__), self(value.__self__, depth)
        if isinstance(value, functools.partial):
            return self((value.func, value.args, value.keywords), depth)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            if _is_installed(value.__module__):
                return _released_name(value)
            members = {k: v for k, v in vars(value).items() if k not in ("__doc__", "_abc_impl")}
            return self(value.__bases__), self(members)
        if isinstance(value, property):
            return self(value.fget)
        if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # a tf.function
            return self(value.__wrapped__)
        is_setting = isinstance(value, keras.Operation | keras.Loss | keras.Regularizer)
        if is_setting or not _is_installed(type(value).__module__) or _is_namespace(value):
            return self(type(value)), self(getattr(value, "__dict__", {}), depth)
        return self(type(value))

    def _function(self, function: types.FunctionType) -> object:
        inner = getattr(function, "__wrapped__", None)
        if _is_installed(function.__globals__.get("__name__")):
            return _released_name(function), inner and self(inner)
        codes = list(_codes_in(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        constants = [[c for c in code.co_consts if type(c) is not type(code)] for code in codes]
        cells = [c.cell_contents for c in function.__closure__ or () if c != types.CellType()]
        text = [(code.co_code, code.co_names) for code in codes]
        given = (constants, cells, function.__defaults__, function.__kwdefaults__)
        return text, self(given), self._globals(function.__globals__, names)

    def _globals(self, space: Mapping[str, Any], names: list[str], depth: int = 3) -> object:
        """Those of these names, and what they name in the user's own modules."""

        def one(value: Any) -> object:
            if not isinstance(value, types.ModuleType):
                return self(value)
            is_theirs = depth and not _is_installed(value.__name__)
            return self._globals(vars(value), names, depth - 1) if is_theirs else value.__name__

        return [(name, one(space[name])) for name in names if name in space]


def _codes_in(code: types.CodeType) -> Iterable[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _is_namespace(value: Any) -> bool:
    """Such as the script's parsed arguments."""
    return type(value).__name__ in ("Namespace", "SimpleNamespace")


def _is_installed(module: str | None) -> bool:
    top = str(module).partition(".")[0]
    file = str(getattr(sys.modules.get(top), "__file__", ""))
    is_library = top in sys.stdlib_module_names or top in ("keras", "tensorflow", "shrink")
    return top != "__main__" and (is_library or file.startswith(_INSTALLED))


def _released_name(value: Any) -> object:
    package = sys.modules.get(str(value.__module__).partition(".")[0])
    return value.__module__, value.__qualname__, str(vars(package or sys).get("__version__"))
