"""Traces a function, without running it, to see what it reads, writes and couples."""

import hashlib
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Any

import keras
import tensorflow as tf

from shrink.errors import first_line
from shrink.internals import keras_api, tf_api
from shrink.runtime.analysis import coupling
from shrink.runtime.analysis.coupling import Dependence
from shrink.runtime.snapshot import Scope, is_seed

LENGTHS = (11, 13)  # a proof compares traces at these two lengths of an axis
FREE_SIZE = 48  # the size that a free dimension is traced at. It survives four poolings.
_HARMLESS = {"ReadVariableOp", "ResourceGather", "VariableShape", "Assert", "PrintV2"}
_HARMLESS |= {"LookupTableFindV2", "LookupTableSizeV2", "CheckNumerics"}
_HARMLESS |= {"While", "If", "Case", "StatefulPartitionedCall"}  # as stateful as what they hold


class UntraceableError(Exception):
    """The user's code raised an error when it was traced. The message is its gist."""


class _PlaceholderScope(Scope):
    """Every Keras variable is a placeholder, whoever owns it."""

    def __init__(self) -> None:
        super().__init__({}, {})
        self.placeholders: dict[int, tf.Tensor] = {}
        self._graph = tf.compat.v1.get_default_graph()

    def read_unknown(self, variable: keras.Variable) -> tf.Tensor:
        with self._graph.as_default():
            value = tf.compat.v1.placeholder(keras_api.stored_dtype(variable), variable.shape)
        self.state_mapping[id(variable)] = self.placeholders[id(variable)] = value
        return value


class Trace:
    """The graph of `function(*specs)`, which returns a list of tensors.

    Keras variables are placeholders in it, so `variables` and `written` list what it reads and
    assigns. Raises `UntraceableError` if the function fails.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], *specs: Any) -> None:
        def call(*tensors: Any) -> None:
            with (
                _PlaceholderScope() as self._scope,
                keras_api.inside_a_call(),
                tf_api.recording(),
            ):
                self.results = list(function(*tensors))

        try:
            with warnings.catch_warnings(action="ignore"):
                self.graph = tf.function(call, autograph=False).get_concrete_function(*specs).graph
        except Exception as error:  # the user's code may raise anything
            raise UntraceableError(first_line(error).rstrip(".")) from error
        scope = self._scope
        self.auxiliary_losses: list[tf.Tensor] = scope.losses
        self.variables: list[keras.Variable] = list(scope.variables.values())
        self.written = [
            variable
            for key, variable in scope.variables.items()
            if scope.state_mapping[key] is not scope.placeholders[key]
        ]
        # These were reached without Keras, so no snapshot can replace them.
        self.raw_variables: list[tf.Variable] = list(self.graph.variables)
        definition = self.graph.as_graph_def()
        bodies = [definition.node, *(function.node_def for function in definition.library.function)]
        self._nodes = [node for body in bodies for node in body]
        self.op_types = {node.op for node in self._nodes}

    @property
    def reads(self) -> list[tuple[keras.Variable, tf.Tensor]]:
        """Each variable with its placeholder."""
        return [(v, self._scope.placeholders[key]) for key, v in self._scope.variables.items()]

    @property
    def writes(self) -> list[tuple[keras.Variable, tf.Tensor]]:
        """Each variable that is assigned to, with its last value."""
        return list(zip(self.written, self._state().values(), strict=True))

    @property
    def side_effects(self) -> list[str]:
        """The operations that do more than compute their results."""
        return sorted(filter(tf_api.is_stateful, self.op_types - _HARMLESS))

    @property
    def is_random(self) -> bool:
        return any("Random" in kind or kind in coupling.DRAWS for kind in self.op_types)

    @property
    def takes_gradients(self) -> bool:
        return any("gradient_tape/" in node.name for node in self._nodes)

    def losses_come_from(self, layers: Sequence[keras.Layer]) -> bool:
        """Whether each auxiliary loss was added by one of `layers`."""
        losses = self.auxiliary_losses
        return all(any(keras_api.added_loss(each, loss) for each in layers) for loss in losses)

    def constants(self) -> list[bytes]:
        values = (node.attr["value"] for node in self._nodes if node.op == "Const")
        return sorted(v.SerializeToString() for v in values if v.tensor.dtype != tf.string)

    def digest(self) -> bytes:
        """Equal for traces of the same operations, whatever their names."""
        places = {node.name: index for index, node in enumerate(self._nodes)}

        def place(name: str) -> Any:
            source, _, output = name.lstrip("^").partition(":")
            return name[0] == "^", places.get(source, source), output

        found = hashlib.sha256()
        for node in self._nodes:
            attributes = [(key, node.attr[key].SerializeToString()) for key in sorted(node.attr)]
            found.update(repr((node.op, list(map(place, node.input)), attributes)).encode())
        state = [[tensor for _, tensor in pairs] for pairs in (self.reads, self.writes)]
        roles = [
            [place(each.name) if tf.is_symbolic_tensor(each) else id(each) for each in group]
            for group in (self.results, self.auxiliary_losses, *state)
        ]
        found.update(repr((roles, list(map(is_seed, self.variables)))).encode())
        return found.digest()

    def _known(self) -> dict[Any, Dependence]:
        roles = {id(variable): coupling.TALLY for variable in self.written}
        roles |= {id(variable): coupling.SEED for variable in self.variables if is_seed(variable)}
        return {self._scope.placeholders[key].ref(): role for key, role in roles.items()}

    def _state(self) -> dict[int, tf.Tensor]:
        return {id(v): self._scope.state_mapping[id(v)] for v in self.written}


@dataclass(frozen=True)
class Proof:
    """How a function's results and auxiliary losses depend on the positions of one axis."""

    results: list[Dependence]
    auxiliary_losses: list[Dependence]
    # Why its changes of state could not be made a few positions at a time. Empty if they can.
    why_stateful: str


