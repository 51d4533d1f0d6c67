"""What may safely be done with a node: run it twice, or on a part of an axis."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import keras
import tensorflow as tf
from keras import layers

from shrink.internals import keras_api
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.analysis.sharing import call_of, layer_of, shared_proofs
from shrink.runtime.analysis.stock import is_per_row, is_stock
from shrink.runtime.analysis.tracing import FREE_SIZE, LENGTHS, Trace, UntraceableError, prove
from shrink.runtime.snapshot import Bundle, is_seed


@dataclass(frozen=True)
class Effects:
    """What a node reads and writes. Each reason is empty where there is none."""

    variables: tuple[keras.Variable, ...]  # its own, and any others that it uses
    # Why a second run from the same snapshot could give another result, or lose a gradient.
    why_not_replayable: str = ""
    random: bool = False
    gathers: bool = False  # its weights' gradients may be sparse
    is_known: bool = False  # without tracing

    @property
    def replayable(self) -> bool:
        return not self.why_not_replayable


@dataclass(frozen=True)
class Traits(Effects):
    """A node's effects, and whether it can run on a part of one axis at a time."""

    # Why the positions of the axis are not independent, or state other than seeds changes.
    why_coupled: str = ""
    # Independent, but for the statistics of a BatchNormalization in it.
    normalizes: bool = False
    # Independent, but for sums that it adds to, as a metric does. Each row must then run once.
    tallies: bool = False
    auxiliary_loss: str | None = None  # whether its auxiliary loss is a "sum" or a "mean"
    masked: bool = False  # a BatchNormalization that leaves masked positions out

    @property
    def independent(self) -> bool:
        return not self.why_coupled


def takes_batch_statistics(node: Node, training: bool | None) -> bool:
    layer = node.operation
    is_batch_norm = type(layer) is layers.BatchNormalization
    return is_batch_norm and bool(node.is_training(training)) and layer.trainable


def effects_of(node: Node, graph: Graph, training: bool, *, thorough: bool = False) -> Effects:
    """Stock layers are known. Anything else is traced, and with `thorough` a second time."""
    own, parts = tuple(node.variables), node.layers
    if reason := _obstacle(node, graph):
        return Effects(own, reason)
    ranks = [len(tensor.shape) for tensor in graph.tensors_of(node.inputs)]
    if _is_batch_norm(node, graph) or is_per_row(node.operation, ranks):
        gathers = any(isinstance(part, layers.Embedding) for part in parts)
        return Effects(own, random=any(map(is_seed, own)), gathers=gathers, is_known=True)
    proofs = shared_proofs()
    if proofs is None:
        return _traced_effects(node, graph, training, lambda trace: thorough)
    call = (layer_of(node), call_of(node, graph, training))

    def needs_second_trace(trace: Trace) -> bool:
        # A layer whose trace equals that of another like it has given the same constants twice.
        twin = proofs.known["twin", call] = (proofs.likeness(node.operation), trace.digest())
        return thorough and ("repeats", twin, call[1]) not in proofs.known

    if ("effects", call, thorough) not in proofs.known:
        found = _traced_effects(node, graph, training, needs_second_trace)
        proofs.known["effects", call, thorough] = found
        if thorough and found.replayable:
            proofs.known["effects", call, False] = found
            proofs.known["repeats", proofs.known["twin", call], call[1]] = True
    return cast(Effects, proofs.known["effects", call, thorough])


def _traced_effects(
    node: Node, graph: Graph, training: bool, needs_second_trace: Callable[[Trace], bool]
) -> Effects:
    own = tuple(node.variables)
    with tf.init_scope():
        try:
            trace, again = _trace_as_built(node, graph, training)
            reason = _why_not_replayable(trace, node.layers)
            if (
                not reason
                and needs_second_trace(trace)
                and trace.constants() != again().constants()
            ):
                reason = "its Python code gives other constants at each call"
        except UntraceableError as error:
            return Effects(own, f"it cannot be traced on its own ({error})")
    variables = tuple({id(variable): variable for variable in (*own, *trace.variables)}.values())
    gathers = any("Gather" in kind for kind in trace.op_types)
    return Effects(variables, reason, trace.is_random, gathers and bool(variables))


