"""Rebuild a model with some layers replaced. The rest are shared, and the original is untouched."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, keras_fit
from shrink.ir import reach
from shrink.ir.assemble import assemble_plainly
from shrink.ir.carry import carry_over, is_sealed, why_not_rebuilt
from shrink.ir.reach import projections_in
from shrink.ir.shapes import batch_specs, output_shapes
from shrink.ir.workload import Workload
from shrink.runtime.analysis import stock
from shrink.runtime.analysis.graph import Graph, Node, pack_outputs
from shrink.runtime.analysis.tracing import Trace, UntraceableError
from shrink.runtime.clones import is_stock, users_functions
from shrink.runtime.model import copy_of, has_own_step, without_plan
from shrink.runtime.substitution import Mark, Refit, Substitution, mark_of, marked
from shrink.runtime.wrappers import LayerChain, call_through, unwrapped


@dataclass(frozen=True)
class Edit:
    """What runs in place of a layer, at each of its calls."""

    # Called one after another. The first gets the original's arguments.
    layers: Sequence[Any]
    # Layers for the call's n-th tensor argument to go through first.
    before: Mapping[int, Sequence[keras.Layer]] = field(default_factory=dict)
    is_clone: bool = False  # it is the original, with another dtype policy
    # Inside a block: the shapes of its inputs, where other edits change them.
    shapes: Sequence[tuple[int | None, ...]] = ()

    @property
    def flat_before(self) -> list[tuple[int, keras.Layer]]:
        return [(position, layer) for position, layers in self.before.items() for layer in layers]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_through(self.flat_before, self.layers, *args, **kwargs)


def rebuild(model: keras.Model, edits: Mapping[int, Edit]) -> keras.Model:
    """A new uncompiled model, with each edit in place of the layer whose `id` is its key."""
    inputs = [_input_like(model, tensor, tensor, tensor) for tensor in model.inputs]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the original gave them
        rebuilt = _Rebuilder(edits).build(model, inputs)
    carry_over(model, rebuilt)
    return rebuilt


def with_input(model: keras.Sequential, tensor: keras.KerasTensor) -> keras.Sequential:
    """A copy of a Sequential that has no Input, with one."""
    clone = copy_of(model)
    layers = [clone.pop(rebuild=False) for _ in model.layers][::-1]
    for layer in (tensor, *layers):
        clone.add(layer, rebuild=layer is layers[-1])
    return clone


class _Rebuilder:
    def __init__(self, edits: Mapping[int, Edit]) -> None:
        self.edits = edits
        self.nested: dict[int, keras.Model] = {}

    def build(self, model: keras.Model, inputs: list[keras.KerasTensor]) -> keras.Model:
        graph: Any = keras_api.functional(model)
        tensors = dict(zip(map(id, graph.inputs), inputs, strict=True))
        called: list[Any] = []

        def through(layers: Sequence[Any], value: Any) -> Any:
            for layer in layers:
                called.append(layer)
                value = layer(value)
            return value

        for operation, args, kwargs, results in _calls(model):
            edit = self.edits.get(id(operation), Edit([operation]))
            flat = keras.tree.flatten((args, kwargs))
            places = [i for i, item in enumerate(flat) if isinstance(item, keras.KerasTensor)]
            old = [flat[place] for place in places]
            for position, place in enumerate(places):
                flat[place] = through(edit.before.get(position, ()), tensors[id(flat[place])])
            args, kwargs = keras.tree.pack_sequence_as((args, kwargs), flat)
            first = self.open(edit.layers[0], old, [flat[place] for place in places])
            called.append(first)
            made = through(edit.layers[1:], first(*args, **kwargs))
            tensors.update(zip(map(id, results), keras.tree.flatten(made), strict=True))

        if isinstance(model, keras.Sequential):
            result = keras.Sequential([*inputs, *called], name=model.name)
        else:
            ends = keras.tree.map_structure(lambda t: tensors[id(t)], (graph.input, graph.output))
            result = keras.Model(*ends, name=model.name)
        keras_api.set_own_trainable(result, model.trainable)
        result.activity_regularizer = model.activity_regularizer
        return result

    def open(self, layer: Any, old: list[Any], new: list[Any]) -> Any:
        """A nested model is rebuilt if its layers or its inputs change, and else shared."""
        if not keras_api.is_stock_graph(layer):
            return layer
        if id(layer) not in self.nested:
            same = [(t.shape, t.dtype) for t in old] == [(t.shape, t.dtype) for t in new]
            if same and not any(id(inner) in self.edits for inner in _operations(layer)):
                return layer
            if same:
                old = new = layer.inputs
            triples = zip(layer.inputs, old, new, strict=False)
            inputs = [_input_like(layer, *triple) for triple in triples]
            self.nested[id(layer)] = self.build(layer, inputs)
        return self.nested[id(layer)]


def _calls(model: keras.Model) -> Iterable[tuple[Any, Any, Any, Any]]:
    calls = keras_api.layer_calls(model)
    if not isinstance(model, keras.Sequential):
        return calls
    # Older Keras puts the making of masks in the graph. A Sequential makes them again by itself.
    listed = set(map(id, model.layers))
    return [(layer, args, {}, results) for layer, args, _, results in calls if id(layer) in listed]


def _operations(model: keras.Model) -> Iterable[Any]:
    for operation, *_ in keras_api.layer_calls(model):
        yield operation
        if keras_api.is_stock_graph(operation):
            yield from _operations(operation)


def _input_like(model: keras.Model, tensor: Any, old: Any, new: Any) -> keras.KerasTensor:
    """A copy of the input `tensor`, changed as what feeds it changes from `old` to `new`."""
    graph: Any = keras_api.functional(model)
    layers = (layer for layer in graph.layers if isinstance(layer, keras.layers.InputLayer))
    config = next(layer for layer in layers if layer.output is tensor).get_config()
    if old.shape != new.shape:
        sizes = zip(tensor.shape, old.shape, new.shape, strict=True)
        config["batch_shape"] = tuple(own and (own if a == b else b) for own, a, b in sizes)
    if old.dtype == tensor.dtype:
        config["dtype"] = new.dtype
    return keras.layers.InputLayer.from_config(config).output


def rewritten(
    workload: Workload, edits: Mapping[int, Edit], refits: Mapping[keras.Layer, Refit] | None = None
) -> Workload:
    """As `rebuild`, also for the layers inside blocks, and with `refits` of the blocks."""
    model, substitution = workload.model, Substitution(inner_layers(workload, edits), refits)
    if is_sealed(model):
        model = copy_of(substitution(without_plan(model)))
    else:
        blocks = [each for each in reach.outer_layers(model) if substitution(each) is not each]
        model = rebuild(model, {id(b): Edit([substitution(b)]) for b in blocks} | dict(edits))
    own_step = None if workload.own_step is None else _called(workload, model)
    return dataclasses.replace(workload, model=model, own_step=own_step)


def _called(workload: Workload, model: keras.Model) -> keras.Model:
    """The model whose `call` a graph like the workload's runs."""
    return model.layers[-1] if workload.wraps_call else model


