"""conv-gradients: convolution gradients without the scratch memory of TensorFlow's CPU kernels.

They go with every schedule, since a loop would otherwise take that scratch in each iteration.
runtime/scheduling/convolution.py has the algebra.
"""

import dataclasses
import math
from collections.abc import Sequence

from shrink.estimator.layers import KernelScratch
from shrink.estimator.step import profile_of
from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api import Block, Declined, Rewrite, ScheduleOptions, SchedulePass
from shrink.pass_api.costs import NodeCost
from shrink.runtime.plan import CONV_GRADIENTS, Schedule
from shrink.runtime.scheduling import convolution
from shrink.runtime.scheduling.runner import has_free_size


class ConvGradients(SchedulePass):
    name = CONV_GRADIENTS

    def propose(self, workload: Workload, shapes: ShapeInfo) -> ScheduleOptions | Declined:
        profile = profile_of(workload)
        if not profile.unfolds:
            on_cpu = "oneDNN's" if profile.onednn else "XLA's"
            whose = "a GPU's" if profile.device == "gpu" else on_cpu
            return Declined(f"{whose} own convolution gradients need little scratch memory")
        names = tuple(node.name for node in shapes.nodes if convolution.is_covered(node.operation))
        if not names:
            return Declined(
                "it needs a stock float32 convolution in the model's own graph, with a stride of "
                "1, one group, channels last, no causal padding and up to "
                f"{convolution.MOST_TAPS} taps"
            )
        return _OwnGradients(shapes, names, has_free_size(workload.subject))


class _OwnGradients(ScheduleOptions):
    def __init__(self, shapes: ShapeInfo, names: tuple[str, ...], is_baseline: bool) -> None:
        """A model with a free size runs its own graph anyway, so the pass costs it nothing."""
        self._shapes, self._names, self.is_baseline = shapes, names, is_baseline
        self.constant_fields = {"conv_gradients": True}

    def node_cost(self, index: int, cost: NodeCost) -> NodeCost:
        node, stock = self._shapes.nodes[index], cost.scratch
        if not (
            convolution.is_covered(layer := node.operation) and isinstance(stock, KernelScratch)
        ):
            return cost
        shape = self._shapes.specs[node.inputs[0]].shape
        padded_per_row = convolution.padded_bytes(layer, shape[1:-1], shape[-1])
        if convolution.is_dilated(layer):
            return dataclasses.replace(cost, scratch=KernelScratch(padded_per_row))
        least = convolution.least_scratch(layer, shape[-1])
        mirrors_kernel = convolution.mirrors_kernel(layer, shape)

        def scratch(rows: float, share: float) -> float:
            sample, padded = stock.unfolded * share, rows * share * padded_per_row
            of_kernel = sample and sample * math.ceil(least / sample)
            if rows and convolution.LEAST_SAVING * padded <= max(sample, least):
                of_kernel = padded
            return rows * share * stock.per_row + of_kernel + (0 if mirrors_kernel else sample)

        return dataclasses.replace(cost, scratch=scratch)

    def describe(self, schedule: Schedule, blocks: Sequence[Block]) -> Rewrite:
        count = f"{len(self._names)} convolutions" if len(self._names) > 1 else self._names[0]
        text = f"Computes the gradients of {count} without unfolding the input, on this CPU."
        return Rewrite(CONV_GRADIENTS, "exact", self._names, text)
