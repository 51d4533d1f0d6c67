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

from shrink import card
from shrink.estimator.simulate import Simulation
from shrink.graph.assemble import assemble, assemble_plainly
from shrink.graph.targets import sample_batch
from shrink.graph.workload import Workload
from shrink.lossy.gate import Verdict, judge
from shrink.options import Options
from shrink.pipeline.intake import Job
from shrink.planner.candidates import only
from shrink.planner.ladder import Choice
from shrink.runtime import internals
from shrink.runtime.plan import Schedule
from shrink.sizes import format_size
from shrink.validate import trials
from shrink.validate.compare import Comparison, compare, differing_setting, is_out_of_memory
from shrink.validate.parcel import CannotTravel, Parcel
from shrink.validate.reduce import Size, affordable, host_room, room_here
from shrink.worker import NO_GPU, WorkerError, run_in_worker

_BY_INTRICACY = ("tile", "chunk", "lean-update", "microbatch", "recompute")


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
        self._on_card = workload.device == "gpu" and card.has_gpu() and not card.holds_gpu()

    def run(self, before: Simulation, budget: int, options: Options) -> Validation:
        lossy = self._choice.tier != "exact"
        has_device = self._workload.device == "cpu" or self._on_card
        verdict = self._quality(options) if self._choice.stack else None
        error = self._comparison(before)
        if lossy or not (has_device or self._choice.trial.candidate.passes):
            self._learning(before)
        peak = self._memory(budget) if has_device else None
        if not has_device:
            why = "this process holds the card" if card.has_gpu() else "there is no GPU here"
            self._notes.append(
                f"The GPU peak is an estimate: {why}, so only the arithmetic was checked."
            )
        quality = None
        if verdict and verdict.metric:
            quality = {"metric": verdict.metric, "before": verdict.before, "after": verdict.after}
        on_card = self._on_card if self._travels else card.holds_gpu()
        steps = len(
            self._losses.get("at full size") or self._losses.get("one repeated batch") or [0]
        )
        drift = verdict.output_drift if verdict else None
        device = "gpu" if on_card else "cpu"
        notes = list(dict.fromkeys(self._notes))
        unchecked = [f"The result was not held against your model. {u}" for u in self._unchecked]
        return Validation(
            device, steps, peak, quality, error, drift, self._losses, notes, unchecked
        )

    def _quality(self, options: Options) -> Verdict:
        self._say("Measuring quality")

        def build(workload: Workload) -> keras.Model:
            is_rewrite = workload.model is self._workload.model
            return assemble(workload, self._schedule if is_rewrite else None)

        verdict = judge(
            self._job.workload,
            self._workload,
            build,
            train=self._job.workload.data,
            held_out=self._job.validation_data,
            max_quality_loss=options.max_quality_loss,
        )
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
                size = Size(self._workload, self._schedule, True, size.room)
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
        storage = map(internals.storage_of, self._workload.subject.variables)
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

    def _blame(self, size: Size, here: bool, difference: str) -> None:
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

    def _learning(self, before: Simulation) -> None:
        self._say("Checking that it learns")
        size = affordable(self._workload, self._schedule, before, self._choice.trial, host_room())
        found = None
        try:
            for environment in ({}, NO_GPU) if self._on_card else (NO_GPU,):
                if size.workload is not None and found is None:
                    found = self._trial("learning", size.workload, size.schedule, environment)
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

    def _memory(self, budget: int) -> int | None:
        self._say(f"Training under a cap of {format_size(budget)}")
        cap = trials.Cap(budget, self._choice.trial.peak_bytes, self._on_card)
        try:
            found = self._trial("memory", self._workload, self._schedule, cap.environment(), cap)
        except WorkerError as error:
            # Under a cap, TensorFlow sometimes crashes instead of raising.
            cause = "memory" if error.died else "model"
            raise _Failed(cause, str(error).rstrip(".")) from error
        if found is None or (found.peak_bytes or 0) > budget:
            raise _Failed("memory", f"it ran out of memory under a cap of {format_size(budget)}")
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
                parcel = Parcel(
                    workload, self._folder / "model.keras", self._job.opened.custom_objects
                )
                target = "shrink.validate.trials:in_worker"
                return run_in_worker(
                    target, name, parcel, schedule, batch, *arguments, environment=environment
                )
            except CannotTravel as error:
                self._travels = False
                self._why_here = str(error)
        if only_there:
            return Comparison(
                unchecked=[f"It can run neither here nor in a worker: {self._why_here}."]
            )
        self._notes.append(
            f"The checks ran in this process, with no cap of their own: {self._why_here}. "
            "The weights were put back afterwards."
        )
        return trials.in_process(name, workload, schedule, batch, *arguments)
