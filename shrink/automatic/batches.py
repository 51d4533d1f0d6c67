"""The size of a batch that Keras hands to a step, and its values as a sample to plan with."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.errors import InputError
from shrink.read.data.matching import LoadedData
from shrink.runtime.model import has_own_step


@dataclass(frozen=True)
class BatchShape:
    """Of what one device gets."""

    layout: str  # the places and types of its tensors
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, batch: Any) -> "BatchShape":
        leaves = keras.tree.flatten_with_path(batch if isinstance(batch, tuple) else (batch,))
        present = [(path, leaf) for path, leaf in leaves if leaf is not None]
        layout = repr([(path, _type_of(leaf)) for path, leaf in present])
        shapes = (getattr(leaf, "shape", ()) for _, leaf in present)
        return cls(layout, tuple(tuple(size or 0 for size in shape) for shape in shapes))

    @property
    def rows(self) -> int:
        return next((shape[0] for shape in self.shapes if shape), 0)

    def growth_over(self, other: "BatchShape") -> float:
        """At most how many times the working memory of a step on `other` this one takes."""
        if self.shapes == other.shapes and self.layout == other.layout:
            return 1.0
        is_alike = other.layout.startswith(self.layout[:-1])  # it may lack the targets
        pairs = list(zip(self.shapes, other.shapes, strict=False))
        if not is_alike or any(len(new) != len(old) for new, old in pairs):
            return math.inf
        ratios = [[max(a / max(b, 1), 1) for a, b in zip(*pair, strict=True)] for pair in pairs]
        # Attention grows with the square of a sample's size.
        return max((math.prod(each) * math.prod(each[1:]) for each in ratios), default=1.0)


def _type_of(leaf: Any) -> str:
    dtype = getattr(leaf, "dtype", None)
    is_composite = isinstance(leaf, tf.SparseTensor | tf.RaggedTensor)
    return f"{type(leaf).__name__ if is_composite else ''}{getattr(dtype, 'name', '')}"


def local_part(model: keras.Model, batch: Any) -> Any:
    """The first replica's share, which is the largest, with None for what is left out."""
    if model.distribute_strategy.num_replicas_in_sync > 1:
        batch = model.distribute_strategy.experimental_local_results(batch)[0]
    return keras.tree.map_structure(
        lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch
    )


def as_data(model: keras.Model, batch: Any) -> LoadedData:
    """One device's batch, as the data of a rewrite."""

    def array(leaf: Any) -> Any:
        if isinstance(leaf, tf.SparseTensor | tf.RaggedTensor):
            raise InputError("Its batches hold sparse or ragged tensors, which have no one size.")
        if leaf is None:
            return None
        values = np.array(leaf)
        # A loss may read NaN as "no label". A check cannot.
        is_float = values.dtype.kind == "f"
        return np.nan_to_num(values, copy=False, posinf=0, neginf=0) if is_float else values

    contents = keras.tree.map_structure(array, batch)
    if not has_own_step(model):
        contents = keras.utils.unpack_x_y_sample_weight(contents)
        if any(leaf is None for leaf in keras.tree.flatten(contents[0])):
            raise InputError("Its batches leave out an optional input.")
    return LoadedData(contents, BatchShape.of(batch).rows, [])


def bytes_on_device(batch: Any) -> int:
    """Of the tensors in the allocator that the step will use."""
    tensors = [leaf for leaf in keras.tree.flatten(batch) if isinstance(leaf, tf.Tensor)]
    device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return sum(t.shape.num_elements() * t.dtype.size for t in tensors if device in t.backing_device)
