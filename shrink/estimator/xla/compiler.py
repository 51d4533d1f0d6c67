"""Replay a program as XLA compiles it: lower, fuse, schedule, and assign buffers."""

from collections.abc import Iterable

from shrink.estimator.allocators import heap_gaps
from shrink.estimator.costs.ops import roofline
from shrink.estimator.profiles import Profile
from shrink.estimator.program.nodes import Program, Value
from shrink.estimator.trace import Buffer, MemoryTrace
from shrink.estimator.xla import schedules
from shrink.estimator.xla.fusion import fuse
from shrink.estimator.xla.kernels import Computation, Kernel, Kind
from shrink.estimator.xla.lowering import lower


def compile_program(program: Program, profile: Profile) -> MemoryTrace:
    """The buffers of one run of `program`."""
    is_split = any(node.backward for node in program.nodes)
    computation = lower(program, layouts=profile.device == "gpu" and not is_split)
    fuse(computation)
    trace = _smallest(computation, program.arguments, is_split=is_split)
    trace.results = trace.results[: len(program.results)]
    trace.gaps = 0 if is_split else heap_gaps(trace)
    trace.buffers += trace.arguments
    for kernel in computation.kernels:
        trace.seconds[kernel.source.backward] += _seconds(kernel, profile)
    return trace


def _seconds(kernel: Kernel, profile: Profile) -> float:
    if kernel.kind is Kind.BARRIER:
        return 0.0
    if kernel.bodies:
        once = max(sum(_seconds(k, profile) for k in body.kernels) for body in kernel.bodies)
        return kernel.source.trips * (once + profile.iteration_overhead_seconds)
    read = sum(min(count, value.bytes) for value, count in kernel.reads.items())
    written = read if kernel.updates else sum(value.bytes for value in kernel.outputs)
    return roofline(kernel.flops, read + written, profile)


def _smallest(
    computation: Computation, arguments: list[Value], *, is_split: bool = False
) -> MemoryTrace:
    inner = {
        kernel: max((_smallest(body, []) for body in kernel.bodies), key=MemoryTrace.peak)
        for kernel in computation.kernels
        if kernel.bodies
    }
    orders = list(schedules.candidates(computation))
    if is_split:
        orders = [sorted(order, key=lambda kernel: kernel.source.backward) for order in orders]
    return min(
        (_Assignment(computation, order, arguments).run(inner) for order in orders),
        key=MemoryTrace.peak,
    )


class _Assignment:
    """Puts each result where the argument it replaces was, in a dying input, or in a new buffer."""

    def __init__(self, computation: Computation, order: list[Kernel], arguments: list[Value]):
        self.computation, self.order = computation, order
        self.trace = MemoryTrace(arguments=[Buffer(value.bytes, value) for value in arguments])
        self.arguments = dict(zip(arguments, self.trace.arguments, strict=True))
        self.held: dict[Value, Buffer] = {}  # the buffers that this computation allocated
        self.behind = behind = schedules.originals(computation)
        self.last = {behind.get(v, v): i for i, kernel in enumerate(order) for v in kernel.reads}
        self.last.update((behind.get(value, value), len(order)) for value in computation.results)
        # Only an explicit update overwrites part of a tuple. A library call returns one, with its
        # workspace. From Ampere on some matrix products do not, which is ignored.
        self.in_tuples = {
            value
            for kernel in order
            if len(kernel.outputs) > 1 or kernel.kind in (Kind.OPAQUE, Kind.BARRIER)
            for value in kernel.outputs
        }
        self.first_read: dict[Value, int] = {}
        self.places = _places(computation, behind)
        self.occupants = {place: place for place in self.places.values()}
        self.lodgings = dict(self.occupants)

    def run(self, inner: dict[Kernel, MemoryTrace]) -> MemoryTrace:
        trace = self.trace
        for index, kernel in enumerate(self.order):
            if kernel.source.backward and trace.boundary is None:
                trace.boundary = trace.tick()
            inputs = dict.fromkeys(self.behind.get(value, value) for value in kernel.reads)
            dying = {value: None for value in inputs if self.last[value] == index}
            if kernel.kind is Kind.BARRIER:
                self._free(dying)
                continue
            for value in inputs:
                self.first_read.setdefault(value, trace.now)
                if buffer := self._buffer(value):
                    buffer.last_read = trace.now
            for position in range(len(kernel.outputs)):
                self._house(kernel, position, index, dying)
            if kernel.scratch:
                workspace = Value((kernel.scratch,), "uint8", 1, kernel.source)
                trace.allocate(Buffer(kernel.scratch, workspace, "scratch")).end = trace.tick()
            if kernel in inner:
                trace.splice(inner[kernel])
            self._free([*dying, *(r for r in kernel.outputs if r not in self.last)])
        trace.results = [self._buffer(self.behind.get(v, v)) for v in self.computation.results]
        return trace

    def _free(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self.held:
                self.held[value].end = self.trace.tick()

    def _buffer(self, value: Value) -> Buffer | None:
        return self.arguments.get(value) or self.held.get(value)

    def _house(self, kernel: Kernel, position: int, index: int, dying: dict[Value, None]) -> None:
        result = kernel.outputs[position]
        updated = kernel.updates[position : position + 1]
        aligned = kernel.aligned - self.in_tuples
        choices = updated or [value for value in kernel.reads if value in aligned]
        donors = [self.behind.get(value, value) for value in choices]
        donors = [value for value in donors if value in dying and value.bytes == result.bytes]
        place = self.places.get(result)
        if place is None and updated and donors:
            place = self.lodgings.get(donors[0])
        if place:
            occupant = self.occupants[place]
            needed_until = self.last.get(occupant, -1)
            if occupant is place and needed_until > index:
                # The old value is read later, so all of its readers get a copy.
                copy = self.trace.allocate(Buffer(place.bytes, place, "scratch"))
                copy.start = self.first_read.get(place, copy.start)
                self.held[place], needed_until = copy, -1
                del self.lodgings[place]
            if needed_until < index or occupant in donors:
                if occupant not in self.held:
                    dying.pop(occupant, None)
                self.occupants[place], self.lodgings[result] = result, place
                return
        if donor := next((value for value in donors if value in self.held), None):
            del dying[donor]
            self.held[result] = self.trace.overwrite(self.held[donor], result)
        else:
            self.held[result] = self.trace.allocate(Buffer(result.bytes, result))


def _places(computation: Computation, behind: dict[Value, Value]) -> dict[Value, Value]:
    """The argument in whose buffer each result, and each value updated into it, should lie."""
    places = {behind.get(new, new): old for new, old in computation.replaces if new is not old}
    for kernel in reversed(computation.kernels):
        if kernel.kind is not Kind.BARRIER:
            for result, value in zip(kernel.outputs, kernel.updates, strict=False):
                if result in places:
                    places.setdefault(behind.get(value, value), places[result])
    return places
