"""Traces what a model's blocks do around their layers, so that two traces can be compared."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Literal

import keras
import tensorflow as tf

from shrink.internals import keras_api, keras_calls
from shrink.ir import reach
from shrink.ir.workload import Workload
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.analysis.tracing import Trace, UntraceableError
from shrink.runtime.capture.attributes import summary
from shrink.runtime.capture.digests import Digests
from shrink.runtime.capture.opening import avoiding_cudnn

# What may differ between the traces, apart from the model's inputs and outputs.
Leeway = Literal["dtypes", "sizes"] | None
_CONVERSIONS = ("Cast", "Const", "Identity", "Placeholder")


class CallTrace:
    """One run, which looks into `blocks` and takes any other layer as a whole.

    `outer` gives what is called in place of a graph's operation, by its id. `originals` maps each
    new layer or block to the old one.

    Attributes:
        events: Each call and return with the code before it, and the block that it is in.
        direct: The layers that were called, and not from inside a new layer.
        error: Why the run failed, if it did. `culprit` is then the block that it was in.
    """

    def __init__(
        self,
        workload: Workload,
        training: bool,
        blocks: Collection[keras.Layer],
        leeway: Leeway,
        outer: Mapping[int, Callable[..., Any]] | None = None,
        originals: Mapping[keras.Layer, keras.Layer] | None = None,
    ) -> None:
        self.events: list[tuple[keras.Layer | None, Hashable]] = []
        self.direct: set[keras.Layer] = set()
        self.variables: list[keras.Variable] = []
        self.error, self.culprit = "", None
        self._blocks, self._leeway = blocks, leeway
        self._outer, self._originals = outer or {}, originals or {}
        self._frames: list[keras.Layer] = []
        self._leaves: list[Any] = []
        self._digests, self._seen = Digests(), 0
        graph = Graph(workload.model)

        def forward(*inputs: tf.Tensor) -> list[Any]:
            self._graph = tf.compat.v1.get_default_graph()
            values = dict(zip(graph.inputs, inputs, strict=True))
            self._name(inputs)
            with keras_calls.layer_call(self._on_call):
                for node in graph.nodes:
                    node.run(values, training, self._on_node)
            outputs = [values[value_id] for value_id in graph.outputs]
            self._note(outputs, tuple((each.dtype, repr(each.shape)) for each in outputs))
            return []

        try:
            with avoiding_cudnn(graph), contextlib.ExitStack() as stack:
                for layer in self._originals:
                    stack.enter_context(keras_api.cudnn(False, layer))
                specs = reach.input_specs(workload.model, reach.batch_shapes(workload))
                self.variables = Trace(forward, *specs).variables
        except UntraceableError as error:
            self.error = str(error)

    def _on_node(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = self._outer.get(id(operation), operation)
        if operation in self._blocks:
            return call(*args, **kwargs)
        leaf = call if isinstance(call, keras.Layer) else operation
        return self._leaf(leaf, lambda: call(*args, **kwargs), (args, kwargs))

    def _on_call(self, call: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        if not any(leaf in self._originals for leaf in self._leaves):
            self.direct.add(layer)
        if self._leaves:
            return call(layer, *args, **kwargs)
        if (block := self._originals.get(layer, layer)) not in self._blocks:
            return self._leaf(layer, lambda: call(layer, *args, **kwargs), (args, kwargs))
        self._note((args, kwargs), block)
        self._frames.append(block)
        try:
            dtypes = [t.dtype for t in keras.tree.flatten((args, kwargs)) if tf.is_tensor(t)]
            if layer.compute_dtype != block.compute_dtype and block.compute_dtype in dtypes:
                raise TypeError("it would round its float32 inputs")
            results = call(layer, *args, **kwargs)
            self._note(results, None)
            return results
        except Exception:
            self.culprit = self.culprit or block
            raise
        finally:
            self._frames.pop()

    def _leaf(self, operation: Any, call: Callable[[], Any], arguments: Any) -> Any:
        old = self._originals.get(operation, operation)
        # A layer without state may be made inside `call`, and is then another object each time.
        what: Any = old if getattr(old, "variables", None) else type(old)
        self._note(arguments, what)
        self._leaves.append(operation)
        try:
            results = call()
        finally:
            self._leaves.pop()
        is_passed_on = any(results is each for each in keras.tree.flatten(arguments))
        if self._leeway == "sizes" and is_passed_on and keras_api.mask_of(results) is None:
            results = tf.identity(results)  # it may stand for a pooling, whose result is new
        self._name(keras.tree.flatten(results))
        self._note(results, None)
        return results

    def _new_ops(self) -> list[tf.Operation]:
        ops = list(self._graph.get_operations()[self._seen :])
        self._seen += len(ops)
        return ops

    def _name(self, given: Sequence[Any]) -> None:
        """Name tensors by where they are given, whatever computed them."""
        self._new_ops()
        for index, tensor in enumerate(given):
            parts = (tensor, keras_api.mask_of(tensor), keras_api.logits_of(tensor))
            for role, part in enumerate(parts):
                if tf.is_symbolic_tensor(part):
                    self._digests.name(part, (len(self.events), index, role))

    def _note(self, values: Any, what: Hashable) -> None:
        def outline(value: Any) -> Hashable:
            if not tf.is_tensor(value):
                return summary(value)
            return value.shape.rank if self._leeway == "sizes" else repr(value.shape)

        ops = self._new_ops()
        if self._leeway == "dtypes":
            code: Hashable = tuple(op.type for op in ops if op.type not in _CONVERSIONS)
        else:
            for op in ops:
                self._digests.follow(op)
            code = self._digests.of(values), len(ops)
        seen = tuple(map(outline, keras.tree.flatten(values)))
        self.events.append((self._frames[-1] if self._frames else None, (what, seen, code)))
