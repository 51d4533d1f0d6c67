"""The report's data, in the keys of `report.json`. docs/reference.md explains them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NotRequired, TypedDict

from shrink.estimator.simulate import LiveTensor, Simulation
from shrink.reporting.accounting import AppliedPass, SkippedPass
from shrink.tiers import Tier

FORMAT = 1
_LISTED = 10


class LayerBytes(TypedDict):
    name: str
    bytes: int


class MemoryData(TypedDict, total=False):
    peak_bytes: int
    parts: dict[str, int]
    layers: list[LayerBytes]
    timeline: list[int]
    slowdown: float


class ValidationData(TypedDict):
    device: str
    steps: int
    measured_peak_bytes: int | None
    quality: dict[str, Any] | None  # metric, before, after
    relative_error: NotRequired[float | None]  # the largest, of any item that was compared
    output_drift: NotRequired[float | None]
    losses: NotRequired[dict[str, list[float]]]
    notes: NotRequired[list[str]]


class ReportData(TypedDict):
    format: int
    model: str
    mode: str
    budget_bytes: int
    reserve_bytes: int
    device: str
    xla: NotRequired[bool]
    batch_size: int
    replicas: NotRequired[int]
    input_shapes: NotRequired[list[list[int]]]
    tier: Tier
    weights: str
    before: MemoryData
    after: MemoryData
    passes: list[AppliedPass]
    skipped: list[SkippedPass]
    validation: ValidationData | None
    export: dict[str, Any] | None  # the export's own report, or its `failure`
    notes: list[str]
    warnings: list[str]


def memory_of(simulation: Simulation) -> MemoryData:
    return {
        "peak_bytes": simulation.peak_bytes,
        "parts": simulation.parts,
        "layers": heaviest_layers(simulation.live),
        "timeline": list(simulation.timeline),
    }


def heaviest_layers(live: Iterable[LiveTensor]) -> list[LayerBytes]:
    layers: Counter[str] = Counter()
    for tensor in live:
        layers[tensor.layer] += tensor.bytes
    return [{"name": name, "bytes": size} for name, size in layers.most_common(_LISTED)]
