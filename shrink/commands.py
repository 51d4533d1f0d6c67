"""What the commands do once their arguments are read. Importing this loads TensorFlow."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from shrink import card
from shrink.errors import ShrinkError
from shrink.export.report import ExportReport
from shrink.inference.api import export_onnx
from shrink.inference.rewrite import plan_inference
from shrink.internals import deferred
from shrink.options import Options
from shrink.pipeline.run import Run
from shrink.pipeline.sizing import size_up
from shrink.read.frontend import Job, read_job
from shrink.read.model import open_model
from shrink.reporting.estimate import Estimate
from shrink.reporting.report import Report
from shrink.runtime.model import amend_plan, report_in

Say = Callable[[str], None]


def leave_the_gpu_to_workers() -> None:
    tf.config.set_visible_devices([], "GPU")


def rewrite_into(
    folder: Path, source: str, budget: str | None, options: Options, say: Say
) -> Report:
    gpu = card.find(options.card, options.device, budget)
    size = card.resolve_budget(budget, gpu)
    job = read_job(source, options, gpu)
    if options.mode == "train":
        model = _for_training(folder, job, size, options, say)
    else:
        say("Planning and exporting for inference")
        model = plan_inference(job, size, options, folder / "model.onnx")
    contents = report_in(model)
    say("Saving")
    model.save(folder / "model.keras")
    report = Report(contents)
    (folder / "report.json").write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
    (folder / "report.html").write_text(report.to_html(), encoding="utf-8")
    return report


def _for_training(folder: Path, job: Job, budget: int, options: Options, say: Say) -> keras.Model:
    model = Run(job, budget, options, say).finish(in_users_process=False)
    contents = report_in(model)
    say("Exporting ONNX")
    try:
        contents["export"] = export_onnx(
            model,
            folder / "model.onnx",
            input_shape=list(job.workload.input_shapes),
            custom_objects=job.opened.custom_objects,
            measure=False,
        ).to_dict() | {"path": "model.onnx"}
    except ShrinkError as error:
        contents["export"] = {"failure": f"not written: {error}"}
        contents["warnings"].append(f"model.keras is whole, but there is no model.onnx. {error}")
    amend_plan(model, report=json.dumps(contents))
    return model


def estimate(source: str, budget: str | None, options: Options) -> Estimate:
    gpu = card.find(options.card, options.device, budget)
    size = card.budget_if_any(budget, gpu)
    return size_up(read_job(source, options, gpu, values=False), size, options)


def export(source: str, path: Path, precision: str | None, options: Options) -> ExportReport:
    opened = open_model(
        source,
        weights=options.weights,
        custom_objects=options.custom_objects,
        trust_code=options.trust_code,
    )
    deferred.materialize(opened.model.variables)
    report = export_onnx(
        opened.model,
        path,
        precision=precision,
        data=options.data,
        input_shape=options.input_shape,
        device=options.device,
        max_quality_loss=options.max_quality_loss,
        custom_objects=opened.custom_objects,
        quantization_ranges=opened.quantization_ranges,
    )
    return dataclasses.replace(report, notes=(*opened.warnings, *report.notes))
