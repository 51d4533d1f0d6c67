"""Emits the kernels of one computation, and follows the layout of their results."""

from dataclasses import dataclass, field
from typing import Any

from shrink.estimator.program import kinds
from shrink.estimator.program.nodes import Op, Program, Shape, Value
from shrink.estimator.xla.kernels import Kernel, Kind

# Each fused copy would branch on its index, so XLA seldom fuses these into several readers.
_CONCATENATIONS = ("ConcatV2", "Pack")


@dataclass
class TensorList:
    """The values that one list passes through. Its first element settles their size."""

    length: int | None
    members: list[Value] = field(default_factory=list)
    element: Value | None = None


@dataclass
class LoweringState:
    """What a computation and the bodies inside it have in common."""

    layouts: bool  # whether to emit the transposes that cuDNN needs
    channels_first: set[Value] = field(default_factory=set)
    lists: dict[Value, TensorList] = field(default_factory=dict)
    # A convolution's layout spreads back through a loop's slices, to the sliced tensor.
    sliced_from: dict[Value, Value] = field(default_factory=dict)
    transposed_whole: set[Value] = field(default_factory=set)


class Emitter:
    """Appends kernels to one computation, and tracks which values have channels first."""

    def __init__(self, shared: LoweringState, program: Program, values: dict[Value, Value]) -> None:
        self.shared = shared
        self.values = values  # by the program's value; for a handle, the variable's contents
        self.uses = program.uses()
        self.tested_relus = {node.inputs[1] for node in program.nodes if node.type == "ReluGrad"}
        self.node = Op("", "", [], [])  # the one being lowered
        self.kernels: list[Kernel] = []
        self.producers: dict[Value, Kernel] = {}
        self.made: dict[Any, Value] = {}
        self.compared: set[Shape] = set()  # shapes whose zeros a kernel reads

    def emit(self, kind: Kind, inputs: list[Value], like: list[Value], **facts: Any) -> Kernel:
        outputs = [self.new(value) for value in like]
        kernel = Kernel(kind, self.node, {value: value.bytes for value in inputs}, outputs, **facts)
        if kind in (Kind.LOOP, Kind.REDUCTION):
            kernel.extent = (outputs if kind is Kind.LOOP else inputs)[0].size
        self.kernels.append(kernel)
        self.producers.update(dict.fromkeys(outputs, kernel))
        return kernel

    def new(self, like: Value) -> Value:
        """A value with the size and layout of `like`."""
        value = Value(like.shape, like.dtype, like.itemsize, self.node)
        if like in self.shared.channels_first:
            self.shared.channels_first.add(value)
        if like in self.shared.lists:
            self.shared.lists[value] = self.shared.lists[like]
            self.shared.lists[value].members.append(value)
        return value

    def loop(self, inputs: list[Value], like: Value, **facts: Any) -> Value:
        """An element-by-element kernel, whose result has the layout of its inputs."""
        kernel = self.emit(Kind.LOOP, inputs, [like], **facts)
        kernel.reads |= {v: like.size * v.itemsize for v in inputs if 1 < v.size < like.size}
        whole = [value for value in inputs if value.size == like.size and value in self.producers]
        whole = [value for value in whole if self.producers[value].reads]
        transposed = self.shared.channels_first.intersection(inputs)
        if any(value.size == like.size for value in transposed):
            self.shared.channels_first.add(kernel.outputs[0])
        if not transposed or transposed.issuperset(whole):
            kernel.aligned = {value for value in inputs if value.size == like.size}
        return kernel.outputs[0]

    def move(self, inputs: list[Value], like: Value, *, part: bool = False) -> Value:
        kernel = self.emit(Kind.LOOP, inputs, [like], costly=self.node.type in _CONCATENATIONS)
        if part or self.node.type in kinds.SLICES:
            kernel.reads[inputs[0]] = like.bytes
            if len(like.shape) > 2 and inputs[0] not in self.producers:
                self.shared.sliced_from[kernel.outputs[0]] = inputs[0]
        if whole := self.shared.sliced_from.get(inputs[0]):
            self.shared.sliced_from[kernel.outputs[0]] = whole
        if len(like.shape) > 2 and not self.shared.channels_first.isdisjoint(inputs):
            self.shared.channels_first.add(kernel.outputs[0])
        return kernel.outputs[0]

    def copy(self, value: Value, purpose: Any, like: Value | None = None) -> Value:
        """A transposed or padded copy, made once for each purpose."""
        if (value, purpose) not in self.made:
            like = (like or value).like()
            self.made[value, purpose] = self.emit(Kind.LOOP, [value], [like]).outputs[0]
        return self.made[value, purpose]

    def zeros(self, like: Value) -> Value:
        # XLA merges equal constants, so one stored tensor of zeros serves every reader.
        key = (like.shape, like.dtype)
        if key not in self.made:
            self.made[key] = self.loop([], like.like())
        return self.made[key]

    def view(self, value: Value, before: Shape, after: Shape) -> Value:
        keeps_layout = len(after) > 2 and before[-1:] == after[-1:] and before[0] == after[0]
        return value if keeps_layout else self.channels_last(value)

    def channels_last(self, value: Value) -> Value:
        return self.copy(value, "last") if value in self.shared.channels_first else value

    def reduce(self, inputs: list[Value], like: Value) -> Value:
        if inputs[0].size == like.size and len(inputs) == 1 and inputs[0].dtype == like.dtype:
            return inputs[0]
        return self.emit(Kind.REDUCTION, inputs, [like]).outputs[0]

    def update(self, target: Value, changes: list[Value]) -> Value:
        kernel = self.emit(Kind.ROOT, [target, *changes], [target], updates=[target])
        kernel.reads[target] = 0
        return kernel.outputs[0]

    def scatter(self, base: Value, changes: list[Value], layout_of: Value) -> Value:
        result = self.update(base, changes)
        if layout_of in self.shared.channels_first:
            self.shared.channels_first.add(result)
        return result

    def own_zeros(self, like: Value) -> Value:
        """Zeros to overwrite. If other kernels read such zeros, one kernel writes both copies."""
        zeros = self.zeros(like)
        if like.shape not in self.compared:
            return zeros
        both, copy = self.producers[zeros], self.new(zeros)
        both.kind, both.outputs = Kind.ROOT, [*both.outputs, copy]
        self.producers[copy] = both
        return copy
