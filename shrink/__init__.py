"""A compiler for memory: rewrites a Keras model to train within a budget."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from shrink.errors import BudgetError, ExportError, InputError, ShrinkError, ValidationError
from shrink.runtime.outgrown import ShrinkWarning

if TYPE_CHECKING:
    from shrink.api import estimate, report, rewrite
    from shrink.automatic.switch import auto
    from shrink.inference.api import export_onnx
    from shrink.ir.strip import strip
    from shrink.read.model import load
    from shrink.watch import MemoryWatch

__all__ = [
    "BudgetError",
    "ExportError",
    "InputError",
    "MemoryWatch",
    "ShrinkError",
    "ShrinkWarning",
    "ValidationError",
    "auto",
    "estimate",
    "export_onnx",
    "load",
    "report",
    "rewrite",
    "strip",
]

# These need TensorFlow, which takes seconds to import.
_ON_FIRST_USE = {"estimate": "api", "report": "api", "rewrite": "api", "load": "read.model"}
_ON_FIRST_USE |= {"export_onnx": "inference.api", "strip": "ir.strip", "MemoryWatch": "watch"}


def __getattr__(name: str) -> Any:
    if name == "auto":  # it may come before the lines that configure TensorFlow
        return importlib.import_module("shrink.automatic.switch").auto
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'shrink' has no attribute {name!r}")
    try:
        _check_back_end()
        return getattr(importlib.import_module(f"shrink.{_ON_FIRST_USE[name]}"), name)
    except ShrinkError as error:
        # Raised by the call, since `help`, completion and `import *` look up every name.
        return _raising(error)


def __dir__() -> list[str]:
    return __all__


def _raising(error: ShrinkError) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise error

    return refuse


def _check_back_end() -> None:
    # While Keras is not imported, the variable can still be changed without a restart.
    name = None if "keras" in sys.modules else os.environ.get("KERAS_BACKEND")
    if not name or name == "tensorflow":
        name = importlib.import_module("keras").config.backend()
    if name != "tensorflow":
        restart = "Restart Python, and set" if "keras" in sys.modules else "Set"
        raise InputError(
            f"shrink needs Keras's TensorFlow back end, but the back end is {name!r}. {restart} "
            'os.environ["KERAS_BACKEND"] = "tensorflow" before Keras is imported. A model that '
            "was saved as a .keras file on another back end opens there too."
        )


def _register_with_keras() -> None:
    """Let `keras.saving.load_model` open rewritten models, or say why it cannot."""
    try:
        _check_back_end()
    except InputError as error:
        keras = sys.modules["keras"]
        for name in ("RewrittenModel", "RewrittenSequential"):
            refusal = type(name, (), {"from_config": staticmethod(_raising(error))})
            keras.saving.get_custom_objects()[f"shrink>{name}"] = refusal
    else:
        importlib.import_module("shrink.runtime.model")


if "keras" in sys.modules:
    _register_with_keras()
