"""A model as a flat list of layer calls, with nested models opened up."""

import contextlib
import contextvars
import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api
from shrink.runtime.analysis import masks
from shrink.runtime.analysis.tracing import Trace

_bypassed = contextvars.ContextVar[Any]("bypassed", default=None)


def is_bypassed(layer: Any) -> bool:
    """Whether the call of `layer` in progress is a node's, which must not follow a plan."""
    return _bypassed.get() is layer


@functools.cache
def _modes_seen() -> tuple[bool, bool]:
    """Whether a `training=` given in a graph holds for that call, and for the calls after it.

    Keras versions differ on both, and a rewrite must do what the original does.
    """
    seen = []

    class Witness(keras.Layer):
        def call(self, inputs: Any, training: bool | None = None) -> Any:
            seen.append(not training)
            return inputs

    def observe() -> None:
        inputs = keras.Input((1,), name="inputs")
        outputs = Witness(name="after")(Witness(name="fixed")(inputs, training=False))
        keras.Model(inputs, outputs, name="probe")(keras.ops.zeros((1, 1)), training=True)

    # Keras keeps its call context per thread, so this leaves a call in progress alone.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(observe).result()
    return seen[-2], seen[-1]


@dataclass(frozen=True)
class ValueRef:
    """A tensor among a call's arguments, by its value id."""

    index: int


