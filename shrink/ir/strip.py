"""Turn a rewritten model into stock float32 Keras layers, which need no shrink to load."""

from typing import Any

import keras
import numpy as np

from shrink.internals import deferred, keras_api
from shrink.ir import carry
from shrink.ir.edit import Edit, rebuild
from shrink.ir.packing import unpacked
from shrink.runtime.clones import with_policy
from shrink.runtime.layers import Int8ConvTranspose, Int8Dense, Int8Embedding, Int8Layer
from shrink.runtime.memory import donation
from shrink.runtime.model import copy_of, plan_of, with_plan, without_plan
from shrink.runtime.packing.layers import PackedLayer
from shrink.runtime.plan import Plan
from shrink.runtime.records import records_of
from shrink.runtime.substitution import Mark, Refit, Substitution, mark_of, marked, walk
from shrink.runtime.wrappers import LayerChain, unwrapped


def strip(model: keras.Model) -> keras.Model:
    """An equivalent model over the same weights. Only those in fewer bits are copied, as floats.

    A model in which there is nothing to change is returned as it is.
    """
    donation.check_weights(model)
    plan, model = plan_of(model), without_plan(model)
    is_sealed = carry.is_sealed(model) and bool(records_of(model))
    is_graph = keras_api.is_stock_graph(model) and not is_sealed
    substitution = _inside_blocks(model)
    if is_graph and (edits := _edits(model, substitution)):
        model = rebuild(model, edits)
    elif not is_graph and substitution(model) is not model:
        model = copy_of(substitution(model))
    if records_of(model):  # its classes build other layers, so only a plan can store these
        return with_plan(model, Plan(inputs=plan.inputs if plan else None))
    return model


def _edits(model: keras.Model, substitution: Substitution) -> dict[int, Edit]:
    edits: dict[int, Edit] = {}
    for layer in model.layers:
        stock = None
        if plan_of(layer):
            stock = strip(layer)
        elif keras_api.is_stock_graph(layer):
            edits |= _edits(layer, substitution)
        elif substitution(layer) is not layer:
            stock = substitution(layer)
        else:
            stock = _in_float32(layer)
        if stock is not None:
            edits[id(layer)] = Edit([stock])
    return edits


def _inside_blocks(model: keras.Model) -> Substitution:
    """Undoes the marked changes, as far as they are changes of dtype."""
    replacements, refits = {}, {}
    for _, part in walk(model):
        layer = unwrapped(part)
        mark, is_int8 = mark_of(layer), isinstance(layer, Int8Layer | PackedLayer)
        if mark.block_policy:
            refits[layer] = Refit("float32")
        elif (mark.policy or is_int8) and (stock := _in_float32(layer)):
            count = max(0, mark.replacements - is_int8)  # it becomes the layer that it replaced
            kept = Mark(count, inherited=mark.inherited) if count else Mark()
            replacements[part] = marked(stock, kept)
    return Substitution(replacements, refits)


def _in_float32(layer: keras.Layer) -> keras.Layer | None:
    """None if it is so already."""
    if isinstance(layer, Int8Layer):
        return _dequantized(layer)
    if isinstance(layer, PackedLayer):
        return unpacked(layer)
    if type(layer) is LayerChain:
        steps = [_in_float32(step) or step for step in map(unwrapped, layer.steps)]
        before = [_in_float32(each) or each for each in layer.before]
        return LayerChain.replacing(layer, steps, list(zip(layer.positions, before, strict=True)))
    is_mixed = layer.compute_dtype != layer.variable_dtype == "float32"
    return with_policy(layer, "float32") if is_mixed else None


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
