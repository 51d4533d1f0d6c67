"""Read a traced graph into a Program, simplified as both grappler and XLA would.

Calls are inlined, identities dropped, constants folded, equal nodes merged and dead nodes pruned.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from shrink.estimator.program import kinds, shapes
from shrink.estimator.program.nodes import Op, Program, Shape, Value, post_order
from shrink.internals.tf_api import traced_graph
from shrink.internals.tf_building import recipe_of
from shrink.internals.tf_graphs import handle_contents, static_type

_UNKNOWN_TRIPS = 32
# Grappler folds small constants, and the runtime then folds those up to this size.
_LARGEST_FOLDED_BYTES = 10 * 2**20
_PURE_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})


def read_function(function: Any, *, xla: bool, boundary: int | None = None) -> Program:
    """The program of a ConcreteFunction. Its arguments are the function's, then its captures."""
    graph = function.graph
    captured = function.captured_inputs
    given = graph.inputs[: len(graph.inputs) - len(captured)]
    arguments = [describe(tensor) for tensor in (*given, *captured)]
    reader = _Reader(xla)
    if boundary is not None:
        reader.backward = set(graph.get_operations()[boundary:])
    program = reader.program(graph, arguments, arguments)
    for node in reversed(program.nodes):
        # Taking a loop's gradient adds accumulators to it, which are made after the boundary.
        for value in () if node.backward else node.inputs:
            if value.node:
                value.node.backward = False
    return program


def read_op(op: Any) -> list[Op]:
    """The nodes that one operation stands for, read without its graph."""
    inputs = [describe(tensor) for tensor in op.inputs]
    if op.type in kinds.LOOPS:
        for value, tensor in zip(inputs, op.inputs, strict=True):
            if tensor.dtype.is_integer and tensor.shape.rank == 0:
                value.known = _static_counter(tensor)
    reader = _Reader(xla=False)
    reader.add(op, inputs, [])
    return reader.nodes


def _static_counter(tensor: Any) -> Any:
    # A loop's gradient runs as often as the loop did, and takes that count from its first result.
    if tensor.op.type in kinds.LOOPS and tensor.value_index == 0:
        return np.array(read_op(tensor.op)[-1].trips)
    return tf.get_static_value(tensor)


@functools.cache
def _type_facts(kind: tf.DType | int) -> tuple[str, int]:
    dtype = tf.as_dtype(kind)
    opaque = dtype in (tf.variant, tf.resource, tf.string)
    return dtype.name, 0 if opaque else dtype.size


def describe(tensor: Any) -> Value:
    """A value for a tensor that comes from outside."""
    if tensor.dtype == tf.resource:
        shape, dtype = handle_contents(tensor) or ((), tf.resource)
        return Value(shape, *_type_facts(dtype), is_handle=True)
    sizes = () if tensor.shape.rank is None else tensor.shape
    return Value(tuple(1 if size is None else size for size in sizes), *_type_facts(tensor.dtype))


def _source(tensor: Any) -> Any:
    while True:
        op = tensor.op
        passes_through = op.type in kinds.IDENTITIES or (
            op.type in kinds.LOOPS and tensor.dtype == tf.resource
        )
        if not passes_through:
            return tensor
        tensor = op.inputs[tensor.value_index]


