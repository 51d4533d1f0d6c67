import numpy as np
import pytest
import tensorflow as tf

from shrink.read import convert
from shrink.read.model import open_model


@pytest.fixture
def keras2_here(monkeypatch):
    """Run Keras 2's side of a verification in this process, which saves starting a worker."""
    from shrink.read.legacy.keras2_worker import run_original

    def run(function, *args, environment, **kwargs):
        return run_original(*args, **kwargs)

    monkeypatch.setattr(convert, "run_in_worker", run)


@pytest.fixture
def unverified(monkeypatch):
    """Leave out the comparison with Keras 2, for a test that makes its own."""
    monkeypatch.setattr(convert.Conversion, "_why_unverifiable", lambda *_: "a test said so")


@pytest.fixture
def converted(tmp_path, keras2_here):
    """Save a tf-keras model with random weights, open it, and check that it answers alike."""

    def convert(old, suffix=".h5", x=None, **options):
        rng = np.random.default_rng(0)
        for weight in old.weights:
            if isinstance(weight, tf.Variable) and weight.dtype.is_floating:
                is_positive = "variance" in weight.name
                weight.assign(rng.uniform(0.3 if is_positive else -0.7, 0.7, weight.shape))
        for layer in old.submodules:
            getattr(layer, "finalize_state", lambda: None)()
        path = tmp_path / f"modèle un{suffix}"
        old.save(path, **({} if suffix else {"save_traces": False}))
        opened = open_model(path, **options)
        assert "outputs match tf-keras" in opened.notes[-1]
        if x is None:
            shapes = [[size or 4 for size in tensor.shape] for tensor in old.inputs]
            arrays = [rng.normal(size=shape).astype("float32") for shape in shapes]
            x = tf.nest.pack_sequence_as(old.input, arrays)
        expected, found = (
            tf.nest.flatten(model(x, training=False)) for model in (old, opened.model)
        )
        for theirs, ours in zip(expected, found, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
        return opened

    return convert
