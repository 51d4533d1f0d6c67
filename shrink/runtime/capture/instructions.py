"""The straight-line program that a traced `call` comes down to. Tensors are numbered slots."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import tensorflow as tf

from shrink.runtime.analysis.graph import Node


@dataclass(frozen=True)
class Frame:
    """An opened call of a layer."""

    layer: keras.Layer
    name: str  # its path in the graph


@dataclass(frozen=True, eq=False)
class Instruction:
    """One thing that the code between a block's sublayers does."""

    name: str
    function: Callable[..., Sequence[Any]]  # from the inputs' tensors to the outputs'
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    key: Hashable  # equal for instructions that compute alike
    frame: Frame | None
    # A "pure" one may be dropped or repeated. An "ordered" one may be dropped, but not moved.
    # A "shape" is pure, and reads no value.
    kind: Literal["pure", "shape", "ordered", "effect"] = "pure"
    variables: tuple[keras.Variable, ...] = ()
    loss_of: keras.Layer | None = None  # the layer in whose name it adds a loss


# A call of a sublayer is a node whose value ids are slots.
Program = list[Instruction | Node]


@dataclass(eq=False)
class Fragment:
    """Some instructions as one node's operation. It takes `inputs`, and returns `outputs`."""

    name: str
    instructions: Sequence[Instruction]
    inputs: Sequence[int]
    outputs: Sequence[int]
    shapes: Sequence[tf.TensorShape] = field(repr=False)  # as traced, by slot

    def __post_init__(self) -> None:
        each = self.instructions
        self.variables = list({id(v): v for one in each for v in one.variables}.values())
        self.loss_layers = [one.loss_of for one in each if one.loss_of is not None]
        slots = [*self.inputs, *(made for one in each for made in one.outputs)]
        number = {slot: index for index, slot in enumerate(slots)}.__getitem__
        steps = tuple((one.key, *map(number, one.inputs)) for one in each)
        self.key = steps, *map(number, self.outputs)  # equal in identical blocks

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        return [variable for variable in self.variables if variable.trainable]

    def __call__(self, *tensors: Any) -> list[Any]:
        values = dict(zip(self.inputs, tensors, strict=True))
        # Python gives some results a shape that TensorFlow cannot infer. Tiles have another.
        as_traced = all(t.shape.is_subtype_of(self.shapes[slot]) for slot, t in values.items())
        last_use = {slot: each for each in self.instructions for slot in each.inputs}
        with tf.name_scope(self.name) if self.name else contextlib.nullcontext():
            for each in self.instructions:
                results = each.function(*(values[slot] for slot in each.inputs))
                values.update(zip(each.outputs, results, strict=True))
                for slot in each.outputs if as_traced else ():
                    values[slot].set_shape(self.shapes[slot])
                for slot in set(each.inputs).difference(self.outputs):
                    if last_use[slot] is each:  # in eager mode, it would stay in memory
                        del values[slot]
        return [values[slot] for slot in self.outputs]
