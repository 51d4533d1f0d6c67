"""Records a graph's run as a program, with custom layers opened, as torch.fx does.

The user's Python runs once, on placeholders. A call of a stock layer is recorded as such, and the
TensorFlow operations between those calls one by one. So it does not matter whether the code uses
`keras.ops` or `tf`, nor how it loops and branches in Python.
"""

import contextlib
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from shrink.errors import first_line
from shrink.internals import hub, keras_api, keras_calls, tf_api, tf_ops
from shrink.runtime.analysis.graph import (
    CallGraph,
    Graph,
    Node,
    ValueRef,
    is_bypassed,
    value_ids_in,
)
from shrink.runtime.analysis.stock import is_stock
from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.analysis.traits import leaves
from shrink.runtime.capture import attributes
from shrink.runtime.capture.instructions import Fragment, Frame
from shrink.runtime.capture.slots import Slots, traced_in
from shrink.runtime.snapshot import Scope

_OUR_LAYERS = ("shrink.runtime.layers", "shrink.runtime.legacy")
# For each input: its spec and its mask's, or None for an optional one that is left out.
Signature = Sequence[tuple[tf.TensorSpec | None, tf.TensorSpec | None]]


class Event(NamedTuple):
    """Something that another trace of the same computation must do too."""

    digest: Hashable
    frame: Frame | None
    is_return: bool = False  # of an opened call, which a run of the program does not have


def with_masks(inputs: Sequence[tuple[Any, Any]]) -> list[Any]:
    """The tensors of a traced signature, each carrying its mask."""
    for tensor, mask in inputs:
        if mask is not None:
            keras_api.set_mask(tensor, mask)
    return [tensor for tensor, _ in inputs]


def is_block(layer: Any) -> bool:
    """Whether `layer` is made of others, by a `call` that shrink has no other way to know."""
    if not isinstance(layer, keras.Layer) or type(layer).__module__ in _OUR_LAYERS:
        return False
    if is_stock(layer) and not keras_api.is_stock_graph(layer):
        return False
    has_plan = "_shrink" in vars(layer)  # of its own, which it keeps as a node
    return is_bypassed(layer) or (bool(keras_calls.sublayers(layer)) and not has_plan)


