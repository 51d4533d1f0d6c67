"""Multi-output fusion: join kernels over equally many elements, as XLA's GPU compiler does.

Two kernels join if they read the same value, or if one reads the other's result, unless a third
kernel must run between them. All the results then exist at once.
"""

import itertools

from shrink.estimator.program.nodes import Value
from shrink.estimator.xla.kernels import MOST_OPERANDS, Computation, Kernel, Kind, Readers

_JOINABLE = (Kind.LOOP, Kind.REDUCTION)


def fuse_outputs(computation: Computation, readers: Readers) -> None:
    graph = _Joiner(computation.kernels, readers)
    for kernel, results in [(k, list(k.outputs)) for k in reversed(computation.kernels)]:
        for value in results:
            graph.join_readers_of(value)
        graph.join_with_a_reader(kernel)
    for value in readers:
        if value not in graph.producers:
            graph.join_readers_of(value)
    # A kernel's ancestor bits include those of its producers, so this is a topological order.
    computation.kernels = sorted(graph.ancestors, key=graph.ancestors.__getitem__)


class _Joiner:
    def __init__(self, kernels: list[Kernel], readers: Readers) -> None:
        self.readers = readers
        self.producers = {value: kernel for kernel in kernels for value in kernel.outputs}
        self.bits = {kernel: 1 << index for index, kernel in enumerate(kernels)}
        self.ancestors = dict(self.bits)  # a bit for the kernel, and for each that it waits for
        for kernel in kernels:
            for value in kernel.reads.keys() & self.producers.keys():
                self.ancestors[kernel] |= self.ancestors[self.producers[value]]
        self.reduced_to = {k: k.outputs[0].size for k in kernels if k.kind is Kind.REDUCTION}

    def join_readers_of(self, value: Value) -> None:
        for first, second in itertools.combinations(self._candidates(value), 2):
            if not self._are_compatible(first, second):
                continue
            if not (self._waits_for(first, second) or self._waits_for(second, first)):
                self._join(second, into=first)

    def join_with_a_reader(self, kernel: Kernel) -> None:
        if kernel.kind is not Kind.LOOP or len(kernel.outputs) > 1:
            return
        (result,) = kernel.outputs
        for reader in self._candidates(result):
            if self._are_compatible(kernel, reader) and reader.reads[result] == result.bytes:
                others = {self.producers.get(value) for value in reader.reads} - {kernel}
                if not any(other and self._waits_for(other, kernel) for other in others):
                    self._join(kernel, into=reader)
                    return

    def _candidates(self, value: Value) -> list[Kernel]:
        """The value's readers, those that already have several results first."""
        kernels = [k for k in self.readers[value] if k.kind in _JOINABLE and value.size > 1]
        return sorted(kernels, key=lambda kernel: len(kernel.outputs) == 1)

    def _waits_for(self, kernel: Kernel, other: Kernel) -> bool:
        return bool(self.ancestors[kernel] & self.bits[other])

    def _are_compatible(self, one: Kernel, other: Kernel) -> bool:
        if one.extent != other.extent or not (one in self.ancestors and other in self.ancestors):
            return False
        if len({self.reduced_to[k] for k in (one, other) if k in self.reduced_to}) > 1:
            return False
        if one.source.backward != other.source.backward:
            forward, backward = (other, one) if one.source.backward else (one, other)
            if not all(map(self._exists_forward, backward.reads.keys() - forward.reads.keys())):
                return False
        return len({*one.reads, *other.reads, *one.outputs, *other.outputs}) <= MOST_OPERANDS

    def _exists_forward(self, value: Value) -> bool:
        # In a lone layer the incoming gradient is an argument, but it does not exist yet.
        producer = self.producers.get(value)
        return not producer.source.backward if producer else value.is_handle

    def _join(self, kernel: Kernel, *, into: Kernel) -> None:
        for value in kernel.outputs:
            self.producers[value] = into
            if value in into.reads:
                del into.reads[value], self.readers[value][into]
        for value in kernel.reads:
            del self.readers[value][kernel]
            self.readers[value][into] = None
        # A multi-output kernel overwrites a temporary only sometimes, so assume that it never does.
        crosswise = (kernel.reads.keys() - kernel.aligned) | (into.reads.keys() - into.aligned)
        aligned = (kernel.aligned | into.aligned) - crosswise
        into.aligned = {value for value in aligned if value not in self.producers}
        into.reads = kernel.reads | into.reads
        into.outputs = kernel.outputs + into.outputs
        into.flops += kernel.flops
        if into.source.backward:
            into.source = kernel.source
        if kernel in self.reduced_to:
            self.reduced_to[into] = self.reduced_to[kernel]
        if into in self.reduced_to:
            into.kind, into.aligned = Kind.REDUCTION, set()
        ancestors = self.ancestors[into] = self.ancestors.pop(kernel) | self.ancestors[into]
        pending = [into]
        while pending:  # a kernel that has them all has passed them on already
            for value in pending.pop().outputs:
                for reader in self.readers[value]:
                    if (known := self.ancestors[reader]) | ancestors != known:
                        self.ancestors[reader] = known | ancestors
                        pending.append(reader)