class _Reader:
    """Builds one Program. The body of each loop or branch gets a reader of its own."""

    def __init__(self, xla: bool, prefix: str = "") -> None:
        self.xla = xla
        self.prefix = prefix
        self.nodes: list[Op] = []
        self.backward: set[Any] = set()
        self._equal: dict[Any, list[Op]] = {}

    def program(self, graph: Any, bound: list[Value], arguments: list[Value]) -> Program:
        results = self.inline(graph, bound, [])
        program = Program(arguments, self.nodes, results)
        program.prune()
        return program

    def inline(self, graph: Any, bound: list[Value], after: list[Op]) -> list[Value]:
        """Add a graph's nodes, and return its results."""
        given = {tensor.op: [value] for tensor, value in zip(graph.inputs, bound, strict=True)}
        values: dict[Any, list[Value]] = dict(given)
        stands_for: dict[Any, list[Op]] = {}
        # TensorFlow puts a control dependency on an operation's constants rather than on itself.
        # Equal constants are merged here, so the operations that read them inherit the wait.
        passed_on: dict[Any, list[Op]] = {}
        # In the order of creation, except where a loop was later given more inputs.
        for op in post_order(graph.get_operations(), lambda op: [t.op for t in op.inputs][::-1]):
            if op in given:
                continue
            tensors = op.inputs
            inputs = [values[tensor.op][tensor.value_index] for tensor in tensors]
            controls = [] if self.xla else op.control_inputs
            own = [node for other in controls for node in stands_for.get(other, ())]
            own += [node for tensor in tensors for node in passed_on.get(tensor.op, ())]
            waits = [] if op.type == "Const" else list(dict.fromkeys(after + own))
            count = len(self.nodes)
            values[op] = outputs = self.add(op, inputs, waits)
            if outputs and outputs[0].is_static:
                passed_on[op] = own
            added = self.nodes[count:]
            if op in self.backward:
                for node in added:
                    node.backward = True
            made = added or [value.node for value in outputs if value.node]
            stands_for[op] = made + passed_on.get(op, [])
        return [values[tensor.op][tensor.value_index] for tensor in graph.outputs]

    def add(self, op: Any, inputs: list[Value], after: list[Op]) -> list[Value]:
        op_type = op.type
        if op_type in kinds.IDENTITIES and (not after or inputs[0].is_handle):
            return inputs
        if op_type in kinds.CALLS:
            return self._call(op, inputs, after)
        if op_type in kinds.LOOPS:
            return self._loop(op, inputs, after)
        if op_type in kinds.BRANCHES:
            return self._branch(op, inputs, after)
        touches_state = any(value.is_handle for value in inputs) or (
            op_type in kinds.RANDOM and not op_type.startswith("Stateless")
        )
        is_unique = touches_state or op_type in kinds.NEW_LISTS
        candidates = [] if is_unique else self._similar(op, op_type, inputs, after)
        for earlier in candidates:
            if op_type == "Const" or earlier.op.node_def.attr == op.node_def.attr:
                return earlier.outputs
        node = Op(op_type, self.prefix + op.name, inputs, _results(op, op_type, inputs), op, after)
        node.has_effect = touches_state and bool(inputs) and inputs[0].is_handle
        node.has_effect &= op_type not in _PURE_READS
        if op_type in kinds.SHAPE_QUERIES or not touches_state:
            _fold(node)
        candidates.append(node)
        self.nodes.append(node)
        return node.outputs

    def _similar(self, op: Any, op_type: str, inputs: list[Value], after: list[Op]) -> list[Op]:
        """The earlier nodes that differ from `op` in their attributes at most."""
        if op_type == "Const":
            return self._equal.setdefault(recipe_of(op).attributes[-1], [])
        return self._equal.setdefault((op_type, *inputs, *after), []) if inputs else []

    def _call(self, op: Any, inputs: list[Value], after: list[Op]) -> list[Value]:
        outer = self.prefix
        self.prefix += op.name + "/"
        results = self.inline(traced_graph(op, op.get_attr("f").name), inputs, after)
        self.prefix = outer
        return results

    def _body(self, op: Any, graph: Any, bound: list[Value], arguments: list[Value]) -> Program:
        return _Reader(self.xla, f"{self.prefix}{op.name}/").program(graph, bound, arguments)

    def _loop(self, op: Any, inputs: list[Value], after: list[Op]) -> list[Value]:
        graph = traced_graph(op, op.get_attr("body").name)
        carried = [
            index
            for index, result in enumerate(graph.outputs)
            if _source(result) is not graph.inputs[index] and not inputs[index].is_handle
        ]
        bound, outputs = list(inputs), list(inputs)
        for index in carried:
            bound[index] = inputs[index].like()
        body = self._body(op, graph, bound, [bound[index] for index in carried])
        condition = self._body(op, traced_graph(op, op.get_attr("cond").name), bound, [])
        body.results = [body.results[index] for index in carried]
        for index, result in zip(carried, body.results, strict=True):
            outputs[index] = max(inputs[index], result, key=lambda value: value.bytes).like()
        initial = [inputs[index] for index in carried]
        node = self._enclose(op, initial, [outputs[index] for index in carried], [body], after)
        node.trips = _trips(node, condition, inputs[1].known if len(inputs) > 1 else None)
        if carried and carried[0] == 0 and inputs[0].known is not None:
            outputs[0].known = np.array(node.trips)
        return outputs

    def _branch(self, op: Any, inputs: list[Value], after: list[Op]) -> list[Value]:
        if op.type.endswith("If"):
            functions = [op.get_attr("else_branch"), op.get_attr("then_branch")]
        else:
            functions = op.get_attr("branches")
        graphs = [traced_graph(op, function.name) for function in functions]
        if inputs[0].known is not None and 0 <= int(inputs[0].known) < len(graphs):
            return self.inline(graphs[int(inputs[0].known)], inputs[1:], after)
        bodies = [self._body(op, graph, inputs[1:], []) for graph in graphs]
        choices = zip(*(body.results for body in bodies), strict=True)
        outputs = [max(choice, key=lambda value: value.bytes).like() for choice in choices]
        return self._enclose(op, inputs[:1], outputs, bodies, after).outputs

    def _enclose(
        self, op: Any, own: list[Value], outputs: list[Value], bodies: list[Program], after: Any
    ) -> Op:
        taken = dict.fromkeys(value for body in bodies for value in body.free_values())
        op_type = "While" if op.type in kinds.LOOPS else "If"
        node = Op(op_type, self.prefix + op.name, [*own, *taken], outputs, op, after, bodies)
        node.has_effect = any(inner.has_effect for body in bodies for inner in body.nodes)
        self.nodes.append(node)
        return node