@dataclass(frozen=True, eq=False)
class Node:
    """One call of a layer or a Keras operation. `inputs` and `outputs` are value ids."""

    name: str
    operation: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    fixed_training: bool | None  # set where the graph, and not the caller, decides the mode
    takes_training: bool = True
    # Keras 3.13 adds it to a Sequential to make a mask, under a new name at each loading.
    is_implied: bool = False
    # For a call that was traced: what the calls around it handed down, such as `training`.
    context: Mapping[str, Any] | None = None
    bypasses_plan: bool = False
    autocast: str | None = None  # the `keras_api.autocast_dtype` of the calls around it

    @property
    def variables(self) -> list[keras.Variable]:
        """Weights, random states and metrics' totals."""
        if not isinstance(self.operation, keras.Layer):
            return list(getattr(self.operation, "variables", ()))
        return [*self.operation.variables, *self.operation.metrics_variables]

    @property
    def layers(self) -> list[keras.Layer]:
        """Those that it calls, or in whose name it adds a loss."""
        return [*keras_api.all_layers(self.operation), *getattr(self.operation, "loss_layers", ())]

    def is_training(self, training: bool | None) -> bool | None:
        if self.context is not None:
            return self.fixed_training
        if not self.takes_training:
            return None
        if self.fixed_training is None or (training is not None and not _modes_seen()[0]):
            return training
        return self.fixed_training

    def bind(self, values: Mapping[int, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's arguments and keywords, with tensors from `values`."""
        args, kwargs = keras.tree.map_structure(
            lambda item: values[item.index] if isinstance(item, ValueRef) else item, self.arguments
        )
        return args, kwargs

    def run(
        self,
        values: MutableMapping[int, Any],
        training: bool | None,
        through: Callable[..., Any] = operator.call,
    ) -> None:
        """Make the call on tensors from `values`, and add its results to them."""
        args, kwargs = self.bind(values)
        mode = self.is_training(training)
        if isinstance(self.operation, keras.Layer) and mode is not None and self.context is None:
            kwargs = {**kwargs, "training": mode}
        with self._surroundings():
            results = keras.tree.flatten(through(self.operation, *args, **kwargs))
        if len(results) > len(self.outputs):
            results = [result for result in results if result is not None]
        values.update(zip(self.outputs, results, strict=False))

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.context is not None:
                stack.enter_context(keras_api.inside_a_call(**self.context))
            if self.autocast is not None:
                stack.enter_context(keras_api.AutocastScope(self.autocast or None))
            if self.bypasses_plan:
                stack.callback(_bypassed.reset, _bypassed.set(self.operation))
            yield


class Graph:
    """The calls of a Functional or Sequential model, in the order in which Keras makes them.

    Each tensor has a value id: its index in `tensors`. `inputs` and `outputs` are the model's.
    With the `planned` names of its nodes, nested models are opened as they were for that plan.
    """

    def __init__(self, model: keras.Model, planned: Sequence[str] = ()) -> None:
        self._planned = planned
        self.sequentials: set[str] = set()  # the prefixes of their nodes' names
        self.nodes: list[Node] = []
        self.tensors: list[keras.KerasTensor] = []  # for shapes and dtypes
        self._calls: Counter[str] = Counter()
        self._lasting_mode: bool | None = None
        self._opened: list[tuple[keras.Model, Any]] = []
        self._read(model)

    def _read(self, model: keras.Model) -> None:
        self.inputs = tuple(self._number(tensor) for tensor in model.inputs)
        self.outputs = self._open(model, self.inputs, "", None, None)

    def is_current(self) -> bool:
        """False once a Sequential in it has gained or lost a layer."""
        return all(keras_api.functional(model) is graph for model, graph in self._opened)

    def flatten_inputs(self, x: Any) -> list[Any]:
        return keras_api.standardize_inputs(self._opened[0][1], x)

    def pack_outputs(self, outputs: Sequence[Any]) -> Any:
        return pack_outputs(self._opened[0][1], outputs)

    def tensors_of(self, value_ids: Iterable[int]) -> list[keras.KerasTensor]:
        return [self.tensors[value_id] for value_id in value_ids]

    def boundary(self, start: int, stop: int) -> tuple[list[int], list[int]]:
        """The live-in and the live-out values of `nodes[start:stop]`."""
        nodes = self.nodes[start:stop]
        made = dict.fromkeys(value_id for node in nodes for value_id in node.outputs)
        read = dict.fromkeys(value_id for node in nodes for value_id in node.inputs)
        needed = set(self.outputs).union(*(node.inputs for node in self.nodes[stop:]))
        live_in = [value_id for value_id in read if value_id not in made]
        return live_in, [value_id for value_id in made if value_id in needed]

    def _number(self, tensor: keras.KerasTensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _open(
        self,
        model: keras.Model,
        inputs: tuple[int, ...],
        prefix: str,
        training: bool | None,
        autocast: str | None,
    ) -> tuple[int, ...]:
        if autocast is not None or model.compute_dtype != model.variable_dtype:
            autocast = model.compute_dtype
        self._opened.append((model, keras_api.functional(model)))
        listed = set(map(id, model.layers))
        if isinstance(model, keras.Sequential):
            self.sequentials.add(prefix)
        value_ids = dict(zip(map(id, model.inputs), inputs, strict=True))

        def to_ref(item: Any) -> Any:
            return ValueRef(value_ids[id(item)]) if isinstance(item, keras.KerasTensor) else item

        for operation, args, kwargs, results in keras_api.layer_calls(model):
            fixed = kwargs.get("training") if isinstance(operation, keras.Layer) else None
            if fixed is not None and _modes_seen()[1]:
                self._lasting_mode = fixed
            fixed = next((m for m in (fixed, self._lasting_mode, training) if m is not None), None)
            arguments = keras.tree.map_structure(to_ref, (args, kwargs))
            used, given = value_ids_in(arguments), value_ids_in(arguments[0])
            name = prefix + operation.name
            self._calls[name] += 1
            if self._calls[name] > 1:
                name += f"#{self._calls[name]}"
            can_open = self._can_open(operation, arguments, given) and name not in self._planned
            if can_open and given != used and not self._planned:  # it is passed a mask
                can_open = masks.is_redundant(model, operation, args, kwargs["mask"])
            if can_open:
                made = self._open(operation, given, name + "/", fixed, autocast)
            else:
                made = tuple(self._number(tensor) for tensor in results)
                implied = prefix in self.sequentials and id(operation) not in listed
                call = (name, operation, arguments, used, made, fixed)
                self.nodes.append(Node(*call, is_implied=implied, autocast=autocast))
            value_ids.update(zip(map(id, results), made, strict=True))
        return tuple(value_ids[id(tensor)] for tensor in model.outputs)

    def _can_open(self, operation: Any, arguments: Any, used: tuple[int, ...]) -> bool:
        """Whether calling the nested model is the same as making its calls, masks aside."""
        if not keras_api.is_stock_graph(operation) or operation.activity_regularizer is not None:
            return False
        if type(operation).__call__ is not keras.Model.__call__:
            return False
        args, kwargs = arguments
        extras = [value for key, value in kwargs.items() if key not in ("training", "mask")]
        if len(args) != 1 or any(value is not None for value in keras.tree.flatten(extras)):
            return False
        if not all(
            m is None or isinstance(m, ValueRef) for m in keras.tree.flatten(kwargs.get("mask"))
        ):
            return False
        graph: Any = keras_api.functional(operation)
        if isinstance(args[0], dict) != isinstance(graph.input, dict):
            return False
        ours = [(tensor.dtype, tensor.ndim) for tensor in self.tensors_of(used)]
        return ours == [(tensor.dtype, tensor.ndim) for tensor in operation.inputs]


class CallGraph(Graph):
    """One call of a layer or a model, as one node, for tensors like those in `arguments`.

    It is made in a mode, or else in the `context` of a real call. The layer has this `path` in the
    model. Raises `UntraceableError` if it does not take such tensors.
    """

    def __init__(
        self,
        layer: keras.Layer,
        arguments: Any,
        training: bool | None = None,
        *,
        context: Mapping[str, Any] | None = None,
        path: str = "",
    ) -> None:
        self.path, self.tensors, self._opened = path, [], []
        given = [item for item in keras.tree.flatten(arguments) if _is_dense(item)]
        arguments = keras.tree.map_structure(self._reference, arguments)
        self.inputs = value_ids_in(arguments)
        mode = None if context is None else arguments[1].get("training", context.get("training"))
        node = Node(path or layer.name, layer, arguments, self.inputs, (), mode)
        node = dataclasses.replace(
            node,
            takes_training=keras_api.takes_training(layer),
            context=context,
            bypasses_plan=True,
        )

        def note(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> None:
            self._results = keras.tree.map_structure(spec_of, layer(*args, **kwargs))

        def call(tensors: list[tf.Tensor], masks: list[Any]) -> list[Any]:
            for tensor, mask in zip(tensors, masks, strict=True):
                keras_api.set_mask(tensor, mask)
            node.run(dict(zip(self.inputs, tensors, strict=True)), training, note)
            return []

        Trace(call, list(map(spec_of, given)), [spec_of(keras_api.mask_of(t)) for t in given])
        self.outputs = value_ids_in(keras.tree.map_structure(self._reference, self._results))
        self.nodes = [dataclasses.replace(node, outputs=self.outputs)]

    def _reference(self, item: Any) -> Any:
        if not _is_dense(item):
            return item
        return ValueRef(self._number(symbolic_like(item, keras_api.mask_of(item))))

    def flatten_inputs(self, x: Any) -> list[Any]:
        return [tf.convert_to_tensor(leaf) for leaf in keras.tree.flatten(x) if leaf is not None]

    def pack_outputs(self, outputs: Sequence[Any]) -> Any:
        results = iter(outputs)
        return keras.tree.map_structure(lambda spec: spec and next(results), self._results)


def value_ids_in(structure: Any) -> tuple[int, ...]:
    return tuple(item.index for item in keras.tree.flatten(structure) if isinstance(item, ValueRef))


def symbolic_like(tensor: Any, mask: Any) -> keras.KerasTensor:
    """For a tensor and its mask, or for their specs."""
    result = keras.KerasTensor(tuple(tensor.shape), tf.as_dtype(tensor.dtype).name)
    if mask is not None:
        keras_api.set_mask(result, symbolic_like(mask, None))
    return result


def _is_dense(item: Any) -> bool:
    return isinstance(item, tf.Tensor | tf.TensorSpec)


def spec_of(tensor: Any) -> tf.TensorSpec | None:
    return None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype)


def pack_outputs(model: keras.Model, outputs: Sequence[Any]) -> Any:
    """Flat outputs in the structure that calling the model returns."""
    graph: Any = keras_api.functional(model)
    packed = keras.tree.pack_sequence_as(graph.output, list(outputs))
    return packed[0] if isinstance(packed, list | tuple) and len(packed) == 1 else packed
