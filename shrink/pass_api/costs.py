"""A training step as numbers, and what running a span of it plainly costs.

This model only ranks schedules. The chosen one is traced and estimated before it is believed.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_SCALED = (
    *("residuals", "forward_work", "backward_work", "output_bytes"),
    *("forward_seconds", "backward_seconds"),
)
_LAST_NODES = 6  # of a span, among which those that need no second run are looked for


@dataclass(frozen=True)
class NodeCost:
    """One call of a layer. Values are named by their ids, and amounts are bytes."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    saved: tuple[int, ...] = ()  # of those, what its backward pass reads
    residuals: float = 0  # what else it keeps for that
    forward_work: float = 0
    backward_work: float = 0
    forward_seconds: float = 0
    backward_seconds: float = 0
    weight_gradients: float = 0
    normalizes: bool = False  # by the statistics of the batch
    # What its kernels take while they run on so many rows, and on such a share of each sample.
    scratch: Callable[[float, float], float] = lambda rows, share: 0
    output_bytes: float = 0
    # A checkpointed segment that ends with it keeps what its backward pass reads of its result.
    outlasts_block: bool = False
    is_product: bool = False  # such a segment can keep its result, and then skip it


@dataclass(frozen=True)
class Chain:
    """The model's nodes in the order in which they run, at one number of rows."""

    nodes: Sequence[NodeCost]
    sizes: Mapping[int, float]  # of the tensors that nodes make
    differentiable: frozenset[int]
    outputs: frozenset[int]
    rows: float


@dataclass(frozen=True)
class LayerProfile:
    """What every node costs at two batch sizes. Each amount is taken to be linear in the rows."""

    low: Chain
    high: Chain
    batch_size: int
    resident_bytes: int  # weights, optimizer state and the batch
    update_copies: float  # of a weight's gradient that its update takes at once
    loop_seconds: float  # that one iteration of a loop costs
    bytes_per_second: float
    slowest: float = 100  # times the plain step, beyond which a schedule is of no use

    def accumulation_seconds(self, gradient_bytes: float) -> float:
        """Adding to a sum reads two tensors, and writes one."""
        return 3 * gradient_bytes / self.bytes_per_second

    def at(self, rows: float) -> Chain:
        position = (rows - self.low.rows) / (self.high.rows - self.low.rows)

        def between(low: float, high: float) -> Any:
            return max(0.0, low + position * (high - low))

        nodes = [
            dataclasses.replace(
                high, **{name: between(getattr(low, name), getattr(high, name)) for name in _SCALED}
            )
            for low, high in zip(self.low.nodes, self.high.nodes, strict=True)
        ]
        sizes = {key: between(self.low.sizes[key], size) for key, size in self.high.sizes.items()}
        return dataclasses.replace(self.high, nodes=nodes, sizes=sizes, rows=rows)


@dataclass(frozen=True)
class PlainCost:
    """A span run as Keras runs it. What earlier spans hold is not counted."""

    peak: float  # over its forward and backward passes
    bare_peak: float  # without scratch and the updates' copies
    retained: float  # while later spans run
    live_out: float  # the part of that which later spans read


