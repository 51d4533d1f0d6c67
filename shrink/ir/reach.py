"""The layers that a model pass can reach: those of the graph, and those inside custom blocks."""

import weakref
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api
from shrink.ir.carry import is_sealed
from shrink.ir.workload import Shape, Workload
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.capture.instructions import Fragment
from shrink.runtime.capture.opening import has_blocks, open_blocks, signature_of
from shrink.runtime.substitution import parts_of, walk
from shrink.runtime.wrappers import LayerChain, unwrapped

FEWEST_ROWS = 2  # one row could not be told from an axis that is broadcast
_memos: dict[int, dict[Any, Any]] = {}


def memo_of(workload: Workload) -> dict[Any, Any]:
    """For what takes traces to find. It goes with the workload, as the user may edit the model."""
    if id(workload) not in _memos:
        _memos[id(workload)] = {}
        weakref.finalize(workload, _memos.pop, id(workload))
    return _memos[id(workload)]


def batch_shapes(workload: Workload) -> list[Shape]:
    rows = workload.model.inputs[0].shape[0] or max(workload.batch_size, FEWEST_ROWS)
    return [(rows, *shape) for shape in workload.input_shapes]


def input_specs(model: keras.Model, shapes: Sequence[Shape]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(shape, t.dtype) for shape, t in zip(shapes, model.inputs, strict=True)]


def graph_of(workload: Workload) -> Graph:
    """The model's calls in training, with its blocks opened."""
    return graph_for(workload, batch_shapes(workload), True)


def graph_for(workload: Workload, shapes: Sequence[Shape], training: bool) -> Graph:
    """The same for a batch of these shapes, and for a mode."""
    memo, key, whole = memo_of(workload), (*shapes, training), Graph(workload.model)
    if not has_blocks(whole):
        return whole
    if key not in memo:
        memo[key] = open_blocks(whole, signature_of(input_specs(workload.model, shapes)), training)
    graph: Graph = memo[key].graph
    return graph


def refusals_of(workload: Workload) -> tuple[str, ...]:
    """A sentence for each block that stayed whole, if a pass has asked for the graph."""
    opening = memo_of(workload).get((*batch_shapes(workload), True))
    return opening.refusals if opening else ()


def outer_layers(model: keras.Model) -> dict[keras.Layer, str]:
    """The layers and blocks of the graph itself, each with the name of its first call."""
    names: dict[keras.Layer, str] = {}
    for node in Graph(model).nodes:
        if isinstance(node.operation, keras.Layer):
            names.setdefault(node.operation, node.name)
    return names


def free_operations(model: keras.Model) -> set[int]:
    """The ids of those that an edit replaces in a new graph. The others are held by attributes."""
    return set() if is_sealed(model) else {id(node.operation) for node in Graph(model).nodes}


def named_layers(workload: Workload) -> dict[str, keras.Layer]:
    """Each layer once: `dense`, `base/dense` when nested, and `block/convs.0` by attributes."""
    names, called = names_of(workload), [node.operation for node in graph_of(workload).nodes]
    found = (
        *called,
        *(each for each in outer_layers(workload.model) if type(each) is not LayerChain),
    )
    return {names[each]: each for each in found if each in names}


def names_of(workload: Workload) -> dict[keras.Layer, str]:
    """Also of the layers that no opened block calls."""
    names = _names_inside(workload) | outer_layers(workload.model)
    for layer, name in list(names.items()):
        while type(layer) is LayerChain:  # as in a graph, the last step has the old layer's name
            names[layer := unwrapped(layer.steps[-1])] = name
    return names


def _names_inside(workload: Workload) -> dict[keras.Layer, str]:
    """Of all that the graph's layers hold. A subclassed model's own name is left out."""
    names: dict[keras.Layer, str] = {}
    for block, name in outer_layers(workload.model).items():
        prefix = "" if workload.wraps_call else f"{name}/"
        for path, part in walk(block):
            names.setdefault(unwrapped(part), prefix + path)
    return names


def projections_in(layer: Any) -> list[keras.Layer]:
    """The EinsumDense layers of a stock attention layer, which is never opened."""
    is_attention = type(layer) in (
        keras.layers.MultiHeadAttention,
        keras.layers.GroupQueryAttention,
    )
    parts = keras_api.all_layers(layer) if is_attention else []
    return [part for part in parts if type(part) is keras.layers.EinsumDense]


def held_twice(workload: Workload) -> set[int]:
    """The ids of the layers that a block holds, and that an edit would not reach everywhere."""
    outer, graph = outer_layers(workload.model), graph_of(workload)
    called = {node.operation for node in graph.nodes if isinstance(node.operation, keras.Layer)}
    inner = _names_inside(workload)
    in_leaves = {part for layer in called for part in keras_api.all_layers(layer)[1:]}
    return {
        id(layer)
        for layer in called
        if (layer in outer) == (layer in inner) or (layer in in_leaves and layer not in outer)
    }


def block_of(fragment: Fragment) -> keras.Layer | None:
    """The block whose code it is."""
    frame = fragment.instructions[-1].frame
    return frame.layer if frame else None


class Nesting:
    """Which of a model's blocks hold which layers."""

    def __init__(self, model: keras.Model) -> None:
        self._around: dict[Any, list[keras.Layer]] = {layer: [] for layer in outer_layers(model)}
        pending = list(self._around)
        for block in pending:
            for part in parts_of(block):
                if part not in self._around:
                    self._around[part] = [*self._around[block], block]
                    pending.append(part)

    def around(self, node: Node | None) -> list[keras.Layer]:
        """The blocks that the node runs in, outermost first."""
        if node is None or not isinstance(node.operation, Fragment):
            return self._around.get(node and node.operation, [])
        block = block_of(node.operation)
        return [] if block is None else [*self._around.get(block, []), block]
