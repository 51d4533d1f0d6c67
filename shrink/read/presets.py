"""Opens a KerasHub preset, from a folder or from Hugging Face, as a task."""

import contextlib
import importlib
import json
import os
from pathlib import Path
from typing import Any

import keras

from shrink.errors import InputError, ShrinkError, first_line, is_out_of_memory
from shrink.internals import deferred
from shrink.ir.host_weights import on_host
from shrink.read.files import limits
from shrink.read.files.opened import Reading, gist
from shrink.task_spec import EXAMPLE, parse_task

_HUGGING_FACE = "hf://"
_INSTALL = "Install shrink with its `hub` extra, as in `pip install '.[hub]'`."
# What KerasHub deserializes, in a preset of its own format.
_CONFIGS = "config task preprocessor tokenizer image_converter audio_converter video_converter"
_SIZE_SETTINGS = "sequence_length encoder_sequence_length decoder_sequence_length image_size"


def is_preset(source: str | os.PathLike[str]) -> bool:
    if os.fspath(source).startswith(_HUGGING_FACE):
        return True
    folder = Path(source).expanduser()
    metadata, config = (_peek(folder / name) for name in ("metadata.json", "config.json"))
    # KerasHub's own format, and those of Transformers and timm, which it converts.
    marks = {"keras_hub_version", "keras_nlp_version"} & metadata.keys()
    return bool(marks or {"model_type", "architecture"} & config.keys())


def _peek(path: Path) -> dict[str, Any]:
    try:
        limits.check_config_size(path.stat().st_size)
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def import_if_named(config: Any) -> None:
    """KerasHub registers its classes as it is imported."""
    modules = (str(entry.get("module")) for entry in limits.objects_in(config))
    if any(module.split(".")[0] == "keras_hub" for module in modules):
        _imported("keras_hub", "The model")


def _imported(package: str, user: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        problem = "is not installed"
        if error.name != package:
            problem = f"cannot be imported with Keras {keras.__version__} ({first_line(error)})"
        name = package.replace("_", "-")
        raise InputError(f"{user} needs {name}, which {problem}. {_INSTALL}") from error


def open_preset(source: str | os.PathLike[str], task: str | None, reading: Reading) -> keras.Model:
    preset = os.path.expanduser(source)
    models = _imported("keras_hub", f"The preset {preset}").models
    try:
        stored = _checked_configs(preset, reading).get("task.json")
        if task is None and stored is None:
            raise InputError(
                f"The preset {preset} has a backbone and no task. Name one with --task (task= in "
                f"Python), such as 'CausalLM' or {EXAMPLE!r}."
            )
        name, keywords = parse_task(task) if task else (None, {})
        saved_as = stored and keras.saving.get_registered_object(stored["registered_name"])
        cls = _task_class(models, name, reading) if name else saved_as
        if cls is None:
            raise InputError(f"The task in {preset} is of an unknown class. Name one with --task.")
        settings = {k: keywords.pop(k) for k in _SIZE_SETTINGS.split() if k in keywords}
        rank = keywords.pop("lora_rank", None)
        with deferred.lazy_weights(), on_host() if reading.on_host else contextlib.nullcontext():
            model = cls.from_preset(preset, load_weights=reading.values, **keywords)
            if rank is not None:
                _enable_lora(model, rank)
        _configure(model.preprocessor, settings)
    except Exception as error:
        if isinstance(error, ShrinkError) or is_out_of_memory(error):
            raise
        cure = f"Give it in the task, as in {EXAMPLE!r}."
        if "required positional argument" not in str(error):
            cure = "Check its name and its files, and that KerasHub has this task for it."
        raise InputError(
            f"The preset {preset} cannot be opened as {task or 'its own task'}: {gist(error)}. "
            f"{cure}"
        ) from error
    # KerasHub reads a head from a task of its own, and from image classifiers of other libraries.
    has_head = isinstance(model, (saved_as or models.ImageClassifier))
    if model.has_task_weights() and ("num_classes" in keywords or not has_head):
        reading.warn("Only the backbone comes from the preset. The task's head is untrained.")
    return model


def _task_class(models: Any, name: str, reading: Reading) -> Any:
    def is_task(cls: Any) -> bool:
        return isinstance(cls, type) and issubclass(cls, models.Task) and cls is not models.Task

    if is_task(cls := reading.custom(name) or getattr(models, name, None)):
        return cls
    general = (c for c in vars(models).values() if is_task(c) and c.backbone_cls is None)
    known = ", ".join(sorted({cls.__name__ for cls in general}))
    raise InputError(f"KerasHub has no task named {name!r}. It has {known}.")


def _enable_lora(task: Any, rank: Any) -> None:
    if type(rank) is not int or rank < 1:
        raise InputError(
            f"The task's lora_rank must be a whole number above zero, but is {rank!r}."
        )
    task.backbone.enable_lora(rank)
    if not task.backbone.trainable_weights:
        raise InputError("KerasHub finds no layer for LoRA in this backbone. Leave out lora_rank.")


def _configure(preprocessor: Any, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        sizes = value if name == "image_size" and isinstance(value, tuple | list) else [value]
        count, wanted = (2, "two whole numbers") if name == "image_size" else (1, "a whole number")
        if len(sizes) != count or not all(type(size) is int and size > 0 for size in sizes):
            raise InputError(f"The task's {name} must be {wanted} above zero, but is {value!r}.")
        owner = getattr(preprocessor, "image_converter", None) if count == 2 else preprocessor
        if not hasattr(owner, name):
            raise InputError(f"The task's preprocessor has no {name}. Leave it out.")
        setattr(owner, name, tuple(sizes) if count == 2 else value)


def _checked_configs(preset: str, reading: Reading) -> dict[str, Any]:
    """Keras's configurations in the preset, which are held to the limits of any model file."""
    configs = {}
    for name in (f"{stem}.json" for stem in _CONFIGS.split()):
        path = _file_in(preset, name, required=name == "config.json")
        if path is not None:
            limits.check_config_size(path.stat().st_size)
            configs[name] = limits.parse_config(path.read_bytes())
        if "registered_name" not in configs["config.json"]:  # another library's format
            return {}
    limits.check_harmless(configs, reading.custom_objects, reading.trust_code)
    return configs


def _file_in(preset: str, name: str, *, required: bool) -> Path | None:
    if not preset.startswith(_HUGGING_FACE):
        path = Path(preset, name)
        return path if required or path.is_file() else None
    client = _imported("huggingface_hub", f"The preset {preset}")
    try:
        return Path(client.hf_hub_download(preset.removeprefix(_HUGGING_FACE), name))
    except client.errors.EntryNotFoundError:
        if required:
            raise
        return None
