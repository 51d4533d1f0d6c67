"""`tf.recompute_grad`, placed as a careful user would place it by hand.

sqrt      around every run of about the square root of the layers
fine      around runs half as long
balanced  at the cuts that keep the fewest bytes: the checkpoints plus the largest segment
blocks    around each layer that is made of layers, such as an attention or a residual block
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from workloads import Case

from shrink.internals.keras_api import all_layers, is_stock_graph
from shrink.runtime.analysis.graph import Graph

_MOST_SEGMENTS = 32


def place(case: Case, placement: str) -> list[Any]:
    """Change the model in place. Gives the layers that now run twice."""
    if placement == "blocks":
        blocks = blocks_of(case.model)
        for block in blocks:
            block.call = _recomputed(block.call)
        return blocks
    finer = functools.partial(_sqrt_cuts, share=0.5)
    choose: Any = {"sqrt": _sqrt_cuts, "fine": finer, "balanced": _balanced_cuts}[placement]
    graphs = _graphs(case)
    recomputed = []
    for model, graph in graphs:
        cuts = choose(graph)
        # The last segment's gradients are due at once, unless another network follows it.
        cuts = cuts[:-1] if len(graphs) == 1 else cuts
        model.call = _in_segments(graph, cuts)
        recomputed += [node.operation for node in graph.nodes[: cuts[-1]]]
    return recomputed


def blocks_of(model: keras.Model) -> list[keras.Layer]:
    found = []
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            found += blocks_of(layer)
        elif len(all_layers(layer)) > 1:
            found.append(layer)
    return list(dict.fromkeys(found))


def _graphs(case: Case) -> list[tuple[keras.Model, Graph]]:
    """The model's own graph, or those of its networks, or else one traced from its `call`."""
    model = case.model
    networks = [model] if is_stock_graph(model) else list(filter(is_stock_graph, model.layers))
    if networks:
        return [(network, Graph(network)) for network in networks]
    inputs = keras.tree.map_structure(
        lambda array: keras.Input(array.shape[1:], dtype=array.dtype.name), case.batch()[0]
    )
    return [(model, Graph(keras.Model(inputs, model.call(inputs))))]


def _sqrt_cuts(graph: Graph, share: float = 1) -> list[int]:
    count = len(graph.nodes)
    return [*range(0, count, math.ceil(share * math.sqrt(count))), count]


def _balanced_cuts(graph: Graph) -> list[int]:
    def size(value_ids: Sequence[int]) -> int:
        return sum(math.prod(n or 1 for n in t.shape) for t in graph.tensors_of(value_ids))

    made = [size(node.outputs) for node in graph.nodes]
    crossing = [size(graph.boundary(0, cut)[1]) for cut in range(len(made) + 1)]
    return cheapest_cuts(made, crossing)


def cheapest_cuts(made: list[int], crossing: list[int]) -> list[int]:
    """From 0 to the end, for the size that each layer makes and that is alive at each cut."""
    before = [0, *itertools.accumulate(made)]

    def within(limit: float) -> tuple[float, list[int]]:
        best = [(0, [0])]
        for stop in range(1, len(made) + 1):
            starts = [at for at in range(stop - 1) if before[stop] - before[at] <= limit]
            kept, cuts = min(best[start] for start in [*starts, stop - 1])
            best.append((kept + crossing[stop], [*cuts, stop]))
        kept, cuts = best[-1]
        return kept + max(before[b] - before[a] for a, b in itertools.pairwise(cuts)), cuts

    return min(within(before[-1] / parts) for parts in range(2, _MOST_SEGMENTS + 1))[1]


def _in_segments(graph: Graph, cuts: list[int]) -> Callable[..., Any]:
    def segment(start: int, stop: int, training: bool | None, *inputs: Any) -> list[Any]:
        taken, handed = graph.boundary(start, stop)
        values = dict(zip(taken, inputs, strict=True))
        for node in graph.nodes[start:stop]:
            node.run(values, training)
        return [values[value_id] for value_id in handed]

    def call(inputs: Any, training: bool | None = None, **_: Any) -> Any:
        values = dict(zip(graph.inputs, graph.flatten_inputs(inputs), strict=True))
        for start, stop in itertools.pairwise(cuts):
            taken, handed = graph.boundary(start, stop)
            results = _recomputed(segment)(start, stop, training, *(values[i] for i in taken))
            values.update(zip(handed, results, strict=True))
        for node in graph.nodes[cuts[-1] :]:
            node.run(values, training)
        return graph.pack_outputs([values[value_id] for value_id in graph.outputs])

    return call


def _recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """In a graph, `tf.recompute_grad` takes no keywords or flags, so those are closed over."""

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = tf.nest.flatten((args, kwargs))
        floats = [
            i for i, leaf in enumerate(leaves) if tf.is_tensor(leaf) and leaf.dtype.is_floating
        ]

        def run(*tensors: Any) -> Any:
            given = dict(zip(floats, tensors, strict=True))
            filled = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
            new_args, new_kwargs = tf.nest.pack_sequence_as((args, kwargs), filled)
            return function(*new_args, **new_kwargs)

        return tf.recompute_grad(run)(*(leaves[i] for i in floats))

    return call
