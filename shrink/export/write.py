"""Writes a Keras model as an ONNX file that has been run and compared with it."""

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
from shrink.export.graph.network import INLINE_LIMIT, data_path, file_size
from shrink.export.quantize.precision import Narrowed, Narrower
from shrink.export.report import ExportReport
from shrink.export.source import source_of
from shrink.quality.judge import Judge, check_quality_loss

PRECISIONS = ("float32", "float16", "int8")
# Small samples are timed in a batch, or the call's own cost would be most of the time.
_TIMED_ROWS, _TIMED_ELEMENTS = 32, 2**17


def write_onnx(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    precision: str,
    data: Any,
    input_shape: Any,
    device: str,
    max_quality_loss: float,
    custom_objects: Mapping[str, Any],
    quantization_ranges: Mapping[str, tuple[float, float]] | None,
    measure: bool,
) -> ExportReport:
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
        options = session.SessionOptions(prepack=result.network.weight_bytes <= INLINE_LIMIT)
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
    file: Path, batch: tuple[Any, Any], provider: str, options: session.SessionOptions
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
