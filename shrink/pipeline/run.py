"""The pipeline. Start reading here.

read -> ir -> passes propose -> planner picks -> apply -> validate -> save, export, report
                      ^               |
                      +-- estimator --+
"""

import itertools
import json
import os
import tempfile
from pathlib import Path

import keras

from shrink import card, process_memory
from shrink.ir.assemble import assemble
from shrink.ir.edit import release
from shrink.ir.host_weights import move_to_card
from shrink.options import Options, Say
from shrink.pipeline.apply import allowance_for, apply_plan, keep_off_card
from shrink.pipeline.bounds import choose
from shrink.pipeline.budget import nothing_fits, reserve_for
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.explain import held_beside, report_on, warnings_on
from shrink.pipeline.failures import all_failed, avoid
from shrink.pipeline.one_device import in_its_strategy, on_one_device, undistributed
from shrink.pipeline.pass_manager import PassManager
from shrink.pipeline.write import export, save
from shrink.read.frontend import Job, read_job
from shrink.runtime.model import amend_plan
from shrink.validate.checks import validate
from shrink.validate.results import Failure

_MOST_ATTEMPTS = 8


def run(
    source: keras.Model | str | os.PathLike[str],
    size: str | float | None,
    options: Options,
    say: Say,
    folder: Path | None = None,
) -> keras.Model:
    """The rewritten model, which carries its report. The command has it written into `folder`."""
    # Read the model into a workload.
    gpu = card.find(options.card, options.device, size)
    budget, job = card.resolve_budget(size, gpu), read_job(source, options, gpu)
    if options.mode == "infer":
        return _for_inference(job, budget, options, say, folder)
    if options.validate and job.workload.card and job.workload.card.is_full:
        raise job.workload.card.refusal()
    original, reserve = job.opened.model, reserve_for(budget, job.workload, options)
    is_waiting = keep_off_card(job, budget - reserve)
    say("Tracing the training step")
    manager = on_one_device(lambda: PassManager(undistributed(job.workload), options))
    costs = on_one_device(CostModel, manager, options, say)
    process_memory.release_traces(original)

    limit, failures, attempts = budget - reserve, list[Failure](), itertools.count()
    with in_its_strategy(original):
        while True:
            # Passes propose, the estimator costs, and the planner picks.
            may_try = next(attempts) < _MOST_ATTEMPTS
            choice = on_one_device(choose, costs, limit, options) if may_try else None
            if choice is None and failures:
                raise all_failed(failures, budget)
            if choice is None:
                raise on_one_device(nothing_fits, manager, costs, budget, options)
            # Apply, and validate. A plan that fails changes the next one.
            plan = apply_plan(choice, job, manager, costs, say, from_host=is_waiting)
            if (demand := costs.demand(plan.after)) > limit:
                limit -= demand - choice.peak_bytes  # it grew with the real weights
            elif isinstance(validation := validate(plan, job, budget, options, say), Failure):
                say(f"That plan failed: {validation.reason}")
                failures.append(validation)
                limit = on_one_device(avoid, validation, choice, limit, manager, costs)
            else:
                break
            release(plan.workload.model, job.workload.model)
        model = assemble(plan.workload, choice.schedule)
        notes = process_memory.adopt_optimizer_state(model, original)
        if is_waiting:
            move_to_card(model, original)  # its optimizer's state

    # Report, export and save.
    allowance = on_one_device(allowance_for, plan, model, manager, budget, reserve)
    notes += [f"An earlier plan, {failure.plan}, failed: {failure.reason}." for failure in failures]
    warnings = warnings_on(plan, job, model, budget, validation)
    warnings += [] if folder or options.is_automatic else held_beside(plan, job, model, allowance)
    report = on_one_device(
        report_on, plan, job, manager, costs, allowance, validation, notes, warnings
    )
    amend_plan(model, allowance=allowance, report=json.dumps(report))
    if folder:
        say("Exporting ONNX")
        export(model, job, folder / "model.onnx")
        save(model, folder, say)
    return model


def _for_inference(
    job: Job, budget: int, options: Options, say: Say, folder: Path | None
) -> keras.Model:
    # Training needs no onnx, which a notebook may be unable to import until it restarts.
    from shrink.inference.rewrite import plan_inference

    say("Planning and exporting for inference")
    with tempfile.TemporaryDirectory(prefix="shrink-") as scratch:
        model = plan_inference(job, budget, options, Path(folder or scratch, "model.onnx"))
    if folder:
        save(model, folder, say)
    return model
