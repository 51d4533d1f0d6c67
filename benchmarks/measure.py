"""Measure the peak memory of a workload's training step, as it is or rewritten.

    python benchmarks/measure.py denoiser --small                 # trained on the CPU
    python benchmarks/measure.py denoiser --small --budget 2e8    # rewritten, under a hard cap
    python benchmarks/measure.py denoiser --device gpu            # by XLA's GPU compiler
    python benchmarks/measure.py denoiser --device dry            # by `fit` on a dry GPU

One process builds and saves the model. A second, which holds nothing else, trains it with the
GPU's allocator on the CPU, or on a dry GPU as large as the budget. For a GPU, the first process
lowers the step for benchmarks/xla.py instead. Prints one line of JSON.
"""

import argparse
import dataclasses
import importlib
import json
import math
import multiprocessing
import os
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import xla

sys.path.append(str(Path(__file__).parents[1]))  # for the dry GPU, which lives with the tests

Facts = dict[str, Any]
_MIB = 2**20
_ROOMY_CAP = 16e9
_FIRST_REGION_MIB = 2  # what the allocator claims for the very first tensor
_server: dict[str, bool] = {}  # how the fork server was started


@dataclass(frozen=True)
class Job:
    case: str
    small: bool = False
    device: str = "cpu"
    budget: float | None = None  # rewrite for this many bytes first
    allow: str = "structural"
    passes: str | None = None  # comma-separated
    tight: bool = False  # plan with no reserve, and run with no cap
    cap: float | None = None  # by default the budget
    steps: int = 3
    onednn: bool = False
    no_xla: bool = False  # on the dry GPU
    capability: int = 86  # of the dry GPU
    estimate: bool = False  # add `estimated_bytes` for a model that is not rewritten
    cases: str = "workloads"  # the module that holds CASES
    rival: str | None = None  # train as this one of rivals.py does
    setting: str = ""  # the rival's
    pairs: int = 0  # on the CPU, add `slowdown` from so many steps in turn with the plain model's

    @property
    def limit(self) -> float | None:
        return self.cap or (None if self.tight else self.budget)


def measure(job: Job) -> Facts:
    """`peak_bytes`, a time except on the dry GPU, and what the rewrite reported; or an `error`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if job.device == "gpu":
            return _compile(job, folder / "step.mlir")
        facts = {} if job.rival else _in_new_process(_prepare, job, folder)
        if "error" not in facts:
            stage = {"cpu": _train, "dry": _train_dry}[job.device]
            facts |= _in_new_process(stage, _with_room(job, facts), folder)
        return facts


def lower(job: Job, program: Path) -> Facts:
    """Write the training step as StableHLO. Gives what the rewrite or the rival reported.

    An `error` is `final` where another try would give the same.
    """
    with tempfile.TemporaryDirectory() as name:
        facts = _in_new_process(_lower, job, Path(name))
        if "error" not in facts:
            program.write_text(Path(name, "step.mlir").read_text())
        return facts


def _compile(job: Job, program: Path) -> Facts:
    facts = lower(job, program)
    if "error" not in facts:
        facts |= xla.examine(program)
    if "error" not in facts and job.limit and not xla.fits(facts["peak_bytes"], job.limit):
        facts["error"] = "over the limit"
    return facts


def _with_room(job: Job, facts: Facts) -> Job:
    """No more than ample: the allocator's index takes 3% of a dry card's size from the host."""
    if job.device != "dry" or job.limit:
        return job
    return dataclasses.replace(job, cap=_ROOMY_CAP + 1.5 * facts["estimated_bytes"])


class Measurements:
    """Measures each job once. A file, if given, keeps the results from one run to the next."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self.known = {Job(**job): facts for job, facts in map(json.loads, lines)}

    def __call__(self, job: Job) -> Facts:
        if job not in self.known:
            self.known[job] = measure(job)
            if self.path:
                with self.path.open("a") as file:
                    print(json.dumps([vars(job), self.known[job]]), file=file)
        return dict(self.known[job])


def _in_new_process(stage: Callable[[Job, Path], Facts], job: Job, folder: Path) -> Facts:
    settings = {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}
    if job.device == "dry":  # the libraries are found when the server starts
        settings = _dry_card(job) | settings
    settings["TF_ENABLE_ONEDNN_OPTS"] = str(int(job.onednn))
    # A fork of a server that has only imported TensorFlow is as clean as a new process, and
    # starts seconds sooner. The import decides on oneDNN, so the server keeps the first job's.
    can_fork = _server.setdefault("onednn", job.onednn) == job.onednn
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(["tensorflow", "keras"])
    process = context.Process(target=_run_stage, args=(stage, job, folder), daemon=True)
    answer, log = folder / "answer.json", folder / "log.txt"
    answer.unlink(missing_ok=True)
    with mock.patch.dict(os.environ, settings):
        process.start()
    process.join()
    if answer.exists():
        return dict(json.loads(answer.read_text()))
    lines = log.read_text().strip().splitlines() if process.exitcode == 1 and log.exists() else []
    cause = lines[-1] if lines else f"exit status {process.exitcode}"
    return {"error": f"{stage.__name__.lstrip('_')} failed: {cause}"}


