import json
import pickle
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st

from shrink.errors import InputError, ShrinkError
from shrink.read import convert as legacy
from shrink.read.files import limits
from shrink.read.files.opened import Reading
from shrink.read.legacy.config import Origin
from shrink.read.model import open_model


def dense(library):
    return library.Sequential([library.Input((50,)), library.layers.Dense(50)])


def refused(source, message, **options):
    with pytest.raises(InputError, match=message):
        open_model(source, **options)


def as_json(tmp_path, config):
    (tmp_path / "m.json").write_text(json.dumps(config))
    return tmp_path / "m.json"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (pickle.dumps({"weight": 1}, 2), "PyTorch"),
        (b"\x08\x08\x12\x07pytorch", "ONNX"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"some words", "not a model"),
        (b'{"class_name": ', "not valid JSON"),
        (b'{"hidden_size": 768}', "does not describe a Keras model"),
        (b'{"a":' + b"[" * 200 + b"]" * 200 + b"}", "nested deeper"),
        (b'{"a":' + b"[" * 100_000, "nested deeper"),
        (b'{"config": {"layers": [' + b"{}," * limits.LAYERS + b"{}]}}", "20,001 layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, message):
    if content is not None:
        (tmp_path / "m.h5").write_bytes(content)
    refused(tmp_path / "m.h5", message)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_a_truncated_file_is_refused(tmp_path, suffix):
    dense(keras).save(path := tmp_path / f"m{suffix}")
    path.write_bytes(path.read_bytes()[:-2000])
    refused(path, "truncated or damaged")


def test_a_flipped_bit_in_an_archives_weights_is_noticed(tmp_path):
    model = dense(keras)
    model.save(path := tmp_path / "m.keras")
    content = bytearray(path.read_bytes())
    content[content.index(model.get_weights()[0].tobytes())] ^= 1
    path.write_bytes(content)
    refused(path, "truncated or damaged")


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("../assets/x", 1, "leads out"), ("/tmp/x", 1, "leads out"), ("zeros", 10**7, "would expand")],
)
def test_an_archive_stays_within_its_bounds(tmp_path, monkeypatch, name, size, message):
    monkeypatch.setattr(limits, "EXPANSION_FLOOR", 10**6)
    dense(keras).save(path := tmp_path / "m.keras")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    refused(path, message)


def test_a_pytorch_archive_a_plain_saved_model_and_a_huge_config_are_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    refused(tmp_path / "m.pt", "PyTorch")
    tf.saved_model.save(tf.Module(), tmp_path / "plain")
    refused(tmp_path / "plain", "without Keras's record")
    refused(object(), "Give a Keras model")
    monkeypatch.setattr(limits, "CONFIG_BYTES", 100)
    dense(keras).save(tmp_path / "m.keras")
    refused(tmp_path / "m.keras", "configuration takes")


@pytest.mark.parametrize("how", ["link", "storage", "virtual", "hollow"])
def test_an_hdf5_file_cannot_reach_other_files_or_expand_without_end(tmp_path, how):
    dense(tf_keras).save(path := tmp_path / "m.h5")
    other = str(tmp_path / "other")
    with h5py.File(path, "r+") as file:
        if how == "link":
            file["model_weights/x"] = h5py.ExternalLink(other, "/")
        elif how == "storage":
            file.create_dataset("x", (4,), "u1", external=[(other, 0, 4)])
        elif how == "virtual":
            layout = h5py.VirtualLayout((4,), "u1")
            layout[:] = h5py.VirtualSource(other, "x", (4,))
            file.create_virtual_dataset("x", layout)
        else:
            file.create_dataset("x", (10**10,), "u1", chunks=True)
    refused(path, "would expand" if how == "hollow" else "may not read other files")


