"""The command, run as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import time

import keras
import numpy as np
import onnxruntime
import psutil
import pytest
from keras import layers

import shrink
from shrink import cli

COMMAND = [sys.executable, "-m", "shrink"]
NAME = "mon modèle"
WORKLOAD = ["--batch-size", "64", "--device", "cpu"]
BUILDER = """
import keras

def build():
    print("chatter")
    return keras.Sequential([keras.Input((173_056,)), keras.layers.Dense(4096)])
"""


def run(*arguments, cwd):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_CPP")}
    return subprocess.run(
        [*COMMAND, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )


def shrink_json(*arguments, cwd):
    done = run(*arguments, "--json", cwd=cwd)
    assert done.returncode == 0, done.stderr
    assert all(line.startswith("shrink: ") for line in done.stderr.splitlines())
    return json.loads(done.stdout)


@pytest.fixture
def model(tmp_path):
    stack = layers.Dense(128, "tanh"), layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((1024, 2)), *stack])
    model.save(tmp_path / f"{NAME}.h5")
    return model


def test_one_command_gives_a_checked_model_its_onnx_file_and_reports(model, tmp_path):
    source = (tmp_path / f"{NAME}.h5").read_bytes()
    report = shrink_json(f"{NAME}.h5", "--budget", "30MB", *WORKLOAD, cwd=tmp_path)
    folder = tmp_path / f"{NAME}.shrunk"
    names = {"model.keras", "model.onnx", "report.json", "report.html"}
    assert {file.name for file in folder.iterdir()} == names
    assert (tmp_path / f"{NAME}.h5").read_bytes() == source
    assert report["tier"] == "exact" and report["before"]["peak_bytes"] > 30e6
    assert 0 < report["validation"]["measured_peak_bytes"] < 30e6
    assert report["validation"]["relative_error"] < 1e-4
    assert "Adam is assumed" in " ".join(report["notes"])
    assert report == json.loads((folder / "report.json").read_text())
    assert report == shrink.report(shrink.load(folder / "model.keras")).to_dict()
    x = np.random.default_rng(0).random((3, 1024, 2), "float32")
    session = onnxruntime.InferenceSession(folder / "model.onnx", None, ["CPUExecutionProvider"])
    (found,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(found, model(x), atol=1e-5)


def test_an_inference_budget_is_measured_in_onnxruntime(model, tmp_path):
    options = ["--mode", "infer", "--batch-size", "1024", "--device", "cpu"]
    report = shrink_json(f"{NAME}.h5", "--budget", "80MB", *options, cwd=tmp_path)
    assert report["before"]["peak_bytes"] > 80e6 > report["validation"]["measured_peak_bytes"]
    assert "microbatch" in (tmp_path / f"{NAME}.shrunk" / "report.html").read_text()


def test_export_writes_one_file(model, tmp_path):
    report = shrink_json("export", f"{NAME}.h5", cwd=tmp_path)
    assert report["error"] < 1e-5 and report["path"] == f"{NAME}.onnx"
    assert {file.name for file in tmp_path.iterdir()} == {f"{NAME}.h5", f"{NAME}.onnx"}


def test_an_export_leaves_a_file_that_appeared_while_it_ran(model, tmp_path):
    arguments = [*COMMAND, "export", f"{NAME}.h5", "--out", "m.onnx"]
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as command:
        assert any("Exporting" in line for line in command.stderr)
        (tmp_path / "m.onnx").write_text("theirs")
        assert "m.onnx-2/m.onnx" in command.stderr.read()
    assert command.returncode == 2 and (tmp_path / "m.onnx").read_text() == "theirs"
    kept = onnxruntime.InferenceSession(
        tmp_path / "m.onnx-2/m.onnx", None, ["CPUExecutionProvider"]
    )
    assert kept.get_outputs()[0].shape == ["batch", 3]


def test_a_builder_too_large_to_construct_is_estimated(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_CPU_BFC_MEM_LIMIT_IN_MB", "200")
    (tmp_path / "giant.py").write_text(BUILDER)
    found = shrink_json("estimate", "giant.py", "--device", "gpu", "--budget", "8GB", cwd=tmp_path)
    assert found["parts"]["weights"] == pytest.approx(173_057 * 4096 * 4, rel=0.01)
    assert sum(found["parts"].values()) == found["peak_bytes"]
    assert found["tensors"][0]["shape"] == [173_056, 4096]
    assert found["fits"] is False and found["largest_batch"] == 0
    cards = {card["gigabytes"]: card for card in found["cards"]}
    assert cards[24]["as_is"] and cards[4]["at_all"] and not cards[8]["exact"]


def test_a_budget_out_of_reach_exits_with_3_and_writes_nothing(model, tmp_path):
    done = run(f"{NAME}.h5", "--budget", "100kB", "--allow", "exact", *WORKLOAD, cwd=tmp_path)
    assert done.returncode == 3 and "smallest budget within reach" in done.stderr
    assert not done.stdout and [file.name for file in tmp_path.iterdir()] == [f"{NAME}.h5"]


def test_a_missing_file_gets_one_line(tmp_path):
    done = run("absent.h5", "--budget", "1GB", cwd=tmp_path)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert "absent.h5" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "8"], "8GB"),
        (["--budget", "lots"], "lots"),
        ([], "--budget"),
        (["--budget", "1GB", "--passes", "magic"], "recompute"),
        (["--budget", "1GB", "--batch-size", "0"], "above zero"),
        (["--budget", "1GB", "--max-quality-loss", "some"], "percentage"),
        (["--budget", "1GB", "--out", "."], "--force"),
        (["--budget", "1GB", "--out", "file/below"], "cannot be written"),
    ],
)
def test_a_bad_option_exits_with_2(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert cli.main(["model.h5", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_ctrl_c_leaves_no_process_and_no_file(model, tmp_path):
    arguments = [*COMMAND, f"{NAME}.h5", "--budget", "30MB", *WORKLOAD]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    # A job in a shell's background inherits an ignored SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(arguments, **options) as command:
        assert any("Checking" in line for line in command.stderr)
        while not (workers := psutil.Process(command.pid).children()):
            time.sleep(0.05)
        command.send_signal(signal.SIGINT)
        assert "Interrupted" in command.stderr.read()
    _, alive = psutil.wait_procs(workers, timeout=60)  # one caught while starting ends by itself
    assert command.returncode == 130 and all(w.status() == psutil.STATUS_ZOMBIE for w in alive)
    assert [file.name for file in tmp_path.iterdir()] == [f"{NAME}.h5"]
