"""TensorFlow's private APIs for building the same graph in less time.

For each operation, TensorFlow's Python checks the arguments against the operation's definition,
infers its attributes, serializes them, and records a stack trace. All but the last depend only on
the inputs' types and the plain arguments, so one `OpRecipe` serves every call that agrees in those.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras.src.backend import Variable
from keras.src.utils.tracking import TrackedList
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.eager import context
from tensorflow.python.framework import func_graph, op_def_library, ops
from tensorflow.python.ops import control_flow_ops
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from shrink.internals.patching import Patch

_applying = Patch(op_def_library, "_apply_op_helper")
_making_constant = Patch(ops, "_create_graph_constant")
_Symbolic = ops.SymbolicTensor
_TENSORS = (_Symbolic, ops.EagerTensor, ResourceVariable, Variable)
_SEQUENCES = (list, tuple, TrackedList)
_PLAIN = frozenset({int, bool, str, bytes, type(None), tf.DType})
_MOST_RECIPES = 20_000
_MOST_ELEMENTS = 64  # of an argument that is compared by its contents


class OpRecipe(NamedTuple):
    """An operation, less its name and its inputs."""

    type: str
    attributes: tuple[tuple[str, bytes], ...]  # serialized, and sorted by name
    groups: tuple[int | None, ...]  # for each argument, its length if it is a list


class _Call(NamedTuple):
    """How a call of a generated function turned out."""

    recipe: OpRecipe
    # For each argument, its keyword and what it was converted to, unless it is passed as it is.
    arguments: tuple[tuple[str, OpRecipe | None], ...]
    structure: list[int | None]
    is_stateful: bool


class _Unknown(Exception):
    """An argument that cannot be compared with an earlier one."""


_calls: dict[Any, _Call | None] = {}
_constants: dict[Any, OpRecipe] = {}


@contextlib.contextmanager
def reusing_recipes() -> Iterator[None]:
    """This thread's traces give the same graphs sooner, less stack traces and unused constants."""
    for known in (_calls, _constants):
        if len(known) > _MOST_RECIPES:
            known.clear()
    with _applying(_apply), _making_constant(_constant):
        yield


def _apply(original: Any, kind: str, /, name: str | None = None, **keywords: Any) -> Any:
    graph, key = ops.get_default_graph(), None
    if is_plain(graph) and _is_valid(name):
        with contextlib.suppress(_Unknown):
            key = (kind, *keywords, *map(_key, keywords.values()))
    if call := _calls.get(key):
        op = _repeat(call, graph, _unique(graph, name or kind), keywords)
        return call.structure, call.is_stateful, op, op.outputs
    result = original(kind, name, **keywords)
    if key and key not in _calls:
        _calls[key] = _call_of(result, keywords)
    return result


def _constant(
    original: Any,
    /,
    value: Any,
    dtype: Any,
    shape: Any,
    name: str | None,
    verify_shape: bool,
    allow_broadcast: bool,
) -> Any:
    graph, key = ops.get_default_graph(), None
    if is_plain(graph) and _is_valid(name):
        with contextlib.suppress(_Unknown):
            key = (*map(_contents, (value, dtype, shape)), verify_shape, allow_broadcast)
    if recipe := _constants.get(key):
        return create(graph, recipe, _unique(graph, name or "Const"), ()).outputs[0]
    tensor = original(value, dtype, shape, name, verify_shape, allow_broadcast)
    if key:
        _constants[key] = recipe_of(tensor.op)
    return tensor


def is_plain(graph: Any) -> bool:
    """Whether nothing in force would add to a new operation, or watch it being made."""
    return (
        # The graph of a loop's or a branch's gradient moves some operations elsewhere.
        type(graph)._create_op_internal is func_graph.FuncGraph._create_op_internal
        and not (
            graph._colocation_stack._stack
            or graph._device_function_stack._stack
            or graph._attr_scope_map
            or graph._op_to_kernel_label_map
            or graph._gradient_function_map
            or graph._gradient_override_map
            or graph._container
            or graph.capture_by_value
            or context.context().op_callbacks
        )
        and type(graph._control_flow_context)
        in (type(None), control_flow_ops.XLAControlFlowContext)
    )


def recipe_of(op: tf.Operation) -> OpRecipe:
    """Of an operation as it was made. Attributes that were set later may be missing."""
    if (recipe := getattr(op, "_recipe", None)) is None:
        attributes = op.node_def.attr
        groups = (
            attributes[each.number_attr].i
            if each.number_attr
            else len(attributes[each.type_list_attr].list.type)
            if each.type_list_attr
            else None
            for each in op.op_def.input_arg
        )
        serialized = tuple(
            (name, attributes[name].SerializeToString()) for name in sorted(attributes)
        )
        recipe = op._recipe = OpRecipe(op.type, serialized, tuple(groups))
    return recipe


