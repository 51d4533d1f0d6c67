"""Validation catches what planning gets wrong."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers

import shrink
from shrink.pipeline import cost_model
from shrink.runtime.scheduling import executor
from shrink.validate import checks, workers
from shrink.validate.serialize import NotSerializable

OPTIONS = {"batch_size": 32, "device": "cpu", "reserve": 0}


def deep():
    stack = [layers.Dense(64, "tanh") for _ in range(8)]
    model = keras.Sequential([keras.Input((512, 2)), *stack, layers.Dense(1)])
    model.compile("adam", "mse")
    return model


@pytest.fixture
def in_this_process(monkeypatch):
    """So that a planted fault reaches the checks."""

    def refuse(*arguments):
        raise NotSerializable("a test keeps it here")

    monkeypatch.setattr(workers, "SerializedWorkload", refuse)


def test_a_plan_that_runs_out_of_memory_is_replaced(monkeypatch):
    model, honest = deep(), cost_model.estimate_step
    budget = int(0.8 * shrink.estimate(model, **OPTIONS).peak_bytes)

    def hopeful(*arguments):
        found = honest(*arguments)
        return dataclasses.replace(found, peak_bytes=int(0.75 * found.peak_bytes))

    monkeypatch.setattr(cost_model, "estimate_step", hopeful)
    before = model.get_weights()
    report = shrink.report(shrink.rewrite(model, budget, **OPTIONS, passes="microbatch")).to_dict()
    assert "ran out of memory" in " ".join(report["notes"])
    assert report["passes"] and report["validation"]["measured_peak_bytes"] <= budget
    assert all(map(np.array_equal, before, model.get_weights()))


def test_a_pass_that_changes_the_gradients_is_dropped(monkeypatch, in_this_process):
    honest = executor.recompute
    monkeypatch.setattr(
        executor, "recompute", lambda *given, **more: [1.1 * t for t in honest(*given, **more)]
    )
    model = deep()
    budget, before = int(0.8 * shrink.estimate(model, **OPTIONS).peak_bytes), model.get_weights()
    with pytest.raises(shrink.ValidationError, match=r"with recompute, .* gradient of .* differs"):
        shrink.rewrite(model, budget, **OPTIONS, passes="recompute")
    assert all(map(np.array_equal, before, model.get_weights()))


def test_a_gpu_plan_without_a_card_is_checked_for_its_arithmetic_only(monkeypatch, in_this_process):
    monkeypatch.setattr(checks.card, "has_gpu", lambda: False)
    model, options = deep(), {**OPTIONS, "device": "gpu"}
    budget = int(0.7 * shrink.estimate(model, **options).peak_bytes)
    report = shrink.report(shrink.rewrite(model, budget, **options, passes="float16"))
    checked = report.to_dict()["validation"]
    losses = checked["losses"]["one repeated batch"]
    assert checked["measured_peak_bytes"] is None and losses[-1] < losses[0]
    assert "is an estimate" in str(report)


def test_a_plan_that_hurts_is_refused_with_the_best_trade_off(in_this_process):
    x = np.random.default_rng(0).normal(size=(400, 512)).astype("float32")
    model = keras.Sequential(
        [keras.Input((512,)), layers.Dense(512, kernel_initializer="identity")]
    )
    model.compile("adam", "mse")
    noisy = x + np.random.default_rng(1).normal(0, 0.1, x.shape).astype("float32")
    budget = shrink.estimate(model, **OPTIONS).peak_bytes // 4
    with pytest.raises(shrink.ValidationError, match="best trade-off was low-rank") as caught:
        shrink.rewrite(model, budget, **OPTIONS, passes="low-rank", data=(x, noisy))
    assert caught.value.exit_status == 4
