"""Proves, from its operations, that a function treats the positions of one axis independently.

The function is traced at two lengths of that axis, and the traces are followed side by side.
Dimensions and constants that differ between them depend on the length. Only the operations in
`op_axes` may touch the positions. Whatever cannot be proved counts as coupled, with the reason, so
a wrong answer costs memory and never correctness. Users see only the reasons for the batch axis, so
these call the positions "rows".

TensorFlow's own gradients are derivatives, and so as independent as the forward pass. A custom
gradient is traced and followed too. It must also be linear in the gradient that it receives, since
tiles hand that over in parts, and a masked loss scales it afterwards.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from shrink.internals import tf_api
from shrink.runtime.analysis.op_axes import QUOTIENTS, Axes, axes_of, linear_operands

Pair = tuple[tf.Tensor, tf.Tensor]

_SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
# What a shape may go through. A comparison or a minimum could turn at a length that is not traced.
_ON_SIZES = {"Add", "AddV2", "BroadcastArgs", "Cast", "ConcatV2", "ExpandDims", "FloorDiv"}
_ON_SIZES |= {"GatherV2", "Identity", "Mul", "Pack", "Prod", "RealDiv", "Reshape", "Slice"}
_ON_SIZES |= {"Squeeze", "StridedSlice", "Sub", "Unpack"}
_MOST_SIZES = 32
_DRAWS = {"RandomUniform", "RandomStandardNormal", "TruncatedNormal", "RandomUniformInt"}
SEEDED_DRAWS = {"StatelessRandomUniform", "StatelessRandomNormal", "StatelessTruncatedNormal"}
SEEDED_DRAWS |= {"StatelessRandomUniformInt"}
SEEDED_DRAWS |= {f"{name}V2" for name in SEEDED_DRAWS}
DRAWS = _DRAWS | SEEDED_DRAWS
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_BRANCHES = {"If", "StatelessIf"}
_LOOPS = {"While", "StatelessWhile"}


@dataclass(frozen=True)
class Dependence:
    """How a tensor depends on the positions."""

    kind: Literal[
        "fixed",  # not at all
        "each",  # one part of it a position
        "total",  # a sum over the positions
        "sizes",  # a shape that holds the length
        "seed",  # a random generator's state
        "tally",  # a metric's state, with totals added to it
        "empty",  # a list with nothing in it yet
        "coupled",
    ]
    degree: int = 0  # the power of the length that it is multiplied by
    axis: int = 0  # each: where the positions lie
    run: int = 1  # each: how many indices in a row of that axis belong to one position
    is_gradient: bool = False  # linear in the gradient that a custom gradient receives
    reason: str = dataclasses.field(default="", compare=False)

    @property
    def adds_up_as(self) -> str | None:
        """ "sum" or "mean", where the micro-batches' values give the whole batch's that way."""
        term = _as_total(self)
        return {0: "sum", -1: "mean"}.get(term.degree) if term.kind == "total" else None


FIXED, SEED, TALLY = Dependence("fixed"), Dependence("seed"), Dependence("tally")
EACH_ROW = Dependence("each")
_SIZES, _EMPTY = Dependence("sizes"), Dependence("empty")


def coupled(reason: str) -> Dependence:
    return Dependence("coupled", reason=reason)


def dependences(
    outputs: Sequence[Pair], lengths: tuple[int, int], known: Mapping[Any, Dependence]
) -> list[Dependence]:
    """How each output of two traces depends on the positions.

    `known` describes inputs of the first trace, by their `ref()`. Any other input holds the
    positions if its shape grows.
    """
    return _Follower(lengths, known).follow(outputs)


class _Follower:
    """Walks two traces side by side. An operation's `peer` is the same one in the second."""

    def __init__(self, lengths: tuple[int, int], known: Mapping[Any, Dependence]) -> None:
        self._lengths, self._known = lengths, dict(known)
        self._results: dict[tuple[tf.Operation, tf.Operation], list[Dependence]] = {}

    def follow(self, outputs: Sequence[Pair]) -> list[Dependence]:
        pending = [(first.op, second.op) for first, second in outputs]
        while pending:  # a deep model would overflow Python's stack
            op, peer = pending[-1]
            operands = _pairs(op.inputs, peer.inputs) if _is_same(op, peer) else []
            missing = [(a.op, b.op) for a, b in operands if (a.op, b.op) not in self._results]
            if (op, peer) in self._results:
                pending.pop()
            elif missing:
                pending += missing
            else:
                self._results[op, peer] = self._apply(op, peer, list(map(self._value, operands)))
        return list(map(self._value, outputs))

    def _value(self, pair: Pair) -> Dependence:
        if pair[0].value_index != pair[1].value_index:
            return coupled("its code depends on the batch size")
        return self._results[pair[0].op, pair[1].op][int(pair[0].value_index)]

    def _apply(
        self, op: tf.Operation, peer: tf.Operation, inputs: list[Dependence]
    ) -> list[Dependence]:
        def for_all(value: Dependence) -> list[Dependence]:
            return [value] * len(op.outputs)

        if _literal(op) is not None and _literal(peer) is not None:
            return [self._constant((op.outputs[0], peer.outputs[0]))]
        if not _is_same(op, peer):
            return for_all(coupled("its code depends on the batch size"))
        outputs = _pairs(op.outputs, peer.outputs)
        if op.type == "Placeholder":
            return [self._known.get(op.outputs[0].ref()) or self._uniform(outputs[0], FIXED)]
        if op.type in _SHAPES:
            operands = _pairs(op.inputs, peer.inputs)
            return [self._shape(*each) for each in zip(operands, outputs, inputs, strict=True)]
        if op.type in _CALLS | _BRANCHES | _LOOPS:
            results = self._nested(op, peer, inputs)
        elif op.type in ("Identity", "IdentityN", "XlaOptimizationBarrier"):
            results = inputs
        elif mixed := next((value for value in inputs if value.kind == "coupled"), None):
            return for_all(mixed)
        elif op.type.startswith("TensorList"):
            results = for_all(_on_list(op, inputs))
        elif op.type in DRAWS:
            results = [self._draw(op, outputs[0], inputs)]
        else:
            results = self._compute(op, peer, inputs)
        if tf_api.has_custom_gradient(op) and (reason := self._backward(op, peer, inputs)):
            return for_all(coupled(f"it has a custom gradient that {reason}"))
        return results

    def _compute(
        self, op: tf.Operation, peer: tf.Operation, inputs: list[Dependence]
    ) -> list[Dependence]:
        outputs, kinds = _pairs(op.outputs, peer.outputs), {value.kind for value in inputs}
        if "tally" in kinds:
            return [_tallied(op, inputs)] * len(outputs)
        if all(value in (FIXED, SEED) for value in inputs):
            if any(word in op.type for word in ("Random", "Multinomial", "Truncated")):
                is_key = op.type.startswith("StatelessRandomGet")
                if not is_key:
                    return [coupled(f"one random draw ({op.type}) serves all rows")] * len(outputs)
            return [SEED if SEED in inputs else FIXED] * len(outputs)
        if op.type in _ON_SIZES and kinds <= {"fixed", "sizes"}:
            found = [self._evaluated(pair) for pair in outputs]
            if all(found):
                return [value for value in found if value]
            if "sizes" in kinds:
                return [_SIZES] * len(outputs)
        if any(tensor.dtype == tf.variant for tensor in op.inputs):
            return [coupled(f"{op.type} is not known to keep rows apart")] * len(outputs)
        if op.type == "Reshape":
            return [self._reshaped(op, outputs[0], inputs[0])]
        axes = axes_of(op)
        if axes is None:
            return [coupled(f"{op.type} is not known to keep rows apart")] * len(outputs)
        if axes != axes_of(peer):
            return [coupled(f"{op.type} depends on the batch size")] * len(outputs)
        return [self._labelled(op, axes, inputs, *each) for each in enumerate(outputs)]

    def _labelled(
        self, op: tf.Operation, axes: Axes, inputs: list[Dependence], index: int, output: Pair
    ) -> Dependence:
        places, data = set(), list(inputs)
        for position, (operand, value) in enumerate(zip(axes.operands, inputs, strict=True)):
            if operand == "size" and value.kind in ("fixed", "sizes") and not value.is_gradient:
                data[position] = FIXED
            elif value.kind in ("sizes", "seed") or (isinstance(operand, str) and value != FIXED):
                return coupled(f"the settings of {op.type} depend on the rows")
            elif value.kind == "each":
                places.add((operand[value.axis], value.run))
        scaled = _scaled(op, data)
        if scaled.kind != "each":
            return self._uniform(output, scaled)
        (label, run), labels = next(iter(places)), list(axes.results[index])
        if len(places) > 1 or label is None:
            return coupled(f"{op.type} moves data between rows")
        if label in labels:
            return self._placed(op, output, scaled, labels.index(label), run)
        if not axes.sums or self._growing(output) != []:
            return coupled(f"{op.type} combines rows")
        degree = scaled.degree - (op.type == "Mean")
        return Dependence("total", degree, is_gradient=scaled.is_gradient)

    def _placed(
        self, op: tf.Operation, output: Pair, value: Dependence, axis: int, run: int
    ) -> Dependence:
        if self._growing(output) != [axis] or output[0].shape[axis] % (run * self._lengths[0]):
            return coupled(f"the shape that {op.type} gives does not keep the rows on one axis")
        return dataclasses.replace(value, axis=axis, run=run)

    def _uniform(self, output: Pair, value: Dependence) -> Dependence:
        """`value`, repeated for each position if the shape grows."""
        axes = self._growing(output)
        if axes == [] or value.kind == "coupled":
            return value
        if output[0].dtype in (tf.resource, tf.variant):
            return value
        if value.kind == "total":
            return coupled("a sum over all rows goes into each row")
        if axes is None or len(axes) > 1:
            return coupled(f"the shape that {output[0].op.type} gives is not one part for each row")
        run = output[0].shape[axes[0]] // self._lengths[0]
        return dataclasses.replace(value, kind="each", axis=axes[0], run=run)

    def _reshaped(self, op: tf.Operation, output: Pair, value: Dependence) -> Dependence:
        if value.kind != "each":
            return self._uniform(output, value)
        axes, before, after = self._growing(output), op.inputs[0].shape, output[0].shape
        if axes and len(axes) == 1:
            stride = value.run * math.prod(before[value.axis + 1 :])
            run, rest = divmod(stride, math.prod(after[axes[0] + 1 :]) or 1)
            if run and not rest and after[axes[0]] % (run * self._lengths[0]) == 0:
                return dataclasses.replace(value, axis=axes[0], run=run)
        return coupled("Reshape moves data between rows")

    def _draw(self, op: tf.Operation, output: Pair, inputs: list[Dependence]) -> Dependence:
        if op.type in SEEDED_DRAWS and SEED not in inputs:
            return coupled("it draws from a constant seed, which would repeat in every part")
        if any(value not in (FIXED, SEED) for value in inputs[1:]):
            return coupled(f"the settings of {op.type} depend on the rows")
        if self._growing(output) == []:
            return coupled("one random draw serves all rows")
        return self._uniform(output, FIXED)

    def _constant(self, pair: Pair) -> Dependence:
        first, second = (_literal(tensor.op) for tensor in pair)
        if self._growing(pair) == []:
            return self._compared(first, second)
        if first.size and second.size and all((a == a.flat[0]).all() for a in (first, second)):
            return self._uniform(pair, self._compared(first.flat[0], second.flat[0]))
        return coupled("a constant gives each row a value by its position")

    def _shape(self, operand: Pair, output: Pair, value: Dependence) -> Dependence:
        if value == FIXED:
            return FIXED
        found = self._evaluated(output) if self._growing(operand) is not None else None
        return found or coupled("a shape depends on the data")

    def _evaluated(self, pair: Pair) -> Dependence | None:
        counts = [tensor.shape.num_elements() for tensor in pair]
        if None in counts or max(counts) > _MOST_SIZES or counts[0] != counts[1]:
            return None
        first, second = map(tf_api.folded, pair)
        return None if first is None or second is None else self._compared(first, second)

    def _compared(self, first: Any, second: Any) -> Dependence:
        first, second = np.asarray(first), np.asarray(second)
        if np.array_equal(first, second, equal_nan=first.dtype.kind == "f"):
            return FIXED
        if first.dtype.kind in "iu" and first.size > 1:
            return _SIZES
        if first.size == 1 and first.dtype.kind in "iuf" and first.item() * second.item() > 0:
            power = math.log(second.item() / first.item(), self._lengths[1] / self._lengths[0])
            if round(power) and abs(power - round(power)) < 1e-4:
                return Dependence("fixed", round(power))
        return coupled("a constant changes with the batch size, or from one call to the next")

    def _growing(self, pair: Pair) -> list[int] | None:
        """The axes that grow with the length. None if a shape is unknown or grows otherwise."""
        (first, second), (short, long) = (tensor.shape for tensor in pair), self._lengths
        if not (first.is_fully_defined() and second.is_fully_defined()):
            return None
        if first.rank != second.rank:
            return None
        axes = [axis for axis in range(first.rank) if first[axis] != second[axis]]
        return axes if all(first[axis] * long == second[axis] * short for axis in axes) else None

    def _backward(self, op: tf.Operation, peer: tf.Operation, inputs: list[Dependence]) -> str:
        """What is wrong with the custom gradient of `op`, if anything."""
        if op.type != "IdentityN":
            return "replaces TensorFlow's own"
        if any(value.kind == "coupled" for value in inputs):
            return next(value.reason for value in inputs if value.kind == "coupled")
        (incoming, found), (_, peer_found) = map(tf_api.trace_custom_gradient, (op, peer))
        expected = [_gradient_of(value) for value in inputs]
        pairs = zip(incoming, expected, strict=True)
        self._known |= {tensor.ref(): value for tensor, value in pairs if tensor is not None}
        self._results[op, peer] = inputs  # the gradient may read the results
        for ours, theirs, wanted in zip(found, peer_found, expected, strict=True):
            if ours is None or theirs is None or _is_zero(ours):
                continue
            (value,) = self.follow([(ours, theirs)])
            if value != wanted:
                return f"may mix rows: {value.reason or 'it is not linear in what it receives'}"
        return ""

    def _nested(
        self, op: tf.Operation, peer: tf.Operation, inputs: list[Dependence]
    ) -> list[Dependence]:
        def follow(attribute: str, given: list[Dependence]) -> list[Dependence]:
            first, second = (
                tf_api.traced_graph(each, each.get_attr(attribute).name) for each in (op, peer)
            )
            known = {t.ref(): value for t, value in zip(first.inputs, given, strict=False)}
            return dependences(_pairs(first.outputs, second.outputs), self._lengths, known)

        if op.type in _CALLS:
            return follow("f", inputs)
        if op.type in _BRANCHES:
            if inputs[0] != FIXED:
                return [coupled("it chooses one branch for all rows")] * len(op.outputs)
            branches = (follow(name, inputs[1:]) for name in ("then_branch", "else_branch"))
            return list(map(_joined, *branches))
        while (carried := list(map(_joined, inputs, follow("body", inputs)))) != inputs:
            inputs = carried
        if follow("cond", inputs) != [FIXED]:
            return [coupled("it loops over the rows, or until all are done")] * len(op.outputs)
        return inputs


