"""`--mode infer`: an ONNX file whose session fits a budget, changed as little as possible."""

import bisect
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import keras

from shrink.errors import BudgetError, InputError, ValidationError
from shrink.export.build import staging
from shrink.export.report import ExportReport
from shrink.export.source import source_of
from shrink.inference.attempt import Attempt, AttemptFailure, AttemptResult
from shrink.inference.memory import (
    FLOAT32,
    Choices,
    InferenceEstimate,
    Target,
    estimate_inference,
    inference_workload,
)
from shrink.inference.schedule import InferenceSchedule
from shrink.ir.workload import Device, Shape
from shrink.pass_api.rewrites import Rewrite
from shrink.quality.judge import check_quality_loss
from shrink.sizes import format_size
from shrink.tiers import TIERS, Tier

__all__ = ["InferenceEstimate", "InferencePlan", "estimate_inference", "fit_inference"]

PASSES: dict[str, Tier] = {
    "microbatch": "exact",
    "tile": "exact",
    "float16": "approximate",
    "int8": "approximate",
    "low-rank": "structural",
}
_GPU_CONTEXT_BYTES = 600_000_000
_RESERVE_SHARE = {"cpu": 0.05, "gpu": 0.15}  # a GPU's arena keeps blocks that it cannot reuse


@dataclass(frozen=True)
class Applied:
    rewrite: Rewrite
    saved_bytes: int


@dataclass(frozen=True)
class InferencePlan:
    """Peaks and the slowdown are estimates, except `measured_peak_bytes`."""

    budget_bytes: int
    reserve_bytes: int
    batch_size: int
    before_peak_bytes: int  # of the plain export, in a session that gives memory back
    after_peak_bytes: int
    slowdown: float
    tier: Tier
    applied: tuple[Applied, ...]
    skipped: dict[str, str]  # each pass that was not applied, with the reason
    measured_peak_bytes: int | None
    session_options: dict[str, Any]
    quality: dict[str, Any] | None  # metric, before, after
    model: keras.Model  # what the file computes, in float32 and in one piece
    export: ExportReport

    def to_dict(self) -> dict[str, Any]:
        """In the keys of `report.json`."""
        return {
            "budget_bytes": self.budget_bytes,
            "reserve_bytes": self.reserve_bytes,
            "batch_size": self.batch_size,
            "tier": self.tier,
            "before": {"peak_bytes": self.before_peak_bytes},
            "after": {"peak_bytes": self.after_peak_bytes, "slowdown": self.slowdown},
            "passes": [{**asdict(a.rewrite), "saved_bytes": a.saved_bytes} for a in self.applied],
            "skipped": [{"name": name, "reason": why} for name, why in self.skipped.items()],
            "onnx": self.export.to_dict(),
        }


def default_reserve(device: Device, budget: int) -> int:
    return int(budget * _RESERVE_SHARE[device]) + (_GPU_CONTEXT_BYTES if device == "gpu" else 0)


def fit_inference(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    budget: int,
    reserve: int | None = None,
    batch_size: int = 1,
    input_shapes: Sequence[Shape] | None = None,
    device: Device = "cpu",
    allow: Tier = "structural",
    passes: Collection[str] | None = None,
    data: Any = None,
    max_quality_loss: float = 0.01,
    custom_objects: Mapping[str, Any] | None = None,
    validate: bool = True,
    max_slowdown: float = 3.0,
    quantization_ranges: Mapping[str, tuple[float, float]] | None = None,
) -> InferencePlan:
    """Write `path`, and `path.data` where the weights must be mapped to fit."""
    check_quality_loss(max_quality_loss)
    skipped = _not_permitted(allow, passes)
    held_back = default_reserve(device, budget) if reserve is None else reserve
    room = budget - held_back
    with staging(path) as stage:
        source = source_of(model, input_shapes, data, custom_objects)
        stock, shapes = source.signature.model, (source.whole or source).shapes
        workload = inference_workload(stock, batch_size, shapes, device, source.data)
        if source.whole:  # these two trace the Keras model from its own inputs
            skipped |= dict.fromkeys(("tile", "low-rank"), "the file starts after the text is read")
        choices = Choices(workload, PASSES.keys() - skipped.keys())
        card_bytes = budget - min(held_back, _GPU_CONTEXT_BYTES) if device == "gpu" else None
        attempt = Attempt(
            source, stage, budget, card_bytes, max_quality_loss, quantization_ranges, validate
        )
        failures: dict[str, str] = {}
        for target in _gentlest_first(choices, room, max_slowdown):
            outcome = attempt.run(target, room)
            if not isinstance(outcome, AttemptFailure):
                break
            failures["low-rank" if target.low_rank else target.precision.name] = outcome.reason
        else:
            if failures:
                reasons = " ".join(f"With {name}: {why}" for name, why in failures.items())
                raise ValidationError(f"No plan that fits passed its check. {reasons}")
            raise _nothing_fits(choices, budget, reserve)
    applied = list(_applied(choices, target, outcome))
    unused = PASSES.keys() - {change.rewrite.name for change in applied}
    reasons_of = {**skipped, **choices.reasons, **failures}
    return InferencePlan(
        budget_bytes=budget,
        reserve_bytes=held_back,
        batch_size=workload.batch_size,
        before_peak_bytes=choices.plain.peak(),
        after_peak_bytes=outcome.peak_bytes,
        slowdown=_slowdown(choices, outcome.schedule),
        tier=max((a.rewrite.tier for a in applied), key=TIERS.index, default="exact"),
        applied=tuple(applied),
        skipped={n: reasons_of.get(n, "the model fits without it") for n in PASSES if n in unused},
        measured_peak_bytes=outcome.report.peak_bytes,
        session_options=outcome.report.session_options,
        quality=outcome.report.quality,
        model=target.workload.model if target.low_rank else model,
        export=outcome.report,
    )


