"""Keras 3.13 passes masks explicitly in a model's graph. Tells where that changes nothing."""

from typing import Any

import keras
from keras import layers

from shrink.internals import keras_api
from shrink.runtime.analysis.stock import is_plain, is_stock
from shrink.runtime.layers import Int8Embedding
from shrink.runtime.packing.layers import PackedEmbedding

# These ignore the mask that they get.
_SOURCES = (layers.Embedding, layers.Masking, Int8Embedding, PackedEmbedding)


def is_redundant(model: keras.Model, nested: Any, args: Any, masks: Any) -> bool:
    """Whether the `masks` that `model` passes to `nested` are those that its `args` carry."""
    calls = list(keras_api.layer_calls(model))
    makers = {id(result): call for call in calls for result in call[3]}
    position = next(i for i, call in enumerate(calls) if call[0] is nested and call[1] is args)

    def carries_its_mask(tensor: Any) -> bool:
        """Whether its mask in a real call is sure to be the one that it has in the graph."""
        for call in calls[:position]:
            strips = isinstance(call[0], keras.Layer) and not _leaves_masks(call[0])
            if strips and any(t is tensor for t in _tensors(call[1:3])):
                return False
        if (maker := makers.get(id(tensor))) is None:
            return False
        layer = maker[0]
        if type(layer) in _SOURCES:
            return is_plain(layer)
        propagates = _leaves_masks(layer) and layer.supports_masking
        return propagates and all(map(carries_its_mask, _tensors(maker[1])))

    given, masks = keras.tree.flatten(args), keras.tree.flatten(masks)
    return len(given) == len(masks) and all(
        mask is None or (_is_same(mask, keras_api.mask_of(tensor)) and carries_its_mask(tensor))
        for tensor, mask in zip(given, masks, strict=True)
    )


def _leaves_masks(layer: Any) -> bool:
    """Attention strips its inputs' masks in place, and a layer of the user's may do anything."""
    is_known = is_plain(layer) or type(layer) is layers.BatchNormalization
    parts = keras_api.all_layers(layer)
    return is_known and all(
        type(part) is not layers.MultiHeadAttention and (part is layer or is_stock(part))
        for part in parts
    )


def _tensors(structure: Any) -> list[Any]:
    return [item for item in keras.tree.flatten(structure) if isinstance(item, keras.KerasTensor)]


def _is_same(first: Any, second: Any) -> bool:
    """Whether two values are computed alike. Loading a model makes each mask a second time."""
    if first is second:
        return True
    if not all(isinstance(item, keras.KerasTensor) for item in (first, second)):
        return isinstance(first, int | float) and type(first) is type(second) and first == second
    (ours, *given), (theirs, *others) = map(keras_api.origin_of, (first, second))
    if isinstance(ours, keras.Layer) or type(ours) is not type(theirs) or not is_stock(ours):
        return False
    settings = [{**each.get_config(), "name": None} for each in (ours, theirs)]
    given, others = keras.tree.flatten(given), keras.tree.flatten(others)
    is_alike = settings[0] == settings[1] and len(given) == len(others)
    return is_alike and all(map(_is_same, given, others))
