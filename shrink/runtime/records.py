"""Stores the layers that were put inside a user's blocks, and puts them there again on loading.

The blocks' classes build the old layers from their configs. So a plan records each marked layer
by its path, and `restore` has it in place before the weights are read.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from shrink.internals import keras_api, keras_copies
from shrink.internals.patching import overriding
from shrink.runtime.clones import users_functions, with_policy
from shrink.runtime.substitution import Mark, Refit, Substitution, mark_of, marked, walk
from shrink.runtime.wrappers import Widened, unwrapped

# A "path", and any of "layer" with "inherited", "policy", "widened", "block_policy", "any_size".
Record = dict[str, Any]
_INHERITED = "<inherited>"


def records_of(model: keras.Model) -> tuple[Record, ...]:
    records = []
    for path, part in walk(model):
        layer = unwrapped(part)
        mark, policy = mark_of(layer), layer.dtype_policy.name
        fields = {
            "layer": mark.replacements and _serialized(layer, mark.inherited),
            "inherited": list(mark.inherited),
            "policy": mark.policy and policy,
            "widened": layer is not part,
            "block_policy": mark.block_policy and policy,
            "any_size": mark.any_size,
        }
        if record := {name: value for name, value in fields.items() if value}:
            records.append({"path": path, **record})
    return tuple(records)


@contextlib.contextmanager
def as_built(model: keras.Model) -> Iterator[None]:
    """Around the making of a config. Blocks must be built in float32, as their code expects."""
    layers = [unwrapped(part) for _, part in walk(model)]
    changed = [layer for layer in layers if mark_of(layer).block_policy]
    changed += [p for layer in layers if mark_of(layer).policy for p in keras_api.all_layers(layer)]
    policies = {layer: layer.dtype_policy for layer in changed}
    try:
        for layer in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies.items():
            layer.dtype_policy = policy


def restore(model: keras.Layer, records: Sequence[Record]) -> keras.Layer:
    """A copy of a built `model` with the recorded layers, whose weights are yet to be read."""
    layers, pending = dict(walk(model)), list(records)
    replacements, refits = {}, {}
    while pending:
        record = pending.pop(0)
        if (old := layers.get(path := record["path"])) is None:
            raise ValueError(
                f"This model was saved with a change to its layer '{path}', which its classes no "
                "longer build. Open it with the classes that it was saved with."
            )
        if (new := _restored(old, record)) is old:
            refits[old] = Refit(record.get("block_policy"), record.get("any_size", False))
            continue
        # These paths lead through the new layer, and not through the old one.
        if inside := [each for each in pending if each["path"].startswith(f"{path}/")]:
            pending = [each for each in pending if each not in inside]
            new = restore(new, [r | {"path": r["path"].removeprefix(f"{path}/")} for r in inside])
        replacements[old] = Widened(new) if record.get("widened") else new
    return Substitution(replacements, refits)(model)


def _restored(old: keras.Layer, record: Record) -> keras.Layer:
    layer, mark = old, Mark(policy="policy" in record)
    if "layer" in record:
        layer = _deserialized(record["layer"], old)
        mark = mark._replace(replacements=1, inherited=tuple(record.get("inherited", ())))
    elif mark.policy:
        if (clone := with_policy(old, record["policy"])) is None:
            raise ValueError(f"The layer '{record['path']}' cannot be made in {record['policy']}.")
        layer = clone
    return old if layer is old else marked(layer, mark)


def _serialized(layer: keras.Layer, inherited: Sequence[str]) -> Any:
    """A function of the user's may have no name to be stored by. Their class will supply it."""
    keys = {
        part: [key for key in users_functions(part) if key in inherited]
        for part in keras_api.all_layers(layer)
    }
    with contextlib.ExitStack() as stack:
        for part, own in keys.items():
            blanks = {k: keras.activations.linear if "activation" in k else None for k in own}
            stack.enter_context(overriding(part, **blanks))
        config = keras.saving.serialize_keras_object(layer)
    by_name = {(type(part).__name__, part.name): own for part, own in keys.items()}
    for entry in _dicts_in(config):
        if isinstance(inner := entry.get("config"), dict):
            own = by_name.get((entry["class_name"], inner.get("name")), [])
            inner.update(dict.fromkeys(own, _INHERITED))
    return config


def _deserialized(config: Any, old: keras.Layer) -> keras.Layer:
    config = copy.deepcopy(config)
    for entry in list(_dicts_in(config)):
        entry.update({key: getattr(old, key) for key in entry if entry[key] == _INHERITED})
    classes = {type(part).__name__: type(part) for part in keras_api.all_layers(old)}
    with keras_copies.building_at_once():
        return keras.saving.deserialize_keras_object(config, classes)


def _dicts_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _dicts_in(item)
