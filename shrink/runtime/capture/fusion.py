"""Finds the operations of a trace that can share one loop over an axis of its result.

From the result backwards, an operation joins the loop if all that reads it wants the same part of
it. For attention along the queries, that takes in the scores, the softmax, dropout and the making
of the mask, and leaves the keys and values outside.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from shrink.runtime.analysis.slicing import Cut, Need, needs_of
from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.capture.digests import SHAPE_OPS
from shrink.runtime.capture.op_trace import SAMPLE_LENGTH, SAMPLE_ROWS, OpTrace


class LoopBody(NamedTuple):
    ops: list[tf.Operation]  # in order
    entering: list[tuple[tf.Tensor, Cut | None]]  # what they read from outside, and how


class Fusion:
    """The loop over `axis` of the trace's first result. Raises `UntraceableError` without one.

    Attributes:
        needs: For each operation that runs on a part, what it takes of its operands.
        cuts: For those operations' results, by name, where they hold the positions.
        results: The trace's results that come out of the loop.
        body: The loop's operations.
        ruler: A tensor from outside the loop with its cut axis, whose size counts the positions.
    """

    def __init__(self, trace: OpTrace, axis: int) -> None:
        self.trace = trace
        self.needs: dict[tf.Operation, list[Need]] = {}
        self.cuts: dict[str, Cut] = {}
        self._order = {op: index for index, op in enumerate(trace.ops)}
        self._from_weights = self._weights_alone()
        parts = trace.results.parts
        lead = trace.sized(parts[0]).shape[: axis + 1] if parts else tf.TensorShape(None)
        if not lead.is_fully_defined() or lead.rank <= axis or lead[axis] < 2:
            raise UntraceableError("its result has no such axis")
        self.length: int = lead[axis]  # at the sample sizes
        wanted: dict[str, set[Cut | None]] = defaultdict(set)
        for part in parts:
            is_alike = part.dtype.is_floating and trace.sized(part).shape[: axis + 1] == lead
            wanted[part.name].add(Cut(axis) if is_alike else None)
        for _, value in trace.writes:
            wanted[value.name].add(None)
        for op in reversed(trace.ops):
            self._visit(op, wanted)
        self.results = list({p.name: p for p in parts if p.name in self.cuts}.values())
        if parts[0].shape[axis] is None and not self._share_positions():
            raise UntraceableError("its results may have different lengths")
        self.body = self.body_for(self.results)
        self.ruler = self._ruler()

    def _visit(self, op: tf.Operation, wanted: dict[str, set[Cut | None]]) -> None:
        asked = [(i, cut) for i, made in enumerate(op.outputs) for cut in wanted[made.name]]
        if not asked or op.type in SHAPE_OPS:  # a shape does not take the values
            return
        first, *others = (self._needs(op, index, cut) for index, cut in asked)
        if first and all(other == first for other in others) and len(asked) == len(dict(asked)):
            self.needs[op] = first
            self.cuts.update({op.outputs[index].name: cut for index, cut in asked if cut})
        for tensor, need in zip(
            op.inputs, self.needs.get(op, [None] * len(op.inputs)), strict=True
        ):
            wanted[tensor.name].add(need if isinstance(need, Cut) else None)

    def _needs(self, op: tf.Operation, index: int, cut: Cut | None) -> list[Need] | None:
        if cut is None or not op.inputs or self._gathers_trained(op):
            return None
        needs = needs_of(self.trace.sized(op.outputs[0]).op, index, cut, self.length)
        if self.trace.sized(op.outputs[0]) is not op.outputs[0]:  # a run must not be a free size
            runs = [need.run for need in needs or () if isinstance(need, Cut)]
            if any(run % size == 0 for run in runs for size in (SAMPLE_ROWS, SAMPLE_LENGTH)):
                return None
        return needs

    def _share_positions(self) -> bool:
        """Whether all results are cut from common tensors. Free sizes look alike in the sample."""
        bodies = (self.body_for([result]) for result in self.results)
        sources = [{(t.name, cut) for t, cut in body.entering if cut} for body in bodies]
        return all(each & sources[0] for each in sources[1:])

    def _weights_alone(self) -> dict[str, bool]:
        """The tensors that follow from weights and constants, and whether such a weight trains."""
        found = self._from_weights = {t.name: v.trainable for v, t in self.trace.reads}
        constants = set[str]()
        for op in self.trace.ops:
            names, made = {t.name for t in op.inputs}, [tensor.name for tensor in op.outputs]
            if op.type == "Placeholder" or self._gathers_trained(op):
                continue
            if names <= constants:
                constants.update(made)
            elif all(name in found or name in constants for name in names):
                found.update(dict.fromkeys(made, any(map(found.get, names))))
        return found

    def _gathers_trained(self, op: tf.Operation) -> bool:
        """Its gradient must stay sparse, since optimizers treat the two kinds differently."""
        return op.type.startswith("Gather") and self._from_weights.get(op.inputs[0].name, False)

    def is_weight(self, tensor: tf.Tensor) -> bool:
        return tensor.name in self._from_weights

    def body_for(self, results: Iterable[tf.Tensor]) -> LoopBody:
        """What follows from weights alone runs inside too, or an expanded kernel would be kept."""
        pending, ops = [tensor.op for tensor in results], set[tf.Operation]()
        entering: dict[tuple[str, Cut | None], tuple[tf.Tensor, Cut | None]] = {}
        for op in pending:
            if op in ops:
                continue
            ops.add(op)
            needs = self.needs.get(op, [None] * len(op.inputs))
            for tensor, need in zip(op.inputs, needs, strict=True):
                is_repeated = need is None and self.is_weight(tensor) and len(tensor.op.inputs)
                if is_repeated or (isinstance(need, Cut) and tensor.name in self.cuts):
                    pending.append(tensor.op)
                elif not isinstance(need, str):
                    entering[tensor.name, need] = tensor, need
        inside = sorted(ops, key=self._order.__getitem__)
        return LoopBody(inside, sorted(entering.values(), key=lambda e: self._order[e[0].op]))

    def _ruler(self) -> tuple[tf.Tensor, int]:
        measuring = (op for op in self.trace.ops if op.type in SHAPE_OPS)
        looped = (op for op in measuring if any(tensor.name in self.cuts for tensor in op.inputs))
        # The shape of a tensor in the loop is worked out from the ruler's, so that must come first.
        latest = min(map(self._order.__getitem__, looped), default=len(self._order))
        for tensor, cut in self.body.entering:
            is_plain = cut and self.trace.sized(tensor).shape[cut.axis] == self.length
            if cut and is_plain and self._order[tensor.op] < latest:
                return tensor, cut.axis
        raise UntraceableError("each position of its result depends on all of them")
