"""Runs and measures an ONNX file in onnxruntime, in a fresh process that loads no TensorFlow."""

import statistics
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from shrink import driver
from shrink.errors import ExportError, first_line
from shrink.sizes import format_size
from shrink.worker import WorkerError, run_in_worker

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Feed = Mapping[str, np.ndarray]

_RUNS = 3  # the memory pattern is planned in the first run and claimed in the second
_TIMING_SECONDS = 0.3
# CUDA has kernels for these. They are on the host only where they work on shapes, at no cost.
_SHAPE_ARITHMETIC = {
    *("Add", "Sub", "Mul", "Div", "Min", "Max", "Cast", "Equal", "Where", "Range", "ReduceProd"),
    *("Gather", "Slice", "Concat", "Split", "Squeeze", "Unsqueeze", "Reshape", "Expand"),
    *("Shape", "Identity", "Transpose"),
}
_OVER_LIMIT = "is smaller than requested bytes"
_NO_ROOM = ("Failed to allocate memory", "out of memory", "ALLOC_FAILED")


class OverLimit(ExportError):
    """A session needed more of the card than `SessionOptions.card_bytes`."""


@dataclass(frozen=True)
class SessionOptions:
    """The settings of a session that its peak depends on."""

    lean: bool = False  # give memory back after each operator, at some cost in time
    prepack: bool = True  # keep a second, rearranged copy of each large matrix while loading
    card_bytes: int | None = None  # the most that CUDA's arena may take

    def to_dict(self, provider: str = CPU) -> dict[str, Any]:
        """As onnxruntime names them."""
        cuda = {}
        if self.lean:
            cuda["arena_extend_strategy"] = "kSameAsRequested"
            cuda["cudnn_conv_algo_search"] = "HEURISTIC"
            cuda["cudnn_conv_use_max_workspace"] = "0"
        if self.card_bytes is not None:
            cuda["gpu_mem_limit"] = str(self.card_bytes)
        return {
            "enable_cpu_mem_arena": not self.lean,
            "enable_mem_pattern": not self.lean,
            "enable_mem_reuse": not self.lean,
            "config_entries": {} if self.prepack else {"session.disable_prepacking": "1"},
            "provider_options": cuda if provider == CUDA else {},
            # Otherwise glibc keeps freed blocks of up to 32 MB.
            "environment": {"MALLOC_MMAP_THRESHOLD_": "65536"} if self.lean else {},
        }


LEAN = SessionOptions(lean=True, prepack=False)  # for checks, where time does not matter


@dataclass(frozen=True)
class Measurement:
    provider: str
    latency_seconds: float  # the median run
    peak_bytes: int | None  # over loading and running, with the batch and its results
    notes: tuple[str, ...] = ()


def call(function: str, *args: Any, options: SessionOptions, **kwargs: Any) -> Any:
    """Run one of this module's functions in a worker."""
    environment = options.to_dict()["environment"]
    try:
        name = f"{__name__}:{function}"
        return run_in_worker(name, *args, options=options, environment=environment, **kwargs)
    except WorkerError as error:
        cause = " It may have run out of memory." if error.died else ""
        raise ExportError(f"onnxruntime could not run the model: {error}{cause}") from error


def cuda_failure(error: ExportError) -> str:
    return f"CUDA could not run the file here: {str(error).rstrip('.')}."


def open_session(path: Path, options: SessionOptions, provider: str = CPU, threads: int = 0) -> Any:
    import onnxruntime

    chosen = options.to_dict(provider)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = threads
    settings.enable_cpu_mem_arena = chosen["enable_cpu_mem_arena"]
    settings.enable_mem_pattern = chosen["enable_mem_pattern"]
    settings.enable_mem_reuse = chosen["enable_mem_reuse"]
    for key, value in chosen["config_entries"].items():
        settings.add_session_config_entry(key, value)
    if provider == CPU:
        return onnxruntime.InferenceSession(path, settings, [CPU])
    onnxruntime.preload_dlls()  # finds the libraries that pip installed
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [(CUDA, chosen["provider_options"]), CPU]
    session = onnxruntime.InferenceSession(path, settings, providers, enable_fallback=False)
    if CUDA not in session.get_providers():
        raise ExportError("onnxruntime could not load its CUDA libraries")
    return session


def predict(paths: Sequence[Path], feeds: Sequence[Feed], *, options: SessionOptions) -> list[Any]:
    """Each file's outputs for each feed. On the CPU, since a GPU rounds to TensorFloat."""
    return [_predict(path, feeds, options) for path in paths]


