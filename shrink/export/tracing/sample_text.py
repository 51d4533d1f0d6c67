"""Strings from a model's vocabulary, written in the ways on which tokenizers disagree."""

import math
import string
from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from shrink.export.tracing import lookup, text

_LONG_WORDS = 40  # beyond the layer's own length, if it has one
_SOME_WORDS = ("text", "to", "read")


def sample_text(readers: Sequence[keras.Layer], shape: Sequence[int]) -> np.ndarray:
    """Rows of `shape` for an input that `readers` read. The first has a little of everything."""
    vectorizers = [x for x in readers if isinstance(x, layers.TextVectorization)]
    lookups = [x for x in readers if isinstance(x, layers.StringLookup)]
    words = [word for x in (*map(text.lookup_of, vectorizers), *lookups) for word in _known(x)]
    configs = [layer.get_config() for layer in vectorizers]
    length = max((config["output_sequence_length"] or 0 for config in configs), default=0)
    texts = _texts(words or _SOME_WORDS, length + _LONG_WORDS)
    if not any(config["split"] for config in configs):
        pairs = zip(_drawn(words or _SOME_WORDS, len(texts)), texts, strict=True)
        texts = [each for pair in pairs for each in pair]
    if strict := [set(_known(layer)) for layer in lookups if lookup.is_strict(layer)]:
        texts = _drawn(sorted(set.intersection(*strict)) or _SOME_WORDS, len(texts))
    rows = max(3, math.ceil(len(texts) / math.prod(shape)))
    return np.resize(np.array(texts, object), (rows, *shape))


def _known(layer: keras.Layer) -> list[str]:
    keys = layer.lookup_table.export()[0].numpy()
    return sorted(key.decode(errors="replace") for key in keys)


def _drawn(words: Sequence[str], count: int) -> list[str]:
    return [words[index] for index in np.random.default_rng(0).integers(len(words), size=count)]


def _texts(words: Sequence[str], long: int) -> list[str]:
    many = _drawn(words, long)
    a, b, c = many[:3]
    foreign = next((word for word in words if not word.isascii()), "café")
    longest = max(words, key=len)
    return [
        f"{a.upper()}, {foreign.upper()}\t{b}  qzxjv {c}!",
        "",
        " ".join(many),
        f"{a} {b} {c}",
        f"{b.title()} {c.upper()}",
        f"({a}) {b}-{c} {c[:1]}'{c[1:]} {string.punctuation} {a}",
        f"qzxjv {a}q {b[:-1]} {longest} {longest * 3} 42",
        f" {a}\n{b}\r\n{c}\v{a}\f{b} ",
        f"{foreign} {foreign.title()} {a}\N{NO-BREAK SPACE}{b} «{c}» İß 東京 🙂 {a}",
        " ?! ",
    ]
