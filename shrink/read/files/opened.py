"""What a reader is given, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import keras

from shrink.errors import InputError, first_line


@dataclass
class Reading:
    """The options of one call to `open_model`, and what it has found so far."""

    custom_objects: dict[str, Any] = field(default_factory=dict)
    trust_code: bool = False
    values: bool = True  # whether to read the weights' values
    on_host: bool = False  # whether a preset's weights wait there
    notes: list[str] = field(default_factory=list)
    # By layer name: the range of the output that quantization-aware training learned.
    quantization_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # the notes that a user must not miss
    is_untrained: bool | None = None  # None where only the weights' values can tell

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def warn(self, message: str) -> None:
        self.note(message)
        self.warnings.append(message)

    def custom(self, name: Any) -> Any:
        """The user's or a registered object of this name, with or without its package."""
        known = {**keras.saving.get_custom_objects(), **self.custom_objects}
        if not isinstance(name, str):
            return None
        return known.get(name, self.custom_objects.get(name.split(">")[-1]))


@dataclass(kw_only=True)
class Opened(Reading):
    """A Keras 3 model, with what was found while reading it."""

    model: keras.Model


class UnknownObjectError(InputError):
    """A file names classes or functions that neither Keras nor the user has."""

    kinds: Mapping[str, str] = MappingProxyType({})  # by name


def unknown(kind: str, name: Any) -> UnknownObjectError:
    return all_unknown({str(name): kind})


def all_unknown(kinds: Mapping[str, str], more: str = "") -> UnknownObjectError:
    """`kinds` has the kind of each name, and `more` follows the advice."""
    if len(kinds) == 1:
        found = f"the unknown {listed(kinds)}. Define it"
    else:
        found = f"{len(kinds)} unknown objects: {listed(kinds)}. Define them"
    error = UnknownObjectError(
        f"The model uses {found} for Keras 3 in a file, and pass --custom-objects file.py "
        f"(custom_objects= in Python).{more}"
    )
    error.kinds = kinds
    return error


def listed(kinds: Mapping[str, str]) -> str:
    return ", ".join(f"{kind} {name!r}" for name, kind in kinds.items())


def gist(error: BaseException) -> str:
    """The cause of a failure in Keras, which wraps it in the whole configuration."""
    while "deserializ" in str(error) and "config=" in str(error) and error.__context__:
        error = error.__context__
    line = first_line(error).rstrip(".")
    return line if type(error) is ValueError else f"{type(error).__name__}: {line}"
