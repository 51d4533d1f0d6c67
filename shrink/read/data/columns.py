"""One input's or output's data, and how its rows become what the model takes."""

import dataclasses
import math
from typing import Any, Literal

import keras
import numpy as np

from shrink.errors import InputError
from shrink.ir.data import SLICE_BYTES, Column, as_dense, check_finite
from shrink.ir.workload import Shape
from shrink.read.shapes import fits

LossKind = Literal["integer", "one-hot", "elementwise", "custom", "unknown"]


def as_given(name: str, array: Any, dtype: str | None = None) -> Column:
    if not array.shape or not array.shape[0]:
        raise InputError(f"The data for {name} has no rows. Give an array with one row a sample.")
    is_text = array.dtype.kind in "OSU"
    if dtype is not None and is_text != (dtype == "string"):
        raise InputError(
            f"The data for {name} is of type {array.dtype}, but the model takes {dtype}. "
            "Encode it as you did for training."
        )
    own = "string" if is_text else "float32" if array.dtype == np.float64 else array.dtype.name
    column = Column(name, array, tuple(array.shape[1:]), dtype or own)
    for rows in column.chunks():
        check_finite(name, rows)
    return column


def _reshaped(shape: Shape, pattern: tuple[int | None, ...]) -> Shape | None:
    """The one sensible way to read `shape` as `pattern`, if there is one."""
    candidates = [shape]
    if pattern[-1:] == (1,):
        candidates.append((*shape, 1))
    if pattern[:1] == (1,):
        candidates.append((1, *shape))
    if shape[-1:] == (1,):
        candidates.append(shape[:-1])
    # Flat rows and one-channel images have the same order. With more channels it is a guess.
    fixed = tuple(size for size in pattern if size is not None)
    flat, image = sorted((shape, fixed), key=len)
    is_plane = len(image) == 2 or (len(image) == 3 and 1 in (image[0], image[-1]))
    if len(flat) == 1 and is_plane and flat[0] == math.prod(image) and 1 not in image[1:-1]:
        candidates.append(fixed)
    return next((candidate for candidate in candidates if fits(candidate, pattern)), None)


def _wrong_shape(column: Column, pattern: tuple[int | None, ...]) -> InputError:
    return InputError(
        f"The data for {column.name} has shape {tuple(column.array.shape)}, so one sample is "
        f"{column.shape}, but the model needs {pattern}. Reshape the data."
    )


def input_column(array: Any, tensor: keras.KerasTensor, notes: list[str]) -> Column:
    column = as_given(f"the input {tensor.name!r}", array, tensor.dtype)
    pattern = tuple(tensor.shape[1:])
    shape = _reshaped(column.shape, pattern)
    if shape is None:
        raise _wrong_shape(column, pattern)
    if shape != column.shape:
        notes.append(f"Samples of shape {column.shape} are read as {shape} for {column.name}.")
    if "int" in tensor.dtype and not column.is_whole():
        raise InputError(
            f"The data for {column.name} holds fractions, but the model takes {tensor.dtype}. "
            "Give it whole numbers."
        )
    if array.dtype == np.uint8 and "float" in tensor.dtype:
        notes.append(f"The uint8 data for {column.name} is cast to {tensor.dtype}, not scaled.")
    return dataclasses.replace(column, shape=shape)


def loss_kind(loss: Any) -> LossKind:
    if loss is None:
        return "unknown"
    if isinstance(loss, str):
        name = loss
    elif str(getattr(loss, "__module__", "")).startswith("keras."):
        name = getattr(loss, "__name__", type(loss).__name__)
    else:
        return "custom"
    name = name.lower().replace("_", "")
    if name in ("ctc", "circle", "lossfunctionwrapper"):
        return "custom"
    if name.startswith("sparse"):
        return "integer"
    return "one-hot" if name.startswith(("categorical", "kld")) else "elementwise"


def _ignored_class(loss: Any) -> int | None:
    """Keras's own losses show it only in their config."""
    is_stock = isinstance(loss, keras.losses.Loss) and loss_kind(loss) != "custom"
    return (
        loss.get_config().get("ignore_class") if is_stock else getattr(loss, "ignore_class", None)
    )


def target_column(
    array: Any, name: str, tensor: keras.KerasTensor, loss: Any, notes: list[str]
) -> Column:
    kind, pattern = loss_kind(loss), tuple(tensor.shape[1:])
    column = as_given(f"the output {name!r}", array, None if kind == "custom" else "float32")
    if kind == "custom":  # it may take targets of any shape
        shape = _reshaped(column.shape, pattern) if not column.shape else None
        return dataclasses.replace(column, shape=shape or column.shape)
    classes = (pattern[-1] or 0) if pattern else 0
    same = _reshaped(column.shape, pattern)
    labels = _reshaped(column.shape, pattern[:-1]) if classes > 1 else None
    if same is not None and kind == "integer" and classes > 1 and _is_one_hot(column):
        notes.append(f"One-hot labels for {column.name} are read as integers, as its loss needs.")
        return dataclasses.replace(column, shape=same[:-1], dtype="int32", recode="to integer")
    if same is not None and not (kind == "integer" and classes > 1):
        return dataclasses.replace(column, shape=same)
    if labels is not None and column.is_whole():
        column.check_range(classes, "classes", _ignored_class(loss))
        if kind in ("integer", "unknown"):
            return dataclasses.replace(column, shape=labels, dtype="int32")
        notes.append(f"Integer labels for {column.name} are read as one-hot, as its loss needs.")
        return dataclasses.replace(column, shape=(*labels, classes), recode="to one-hot")
    if classes == 1 and fits(column.shape, (*pattern[:-1], 2)) and _is_one_hot(column):
        notes.append(f"One-hot labels of two classes for {column.name} are read as 0 and 1.")
        return dataclasses.replace(column, shape=(*column.shape[:-1], 1), recode="to integer")
    if labels is not None and kind == "integer":
        raise InputError(
            f"The labels for {column.name} hold fractions, but its loss takes class numbers. "
            "Give whole numbers, or choose another loss."
        )
    raise _wrong_shape(column, pattern[:-1] if kind == "integer" else pattern)


def _is_one_hot(column: Column) -> bool:
    count = max(SLICE_BYTES // (8 * math.prod(column.shape)), 1)
    head = as_dense(column.array[:count])
    return bool(np.isin(head, (0, 1)).all() and (head.sum(-1) == 1).all())
