"""What shrink knows of KerasHub's classes. It tells them by name, and so never imports KerasHub."""

import contextlib
from typing import Any

import keras

from shrink.internals.patching import overriding

_PIPELINE = "keras_hub.src.utils.pipeline_model.PipelineModel"
_TASK = "keras_hub.src.models.task.Task"


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def has_own_dunder_call(model: keras.Layer) -> bool:
    """Whether `__call__` may compute other things than Keras's. A task's only refuses text."""
    owners = (cls for cls in type(model).__mro__ if _full_name(cls) != _PIPELINE)
    first = next(vars(cls)["__call__"] for cls in owners if "__call__" in vars(cls))
    return first is not keras.Model.__call__


def _is_pipeline(model: keras.Model) -> bool:
    return _PIPELINE in map(_full_name, type(model).__mro__)


def before_preprocessing(model: keras.Model, data: Any) -> Any:
    """The data set beneath a task's map and prefetch, which hide its batch size."""
    if not _is_pipeline(model) or type(data).__name__ != "_PrefetchDataset":
        return data
    mapped = data._input_dataset
    return mapped._input_dataset if type(mapped).__name__ == "_ParallelMapDataset" else data


def lora_state(layer: keras.Layer) -> dict[str, Any]:
    """What a backbone's `enable_lora` noted for `save_lora_weights`, as attributes."""
    state = vars(layer)
    if not state.get("_lora_enabled_layers"):
        return {}
    return {
        "_lora_rank": state["_lora_rank"],
        "_lora_enabled_layers": [*state["_lora_enabled_layers"]],
    }


def preprocesses(model: keras.Model) -> bool:
    """Whether `fit`, `evaluate` and `predict` put their data through `preprocess_samples`."""
    if not _is_pipeline(model):
        return False
    owner = next(cls for cls in type(model).__mro__ if "preprocess_samples" in vars(cls))
    is_own = _full_name(owner) not in (_PIPELINE, _TASK) or "preprocess_samples" in vars(model)
    return is_own or getattr(model, "preprocessor", None) is not None


def without_preprocessing(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Inside, `fit` and the like take what the model's `call` takes."""
    if not preprocesses(model):
        return contextlib.nullcontext()
    return overriding(model, preprocess_samples=keras.utils.pack_x_y_sample_weight)
