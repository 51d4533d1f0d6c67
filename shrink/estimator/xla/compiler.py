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
    return roofline(kernel.flops, read + written, profile, kernel.outputs[0].itemsize)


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
        (_BufferAssignment(computation, order, arguments).run(inner) for order in orders),
        key=MemoryTrace.peak,
    )


class _BufferAssignment:
    """Gives each result a buffer, for one order of the kernels.

    It tries the argument that the result replaces, then an input read for the last time, and
    else allocates.
    """

    def __init__(self, computation: Computation, order: list[Kernel], arguments: list[Value]):
        self.computation, self.order = computation, order
        self.trace = MemoryTrace(arguments=[Buffer(value.bytes, value) for value in arguments])
        self.arguments = dict(zip(arguments, self.trace.arguments, strict=True))
        self.allocated: dict[Value, Buffer] = {}  # the buffers that this computation allocated
        self.aliases = aliases = schedules.barrier_aliases(computation)
        self.last = {aliases.get(v, v): i for i, kernel in enumerate(order) for v in kernel.reads}
        self.last.update((aliases.get(value, value), len(order)) for value in computation.results)
        # XLA reuses an element of a tuple only for an explicit update. A library call returns a
        # tuple with its workspace, except for some products from Ampere on, which is ignored.
        self.in_tuples = {
            value
            for kernel in order
            if len(kernel.outputs) > 1 or kernel.kind in (Kind.OPAQUE, Kind.BARRIER)
            for value in kernel.outputs
        }
        self.first_read: dict[Value, int] = {}
        self.targets = _target_arguments(computation, aliases)
        # Which value each argument's buffer holds now, and the reverse.
        self.owners = {argument: argument for argument in self.targets.values()}
        self.argument_of = dict(self.owners)

    def run(self, inner: dict[Kernel, MemoryTrace]) -> MemoryTrace:
        trace = self.trace
        for index, kernel in enumerate(self.order):
            if kernel.source.backward and trace.boundary is None:
                trace.boundary = trace.tick()
            inputs = dict.fromkeys(self.aliases.get(value, value) for value in kernel.reads)
            dying = {value: None for value in inputs if self.last[value] == index}
            if kernel.kind is Kind.BARRIER:
                self._free(dying)
                continue
            for value in inputs:
                self.first_read.setdefault(value, trace.now)
                if buffer := self._buffer(value):
                    buffer.last_read = trace.now
            for position in range(len(kernel.outputs)):
                self._assign(kernel, position, index, dying)
            if kernel.scratch:
                workspace = Value((kernel.scratch,), "uint8", 1, kernel.source)
                trace.allocate(Buffer(kernel.scratch, workspace, "scratch")).end = trace.tick()
            if kernel in inner:
                trace.splice(inner[kernel])
            self._free([*dying, *(r for r in kernel.outputs if r not in self.last)])
        trace.results = [self._buffer(self.aliases.get(v, v)) for v in self.computation.results]
        return trace

    def _free(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self.allocated:
                self.allocated[value].end = self.trace.tick()

    def _buffer(self, value: Value) -> Buffer | None:
        return self.arguments.get(value) or self.allocated.get(value)

    def _assign(self, kernel: Kernel, position: int, index: int, dying: dict[Value, None]) -> None:
        result = kernel.outputs[position]
        updated = kernel.updates[position : position + 1]
        aligned = kernel.aligned - self.in_tuples
        choices = updated or [value for value in kernel.reads if value in aligned]
        reusable = [self.aliases.get(value, value) for value in choices]
        reusable = [value for value in reusable if value in dying and value.bytes == result.bytes]
        argument = self.targets.get(result)
        if argument is None and updated and reusable:
            argument = self.argument_of.get(reusable[0])
        if argument:
            owner = self.owners[argument]
            needed_until = self.last.get(owner, -1)
            if owner is argument and needed_until > index:
                # The old value is read later, so all of its readers get a copy.
                copy = self.trace.allocate(Buffer(argument.bytes, argument, "scratch"))
                copy.start = self.first_read.get(argument, copy.start)
                self.allocated[argument], needed_until = copy, -1
                del self.argument_of[argument]
            if needed_until < index or owner in reusable:
                if owner not in self.allocated:
                    dying.pop(owner, None)
                self.owners[argument], self.argument_of[result] = result, argument
                return
        if reused := next((value for value in reusable if value in self.allocated), None):
            del dying[reused]
            self.allocated[result] = self.trace.overwrite(self.allocated[reused], result)
        else:
            self.allocated[result] = self.trace.allocate(Buffer(result.bytes, result))


def _target_arguments(computation: Computation, aliases: dict[Value, Value]) -> dict[Value, Value]:
    """For each result, and each value updated in place into one, the argument that it replaces."""
    targets = {aliases.get(new, new): old for new, old in computation.replaces if new is not old}
    for kernel in reversed(computation.kernels):
        if kernel.kind is not Kind.BARRIER:
            for result, value in zip(kernel.outputs, kernel.updates, strict=False):
                if result in targets:
                    targets.setdefault(aliases.get(value, value), targets[result])
    return targets
