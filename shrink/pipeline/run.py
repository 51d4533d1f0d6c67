"""The pipeline: plan, apply, validate, and plan again until a plan passes."""

import contextlib
import dataclasses
import json
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink import card, process_memory
from shrink.errors import ShrinkError, ValidationError
from shrink.estimator.simulate import Simulation
from shrink.estimator.step import batch_bytes, estimate_step, profile_of
from shrink.internals import deferred
from shrink.ir.assemble import assemble
from shrink.ir.carry import what_was_lost
from shrink.ir.edit import release
from shrink.ir.workload import Workload
from shrink.options import Options
from shrink.pass_api.rewrites import Rewrite
from shrink.pipeline import explain
from shrink.pipeline.bench import Bench
from shrink.pipeline.planning import nothing_fits, on_one_device, reserve_for, undistributed
from shrink.planner.ladder import Choice, Planner
from shrink.read.frontend import Job, strategy_of
from shrink.reporting.contents import training_report
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.memory import growth
from shrink.runtime.memory.allowance import training_bytes
from shrink.runtime.model import amend_plan
from shrink.runtime.outgrown import ShrinkWarning
from shrink.runtime.plan import Allowance
from shrink.sizes import format_size
from shrink.validate.checks import Failure, Validation, validate

_MOST_ATTEMPTS = 8
_SLACK = 0.06  # of what a plan may take: the most that other tensors may use without a warning
_TIGHTER = 0.85  # what a plan may take after one has run out of memory, as a share of that one


@dataclass(frozen=True)
class Built:
    choice: Choice
    workload: Workload  # with real weights
    rewrites: list[Rewrite]  # as they turned out
    after: Simulation


