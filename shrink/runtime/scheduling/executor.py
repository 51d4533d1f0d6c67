"""Runs a model's graph as its schedule says."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, tf_api
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.analysis.locality import Local
from shrink.runtime.analysis.tiled_spans import MOST_NORMALIZATIONS, SpanFinder, TiledSpan
from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.analysis.traits import Effects, Traits, effects_of, traits_of
from shrink.runtime.capture.instructions import Fragment
from shrink.runtime.outgrown import warn_outgrown
from shrink.runtime.plan import Block, Plan
from shrink.runtime.scheduling.calls import NodeRunner, Values
from shrink.runtime.scheduling.chunk import may_chunk, run_chunked
from shrink.runtime.scheduling.head import Head
from shrink.runtime.scheduling.lean_graph import LeanGraph
from shrink.runtime.scheduling.recompute import recompute
from shrink.runtime.scheduling.split import Split, may_split


class Executor:
    """Interprets a plan: runs a graph's nodes in order, and each block in its own way.

    It also keeps what is proved of each node, and runs a block plainly once that no longer holds.
    With the real number of `rows`, as in planning, the proofs are more thorough.
    """

    def __init__(self, graph: Graph, plan: Plan, rows: int | None = None) -> None:
        self.graph, self._plan, self._rows = graph, plan, rows
        self.head_start = plan.schedule.head_start
        self._lean = LeanGraph(graph) if plan.schedule.lean_activations else None
        self._run_node = NodeRunner(plan.schedule.conv_gradients is not False, self._lean)
        self.spans = SpanFinder(graph, self.traits)
        self._effects: dict[Any, Effects] = {}
        self._traits: dict[Any, Traits] = {}
        self._heads: dict[tuple[int, bool], Head] = {}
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
        self.spans.forget()
        for known in (self._effects, self._traits, self._heads):
            known.clear()

    def effects(self, node: Node, training: bool = True) -> Effects:
        if (key := self._condition(node, training)) not in self._effects:
            thorough = self._rows is not None
            self._effects[key] = effects_of(node, self.graph, training, thorough=thorough)
        return self._effects[key]

    def traits(self, node: Node, training: bool = True) -> Traits:
        if (key := self._condition(node, training)) not in self._traits:
            effects, rows = self.effects(node, training), self._rows
            self._traits[key] = traits_of(node, self.graph, training, effects=effects, length=rows)
        return self._traits[key]

    def _condition(self, node: Node, training: bool) -> Any:
        """What a proof depends on. Some of it can change between two steps."""
        if isinstance(node.operation, Fragment):  # identical blocks share their proofs
            tensors = [(t, keras_api.mask_of(t)) for t in self.graph.tensors_of(node.inputs)]
            specs = [(t.shape, t.dtype, mask is not None) for t, mask in tensors]
            return node.operation.key, repr(specs)
        trainable = tuple(layer.trainable for layer in node.layers)
        return node, training, trainable, len(node.variables)

    def local(self, node: Node) -> Local | None:
        return self.spans.local(node)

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
                self._run_node(node, values, training)
            position = block.stop if block else position + 1
            # In eager mode, whatever stays in `values` stays in memory.
            for value_id in [s for s in values if last_use.get(s, stop) < position]:
                if value_id not in needed and value_id not in self.graph.inputs:
                    del values[value_id]

    def _run_block(self, block: Block, values: Values, training: bool | None) -> None:
        nodes, span = self.graph.nodes[block.start : block.stop], self._tiled_span(block)
        inside = list(span.looped) if span else nodes
        if cause := self._obstacle(block, span, inside, training) or _forward_mode(nodes, values):
            if training:
                warn_outgrown(cause)
            self._run_span(block.start, block.stop, block.inner, values, training, {})
            return
        variables = [v for node in inside for v in self.effects(node, bool(training)).variables]
        if block.is_stock_chunk:
            run_chunked(nodes[0], values, block, variables, training, is_lean=bool(self._lean))
        elif block.kind == "chunk":
            self._chunk(block, values, training)
        elif block.kind == "split":
            Split(block, self.graph, span, variables, training, self._run_node).run(values)
        else:
            self._recompute(block, variables, values, training)

    def _obstacle(
        self, block: Block, span: TiledSpan | None, nodes: Sequence[Node], training: bool | None
    ) -> str:
        """Why the block would not be exact. A layer can change after planning, as by unfreezing."""
        if span is None and block.kind == "split" and any(block.tile):
            name = self.graph.nodes[min(self.longest_stretch(block.start), block.stop - 1)].name
            return f"the layer '{name}' can no longer run in tiles"
        for node in nodes:
            reason = self.effects(node, bool(training)).why_not_replayable
            if not reason and (block.kind == "split" or block.is_stock_chunk):
                traits = self.traits(node, bool(training))
                if block.kind == "chunk":
                    is_exact = may_chunk(node, traits)
                else:
                    is_exact = may_split(node, traits, training)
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
        run, nodes = self.as_function(block, training), self.graph.nodes[block.start : block.stop]
        layers = [layer for node in nodes for layer in node.layers]
        inputs, lean = [values[value_id] for value_id in live_in], self._lean
        kept = lean.kept(live_out, nodes if block.keeps_products else ()) if lean else ()
        outputs = recompute(run, inputs, layers, variables, kept=kept)
        values.update(zip(live_out, outputs, strict=True))

    def _chunk(self, block: Block, values: Values, training: bool | None) -> None:
        # Only a model with such a block loads the private APIs that running operations takes.
        from shrink.runtime.scheduling.stretch import run_in_chunks

        assert block.axis is not None and block.length is not None
        live_in, live_out = self.graph.boundary(block.start, block.stop)
        run, inputs = self.as_function(block, training), [values[each] for each in live_in]
        try:
            outputs = run_in_chunks(run, inputs, block.axis, block.length, is_lean=bool(self._lean))
        except UntraceableError as error:
            if training:
                name = self.graph.nodes[block.start].name
                warn_outgrown(f"the layers from '{name}' can no longer run in chunks, as {error}")
            outputs = run(inputs)
        values.update(zip(live_out, outputs, strict=True))

    def as_function(self, block: Block, training: bool | None) -> Callable[[list[Any]], list[Any]]:
        """From the block's live-in values to its live-out ones, with the blocks inside it."""
        live_in, live_out = self.graph.boundary(block.start, block.stop)

        def run(inputs: list[Any]) -> list[Any]:
            inner = dict(zip(live_in, inputs, strict=True))
            self._run_span(block.start, block.stop, block.inner, inner, training, {})
            return [inner[value_id] for value_id in live_out]

        return run

    def head(self, start: int, training: bool) -> Head:
        """The nodes from `start` on, to be run with the loss on some positions at a time."""
        if (start, training) not in self._heads:
            self._heads[start, training] = Head(self.graph, start, training)
        return self._heads[start, training]

    def _tiled_span(self, block: Block) -> TiledSpan | None:
        is_tiled = block.kind == "split" and any(block.tile)
        span = self.spans.span(block.start, block.stop, len(block.tile)) if is_tiled else None
        return None if span is None or any(block.tile[: span.axes.start - 1]) else span

    def _outgrows_plan(self, inputs: Sequence[Any]) -> bool:
        """Whether an image may be larger than planned, which a free size allows."""
        allowance = self._plan.allowance
        end = None if True in self.spans.layouts else -1  # the last axis may be a spatial one
        return allowance is not None and any(
            size is None or size > planned
            for tensor, shape in zip(inputs, allowance.input_shapes, strict=True)
            if tensor is not None and len(shape) > 1
            for size, planned in zip(tensor.shape[1:end], shape, strict=False)
        )

    def widest_tiles(self) -> tuple[Block, ...]:
        """For inference on larger inputs: every local stretch, whole, in tiles of planned size."""
        sides, planned = self._planned_sides(), self._plan.schedule.blocks
        blocks, start = [block for block in planned if block.kind == "chunk"], 0
        while start < len(self.graph.nodes):
            stop = self.longest_stretch(start, len(sides))
            stop = min([stop, *(b.start for b in blocks if b.kind == "chunk" and b.start >= start)])
            span = self.spans.span(start, stop)
            norms = [node for node, local in span.looped.items() if local.groups] if span else []
            if len(norms) > MOST_NORMALIZATIONS:
                stop = self.graph.nodes.index(norms[MOST_NORMALIZATIONS])
                span = self.spans.span(start, stop)
            if span and any(map(_has_reach, span.looped.values())) and _has_one_scale(span):
                blocks.append(Block("split", start, stop, rows=1, tile=span.as_tile(sides)))
            start = max(stop, start + 1)
        return tuple(blocks)

    def _planned_sides(self) -> tuple[int, ...]:
        """Of a tile that is no larger than the plan's, and half as long as the planned image."""
        if self._plan.allowance is None:
            return ()
        pairs = zip(self._plan.allowance.input_shapes, self.graph.inputs, strict=True)
        shape, image = max(pairs, key=lambda pair: len(pair[0]))
        is_first = True in self.spans.layouts and self.graph.tensors[image].shape[-1] is None
        sizes = shape[1:] if is_first else shape[:-1]
        lengths = [len(sizes) + channels_first for channels_first in self.spans.layouts]
        tiles = [block.tile for block in self._plan.schedule.blocks if len(block.tile) in lengths]
        return tuple(
            max(1, min([size // 2, *(tile[axis] or size for tile in tiles)]))
            for axis, size in enumerate(sizes, -len(sizes))
        )

    def longest_stretch(self, start: int, rank: int | None = None) -> int:
        """The end of the run of local and hoisted nodes that begins at `start`."""
        return self.spans.longest(start, rank)


def _forward_mode(nodes: Sequence[Node], values: Values) -> str:
    """A block has a gradient, but no tangent."""
    read = [values.get(value_id) for node in nodes for value_id in node.inputs]
    stored = (keras_api.storage_of(variable) for node in nodes for variable in node.variables)
    read += [
        each.handle for each in stored if not isinstance(each, tf.distribute.DistributedValues)
    ]
    is_followed = tf_api.has_tangents([each for each in read if isinstance(each, tf.Tensor)])
    return "a ForwardAccumulator follows its layers, which then run plainly" if is_followed else ""


def _has_reach(local: Local) -> bool:
    return any(dataclasses.astuple(reach) != (1, 1, 0, 0, 0) for reach in local.reaches)


def _has_one_scale(span: TiledSpan) -> bool:
    return all(span.extents(axis, lambda *_: 1) is not None for axis in span.axes)
