"""Runs the code of docs/guide.md as it is written, on the guide's own pretend card."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from jupyter_client import KernelManager

from tests.automatic.running import PYTHON, UNCAPPED, run, saved_weights

GUIDE = (Path(__file__).parents[1] / "docs" / "guide.md").read_text()
CAP, COMMAND = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
SCRIPT, AUTO = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    assert run([*PYTHON, "-c", SCRIPT], folder, UNCAPPED).returncode == 0
    return saved_weights(folder)


def assert_saved(folder, expected):
    found = saved_weights(folder)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-4, err_msg=name)


@pytest.fixture
def execute(tmp_path):
    """Runs a cell in a real Jupyter kernel. Gives its reply and its output."""
    cap = dict(each.split("=") for each in CAP.split()[1:])
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=tmp_path, env=os.environ | cap | {"XDG_CACHE_HOME": str(tmp_path)})
    client = manager.blocking_client()
    client.start_channels()

    def execute(cell):
        shown = []
        reply = client.execute_interactive(cell, timeout=600, output_hook=shown.append)
        return reply["content"], "".join(str(message["content"]) for message in shown)

    try:
        client.wait_for_ready(120)
        yield execute
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_cell_runs_out_of_memory_and_then_trains_and_so_does_the_script(
    execute, expected, tmp_path
):
    assert execute(SCRIPT)[0]["ename"] == "ResourceExhaustedError"
    assert execute(AUTO)[0]["status"] == "ok"
    reply, shown = execute(SCRIPT)
    assert reply["status"] == "ok" and "(exact)" in shown, shown
    assert_saved(tmp_path, expected)

    (tmp_path / "model.keras").unlink()
    (tmp_path / "train.py").write_text(SCRIPT)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {"PATH": path, "XDG_CACHE_HOME": str(tmp_path)}
    done = run(["sh", "-ec", CAP + COMMAND], tmp_path, environment)
    assert done.returncode == 0 and "(cached)" in done.stderr, done.stderr[-3000:]
    assert_saved(tmp_path, expected)
