"""The peak of an onnxruntime session, for each way of storing and running a model."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras

from shrink.estimator.simulate import LiveTensor
from shrink.inference.footprint import Footprint, footprint
from shrink.inference.schedule import InferenceSchedule, Scheduler
from shrink.internals import deferred, keras_api
from shrink.ir.data import Data
from shrink.ir.workload import Device, Shape, Workload
from shrink.pass_api.passes import ModelPass
from shrink.pass_api.registry import load_passes
from shrink.pass_api.rewrites import Alternatives, Declined, Rewrite
from shrink.read.shapes import with_input_shapes
from shrink.runtime.analysis.traits import traits_of

_SESSION_BYTES = 12_000_000  # an empty session, with its threads
_OPERATOR_BYTES = 10_000  # the graph and its kernels, for each traced operation that allocates
# While it loads on a CPU, a session copies convolutions' kernels into its own layout.
_REORDERED = 1.3


@dataclass(frozen=True)
class Precision:
    name: str = "float32"
    roles: tuple[str, ...] = ()  # of the weights that it narrows
    weight_share: float = 1
    activation_share: float = 1


FLOAT32 = Precision()


@dataclass(frozen=True)
class Target:
    """One model in one precision."""

    workload: Workload
    scheduler: Scheduler
    precision: Precision = FLOAT32
    low_rank: Rewrite | None = None

    @functools.cached_property
    def weight_sizes(self) -> list[int]:
        narrow, share = self.precision.roles, self.precision.weight_share
        weights = self.scheduler.footprint.weights
        return [math.ceil(w.bytes * (share if w.role in narrow else 1)) for w in weights]

    @property
    def resident_bytes(self) -> int:
        if self.workload.device == "gpu":  # the session itself is on the host
            return sum(self.weight_sizes)
        graph = _OPERATOR_BYTES * len(self.scheduler.footprint.buffers)
        return sum(self.weight_sizes) + _SESSION_BYTES + graph

    def loading_bytes(self, *, external: bool) -> int:
        """The peak before the first run. External weights are mapped, and not packed."""
        found, extra = self.scheduler.footprint, 0.0
        if self.workload.device == "cpu":
            pairs = zip(found.weights, self.weight_sizes, strict=True)
            kernels = [size for weight, size in pairs if weight.role == "convolution"]
            extra = _REORDERED * sum(kernels)
            if external:
                extra = min(extra, 3 * max(kernels, default=0))
            else:
                extra += max(self.weight_sizes, default=0)
        return self.resident_bytes + found.input_bytes + math.ceil(extra)

    def peak(self, schedule: InferenceSchedule | None = None, *, external: bool = True) -> int:
        schedule = schedule or self.scheduler.plain(self.precision.activation_share)
        return max(self.loading_bytes(external=external), self.resident_bytes + schedule.peak_bytes)

    def least_peak(self) -> int:
        running = self.scheduler.least_peak(self.precision.activation_share)
        return max(self.loading_bytes(external=True), self.resident_bytes + running)

    def within(self, room: float) -> InferenceSchedule | None:
        if self.loading_bytes(external=True) > room:
            return None
        share = self.precision.activation_share
        return self.scheduler.fastest_within(room - self.resident_bytes, share)


class Choices:
    """What the permitted passes can do for one workload, and why the others cannot."""

    def __init__(self, workload: Workload, permitted: Collection[str]) -> None:
        self.workload, self.permitted = workload, permitted
        self.reasons: dict[str, str] = {}
        found = footprint(workload)
        self._split = self._offer("microbatch", lambda: _why_not_split(workload, found))
        self._tile = self._offer("tile", lambda: _why_not_tile(workload, found))
        self.plain = Target(workload, self._scheduler(found))
        self.precisions = list(self._precisions(found))

    def _offer(self, name: str, obstacle: Any) -> bool:
        if name in self.permitted and (reason := obstacle()):
            self.reasons[name] = reason
        return name in self.permitted and name not in self.reasons

    def _scheduler(self, found: Footprint) -> Scheduler:
        return Scheduler(found, self.workload.batch_size, split=self._split, tile=self._tile)

    def _precisions(self, found: Footprint) -> Iterator[Precision]:
        on_gpu = self.workload.device == "gpu"
        cpu_reason = "a CPU widens it to float32, so it saves no memory there"
        if self._offer("float16", lambda: None if on_gpu else cpu_reason):
            yield Precision("float16", ("matrix", "table", "convolution"), 0.5, 0.5)
        # CUDA has no kernels for integer products, and a convolution needs calibration.
        roles = ["table"] if on_gpu else ["table", "matrix"]
        roles += ["convolution"] if self.workload.data is not None and not on_gpu else []
        has_weights = any(weight.role in roles for weight in found.weights)
        reason = f"it needs a weight of one of these kinds here: {', '.join(roles)}"
        if self._offer("int8", lambda: None if has_weights else reason):
            yield Precision("int8", tuple(roles), 0.255)

    @functools.cached_property
    def low_rank(self) -> ModelPass:
        found: ModelPass = load_passes()["low-rank"]
        return found

    @functools.cached_property
    def ranks(self) -> Sequence[Rewrite]:
        """Highest first."""
        offer = (
            self.low_rank.propose(self.workload)
            if "low-rank" in self.permitted
            else Alternatives(())
        )
        if isinstance(offer, Declined):
            self.reasons["low-rank"] = offer.reason
            return ()
        return offer.rewrites

    def factored(self, rewrite: Rewrite, *, values: bool = False) -> Target:
        with deferred.deferred_weights():
            workload = self.low_rank.apply(self.workload, rewrite, values=values)
        if values and (describe := getattr(self.low_rank, "describe", None)):
            rewrite = describe(self.workload, workload, rewrite)
        found = footprint(workload)
        return Target(workload, self._scheduler(found), low_rank=rewrite)

    def in_each_precision(self, target: Target) -> list[Target]:
        return [replace(target, precision=p) for p in (FLOAT32, *self.precisions)]

    def least_peak(self) -> int:
        models = [self.plain, *(self.factored(rewrite) for rewrite in self.ranks[-1:])]
        return min(t.least_peak() for model in models for t in self.in_each_precision(model))


def inference_workload(
    model: keras.Model, batch_size: int, shapes: Sequence[Shape], device: Device, data: Data | None
) -> Workload:
    batch_size = next((t.shape[0] for t in model.inputs if t.shape[0]), batch_size)
    optimizer = keras.optimizers.SGD(name="unused")
    return Workload(model, optimizer, {}, batch_size, tuple(shapes), device, data=data)


def _why_not_split(workload: Workload, found: Footprint) -> str | None:
    if any(tensor.shape[0] for tensor in workload.model.inputs):
        return "the model's batch size is fixed"
    if workload.batch_size == 1:
        return "the batch is a single sample"
    for node in found.graph.nodes:
        # Its rows are apart, since `footprint` refuses one that pads to the batch's longest text.
        if type(node.operation) is keras.layers.TextVectorization:
            continue
        if not traits_of(node, found.graph, training=False).independent:
            return f"{node.name!r} may mix the samples of a batch"
    return None


def _why_not_tile(workload: Workload, found: Footprint) -> str | None:
    if not keras_api.is_stock_graph(workload.model):
        return "the model has a `call` of its own"
    if any(keras_api.mask_of(tensor) is not None for tensor in found.graph.tensors):
        return "the model passes masks along"
    if not any(len(found.shapes[node.outputs[0]]) > 2 for node in found.graph.nodes):
        return "the model has no image, volume or sequence to cut into strips"
    return None


@dataclass(frozen=True)
class InferenceEstimate:
    """For a session with the options that `--mode infer` reports."""

    peak_bytes: int
    parts: dict[str, int]  # weights, activations, scratch and batch, which sum to the peak
    live: tuple[LiveTensor, ...]  # at the peak, largest first
    least_exact_bytes: int
    least_bytes: int


def estimate_inference(
    model: keras.Model, batch_size: int, input_shapes: Sequence[Shape], device: Device
) -> InferenceEstimate:
    """Nothing is converted or run, and the weights may be deferred."""
    stock = model.unscheduled() if hasattr(model, "unscheduled") else model
    stock = with_input_shapes(stock, input_shapes)
    workload = inference_workload(stock, batch_size, input_shapes, device, None)
    choices = Choices(workload, ("microbatch", "tile", "float16", "int8", "low-rank"))
    target, scheduler = choices.plain, choices.plain.scheduler
    found, peak = scheduler.footprint, target.peak()
    names = [node.name for node in found.graph.nodes] or [model.name]
    live = [
        LiveTensor(names[w.step], "Weight", w.shape, "float32", w.bytes, "weights")
        for w in found.weights
    ]
    if peak > target.loading_bytes(external=True):
        moment = int(scheduler.timeline.argmax())
        for buffer in (b for b in found.buffers if b.born <= moment <= b.dies):
            value, part = buffer.value, "scratch" if buffer.is_scratch else "activations"
            kind = value.node.type if value.node else "Input"
            live.append(
                LiveTensor(names[buffer.step], kind, value.shape, value.dtype, buffer.bytes, part)
            )
    parts = {
        part: sum(t.bytes for t in live if t.part == part) for part in ("weights", "activations")
    }
    parts |= {"scratch": peak - sum(parts.values()) - found.input_bytes, "batch": found.input_bytes}
    live.sort(key=lambda tensor: tensor.bytes, reverse=True)
    return InferenceEstimate(peak, parts, tuple(live), target.least_peak(), choices.least_peak())