def _run_stage(stage: Callable[[Job, Path], Facts], job: Job, folder: Path) -> None:
    with (folder / "log.txt").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    if stage is _train:
        os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
        os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = str(_cap_mib(job))
    if stage is _train_dry:
        os.environ.update(_dry_card(job))
    try:
        facts = stage(job, folder)
    except Exception as error:
        if not job.rival or isinstance(error, ImportError):
            raise
        # Keras puts the cause in bold, between the layer's name and its arguments.
        cause = str(error).split("\x1b[1m")[-1].split("\x1b[0m")[0].strip().partition("\n")[0]
        facts = {"error": f"{type(error).__name__}: {cause}", "final": True}
    (folder / "answer.json").write_text(json.dumps(facts))


def _dry_card(job: Job) -> dict[str, str]:
    from tests import dry_gpu

    return dict(dry_gpu.environment(_cap_mib(job), job.capability))


def _cap_mib(job: Job) -> int:
    return int((job.limit or _ROOMY_CAP) // _MIB)


def _prepare(job: Job, folder: Path) -> Facts:
    case = _build(job)
    model, facts = _rewrite(job, case)
    (folder / "batch.pickle").write_bytes(pickle.dumps(case.batch()))
    if case.saved and "error" not in facts:
        model.save(folder / "model.keras")
    return facts


def _build(job: Job) -> Any:
    import keras

    keras.utils.set_random_seed(0)
    return importlib.import_module(job.cases).CASES[job.case](job.small)


def _rewrite(job: Job, case: Any) -> tuple[Any, Facts]:
    from checkpoints import blocks_of

    import shrink

    model, facts = case.model, {"batch_size": case.batch_size, "blocks": len(blocks_of(case.model))}
    workload = {"batch_size": case.batch_size, "device": "cpu" if job.device == "cpu" else "gpu"}
    workload |= {"data": case.data} | ({"jit_compile": False} if job.no_xla else {})
    if job.budget:
        started = time.perf_counter()
        try:
            model = shrink.rewrite(
                model,
                int(job.budget),
                allow=job.allow,
                passes=job.passes.split(",") if job.passes else None,
                fresh_weights=True,
                validate=False,
                **workload,
                **({"reserve": 0} if job.tight else {}),
            )
        except shrink.BudgetError as error:
            facts |= {"error": "no plan fits", "smallest_bytes": error.smallest_bytes}
            return model, facts | {"final": True}
        report = shrink.report(model).to_dict()
        facts["rewrite_seconds"] = round(time.perf_counter() - started, 1)
        facts["passes"] = [applied["name"] for applied in report["passes"]]
        facts["estimated_bytes"] = report["after"]["peak_bytes"]
        facts["estimated_slowdown"] = report["after"]["slowdown"]
    elif job.estimate or job.device == "dry":
        facts["estimated_bytes"] = shrink.estimate(model, **workload).peak_bytes
    return model, facts


def _as_rival(job: Job) -> tuple[Any, Facts]:
    import rivals

    return rivals.RIVALS[str(job.rival)](lambda: _build(job), job.setting)


def _open(job: Job, folder: Path) -> Any:
    import keras

    if not (folder / "model.keras").exists():
        return _rewrite(job, _build(job))[0]
    importlib.import_module(job.cases)  # registers any layers of its own
    load = importlib.import_module("shrink").load if job.budget else keras.saving.load_model
    return load(folder / "model.keras")


def _batch(folder: Path) -> Any:
    return pickle.loads((folder / "batch.pickle").read_bytes())


def _one_update(batch: Any, micro_steps: int = 1) -> Any:
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False  # its thread would run beside the timed step
    return tf.data.Dataset.from_tensors(batch).repeat(micro_steps).with_options(options)


def _epoch(model: Any, data: Any) -> tuple[float, float]:
    """Its loss and its time, without `fit`'s setting up and closing down, which can take longer."""
    import keras

    times = []

    def note(*_: Any) -> None:
        times.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_epoch_begin=note, on_epoch_end=note)
    (loss,) = model.fit(data, shuffle=False, verbose=0, callbacks=[clock]).history["loss"]
    return loss, times[1] - times[0]


