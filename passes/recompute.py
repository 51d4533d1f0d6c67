"""recompute: gradient checkpointing. Keep a segment's inputs, and rerun it for its gradients."""

from collections.abc import Callable, Iterator, Sequence

from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.pass_api import Block, BlockOption, Declined, Rewrite, ScheduleOptions, SchedulePass
from shrink.pass_api.schedules import ParetoPoint, StepCosts
from shrink.runtime.plan import Schedule

from ._loops import layers_in, span_of

_MOST_KEPT = 0.8  # of a segment's residuals


class Recompute(SchedulePass):
    name = "recompute"
    after = ("tile",)

    def propose(self, workload: Workload, shapes: ShapeInfo) -> ScheduleOptions | Declined:
        if len(shapes.nodes) == 1:
            return Declined("the model is a single layer, and has no segments")
        reasons = [shapes.executor.effects(node).why_not_replayable for node in shapes.nodes]
        nodes = frozenset(index for index, reason in enumerate(reasons) if not reason)
        if not nodes:
            return Declined(f"no layer can run twice. '{shapes.nodes[0].name}': {reasons[0]}")
        return _Checkpoints(shapes, nodes)

    def obstacles(self, workload: Workload, shapes: ShapeInfo) -> Iterator[str]:
        for node in shapes.nodes if len(shapes.nodes) > 1 else ():
            if reason := shapes.executor.effects(node).why_not_replayable:
                yield f"The layer '{node.name}' cannot be recomputed: {reason}."


class _Checkpoints(ScheduleOptions):
    def __init__(self, shapes: ShapeInfo, nodes: frozenset[int]) -> None:
        self._shapes, self.nodes = shapes, nodes

    def blocks_around(
        self, costs: StepCosts, start: int, stop: int, inner: Callable[[], list[ParetoPoint]]
    ) -> Iterator[BlockOption]:
        plain = costs.spans.plain(start, stop)
        if plain.live_out >= plain.retained:  # it has no residuals to drop
            return
        # The segment's weight gradients are all made before any is applied.
        held = costs.spans.weight_gradients(start, stop)
        again = costs.spans.forward_again(start, stop, is_checkpoint=True)
        for peak, seconds, blocks in inner():
            yield BlockOption(Block("recompute", start, stop, blocks), peak + held, seconds + again)

    def blocks(self, costs: StepCosts, start: int, stop: int) -> Iterator[BlockOption]:
        """A segment that keeps its convolutions' and products' results, and redoes the rest."""
        spans, plain = costs.spans, costs.spans.plain(start, stop)
        products = [node for node in spans.chain.nodes[start : stop - 1] if node.is_product]
        kept = sum(node.output_bytes for node in products)
        if products and kept < _MOST_KEPT * (plain.retained - plain.live_out):
            again = spans.forward_again(start, stop, is_checkpoint=True)
            again -= sum(node.forward_seconds for node in products)
            yield BlockOption(
                Block("recompute", start, stop, keeps_products=True),
                plain.peak + spans.weight_gradients(start, stop),
                spans.seconds(start, stop) + max(again, 0),
                kept,
            )

    def describe(self, schedule: Schedule, blocks: Sequence[Block]) -> Rewrite:
        what = f"{len(blocks)} segments" if len(blocks) > 1 else span_of(self._shapes, blocks[0])
        text = f"Runs {what} again in the backward pass."
        if sparing := sum(block.keeps_products for block in blocks):
            which = f"{sparing} of them keep" if sparing > 1 else "One keeps"
            text += f" {which} the results of convolutions and matrix products."
        return Rewrite(Recompute.name, "exact", layers_in(self._shapes, blocks), text)
