"""Which nodes are spatially local, and the receptive field of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import keras
import tensorflow as tf
from keras import layers

from shrink.internals import keras_api
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.analysis.layer_kinds import TILES, kind_of
from shrink.runtime.analysis.stock import has_stock_activations
from shrink.runtime.analysis.tracing import Trace, UntraceableError
from shrink.runtime.analysis.traits import traits_of
from shrink.runtime.tiling.windows import Link, ReceptiveField

_PLUMBING = ("Placeholder", "Identity", "Const")
_ALONG_THE_LAST_AXIS = ("glu", "log_softmax", "softmax", "sparsemax")
_WITH_A_LAYOUT = {"convolution", "cropping", "global", "padding", "pooling", "transposed"}
_WITH_A_LAYOUT |= {"upsampling"}


@dataclass(frozen=True)
class Local:
    """How a node runs in tiles."""

    reaches: tuple[ReceptiveField, ...]  # one for each spatial axis
    # A global pooling ends a tiled block. Dropout must draw the same mask wherever tiles overlap.
    role: Literal["plain", "dropout", "global-average", "global-max"] = "plain"
    channels_first: bool = False
    # It is local only once each sample's statistics are gathered, for so many groups of channels.
    groups: int | None = None


def spatial_shape(tensor: Any, channels_first: bool = False) -> tuple[int | None, ...]:
    return tuple(tensor.shape[2:] if channels_first else tensor.shape[1:-1])


def is_spatial(tensor: Any, channels_first: bool = False) -> bool:
    """False for what is broadcast over the positions, such as a gate for each channel."""
    return any(size != 1 for size in spatial_shape(tensor, channels_first))


def spatial_among(
    value_ids: Sequence[int], graph: Graph, channels_first: bool = False
) -> tuple[int, ...]:
    return tuple(each for each in value_ids if is_spatial(graph.tensors[each], channels_first))


def locality(node: Node, graph: Graph, channels_first: bool = False) -> Local | None:
    """How `node` may run in tiles of tensors with this layout, or None if it may not."""
    given = graph.tensors_of(node.inputs)
    inputs = [tensor for tensor in given if is_spatial(tensor, channels_first)]
    if len({spatial_shape(t, channels_first) for t in inputs}) != 1 or len(node.outputs) != 1:
        return None
    layer, output = node.operation, graph.tensors[node.outputs[0]]
    if getattr(layer, "activity_regularizer", None) is not None:
        return None
    # A mask lacks the last axis, which is then a spatial one.
    if channels_first and any(keras_api.mask_of(t) is not None for t in (*given, output)):
        return None
    if kind_of(layer, TILES) and has_stock_activations(layer) and "call" not in vars(layer):
        if kind_of(layer, TILES) in _WITH_A_LAYOUT and has_channels_first(layer) != channels_first:
            return None
        if found := _stock_locality(layer, given, len(inputs[0].shape) - 2, channels_first):
            spatial = is_spatial(output, channels_first)
            return found if spatial or found.role.startswith("global") else None
    if _is_pointwise(node, graph, inputs, channels_first):
        return Local((ReceptiveField(),) * (len(output.shape) - 2), channels_first=channels_first)
    return None if channels_first else _pixel_shuffle(node, graph)


def has_channels_first(layer: Any) -> bool:
    return getattr(layer, "data_format", None) == "channels_first"


def links_along(
    axis: int, nodes: Sequence[Node], locals_: Sequence[Local], graph: Graph
) -> list[Link]:
    """The nodes on one spatial axis, counted from 0. A global pooling's output is its input."""
    return [
        Link(
            spatial_among(node.inputs, graph, local.channels_first),
            node.outputs[0],
            local.reaches[axis],
        )
        for node, local in zip(nodes, locals_, strict=True)
    ]


