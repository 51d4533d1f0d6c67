"""Rebuild a model with some layers replaced. The rest are shared, and the original is untouched."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import deferred, keras_api, keras_fit
from shrink.ir.assemble import assemble_plainly
from shrink.ir.carry import carry_over, why_not_rebuilt
from shrink.ir.shapes import batch_specs, output_shapes
from shrink.ir.workload import Workload
from shrink.runtime.analysis import stock
from shrink.runtime.analysis.graph import Graph, Node, pack_outputs
from shrink.runtime.analysis.tracing import Trace, UntraceableError
from shrink.runtime.model import copy_of, has_own_step


@dataclass(frozen=True)
class Edit:
    """What runs in place of a layer, at each of its calls."""

    # Called one after another. The first gets the original's arguments.
    layers: Sequence[Any]
    # Layers for the call's n-th tensor argument to go through first.
    before: Mapping[int, Sequence[keras.Layer]] = field(default_factory=dict)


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


def obstacle(workload: Workload) -> str | None:
    """Why the layers of the workload's model cannot be replaced, if they cannot."""
    model = workload.model
    if workload.own_step is not None or has_own_step(model):
        return "the model has its own train_step or the like, which may use its layers directly"
    if not keras_api.is_stock_graph(model):
        return "the model has its own call, which would go on using the old layers"
    nodes = Graph(model).nodes
    if len(nodes) == 1 and isinstance(nodes[0].operation, keras.Model):
        return "the model is subclassed, so its layers cannot be replaced from outside"
    reason = why_not_rebuilt(model)
    return reason and f"the model would have to be rebuilt, and {reason}"


def named_layers(model: keras.Model) -> dict[str, keras.Layer]:
    """Each layer once, by the name of its first call: `dense`, or `base/dense` when nested."""
    first: dict[int, Node] = {}
    for node in Graph(model).nodes:
        if isinstance(node.operation, keras.Layer):
            first.setdefault(id(node.operation), node)
    return {node.name: node.operation for node in first.values()}


def tied_layers(model: keras.Model, workload: Workload | None = None) -> set[int]:
    """The ids of the layers that use a weight which another layer uses too.

    With `workload`, its loss and metrics count as another layer.
    """
    graph = Graph(model)
    uses: dict[int, set[int]] = {0: _scoring_weights(workload) if workload else set()}
    for node in graph.nodes:
        if id(node.operation) not in uses and isinstance(node.operation, keras.Layer):
            used = [weight.value for weight in node.operation.weights]
            if not is_stock(node.operation):
                # A closure reaches another layer's weight without Keras knowing of it.
                traced = trace_call(node, graph)
                used += traced.variables if traced else ()
            uses[id(node.operation)] = set(map(id, used))
    users = Counter(weight for weights in uses.values() for weight in weights)
    return {layer for layer, weights in uses.items() if any(users[w] > 1 for w in weights)}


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


def is_stock(layer: keras.Layer) -> bool:
    """Whether `layer` runs no code of the user's."""
    return all(
        type(inner).__module__.startswith(("keras.", "shrink.runtime."))
        and not isinstance(inner, keras.layers.Lambda)
        for inner in keras_api.all_layers(layer)
    )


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


def remake(layer: keras.Layer, **changes: Any) -> keras.Layer:
    """An unbuilt stock layer like `layer`, which keeps the user's activation and the like."""
    config = layer.get_config()
    for key in config:
        if key.endswith(("activation", "_initializer", "_regularizer", "_constraint")):
            config[key] = getattr(layer, key, config[key])
    return type(layer)(**{**config, **changes})


def with_policy(layer: keras.Layer, policy: str) -> keras.Layer | None:
    """A clone of `layer` over the same memory with another dtype policy. None if it has none.

    The clone is made from its config, as loading would make it, so the policy survives saving.
    """
    try:
        with deferred.deferred_weights():
            if type(layer).__module__.startswith("keras.") and not keras_api.all_layers(layer)[1:]:
                clone = remake(layer, dtype=policy)
            else:
                known = {type(inner).__name__: type(inner) for inner in keras_api.all_layers(layer)}
                with keras.saving.custom_object_scope(known):
                    clone = type(layer).from_config(_set_policy(layer.get_config(), policy))
            if not clone.built and (shapes := layer.get_build_config()):
                clone.build_from_config(shapes)
    except Exception:  # the user's get_config and constructor may raise anything
        return None
    if clone.dtype_policy.name != policy or _outline(clone) != _outline(layer):
        return None
    for ours, theirs in zip(keras_api.all_layers(clone), keras_api.all_layers(layer), strict=True):
        keras_api.set_own_trainable(ours, theirs.trainable)
    stock.decline_cudnn(clone, stock.without_cudnn(layer))
    for ours, theirs in zip(clone.variables, layer.variables, strict=True):
        keras_api.share_storage(ours, theirs)
        ours.trainable = theirs.trainable
        ours.regularizer, ours.constraint = theirs.regularizer, theirs.constraint
    return clone


def _set_policy(config: dict[str, Any], policy: str) -> dict[str, Any]:
    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        if not isinstance(value, dict):
            return value
        is_layer = "dtype" in value and "trainable" in value
        return {k: policy if is_layer and k == "dtype" else visit(v) for k, v in value.items()}

    return {**visit(config), "dtype": policy}


def _outline(layer: keras.Layer) -> list[Any]:
    """What a faithful copy has in common with `layer`. A config may leave settings out."""
    outline: list[Any] = [(tuple(v.shape), v.dtype) for v in layer.variables]
    for inner in keras_api.all_layers(layer):
        settings = {} if is_stock(inner) else vars(inner)
        plain = {
            key: value
            for key, value in settings.items()
            if isinstance(value, int | float | str)
            and key[0] != "_"
            and key not in ("name", "built")
        }
        outline.append((type(inner), plain))
    return outline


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
