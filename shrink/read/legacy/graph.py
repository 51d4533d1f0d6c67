"""Wires up a model from a configuration in the form that `config.plain` gives."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras

from shrink.errors import InputError, ShrinkError, is_out_of_memory
from shrink.internals import keras_api, keras_io
from shrink.read.files import limits
from shrink.read.files.opened import Reading, gist
from shrink.read.legacy import ops as legacy_ops
from shrink.read.legacy.config import Origin
from shrink.read.legacy.layers import OUTPUT_SUFFIX, Recipe, make_layer
from shrink.runtime.legacy import AddLoss

Config = dict[str, Any]

_CONSTANT = "_CONSTANT_VALUE"
_INNER_LAYERS = {
    "TimeDistributed": ("layer",),
    "Bidirectional": ("layer", "backward_layer"),
    "RNN": ("cell",),
    "StackedRNNCells": ("cells",),
}


@dataclass(eq=False)
class Part:
    """A stored layer or model, and its Keras 3 form. Parts are in the file's order."""

    name: str
    kind: str
    recipe: Recipe | None = None  # None for inputs and bare operations
    children: list["Part"] = field(default_factory=list)

    @property
    def layer(self) -> Any:
        return self.recipe and self.recipe.layer

    @property
    def chain(self) -> list[keras.Layer]:
        return [*self.recipe.before, self.layer, *self.recipe.after] if self.recipe else []

    @classmethod
    def of(cls, layer: keras.Layer) -> "Part":
        """For a model that was not built from a stored configuration."""
        inner = layer.layers if keras_api.functional(layer) is not None else []
        if isinstance(layer, keras.layers.Bidirectional):
            inner = [layer.forward_layer, layer.backward_layer]
        return cls(layer.name, type(layer).__name__, Recipe(layer), [cls.of(one) for one in inner])

    def leaves(self) -> list["Part"]:
        """The innermost parts that have weights, each once."""
        if not self.children:
            return [self] if self.layer is not None and self.layer.weights else []
        return list(dict.fromkeys(leaf for child in self.children for leaf in child.leaves()))


class _NotYet(Exception):
    """A call needs a tensor that a later layer makes."""


