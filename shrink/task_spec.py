"""Reads the `task` option, such as `TextClassifier(num_classes=2, sequence_length=128)`."""

import ast
import contextlib
from typing import Any

from shrink.errors import InputError

EXAMPLE = "TextClassifier(num_classes=2)"


def parse_task(text: object) -> tuple[str, dict[str, Any]]:
    """The class's name and its keywords. Nothing is run: the values must be literals."""
    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError):
        match ast.parse(text.strip(), mode="eval").body if isinstance(text, str) else None:
            case ast.Name(name):
                return name, {}
            case ast.Call(ast.Name(name), [], keywords) if all(each.arg for each in keywords):
                return name, {str(each.arg): ast.literal_eval(each.value) for each in keywords}
    raise InputError(
        f"task must be a KerasHub class with any keywords, such as 'CausalLM' or {EXAMPLE!r}, "
        f"but is {text!r}."
    )