def test_a_configuration_cannot_read_files_or_call_more_than_arithmetic(tmp_path):
    inputs = tf_keras.Input(3)
    text = tf_keras.Model(inputs, tf.abs(inputs)).to_json()
    for function in ("io.read_file", "raw_ops.ReadFile", "math._sys.exit", "py_function"):
        config = json.loads(text.replace('"math.abs"', json.dumps(function)))
        refused(as_json(tmp_path, config), "does not run from a file", trust_code=True)

    stack = [keras.layers.IntegerLookup(vocabulary=[1]), keras.layers.Lambda(keras.ops.abs)]
    config = json.loads(keras.Sequential([keras.Input((1,)), *stack]).to_json())
    lookup, call = (layer["config"] for layer in config["config"]["layers"][1:])
    # As a recent Keras stores it. Keras 3.13 leaves out the module, and cannot open that itself.
    call["function"] |= {"module": "keras.ops", "config": "abs", "registered_name": "abs"}
    assert open_model(as_json(tmp_path, config)).model.built
    call["function"] |= {"module": "keras.utils", "config": "get_file"}
    refused(as_json(tmp_path, config), "not arithmetic")
    lookup["vocabulary"] = str(tmp_path / "words")
    refused(as_json(tmp_path, config), "may not read other files")


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.fixture(scope="module")
def intact():
    inputs, layers = tf_keras.Input((4, 2)), tf_keras.layers
    inner = tf_keras.Sequential([layers.Conv1D(2, 1), layers.BatchNormalization()])
    joined = layers.Add()([inner(inputs), inputs * 2])
    flat = tf.reshape(layers.Bidirectional(layers.GRU(2))(joined), [tf.shape(inputs)[0], 4])
    return tf_keras.Model(inputs, layers.Dense(2, "hard_sigmoid")(flat)).to_json()


JUNK = st.sampled_from([None, -1, 0, 7, 10**12, 0.5, True, "", "Dense", "input_1", [], {}, [[]]])


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_a_damaged_configuration_gives_a_model_or_our_own_error(intact, tmp_path_factory, data):
    config = json.loads(intact)
    spots = list(places(config))
    node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    if data.draw(st.booleans()):
        del node[key]
    else:
        node[key] = data.draw(JUNK)
    try:
        outcome = open_model(as_json(tmp_path_factory.getbasetemp(), config)).model
    except ShrinkError as error:
        outcome = error
    assert isinstance(outcome, keras.Model | InputError)


LAYERS = st.one_of(
    st.tuples(st.just("Dense"), st.integers(1, 4), st.sampled_from(["hard_sigmoid", "swish"])),
    st.tuples(st.just("Conv1D"), *[st.integers(1, 3)] * 3, st.sampled_from(["same", "causal"])),
    st.tuples(st.sampled_from(["LeakyReLU", "ELU", "ThresholdedReLU"]), st.floats(0, 2, width=16)),
    st.tuples(st.sampled_from(["BatchNormalization", "Softmax"]), st.sampled_from([1, -1])),
    st.tuples(st.sampled_from(["UpSampling1D", "ZeroPadding1D"]), st.integers(1, 2)),
    st.tuples(st.just("AveragePooling1D"), *[st.integers(1, 3)] * 2, st.just("same")),
)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(LAYERS, min_size=1, max_size=4), st.booleans())
def test_any_stack_of_layers_translates_to_the_same_function(stack, as_list):
    made = [getattr(tf_keras.layers, kind)(*arguments) for kind, *arguments in stack]
    old = tf_keras.Sequential([tf_keras.Input((5, 2)), *made])
    config = json.loads(old.to_json())
    if as_list:  # as before Keras 2.2.3
        config["config"] = config["config"]["layers"]
    model = legacy.Conversion(legacy.Stored(config, Origin.of("2.4"), None), Reading()).run()
    model.set_weights(old.get_weights())
    x = np.random.default_rng(0).normal(size=(2, 5, 2)).astype("float32")
    np.testing.assert_allclose(model(x), old(x), atol=1e-5)
