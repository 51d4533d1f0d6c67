"""The graph that schedule passes plan on: a model's, or its own step's, with the blocks opened."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.errors import first_line
from shrink.internals import keras_calls
from shrink.ir.step_calls import find_calls, heaviest
from shrink.runtime.analysis.graph import CallGraph, Graph, ValueRef
from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.capture.opening import has_blocks, open_blocks, signature_of
from shrink.runtime.capture.recording import Signature
from shrink.runtime.model import has_graph
from shrink.runtime.plan import Call

_FEW_LAYERS = 3
_UNFOLLOWED = (
    "The step's sub-models stay whole: it needs more of them than dense tensors and a "
    "GradientTape's gradients of their Keras weights."
)
_NESTED = (
    "A call of '{}' stays whole: it is in a loop or a branch of TensorFlow's, and its tape is "
    "outside. Use a Python loop, or open the tape inside."
)
_ONE_BY_ONE = (
    "The step calls its layers one by one, and no saving reaches across two calls. Put them into "
    "a keras.Sequential or a Model, and call that."
)


@dataclass(frozen=True)
class OpenedGraph:
    graph: Graph
    calls: tuple[Call, ...] = ()  # for the plan. There are none if the model's own graph serves.
    refusals: Sequence[str] = ()  # sentences on what stays whole
    # These are for the calls of a step, whose inputs are not the model's.
    inputs: Signature = ()
    watched: frozenset[int] = frozenset()  # the inputs that have gradients
    rows: Sequence[int | None] = ()  # by value id: those of the call that it belongs to


def open_model(whole: Graph, inputs: Sequence[tf.TensorSpec]) -> OpenedGraph:
    if not has_blocks(whole):
        return OpenedGraph(whole)
    graph, refusals = open_blocks(whole, signature_of(inputs), True)
    is_captured = graph is not whole or isinstance(whole, CallGraph)
    return OpenedGraph(graph, (Call("", _names(graph)),) if is_captured else (), refusals)


def open_step(model: keras.Model, whole: Graph, batch: Any) -> OpenedGraph:
    """For a `model` with its own step. `whole` is its graph, or else stands in for one."""
    try:
        found, nested = find_calls(model, batch)
    except Exception as error:  # the user's code may raise anything
        return OpenedGraph(whole, (), [f"{_UNFOLLOWED} Tracing it so raised: {first_line(error)}"])
    graphs, calls = list[Graph](), list[Call]()
    refusals = [_NESTED.format(path or model.name) for path in sorted(nested)]
    if sum(not keras_calls.sublayers(made[0].layer) for made in found.values()) > _FEW_LAYERS:
        refusals.append(_ONE_BY_ONE)
    inputs, watched, rows = list[tf.Tensor](), list[bool](), list[int | None]()
    for path, made in found.items():
        subject = f"A call of '{path or model.name}' stays whole"
        plain = tuple(number for number, each in enumerate(made) if each.is_differentiated_twice)
        if plain:
            refusals.append(f"{subject}: the step takes the gradient of its gradient.")
        elif set(found) == {""} and not nested and has_graph(model) and not has_blocks(whole):
            return OpenedGraph(whole)
        if (call := heaviest(made)) is None:
            continue
        try:
            graph: Graph = CallGraph(call.layer, call.arguments, context=call.context, path=path)
        except UntraceableError as error:
            refusals.append(f"{subject}: {error}.")
            continue
        graph, reasons = open_blocks(graph, signature_of(call.inputs), True)
        graphs.append(graph)
        calls.append(Call(path, _names(graph), plain))
        refusals += reasons
        inputs += call.inputs
        watched += call.watched
        rows += [next(iter(call.inputs[0].shape), None)] * len(graph.tensors)
    if not graphs:  # no block may land in a call that must stay whole
        return OpenedGraph(whole, (Call("", (), ()),) if "" in {*found, *nested} else (), refusals)
    joined = _JoinedGraph(graphs)
    gradients = frozenset(itertools.compress(joined.inputs, watched))
    return OpenedGraph(joined, tuple(calls), refusals, signature_of(inputs), gradients, rows)


def _names(graph: Graph) -> tuple[str, ...]:
    return tuple(node.name for node in graph.nodes)


class _JoinedGraph(Graph):
    """Several graphs, one after another. Each keeps its inputs and outputs.

    The planner takes them for one forward pass, and one backward pass over all. A step may hold
    more or less at once, which the estimate of the real step then shows.
    """

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.nodes, self.tensors, self.inputs, self.outputs = [], [], (), ()
        for graph in graphs:
            self._append(graph, len(self.tensors))

    def _append(self, graph: Graph, offset: int) -> None:
        def moved(value_ids: Sequence[int]) -> tuple[int, ...]:
            return tuple(value_id + offset for value_id in value_ids)

        def moved_ref(item: Any) -> Any:
            return ValueRef(item.index + offset) if isinstance(item, ValueRef) else item

        self.tensors += graph.tensors
        self.inputs += moved(graph.inputs)
        self.outputs += moved(graph.outputs)
        self.nodes += [
            dataclasses.replace(
                node,
                arguments=keras.tree.map_structure(moved_ref, node.arguments),
                inputs=moved(node.inputs),
                outputs=moved(node.outputs),
            )
            for node in graph.nodes
        ]
