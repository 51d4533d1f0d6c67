"""Runs the scripts beside this file, with and without `shrink run`."""

import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np

from tests import dry_gpu

SCRIPTS = Path(__file__).with_name("scripts")
PYTHON, SHRINK_RUN = [sys.executable], [sys.executable, "-m", "shrink", "run"]
UNCAPPED = {"TF_CPU_ALLOCATOR_USE_BFC": "false"}


def capped(mebibytes):
    return {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(mebibytes)}


def run(command, folder, environment):
    folder.mkdir(exist_ok=True)
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")} | environment
    options = {"capture_output": True, "text": True, "timeout": 3000}
    return subprocess.run(list(map(str, command)), cwd=folder, env=environment, **options)


def saved_weights(folder):
    """By their place in the file that the script saved."""
    if (archive := folder / "model.keras").exists():
        with zipfile.ZipFile(archive) as files:
            assert b"shrink" not in files.read("config.json")
            files.extract("model.weights.h5", folder)
    found = {}
    with h5py.File(folder / "model.weights.h5") as file:
        file.visititems(lambda name, item: found.update({name: getattr(item, "shape", None)}))
        return {name: file[name][()] for name, shape in found.items() if shape is not None}


def check_under_a_cap(script, cap, folder, *, same_weights=True):
    name, *arguments = script.split()
    script = [SCRIPTS / name, *arguments]
    failed = run([*PYTHON, *script], folder / "failed", capped(cap))
    has_crashed = failed.returncode == -signal.SIGSEGV  # as it does where the arrays have no room
    assert has_crashed or (failed.returncode and "ResourceExhaustedError" in failed.stderr)
    done = run([*SHRINK_RUN, *script], folder / "shrunk", capped(cap))
    assert done.returncode == 0, done.stderr[-3000:]
    assert "(exact)" in done.stderr and "may need more memory" not in done.stderr
    assert "Planning tighter" not in done.stderr
    if same_weights:
        assert run([*PYTHON, *script], folder / "plain", UNCAPPED).returncode == 0
        found, expected = (saved_weights(folder / name) for name in ("shrunk", "plain"))
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, atol=1e-3, rtol=1e-3, err_msg=name)


def check_on_the_dry_gpu(script, gibibytes, folder):
    name, *arguments = script.split()
    card = dry_gpu.environment(gibibytes * 1024, 86)
    done = run([*SHRINK_RUN, SCRIPTS / name, *arguments, "--full"], folder, card)
    assert done.returncode == 0, done.stderr[-3000:]
    assert " fits " in done.stderr and "Planning tighter" not in done.stderr
