"""Mixed precision: layers compute in 16 bits over the same float32 weights.

Outputs, softmax, auxiliary losses, lookup tables, the preparation of raw inputs and layers that
would overflow stay float32. Normalisation layers take their statistics in float32 anyway.
"""

import itertools
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from shrink.internals import keras_api
from shrink.ir import edit, faithful, probe, reach
from shrink.ir.samples import random_inputs
from shrink.ir.weights import all_have_values
from shrink.ir.workload import Workload
from shrink.pass_api import Alternatives, Declined, ModelPass, Rewrite
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.capture.instructions import Fragment
from shrink.runtime.clones import is_stock, with_policy
from shrink.runtime.layers import Int8Embedding
from shrink.runtime.packing.layers import PackedEmbedding
from shrink.runtime.substitution import Refit
from shrink.runtime.wrappers import Widened

from ._half_blocks import BlockTypes, is_safe, operands, place_of

_Clones = dict[keras.Layer, keras.Layer]  # by the originals
# float16 ends at 65,504. The margin is for rows that were not probed, and for training to come.
_LARGEST_SAFE = 65504 / 4
_TABLES = (layers.Embedding, Int8Embedding, PackedEmbedding)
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
    after = ("half-weights", "int8", "int4")

    def propose(self, workload: Workload) -> Alternatives | Declined:
        if reason := edit.obstacle(workload):
            return Declined(reason)
        halving, named = _halving(workload, "float16"), reach.named_layers(workload)
        names = tuple(name for name, layer in named.items() if layer in halving.clones)
        if not names and halving.kept:
            return Declined(faithful.why_none(halving.kept))
        if not names:
            return Declined("no layer can go from float32 to 16 bits: outputs and softmax must not")
        dtypes = ["float16", "bfloat16"] if _has_bfloat16(workload) else ["float16"]
        rewrites = [self._rewrite(names, dtype, faithful.note_on(halving.kept)) for dtype in dtypes]
        return Alternatives(rewrites, descending=False, fallbacks=True)

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        dtype = rewrite.settings["dtype"]
        halving = _halving(workload, dtype)
        may_overflow = values and dtype == "float16"
        if may_overflow and (overflowing := frozenset(_overflowing(workload, halving.clones))):
            halving = _halving(workload, dtype, overflowing)
        scaling = workload.loss_scaling or dtype == "float16"
        result = edit.rewritten(workload, halving.edits, halving.refits)
        return replace(result, loss_scaling=scaling)

    def describe(self, before: Workload, after: Workload, rewrite: Rewrite) -> Rewrite:
        dtype = rewrite.settings["dtype"]
        named = {name: layer for layer, name in reach.names_of(after).items()}
        kept = [name for name in rewrite.layers if named[name].compute_dtype != dtype]
        note = f" Left in float32, since they would overflow: {', '.join(kept)}." if kept else ""
        note += faithful.note_on(_lessons(before, dtype, frozenset()).kept)
        return self._rewrite(tuple(n for n in rewrite.layers if n not in kept), dtype, note)

    def _rewrite(self, names: tuple[str, ...], dtype: str, note: str = "") -> Rewrite:
        count = f"{len(names)} layer{'' if len(names) == 1 else 's'}"
        scaling = ", with loss scaling" if dtype == "float16" else ""
        summary = (
            f"Computes {count} in {dtype}{scaling}; weights, outputs and the loss stay float32."
        )
        return Rewrite(self.name, self.tier, names, summary + note, {"dtype": dtype})


def _has_bfloat16(workload: Workload) -> bool:
    cards = tf.config.list_physical_devices("GPU") if workload.device == "gpu" else []
    details = [tf.config.experimental.get_device_details(card) for card in cards]
    return bool(details) and all(d.get("compute_capability", (0, 0)) >= (8, 0) for d in details)


@dataclass
class _Lessons:
    """What trial traces of the user's blocks have shown."""

    strict: set[type] = field(default_factory=set)  # classes whose code fails in 16 bits
    kept: dict[str, str] = field(default_factory=dict)  # the reasons, by the layers' names
    are_complete: bool = False


class _Halving(NamedTuple):
    clones: _Clones
    edits: dict[int, edit.Edit]
    refits: dict[keras.Layer, Refit]
    kept: dict[str, str]


def _lessons(workload: Workload, dtype: str, overflowing: frozenset[Hashable]) -> _Lessons:
    lessons: _Lessons = reach.memo_of(workload).setdefault((dtype, overflowing), _Lessons())
    return lessons


def _halving(
    workload: Workload, dtype: str, overflowing: frozenset[Hashable] = frozenset()
) -> _Halving:
    """As much as the blocks' code takes: a block that fails first gets float32, then its layers."""
    lessons, names = _lessons(workload, dtype, overflowing), reach.names_of(workload)
    free = reach.free_operations(workload.model)
    while True:
        found = _attempt(workload, dtype, overflowing, lessons)
        fault = None
        if not lessons.are_complete:
            fault = faithful.fault_of(workload, found.edits, found.refits, "dtypes")
        if fault is None:
            lessons.are_complete = True
            return found
        inner = [layer for layer in found.clones if layer in names and id(layer) not in free]
        kind = type(fault.block)
        if fault.block and not fault.layers and kind not in lessons.strict:
            lessons.strict.add(kind)
            continue
        blocks = [block for block in keras_api.all_layers(workload.model) if type(block) is kind]
        at_fault = {*fault.layers} or {part for b in blocks for part in keras_api.all_layers(b)}
        culprits = [layer for layer in inner if layer in at_fault] or inner
        lessons.kept |= {names[layer]: fault.reason for layer in culprits}
        if not culprits:  # only the blocks' own policies are left
            lessons.strict |= set(map(type, found.refits))


