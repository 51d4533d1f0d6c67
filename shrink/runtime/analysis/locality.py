"""Which nodes are spatially local, and the receptive field of each. Channels come last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
import tensorflow as tf

from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.analysis.layer_kinds import TILES, kind_of
from shrink.runtime.analysis.stock import has_stock_activations
from shrink.runtime.analysis.tracing import Trace, UntraceableError
from shrink.runtime.analysis.traits import traits_of
from shrink.runtime.tiling.windows import Link, ReceptiveField

_PLUMBING = ("Placeholder", "Identity", "Const")


@dataclass(frozen=True)
class Local:
    """How a node runs in tiles."""

    reaches: tuple[ReceptiveField, ...]  # one for each spatial axis
    # A global pooling ends a tiled block. Dropout must draw the same mask wherever tiles overlap.
    role: Literal["plain", "dropout", "global-average", "global-max"] = "plain"


def is_spatial(tensor: Any) -> bool:
    """False for what is broadcast over the positions, such as a gate for each channel."""
    return len(tensor.shape) > 2 and any(size != 1 for size in tensor.shape[1:-1])


def spatial_among(value_ids: Sequence[int], graph: Graph) -> tuple[int, ...]:
    return tuple(value_id for value_id in value_ids if is_spatial(graph.tensors[value_id]))


def locality(node: Node, graph: Graph) -> Local | None:
    """How `node` may run in tiles, or None if it may not."""
    inputs = list(filter(is_spatial, graph.tensors_of(node.inputs)))
    if len({tuple(tensor.shape[1:-1]) for tensor in inputs}) != 1 or len(node.outputs) != 1:
        return None
    layer, rank = node.operation, len(inputs[0].shape) - 2
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        return None
    if getattr(layer, "activity_regularizer", None) is not None:
        return None
    if has_stock_activations(layer) and "call" not in vars(layer):
        found = _stock_locality(layer, rank)
        if found is not None:
            spatial = is_spatial(graph.tensors[node.outputs[0]])
            return found if spatial or found.role.startswith("global") else None
    if _is_pointwise(node, graph, inputs[0]):
        return Local((ReceptiveField(),) * rank)
    return _pixel_shuffle(node, graph)


def links_along(
    axis: int, nodes: Sequence[Node], locals_: Sequence[Local], graph: Graph
) -> list[Link]:
    """The nodes on one spatial axis, counted from 0. A global pooling's output is its input."""
    return [
        Link(spatial_among(node.inputs, graph), node.outputs[0], local.reaches[axis])
        for node, local in zip(nodes, locals_, strict=True)
    ]


def _stock_locality(layer: Any, rank: int) -> Local | None:
    kind, pointwise = kind_of(layer, TILES), (ReceptiveField(),) * rank
    if kind in ("activation", "dense", "merge"):
        return Local(pointwise)
    if kind in ("along-axes", "concatenate"):
        return Local(pointwise) if keras.tree.flatten(layer.axis) in ([-1], [rank + 1]) else None
    if kind in ("dropout", "spatial-dropout") and len(layer.noise_shape or ()) in (0, rank + 2):
        return Local(pointwise, "dropout")
    if kind == "global":
        return Local(pointwise, "global-max" if "Max" in type(layer).__name__ else "global-average")
    fields = []
    if kind == "convolution" or (kind == "transposed" and layer.output_padding is None):
        field = _sliding if kind == "convolution" else _transposed
        axes = zip(layer.kernel_size, layer.dilation_rate, layer.strides, strict=True)
        fields = [field((n - 1) * rate + 1, stride, layer.padding) for n, rate, stride in axes]
    elif kind == "pooling":
        windows = zip(layer.pool_size, layer.strides, strict=True)
        fields = [_sliding(span, stride, layer.padding) for span, stride in windows]
    elif kind == "upsampling":
        blur = {"nearest": 0, "bilinear": 1}.get(getattr(layer, "interpolation", "nearest"))
        sizes = [layer.size] if rank == 1 else layer.size
        if blur is not None:
            fields = [ReceptiveField(up=n, lead=blur * n, trail=blur * n) for n in sizes]
    elif kind in ("padding", "cropping"):
        sign, edges = (1, layer.padding) if kind == "padding" else (-1, layer.cropping)
        fields = [
            ReceptiveField(grow=sign * (lead + trail), lead=sign * lead, trail=sign * trail)
            for lead, trail in ([edges] if rank == 1 else edges)
        ]
    return Local(tuple(fields)) if fields else None


def _sliding(span: int, stride: int, padding: str) -> ReceptiveField:
    if padding == "valid":
        return ReceptiveField(down=stride, grow=stride - span)
    lead, trail = (span - 1, 0) if padding == "causal" else ((span - 1) // 2, span // 2)
    return ReceptiveField(down=stride, grow=stride - 1, lead=lead, trail=trail)


def _transposed(span: int, stride: int, padding: str) -> ReceptiveField:
    overlap = max(span - stride, 0)
    if padding == "valid":
        return ReceptiveField(up=stride, grow=overlap, lead=overlap, trail=overlap)
    return ReceptiveField(up=stride, lead=overlap - overlap // 2, trail=overlap // 2)


def _is_pointwise(node: Node, graph: Graph, source: Any) -> bool:
    if tuple(graph.tensors[node.outputs[0]].shape[:-1]) != tuple(source.shape[:-1]):
        return False
    found = (
        traits_of(node, graph, training, axis, length=source.shape[axis])
        for training in ((True, False) if isinstance(node.operation, keras.Layer) else (True,))
        for axis in range(1, len(source.shape) - 1)
    )
    return all(
        traits.independent and not (traits.random or traits.auxiliary_loss or traits.gathers)
        for traits in found
    )


def _pixel_shuffle(node: Node, graph: Graph) -> Local | None:
    """Recognised by its one operation, however a model spells it."""
    tensors = graph.tensors_of((*node.inputs, *node.outputs))
    if [len(tensor.shape) for tensor in tensors] != [4, 4] or node.variables:
        return None

    def run(image: tf.Tensor) -> list[tf.Tensor]:
        values = {node.inputs[0]: image}
        node.run(values, training=True)
        return [values[node.outputs[0]]]

    spec = tf.TensorSpec(tensors[0].shape, tensors[0].dtype)
    try:
        with tf.init_scope():
            traced = Trace(run, spec)
    except UntraceableError:  # a layer that only takes its real shapes proves nothing
        return None
    steps = [op for op in traced.graph.get_operations() if op.type not in _PLUMBING]
    if [op.type for op in steps] not in (["DepthToSpace"], ["SpaceToDepth"]):
        return None
    if steps[0].get_attr("data_format") != b"NHWC":
        return None
    size = steps[0].get_attr("block_size")
    grows = steps[0].type == "DepthToSpace"
    return Local((ReceptiveField(up=size) if grows else ReceptiveField(down=size),) * 2)
