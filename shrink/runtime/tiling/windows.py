"""The geometry of equal-sized windows, or tiles, over a block of spatially local layers.

On one axis, every tensor of the block is measured in common units: a unit is `unit` of its
positions, so shifting the input by one unit shifts every tensor by a whole number of positions.
A window leaves `slack` units off each tensor and starts between 0 and `slack`. Its size is then
congruent to the whole's under every stride, so the layers pad it exactly as they pad the whole.
At an inner edge that padding stands in for real data, and spoils `lead` positions at the start of
a tensor and `trail` at its end. Windows overlap so that each position is sound in one of them,
its owner.

Sizes are integers, or scalar tensors where a shape is free.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import tensorflow as tf

Size = Any


@dataclass(frozen=True)
class ReceptiveField:
    """What a layer does along one axis: `n` positions become `(n * up + grow) // down`."""

    up: int = 1
    down: int = 1
    grow: int = 0
    lead: int = 0  # how far, before `down`, an edge's padding reaches into the output
    trail: int = 0


@dataclass(frozen=True)
class Link:
    """A node of the block. Its inputs all have the same size."""

    inputs: tuple[int, ...]
    output: int
    field: ReceptiveField


@dataclass(frozen=True)
class Extent:
    """One tensor along one axis."""

    size: Size
    unit: int = 1
    lead: int = 0
    trail: int = 0


@dataclass(frozen=True)
class Division:
    """How one axis is cut into windows."""

    count: Size  # of windows
    step: Size  # units between their starts. The last ones are shifted inwards.
    slack: Size

    def length(self, extent: Extent) -> Size:
        return extent.size - self.slack * extent.unit

    def start(self, index: Size, extent: Extent) -> Size:
        return _times(smaller(_times(index, self.step), self.slack), extent.unit)

    def owned(self, index: Size, extent: Extent) -> tuple[Size, Size]:
        """The range of the whole tensor's positions that window `index` owns."""
        sound = self.length(extent) - extent.trail
        first = self.start(index - 1, extent) + sound
        last = self.start(index, extent) + sound
        if isinstance(index, int) and isinstance(self.count, int):
            return first if index else 0, last if index < self.count - 1 else extent.size
        return tf.where(index > 0, first, 0), tf.where(index < self.count - 1, last, extent.size)

    def overlaps(self, extent: Extent) -> bool:
        covered = self.length(extent) * self.count
        return not isinstance(covered, int) or covered != extent.size


def _times(size: Size, factor: Size) -> Size:
    # TensorFlow turns a product with one into a copy on the card, which the host then waits for.
    return size if isinstance(factor, int) and factor == 1 else size * factor


def smaller(first: Size, second: Size) -> Size:
    both_known = isinstance(first, int) and isinstance(second, int)
    return min(first, second) if both_known else tf.minimum(first, second)


def larger(first: Size, second: Size) -> Size:
    return -smaller(-first, -second)


def size_of(tensor: tf.Tensor, axis: int) -> Size:
    known = tensor.shape[axis]
    return tf.shape(tensor)[axis] if known is None else known


def sources_of(links: Sequence[Link]) -> set[int]:
    """The values that the links read, and that none of them makes."""
    return {read for link in links for read in link.inputs} - {link.output for link in links}


def measure(links: Sequence[Link], sizes: Mapping[int, Size]) -> dict[int, Extent] | None:
    """Every tensor's extent, from the `sizes` of the inputs. None if the scales conflict."""
    units = _units(links)
    if units is None:
        return None
    extents = {value_id: Extent(size, units[value_id]) for value_id, size in sizes.items()}
    for link in links:
        field, inputs = link.field, [extents[value_id] for value_id in link.inputs]
        lead = max(extent.lead for extent in inputs) * field.up + field.lead
        trail = max(extent.trail for extent in inputs) * field.up + field.trail
        extents[link.output] = Extent(
            (inputs[0].size * field.up + field.grow) // field.down,
            units[link.output],
            max(0, -(-lead // field.down)),
            max(0, -(-trail // field.down)),
        )
    return extents


def divide(extents: Iterable[Extent], most: int) -> Division:
    """Windows that each own at most about `most` positions of the finest tensor."""
    room, finest = None, 1
    for extent in extents:
        sound = (extent.size - extent.lead - extent.trail) // extent.unit
        room = sound if room is None else smaller(room, sound)
        finest = max(finest, extent.unit)
    room = larger(room, 1)
    count = -(-room // max(1, most // finest))
    step = -(-room // count)
    return Division(count, step, room - step)


def _units(links: Sequence[Link]) -> dict[int, int] | None:
    neighbours: dict[int, list[tuple[int, Fraction | None]]] = {}
    for link in links:
        # Most layers keep the scale, and fractions are slow.
        ratio = (
            None if link.field.up == link.field.down else Fraction(link.field.up, link.field.down)
        )
        for value_id in link.inputs:
            neighbours.setdefault(value_id, []).append((link.output, ratio))
            neighbours.setdefault(link.output, []).append((value_id, ratio and 1 / ratio))
    units: dict[int, int] = {}
    for root in neighbours:
        if root in units:
            continue
        scales, pending = {root: Fraction(1)}, [root]
        while pending:
            value_id = pending.pop()
            for other, ratio in neighbours[value_id]:
                scale = scales[value_id] * ratio if ratio else scales[value_id]
                if other not in scales:
                    scales[other] = scale
                    pending.append(other)
                elif scales[other] is not scale and scales[other] != scale:
                    return None
        multiple = math.lcm(*(scale.denominator for scale in scales.values()))
        units.update({key: s.numerator * multiple // s.denominator for key, s in scales.items()})
    return units
