"""Saves the attributes that a class's own `compile` sets, such as a language model's sampler.

Loading cannot call that `compile` again: only what it passed on to Keras is known, and it may
change those arguments a second time.
"""

import dis
import inspect
import json
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from shrink.runtime.analysis.stock import is_users_attribute
from shrink.runtime.outgrown import ShrinkWarning

_FAILURES = (TypeError, ValueError, NotImplementedError, ImportError)


class LostAttributes(ShrinkWarning):
    """A loaded model is compiled, but lacks something that its own `compile` had set."""


def stored_attributes(model: keras.Model, cls: type) -> dict[str, list[Any]]:
    """Each attribute's config in a list, which is empty where Keras cannot serialize it."""
    present = {name: vars(model)[name] for name in _assigned_names(cls) if name in vars(model)}
    return {name: _serialized(value) for name, value in present.items()}


def restore_attributes(model: keras.Model, cls: type, stored: Mapping[str, list[Any]]) -> None:
    names = [name for name in _assigned_names(cls) if name in stored]
    lost = [name for name in names if not (stored[name] and _set(model, name, stored[name][0]))]
    if lost:
        warnings.warn(
            f"The model's own `compile` set {lost}, which could not be loaded with it. Call "
            "`compile` again, or register their classes with Keras before saving.",
            LostAttributes,
            stacklevel=2,
        )


def _assigned_names(cls: type) -> list[str]:
    own = (base for base in cls.__mro__ if not base.__module__.startswith("keras."))
    methods = [inspect.unwrap(vars(base)["compile"]) for base in own if "compile" in vars(base)]
    steps = [s for m in methods if inspect.isfunction(m) for s in dis.get_instructions(m)]
    names = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    # KerasHub traces `generate_function` on demand.
    return sorted(filter(is_users_attribute, names - {"generate_function"}))


def _serialized(value: Any) -> list[Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            config = keras.saving.serialize_keras_object(value)
        return [] if '"__lambda__"' in json.dumps(config) else [config]
    except _FAILURES:
        return []


def _set(model: keras.Model, name: str, config: Any) -> bool:
    try:
        setattr(model, name, keras.saving.deserialize_keras_object(config))
    except _FAILURES:
        return False
    return True
