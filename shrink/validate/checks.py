"""Validates a plan: its quality, its arithmetic, and its memory under a hard cap."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import keras
import tensorflow as tf

from shrink import card, process_memory
from shrink.errors import ValidationError, is_out_of_memory
from shrink.estimator.step import as_planned, profile_of
from shrink.ir.assemble import assemble
from shrink.ir.targets import sample_batch
from shrink.ir.workload import Workload
from shrink.options import Options, Say
from shrink.quality.gate import judge
from shrink.quality.verdict import Verdict
from shrink.read.frontend import Job
from shrink.reporting.contents import ValidationData
from shrink.runtime.memory import growth
from shrink.runtime.model import overrides
from shrink.sizes import format_size
from shrink.validate import trials
from shrink.validate.downscale import affordable, host_room
from shrink.validate.exactness import ExactnessCheck
from shrink.validate.results import AppliedPlan, Failure, Validation
from shrink.validate.serialize import NotSerializable
from shrink.validate.workers import TrialRunner, is_distributed
from shrink.worker import NO_GPU, WorkerError, WorkerTimeout

_UNCHECKED = "The result was not held against your model."


def validate(
    plan: AppliedPlan, job: Job, budget: int, options: Options, say: Say
) -> Validation | Failure | None:
    """None where nothing is to be validated."""
    try:
        _claim_block(plan, job)
        if not options.validate or (options.is_automatic and not plan.choice.passes):
            return None
        with tempfile.TemporaryDirectory(prefix="shrink-") as folder:
            return _Checks(plan, job, Path(folder), say).run(budget, options)
    except Failure as failure:
        passes = " + ".join(plan.choice.passes) or "no pass"
        # A copy, since the traceback would keep the failed plan's tensors alive.
        return dataclasses.replace(
            failure, plan=f"{passes} at {format_size(plan.choice.peak_bytes)}"
        )


def check_exactness(plan: AppliedPlan, job: Job) -> tuple[str, ...]:
    """Only the arithmetic, for a plan that is not meant to train. Gives warnings."""
    with tempfile.TemporaryDirectory(prefix="shrink-") as folder:
        runner = TrialRunner(Path(folder), plan.choice.seconds, [])
        exactness = ExactnessCheck(plan, job, runner, [])
        try:
            exactness.run()
        except Failure as failure:
            raise ValidationError(f"The plan failed validation: {failure.reason}.") from None
    return tuple(f"{_UNCHECKED} {why}" for why in exactness.unchecked)


def _claim_block(plan: AppliedPlan, job: Job) -> None:
    """Fails if this process's allocator has grown in regions that are too small for XLA."""
    workload = plan.workload
    if workload.device != "gpu" or not card.holds_gpu() or not profile_of(workload).xla:
        return
    own = card.allocated_bytes() - process_memory.bytes_beside(workload, job.opened.model)
    if not growth.claim_block(size := plan.after.peak_bytes - own):
        reason = f"with memory growth on, the card has no block of {format_size(size)} left"
        raise Failure("memory", reason)