def _not_permitted(allow: Tier, passes: Collection[str] | None) -> dict[str, str]:
    if allow not in TIERS:
        raise InputError(f"The tier must be one of {TIERS}, but is {allow!r}.")
    if strangers := sorted(set(passes or ()) - PASSES.keys()):
        raise InputError(
            f"The pass {strangers[0]!r} does nothing at inference. Choose from {', '.join(PASSES)}."
        )
    harsher = (name for name, tier in PASSES.items() if TIERS.index(tier) > TIERS.index(allow))
    reasons = {
        name: f"it is {PASSES[name]}, and only {allow} rewrites are allowed" for name in harsher
    }
    unnamed = () if passes is None else PASSES.keys() - set(passes)
    return reasons | dict.fromkeys(unnamed, "it is not among the chosen passes")


def _slowdown(choices: Choices, schedule: InferenceSchedule) -> float:
    return schedule.cost / choices.plain.scheduler.plain().cost


def _gentlest_first(choices: Choices, room: int, max_slowdown: float) -> Iterator[Target]:
    """The targets that fit by estimate. A slow one waits for the quicker ones of a harsher tier."""
    fitting = [(t, s) for t in choices.in_each_precision(choices.plain) if (s := t.within(room))]
    fitting.sort(key=lambda pair: max(max_slowdown, _slowdown(choices, pair[1])))
    yield from (target for target, _ in fitting)

    def fits(rewrite: Rewrite, values: bool = False) -> list[Target]:
        targets = choices.in_each_precision(choices.factored(rewrite, values=values))
        return [target for target in targets if target.within(room)]

    first = bisect.bisect_left(choices.ranks, True, key=lambda rewrite: bool(fits(rewrite)))
    # With real weights the ranks are shared out anew, which may cost a little more.
    for rewrite in choices.ranks[first : first + 3]:
        if targets := fits(rewrite, values=True):
            yield targets[0]
            return


def _nothing_fits(choices: Choices, budget: int, reserve: int | None) -> BudgetError:
    least, device = choices.least_peak(), choices.workload.device
    smallest = least + (reserve or 0)
    while reserve is None and smallest - default_reserve(device, smallest) < least:
        smallest = least + default_reserve(device, smallest)
    found = choices.plain.scheduler.footprint
    return BudgetError(
        f"No plan runs a batch of {choices.workload.batch_size} in {format_size(budget)}. As it "
        f"is, the session takes {format_size(choices.plain.peak())}, with "
        f"{format_size(sum(choices.plain.weight_sizes))} of weights and "
        f"{format_size(found.input_bytes + found.output_bytes)} for the batch and its results. The "
        f"smallest budget within reach is {format_size(smallest * 1.005)}.",
        smallest,
    )


def _applied(choices: Choices, target: Target, outcome: AttemptResult) -> Iterator[Applied]:
    """Each rewrite, with what it saves after those before it."""
    schedule, scheduler = outcome.schedule, target.scheduler
    steps: list[tuple[Rewrite, int]] = []
    if target.low_rank:
        steps.append((target.low_rank, replace(target, precision=FLOAT32).peak()))
    if outcome.narrowed:
        name = target.precision.name
        summary = f"Stores and runs {len(outcome.narrowed)} layers in {name}."
        steps.append((Rewrite(name, "approximate", outcome.narrowed, summary), target.peak()))
    names = [node.name for node in scheduler.footprint.graph.nodes]
    if schedule.rows < scheduler.batch_size:
        summary = f"Runs the batch in pieces of {schedule.rows}, in a loop inside the graph."
        rewrite = Rewrite("microbatch", "exact", tuple(names), summary, {"rows": schedule.rows})
        pieces = scheduler.plain(target.precision.activation_share, schedule.rows)
        steps.append((rewrite, target.peak(pieces)))
    if stretches := schedule.stretches:
        spans = (f"{names[s.first]} to {names[s.end - 1]} in {s.count} strips" for s in stretches)
        layers = tuple(name for s in stretches for name in names[s.first : s.end])
        settings = {"stretches": [asdict(stretch) for stretch in stretches]}
        rewrite = Rewrite("tile", "exact", layers, f"Runs {'; '.join(spans)}.", settings)
        steps.append((rewrite, target.peak(schedule)))
    before = choices.plain.peak()
    for rewrite, after in steps:
        yield Applied(rewrite, max(0, before - after))
        before = after
