"""Runs a function in a fresh process: for a memory cap, for Keras 2, for ONNX conversion.

The call and its outcome travel as pickles in a private folder. The worker's own output goes to a
log there, so TensorFlow's noise never reaches the user. The worker ends when its parent does,
or when its time is up.
"""

import contextlib
import ctypes
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from shrink.errors import ShrinkError, first_line
from shrink.garbage import starting_up

# Hides the GPU from a worker, and lifts any cap that the parent has on the CPU's allocator.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "TF_CPU_ALLOCATOR_USE_BFC": "false"}
_LONGEST_SECONDS = 3600
_PR_SET_PDEATHSIG = 1


class WorkerError(ShrinkError):
    """The worker raised something unforeseen, or died. `log` holds its traceback and output."""

    def __init__(self, message: str, log: str = "", *, died: bool = False) -> None:
        super().__init__(message)
        self.log = log
        self.died = died


class WorkerTimeout(WorkerError):
    """The worker ran out of time, and was killed."""


def run_in_worker(
    function: str,
    /,
    *args: Any,
    environment: Mapping[str, str] | None = None,
    seconds: float = _LONGEST_SECONDS,
    **kwargs: Any,
) -> Any:
    """Return `function(*args, **kwargs)`, where `function` is written "module:name".

    A `ShrinkError` is raised again here; any other failure becomes a `WorkerError`.
    """
    with tempfile.TemporaryDirectory(prefix="shrink-") as name:
        folder = Path(name)
        with (folder / "call").open("wb") as file:
            pickle.dump((sys.path, function), file)
            cloudpickle.dump((args, kwargs), file)
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                # -P: a user's keras.py or shrink/ in the current folder must not be imported.
                [sys.executable, "-P", "-m", "shrink.worker", name, str(os.getpid())],
                env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        with process:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                raise WorkerTimeout(
                    f"A worker process gave no answer in {seconds:.0f} s."
                ) from None
            finally:
                process.kill()
        output = (folder / "log").read_text(errors="replace")[-4000:]
        if not (folder / "outcome").exists():
            message = f"A worker process died with exit status {process.returncode}."
            raise WorkerError(message, output, died=True)
        with (folder / "outcome").open("rb") as file:
            kind, value = pickle.load(file)
    if kind == "raised":
        raise value
    if kind == "failed":
        raise WorkerError(value, output)
    return value


def _exit_with_parent(parent: int) -> None:
    def wait() -> None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":  # no thread runs while TensorFlow hangs with the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=wait, daemon=True).start()


def _serve(folder: Path) -> None:
    try:
        with (folder / "call").open("rb") as file:
            sys.path[:], function = pickle.load(file)
            module, name = function.split(":")
            with starting_up():
                target = getattr(importlib.import_module(module), name)
            args, kwargs = pickle.load(file)
        outcome = ("returned", target(*args, **kwargs))
    except ShrinkError as error:
        outcome = ("raised", error)
    except Exception as error:
        traceback.print_exc()
        outcome = ("failed", f"{type(error).__name__}: {first_line(error)}")
    with (folder / "partial").open("wb") as file:
        cloudpickle.dump(outcome, file)
    (folder / "partial").rename(folder / "outcome")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # TensorFlow's teardown is slow, and can crash after running out of memory


if __name__ == "__main__":
    _exit_with_parent(int(sys.argv[2]))
    _serve(Path(sys.argv[1]))
