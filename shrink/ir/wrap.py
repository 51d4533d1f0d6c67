"""Gives a subclassed model a Functional graph, in which it is the only layer."""

from collections.abc import Sequence
from typing import Any

import keras

from shrink.errors import InputError, first_line
from shrink.internals import keras_api
from shrink.ir import edit
from shrink.ir.workload import Shape


def recorded_dtypes(model: keras.Model, planned: Any) -> Any:
    """The inputs' types in their structure, from the model's graph, `planned` or its first call."""
    known = planned if keras_api.functional(model) is None else model.input
    if known is not None:
        return keras.tree.map_structure(lambda tensor: tensor.dtype, known)
    # Keras records the shapes of the first call, and not its types.
    built = keras_api.built_shape(model)
    return None if built is None else keras.tree.map_shape_structure(lambda _: "float32", built)


def symbolic_inputs(
    structure: Any,
    shapes: Sequence[Shape],
    dtypes: Sequence[str] | None = None,
    batch_size: int | None = None,
    stem: str | None = None,
) -> Any:
    """Inputs laid out as `structure`, whose leaves are their types unless `dtypes` is given.

    A dict's inputs are named by its keys. Others are numbered after `stem`, or named by Keras.
    """
    if structure is None or len(keras.tree.flatten(structure)) != len(shapes):
        structure = ["float32"] * len(shapes) if len(shapes) > 1 else "float32"
    inputs = []
    for index, (path, dtype) in enumerate(keras.tree.flatten_with_path(structure)):
        name = stem and "_".join(map(str, (stem, *path)))
        name = path[0] if isinstance(structure, dict) and len(path) == 1 else name
        dtype = dtypes[index] if dtypes else dtype
        inputs.append(keras.Input(shapes[index], batch_size, dtype, name=name))
    return keras.tree.pack_sequence_as(structure, inputs)


def with_graph(model: keras.Model, inputs: Any, *, as_layer: bool = True) -> keras.Model:
    """The graph of `model(inputs)`. A Sequential may instead be copied with an Input."""
    try:
        if not as_layer:
            return edit.with_input(model, inputs)
        return keras.Model(inputs, model(inputs), name=f"{model.name}_graph")
    except (ValueError, TypeError, RuntimeError) as error:
        flat = keras.tree.flatten(inputs)
        raise InputError(
            f"The model cannot be called on inputs of shape {[t.shape[1:] for t in flat]} and "
            f"type {[t.dtype for t in flat]}: {first_line(error)} Give data, or the shape of one "
            "sample as input_shape."
        ) from error
