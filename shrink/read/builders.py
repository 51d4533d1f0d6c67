"""Gets a model from a .py file."""

import sys
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from shrink.errors import InputError, is_out_of_memory
from shrink.internals import deferred, keras_api
from shrink.read.files import user_code
from shrink.read.files.opened import Reading

_USUAL_NAMES = ("build", "build_model", "create_model", "make_model", "get_model", "model")


def is_keras2_model(value: Any) -> bool:
    keras2 = sys.modules.get("tf_keras")
    return keras2 is not None and isinstance(value, keras2.Model)


def run_builder(path: Path, function: str | None, reading: Reading) -> Any:
    """A Keras or tf_keras model, with the weights that its builder did not touch deferred."""
    try:
        with deferred.lazy_weights():
            return _build(path, function, reading)
    except InputError as error:
        if not _read_a_deferred_weight(error):
            raise
    user_code.forget(path)
    reading.note("The builder reads its own weights, so they were allocated.")
    return _build(path, function, reading)


def _read_a_deferred_weight(error: BaseException | None) -> bool:
    """A traced function, as in `predict`, fails on a weight that has no value."""
    while error is not None and not isinstance(error, tf.errors.OpError):
        error = error.__cause__ or error.__context__
    return error is not None and not is_out_of_memory(error)


def _is_model(value: Any) -> bool:
    return isinstance(value, keras.Model) or is_keras2_model(value)


def _build(path: Path, function: str | None, reading: Reading) -> Any:
    module = user_code.load_module(path)
    models = {name: value for name, value in vars(module).items() if _is_model(value)}
    if models:
        user_code.forget(path)  # the next caller must get a model of its own
    reading.custom_objects = {**user_code.objects_of(module), **reading.custom_objects}
    if function in models:
        return models[function]
    has_usual_name = any(name in vars(module) and name not in models for name in _USUAL_NAMES)
    if function is None and not has_usual_name and ("model" in models or len(models) == 1):
        return models.get("model", next(iter(models.values())))
    builder = user_code.find_function(module, function, _USUAL_NAMES)
    if builder is None:
        raise InputError(
            f"It is unclear what builds the model in {path}. Name a function that takes no "
            f"arguments and returns the model, as in {path}:build."
        )
    with user_code.running(path):
        model = builder()
    if not _is_model(model):
        raise InputError(
            f"{getattr(builder, '__name__', function)}() in {path} returned "
            f"{type(model).__name__}. It must return one Keras model."
        )
    for layer in keras_api.all_layers(model):
        # Classes defined inside the builder, or in a file that it imports.
        if type(layer).__module__.split(".")[0] not in ("keras", "shrink"):
            reading.custom_objects.setdefault(type(layer).__name__, type(layer))
    return model
