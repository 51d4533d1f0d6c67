"""optimizer-state: keep the moments of Adam, AdamW and RMSprop in 8 bits."""

from dataclasses import replace

from shrink.ir.workload import Workload
from shrink.pass_api import Alternatives, Declined, ModelPass, Rewrite
from shrink.runtime.model import has_own_compile
from shrink.runtime.optimizers import is_compacted, why_not_compact


class OptimizerState(ModelPass):
    name = "optimizer-state"
    tier = "approximate"
    after = ("float16",)

    def why_not_with_own_step(self, workload: Workload) -> str:
        # Only `compile` swaps the optimizer, so the step itself is no obstacle.
        return super().why_not_with_own_step(workload) if has_own_compile(workload.subject) else ""

    def propose(self, workload: Workload) -> Alternatives | Declined:
        if reason := why_not_compact(workload.optimizer):
            return Declined(reason)
        layers = tuple(
            layer.name
            for layer in workload.model.layers
            if any(map(is_compacted, layer.trainable_weights))
        )
        if not layers:
            return Declined("no trainable weight is large enough for 8-bit moments")
        summary = "The optimizer keeps its moments in 8 bits, and starts them anew."
        return Alternatives([Rewrite(self.name, self.tier, layers, summary)])

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        return replace(workload, compact_optimizer=True)
