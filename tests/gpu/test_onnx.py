"""onnxruntime's CUDA provider on the dry GPU. Keras and the comparison stay on the CPU."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import shrink
from shrink.export import build, session
from shrink.export.graph import convert
from shrink.export.reference import reference_for
from shrink.export.tracing.signature import signature_of
from shrink.inference import memory, planning
from shrink.options import Options
from shrink.worker import run_in_worker
from tests import dry_gpu

MIB = 2**20
CARD_MIB, CONTEXT_MIB = 15095, 102


@pytest.fixture
def card(monkeypatch):
    """Gives the card to the worker that measures. The others' work is done here, to save time."""
    call = session.call

    def insert(free_mib=CARD_MIB - CONTEXT_MIB):
        environment = dry_gpu.environment(CARD_MIB, taken_mib=CARD_MIB - CONTEXT_MIB - free_mib)

        def call_on_card(function, *args, **kwargs):
            if function != "measure":
                return getattr(session, function)(*args, **kwargs)
            with monkeypatch.context() as patch:
                for name, value in environment.items():
                    patch.setenv(name, value)
                return call(function, *args, **kwargs)

        monkeypatch.setattr(session, "call", call_on_card)

    monkeypatch.setattr(build, "run_in_worker", lambda _, *args, **kwargs: convert.convert(*args))
    return insert


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def stack(shape, *rest, dtype=None):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape, dtype=dtype), *rest])


def wide():
    """Little but activations: two of 4 MiB for each sample."""
    rest = [layers.Dense(256, "tanh"), layers.GlobalAveragePooling1D()]
    return stack((4096, 1), layers.Dense(256, "tanh"), *rest)


def test_the_peak_on_a_card_is_known_without_a_list_of_processes(card, path):
    card()
    report = shrink.export_onnx(wide(), path, device="gpu")
    assert (report.provider, report.batch_size, report.notes) == (session.CUDA, 32, ())
    assert 2 * 32 * 4 * MIB <= report.peak_bytes < 2**31


@pytest.mark.parametrize(
    ("free_mib", "cause"), [(100, "the card has only 105 MB free"), (-1, "the card is full")]
)
def test_a_checked_file_is_kept_when_another_process_holds_the_card(card, path, free_mib, cause):
    card(free_mib)
    report = shrink.export_onnx(wide(), path, device="gpu")
    assert path.exists()
    assert report.provider == session.CPU
    assert report.peak_bytes > 2 * 32 * 4 * MIB
    assert cause in report.notes[-1]


def test_int8_for_a_card_leaves_nothing_to_the_host(card, path):
    card()
    model = stack((6,), layers.Embedding(500, 32), layers.Dense(256), dtype="int32")
    report = shrink.export_onnx(model, path, precision="int8", device="gpu")
    assert (report.provider, report.precision) == (session.CUDA, "int8")
    assert report.size_bytes < 0.35 * 4 * model.count_params()
    assert "1 Gather, 1 MatMul with int8 weights" in report.notes[0]
    assert not [note for note in report.notes if "still run on the CPU" in note]


def test_what_cuda_leaves_to_the_host_is_named(card, path):
    card()
    # No shape here depends on a value, which the dry GPU would not compute.
    words = layers.StringLookup(vocabulary=["a", "film"])
    model = stack((4,), words, layers.Embedding(4, 8), dtype="string")
    report = shrink.export_onnx(model, path, device="gpu")
    assert report.provider == session.CUDA
    assert "still run on the CPU" in report.notes[-1]
    assert "LabelEncoder" in report.notes[-1]


# The dry GPU computes no index, so a loop's pieces are empty there. Only a plain run has a peak.
def plan(path, budget=1_500_000_000, **options):
    options = Options(batch_size=64, device="gpu", allow="exact", **options)
    return planning.fit_inference(wide(), path, budget, options)


def test_an_inference_budget_is_measured_and_enforced_on_the_card(card, path):
    card()
    found = plan(path)
    assert (found.export.provider, found.export.notes) == (session.CUDA, ())
    assert found.measured_peak_bytes == pytest.approx(found.after_peak_bytes, rel=0.05)
    assert found.session_options["provider_options"]["gpu_mem_limit"] == "900000000"


def test_a_plan_that_outgrows_its_limit_on_the_card_is_planned_again(card, path, monkeypatch):
    card()
    monkeypatch.setitem(vars(memory.FLOAT32), "activation_share", 0.5)
    budget = 96 * 4 * MIB  # between the halved estimate and the truth
    assert not plan(path, budget, reserve=0, validate=False).applied
    found = plan(path, budget, reserve=0)
    assert [change.rewrite.name for change in found.applied] == ["microbatch"]
    assert found.export.provider == session.CUDA


def test_a_budget_that_a_busy_card_cannot_check_says_so(card, path):
    card(free_mib=100)
    found = plan(path)
    assert found.measured_peak_bytes is None
    assert "has only 105 MB free. The peak is an estimate" in found.export.notes[-1]


def test_the_reference_is_computed_without_tensor_float():
    def enabled():
        return np.float32(tf.config.experimental.tensor_float_32_execution_enabled())

    inputs = keras.Input((1,))
    scale = layers.Lambda(lambda x: x * tf.numpy_function(enabled, [], tf.float32), (1,))
    model = keras.Model(inputs, scale(inputs))
    found = reference_for(signature_of(model), [np.ones((3, 1), "float32")])
    assert enabled() and not found.outputs[0].any()


def in_a_notebook(old_file, path):
    """TensorFlow takes its usual share of the card, which leaves onnxruntime 1 GB."""
    model = shrink.load(old_file)
    assert "GPU" in model.weights[0].value.device
    os.environ["DRY_GPU_TAKEN_MIB"] = str(CARD_MIB - CONTEXT_MIB - 100)  # workers count their own
    return shrink.export_onnx(model, path)


@pytest.mark.slow
def test_an_old_file_opens_and_exports_in_a_process_that_holds_the_card(tmp_path, path):
    dense = [tf_keras.layers.Dense(256, "tanh") for _ in range(2)]
    old = tf_keras.Sequential([tf_keras.Input((4096, 1)), *dense])
    old.save(tmp_path / "old.h5")
    report = run_in_worker(
        "tests.gpu.test_onnx:in_a_notebook",
        *(tmp_path / "old.h5", path),
        environment=dry_gpu.environment(CARD_MIB),
    )
    assert report.error < 1e-5
    assert report.provider == session.CPU
    assert "CUDA could not run the file here" in report.notes[-1]
