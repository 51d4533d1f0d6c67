"""The units that XLA schedules: fused loops, library calls and control flow."""

import enum
from dataclasses import dataclass, field

from shrink.estimator.program.nodes import Op, Value

MOST_OPERANDS = 96  # of one fused kernel


class Kind(enum.Enum):
    LOOP = enum.auto()  # elementwise: fuses with its producers and into its readers
    ROOT = enum.auto()  # fuses with its producers, but its results are always stored
    REDUCTION = enum.auto()  # likewise
    OPAQUE = enum.auto()  # a library call or control flow
    BARRIER = enum.auto()  # its results are its inputs


@dataclass(eq=False, slots=True)
class Kernel:
    """One launch. Fusion merges other kernels into it, which changes what it reads and writes."""

    kind: Kind
    source: Op
    reads: dict[Value, int]  # the bytes that it reads of each input
    outputs: list[Value]
    aligned: set[Value] = field(default_factory=set)  # read element for element
    updates: list[Value] = field(default_factory=list)  # the inputs that the results overwrite
    extent: int = 0  # the elements that a loop writes, or that a reduction reads
    flops: float = 0.0
    scratch: int = 0
    costly: bool = False  # too slow to compute twice
    bodies: list["Computation"] = field(default_factory=list)


Readers = dict[Value, dict[Kernel, None]]  # ordered sets


@dataclass(eq=False)
class Computation:
    """A lowered Program, with its kernels in topological order."""

    kernels: list[Kernel]
    results: list[Value]
    replaces: list[tuple[Value, Value]]  # a result, and the argument whose buffer it ends up in

    def prune(self) -> None:
        needed, kept = set(self.results), []
        for kernel in reversed(self.kernels):
            if not needed.isdisjoint(kernel.outputs):
                kept.append(kernel)
                needed.update(kernel.reads)
        self.kernels = kept[::-1]

    def readers(self) -> Readers:
        readers: Readers = {}
        for kernel in self.kernels:
            for value in kernel.outputs:
                readers[value] = {}
            for value in kernel.reads:
                readers.setdefault(value, {})[kernel] = None
        return readers
