"""Writes a Keras model as an ONNX file that has been run and compared with it."""

import functools
import math
from dataclasses import replace

import keras

from shrink import card
from shrink.errors import ExportError, InputError
from shrink.export import session
from shrink.export.build import Converted, Workspace, build, staging
from shrink.export.graph import files
from shrink.export.quantize.judge import Judge
from shrink.export.quantize.nodes import LayerRanges
from shrink.export.quantize.precision import Narrowed, Narrower
from shrink.export.report import ExportReport
from shrink.export.source import source_of
from shrink.options import Options, PathLike

PRECISIONS = ("float32", "float16", "int8")
# Small samples are timed in a batch, or the call's own cost would be most of the time.
_TIMED_ROWS, _TIMED_ELEMENTS = 32, 2**17


def write_onnx(
    model: keras.Model, path: PathLike, precision: str, options: Options, ranges: LayerRanges
) -> ExportReport:
    """`export_onnx` without a budget: convert, quantize, check and measure."""
    if precision not in PRECISIONS:
        raise InputError(f"The precision must be one of {PRECISIONS}, but is {precision!r}.")
    wanted = session.CUDA if card.resolve_device(options.device) == "gpu" else session.CPU
    with staging(path) as stage:
        source = source_of(model, options)
        built = build(source, stage.folder)
        sample_size = sum(map(math.prod, source.shapes))
        rows = source.fixed_batch or max(1, min(_TIMED_ROWS, _TIMED_ELEMENTS // sample_size))
        result = Narrowed(built.model)
        if precision != "float32":
            judge = judge_of(built, options.max_quality_loss)
            raced = {name: (rows, *array.shape[1:]) for name, array in built.reference.feed.items()}
            narrower = Narrower(built, precision, judge, ranges)
            result = narrower.for_cuda() if wanted == session.CUDA else narrower.for_size(raced)
        is_inline = files.weight_bytes(result.model) <= files.INLINE_LIMIT
        settings = session.SessionOptions(prepack=is_inline)
        report = write_checked(built, stage, result, precision, rows, settings, wanted)
        if not options.validate:
            return report
        try:
            return measured(report, built, stage, settings, wanted)
        except ExportError as error:
            if wanted == session.CPU:
                raise
            # After training, TensorFlow holds the card. That is no reason to lose a checked file.
            note = f"{session.cuda_failure(error)} The latency and the peak are the CPU's."
            return measured(report, built, stage, settings, session.CPU).with_notes(note)


def judge_of(built: Converted, max_quality_loss: float) -> Judge:
    """A quality gate whose baseline is the float32 model, once that agrees with Keras."""
    built.check(built.model)
    baseline = functools.partial(built.run, built.model)
    return Judge(built.source, built.reference.feed, max_quality_loss, baseline)


def write_checked(
    built: Converted,
    stage: Workspace,
    result: Narrowed,
    precision: str,
    rows: int,
    options: session.SessionOptions,
    provider: str,
) -> ExportReport:
    """Write the stage's file and compare it with Keras. Weights not prepacked are external."""
    outputs = built.finish(result.model, stage.file, external=not options.prepack)
    notes = [*built.source.notes, *built.reference.notes, *result.notes]
    if files.data_path(stage.file).exists():
        name = files.data_path(stage.target).name
        notes.append(f"The weights are in {name}. Keep the two together.")
    return ExportReport(
        path=str(stage.target),
        precision=precision if result.layers else "float32",
        size_bytes=files.file_size(stage.file),
        error=(built.reference.error if result.layers else built.reference.check)(outputs),
        latency_seconds=None,
        peak_bytes=None,
        provider=session.CPU,
        batch_size=rows,
        session_options=options.to_dict(provider),
        quality=result.quality,
        notes=tuple(notes),
    )


def measured(
    report: ExportReport,
    built: Converted,
    stage: Workspace,
    options: session.SessionOptions,
    provider: str,
) -> ExportReport:
    """`report` with the latency and the peak of the stage's file, measured in a fresh process."""
    batch = (built.reference.feed, built.source.batch_shapes(report.batch_size))
    found = session.call("measure", stage.file, *batch, provider, options=options)
    seconds, peak = found.latency_seconds, found.peak_bytes
    report = replace(report, latency_seconds=seconds, peak_bytes=peak, provider=found.provider)
    return report.with_notes(*found.notes)