def traits_of(
    node: Node,
    graph: Graph,
    training: bool = True,
    axis: int = 0,
    *,
    effects: Effects | None = None,
    length: int | None = None,
) -> Traits:
    """`length` is the real length of the axis, where it is known."""
    traits = Traits(**vars(effects or effects_of(node, graph, training)))
    if reason := _obstacle(node, graph) or _without_rows(node, graph):
        return dataclasses.replace(traits, why_coupled=reason)
    if _is_batch_norm(node, graph):
        live = takes_batch_statistics(node, training)
        first = graph.tensors[node.inputs[0]]
        masked = len(node.inputs) > 1 or keras_api.mask_of(first) is not None
        reason = "it takes the statistics of the batch" if live else ""
        if axis == 0 or live:
            return dataclasses.replace(traits, why_coupled=reason, normalizes=live, masked=masked)
    if axis == 0 and traits.is_known:
        return traits
    with tf.init_scope():
        try:
            found = _proved_once(node, graph, training, axis, length, traits.is_known)
            return dataclasses.replace(traits, **found)
        except UntraceableError as error:
            reason = f"it cannot be traced at other sizes ({error})"
            return dataclasses.replace(traits, why_coupled=reason)


def leaves(value: Any) -> list[Any]:
    """What an attribute holds. `tf.nest` would fail on a dict whose keys have no order."""
    if not isinstance(value, dict | list | tuple):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in leaves(item)]


def _has_sparse_source(graph: Graph) -> bool:
    """Keras 3.13 wrongly marks a tensor times a number as sparse, and all that follows from it."""

    def sparse(value_ids: Any) -> bool:
        return any(tensor.sparse for tensor in graph.tensors_of(value_ids))

    others = (node for node in graph.nodes if type(node.operation).__name__ != "Multiply")
    return sparse(graph.inputs) or any(sparse(n.outputs) and not sparse(n.inputs) for n in others)


def _obstacle(node: Node, graph: Graph) -> str:
    specs = graph.tensors_of((*node.inputs, *node.outputs))
    is_sparse = any(spec.sparse for spec in specs) and _has_sparse_source(graph)
    if is_sparse or any(getattr(spec, "ragged", False) for spec in specs):
        return "it takes or gives a sparse or ragged tensor"
    parts = keras_api.all_layers(node.operation)
    if any(getattr(part, "synchronized", False) and part.trainable for part in parts):
        return "it synchronizes its statistics across replicas, which must happen exactly once"
    return ""


def _without_rows(node: Node, graph: Graph) -> str:
    rows = graph.tensors[graph.inputs[0]].shape[:1]
    firsts = [tensor.shape[:1] for tensor in graph.tensors_of(node.inputs)]
    has_rows = all(first and first in ((None,), rows) for first in firsts)
    return "" if has_rows else "it takes a tensor whose first axis is not the batch"


def _is_batch_norm(node: Node, graph: Graph) -> bool:
    layer = node.operation
    return (
        type(layer) is layers.BatchNormalization
        and "call" not in vars(layer)
        and layer.activity_regularizer is None
        and layer.axis % len(graph.tensors[node.inputs[0]].shape) != 0
    )


def _why_not_replayable(trace: Trace, parts: Sequence[keras.Layer]) -> str:
    if trace.raw_variables:
        return f"it uses the variable '{trace.raw_variables[0].name}' without going through Keras"
    if effects := trace.side_effects:
        if any("Random" in kind or "Truncated" in kind for kind in effects):
            return "it draws from TensorFlow's global random state"
        return f"it has a side effect ({effects[0]})"
    if trace.takes_gradients:  # a block's first run stops every tape
        return "it has a GradientTape of its own"
    if not trace.losses_come_from(parts):
        return "it calls a layer that adds a loss, and that it does not hold as an attribute"
    for part in (part for part in parts if not is_stock(part)):
        for name, value in vars(part).items():
            if any(tf.is_symbolic_tensor(t) and t.graph is trace.graph for t in leaves(value)):
                return f"it leaves a tensor in its attribute '{name}', which others may read"
    return ""


def _proved_once(
    node: Node, graph: Graph, training: bool, axis: int, length: int | None, is_known: bool
) -> dict[str, Any]:
    """In planning, a proof of independence also serves the layers that trace as this one does."""
    if (proofs := shared_proofs()) is None:
        return _proved(node, graph, training, axis, length)
    layer, call = layer_of(node), call_of(node, graph, training)
    twin = (
        proofs.likeness(node.operation) if is_known else proofs.known.get(("twin", (layer, call)))
    )
    for subject in (layer, twin):
        if found := proofs.known.get(("proof", subject, call, axis, length)):
            return cast(dict[str, Any], found)
    found = _proved(node, graph, training, axis, length)
    proofs.known["proof", layer, call, axis, length] = found
    if not found["why_coupled"]:  # a reason names this layer's variables
        for each in (length, None):
            proofs.known["proof", twin or layer, call, axis, each] = found
    return found


