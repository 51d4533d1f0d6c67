"""The inputs of a model that has no graph to state them, as a plan stores them."""

import json
from typing import Any

import keras


def describe_inputs(inputs: Any) -> str:
    """A structure of KerasTensors as JSON, with each as "int32:20,5"."""

    def text(tensor: keras.KerasTensor) -> str:
        return f"{tensor.dtype}:{','.join(map(str, tensor.shape[1:]))}"

    return json.dumps(keras.tree.map_structure(text, inputs))


def inputs_from(description: str) -> Any:
    def tensor(text: str) -> keras.KerasTensor:
        dtype, sizes = text.split(":")
        shape = [None if size == "None" else int(size) for size in sizes.split(",") if size]
        return keras.KerasTensor((None, *shape), dtype)

    return keras.tree.map_structure(tensor, json.loads(description))