def _results(op: Any, op_type: str, inputs: list[Value]) -> list[Value]:
    results = []
    for index, tensor in enumerate(op.outputs):
        shape, dtype = static_type(tensor)
        if shape is None or None in shape:
            same = op_type in ("IdentityN", "XlaOptimizationBarrier")
            shape = inputs[index].shape if same else _complete(op, op_type, inputs, shape)
        results.append(Value(shape, *_type_facts(dtype)))
    return results


def _complete(op: Any, op_type: str, inputs: list[Value], partial: Any) -> Shape:
    if op_type == "TensorListStack" and partial and None not in partial[1:]:
        return (_list_length(inputs[0]) or _UNKNOWN_TRIPS, *partial[1:])
    if op_type.startswith("CudnnRNN") and partial is None and len(inputs) > 3:
        # The reserve for the backward pass: the gates and both states of every step.
        return (*inputs[0].shape[:2], kinds.RNN_GATES + 2, inputs[1].shape[-1])
    return shapes.complete(op, op_type, inputs, partial)


def _list_length(value: Value) -> int | None:
    node = value.node
    if node is None:
        return None
    if node.type == "While":
        return _list_length(node.inputs[node.outputs.index(value)]) or node.trips
    if node.type == "TensorListFromTensor":
        return node.inputs[0].shape[0]
    if node.type == "TensorListReserve" and node.inputs[1].known is not None:
        return int(node.inputs[1].known)
    return None


def _fold(node: Op) -> None:
    """Make a constant of a node whose results do not depend on the batch or the weights."""
    outputs = node.outputs
    if not outputs or any(value.is_list for value in (*node.inputs, *outputs)):
        return
    known = None
    if outputs[0].dtype.startswith(("int", "bool")):
        if node.type != "Const":
            known = shapes.evaluate(node.op, node.type, node.inputs)
        elif outputs[0].size <= shapes.LARGEST_KNOWN:
            known = [tf.make_ndarray(node.op.get_attr("value"))]
    if known is not None:
        node.outputs = outputs = [v.like(k.shape) for v, k in zip(outputs, known, strict=True)]
        for value, contents in zip(outputs, known, strict=True):
            value.known, value.node = contents, node
    elif node.type in ("ZerosLike", "OnesLike"):
        node.type = "Fill"
    elif node.type == "Empty":  # stateful, so never folded
        return
    elif node.type != "Const":
        small = node.type == "Fill" or outputs[0].bytes <= _LARGEST_FOLDED_BYTES
        if not (small and node.inputs and all(value.is_static for value in node.inputs)):
            return
    if known is not None or node.type not in ("Const", "Fill"):
        node.type = "Const" if outputs[0].size <= shapes.LARGEST_KNOWN else "Folded"
    node.inputs = []
    for value in outputs:
        value.is_static = True


def _trips(loop: Op, condition: Program, maximum: Any) -> int:
    """How often a loop runs, from the counters that its condition compares with constants."""
    body = loop.bodies[0]
    bounds = [int(maximum)] if maximum is not None and maximum.size == 1 and maximum >= 0 else []
    for test in condition.nodes:
        if test.type != "Less" or test.inputs[0] not in body.arguments:
            continue
        counter, limit = test.inputs
        index = body.arguments.index(counter)
        start, step = loop.inputs[index].known, body.results[index].node
        if start is None or limit.known is None or step is None or step.type != "AddV2":
            continue
        strides = [value.known for value in step.inputs if value is not counter]
        if len(strides) == 1 and strides[0] is not None and start.size == 1 and strides[0] > 0:
            bounds.append(-(-(int(limit.known) - int(start)) // int(strides[0])))
    if not bounds:
        bounds = [max((_list_length(v) or 0 for v in loop.inputs if v.is_list), default=0)]
    return max(min(bounds), 0) or _UNKNOWN_TRIPS
