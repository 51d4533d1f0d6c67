"""The user's data, matched to a model's inputs and outputs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from shrink.errors import InputError
from shrink.internals import keras_api
from shrink.ir.data import Column, Data
from shrink.read.data import columns
from shrink.read.data import sources as data_sources
from shrink.read.shapes import fits, symbolic
from shrink.runtime.analysis.graph import Graph

_USUAL_KEYS = (
    ("x", "y"),
    ("x_train", "y_train"),
    ("train_x", "train_y"),
    ("inputs", "targets"),
    ("images", "labels"),
    ("features", "labels"),
    ("x_val", "y_val"),
    ("x_test", "y_test"),
    ("arr_0", "arr_1"),
)


@dataclass(frozen=True)
class LoadedData:
    """A source that has been read once, as a generator can only be."""

    contents: Any
    batch_size: int | None  # of a data set
    notes: list[str]


def load_data(source: Any) -> Any:
    if source is None or isinstance(source, Data | LoadedData):
        return source
    if isinstance(source, str | os.PathLike):
        source = data_sources.load_file(source)
    if data_sources.is_data_set(source):
        return LoadedData(*data_sources.take_batches(source))
    return LoadedData(source, None, [])


def as_fit_gives(source: Any) -> Any:
    """The data's columns, unadapted, in the structure that `fit` would hand to a step."""

    def column(values: Any) -> Any:
        if isinstance(values, Mapping):
            return {key: column(value) for key, value in values.items()}
        if _is_nest(values):
            return tuple(map(column, values))
        if values is None:
            return None
        return columns.as_given("the step", data_sources.to_host(values))

    loaded = load_data(source)
    if isinstance(loaded, Data):
        return None
    if loaded.batch_size is not None:
        return column(loaded.contents)
    return keras.utils.pack_x_y_sample_weight(*map(column, _split(loaded.contents, [], [], [])))


def raw_parts(source: Any) -> tuple[Any, Any, Any]:
    """The inputs, targets and sample weights as arrays, whatever a model would make of them."""

    def arrays(values: Any) -> Any:
        if isinstance(values, Mapping):
            return {key: arrays(value) for key, value in values.items()}
        if isinstance(values, tuple):  # a list holds rows, as it does for a KerasHub task
            return tuple(map(arrays, values))
        return None if values is None else data_sources.to_host(values)

    x, y, weights = map(arrays, _split(source, [], [], []))
    return x, y, weights


def read_data(source: Any, model: keras.Model, *, loss: Any = None, targets: bool = True) -> Data:
    """Read a file, arrays or a data set. `loss` decides between integer and one-hot labels.

    With `targets`, the inputs may serve as the targets where the data has none.
    """
    if isinstance(source, Data):
        return source
    inputs, outputs = symbolic(model)
    input_names, output_names = _names(model)
    loaded = load_data(source)
    notes, batch_size = list(loaded.notes), loaded.batch_size
    x, y, weights = _split(loaded.contents, input_names, output_names, notes)

    arrays = _in_order(x, input_names, "input")
    if inputs:
        xs = [columns.input_column(a, t, notes) for a, t in zip(arrays, inputs, strict=True)]
        _check_indices(model, xs)
    else:
        xs = [columns.as_given(f"input {index + 1}", array) for index, array in enumerate(arrays)]
    losses = _for_each(loss, output_names)
    if y is None:
        ys = _inputs_as_targets(xs, outputs, losses, notes) if targets else None
    elif outputs:
        parts = zip(
            _in_order(y, output_names, "output"), output_names, outputs, losses, strict=True
        )
        ys = [columns.target_column(a, names[-1], t, one, notes) for a, names, t, one in parts]
    else:
        ys = [columns.as_given("the targets", array) for array in _in_order(y, [], "output")]

    weights = _sample_weights(weights, output_names)
    counts = {column.name: column.array.shape[0] for column in (*xs, *(ys or ()))}
    for weight in keras.tree.flatten(weights):
        if weight is not None:
            counts["sample_weight"] = len(columns.as_given("sample_weight", weight).array)
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{count:,} for {name}" for name, count in counts.items())
        raise InputError(f"The data has different numbers of rows: {found}. Make them agree.")
    return Data(xs, ys, weights, notes, batch_size)


def _names(model: keras.Model) -> tuple[list[list[str]], list[list[str]]]:
    """What each input and output may be called: its key in a dict, and its layer's name."""
    graph = keras_api.functional(model)
    if graph is None:
        return [], []

    def aliases(structure: Any, names: Sequence[str]) -> list[list[str]]:
        paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
        keys = [[key for key in path[-1:] if isinstance(key, str)] for path in paths]
        return [[*key, name] for key, name in zip(keys, names, strict=True)]

    input_names = [tensor.name for tensor in graph.inputs]
    return aliases(graph.input, input_names), aliases(graph.output, graph.output_names)


def _by_name(values: Mapping[str, Any], names: list[list[str]]) -> list[Any] | None:
    keys = [next((name for name in aliases if name in values), None) for aliases in names]
    return [values[key] for key in keys if key is not None] if keys and None not in keys else None


