"""Tells Keras's own layers and attributes from the user's. Stock layers need no tracing."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
from keras import layers

from shrink.internals import keras_api
from shrink.runtime.analysis.layer_kinds import ROWS, kind_of, stock_classes
from shrink.runtime.packing.layers import PackedEinsumDense

CONVOLUTIONS = stock_classes("convolution", "transposed")
# Each works on one element, or along the last axis.
_ACTIVATIONS = """
    celu elu exponential gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu linear
    log_sigmoid log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax softplus softsign
    sparse_plus sparse_sigmoid sparsemax squareplus tanh tanh_shrink
"""


def is_stock(thing: Any) -> bool:
    """Whether a function, or an object's class, is Keras's own."""
    owner = thing if hasattr(thing, "__name__") else type(thing)
    return str(getattr(owner, "__module__", "")).startswith("keras.") and not hasattr(
        thing, "__wrapped__"
    )


def is_users_attribute(name: str) -> bool:
    """Whether a model's attribute of this name is public, and none that Keras sets."""
    return not name.startswith("_") and not is_keras_attribute(name)


def is_keras_attribute(name: str) -> bool:
    return name in _model_attributes()


@functools.cache
def _model_attributes() -> frozenset[str]:
    after_use = ("optimizer", "history", "stop_training", "stop_evaluating", "stop_predicting")

    def probe() -> keras.Model:
        inputs = keras.Input((1,), name="inputs")
        return keras.Model(inputs, layers.Identity(name="same")(inputs), name="probe")

    with ThreadPoolExecutor(1) as pool:  # apart from any trace or call in progress
        return frozenset([*vars(pool.submit(probe).result()), *after_use])


def without_cudnn(model: keras.Layer) -> tuple[str, ...]:
    """The names of the layers that decline cuDNN. Their configs do not say so."""
    parts = keras_api.all_layers(model)
    return tuple(part.name for part in parts if getattr(part, "use_cudnn", None) is False)


def decline_cudnn(model: keras.Layer, names: Sequence[str]) -> None:
    for part in keras_api.all_layers(model):
        if part.name in names and hasattr(part, "use_cudnn"):
            part.use_cudnn, part.supports_jit = False, True


def has_stock_activations(layer: Any) -> bool:
    known = [getattr(keras.activations, name, None) for name in _ACTIVATIONS.split()]
    used = (getattr(layer, name, None) for name in ("activation", "recurrent_activation"))
    return all(function is None or function in known for function in used)


def is_plain(layer: Any) -> bool:
    """Whether `layer` is of a known class, and runs no code but that class's."""
    return (
        kind_of(layer, ROWS) is not None
        and "call" not in vars(layer)
        and has_stock_activations(layer)
        and layer.activity_regularizer is None
        and layer.quantization_mode is None
        and not getattr(layer, "stateful", False)
    )


def is_per_row(layer: Any, ranks: Sequence[int]) -> bool:
    """Whether `layer`, on inputs of these ranks, is known to treat each row alone."""
    if not is_plain(layer) or min(ranks) < 2:
        return False
    if type(layer) is layers.TimeDistributed:
        return is_per_row(layer.layer, [ranks[0] - 1])
    if kind_of(layer, ROWS) in ("merge", "concatenate") and len(set(ranks)) > 1:
        return False
    if type(layer) in (layers.EinsumDense, PackedEinsumDense):
        terms = layer.equation.replace("...", ".").replace("->", ",").split(",")
        return bool(terms[0][0] == terms[2][0] and terms[0][0] not in terms[1])
    axes = getattr(layer, "axis", ())
    if type(layer) is layers.MultiHeadAttention:
        axes = layer.get_config()["attention_axes"] or ()
    noise_shape = getattr(layer, "noise_shape", None) or [None] * ranks[0]
    return (
        all(axis is not None and axis % ranks[0] for axis in keras.tree.flatten(axes))
        and (len(noise_shape), noise_shape[0]) == (ranks[0], None)
        and all(map(is_plain, keras_api.all_layers(layer)))
    )
