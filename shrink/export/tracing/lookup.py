"""StringLookup and IntegerLookup in ONNX operators: a LabelEncoder, and the output modes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from shrink.export.custom_op import operator

_STOCK_CALLS = (layers.StringLookup.call, layers.IntegerLookup.call)


def is_stock(layer: keras.Layer) -> bool:
    return type(layer).call in _STOCK_CALLS


def takes_text(layer: keras.Layer) -> bool:
    return isinstance(layer, layers.StringLookup) and not layer.invert


def encode(keys: Any, entries: Mapping[Any, Any], default: int | str) -> Any:
    """`entries.get(key, default)` for each of `keys`."""
    given = "string" if keys.dtype == tf.string else "int64"
    made = "string" if isinstance(default, str) else "int64"
    entries = entries or {"" if given == "string" else 0: default}  # ONNX takes no empty list
    attributes: dict[str, Any] = {
        f"keys_{given}s": list(entries),
        f"values_{made}s": list(entries.values()),
        f"default_{made}": default,
    }
    kind = "ai.onnx.ml.LabelEncoder"
    return operator(kind, [keys], [keys.shape], tf.as_dtype(made), **attributes)[0]


@dataclass(frozen=True)
class Table:
    """The contents of a layer's hash table. It replaces that table in a trace."""

    entries: dict[Any, Any]
    default: Any

    @classmethod
    def of(cls, layer: keras.Layer) -> "Table":
        with tf.init_scope():
            keys, values = layer.lookup_table.export()
            # Whatever is none of the keys gives the default.
            unknown = b"".join(keys.numpy()) + b"?" if keys.dtype == tf.string else -(2**62)
            default = layer.lookup_table.lookup(tf.constant([unknown], keys.dtype))
            entries = sorted(zip(_listed(keys), _listed(values), strict=True))
            return cls(dict(entries), _listed(default)[0])

    def lookup(self, keys: Any) -> Any:
        return encode(keys, self.entries, self.default)


def _listed(tensor: Any) -> list[Any]:
    return [v.decode() if isinstance(v, bytes) else v for v in tensor.numpy().tolist()]


def obstacle(layer: keras.Layer) -> str | None:
    """Why `call` cannot replace this layer's own, or None."""
    if layer.num_oov_indices > 1 and not layer.invert:
        return "it hashes unknown values"
    try:
        Table.of(layer)
    except UnicodeDecodeError:
        return "its vocabulary is not in UTF-8"
    return None


def is_strict(layer: keras.Layer) -> bool:
    """Whether Keras raises on a value that is not in the vocabulary."""
    return not layer.num_oov_indices and not layer.invert


def call(layer: keras.Layer, inputs: Any) -> Any:
    table, inputs = Table.of(layer), tf.convert_to_tensor(inputs)
    keys = inputs if inputs.dtype == tf.string else tf.cast(inputs, tf.int64)
    entries = dict(table.entries)
    if layer.mask_token is not None and not layer.invert:
        entries[layer.mask_token] = mask_id(layer)
    elif layer.mask_token is not None:
        entries[0] = layer.mask_token
    if not is_strict(layer):
        return in_output_mode(layer, encode(keys, entries, table.default))
    # ONNX has no assertion, and would read an id of -1 as a table's last row. This Gather fails.
    ids = np.arange(max(entries.values()) + 1, dtype=np.int64)
    return in_output_mode(layer, tf.gather(ids, encode(keys, entries, len(ids))))


def depth(layer: keras.Layer) -> int:
    """The width of the output, in a mode other than int."""
    with tf.init_scope():
        return int(layer.max_tokens if layer.pad_to_max_tokens else layer.vocabulary_size())


def mask_id(layer: keras.Layer) -> int:
    return 0 if layer.output_mode == "int" else depth(layer)


def in_output_mode(layer: keras.Layer, ids: Any) -> Any:
    if layer.output_mode == "int":
        return ids
    if layer.output_mode == "one_hot":
        ids = tf.squeeze(ids, -1) if ids.shape.rank > 1 and ids.shape[-1] == 1 else ids
        return tf.cast(tf.one_hot(ids, depth(layer)), tf.int64)
    if ids.shape.rank > 2:
        counts = tf.reduce_sum(tf.one_hot(ids, depth(layer)), 1)
        return _weighted(layer, tf.cast(counts, tf.int64))
    if ids.shape.rank == 1:  # Keras takes it for a single sample
        return in_output_mode(layer, ids[None])[0]
    places = tf.where(ids < depth(layer))
    bags = in_bags(layer, places[:, 0], tf.gather_nd(ids, places), tf.shape(ids, tf.int64)[0])
    return tf.ensure_shape(bags, [ids.shape[0], None])


def in_bags(layer: keras.Layer, rows: Any, ids: Any, row_count: Any) -> Any:
    """multi_hot, count or tf_idf of a flat list of tokens, each with its row."""
    width = depth(layer)
    counts = summed(rows * width + ids, tf.ones_like(ids), row_count * width)
    return _weighted(layer, tf.reshape(counts, [-1, width]))


def _weighted(layer: keras.Layer, counts: Any) -> Any:
    if layer.output_mode == "tf_idf":
        with tf.init_scope():
            weights = np.asarray(layer.idf_weights_const)
        return tf.cast(counts, weights.dtype) * weights
    return tf.cast(counts > 0, tf.int64) if layer.output_mode == "multi_hot" else counts


def summed(places: Any, values: Any, size: Any) -> Any:
    """A vector of `size` zeros, with `values` added at `places`."""
    zeros = tf.zeros([size], tf.int64)
    return operator("ScatterElements", [zeros, places, values], [[None]], reduction="add")[0]
