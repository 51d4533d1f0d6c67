"""Opens a graph's blocks as far as the result is checked to compute what they do.

The blocks' own code is traced on the real shapes, and so is the opened graph. Both must call the
same layers on tensors that are computed alike, and have the same effects and results. A block that
fails stays one node. The graph is for any number of rows where that passes, and else for these.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from shrink.internals import keras_api
from shrink.runtime.analysis.graph import CallGraph, Graph, spec_of
from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.capture.attributes import settings_of
from shrink.runtime.capture.instructions import Frame
from shrink.runtime.capture.partition import CapturedGraph
from shrink.runtime.capture.recording import Event, Recording, Signature, is_block

_Refusals = dict[Frame | None, str]


class Opening(NamedTuple):
    graph: Graph  # the given one itself, if nothing could be opened
    refusals: tuple[str, ...] = ()  # a sentence for each block that stays whole


def has_blocks(graph: Graph) -> bool:
    """Whether the graph has nodes that only a trace can open."""

    def holds_custom_code(layer: keras.Layer) -> bool:
        if not keras_api.is_stock_graph(layer):
            return is_block(layer)
        return any(map(holds_custom_code, layer.layers))

    return isinstance(graph, CallGraph) or any(holds_custom_code(n.operation) for n in graph.nodes)


def signature_of(inputs: Sequence[Any]) -> Signature:
    return tuple((spec_of(tensor), spec_of(keras_api.mask_of(tensor))) for tensor in inputs)


@contextlib.contextmanager
def avoiding_cudnn(graph: Graph) -> Iterator[None]:
    """For a trace that is only looked at. cuDNN's kernel may be missing here."""
    with contextlib.ExitStack() as stack:
        for node in graph.nodes:
            stack.enter_context(keras_api.cudnn(False, node.operation))
        yield


def open_blocks(whole: Graph, signature: Signature, training: bool | None) -> Opening:
    layers = [part for node in whole.nodes for part in keras_api.all_layers(node.operation)]
    closed: dict[keras.Layer, str] = {}
    try:
        if any(getattr(layer, "synchronized", False) for layer in layers):
            raise UntraceableError("a layer synchronizes its statistics across replicas")
        with avoiding_cudnn(whole):
            while isinstance(found := _attempt(whole, signature, training, layers, closed), dict):
                earlier = set(closed)
                for frame, reason in found.items():
                    if frame is None or frame.layer in earlier:
                        raise UntraceableError(reason)
                    name = frame.name or frame.layer.name
                    closed[frame.layer] = f"The block '{name}' stays whole: {reason}."
    except UntraceableError as error:
        return Opening(whole, (*closed.values(), f"The model's blocks stay whole: {error}."))
    is_opened = [n.operation for n in found.nodes] != [n.operation for n in whole.nodes]
    return Opening(found if is_opened else whole, tuple(closed.values()))


def _attempt(
    whole: Graph,
    signature: Signature,
    training: bool | None,
    layers: Sequence[keras.Layer],
    closed: dict[keras.Layer, str],
) -> Graph | _Refusals:
    """The opened graph, or the blocks to close next."""

    def record(signature: Signature) -> Recording:
        return Recording(whole, signature, training, closed.__contains__)

    def first_difference(graph: CapturedGraph) -> Event | None:
        replayed = Recording(graph, signature, training, lambda _: True)
        graph.learn_sizes(replayed.shapes)
        return _first_difference([e for e in truth.events if not e.is_return], replayed.events)

    truth = record(signature)
    if truth.refused:
        return truth.refused
    settings = {layer: settings_of(layer) for layer in layers}
    with contextlib.suppress(UntraceableError, ValueError):  # its Python may need the number
        free = record(_with_free_rows(signature))
        graph = None if free.refused else CapturedGraph(whole, free)
        if graph and not _changed(truth, settings) and not first_difference(graph):
            return graph
    again = record(signature)
    if changed := _changed(truth, settings):
        return changed
    if event := _first_difference(truth.events, again.events):
        return {event.frame: "its Python code does something else at each call"}
    try:
        graph = CapturedGraph(whole, truth)
    except ValueError as error:
        raise UntraceableError("a tensor between its layers has no known rank") from error
    if event := first_difference(graph):
        return {event.frame: "its trace does not repeat what it does"}
    return graph


def _changed(recording: Recording, before: dict[keras.Layer, dict[str, Any]]) -> _Refusals:
    """The opened blocks whose Python keeps state, which a program would not."""
    changed: _Refusals = {}
    for frame in (event.frame for event in recording.events if event.is_return):
        if frame and (old := before.get(frame.layer)):
            for name, value in settings_of(frame.layer).items():
                if old.get(name) != value:
                    changed.setdefault(frame, f"it changes its '{name}' at each call")
    return changed


def _first_difference(ours: Sequence[Event], theirs: Sequence[Event]) -> Event | None:
    pairs = itertools.zip_longest(ours, theirs, fillvalue=Event(None, None))
    return next((one for one, other in pairs if one.digest != other.digest), None)


def _with_free_rows(signature: Signature) -> Signature:
    specs = [spec for spec in tf.nest.flatten(signature) if spec is not None and spec.shape.rank]

    def free(spec: tf.TensorSpec | None) -> tf.TensorSpec | None:
        if spec is None or not spec.shape.rank or spec.shape[0] != specs[0].shape[0]:
            return spec
        return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)

    return tf.nest.map_structure(free, signature)  # type: ignore[no-any-return]
