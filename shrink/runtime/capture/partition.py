"""Cuts a recorded program into the nodes of a graph.

Each call of a sublayer is a node, and the operations between two calls are one or a few. What
follows from constants, weights and shapes alone is computed anew by each node that needs it. So a
`tf.shape(x)[0]` from the top of a `call` ties no two nodes together, and is right in a micro-batch.
The same holds for a mask over pairs of positions, so that it can be made in attention's chunks.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api
from shrink.runtime.analysis.graph import Graph, Node, ValueRef, symbolic_like, value_ids_in
from shrink.runtime.capture.instructions import Fragment, Instruction, Program
from shrink.runtime.capture.recording import Recording

# Each begins a node, so that code without sublayers has places to cut too.
_COSTLY = ("Conv", "DepthwiseConv", "MatMul", "BatchMatMul", "Einsum")
_MASKING: tuple[str, ...] = (
    "Add",
    "Broadcast",
    "Cast",
    "Equal",
    "ExpandDims",
    "Greater",
    "Less",
    "Logical",
)
_MASKING += ("Maximum", "Minimum", "Mul", "NotEqual", "Reshape", "Select", "Strided", "Sub", "Tile")


class CapturedGraph(Graph):
    """The graph `whole`, with its blocks opened, for the shapes and the mode of one recording."""

    def __init__(self, whole: Graph, recording: Recording) -> None:
        self._whole, self._recording = whole, recording
        self.nodes, self.tensors = [], []
        self._shapes = [tensor.shape for tensor in recording.slots.tensors]
        self._ids: dict[int, int] = {}  # by slot
        self.inputs = tuple(
            self._number(whole.tensors[value_id]) if slot is None else self._define(slot)
            for slot, value_id in zip(recording.inputs, whole.inputs, strict=True)
        )
        program = _without_dead_code(recording.slots.program, recording.outputs)
        self._derived = _derived(program, recording.written)
        self._derived |= _masks(program, recording.slots.tensors)
        self._position = {each: index for index, each in enumerate(program)}
        program = [each for each in program if self._derived.keys().isdisjoint(each.outputs)]
        self._last_use = {slot: self._position[e] for e in program for slot in self._sources([e])}
        self._last_use |= dict.fromkeys(self._reach(recording.outputs)[1], len(self._position))
        for run in _runs(program):
            if isinstance(run, Node):
                self._add_call(run)
                continue
            for part in self._ending_at_results(run):
                self._add_fragment(part, self._results(part, part[-1]))
        self.outputs = tuple(map(self._value, recording.outputs))
        del self._recording  # and with it the trace

    def flatten_inputs(self, x: Any) -> list[Any]:
        return self._whole.flatten_inputs(x)

    def pack_outputs(self, outputs: Sequence[Any]) -> Any:
        return self._whole.pack_outputs(outputs)

    def learn_sizes(self, shapes: Mapping[int, tf.TensorShape]) -> None:
        """From a run on real shapes. With free rows, a reshape to `-1` loses the other sizes."""
        for value_id, shape in shapes.items():
            old = self.tensors[value_id]
            if None in old.shape[1:] and shape.rank == len(old.shape):
                spec = tf.TensorSpec((old.shape[0], *shape[1:]), old.dtype)
                self.tensors[value_id] = symbolic_like(spec, keras_api.mask_of(old))

    def _define(self, slot: int) -> int:
        slots = self._recording.slots
        self._ids[slot] = self._number(symbolic_like(slots.tensors[slot], slots.masks[slot]))
        return self._ids[slot]

    def _value(self, slot: int) -> int:
        if slot in self._derived:
            self._add_fragment([], [slot])
        return self._ids[slot]

    def _reach(self, slots: Iterable[int]) -> tuple[set[Instruction], list[int]]:
        """The instructions that derive these slots, and the other slots that they come from."""
        found, sources, pending = set[Instruction](), dict[int, None](), list(slots)
        for slot in pending:
            if (maker := self._derived.get(slot)) is None:
                sources[slot] = None
            elif maker not in found:
                found.add(maker)
                pending += maker.inputs
        return found, list(sources)

    def _sources(self, run: Iterable[Instruction | Node]) -> list[int]:
        return self._reach(slot for each in run for slot in each.inputs)[1]

    def _results(self, run: Sequence[Instruction], last: Instruction) -> list[int]:
        """What `run` makes that is read after `last`."""
        made = (slot for each in run for slot in each.outputs)
        return [slot for slot in made if self._last_use.get(slot, -1) > self._position[last]]

    def _ending_at_results(self, run: list[Instruction]) -> Iterator[list[Instruction]]:
        """A node with one result can run in tiles."""
        start = 0
        for stop, each in enumerate(run, start=1):
            if stop == len(run) or self._results([each], run[-1]):
                yield run[start:stop]
                start = stop

    def _add_call(self, call: Node) -> None:
        arguments = keras.tree.map_structure(
            lambda item: ValueRef(self._value(item.index)) if isinstance(item, ValueRef) else item,
            call.arguments,
        )
        ids = {"inputs": value_ids_in(arguments), "outputs": tuple(map(self._define, call.outputs))}
        self.nodes.append(dataclasses.replace(call, arguments=arguments, **ids))  # type: ignore[arg-type]

    def _add_fragment(self, run: Sequence[Instruction], results: Sequence[int]) -> None:
        derived, sources = self._reach([*(slot for each in run for slot in each.inputs), *results])
        made = {slot for each in run for slot in each.outputs}
        inputs = [slot for slot in sources if slot not in made]
        ordered = sorted([*run, *derived], key=self._position.__getitem__)
        named = [each for each in run if not each.name.startswith("set_")] or ordered
        frame = named[-1].frame
        fragment = Fragment(
            frame.layer.name if frame else "", ordered, inputs, results, self._shapes
        )
        read = tuple(self._ids[slot] for slot in inputs)
        name = self._recording.unique(frame, named[-1].name.removesuffix("V2").lower())
        arguments: Any = (tuple(map(ValueRef, read)), {})
        outputs = tuple(map(self._define, results))
        self.nodes.append(Node(name, fragment, arguments, read, outputs, None))


def _without_dead_code(program: Program, outputs: Sequence[int]) -> Program:
    needed, kept = set(outputs), []
    for each in reversed(program):
        if isinstance(each, Node) or each.kind == "effect" or not needed.isdisjoint(each.outputs):
            needed.update(each.inputs)
            kept.append(each)
    return kept[::-1]


def _derived(program: Program, written: set[int]) -> dict[int, Instruction]:
    """The slots that do not depend on the data's values, each with its instruction."""
    derived: dict[int, Instruction] = {}
    for each in program:
        if isinstance(each, Instruction) and written.isdisjoint(map(id, each.variables)):
            follows = each.kind == "pure" and all(slot in derived for slot in each.inputs)
            if follows or each.kind == "shape":
                derived.update(dict.fromkeys(each.outputs, each))
    return derived


