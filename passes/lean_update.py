"""Update large weights in place, in blocks, so that a step needs little beyond its state."""

from dataclasses import replace

from shrink.ir.workload import Workload
from shrink.pass_api.passes import ModelPass
from shrink.pass_api.rewrites import Alternatives, Declined, Rewrite
from shrink.runtime.scheduling.lean_update import is_large, why_not_in_blocks


class LeanUpdate(ModelPass):
    name = "lean-update"
    tier = "exact"

    def propose(self, workload: Workload) -> Alternatives | Declined:
        layers = tuple(
            layer.name
            for layer in workload.model.layers
            if any(map(is_large, layer.trainable_weights))
        )
        if not layers:
            return Declined("no trainable weight is large enough to update in blocks")
        if workload.loss_scaling or workload.loss_scaler is not None:
            return Declined("loss scaling checks every gradient before any weight may change")
        if workload.replicas > 1:
            return Declined("replicas add up whole gradients before any weight may change")
        if reason := why_not_in_blocks(workload.optimizer):
            return Declined(reason)
        summary = "Large weights are updated in place, a block of rows at a time."
        return Alternatives([Rewrite(self.name, self.tier, layers, summary)])

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        return replace(workload, lean_update=True)