def prove(trace: Callable[[int], Trace], length: int | None = None) -> Proof:
    """Follow `trace` at two lengths, and at the real `length`, where Python may branch otherwise.

    Raises `UntraceableError` for a function that does not take those lengths.
    """
    first = trace(LENGTHS[0])
    proof = _compare(first, trace(LENGTHS[1]), LENGTHS)
    mixes = any(value.kind == "coupled" for value in (*proof.results, *proof.auxiliary_losses))
    if mixes or proof.why_stateful or not length or length <= LENGTHS[1]:
        return proof
    # A prime is seldom the size of another axis, which some operations would treat specially.
    prime = next(n for n in itertools.count(length) if all(n % d for d in range(2, isqrt(n) + 1)))
    return _compare(first, trace(prime), (LENGTHS[0], prime))


def _compare(first: Trace, second: Trace, lengths: tuple[int, int]) -> Proof:
    counts = [(len(t.results), len(t.auxiliary_losses), list(t._state())) for t in (first, second)]
    if counts[0] != counts[1]:
        differs = coupling.coupled("its code depends on the batch size")
        return Proof([differs] * len(first.results), [], differs.reason)
    tensors = ([*t.results, *t.auxiliary_losses, *t._state().values()] for t in (first, second))
    found = iter(coupling.dependences(list(zip(*tensors, strict=True)), lengths, first._known()))
    results, auxiliary_losses = (list(itertools.islice(found, count)) for count in counts[0][:2])
    reasons = [
        f"it updates '{variable.path}', and {value.reason or 'not by adding to it'}"
        for variable, value in zip(first.written, found, strict=True)
        if value not in (coupling.TALLY, coupling.SEED)
    ]
    effects = [kind for kind in first.side_effects if kind not in coupling.DRAWS]
    reasons += [f"it has a side effect ({kind})" for kind in effects]
    return Proof(results, auxiliary_losses, next(iter(reasons), ""))
