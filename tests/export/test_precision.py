import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

from shrink.export.quantize.precision import Narrower
from shrink.inference.api import export_onnx

pytestmark = pytest.mark.usefixtures("in_process")
RNG = np.random.default_rng(0)
IMAGES = RNG.random((64, 12, 12, 4), "float32")
ROWS = RNG.normal(size=(200, 64)).astype("float32")


def integers_are(monkeypatch, speed):
    """Stands in for the clock, so that no test depends on it."""

    def race(self, models, shapes):
        counts = (sum("Quantize" in node.op_type for node in model.graph) for model in models)
        return [0.5**count if speed == "faster" else 1.5**count for count in counts]

    monkeypatch.setattr(Narrower, "_race", race)


@pytest.fixture
def cnn(stack):
    convolutions = [layers.Conv2D(32, 3, activation="relu") for _ in range(2)]
    rest = [layers.Flatten(), layers.Dense(32)]
    return stack((12, 12, 4), convolutions[0], layers.MaxPooling2D(), convolutions[1], *rest)


def test_with_data_int8_is_calibrated(cnn, file, monkeypatch):
    integers_are(monkeypatch, "faster")
    report = export_onnx(cnn, file.path, precision="int8", data=IMAGES, measure=False)
    assert "2 Conv, 1 MatMul with calibrated int8" in report.notes[0]
    assert report.size_bytes < 0.3 * 4 * cnn.count_params()
    assert "DynamicQuantizeLinear" not in file.operators
    file.assert_matches(cnn, IMAGES[:5], tolerance=0.05)


def test_without_data_products_are_dynamic_and_convolutions_only_stored(cnn, file, monkeypatch):
    integers_are(monkeypatch, "faster")
    report = export_onnx(cnn, file.path, precision="int8", measure=False)
    assert "2 Conv with int8 weights; 1 MatMul with dynamic int8" in report.notes[0]
    assert report.quality is None
    file.assert_matches(cnn, IMAGES[:5], tolerance=0.05)


def test_a_form_that_is_slower_here_is_not_picked(cnn, file, monkeypatch):
    integers_are(monkeypatch, "slower")
    report = export_onnx(cnn, file.path, precision="int8", data=IMAGES, measure=False)
    assert not {"QuantizeLinear", "MatMulInteger"} & set(file.operators)
    assert report.size_bytes < 0.3 * 4 * cnn.count_params()


def test_tables_and_recurrent_weights_shrink(stack, file):
    model = stack((5,), layers.Embedding(500, 64), layers.LSTM(64), dtype="int32")
    report = export_onnx(model, file.path, precision="int8", measure=False)
    assert report.size_bytes < 0.3 * 4 * model.count_params()
    assert "LSTM" in file.operators
    file.assert_matches(model, np.arange(10, dtype="int32").reshape(2, 5), tolerance=0.03)


def test_a_sensitive_layer_stays_in_float_and_the_others_do_not(stack, file, monkeypatch):
    integers_are(monkeypatch, "faster")
    model = stack((64,), *(layers.Dense(64, name=name) for name in ("frail", "sturdy", "last")))
    # A huge weight on an input that is always zero sets every channel's scale.
    kernel = model.get_layer("frail").kernel
    kernel.assign(np.concatenate([np.full((1, 64), 500, "float32"), kernel.numpy()[1:]]))
    x = ROWS * (np.arange(64) > 0)
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    data = (x, np.argmax(model(x), axis=1))
    report = export_onnx(
        model, file.path, precision="int8", data=data, max_quality_loss=0.1, measure=False
    )
    assert report.quality["metric"] == "accuracy"
    assert report.quality["before"] == 1
    assert np.mean(file.run(x.astype("float32"))[0].argmax(1) == data[1]) >= 0.9
    floats = [node.name.split("/")[0] for node in file.graph.node if node.op_type == "MatMul"]
    assert floats == ["frail"]
    assert "1 MatMul with float32" in report.notes[0]


def test_quantization_aware_ranges_replace_calibration(stack, file, monkeypatch):
    integers_are(monkeypatch, "slower")

    def rounding(high):
        return layers.Lambda(lambda x: tf.quantization.fake_quant_with_min_max_args(x, 0, high))

    convolution = layers.Conv2D(16, 3, activation="relu")
    model = stack((12, 12, 4), rounding(1), convolution, rounding(2.55), layers.MaxPooling2D())
    export_onnx(model, file.path, measure=False)
    file.assert_matches(model, IMAGES[:2], tolerance=0.01)
    report = export_onnx(model, file.path, precision="int8", measure=False)
    values = {t.name: onnx.numpy_helper.to_array(t) for t in file.graph.initializer}
    steps = {float(values[n.input[1]]) for n in file.graph.node if n.op_type == "QuantizeLinear"}
    assert sorted(steps) == pytest.approx([1 / 255, 0.01])
    assert "Round" not in file.operators
    assert "slower than float32" in report.notes[-1]


def test_ranges_may_be_given_by_the_layers_names(stack, file):
    model = stack((12, 12, 4), layers.Conv2D(16, 3), layers.BatchNormalization(name="norm"))
    ranges = {"x": (0, 1), "norm": (-2.55, 2.55)}
    report = export_onnx(
        model, file.path, precision="int8", quantization_ranges=ranges, measure=False
    )
    assert "1 Conv with calibrated int8" in report.notes[1]


def test_float16_halves_the_file_and_spares_what_would_overflow(stack, file):
    sizes = {"safe": 256, "loud": 64}
    model = stack((64,), *(layers.Dense(n, name=k) for k, n in sizes.items()), layers.Softmax())
    model.get_layer("loud").kernel.assign(model.get_layer("loud").kernel * 3e4)
    report = export_onnx(
        model, file.path, precision="float16", data=ROWS, max_quality_loss=0.2, measure=False
    )
    assert "1 MatMul with float16; 1 MatMul with float16 weights" in report.notes[0]
    assert report.size_bytes < 0.53 * 4 * model.count_params()
    assert file.run(ROWS)[0].dtype == np.float32
