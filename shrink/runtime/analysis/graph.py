"""A model as a flat list of layer calls, with nested models opened up."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api
from shrink.runtime.analysis import masks
from shrink.runtime.analysis.tracing import Trace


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

    @property
    def variables(self) -> list[keras.Variable]:
        """Weights, random states and metrics' totals."""
        if not isinstance(self.operation, keras.Layer):
            return []
        return [*self.operation.variables, *self.operation.metrics_variables]

    def is_training(self, training: bool | None) -> bool | None:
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

    def run(self, values: MutableMapping[int, Any], training: bool | None) -> None:
        """Make the call on tensors from `values`, and add its results to them."""
        args, kwargs = self.bind(values)
        mode = self.is_training(training)
        if isinstance(self.operation, keras.Layer) and mode is not None:
            kwargs = {**kwargs, "training": mode}
        results = keras.tree.flatten(self.operation(*args, **kwargs))
        if len(results) > len(self.outputs):
            results = [result for result in results if result is not None]
        values.update(zip(self.outputs, results, strict=False))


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
        self.outputs = self._open(model, self.inputs, "", None)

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
        self, model: keras.Model, inputs: tuple[int, ...], prefix: str, training: bool | None
    ) -> tuple[int, ...]:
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
            used, given = _value_ids(arguments), _value_ids(arguments[0])
            name = prefix + operation.name
            self._calls[name] += 1
            if self._calls[name] > 1:
                name += f"#{self._calls[name]}"
            can_open = self._can_open(operation, arguments, given) and name not in self._planned
            if can_open and given != used and not self._planned:  # it is passed a mask
                can_open = masks.is_redundant(model, operation, args, kwargs["mask"])
            if can_open:
                made = self._open(operation, given, name + "/", fixed)
            else:
                made = tuple(self._number(tensor) for tensor in results)
                implied = prefix in self.sequentials and id(operation) not in listed
                self.nodes.append(
                    Node(name, operation, arguments, used, made, fixed, is_implied=implied)
                )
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
    """A model with a `call` of its own, as one node, for batches like `x` in one mode.

    Raises `UntraceableError` if the model does not take them.
    """

    def __init__(self, model: keras.Model, x: Any, training: bool) -> None:
        self._x, self._training = keras.tree.map_structure(_spec, x), training
        super().__init__(model)

    def _read(self, model: keras.Model) -> None:
        def number(spec: Any) -> Any:
            if spec is None:
                return None
            return ValueRef(self._number(keras.KerasTensor(tuple(spec.shape), spec.dtype.name)))

        def call(x: Any) -> list[Any]:
            outputs = model(x, training=self._training) if has_mode else model(x)
            self._results = keras.tree.map_structure(_spec, outputs)
            return []

        has_mode = keras_api.takes_training(model)
        Trace(call, self._x)
        given, made = (keras.tree.map_structure(number, s) for s in (self._x, self._results))
        self.inputs, self.outputs = _value_ids(given), _value_ids(made)
        arguments: Any = ((given,), {})
        self.nodes = [Node(model.name, model, arguments, self.inputs, self.outputs, None, has_mode)]

    def flatten_inputs(self, x: Any) -> list[Any]:
        return [tf.convert_to_tensor(leaf) for leaf in keras.tree.flatten(x) if leaf is not None]

    def pack_outputs(self, outputs: Sequence[Any]) -> Any:
        results = iter(outputs)
        return keras.tree.map_structure(lambda spec: spec and next(results), self._results)


def _value_ids(structure: Any) -> tuple[int, ...]:
    return tuple(item.index for item in keras.tree.flatten(structure) if isinstance(item, ValueRef))


def _spec(tensor: Any) -> tf.TensorSpec | None:
    return None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype)


def pack_outputs(model: keras.Model, outputs: Sequence[Any]) -> Any:
    """Flat outputs in the structure that calling the model returns."""
    graph: Any = keras_api.functional(model)
    packed = keras.tree.pack_sequence_as(graph.output, list(outputs))
    return packed[0] if isinstance(packed, list | tuple) and len(packed) == 1 else packed
