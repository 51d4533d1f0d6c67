"""Builds one inference plan, checks it, and measures it in a fresh process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import psutil

from shrink.errors import ExportError
from shrink.export import session
from shrink.export.build import Converted, Stage, build
from shrink.export.graph import loops
from shrink.export.graph.network import INLINE_LIMIT, Network, data_path, file_size
from shrink.export.quantize.nodes import Range
from shrink.export.quantize.precision import Narrowed, Narrower
from shrink.export.reference import run_in_keras
from shrink.export.report import ExportReport
from shrink.export.source import Source
from shrink.export.tracing.signature import signature_of, with_free_axes
from shrink.inference.memory import FLOAT32, Target
from shrink.inference.schedule import InferenceSchedule
from shrink.quality.judge import Judge
from shrink.read.shapes import fits
from shrink.sizes import format_size

_TRIES = 6
_DEFAULT_OPTIONS_FACTOR = 4  # the arena and the memory pattern take up to three times the peak
_OVERSHOOT = 1.15  # assumed, where a session is stopped at its limit and so shows no peak
_KINDS = {"table": "Gather", "matrix": "MatMul", "convolution": "Conv"}


@dataclass(frozen=True)
class AttemptFailure:
    reason: str


@dataclass(frozen=True)
class AttemptResult:
    schedule: InferenceSchedule
    peak_bytes: int  # estimated
    narrowed: tuple[str, ...]
    report: ExportReport


@dataclass(frozen=True)
class Attempt:
    source: Source
    stage: Stage
    budget: int
    card_bytes: int | None  # the budget less the CUDA context, on a GPU
    max_quality_loss: float
    ranges: Mapping[str, Range] | None
    validate: bool

    def run(self, target: Target, room: float) -> AttemptResult | AttemptFailure:
        """Write the stage's file. A peak above the budget is planned again, more tightly."""
        source, spans, reason = self.source, None, ""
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
            unplanned = max(0, result.network.weight_bytes - sum(target.weight_sizes))
            mapped = target.peak(schedule) + unplanned
            if mapped > room:
                reason = f"the weights take {format_size(unplanned)} more than was planned."
                left = min(left, room - unplanned)
                continue
            _check_loops(built, schedule, target.workload.batch_size)
            inline = target.peak(schedule, external=False) + 2 * unplanned
            external |= inline > room or result.network.weight_bytes > INLINE_LIMIT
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
            if not lean:
                lean = True
            elif on_host and not external and 2 * result.network.weight_bytes > peak - room:
                external = True
            else:
                fixed = target.resident_bytes + unplanned
                share = (room - fixed) / max(1, peak - fixed)
                left = max(target.resident_bytes + share * schedule.peak_bytes, target.least_peak())
                if left >= target.peak(schedule):
                    break
        return AttemptFailure(reason)

    def _narrowed(self, built: Converted, target: Target) -> Narrowed | AttemptFailure:
        plain = Narrowed(built.network, (), None, ())
        if target.precision is FLOAT32 and not target.low_rank:
            return plain
        built.check(built.network)

        def converted(feeds: Sequence[session.Feed]) -> list[np.ndarray]:
            return built.run(built.draft(built.network), feeds)

        judge = Judge(self.source, built.reference.feed, self.max_quality_loss, converted)
        if target.low_rank:
            whole = Judge(self.source, built.reference.feed, self.max_quality_loss, self._original)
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
        file, workload = self.stage.file, target.workload
        network = _scheduled(built, result.network, schedule, workload.batch_size)
        data_path(file).unlink(missing_ok=True)
        built.finish(network, file, external=not options.prepack)
        outputs = built.run_finished(file, network)
        error = (built.reference.error if result.layers else built.reference.check)(outputs)
        notes, measured = [*built.notes, *result.notes], None
        wanted = session.CUDA if workload.device == "gpu" else session.CPU
        if (
            self.validate
            and wanted == session.CPU
            and target.peak(schedule) > psutil.virtual_memory().available
        ):
            notes.append("This machine has too little free memory to measure the peak.")
        elif self.validate:
            batch = (built.reference.feed, built.source.batch_shapes(workload.batch_size))
            try:
                measured = session.call("measure", file, *batch, wanted, options=options)
                notes += measured.notes
            except ExportError as failure:
                if wanted == session.CPU or isinstance(failure, session.OverLimit):
                    raise
                checked = "The peak is an estimate; the CPU checked the outputs."
                notes.append(f"{session.cuda_failure(failure)} {checked}")
        if data_path(file).exists():
            notes.append(
                f"The weights are in {data_path(self.stage.target).name}. Keep the two together."
            )
        return ExportReport(
            path=str(self.stage.target),
            precision=target.precision.name if result.layers else "float32",
            size_bytes=file_size(file),
            error=error,
            latency_seconds=measured and measured.latency_seconds,
            peak_bytes=measured and measured.peak_bytes,
            provider=measured.provider if measured else session.CPU,
            batch_size=workload.batch_size,
            session_options=options.to_dict(wanted),
            quality=result.quality,
            notes=tuple(notes),
        )


def _scheduled(
    built: Converted, network: Network, schedule: InferenceSchedule, batch_size: int
) -> Network:
    if schedule.stretches:
        network = loops.in_strips(network, built.openings, [s.most for s in schedule.stretches])
    return loops.in_pieces(network, schedule.rows) if schedule.rows < batch_size else network


def _check_loops(built: Converted, schedule: InferenceSchedule, batch_size: int) -> None:
    """Compare with Keras at a scale where the few rows, or their crop, make every loop repeat."""
    sample, is_split = next(iter(built.reference.feed.values())), schedule.rows < batch_size
    if is_split or schedule.stretches:
        share = sample.shape[1] / built.source.shapes[0][0] if sample.ndim > 1 else 1
        strips = (replace(s, most=int(s.most * s.count * share / 4)) for s in schedule.stretches)
        rows = max(1, min(schedule.rows, len(sample) - 1))
        small = replace(schedule, rows=rows, stretches=tuple(strips))
        built.check(_scheduled(built, built.network, small, batch_size if is_split else rows))