class Spans:
    """The costs of a chain's spans. A span is the nodes from `start` up to `stop`."""

    def __init__(self, chain: Chain, update_bytes: Sequence[float]) -> None:
        self.chain, self._update_bytes = chain, update_bytes
        nodes, self._plain = chain.nodes, dict[int, list[PlainCost]]()
        self._made = {value_id: i for i, node in enumerate(nodes) for value_id in node.outputs}
        self._last = dict(self._made)
        self._last.update({s: i for i, n in enumerate(nodes) for s in n.inputs if s in self._made})
        self._last.update(dict.fromkeys(chain.outputs & self._made.keys(), len(nodes)))
        # By cut: the bytes of the values that are live there, and of their gradients.
        self.live_at_cut, self.gradients = [0.0], [0.0]
        self._ending: list[list[int]] = [[] for _ in range(len(nodes) + 1)]
        for value_id, last in self._last.items():
            self._ending[last].append(value_id)
        for index, node in enumerate(nodes):
            made, ended = node.outputs, self._ending[index]
            self.live_at_cut.append(self.live_at_cut[-1] + self._bytes(made) - self._bytes(ended))
            self.gradients.append(self.gradients[-1] + self._grads(made) - self._grads(ended))
        self._forward = [0.0, *itertools.accumulate(node.forward_seconds for node in nodes)]
        self._backward = [0.0, *itertools.accumulate(node.backward_seconds for node in nodes)]
        self._weights = [0.0, *itertools.accumulate(node.weight_gradients for node in nodes)]

    def forward(self, start: int, stop: int) -> float:
        return self._forward[stop] - self._forward[start]

    def forward_again(self, start: int, stop: int, *, is_checkpoint: bool = False) -> float:
        """The forward pass, less the last nodes whose results no gradient in the span reads."""
        first, needed = max(start, stop - _LAST_NODES), set[int]()
        seconds = self.forward(start, first)
        for node in reversed(self.chain.nodes[first:stop]):
            is_live_out = any(self._last[value_id] >= stop for value_id in node.outputs)
            own = set(node.outputs).intersection(node.saved)
            if is_checkpoint and node.outlasts_block and is_live_out:
                runs = not own and not needed.isdisjoint(node.outputs)
            else:
                runs = bool(node.residuals or own) or not needed.isdisjoint(node.outputs)
            needed.update(node.inputs if runs else node.saved)
            seconds += node.forward_seconds if runs else 0
        return seconds

    def backward(self, start: int, stop: int) -> float:
        return self._backward[stop] - self._backward[start]

    def seconds(self, start: int, stop: int) -> float:
        return self.forward(start, stop) + self.backward(start, stop)

    def weight_gradients(self, start: int, stop: int) -> float:
        return self._weights[stop] - self._weights[start]

    def entering_gradients(self, start: int, stop: int) -> float:
        """The gradients that a span adds for its live-in values."""
        read = {value_id for node in self.chain.nodes[start:stop] for value_id in node.inputs}
        return self._grads([each for each in read if self._made.get(each, stop) < start])

    def plain(self, start: int, stop: int) -> PlainCost:
        if start not in self._plain:
            self._plain[start] = self._plain_from(start)
        return self._plain[start][stop - start - 1]

    def _plain_from(self, start: int) -> list[PlainCost]:
        saved: set[int] = set()
        kept = live = live_and_saved = peak = bare_peak = 0.0
        results = []
        for index, node in enumerate(self.chain.nodes[start:], start):
            own = [s for s in set(node.saved) - saved if self._made.get(s, -1) >= start]
            saved.update(own)
            kept += self._bytes(own) + node.residuals
            live += self._bytes(node.outputs)
            live_and_saved += self._bytes(own)
            forward = kept + live - live_and_saved + node.forward_work
            fresh = self._grads([s for s in self._ending[index] if s in node.inputs])
            backward = kept + self.gradients[index + 1] + fresh + node.backward_work
            extra = node.scratch(self.chain.rows, 1) + self._update_bytes[index]
            peak = max(peak, forward, backward + extra)
            bare_peak = max(bare_peak, forward, backward)
            ended = [value_id for value_id in self._ending[index] if self._made[value_id] >= start]
            live -= self._bytes(ended)
            live_and_saved -= self._bytes([value_id for value_id in ended if value_id in saved])
            results.append(PlainCost(peak, bare_peak, kept + live - live_and_saved, live))
        return results

    def _bytes(self, value_ids: Sequence[int]) -> float:
        return sum(self.chain.sizes[value_id] for value_id in value_ids)

    def _grads(self, value_ids: Sequence[int]) -> float:
        return self._bytes([each for each in value_ids if each in self.chain.differentiable])
