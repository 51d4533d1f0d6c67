"""microbatch: run a few rows at a time, within one step and for one update.

Where every layer treats the rows independently, the whole step loops. Otherwise stretches of
layers do, with BatchNormalization's statistics gathered over the whole batch in extra passes.
"""

from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api.passes import SchedulePass
from shrink.pass_api.rewrites import Declined
from shrink.planner.offers import RowSplit
from shrink.runtime.scheduling.split import may_split


class Microbatch(SchedulePass):
    name = "microbatch"

    def propose(self, workload: Workload, layout: ShapeInfo) -> RowSplit | Declined:
        if workload.batch_size == 1:
            return Declined("the batch has one row")
        traits = [layout.executor.traits(node) for node in layout.nodes]
        nodes = frozenset(
            index
            for index, node in enumerate(layout.nodes)
            if may_split(node, traits[index], True)
            and all(
                layout.specs[value_id].shape[:1] == (layout.rows,)
                for value_id in (*node.inputs, *node.outputs)
            )
        )
        reason = _why_no_loop(workload, layout)
        if reason and not nodes:
            return Declined(reason)
        exact = all(found.independent or found.tallies for found in traits)
        twice = not reason and layout.objective.weighting == "coupled"
        return RowSplit(nodes, not reason and exact, not reason and not exact, twice, reason)


def _why_no_loop(workload: Workload, layout: ShapeInfo) -> str:
    """Why the whole step cannot loop, even with BatchNormalization's statistics from each part."""
    traits = {node.name: layout.executor.traits(node) for node in layout.nodes}
    for name, found in traits.items():
        if not (found.independent or found.normalizes or found.tallies):
            return f"the layer '{name}' needs all rows of a batch at once: {found.why_coupled}"
    if workload.own_step is not None:
        return "the model has its own training step"
    objective = layout.objective
    if reason := objective.obstacle or objective.why_batch_whole:
        return f"the model's step cannot be split, as {reason}"
    for name, found in traits.items():
        if objective.weighting == "coupled" and not found.replayable:
            cause = f"the layer '{name}' cannot run twice: {found.why_not_replayable}"
            return f"{objective.why_outputs_whole}; and {cause}"
    return ""