class Run:
    def __init__(self, job: Job, budget: int, options: Options, say: Callable[[str], None]) -> None:
        self._job, self._budget, self._options, self._say = job, budget, options, say
        if options.validate and job.workload.card and job.workload.card.is_full:
            raise job.workload.card.refusal()
        self._reserve = reserve_for(budget, job.workload, options)
        self._limit = budget - self._reserve
        self._failures: list[Failure] = []
        say("Tracing the training step")
        self._bench = on_one_device(lambda: Bench(undistributed(job.workload), options, say))

    def finish(self, *, in_users_process: bool) -> keras.Model:
        original = self._job.opened.model
        process_memory.release_traces(original)
        strategy = strategy_of(original)
        entered = strategy is tf.distribute.get_strategy()
        with contextlib.nullcontext() if entered else strategy.scope():
            built, validation = self._first_valid_plan()
            model = assemble(built.workload, built.choice.trial.candidate.schedule)
            notes = process_memory.adopt_optimizer_state(model, original)
        allowance = on_one_device(lambda: self._allowance(built, model))
        alerts = [*what_was_lost(original, model), *self._alerts(built, validation)]
        held = (
            process_memory.foreign_bytes(model, original, built.workload.device)
            if in_users_process
            else 0
        )
        # Most of a GPU's reserve lies outside the pool.
        slack = min(self._reserve / 4, _SLACK * self._limit)
        if held > allowance.spare_bytes + slack:
            alerts.append(process_memory.how_to_free(held))
        report = on_one_device(lambda: self._report(built, validation, notes, alerts))
        amend_plan(model, allowance=allowance, report=json.dumps(report))
        for alert in alerts if in_users_process else ():
            warnings.warn(alert, ShrinkWarning, stacklevel=3)
        return model

    def _first_valid_plan(self) -> tuple[Built, Validation | None]:
        options = self._options
        for _ in range(_MOST_ATTEMPTS):
            choice = on_one_device(
                Planner(self._bench, self._limit, options.allow, options.max_slowdown).choose
            )
            if choice is None:
                break
            built = self._build(choice)
            demand = self._bench.demand(built.after)
            if demand > self._limit:  # real weights led a pass to another result
                self._limit -= demand - choice.trial.peak_bytes
                release(built.workload.model, self._job.workload.model)
                continue
            outcome: Validation | Failure | None = self._missing_block(built)
            if not (outcome or options.validate):
                return built, None
            outcome = outcome or validate(
                self._job,
                built.workload,
                choice,
                self._bench.before,
                self._budget,
                options,
                self._say,
            )
            if isinstance(outcome, Validation):
                return built, outcome
            self._failures.append(outcome)
            self._say(f"That plan failed: {outcome.reason}")
            self._avoid(choice, outcome)
            release(built.workload.model, self._job.workload.model)
        if not self._failures:
            raise on_one_device(lambda: nothing_fits(self._bench, self._budget, options))
        raise ValidationError(self._explain_failures())

    def _missing_block(self, built: Built) -> Failure | None:
        """Whether this process's allocator has grown in pieces that are too small for XLA."""
        workload, peak = built.workload, built.after.peak_bytes
        if workload.device != "gpu" or not card.holds_gpu() or not profile_of(workload).xla:
            return None
        own = card.allocated_bytes() - process_memory.bytes_beside(workload, self._job.opened.model)
        if growth.claim_block(peak - own):
            return None
        reason = f"with memory growth on, the card has no block of {format_size(peak - own)} left"
        return Failure("memory", f"the plan at {format_size(peak)}", reason)

    def _build(self, choice: Choice) -> Built:
        candidate, workload, rewrites = choice.trial.candidate, self._job.workload, []
        for rewrite in choice.stack:
            self._say(f"Applying {rewrite.name}")
            before, workload = workload, self._bench.apply(workload, rewrite, values=True)
            describe = getattr(self._bench.passes[rewrite.name], "describe", None)
            rewrites.append(describe(before, workload, rewrite) if describe else rewrite)
        workload = dataclasses.replace(workload, lean_update=candidate.lean_update)
        deferred.materialize(workload.subject.variables)
        planned = self._bench.variant(choice.stack)
        after = on_one_device(lambda: planned.estimate(candidate.schedule, candidate.lean_update))
        if choice.stack:
            if candidate.schedule.blocks or candidate.schedule.head_rows:
                _check_same_nodes(planned.workload, workload)
            after = on_one_device(
                lambda: estimate_step(undistributed(workload), candidate.schedule)
            )
        return Built(choice, workload, rewrites, after)

    def _avoid(self, choice: Choice, failure: Failure) -> None:
        bench, candidate = self._bench, choice.trial.candidate
        if failure.cause == "memory":
            self._limit = int(min(self._limit, choice.trial.peak_bytes) * _TIGHTER)
        elif failure.cause == "schedule":
            bench.excluded[failure.culprit] = f"it failed validation: {failure.reason}"
        elif failure.cause == "copy":
            raise ValidationError(
                f"shrink cannot reproduce this model, whatever the plan: {failure.reason}."
            )
        elif choice.stack:
            index = max(
                range(len(choice.stack)), key=lambda i: choice.stack[i].tier == "structural"
            )
            rewrite, ladder = (
                choice.stack[index],
                bench.ladder(choice.stack[:index], choice.stack[index].name),
            )
            if ladder and not ladder.descending and len(ladder.rewrites) > 1:
                bench.rejected.append(rewrite)
            else:  # the rungs below it can only be worse
                bench.excluded[rewrite.name] = f"it failed validation: {failure.reason}"
        elif candidate.schedule.micro_statistics:
            bench.micro_statistics = False
        else:
            raise ValidationError(f"The model does not train, whatever the plan: {failure.reason}.")

    def _explain_failures(self) -> str:
        lines = [f"No plan that fits {format_size(self._budget)} passed validation."]
        lines += [f"  {failure.plan}: {failure.reason}." for failure in self._failures]
        if scored := [f for f in self._failures if f.quality_loss is not None]:
            best = min(scored, key=lambda failure: failure.quality_loss or 0)
            needed = math.ceil(1000 * (best.quality_loss or 0)) / 10
            accept = (
                f"Accept it with --max-quality-loss {needed}%, or raise"
                if needed <= 100
                else "Raise"
            )
            lines.append(f"The best trade-off was {best.plan}. {accept} the budget.")
        return "\n".join(lines)

    def _allowance(self, built: Built, model: keras.Model) -> Allowance:
        workload, schedule = built.workload, built.choice.trial.candidate.schedule
        rows, variant = workload.batch_size, self._bench.variant(built.choice.stack)
        parts = built.after.parts
        growing = batch_bytes(workload)
        if not schedule.micro_rows:
            growing = built.after.peak_bytes - parts["weights"] - parts["optimizer"]
        predict_rows, whole_outputs = None, True
        if workload.own_step is None:
            layout = variant.layout
            whole_outputs = not schedule.micro_rows or bool(layout.objective.why_outputs_whole)
            if layout.predicts_each_row_alone():
                positions = math.prod(layout.specs[layout.graph.outputs[0]].shape[1:-1])
                head_rows = schedule.head_rows and max(1, schedule.head_rows // positions)
                predict_rows = min(rows, schedule.micro_rows or rows, head_rows or rows)
        return Allowance(
            self._budget,
            self._budget - self._reserve - built.after.peak_bytes,
            rows,
            math.ceil(growing / rows),
            len(model.trainable_weights),
            training_bytes(model),
            None if workload.model.inputs[0].shape[0] else predict_rows,
            workload.input_shapes,
            whole_outputs,
        )

    def _alerts(self, built: Built, validation: Validation | None) -> list[str]:
        alerts = [*self._job.alerts, *card.alerts(self._budget, built.workload.card)]
        alerts += validation.unchecked if validation else []
        if validation and validation.quality:
            return alerts
        return alerts + [
            f"{rewrite.name} changed the model's architecture, and what that costs in quality was "
            f"not measured. {rewrite.summary} Give data to measure it, or allow only gentler tiers."
            for rewrite in built.rewrites
            if rewrite.tier == "structural"
        ]

    def _report(
        self, built: Built, validation: Validation | None, notes: list[str], alerts: list[str]
    ) -> dict[str, Any]:
        bench, choice = self._bench, built.choice
        notes = [*self._job.notes, *notes, *explain.statistics_note(bench, choice)]
        notes += explain.obstacles(bench) if choice.stack or choice.trial.candidate.passes else []
        notes += [f"An earlier plan, {f.plan}, failed: {f.reason}." for f in self._failures]
        return training_report(
            self._job,
            budget=self._budget,
            reserve=self._reserve,
            tier=choice.tier,
            before=bench.before,
            after=built.after,
            passes=explain.applied(bench, choice, built.rewrites),
            skipped=explain.skipped(bench, choice),
            validation=validation,
            notes=notes,
            alerts=alerts,
        )


def _check_same_nodes(planned: Workload, built: Workload) -> None:
    first, second = ([len(node.inputs) for node in Graph(w.model).nodes] for w in (planned, built))
    if first != second:
        raise ShrinkError("A pass built other layers than those that it proposed.")
