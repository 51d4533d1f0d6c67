"""Gets a model from a .py file."""

import contextlib
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from shrink.errors import InputError, is_out_of_memory
from shrink.internals import deferred, keras_api
from shrink.progress import announce
from shrink.read.files import user_code
from shrink.read.files.opened import Reading
from shrink.read.files.user_code import UserCodeError
from shrink.read.scripts import Script
from shrink.read.untrained import InitialValues

_USUAL_NAMES = ("build", "build_model", "create_model", "make_model", "get_model", "model")


def is_keras2_model(value: Any) -> bool:
    keras2 = sys.modules.get("tf_keras")
    return keras2 is not None and isinstance(value, keras2.Model)


def run_builder(path: Path, function: str | None, reading: Reading) -> Any:
    """A Keras or tf_keras model, with the weights that its builder did not touch deferred."""
    script = Script(path)
    with (
        _pointing_to_run(script),
        script.watched(lambda: _before_training(script, function, reading)),
    ):
        try:
            with deferred.lazy_weights():
                return _build(script, function, reading)
        except InputError as error:
            if not _read_a_deferred_weight(error):
                raise
        user_code.forget(path)
        reading.note("The builder reads its own weights, so they were allocated.")
        return _build(script, function, reading)


@contextlib.contextmanager
def _pointing_to_run(script: Script) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        how = f"use {script.command}, with its own arguments after it"
        if not script.trains:
            if not script.is_a_program:
                raise
            raise InputError(f"{error} If it is a training script, {how}.") from error
        fault = error.fault if isinstance(error, UserCodeError) else str(error)
        if script.shortage is not None and error.__cause__ is script.shortage:
            fault = f"Its training step {script.shortage}, so it was not started."
        raise InputError(
            f"{script.path} is a training script. To train it within a budget, {how}.\n"
            f"This command needs only a model, and got none from it. {fault}"
        ) from error


def _before_training(script: Script, function: str | None, reading: Reading) -> None:
    """Stop a script that would train and then leave no model. Let the user know of any other."""
    if (frame := script.top_level()) is None:
        return  # a builder may train its model
    module = sys.modules[frame.f_globals["__name__"]]
    names, may_define = script.still_to_come(frame.f_lineno)
    if len(_models_in(module)) > 1:  # then only the name tells which is meant
        names &= {*_USUAL_NAMES, function}
    if not names and not may_define:
        _model_or_builder(module, script, function)
    advice = f"To train it within a budget, use {script.command}."
    announce(f"{script.path} is training its model, with no budget. {advice}")
    reading.note(f"{script.path} trained its model while it was read. {advice}")


def _read_a_deferred_weight(error: BaseException | None) -> bool:
    """A traced function, as in `predict`, fails on a weight that has no value."""
    while error is not None and not isinstance(error, tf.errors.OpError):
        error = error.__cause__ or error.__context__
    return error is not None and not is_out_of_memory(error)


def _is_model(value: Any) -> bool:
    return isinstance(value, keras.Model) or is_keras2_model(value)


def _models_in(module: types.ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if _is_model(value)}


def _build(script: Script, function: str | None, reading: Reading) -> Any:
    initial = InitialValues()
    with initial.recording():
        module = user_code.load_module(script.path)
        if _models_in(module):
            user_code.forget(script.path)  # the next caller must get a model of its own
        reading.custom_objects = {**user_code.objects_of(module), **reading.custom_objects}
        found = _model_or_builder(module, script, function)
        model = found if _is_model(found) else _call(found, script.path, reading)
    if script.has_trained:
        announce(f"{script.path} has finished training")
    reading.is_untrained = initial.are_kept_in(model)
    return model


def _model_or_builder(module: types.ModuleType, script: Script, function: str | None) -> Any:
    models, path = _models_in(module), script.path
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
    if (script.trains or script.is_a_program) and script.returns_nothing(builder):  # it may train
        raise _no_model(builder, path, "returns nothing")
    return builder


def _call(builder: Any, path: Path, reading: Reading) -> Any:
    with user_code.running(path):
        model = builder()
    if not _is_model(model):
        raise _no_model(builder, path, f"returned {type(model).__name__}")
    for layer in keras_api.all_layers(model):
        # Classes defined inside the builder, or in a file that it imports.
        if type(layer).__module__.split(".")[0] not in ("keras", "shrink"):
            reading.custom_objects.setdefault(type(layer).__name__, type(layer))
    return model


def _no_model(builder: Any, path: Path, outcome: str) -> UserCodeError:
    name = getattr(builder, "__name__", "The builder")
    return UserCodeError(f"{name}() in {path} {outcome}.", "It must return one Keras model.")
