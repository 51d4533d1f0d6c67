"""Runs trials in a fresh process, or in this one if the user's objects cannot go there."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import tensorflow as tf

from shrink.internals import keras_api
from shrink.ir.targets import sample_batch
from shrink.ir.workload import Workload
from shrink.runtime.plan import Schedule
from shrink.validate import trials
from shrink.validate.serialize import NotSerializable, SerializedWorkload
from shrink.worker import run_in_worker

# A worker's time limit. Tracing and compiling take minutes, and a step's time is only a guess.
_START_SECONDS, _STEPS_TO_WAIT = 1200, 200

R = TypeVar("R")


class TrialRunner:
    """A trial gives None if it runs out of memory."""

    def __init__(self, folder: Path, step_seconds: float, notes: list[str]) -> None:
        self._path = folder / "weights"
        self._seconds, self._notes = _START_SECONDS + _STEPS_TO_WAIT * step_seconds, notes
        self.why_no_worker = ""

    def in_worker(
        self,
        trial: trials.TrialFunction[R],
        workload: Workload,
        schedule: Schedule,
        environment: Mapping[str, str],
        cap: trials.Cap | None = None,
    ) -> R | None:
        """Raises `NotSerializable` if the model cannot be copied to a worker."""
        if self.why_no_worker:
            raise NotSerializable(self.why_no_worker)
        batch = sample_batch(workload)
        try:
            serialized = SerializedWorkload(workload, self._path)
            found: R | None = run_in_worker(
                "shrink.validate.trials:in_worker",
                *(trial, serialized, schedule, batch, cap),
                environment=environment,
                seconds=self._seconds,
            )
        except NotSerializable as error:
            self.why_no_worker = str(error)
            raise
        return found

    def anywhere(
        self,
        trial: trials.TrialFunction[R],
        workload: Workload,
        schedule: Schedule,
        environment: Mapping[str, str],
        cap: trials.Cap | None = None,
    ) -> R | None:
        with contextlib.suppress(NotSerializable):
            return self.in_worker(trial, workload, schedule, environment, cap)
        self._notes.append(
            f"The checks ran in this process, with no cap of their own: {self.why_no_worker}. "
            "The weights were put back afterwards."
        )
        return trials.in_process(trial, workload, schedule, sample_batch(workload))


def is_distributed(workload: Workload) -> bool:
    storage = map(keras_api.storage_of, workload.subject.variables)
    is_mirrored = any(isinstance(each, tf.distribute.DistributedValues) for each in storage)
    return is_mirrored or tf.distribute.has_strategy()