def _train(job: Job, folder: Path) -> Facts:
    import tensorflow as tf

    # Claim the whole cap as one region, as TensorFlow does on a GPU. Many small ones fragment.
    tf.raw_ops.Empty(shape=[_cap_mib(job) - _FIRST_REGION_MIB, _MIB], dtype=tf.uint8)
    fastest, loss = math.inf, math.nan
    try:
        if job.rival:
            case, facts = _as_rival(job)
            model, batch = case.model, case.batch()
        else:
            model, batch, facts = _open(job, folder), _batch(folder), {}
        data = _one_update(batch, facts.get("micro_steps", 1))
        tf.config.experimental.reset_memory_stats("CPU:0")
        for _ in range(job.steps):
            loss, seconds = _epoch(model, data)
            fastest = min(fastest, seconds)
        if model.loss is not None:
            model.evaluate(data, verbose=0)
    except (tf.errors.ResourceExhaustedError, tf.errors.InvalidArgumentError) as error:
        # A constant that finds no room is reported as one that cannot be parsed.
        if isinstance(error, tf.errors.InvalidArgumentError) and "Cannot parse" not in str(error):
            raise
        return {"error": "out of memory"}
    if not math.isfinite(loss):
        return {"error": f"the loss is {loss}"}
    peak = tf.config.experimental.get_memory_info("CPU:0")["peak"]
    facts |= {"peak_bytes": peak, "step_seconds": round(fastest, 3)}
    return facts | ({"slowdown": _slowdown(model, data, job)} if job.pairs else {})


def _train_dry(job: Job, folder: Path) -> Facts:
    """The second step's peak, and what it moves between host and card."""
    import tensorflow as tf

    from shrink.errors import is_out_of_memory
    from shrink.internals.keras_api import all_layers
    from shrink.runtime.analysis.stock import decline_cudnn
    from shrink.runtime.memory import donation
    from tests import dry_gpu

    dry_gpu.keep_loops_on_the_host()
    with tf.device("CPU:0"):
        data = tf.data.Dataset.from_tensors(_batch(folder))
    try:
        model = _open(job, folder)
        if not job.budget:  # every workload declines cuDNN, and Keras's own file forgets that
            decline_cudnn(model, [layer.name for layer in all_layers(model)])
        model.jit_compile = not job.no_xla
        with donation.guarded(model):
            model.fit(data, shuffle=False, verbose=0)
        tf.config.experimental.reset_memory_stats("GPU:0")
        before, resident = dry_gpu.counters(), tf.config.experimental.get_memory_info("GPU:0")
        model.fit(data, shuffle=False, verbose=0)
    except tf.errors.OpError as error:
        if not is_out_of_memory(error):
            raise
        return {"error": "out of memory"}
    moved = dry_gpu.counters() - before
    batch_bytes = sum(array.nbytes for array in tf.nest.flatten(_batch(folder)))
    return {
        "peak_bytes": tf.config.experimental.get_memory_info("GPU:0")["peak"],
        "resident_bytes": resident["current"],
        "batches_moved": round((moved.bytes_to_card + moved.bytes_to_host) / batch_bytes, 2),
    }


def _slowdown(model: Any, data: Any, job: Job) -> float:
    """A shared machine's speed drifts, so only steps that are next to each other compare."""
    case = _build(job)
    plain, whole = case.model, _one_update(case.batch())
    _epoch(plain, whole)  # traces the step
    ratios = [_epoch(model, data)[1] / _epoch(plain, whole)[1] for _ in range(job.pairs)]
    return round(statistics.median(ratios), 3)


def _lower(job: Job, folder: Path) -> Facts:
    import tensorflow as tf

    if job.rival:
        case, facts = _as_rival(job)
        model = case.model
    else:
        case = _build(job)
        model, facts = _rewrite(job, case)
    if "error" in facts:
        return facts
    batch = tf.nest.map_structure(tf.constant, case.batch())
    if model.loss is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step, jit_compile=True)
    step.get_concrete_function(batch)  # makes the variables that a first step would
    lowered = step.experimental_get_compiler_ir(batch)
    (folder / "step.mlir").write_text(lowered(stage="stablehlo"))
    return facts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("case", help="a name in CASES")
    parser.add_argument("--small", action="store_true", help="the case's quick size")
    parser.add_argument("--device", choices=("cpu", "gpu", "dry"))
    parser.add_argument("--no-xla", action="store_true", help="on the dry GPU")
    parser.add_argument("--capability", type=int, help="of the dry GPU: 86 is an RTX 30")
    parser.add_argument("--budget", type=float, help="rewrite for this many bytes first")
    parser.add_argument("--allow", choices=("exact", "approximate", "structural"))
    parser.add_argument("--passes", help="rewrite with only these, comma-separated")
    parser.add_argument("--tight", action="store_true", help="no reserve and no cap")
    parser.add_argument("--cap", type=float, help="the limit in bytes (default: the budget)")
    parser.add_argument("--steps", type=int, help="training steps on the CPU")
    parser.add_argument("--pairs", type=int, help="steps in turn with the plain model's")
    parser.add_argument("--rival", help="train as this one of rivals.py does")
    parser.add_argument("--setting", help="the rival's")
    parser.add_argument("--onednn", action="store_true", help="use oneDNN's CPU kernels")
    parser.add_argument("--estimate", action="store_true", help="also give shrink's estimate")
    parser.add_argument("--cases", help="the module that holds CASES")
    parser.set_defaults(**dataclasses.asdict(Job("")))
    job = Job(**vars(parser.parse_args()))
    facts = measure(job)
    print(json.dumps({"case": job.case, "small": job.small, "device": job.device, **facts}))
    return int("error" in facts)


if __name__ == "__main__":
    sys.exit(main())
