"""The pipeline for an inference budget, which an ONNX file meets."""

import json
from pathlib import Path

import keras

from shrink.inference.planning import fit_inference
from shrink.internals import deferred
from shrink.options import Options
from shrink.read.frontend import Job
from shrink.reporting.contents import inference_report
from shrink.runtime.model import plan_of, with_plan
from shrink.runtime.plan import Plan


def plan_inference(job: Job, budget: int, options: Options, path: Path) -> keras.Model:
    """Write `path`. Returns what the file computes, as a Keras model that carries the report."""
    workload = job.workload
    deferred.materialize(workload.model.variables)
    plan = fit_inference(
        workload.model,
        path,
        budget=budget,
        reserve=options.reserve_bytes,
        batch_size=job.batch_size,
        input_shapes=workload.input_shapes,
        device=workload.device,
        allow=options.allow,
        passes=options.passes,
        data=job.validation_data or workload.data,
        max_quality_loss=options.max_quality_loss,
        custom_objects=job.opened.custom_objects,
        validate=options.validate,
        max_slowdown=options.max_slowdown,
        quantization_ranges=job.opened.quantization_ranges,
    )
    contents = inference_report(job, plan)
    contents["export"]["path"] = path.name
    stock = plan.model.unscheduled() if plan_of(plan.model) else plan.model
    return with_plan(stock, Plan(report=json.dumps(contents)))
