"""Puts raw text or images through a KerasHub task's preprocessor, as the task's `fit` does."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.errors import InputError, first_line
from shrink.internals import hub
from shrink.ir.data import Data, as_dense
from shrink.read.data import sources
from shrink.read.data.matching import LoadedData, load_data, raw_parts, read_data

_ROWS = 32  # at a time, as in the task's own `fit`


def load_for(model: keras.Model, source: Any) -> Any:
    """`load_data`, with the rows as the model's `call` takes them."""
    if source is None or isinstance(source, Data | LoadedData) or not hub.preprocesses(model):
        return load_data(source)
    if isinstance(source, str | os.PathLike):
        source = sources.load_file(source)
    is_batched = sources.is_data_set(source)
    raw = sources.batches_of(source) if is_batched else _in_batches(raw_parts(source))
    contents, batch_size, notes = sources.take_batches(_preprocessed(model, b) for b in raw)
    return LoadedData(contents, batch_size if is_batched else None, notes)


def preprocessed_sample(model: keras.Model) -> Data | None:
    """A made-up row, for its shapes. None unless the preprocessor alone decides them."""
    if hub.preprocesses(model):
        for x in _made_up_inputs(getattr(model, "preprocessor", None)):
            with contextlib.suppress(InputError):
                found = read_data(_preprocessed(model, x), model, targets=False)
                return dataclasses.replace(found, notes=[])
    return None


def _made_up_inputs(preprocessor: Any) -> list[Any]:
    converter = getattr(preprocessor, "image_converter", preprocessor)
    has_tokenizer = getattr(preprocessor, "tokenizer", None) is not None
    if size := getattr(converter, "image_size", None):
        is_first = getattr(converter, "data_format", None) == "channels_first"
        image = np.zeros((1, 3, *size) if is_first else (1, *size, 3), "float32")
        return [] if has_tokenizer else [image]  # with both, the number of images is the user's
    if not has_tokenizer or getattr(preprocessor, "audio_converter", None) is not None:
        return []
    text = np.array(["a"])
    pairs = (("encoder_text", "decoder_text"), ("prompts", "responses"))
    return [text, *(dict.fromkeys(keys, text) for keys in pairs)]


def _in_batches(parts: tuple[Any, Any, Any]) -> Iterator[Any]:
    arrays = [array for array in keras.tree.flatten(parts) if array is not None]
    counts = sorted({array.shape[0] if array.shape else 0 for array in arrays})
    if not counts or not counts[0]:
        raise InputError("The data has no rows. Give a list or an array with one row a sample.")
    if len(counts) > 1:
        raise InputError(f"The data has different numbers of rows: {counts}. Make them agree.")

    def cut(rows: slice) -> Any:
        return keras.tree.map_structure(lambda a: None if a is None else as_dense(a[rows]), parts)

    return (cut(slice(start, start + _ROWS)) for start in range(0, counts[0], _ROWS))


def _preprocessed(model: keras.Model, batch: Any) -> tuple[Any, Any, Any]:
    def tensor(value: Any) -> Any:
        return tf.convert_to_tensor(value) if isinstance(value, np.ndarray) else value

    def array(value: Any) -> Any:
        return None if value is None else sources.to_host(value)

    # Only a tuple has parts: a list is a batch of texts.
    parts = batch if isinstance(batch, tuple) else (batch,)
    first = parts[0]
    if isinstance(first, str | bytes) or getattr(first, "shape", None) == ():
        raise InputError("The data set yields single values. Batch it, as `fit` needs.")
    try:
        with tf.device("CPU:0"):
            made = model.preprocess_samples(*keras.tree.map_structure(tensor, parts))
    except Exception as error:
        keys = f" with the keys {sorted(first)}" if isinstance(first, Mapping) else ""
        raise InputError(
            f"The task's preprocessor refuses the data{keys}: {first_line(error)} Give the raw "
            "text or images that its `fit` takes. For data that is preprocessed already, set the "
            "task's `preprocessor` to None."
        ) from error
    x, y, weights = keras.utils.unpack_x_y_sample_weight(keras.tree.map_structure(array, made))
    return x, y, weights
