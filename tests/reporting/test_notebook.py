"""What a notebook shows: progress, a report and an estimate."""

import io
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from jupyter_client.manager import KernelManager
from keras import layers

import shrink
from shrink.progress import progress
from shrink.reporting.report import Report

NAME = "<img src=x>"
CELL = """
import threading
from shrink.progress import announce, progress

with progress(True) as say:
    say("Tracing")
    thread = threading.Thread(target=announce, args=["Planning: tile"])
    thread.start()
    thread.join()
with progress(False) as say:
    say("Unseen")
"""


@pytest.fixture(scope="module")
def model():
    hidden = [layers.Dense(64, "tanh") for _ in range(4)]
    return keras.Sequential([keras.Input((256, 2)), *hidden, layers.Dense(1)])


def assert_keeps_to_itself(html):
    assert "&lt;img src=x&gt;" in html
    assert not any(tag in html for tag in ("<img", "<style", "<script", "<html", "<body"))


def test_a_kernel_shows_progress_in_one_output_and_then_clears_it(tmp_path):
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=Path(__file__).parents[2])
    client, seen = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(60)
        reply = client.execute_interactive(CELL, timeout=60, output_hook=seen.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    kinds = [each["msg_type"] for each in seen]
    assert kinds.count("display_data") == 1 and "stream" not in kinds
    lines = [each["content"]["data"]["text/plain"] for each in seen if "data" in each["content"]]
    stages = dict.fromkeys(line.partition(" (")[0] for line in lines[1:])
    assert list(stages)[-3:] == ["shrink: Tracing", "shrink: Planning: tile", ""]


def test_a_terminal_shows_the_stage(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    with progress(True, terminal) as say:
        say("Tracing [bold]")
    assert "Tracing [bold]" in terminal.getvalue()


def test_progress_imports_rich_only_for_a_terminal():
    code = "import sys, shrink.progress; sys.exit('rich' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_report_is_escaped_and_styles_only_itself(model):
    small = shrink.rewrite(model, "4MB", device="cpu", validate=False, passes="microbatch")
    html = Report(shrink.report(small).to_dict() | {"warnings": [NAME]})._repr_html_()
    assert_keeps_to_itself(html)
    assert "microbatch" in html and html.count("<polyline") == 2


def test_an_estimate_groups_its_tensors_and_names_the_smallest_card(model):
    named = keras.Sequential([keras.Input((256, 2)), model, layers.Dense(1)])
    found = shrink.estimate(named, device="gpu", jit_compile=False)
    found._contents["notes"].append(NAME)
    group, text = found.to_dict()["tensor_groups"][0], str(found)
    assert group["shape"] == [32, 256, 64] and group["count"] >= 4
    assert group["bytes"] == group["count"] * found.to_dict()["tensors"][0]["bytes"]
    assert text.count("shape[32,256,64]") <= 2  # the activations, and perhaps their gradients
    assert "\nSmallest card: 4 GB as it is.\n" in text
    assert_keeps_to_itself(found._repr_html_())
    assert "Smallest card: 4 GB" in found._repr_html_()
