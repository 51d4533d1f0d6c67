"""Runs a stretch of nodes on one micro-batch, or on one spatial tile, at a time."""

import contextlib
import math
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.analysis.locality import has_channels_first
from shrink.runtime.analysis.stock import is_plain
from shrink.runtime.analysis.tiled_spans import TiledSpan
from shrink.runtime.analysis.traits import Traits, takes_batch_statistics
from shrink.runtime.plan import Block
from shrink.runtime.scheduling import convolution
from shrink.runtime.scheduling.calls import NodeRunner
from shrink.runtime.scheduling.dropout import dropout_in_tile, fused_dropout
from shrink.runtime.tiling.grid import Piece, Placement
from shrink.runtime.tiling.piecewise import Piecewise
from shrink.runtime.tiling.statistics import BatchStatistic, GroupStatistic, Moments, Statistic
from shrink.runtime.tiling.windows import Extent, divide, size_of


def may_split(node: Node, traits: Traits, training: bool | None) -> bool:
    """Whether a node may be part of a split block, whose tiles overlap and run repeatedly."""
    exact = traits.independent or (
        takes_batch_statistics(node, training)
        and traits.normalizes
        and not getattr(node.operation, "renorm", False)
        and not traits.masked
    )
    sparse_gradient = traits.gathers and any(variable.trainable for variable in traits.variables)
    return exact and traits.replayable and not (traits.auxiliary_loss or sparse_gradient)


