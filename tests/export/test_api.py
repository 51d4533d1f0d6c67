import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.errors import ExportError, InputError
from shrink.export import build, reference
from shrink.export.graph import files, optimize
from shrink.export.tracing import native
from shrink.inference.api import export_onnx
from shrink.read.files.user_code import read_custom_objects
from shrink.read.model import open_model

REAL = Path(__file__).parents[3] / "shared" / "real-models"


def test_a_notebooks_model_goes_through_the_workers_and_is_measured(stack, file):
    class Scale(keras.Layer):
        def build(self, shape):
            self.factor = self.add_weight(shape=shape[1:], initializer="random_normal")

        def call(self, x):
            return x * self.factor

    model = stack((300,), Scale(), layers.Lambda(lambda x: x + 1), layers.Dense(1000))
    report = export_onnx(model, file.path)
    file.assert_matches(model, np.ones((7, 300), "float32"))
    assert list(file.path.parent.iterdir()) == [file.path]
    facts = json.loads(json.dumps(report.to_dict()))
    assert facts["size_bytes"] == file.path.stat().st_size
    assert facts["error"] < 1e-5
    assert facts["latency_seconds"] > 0
    if not tf.config.list_physical_devices("GPU"):
        assert facts["provider"] == "CPUExecutionProvider"
        assert 4 * model.count_params() < facts["peak_bytes"] < 50e6
    assert "call" not in vars(model.layers[0])


@pytest.mark.gpu
@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs an NVIDIA card")
def test_the_report_names_cuda_where_it_works(stack, file):
    model = stack((8, 3), layers.LSTM(16))
    assert export_onnx(model, file.path).provider == "CUDAExecutionProvider"


