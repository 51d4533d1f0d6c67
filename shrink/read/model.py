"""Opens any model that shrink reads, as a Keras 3 model."""

import contextlib
import dataclasses
import inspect
import os
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from google.protobuf.message import DecodeError

import shrink.runtime.model  # noqa: F401 (registers the classes of rewritten models)
from shrink.errors import InputError, ShrinkError, first_line, is_out_of_memory
from shrink.internals import deferred
from shrink.ir import host_weights
from shrink.read import builders, keras3, missing_objects, presets, weight_files
from shrink.read.convert import Conversion, Stored
from shrink.read.files import containers, formats, limits, user_code, vocabularies
from shrink.read.files.opened import Opened, Reading, gist
from shrink.read.legacy import config as legacy_config
from shrink.read.legacy import saved_model
from shrink.read.legacy.config import Origin
from shrink.read.legacy.graph import Part
from shrink.runtime.outgrown import ShrinkWarning

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, DecodeError, tf.errors.OpError)
_WEIGHT_KEYS = ("layer", "_layer", "model_", "vars")  # how names begin in an HDF5 file of weights


def load(
    path: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    custom_objects: user_code.CustomObjects = None,
    trust_code: bool = False,
    task: str | None = None,
) -> keras.Model:
    """Open a rewritten model, or any other that the command reads, as a Keras 3 model."""
    opened = open_model(
        path, weights=weights, custom_objects=custom_objects, trust_code=trust_code, task=task
    )
    deferred.materialize(opened.model.variables)
    for note in opened.warnings:
        warnings.warn(note, ShrinkWarning, stacklevel=2)
    return opened.model


def open_model(
    source: Any,
    *,
    weights: str | os.PathLike[str] | None = None,
    custom_objects: user_code.CustomObjects = None,
    trust_code: bool = False,
    task: str | None = None,
    values: bool = True,
    on_host: bool = False,
) -> Opened:
    """Open a model file, `file.py[:function]`, a KerasHub preset, or a Keras or tf_keras model.

    Weights from a file are ordinary variables. Those that nothing has assigned to are deferred,
    and with `values=False` that is all of them, since none is read. With `on_host`, a preset
    is kept off the card.
    """
    reading = Reading(user_code.read_custom_objects(custom_objects), trust_code, values, on_host)
    weights_path = None if weights is None else Path(weights).expanduser()
    if isinstance(source, str | os.PathLike) and presets.is_preset(source):
        source = presets.open_preset(source, task, reading)
    elif task is not None:
        raise InputError(
            "A task is only for a KerasHub preset: a folder with its config.json, or an hf:// "
            "name. Check the model's path, or leave out --task (task= in Python)."
        )
    elif isinstance(source, str | os.PathLike):
        path, function = user_code.split_function(source)
        kind, path = formats.recognise(path)
        if kind == "python":
            source = builders.run_builder(path, function, reading)
        else:
            with _as_bad_input(path):
                source = _open_file(kind, path, weights_path, reading)
            weights_path = None
    if builders.is_keras2_model(source):
        with _as_bad_input("The tf_keras model"):
            source = _from_keras2(source, weights_path, reading)
    elif not isinstance(source, keras.Model):
        is_torch = any(cls.__module__.startswith("torch") for cls in type(source).__mro__)
        found = "a PyTorch model" if is_torch else f"of type {type(source).__name__}"
        raise InputError(f"The model is {found}. Give a Keras model, or the path of a model file.")
    elif weights_path is not None and values:
        with _as_bad_input(weights_path):
            _load_weights(source, weights_path, reading)
    if weights is not None:
        reading.is_untrained = None
    if values:
        _draw_new_adapters(source)
    return Opened(**vars(reading), model=source)


def _draw_new_adapters(model: keras.Model) -> None:
    """LoRA starts by adding nothing, so a trained model with new adapters is still trained."""
    missing = [weight for weight in model.weights if not deferred.has_value(weight)]
    if missing and all(weight.name.startswith("lora_") for weight in missing):
        with (
            host_weights.on_host()
            if host_weights.waits_on_host(model)
            else contextlib.nullcontext()
        ):
            deferred.materialize(missing)