def _pairs(first: Sequence[tf.Tensor], second: Sequence[tf.Tensor]) -> list[Pair]:
    return list(zip(first, second, strict=True))


def _is_same(op: tf.Operation, peer: tf.Operation) -> bool:
    def outline(each: tf.Operation) -> Any:
        settings = {
            name: value
            for name, value in each.node_def.attr.items()
            if not name.startswith(("_", "seed")) and "shape" not in name
            if value.WhichOneof("value") not in ("func", "tensor")
        }
        return each.type, len(each.inputs), len(each.outputs), settings

    return op.type == peer.type != "Const" and bool(outline(op) == outline(peer))


def _literal(op: tf.Operation) -> Any:
    """A constant's value. `tf.zeros` is a Const where it is small, and a Fill where it is not."""
    if op.type == "Fill" and all(tensor.op.type == "Const" for tensor in op.inputs):
        op = op.inputs[1].op
    return np.asarray(tf.get_static_value(op.outputs[0])) if op.type == "Const" else None


def _is_zero(tensor: tf.Tensor) -> bool:
    while tensor.op.type in ("Cast", "Identity", "BroadcastTo"):
        tensor = tensor.op.inputs[0]
    value = _literal(tensor.op)
    return tensor.op.type == "ZerosLike" or (value is not None and not np.any(value))


