"""Keras's private APIs that only the readers of model files use."""

import importlib
import types
from pathlib import Path
from typing import Any

import keras
from keras.src.saving import saving_lib, serialization_lib

_APPLICATION_MODULES = {
    "LayerScale": "convnext",
    "StochasticDepth": "convnext",
    "CustomScaleLayer": "inception_resnet_v2",
}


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
    module = _APPLICATION_MODULES.get(name)
    return module and getattr(importlib.import_module(f"keras.src.applications.{module}"), name)


def operation(name: str, config: dict[str, Any]) -> Any:
    """The operation behind `keras.ops`, which an .h5 file names by its class alone, or None."""
    for module in ("numpy", "nn", "core", "math", "linalg", "image"):
        cls: Any = getattr(importlib.import_module(f"keras.src.ops.{module}"), name, None)
        if keras.Operation in getattr(cls, "__mro__", ()):
            return cls.from_config(dict(config))
    return None


def momentum_product(nadam: keras.Optimizer) -> keras.Variable:
    return nadam._u_product
