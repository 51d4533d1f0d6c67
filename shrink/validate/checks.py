"""Validates a plan: its arithmetic, its quality, and its memory under a hard cap."""

import dataclasses
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import keras
import tensorflow as tf

from shrink import card, process_memory
from shrink.errors import is_out_of_memory
from shrink.estimator.simulate import Simulation
from shrink.estimator.step import as_planned
from shrink.internals import keras_api
from shrink.ir.assemble import assemble, assemble_plainly
from shrink.ir.targets import sample_batch
from shrink.ir.workload import Workload
from shrink.options import Options
from shrink.planner.candidates import only
from shrink.planner.ladder import Choice
from shrink.quality.gate import Verdict, judge
from shrink.read.frontend import Job
from shrink.runtime.plan import Schedule
from shrink.sizes import format_size
from shrink.validate import trials
from shrink.validate.compare import Comparison, compare, differing_setting
from shrink.validate.downscale import TrialSize, affordable, host_room, room_here
from shrink.validate.serialize import NotSerializable, SerializedWorkload
from shrink.worker import NO_GPU, WorkerError, WorkerTimeout, run_in_worker

_BY_INTRICACY = ("tile", "chunk", "lean-update", "microbatch", "recompute")
# A worker's time limit. Tracing and compiling take minutes, and a step's time is only a guess.
_START_SECONDS, _STEPS_TO_WAIT = 1200, 200


@dataclass(frozen=True)
class Validation:
    device: str
    steps: int
    measured_peak_bytes: int | None
    quality: dict[str, Any] | None
    relative_error: float | None  # the largest, of any gradient, state, log or prediction
    output_drift: float | None
    losses: dict[str, list[float]]
    notes: list[str]
    unchecked: list[str]  # what could not be held against the original


@dataclass(frozen=True)
class Failure:
    # "copy": the result differs from the original even with no pass.
    cause: Literal["memory", "schedule", "model", "copy"]
    plan: str
    reason: str
    quality_loss: float | None = None
    culprit: str = ""  # the pass that made a schedule fail


class _Failed(Exception):
    def __init__(
        self, cause: Any, reason: str, quality_loss: float | None = None, culprit: str = ""
    ) -> None:
        self.cause, self.reason, self.quality_loss = cause, reason, quality_loss
        self.culprit = culprit


class _NoWorker(Exception):
    pass


def validate(
    job: Job,
    workload: Workload,
    choice: Choice,
    before: Simulation,
    budget: int,
    options: Options,
    say: Callable[[str], None],
) -> Validation | Failure:
    with tempfile.TemporaryDirectory(prefix="shrink-") as folder:
        try:
            return _Checks(job, workload, choice, Path(folder), say).run(before, budget, options)
        except _Failed as failed:
            names = [
                *(rewrite.name for rewrite in choice.stack),
                *sorted(choice.trial.candidate.passes),
            ]
            plan = f"{' + '.join(names) or 'no pass'} at {format_size(choice.trial.peak_bytes)}"
            return Failure(failed.cause, plan, failed.reason, failed.quality_loss, failed.culprit)