def _proved(
    node: Node, graph: Graph, training: bool, axis: int, length: int | None
) -> dict[str, Any]:
    traces: dict[int, Trace] = {}
    # An input of a lower rank is broadcast over the positions: its axis of that number is another.
    given = graph.tensors_of(node.inputs)
    rank = max((len(tensor.shape) for tensor in given), default=0)
    broadcast = {id(tensor) for tensor in given if len(tensor.shape) < rank}

    def trace(size: int) -> Trace:
        def shape_of(tensor: Any) -> list[int]:
            shape = [FREE_SIZE if known is None else known for known in tensor.shape]
            has_axis = len(shape) > axis and id(tensor) not in broadcast
            if axis == 0 or (has_axis and shape[axis] != 1):
                shape[axis] = size
            return [2, *shape[1:]] if axis else shape

        return traces.setdefault(size, _trace(node, graph, training, shape_of))

    proof, first = prove(trace, length), traces[LENGTHS[0]]
    reasons = [value.reason for value in (*proof.results, *proof.auxiliary_losses) if value.reason]
    for result, value in zip(first.results, proof.results, strict=True):
        is_plain = (value.kind, value.axis, value.degree) == ("each", axis, 0)
        if not is_plain or result.shape[axis] != LENGTHS[0]:
            reasons.append("its result is not one entry for each row, at every batch size")
        # A closing softmax is not followed, since its logits stand for it among the results.
        elif axis == result.shape.rank - 1 and any(o.type == "Softmax" for o in result.consumers()):
            reasons.append("Softmax moves data between rows")
    reductions = {value.adds_up_as for value in proof.auxiliary_losses}
    if None in reductions or len(reductions) > 1:
        reasons.append("its auxiliary loss is neither one sum nor one mean over the rows")
    state = [variable for variable in first.written if not is_seed(variable)]
    tallies = bool(state) and not reasons and not proof.why_stateful
    reasons += [proof.why_stateful] if proof.why_stateful else []
    reasons += [f"it updates '{variable.path}'" for variable in state]
    return {
        "why_coupled": next(iter(reasons), ""),
        "tallies": tallies,
        "normalizes": training
        and bool(state)
        and _only_moving_statistics(node, state)
        and traits_of(node, graph, False, axis).independent,
        "auxiliary_loss": "sum" if reductions == {"sum"} else "mean" if reductions else None,
    }


def _only_moving_statistics(node: Node, state: Sequence[keras.Variable]) -> bool:
    parts = keras_api.all_layers(node.operation)
    norms = [part for part in parts if isinstance(part, layers.BatchNormalization)]
    return {id(v) for v in state} <= {id(v) for norm in norms for v in norm.variables}


def _trace_as_built(node: Node, graph: Graph, training: bool) -> tuple[Trace, Callable[[], Trace]]:
    """A trace on the graph's own shapes, and a way to repeat it."""

    def with_free_sizes() -> Trace:
        return _trace(node, graph, training, lambda tensor: tensor.shape)

    def with_known_sizes() -> Trace:
        return _trace(node, graph, training, lambda t: [size or FREE_SIZE for size in t.shape])

    try:
        return with_free_sizes(), with_free_sizes
    except UntraceableError:  # a layer that states its output's shape has never met a free one
        return with_known_sizes(), with_known_sizes


def _trace(node: Node, graph: Graph, training: bool, shape_of: Callable[[Any], Any]) -> Trace:
    def spec(tensor: Any) -> tf.TensorSpec | None:
        return None if tensor is None else tf.TensorSpec(shape_of(tensor), tensor.dtype)

    def call(tensors: list[tf.Tensor], masks: list[tf.Tensor | None]) -> list[tf.Tensor]:
        for tensor, mask in zip(tensors, masks, strict=True):
            keras_api.set_mask(tensor, mask)
        values = dict(zip(value_ids, tensors, strict=True))
        node.run(values, training)
        return Bundle([values[value_id] for value_id in node.outputs]).parts

    value_ids = list(dict.fromkeys(node.inputs))
    given = graph.tensors_of(value_ids)
    with keras_api.cudnn(False, node.operation):  # its kernel shows nothing of what it does
        return Trace(call, list(map(spec, given)), [spec(keras_api.mask_of(t)) for t in given])
