"""Runs the code of docs/guide.md as it is written, on the guide's own pretend card."""

import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import shrink

GUIDE = (Path(__file__).parents[1] / "docs" / "guide.md").read_text()
OPENING, SCRIPT, NOTEBOOK = re.split(r"\n## In a (?:script|notebook)\n", GUIDE)

# As a notebook does, it carries on after the failure, and keeps the traceback.
KERNEL = """
import sys
import tensorflow as tf

failing, *cells = {cells!r}
try:
    exec(failing)
except tf.errors.ResourceExhaustedError as error:
    sys.last_value, sys.last_traceback = error, error.__traceback__
else:
    sys.exit("The first cell should have run out of memory.")
for cell in cells:
    exec(cell)
assert np.isfinite(history.history["loss"]).all() and predictions.shape == y.shape
assert shrink.report(small).to_dict()["tier"] == "exact"
assert 0 < watch.peaks[0] < 100e6 and not watch.warnings
"""


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def folder(tmp_path):
    for code in blocks(SCRIPT, "python"):
        (tmp_path / code.splitlines()[0].removeprefix("# ")).write_text(code)
    return tmp_path


def run_shell(commands, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["sh", "-ec", "".join([*blocks(OPENING, "sh"), *commands])],
        cwd=folder,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_script_ends_with_a_trained_model(folder):
    run_shell(blocks(SCRIPT, "sh"), folder)
    assert int(shrink.load(folder / "trained.keras").optimizer.iterations) == 4


@pytest.mark.slow
def test_the_notebook_runs_out_of_memory_and_then_trains(folder):
    (folder / "kernel.py").write_text(KERNEL.format(cells=blocks(NOTEBOOK, "python")))
    run_shell(["python kernel.py"], folder)
    assert type(keras.saving.load_model(folder / "plain.keras")) is keras.Sequential
