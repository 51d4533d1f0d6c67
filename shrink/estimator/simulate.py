"""The peak memory and the time of a traced function, without running it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from shrink.estimator.allocators import resident_padding
from shrink.estimator.profiles import Profile
from shrink.estimator.program.nodes import Program, Shape, Value
from shrink.estimator.program.reader import read_function
from shrink.estimator.tf.executor import execute
from shrink.estimator.trace import Buffer, MemoryTrace
from shrink.estimator.xla.compiler import compile_program
from shrink.garbage import without_collection

PARTS = ("weights", "optimizer", "gradients", "activations", "scratch", "batch")
_TIMELINE_POINTS = 300
_NUMBER = re.compile(r"_\d+$")
_NOT_A_LAYER = re.compile(r"(gradient_tape|gradients|while|cond|(Stateful)?PartitionedCall)(_.*)?")


@dataclass(frozen=True)
class LiveTensor:
    """A tensor that is alive at the peak. `part` is one of `PARTS`."""

    layer: str
    op: str
    shape: Shape
    dtype: str
    bytes: int
    part: str


@dataclass(frozen=True)
class Simulation:
    """The estimate for one step: its peak, what makes up that peak, and its time."""

    peak_bytes: int
    parts: dict[str, int]  # sums to the peak
    live: tuple[LiveTensor, ...]  # at the peak, largest first
    timeline: tuple[int, ...]  # the bytes in use over the step
    seconds: float  # for ratios only
    margin_bytes: int  # what the allocator or the compiler may take beyond the peak


@dataclass(frozen=True)
class LayerMemory:
    """The residuals that one layer keeps for its backward pass, and its temporary memory."""

    needed_arguments: frozenset[int]  # read by the backward pass; incoming gradients too
    needed_results: frozenset[int]
    saved_bytes: int  # other forward tensors that the backward pass reads
    forward_transient_bytes: int  # beyond arguments, results, saved tensors and scratch
    backward_transient_bytes: int  # beyond those and the gradients
    forward_seconds: float
    backward_seconds: float


@without_collection()
def simulate(
    function: Any,
    profile: Profile,
    *,
    roles: Mapping[int, str] = MappingProxyType({}),
    layers: Collection[str] = (),
) -> Simulation:
    """Replay a ConcreteFunction whose arguments are the batch and whose captures are resident.

    `roles` maps the id of a captured handle to "weights" (the default) or "optimizer". `layers`
    are the names to look for in name scopes; without them, the scope's second level is taken.
    """
    program = read_function(function, xla=profile.xla)
    captured = function.captured_inputs
    given = len(program.arguments) - len(captured)
    parts_of = ["batch"] * given + [roles.get(id(handle), "weights") for handle in captured]
    resident = dict(zip(program.arguments, parts_of, strict=True))
    names = _variable_names(function, program)
    weight_shapes = {value.shape for value in program.arguments if value.is_handle}
    layer_of = _LayerNames(program, layers)
    trace = _run(program, profile)
    if profile.device == "gpu":
        state = (value.bytes for value, part in resident.items() if part == "optimizer")
        trace.gaps += resident_padding(state)

    totals, peak = trace.totals(), trace.peak_tick()
    parts, live = dict.fromkeys(PARTS, 0), []
    parts["scratch"] = trace.gaps
    for buffer in trace.alive_at(peak):
        value = buffer.value_at(peak)
        node = value.node
        part = buffer.part or resident.get(value) or _origin(value, weight_shapes)
        parts[part] += buffer.bytes
        parts["scratch"] += buffer.padding
        layer = layer_of(node.name) if node else names.get(value, part)
        op = node.type if node else "Variable" if value.is_handle else "Input"
        live.append(LiveTensor(layer, op, value.shape, value.dtype, buffer.bytes, part))
    live.sort(key=lambda tensor: tensor.bytes, reverse=True)
    stride = -(-len(totals) // _TIMELINE_POINTS)
    timeline = tuple(max(totals[i : i + stride]) for i in range(0, len(totals), stride))
    listed = sum(buffer.bytes for buffer in trace.alive_at(peak) if buffer.allocations > 1)
    margin = max(0, trace.region + listed - totals[peak])  # the region leaves out lists' elements
    if any(node.type == "XlaOptimizationBarrier" for node in program.walk()):
        # A checkpointed step holds few tensors, and the real XLA may keep one more than this model.
        temporaries = set(trace.alive_at(peak)) - set(trace.arguments)
        margin = max([margin, *(buffer.bytes for buffer in temporaries)])
    return Simulation(totals[peak], parts, tuple(live), timeline, sum(trace.seconds), margin)


def split_step(function: Any, boundary: int, profile: Profile) -> LayerMemory:
    """Replay one layer: forward operations up to `boundary`, then backward ones."""
    program = read_function(function, xla=profile.xla, boundary=boundary)
    given = len(program.arguments) - len(function.captured_inputs)
    trace = _run(program, profile)
    turn = trace.now if trace.boundary is None else trace.boundary  # where the backward pass starts

    def needed(buffer: Buffer | None) -> bool:
        return buffer is not None and buffer.start < turn <= buffer.last_read

    outside = {*trace.arguments, *trace.results}
    inner = [b for b in trace.buffers if b not in outside and b.part != "scratch"]
    saved = [buffer for buffer in inner if buffer.start < turn < buffer.end]
    results = [b for b in dict.fromkeys(trace.results) if b and b not in trace.arguments]
    totals = trace.totals(inner + results)
    return LayerMemory(
        needed_arguments=frozenset(i for i in range(given) if needed(trace.arguments[i])),
        needed_results=frozenset(
            i for i, b in enumerate(trace.results) if needed(b) and b not in trace.arguments
        ),
        saved_bytes=sum(buffer.bytes for buffer in saved),
        forward_transient_bytes=max(totals[: turn + 1]) - totals[turn],
        backward_transient_bytes=max(
            0, max(totals[turn:]) - totals[turn] - sum(b.bytes for b in results if b.start >= turn)
        ),
        forward_seconds=trace.seconds[0],
        backward_seconds=trace.seconds[1],
    )


def _run(program: Program, profile: Profile) -> MemoryTrace:
    return (compile_program if profile.xla else execute)(program, profile)


def _variable_names(function: Any, program: Program) -> dict[Any, str]:
    names = {id(variable.handle): variable.name for variable in function.graph.variables}
    pairs = zip(reversed(program.arguments), reversed(function.captured_inputs), strict=False)
    return {
        value: names[id(handle)].removesuffix(":0")
        for value, handle in pairs
        if id(handle) in names
    }


def _origin(value: Value, weight_shapes: set[Shape]) -> str:
    node = value.node
    if node is None:
        return "weights"
    is_gradient = "gradient" in node.name or node.type == "AddN"
    return "gradients" if is_gradient or value.shape in weight_shapes else "activations"


class _LayerNames:
    """Finds the layer in an operation's name scopes."""

    def __init__(self, program: Program, layers: Collection[str]) -> None:
        self.layers = frozenset(layers)
        # Some Keras versions enter each scope twice, so that TensorFlow appends a number to it.
        scopes = {scope for node in program.walk() for scope in node.name.split("/")[:-1]}
        unnumbered = {_NUMBER.sub("", scope) for scope in scopes}
        self.numbered = len(self.layers & unnumbered) > len(self.layers & scopes)

    def __call__(self, op_name: str) -> str:
        scopes = [scope for scope in op_name.split("/")[:-1] if not _NOT_A_LAYER.fullmatch(scope)]
        for scope in reversed(scopes):
            names = (_NUMBER.sub("", scope), scope)
            for name in names if self.numbered else names[::-1]:
                if name in self.layers:
                    return name
        if any(scope.startswith("compile_loss") for scope in scopes):
            return "loss"
        if not scopes:
            return "loop buffers" if op_name.startswith(("Empty", "while")) else op_name
        return scopes[:2][-1]
