"""Runs a model's graph as its schedule says."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from shrink.internals import keras_api
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.analysis.locality import Local, links_along, locality, spatial_among
from shrink.runtime.analysis.traits import Effects, Traits, effects_of, traits_of
from shrink.runtime.outgrown import warn_outgrown
from shrink.runtime.plan import Block, Plan
from shrink.runtime.scheduling.calls import Values, run_node
from shrink.runtime.scheduling.chunk import may_chunk, run_chunked
from shrink.runtime.scheduling.recompute import recompute
from shrink.runtime.scheduling.split import Split, may_split
from shrink.runtime.tiling.windows import measure


class Executor:
    """Interprets a plan: runs a graph's nodes in order, and each block in its own way.

    It also keeps what is proved of each node, and runs a block plainly once that no longer holds.
    With the real number of `rows`, as in planning, the proofs are more thorough.
    """

    def __init__(self, graph: Graph, plan: Plan, rows: int | None = None) -> None:
        self.graph, self._plan, self._rows = graph, plan, rows
        self._conv_gradients = plan.schedule.conv_gradients is not False
        self._locals: dict[Node, Local | None] = {}
        self._effects: dict[Any, Effects] = {}
        self._traits: dict[Any, Traits] = {}
        if plan.order:
            by_name = {node.name: node for node in self.graph.nodes}
            if set(by_name) != set(plan.order):
                changed = sorted(set(by_name) ^ set(plan.order))[:3]
                raise ValueError(
                    f"The model's layers are not those that shrink planned for: {changed} differ. "
                    "Call shrink.rewrite on it again."
                )
            self.graph.nodes = [by_name[name] for name in plan.order]

    def forget_proofs(self) -> None:
        for known in (self._locals, self._effects, self._traits):
            known.clear()

    def effects(self, node: Node, training: bool = True) -> Effects:
        if (key := _condition(node, training)) not in self._effects:
            thorough = self._rows is not None
            self._effects[key] = effects_of(node, self.graph, training, thorough=thorough)
        return self._effects[key]

    def traits(self, node: Node, training: bool = True) -> Traits:
        if (key := _condition(node, training)) not in self._traits:
            effects, rows = self.effects(node, training), self._rows
            self._traits[key] = traits_of(node, self.graph, training, effects=effects, length=rows)
        return self._traits[key]

    def local(self, node: Node) -> Local | None:
        if node not in self._locals:
            self._locals[node] = locality(node, self.graph)
        return self._locals[node]

    def run(
        self,
        inputs: Sequence[Any],
        training: bool | None,
        stop: int | None = None,
        replaced: Mapping[Node, Callable[[Values], None]] | None = None,
    ) -> Values:
        """Run the nodes before `stop`. Outside blocks, `replaced` nodes run another way."""
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        blocks = self._plan.schedule.blocks
        if not training and stop is None and self._outgrows_plan(inputs):
            blocks = self.widest_tiles()
        stop = len(self.graph.nodes) if stop is None else stop
        self._run_span(0, stop, blocks, values, training, replaced or {})
        return values

    def _run_span(
        self,
        position: int,
        stop: int,
        blocks: Sequence[Block],
        values: Values,
        training: bool | None,
        replaced: Mapping[Node, Callable[[Values], None]],
    ) -> None:
        starts = {block.start: block for block in blocks}
        needed = set(self.graph.boundary(0, stop)[1])
        last_use = {read: i for i, n in enumerate(self.graph.nodes[:stop]) for read in n.inputs}
        while position < stop:
            node, block = self.graph.nodes[position], starts.get(position)
            if block:
                self._run_block(block, values, training)
            elif node in replaced:
                replaced[node](values)
            else:
                run_node(node, values, training, self._conv_gradients)
            position = block.stop if block else position + 1
            # In eager mode, whatever stays in `values` stays in memory.
            for value_id in [s for s in values if last_use.get(s, stop) < position]:
                if value_id not in needed and value_id not in self.graph.inputs:
                    del values[value_id]

    def _run_block(self, block: Block, values: Values, training: bool | None) -> None:
        nodes = self.graph.nodes[block.start : block.stop]
        if cause := self._obstacle(block, nodes, training):
            if training:
                warn_outgrown(cause)
            self._run_span(block.start, block.stop, block.inner, values, training, {})
            return
        variables = [v for node in nodes for v in self.effects(node, bool(training)).variables]
        if block.kind == "chunk":
            run_chunked(nodes[0], values, block, variables, training)
        elif block.kind == "split":
            locals_ = [local for node in nodes if any(block.tile) and (local := self.local(node))]
            Split(block, self.graph, locals_, variables, training, self._conv_gradients).run(values)
        else:
            self._recompute(block, variables, values, training)

    def _obstacle(self, block: Block, nodes: Sequence[Node], training: bool | None) -> str:
        """Why the block would not be exact. A layer can change after planning, as by unfreezing."""
        for node in nodes:
            reason = self.effects(node, bool(training)).why_not_replayable
            if not reason and block.kind != "recompute":
                traits = self.traits(node, bool(training))
                if block.kind == "chunk":
                    is_exact = may_chunk(node, traits)
                else:
                    is_exact = may_split(node, traits, training)
                    is_exact = is_exact and not (any(block.tile) and self.local(node) is None)
                reason = "" if is_exact else traits.why_coupled or "it has changed"
            if reason:
                return f"the layer '{node.name}' can no longer run in parts or twice, as {reason}"
        return ""

    def _recompute(
        self,
        block: Block,
        variables: Sequence[keras.Variable],
        values: Values,
        training: bool | None,
    ) -> None:
        live_in, live_out = self.graph.boundary(block.start, block.stop)

        def run(inputs: list[Any]) -> list[Any]:
            inner = dict(zip(live_in, inputs, strict=True))
            self._run_span(block.start, block.stop, block.inner, inner, training, {})
            return [inner[value_id] for value_id in live_out]

        nodes = self.graph.nodes[block.start : block.stop]
        layers = [layer for node in nodes for layer in keras_api.all_layers(node.operation)]
        outputs = recompute(run, [values[value_id] for value_id in live_in], layers, variables)
        values.update(zip(live_out, outputs, strict=True))

    def _outgrows_plan(self, inputs: Sequence[Any]) -> bool:
        """Whether an image may be larger than planned, which a free size allows."""
        allowance = self._plan.allowance
        return allowance is not None and any(
            size is None or size > planned
            for tensor, shape in zip(inputs, allowance.input_shapes, strict=True)
            if tensor is not None and len(shape) > 1
            for size, planned in zip(tensor.shape[1:-1], shape, strict=False)
        )

    def widest_tiles(self) -> tuple[Block, ...]:
        """For inference on larger inputs: every local stretch, whole, in tiles of planned size."""
        allowance, planned = self._plan.allowance, self._plan.schedule.blocks
        shape = max(allowance.input_shapes, key=len) if allowance else ()
        tiles = [block.tile for block in planned if len(block.tile) == len(shape) - 1]
        tile = tuple(
            max(1, min([size // 2, *(tile[axis] or size for tile in tiles)]))
            for axis, size in enumerate(shape[:-1])
        )
        blocks, start = [block for block in planned if block.kind == "chunk"], 0
        while start < len(self.graph.nodes):
            stop = self.longest_stretch(start, len(tile))
            stop = min([stop, *(b.start for b in blocks if b.kind == "chunk" and b.start >= start)])
            stretch = self.graph.nodes[start:stop]
            has_reach = any(_has_reach(self.local(node)) for node in stretch)
            if has_reach and self.is_tileable(start, stop):
                blocks.append(Block("split", start, stop, rows=1, tile=tile))
            start = max(stop, start + 1)
        return tuple(blocks)

    def longest_stretch(self, start: int, rank: int | None = None) -> int:
        """The end of the run of local nodes that begins at `start`."""
        pooled: set[int] = set()
        for position, node in enumerate(self.graph.nodes[start:], start):
            local = self.local(node)
            if local is None or len(local.reaches) != (rank := rank or len(local.reaches)):
                return position
            if not pooled.isdisjoint(node.inputs):
                return position
            if local.role.startswith("global"):
                pooled.update(node.outputs)
        return len(self.graph.nodes)

    def is_tileable(self, start: int, stop: int) -> bool:
        """Whether a run of local nodes has consistent scales on every axis."""
        nodes = self.graph.nodes[start:stop]
        locals_ = [local for node in nodes if (local := self.local(node))]
        live_in = self.graph.boundary(start, stop)[0]
        sizes = dict.fromkeys(spatial_among(live_in, self.graph), 1)
        return all(
            measure(links_along(axis, nodes, locals_, self.graph), sizes) is not None
            for axis in range(len(locals_[0].reaches))
        )


def _condition(node: Node, training: bool) -> Any:
    """What a proof depends on that can change between two steps."""
    trainable = tuple(layer.trainable for layer in keras_api.all_layers(node.operation))
    return node, training, trainable, len(node.variables)


def _has_reach(local: Local | None) -> bool:
    return local is not None and any(
        dataclasses.astuple(reach) != (1, 1, 0, 0, 0) for reach in local.reaches
    )
