"""TextVectorization in ONNX operators, token for token.

ONNX cannot delete characters, and its lower-casing depends on the locale, while Keras's touches
only ASCII. So the text is split into characters, and the rest is arithmetic on their numbers. A
word gets its number by rounds of merging: its first and second symbols become one, its third and
fourth another, and so on. Each pair that occurs in the vocabulary has a number of its own and any
other is unknown, so no two words are confused, as they could be by a hash.
"""

import itertools
import string
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from shrink.export.custom_op import TOKENIZER, operator
from shrink.export.tracing import lookup
from shrink.internals import keras_api

_DROPPED, _GAP, _UNKNOWN = range(3)
_PAIR = 2**31  # the key of two symbols is first * _PAIR + second


def lookup_of(layer: keras.Layer) -> keras.Layer:
    return next(x for x in keras_api.all_layers(layer) if isinstance(x, layers.StringLookup))


def obstacle(layer: keras.Layer) -> str | None:
    """Why `call` cannot replace this TextVectorization's own, or None."""
    if type(layer) is not layers.TextVectorization:
        return "it is a subclass of TextVectorization"
    config = layer.get_config()
    for step in ("standardize", "split"):
        if not isinstance(config[step], str | None):
            return f"its `{step}` is a function of your own"
    if config["ragged"]:
        return "its output is ragged"
    if config["split"] is None and (config["ngrams"] or config["output_sequence_length"]):
        return "it joins or pads strings that it does not split"
    if config["split"] and config["output_mode"] == "one_hot":
        return "it gives a one-hot row for each token"
    return lookup.obstacle(lookup_of(layer))


def call(layer: keras.Layer, inputs: Any) -> Any:
    config, inner = layer.get_config(), lookup_of(layer)
    table, split, ngrams = lookup.Table.of(inner), config["split"], config["ngrams"] or 1
    widths = range(1, ngrams + 1) if isinstance(ngrams, int) else ngrams
    phrases = {_words(entry, split): number for entry, number in table.entries.items()}
    phrases = {words: n for words, n in phrases.items() if len(words) in widths and all(words)}
    symbols = _Symbols(word for words in phrases for word in words)
    texts = tf.reshape(inputs, [-1])
    row_count = tf.shape(texts, tf.int64)[0]
    rows, words = _numbered_words(texts, symbols, config["standardize"] or "", split)
    numbered = {tuple(symbols.words[word] for word in key): n for key, n in phrases.items()}
    groups = [_ngrams(rows, words, width, numbered, table.default) for width in widths]
    if split is None:
        ((rows, ids),), empty = groups, lookup.mask_id(inner)
        ids = tf.reshape(lookup.summed(rows, ids - empty, row_count) + empty, tf.shape(inputs))
        return lookup.in_output_mode(inner, tf.ensure_shape(ids, inputs.shape))
    if config["output_mode"] == "int":
        result = _padded(groups, row_count, config["output_sequence_length"])
    else:
        rows, ids = (tf.concat(list(parts), 0) for parts in zip(*groups, strict=True))
        result = lookup.in_bags(inner, rows, ids, row_count)
    if inputs.shape.rank > 2:
        sizes = [tf.shape(inputs)[:-1], tf.shape(result)[1:]]
        result, width = tf.reshape(result, tf.concat(sizes, 0)), result.shape[1]
        return tf.ensure_shape(result, [*inputs.shape[:-1], width])
    return tf.ensure_shape(result, [inputs.shape[0], None])


def _words(entry: str, split: str | None) -> tuple[str, ...]:
    """The tokens that Keras joins with spaces to make `entry`."""
    if split == "character":
        return tuple(entry[::2]) if " ".join(entry[::2]) == entry else ()
    return tuple(entry.split(" ")) if split else (entry,)


class _Symbols:
    """The numbers of a vocabulary's characters, of each round's pairs, and so of its words."""

    def __init__(self, words: Iterable[str]) -> None:
        fresh = itertools.count(_UNKNOWN + 1).__next__
        self.characters: dict[str, int] = defaultdict(fresh)
        self.rounds: list[dict[int, int]] = []
        spelt = {word: [self.characters[c] for c in word] for word in words}
        while longer := [symbols for symbols in spelt.values() if len(symbols) > 1]:
            pairs: dict[int, int] = defaultdict(fresh)
            for symbols in longer:
                odd = symbols[-1:] if len(symbols) % 2 else []
                both = zip(symbols[::2], symbols[1::2], strict=False)
                symbols[:] = [pairs[first * _PAIR + second] for first, second in both] + odd
            self.rounds.append(pairs)
        self.words = {word: symbol for word, (symbol,) in spelt.items()}


