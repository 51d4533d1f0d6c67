"""lean-update: update large weights in place, so that a step needs little beyond its state."""

import dataclasses
from collections.abc import Iterator, Sequence

from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api import Block, Declined, Rewrite, ScheduleOptions, SchedulePass
from shrink.pass_api.costs import LayerProfile
from shrink.pass_api.passes import Pass
from shrink.pass_api.schedules import StepOption
from shrink.runtime.plan import Schedule
from shrink.runtime.scheduling.factored import factorable_nodes
from shrink.runtime.scheduling.lean_update import is_large, why_not_in_blocks

_LEAST_SHARE = 1 / 20  # of the resident memory. A smaller gradient is not worth solving again for.


class LeanUpdate(SchedulePass):
    name = "lean-update"
    after = ("recompute",)

    def why_not_with_own_step(self, workload: Workload) -> str:
        return Pass.why_not_with_own_step(self, workload)  # that step updates the weights itself

    def propose(self, workload: Workload, shapes: ShapeInfo) -> ScheduleOptions | Declined:
        layers = tuple(
            layer.name
            for layer in workload.model.layers
            if any(map(is_large, layer.trainable_weights))
        )
        if not layers:
            return Declined("no trainable weight is large enough to update in blocks")
        if workload.own_loop:
            return Declined("a loop of your own updates the weights itself")
        if workload.loss_scaling or workload.loss_scaler is not None:
            return Declined("loss scaling checks every gradient before any weight may change")
        if workload.replicas > 1:
            return Declined("replicas add up whole gradients before any weight may change")
        if reason := why_not_in_blocks(workload.optimizer):
            return Declined(reason)
        if reason := shapes.objective.obstacle:
            return Declined(f"the model takes Keras's own step, as {reason}")
        factored = frozenset(map(shapes.nodes.index, factorable_nodes(shapes.graph)))
        return _InPlaceUpdate(layers, factored)


class _InPlaceUpdate(ScheduleOptions):
    def __init__(self, names: tuple[str, ...], factored: frozenset[int]) -> None:
        """Outside blocks and loops, the `factored` nodes' kernel gradients stay two factors."""
        self._names, self._factored = names, factored

    def steps(self, profile: LayerProfile, step: StepOption) -> Iterator[StepOption]:
        largest = max(node.weight_gradients for node in profile.high.nodes)
        if largest > _LEAST_SHARE * profile.resident_bytes:
            yield dataclasses.replace(
                step.changed_by(LeanUpdate.name, lean_update=True),
                update_copies=1,
                pinned=frozenset() if step.accumulates else self._factored,
            )

    def describe(self, schedule: Schedule, blocks: Sequence[Block]) -> Rewrite:
        text = "Large weights are updated in place, a block of rows at a time."
        return Rewrite(LeanUpdate.name, "exact", self._names, text)
