"""The pipeline for an inference budget, which an ONNX file meets."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import keras

from shrink.inference.planning import InferencePlan, fit_inference
from shrink.internals import deferred
from shrink.options import Options
from shrink.read.frontend import Job
from shrink.reporting.accounting import SkippedPass, applied_passes
from shrink.reporting.contents import FORMAT
from shrink.runtime.model import with_plan, without_plan
from shrink.runtime.plan import Plan


def plan_inference(job: Job, budget: int, options: Options, path: Path) -> keras.Model:
    """Write `path`. Returns what the file computes, as a Keras model that carries the report."""
    workload = job.workload
    deferred.materialize(workload.model.variables)
    options = dataclasses.replace(
        options,
        batch_size=job.batch_size,
        input_shape=workload.input_shapes,
        data=job.validation_data or workload.data,
        custom_objects=job.opened.custom_objects,
    )
    plan = fit_inference(workload.model, path, budget, options, job.opened.quantization_ranges)
    report = json.dumps(inference_report(job, plan, path.name))
    return with_plan(without_plan(plan.model), Plan(report=report))


def inference_report(job: Job, plan: InferencePlan, file_name: str) -> dict[str, Any]:
    """The report's data, in the keys of `report.json`."""
    export, validation = plan.export, None
    if plan.measured_peak_bytes is not None:
        validation = {
            "device": "gpu" if "CUDA" in export.provider else "cpu",
            "steps": 0,
            "measured_peak_bytes": plan.measured_peak_bytes,
            "quality": export.quality,
        }
    passes = zip(applied_passes(plan.before_peak_bytes, plan.applied), plan.applied, strict=True)
    unmeasured = "low-rank changed the model's architecture, and its quality was not measured."
    return {
        "format": FORMAT,
        "model": job.opened.model.name,
        "mode": "infer",
        "device": job.workload.device,
        "weights": "fresh" if job.is_untrained else "trained",
        "input_shapes": [list(shape) for shape in job.workload.input_shapes],
        "budget_bytes": plan.budget_bytes,
        "reserve_bytes": plan.reserve_bytes,
        "batch_size": export.batch_size,
        "tier": plan.tier,
        "before": {"peak_bytes": plan.before_peak_bytes},
        "after": {"peak_bytes": plan.after_peak_bytes, "slowdown": plan.slowdown},
        "passes": [{**entry, "settings": stage.rewrite.settings} for entry, stage in passes],
        "skipped": [SkippedPass(name=name, reason=why) for name, why in plan.skipped.items()],
        "validation": validation,
        "export": {**export.to_dict(), "path": file_name},
        "notes": [*job.notes, *export.notes, f"Session options: {plan.session_options}"],
        "warnings": [unmeasured] if plan.tier == "structural" and not export.quality else [],
    }
