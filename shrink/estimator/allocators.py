"""The bytes that an allocator takes beyond those asked of it."""

import bisect
from collections import Counter
from collections.abc import Iterable

from shrink.estimator.trace import Buffer, MemoryTrace

_BFC_GRANULE = 256
_BFC_LARGEST_WASTE = 128 * 2**20
# Buffers below this share of the largest one are too small to shape the heap.
_NEGLIGIBLE = 1 / 256
_MOST_PACKED = 400


def pad_as_bfc(trace: MemoryTrace) -> None:
    """Set each buffer's padding as TensorFlow's best-fit-with-coalescing allocator would.

    It takes the smallest free chunk that fits, and splits it only if the rest is as large as the
    request, or 128 MiB. `trace.region` becomes the smallest pool whose last chunk is always split.
    """
    buffers = [buffer for buffer in trace.buffers if buffer.bytes and buffer.allocations == 1]
    events = [(buffer.start, index, True) for index, buffer in enumerate(buffers)]
    events += [(b.end, index, False) for index, b in enumerate(buffers) if b.end <= trace.now]
    by_size: list[tuple[int, int]] = [(2**60, 0)]
    size_at, start_before = {0: 2**60}, {2**60: 0}
    addresses = {}

    def take(address: int) -> int:
        size = size_at.pop(address)
        del start_before[address + size], by_size[bisect.bisect_left(by_size, (size, address))]
        return size

    def give(address: int, size: int) -> None:
        size_at[address], start_before[address + size] = size, address
        bisect.insort(by_size, (size, address))

    for _, index, allocates in sorted(events):
        buffer = buffers[index]
        if allocates:
            wanted = -(-buffer.bytes // _BFC_GRANULE) * _BFC_GRANULE
            address = addresses[index] = by_size[bisect.bisect_left(by_size, (wanted, 0))][1]
            size = take(address)
            if size - wanted >= min(wanted, _BFC_LARGEST_WASTE):
                give(address + wanted, size - wanted)
                size = wanted
            buffer.padding = size - buffer.bytes
            spare = min(wanted, _BFC_LARGEST_WASTE) if buffer.start else 0
            trace.region = max(trace.region, address + size + spare)
            continue
        address, size = addresses[index], buffer.bytes + buffer.padding
        if address + size in size_at:
            size += take(address + size)
        if address in start_before:
            address = start_before[address]
            size += take(address)
        give(address, size)


def resident_padding(sizes: Iterable[int]) -> int:
    """The padding of a step's variables: as much again as the largest one below 128 MiB.

    An initializer's temporaries leave a hole of twice the weight's size. Once a bias has taken its
    start, the rest is too small to split, so the next variable of the weight's size gets all of it.
    """
    return max((size for size in sizes if size < _BFC_LARGEST_WASTE), default=0)


def unforeseen_padding(trace: MemoryTrace) -> int:
    """Padding for one activation, which `pad_as_bfc` may miss since it depends on small requests.

    Two freed neighbours of one size leave a hole. If a small request takes its start, a third
    buffer of that size gets all the rest.
    """
    alive = set(trace.alive_at(trace.peak_tick())) - set(trace.arguments)
    counts = Counter(buffer.bytes for buffer in alive if buffer.bytes < _BFC_LARGEST_WASTE)
    largest = max((size for size, count in counts.items() if count >= 3), default=0)
    return max(largest - sum(buffer.padding for buffer in alive), 0)


def heap_gaps(trace: MemoryTrace) -> int:
    """The holes in XLA's one block of temporaries, packed largest first into the tightest gap.

    XLA takes the longest-lived of equal sizes first, but may take one that a loop carries after
    any other. Where such a buffer is among the largest, the opposite order counts too.
    """
    usual = sorted(trace.buffers, key=lambda b: b.start - min(b.end, trace.now))
    most = max((buffer.bytes for buffer in usual), default=0)
    makers = (value.node for b in usual if b.bytes == most for _, value in b.overwrites)
    is_unsure = any(node and node.type == "While" for node in makers)
    height = max(_packed_height(usual), _packed_height(usual[::-1]) if is_unsure else 0)
    return max(height - max(trace.totals()), 0)


def _packed_height(buffers: list[Buffer]) -> int:
    ranked = sorted(buffers, key=lambda buffer: -buffer.bytes)
    large = [b for b in ranked[:_MOST_PACKED] if b.bytes > _NEGLIGIBLE * ranked[0].bytes]
    placed: list[tuple[int, int, Buffer]] = []
    for index, buffer in enumerate(large):
        best, tightest, floor = None, 2**62, 0
        for offset, _, other in placed:
            if other.start < buffer.end and buffer.start < other.end:
                if buffer.bytes <= offset - floor < tightest:
                    best, tightest = floor, offset - floor
                floor = max(floor, offset + other.bytes)
        bisect.insort(placed, (floor if best is None else best, index, buffer))
    return max((offset + buffer.bytes for offset, _, buffer in placed), default=0)