def _as_total(value: Dependence) -> Dependence:
    """A constant is its own mean, and the length is a sum of ones."""
    if value.kind != "fixed":
        return value
    return dataclasses.replace(value, kind="total", degree=value.degree - 1)


def _gradient_of(value: Dependence) -> Dependence:
    """What all positions share gets a sum of their gradients."""
    kind: Any = "each" if value.kind == "each" else "total"
    return dataclasses.replace(value, kind=kind, degree=0, is_gradient=True)


def _scaled(op: tf.Operation, inputs: list[Dependence]) -> Dependence:
    """The result's kind and factor. Totals, factors and gradients only pass where it is linear."""
    kinds = {value.kind for value in inputs}
    if {"each", "total"} <= kinds:
        return coupled("a sum over all rows goes into each row")
    kind: Any = next((kind for kind in ("each", "total") if kind in kinds), "fixed")
    rest, degree, totals, gradients = dict(enumerate(inputs)), 0, 0, 0
    if op.type in QUOTIENTS and inputs[1].kind != "total" and not inputs[1].is_gradient:
        degree = -rest.pop(1).degree
    for group in linear_operands(op):
        terms = [rest.pop(i) for i in group]
        terms = [t for t, i in zip(terms, group, strict=True) if not _is_zero(op.inputs[i])]
        if any(term.kind == "total" for term in terms):
            terms, totals = list(map(_as_total, terms)), totals + 1
        if len({(term.degree, term.is_gradient) for term in terms}) > 1:
            return coupled(f"{op.type} joins terms that scale differently with the batch size")
        degree += terms[0].degree if terms else 0
        gradients += terms[0].is_gradient if terms else 0
    if gradients > 1 or any(value.is_gradient for value in rest.values()):
        return coupled(f"{op.type} is not linear in the gradient")
    if totals > 1 or any(value.degree or value.kind == "total" for value in rest.values()):
        return coupled(f"{op.type} needs the batch size, or a sum over all rows, at once")
    return Dependence(kind, degree, is_gradient=bool(gradients))