def _attempt(
    workload: Workload, dtype: str, overflowing: frozenset[Hashable], lessons: _Lessons
) -> _Halving:
    whole, graph = Graph(workload.model), reach.graph_of(workload)
    tied, names = edit.tied_layers(workload, with_loss=False), reach.names_of(workload)
    kept = {*overflowing, *(node.operation for node in graph.nodes if id(node.operation) in tied)}
    kept |= {layer for layer, name in names.items() if name in lessons.kept}
    opened = {node.operation for node in whole.nodes} - {node.operation for node in graph.nodes}
    # A block that hands its policy down to its layers is written for 16 bits, and is cloned whole.
    blocks: _Clones = {}
    if opened:
        kept |= {b for b in opened if not tied.isdisjoint(map(id, keras_api.all_layers(b)))}
        others = {node.operation for node in whole.nodes} - opened
        blocks, _ = _clones(whole, dtype, kept | others)
    kept |= {part for block in blocks for part in keras_api.all_layers(block)}
    clones, exact = _clones(graph, dtype, kept, blocks)
    edits = {id(old): edit.Edit([new], is_clone=True) for old, new in (clones | blocks).items()}
    if not opened:
        return _Halving(clones, edits, {}, lessons.kept)
    types = BlockTypes(graph, workload.model, clones, exact, lessons.strict)
    edits |= {id(old): edit.Edit([Widened(clones[old])], is_clone=True) for old in types.widened}
    refits = dict.fromkeys(types.mixed - kept, Refit(f"mixed_{dtype}"))
    return _Halving(clones | blocks, edits, refits, lessons.kept)


def _clones(
    graph: Graph, dtype: str, kept: set[Hashable], blocks: Collection[keras.Layer] = ()
) -> tuple[_Clones, set[int]]:
    """The 16-bit clone of every layer that may have one, and the values that must be float32.

    What is in `blocks` has its clone already.
    """
    preparing = set(_preparing_inputs(graph))
    inside = {part for block in blocks for part in keras_api.all_layers(block)}
    clones: dict[keras.Layer, keras.Layer | None] = {}
    exact = set(graph.outputs)
    for node in reversed(graph.nodes):
        operation, needed = node.operation, not exact.isdisjoint(node.outputs)
        if isinstance(operation, Fragment):
            is_delicate = needed or place_of(operation) in kept or not is_safe(node, graph)
            if is_delicate and reach.block_of(operation) not in inside:
                exact.update(operands(node, graph))
            continue
        if not isinstance(operation, keras.Layer):
            if needed or type(operation).__name__ not in _SAFE_OPERATIONS:
                exact.update(node.inputs)
            continue
        if needed or operation in kept or id(operation) in preparing or _is_delicate(operation):
            clones[operation] = None
        elif operation not in clones:
            clones[operation] = _clone(node, graph, dtype)
        casts = operation.autocast and not isinstance(operation, keras.Model)
        casts |= clones[operation] is not None and is_stock(operation)
        if operation not in inside and (not casts or (needed and _only_rearranges(operation))):
            exact.update(node.inputs)
    return {layer: clone for layer, clone in clones.items() if clone is not None}, exact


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
    clone = with_policy(node.operation, f"mixed_{dtype}")
    if clone is None or is_stock(clone):
        return clone
    # The user's layer may build float32 layers inside, mix in float32 constants or add a loss.
    inside = [inner for inner in keras_api.all_layers(clone)[1:] if inner.weights]
    if inside and all(inner.compute_dtype != dtype for inner in inside):
        return None
    traced = edit.trace_call(node, graph, clone)
    return clone if traced and not traced.structured_outputs else None


def _overflowing(workload: Workload, clones: _Clones) -> Iterator[Hashable]:
    """The layers, and the places between a block's layers, that meet numbers too large for float16.

    They are probed on the data, or else on random inputs.
    """
    model = workload.model
    if not all_have_values(model) or not (rows := probe.micro_batch_rows(workload)):
        return
    batches = list(probe.micro_batches(workload, rows=256, most=4))
    has_blocks = not {node.operation for node in reach.graph_of(workload).nodes} >= clones.keys()
    # Fresh moving statistics describe nothing, so only training says how large values get.
    modes = (True,) if workload.fresh_weights else (True, False)
    for inputs in batches or [random_inputs(model, workload.input_shapes, rows)]:
        for training in modes:
            whole = probe.run(Graph(model), inputs, training) if has_blocks else ()
            for node, values in itertools.chain(
                whole, probe.run_opened(workload, inputs, training)
            ):
                operation, clone = node.operation, clones.get(node.operation)
                if clone is not None and _overflows(node, clone, values, training):
                    yield operation
                made = [values[value_id] for value_id in node.outputs]
                if isinstance(operation, Fragment) and not _in_range(made):
                    yield place_of(operation)


def _overflows(node: Node, clone: keras.Layer, values: dict[int, Any], training: bool) -> bool:
    seen = [values[value_id] for value_id in (*node.inputs, *node.outputs)]
    if not is_stock(clone):
        # The user's layer may overflow inside and still return small numbers.
        trial = dict(values)
        with keras.StatelessScope():
            replace(node, operation=clone).run(trial, training)
        seen += [trial[value_id] for value_id in node.outputs]
    return not _in_range(seen)


def _in_range(tensors: list[Any]) -> bool:
    floats = [getattr(t, "values", t) for t in tensors if t.dtype.is_floating]
    return all(np.all(tf.reduce_max(tf.abs(t)).numpy() <= _LARGEST_SAFE) for t in floats)
