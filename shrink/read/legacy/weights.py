"""Loads weights from the .h5 layout, in which each layer has a list of arrays."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from shrink.errors import InputError
from shrink.read.files.containers import text
from shrink.read.legacy.config import Origin
from shrink.read.legacy.graph import Part

# Keras 1 kept three arrays for each gate. This is where each of today's gates was.
_KERAS1_GATES = {"LSTM": (0, 2, 1, 3), "ConvLSTM2D": (0, 2, 1, 3), "GRU": (0, 1, 2)}


@dataclass(frozen=True, eq=False)
class StoredArray:
    """An array in a file, not yet read."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Any]

    @classmethod
    def of(cls, dataset: Any, name: str) -> "StoredArray":
        return cls(name, dataset.shape, lambda: dataset[()])


# For each variable's id, the array that it came from. The optimizer's state refers to these.
Sources = dict[int, StoredArray]


def mismatch(part: Part, detail: str) -> InputError:
    return InputError(
        f"The weights do not suit the layer {part.name!r}: {detail}. "
        "Use the weights that were saved with this architecture."
    )


def assign(part: Part, variable: keras.Variable, value: Any) -> None:
    value, shape = np.asarray(value), tuple(variable.shape)
    if part.kind.startswith("LocallyConnected") and value.size == np.prod(shape):
        value = value.reshape(shape)
    if value.shape != shape:
        raise mismatch(part, f"its {variable.name} is {shape}, and the file's is {value.shape}")
    variable.assign(value.astype(variable.dtype, copy=False))


def finish(layer: keras.Layer) -> None:
    if hasattr(layer, "finalize_state"):  # Normalization derives constants from its weights
        layer.finalize_state()


def variables_of(layer: keras.Layer, origin: Origin) -> list[keras.Variable]:
    """Trainable first. Only Keras 3 stores the states of a stateful recurrent layer."""
    variables = [*layer.trainable_weights, *layer.non_trainable_weights]
    return [variable for variable in variables if origin.major >= 3 or variable.name != "rnn_state"]


def names_in(group: Any, key: str) -> list[str]:
    """A list of names, which is split over numbered attributes when it is long."""
    keys = itertools.takewhile(group.attrs.__contains__, (f"{key}{n}" for n in itertools.count()))
    chunks = [group.attrs[chunk] for chunk in ([key] if key in group.attrs else keys)]
    return [text(name) for chunk in chunks for name in chunk]


def arrays_in(group: Any) -> list[StoredArray]:
    if "nb_params" in group.attrs:
        names = [f"param_{index}" for index in range(group.attrs["nb_params"])]
    else:
        names = names_in(group, "weight_names")
    return [StoredArray.of(_find(group, name), name) for name in names]


def _find(group: Any, name: str) -> Any:
    spellings = (name, name.replace("\\", "/"), name.replace("/", "\\"))
    return group[next((spelling for spelling in spellings if spelling in group), name)]


def load_lists(model: Part, group: Any, origin: Origin) -> Sources:
    """Match layers by name if the names agree, and else by order, as Keras does."""
    stored = {name: arrays_in(_find(group, name)) for name in names_in(group, "layer_names")}
    weightless = {part.name for part in model.children if part.kind.startswith(("Add", "Random"))}
    parts = [part for part in model.children if part.leaves()]
    weightless -= {part.name for part in parts}  # metrics and random generators had variables
    stored = {name: arrays for name, arrays in stored.items() if arrays and name not in weightless}
    if not model.children:
        parts = [Part.of(layer) for layer in model.layer.layers if layer.weights]
    if origin.major == 1 and len(stored) > len(parts):  # it listed nested Sequentials' layers flat
        parts = [flat for part in parts for flat in _flatten_chains(part)]
    if len(stored) != len(parts):
        raise InputError(
            f"The model has {len(parts)} layers with weights, and the file has weights for "
            f"{len(stored)}. Use the weights that were saved with this architecture."
        )
    by_name = stored.keys() == {part.name for part in parts}
    sources: Sources = {}
    for part, name in zip(parts, stored, strict=True):
        _load_part(part, stored[part.name if by_name else name], origin, sources)
    return sources


