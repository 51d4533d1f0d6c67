"""Keeps a model that is being fine-tuned as it is through saving: what is frozen, and its adapters.

Keras stores neither for the layers that a class of the user's builds. It also merges LoRA's
adapters into their kernels, and loads both factors as zeros, which no gradient ever moves.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import hub, keras_api
from shrink.runtime.outgrown import ShrinkWarning
from shrink.runtime.packing.layers import PackedLayer
from shrink.runtime.substitution import walk
from shrink.runtime.wrappers import unwrapped

# A "path" and a "class", and any of "is_frozen", "frozen_weights", "lora" and "attributes".
Record = dict[str, Any]
_GRAPHS = (keras_api.Functional, keras.Sequential)  # their configs hold their layers'


def tuning_of(model: keras.Model, cls: type) -> tuple[Record, ...]:
    """`cls` is the model's class without its plan."""
    records = []
    blocks: tuple[str, ...] = () if cls in _GRAPHS else ("",)
    for path, layer in _layers(model):
        is_inside = path.startswith(blocks)
        if not is_inside and type(layer) not in _GRAPHS:
            blocks += (f"{path}/",)
        own = keras_api.trainable_as_made(layer) if layer.trainable else []
        frozen = [index for index, weight in enumerate(own) if not weight.trainable]
        fields = {
            "is_frozen": is_inside and not layer.trainable,
            "frozen_weights": (is_inside or _has_lora(layer)) and frozen,
            "lora": _has_lora(layer) and [layer.lora_rank, layer.lora_alpha],
            "attributes": hub.lora_state(layer),
        }
        if record := {name: value for name, value in fields.items() if value}:
            records.append({"path": path, "class": type(layer).__name__, **record})
    return tuple(records)


def restore(model: keras.Model, records: Sequence[Record]) -> None:
    layers, lost = dict(_layers(model)) if records else {}, []
    for record in records:
        layer = layers.get(record["path"])
        if layer is None or type(layer).__name__ != record["class"]:
            lost.append(record["path"])
            continue
        if "lora" in record and not layer.lora_enabled:
            layer.enable_lora(*record["lora"])
        if record.get("is_frozen"):
            keras_api.set_own_trainable(layer, False)
        for index, weight in enumerate(keras_api.trainable_as_made(layer)):
            if record.get("is_frozen") or index in record.get("frozen_weights", ()):
                weight.trainable = False
        vars(layer).update(record.get("attributes", {}))
    if lost:
        message = (
            f"The layer '{lost[0]}' was frozen or had LoRA when this model was saved, but its "
            "classes no longer build it. Check which weights train."
        )
        warnings.warn(message, ShrinkWarning, stacklevel=2)


class Adapters(keras.Layer):
    """The part of a weights file with the stock layers' adapters. Other models pass it over.

    The kernels stay merged there, so the file still loads into a model without shrink or LoRA.
    """

    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        super().__init__(name="adapters")
        self.__dict__["_adapted"] = lambda: layers  # Keras must not save them again

    @classmethod
    def of(cls, model: keras.Model) -> "Adapters | None":
        layers = (layer for _, layer in _layers(model) if not isinstance(layer, PackedLayer))
        return cls(adapted) if (adapted := list(filter(_has_lora, layers))) else None

    def save_own_variables(self, store: Any) -> None:
        for index, layer in enumerate(self._adapted()):
            store[f"a{index}"], store[f"b{index}"] = _factors(layer)

    def load_own_variables(self, store: Any) -> None:
        """After the layers have read their merged kernels."""
        if len(store.keys()) != 2 * len(self._adapted()):  # a model without a plan wrote the file
            return
        for index, layer in enumerate(self._adapted()):
            a, b = _factors(layer)
            saved = [np.asarray(store[f"{name}{index}"]) for name in "ab"]
            if [each.shape for each in saved] != [tuple(a.shape), tuple(b.shape)]:
                continue
            a.assign(saved[0])
            if not layer.quantization_mode:  # else rounding has made the adapters part of the codes
                b.assign(saved[1])
                name = a.name.removeprefix("lora_").removesuffix("_a")
                kernel = next(weight for weight in layer.weights if weight.name == name)
                product = layer.lora_alpha / layer.lora_rank * tf.matmul(a, b)
                kernel.assign(tf.cast(tf.cast(kernel, tf.float32) - product, kernel.dtype))


def _layers(model: keras.Model) -> Iterator[tuple[str, keras.Layer]]:
    yield from ((path, unwrapped(part)) for path, part in walk(model))


def _has_lora(layer: keras.Layer) -> bool:
    return vars(layer).get("lora_enabled") is True and len(_factors(layer)) == 2


def _factors(layer: keras.Layer) -> list[keras.Variable]:
    weights = (w for w in keras_api.own_variables(layer) if w.name.startswith("lora_"))
    return sorted(weights, key=lambda weight: weight.name)