def inner_layers(workload: Workload, edits: Mapping[int, Edit]) -> dict[keras.Layer, keras.Layer]:
    """For each edited layer inside a block, the one built layer that takes its place."""
    graph, outer = reach.graph_of(workload), reach.free_operations(workload.model)
    theirs, found = set(keras_api.all_layers(workload.model)), {}
    calls = [(n, old) for n in graph.nodes for old in (n.operation, *projections_in(n.operation))]
    for node, old in calls:
        edit = edits.get(id(old))
        if edit is None or id(old) in outer or old in found:
            continue
        new, mark = edit.layers[0], mark_of(old)
        if edit.is_clone:
            marked(unwrapped(new), mark._replace(policy=True))
        else:
            if not all(layer.built for layer in (*edit.layers, *chain(*edit.before.values()))):
                _build(edit, node, graph)
            # A mark must not land on a layer of the given model, which may have moved here.
            if len(edit.layers) > 1 or edit.flat_before or new in theirs:
                new = LayerChain.replacing(old, edit.layers, edit.flat_before)
            inherited = _inherited(old, edit.layers)
            marked(new, Mark(mark.replacements + 1, mark.policy, inherited=inherited))
        found[old] = new
    return found


def _build(edit: Edit, node: Node, graph: Graph) -> None:
    old = graph.tensors_of(node.inputs)
    shapes = edit.shapes or [(None, *tensor.shape[1:]) for tensor in old]
    new = [keras.KerasTensor(shape, t.dtype) for shape, t in zip(shapes, old, strict=True)]
    args, kwargs = node.bind(dict(zip(node.inputs, new, strict=True)))
    edit(*args, **kwargs)


def _inherited(old: keras.Layer, layers: Sequence[keras.Layer]) -> tuple[str, ...]:
    """The functions that `layers` have from the layer that the block itself builds."""
    mark = mark_of(old)
    return tuple(
        key
        for key, function in users_functions(old).items()
        if key in mark.inherited or not mark.replacements
        if all(users_functions(layer).get(key, function) is function for layer in layers)
    )