class Recording:
    """One run of `graph`, in which the blocks that are not `closed` are opened.

    `refused` holds those that turned out not to be programs, with the reasons. Raises
    `UntraceableError` if the run fails, or if the graph itself is no program.
    """

    def __init__(
        self,
        graph: Graph,
        signature: Signature,
        training: bool | None,
        closed: Callable[[keras.Layer], bool],
    ) -> None:
        self.refused: dict[Frame | None, str] = {}
        self.events: list[Event] = []
        self.written: set[int] = set()  # the ids of variables
        self._closed, self._names = closed, Counter[str]()
        self._labels: dict[keras.Layer, Mapping[keras.Layer, str]] = {}
        self._read: list[keras.Variable] | None = None  # a list while a leaf runs
        self._top, self._random = "", attributes.random_state()

        def run(inputs: list[Any]) -> None:
            with self._watching():
                self._run(graph, inputs, training)

        try:
            with tf.init_scope(), warnings.catch_warnings(action="ignore"):
                tf.function(run, autograph=False).get_concrete_function(list(signature))
        except Exception as error:  # the user's code may raise anything
            raise UntraceableError(first_line(error).rstrip(".")) from error
        if None in self.refused:
            raise UntraceableError(self.refused[None])

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        self.slots = Slots(self._refuse)
        with (
            _Variables(self._on_read, self._on_write),
            keras_api.inside_a_call(),
            tf_api.recording(),
            keras_calls.layer_call(self._on_call),
            keras_calls.add_loss(self._on_loss),
            tf_ops.custom_gradient_call(self._on_custom_gradient),
        ):
            yield

    def _run(self, graph: Graph, inputs: list[Any], training: bool | None) -> None:
        tensors = with_masks(inputs)
        present = iter(self.slots.given(traced_in(tensors), "input"))
        self.inputs = tuple(None if tensor is None else next(present) for tensor in tensors)
        self.slots.unpack(traced_in(tensors), "input")
        values = dict(zip(graph.inputs, tensors, strict=True))
        for node in graph.nodes:
            self._top = graph.path if isinstance(graph, CallGraph) else node.name
            node.run(values, training, self._on_node)
        self.slots.catch_up()
        results = [values[value_id] for value_id in graph.outputs]
        self.outputs = tuple(map(self.slots.use, results))
        self._note(results)
        self.shapes = {value_id: t.shape for value_id, t in values.items() if t is not None}

    def _refuse(self, reason: str) -> None:
        self.refused.setdefault(self.slots.frame, reason)

    def _note(self, what: Any, *, is_return: bool = False) -> None:
        self.events.append(Event(self.slots.digests.of(what), self.slots.frame, is_return))

    def _check_draws(self) -> None:
        """After a block's own code. In an eager loop, it would draw anew at each call."""
        before, self._random = self._random, attributes.random_state()
        if self._random != before and self.slots.frame:
            self._refuse("its Python code draws random numbers")

    def _is_between_layers(self) -> bool:
        """Loops, branches and a layer's `build` are traced into other graphs."""
        return self._read is None and tf.compat.v1.get_default_graph() is self.slots.graph

    def _opens(self, layer: Any) -> bool:
        return is_block(layer) and not self._closed(layer)

    def _on_node(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, Fragment) or self._opens(operation):
            return operation(*args, **kwargs)
        return self._leaf(self._top, operation, operation, args, kwargs)

    def _on_call(self, call: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_between_layers():
            return call(layer, *args, **kwargs)
        self.slots.catch_up()
        name, has_wrapper = self._name_of(layer), hub.has_own_dunder_call(layer)
        # A `__call__` of its own has run already, so as a node it would run twice.
        if has_wrapper and self._closed(layer):
            self._refuse(f"its layer '{name}' has a `__call__` of its own, and cannot be opened")
        if has_wrapper or self._opens(layer):
            return self._open(Frame(layer, name), lambda: call(layer, *args, **kwargs))
        return self._leaf(name, layer, lambda *a, **k: call(layer, *a, **k), args, kwargs)

    def _name_of(self, layer: keras.Layer) -> str:
        if (frame := self.slots.frame) is None:
            return self._top
        if frame.layer not in self._labels:
            self._labels[frame.layer] = attributes.labels_in(frame.layer)
        if keras_api.is_stock_graph(frame.layer):
            return self.unique(frame, layer.name)
        label = self._labels[frame.layer].get(layer, type(layer).__name__.lower())
        return self.unique(frame, label.lstrip("_"))

    def unique(self, frame: Frame | None, label: str) -> str:
        name = f"{frame.name}/{label}" if frame and frame.name else label
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"

    def _open(self, frame: Frame, call: Callable[[], Any]) -> Any:
        self._check_draws()
        self.slots.frames.append(frame)
        try:
            results = call()
            self._check_draws()
            self.slots.catch_up()
            self._note(results, is_return=True)
            for name, value in attributes.own_attributes(frame.layer).items():
                if any(tensor.graph is self.slots.graph for tensor in traced_in(leaves(value))):
                    self._refuse(f"it leaves a tensor in its attribute '{name}'")
            return results
        finally:
            self.slots.frames.pop()

    def _leaf(self, name: str, operation: Any, call: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = keras.tree.map_structure(
            self._as_argument, _by_position(operation, args, kwargs)
        )
        self.slots.catch_up()
        arguments = keras.tree.map_structure(
            lambda item: ValueRef(self.slots.use(item)) if tf.is_symbolic_tensor(item) else item,
            (args, kwargs),
        )
        context = keras_calls.call_context()
        if is_layer := isinstance(operation, keras.Layer):
            # A layer that is made inside `call` is another object each time.
            identity = [id(variable) for variable in operation.variables]
            self._note((type(operation).__name__, identity, args, kwargs, context))
        mode = kwargs.get("training", context.get("training")) if is_layer else None
        before = attributes.settings_of(operation) if is_layer else {}
        results, tensors, _ = self._unwatched(lambda: call(*args, **kwargs), (args, kwargs))
        self.events.append(
            Event(_settings(operation, before) if is_layer else None, self.slots.frame)
        )
        self.slots.follow_masks(read := value_ids_in(arguments))
        label = sum(not event.is_return for event in self.events)
        made = self.slots.given(tensors, label)
        dtype = keras_api.autocast_dtype()
        node = Node(name, operation, arguments, read, made, mode, context=context, autocast=dtype)
        self.slots.program.append(node)
        self.slots.unpack(tensors, label)
        return results

    def _as_argument(self, item: Any) -> Any:
        if isinstance(item, tf.Variable | tf.RaggedTensor | tf.SparseTensor):
            self._refuse("it gives a layer a tf.Variable, or a sparse or ragged tensor")
        return tf.convert_to_tensor(item) if isinstance(item, keras.Variable) else item

    def _unwatched(
        self, call: Callable[[], Any], arguments: Any
    ) -> tuple[Any, list[tf.Tensor], list[keras.Variable]]:
        """Make a call that is recorded whole. Also gives its flat results and its variables."""
        given = traced_in(arguments)
        given += traced_in([(keras_api.mask_of(t), keras_api.logits_of(t)) for t in given])
        self._check_draws()
        self._read = read = list[keras.Variable]()
        try:
            results = call()
        finally:
            self._read, self._random = None, attributes.random_state()
        flat = [item for item in keras.tree.flatten(results) if item is not None]
        if len(tensors := traced_in(flat)) < len(flat):
            self._refuse("a layer in it returns something other than dense tensors")
        inside, allowed = set(ops := self.slots.new_ops()), {tensor.ref() for tensor in given}
        used = {t.ref() for op in ops for t in op.inputs if t.op not in inside}
        used |= {tensor.ref() for tensor in tensors if tensor.op not in inside}
        if not all(self.slots.is_constant(ref.deref()) for ref in used - allowed):
            self._refuse("a layer in it uses a tensor that it is not given as an argument")
        return results, tensors, read

    def _on_custom_gradient(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_between_layers():
            return call(function, args, kwargs)
        self.slots.catch_up()
        code = inspect.unwrap(getattr(function, "__func__", function))
        closure = attributes.closure_of(code) if inspect.isfunction(code) else []
        if traced_in(leaves(closure)):
            self._refuse("its custom gradient uses a tensor that it is not given as an argument")
        flat = keras.tree.flatten((args, kwargs))
        places = [index for index, item in enumerate(flat) if tf.is_symbolic_tensor(item)]
        rest = [None if index in places else item for index, item in enumerate(flat)]
        structure = keras.tree.map_structure(lambda _: 0, (args, kwargs))

        def run(*tensors: tf.Tensor) -> list[Any]:
            given = dict(zip(places, tensors, strict=True))
            items = [given.get(index, item) for index, item in enumerate(rest)]
            args, kwargs = keras.tree.pack_sequence_as(structure, items)
            return list(keras.tree.flatten(tf.custom_gradient(function)(*args, **kwargs)))

        results, made, read = self._unwatched(lambda: call(function, args, kwargs), flat)
        key = attributes.summary([code, getattr(function, "__self__", None), closure, rest])
        name, inputs = getattr(code, "__name__", "function"), traced_in(flat)
        self.slots.add(name, run, inputs, made, key, kind="ordered", variables=tuple(read))
        for index, tensor in enumerate(made):
            self.slots.digests.name(tensor, (key, self.slots.digests.of(inputs), index))
        return results

    def _on_read(self, variable: keras.Variable) -> tf.Tensor:
        with self.slots.graph.as_default():
            value = tf.compat.v1.placeholder(keras_api.stored_dtype(variable), variable.shape)
        if self._read is not None:
            self._read.append(variable)
        elif self._is_between_layers():
            self.slots.catch_up()
            read, own = (lambda: [keras_api.current_value(variable)]), (variable,)
            self.slots.add("read", read, [], [value], id(variable), variables=own)
            self.slots.digests.name(value, id(variable))
        return value

    def _on_write(self, variable: keras.Variable, value: tf.Tensor) -> None:
        self.written.add(id(variable))
        if self._is_between_layers():
            self._effect("assign", variable, keras.Variable.assign, value, variables=(variable,))

    def _on_loss(self, add: Any, layer: keras.Layer, loss: Any) -> None:
        if not self._is_between_layers():
            return  # the scope would only collect it
        for each in keras.tree.flatten(loss):
            self._effect("add_loss", layer, _add_loss, each, loss_of=layer)

    def _effect(self, name: str, owner: Any, method: Any, value: Any, **fields: Any) -> None:
        def run(tensor: tf.Tensor) -> list[Any]:
            method(owner, tensor)
            return []

        value = tf.convert_to_tensor(value)
        self.slots.catch_up()
        self.slots.add(name, run, [value], [], id(owner), kind="effect", **fields)
        self._note((name, owner, value))


class _Variables(Scope):
    """Each read of a variable gives a new placeholder, and a write changes nothing."""

    def __init__(self, read: Callable[..., tf.Tensor], write: Callable[..., None]) -> None:
        super().__init__({}, {})
        self._on_read, self._on_write = read, write

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor:
        return self._on_read(variable)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        self._on_write(*update)


def _add_loss(layer: keras.Layer, loss: tf.Tensor) -> None:
    keras.Layer.add_loss(layer, loss)  # looked up now, as a recording replaces it


def _settings(layer: keras.Layer, before: Mapping[str, Hashable]) -> Hashable:
    """A block may change its sublayer between two calls, which the program would not.

    What a layer changes in itself does not count, as the program calls it just the same.
    """
    after = attributes.settings_of(layer).items()
    if is_stock(layer):  # one that is made inside `call` builds itself
        return tuple(item for item in after if not item[0].startswith("_"))
    return tuple(item for item in after if before.get(item[0]) == item[1])


def _by_position(operation: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Passes take a node's first input for the layer's, as in `attention(query=x, value=y)`."""
    args, kwargs = list(args), dict(kwargs)
    if isinstance(operation, keras.Layer) and is_stock(operation):
        for each in list(inspect.signature(operation.call).parameters.values())[len(args) :]:
            if each.default is not each.empty or each.name not in kwargs:
                break
            args.append(kwargs.pop(each.name))
    return tuple(args), kwargs
