"""Finds every custom object that a file needs and nobody gave, once opening it has failed.

Keras stops at the first one. The search only adds to an error, so it never refuses a file.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from shrink.errors import InputError, ShrinkError, is_out_of_memory
from shrink.internals import keras_io
from shrink.read.convert import Stored
from shrink.read.files import limits
from shrink.read.files.opened import Reading, UnknownObjectError, all_unknown, listed
from shrink.read.legacy import config as legacy_config
from shrink.read.legacy import keras1, tfmot
from shrink.read.legacy.layers import is_stock, is_stock_activation
from shrink.read.legacy.ops import OP_LAYERS

Found = Iterator[tuple[str, str]]  # names, each with its kind

# The kind of object that a key holds, by the key's last word.
_KINDS = {
    **dict.fromkeys(("layers", "layer", "cell", "cells"), "layer"),
    **{kind: kind for kind in ("activation", "initializer", "regularizer", "constraint")},
}
_TRAINING_KINDS = {
    "loss": "loss",
    "metrics": "metric",
    "weighted_metrics": "metric",
    "optimizer": "optimizer",
    "optimizer_config": "optimizer",
}
_MODULES = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
    "loss": keras.losses,
    "metric": keras.metrics,
    "optimizer": keras.optimizers,
}
_KERAS_PACKAGES = ("keras", "keras_hub", "keras_cv", "keras_nlp")
_PARTS_OF_A_GRAPH = ("Sequential", "AddLoss", "AddMetric", *OP_LAYERS)
_METRIC_ALIASES = ("accuracy", "acc", "crossentropy", "ce")
_LAMBDA = "function of the Lambda layer"


@contextlib.contextmanager
def listing_all(read: Callable[[], Stored], reading: Reading) -> Iterator[None]:
    """Around the building of a model. `read` gives its configuration as the file has it."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        needed, optional = dict[str, str](), dict[str, str]()
        with contextlib.suppress(Exception):  # a damaged configuration, which `error` is about
            needed, optional = _missing(read(), reading)
        more = f" It opens without these, but uses them if given: {listed(optional)}."
        more = more if optional else ""
        if isinstance(error, UnknownObjectError):
            names = {name.split(">")[-1] for name in needed}
            first = {n: kind for n, kind in error.kinds.items() if n.split(">")[-1] not in names}
            raise all_unknown(first | needed, more) from error
        if not isinstance(error, ShrinkError) and needed:
            raise all_unknown(needed, more) from error
        # The error itself names a lone Lambda layer, and both of its cures.
        if isinstance(error, InputError) and list(needed.values()) not in ([], [_LAMBDA]):
            raise InputError(f"{error}\n{all_unknown(needed, more)}") from error
        raise


def _missing(stored: Stored, reading: Reading) -> tuple[dict[str, str], dict[str, str]]:
    """The kinds by name: of what the model needs, and of what it can do without."""
    config, training = stored.config, stored.training or {}
    if stored.origin.major >= 3 and "module" in config:
        needed, optional = dict(_in_native(config, "model", reading)), {}
    else:
        config, training = legacy_config.plain(config), legacy_config.plain(training)
        if stored.origin.major == 1:
            keras1.upgrade(config)
        found = dict(_in_legacy(tfmot.unwrap(config, {}), "model", reading))
        optional = {name: kind for name, kind in found.items() if kind == "initializer"}
        needed = {name: kind for name, kind in found.items() if name not in optional}
    for key, kind in _TRAINING_KINDS.items():
        for name in _names_in(training.get(key)):
            if name not in needed and not _is_known(name, kind, reading):
                optional[name] = kind
    return needed, optional


def _members(node: Any, kind: str) -> Iterator[tuple[Any, str]]:
    """What a dict or a list holds, each with the kind of object that belongs there."""
    if not isinstance(node, dict):
        return ((item, kind) for item in limits.children(node))
    keys = node.keys() - {"compile_config", "inbound_nodes"}
    return ((v, _KINDS.get(k.rsplit("_", 1)[-1], "")) for k, v in node.items() if k in keys)