def _split(
    source: Any, inputs: list[list[str]], outputs: list[list[str]], notes: list[str]
) -> tuple[Any, Any, Any]:
    """Tell the inputs from the targets and the sample weights."""
    if isinstance(source, Mapping):
        keys = {str(key).lower(): key for key in source}
        weights = source.get("sample_weight")
        if (x := _by_name(source, inputs)) is not None:
            y = _by_name(source, outputs)
            return x, source[keys["y"]] if y is None and "y" in keys else y, weights
        for x_key, y_key in _USUAL_KEYS:
            if x_key in keys:
                y = source[keys[y_key]] if y_key in keys else _by_name(source, outputs)
                return source[keys[x_key]], y, weights
        if not inputs and isinstance(source, dict):
            return source, None, None
        if len(source) == 1:
            return next(iter(source.values())), None, None
        raise InputError(
            f"The data holds {sorted(source)}, and it is unclear which is the input. Name the "
            f"arrays x and y, or as the model's inputs {[names[0] for names in inputs]} and "
            f"outputs {[names[0] for names in outputs]}."
        )
    if not _is_nest(source):
        return source, None, None
    is_flat = not any(isinstance(part, list | tuple | Mapping) for part in source)
    if is_flat and len(inputs) != 1 and (len(source) == len(inputs) or isinstance(source, list)):
        return source, None, None
    is_pairs = all(isinstance(part, tuple) and len(part) == 2 for part in source)
    if is_pairs and len(inputs) == 1:  # as `keras.datasets` returns
        notes.append("The data is split already. Its first part is used.")
        return source[0][0], source[0][1], None
    if len(source) > 3:
        raise InputError(
            f"The data has {len(source)} parts. Give x, (x, y) or (x, y, sample_weight)."
        )
    x, y, weights = (*source, None, None)[:3]
    return x, y, weights


def _is_nest(value: Any) -> bool:
    """Whether `value` is a list or tuple of arrays, and not one array written as lists."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    is_scalar = isinstance(first, int | float | str | bytes | np.generic)
    is_empty = isinstance(first, list | tuple) and not first
    return isinstance(value, list | tuple) and not (is_scalar or is_empty)


def _leaves(values: Any) -> list[Any]:
    if isinstance(values, Mapping):
        values = [values[key] for key in sorted(values)]
    if _is_nest(values):
        return [leaf for value in values for leaf in _leaves(value)]
    return [values]


def _in_order(values: Any, names: list[list[str]], kind: str) -> list[Any]:
    if isinstance(values, Mapping) and names:
        named = _by_name(values, names)
        is_flat = not any(isinstance(value, Mapping | list) for value in values.values())
        if named is None and is_flat and max(len(names), len(values)) > 1:
            raise InputError(
                f"The data has the keys {sorted(values)}, but the model's {kind}s are "
                f"{[aliases[0] for aliases in names]}. Use those names."
            )
        values = named or values
    arrays = [data_sources.to_host(leaf) for leaf in _leaves(values)]
    if names and len(arrays) != len(names):
        raise InputError(
            f"The data has {len(arrays)} {kind} arrays, but the model's {kind}s are "
            f"{[aliases[0] for aliases in names]}. Give one array for each, under these names."
        )
    return arrays


def _for_each(value: Any, names: list[list[str]]) -> list[Any]:
    if isinstance(value, Mapping):
        return [next((value[name] for name in aliases if name in value), None) for aliases in names]
    if isinstance(value, list | tuple) and len(value) == len(names):
        return list(value)
    return [value] * len(names)


def _sample_weights(weights: Any, names: list[list[str]]) -> Any:
    if weights is None:
        return None
    parts = (
        _for_each(weights, names) if isinstance(weights, Mapping) and names else _leaves(weights)
    )
    arrays = [None if part is None else np.asarray(part, np.float32) for part in parts]
    return arrays[0] if len(arrays) == 1 else arrays


def _inputs_as_targets(
    xs: list[Column], outputs: list[Any], losses: list[Any], notes: list[str]
) -> list[Column] | None:
    matches = [[x for x in xs if fits(x.shape, tensor.shape[1:])] for tensor in outputs]
    classifies = any(columns.loss_kind(loss) in ("integer", "one-hot") for loss in losses)
    if not outputs or classifies or any(len(found) != 1 for found in matches):
        notes.append("The data has no targets, and its inputs are not used as targets.")
        return None
    notes.append("The data has no targets and the output has the input's shape: x is the target.")
    return [dataclasses.replace(found[0], dtype="float32") for found in matches]


def _check_indices(model: keras.Model, xs: list[Column]) -> None:
    graph = Graph(model)
    fed = dict(zip(graph.inputs, xs, strict=True))
    for node in graph.nodes:
        if type(node.operation) is keras.layers.Embedding and node.inputs[0] in fed:
            fed[node.inputs[0]].check_range(node.operation.input_dim, f"rows in {node.name!r}")
