"""How much a model file may ask for, and what its configuration may name."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shrink.errors import InputError
from shrink.sizes import format_size

CONFIG_BYTES = 64_000_000
CONFIG_DEPTH = 100
LAYERS = 20_000
ARCHIVE_MEMBERS = 10_000
# Anything may expand to EXPANSION_FLOOR bytes; beyond it, to EXPANSION times its stored size.
EXPANSION = 100
EXPANSION_FLOOR = 256_000_000

TRUST = "If you trust the file, pass --trust-code (trust_code=True in Python)"

_RUNS_OTHER_FILES = {"TFSMLayer", "TorchModuleWrapper", "KerasLayer", "JaxLayer", "FlaxLayer"}
_MATH_MODULES = ("ops", "activations", "losses", "metrics", "random")
_FUNCTION_MODULES = tuple(f"keras.{src}{name}" for src in ("", "src.") for name in _MATH_MODULES)


def check_config_size(size: int) -> None:
    if size > CONFIG_BYTES:
        raise InputError(
            f"The model's configuration takes {format_size(size)}, and the limit is "
            f"{format_size(CONFIG_BYTES)}. Keep large constants in weights, and save it again."
        )


def check_expansion(what: str, expanded: int, stored: int) -> None:
    if expanded > max(EXPANSION_FLOOR, EXPANSION * stored):
        raise InputError(
            f"{what} would expand from {format_size(stored)} to {format_size(expanded)}, and the "
            f"limit is {EXPANSION} times. If you trust it, save it again without compression."
        )


def parse_config(text: str | bytes) -> Any:
    """Read JSON within the limits on size, nesting and layers."""
    check_config_size(len(text))
    too_deep = InputError(
        f"The model's configuration is nested deeper than the limit of {CONFIG_DEPTH} levels. "
        "Flatten its nested models, and save it again."
    )
    try:
        config = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(
            f"The model's configuration is not valid JSON ({error}). Copy or save the file again."
        ) from None
    level, layers = [config], 0
    for _ in range(CONFIG_DEPTH):
        level = [child for node in level for child in _containers_in(node)]
        layers += sum(len(n["layers"]) for n in level if _holds_layers(n))
    if level:
        raise too_deep
    if layers > LAYERS:
        raise InputError(
            f"The model has {layers:,} layers, and the limit for a file is {LAYERS:,}. "
            "Build it in Python and pass the model itself."
        )
    return config


def children(node: Any) -> Iterable[Any]:
    """The members of a dict, list or tuple. Anything else has none."""
    if isinstance(node, dict):
        return node.values()
    return node if isinstance(node, list | tuple) else ()


def _containers_in(node: Any) -> list[Any]:
    return [child for child in children(node) if isinstance(child, dict | list | tuple)]


def _holds_layers(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("layers"), list)


def objects_in(config: Any) -> Iterator[dict[str, Any]]:
    """Every `{"class_name": ...}` in a configuration, outermost first."""
    if isinstance(config, dict) and isinstance(config.get("class_name"), str):
        yield config
    for child in _containers_in(config):
        yield from objects_in(child)


def check_harmless(config: Any, custom_objects: Mapping[str, Any], trust_code: bool) -> None:
    """Refuse a configuration that would read another file or call more than arithmetic."""
    for entry in objects_in(config):
        kind, inner = entry["class_name"], entry.get("config")
        if isinstance(inner, dict) and isinstance(inner.get("vocabulary"), str):
            raise InputError(
                f"The layer {inner.get('name')!r} names the file {inner['vocabulary']!r}, and a "
                "model may not read other files. Give it its vocabulary as a list, and save again."
            )
        if trust_code:
            continue
        if kind in _RUNS_OTHER_FILES:
            raise InputError(f"The model holds a {kind}, which runs stored code. {TRUST}.")
        module = str(entry.get("module"))
        is_keras_function = kind == "function" and module.split(".")[0] == "keras"
        is_own = isinstance(inner, str) and inner in custom_objects
        if is_keras_function and not is_own and not module.startswith(_FUNCTION_MODULES):
            raise InputError(f"The model calls {module}.{inner}, which is not arithmetic. {TRUST}.")
