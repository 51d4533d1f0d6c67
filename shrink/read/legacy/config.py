"""Brings the configurations of Keras 1, Keras 2 and Keras 3's .h5 into one plain form."""

import re
from dataclasses import dataclass
from typing import Any

from shrink.read.files import limits
from shrink.read.files.lambdas import lambda_function
from shrink.read.files.opened import Reading, unknown
from shrink.read.legacy import ops as legacy_ops


@dataclass(frozen=True)
class Origin:
    """The Keras that saved a file."""

    version: tuple[int, ...]
    is_tf_keras: bool  # else the standalone package, which had formulas of its own
    is_theano: bool = False

    @classmethod
    def of(cls, version: Any, backend: Any = None) -> "Origin":
        numbers = tuple(int(part) for part in re.findall(r"\d+", str(version))[:3]) or (1,)
        return cls(numbers, "tf" in str(version) or numbers >= (2, 4), backend == "theano")

    @property
    def major(self) -> int:
        return self.version[0]


def plain(value: Any) -> Any:
    """Decode tuples, arrays and the like, and drop the module paths that a file could abuse."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    value = {key: plain(item) for key, item in value.items()}
    kind, inner = value.get("class_name"), value.get("items", value.get("config"))
    if kind in ("__tuple__", "TensorShape", "__numpy__", "__tensor__"):
        items = inner["value"] if isinstance(inner, dict) else inner
        return tuple(items) if kind == "__tuple__" else items
    if kind == "__ellipsis__":
        return Ellipsis
    if kind == "__slice__":
        return inner
    if kind == "__bytes__":
        return (inner or value)["value"]
    if kind == "function":
        return inner
    if value.get("type") in ("ndarray", "float32", "float64") and "value" in value:
        return value["value"]
    if isinstance(kind, str):
        registered = value.pop("registered_name", None)
        value["class_name"] = registered if ">" in str(registered) else kind
        for key in ("module", "compile_config", "__passive_serialization__"):
            value.pop(key, None)
    return value


def extract_functions(config: Any, reading: Reading) -> dict[str, Any]:
    """Check all that would run code in `config`, and take out its Lambda functions by name."""
    functions: dict[str, Any] = {}
    for entry in limits.objects_in(config):
        kind, inner = entry["class_name"], entry.get("config")
        if kind in legacy_ops.OP_LAYERS:
            legacy_ops.function_name(kind, entry["config"])
        elif kind in ("ClassMethod", "InstanceMethod", "InstanceProperty"):
            raise unknown("layer", kind)
        elif kind == "Lambda" and isinstance(inner, dict):
            own = {key: inner[key] for key in ("name", "trainable", "dtype") if key in inner}
            own |= {"batch_input_shape": inner.get("batch_input_shape")}
            own |= {"arguments": inner.get("arguments") or {}}
            own |= {"output_shape": None, "output_shape_type": "raw"}  # tracing finds it
            for key in ("function", "mask"):
                if inner.get(key) is not None:
                    own |= {key: f"<lambda {len(functions)}>", f"{key}_type": "raw"}
                    functions[own[key]] = _function(inner, key, reading)
            entry["config"] = {k: v for k, v in own.items() if v is not None or "output" in k}
    return functions


def _function(config: dict[str, Any], key: str, reading: Reading) -> Any:
    stored, name = config[key], str(config.get("name"))
    name = name if key == "function" else f"{name}_{key}"
    if isinstance(stored, str) and config.get(f"{key}_type") != "lambda":
        found = reading.custom(stored) or reading.custom(name)
        if found is None:
            raise unknown("function", stored)
        return found
    parts = [stored, None, None] if isinstance(stored, str) else stored  # code, defaults, closure
    return lambda_function(parts, name, reading)
