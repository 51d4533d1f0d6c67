"""recompute: keep a segment's inputs, and run it again when its gradients are due."""

from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api.passes import SchedulePass
from shrink.pass_api.rewrites import Declined
from shrink.planner.offers import Recomputation


class Recompute(SchedulePass):
    name = "recompute"

    def propose(self, workload: Workload, layout: ShapeInfo) -> Recomputation | Declined:
        if len(layout.nodes) == 1:
            return Declined("the model is a single layer, or subclassed: it has no segments")
        reasons = [layout.executor.effects(node).why_not_replayable for node in layout.nodes]
        nodes = frozenset(index for index, reason in enumerate(reasons) if not reason)
        if not nodes:
            return Declined(f"no layer can run twice. '{layout.nodes[0].name}': {reasons[0]}")
        return Recomputation(nodes)
