"""Models that take strings."""

import json
import string
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.errors import ExportError, InputError
from shrink.export.tracing import text
from shrink.inference.api import export_onnx
from tests.helpers import fit_inference

pytestmark = pytest.mark.usefixtures("in_process")

WORDS = ["good", "bad", "film", "a", "Good", "don't", "café", "CAFÉ", "東京", "ab", "ba", "aba"]
CORPUS = [" ".join(WORDS), "good film", "a bad film, a very bad film", "a" * 37, "", "🙂 b a"]


def strange_texts():
    rng = np.random.default_rng(1)
    spaces = [*string.whitespace, *" " * 12, "\x1c", "\x85", "\xa0", "\u3000"]
    parts = [*WORDS * 2, *spaces * 2, *string.punctuation, *"ABÉßİ🙂\0", "a" * 36, "FILM", "good "]
    made = ["".join(parts[i] for i in rng.integers(len(parts), size=n % 30)) for n in range(200)]
    every = "".join(
        map(chr, [*range(0x800), *range(0x800, 0xD800, 97), *range(0xE000, 0x110000, 997)])
    )
    return np.array([*CORPUS, *WORDS, *made, every, "good film " * 500], object)


TEXTS = strange_texts()


def vectorizer(**settings):
    layer = layers.TextVectorization(name="words", **settings)
    layer.adapt(CORPUS)
    return layer


def head():
    return layers.Embedding(64, 8, mask_zero=True), layers.GRU(4), layers.Dense(2)


def without_markup(texts):
    return tf.strings.regex_replace(tf.strings.lower(texts), "<br />", " ")


def assert_same(got, expected):
    expected = tf.sparse.to_dense(expected) if isinstance(expected, tf.SparseTensor) else expected
    assert got.shape == tuple(expected.shape)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((), {}),
        ((1,), {"output_sequence_length": 5, "max_tokens": 6}),
        ((), {"standardize": None, "ngrams": 3}),
        ((), {"standardize": "lower", "ngrams": (2,), "output_sequence_length": 4}),
        ((1,), {"standardize": "strip_punctuation", "split": "character", "ngrams": 2}),
        ((1,), {"split": None}),
        ((1,), {"split": None, "output_mode": "one_hot"}),
        ((), {"output_mode": "multi_hot", "max_tokens": 50, "pad_to_max_tokens": True}),
        ((1,), {"output_mode": "count", "ngrams": 2}),
        ((), {"output_mode": "tf_idf", "ngrams": 2}),
        ((2, 1), {"output_sequence_length": 3}),
    ],
    ids=str,
)
def test_a_vectorizer_gives_the_tokens_that_keras_does(stack, file, shape, settings):
    layer = vectorizer(**settings)
    report = export_onnx(stack(shape, layer, dtype="string"), file.path, measure=False)
    assert not report.notes and "Tokenizer" in file.operators
    for batch in (TEXTS, TEXTS[1:3], np.array(["", ""], object), np.array(["?", " "], object)):
        batch = batch.reshape(-1, *shape)
        assert_same(file.run(batch)[0], layer(tf.constant(batch)))


@pytest.mark.parametrize(
    "settings",
    [
        {"mask_token": "a"},
        {"output_mode": "one_hot", "mask_token": ""},
        {"output_mode": "multi_hot", "mask_token": ""},
        {"output_mode": "count"},
        {"output_mode": "tf_idf", "idf_weights": np.arange(1.0, 4)},
    ],
    ids=str,
)
def test_a_string_lookup_in_each_mode(stack, file, settings):
    layer = layers.StringLookup(vocabulary=["good", "Good", "café"], **settings)
    export_onnx(stack((2,), layer, dtype="string"), file.path, measure=False)
    batch = np.array([["good", "good"], ["", "a"], ["Good", "café"], ["GOOD", "good "]], object)
    assert_same(file.run(batch)[0], layer(tf.constant(batch)))


