"""Cuts batches into rows, and joins their results on the host."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import keras_fit


def row_count(x: Any) -> int | None:
    """The length that all the arrays or tensors in `x` share, if that is what it holds."""
    leaves = [leaf for leaf in keras.tree.flatten(x) if leaf is not None]
    kinds = (np.ndarray, tf.Tensor, tf.RaggedTensor, tf.SparseTensor)
    counts = {
        leaf.shape[0] if isinstance(leaf, kinds) and len(leaf.shape) else None for leaf in leaves
    }
    return counts.pop() if len(counts) == 1 else None


def sliced(x: Any, start: int, stop: int) -> Any:
    def part(leaf: Any) -> Any:
        if isinstance(leaf, tf.SparseTensor):
            begin = [start] + [0] * (len(leaf.shape) - 1)
            return tf.sparse.slice(leaf, begin, [stop - start, *leaf.shape[1:]])
        return None if leaf is None else leaf[start:stop]

    with tf.device("CPU"):
        return keras.tree.map_structure(part, x)


def as_tensors(x: Any) -> Any:
    def tensor(leaf: Any) -> Any:
        return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

    return keras.tree.map_structure(tensor, x)


def on_host(output: Any) -> Any:
    if isinstance(output, tf.RaggedTensor | tf.SparseTensor):
        with tf.device("CPU"):
            return tf.nest.map_structure(tf.identity, output, expand_composites=True)
    return None if output is None else output.numpy()


def joined(results: list[Any]) -> Any:
    """Concatenate the results of several batches, and empty the list."""
    if len(results) == 1:
        return results.pop()
    structure = keras.tree.map_structure(lambda _: 0, results[0])
    columns = [list(column) for column in zip(*map(keras.tree.flatten, results), strict=True)]
    results.clear()
    return keras.tree.pack_sequence_as(structure, [concatenated(parts) for parts in columns])


def concatenated(parts: list[Any]) -> Any:
    first = parts[0]
    if first is None:
        return None
    is_array = isinstance(first, np.ndarray) and first.ndim
    if not is_array or any(part.shape[1:] != first.shape[1:] for part in parts):
        with tf.device("CPU"):
            tensors = [part if tf.is_tensor(part) else tf.constant(part) for part in parts]
            return on_host(keras_fit.concatenate_like_keras(tensors))
    # Each part is freed once it is copied, so the host never holds the results twice.
    end = sum(map(len, parts))
    whole = np.empty((end, *first.shape[1:]), first.dtype)
    while parts:
        part = parts.pop()
        whole[end - len(part) : end] = part
        end -= len(part)
    return whole
