"""Whether a model's loss and metrics can be accumulated over micro-batches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import tensorflow as tf

from shrink.internals import hub, keras_api, keras_fit
from shrink.runtime.analysis.coupling import EACH_ROW
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.analysis.sharing import call_of, layer_of, settings_key, shared_proofs
from shrink.runtime.analysis.stock import is_stock
from shrink.runtime.analysis.tracing import (
    FREE_SIZE,
    LENGTHS,
    Proof,
    Trace,
    UntraceableError,
    prove,
)
from shrink.runtime.analysis.traits import Effects
from shrink.runtime.snapshot import Bundle, is_seed

Weighting = Literal["mean", "sum", "masked", "coupled"]

_CROSS_ENTROPIES = {"sparse_categorical_crossentropy", "categorical_crossentropy"}
# These give one value a position, from the last axis alone.
_POSITIONWISE = _CROSS_ENTROPIES | {"categorical_accuracy", "top_k_categorical_accuracy"}
_POSITIONWISE |= {"sparse_categorical_accuracy", "sparse_top_k_categorical_accuracy"}
_POSITIONWISE |= {"binary_accuracy", "binary_crossentropy", "kl_divergence", "cosine_similarity"}
_POSITIONWISE |= {"mean_squared_error", "mean_absolute_error", "categorical_hinge", "poisson"}
# These count, and do not care how the positions are arranged.
_COUNTS = {"IoU", "MeanIoU", "OneHotIoU", "OneHotMeanIoU", "Precision", "Recall", "AUC"}
_COUNTS |= {"TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives"}


@dataclass(frozen=True)
class Objective:
    """What `analyze_loss` proved about a loss and its metrics. An empty reason means none."""

    # How the micro-batches' losses add up. "masked" is a mean over the positions a mask keeps.
    weighting: Weighting = "mean"
    metrics_add_up: bool = True
    # A lone cross-entropy and metrics that do not care whether a position is a row or a time step.
    positionwise: bool = False
    variables: tuple[keras.Variable, ...] = ()  # that the layers and the loss use
    written: tuple[keras.Variable, ...] = ()  # those of them that are assigned to
    # The weights whose gradients are IndexedSlices, by id, and whether all rows share the slices.
    # Keras's optimizers square each slice on its own, so they must be those of the whole batch.
    sparse: Mapping[int, bool] = field(default_factory=dict)
    obstacle: str = ""  # why only Keras's own step gives the right result
    why_batch_whole: str = ""  # why its sparse gradients cannot be taken in micro-batches
    why_outputs_whole: str = ""  # why the loss or a metric needs the whole batch's outputs
    scored: bool = True  # false in `predict`, which has no loss


def analyze_loss(
    model: keras.Model,
    graph: Graph,
    batch: Any,
    training: bool,
    effects: Sequence[Effects] = (),
    *,
    rows: int | None = None,
    scored: bool = True,
) -> Objective:
    """Trace the model on `(inputs, targets, weights)`. This also builds its metrics.

    `effects` are those of its nodes, and `rows` the real batch size.
    """
    if reason := _bypassed(model, graph):
        return Objective(obstacle=reason)
    loss = keras_fit.compiled_loss(model) if scored else None
    metrics = keras_fit.compiled_metrics(model)
    gathered = {id(v) for each in effects if each.gathers for v in each.variables}
    by_custom_code = {id(v) for each in effects if not each.is_known for v in each.variables}
    run = functools.partial(_run_once, model, graph, loss, training, frozenset(gathered))
    try:
        found = run(_specs(batch))
        whole, given = found.trace, _Given(graph, found.outputs, batch[1:], rows)
        if reason := _obstacle(graph, whole, loss, given):
            return Objective(obstacle=reason)
        variables, written = tuple(whole.variables), tuple(whole.written)
        if not scored:
            return Objective(variables=variables, written=written, scored=False)
        weighting, why_coupled = _weighting(model, given, found.has_auxiliary)
        why_metrics = "" if metrics is None else _why_not_additive(metrics, given)
    except UntraceableError as error:
        return Objective(obstacle=f"its loss or metrics cannot be traced on their own ({error})")
    sparse, why_batch_whole = dict.fromkeys(found.slices, False), ""
    if not (by_custom_code | found.used_by_loss).isdisjoint(sparse):
        sparse, why_batch_whole = _shared_slices(found, batch, run)
    return Objective(
        weighting,
        not why_metrics,
        not (why_coupled or why_metrics) and _is_positionwise(model, graph),
        variables,
        written,
        sparse,
        why_batch_whole=why_batch_whole,
        why_outputs_whole=why_coupled or why_metrics,
    )


@dataclass(frozen=True)
class _TracedLoss:
    """What one trace of the model and its loss shows."""

    trace: Trace
    outputs: Bundle
    has_auxiliary: bool
    slices: Mapping[int, int | None]  # the number in each sparse gradient, by the weight's id
    used_by_loss: frozenset[int]  # the ids of variables


def _run_once(
    model: keras.Model,
    graph: Graph,
    loss: Any,
    training: bool,
    gathered: frozenset[int],
    specs: Any,
) -> _TracedLoss:
    """Planning compiles the same layers with the same loss anew for each schedule."""
    if (proofs := shared_proofs()) is None:
        return _run(model, graph, loss, training, gathered, specs)
    layers = tuple((layer_of(n), call_of(n, graph, training), n.inputs) for n in graph.nodes)
    scoring = None if loss is None else settings_key(model.loss)
    weights = tuple(map(id, model.trainable_weights))
    key = ("run", layers, graph.outputs, scoring, weights, gathered, repr(specs))
    if (found := proofs.known.get(key)) is None:
        found = _run(model, graph, loss, training, gathered, specs)
        # A loss's variables belong to one `compile`, and a layer forgets the losses that it added.
        if not (found.used_by_loss or found.trace.auxiliary_losses):
            proofs.known[key] = found
    return found


def _run(
    model: keras.Model,
    graph: Graph,
    loss: Any,
    training: bool,
    gathered: frozenset[int],
    specs: Any,
) -> _TracedLoss:
    found: dict[str, Any] = {}

    def forward(inputs: Any, targets: Any, weights: Any) -> list[Any]:
        values, scope = dict(zip(graph.inputs, inputs, strict=True)), keras_api.stateless_scope()
        trainable = {id(w): keras_api.current_value(w) for w in model.trainable_weights}
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(trainable)
            for node in graph.nodes:
                node.run(values, training)
            outputs = [values[value_id] for value_id in graph.outputs]
            auxiliary_losses = list(scope.losses)
            scope.used.clear()
            results = [] if loss is None else [loss(targets, graph.pack_outputs(outputs), weights)]
        looked_up = gathered | scope.used if training else ()
        sources = {key: value for key, value in trainable.items() if key in looked_up}
        gradients = tape.gradient([*results, *auxiliary_losses], sources) if sources else {}
        found.update(
            outputs=Bundle(outputs),
            has_auxiliary=bool(auxiliary_losses),
            slices={k: g.values.shape[0] for k, g in gradients.items() if hasattr(g, "indices")},
            used_by_loss=frozenset(scope.used),
        )
        return results

    trace = Trace(forward, *specs)
    return _TracedLoss(trace, **found)


def kept_share(loss: keras.losses.Loss, targets: Any, outputs: tf.Tensor) -> tf.Tensor:
    """The share of positions that the output's mask and the loss's own (`ignore_class`) keep."""
    kept = [tf.cast(mask, keras.config.floatx()) for mask in _unreduced(loss, targets, outputs)[1:]]
    return tf.reduce_mean(kept[0] * kept[-1]) if kept else tf.ones((), keras.config.floatx())


def _unreduced(loss: keras.losses.Loss, targets: Any, outputs: Any) -> list[tf.Tensor]:
    """The loss at each position, and then the masks that apply to it."""
    (target,), (output,) = map(keras.tree.flatten, (targets, outputs))
    values = loss.call(*(keras.ops.convert_to_tensor(t, loss.dtype) for t in (target, output)))
    masks = map(keras_api.mask_of, (output, values))
    return [values, *(mask for mask in masks if mask is not None)]


@dataclass(frozen=True)
class _Given:
    """What a loss or a metric is called on."""

    graph: Graph
    outputs: Bundle
    targets_and_weights: Any
    rows: int | None

    def trace(self, function: Callable[[Any, Any, Any], Any], rows: int | None = None) -> Trace:
        def call(parts: list[tf.Tensor], targets: Any, weights: Any) -> Any:
            return function(targets, self.graph.pack_outputs(self.outputs.rebuild(parts)), weights)

        return Trace(call, *_specs((self.outputs.parts, *self.targets_and_weights), rows))

    def prove(self, function: Callable[[Any, Any, Any], Any]) -> Proof:
        return prove(lambda rows: self.trace(function, rows), self.rows)


def _bypassed(model: keras.Model, graph: Graph) -> str:
    """What of the model a step would skip if it only ran the graph's nodes."""
    if type(model).losses is not keras.Model.losses:
        return "it has a `losses` property of its own"
    if graph.nodes and graph.nodes[0].operation is model:
        return ""
    if hub.has_own_dunder_call(model):
        return "it has a `__call__` of its own"
    return "" if model.activity_regularizer is None else "it has an activity regularizer as a whole"


