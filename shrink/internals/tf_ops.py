"""TensorFlow's private APIs for running a traced operation again, on other tensors."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_library, op_def_registry, random_seed
from tensorflow.python.ops import custom_gradient

from shrink.internals.patching import Patch

# Called with a `tf.custom_gradient` function, its arguments and its keywords, within a trace.
custom_gradient_call = Patch(custom_gradient, "_graph_mode_decorator")
_FIRST_SEED, _MOST_SEEDS = 1_987_000_000, 1_000_000


def mark_seeds(graph: tf.Graph) -> None:
    """Let `run_op` tell the seeds that TensorFlow makes up in `graph` from the user's."""
    random_seed._graph_to_seed_dict[graph] = _FIRST_SEED


def attributes_of(op: tf.Operation) -> dict[str, Any]:
    """An operation's attributes, as its kernel and its gradient take them."""

    def converted(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(converted, value))
        if type(value).__name__ == "TensorShapeProto":
            return None if value.unknown_rank else tf.TensorShape(value).as_list()
        return value

    return {each.name: converted(op.get_attr(each.name)) for each in op.op_def.attr}


def calls_functions(op: tf.Operation) -> bool:
    return any(each.type in ("func", "list(func)") for each in op.op_def.attr)


def run_op(kind: str, inputs: Sequence[Any], attrs: dict[str, Any], results: int) -> list[Any]:
    """Run or trace one operation, and let the active tapes record it."""
    if 0 <= attrs.get("seed2", 0) - _FIRST_SEED < _MOST_SEEDS:  # each run draws anew
        seeds = tf.compat.v1.random.get_seed(None)
        attrs = attrs | {"seed": seeds[0] or 0, "seed2": seeds[1] or 0}
    flat = tuple(item for pair in attrs.items() for item in pair)
    inputs = [tf.convert_to_tensor(tensor) for tensor in inputs]
    if tf.executing_eagerly():
        plain = tuple(tf.nest.map_structure(_as_number, item) for item in flat)
        outputs = execute.execute(kind.encode(), results, inputs, plain or None, context.context())
    else:
        _, _, op, outputs = op_def_library._apply_op_helper(kind, **_named(kind, inputs, attrs))
        inputs = list(op.inputs)
    outputs = list(outputs or ())
    if execute.must_record_gradient():
        execute.record_gradient(kind, inputs, flat, outputs)
    return outputs


def _as_number(value: Any) -> Any:
    return value.as_datatype_enum if isinstance(value, tf.DType) else value


def _named(kind: str, inputs: list[Any], attrs: dict[str, Any]) -> dict[str, Any]:
    """The inputs by name, and the attributes that do not follow from them."""
    named, rest = dict(attrs), iter(inputs)
    for each in op_def_registry.get(kind).input_arg:
        count = attrs[each.number_attr] if each.number_attr else None
        count = len(attrs[each.type_list_attr]) if each.type_list_attr else count
        for inferred in (each.type_attr, each.number_attr, each.type_list_attr):
            named.pop(inferred, None)
        named[each.name] = next(rest) if count is None else [next(rest) for _ in range(count)]
    return named
