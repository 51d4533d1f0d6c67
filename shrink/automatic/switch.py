"""Turns planning on and off. It imports no TensorFlow, which a script may still configure."""

import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

from shrink import card
from shrink.options import Options
from shrink.runtime.outgrown import ShrinkWarning
from shrink.sizes import parse_size
from shrink.tiers import Tier

_HOOKS = "shrink.automatic.hooks"
# The modules that a call of the user's runs through.
_FOR_THE_USER = ("shrink.automatic.", "shrink.runtime.", "shrink.internals.")


@dataclass(frozen=True)
class Settings:
    budget: int | None  # None is all that the device has
    options: Options


@dataclass
class _State:
    settings: Settings | None = None
    unpatch: Callable[[], None] | None = None
    has_seen_a_model: bool = False


_state = _State()


class Switch:
    """What `auto` returns. At the end of a `with` block, the setting before it holds again."""

    def __init__(self, previous: Settings | None) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _change_to(self._previous)

    def __repr__(self) -> str:
        return f"<shrink.auto is {'on' if _state.settings else 'off'}>"


def auto(
    budget: str | float | Literal[False] | None = None,
    *,
    allow: Tier = "exact",
    passes: str | Sequence[str] | None = None,
    reserve: str | float | None = None,
    max_quality_loss: float = 0.01,
    validate: bool = True,
    verbose: bool = True,
) -> Switch:
    """From now on, keep every Keras model's `fit`, `evaluate` and `predict` within `budget`.

    Each model is planned at its first batch, and stays the object that it was. Without a budget,
    the plan is for the card. `auto(False)` turns this off, as does the end of a `with` block.
    """
    keywords = {name: value for name, value in locals().items() if name != "budget"}
    switch, options = Switch(_state.settings), Options(**keywords, is_automatic=True)
    if budget is False:
        _change_to(None)
    else:
        is_whole = budget is True or card.is_automatic(budget)
        _change_to(Settings(None if budget is None or is_whole else parse_size(budget), options))
    return switch


def _change_to(settings: Settings | None) -> None:
    _state.settings = settings
    if settings is not None:
        import wrapt  # the command imports this module too, and would wait for it

        if "keras" in sys.modules and sys.modules["keras"].config.backend() == "tensorflow":
            importlib.import_module("shrink.automatic.leftovers").clear_up()
        wrapt.register_post_import_hook(_patch, "keras")
    elif _state.unpatch is not None:
        _state.unpatch()
        _state.unpatch = None


def _patch(keras: ModuleType) -> None:
    if _state.settings is None or _state.unpatch is not None:
        return
    if (name := keras.config.backend()) != "tensorflow":
        message = f"shrink plans nothing: it needs Keras's TensorFlow back end, not {name!r}."
        warnings.warn(message, ShrinkWarning, stacklevel=2)
        return
    from shrink.internals import keras_hooks

    def on_first_use(name: str) -> Callable[..., Any]:
        """TensorFlow may be in the middle of its own import now."""

        def hook(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if settings_in_force() is None:
                return original(*args, **kwargs)
            _state.has_seen_a_model |= name.endswith("_function")
            return getattr(importlib.import_module(_HOOKS), name.lstrip("_"))(
                original, *args, **kwargs
            )

        return hook

    _state.unpatch = keras_hooks.install({name: on_first_use(name) for name in keras_hooks.NAMES})


def settings_in_force() -> Settings | None:
    """None also within shrink's own work, such as a validation run, in whichever thread."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("shrink.") and not module.startswith(_FOR_THE_USER):
            return None
        frame = frame.f_back
    return _state.settings


def has_seen_a_model() -> bool:
    return _state.has_seen_a_model
