"""The output layer and what follows it, which a step runs with the loss a chunk at a time."""

from typing import Any

import keras
import tensorflow as tf

from shrink.runtime.analysis.graph import Graph, Node, ValueRef
from shrink.runtime.analysis.objective import Objective
from shrink.runtime.analysis.stock import is_plain
from shrink.runtime.analysis.traits import effects_of, traits_of
from shrink.runtime.snapshot import Bundle
from shrink.runtime.tiling.grid import reshape_leading

_MOST_NODES = 8


def head_start(graph: Graph) -> int | None:
    """Where the last nodes begin that turn one tensor of features into the model's one output."""
    count, output = len(graph.nodes), graph.tensors[graph.outputs[0]]
    for start in reversed(range(max(count - _MOST_NODES, 0), count)):
        live_in, live_out = graph.boundary(start, count)
        node = graph.nodes[start]
        if live_out != list(graph.outputs) or node.bypasses_plan:
            return None
        features = graph.tensors[live_in[0]] if len(live_in) == 1 else None
        if features is None or features.ndim < 2 or features.shape[:-1] != output.shape[:-1]:
            continue
        is_dense = type(_applied(node)) is keras.layers.Dense
        if is_dense or features.shape[-1] != output.shape[-1]:
            return start if "float" in features.dtype else None
    return None


class Head:
    """The nodes from `start` on, as a function of a matrix with one row for each position."""

    def __init__(self, graph: Graph, start: int, training: bool) -> None:
        self.start, self._nodes, self._training = start, graph.nodes[start:], training
        (self.features,), (self._output,) = graph.boundary(start, len(graph.nodes))
        self._lead = graph.tensors[self.features].ndim - 1
        self._is_stock = all(map(_is_stock, self._nodes))
        self.variables = [variable for node in self._nodes for variable in node.variables]
        self._reason = "" if self._is_stock else self._prove(graph)

    def obstacle(self, objective: Objective) -> str:
        """Why the nodes cannot take some positions at a time. Empty if they can."""
        is_sparse = any(id(variable) in objective.sparse for variable in self.variables)
        return self._reason or ("the output layer looks its weights up" if is_sparse else "")

    def __call__(self, rows: tf.Tensor) -> tf.Tensor:
        if self._is_stock:
            for node in self._nodes:
                rows = _applied(node)(rows)
            return rows
        given, ones = Bundle([rows]), [1] * (self._lead - 1)
        (features,) = given.rebuild([reshape_leading(p, [*ones, -1], 1) for p in given.parts])
        made = Bundle([self._run(features)])
        return made.rebuild([reshape_leading(part, [-1], self._lead) for part in made.parts])[0]

    def _run(self, features: tf.Tensor) -> Any:
        values = {self.features: features}
        for node in self._nodes:
            node.run(values, self._training)
        return values[self._output]

    def _prove(self, graph: Graph) -> str:
        arguments: Any = ((ValueRef(self.features),), {})
        node = Node("head", self._run, arguments, (self.features,), (self._output,), None)
        effects = effects_of(node, graph, self._training)
        self.variables = list(effects.variables)
        subject = f"the output layer '{self._nodes[0].name}'"
        if not effects.replayable:
            return f"{subject} cannot run in a loop: {effects.why_not_replayable}"
        if effects.random:
            return f"{subject} draws random numbers"
        for axis in range(self._lead):
            traits = traits_of(node, graph, self._training, axis, effects=effects)
            if not traits.independent:
                return f"{subject} is not known to treat all positions alike"
        return ""


def _applied(node: Node) -> Any:
    """What the node applies to each position."""
    layer = node.operation
    return layer.layer if isinstance(layer, keras.layers.TimeDistributed) else layer


def _is_stock(node: Node) -> bool:
    layer = _applied(node)
    over_classes = type(layer) is keras.layers.Softmax and layer.axis == -1
    is_known = over_classes or type(layer) in (keras.layers.Dense, keras.layers.Activation)
    return is_known and len(node.inputs) == 1 and is_plain(layer) and is_plain(node.operation)