def _stock_locality(
    layer: Any, given: Sequence[Any], rank: int, channels_first: bool
) -> Local | None:
    kind = kind_of(layer, TILES)
    pointwise = Local((ReceptiveField(),) * rank, channels_first=channels_first)
    if channels_first and _relies_on_the_last_axis(layer, given):
        return None
    if kind in ("activation", "dense", "merge"):
        return pointwise
    if groups := _sample_groups(layer, given[0], channels_first):
        return replace(pointwise, groups=groups)
    if kind in ("along-axes", "concatenate") and type(layer) is not layers.GroupNormalization:
        axes = [axis % (rank + 2) for axis in keras.tree.flatten(layer.axis)]
        return pointwise if axes == [1 if channels_first else rank + 1] else None
    if kind in ("dropout", "spatial-dropout") and len(layer.noise_shape or ()) in (0, rank + 2):
        return replace(pointwise, role="dropout")
    if kind == "global":
        is_max = "Max" in type(layer).__name__
        return replace(pointwise, role="global-max" if is_max else "global-average")
    fields = _receptive_fields(layer, rank)
    return replace(pointwise, reaches=tuple(fields)) if fields else None


def _relies_on_the_last_axis(layer: Any, given: Sequence[Any]) -> bool:
    """Whether it works along that axis, or aligns inputs of different ranks by it."""
    activation = getattr(getattr(layer, "activation", None), "__name__", None)
    ranks = {len(tensor.shape) for tensor in given}
    return kind_of(layer, TILES) == "dense" or activation in _ALONG_THE_LAST_AXIS or len(ranks) > 1


def _sample_groups(layer: Any, x: Any, channels_first: bool) -> int | None:
    """The groups of channels that a layer normalizes over all positions of each sample."""
    rank = len(x.shape)
    channels = 1 if channels_first else rank - 1
    if "float" not in x.dtype or x.shape[channels] is None:
        return None
    if type(layer) is layers.GroupNormalization:
        # Keras groups other axes than the named one for a negative number but -1.
        return layer.groups if channels == (rank - 1 if layer.axis == -1 else layer.axis) else None
    # LayerNormalization's weights would be as large as the image.
    if type(layer) is layers.LayerNormalization and not layer.weights:
        axes = {axis % rank for axis in keras.tree.flatten(layer.axis)}
        if axes | {channels} == set(range(1, rank)):
            return 1 if channels in axes else x.shape[channels]
    return None


def _receptive_fields(layer: Any, rank: int) -> list[ReceptiveField]:
    """Empty for a layer whose fields are not known."""
    kind = kind_of(layer, TILES)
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
    return fields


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


def _modes(node: Node) -> tuple[bool, ...]:
    """The values of `training` under which it may differ. Only Keras's operations cannot."""
    operation = node.operation
    is_operation = isinstance(operation, keras.Operation) and not isinstance(operation, keras.Layer)
    return (True,) if is_operation else (True, False)


def _is_pointwise(node: Node, graph: Graph, inputs: Sequence[Any], channels_first: bool) -> bool:
    source, output = inputs[0], graph.tensors[node.outputs[0]]
    if len({(t.shape[:1], spatial_shape(t, channels_first)) for t in (source, output)}) > 1:
        return False
    # A mask that is passed as an argument would reach each tile whole.
    masks = {id(keras_api.mask_of(tensor)) for tensor in inputs}
    if any(id(tensor) in masks for tensor in graph.tensors_of(node.inputs)):
        return False
    first = 2 if channels_first else 1
    found = (
        traits_of(node, graph, training, axis, length=length)
        for training in _modes(node)
        for axis, length in enumerate(spatial_shape(source, channels_first), first)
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
    found = {_shuffle_in_mode(node, tensors[0], training) for training in _modes(node)}
    return found.pop() if len(found) == 1 else None


def _shuffle_in_mode(node: Node, source: Any, training: bool) -> Local | None:
    def run(image: tf.Tensor) -> list[tf.Tensor]:
        values = {node.inputs[0]: image}
        node.run(values, training)
        return [values[node.outputs[0]]]

    spec = tf.TensorSpec(source.shape, source.dtype)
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
