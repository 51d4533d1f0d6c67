"""`export_onnx`: a Keras model as an ONNX file that has been run and compared with it."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from shrink import card
from shrink.errors import ExportError, InputError
from shrink.export import session
from shrink.export.build import build, staging
from shrink.export.infer import fit_inference
from shrink.export.judge import Judge, check_quality_loss
from shrink.export.network import INLINE_LIMIT, data_path, file_size
from shrink.export.precision import Narrowed, Narrower
from shrink.export.report import ExportReport
from shrink.export.source import source_of
from shrink.read.user_code import CustomObjects, read_custom_objects
from shrink.runtime import donation
from shrink.runtime.model import report_in

__all__ = ["PRECISIONS", "ExportReport", "export_onnx"]

PRECISIONS = ("float32", "float16", "int8")
# Small samples are timed in a batch, or the call's own cost would be most of the time.
_TIMED_ROWS, _TIMED_ELEMENTS = 32, 2**17


def export_onnx(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    precision: str | None = None,
    data: Any = None,
    input_shape: Any = None,
    device: str = "auto",
    max_quality_loss: float = 0.01,
    custom_objects: CustomObjects = None,
    quantization_ranges: Mapping[str, tuple[float, float]] | None = None,
    measure: bool = True,
) -> ExportReport:
    """Write `model` to `path`, whole or not at all. Above 2 GB, its weights go to `path.data`.

    `data` calibrates int8 and, if it has targets, scores it. `measure=False` leaves out the latency
    and the peak, but not the comparison with Keras. `precision` is float32 by default; without
    one, a model that was rewritten for inference is exported within its budget.

    `device` is where the file will run. It decides the form of int8, and where to measure.
    """
    if device not in ("auto", "cpu", "gpu"):
        raise InputError(f"device must be one of auto, cpu, gpu, but is {device!r}.")
    donation.check_weights(model)
    custom_objects = read_custom_objects(custom_objects)
    planned = report_in(model)
    if precision is None and planned.get("mode") == "infer":
        if device not in ("auto", planned["device"]):
            raise InputError(
                f"The model's budget was planned for the device {planned['device']!r}. To export "
                f"it for {device!r}, rewrite it for that device, or give a precision."
            )
        return fit_inference(
            model,
            path,
            budget=planned["budget_bytes"],
            reserve=planned["reserve_bytes"],
            batch_size=planned["batch_size"],
            input_shapes=input_shape or [tuple(shape) for shape in planned["input_shapes"]],
            device=planned["device"],
            passes={each["name"] for each in planned["passes"]} - {"low-rank"},
            data=data,
            max_quality_loss=max_quality_loss,
            custom_objects=custom_objects,
            validate=measure,
            quantization_ranges=quantization_ranges,
        ).export
    precision = precision or "float32"
    if precision not in PRECISIONS:
        raise InputError(f"The precision must be one of {PRECISIONS}, but is {precision!r}.")
    check_quality_loss(max_quality_loss)
    wanted = session.CUDA if card.resolve_device(device) == "gpu" else session.CPU
    with staging(path) as stage:
        source = source_of(model, input_shape, data, custom_objects)
        built = build(source, stage.folder)
        sample_size = sum(map(math.prod, source.shapes))
        rows = source.fixed_batch or max(1, min(_TIMED_ROWS, _TIMED_ELEMENTS // sample_size))
        result, notes = Narrowed(built.network, (), None, ()), list(built.notes)
        if precision != "float32":
            built.check(built.network)
            judge = Judge(
                source,
                built.reference.feed,
                max_quality_loss,
                lambda feeds: built.run(built.draft(built.network), feeds),
            )
            raced = {name: (rows, *array.shape[1:]) for name, array in built.reference.feed.items()}
            narrower = Narrower(built, precision, judge, quantization_ranges)
            result = narrower.for_cuda() if wanted == session.CUDA else narrower.for_size(raced)
            notes += result.notes
        built.finish(result.network, stage.file)
        outputs = built.run_finished(stage.file, result.network)
        error = (built.reference.error if result.layers else built.reference.check)(outputs)
        if data_path(stage.file).exists():
            notes.append(
                f"The weights are in {data_path(stage.target).name}. Keep the two together."
            )
        options = session.Options(prepack=result.network.weight_bytes <= INLINE_LIMIT)
        measured = None
        if measure:
            batch = (built.reference.feed, source.batch_shapes(rows))
            measured = _measure(stage.file, batch, wanted, options)
            notes += measured.notes
        provider, size = measured.provider if measured else session.CPU, file_size(stage.file)
    return ExportReport(
        path=str(stage.target),
        precision=precision if result.layers else "float32",
        size_bytes=size,
        error=error,
        latency_seconds=measured.latency_seconds if measured else None,
        peak_bytes=measured.peak_bytes if measured else None,
        provider=provider,
        batch_size=rows,
        session_options=options.to_dict(provider),
        quality=result.quality,
        notes=tuple(notes),
    )


def _measure(
    file: Path, batch: tuple[Any, Any], provider: str, options: session.Options
) -> session.Measurement:
    """After training, TensorFlow holds the card. That is no reason to lose a checked file."""
    try:
        measured: session.Measurement = session.call(
            "measure", file, *batch, provider, options=options
        )
    except ExportError as error:
        if provider == session.CPU:
            raise
        note = f"{session.cuda_failure(error)} The latency and the peak are the CPU's."
        return replace(_measure(file, batch, session.CPU, options), notes=(note,))
    return measured