def _predict(path: Path, feeds: Sequence[Feed], options: SessionOptions) -> list[list[np.ndarray]]:
    try:
        session = open_session(path, options)
        return [session.run(None, dict(feed)) for feed in feeds]
    except Exception as error:
        # Imported late, so that a worker that succeeds loads no onnx.
        from shrink.export.graph.optimize import rejection

        raise rejection(path, error) from error


def measure(
    path: Path,
    sample: Feed,
    shapes: Mapping[str, Sequence[int]],
    provider: str,
    *,
    options: SessionOptions,
) -> Measurement:
    """Run `sample`, repeated up to `shapes`. Where CUDA cannot, an `ExportError` says why."""
    import onnxruntime  # noqa: F401  (the library's own memory is not the model's)

    baseline = psutil.Process().memory_info().rss
    feed = {name: fill(values, shapes[name]) for name, values in sample.items()}
    if provider == CUDA:
        return _measure_on_card(path, feed, options)
    seconds = _latency(open_session(path, options), feed, options)
    return Measurement(CPU, seconds, _host_peak() - baseline)


def _measure_on_card(path: Path, feed: Feed, options: SessionOptions) -> Measurement:
    free = _free_on_card()
    try:
        session = open_session(path, options, CUDA)
        seconds = _latency(session, feed, options)
    except Exception as error:
        if options.card_bytes is not None and _OVER_LIMIT in str(error):
            limit = format_size(options.card_bytes)
            raise OverLimit(f"the session needs more than {limit} of the card") from error
        if any(words in str(error) for words in _NO_ROOM):
            raise ExportError(f"the card has only {format_size(free)} free") from error
        # After the cause come a source file's path and a C++ signature.
        raise ExportError(first_line(error).partition(": /")[0]) from error
    # The arena never shrinks, so what the session holds now is its peak.
    peak, notes = free - _free_on_card(), []
    if peak <= 0:
        notes.append("Another process freed memory on the card, so the peak was not measured.")
    if on_host := _left_to_the_host(session):
        kinds = ", ".join(f"{count} {kind}" for kind, count in on_host.items())
        notes.append(f"With CUDA, these operators still run on the CPU: {kinds}.")
    return Measurement(CUDA, seconds, peak if peak > 0 else None, tuple(notes))


def _left_to_the_host(session: Any) -> Counter[str]:
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU)
    kinds = (node.op_type for part in parts for node in part.get_nodes())
    return Counter(kind for kind in kinds if kind not in _SHAPE_ARITHMETIC)


def _latency(session: Any, feed: Feed, options: SessionOptions) -> float:
    seconds: list[float] = []
    while len(seconds) < _RUNS or sum(seconds[1:]) < _TIMING_SECONDS:
        start = time.perf_counter()
        session.run(None, feed)
        seconds.append(time.perf_counter() - start)
        if options.lean and seconds[0] > 10 * _TIMING_SECONDS:
            break  # nothing is kept from one run to the next
    return statistics.median(seconds[1:] or seconds)


def race(
    paths: Sequence[Path],
    sample: Feed,
    shapes: Mapping[str, Sequence[int]],
    *,
    options: SessionOptions,
) -> list[float]:
    """Each file's best time on one thread, by that thread's clock: other work does not count."""
    feed = {name: fill(values, shapes[name]) for name, values in sample.items()}
    sessions = [open_session(path, options, threads=1) for path in paths]
    clock = time.perf_counter if sys.platform == "win32" else time.thread_time  # too coarse there
    seconds: list[list[float]] = [[] for _ in paths]
    while len(seconds[0]) < _RUNS or sum(map(sum, seconds)) < _TIMING_SECONDS:
        for session, times in zip(sessions, seconds, strict=True):
            start = clock()
            session.run(None, feed)
            times.append(clock() - start)
    return [min(times) for times in seconds]


def fill(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """`values`, cut or repeated along each axis to make `shape`."""
    for axis, size in reversed(list(enumerate(shape))):
        if values.shape[axis] != size:
            values = values.take(np.arange(size) % values.shape[axis], axis)
    return np.array(values, order="C")  # a copy, so that the batch counts towards the peak


def _host_peak() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the parent's peak before the exec
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _free_on_card() -> int:
    """In the context that onnxruntime uses. Containers and WSL2 list no memory by process."""
    found = driver.describe(0, with_free=True)
    if found is None:
        raise ExportError("there is no usable NVIDIA card in sight")
    if not (free := found[-1]):
        raise ExportError("the card is full")
    return free