class Assembler:
    """Builds the layers and nested models of a stored configuration, and connects them."""

    def __init__(self, origin: Origin, reading: Reading, functions: Config) -> None:
        self.origin, self.reading, self.functions = origin, reading, functions
        # Freezing a model changes the order of its weights, so it waits until they are loaded.
        self.frozen: list[keras.Model] = []
        self._shared: dict[Any, Part] = {}

    def part(self, entry: Config, source: Any = None) -> Part:
        """Make a layer or a model. `source` is the tensor that it will first be called on."""
        if (known := self._shared.get(entry.get("shared_object_id"))) is not None:
            return known
        kind, config = entry["class_name"], entry["config"]
        if isinstance(config, list):
            config = {"layers": config}
        if "input_layers" in config:
            part = self._functional(kind, config)
        elif kind == "Sequential":
            part = self._sequential(entry, config, source)
        else:
            part = self._layer(kind, dict(config), source)
        if part.children and isinstance(part.layer, keras.Model) and not config.get("trainable", 1):
            self.frozen.append(part.layer)
        if "shared_object_id" in entry:
            self._shared[entry["shared_object_id"]] = part
        return part

    def _layer(self, kind: str, config: Config, source: Any) -> Part:
        shape, children = getattr(source, "shape", None), []
        if kind == "TimeDistributed" and shape is not None:
            source = keras.KerasTensor((shape[0], *shape[2:]), source.dtype)

        def inner(entry: Config) -> keras.Layer:
            children.append(self.part(entry, source))
            chain = children[-1].chain
            return keras.Sequential(chain) if len(chain) > 1 else chain[0]

        for key in _INNER_LAYERS.get(kind, ()):
            if (stored := config.get(key)) is not None:
                config[key] = list(map(inner, stored)) if key == "cells" else inner(stored)
        if kind == "Lambda":
            config |= {key: self.functions[config[key]] for key in {"function", "mask"} & {*config}}
        # A wrapper that is told it is trainable would unfreeze the frozen layers inside it.
        if children and config.get("trainable"):
            del config["trainable"]
        recipe = make_layer(kind, config, shape, self.origin, self.reading)
        if kind == "Bidirectional":  # it copies the layers that it is given
            children = Part.of(recipe.layer).children
        return Part(recipe.layer.name, kind, recipe, children)

    def _input(self, config: Config, shape: Any = None) -> keras.KerasTensor:
        shape = shape or config.get("batch_input_shape") or config["batch_shape"]
        dtype = config.get("dtype") or "float32"
        if config.get("ragged"):
            raise InputError(f"The input {config.get('name')!r} is ragged. Pad it, and use a mask.")
        if isinstance(dtype, dict) or dtype.startswith("mixed"):
            dtype = "float32"
        is_sparse = bool(config.get("sparse"))
        return keras.Input(
            batch_shape=shape, dtype=dtype, sparse=is_sparse, name=config.get("name")
        )

    def _sequential(self, entry: Config, config: Config, source: Any) -> Part:
        entries = list(config["layers"])
        first = entries[0]["config"]
        shape = config.get("build_input_shape") or entry.get("build_config", {}).get("input_shape")
        if entries[0]["class_name"] == "InputLayer":
            inputs = self._input(entries.pop(0)["config"])
        elif stated := _first_input(entries[0]):
            name = f"{first['name']}_input" if "name" in first else None
            inputs = self._input({**stated, "name": name, "sparse": False})
        elif shape or source is not None:
            inputs = self._input({"dtype": getattr(source, "dtype", None)}, shape or source.shape)
        else:
            raise InputError(
                "The file does not say what shape the model's input has. Build the model in a .py "
                "file with a `keras.Input`, and pass this file with --weights."
            )
        children, value = [], inputs
        for inner in entries:
            part, value = self._call(None, inner, value, {})
            children.append(part)
        chain = [layer for part in children for layer in part.chain]
        model = keras.Sequential([inputs, *chain], name=config.get("name"))
        return Part(model.name, "Sequential", Recipe(model), children)

    def _functional(self, kind: str, config: Config) -> Part:
        if kind not in ("Functional", "Model"):
            self.reading.note(
                f"The model's class {kind!r} is read as its graph of layers, without any "
                "`train_step` or `call` of its own."
            )
        entries = {entry["name"]: entry for entry in config["layers"]}
        parts = {name: Part(name, entry["class_name"]) for name, entry in entries.items()}
        results: dict[str, list[list[Any]]] = defaultdict(list)
        first_index = self._first_indices(config, entries)

        def resolve(value: Any, offsets: dict[str, int]) -> Any:
            if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
                value, offsets = value["config"]["keras_history"], {}
            if _is_reference(value) and value[0] == _CONSTANT:
                return value[2]
            if _is_reference(value) and value[0] in entries:
                index = max(value[1] - offsets.get(value[0], 0), 0)
                if index >= len(results[value[0]]):
                    raise _NotYet(value[0])
                return results[value[0]][index][value[2]]
            if isinstance(value, dict):
                return {key: resolve(item, offsets) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(resolve(item, offsets) for item in value)
            return value

        # Each layer makes its calls in order, and waits for any layer whose result it lacks.
        waiting: dict[str, list[str]] = defaultdict(list)
        ready = list(entries)[::-1]
        while ready:
            name = ready.pop()
            entry, done = entries[name], len(results[name])
            if entry["class_name"] == "InputLayer":
                results[name] = [[self._input({**entry["config"], "name": name})]]
            for node in entry.get("inbound_nodes", [])[len(results[name]) :]:
                try:
                    first, rest, kwargs = resolve(_arguments(node), first_index)
                except _NotYet as missing:
                    waiting[missing.args[0]].append(name)
                    break
                known = parts[name] if parts[name].recipe else None
                parts[name], result = self._call(known, entry, first, kwargs, rest)
                results[name].append(keras.tree.flatten(result))
            if len(results[name]) > done:
                ready += waiting.pop(name, [])
        if waiting:
            raise InputError(
                f"The model's graph has a loop or a gap at the layer {next(iter(waiting))!r}. "
                "The file is damaged: copy or save it again."
            )

        inputs = resolve(config["input_layers"], first_index)
        outputs = resolve(config["output_layers"], first_index)
        flat = [
            legacy_ops.as_tensor(out, "output", self.reading) for out in keras.tree.flatten(outputs)
        ]
        auxiliary = [results[name][0][0] for name, part in parts.items() if part.kind == "AddLoss"]
        if auxiliary:
            name = next(_references(config["output_layers"]))[0] + OUTPUT_SUFFIX
            flat[0] = AddLoss(name=name)([flat[0], *auxiliary])
            self.reading.note(legacy_ops.NEEDS_SHRINK)
        outputs = keras.tree.pack_sequence_as(outputs, flat)
        model = keras.Model(_unwrap(inputs), _unwrap(outputs), name=config.get("name"))
        return Part(model.name, kind, Recipe(model), list(parts.values()))

    def _first_indices(self, config: Config, entries: Config) -> dict[str, int]:
        """The number of a nested model's first call: 1 if its Keras counted its construction."""
        configs = {name: entry["config"] for name, entry in entries.items()}
        models = {name for name, own in configs.items() if isinstance(own, list) or "layers" in own}
        if self.origin.major >= 3:
            return {name: 1 for name in models if "input_layers" in configs[name]}
        seen = defaultdict(list)
        nodes = [entry.get("inbound_nodes") for entry in entries.values()]
        for reference in _references([nodes, config["output_layers"]]):
            seen[reference[0]].append(reference[1])
        return {name: min(*seen[name], 1) for name in models & seen.keys()}

    def _call(
        self, part: Part | None, entry: Config, first: Any, kwargs: Config, rest: Any = ()
    ) -> tuple[Part, Any]:
        kind, config = entry["class_name"], entry["config"]
        name: Any = entry.get("name") or (config.get("name") if isinstance(config, dict) else kind)
        try:
            if kind in legacy_ops.OP_LAYERS:
                config = {**config, "name": name.replace("/", "_")}
                result = legacy_ops.call_op(kind, config, first, kwargs, self.reading)
                return Part(name, kind), result
            first, kwargs = keras.tree.map_structure(
                lambda leaf: legacy_ops.as_tensor(leaf, name, self.reading), (first, kwargs)
            )
            if kind in ("AddLoss", "AddMetric"):
                if kind == "AddMetric":
                    self.reading.note(f"The metric {config.get('metric_name')!r} was left out.")
                return Part(name, kind), first
            if self.origin.major >= 3 and "trainable" not in config and "layers" not in config:
                operation = keras_io.operation(kind, config)
                if operation is not None:
                    args, kwargs = _with_slices(((first, *rest), kwargs))
                    return Part(name, kind), operation(*args, **kwargs)
            first = _unwrap(first) if self.origin.major < 3 else first
            if part is None:
                if isinstance(config, dict) and name:  # Keras 3 forbids slashes in names
                    entry = {**entry, "config": {**config, "name": name.replace("/", "_")}}
                part = self.part(entry, keras.tree.flatten(first)[0])
                part.name = name or part.name
            return part, _apply(part.recipe, first, rest, kwargs)
        except (ShrinkError, RecursionError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The {kind} layer {name!r} cannot be rebuilt in Keras 3 ({gist(error)}). "
                f"If the file is intact, write a class {kind} for Keras 3 "
                "and pass it with --custom-objects."
            ) from error


def _apply(recipe: Any, first: Any, rest: Any, kwargs: Config) -> Any:
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    is_recurrent = isinstance(recipe.layer, keras.layers.RNN | keras.layers.Bidirectional)
    if is_recurrent and isinstance(first, list):  # Keras 2 stored initial states as inputs
        first, kwargs["initial_state"] = first[0], first[1:]
    for layer in recipe.before:
        first = layer(first)
    result = recipe.layer(first, *rest, **kwargs, **recipe.keywords)
    flat = keras.tree.flatten(result)
    for layer in recipe.after:
        flat[0] = layer(flat[0])
    return keras.tree.pack_sequence_as(result, flat)


def _arguments(node: Any) -> tuple[Any, Any, Config]:
    """A stored call's first argument, other positional arguments and keywords."""
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        return node["args"][0], node["args"][1:], node["kwargs"]
    # Keras 2 repeats the keywords beside every tensor in the first argument.
    keywords = [reference[3] for reference in _references(node) if len(reference) == 4]
    return node, [], keywords[0] if keywords else {}


def _is_reference(value: Any) -> bool:
    """Whether `value` is [layer, call, output] or [layer, call, output, keywords]."""
    is_short_list = isinstance(value, list | tuple) and len(value) in (3, 4)
    return is_short_list and isinstance(value[0], str) and type(value[1]) is int


def _references(value: Any) -> Iterator[Any]:
    if _is_reference(value):
        yield value
        value = value[3:]
    for item in limits.children(value):
        yield from _references(item)


def _unwrap(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _with_slices(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"start", "stop", "step"}:
        return slice(value["start"], value["stop"], value["step"])
    if isinstance(value, dict):
        return {key: _with_slices(item) for key, item in value.items()}
    return type(value)(map(_with_slices, value)) if isinstance(value, list | tuple) else value


def _first_input(entry: Config) -> Config | None:
    """The configuration that states the input's shape, which may be deep in the first layer."""
    config = entry["config"]
    if isinstance(config, dict) and (config.get("batch_input_shape") or config.get("batch_shape")):
        return config
    inner = config if isinstance(config, list) else config.get("layers")
    return _first_input(inner[0]) if inner else None
