"""The record that a simulation leaves: buffers, and when each is allocated and freed."""

import dataclasses
import itertools
from dataclasses import dataclass, field

from shrink.estimator.program.nodes import Value


@dataclass(eq=False, slots=True)
class Buffer:
    """One allocation. Operations that work in place make it hold several values in turn."""

    bytes: int
    value: Value  # the first value that it holds
    part: str = ""  # a key of Simulation.parts; empty where the value's origin decides it
    allocations: int = 1  # more than one if it stands for all the elements of a list
    start: int = 0
    end: int = 2**62
    padding: int = 0
    last_read: int = -1
    references: int = 0
    contents: tuple["Buffer", ...] = ()  # what a list keeps alive
    overwrites: tuple[tuple[int, Value], ...] = ()  # when it took another value, and which

    def value_at(self, tick: int) -> Value:
        return next((value for at, value in reversed(self.overwrites) if at <= tick), self.value)


@dataclass
class MemoryTrace:
    """The buffers of one simulated run. A buffer is alive from tick `start` until before `end`."""

    buffers: list[Buffer] = field(default_factory=list)
    arguments: list[Buffer] = field(default_factory=list)
    results: list[Buffer | None] = field(default_factory=list)
    now: int = 1
    boundary: int | None = None  # the first tick of the backward nodes
    gaps: int = 0  # unusable bytes between buffers, counted at every tick
    region: int = 0  # the size of the pool that the allocator needs, holes included
    seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])  # forward and backward

    def tick(self) -> int:
        self.now += 1
        return self.now

    def allocate(self, buffer: Buffer) -> Buffer:
        buffer.start = self.tick()
        self.buffers.append(buffer)
        return buffer

    def overwrite(self, buffer: Buffer, value: Value) -> Buffer:
        buffer.overwrites += ((self.tick(), value),)
        return buffer

    def splice(self, inner: "MemoryTrace") -> None:
        """Append the run of a loop's body or of a branch."""
        for buffer in inner.buffers:
            start, end = self.now + buffer.start, self.now + min(buffer.end, inner.now + 1)
            overwrites = tuple((self.now + at, value) for at, value in buffer.overwrites)
            moved = dataclasses.replace(buffer, start=start, end=end, overwrites=overwrites)
            self.buffers.append(moved)
        self.now += inner.now + 1

    def alive_at(self, tick: int) -> list[Buffer]:
        return [b for b in self.buffers if b.bytes and b.start <= tick < b.end]

    def totals(self, buffers: list[Buffer] | None = None) -> list[int]:
        """The bytes in use at each tick."""
        changes = [0] * (self.now + 2)
        changes[0] = self.gaps
        for buffer in self.buffers if buffers is None else buffers:
            changes[buffer.start] += buffer.bytes + buffer.padding
            changes[min(buffer.end, self.now + 1)] -= buffer.bytes + buffer.padding
        return list(itertools.accumulate(changes[:-1]))

    def peak(self) -> int:
        return max(self.totals())

    def peak_tick(self) -> int:
        return self.totals().index(self.peak())