def _masks(program: Program, tensors: Sequence[tf.Tensor]) -> dict[int, Instruction]:
    """The slots in which ids or padding are broadcast to more axes, with no weight involved."""
    constants = _derived([each for each in program if not each.variables], set())
    discrete = {slot for slot, tensor in enumerate(tensors) if not tensor.dtype.is_floating}
    masks: dict[int, Instruction] = {}

    def axes(slot: int) -> int:
        return sum(size != 1 for size in tensors[slot].shape or ())

    for each in program:
        sources = [slot for slot in each.inputs if slot not in constants]
        is_cheap = isinstance(each, Instruction) and each.name.startswith(_MASKING)
        if is_cheap and each.kind == "pure" and sources and discrete.issuperset(sources):  # type: ignore[union-attr]
            discrete.update(each.outputs)
            if masks.keys() & sources or axes(each.outputs[0]) > max(map(axes, sources)):
                masks.update(dict.fromkeys(each.outputs, each))  # type: ignore[arg-type]
    return masks


def _runs(program: Program) -> Iterator[Node | list[Instruction]]:
    """The calls, and between them the runs of instructions that belong to one block."""
    run: list[Instruction] = []
    for each in program:
        is_call = isinstance(each, Node)
        if run and (is_call or each.name.startswith(_COSTLY) or each.frame != run[-1].frame):  # type: ignore[union-attr]
            yield run
            run = []
        if isinstance(each, Node):
            yield each
        else:
            run.append(each)
    if run:
        yield run
