"""A traced function as plain nodes and values, which the simulations share."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

Shape = tuple[int, ...]
T = TypeVar("T")


def post_order(roots: Iterable[T], needs: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Each item once, after all that it needs. It does not recurse, since graphs are deep."""
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        if (item := next(pending[-1], None)) is None:
            pending.pop()
            if path:
                yield path.pop()
        elif item not in seen:
            seen.add(item)
            path.append(item)
            pending.append(iter(needs(item)))


@dataclass(eq=False, slots=True)
class Value:
    """A tensor. A variable's handle has the variable's shape and type, and a list has none."""

    shape: Shape
    dtype: str
    itemsize: int
    node: "Op | None" = None
    is_handle: bool = False
    is_static: bool = False  # known before the step runs
    known: Any = None  # the contents of a small static tensor of integers
    bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.bytes = math.prod(self.shape) * self.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_list(self) -> bool:
        return self.dtype == "variant"

    def like(self, shape: Shape | None = None) -> "Value":
        """A new tensor of this type."""
        return Value(self.shape if shape is None else shape, self.dtype, self.itemsize)


@dataclass(eq=False, slots=True)
class Op:
    """One operation: a tf.Operation (`op`), or one that a simulated rewrite added.

    A loop's inputs are its carried values, then what its body takes from outside. A branch's are
    its predicate, then what its bodies take. Bodies name those outer values directly.
    """

    type: str
    name: str
    inputs: list[Value]
    outputs: list[Value]
    op: Any = None
    after: list["Op"] = field(default_factory=list)  # control dependencies
    bodies: list["Program"] = field(default_factory=list)
    trips: int = 1  # of a loop
    has_effect: bool = False
    backward: bool = False  # lies after the boundary that `split_step` was given

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.node = self

    def attribute(self, name: str, default: Any = None) -> Any:
        try:
            return default if self.op is None else self.op.get_attr(name)
        except ValueError:
            return default


@dataclass(eq=False)
class Program:
    """A function, or the body of a loop or a branch, with its nodes in topological order."""

    arguments: list[Value]
    nodes: list[Op]
    results: list[Value]

    def walk(self) -> Iterator[Op]:
        """Every node, those in loops and branches too."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def uses(self) -> Counter[Value]:
        """How often each value is a node's input or a result."""
        return Counter([value for node in self.nodes for value in node.inputs] + self.results)

    def free_values(self) -> list[Value]:
        """What the program takes from the programs around it."""
        inner = {*self.arguments, *(value for node in self.nodes for value in node.outputs)}
        return [value for value in self.uses() if value not in inner]

    def prune(self) -> None:
        """Drop the nodes, and the values that loops carry, which nothing needs."""
        self.nodes, _ = self._needed(self.results, trim=True)

    def _needed(self, results: list[Value], *, trim: bool) -> tuple[list[Op], set[Value]]:
        values, awaited, kept = set(results), set(), []
        for node in reversed(self.nodes):
            if node.has_effect or node in awaited or not values.isdisjoint(node.outputs):
                inputs = node.inputs
                if node.type == "While":
                    inputs = _needed_by_loop(node, values, trim=trim)
                kept.append(node)
                values.update(inputs)
                awaited.update(node.after)
        return kept[::-1], values


def _needed_by_loop(loop: Op, wanted: set[Value], *, trim: bool) -> list[Value]:
    """The inputs that a loop needs for its wanted results. With `trim`, it loses the others."""
    body = loop.bodies[0]
    live: list[int] = []
    grown = [index for index, value in enumerate(loop.outputs) if value in wanted]
    while True:
        live, (_, read) = grown, body._needed([body.results[i] for i in grown], trim=False)
        grown = [i for i, value in enumerate(body.arguments) if i in live or value in read]
        if grown == live:
            break
    inputs = [loop.inputs[index] for index in live]
    inputs += [value for value in loop.inputs[len(body.arguments) :] if value in read]
    if trim:
        loop.inputs, loop.outputs = inputs, [loop.outputs[index] for index in live]
        body.arguments = [body.arguments[index] for index in live]
        body.results = [body.results[index] for index in live]
        body.prune()
    return inputs
