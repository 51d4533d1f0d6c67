"""Gets arrays from files and data sets, without copying more than it must."""

import itertools
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import psutil
import scipy.sparse
import tensorflow as tf

from shrink.errors import InputError, ShrinkError, first_line
from shrink.read.files import containers, formats, user_code
from shrink.sizes import format_size

# What is taken from a data set, which may be endless.
DATA_SET_ROWS = 10_000
DATA_SET_BYTES = 500_000_000

_USUAL_NAMES = ("data", "load_data", "get_data", "make_data", "dataset", "get_dataset", "load")


class NamedArrays(Mapping[str, Any]):
    """The arrays of an .npz file, read when asked for and memory-mapped unless compressed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        self._members = {member.filename.removesuffix(".npy"): member for member in members}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> Any:
        member = self._members[name]
        try:
            if member.compress_type == zipfile.ZIP_STORED:
                return _map_array(self.path, containers.member_offset(self.path, member))
            _check_room(self.path, member.file_size)
            with zipfile.ZipFile(self.path) as archive, archive.open(member) as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise _unreadable(self.path, error) from None


def _check_room(path: Path, size: int) -> None:
    if size > psutil.virtual_memory().available:
        raise InputError(
            f"{path} expands to {format_size(size)}, more than the free memory. Save it without "
            "compression (`numpy.savez`), so that it can be memory-mapped."
        )


def _map_array(path: Path, offset: int) -> np.ndarray:
    with path.open("rb") as file:
        file.seek(offset)
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
        start = file.tell()
    if dtype.hasobject:
        raise _pickled(path)
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.memmap(path, dtype, "r", start, shape, "F" if is_fortran else "C")


def _pickled(path: Path) -> InputError:
    return InputError(
        f"{path} holds pickled Python objects, which shrink never loads. Save arrays of "
        "numbers, padded to one shape."
    )


def _unreadable(path: Path, error: Exception) -> InputError:
    if isinstance(error, InputError):
        return error
    # NumPy refuses pickles with a plain ValueError, which names this argument.
    return _pickled(path) if "allow_pickle" in str(error) else containers.damaged(path, error)


def load_file(source: Any) -> Any:
    """An array, named arrays, or whatever a data function returns."""
    path, function = user_code.split_function(source)
    head = formats.head_of(path, "data file")
    try:
        if head.startswith(b"\x93NUMPY"):
            return _map_array(path, 0)
        if head.startswith(b"PK"):
            arrays = NamedArrays(path)
            if not {"format", "shape", "data"} <= set(arrays):
                return arrays
            with zipfile.ZipFile(path) as archive:
                _check_room(path, sum(member.file_size for member in archive.infolist()))
            return scipy.sparse.load_npz(path)
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise _unreadable(path, error) from None
    if path.suffix != ".py":
        raise InputError(
            f"{path} is not data in a format that shrink knows. Give an .npz file with x and y, "
            "an .npy file, a SciPy sparse .npz, or file.py:function."
        )
    make = user_code.find_function(user_code.load_module(path), function, _USUAL_NAMES)
    if make is None:
        raise InputError(f"Name the function that returns the data, as in {path}:load_data.")
    with user_code.running(path):
        return make()


def to_host(value: Any) -> Any:
    """Something with a `shape` and rows to index: an array, a memory map or a CSR matrix."""
    if isinstance(value, tf.SparseTensor):
        if value.shape.rank != 2:
            return tf.sparse.to_dense(tf.sparse.reorder(value)).numpy()
        places = tuple(value.indices.numpy().T)
        return scipy.sparse.csr_matrix((value.values.numpy(), places), tuple(value.shape))
    if scipy.sparse.issparse(value):
        return value.tocsr()
    if isinstance(value, np.ndarray) or type(value).__module__.startswith("h5py"):
        return value
    try:
        if isinstance(value, tf.RaggedTensor):
            raise ValueError("it is ragged")
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The data is not an array ({first_line(error)}). Pad its samples to one shape."
        ) from None


def is_data_set(source: Any) -> bool:
    kinds = (tf.data.Dataset, keras.utils.PyDataset, Iterator)
    classes = {
        kind.__name__ for kind in type(source).__mro__ if kind.__module__ != "collections.abc"
    }
    return isinstance(source, kinds) or bool(classes & {"DataLoader", "Sequence"})


def take_batches(source: Any) -> tuple[Any, int, list[str]]:
    """The first batches of a data set joined into arrays, its batch size, and notes."""
    batches: list[list[Any]] = []
    structure, rows, size, notes = None, 0, 0, []
    try:
        for batch in batches_of(source):
            arrays = [to_host(leaf) for leaf in keras.tree.flatten(batch) if leaf is not None]
            if not all(array.shape for array in arrays):
                raise InputError("The data set yields single values. Batch it, as `fit` needs.")
            structure = batch if structure is None else structure
            batches.append(arrays)
            rows += arrays[0].shape[0]
            size += sum((a.data if scipy.sparse.issparse(a) else a).nbytes for a in arrays)
            if rows >= DATA_SET_ROWS or size >= DATA_SET_BYTES or len(batches) >= DATA_SET_ROWS:
                notes.append(f"The first {rows:,} rows of the data set are used.")
                break
    except ShrinkError:
        raise
    except Exception as error:
        raise InputError(
            f"The data set raised {type(error).__name__}: {first_line(error)}. Fix it, and try "
            "again."
        ) from error
    if not batches:
        raise InputError("The data set is empty. If it is a generator, pass a fresh one.")
    batch_size = max(batch[0].shape[0] for batch in batches)

    def shapes(batch: list[Any]) -> list[tuple[int, ...]]:
        return [array.shape[1:] for array in batch]

    largest = shapes(max(batches, key=lambda batch: sum(np.prod(s) for s in shapes(batch))))
    if any(shapes(batch) != largest for batch in batches):
        batches = [batch for batch in batches if shapes(batch) == largest]
        notes.append(
            f"The data set's batches differ in shape. The largest seen, {largest}, is used."
        )
    columns = (
        scipy.sparse.vstack(parts) if scipy.sparse.issparse(parts[0]) else np.concatenate(parts)
        for parts in zip(*batches, strict=True)
    )
    joined = [None if leaf is None else next(columns) for leaf in keras.tree.flatten(structure)]
    return keras.tree.pack_sequence_as(structure, joined), batch_size, notes


def batches_of(source: Any) -> Any:
    if isinstance(source, tf.data.Dataset):
        with tf.device("CPU:0"):
            source = iter(source)
    elif isinstance(source, keras.utils.PyDataset):
        count = source.num_batches
        return (source[index] for index in (itertools.count() if count is None else range(count)))
    return iter(source)
