"""The report's data, in the keys of `report.json`."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from shrink.estimator.simulate import LiveTensor, Simulation
from shrink.estimator.step import profile_of

if TYPE_CHECKING:
    from shrink.inference.planning import InferencePlan
    from shrink.read.frontend import Job
    from shrink.validate.checks import Validation

FORMAT = 1
_LISTED = 10


def training_report(
    job: "Job",
    *,
    budget: int,
    reserve: int,
    tier: str,
    before: Simulation,
    after: Simulation,
    passes: list[dict[str, Any]],
    skipped: list[dict[str, str]],
    validation: "Validation | None",
    notes: list[str],
    alerts: list[str],
) -> dict[str, Any]:
    workload = job.workload
    return {
        "format": FORMAT,
        "model": job.opened.model.name,
        "mode": "train",
        "budget_bytes": budget,
        "reserve_bytes": reserve,
        "device": workload.device,
        "xla": profile_of(workload).xla,
        "batch_size": job.batch_size,
        "replicas": workload.replicas,
        "tier": tier,
        "weights": "fresh" if workload.fresh_weights else "trained",
        "before": memory_of(before),
        "after": {**memory_of(after), "slowdown": round(after.seconds / before.seconds, 3)},
        "passes": passes,
        "skipped": skipped,
        "validation": validation and _validation(validation),
        "export": None,
        "notes": notes,
        "warnings": alerts,
    }


def _validation(validation: "Validation") -> dict[str, Any]:
    found = dataclasses.asdict(validation)
    del found["unchecked"]  # these are among the warnings
    return found


def inference_report(job: "Job", plan: "InferencePlan") -> dict[str, Any]:
    found = plan.to_dict()
    export = found.pop("onnx")
    validation = None
    if plan.measured_peak_bytes is not None:
        validation = {
            "device": "gpu" if "CUDA" in export["provider"] else "cpu",
            "steps": 0,
            "measured_peak_bytes": plan.measured_peak_bytes,
            "quality": plan.quality,
        }
    unmeasured = "low-rank changed the model's architecture, and its quality was not measured."
    return {
        "format": FORMAT,
        "model": job.opened.model.name,
        "mode": "infer",
        "device": job.workload.device,
        "weights": "trained",
        "input_shapes": [list(shape) for shape in job.workload.input_shapes],
        **found,
        "validation": validation,
        "export": export,
        "notes": [*job.notes, *export["notes"], f"Session options: {plan.session_options}"],
        "warnings": [unmeasured] if plan.tier == "structural" and not plan.quality else [],
    }


def memory_of(simulation: Simulation) -> dict[str, Any]:
    return {
        "peak_bytes": simulation.peak_bytes,
        "parts": simulation.parts,
        "layers": heaviest_layers(simulation.live),
        "timeline": list(simulation.timeline),
    }


def heaviest_layers(live: Iterable[LiveTensor]) -> list[dict[str, Any]]:
    layers: Counter[str] = Counter()
    for tensor in live:
        layers[tensor.layer] += tensor.bytes
    return [{"name": name, "bytes": size} for name, size in layers.most_common(_LISTED)]
