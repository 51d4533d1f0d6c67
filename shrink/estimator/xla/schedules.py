"""The three orders that XLA tries for a computation, of which it keeps the smallest."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from shrink.estimator.program.nodes import Value, post_order
from shrink.estimator.xla.kernels import Computation, Kernel, Kind

# The greedy order makes zeros early when every other ready kernel would allocate more. The real XLA
# does so more often, since it has more multi-output fusions, so zeros count at this share.
_EAGER_ZEROS = 0.75


def candidates(computation: Computation) -> Iterator[list[Kernel]]:
    graph = _Dependencies(computation)
    yield graph.greedy()
    yield graph.depth_first(graph.weights().__getitem__)
    yield graph.depth_first(None)


def barrier_aliases(computation: Computation) -> dict[Value, Value]:
    """For each result of a barrier, the value whose buffer it shares."""
    aliases: dict[Value, Value] = {}
    for kernel in computation.kernels:
        if kernel.kind is Kind.BARRIER:
            for result, value in zip(kernel.outputs, kernel.updates, strict=True):
                aliases[result] = aliases.get(value, value)
    return aliases


class _Dependencies:
    """The dependency graph of a computation's kernels, and ways to order it."""

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.kernels = computation.kernels
        self.producers = {value: kernel for kernel in self.kernels for value in kernel.outputs}
        self.before = {kernel: self._producers_of(kernel.reads) for kernel in self.kernels}
        self.after: dict[Kernel, list[Kernel]] = {kernel: [] for kernel in self.kernels}
        for kernel, earlier in self.before.items():
            for producer in earlier:
                self.after[producer].append(kernel)

    def _producers_of(self, values: Any) -> list[Kernel]:
        return list(dict.fromkeys(self.producers[v] for v in values if v in self.producers))

    def greedy(self) -> list[Kernel]:
        """Always run the ready kernel that frees the most bytes, less those that it defines."""
        aliases = barrier_aliases(self.computation)
        uses: dict[Kernel, list[Value]] = {}
        unread: dict[Value, dict[Kernel | None, None]] = {}
        for kernel in self.kernels:
            values = dict.fromkeys(aliases.get(value, value) for value in kernel.reads)
            uses[kernel] = [value for value in values if value in self.producers]
            for value in uses[kernel]:
                unread.setdefault(value, {})[kernel] = None
        for value in self.computation.results:
            unread.setdefault(aliases.get(value, value), {})[None] = None
        waiting = {kernel: len(earlier) for kernel, earlier in self.before.items()}
        queue: list[tuple[float, int, int, Kernel]] = []
        order: dict[Kernel, None] = {}
        stamps = itertools.count()

        def enqueue(kernel: Kernel) -> None:
            defined = kernel.scratch + sum(value.bytes for value in kernel.outputs)
            freed = sum(value.bytes for value in uses[kernel] if len(unread[value]) == 1)
            growth: float = 0 if kernel.kind is Kind.BARRIER else defined - freed
            growth *= 1 if kernel.reads else _EAGER_ZEROS
            if len(kernel.outputs) == 1 and kernel.outputs[0].size == 1:
                growth = -math.inf
            heapq.heappush(queue, (growth, -len(self.after[kernel]), -next(stamps), kernel))

        for kernel in self.kernels:
            if not waiting[kernel]:
                enqueue(kernel)
        while queue:
            kernel = heapq.heappop(queue)[-1]
            if kernel in order:
                continue
            order[kernel] = None
            for value in uses[kernel]:
                del unread[value][kernel]
            for follower in self.after[kernel]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    enqueue(follower)
            for value in uses[kernel]:
                if len(unread[value]) == 1:
                    (last,) = unread[value]
                    if last is not None and not waiting[last]:
                        enqueue(last)
        return list(order)

    def weights(self) -> dict[Kernel, tuple[int, int]]:
        """Sort keys that put first the kernels with much fan-out and many bytes upstream."""
        weights: dict[Kernel, tuple[int, int]] = {}
        all_bytes = 0
        for kernel in self.depth_first(None):
            size = sum(value.bytes for value in kernel.outputs)
            all_bytes += size
            fan_out = max(len(self.after[kernel]) - 1, 0)
            for producer in self.before[kernel]:
                fan_out -= weights[producer][0]
                size -= weights[producer][1]
            weights[kernel] = (-min(fan_out, len(self.kernels)), -min(size, all_bytes))
        return weights

    def depth_first(self, key: Callable[[Kernel], Any] | None) -> list[Kernel]:
        """Each kernel as late as the results allow, its producers taken in the order of `key`."""

        def ordered(kernels: list[Kernel]) -> list[Kernel]:
            return sorted(kernels, key=key) if key else kernels

        roots = ordered(self._producers_of(self.computation.results))
        return list(post_order(roots, lambda kernel: ordered(self.before[kernel])))
