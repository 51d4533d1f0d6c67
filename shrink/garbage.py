"""Keeps Python's garbage collector from walking TensorFlow's objects again and again."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def starting_up() -> Iterator[None]:
    """For the first imports of one of shrink's own processes, whose objects live to its end."""
    may_hold_models = "tensorflow" in sys.modules
    with without_collection():
        yield
        if not may_hold_models:
            gc.freeze()