def create(
    graph: Any,
    recipe: OpRecipe,
    name: str,
    inputs: Sequence[tf.Tensor],
    after: Sequence[Any] = (),
) -> tf.Operation:
    """Add an operation to a plain graph. `name` is unique, and the inputs are the graph's own."""
    with graph._c_graph.get() as c_graph:
        description = c_api.TF_NewOperation(c_graph, recipe.type, name)
    start = 0
    for length in recipe.groups:
        if length is None:
            c_api.TF_AddInput(description, inputs[start]._as_tf_output())
            start += 1
        else:
            group = [tensor._as_tf_output() for tensor in inputs[start : start + length]]
            c_api.TF_AddInputList(description, group)
            start += length
    if is_awaiting := graph._control_dependencies_stack:
        after = [*after, *graph._control_dependencies_for_inputs({each.op for each in inputs})]
    for other in after:
        c_api.TF_AddControlInput(description, getattr(other, "op", other)._c_op)
    for key, value in recipe.attributes:
        c_api.TF_SetAttrValueProto(description, key, value)
    try:
        op = ops.Operation(c_api.TF_FinishOperation(description), _Symbolic)
    except tf.errors.InvalidArgumentError as error:  # such as shapes that do not match
        raise ValueError(error.message) from None
    op._init(graph)
    op._inputs_val, op._recipe = tuple(inputs), recipe
    if is_awaiting:
        graph._record_op_seen_by_control_dependencies(op)
    return op


def _is_valid(name: Any) -> bool:
    return name is None or (isinstance(name, str) and bool(ops._VALID_OP_NAME_REGEX.match(name)))


def _unique(graph: Any, name: str) -> str:
    """A name that ends in a slash is a scope's, which is unique already."""
    return name[:-1] if name[-1] == "/" else str(graph.unique_name(name))


def _repeat(call: _Call, graph: Any, name: str, keywords: dict[str, Any]) -> tf.Operation:
    inputs = []
    outer, graph._name_stack = graph._name_stack, name
    try:
        for (keyword, constant), length in zip(call.arguments, call.recipe.groups, strict=True):
            if constant:
                inputs.append(create(graph, constant, graph.unique_name(keyword), ()).outputs[0])
                continue
            for tensor in (keywords[keyword],) if length is None else keywords[keyword]:
                is_traced = type(tensor) is _Symbolic
                inputs.append(tensor if is_traced else tf.convert_to_tensor(tensor, name=keyword))
        inputs = [tensor if tensor.graph is graph else graph.capture(tensor) for tensor in inputs]
    finally:
        graph._name_stack = outer
    return create(graph, call.recipe, name, inputs)


def _call_of(result: Any, keywords: dict[str, Any]) -> _Call | None:
    """None unless each argument was either tensors, or a value that became one constant."""
    structure, is_stateful, op, _ = result
    recipe, arguments, start = recipe_of(op), [], 0
    for argument, length in zip(op.op_def.input_arg, recipe.groups, strict=True):
        if argument.is_ref or argument.name not in keywords:
            return None
        given, constant = keywords[argument.name], None
        if length is None and type(given) not in _TENSORS:
            source = op.inputs[start].op
            if source.type != "Const" or any(map(tf.is_tensor, tf.nest.flatten(given))):
                return None
            constant = recipe_of(source)
        elif length is not None and not all(type(each) in _TENSORS for each in given):
            return None
        arguments.append((argument.name, constant))
        start += 1 if length is None else length
    return _Call(recipe, tuple(arguments), structure, is_stateful)


def _key(value: Any) -> Any:
    """Equal for arguments that give the same attributes. Of a tensor, only the type counts."""
    kind = type(value)
    if kind in _TENSORS:
        return value.dtype if kind is Variable else value.dtype._type_enum
    if kind in _SEQUENCES:
        return (kind, *map(_key, value))
    return _contents(value)


def _contents(value: Any) -> Any:
    """Equal for values that convert alike, which 1 and True do not, nor 0.0 and -0.0."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is float:
        return kind, value.hex()
    if kind in _SEQUENCES and len(value) <= _MOST_ELEMENTS:
        return (kind, *map(_contents, value))
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MOST_ELEMENTS:
        if value.dtype.kind in "biuf":
            return kind, value.dtype, value.shape, value.tobytes()
    elif kind is tf.TensorShape:
        return kind, None if value.rank is None else tuple(value)
    raise _Unknown