@contextlib.contextmanager
def _as_bad_input(path: Path | str) -> Iterator[None]:
    """Report errors as bad input: a file can make Keras or h5py raise nearly anything."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        if isinstance(error, ShrinkError) or is_out_of_memory(error):
            raise
        if isinstance(error, _DAMAGE):
            raise containers.damaged(path, error) from error
        raise InputError(
            f"{path} cannot be opened: {gist(error)}. If it is damaged, or was saved by a "
            "newer version, save it again or upgrade."
        ) from error


def _open_file(
    kind: formats.Format, path: Path, weights: Path | None, reading: Reading
) -> keras.Model:
    stored = _read(kind, path)
    limits.check_harmless(
        [stored.config, stored.training], reading.custom_objects, reading.trust_code
    )
    if stored.origin.major >= 3:
        presets.import_if_named([stored.config, stored.training])
        keras3.drop_unused_options([stored.config, stored.training])
    stored = dataclasses.replace(stored, weights=weights or stored.weights)
    if stored.weights is None and reading.values:
        reading.note("No --weights were given, so the weights are freshly initialised.")
        reading.is_untrained = True
    is_native = stored.origin.major >= 3 and "module" in stored.config
    # Building consumes the configuration, so a failure reads it again.
    with missing_objects.listing_all(lambda: _read(kind, path), reading):
        if is_native:
            with deferred.lazy_weights():
                model = keras3.build(stored.config, reading)
        else:
            model = Conversion(stored, reading).run()
    if stored.weights is not None and reading.values:
        if is_native:
            _load_weights(model, stored.weights, reading)
        optimizer = getattr(model, "optimizer", None)
        deferred.materialize(optimizer.variables if optimizer else ())
    return model


def _load_weights(model: keras.Model, path: Path, reading: Reading) -> None:
    with weight_files.load(Part.of(model), path, reading, is_keras3=True):
        deferred.materialize(model.variables)


def _read(kind: formats.Format, path: Path) -> Stored:
    no_architecture = InputError(
        f"{path} holds weights and no architecture. Give the model as a .json or .py file, and "
        f"this file with --weights, as in `shrink model.py --weights {path.name}`."
    )
    if kind == "checkpoint":
        raise no_architecture
    if kind == "hdf5":
        with containers.open_hdf5(path, path) as file:
            keys = [key for key in ("model_config", "training_config") if key in file.attrs]
            found = {key: limits.parse_config(containers.text(file.attrs[key])) for key in keys}
            if "model_config" in found:
                origin = weight_files.origin_of_hdf5(file)
                return Stored(found["model_config"], origin, path, found.get("training_config"))
            if any(key.startswith(_WEIGHT_KEYS) for key in (*file, *file.attrs)):
                raise no_architecture
        raise InputError(f"{path} is an HDF5 file, but holds no Keras model. Check the path.")
    if kind == "saved_model":
        found = saved_model.read_metadata(path)
        config = {**found, **(found.get("model_config") or {})}
        entry = {"class_name": config["class_name"], "config": config.get("config") or {}}
        spec = legacy_config.plain(found.get("save_spec"))
        traced = spec["serialized"][0] if isinstance(spec, dict) and "serialized" in spec else None
        entry["build_config"] = {"input_shape": found.get("build_input_shape") or traced}
        origin = Origin.of(f"{found.get('keras_version', 2)}-tf")
        return Stored(entry, origin, path, found.get("training_config"))
    if kind == "archive":
        archive = containers.Archive(path)
        config, weights = archive.config(), path
        metadata = archive.config("metadata.json") if "metadata.json" in archive.sizes else {}
    else:
        limits.check_config_size(path.stat().st_size)
        metadata = config = limits.parse_config(path.read_bytes())
        weights = None
    if not (isinstance(config, dict) and "class_name" in config and "config" in config):
        raise InputError(
            f"{path} does not describe a Keras model. Give the file that `model.save` or "
            "`model.to_json` wrote."
        )
    version = metadata.get("keras_version", 3 if "module" in config else 1)
    origin = Origin.of(version, metadata.get("backend"))
    if kind == "archive" and origin.major < 3:
        with archive.assets() as assets:
            if assets:
                vocabularies.from_assets(config, assets)
    training = config.get("compile_config")
    if origin.major < 3 and training:
        training = {**training, "optimizer_config": training.get("optimizer")}
    return Stored(config, origin, weights, training)


def _from_keras2(model: Any, weights: Path | None, reading: Reading) -> keras.Model:
    """Go through an .h5 file, keeping the model's own functions where a file would name them."""
    functions = [model.loss] if hasattr(model, "loss") else []
    for layer in model.submodules:
        functions += [getattr(layer, key, None) for key in ("activation", "recurrent_activation")]
        if type(layer).__name__ == "Lambda":
            reading.custom_objects.setdefault(layer.name, layer.function)
    for function in filter(inspect.isfunction, tf.nest.flatten(functions)):
        if function.__module__.split(".")[0] not in ("tf_keras", "tensorflow"):
            reading.custom_objects.setdefault(function.__name__, function)
    reading.trust_code = True
    with tempfile.TemporaryDirectory(prefix="shrink-") as folder:
        path = Path(folder, "model.h5")
        try:
            model.save(path, save_format="h5")
        except NotImplementedError as error:
            raise InputError(
                f"The tf_keras model cannot be converted ({first_line(error)}). Only Sequential "
                "and Functional models can; define this one with Keras 3."
            ) from error
        return _open_file("hdf5", path, weights, reading)