def _obstacle(graph: Graph, whole: Trace, loss: Any, given: _Given) -> str:
    own = {id(keras_api.storage_of(variable)): variable.path for variable in whole.variables}
    if reached := [own[id(raw)] for raw in whole.raw_variables if id(raw) in own]:
        return f"it uses '{reached[0]}' without going through Keras"
    parts = [layer for node in graph.nodes for layer in keras_api.all_layers(node.operation)]
    if not whole.losses_come_from(parts):
        return "a layer outside its graph adds a loss"
    if any(result.shape.rank != 0 for result in whole.results):
        return "its loss is not reduced to one number"
    if loss is not None and given.trace(lambda *given: [loss(*given)]).auxiliary_losses:
        return "its loss calls a layer that adds a loss"
    return ""


def _shared_slices(
    whole: _TracedLoss, batch: Any, run: Callable[[Any], _TracedLoss]
) -> tuple[dict[int, bool], str]:
    """Tell the slices of each row from those of all, by how their number grows."""
    sparse, rows = dict.fromkeys(whole.slices, False), tf.nest.flatten(_specs(batch[0]))
    size = next(spec.shape[0] for spec in rows if spec is not None)
    # The trace of the whole batch serves as one of the two, if no size in it is free.
    is_second = size not in (None, 1, LENGTHS[0]) and _specs(batch, size) == _specs(batch)
    lengths = (LENGTHS[0], size) if is_second else LENGTHS
    try:
        runs = (
            run(_specs(batch, lengths[0])),
            whole if is_second else run(_specs(batch, lengths[1])),
        )
    except UntraceableError as error:
        return sparse, f"it cannot be traced at other sizes ({error})"
    shared = {}
    for key in sparse:
        few, many = (each.slices.get(key) for each in runs)
        if not (few and many) or not (few == many or few * lengths[1] == many * lengths[0]):
            return sparse, "it looks up one table both for each row and for all rows"
        shared[key] = few == many
    return shared, ""


