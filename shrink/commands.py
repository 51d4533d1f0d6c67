"""What the commands do once their arguments are read. Importing this loads TensorFlow."""

import contextlib
import dataclasses
from pathlib import Path

import tensorflow as tf

from shrink.export.build import CONVERTER
from shrink.export.report import ExportReport
from shrink.inference.api import export_with
from shrink.internals import deferred, tf_api
from shrink.options import Options, Say
from shrink.pipeline.run import run
from shrink.pipeline.sizing import size_up as size_up
from shrink.read.model import open_model
from shrink.reporting.report import Report
from shrink.runtime.model import report_in
from shrink.worker import keeping_spare


def sparing_an_import() -> contextlib.AbstractContextManager[None]:
    """The worker that converts to ONNX would take longer to import TensorFlow than to convert."""
    return contextlib.nullcontext() if tf_api.is_started() else keeping_spare(CONVERTER)


def leave_the_gpu_to_workers() -> None:
    tf.config.set_visible_devices([], "GPU")


def rewrite(source: str, budget: str | None, options: Options, say: Say, folder: Path) -> Report:
    return Report(report_in(run(source, budget, options, say, folder)))


def export(source: str, path: Path, precision: str | None, options: Options) -> ExportReport:
    opened = open_model(
        source,
        weights=options.weights,
        custom_objects=options.custom_objects,
        trust_code=options.trust_code,
        task=options.task,
    )
    deferred.materialize(opened.model.variables)
    options = dataclasses.replace(options, custom_objects=opened.custom_objects)
    report = export_with(opened.model, path, precision, options, opened.quantization_ranges)
    return dataclasses.replace(report, notes=(*opened.warnings, *report.notes))