class _Checks:
    def __init__(
        self, job: Job, workload: Workload, choice: Choice, folder: Path, say: Callable[[str], None]
    ) -> None:
        self._job, self._workload, self._choice = job, workload, choice
        self._schedule, self._folder, self._say = choice.trial.candidate.schedule, folder, say
        self._notes: list[str] = []
        self._unchecked: list[str] = []
        self._losses: dict[str, list[float]] = {}
        self._travels, self._why_here = True, ""

    def run(self, before: Simulation, budget: int, options: Options) -> Validation:
        verdict = self._quality(options) if self._choice.stack else None
        error = self._comparison(before)
        cap, why_not = self._cap(budget, options)
        if self._choice.tier != "exact" or not (cap or self._choice.trial.candidate.passes):
            self._learning(before, on_card=bool(cap and cap.on_card))
        peak = self._memory(cap) if cap else None
        if cap and cap.on_card and "at full size" not in self._losses:
            cap, why_not = None, f"no worker can take the model to the card, as {self._why_here}"
        if why_not:
            self._notes.append(
                f"The GPU peak is an estimate: {why_not}, so only the arithmetic was checked."
            )
        quality = None
        if verdict and verdict.metric:
            quality = {"metric": verdict.metric, "before": verdict.before, "after": verdict.after}
        steps = len(
            self._losses.get("at full size") or self._losses.get("one repeated batch") or [0]
        )
        drift = verdict.output_drift if verdict else None
        device = "gpu" if cap and cap.on_card else "cpu"
        notes = list(dict.fromkeys(self._notes))
        unchecked = [f"The result was not held against your model. {u}" for u in self._unchecked]
        return Validation(
            device, steps, peak, quality, error, drift, self._losses, notes, unchecked
        )

    def _cap(self, budget: int, options: Options) -> tuple[trials.Cap | None, str]:
        """The cap to train under, or why the plan cannot be tried on its device."""
        estimate = self._choice.trial.peak_bytes
        if self._workload.device == "cpu":
            return trials.Cap(budget, estimate, on_card=False), ""
        here = card.in_sight() if card.has_gpu() else None
        if here is None:
            return None, "there is no NVIDIA card here"
        room = here.pool_bytes or 0
        if card.holds_gpu():
            if self._is_distributed():
                return None, "the model is spread over this process's cards"
            room -= process_memory.bytes_beside(self._workload, self._job.opened.model)
        if room < estimate:
            return (
                None,
                here.why_busy() if here.is_busy else f"the card has {format_size(room)} left",
            )
        pool = card.pool_for(budget, self._workload.card)
        pool = pool if options.reserve is None else max(pool, budget - options.reserve)
        return trials.Cap(min(pool, room), estimate, on_card=True), ""

    def _quality(self, options: Options) -> Verdict:
        self._say("Measuring quality")

        def build(workload: Workload) -> keras.Model:
            is_rewrite = workload.model is self._workload.model
            return assemble(as_planned(workload), self._schedule if is_rewrite else None)

        try:
            verdict = judge(
                self._job.workload,
                self._workload,
                build,
                train=self._job.workload.data,
                held_out=self._job.validation_data,
                max_quality_loss=options.max_quality_loss,
            )
        except tf.errors.OpError as error:
            if not is_out_of_memory(error):
                raise
            raise _Failed("memory", "it ran out of memory while its quality was measured") from None
        if not verdict.passed:
            if verdict.metric is None or verdict.relative_loss is None:
                raise _Failed("model", "its outputs are not finite")
            scores = f"{verdict.metric} went from {verdict.before:.4g} to {verdict.after:.4g}"
            raise _Failed(
                "model", f"{scores}, {verdict.relative_loss:.1%} worse", verdict.relative_loss
            )
        self._notes += verdict.notes
        if verdict.curves:
            self._losses["original"], self._losses["rewrite"] = map(list, verdict.curves)
        return verdict

    def _comparison(self, before: Simulation) -> float | None:
        """Hold the result against the user's own model, or against the layers that passes made."""
        passes, is_changed = self._choice.trial.candidate.passes, self._is_changed()
        if self._schedule.micro_statistics or (is_changed and not passes):
            return None  # it is meant to differ, and the other checks say by how much
        self._say("Checking it against the original")
        self._check_settings()
        for room, here in ((room_here(), True), (host_room(), False)):
            size = affordable(self._workload, self._schedule, before, self._choice.trial, room)
            if size.workload is None or not size.comparable or (here and self._is_distributed()):
                continue
            found = self._compare(size.workload, size.schedule, size.room, here)
            if found and found.original_failed and size.notes and size.full_size_fits:
                size = TrialSize(self._workload, self._schedule, True, size.room)
                found = self._compare(self._workload, self._schedule, size.room, here)
            if found is None:
                continue
            if found.difference:
                self._blame(size, here, found.difference)
            self._notes += size.notes
            self._unchecked += found.unchecked
            if not here and self._travels:
                self._unchecked.append("It cannot run in this process, so a saved copy stood in.")
            return found.error
        self._unchecked.append("This machine has too little memory to run the original's step.")
        return None

    def _is_changed(self) -> bool:
        return self._workload.model is not self._job.workload.model

    def _is_distributed(self) -> bool:
        storage = map(keras_api.storage_of, self._workload.subject.variables)
        is_mirrored = any(isinstance(each, tf.distribute.DistributedValues) for each in storage)
        return is_mirrored or tf.distribute.has_strategy()

    def _check_settings(self) -> None:
        original = self._job.original
        if original is None or self._choice.stack or not self._job.keeps_optimizer:
            return
        if difference := differing_setting(original, assemble(self._workload, self._schedule)):
            raise _Failed("copy", difference)

    def _compare(
        self, workload: Workload, schedule: Schedule, room: float, here: bool
    ) -> Comparison | None:
        """None if that ran out of memory, which says nothing about the plan."""
        if not here:
            try:
                found = self._trial("comparison", workload, schedule, NO_GPU, room, only_there=True)
            except _NoWorker:
                reason = f"It can run neither here nor in a worker: {self._why_here}."
                return Comparison(unchecked=[reason])
            except WorkerError as error:
                return Comparison(unchecked=[f"The comparison failed: {error}"])
            return found  # type: ignore[no-any-return]
        original = self._job.original
        if original is None or workload.subject is not original:
            original = assemble_plainly(workload)
        try:
            with warnings.catch_warnings(action="ignore"):
                result = assemble(workload, schedule)
                return compare(original, result, sample_batch(workload), room=room)
        except (tf.errors.OpError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _blame(self, size: TrialSize, here: bool, difference: str) -> None:
        """Find the pass that differs by itself. If none does, it takes the most intricate."""
        passes = [name for name in _BY_INTRICACY if name in self._choice.trial.candidate.passes]

        def alone(names: list[str]) -> str | None:
            if names == passes:
                return difference
            assert size.workload is not None
            workload = dataclasses.replace(size.workload, lean_update="lean-update" in names)
            found = self._compare(workload, only(size.schedule, names), size.room, here)
            return found.difference if found else None

        if reason := alone([]):
            raise _Failed("copy", reason)
        for name in passes:
            if reason := alone([name]):
                raise _Failed("schedule", f"with {name}, {reason}", culprit=name)
        raise _Failed("schedule", f"with {' and '.join(passes)}, {difference}", culprit=passes[0])

    def _learning(self, before: Simulation, *, on_card: bool) -> None:
        self._say("Checking that it learns")
        size = affordable(self._workload, self._schedule, before, self._choice.trial, host_room())
        is_free = on_card and not card.holds_gpu()
        found, environments = None, (trials.ON_CARD, NO_GPU) if is_free else (NO_GPU,)
        try:
            for environment in environments:
                if size.workload is not None and found is None:
                    found = self._trial("learning", size.workload, size.schedule, environment)
        except WorkerTimeout:
            raise
        except WorkerError as error:
            raise _Failed("model", str(error).rstrip(".")) from error
        if found is None:
            self._notes.append("This machine has too little memory to check that it learns.")
            return
        if not found.learns:
            shown = ", ".join(f"{loss:.4g}" for loss in found.losses[:5])
            raise _Failed("model", f"its loss does not fall on one repeated batch ({shown})")
        self._notes += size.notes
        self._losses["one repeated batch"] = found.losses

    def _memory(self, cap: trials.Cap) -> int | None:
        self._say(f"Training under a cap of {format_size(cap.bytes)}")
        workload, schedule = self._workload, self._schedule
        try:
            if cap.on_card and card.holds_gpu():
                batch, original = sample_batch(workload), self._job.opened.model
                found = trials.in_process("memory", workload, schedule, batch, cap, original)
            else:  # here, a GPU's plan would run on the host at its full size
                where = {"only_there": cap.on_card}
                found = self._trial("memory", workload, schedule, cap.environment(), cap, **where)
        except _NoWorker:
            return None
        except WorkerTimeout:
            raise
        except WorkerError as error:
            # Under a cap, TensorFlow sometimes crashes instead of raising.
            cause = "memory" if error.died else "model"
            raise _Failed(cause, str(error).rstrip(".")) from error
        if found is None or (found.peak_bytes or 0) > cap.bytes:
            raise _Failed("memory", f"it ran out of memory under a cap of {format_size(cap.bytes)}")
        if not found.finite:
            raise _Failed("model", f"its loss is {found.losses[-1]}")
        self._losses["at full size"] = found.losses
        return found.peak_bytes  # type: ignore[no-any-return]

    def _trial(
        self,
        name: str,
        workload: Workload,
        schedule: Schedule,
        environment: Any,
        *arguments: Any,
        only_there: bool = False,
    ) -> Any:
        """Run one of `trials` in a worker, or here if the user's objects cannot go there."""
        batch = sample_batch(workload)
        workload = dataclasses.replace(workload, data=None)
        if self._travels:
            try:
                parcel = SerializedWorkload(
                    workload, self._folder / "model.keras", self._job.opened.custom_objects
                )
                target = "shrink.validate.trials:in_worker"
                return run_in_worker(
                    target,
                    name,
                    parcel,
                    schedule,
                    batch,
                    *arguments,
                    environment=environment,
                    seconds=_START_SECONDS + _STEPS_TO_WAIT * self._choice.trial.seconds,
                )
            except NotSerializable as error:
                self._travels = False
                self._why_here = str(error)
        if only_there:
            raise _NoWorker
        self._notes.append(
            f"The checks ran in this process, with no cap of their own: {self._why_here}. "
            "The weights were put back afterwards."
        )
        return trials.in_process(name, workload, schedule, batch, *arguments)