def _weighting(model: keras.Model, given: _Given, has_auxiliary: bool) -> tuple[Weighting, str]:
    compiled = keras_fit.compiled_loss(model)
    if compiled is None:
        return "mean", ""
    try:
        proof = given.prove(lambda *given: [compiled(*given)])
        (whole,), (loss, *others) = proof.results, keras_fit.resolved_losses(model)
        is_lone = not others and len(given.graph.outputs) == 1
        if proof.why_stateful:
            return "coupled", f"the loss needs all rows at once: {proof.why_stateful}"
        if whole.adds_up_as == "mean":
            return "mean", ""
        if whole.adds_up_as == "sum" and is_lone:
            return "sum", ""
        if is_lone and not has_auxiliary and _is_masked_mean(loss, given):
            return "masked", ""
    except UntraceableError as error:
        return "coupled", f"the loss cannot be traced at other sizes ({error})"
    return "coupled", f"the loss needs all rows at once: {whole.reason or 'it is not their mean'}"


def _is_masked_mean(loss: keras.losses.Loss, given: _Given) -> bool:
    plain_mean = loss.reduction in ("mean", "sum_over_batch_size")
    if not plain_mean or type(loss).__call__ is not keras.losses.Loss.__call__:
        return False

    def unreduced(targets: Any, outputs: Any, _: Any) -> list[tf.Tensor]:
        return _unreduced(loss, targets, outputs)

    trace = given.trace(unreduced)
    if len(trace.results) == 1 or trace.is_random or trace.written:
        return False
    return all(value == EACH_ROW for value in given.prove(unreduced).results)


def _why_not_additive(metrics: keras.Metric, given: _Given) -> str:
    def update(targets: Any, outputs: Any, weights: Any) -> list[Any]:
        metrics.update_state(targets, outputs, weights)
        return []

    trace = given.trace(update)
    own = {id(variable) for metric in metrics.metrics for variable in metric.variables}
    others = [v.path for v in trace.variables if id(v) not in own and not is_seed(v)]
    if read := [*others, *(variable.name for variable in trace.raw_variables)]:
        return f"a metric reads '{read[0]}', and so comes after the update"
    try:
        reason = given.prove(update).why_stateful
    except UntraceableError as error:
        return f"a metric cannot be traced at other sizes ({error})"
    return reason and f"a metric needs all rows at once: {reason}"


def _is_positionwise(model: keras.Model, graph: Graph) -> bool:
    if keras_fit.compiled_loss(model) is None or len(graph.outputs) != 1:
        return False
    (loss, *others) = keras_fit.resolved_losses(model)
    if others or not is_stock(loss) or not _wraps(loss, _CROSS_ENTROPIES):
        return False
    metrics = getattr(keras_fit.compiled_metrics(model), "metrics", [])
    has_positions = len(graph.tensors[graph.outputs[0]].shape) > 2
    return not has_positions or all(map(_is_positionwise_metric, metrics))


def _is_positionwise_metric(metric: keras.Metric) -> bool:
    if not is_stock(metric):
        return False
    if type(metric).__name__ in _COUNTS:
        return getattr(metric, "axis", -1) == -1
    return isinstance(metric, keras.metrics.MeanMetricWrapper) and _wraps(metric, _POSITIONWISE)


def _wraps(wrapper: Any, names: set[str]) -> bool:
    function, settings = keras_fit.wrapped_function(wrapper)
    is_named = is_stock(function) and getattr(function, "__name__", "") in names
    return is_named and settings.get("axis", -1) == -1


def _specs(tensors: Any, rows: int | None = None) -> Any:
    def spec(tensor: Any) -> tf.TensorSpec | None:
        if tensor is None:
            return None
        shape = tensor.shape.as_list()
        if rows:
            shape = [rows, *(FREE_SIZE if size is None else size for size in shape[1:])]
        return tf.TensorSpec(shape, tensor.dtype)

    return tf.nest.map_structure(spec, tensors)
