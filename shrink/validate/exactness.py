"""Checks that the exact passes change no step, and finds the one that does."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Literal

import tensorflow as tf

from shrink.errors import is_out_of_memory
from shrink.ir.assemble import assemble, assemble_plainly
from shrink.ir.targets import sample_batch
from shrink.ir.workload import Workload
from shrink.planner.ownership import only
from shrink.read.frontend import Job
from shrink.read.shapes import with_input_shapes
from shrink.runtime.plan import Schedule
from shrink.validate import trials
from shrink.validate.compare import Comparison, compare, differing_setting
from shrink.validate.downscale import TrialSize, affordable, host_room, room_here
from shrink.validate.results import AppliedPlan, Failure
from shrink.validate.serialize import NotSerializable
from shrink.validate.workers import TrialRunner, is_distributed
from shrink.worker import NO_GPU, WorkerError


class ExactnessCheck:
    """Holds a plan against the user's own model, or against the layers that lossy passes made."""

    def __init__(self, plan: AppliedPlan, job: Job, runner: TrialRunner, notes: list[str]) -> None:
        self._plan, self._job, self._runner, self._notes = plan, job, runner, notes
        self._rewrites = [rewrite.name for rewrite in plan.rewrites if rewrite.tier == "exact"]
        # The reference, and then the result of each exact rewrite.
        self._workloads = plan.workloads[-1 - len(self._rewrites) :]
        is_approximate = plan.choice.schedule.is_approximate
        self._schedule = Schedule() if is_approximate else plan.choice.schedule
        self._names = self._rewrites + [r.name for r in plan.scheduled if not is_approximate]
        # A plan with no exact pass is meant to differ, and the other checks say by how much.
        is_changed = is_approximate or plan.workload.model is not job.workload.model
        self.is_needed = bool(self._names) or not is_changed
        self.unchecked: list[str] = []

    def run(self) -> float | None:
        """The largest relative error, if anything was compared."""
        plan, workload, schedule = self._plan, self._plan.workload, self._schedule
        self._check_settings()
        for room, here in ((room_here(), True), (host_room(), False)):
            size = affordable(workload, schedule, plan.before, plan.choice.peak_bytes, room)
            if size is None or not size.comparable or (here and is_distributed(workload)):
                continue
            found = self._compare(size, self._names, here)
            if found and found.original_failed and size.notes and size.full_size_fits:
                size = TrialSize(workload, schedule, True, size.room)
                found = self._compare(size, self._names, here)
            if found is None:
                continue
            if found.difference:
                raise self._blame(size, here, found.difference)
            self._notes += size.notes
            self.unchecked += found.unchecked
            if not here and not self._runner.why_no_worker:
                self.unchecked.append("It cannot run in this process, so a copy stood in.")
                self.unchecked += [f"That leaves {name} unchecked." for name in self._rewrites]
            return found.error if here or not self._rewrites else None
        self.unchecked.append("This machine has too little memory to run the original's step.")
        return None

    def _check_settings(self) -> None:
        original, plan = self._job.original, self._plan
        if original is None or len(plan.rewrites) > len(self._rewrites):
            return
        result = assemble(plan.workload, self._schedule)
        if self._job.keeps_optimizer and (difference := differing_setting(original, result)):
            cause: Literal["inexact", "copy"] = "inexact" if self._rewrites else "copy"
            raise Failure(cause, difference, culprit="".join(self._rewrites[-1:]))

    def _compare(self, size: TrialSize, names: Sequence[str], here: bool) -> Comparison | None:
        """With the first few passes only. None if that ran out of memory, which proves nothing."""
        workload, schedule = self._at(size, len(names)), only(size.schedule, names)
        if not here:
            trial = functools.partial(trials.comparison, room=size.room)
            try:
                return self._runner.in_worker(trial, workload, schedule, NO_GPU)
            except NotSerializable as error:
                return Comparison(unchecked=[f"It can run neither here nor in a worker: {error}."])
            except WorkerError as error:
                return Comparison(unchecked=[f"The comparison failed: {error}"])
        original, reference = self._job.original, self._at(size, 0)
        if original is None or reference.subject is not original:
            original = assemble_plainly(reference)
        try:
            with warnings.catch_warnings(action="ignore"):
                result = assemble(workload, schedule)
                return compare(original, result, sample_batch(workload), room=size.room)
        except (tf.errors.OpError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _at(self, size: TrialSize, count: int) -> Workload:
        """The workload after the first `count` exact passes, at the trial's size."""
        if count >= len(self._rewrites):
            return size.workload
        full, small = self._workloads[count], size.workload
        return dataclasses.replace(
            full,
            model=with_input_shapes(full.model, small.input_shapes),
            batch_size=small.batch_size,
            input_shapes=small.input_shapes,
            target_specs=small.target_specs,
            weight_specs=small.weight_specs,
        )

    def _blame(self, size: TrialSize, here: bool, difference: str) -> Failure:
        """Adds the passes one at a time, until the step differs."""
        names = self._names
        for count in range(len(names)):
            if (found := self._compare(size, names[:count], here)) and found.difference:
                names, difference = names[:count], found.difference
                break
        if not names:
            return Failure("copy", difference)
        return Failure("inexact", f"with {names[-1]}, {difference}", culprit=names[-1])
