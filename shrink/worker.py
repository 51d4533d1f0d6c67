"""Runs a function in a fresh process: for a memory cap, for Keras 2, for ONNX conversion.

The call and its outcome travel as pickles in a private folder. The worker's own output goes to a
log there, so TensorFlow's noise never reaches the user. The worker ends when its parent does,
or when its time is up.
"""

import contextlib
import ctypes
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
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
_spares: dict[str, "_Spare"] = {}  # by function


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
        variables = {"TF_CPP_MIN_LOG_LEVEL": "3", **(environment or {})}
        spare = _spares.pop(function, None)
        run = spare.run if spare and spare.is_alive() else _run_afresh
        if (status := run(folder, variables, seconds)) is None:
            raise WorkerTimeout(f"A worker process gave no answer in {seconds:.0f} s.")
        output = (folder / "log").read_text(errors="replace")[-4000:]
        if not (folder / "outcome").exists():
            message = f"A worker process died with exit status {status}."
            raise WorkerError(message, output, died=True)
        with (folder / "outcome").open("rb") as file:
            kind, value = pickle.load(file)
    if kind == "raised":
        raise value
    if kind == "failed":
        raise WorkerError(value, output)
    return value


@contextlib.contextmanager
def keeping_spare(function: str) -> Iterator[None]:
    """The first worker for `function` is a fork of this process as it is now, with its imports.

    A fork has no threads, so TensorFlow must not have started. Only Linux forks reliably.
    """
    if sys.platform != "linux":
        yield
        return
    with contextlib.suppress(OSError):  # no memory to fork in. A fresh worker serves as well.
        _spares[function] = _Spare()
    try:
        yield
    finally:
        if spare := _spares.pop(function, None):
            spare.end()


def _run_afresh(folder: Path, environment: Mapping[str, str], seconds: float) -> int | None:
    """The worker's exit status, or None if its time ran out."""
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            # -P: a user's keras.py or shrink/ in the current folder must not be imported.
            [sys.executable, "-P", "-m", "shrink.worker", str(folder), str(os.getpid())],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    with process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            process.kill()


class _Spare:
    """A forked worker that waits for its one call."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("fork")
        self._receiver, self._sender = context.Pipe(duplex=False)
        self._process = context.Process(target=self._wait, args=(os.getpid(),), daemon=True)
        self._process.start()
        self.is_alive = self._process.is_alive

    def run(self, folder: Path, environment: Mapping[str, str], seconds: float) -> int | None:
        (folder / "log").touch()
        try:
            self._sender.send((folder, {**os.environ, **environment}, os.getcwd()))
            self._process.join(seconds)
            return self._process.exitcode
        finally:
            self.end()

    def end(self) -> None:
        self._process.kill()
        self._process.join()

    def _wait(self, parent: int) -> None:
        _exit_with_parent(parent)
        folder, environment, directory = self._receiver.recv()
        os.environ.update(environment)
        os.chdir(directory)
        with (folder / "log").open("wb") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
        _serve(folder)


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
