"""Whether the code between a block's layers means the same on a coarser grid."""

from collections.abc import Hashable, Sequence

import tensorflow as tf

from shrink.ir import reach
from shrink.ir.workload import Workload
from shrink.runtime.capture.instructions import Fragment, Instruction

# TensorFlow's names for operations that treat every position alike.
_ELEMENTWISE = frozenset({
    "Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "Neg", "Pow", "Relu",
    "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Sigmoid", "Tanh", "Erf", "Erfc", "Cast",
    "Identity", "swish_impl", "set_logits",
})  # fmt: skip
_AVERAGES = ("Mean", "Max")  # unlike a sum, they do not grow with the number of positions


def follow(
    fragment: Fragment, on_grid: Sequence[bool], channel_axis: int, *, may_reduce: bool
) -> bool | None:
    """Whether the result is on the grid of the inputs that are `on_grid`. None without a proof."""
    shapes = fragment.shapes
    grid = {slot for slot, is_on in zip(fragment.inputs, on_grid, strict=True) if is_on}
    rank = shapes[min(grid)].rank
    spatial = [axis for axis in range(1, rank) if axis != channel_axis]

    def is_uniform(slot: int) -> bool:
        """It has one value for all positions, once it is broadcast."""
        shape: tf.TensorShape = shapes[slot]
        if shape.rank is None or shape.rank > rank:
            return False
        sizes = [*[1] * (rank - shape.rank), *shape]
        return all(sizes[axis] == 1 for axis in spatial)

    for each in fragment.instructions:
        if grid.isdisjoint(each.inputs):
            continue
        others = [slot for slot in each.inputs if slot not in grid]
        axes = _axes(fragment, each, rank) if each.name in (*_AVERAGES, "ConcatV2") else None
        if each.name in _AVERAGES and may_reduce and axes == spatial:
            continue
        joins_channels = each.name == "ConcatV2" and axes == [channel_axis] and len(others) == 1
        if not (joins_channels or (each.name in _ELEMENTWISE and all(map(is_uniform, others)))):
            return None
        grid.update(each.outputs)
    if grid.isdisjoint(fragment.outputs):
        return False
    return True if len(fragment.outputs) == 1 else None


def _axes(fragment: Fragment, instruction: Instruction, rank: int) -> list[int] | None:
    """Those that its last input names, if that is a constant."""
    for each in fragment.instructions:
        if each.name == "constant" and each.outputs == instruction.inputs[-1:]:
            return sorted(int(axis) % rank for axis in each.function()[0].numpy().reshape(-1))
    return None


def is_alike_in_both_modes(workload: Workload) -> bool:
    """A plan is made on the calls of training, and must hold for prediction too."""

    def outline(training: bool) -> list[Hashable]:
        nodes = reach.graph_for(workload, reach.batch_shapes(workload), training).nodes
        return [
            (n.operation.key if isinstance(n.operation, Fragment) else n.name, n.inputs)
            for n in nodes
        ]

    return outline(True) == outline(False)
