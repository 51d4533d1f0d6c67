"""Random inputs of the right shapes and ranges."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from shrink.internals.keras_api import all_layers
from shrink.ir.workload import Shape
from shrink.runtime.analysis.graph import Graph

_SENTENCE_WORDS = 16


def random_inputs(
    model: keras.Model, shapes: Sequence[Shape], rows: int, seed: int = 0
) -> list[np.ndarray]:
    """One array for each of `model.inputs`. What feeds an Embedding holds valid indices."""
    rng = np.random.default_rng(seed)
    arrays = []
    for tensor, shape in zip(model.inputs, shapes, strict=True):
        if tensor.dtype == "string":
            arrays.append(_random_text(model, (rows, *shape), rng))
            continue
        size, vocabulary = (rows, *shape), min(_vocabularies(model, tensor), default=None)
        if tensor.name == "mask_positions":  # KerasHub's, which reach a table but index a sequence
            vocabulary = None
        if vocabulary or not keras.backend.is_float_dtype(tensor.dtype):
            pixels = tensor.dtype == "uint8"
            values: Any = rng.integers(vocabulary or (256 if pixels else 2), size=size)
        else:
            values = rng.random(size, dtype=np.float32)
        arrays.append(values.astype(tensor.dtype, copy=False))
    return arrays


def _random_text(model: keras.Model, size: Shape, rng: np.random.Generator) -> np.ndarray:
    """Known words: a sentence of the full length for a TextVectorization, and else one each."""
    kinds = (keras.layers.TextVectorization, keras.layers.StringLookup)
    reader = next((layer for layer in all_layers(model) if isinstance(layer, kinds)), None)
    words = (reader and reader.get_vocabulary(include_special_tokens=False)) or ["text"]
    config = reader.get_config() if reader else {}
    length = (config.get("output_sequence_length") or _SENTENCE_WORDS) if config.get("split") else 1
    drawn = np.array(words, object)[rng.integers(len(words), size=(math.prod(size), length))]
    return np.array([" ".join(row) for row in drawn], object).reshape(size)


def pad_some_rows(model: keras.Model, inputs: Sequence[np.ndarray]) -> None:
    """For a model that masks zeros: end every other row early, and mask nothing else.

    cuDNN takes no other masks.
    """
    layers = all_layers(model)
    masks_ids = any(getattr(layer, "mask_zero", False) for layer in layers)
    masks_zeros = any(isinstance(layer, keras.layers.Masking) for layer in layers)
    for array in inputs:
        is_ids = array.ndim == 2 and array.dtype.kind in "iuf" and (array % 1 == 0).all()
        if (is_ids and masks_ids) or (array.ndim == 3 and masks_zeros):
            array[array == 0] = 1
            array[1::2, (2 * array.shape[1] + 2) // 3 :] = 0


def _vocabularies(model: keras.Model, source: keras.KerasTensor) -> Iterator[int]:
    """The sizes of the tables that `source` reaches before any other layer with weights."""
    graph = Graph(model)
    reached = {graph.inputs[[id(tensor) for tensor in model.inputs].index(id(source))]}
    for node in graph.nodes:
        if reached.isdisjoint(node.inputs):
            continue
        layers = all_layers(node.operation)
        # input_dim and output_dim mark an Embedding, also in its int8 or low-rank form.
        sizes = [layer.input_dim for layer in layers if _is_table(layer)]
        # A float input of a larger layer is more likely features than indices.
        if _is_table(node.operation) or not keras.backend.is_float_dtype(source.dtype):
            yield from sorted(sizes)[:1]
        if not node.variables:
            reached.update(node.outputs)


def _is_table(layer: Any) -> bool:
    return all(isinstance(getattr(layer, name, None), int) for name in ("input_dim", "output_dim"))