def obstacle(workload: Workload) -> str | None:
    """Why the layers of the workload's model cannot be replaced, if they cannot."""
    model = workload.model
    has_step = workload.own_step is not None or has_own_step(model)
    if has_step and workload.own_step is not _called(workload, model):
        return "the model has its own train_step, and no `call` whose outputs could be compared"
    if not keras_api.is_stock_graph(model):
        return "the model has its own call, which would go on using the old layers"
    nodes = reach.graph_of(workload).nodes
    if len(nodes) == 1 and isinstance(nodes[0].operation, keras.Model):
        return "the model is subclassed, and no layer could be reached in its call"
    reason = None if is_sealed(model) else why_not_rebuilt(model)
    return reason and f"the model would have to be rebuilt, and {reason}"


def tied_layers(workload: Workload, *, with_loss: bool = True) -> set[int]:
    """The ids of the layers that share a weight with another layer, or with a block's own code.

    `with_loss`, the loss and the metrics count as another layer.
    """
    graphs = [reach.graph_for(workload, reach.batch_shapes(workload), m) for m in (True, False)]
    uses: dict[int, set[int]] = {0: _scoring_weights(workload) if with_loss else set()}
    for graph, node in ((each, node) for each in graphs for node in each.nodes):
        if not isinstance(node.operation, keras.Layer):
            uses[0].update(id(variable.value) for variable in node.variables)
        elif id(node.operation) not in uses:
            used = [weight.value for weight in node.operation.weights]
            if not is_stock(node.operation):
                # A closure reaches another layer's weight without Keras knowing of it.
                traced = trace_call(node, graph)
                used += traced.variables if traced else ()
            uses[id(node.operation)] = set(map(id, used))
    users = Counter(weight for weights in uses.values() for weight in weights)
    tied = {layer for layer, weights in uses.items() if any(users[w] > 1 for w in weights)}
    return tied | reach.held_twice(workload)


def _scoring_weights(workload: Workload) -> set[int]:
    """The variables that the loss and the metrics read. All of the model's, if that is unknown."""
    arguments = workload.compile_arguments
    given = keras.tree.flatten([arguments.get(n) for n in ("loss", "metrics", "weighted_metrics")])
    functions = [each for each in given if callable(each)]
    functions += [keras_fit.wrapped_function(each)[0] for each in functions]
    if all(each is None or stock.is_stock(each) for each in functions):
        return set()
    model = assemble_plainly(dataclasses.replace(workload, own_step=None))
    _, y, weights = keras.utils.unpack_x_y_sample_weight(batch_specs(workload))
    shapes = zip(output_shapes(workload.model, workload.input_shapes), model.outputs, strict=True)
    outputs = [tf.TensorSpec((workload.batch_size, *shape), t.dtype) for shape, t in shapes]

    def score(*given: Any) -> list[Any]:
        if (metrics := keras_fit.compiled_metrics(model)) is not None:
            metrics.update_state(*given)
        return [] if model.loss is None else [keras_fit.compiled_loss(model)(*given)]

    try:
        trace = Trace(score, y, pack_outputs(model, outputs), weights)
    except UntraceableError:
        return {id(weight.value) for weight in model.weights}
    return {*(id(variable.value) for variable in trace.variables), *map(id, trace.raw_variables)}


def trace_call(node: Node, graph: Graph, layer: Any = None) -> Any:
    """The call of `node`, or of `layer` in its place, as a concrete function. None if it fails.

    Its outputs are the auxiliary losses that the call adds.
    """

    def call(*inputs: tf.Tensor) -> Any:
        args, kwargs = node.bind(dict(zip(node.inputs, inputs, strict=True)))
        with keras.StatelessScope(collect_losses=True) as scope:
            (layer or node.operation)(*args, **{**kwargs, "training": True})
        return scope.losses

    specs = [tf.TensorSpec(t.shape, t.dtype) for t in graph.tensors_of(node.inputs)]
    try:
        return tf.function(call).get_concrete_function(*specs)
    except Exception:  # the user's code may raise anything
        return None


def name_maker(model: keras.Model) -> Callable[[str], str]:
    """A function that extends a name until no layer has it yet."""
    taken = {layer.name for layer in (*keras_api.all_layers(model), *_operations(model))}

    def make(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    return make


def own_weights(model: keras.Model, original: keras.Model) -> list[keras.Variable]:
    """The weights of `model` whose memory `original` does not use."""
    shared = {id(weight.value) for weight in original.weights}
    return [weight for weight in model.weights if id(weight.value) not in shared]


def release(model: keras.Model, original: keras.Model) -> None:
    """Free the weights of a rewrite of `original` that will not be used again.

    Dropping it is not enough: Keras keeps every call of a shared layer, and all that it leads to.
    """
    for weight in own_weights(model, original):
        tf.raw_ops.AssignVariableOp(resource=weight.handle, value=tf.zeros([0], weight.dtype))
