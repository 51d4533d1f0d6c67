"""Builds one inference plan, checks it, and measures it in a fresh process."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import psutil

from shrink.errors import ExportError
from shrink.export import session
from shrink.export.build import Converted, Workspace, build
from shrink.export.graph import files, loops
from shrink.export.quantize.judge import Judge
from shrink.export.quantize.nodes import LayerRanges
from shrink.export.quantize.precision import Narrowed, Narrower
from shrink.export.reference import run_in_keras
from shrink.export.report import ExportReport
from shrink.export.source import Source
from shrink.export.tracing.signature import signature_of, with_free_axes
from shrink.export.write import judge_of, measured, write_checked
from shrink.inference.memory import FLOAT32, Target
from shrink.inference.schedule import InferenceSchedule
from shrink.options import Options
from shrink.read.shapes import fits
from shrink.sizes import format_size

_TRIES = 6
_CHECKED_STRIPS = 4  # in each stretch, when the loops are compared with Keras
_DEFAULT_OPTIONS_FACTOR = 4  # the arena and the memory pattern take up to three times the peak
_OVERSHOOT = 1.15  # assumed, where a session is stopped at its limit and so shows no peak
_INDEX_BYTES = 4096  # constant shapes and indices, which the estimate counts with their operators
_KINDS = {"table": "Gather", "matrix": "MatMul", "convolution": "Conv"}


@dataclass(frozen=True)
class AttemptFailure:
    reason: str
    unplanned_bytes: int = 0  # of weights, such as those that the quality gate keeps in float32


@dataclass(frozen=True)
class AttemptResult:
    schedule: InferenceSchedule
    peak_bytes: int  # estimated
    narrowed: tuple[str, ...]
    report: ExportReport


@dataclass(frozen=True)
class Attempt:
    """What stays the same while the planner tries one target after another."""

    source: Source
    stage: Workspace
    budget: int
    card_bytes: int | None  # the budget less the CUDA context, on a GPU
    options: Options
    ranges: LayerRanges

    def run(self, target: Target, room: float) -> AttemptResult | AttemptFailure:
        """Write the stage's file. A peak above the budget is planned again, more tightly."""
        source, spans, reason, unplanned = self.source, None, "", 0
        if target.low_rank:
            names = source.signature.output_names
            factored = replace(signature_of(target.workload.model), output_names=names)
            source = replace(source, signature=factored)
        on_host = target.workload.device == "cpu"
        left, lean, external = room, not on_host, False
        for _ in range(_TRIES):
            if (schedule := target.within(left)) is None:
                break
            if spans != (spans := [(stretch.first, stretch.end) for stretch in schedule.stretches]):
                built = build(source, self.stage.folder, schedule.stretches)
                result = self._narrowed(built, target)
            if isinstance(result, AttemptFailure):
                return result
            weight_bytes = files.weight_bytes(result.model)
            unplanned = max(0, weight_bytes - sum(target.weight_sizes) - _INDEX_BYTES)
            mapped = target.peak(schedule) + unplanned
            if mapped > room:
                reason = f"the weights take {format_size(unplanned)} more than was planned."
                left = min(left, room - unplanned)
                continue
            _check_loops(built, schedule, target.workload.batch_size)
            # While a session loads, it holds inline weights twice.
            inline = target.peak(schedule, external=False) + 2 * unplanned
            external |= inline > room or weight_bytes > files.INLINE_LIMIT
            lean |= _DEFAULT_OPTIONS_FACTOR * inline > room
            options = session.SessionOptions(lean, prepack=not external, card_bytes=self.card_bytes)
            try:
                report = self._finished(built, target, schedule, result, options)
            except session.OverLimit as error:
                peak, reason = _OVERSHOOT * (self.card_bytes or self.budget), f"{error}."
            else:
                if report.peak_bytes is None or report.peak_bytes <= self.budget:
                    return AttemptResult(
                        schedule, mapped if external else inline, result.layers, report
                    )
                peak = report.peak_bytes
                reason = f"the session's measured peak is {format_size(peak)}."
            # Over the budget: try lean options, then external weights, then a tighter schedule.
            if not lean:
                lean = True
            elif on_host and not external and 2 * weight_bytes > peak - room:
                external = True
            else:
                fixed = target.resident_bytes + unplanned
                share = (room - fixed) / max(1, peak - fixed)
                left = max(target.resident_bytes + share * schedule.peak_bytes, target.least_peak())
                if left >= target.peak(schedule):
                    break
        return AttemptFailure(reason, unplanned)

    def _narrowed(self, built: Converted, target: Target) -> Narrowed | AttemptFailure:
        plain = Narrowed(built.model)
        if target.precision is FLOAT32 and not target.low_rank:
            return plain
        allowed = self.options.max_quality_loss
        judge = judge_of(built, allowed)
        if target.low_rank:
            whole = Judge(self.source, built.reference.feed, allowed, self._original)
            verdict = whole.verdict(judge.expected)
            if verdict.quality and not verdict.passed:
                return AttemptFailure(verdict.summary)
            # Without a score, only the narrowing is gated: lowering the rank is the last resort.
            judge = whole if verdict.quality else judge
            warning = "" if verdict.passed else " Do not serve it before it is scored or retrained."
            note = f"Low rank changes the model. {verdict.summary}{warning}"
            plain = replace(plain, quality=verdict.quality, notes=(note,))
        if target.precision is FLOAT32:
            return plain
        narrower = Narrower(built, target.precision.name, judge, self.ranges)
        kinds = tuple(_KINDS[role] for role in target.precision.roles)
        result = narrower.for_memory(kinds if target.precision.name == "int8" else None)
        return replace(result, notes=(*plain.notes, *result.notes))

    def _original(self, feeds: Sequence[session.Feed]) -> list[np.ndarray]:
        signature = self.source.signature
        if not fits(next(iter(feeds[0].values())).shape, signature.inputs[0].shape):
            signature = with_free_axes(signature)
        runs = run_in_keras(signature, [list(feed.values()) for feed in feeds])
        return [np.concatenate(parts) for parts in zip(*runs, strict=True)]

    def _finished(
        self,
        built: Converted,
        target: Target,
        schedule: InferenceSchedule,
        result: Narrowed,
        options: session.SessionOptions,
    ) -> ExportReport:
        rows, precision = target.workload.batch_size, target.precision.name
        wanted = session.CUDA if target.workload.device == "gpu" else session.CPU
        result = replace(result, model=_scheduled(built, result.model, schedule, rows))
        report = write_checked(built, self.stage, result, precision, rows, options, wanted)
        if not self.options.validate:
            return report
        if wanted == session.CPU and target.peak(schedule) > psutil.virtual_memory().available:
            return report.with_notes("This machine has too little free memory to measure the peak.")
        try:
            return measured(report, built, self.stage, options, wanted)
        except ExportError as failure:
            if wanted == session.CPU or isinstance(failure, session.OverLimit):
                raise
            checked = "The peak is an estimate; the CPU checked the outputs."
            return report.with_notes(f"{session.cuda_failure(failure)} {checked}")


def _scheduled(
    built: Converted, model: ir.Model, schedule: InferenceSchedule, batch_size: int
) -> ir.Model:
    if schedule.stretches:
        model = loops.in_strips(model, built.loop_ports, [s.most for s in schedule.stretches])
    return loops.in_micro_batches(model, schedule.rows) if schedule.rows < batch_size else model


def _check_loops(built: Converted, schedule: InferenceSchedule, batch_size: int) -> None:
    """Compare the loops with Keras, in steps so small that each repeats on the reference's rows."""
    sample, is_split = next(iter(built.reference.feed.values())), schedule.rows < batch_size
    if is_split or schedule.stretches:
        share = sample.shape[1] / built.source.shapes[0][0] if sample.ndim > 1 else 1
        strips = (
            replace(s, most=int(s.most * s.count * share / _CHECKED_STRIPS))
            for s in schedule.stretches
        )
        rows = max(1, min(schedule.rows, len(sample) - 1))
        small = replace(schedule, rows=rows, stretches=tuple(strips))
        built.check(_scheduled(built, built.model, small, batch_size if is_split else rows))
