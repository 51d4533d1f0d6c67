import keras
import numpy as np
import onnx
import onnxruntime
import pytest

from shrink.export import build, session
from shrink.export.graph import convert


@pytest.fixture
def in_process(monkeypatch):
    """Convert, run and race here, which saves the workers' start. Peaks still get a process."""
    call = session.call

    def call_here(function, *args, **kwargs):
        if function == "measure":
            return call(function, *args, **kwargs)
        return getattr(session, function)(*args, **kwargs)

    monkeypatch.setattr(
        build, "run_in_worker", lambda _, *args, environment: convert.convert(*args)
    )
    monkeypatch.setattr(session, "call", call_here)
    monkeypatch.setattr(session, "_TIMING_SECONDS", 0.02)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


class File:
    """An ONNX file, as its user meets it."""

    def __init__(self, path):
        self.path = path

    def run(self, *arrays):
        opened = onnxruntime.InferenceSession(self.path, providers=["CPUExecutionProvider"])
        names = [value.name for value in opened.get_inputs()]
        return opened.run(None, dict(zip(names, arrays, strict=True)))

    def assert_matches(self, model, *arrays, tolerance=1e-4):
        given = (
            keras.tree.pack_sequence_as(getattr(model, "input", [0]), list(arrays))
            if len(arrays) > 1
            else arrays[0]
        )
        expected = keras.tree.flatten(model(given))
        for got, want in zip(self.run(*arrays), map(np.asarray, expected), strict=True):
            assert got.shape == want.shape
            assert np.abs(got - want).max() <= tolerance * np.abs(want).max()

    @property
    def graph(self):
        onnx.checker.check_model(self.path, full_check=True)
        return onnx.load(self.path).graph

    @property
    def operators(self):
        return [node.op_type for node in self.graph.node]


@pytest.fixture
def file(tmp_path):
    return File(tmp_path / "model.onnx")


@pytest.fixture
def stack():
    """A Sequential model whose biases and statistics are not their neutral first values."""

    def make(shape, *layers, dtype=None):
        model = keras.Sequential([keras.Input(shape, dtype=dtype, name="x"), *layers])
        rng = np.random.default_rng(0)
        for weight in model.weights:
            if len(weight.shape) == 1:
                weight.assign(weight + rng.uniform(0, 0.3, weight.shape).astype("float32"))
        return model

    return make
