"""Builds a model from the configuration in a Keras 3 archive or .json file."""

import copy
import re
import warnings
from inspect import signature
from pathlib import Path
from typing import Any

import keras

from shrink.errors import InputError, first_line
from shrink.internals import keras_io
from shrink.read.files import limits
from shrink.read.files.lambdas import lambda_function, stored_function
from shrink.read.files.opened import Reading, unknown
from shrink.runtime.compile_state import LostAttributes
from shrink.runtime.model import compile_as_saved

# Options that came after the oldest Keras that shrink runs on, with the values that mean "off".
_NEWER_OPTIONS: dict[str, dict[str, Any]] = {
    "BatchNormalization": {"renorm": False, "renorm_clipping": None, "renorm_momentum": 0.99},
    "MultiHeadAttention": {"sliding_window": None, "use_gate": False},
    "GroupedQueryAttention": {"sliding_window": None, "use_gate": False},
    "IntegerLookup": {"oov_method": "floormod", "salt": None},
    "StringLookup": {"salt": None},
    "SparseCategoricalCrossentropy": {"label_smoothing": 0.0},
    "TopK": {"is_stable": True},
}
_INITIALIZERS_TAKE_AXES = "input_axes" in signature(keras.initializers.VarianceScaling).parameters


def drop_unused_options(config: Any) -> None:
    """Remove newer options that are off, since an older Keras refuses any unknown argument."""
    for entry in limits.objects_in(config):
        kind, inner = entry["class_name"], entry.get("config")
        package = str(entry.get("module", "keras")).split(".")[0]
        if not isinstance(inner, dict) or package != "keras":
            continue
        for name, off in _NEWER_OPTIONS.get(kind, {}).items():
            if name in inner and inner[name] == off:
                del inner[name]
        if not _INITIALIZERS_TAKE_AXES and hasattr(keras.initializers, kind):
            for name in ("input_axes", "output_axes"):  # they only scale fresh weights
                inner.pop(name, None)


def build(config: dict[str, Any], reading: Reading) -> keras.Model:
    """The model, compiled if it was. Call it inside `deferred_weights`."""
    compile_config = config.pop("compile_config", None)
    for entry in limits.objects_in(config):
        entry.pop("compile_config", None)  # of nested models, which nothing trains alone
    objects = resolve_objects(config, reading)
    try:
        model = keras_io.deserialize_model(config, objects, reading.trust_code)
    except (TypeError, ValueError) as error:
        if missing := re.findall(r"Could not (?:locate|deserialize) (\w+) '(.+?)'", str(error)):
            kind, name = missing[-1]
            raise unknown("layer or class" if kind == "class" else kind, name) from error
        if missing := re.findall(r"interpret activation function identifier: (\S+)", str(error)):
            raise unknown("activation", missing[-1]) from error
        raise
    if not isinstance(model, keras.Model):
        raise InputError("The file holds no Keras model. Save one with `model.save`.")
    if compile_config:
        _compile(model, compile_config, reading)
    return model


def resolve_objects(config: Any, reading: Reading) -> dict[str, Any]:
    """The custom objects under the names that `config` uses, its Lambda functions included."""
    objects = dict(reading.custom_objects)
    for entry in limits.objects_in(config):
        inner = entry.get("config")
        for name in (entry.get("registered_name"), inner):
            if (found := reading.custom(name)) is not None and name != "function":
                objects[str(name)] = found
        if entry["class_name"] == "Lambda" and isinstance(inner, dict):
            for key in ("function", "output_shape"):
                stored = inner.get(key)
                if not (isinstance(stored, dict) and stored.get("class_name") == "__lambda__"):
                    continue
                inner[key] = f"<lambda {len(objects)}>"
                if key == "function":
                    objects[inner[key]] = lambda_function(stored, str(inner.get("name")), reading)
                elif reading.trust_code:
                    objects[inner[key]] = stored_function(stored, reading)
                else:
                    del inner[key]
        elif entry["class_name"] == "__lambda__" and not reading.trust_code:
            raise InputError(
                f"The model holds a lambda as bytecode, which could do anything. {limits.TRUST}."
            )
    return objects


def _compile(model: keras.Model, config: dict[str, Any], reading: Reading) -> None:
    def readable(value: Any) -> bool:
        try:
            value = copy.deepcopy(value)  # some classes consume their configuration
            objects = resolve_objects(value, reading)
            keras_io.deserialize_model(value, objects, reading.trust_code)
        except (TypeError, ValueError):
            return False
        return True

    def name_of(value: Any) -> str:
        entry = next(limits.objects_in(value))
        return str(entry["config"] if entry["class_name"] == "function" else entry["class_name"])

    def keep_readable(metrics: Any) -> Any:
        if isinstance(metrics, list):
            kept = [keep_readable(metric) for metric in metrics]
            return [metric for metric in kept if metric is not None]
        if isinstance(metrics, dict) and "class_name" not in metrics:
            return {output: keep_readable(metric) for output, metric in metrics.items()}
        if readable(metrics):
            return metrics
        reading.note(left_out("metric", name_of(metrics)))
        return None

    config = dict(config)
    for key in {"metrics", "weighted_metrics"} & config.keys():
        config[key] = keep_readable(config[key])
    for key, fallback in (("loss", None), ("optimizer", "adam")):
        if not readable(config.get(key)):
            culprits = [e for e in limits.objects_in(config[key]) if not readable(e)]
            reading.note(left_out(key, name_of(culprits[-1])))
            config[key] = fallback
            if key == "loss":
                config["loss_weights"] = None
    try:
        objects = resolve_objects(config, reading)
        with keras.saving.custom_object_scope(objects), warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # Keras only warns where it gives up
            with keras_io.safe_mode(not reading.trust_code):
                compile_as_saved(model, config)
    except LostAttributes as warning:
        reading.warn(str(warning))
    except (TypeError, ValueError, UserWarning) as error:
        reading.note(f"The saved optimizer and loss were left out: {first_line(error)}")


def left_out(kind: str, name: str) -> str:
    instead = " Adam is used instead." if kind == "optimizer" else ""
    cure = "--trust-code" if name == "__lambda__" else "--custom-objects"
    return f"The {kind} {name!r} is unknown and was left out; {cure} supplies it.{instead}"


def load_weights(model: keras.Model, file: Any, assets: Path | None, reading: Reading) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        keras_io.load_state(model, file, assets)
    messages = [str(warning.message) for warning in caught]
    if any(message.startswith("Skipping nested container") for message in messages):
        raise InputError(
            "The file lacks the weights of some layers, which its Keras did not save because "
            "they sit in nested lists. Save the model again with a newer Keras."
        )
    if any(message.startswith("Skipping variable loading") for message in messages):
        reading.note("The file holds no state that suits the optimizer, so it starts afresh.")