def _tallied(op: tf.Operation, inputs: list[Dependence]) -> Dependence:
    if op.type == "StopGradient":
        return TALLY
    if op.type in ("Add", "AddV2") or (op.type == "Sub" and inputs[0] == TALLY):
        added = [
            value
            for value, tensor in zip(inputs, op.inputs, strict=True)
            if value != TALLY and not _is_zero(tensor)
        ]
        if inputs.count(TALLY) == 1 and all(value.adds_up_as == "sum" for value in added):
            return TALLY
    return coupled("the update is not a plain sum over the rows")


def _joined(first: Dependence, second: Dependence) -> Dependence:
    """A value that may be either."""
    if first.kind == "coupled" or first == second or second == _EMPTY:
        return first
    if second.kind == "coupled" or first == _EMPTY:
        return second
    return coupled("a loop or a branch changes how a tensor holds the rows")


def _on_list(op: tf.Operation, inputs: list[Dependence]) -> Dependence:
    """The lists that loops read and fill. A list is described as its elements are."""

    def shifted(value: Dependence, by: int) -> Dependence:
        if value.kind != "each":
            return FIXED if value == _EMPTY else value
        if value.axis + by < 0:
            return coupled("it loops over the rows")
        return dataclasses.replace(value, axis=value.axis + by)

    if op.type == "TensorListReserve" and inputs[1] == FIXED:
        return _EMPTY
    if op.type == "TensorListFromTensor":
        return shifted(inputs[0], -1)
    if op.type == "TensorListStack":
        return shifted(inputs[0], 1)
    if op.type == "TensorListGetItem" and inputs[1] == FIXED:
        return inputs[0]
    if op.type == "TensorListSetItem" and inputs[1] == FIXED:
        return _joined(inputs[0], inputs[2])
    if op.type == "TensorListLength":
        return FIXED
    return coupled(f"it loops over the rows ({op.type})")
