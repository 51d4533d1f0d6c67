"""The command on a dry GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests import dry_gpu

BUILDER = """
import keras, tensorflow as tf
from keras import layers

for card in tf.config.list_physical_devices("GPU"):
    tf.config.experimental.set_memory_growth(card, True)

def build(cls=keras.Sequential, **options):
    stack = [layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(3)]
    model = cls([keras.Input((128, 128, 1)), *stack, layers.GlobalAveragePooling2D()])
    model.compile("adam", "mse", **options)
    return model

def without_xla():
    return build(jit_compile=False)

def unpicklable():
    model = build()
    model.layers[0].numbers = (number for number in range(3))
    return model
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "net.py").write_text(BUILDER)

    def run(*arguments, taken_mib=0):
        environment = os.environ | dry_gpu.environment(4096, 86, taken_mib)
        line = [sys.executable, "-m", "shrink", *arguments, "--json"]
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return (done.returncode, done.stderr) if done.returncode else json.loads(done.stdout)

    return run


def test_with_no_budget_it_plans_for_what_the_desktop_leaves_and_trains_there(command):
    report = command("net.py:build", "--batch-size", "512", taken_mib=300)
    pool, checked = (4096 - 300 - 102 - 1536) * 2**20, report["validation"]
    assert report["passes"] and report["xla"] and not report["warnings"]
    assert 0.85 * pool < report["budget_bytes"] - report["reserve_bytes"] < pool
    assert checked["device"] == "gpu" and 0.4 * pool < checked["measured_peak_bytes"] <= pool


def test_a_full_card_is_named_as_the_cause(command):
    status, message = command("net.py:build", "--budget", "4GB", taken_mib=4050)
    assert status == 2 and "card is full" in message


@pytest.mark.slow
def test_on_a_busy_card_the_peak_stays_an_estimate(command):
    options = ("--budget", "4GB", "--batch-size", "512")
    report = command("net.py:without_xla", *options, taken_mib=3000)
    assert not report["xla"] and "card is busy" in report["warnings"][0]
    assert report["tier"] == "exact" and report["validation"]["measured_peak_bytes"] is None


def test_a_model_that_no_worker_can_rebuild_is_not_trained_on_the_host_instead(command):
    checked = command("net.py:unpicklable", "--batch-size", "2")["validation"]
    assert "at full size" not in checked["losses"] and "is an estimate" in " ".join(
        checked["notes"]
    )
