"""Settles the shape of one sample of each input."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.errors import InputError, first_line
from shrink.internals import keras_api, keras_fit
from shrink.ir.data import Data
from shrink.ir.workload import Shape
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.model import planned_inputs


def symbolic(model: keras.Model) -> tuple[list[Any], list[Any]]:
    """The inputs and outputs, which are empty for a subclassed or unbuilt model."""
    if keras_api.functional(model) is None:
        return [], []
    return list(model.inputs), list(model.outputs)


def fits(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    return len(shape) == len(pattern) and all(
        size == wanted or wanted is None for size, wanted in zip(shape, pattern, strict=True)
    )


def input_shapes(model: keras.Model, given: Any, data: Data | None) -> tuple[Shape, ...]:
    """One sample's shape for each input: `given`, else the model's own, else that of the data."""
    inputs, _ = symbolic(model)
    stated = _parse(given, [tensor.name for tensor in inputs])
    seen = list(data.shapes) if data is not None else []
    patterns = [tuple(tensor.shape[1:]) for tensor in inputs] or _shapes_at_build(model)
    count = len(inputs) or len(stated) or len(seen) or len(patterns)
    if not count:
        raise InputError(
            "The model does not say what shape its input has. Pass --input-shape with one "
            "sample's shape, such as 224,224,3 (input_shape= in Python), or pass --data."
        )
    shapes: list[Any] = []
    for index in range(count):
        name = repr(inputs[index].name) if inputs else str(index + 1)
        pattern = patterns[index] if index < len(patterns) else None
        sample = seen[index] if index < len(seen) else None
        shape: Any = (stated[index] if stated else None) or sample or pattern
        if sample == () or (shape is None and inputs):
            shape = ()
        if shape is None or None in shape:
            example = ",".join(str(size or 256) for size in shape or (None,))
            raise InputError(
                f"The input {name} has free dimensions, {shape}, and memory depends on them. Pass "
                f"--input-shape, such as {example} (input_shape= in Python), or pass --data."
            )
        if inputs and pattern is not None and len(shape) != len(pattern):
            raise InputError(
                f"The input shape {shape} does not suit the input {name}, which takes {pattern}. "
                "Give one sample's shape, without the batch dimension."
            )
        if sample is not None and sample != shape:
            raise InputError(
                f"The input shape is {shape}, but the data for the input {name} has samples of "
                f"shape {sample}. Make them agree, or leave out --input-shape."
            )
        shapes.append(shape)
    return tuple(shapes)


def _shapes_at_build(model: keras.Model) -> list[tuple[int | None, ...]]:
    """A subclassed model remembers the shapes with which it was first called."""
    if (known := planned_inputs(model)) is not None:
        return [tuple(tensor.shape[1:]) for tensor in keras.tree.flatten(known)]
    config = model.get_build_config() or {}
    shapes = config.get("input_shape", next(iter(config.get("shapes_dict", {}).values()), None))
    found: list[tuple[int | None, ...]] = []
    if shapes is not None:
        keras.tree.map_shape_structure(lambda shape: found.append(tuple(shape[1:])), shapes)
    return found


def _parse(given: Any, names: list[str]) -> list[Shape | None]:
    if given is None:
        return []
    if isinstance(given, str):
        parts = given.split(";")
        named = [part.split("=", 1) for part in parts if "=" in part]
        given = {name.strip(): shape for name, shape in named} if named else parts
    if isinstance(given, Mapping):
        names = names or sorted(given)
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"The model has no input {unknown[0]!r}. Its inputs are {names}.")
        return [_parse_one(given[name]) if name in given else None for name in names]
    is_several = isinstance(given, Sequence) and all(isinstance(s, Sequence) for s in given)
    shapes: list[Shape | None] = [_parse_one(s) for s in (given if is_several else [given])]
    if names and len(shapes) != len(names):
        raise InputError(
            f"{len(shapes)} input shapes were given for the {len(names)} inputs {names}. "
            'Give one for each, separated by semicolons, as in "28,28,1;10".'
        )
    return shapes


def _parse_one(shape: Any) -> Shape:
    sizes = [shape] if isinstance(shape, numbers.Integral) else shape
    if isinstance(shape, str):
        words = re.split(r"\s*[,x]\s*|\s+", shape.strip("()[], "))
        sizes = [int(word) if re.fullmatch(r"[0-9]{1,12}", word) else None for word in words]
    if not hasattr(sizes, "__iter__") or not all(
        isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes
    ):
        raise InputError(
            f"The input shape {shape!r} is not a shape. Give one sample's sizes as positive whole "
            "numbers, without the batch dimension, such as 420,540,1."
        )
    return tuple(int(size) for size in sizes)


def with_input_shapes(model: keras.Model, shapes: Sequence[Shape]) -> keras.Model:
    """`model` itself if it takes `shapes`; else the same layers, called on new inputs.

    A rebuilt model is compiled as `model` is, with the same optimizer.
    """
    inputs, _ = symbolic(model)
    if all(fits(shape, old.shape[1:]) for old, shape in zip(inputs, shapes, strict=False)):
        return model
    fresh = [
        keras.Input(shape, old.shape[0], old.dtype, sparse=old.sparse, name=old.name)
        for old, shape in zip(inputs, shapes, strict=True)
    ]
    graph, stock = Graph(model), keras_api.functional(model)
    values = dict(zip(graph.inputs, fresh, strict=True))
    refusal = (
        f"The model was built for inputs of shape {[tuple(old.shape[1:]) for old in inputs]} and "
        f"cannot take {list(shapes)}: {{}}. Leave out --input-shape, or build it for that size."
    )
    if stock is None or not keras_api.is_stock_graph(model):
        raise InputError(refusal.format("it has a `call` of its own"))
    for node in graph.nodes:
        args, kwargs = node.bind(values)
        if node.fixed_training is not None and isinstance(node.operation, keras.Layer):
            kwargs = {**kwargs, "training": node.fixed_training}
        try:
            results = keras.tree.flatten(node.operation(*args, **kwargs))
        except (ValueError, TypeError, RuntimeError) as error:
            cause = f"{node.name!r} depends on the size ({first_line(error)})"
            raise InputError(refusal.format(cause)) from error
        values.update(zip(node.outputs, results, strict=False))
    outputs = [values[value_id] for value_id in graph.outputs]
    try:
        rebuilt = keras.Model(
            keras.tree.pack_sequence_as(stock.input, fresh),
            keras.tree.pack_sequence_as(stock.output, outputs),
            name=model.name,
        )
        # A symbolic call only asks layers for their output shapes. A trace checks the weights too.
        specs = [tf.TensorSpec((t.shape[0] or 2, *t.shape[1:]), t.dtype) for t in fresh]
        trace = tf.function(lambda inputs: rebuilt(inputs), autograph=False)
        trace.get_concrete_function(keras.tree.pack_sequence_as(stock.input, specs))
    except (ValueError, TypeError) as error:
        raise InputError(refusal.format(first_line(error))) from error
    if model.compiled:
        rebuilt.compile(**{**keras_fit.compile_arguments(model), "optimizer": model.optimizer})
    return rebuilt
