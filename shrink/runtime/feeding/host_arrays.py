"""Arrays, memory maps, HDF5 data sets, frames and sparse matrices, read a batch at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import h5py
import keras
import numpy as np
import scipy.sparse
import tensorflow as tf
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def are_host_arrays(*structures: Any) -> bool:
    """Whether these are arrays that Keras would copy to the device whole."""
    leaves = [leaf for leaf in keras.tree.flatten(structures) if leaf is not None]
    if not all(_is_array(leaf) for leaf in leaves):
        return False
    return not all(tf.is_tensor(leaf) for leaf in leaves)


def _is_array(leaf: Any) -> bool:
    if scipy.sparse.issparse(leaf):
        return True
    return hasattr(leaf, "__array__") and len(getattr(leaf, "shape", ())) > 0


def _indexable(array: Any) -> Any:
    if scipy.sparse.issparse(array):
        return array.tocsr()
    if hasattr(array, "iloc") or isinstance(array, h5py.Dataset):
        return array
    return np.asarray(array)


def _read(array: Any, rows: Indices) -> NDArray[Any]:
    if scipy.sparse.issparse(array):
        part = array[rows]
        batch = part.astype(_fed_type(part.dtype)).toarray()
    elif hasattr(array, "iloc"):  # as in Keras, a Series is one column
        batch = array.iloc[rows].to_numpy().reshape(len(rows), -1)
        if batch.dtype == object:  # as nullable and mixed columns are
            batch = np.array(batch.tolist())
    elif isinstance(array, h5py.Dataset):  # HDF5 reads in ascending order only
        ascending, places = np.unique(rows, return_inverse=True)
        batch = array[ascending][places]
    else:
        batch = array[rows]
    return np.asarray(batch, _fed_type(batch.dtype))


def _fed_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind in "SU":
        return np.dtype(object)
    return np.dtype(keras.config.floatx()) if dtype.kind == "f" else dtype.newbyteorder("=")


@dataclass(frozen=True)
class HostArrays:
    """Some rows of `(x, y, sample_weight)`."""

    arrays: list[Any]  # an array given twice, as by an autoencoder, is here once
    places: Any  # the structure of a batch, with positions in `arrays` or None for leaves
    rows: range
    class_weight: Mapping[int, float] | None = None

    @classmethod
    def of(cls, x: Any, y: Any = None, sample_weight: Any = None) -> "HostArrays":
        if keras.tree.is_nested(y) and sample_weight is not None:
            sample_weight = _weight_for_each_output(y, sample_weight)
        data = keras.tree.lists_to_tuples(keras.utils.pack_x_y_sample_weight(x, y, sample_weight))
        leaves = [leaf for leaf in keras.tree.flatten(data) if leaf is not None]
        counts = [leaf.shape[0] for leaf in leaves]
        if len(set(counts)) > 1:
            raise ValueError(
                "Data cardinality is ambiguous. Make sure all arrays contain the same number of "
                f"samples. Received sizes: {counts}"
            )
        if not counts[0]:
            raise ValueError("The data has no rows.")
        distinct = {id(leaf): leaf for leaf in leaves}
        position = {key: index for index, key in enumerate(distinct)}
        places = keras.tree.map_structure(lambda leaf: position.get(id(leaf)), data)
        return cls([_indexable(leaf) for leaf in distinct.values()], places, range(counts[0]))

    def split(self, validation_split: float) -> tuple["HostArrays", "HostArrays"]:
        """The first rows for training, and the last for validation."""
        cut = math.floor(len(self.rows) * (1.0 - validation_split))
        if not 0 < cut < len(self.rows):
            raise ValueError(
                f"Training data contains {len(self.rows)} samples, which is not sufficient for "
                f"`validation_split={validation_split}`. Provide more data, or another value."
            )
        return replace(self, rows=self.rows[:cut]), replace(self, rows=self.rows[cut:])

    def weighted_by_class(self, class_weight: Mapping[Any, float]) -> "HostArrays":
        _, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self.places)
        if sample_weight is not None:
            raise ValueError("You cannot use `class_weight` and `sample_weight` at the same time.")
        if y is None or keras.tree.is_nested(y):
            raise ValueError("`class_weight` is only supported for Models with a single output.")
        if not isinstance(class_weight, Mapping):
            raise ValueError(f"`class_weight` must map classes to weights. Got: {class_weight}")
        weights = {int(label): weight for label, weight in class_weight.items()}
        return replace(self, places=(*self.places, len(self.arrays)), class_weight=weights)

    def batches(self, size: int) -> Iterator[Any]:
        """Batches of NumPy arrays, in order."""
        return map(self._packed, self._read_ahead(self._indices(size, False, 0)))

    def dataset(
        self, size: int, shuffle: bool | str = False, seed: Callable[[], int] = lambda: 0
    ) -> tf.data.Dataset:
        """A data set that holds no tensor but the batch in use. Each epoch asks for a `seed`."""
        count = len(self.rows)
        length = min(size, count) if count % size == 0 or count < size else None
        signature = tuple(
            tf.TensorSpec((length, *part.shape[1:]), tf.as_dtype(part.dtype))
            for part in self._flat_batch(np.array(self.rows[:1]))
        )
        dataset = tf.data.Dataset.from_generator(
            lambda: self._read_ahead(self._indices(size, shuffle, seed())),
            output_signature=signature,
        )
        dataset = dataset.map(tf.autograph.experimental.do_not_convert(lambda *p: self._packed(p)))
        known_length = tf.data.experimental.assert_cardinality(math.ceil(count / size))
        return dataset.apply(known_length).with_options(_unbuffered())

    def at(self, indices: tf.data.Dataset) -> tf.data.Dataset:
        """The batches whose rows a data set of `indices` names."""
        first = self._flat_batch(np.array(self.rows[:1]))

        @tf.autograph.experimental.do_not_convert
        def read(rows: tf.Tensor) -> Any:
            types = [tf.as_dtype(part.dtype) for part in first]
            parts = tf.nest.flatten(tf.numpy_function(self._flat_batch, [rows], types, False))
            for part, model in zip(parts, first, strict=True):
                part.set_shape((rows.shape[0], *model.shape[1:]))
            return self._packed(tuple(parts))

        return indices.map(read).with_options(_unbuffered())

    def _indices(self, size: int, shuffle: bool | str, seed: int) -> Iterator[Indices]:
        random = np.random.default_rng(abs(seed))
        order = np.arange(self.rows.start, self.rows.stop)
        if shuffle and shuffle != "batch":
            random.shuffle(order)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            yield random.permutation(rows) if shuffle == "batch" else rows

    def _read_ahead(self, batches: Iterable[Indices]) -> Iterator[tuple[NDArray[Any], ...]]:
        """Read the next batch while the present one is in use."""
        with ThreadPoolExecutor(1, thread_name_prefix="shrink-feeding") as reader:
            pending = []
            for rows in batches:
                pending.append(reader.submit(self._flat_batch, rows))
                if len(pending) > 1:
                    yield pending.pop(0).result()
            yield pending.pop().result()

    def _flat_batch(self, rows: Indices) -> tuple[NDArray[Any], ...]:
        parts = [_read(array, rows) for array in self.arrays]
        if self.class_weight is not None:
            parts.append(_weights_of_classes(parts[self.places[1]], self.class_weight))
        return tuple(parts)

    def _packed(self, parts: tuple[Any, ...]) -> Any:
        return keras.tree.map_structure(
            lambda place: None if place is None else parts[place], self.places
        )


def _unbuffered() -> tf.data.Options:
    options = tf.data.Options()
    options.autotune.enabled = False  # it would add a buffer of tensors
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return options


def _weight_for_each_output(y: Any, sample_weight: Any) -> Any:
    if keras.tree.is_nested(sample_weight):
        keras.tree.assert_same_structure(y, sample_weight)
        return sample_weight
    if tuple(sample_weight.shape[1:]) not in ((), (1,)):
        raise ValueError(
            "For a model with multiple outputs, a single `sample_weight` array must have one "
            "number for each sample. Otherwise pass one array for each output."
        )
    return keras.tree.map_structure(lambda _: sample_weight, y)


def _weights_of_classes(y: NDArray[Any], class_weight: Mapping[int, float]) -> NDArray[Any]:
    if y.ndim > 1:
        y = y[..., 0] if y.shape[-1] == 1 else y.argmax(axis=-1)
    labels, places = np.unique(np.round(y).astype(int), return_inverse=True)
    weights = np.array([class_weight.get(label, 1.0) for label in labels], keras.config.floatx())
    return weights[places].reshape(y.shape)