def _flatten_chains(part: Part) -> list[Part]:
    if part.kind != "Sequential":
        return [part] if part.leaves() else []
    return [flat for child in part.children for flat in _flatten_chains(child)]


def _load_part(part: Part, arrays: list[StoredArray], origin: Origin, sources: Sources) -> None:
    slots = [(leaf, var) for leaf in part.leaves() for var in variables_of(leaf.layer, origin)]
    if origin.major == 1 and len(arrays) > len(slots):  # each gate has its own arrays
        slots = [
            (leaf, variable)
            for leaf in part.leaves()
            for _ in _KERAS1_GATES.get(type(leaf.layer).__name__, (0,))
            for variable in variables_of(leaf.layer, origin)
        ]
    if len(slots) != len(arrays):
        raise mismatch(part, f"it has {len(slots)} arrays, and the file has {len(arrays)}")

    def agreement(order: list[tuple[Part, Any]]) -> int:
        return sum(
            (tuple(variable.shape) == array.shape) + (variable.name in array.name)
            for (_, variable), array in zip(order, arrays, strict=True)
        )

    # Most versions list a nested model's trainable weights first; a few go layer by layer.
    order = max(sorted(slots, key=lambda slot: not slot[1].trainable), slots, key=agreement)
    for leaf in part.leaves():
        own = [(v, array) for (owner, v), array in zip(order, arrays, strict=True) if owner is leaf]
        values = _convert(leaf, [array.read() for _, array in own], origin)
        for (variable, array), value in zip(own, values, strict=False):
            assign(leaf, variable, value)
            sources[id(variable)] = array
        finish(leaf.layer)


def _convert(part: Part, values: list[Any], origin: Origin) -> list[Any]:
    layer, kind = part.layer, type(part.layer).__name__
    if origin.major == 1 and len(values) == 3 * len(_KERAS1_GATES.get(kind, ())):
        gates = _KERAS1_GATES[kind]
        values = [np.concatenate([values[3 * g + i] for g in gates], axis=-1) for i in range(3)]
    if kind in ("LSTM", "GRU") and len(values) == 3:
        gate_count = 4 if kind == "LSTM" else 3
        if values[2].shape == (2 * gate_count * layer.units,):
            return _from_cudnn(values, gate_count)
    if kind in ("Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose", "ConvLSTM2D"):
        kernels = 2 if kind == "ConvLSTM2D" else 1
        values[:kernels] = [_kernel(part, kernel, origin) for kernel in values[:kernels]]
    return values


def _kernel(part: Part, kernel: Any, origin: Origin) -> Any:
    rank = len(part.layer.kernel_size)
    # A transposed convolution with channels first is run between two Permutes.
    is_first = part.layer.data_format == "channels_first" or part.chain[0] is not part.layer
    if origin.major == 1 and rank == 1 and kernel.ndim == 4:
        is_older = kernel.shape[:2] != (part.layer.kernel_size[0], 1)  # (out, in, length, 1)
        kernel = kernel[..., 0].T if is_older else kernel[:, 0]
    elif origin.major == 1:
        if is_first:
            kernel = kernel.transpose(*range(2, 2 + rank), 1, 0)
        if type(part.layer).__name__ == "Conv2DTranspose":
            kernel = kernel.swapaxes(-1, -2)
    # Theano convolves, where TensorFlow correlates.
    return np.flip(kernel, tuple(range(rank))) if origin.is_theano else kernel


def _from_cudnn(values: list[Any], gates: int) -> list[Any]:
    """cuDNN keeps each gate's matrices transposed, and two biases."""
    kernel, recurrent, bias = values
    kernel = np.hstack([k.T.reshape(k.shape, order="F") for k in np.hsplit(kernel, gates)])
    recurrent = np.hstack([k.T for k in np.hsplit(recurrent, gates)])
    return [kernel, recurrent, bias.reshape(2, -1).sum(0) if gates == 4 else bias.reshape(2, -1)]
