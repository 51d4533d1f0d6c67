"""The report's data, in the keys of `report.json`. docs/reference.md explains them."""

from collections import Counter, defaultdict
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


class TensorGroup(TypedDict):
    """The live tensors of one shape, type and part."""

    shape: list[int]
    dtype: str
    part: str
    count: int
    bytes: int  # of them all
    layers: list[str]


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


def tensor_groups(live: Iterable[LiveTensor]) -> list[TensorGroup]:
    """The largest groups first."""
    alike = defaultdict(list)
    for tensor in live:
        alike[tuple(tensor.shape), tensor.dtype, tensor.part].append(tensor)
    groups = [
        TensorGroup(
            shape=list(shape),
            dtype=dtype,
            part=part,
            count=len(tensors),
            bytes=sum(tensor.bytes for tensor in tensors),
            layers=list(dict.fromkeys(tensor.layer for tensor in tensors)),
        )
        for (shape, dtype, part), tensors in alike.items()
    ]
    return sorted(groups, key=lambda group: -group["bytes"])[:_LISTED]


def heaviest_layers(live: Iterable[LiveTensor]) -> list[LayerBytes]:
    layers: Counter[str] = Counter()
    for tensor in live:
        layers[tensor.layer] += tensor.bytes
    return [{"name": name, "bytes": size} for name, size in layers.most_common(_LISTED)]
