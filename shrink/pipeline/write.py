"""Writes a rewritten model and its report into the output folder."""

import json
from pathlib import Path

import keras

from shrink.errors import ShrinkError
from shrink.options import Say
from shrink.read.frontend import Job
from shrink.reporting.report import Report
from shrink.runtime.model import amend_plan, report_in


def export(model: keras.Model, job: Job, path: Path) -> None:
    """Write the ONNX file, and note in the model's report how that went."""
    from shrink.inference.api import export_onnx  # training needs no onnx

    report, shapes = report_in(model), list(job.workload.input_shapes)
    try:
        written = export_onnx(
            model, path, input_shape=shapes, custom_objects=job.opened.custom_objects, measure=False
        )
        report["export"] = written.to_dict() | {"path": path.name}
    except ShrinkError as error:
        report["export"] = {"failure": f"not written: {error}"}
        report["warnings"].append(f"model.keras is whole, but there is no {path.name}. {error}")
    amend_plan(model, report=json.dumps(report))


def save(model: keras.Model, folder: Path, say: Say) -> None:
    say("Saving")
    model.save(folder / "model.keras")
    contents = report_in(model)
    (folder / "report.json").write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
    (folder / "report.html").write_text(Report(contents).to_html(), encoding="utf-8")
