"""`export_onnx`: a plain export, or the one that meets a model's inference budget."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import keras

from shrink.errors import InputError
from shrink.export.quantize.nodes import LayerRanges
from shrink.export.report import ExportReport
from shrink.export.write import write_onnx
from shrink.inference.planning import fit_inference
from shrink.options import Options, PathLike
from shrink.read.files.user_code import CustomObjects, read_custom_objects
from shrink.runtime.memory import donation
from shrink.runtime.model import report_in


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
    options = Options(
        data=data,
        input_shape=input_shape,
        device=device,
        max_quality_loss=max_quality_loss,
        custom_objects=read_custom_objects(custom_objects),
        validate=measure,
    )
    return export_with(model, path, precision, options, quantization_ranges)


def export_with(
    model: keras.Model, path: PathLike, precision: str | None, options: Options, ranges: LayerRanges
) -> ExportReport:
    donation.check_weights(model)
    planned = report_in(model)
    if precision is not None or planned.get("mode") != "infer":
        return write_onnx(model, path, precision or "float32", options, ranges)
    if options.device not in ("auto", planned["device"]):
        raise InputError(
            f"The model's budget was planned for the device {planned['device']!r}. To export "
            f"it for {options.device!r}, rewrite it for that device, or give a precision."
        )
    options = dataclasses.replace(
        options,
        reserve=planned["reserve_bytes"],
        batch_size=planned["batch_size"],
        input_shape=options.input_shape or planned["input_shapes"],
        device=planned["device"],
        passes=[each["name"] for each in planned["passes"] if each["tier"] != "structural"],
    )
    return fit_inference(model, path, planned["budget_bytes"], options, ranges).export