def _in_native(node: Any, kind: str, reading: Reading) -> Found:
    """In Keras 3's own format, where each object names its module."""
    if isinstance(node, dict) and "class_name" in node and "module" in node:
        is_function, inner = node["class_name"] == "function", node.get("config")
        name = str(inner if is_function else node.get("registered_name") or node["class_name"])
        if str(node["module"]).split(".")[0] in _KERAS_PACKAGES:
            yield from _in_stock_layer(node, reading)
        elif is_function and not is_stock_activation(name) and not _is_known(name, "loss", reading):
            yield name, kind or "function"
        elif not is_function and not name.startswith("__") and reading.custom(name) is None:
            yield name, kind or _kind_of(inner) or "class"
    for member, member_kind in _members(node, kind):
        yield from _in_native(member, member_kind, reading)


def _in_legacy(node: Any, kind: str, reading: Reading) -> Found:
    """In the older formats, where only an object's place tells what it is."""
    if isinstance(node, dict) and isinstance(name := node.get("class_name"), str):
        inner = node.get("config") or {}
        kind = kind or _kind_of(inner)
        if kind in _MODULES:
            if not _is_known(name, kind, reading):
                yield name, kind
        elif is_stock(name):
            yield from _in_stock_layer(node, reading)
        elif kind and reading.custom(name) is None and not _is_part_of_a_graph(name, inner):
            yield name, kind
    for member, member_kind in _members(node, kind):
        yield from _in_legacy(member, member_kind, reading)


def _kind_of(config: Any) -> str:
    return "layer" if isinstance(config, dict) and "trainable" in config else ""


def _is_part_of_a_graph(name: str, config: Any) -> bool:
    if name in _PARTS_OF_A_GRAPH or "input_layers" in config:
        return True
    return "trainable" not in config and keras_io.operation(name, config) is not None


def _in_stock_layer(entry: dict[str, Any], reading: Reading) -> Found:
    """What it names by a bare string. In a custom layer, a string could mean anything."""
    config = entry["config"] if isinstance(entry.get("config"), dict) else {}
    for name, kind in _members(config, ""):
        if isinstance(name, str) and kind not in ("", "layer"):
            yield from () if _is_known(name, kind, reading) else [(name, kind)]
    if entry["class_name"] != "Lambda" or reading.custom(config.get("name")) is not None:
        return
    function = config.get("function")
    if isinstance(function, str) and config.get("function_type") != "lambda":
        if reading.custom(function) is None:
            yield function, "function"
    elif not reading.trust_code and not _is_named_function(function):
        yield str(config.get("name")), _LAMBDA


def _is_named_function(stored: Any) -> bool:
    return isinstance(stored, dict) and stored.get("class_name") == "function"


def _names_in(stored: Any) -> Iterator[str]:
    """Of the losses, the metrics or the optimizer that `compile` was given."""
    if isinstance(stored, str):
        yield stored
    elif isinstance(stored, dict) and "class_name" in stored:
        inner, registered = stored.get("config"), stored.get("registered_name")
        if isinstance(inner, dict) and "fn" in inner:  # Keras's wrapper around a function
            yield from _names_in(inner["fn"])
        elif stored["class_name"] in ("function", "__tuple__"):
            yield from _names_in(inner)
        elif stored["class_name"] != "__lambda__":
            yield registered or stored["class_name"]
    else:
        for item in limits.children(stored):
            yield from _names_in(item)


def _is_known(name: str, kind: str, reading: Reading) -> bool:
    if reading.custom(name) is not None:
        return True
    if kind == "activation":
        return is_stock_activation(name)
    name = name.removeprefix("Custom>") if kind == "optimizer" else name  # as Keras 2.11 has it
    if hasattr(_MODULES[kind], name) or (kind == "metric" and name in _METRIC_ALIASES):
        return True
    try:
        return _MODULES[kind].get(name) is not None
    except (ValueError, TypeError):
        return False
