"""The user's own .py files: builders, custom objects and data functions."""

import builtins
import contextlib
import importlib
import inspect
import os
import re
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from shrink.errors import InputError, ShrinkError, first_line
from shrink.read.files.formats import head_of

CustomObjects = Mapping[str, Any] | str | os.PathLike[str] | None

_loaded: dict[Path, tuple[tuple[bytes, bool], types.ModuleType]] = {}


class UserCodeError(InputError):
    """A user's file failed, or holds no model. A reader that knows more may change the advice."""

    def __init__(self, fault: str, advice: str) -> None:
        super().__init__(fault, advice)
        self.fault = fault

    def __str__(self) -> str:
        return " ".join(self.args)


def split_function(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Split `file.py:function`."""
    match = re.fullmatch(r"(.*\.py):(\w+)", os.fspath(source), re.DOTALL)
    path, function = match.groups() if match else (source, None)
    return Path(os.path.expanduser(path)), function


@contextlib.contextmanager
def running(path: Path) -> Iterator[None]:
    """Run a user's code as a script would run, and report its failures as bad input."""
    folder, arguments, known = path.resolve().parent, sys.argv, set(sys.modules)
    sys.path.insert(0, str(folder))
    sys.argv = [str(path)]
    try:
        # Standard output belongs to the report.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except ShrinkError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        where = f"Line {lines[-1]} of {path}" if lines else str(path)
        fault = f"{where} raised {type(error).__name__}: {first_line(error).rstrip('.')}."
        raise UserCodeError(fault, "Fix it, and try again.") from error
    finally:
        sys.argv = arguments
        with contextlib.suppress(ValueError):
            sys.path.remove(str(folder))
        for name in sys.modules.keys() - known:
            if _lies_beside(sys.modules[name], name, folder):
                cloudpickle.register_pickle_by_value(sys.modules[name])


def _lies_beside(module: Any, name: str, folder: Path) -> bool:
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    top = name.split(".")[0]
    if not isinstance(file, str) or top == "shrink":
        return False
    return Path(file) == folder / f"{top}.py" or Path(file).is_relative_to(folder / top)


def _import_keras3_for_keras2(name: str, *args: Any) -> Any:
    top, _, rest = name.partition(".")
    if top != "tf_keras":
        return builtins.__import__(name, *args)
    wants_members = len(args) > 2 and args[2]
    inner = f".{rest}" if rest and wants_members else ""
    return importlib.import_module(f"tensorflow.keras{inner}")


def load_module(path: Path, *, as_keras3: bool = False) -> types.ModuleType:
    """Run a file once. Its classes are pickled by value, so workers need not find it.

    With `as_keras3`, its imports of tf_keras get Keras 3.
    """
    head_of(path, "Python file")
    place, source = path.resolve(), path.read_bytes()
    as_keras3 = as_keras3 and b"tf_keras" in source
    if place not in _loaded or _loaded[place][0] != (source, as_keras3):
        module = types.ModuleType(f"shrink_user_{zlib.crc32(os.fsencode(place)):08x}")
        module.__file__ = str(place)
        if as_keras3:
            importer = {"__import__": _import_keras3_for_keras2}
            vars(module)["__builtins__"] = {**vars(builtins), **importer}
        sys.modules[module.__name__] = module
        cloudpickle.register_pickle_by_value(module)
        with running(path):
            exec(compile(source, str(place), "exec", dont_inherit=True), vars(module))
        _loaded[place] = (source, as_keras3), module
    return _loaded[place][1]


def forget(path: Path) -> None:
    """Make the next `load_module` run the file again."""
    _loaded.pop(path.resolve(), None)


def objects_of(module: types.ModuleType) -> dict[str, Any]:
    """The classes and functions that a file defines or imports, other than Keras's own."""
    libraries = ("keras", "tf_keras", "tensorflow", "numpy", "shrink", *sys.stdlib_module_names)
    found = {
        name: value
        for name, value in vars(module).items()
        if (inspect.isclass(value) or inspect.isfunction(value))
        and str(value.__module__).split(".")[0] not in libraries
    }
    listed = vars(module).get("custom_objects", vars(module).get("CUSTOM_OBJECTS"))
    return {**found, **(listed if isinstance(listed, Mapping) else {})}


def read_custom_objects(given: CustomObjects) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"custom_objects must be a dict or the path of a .py file, but is {given!r}."
        )
    return objects_of(load_module(split_function(given)[0], as_keras3=True))


def find_function(
    module: types.ModuleType, name: str | None, usual_names: Sequence[str]
) -> Callable[[], Any] | None:
    """The function so named, else the first usual one, else the only one without arguments."""
    functions = {key: value for key, value in vars(module).items() if _needs_no_arguments(value)}
    own = [
        key
        for key, value in functions.items()
        if value.__module__ == module.__name__ and not key.startswith("_") and key != "main"
    ]
    if name is not None:
        if name not in functions:
            problem = "needs arguments" if callable(vars(module).get(name)) else "is not there"
            raise InputError(
                f"The function {name!r} of {module.__file__} {problem}. Name one that takes no "
                f"arguments{': ' + ', '.join(own) if own else ''}."
            )
        return functions[name]  # type: ignore[no-any-return]
    usual = [key for key in usual_names if key in functions]
    return functions[(usual or own)[0]] if usual or len(own) == 1 else None


def _needs_no_arguments(value: Any) -> bool:
    if not callable(value) or not hasattr(value, "__module__"):
        return False
    try:
        inspect.signature(value).bind()
    except (TypeError, ValueError):
        return False
    return True
