"""A Keras model as a function of named tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras

from shrink.internals import keras_api
from shrink.runtime.analysis.graph import Graph


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Signature:
    """What is traced and compared: `call`, with the names and types that the file will have."""

    model: keras.Model  # Functional or Sequential
    inputs: tuple[Port, ...]
    output_names: tuple[str, ...]
    call: Callable[[Sequence[Any]], list[Any]]  # at inference, on flat lists


def signature_of(model: keras.Model) -> Signature:
    graph: Any = keras_api.functional(model)
    names = unique(_names(graph.input, [tensor.name for tensor in model.inputs]))
    inputs = tuple(
        Port(name, tensor.dtype, tuple(tensor.shape))
        for name, tensor in zip(names, model.inputs, strict=True)
    )
    output_names = unique(_names(graph.output, graph.output_names), taken=names)

    def call(tensors: Sequence[Any]) -> list[Any]:
        packed = keras.tree.pack_sequence_as(graph.input, list(tensors))
        return list(keras.tree.flatten(model(packed, training=False)))

    return Signature(model, inputs, tuple(output_names), call)


def _names(structure: Any, defaults: Sequence[str]) -> list[str]:
    """A dict's keys where there are any, since callers of the Keras model use those."""
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    return [
        "_".join(map(str, path)) if any(isinstance(key, str) for key in path) else default
        for path, default in zip(paths, defaults, strict=True)
    ]


def unique(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    used, result = set(taken), []
    for name in names:
        candidate, number = name, 0
        while candidate in used:
            number += 1
            candidate = f"{name}_{number}"
        used.add(candidate)
        result.append(candidate)
    return result


def with_free_axes(signature: Signature) -> Signature:
    """The same calls on samples of any length, height and width. Some layers will refuse."""
    graph = Graph(signature.model)

    def call(tensors: Sequence[Any]) -> list[Any]:
        values = dict(zip(graph.inputs, tensors, strict=True))
        for node in graph.nodes:
            node.run(values, training=False)
        return [values[number] for number in graph.outputs]

    def freed(port: Port) -> Port:
        axes = spatial_axes(port.shape)
        return replace(
            port, shape=tuple(None if i in axes else n for i, n in enumerate(port.shape))
        )

    return replace(signature, inputs=tuple(map(freed, signature.inputs)), call=call)


def spatial_axes(shape: Sequence[int | None]) -> range:
    """Those between the batch and the channels. Tokens have no channels."""
    return range(1, max(len(shape) - 1, min(len(shape), 2)))