def test_a_lookup_that_raises_on_an_unknown_word_still_does(stack, file):
    strict = layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=0)
    model = stack((1,), strict, layers.Embedding(2, 3), dtype="string")
    export_onnx(model, file.path, measure=False)
    known = np.array([["b"], ["a"]], object)
    assert_same(file.run(known)[0], model(tf.constant(known)))
    with pytest.raises(Exception, match="out of data bounds"):
        file.run(np.array([["c"]], object))


def test_an_output_may_be_a_label(stack, file):
    labels = layers.StringLookup(vocabulary=["no", "sí"], invert=True, num_oov_indices=0)
    best = layers.Lambda(lambda x: tf.argmax(x, -1), output_shape=())
    export_onnx(stack((2,), best, labels), file.path, measure=False)
    assert file.run(np.eye(2, dtype="float32"))[0].tolist() == ["no", "sí"]


class Classifier(keras.Model):
    def __init__(self, words):
        super().__init__()
        self.words, self.rest = words, keras.Sequential(head())

    def call(self, texts):
        return self.rest(self.words(texts))


def nested(words):
    texts = keras.Input((1,), dtype="string")
    inner = keras.Sequential([keras.Input((1,), dtype="string"), words])
    return keras.Model(texts, keras.Sequential(head())(inner(texts)))


@pytest.mark.parametrize("make", [nested, Classifier])
@pytest.mark.parametrize("standardize", ["lower", without_markup])
def test_a_vectorizer_is_found_however_the_model_is_written(file, make, standardize):
    words = vectorizer(standardize=standardize, output_sequence_length=6)
    model, texts = make(words), TEXTS[:, None]
    expected = model(tf.constant(texts))
    report = export_onnx(model, file.path, measure=False)
    if callable(standardize):
        assert "after the layer 'words'" in report.notes[0] and "standardize" in report.notes[0]
        assert [value.name for value in file.graph.input] == ["words"]
        texts = words(texts).numpy()
    assert_same(file.run(texts)[0], expected)


def test_only_the_strings_that_onnx_cannot_read_become_numbers(file):
    names = ("left", "right", "city", "shop", "loud")
    given = {name: keras.Input((1,), dtype="string", name=name) for name in names}
    given["price"] = keras.Input((1,), name="price")
    shared = vectorizer(split=tf.strings.bytes_split, output_sequence_length=4)
    hashed = layers.StringLookup(vocabulary=["a"], num_oov_indices=3, name="hashed")
    plain = layers.StringLookup(vocabulary=["A"], name="plain")
    upper = layers.Lambda(tf.strings.upper, output_shape=(1,), dtype="string")
    parts = [shared(given["left"]), shared(given["right"]), hashed(given["shop"]), given["price"]]
    parts += [layers.StringLookup(vocabulary=WORDS)(given["city"]), plain(upper(given["loud"]))]
    joined = layers.Concatenate()([keras.ops.cast(part, "float32") for part in parts])
    model = keras.Model(given, layers.Dense(2)(joined))
    report = export_onnx(model, file.path, measure=False)
    x = {name: tf.constant(TEXTS[n : n + 20, None]) for n, name in enumerate(names)}
    x["price"] = tf.random.normal((20, 1))
    feed = {
        "city": TEXTS[2:22, None],
        "words": shared(x["left"]).numpy(),
        "plain": plain(upper(x["loud"])).numpy(),
        "price": x["price"].numpy(),
        "words_1": shared(x["right"]).numpy(),
        "hashed": hashed(x["shop"]).numpy(),
    }
    assert len(report.notes) == 4 and "StringUpper" in str(report)
    assert any("'words_1'" in note and "'right'" in note for note in report.notes)
    assert_same(file.run(*(feed[value.name] for value in file.graph.input))[0], model(x))


