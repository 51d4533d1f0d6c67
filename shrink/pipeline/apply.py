"""Carries out a chosen plan on the real weights, and makes the model that runs it."""

import math
from collections.abc import Sequence

import keras

from shrink.estimator.step import batch_bytes, estimate_step
from shrink.internals import deferred
from shrink.ir.host_weights import move_to_card, waits_on_host
from shrink.ir.workload import Workload
from shrink.options import Say
from shrink.pass_api.passes import PassError
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.one_device import on_one_device, undistributed
from shrink.pipeline.pass_manager import PassManager
from shrink.planner.choice import Choice
from shrink.planner.policy import Stack
from shrink.read.frontend import Job
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.memory.allowance import training_bytes, variable_bytes
from shrink.runtime.plan import Allowance
from shrink.validate.results import AppliedPlan


def keep_off_card(job: Job, limit: int) -> bool:
    """Whether the model stays on the host for now. One that leaves room for a rewrite moves."""
    model = job.opened.model
    if job.workload.device != "gpu" or not waits_on_host(model):
        return False
    is_large = 2 * sum(map(variable_bytes, model.weights)) > limit
    if not is_large:
        move_to_card(model, model)
    return is_large


def apply_plan(
    choice: Choice, job: Job, manager: PassManager, costs: CostModel, say: Say, *, from_host: bool
) -> AppliedPlan:
    workloads, rewrites, schedule = [job.workload], [], choice.schedule
    for rewrite in choice.stack:
        say(f"Applying {rewrite.name}")
        workloads.append(manager.apply(workloads[-1], rewrite, values=True))
        rewrites.append(manager.describe(workloads[-2], workloads[-1], rewrite))
    result = workloads[-1]
    if from_host:
        move_to_card(result.subject, job.opened.model)
    deferred.materialize(result.subject.variables)
    after = on_one_device(costs.estimate, choice.stack, schedule)
    if choice.stack:  # real weights can lead a pass to another result
        if schedule.blocks or schedule.head_rows:
            _check_same_nodes(choice.stack, manager, workloads[1:])
        after = on_one_device(lambda: estimate_step(undistributed(result), schedule))
    scheduled = on_one_device(lambda: list(manager.describe_schedule(choice.stack, schedule)))
    return AppliedPlan(choice, workloads, rewrites, scheduled, costs.before, after)


def _check_same_nodes(stack: Stack, manager: PassManager, built: Sequence[Workload]) -> None:
    """A schedule counts the nodes that were planned."""
    for index, workload in enumerate(built):
        planned = manager.variant(stack[: index + 1]).workload
        first, second = ([len(n.inputs) for n in Graph(w.model).nodes] for w in (planned, workload))
        if first != second:
            raise PassError(stack[index].name, "built other layers with values than without.")


def allowance_for(
    plan: AppliedPlan, model: keras.Model, manager: PassManager, budget: int, reserve: int
) -> Allowance:
    """What the plan was made for, which the model goes on checking as it trains."""
    workload, schedule, after = plan.workload, plan.choice.schedule, plan.after
    rows, growing = workload.batch_size, batch_bytes(workload)
    if not schedule.micro_rows:
        growing = after.peak_bytes - after.parts["weights"] - after.parts["optimizer"]
    predict_rows, whole_outputs = None, True
    if workload.own_step is None:
        shapes = manager.variant(plan.choice.stack).shapes
        whole_outputs = not schedule.micro_rows or bool(shapes.objective.why_outputs_whole)
        if shapes.predicts_each_row_alone():
            positions = math.prod(shapes.specs[shapes.graph.outputs[0]].shape[1:-1])
            head_rows = schedule.head_rows and max(1, schedule.head_rows // positions)
            predict_rows = min(rows, schedule.micro_rows or rows, head_rows or rows)
    return Allowance(
        budget_bytes=budget,
        spare_bytes=budget - reserve - after.peak_bytes,
        batch_size=rows,
        bytes_per_row=math.ceil(growing / rows),
        trainable_count=len(model.trainable_weights),
        training_bytes=training_bytes(model),
        predict_rows=None if workload.model.inputs[0].shape[0] else predict_rows,
        input_shapes=workload.input_shapes,
        whole_outputs=whole_outputs,
    )
