"""The peak of an onnxruntime session, for each way of storing and running a model."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import keras

from shrink.estimator.simulate import LiveTensor
from shrink.export.quantize.nodes import LEAST_ELEMENTS
from shrink.inference.footprint import Footprint, Weight, footprint
from shrink.inference.schedule import InferenceSchedule, Scheduler
from shrink.internals import deferred, keras_api
from shrink.ir.data import Data
from shrink.ir.workload import Device, Shape, Workload
from shrink.pass_api.passes import ModelPass
from shrink.pass_api.registry import load_passes
from shrink.pass_api.rewrites import Alternatives, Declined, Rewrite
from shrink.planner.policy import Stack, TierPolicy
from shrink.read.shapes import with_input_shapes
from shrink.runtime.analysis.traits import traits_of
from shrink.runtime.model import without_plan
from shrink.tiers import Tier

PASSES: dict[str, Tier] = {
    "microbatch": "exact",
    "tile": "exact",
    "float16": "approximate",
    "int8": "approximate",
    "low-rank": "structural",
}
_SESSION_BYTES = 12_000_000  # an empty session, with its threads
_OPERATOR_BYTES = 10_000  # the graph and its kernels, for each traced operation that allocates
# While it loads on a CPU, a session copies convolutions' kernels into its own layout.
_REORDERED = 1.3
_KERNEL_COPIES = 3  # of the largest one: the most that this takes where the weights are mapped
_INT8_SHARE = 0.255  # of float32's size: a quarter, and the scales
_RANKS_TRIED = 3


@dataclass(frozen=True)
class Precision:
    name: str = "float32"
    roles: tuple[str, ...] = ()  # of the weights that it narrows
    weight_share: float = 1
    activation_share: float = 1

    def size_of(self, weight: Weight) -> int:
        if weight.role not in self.roles:
            return weight.bytes
        size = math.ceil(weight.bytes * self.weight_share)
        if self.name != "int8":
            return size
        if weight.role != "convolution" and math.prod(weight.shape) < LEAST_ELEMENTS:
            return weight.bytes
        # A thin weight's scales, one for each row of a table or each output, exceed the share.
        return max(size, weight.bytes // 4 + 4 * weight.shape[0 if weight.role == "table" else -1])


FLOAT32 = Precision()
FLOAT16 = Precision("float16", ("matrix", "table", "convolution"), 0.5, 0.5)


@dataclass(frozen=True)
class Target:
    """What a file may hold: the original or a factored model, in one precision."""

    workload: Workload
    scheduler: Scheduler
    precision: Precision = FLOAT32
    low_rank: Rewrite | None = None

    @property
    def name(self) -> str:
        """What is ruled out if this target fails its check."""
        return self.low_rank.name if self.low_rank else self.precision.name

    @functools.cached_property
    def weight_sizes(self) -> list[int]:
        return list(map(self.precision.size_of, self.scheduler.footprint.weights))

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
                extra = min(extra, _KERNEL_COPIES * max(kernels, default=0))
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


class CostedTarget(NamedTuple):
    target: Target
    peak_bytes: int
    slowdown: float


class InferenceSpace:
    """The plans for one inference workload, as the tier policy's `PlanSpace`.

    Only low rank rewrites the Keras model. Loops are the exact schedules, and the narrow precisions
    are the approximate ones, since a file has only one precision.
    """

    def __init__(self, workload: Workload, skipped: dict[str, str], max_slowdown: float) -> None:
        self.workload, self._max_slowdown = workload, max_slowdown
        found, on_gpu = footprint(workload), workload.device == "gpu"
        # CUDA has no kernels for integer products, and a convolution needs calibration.
        roles: tuple[str, ...] = ("table",) if on_gpu else ("table", "matrix")
        if workload.data is not None and not on_gpu:
            roles += ("convolution",)
        obstacles: dict[str, Callable[[], str | None]] = {
            "microbatch": lambda: _why_not_split(workload, found),
            "tile": lambda: _why_not_tile(workload, found),
            "float16": lambda: None if on_gpu else "a CPU widens it, so it saves no memory there",
            "int8": lambda: _why_not_int8(roles, found),
        }
        self.skipped = skipped | {
            name: why for name, find in obstacles.items() if name not in skipped and (why := find())
        }
        self.failures: dict[str, str] = {}  # the targets to leave out, by name, with the reason
        narrow = [FLOAT16, Precision("int8", roles, _INT8_SHARE)]
        self._precisions = [FLOAT32, *(p for p in narrow if p.name not in self.skipped)]
        self.plain = self._target(workload, found)
        self._factored: dict[int, Target] = {}

    def names(self, tier: Tier) -> list[str]:
        usable = "low-rank" not in self.skipped | self.failures
        return ["low-rank"] if tier == "structural" and usable else []

    def alternatives(self, stack: Stack, name: str) -> Alternatives | None:
        return self.ranks

    def has_approximate_schedules(self) -> bool:
        return len(self._precisions) > 1

    def resident_bytes(self, stack: Stack) -> int:
        return min(target.resident_bytes for target in self._in_each_precision(self._model(stack)))

    def schedule(self, stack: Stack, approximate: bool, limit: int) -> CostedTarget:
        """In the gentlest precision that is quick, or else in the fastest."""
        # Nothing retrains a factored model, so it gives up precision before it gives up rank.
        targets = [
            target
            for target in self._in_each_precision(self._model(stack))
            if target.name not in self.failures
            and (stack or approximate != (target.precision is FLOAT32))
        ]
        plans = [
            CostedTarget(t, t.peak(s), self.slowdown(s)) for t in targets if (s := t.within(limit))
        ]
        if plans:
            return min(plans, key=lambda plan: max(self._max_slowdown, plan.slowdown))
        least = min((target.least_peak() for target in targets), default=sys.maxsize)
        return CostedTarget(self.plain, max(least, limit + 1), math.inf)

    def choose(self, limit: int) -> Target | None:
        """The tier policy's choice, with real weights."""
        plan = TierPolicy(self, limit, "approximate", self._max_slowdown).choose(clearly_faster=1)
        # Rank is never given up for speed.
        plan = plan or TierPolicy(self, limit, "structural", math.inf).choose()
        if not (plan and plan.target.low_rank and self.ranks):
            return plan.target if plan else None
        # With real weights the ranks are shared out anew, which may take a little more memory.
        first = self.ranks.rewrites.index(plan.target.low_rank)
        for rewrite in self.ranks.rewrites[first : first + _RANKS_TRIED]:
            for target in self._in_each_precision(self._factor(rewrite, values=True)):
                if target.within(limit):
                    return target
        return None

    def least_peak(self) -> int:
        return TierPolicy(self, 0, "structural", math.inf).smallest().peak_bytes

    def slowdown(self, schedule: InferenceSchedule) -> float:
        return schedule.cost / self.plain.scheduler.plain().cost

    @functools.cached_property
    def ranks(self) -> Alternatives | None:
        """What low rank proposes, the highest rank first."""
        proposal = self._low_rank.propose(self.workload)
        if isinstance(proposal, Declined):
            self.skipped["low-rank"] = proposal.reason
            return None
        return proposal

    @functools.cached_property
    def _low_rank(self) -> ModelPass:
        return cast(ModelPass, load_passes()["low-rank"])

    def _model(self, stack: Stack) -> Target:
        if stack and id(stack[0]) not in self._factored:
            self._factored[id(stack[0])] = self._factor(stack[0], values=False)
        return self._factored[id(stack[0])] if stack else self.plain

    def _factor(self, rewrite: Rewrite, *, values: bool) -> Target:
        with deferred.deferred_weights():
            workload = self._low_rank.apply(self.workload, rewrite, values=values)
        if values:
            rewrite = self._low_rank.describe(self.workload, workload, rewrite)
        return replace(self._target(workload, footprint(workload)), low_rank=rewrite)

    def _target(self, workload: Workload, found: Footprint) -> Target:
        split, tile = (name not in self.skipped for name in ("microbatch", "tile"))
        return Target(workload, Scheduler(found, workload.batch_size, split=split, tile=tile))

    def _in_each_precision(self, target: Target) -> list[Target]:
        return [replace(target, precision=precision) for precision in self._precisions]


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
        # It keeps samples apart: `footprint` refuses one that pads to the batch's longest text.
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


def _why_not_int8(roles: tuple[str, ...], found: Footprint) -> str | None:
    if any(weight.role in roles for weight in found.weights):
        return None
    return f"it needs a weight of one of these kinds here: {', '.join(roles)}"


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
    stock = with_input_shapes(without_plan(model), input_shapes)
    workload = inference_workload(stock, batch_size, input_shapes, device, None)
    space = InferenceSpace(workload, {}, math.inf)
    target, scheduler = space.plain, space.plain.scheduler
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
    return InferenceEstimate(peak, parts, tuple(live), target.least_peak(), space.least_peak())