class _Checks:
    def __init__(self, plan: AppliedPlan, job: Job, folder: Path, say: Say) -> None:
        self._plan, self._job, self._say = plan, job, say
        self._workload, self._choice = plan.workload, plan.choice
        self._schedule = plan.choice.schedule
        self._notes: list[str] = []
        self._losses: dict[str, list[float]] = {}
        self._runner = TrialRunner(folder, plan.choice.seconds, self._notes)

    def run(self, budget: int, options: Options) -> Validation:
        is_lossy = any(rewrite.tier != "exact" for rewrite in self._choice.stack)
        verdict, error = self._quality(options) if is_lossy else None, None
        exactness = ExactnessCheck(self._plan, self._job, self._runner, self._notes)
        if exactness.is_needed:
            self._say("Checking it against the original")
            error = exactness.run()
        cap, why_not = self._cap(budget, options)
        if self._choice.tier != "exact" or not (cap or self._choice.passes):
            self._learning(on_card=bool(cap and cap.on_card))
        peak = self._memory(cap) if cap else None
        if cap and cap.on_card and "at full size" not in self._losses:
            cap = None
            why_not = f"no worker can take the model to the card, as {self._runner.why_no_worker}"
        if why_not:
            self._notes.append(
                f"The GPU peak is an estimate: {why_not}, so only the arithmetic was checked."
            )
        losses = self._losses.get("at full size") or self._losses.get("one repeated batch")
        summary: ValidationData = {
            "device": "gpu" if cap and cap.on_card else "cpu",
            "steps": len(losses) if losses else 1,
            "measured_peak_bytes": peak,
            "quality": verdict.quality if verdict else None,
            "relative_error": error,
            "output_drift": verdict.output_drift if verdict else None,
            "losses": self._losses,
            "notes": list(dict.fromkeys(self._notes)),
        }
        return Validation(summary, [f"{_UNCHECKED} {why}" for why in exactness.unchecked])

    def _cap(self, budget: int, options: Options) -> tuple[trials.Cap | None, str]:
        """The cap to train under, or why the plan cannot be tried on its device."""
        estimate = self._choice.peak_bytes
        if self._workload.device == "cpu":
            return trials.Cap(budget, estimate, on_card=False), ""
        here = card.in_sight() if card.has_gpu() else None
        if here is None:
            return None, "there is no NVIDIA card here"
        room = here.pool_bytes or 0
        if card.holds_gpu():
            if is_distributed(self._workload):
                return None, "the model is spread over this process's cards"
            room -= process_memory.bytes_beside(self._workload, self._job.opened.model)
        if room < estimate:
            left = f"the card has {format_size(room)} left"
            return None, here.why_busy() if here.is_busy else left
        pool = card.pool_for(budget, self._workload.card)
        pool = pool if options.reserve_bytes is None else max(pool, budget - options.reserve_bytes)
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
            raise Failure("memory", "it ran out of memory while its quality was measured") from None
        if not verdict.passed:
            if verdict.metric is None or verdict.relative_loss is None:
                raise Failure("quality", "its outputs are not finite")
            scores = f"{verdict.metric} went from {verdict.before:.4g} to {verdict.after:.4g}"
            raise Failure(
                "quality", f"{scores}, {verdict.relative_loss:.1%} worse", verdict.relative_loss
            )
        self._notes += verdict.notes
        if verdict.curves:
            self._losses["original"], self._losses["rewrite"] = map(list, verdict.curves)
        return verdict

    def _learning(self, *, on_card: bool) -> None:
        self._say("Checking that it learns")
        before, peak = self._plan.before, self._choice.peak_bytes
        size, found = affordable(self._workload, self._schedule, before, peak, host_room()), None
        is_free = on_card and not card.holds_gpu()
        with _failing_with_the_worker(died="quality"):
            for environment in (trials.ON_CARD, NO_GPU) if is_free else (NO_GPU,):
                if size and found is None:
                    found = self._runner.anywhere(
                        trials.learning, size.workload, size.schedule, environment
                    )
        if size is None or found is None:
            self._notes.append("This machine has too little memory to check that it learns.")
            return
        if not found.learns:
            shown = ", ".join(f"{loss:.4g}" for loss in found.losses[:5])
            is_own = overrides(self._workload.subject, "train_step")
            fault = "it does not learn" if is_own else "its loss does not fall"
            raise Failure("quality", f"{fault} on one repeated batch ({shown})")
        self._notes += size.notes
        self._losses["one repeated batch"] = found.losses

    def _memory(self, cap: trials.Cap) -> int | None:
        self._say(f"Training under a cap of {format_size(cap.bytes)}")
        workload, schedule = self._workload, self._schedule
        trial = functools.partial(trials.memory, on_card=cap.on_card)
        # In this process, a GPU's plan would run on the host at its full size.
        elsewhere = self._runner.in_worker if cap.on_card else self._runner.anywhere
        try:
            # Under a cap, TensorFlow sometimes crashes instead of raising.
            with _failing_with_the_worker(died="memory"):
                if cap.on_card and card.holds_gpu():
                    trial = functools.partial(trial, original=self._job.opened.model)
                    found = trials.in_process(trial, workload, schedule, sample_batch(workload))
                else:
                    found = elsewhere(trial, workload, schedule, cap.environment(), cap)
        except NotSerializable:
            return None
        if found is None or (found.peak_bytes or 0) > cap.bytes:
            raise Failure("memory", f"it ran out of memory under a cap of {format_size(cap.bytes)}")
        if not found.finite:
            raise Failure("quality", f"its loss is {found.losses[-1]}")
        self._losses["at full size"] = found.losses
        return found.peak_bytes


@contextlib.contextmanager
def _failing_with_the_worker(died: Literal["memory", "quality"]) -> Iterator[None]:
    """An error in a trial fails the plan. A time limit says nothing about it."""
    try:
        yield
    except WorkerTimeout:
        raise
    except WorkerError as error:
        raise Failure(died if error.died else "quality", str(error).rstrip(".")) from error
