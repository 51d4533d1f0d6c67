"""Mixed precision: layers compute in 16 bits over the same float32 weights.

Outputs, softmax, auxiliary losses, lookup tables, the preparation of raw inputs and layers that
would overflow stay float32. Normalisation layers take their statistics in float32 anyway.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from shrink.internals import keras_api
from shrink.ir import edit, probe
from shrink.ir.samples import random_inputs
from shrink.ir.weights import all_have_values
from shrink.ir.workload import Workload
from shrink.pass_api import Alternatives, Declined, ModelPass, Rewrite
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.layers import Int8Embedding

# float16 ends at 65,504. The margin is for rows that were not probed, and for training to come.
_LARGEST_SAFE = 65504 / 4
_TABLES = (layers.Embedding, Int8Embedding)
_DELICATE = (
    *_TABLES,
    layers.Softmax,
    layers.Attention,
    layers.Normalization,
    layers.UnitNormalization,
    layers.Lambda,
)
_DELICATE_ACTIVATIONS = ("softmax", "log_softmax", "exponential")
# The operations of keras.ops that may be handed 16 bits. Unlike layers, they cast nothing.
_SAFE_OPERATIONS = frozenset({
    "Add", "Subtract", "Multiply", "Negative", "Maximum", "Minimum", "Concatenate", "Stack",
    "Split", "GetItem", "Reshape", "Transpose", "ExpandDims", "Squeeze", "Pad", "Relu", "Relu6",
    "LeakyRelu", "Gelu", "Silu", "Tanh",
})  # fmt: skip


class Float16(ModelPass):
    name = "float16"
    tier = "approximate"
    after = ("int8",)

    def propose(self, workload: Workload) -> Alternatives | Declined:
        if reason := edit.obstacle(workload):
            return Declined(reason)
        names = tuple(_clones(workload.model, "float16"))
        if not names:
            return Declined("no layer can go from float32 to 16 bits: outputs and softmax must not")
        dtypes = ["float16", "bfloat16"] if _has_bfloat16(workload) else ["float16"]
        rewrites = [self._rewrite(names, dtype) for dtype in dtypes]
        return Alternatives(rewrites, descending=False, fallbacks=True)

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        dtype = rewrite.settings["dtype"]
        clones, named = _clones(workload.model, dtype), edit.named_layers(workload.model)
        if values and dtype == "float16":
            by_layer = {id(named[name]): clone for name, clone in clones.items()}
            if overflowing := set(_overflowing(workload, by_layer)):
                clones = _clones(workload.model, dtype, frozenset(overflowing))
        edits = {id(named[name]): edit.Edit([clone]) for name, clone in clones.items()}
        scaling = workload.loss_scaling or dtype == "float16"
        return replace(workload, model=edit.rebuild(workload.model, edits), loss_scaling=scaling)

    def describe(self, before: Workload, after: Workload, rewrite: Rewrite) -> Rewrite:
        dtype, named = rewrite.settings["dtype"], edit.named_layers(after.model)
        kept = [name for name in rewrite.layers if named[name].compute_dtype != dtype]
        actual = self._rewrite(tuple(name for name in rewrite.layers if name not in kept), dtype)
        note = f" Left in float32, since they would overflow: {', '.join(kept)}." if kept else ""
        return replace(actual, summary=actual.summary + note)

    def _rewrite(self, names: tuple[str, ...], dtype: str) -> Rewrite:
        count = f"{len(names)} layer{'' if len(names) == 1 else 's'}"
        scaling = ", with loss scaling" if dtype == "float16" else ""
        summary = (
            f"Computes {count} in {dtype}{scaling}; weights, outputs and the loss stay float32."
        )
        return Rewrite(self.name, self.tier, names, summary, {"dtype": dtype})


def _has_bfloat16(workload: Workload) -> bool:
    cards = tf.config.list_physical_devices("GPU") if workload.device == "gpu" else []
    details = [tf.config.experimental.get_device_details(card) for card in cards]
    return bool(details) and all(d.get("compute_capability", (0, 0)) >= (8, 0) for d in details)


def _clones(
    model: keras.Model, dtype: str, overflowing: frozenset[int] = frozenset()
) -> dict[str, keras.Layer]:
    """The 16-bit clone of every layer that may have one, by name."""
    graph = Graph(model)
    kept = {*overflowing, *edit.tied_layers(model), *_preparing_inputs(graph)}
    clones: dict[int, keras.Layer | None] = {}
    exact = set(graph.outputs)  # tensors that must be made in float32
    for node in reversed(graph.nodes):
        operation, needed = node.operation, not exact.isdisjoint(node.outputs)
        if not isinstance(operation, keras.Layer):
            if needed or type(operation).__name__ not in _SAFE_OPERATIONS:
                exact.update(node.inputs)
            continue
        if needed or id(operation) in kept or _is_delicate(operation):
            clones[id(operation)] = None
        elif id(operation) not in clones:
            clones[id(operation)] = _clone(node, graph, dtype)
        casts = operation.autocast and not isinstance(operation, keras.Model)
        casts |= clones[id(operation)] is not None and edit.is_stock(operation)
        if not casts or (needed and _only_rearranges(operation)):
            exact.update(node.inputs)
    found = {name: clones[id(layer)] for name, layer in edit.named_layers(model).items()}
    return {name: clone for name, clone in found.items() if clone is not None}


def _only_rearranges(layer: keras.Layer) -> bool:
    """Such a layer computes nothing, so an exact result needs an exact input."""
    kinds = (layers.Reshape, layers.Flatten, layers.Permute, layers.Identity, layers.Concatenate)
    return isinstance(layer, kinds)


def _preparing_inputs(graph: Graph) -> Iterator[int]:
    """Weightless layers that see raw inputs, which may be indices or far out of range."""
    raw = set(graph.inputs)
    for node in graph.nodes:
        if raw.issuperset(node.inputs) and not getattr(node.operation, "weights", None):
            raw.update(node.outputs)
            yield id(node.operation)


def _is_delicate(layer: keras.Layer) -> bool:
    if layer.dtype_policy.name != "float32" or isinstance(layer, keras.Model):
        return True
    if isinstance(layer, layers.MultiHeadAttention):
        return bool(layer.dropout)  # only without dropout does it take its softmax in float32
    return any(
        isinstance(inner, _DELICATE)
        or inner.activity_regularizer is not None
        or getattr(getattr(inner, "activation", None), "__name__", "") in _DELICATE_ACTIVATIONS
        for inner in keras_api.all_layers(layer)
    )


def _clone(node: Node, graph: Graph, dtype: str) -> keras.Layer | None:
    clone = edit.with_policy(node.operation, f"mixed_{dtype}")
    if clone is None or edit.is_stock(clone):
        return clone
    # The user's layer may build float32 layers inside, mix in float32 constants or add a loss.
    inside = [inner for inner in keras_api.all_layers(clone)[1:] if inner.weights]
    if inside and all(inner.compute_dtype != dtype for inner in inside):
        return None
    traced = edit.trace_call(node, graph, clone)
    return clone if traced and not traced.structured_outputs else None


def _overflowing(workload: Workload, clones: dict[int, keras.Layer]) -> Iterator[int]:
    """The layers that meet numbers too large for float16, on the data or else on random inputs."""
    model = workload.model
    if not all_have_values(model) or not (rows := probe.micro_batch_rows(workload)):
        return
    batches = list(probe.micro_batches(workload, rows=256, most=4))
    graph = Graph(model)
    # Fresh moving statistics describe nothing, so only training says how large values get.
    modes = (True,) if workload.fresh_weights else (True, False)
    for inputs in batches or [random_inputs(model, workload.input_shapes, rows)]:
        for training in modes:
            for node, values in probe.run(graph, inputs, training):
                clone = clones.get(id(node.operation))
                if clone is not None and _overflows(node, clone, values, training):
                    yield id(node.operation)


def _overflows(node: Node, clone: keras.Layer, values: dict[int, Any], training: bool) -> bool:
    seen = [values[value_id] for value_id in (*node.inputs, *node.outputs)]
    if not edit.is_stock(clone):
        # The user's layer may overflow inside and still return small numbers.
        trial = dict(values)
        with keras.StatelessScope():
            replace(node, operation=clone).run(trial, training)
        seen += [trial[value_id] for value_id in node.outputs]
    floats = [getattr(t, "values", t) for t in seen if t.dtype.is_floating]
    return not all(np.all(tf.reduce_max(tf.abs(t)).numpy() <= _LARGEST_SAFE) for t in floats)
