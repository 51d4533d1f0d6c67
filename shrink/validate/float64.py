"""Runs a traced function again in float64, one operation at a time.

A float32 step can be 1e-3 from the truth by itself, so it cannot judge another. Working on the
trace leaves the user's code as it is, whatever types that names.
"""

import functools
import graphlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shrink.internals import tf_api, tf_graphs

_WIDER = dict.fromkeys((tf.float16, tf.bfloat16, tf.float32), tf.float64)
_WIDER[tf.complex64] = tf.complex128


def run_in_float64(function: Any, arguments: Any) -> tuple[Any, dict[int, tf.Variable]]:
    """The results of a concrete function, and the copies of its variables that it ran on, by id.

    Raises `tf.errors.OpError` where TensorFlow lacks a kernel, or memory.
    """
    copies = {id(v): tf.Variable(_widened(v.read_value())) for v in function.graph.variables}
    handles = {id(v.handle): copies[id(v)].handle for v in function.graph.variables}
    given = [*tf.nest.flatten(arguments, expand_composites=True), *function.captured_inputs]
    inputs = [_widened(handles.get(id(t), t)) for t in given if t is not None]
    results = _Interpreter().run(function.graph, inputs)
    return tf.nest.pack_sequence_as(function.structured_outputs, results), copies


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, _WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


class _Interpreter:
    def __init__(self) -> None:
        self._orders = functools.cache(_order)
        self._attributes = functools.cache(_attributes)
        self._narrow: set[tf.Operation] = set()  # these have no kernel for float64

    def run(self, graph: Any, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        values = {t.name: value for t, value in zip(graph.inputs, inputs, strict=False)}
        order, uses = self._orders(graph)
        left = uses.copy()
        for op, operands, results in order:
            found = self._apply(op, [values[name] for name in operands])
            values.update((n, t) for n, t in zip(results, found, strict=True) if n in uses)
            for name in operands:
                left[name] -= 1
                if not left[name]:
                    del values[name]
        return [values[tensor.name] for tensor in graph.outputs]

    def _apply(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        def call(attribute: str, given: list[tf.Tensor]) -> list[tf.Tensor]:
            return self.run(tf_api.traced_graph(op, op.get_attr(attribute).name), given)

        kind = op.type
        if kind == "Const":
            value = tf.make_ndarray(op.get_attr("value"))
            return [_widened(tf.constant(value, op.outputs[0].dtype))]
        if kind in ("PartitionedCall", "StatefulPartitionedCall"):
            return call("f", inputs)
        if kind in ("If", "StatelessIf"):
            return call("then_branch" if inputs[0] else "else_branch", inputs[1:])
        if kind in ("While", "StatelessWhile"):
            while call("cond", inputs)[0]:
                inputs = call("body", inputs)
            return inputs
        if op not in self._narrow and kind != "Bitcast":
            try:
                return self._kernel(op, inputs, wide=True)
            except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
                self._narrow.add(op)
        pairs = zip(inputs, op.inputs, strict=True)
        narrowed = [tf.cast(t, like.dtype) if like.dtype in _WIDER else t for t, like in pairs]
        return self._kernel(op, narrowed, wide=False)

    def _kernel(self, op: tf.Operation, inputs: list[tf.Tensor], *, wide: bool) -> list[tf.Tensor]:
        found = tf_graphs.run_kernel(op.type, inputs, self._attributes(op, wide), len(op.outputs))
        return list(map(_widened, found))


def _order(graph: Any) -> tuple[list[tuple[tf.Operation, list[str], list[str]]], Counter[str]]:
    """The operations that the results and side effects need, and how often each tensor is used."""
    given = {tensor.op for tensor in graph.inputs}
    pending = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
    needs: dict[tf.Operation, list[tf.Operation]] = {}
    while pending:
        if (op := pending.pop()) not in needs:
            needs[op] = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
            pending += needs[op]
    ops = [op for op in graphlib.TopologicalSorter(needs).static_order() if op not in given]
    order = [(op, [t.name for t in op.inputs], [t.name for t in op.outputs]) for op in ops]
    used = [name for _, operands, _ in order for name in operands]
    return order, Counter([*used, *(tensor.name for tensor in graph.outputs)])


def _attributes(op: tf.Operation, wide: bool) -> dict[str, Any]:
    def converted(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(converted, value))
        if isinstance(value, tf.DType):
            return (_WIDER.get(value, value) if wide else value).as_datatype_enum
        if type(value).__name__ == "TensorShapeProto":
            return None if value.unknown_rank else tf.TensorShape(value).as_list()
        return value

    return {each.name: converted(op.get_attr(each.name)) for each in op.op_def.attr}
