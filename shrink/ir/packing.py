"""Converts between stock layers and packed ones. What stays in full precision is shared."""

from collections.abc import Iterator
from typing import Any

import keras
from keras import layers

from shrink.internals import deferred, keras_api
from shrink.runtime.lora import terms_of
from shrink.runtime.packing.layers import (
    PackedDense,
    PackedEinsumDense,
    PackedEmbedding,
    PackedLayer,
    PackedReversibleEmbedding,
)
from shrink.runtime.packing.product import can_pack

_PACKED: dict[type, Any] = {
    layers.Dense: PackedDense,
    layers.EinsumDense: PackedEinsumDense,
    layers.Embedding: PackedEmbedding,
}
if hasattr(layers, "ReversibleEmbedding"):
    _PACKED[layers.ReversibleEmbedding] = PackedReversibleEmbedding
_KERNELS = ("kernel", "embeddings", "reverse_embeddings")


def kernels_of(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that packing would replace. Empty if the layer cannot be packed."""
    kind = _packed_class(layer)
    if kind is None or not layer.built or layer.quantization_mode or "call" in vars(layer):
        return []
    if issubclass(kind, PackedEmbedding) and layer.lora_enabled:
        return []
    if kind is PackedEinsumDense and not can_pack(layer.equation):
        return []
    return [weight for weight in layer.weights if weight.name in _KERNELS]


def _packed_class(layer: keras.Layer) -> Any:
    """A subclass counts if it has no code of its own, as KerasHub's ReversibleEmbedding."""
    for cls in type(layer).__mro__:
        if cls in _PACKED:
            return _PACKED[cls]
        if any(hasattr(member, "__get__") for member in vars(cls).values()):
            break
    return None


def packed(layer: keras.Layer, bits: int) -> PackedLayer:
    """A layer like `layer`, whose kernels are yet to be filled by `pack_values`."""
    kind = _packed_class(layer)
    arguments = {name: getattr(layer, name) for name in kind.settings}
    if kind is PackedEinsumDense:
        arguments["output_shape"] = arguments.pop("partial_output_shape")
        arguments["input_rank"] = layer.input_spec.ndim
    if not issubclass(kind, PackedEmbedding):
        arguments["kernel_shape"] = tuple(kernels_of(layer)[0].shape)
        arguments["bias_shape"] = None if layer.bias is None else tuple(layer.bias.shape)
    result: PackedLayer = kind(bits=bits, **arguments, **_common(layer, layer.dtype_policy))
    _share(result, layer)
    return result


def pack_values(target: PackedLayer, layer: keras.Layer) -> None:
    """One weight at a time, by way of the host."""
    for weight in kernels_of(layer):
        target.kernels[weight.name].assign(deferred.value_on_host(weight))


def unpacked(layer: PackedLayer) -> keras.Layer:
    """The stock layer with the expanded kernels."""
    kind = next(stock for stock, ours in _PACKED.items() if type(layer) is ours)
    policy = layer.variable_dtype
    stock = kind(**layer.stock_arguments(), **_common(layer, policy))
    with deferred.deferred_weights():
        stock.build(_input_shape(layer))
    for weight in (weight for weight in stock.weights if weight.name in _KERNELS):
        weight.assign(layer.kernels[weight.name].expanded(policy))
        weight.trainable = False
    _share(stock, layer)
    deferred.materialize(stock.weights)
    return stock


def _common(layer: keras.Layer, policy: Any) -> dict[str, Any]:
    names = ("name", "trainable", "activity_regularizer")
    return {"dtype": policy, **{name: getattr(layer, name) for name in names}}


def _share(target: keras.Layer, source: keras.Layer) -> None:
    for ours, theirs in _namesakes(target, source):
        keras_api.share_storage(ours, theirs)
        ours.trainable = theirs.trainable


def _namesakes(first: keras.Layer, second: keras.Layer) -> Iterator[tuple[Any, Any]]:
    theirs = {weight.name: weight for weight in second.weights}
    return ((weight, theirs[weight.name]) for weight in first.weights if weight.name in theirs)


def _input_shape(layer: Any) -> tuple[int | None, ...] | None:
    """One that builds the stock layer's kernel."""
    if isinstance(layer, PackedEmbedding):
        return None
    given, kernel, _ = terms_of(layer.equation)
    sizes = dict(zip(kernel, layer.kernel_shape, strict=True))
    free = layer.input_rank - len(given.replace("...", ""))
    return tuple(sizes.get(label) for label in given.replace("...", "." * free))
