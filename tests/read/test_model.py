import gc
import importlib.util
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import cloudpickle
import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

from shrink.errors import InputError
from shrink.internals import deferred
from shrink.read import keras3
from shrink.read.model import open_model

REAL = Path(__file__).parents[3] / "shared" / "real-models"
X = np.random.default_rng(0).normal(size=(2, 4)).astype("float32")

GAIN = """
import {library} as keras

class Gain(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=shape[-1:], initializer="normal")

    def call(self, x):
        return x * self.gain

def build():
    print("noise")
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(2000), Gain()])
"""


def small(library=keras):
    stack = [library.layers.Dense(3), library.layers.BatchNormalization(), library.layers.Dense(4)]
    return library.Sequential([library.Input((4,)), *stack])


def assert_same(opened, model):
    np.testing.assert_allclose(opened.model(X), model(X), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_keras_3_file_opens_under_any_name_with_its_optimizer_state(tmp_path, suffix):
    inputs, shared = keras.Input((4,)), small()
    grid = keras.ops.reshape(shared(shared(inputs)) + inputs[:, ::-1] * 2, (-1, 2, 2))
    model = keras.Model(inputs, layers.Flatten()(layers.Softmax(axis=[1, 2])(grid)))
    model.compile(keras.optimizers.Adam(0.5), "mse", metrics=["mae"], run_eagerly=True)
    model.train_on_batch(X, X)
    model.save(tmp_path / f"m{suffix}")
    opened = open_model((tmp_path / f"m{suffix}").rename(tmp_path / "mon modèle.bin"))
    assert_same(opened, model)
    assert opened.notes == []
    for ours, theirs in zip(
        opened.model.optimizer.variables, model.optimizer.variables, strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


def test_loss_scaling_and_wide_normalization_survive(tmp_path):
    model = keras.Sequential([keras.Input((5000,)), layers.Normalization(), layers.Dense(1)])
    model.layers[0].adapt(x := np.random.default_rng(0).random((3, 5000), "float32"))
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    model.save(tmp_path / "m.keras")
    opened = open_model(tmp_path / "m.keras").model
    assert isinstance(opened.optimizer.inner_optimizer, keras.optimizers.SGD)
    np.testing.assert_array_equal(opened(x), model(x))


def test_opening_never_holds_a_second_copy_of_a_weight(tmp_path):
    model = keras.Sequential([keras.Input((1500,)), layers.Dense(1500)])
    model.compile("adam", "mse")
    model.train_on_batch(np.ones((1, 1500)), np.ones((1, 1500)))
    model.save(tmp_path / "m.keras")
    while gc.collect():  # freeing an earlier test's model makes more garbage
        pass
    tf.config.experimental.reset_memory_stats("CPU:0")
    opened = open_model(tmp_path / "m.keras").model
    after = tf.config.experimental.get_memory_info("CPU:0")
    # Bytes would not show this: TensorFlow adopts an array's own memory where it is aligned.
    ours, theirs = ([*each.weights, *each.optimizer.variables] for each in (opened, model))
    assert all(np.array_equal(a.numpy(), b.numpy()) for a, b in zip(ours, theirs, strict=True))
    assert after["peak"] - after["current"] < 100_000
    assert type(opened.weights[0].value) is type(model.weights[0].value)


@pytest.mark.parametrize(("library", "suffix"), [(keras, ".keras"), (tf_keras, ".h5")])
def test_without_values_no_weight_is_read(tmp_path, library, suffix):
    model = library.Sequential([library.Input((100,)), library.layers.Dense(100)])
    model.save(tmp_path / f"m{suffix}")
    opened = open_model(tmp_path / f"m{suffix}", values=False)
    assert not deferred.has_value(opened.model.weights[0])


def test_subclassed_models_lookups_and_unzipped_folders_open(tmp_path):
    class Words(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.lookup, self.table = layers.IntegerLookup(), layers.Embedding(5000, 2)

        def call(self, x):
            return self.table(self.lookup(x))

    model, ids = Words(), np.array([[7, 9, 3]])
    model.lookup.adapt([9, 9, 7])
    model(ids)
    model.save(tmp_path / "m.keras")
    model.save(tmp_path / "folder", zipped=False)
    for name in ("m.keras", "folder"):
        opened = open_model(tmp_path / name, custom_objects={"Words": Words})
        np.testing.assert_array_equal(opened.model(ids), model(ids))
    with pytest.raises(InputError, match=r"unknown .*'Words'.*--custom-objects"):
        open_model(tmp_path / "m.keras")


@pytest.mark.parametrize(
    ("library", "name"),
    [(keras, "w.weights.h5"), (tf_keras, "w.h5"), (tf_keras, "w.weights.h5"), (tf_keras, "ckpt")],
)
def test_weights_go_with_an_architecture_or_a_model(tmp_path, keras2_here, library, name):
    model = small(library)
    (tmp_path / "m.json").write_text(model.to_json())
    model.save_weights(str(tmp_path / name))
    assert_same(open_model(tmp_path / "m.json", weights=tmp_path / name), model)
    assert_same(open_model(small(), weights=tmp_path / name), model)
    with pytest.raises(InputError, match=r"no architecture.*--weights"):
        open_model(tmp_path / name)
    with pytest.raises(InputError, match=r"weights"):
        open_model(keras.Sequential([keras.Input((4,)), layers.Dense(9)]), weights=tmp_path / name)
    assert "freshly initialised" in open_model(tmp_path / "m.json").notes[0]


@pytest.mark.parametrize("top", ["layers", "_layer_checkpoint_dependencies"])
def test_a_keras_2_archive_from_windows_opens(tmp_path, unverified, top):
    model = small(tf_keras)
    model.save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        archive.extractall(tmp_path / "parts")
    with h5py.File(tmp_path / "parts" / "model.weights.h5", "r+") as file:
        for name in list(file["layers"]):
            file.move(f"layers/{name}", f"{top}\\{name.replace('_1', '_2')}")
        del file["layers"]
    with zipfile.ZipFile(tmp_path / "windows.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        for part in (tmp_path / "parts").iterdir():
            archive.write(part, part.name)
    assert_same(open_model(tmp_path / "windows.keras"), model)


def test_a_builder_allocates_nothing_and_its_classes_travel_by_value(tmp_path, capsys):
    (tmp_path / "my net.py").write_text(GAIN.format(library="keras"))
    opened = open_model(tmp_path / "my net.py")
    assert not deferred.has_value(opened.model.weights[0])
    assert type(opened.model.layers[-1]) is opened.custom_objects["Gain"]
    assert b"initializer" in cloudpickle.dumps(opened.custom_objects["Gain"])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("def tiny(): return net(3)", ""),
        ("def a(): return net(2)\ndef b(): return net(3)", ":b"),
        ("classifier = net(3)", ""),
        ("def build():\n  m = net(3)\n  m.set_weights(m.get_weights())\n  return m", ""),
        ("def build():\n  m = net(3)\n  m.predict(keras.ops.ones((1, 2000)))\n  return m", ""),
    ],
)
def test_the_model_in_a_file_is_found(tmp_path, body, function):
    net = "def net(n): return keras.Sequential([keras.Input((2000,)), keras.layers.Dense(n)])"
    (tmp_path / "m.py").write_text(f"import keras\n{net}\n{body}\n")
    assert open_model(f"{tmp_path / 'm.py'}{function}").model.outputs[0].shape == (None, 3)


@pytest.mark.parametrize(
    ("body", "function", "message"),
    [
        ("def a(): pass\ndef b(): pass", "", "unclear what builds"),
        ("def build(): return 3", "", "returned int"),
        ("def build(size): pass", ":build", "needs arguments"),
        ("def build(): pass", ":nope", "'nope'.*is not there.*build"),
        ("def build():\n  1 / 0", "", "Line 2 .* ZeroDivisionError"),
        ("def (", "", "SyntaxError"),
    ],
)
def test_a_faulty_builder_is_bad_input(tmp_path, body, function, message):
    (tmp_path / "m.py").write_text(body)
    with pytest.raises(InputError, match=message):
        open_model(f"{tmp_path / 'm.py'}{function}")


def test_a_keras_2_custom_layer_opens_and_is_verified_in_a_real_worker(tmp_path):
    (tmp_path / "gain.py").write_text(source := GAIN.format(library="tf_keras"))
    exec(source, names := {"__name__": "gain"})
    model = names["build"]()
    model.add(tf_keras.layers.Lambda(lambda x: tf.tanh(x)))
    model.save(tmp_path / "m.h5")
    with pytest.raises(InputError, match="unknown layer 'Gain'"):
        open_model(tmp_path / "m.h5", trust_code=True)
    opened = open_model(tmp_path / "m.h5", custom_objects=tmp_path / "gain.py", trust_code=True)
    assert "outputs match tf-keras" in opened.notes[-1]
    assert_same(opened, model)


@pytest.mark.parametrize(
    ("library", "suffix"),
    [(keras, ".keras"), (keras, ".h5"), (tf_keras, ".h5"), (tf_keras, ".keras")],
)
def test_a_lambda_runs_only_when_trusted_or_replaced(tmp_path, unverified, library, suffix):
    scale = 3.0
    triple = library.layers.Lambda(lambda x: tf.abs(x) * scale, name="triple")
    model, path = library.Sequential([library.Input((4,)), triple]), tmp_path / f"m{suffix}"
    model.save(path)
    with pytest.raises(InputError, match=r"'triple'.*--trust-code"):
        open_model(path)
    replaced = open_model(path, custom_objects={"triple": lambda x: abs(x) * 3})
    assert_same(replaced, model)
    open_model(path, trust_code=True).model.save(tmp_path / "again.keras")
    assert_same(open_model(tmp_path / "again.keras", trust_code=True), model)


def test_an_error_from_a_stored_class_reaches_the_user(tmp_path):
    class Future(keras.Sequential):
        @classmethod
        def from_config(cls, config):
            raise ValueError("This file has format 9")

    Future([keras.Input((4,)), layers.Dense(1)]).save(tmp_path / "m.keras")
    with pytest.raises(InputError, match="This file has format 9"):
        open_model(tmp_path / "m.keras", custom_objects={"Future": Future})


WRAPPED = """
import sys, numpy as np, tensorflow_model_optimization as tfmot, tf_keras as keras
from tf_keras import layers

keras.utils.set_random_seed(0)
x = np.random.rand(16, 6, 6, 1).astype("float32")
stack = [layers.Conv2D(2, 3, input_shape=(6, 6, 1)), layers.BatchNormalization(), layers.ReLU()]
stack += [layers.Flatten(), layers.Dense(8, "relu", name="hidden"), layers.Dense(4, "softmax")]
quantized = tfmot.quantization.keras.quantize_model(keras.Sequential(stack))
quantized(x, training=True)
pruned = tfmot.sparsity.keras.prune_low_magnitude(layers.Dense(6, "tanh"))
start = tfmot.clustering.keras.CentroidInitialization.LINEAR
plain = keras.Sequential([layers.Dense(5, input_shape=(6,))])
clustered = tfmot.clustering.keras.cluster_weights(plain, 3, start)
model = keras.Model(quantized.input, clustered(pruned(quantized.output)))
mask = pruned.pruning_vars[0][1]
mask.assign(np.random.rand(*mask.shape) > 0.5)
model.save(sys.argv[1] + "/m.h5")
np.savez(sys.argv[1] + "/expected.npz", x=x, y=model(x))
"""


@pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_model_optimization"), reason="needs the dev extra"
)
@pytest.mark.slow
def test_pruned_clustered_and_quantization_aware_layers_answer_as_they_did(tmp_path):
    subprocess.run([sys.executable, "-c", WRAPPED, tmp_path], check=True)
    opened, expected = open_model(tmp_path / "m.h5"), np.load(tmp_path / "expected.npz")
    np.testing.assert_allclose(opened.model(expected["x"]), expected["y"], atol=1e-5)
    low, high = opened.quantization_ranges["quant_hidden"]
    assert low <= 0 < high
    assert "tensorflow_model_optimization" not in sys.modules


@pytest.mark.skipif(not REAL.is_dir(), reason="needs the published models")
def test_published_models_give_their_reference_outputs(unverified):
    references = sorted((REAL / "expected").glob("*.npz"))
    assert references
    for reference in references:
        model = open_model(next(REAL.glob(f"{reference.stem}*"))).model
        x, y = (np.load(reference)[key] for key in "xy")
        assert np.abs(model(x) - y).max() < 1e-4 * np.abs(y).max(), reference.stem


def test_options_of_a_newer_keras_are_no_obstacle_while_they_are_off(tmp_path):
    inputs = keras.Input((2, 4))
    h = layers.BatchNormalization()(layers.MultiHeadAttention(1, 2)(inputs, inputs))
    config = json.loads(keras.Model(inputs, h).to_json())
    attention, norm = (layer["config"] for layer in config["config"]["layers"][1:])
    attention |= {"sliding_window": None, "use_gate": False}
    attention["kernel_initializer"]["config"] |= {"input_axes": None, "output_axes": None}
    norm |= {"renorm": False, "renorm_clipping": None, "renorm_momentum": 0.99}
    (tmp_path / "m.json").write_text(json.dumps(config))
    assert open_model(tmp_path / "m.json").model.built

    norm["renorm"] = True
    keras3.drop_unused_options(config)
    assert norm["renorm"] and "use_gate" not in attention


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize(
    "error",
    [
        tf.errors.InternalError(None, None, "Failed copying: Dst tensor is not initialized."),
        RuntimeError("failed to create a context: CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
@pytest.mark.parametrize("step", ["__init__", "assign"])
def test_a_full_card_is_not_blamed_on_the_file(tmp_path, monkeypatch, library, error, step):
    small(library).save(tmp_path / "m.h5")

    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(keras.Variable, step, fail)
    with pytest.raises(type(error)):
        open_model(tmp_path / "m.h5")
