"""Puts other layers inside a user's blocks.

A block is never changed. It is copied shallowly, as is each block around it, and the copy's
attribute holds the new layer. What differs from the block's own making is marked, for saving.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras

from shrink.internals import keras_api, keras_copies
from shrink.runtime.capture.attributes import labels_in, own_attributes
from shrink.runtime.wrappers import Widened, unwrapped


class Mark(NamedTuple):
    """How a layer differs from the one that its block builds."""

    replacements: int = 0  # one after another
    policy: bool = False  # it is a clone with another dtype policy
    block_policy: bool = False  # it has another dtype policy, which its sublayers do not follow
    any_size: bool = False  # it is a nested model, whose inputs may now have any size
    inherited: tuple[str, ...] = ()  # the user's functions that it has from the block's own layer


class Refit(NamedTuple):
    """A change to a block itself, for the tensors that it will get."""

    policy: str | None = None
    any_size: bool = False  # on all axes but the first and the last


def mark_of(layer: keras.Layer) -> Mark:
    return Mark(*vars(layer).get("_shrink_mark", ()))


def marked(layer: keras.Layer, mark: Mark) -> keras.Layer:
    vars(layer)["_shrink_mark"] = tuple(mark)
    return layer


def parts_of(layer: keras.Layer) -> dict[keras.Layer, str]:
    """The sublayers with their labels. A model with a plan of its own looks after its parts."""
    return {} if "_shrink" in vars(layer) else labels_in(layer)


def walk(root: keras.Layer) -> Iterator[tuple[str, keras.Layer]]:
    """Each layer inside `root` once, with its first path. A `Widened` counts as what it wraps."""
    seen = {root}

    def visit(parts: Mapping[keras.Layer, str], prefix: str) -> Iterator[tuple[str, keras.Layer]]:
        for part, label in parts.items():
            if part not in seen:
                seen.add(part)
                yield prefix + label, part
                yield from visit(parts_of(unwrapped(part)), f"{prefix}{label}/")

    return visit(labels_in(root), "")


class Substitution:
    """Maps a layer to its replacement, to a copy that holds replacements, or else to itself."""

    def __init__(
        self,
        replacements: Mapping[keras.Layer, keras.Layer],
        refits: Mapping[keras.Layer, Refit] | None = None,
    ) -> None:
        self.copies: dict[keras.Layer, keras.Layer] = {}  # by the block that they are copies of
        self._known, self._refits = dict(replacements), refits or {}

    def __call__(self, layer: keras.Layer) -> keras.Layer:
        if layer not in self._known:
            self._known[layer] = layer  # in case one of its parts refers back to it
            swapped = {part: self(part) for part in parts_of(layer) if self(part) is not part}
            if swapped or layer in self._refits:
                self._known[layer] = self.copies[layer] = self._copy(layer, swapped)
        return self._known[layer]

    def _copy(self, block: keras.Layer, swapped: Mapping[keras.Layer, keras.Layer]) -> keras.Layer:
        if type(block) is Widened:
            return Widened(swapped.get(block.wrapped, block.wrapped))
        copy = keras_api.shallow_copy(block, type(block))
        keras_copies.swap_sublayers(copy, swapped)
        for name, value in own_attributes(block).items():
            if (new := _swapped_in(value, swapped)) is not value:
                keras.Layer.__setattr__(copy, name, new)
        refit = self._refits.get(block, Refit())
        if refit.policy:
            copy.dtype_policy = refit.policy
            marked(copy, mark_of(copy)._replace(block_policy=refit.policy != "float32"))
        if isinstance(block, keras.Model) and keras_api.functional(block) is not None:
            with warnings.catch_warnings(action="ignore"):  # the original gave them
                keras_copies.adopt_graph(copy, _replayed(block, swapped, refit))
            if refit.any_size:
                marked(copy, mark_of(copy)._replace(any_size=True))
        return copy


def _swapped_in(value: Any, swapped: Mapping[keras.Layer, keras.Layer]) -> Any:
    """`value` itself, unless it holds a layer to swap."""
    if isinstance(value, keras.Layer):
        return swapped.get(value, value)
    if not isinstance(value, dict | list | tuple):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_swapped_in(item, swapped) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    if hasattr(value, "_fields"):
        return value.__class__(*new)
    return new if isinstance(value, list) else tuple(new)


def _replayed(
    model: keras.Model, swapped: Mapping[keras.Layer, keras.Layer], refit: Refit
) -> keras.Model:
    """The graph of `model` with some layers swapped."""
    graph: Any = keras_api.functional(model)
    tensors = {}
    for tensor in graph.inputs:
        config = keras_api.origin_of(tensor)[0].get_config()
        if refit.policy and tensor.dtype == model.compute_dtype:
            config["dtype"] = keras.DTypePolicy(refit.policy).compute_dtype
        if refit.any_size and tensor.ndim > 2:
            config["batch_shape"] = (*[None] * (tensor.ndim - 1), tensor.shape[-1])
        tensors[id(tensor)] = keras.layers.InputLayer.from_config(config).output

    def current(structure: Any) -> Any:
        return keras.tree.map_structure(lambda item: tensors.get(id(item), item), structure)

    if isinstance(model, keras.Sequential):  # its graph may also hold the making of masks
        value = current(graph.input)
        for layer in model.layers:
            value = swapped.get(layer, layer)(value)
        return keras.Model(current(graph.input), value)
    for operation, args, kwargs, results in keras_api.layer_calls(model):
        made = swapped.get(operation, operation)(*current(args), **current(kwargs))
        tensors.update(zip(map(id, results), keras.tree.flatten(made), strict=True))
    return keras.Model(current(graph.input), current(graph.output))
