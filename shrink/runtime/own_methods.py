"""Wraps the methods of the user's class for a rewritten model. Their code runs unchanged."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from shrink.errors import ShrinkError
from shrink.internals import keras_api
from shrink.runtime.memory import donation
from shrink.runtime.records import records_of
from shrink.runtime.scheduling.prompts import chunking_prompts, in_planned_rows

Method = Callable[..., Any]

_STEPS = ("train_step", "test_step", "predict_step")
_HUB_WRITERS = ("save_to_preset", "export_to_transformers")
# Within a `tf.function`, autograph converts the user's methods, and must leave ours alone.
_unconverted = tf.autograph.experimental.do_not_convert


def wrapped_methods(cls: Any, *, has_call: bool) -> dict[str, Method]:
    steps = (name for name in _STEPS if getattr(cls, name) is not getattr(keras.Model, name))
    methods = {name: _as_step(getattr(cls, name)) for name in steps}
    methods |= {name: _as_original(cls, name) for name in _HUB_WRITERS if hasattr(cls, name)}
    if hasattr(cls, "generate_step"):
        methods["generate_step"] = _generating(cls.generate_step)
    if hasattr(cls, "make_generate_function"):
        methods["make_generate_function"] = _in_turn(cls.make_generate_function)
    return methods | ({"call": _following_plan(cls.call)} if has_call else {})


def _following_plan(call: Any) -> Method:
    @functools.wraps(call, updated=())  # it may be a tf.function, whose state must stay its own
    def planned(self: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        outputs = _unconverted(self._shrink.own_call)(args, kwargs)
        return call.__get__(self, type(self))(*args, **kwargs) if outputs is None else outputs

    return planned


def _as_step(step: Any) -> Method:
    """The sub-models that the step calls follow the plan."""

    @functools.wraps(step, updated=())
    def planned(self: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        with _unconverted(self._shrink.calls.stepping)():
            return step.__get__(self, type(self))(*args, **kwargs)

    return planned


def _generating(step: Any) -> Method:
    """A KerasHub task's step, which reads a whole prompt at once."""

    @functools.wraps(step, updated=())
    def planned(self: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        with _unconverted(chunking_prompts)(self, self._shrink.plan):
            return step.__get__(self, type(self))(*args, **kwargs)

    return planned


def _in_turn(make: Any) -> Method:
    @functools.wraps(make, updated=())
    def planned(self: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        return in_planned_rows(make(self, *args, **kwargs), self._shrink.plan)

    return planned


def _as_original(cls: Any, name: str) -> Method:
    """A method that writes the model's class into a file, which must then open without shrink."""

    @functools.wraps(getattr(cls, name))
    def write(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        donation.refuse_if_lost(self)
        if replaced := [record["path"] for record in records_of(self) if "layer" in record]:
            raise ShrinkError(
                f"`{name}` would write a model that does not open: its class does not build the "
                f"layer that is now at '{replaced[0]}'. Use `save`. If only its frozen weights "
                "are in fewer bits, you can also `shrink.strip` the model first."
            )
        original = keras_api.shallow_copy(self, cls)  # still compiled, as the file expects
        del vars(original)["_shrink"]
        return getattr(original, name)(*args, **kwargs)

    return write