def _character_table(symbols: _Symbols, standardize: str, split: str | None) -> dict[str, int]:
    table = {**symbols.characters, "": _DROPPED}  # the Tokenizer's padding
    if "lower" in standardize:
        table |= {c: table.get(c.lower(), _UNKNOWN) for c in string.ascii_uppercase}
    if "strip_punctuation" in standardize:
        table |= dict.fromkeys(string.punctuation, _DROPPED)
    if split == "whitespace":
        table |= dict.fromkeys(string.whitespace, _GAP)
    return table


def _numbered_words(
    texts: Any, symbols: _Symbols, standardize: str, split: str | None
) -> tuple[Any, Any]:
    """The row and the number of every word in the batch, in order."""
    settings: dict[str, Any] = {"mark": 0, "mincharnum": 1, "pad_value": "", "tokenexp": "."}
    (characters,) = operator(TOKENIZER, [texts], [[None, None]], **settings)
    codes = lookup.encode(characters, _character_table(symbols, standardize, split), _UNKNOWN)
    row_ends = tf.fill([tf.shape(texts)[0], 1], tf.constant(_GAP, tf.int64))
    codes = tf.concat([codes, row_ends], 1)
    kept = tf.where(tf.not_equal(codes, _DROPPED))
    rows, codes = kept[:, 0], tf.gather_nd(codes, kept)
    after_gap = tf.equal(tf.concat([[_GAP], codes], 0)[:-1], _GAP)
    rows, codes, starts = _where(tf.not_equal(codes, _GAP), rows, codes, after_gap)
    if split == "character":
        return rows, codes
    firsts = tf.where(starts)[:, 0]
    places = _indices(codes) - tf.gather(firsts, tf.cumsum(tf.cast(starts, tf.int64)) - 1)
    for pairs in symbols.rounds:
        merged = lookup.encode(codes * _PAIR + _following(codes), pairs, _UNKNOWN)
        codes = tf.where(_following(places) > 0, merged, codes)
        codes, places = _where(tf.equal(places % 2, 0), codes, places // 2)
    # A word that is still in several symbols is longer than any in the vocabulary.
    codes = tf.where(_following(places) > 0, tf.constant(_UNKNOWN, tf.int64), codes)
    return tf.gather(rows, firsts), _where(tf.equal(places, 0), codes)[0]


def _ngrams(
    rows: Any, words: Any, width: int, phrases: dict[tuple[int, ...], int], default: int
) -> tuple[Any, Any]:
    """The row and the id of every run of `width` words."""
    spelt = {phrase: phrase[0] for phrase in phrases if len(phrase) == width}
    codes, last_rows = words, rows
    for place in range(1, width):
        pairs: dict[int, int] = defaultdict(itertools.count(_UNKNOWN + 1).__next__)
        spelt = {phrase: pairs[code * _PAIR + phrase[place]] for phrase, code in spelt.items()}
        words, last_rows = _following(words), _following(last_rows, -1)
        codes = lookup.encode(codes * _PAIR + words, pairs, _UNKNOWN)
    ids = lookup.encode(codes, {code: phrases[phrase] for phrase, code in spelt.items()}, default)
    if width > 1:
        rows, ids = _where(tf.equal(rows, last_rows), rows, ids)
    return rows, ids


def _padded(groups: Sequence[tuple[Any, Any]], row_count: Any, length: int | None) -> Any:
    """Each row's ids, one group after another, cut or padded to `length` or to the longest row."""
    parts, filled = [], tf.zeros([row_count], tf.int64)
    for rows, ids in groups:
        counts = lookup.summed(rows, tf.ones_like(rows), row_count)
        before = tf.cumsum(counts) - counts
        parts.append((rows, _indices(ids) + tf.gather(filled - before, rows), ids))
        filled += counts
    rows, places, ids = (tf.concat(list(part), 0) for part in zip(*parts, strict=True))
    width = tf.reduce_max(filled) if length is None else tf.constant(length, tf.int64)
    places, ids = _where(places < width, rows * width + places, ids)
    flat = lookup.summed(places, ids, row_count * width)
    # With allowzero, since a batch of empty texts has no columns.
    return operator("Reshape", [flat, tf.stack([row_count, width])], [[None, length]], allowzero=1)[
        0
    ]


def _where(mask: Any, *vectors: Any) -> list[Any]:
    indices = tf.where(mask)[:, 0]
    return [tf.gather(vector, indices) for vector in vectors]


def _following(vector: Any, last: int = 0) -> Any:
    return tf.concat([vector, [last]], 0)[1:]


def _indices(vector: Any) -> Any:
    return tf.range(tf.shape(vector, tf.int64)[0])
