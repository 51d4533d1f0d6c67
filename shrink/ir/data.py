"""The user's data, as columns of rows on the host."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import numpy as np
import scipy.sparse

from shrink.errors import InputError

Shape = tuple[int, ...]

# A larger array is checked in evenly spread chunks when it is opened, and in full as it is used.
_CHECKED_BYTES = 256_000_000
SLICE_BYTES = 8_000_000


@dataclass(frozen=True)
class Column:
    """The array for one input or target. `take` adapts some rows to what the model takes."""

    name: str
    array: Any
    shape: Shape  # of one sample, once adapted
    dtype: str
    recode: Literal["to one-hot", "to integer"] | None = None

    def rows(self, indices: np.ndarray) -> Any:
        if isinstance(self.array, np.ndarray) or scipy.sparse.issparse(self.array):
            return self.array[indices]
        unique, places = np.unique(indices, return_inverse=True)  # h5py wants them in order
        return self.array[unique][places]

    def take(self, indices: np.ndarray) -> np.ndarray:
        batch = as_dense(self.rows(indices))
        if self.recode == "to one-hot":
            batch = batch.reshape(len(batch), *self.shape[:-1], 1) == np.arange(self.shape[-1])
        elif self.recode == "to integer":
            batch = batch.argmax(-1)
        with np.errstate(over="ignore"):
            batch = batch.astype(object if self.dtype == "string" else self.dtype, copy=False)
        check_finite(self.name, batch)
        return batch.reshape(len(batch), *self.shape)

    def chunks(self) -> list[np.ndarray]:
        """Views of the stored values: all of them, or a spread of a very large array."""
        array = self.array.data if scipy.sparse.issparse(self.array) else self.array
        row_bytes = max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1)
        step = max(SLICE_BYTES // row_bytes, 1)
        stride = step * max(math.ceil(len(array) * row_bytes / _CHECKED_BYTES), 1)
        return [array[start : start + step] for start in range(0, len(array), stride)]

    def is_whole(self) -> bool:
        kind = self.array.dtype.kind
        return kind in "biu" or (kind == "f" and all((p == p.round()).all() for p in self.chunks()))

    def check_range(self, count: int, what: str, ignored: int | None = None) -> None:
        for chunk in self.chunks():
            wrong = chunk[((chunk < 0) | (chunk >= count)) & (chunk != ignored)]
            if wrong.size:
                raise InputError(
                    f"The data for {self.name} holds {wrong.flat[0]}, but the model has {count} "
                    f"{what}. Number them from 0 to {count - 1}."
                )


def as_dense(batch: Any) -> np.ndarray:
    return np.asarray(batch.toarray() if scipy.sparse.issparse(batch) else batch)


def check_finite(name: str, values: np.ndarray) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        what = "NaNs" if np.isnan(values).any() else "infinite or overflowing values"
        raise InputError(f"The data for {name} holds {what}. Remove or fill them.")


Indices = Sequence[int] | np.ndarray | slice


@dataclass(frozen=True)
class Data:
    """Arrays on the host, as they were given. `take` adapts the rows that it is asked for."""

    inputs: list[Column]
    targets: list[Column] | None
    sample_weight: Any = None  # an array, or a list with one for each output
    notes: list[str] = field(default_factory=list)
    batch_size: int | None = None  # of a data set

    @property
    def x(self) -> list[Any]:
        return [column.array for column in self.inputs]

    @property
    def y(self) -> list[Any] | None:
        return None if self.targets is None else [column.array for column in self.targets]

    @property
    def rows(self) -> int:
        return int(self.inputs[0].array.shape[0])

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Of one adapted sample, for each input."""
        return tuple(column.shape for column in self.inputs)

    def take(self, indices: Indices) -> tuple[list[np.ndarray], list[np.ndarray] | None]:
        """Dense batches of the types and shapes that the model and its loss take."""
        rows = self._positions(indices)
        x = [column.take(rows) for column in self.inputs]
        return x, None if self.targets is None else [column.take(rows) for column in self.targets]

    def subset(self, indices: Indices) -> "Data":
        """A copy of some rows. Sparse data stays sparse."""
        rows = self._positions(indices)
        copies: dict[int, Any] = {}  # an autoencoder's targets are its inputs

        def cut(column: Column) -> Column:
            if id(column.array) not in copies:
                part = column.rows(rows)
                copies[id(column.array)] = np.asarray(part) if hasattr(part, "flags") else part
            return dataclasses.replace(column, array=copies[id(column.array)])

        return dataclasses.replace(
            self,
            inputs=[cut(column) for column in self.inputs],
            targets=self.targets and [cut(column) for column in self.targets],
            sample_weight=keras.tree.map_structure(
                lambda weight: None if weight is None else weight[rows], self.sample_weight
            ),
        )

    def _positions(self, indices: Indices) -> np.ndarray:
        if isinstance(indices, slice):
            return np.arange(*indices.indices(self.rows))
        return np.asarray(indices, dtype=np.int64)
