"""Plans the steps of a script's model on one of its batches, and leaves the model as it is."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras

from shrink import card
from shrink.automatic.batches import as_data
from shrink.automatic.decision import Decision
from shrink.automatic.messages import VERBS
from shrink.automatic.room import Room
from shrink.errors import BudgetError
from shrink.estimator.simulate import Simulation
from shrink.estimator.step import estimate_step
from shrink.internals import keras_api
from shrink.options import Options, Say
from shrink.pipeline.apply import apply_plan
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.one_device import on_one_device, undistributed
from shrink.pipeline.pass_manager import PassManager
from shrink.pipeline.run import run
from shrink.planner.choice import Choice
from shrink.read.frontend import read_job
from shrink.runtime.model import plan_of, report_in
from shrink.runtime.plan import Schedule, StepKind
from shrink.sizes import format_budget, format_size
from shrink.validate.checks import check_exactness


def plan_training(
    model: keras.Model, batch: Any, room: Room, options: Options, say: Say
) -> tuple[Decision, keras.Model]:
    """The decision, and the rewritten model that it was checked on."""
    result = run(_copy_of(model), room.budget, _with_batch(options, model, batch, room), say)
    plan, report = plan_of(result), report_in(result)
    assert plan is not None and plan.allowance is not None  # `run` has given it both
    after = report["after"]
    decision = Decision(
        peak_bytes=after["peak_bytes"],
        resident_bytes=after["parts"]["weights"] + after["parts"]["optimizer"],
        limit=room.limit,
        schedule=plan.schedule,
        predict_rows=plan.allowance.predict_rows,
        passes=tuple(each["name"] for each in report["passes"]),
        tier=report["tier"],
        plain_bytes=report["before"]["peak_bytes"],
        slowdown=after["slowdown"],
        warnings=tuple(report["warnings"]),
    )
    return decision, result


class ForwardPlanner:
    """For `evaluate` and `predict`, which must not be refused because training would not fit.

    The forward step is estimated under the model's training plan, as it is, on ever fewer rows at a
    time, and last under other exact schedules that were made for training.
    """

    def __init__(
        self, model: keras.Model, kind: StepKind, batch: Any, room: Room, options: Options, say: Say
    ) -> None:
        self._kind, self._room, self._say = kind, room, say
        self._options = dataclasses.replace(_with_batch(options, model, batch, room), allow="exact")
        self._job = read_job(_copy_of(model), self._options, room.gpu)
        self._workload = on_one_device(undistributed, self._job.workload)
        self._estimate = functools.cache(self._estimated)

    def decide(self, training: Decision | None) -> Decision:
        """`training` is a plan that was validated on such batches."""
        least = math.inf
        for found in self._options_in_turn(training):
            if found.peak_bytes <= self._room.limit:
                return found
            least = min(least, found.peak_bytes)
        raise self._refusal(int(least))

    def _estimated(self, schedule: Schedule, rows: int) -> Simulation:
        self._say(f"Planning the {self._kind} step")
        workload = dataclasses.replace(self._workload, batch_size=rows)
        return on_one_device(estimate_step, workload, schedule, self._kind)

    def _decision(self, schedule: Schedule, rows: int, *passes: str) -> Decision:
        whole = self._workload.batch_size
        found, plain = self._estimate(schedule, rows), self._estimate(Schedule(), whole)
        return Decision(
            found.peak_bytes,
            found.parts["weights"],
            self._room.limit,
            schedule,
            predict_rows=rows if rows < whole else None,
            passes=passes,
            plain_bytes=plain.peak_bytes,
        )

    def _options_in_turn(self, training: Decision | None) -> Iterator[Decision]:
        workload, rows = self._workload, self._workload.batch_size
        # First, since it fits the block that training leaves free, where a larger step may not.
        if training and training.tier == "exact" and training.passes:
            most = training.predict_rows if self._kind == "predict" else None
            is_split = most and workload.replicas == 1
            yield self._decision(
                training.schedule, min(rows, most or rows) if is_split else rows, *training.passes
            )
        yield self._decision(Schedule(), rows)
        manager = on_one_device(PassManager, workload, self._options)
        is_free = workload.replicas == 1 and not workload.model.inputs[0].shape[0]
        on_host = is_free and self._kind == "predict"
        on_host = (
            on_host and on_one_device(lambda: manager.variant(()).shapes).predicts_each_row_alone()
        )

        def split(size: int) -> Decision:
            if on_host:
                return self._decision(Schedule(), size, "microbatch")
            # The step itself proves that this is exact, and otherwise takes the whole batch.
            return self._decision(Schedule(micro_rows=size), rows, "microbatch")

        def fits(decision: Decision) -> bool:
            return decision.peak_bytes <= self._room.limit

        sizes = [rows >> shift for shift in range(1, rows.bit_length())]
        if sizes and "microbatch" not in manager.excluded:
            last = len(sizes) - 1
            yield split(sizes[bisect.bisect(sizes, False, hi=last, key=lambda n: fits(split(n)))])
        if on_host and rows > 1:
            manager = PassManager(dataclasses.replace(workload, batch_size=1), self._options)
        yield from self._by_training_schedules(manager)

    def _by_training_schedules(self, manager: PassManager) -> Iterator[Decision]:
        rows = manager.workload.batch_size
        costs = on_one_device(CostModel, manager, self._options, self._say)
        ranked = sorted(on_one_device(costs.candidates, (), False), key=lambda c: -c.working_bytes)
        # Each takes about half the memory of the one before it, and the smallest comes last.
        steps = {int(each.working_bytes).bit_length(): each for each in ranked if each.passes}
        for candidate in steps.values():
            found = self._decision(candidate.schedule, rows, *sorted(candidate.passes))
            if found.peak_bytes <= self._room.limit and self._options.validate:
                self._say("Checking it against the original")
                workload = dataclasses.replace(self._job.workload, batch_size=rows)
                job = dataclasses.replace(self._job, workload=workload)
                peak = on_one_device(costs.estimate, (), candidate.schedule).peak_bytes
                choice = Choice((), candidate, peak, candidate.seconds, 1)
                plan = apply_plan(choice, job, manager, costs, self._say, from_host=False)
                found = dataclasses.replace(found, warnings=check_exactness(plan, job))
            yield found

    def _refusal(self, least: int) -> BudgetError:
        room, rows = self._room, self._job.batch_size
        smallest = least + room.budget - room.limit
        plain = self._estimate(Schedule(), self._workload.batch_size)
        largest, verb = plain.live[0], VERBS[self._kind]
        return BudgetError(
            f"No plan lets `{verb}` fit {format_size(room.budget)} at batch size {rows}. As it is, "
            f"it takes {format_size(plain.peak_bytes)}, and the largest tensor is "
            f"{list(largest.shape)} in {largest.layer} ({format_size(largest.bytes)}). It needs "
            f"{'a smaller batch, or ' if rows > 1 else ''}about {format_budget(smallest)}.",
            smallest,
        )


def _copy_of(model: keras.Model) -> keras.Model:
    """Planning drops and makes traced steps, and the script's `fit` is in the middle of its own."""
    return keras_api.shallow_copy(model, type(model))


def _with_batch(options: Options, model: keras.Model, batch: Any, room: Room) -> Options:
    data = as_data(model, batch)
    return dataclasses.replace(
        options,
        data=data,
        batch_size=(data.batch_size or 1) * model.distribute_strategy.num_replicas_in_sync,
        device="gpu" if card.holds_gpu() else "cpu",
        jit_compile=bool(model.jit_compile),
        held_bytes=room.held,
    )
