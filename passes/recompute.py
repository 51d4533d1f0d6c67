"""recompute: keep a segment's inputs, and run it again when its gradients are due."""

from shrink.graph.interface import SchedulePass
from shrink.graph.layout import Layout
from shrink.graph.workload import Workload
from shrink.planner.offers import Recomputation
from shrink.planner.rewrites import Declined


class Recompute(SchedulePass):
    name = "recompute"

    def propose(self, workload: Workload, layout: Layout) -> Recomputation | Declined:
        if len(layout.nodes) == 1:
            return Declined("the model is a single layer, or subclassed: it has no segments")
        reasons = [layout.executor.effects(node).why_not_replayable for node in layout.nodes]
        nodes = frozenset(index for index, reason in enumerate(reasons) if not reason)
        if not nodes:
            return Declined(f"no layer can run twice. '{layout.nodes[0].name}': {reasons[0]}")
        return Recomputation(nodes)