def is_bare_convolution(node: Node) -> bool:
    """Alone in a block, it need not run twice: its linear part's gradients do not read its result.

    That takes the scratch memory of the CPU's gradient kernels away at little cost.
    """
    layer = node.operation
    plain = type(layer) in (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
    plain = plain and is_plain(layer) and not has_channels_first(layer)
    return plain and layer.compute_dtype == layer.variable_dtype and layer.padding != "causal"


class Split:
    """One call of a split block. `span` describes its nodes where it is tiled."""

    def __init__(
        self,
        block: Block,
        graph: Graph,
        span: TiledSpan | None,
        variables: Sequence[keras.Variable],
        training: bool | None,
        run_node: NodeRunner,
    ) -> None:
        self._block, self._graph, self._training = block, graph, training
        self._variables, self._run_node = variables, run_node
        self._span, self._locals = span, span.looped if span else {}
        self._nodes = list(self._locals) or graph.nodes[block.start : block.stop]
        self._roles = {node: local.role for node, local in self._locals.items()}
        made = {value_id for node in self._nodes for value_id in node.outputs}
        read = dict.fromkeys(value_id for node in self._nodes for value_id in node.inputs)
        self._live_in = [value_id for value_id in read if value_id not in made]
        self._live_out = [v for v in graph.boundary(block.start, block.stop)[1] if v in made]
        self._value_ids = [*self._live_in, *(made for node in self._nodes for made in node.outputs)]
        self._pooled = {
            node.outputs[0]: node for node, role in self._roles.items() if role.startswith("global")
        }

    def run(self, values: MutableMapping[int, Any]) -> None:
        for node in self._span.hoisted if self._span else ():
            self._run_node(node, values, self._training)
        extents = self._extents(values)
        sizes = {0: self._block.rows, **dict(enumerate(self._block.tile, start=1))}
        divisions = {axis: divide(extents[axis].values(), sizes[axis] or 1) for axis in extents}
        self._placements: dict[int, Placement] = {
            value_id: {
                axis: along[value_id] for axis, along in extents.items() if value_id in along
            }
            for value_id in self._value_ids
        }
        for value_id in self._pooled:
            self._placements[value_id] = {0: extents[0][value_id]} if 0 in extents else {}
        self._statistics = {
            node: statistic for node in self._nodes if (statistic := self._statistic(node, values))
        }
        levels = normalization_levels(self._nodes, set(self._statistics))
        bare = self._locals and len(self._nodes) == 1 and is_bare_convolution(self._nodes[0])
        piecewise = Piecewise(
            (lambda piece, inputs, moments: (self._convolve(inputs), {})) if bare else self._body,
            divisions,
            [self._placements[value_id] for value_id in self._live_in],
            [self._placements[value_id] for value_id in self._live_out],
            self._variables,
            [[self._statistics[node] for node in level] for level in levels],
            seeds_differ=not self._locals,
        )
        inputs = [_sliceable(values[each], self._placements[each]) for each in self._live_in]
        if bare:
            (linear,) = piecewise(inputs, lambda: self._convolve(inputs))
            values[self._live_out[0]] = convolution.finish(self._nodes[0].operation, linear)
            return
        for value_id, output in zip(self._live_out, piecewise(inputs), strict=True):
            pool = self._pooled.get(value_id)
            values[value_id] = self._finish_pool(pool, output) if pool else output
        for statistic in self._statistics.values():
            if isinstance(statistic, BatchStatistic):
                _update_moving_statistics(statistic.layer, *piecewise.moments[statistic])

    def _statistic(self, node: Node, values: Mapping[int, Any]) -> Statistic | None:
        """What must be gathered for the node. A micro-batch holds all of a sample's own."""
        if takes_batch_statistics(node, self._training):
            is_lean = self._run_node.lean is not None
            return BatchStatistic(node.operation, self._placements[node.inputs[0]], is_lean)
        if self._span is None or not (groups := self._locals[node].groups):
            return None
        x, axis = self._graph.tensors[node.inputs[0]], self._span.channel_axis
        image = self._span.links(self._span.axes.start)[0].inputs[0]
        return GroupStatistic(
            node.operation,
            self._placements[node.inputs[0]],
            rows=size_of(values[image], 0),
            groups=groups,
            channels=x.shape[axis],
            channel_axis=axis,
            dtype=tf.float64 if x.dtype == "float64" else tf.float32,
        )

    def _convolve(self, inputs: Sequence[Any]) -> list[Any]:
        layer, own = self._nodes[0].operation, self._run_node.conv_gradients
        return [convolution.convolve(layer, inputs[0], own_gradients=own)]

    def _extents(self, values: Mapping[int, Any]) -> dict[int, dict[int, Extent]]:
        extents = {}
        if self._block.rows:
            rows = Extent(size_of(values[self._live_in[0]], 0))
            extents[0] = dict.fromkeys(self._value_ids, rows)
        for axis, most in enumerate(self._block.tile, start=1):
            if most and self._span:
                extents[axis] = self._span.extents(axis, lambda v, a: size_of(values[v], a)) or {}
        return extents

    def _body(
        self, piece: Piece, inputs: list[Any], moments: Mapping[Statistic, Moments]
    ) -> tuple[list[Any], dict[Statistic, tf.Tensor]]:
        values, normalized = dict(zip(self._live_in, inputs, strict=True)), {}
        for node in self._nodes:
            if not all(value_id in values for value_id in node.inputs):
                continue  # it waits for moments that a later pass gathers
            statistic, role = self._statistics.get(node), self._roles.get(node, "plain")
            x, result = values[node.inputs[0]], node.outputs[0]
            mask = keras_api.mask_of(x)
            if isinstance(statistic, BatchStatistic) and mask is not None:
                raise ValueError(f"shrink cannot split '{node.name}', which now receives a mask.")
            if isinstance(statistic, GroupStatistic):
                x = tf.cast(x, statistic.dtype)  # so its gradients, which cancel, add up in this
            if statistic:
                normalized[statistic] = x
                if statistic in moments:
                    values[result] = statistic.normalize(x, *moments[statistic])
                    keras_api.set_mask(values[result], mask)
            elif role == "dropout" and node.is_training(self._training) and node.operation.rate:
                values[result] = dropout_in_tile(node.operation, x, piece, self._placements[result])
            elif role.startswith("global"):
                values[result] = self._pool_tile(node, x, piece)
            else:
                with fused_dropout() if self._run_node.lean else contextlib.nullcontext():
                    self._run_node(node, values, self._training)
        return [values[value_id] for value_id in self._live_out if value_id in values], normalized

    def _pool_tile(self, node: Node, x: tf.Tensor, piece: Piece) -> tf.Tensor:
        """This tile's share of a global pooling, as [rows, terms, channels]."""
        placement = {a: extent for a, extent in self._placements[node.inputs[0]].items() if a}
        channels_first, mask = self._locals[node].channels_first, keras_api.mask_of(x)
        axes = list(range(2, x.shape.rank) if channels_first else range(1, x.shape.rank - 1))
        x = tf.cast(x, node.operation.variable_dtype)
        if self._roles[node] == "global-average":
            weights = tf.ones_like(x[:, :1] if channels_first else x[..., :1])
            if mask is not None and x.shape.rank == 3:  # only the 1D layer heeds masks
                weights = tf.cast(mask, x.dtype)[..., None]
                x = x * weights
            total, count = (
                tf.reduce_sum(piece.keep_owned(t, placement), axes) for t in (x, weights)
            )
            return tf.stack([total, tf.zeros_like(total) + count], axis=1)
        # Ties share a maximum's gradient equally, so each tile also counts its own.
        x = piece.keep_owned(x, placement, x.dtype.min)
        top = tf.reduce_max(x, axes, keepdims=True)
        ties = tf.reduce_sum(tf.cast(x == top, x.dtype), axes)
        tiles = math.prod(piece.divisions[axis].count for axis in placement)
        own = tf.one_hot(piece.number % tiles, tiles, dtype=x.dtype)[None, :, None]
        return tf.concat([own * tf.squeeze(top, axes)[:, None], own * ties[:, None]], axis=1)

    def _finish_pool(self, node: Node, terms: tf.Tensor) -> tf.Tensor:
        values, counts = tf.split(terms, 2, axis=1)
        counts = tf.stop_gradient(counts)
        if self._roles[node] == "global-max":
            counts *= tf.cast(values == tf.reduce_max(values, axis=1, keepdims=True), counts.dtype)
            values *= counts
        pooled = tf.reduce_sum(values, axis=1) / tf.reduce_sum(counts, axis=1)
        for _ in self._graph.tensors[node.outputs[0]].shape[2:]:  # keepdims
            pooled = pooled[..., None] if self._locals[node].channels_first else pooled[:, None]
        return tf.cast(pooled, node.operation.compute_dtype)


def normalization_levels(nodes: Sequence[Node], norms: set[Node]) -> list[list[Node]]:
    """`norms`, grouped so that each depends only on those in earlier groups."""
    depths: dict[int, int] = {}
    levels: list[list[Node]] = []
    for node in nodes:
        depth = max((depths.get(value_id, 0) for value_id in node.inputs), default=0)
        if node in norms:
            levels += [[]] if depth == len(levels) else []
            levels[depth].append(node)
            depth += 1
        depths.update(dict.fromkeys(node.outputs, depth))
    return levels


def _sliceable(x: Any, placement: Placement) -> Any:
    """A softmax enters a loop as its logits, and must not be taken anew of a part of its axis."""
    if not tf.is_symbolic_tensor(x) or x.op.type != "Softmax" or x.shape.rank - 1 not in placement:
        return x
    copy = tf.identity(x)
    keras_api.set_logits(copy, x.op.inputs[0])
    return copy


def _update_moving_statistics(layer: Any, mean: tf.Tensor, variance: tf.Tensor) -> None:
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        old = keras_api.current_value(moving)
        moving.assign(old * layer.momentum + value * (1.0 - layer.momentum))