@pytest.mark.parametrize("rule", ["ascii_uppercase", "punctuation", "whitespace"])
def test_a_wrong_tokenizer_is_caught_though_the_data_is_plain(stack, file, monkeypatch, rule):
    faulty = type("Faulty", (), {**vars(string), rule: " " * (rule == "whitespace")})
    monkeypatch.setattr(text, "string", faulty)
    model = stack((), vectorizer(output_sequence_length=6), *head(), dtype="string")
    with pytest.raises(ExportError, match="differs from Keras"):
        export_onnx(model, file.path, data=["good film"] * 4, measure=False)


@pytest.mark.parametrize("precision", ["float16", "int8"])
@pytest.mark.parametrize("standardize", ["lower", without_markup])
def test_fewer_bits_are_scored_on_a_data_set_of_text(stack, file, precision, standardize):
    words = vectorizer(standardize=standardize)
    rest = layers.Embedding(64, 256), layers.GlobalMaxPooling1D(), layers.Dense(64)
    model, texts = stack((), words, *rest, dtype="string"), TEXTS[:64]
    expected = model(tf.constant(texts)).numpy()
    data = tf.data.Dataset.from_tensor_slices((texts, expected + 0.1)).batch(16)
    report = export_onnx(model, file.path, precision=precision, data=data, measure=False)
    assert report.precision == precision
    assert report.quality["before"] == pytest.approx(0.01, rel=1e-3)
    (got,) = file.run(words(texts).numpy() if callable(standardize) else texts)
    np.testing.assert_allclose(got, expected, atol=0.01)


@pytest.mark.parametrize("standardize", ["lower", without_markup])
def test_an_inference_budget_takes_a_text_model(stack, file, standardize):
    words = vectorizer(standardize=standardize, output_sequence_length=64)
    rest = layers.Embedding(64, 8), layers.Dense(1024, "tanh"), layers.GlobalMaxPooling1D()
    model = stack((), words, *rest, dtype="string")
    plan = fit_inference(model, file.path, budget=60 * 10**6, batch_size=256)
    assert plan.measured_peak_bytes < 60e6 < plan.before_peak_bytes and plan.tier == "exact"
    (got,) = file.run(words(TEXTS).numpy() if callable(standardize) else TEXTS)
    assert_same(got, model(tf.constant(TEXTS)))


def test_what_cannot_be_exported_names_its_layer(stack, file):
    with pytest.raises(InputError, match="'new' has no vocabulary"):
        export_onnx(stack((), layers.TextVectorization(name="new"), dtype="string"), file.path)
    with pytest.raises(ExportError, match="'words' gives a ragged"):
        export_onnx(stack((), vectorizer(ragged=True), dtype="string"), file.path)
    with pytest.raises(InputError, match="'words' grows with the longest text"):
        fit_inference(stack((), vectorizer(), *head(), dtype="string"), file.path, budget=10**9)
    assert not list(file.path.parent.iterdir())


def test_strings_that_must_be_numbers_need_data(stack, file):
    parse = layers.Lambda(tf.strings.to_number, output_shape=(1,), name="parse")
    model = stack((1,), parse, layers.Dense(2), dtype="string")
    with pytest.raises(InputError, match="Pass --data"):
        export_onnx(model, file.path, measure=False)
    export_onnx(model, file.path, data=np.array(["1.5", "2"]), measure=False)
    assert_same(file.run(np.array([[7]], "float32"))[0], model(tf.constant([["7"]])))


def test_the_command_exports_a_saved_text_model(stack, file):
    model = stack((1,), vectorizer(output_sequence_length=6), *head(), dtype="string")
    model.save(file.path.with_suffix(".keras"))
    command = [sys.executable, "-m", "shrink", "export", "model.keras", "--json"]
    done = subprocess.run(command, cwd=file.path.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["latency_seconds"] > 0
    assert_same(file.run(TEXTS[:, None])[0], model(tf.constant(TEXTS[:, None])))
