"""Lets the executors of one search share their proofs, which they otherwise each make anew.

A model that trains shares nothing: its layers may change between two steps.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras

from shrink.internals import keras_api
from shrink.runtime.analysis.graph import Graph, Node, ValueRef


@dataclass
class Proofs:
    """`likeness` is equal for layers of one class whose attributes and sublayers are alike."""

    likeness: Callable[[Any], Hashable]
    known: dict[Hashable, Any] = field(default_factory=dict)


_proofs = contextvars.ContextVar[Proofs | None]("proofs", default=None)


@contextlib.contextmanager
def sharing_proofs(likeness: Callable[[Any], Hashable]) -> Iterator[None]:
    """No layer may change inside."""
    token = _proofs.set(_proofs.get() or Proofs(likeness))
    try:
        yield
    finally:
        _proofs.reset(token)


def shared_proofs() -> Proofs | None:
    return _proofs.get()


def call_of(node: Node, graph: Graph, training: bool) -> Hashable:
    """All that a trace of the node depends on, but its layer."""
    inputs = list(dict.fromkeys(node.inputs))
    arguments = [
        (path, f"#{inputs.index(item.index)}" if isinstance(item, ValueRef) else _exactly(item))
        for path, item in keras.tree.flatten_with_path(node.arguments)
    ]
    tensors = graph.tensors_of((*inputs, *node.outputs))
    tensors += [keras_api.mask_of(tensor) for tensor in tensors]
    specs = [None if each is None else (each.shape, each.dtype) for each in tensors]
    mode = (
        training,
        node.is_training(training),
        node.context is None,
        node.bypasses_plan,
        node.autocast,
    )
    return tuple(arguments), repr(specs), settings_key(node.context and dict(node.context)), mode


def layer_of(node: Node) -> Hashable:
    """Equal only for the same layer, as long as nothing in it is replaced or frozen."""
    parts = tuple((part, part.trainable) for part in node.layers)
    return node.operation, parts, tuple(map(id, node.variables))


def settings_key(structure: Any) -> Hashable:
    """Equal for structures of equal plain values and the same objects."""
    return tuple((path, _exactly(item)) for path, item in keras.tree.flatten_with_path(structure))


def _exactly(value: Any) -> Hashable:
    is_plain = isinstance(value, bool | int | float | str | None)
    return repr(value) if is_plain else _Same(id(value), value)


@dataclass(frozen=True)
class _Same:
    """Equal for one object, which it keeps alive, so that no other gets its id."""

    address: int
    value: Any = field(compare=False)