@pytest.mark.usefixtures("in_process")
class TestInProcess:
    def test_what_was_not_measured_says_so(self, stack, file):
        report = export_onnx(stack((3,), layers.Dense(2)), file.path, measure=False)
        assert report.latency_seconds is report.peak_bytes is None
        assert str(report).count("not measured") == 2

    def test_a_subclassed_model_with_a_plain_variable_exports(self, file):
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense, self.mix = layers.Dense(4), tf.Variable(tf.random.normal((30, 30)))

            def call(self, x):
                return self.dense(x @ self.mix)

        model, x = Net(), np.ones((5, 30), "float32")
        with pytest.raises(InputError, match="not been built"):
            export_onnx(model, file.path, input_shape=(30,))
        model(x[:2])
        export_onnx(model, file.path, measure=False)
        file.assert_matches(model, x)

    @pytest.mark.parametrize(
        ("pack", "names"),
        [(list, ["input_0", "input_1"]), (lambda x: dict(zip("ab", x, strict=True)), ["a", "b"])],
    )
    def test_a_subclassed_model_keeps_the_structure_of_its_inputs(self, file, pack, names):
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = layers.Dense(4)

            def call(self, x):
                return self.dense(keras.ops.concatenate(keras.tree.flatten(x), axis=1))

        model, arrays = Net(), [np.ones((2, 3), "float32"), np.zeros((2, 5), "float32")]
        expected = model(pack(arrays))
        export_onnx(model, file.path, measure=False)
        assert [value.name for value in file.graph.input] == names
        assert [value.name for value in file.graph.output] == ["output"]
        np.testing.assert_allclose(file.run(*arrays)[0], expected, atol=1e-5)

    def test_mixed_precision_is_gone_from_the_graph(self, stack, file):
        model = stack((6,), layers.Dense(8, dtype="mixed_bfloat16"), layers.Dense(2))
        export_onnx(model, file.path, measure=False)
        assert "Cast" not in file.operators
        file.assert_matches(model, np.ones((2, 6), "float32"), tolerance=0.03)

    @pytest.mark.parametrize("form", [str, Path, read_custom_objects])
    def test_custom_objects_are_a_path_or_a_dict(self, stack, file, tmp_path, form):
        objects = tmp_path / "objects.py"
        objects.write_text("def double(x):\n    return 2 * x\n")
        hidden = layers.Dense(8, read_custom_objects(objects)["double"], dtype="mixed_bfloat16")
        model = stack((6,), hidden, layers.Dense(2))
        export_onnx(model, file.path, custom_objects=form(objects), measure=False)
        file.assert_matches(model, np.ones((2, 6), "float32"), tolerance=0.03)

    def test_an_operation_without_a_counterpart_names_its_layer(self, stack, file):
        odd = layers.Lambda(lambda x: tf.math.digamma(x), name="odd")
        file.path.write_text("older")
        with pytest.raises(ExportError, match=r"'block/odd'.*Digamma"):
            export_onnx(stack((4,), keras.Sequential([odd], name="block")), file.path)
        assert file.path.read_text() == "older"
        assert list(file.path.parent.iterdir()) == [file.path]

    def test_a_wrong_conversion_is_not_kept(self, stack, file, monkeypatch):
        monkeypatch.setitem(native._CALLS, layers.PReLU, lambda layer, x: 1.01 * x)
        with pytest.raises(ExportError, match="differs from Keras"):
            export_onnx(stack((4,), layers.PReLU()), file.path, measure=False)
        assert not list(file.path.parent.iterdir())

    def test_a_huge_sample_is_compared_on_a_crop(self, stack, file, monkeypatch):
        monkeypatch.setattr(reference, "_CHEAP_BYTES", 1000)
        model = stack((300, 270, 1), layers.Conv2D(2, 3, strides=2), layers.GlobalMaxPooling2D())
        report = export_onnx(model, file.path, measure=False)
        assert "(172, 142, 1)" in report.notes[0]
        assert file.graph.input[0].type.tensor_type.shape.dim[1].dim_value == 300
        file.assert_matches(model, np.random.default_rng(0).random((1, 300, 270, 1), "float32"))

    def test_large_weights_go_to_a_file_beside_the_graph(self, stack, file, monkeypatch):
        monkeypatch.setattr(files, "INLINE_LIMIT", 10**6)
        monkeypatch.setattr(files, "_BLOCK_BYTES", 10**5)
        monkeypatch.setattr(optimize, "_GIANT_BYTES", 10**6)
        seen, trace = [], build.trace
        monkeypatch.setattr(build, "trace", lambda *args: seen.append(trace(*args)) or seen[0])
        model = stack((700,), layers.Dense(600), layers.BatchNormalization())
        report = export_onnx(model, file.path, measure=False)
        weights = file.path.with_name("model.onnx.data")
        assert len(seen[0].graph) < 50_000 > file.path.stat().st_size
        assert report.size_bytes == file.path.stat().st_size + weights.stat().st_size
        file.assert_matches(model, np.ones((2, 700), "float32"))

    @pytest.mark.skipif(not REAL.exists(), reason="needs the shared model files")
    def test_a_published_model_matches_its_reference_outputs(self, file):
        export_onnx(open_model(REAL / "hand_keypoint.hdf5").model, file.path, measure=False)
        expected = np.load(REAL / "expected" / "hand_keypoint.npz")
        np.testing.assert_allclose(file.run(expected["x"])[0], expected["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.onnx", {"precision": "int4"}, "precision"),
        ("model.onnx", {"device": "tpu"}, "device"),
        ("model.onnx", {"max_quality_loss": 5}, "fraction"),
        ("model.onnx", {"data": np.zeros((4, 9))}, "shape"),
        ("model.onnx", {"custom_objects": "absent.py"}, "absent.py"),
        ("model.onnx", {"custom_objects": [len]}, "a dict or the path"),
        ("missing/model.onnx", {}, "Cannot write"),
        (".", {}, "is a folder"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(stack, tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        export_onnx(stack((3,), layers.Dense(2)), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
