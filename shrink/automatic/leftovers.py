"""Frees what a step that ran out of memory left behind, before `shrink.auto` was called."""

import gc
import sys
import traceback

import keras

from shrink import process_memory
from shrink.automatic.freezing import was_frozen_since_its_trace
from shrink.automatic.steps import PlannedSteps
from shrink.errors import is_out_of_memory
from shrink.internals import tf_api
from shrink.runtime.memory import donation
from shrink.runtime.model import Rewritten

_FUNCTIONS = ("train_function", "test_function", "predict_function")


def clear_up() -> None:
    """This also makes a failed model safe to replace, which could otherwise abort the process."""
    if not tf_api.is_started():
        return
    for model in [item for item in gc.get_objects() if issubclass(type(item), keras.Model)]:
        functions = [vars(model).get(name) for name in _FUNCTIONS]
        is_new = any(each and not isinstance(each, PlannedSteps) for each in functions)
        if is_new and not isinstance(model, Rewritten):
            donation.check_weights(model, refuse=False)
            if not was_frozen_since_its_trace(model):
                process_memory.release_traces(model)
    # A notebook keeps the last error, whose frames hold the model and the data's copy.
    error = getattr(sys, "last_value", None)
    if error is not None and is_out_of_memory(error):
        while error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
