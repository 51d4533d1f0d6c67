"""`export_onnx`: a plain export, or the one that meets a model's inference budget."""

import os
from collections.abc import Mapping
from typing import Any

import keras

from shrink.errors import InputError
from shrink.export.report import ExportReport
from shrink.export.write import write_onnx
from shrink.inference.planning import fit_inference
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
    return write_onnx(
        model,
        path,
        precision=precision or "float32",
        data=data,
        input_shape=input_shape,
        device=device,
        max_quality_loss=max_quality_loss,
        custom_objects=custom_objects,
        quantization_ranges=quantization_ranges,
        measure=measure,
    )
