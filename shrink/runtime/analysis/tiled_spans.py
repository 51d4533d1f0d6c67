"""Which spans of nodes can run in tiles, and in which layout.

A node without a spatial input or output, such as a Dense layer on a time embedding, is hoisted: it
runs once before the loop over the tiles, which all read its result whole.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.analysis.locality import (
    Local,
    has_channels_first,
    links_along,
    locality,
    spatial_among,
)
from shrink.runtime.analysis.traits import Traits
from shrink.runtime.tiling.windows import Extent, Link, Size, measure, sources_of

# Each level of normalization in a block adds two loops over it to the traced step.
MOST_NORMALIZATIONS = 3


@dataclass(frozen=True, eq=False)
class TiledSpan:
    """A span that can run in tiles. Axes count as a tensor's do, from the batch's."""

    graph: Graph
    hoisted: tuple[Node, ...]
    looped: Mapping[Node, Local]  # in order
    axes: range  # the spatial ones

    @property
    def channel_axis(self) -> int:
        return 1 if self.axes.start > 1 else self.axes.stop

    def links(self, axis: int) -> list[Link]:
        nodes, locals_ = list(self.looped), list(self.looped.values())
        return links_along(axis - self.axes.start, nodes, locals_, self.graph)

    def extents(self, axis: int, size: Callable[[int, int], Size]) -> dict[int, Extent] | None:
        """From the `size` of a live-in value on an axis. None if the scales conflict."""
        links = self.links(axis)
        return measure(links, {each: size(each, axis) for each in sorted(sources_of(links))})

    def as_tile(self, sides: tuple[int | None, ...]) -> tuple[int | None, ...]:
        """`Block.tile` for these sides. It starts at axis 1, so channels there stay whole."""
        return (None,) * (self.axes.start - 1) + sides


class SpanFinder:
    """Keeps each node's locality in both layouts. All nodes of a span share one layout."""

    def __init__(self, graph: Graph, traits: Callable[[Node, bool], Traits]) -> None:
        self._graph, self._traits = graph, traits
        self._locals: dict[tuple[Node, bool], Local | None] = {}

    def forget(self) -> None:
        self._locals.clear()

    @property
    def layouts(self) -> tuple[bool, ...]:
        """The values of `channels_first` that are worth a proof."""
        is_used = any(has_channels_first(node.operation) for node in self._graph.nodes)
        return (False, True) if is_used else (False,)

    def local(self, node: Node, channels_first: bool = False) -> Local | None:
        if (node, channels_first) not in self._locals:
            self._locals[node, channels_first] = locality(node, self._graph, channels_first)
        return self._locals[node, channels_first]

    def may_hoist(self, node: Node, channels_first: bool) -> bool:
        """It must change no state, since it runs ahead of the nodes before it."""
        if spatial_among((*node.inputs, *node.outputs), self._graph, channels_first):
            return False
        modes = (self._traits(node, training) for training in (True, False))
        return all(traits.independent and traits.replayable for traits in modes)

    def longest(self, start: int, rank: int | None = None) -> int:
        """The end of the longest span that begins at `start`, with `rank` spatial axes."""
        count = len(self._graph.nodes)
        spans = (list(self._walk(start, count, layout, rank)) for layout in self.layouts)
        return start + max((len(span) for span in spans if any(span)), default=0)

    def span(self, start: int, stop: int, axes: int | None = None) -> TiledSpan | None:
        """None unless the nodes can run in tiles. `axes` is the length of a `Block.tile`."""
        nodes = self._graph.nodes[start:stop]
        for channels_first in self.layouts:
            found = list(self._walk(start, stop, channels_first))
            if len(found) < len(nodes) or not any(found):
                continue
            looped = {node: local for node, local in zip(nodes, found, strict=True) if local}
            first = 2 if channels_first else 1
            last = first + len(next(iter(looped.values())).reaches)
            if axes is None or axes == last - 1 or (axes < last and not channels_first):
                hoisted = tuple(node for node in nodes if node not in looped)
                return TiledSpan(self._graph, hoisted, looped, range(first, last))
        return None

    def _walk(
        self, start: int, stop: int, channels_first: bool, rank: int | None = None
    ) -> Iterator[Local | None]:
        """Each node's locality, or None if it is hoisted, until one cannot join the span."""
        pooled: set[int] = set()  # these exist only after the loop
        for node in self._graph.nodes[start:stop]:
            if not pooled.isdisjoint(node.inputs):
                return
            local = self.local(node, channels_first)
            if local is None:
                if not self.may_hoist(node, channels_first):
                    return
            elif len(local.reaches) != (rank := rank or len(local.reaches)):
                return
            elif local.role.startswith("global"):
                pooled.update(node.outputs)
            yield local
