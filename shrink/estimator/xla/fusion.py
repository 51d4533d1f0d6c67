"""Merge kernels as XLA's GPU compiler does.

A producer is fused into all of its readers or into none, in the order of the memory traffic saved.
A fused result is never stored: each reader computes it again.
"""

import heapq
import itertools
import math
from collections.abc import Collection, Iterable

from shrink.estimator.program.nodes import Value
from shrink.estimator.xla.kernels import MOST_OPERANDS, Computation, Kernel, Kind, Readers
from shrink.estimator.xla.multi_output import fuse_outputs

_LAUNCH_BYTES = 2_000_000  # what a card moves in the microsecond that XLA allows for a launch
# XLA's speedup for reading a value again, by the size of the cache that holds it. These are a T4's.
_CACHE_SPEEDUPS = ((80 * 2**10, 20.0), (4 * 2**20, 2.5))
_FUSIBLE = (Kind.LOOP, Kind.ROOT, Kind.REDUCTION)


def fuse(computation: Computation) -> None:
    for kernel in computation.kernels:
        for body in kernel.bodies:
            fuse(body)
    readers = computation.readers()
    _fuse_producers(computation, readers)
    fuse_outputs(computation, readers)


def _fuse_producers(computation: Computation, readers: Readers) -> None:
    stored = set(computation.results)
    movable = {
        kernel.outputs[0]: kernel
        for kernel in computation.kernels
        if kernel.kind is Kind.LOOP and kernel.outputs[0] not in stored
    }
    position = {kernel: index for index, kernel in enumerate(computation.kernels)}
    queue: list[tuple[float, int, int, Kernel]] = []
    latest: dict[Kernel, int] = {}
    stamps = itertools.count()
    # By producer and reader. A merge changes few of them, and a scalar may have hundreds.
    gains: dict[Kernel, dict[Kernel, float]] = {kernel: {} for kernel in movable.values()}

    def rate(kernel: Kernel, changed: Iterable[Kernel]) -> None:
        latest[kernel] = next(stamps)
        for reader in changed:
            gains[kernel][reader] = _gain(kernel, reader)
        if (saving := _saving(kernel, gains[kernel].values())) > 0:
            heapq.heappush(queue, (-saving, -position[kernel], latest[kernel], kernel))

    for kernel in movable.values():
        rate(kernel, readers[kernel.outputs[0]])
    gone = set()
    while queue:
        *_, stamp, producer = heapq.heappop(queue)
        if latest[producer] != stamp:
            continue
        gone.add(producer)
        del movable[producer.outputs[0]]
        fused, touched = readers.pop(producer.outputs[0]), {*producer.reads, *producer.outputs}
        affected: dict[Kernel, dict[Kernel, None]] = {}  # with the readers that have changed
        for reader in fused:
            before = len(reader.reads)
            _merge(producer, reader)
            room = MOST_OPERANDS - max(before, len(reader.reads))
            for value in reader.reads:
                if (other := movable.get(value)) and (
                    value in touched
                    or len(other.reads) > room
                    or not touched.isdisjoint(other.reads)
                ):
                    affected.setdefault(other, {})[reader] = None
            for value in producer.reads:
                readers[value][reader] = None
        for value in producer.reads:
            del readers[value][producer]
            if value in movable:
                del gains[movable[value]][producer]
        affected.update((reader, readers[reader.outputs[0]]) for reader in fused if reader in gains)
        for kernel, changed in affected.items():
            rate(kernel, changed)
    computation.kernels = [kernel for kernel in computation.kernels if kernel not in gone]


def _saving(producer: Kernel, gains: Collection[float]) -> float:
    """The bytes of traffic that go away if every reader computes the producer's result itself."""
    if producer.costly and len(gains) > 1:
        return 0
    own = producer.outputs[0].bytes + sum(itertools.starmap(_traffic, producer.reads.items()))
    return _LAUNCH_BYTES + own + sum(gains)


def _gain(producer: Kernel, reader: Kernel) -> float:
    """One reader's part of that saving. Minus infinity if it cannot take the producer."""
    result, reads = producer.outputs[0], reader.reads
    if reader.kind not in _FUSIBLE or result in reader.updates:
        return -math.inf
    if len(reads) + len(producer.reads) > MOST_OPERANDS:
        return -math.inf
    gain = _traffic(result, reads[result])
    for value, count in _merged_reads(producer, reader).items():
        gain -= _traffic(value, count) - _traffic(value, reads.get(value, 0))
    return gain


def _traffic(value: Value, count: int) -> int:
    """The cost of reading `count` bytes of a value. A broadcast reads more than there are."""
    if count <= value.bytes:
        return count
    for size, speedup in _CACHE_SPEEDUPS:
        if value.bytes < size:
            return value.bytes + int((count - value.bytes) / speedup)
    return count


def _merged_reads(producer: Kernel, reader: Kernel) -> dict[Value, int]:
    """What the reader would read of each of the producer's inputs."""
    result = producer.outputs[0]
    share = reader.reads[result] / (result.bytes or 1)
    merged = {}
    for value, count in producer.reads.items():
        counts = reader.reads.get(value, 0), int(share * count)
        merged[value] = max(*counts, min(value.bytes, sum(counts)))
    return merged


def _merge(producer: Kernel, reader: Kernel) -> None:
    result = producer.outputs[0]
    merged = _merged_reads(producer, reader)
    del reader.reads[result]
    passes_through = result in reader.aligned
    for value in merged:
        if not (passes_through and value in producer.aligned):
            reader.aligned.discard(value)
        elif value not in reader.reads:
            reader.aligned.add(value)
    reader.reads |= merged
    reader.flops += producer.flops
    reader.costly |= producer.costly
