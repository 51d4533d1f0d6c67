"""Turn a rewritten model into stock float32 Keras layers, which need no shrink to load."""

from typing import Any

import keras
import numpy as np

from shrink.internals import deferred, keras_api
from shrink.ir.edit import Edit, rebuild, with_policy
from shrink.runtime.layers import Int8ConvTranspose, Int8Dense, Int8Embedding, Int8Layer
from shrink.runtime.memory import donation
from shrink.runtime.model import plan_of, without_plan


def strip(model: keras.Model) -> keras.Model:
    """An equivalent model over the same weights. Only int8 weights are copied, as float32.

    A model in which there is nothing to change is returned as it is.
    """
    donation.check_weights(model)
    model = without_plan(model)
    if not keras_api.is_stock_graph(model):
        return model
    edits = _edits(model)
    return rebuild(model, edits) if edits else model


def _edits(model: keras.Model) -> dict[int, Edit]:
    edits: dict[int, Edit] = {}
    for layer in model.layers:
        stock = None
        if plan_of(layer):
            stock = strip(layer)
        elif keras_api.is_stock_graph(layer):
            edits |= _edits(layer)
        elif isinstance(layer, Int8Layer):
            stock = _dequantized(layer)
        elif layer.compute_dtype != layer.variable_dtype == "float32":
            stock = with_policy(layer, "float32")
        if stock is not None:
            edits[id(layer)] = Edit([stock])
    return edits


def _dequantized(layer: Int8Layer) -> keras.Layer:
    config = {**layer.get_config(), "dtype": "float32"}
    kind: Any = keras.layers.Embedding
    config.pop("padded", None)
    if not isinstance(layer, Int8Embedding):
        config["activation"] = layer.activation
        kind = keras.layers.Dense
        if not isinstance(layer, Int8Dense):
            suffix = "Transpose" if isinstance(layer, Int8ConvTranspose) else ""
            kind = getattr(keras.layers, f"Conv{layer.rank}D{suffix}")
    stock = kind(**config)
    with deferred.deferred_weights():
        stock.build_from_config(layer.get_build_config())
    kernel, *bias = stock.weights
    codes = layer.codes.numpy()[..., : layer.kernel_shape[-1]]
    kernel.assign(np.multiply(codes, layer.scale.numpy(), dtype=np.float32))
    deferred.materialize([kernel])
    if bias:
        keras_api.share_storage(bias[0], layer.bias)
    return stock
