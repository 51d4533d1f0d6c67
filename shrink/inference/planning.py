"""`--mode infer`: an ONNX file whose session fits a budget, changed as little as possible."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import keras

from shrink import card
from shrink.errors import BudgetError, InputError, ValidationError
from shrink.export.build import staging
from shrink.export.quantize.nodes import LayerRanges
from shrink.export.report import ExportReport
from shrink.export.source import source_of
from shrink.inference.attempt import Attempt, AttemptFailure, AttemptResult
from shrink.inference.memory import FLOAT32, PASSES, InferenceSpace, Target, inference_workload
from shrink.ir.workload import Device, Workload
from shrink.options import Options, PathLike
from shrink.pass_api.rewrites import Rewrite
from shrink.reporting.accounting import Stage
from shrink.reporting.remedies import smaller_batch, smallest_card, what_would_fit
from shrink.sizes import format_budget, format_size, least_budget
from shrink.tiers import TIERS, Tier, harshest, up_to, why_not_permitted

_GPU_CONTEXT_BYTES = 600_000_000
_RESERVE_SHARE = {"cpu": 0.05, "gpu": 0.15}  # a GPU's arena keeps blocks that it cannot reuse


@dataclass(frozen=True)
class InferencePlan:
    """How an ONNX file meets a budget. Peaks are estimates, except `measured_peak_bytes`."""

    budget_bytes: int
    reserve_bytes: int
    before_peak_bytes: int  # of the plain export, in a session that gives memory back
    after_peak_bytes: int
    slowdown: float
    tier: Tier
    applied: tuple[Stage, ...]
    skipped: dict[str, str]  # each pass that was not applied, with the reason
    measured_peak_bytes: int | None
    session_options: dict[str, Any]
    model: keras.Model  # what the file computes, in float32 and without loops
    export: ExportReport


def reserve_for(budget: int, device: Device, options: Options) -> int:
    if options.reserve_bytes is not None:
        return options.reserve_bytes
    return int(budget * _RESERVE_SHARE[device]) + (_GPU_CONTEXT_BYTES if device == "gpu" else 0)


def fit_inference(
    model: keras.Model, path: PathLike, budget: int, options: Options, ranges: LayerRanges = None
) -> InferencePlan:
    """Write `path`, and `path.data` where the weights must be mapped to fit."""
    device, passes = card.resolve_device(options.device), options.passes
    if unknown := sorted(set(passes or ()) - PASSES.keys()):
        raise InputError(
            f"The pass {unknown[0]!r} does nothing at inference. Choose from {', '.join(PASSES)}."
        )
    held_back = reserve_for(budget, device, options)
    room = budget - held_back
    with staging(path) as stage:
        source = source_of(model, options)
        stock, shapes = source.signature.model, (source.whole or source).shapes
        workload = inference_workload(stock, options.batch_size or 1, shapes, device, source.data)
        space = _space(workload, options, reads_text=bool(source.whole))
        card_bytes = budget - min(held_back, _GPU_CONTEXT_BYTES) if device == "gpu" else None
        attempt = Attempt(source, stage, budget, card_bytes, options, ranges)
        limit, reasons = room, dict[str, str]()
        while target := space.choose(limit):
            outcome = attempt.run(target, room)
            if not isinstance(outcome, AttemptFailure):
                break
            reasons[target.name] = outcome.reason
            if target.low_rank and room - outcome.unplanned_bytes < limit:
                limit = room - outcome.unplanned_bytes  # a lower rank may leave room for them
            else:
                space.failures[target.name] = outcome.reason
        else:
            if reasons:
                listed = " ".join(f"With {name}: {why}" for name, why in reasons.items())
                raise ValidationError(f"No plan that fits passed its check. {listed}")
            raise _nothing_fits(space, budget, options, reads_text=bool(source.whole))
    applied = tuple(_stages(space, target, outcome))
    unused = dict.fromkeys(PASSES, "the model fits without it") | space.skipped | space.failures
    used = {stage.rewrite.name for stage in applied}
    return InferencePlan(
        budget_bytes=budget,
        reserve_bytes=held_back,
        before_peak_bytes=space.plain.peak(),
        after_peak_bytes=outcome.peak_bytes,
        slowdown=space.slowdown(outcome.schedule),
        tier=harshest(stage.rewrite.tier for stage in applied),
        applied=applied,
        skipped={name: unused[name] for name in PASSES if name not in used},
        measured_peak_bytes=outcome.report.peak_bytes,
        session_options=outcome.report.session_options,
        model=target.workload.model if target.low_rank else model,
        export=outcome.report,
    )


def _space(workload: Workload, options: Options, *, reads_text: bool) -> InferenceSpace:
    allow, passes = options.allow, options.passes
    skipped = {n: why for n in PASSES if (why := why_not_permitted(n, PASSES[n], allow, passes))}
    if reads_text:  # these two trace the Keras model from its own inputs
        skipped |= dict.fromkeys(("tile", "low-rank"), "the file starts after the text is read")
    return InferenceSpace(workload, skipped, options.max_slowdown)


def _nothing_fits(
    space: InferenceSpace, budget: int, options: Options, *, reads_text: bool
) -> BudgetError:
    workload, least, found = space.workload, space.least_peak(), space.plain.scheduler.footprint
    device, rows = workload.device, workload.batch_size
    smallest = least_budget(least, lambda size: reserve_for(size, device, options))
    room = budget - reserve_for(budget, device, options)

    def least_with(allow: Tier, rows: int) -> int:
        other = replace(workload, batch_size=rows), replace(options, allow=allow)
        return _space(*other, reads_text=reads_text).least_peak()

    harsher = TIERS[len(up_to(options.allow)) :] if found.input_bytes < room else ()
    tier = next((each for each in harsher if least_with(each, rows) <= room), None)
    fewer = size = None
    if not any(tensor.shape[0] for tensor in workload.model.inputs):
        fixed = min(space.resident_bytes(()), least - found.input_bytes)
        fewer = smaller_batch(rows, least, fixed, room, lambda n: least_with(options.allow, n))
    if device == "gpu":
        size = smallest_card(least, lambda each: reserve_for(each, device, options))
    lines = [
        f"No plan runs a batch of {rows} in {format_size(budget)}. As it is, the session takes "
        f"{format_size(space.plain.peak())}, with {format_size(sum(space.plain.weight_sizes))} of "
        f"weights and {format_size(found.input_bytes + found.output_bytes)} for the batch and its "
        "results."
    ]
    if space.skipped:
        lines.append("Why the passes save no more:")
        lines += [f"  - {name}: {why}" for name, why in space.skipped.items()]
    lines.append(f"The smallest budget within reach is {format_budget(smallest)}.")
    return BudgetError("\n".join(lines + what_would_fit(budget, tier, fewer, size)), smallest)


def _stages(space: InferenceSpace, target: Target, outcome: AttemptResult) -> Iterator[Stage]:
    """Each rewrite, with the plan's cost once it and those before it are applied."""
    schedule, scheduler = outcome.schedule, target.scheduler
    slowdown = space.slowdown(scheduler.plain())
    if target.low_rank:
        yield Stage(target.low_rank, replace(target, precision=FLOAT32).peak(), slowdown)
    if layers := outcome.narrowed:
        name = target.precision.name
        summary = f"Stores and runs {len(layers)} layers in {name}."
        yield Stage(Rewrite(name, "approximate", layers, summary), target.peak(), slowdown)
    names = [node.name for node in scheduler.footprint.graph.nodes]
    if schedule.rows < scheduler.batch_size:
        summary = f"Runs the batch in micro-batches of {schedule.rows}, in a loop inside the graph."
        rewrite = Rewrite("microbatch", "exact", tuple(names), summary, {"rows": schedule.rows})
        untiled = scheduler.plain(target.precision.activation_share, schedule.rows)
        yield Stage(rewrite, target.peak(untiled), space.slowdown(untiled))
    if stretches := schedule.stretches:
        spans = (f"{names[s.first]} to {names[s.end - 1]} in {s.count} strips" for s in stretches)
        layers = tuple(name for s in stretches for name in names[s.first : s.end])
        settings = {"stretches": [asdict(stretch) for stretch in stretches]}
        rewrite = Rewrite("tile", "exact", layers, f"Runs {'; '.join(spans)}.", settings)
        yield Stage(rewrite, target.peak(schedule), space.slowdown(schedule))
