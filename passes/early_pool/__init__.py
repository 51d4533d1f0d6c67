"""Pool early in a convolutional model, repair what follows, and carry the weights over.

The alternatives differ in where the pooling goes, in its size, and in whether later downsampling
is dropped to make up for it. With trained weights and data, a few rows go through each, with
average and with maximum pooling, and they are ordered by how far they move the outputs.
"""

import contextlib
import itertools
import math
from dataclasses import asdict, replace
from typing import Any

import keras
import numpy as np

from shrink.internals import deferred
from shrink.ir import edit, faithful, probe, reach
from shrink.ir.weights import TRAINING_COPIES, Matrix, copy_small, is_trained, worth_carrying
from shrink.ir.workload import Workload
from shrink.pass_api import Alternatives, Declined, ModelPass, Rewrite
from shrink.runtime.substitution import Refit

from . import block_code, spatial
from .coarsen import Coarsening, GridAnalysis, Pooling, UnplannableError

_MOST_ALTERNATIVES = 8
_KINDS = ("average", "max")
_EARLY_DEPTHS = 4
_WORTHWHILE = 0.95  # a lossier alternative must need less than this share of the one before


class EarlyPool(ModelPass):
    name = "early-pool"
    tier = "structural"

    def propose(self, workload: Workload) -> Alternatives | Declined:
        if reason := edit.obstacle(workload):
            return Declined(reason)
        whole_blocks, opened = GridAnalysis(workload), GridAnalysis(workload, in_blocks=True)
        if not opened.convolutions:
            return Declined("the model has no stock convolution")
        analyses, why = [whole_blocks] if opened.outer else [], ""
        if {id(node.operation) for node in opened.graph.nodes} != opened.outer:
            why = "the code between its blocks' layers is not proved to work on a coarser grid"
            analyses += [opened] if block_code.is_alike_in_both_modes(workload) else []
        tied = edit.tied_layers(workload)
        plans = [plan for each in analyses if each.convolutions for plan in _plans(each, tied)]
        whole = workload.batch_size * sum(map(probe.elements, opened.shapes))
        whole += TRAINING_COPIES * sum(math.prod(weight.shape) for weight in workload.model.weights)
        front, left = [], float(whole)
        for plan in sorted(plans, key=lambda plan: (_quality_loss(plan), -plan.saved)):
            if whole - plan.saved < _WORTHWHILE * left and _suits_the_blocks(plan):
                front.append(plan)
                left = whole - plan.saved
        if not front:
            reason = "pooling early would not lower this model's peak"
            return Declined(f"{reason}, or {why}" if why else reason)
        places = np.unique(np.linspace(0, len(front) - 1, _MOST_ALTERNATIVES).round().astype(int))
        chosen = [front[place] for place in places]
        if is_trained(workload) and (batches := list(probe.micro_batches(workload, 128, most=3))):
            chosen = _by_drift(chosen, batches)
        return Alternatives([self._rewrite(plan) for plan in chosen], descending=False)

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        pooling, tied = Pooling(**rewrite.settings), edit.tied_layers(workload)
        plan = Coarsening(GridAnalysis(workload, pooling.in_blocks), pooling, tied)
        return _build(plan, values)

    def _rewrite(self, plan: Coarsening) -> Rewrite:
        pooling = plan.pooling
        steps = [f"Adds {pooling.kind} pooling by {pooling.factor} before {_list(plan.sites)}"]
        if pooling.moved:
            steps.append("drops later downsampling to match")
        if plan.repaired:
            steps.append(f"adapts {_list(plan.repaired)}")
        if plan.upsampled:
            steps.append(f"upsamples before {_list(plan.upsampled)}")
        names = tuple(dict.fromkeys([*plan.sites, *plan.repaired, *plan.upsampled]))
        settings = {k: v for k, v in asdict(pooling).items() if k != "in_blocks" or v}
        return Rewrite(self.name, self.tier, names, "; ".join(steps) + ".", settings)


def _plans(analysis: GridAnalysis, tied: set[int]) -> list[Coarsening]:
    flattens = (n for n in analysis.graph.nodes if spatial.family(n.operation) == "flatten")
    depths = {*range(_EARLY_DEPTHS), *(analysis.depths[node] for node in flattens)}
    one_axis = all(node.operation.rank == 1 for node in analysis.convolutions)
    factors = (2, 4, 8, 16) if one_axis else (2, 4)
    plans = []
    for depth, factor, moved in itertools.product(sorted(depths), factors, (False, True)):
        with contextlib.suppress(UnplannableError):
            pooling = Pooling(depth, factor, moved, in_blocks=analysis.in_blocks)
            plans.append(Coarsening(analysis, pooling, tied))
    return plans


def _quality_loss(plan: Coarsening) -> float:
    """A proxy that ranks plans: the pixels merged, on average over the layers with weights.

    Detail that is lost at the input, or at the output, adds half of the pixels merged there.
    """
    analysis, merged = plan.analysis, plan.pooling.factor - 1
    learning = sum(bool(getattr(node.operation, "weights", None)) for node in analysis.graph.nodes)
    return plan.blur / learning + merged * ((plan.pooling.depth == 0) + bool(plan.upsampled)) / 2


def _refits(plan: Coarsening) -> dict[keras.Layer, Refit]:
    """The blocks in which something works on a coarser grid."""
    if not plan.pooling.in_blocks:
        return {}
    nodes = plan.analysis.graph.nodes
    coarse = [n for n in nodes if not plan.grids.keys().isdisjoint((*n.inputs, *n.outputs))]
    nesting = reach.Nesting(plan.analysis.workload.model)
    return {block: Refit(any_size=True) for node in coarse for block in nesting.around(node)}


def _suits_the_blocks(plan: Coarsening) -> bool:
    """Their Python may read a size, which the plan cannot see."""
    if not plan.pooling.in_blocks:
        return True
    with deferred.deferred_weights():
        try:
            workload = plan.analysis.workload
            shapes = [t.shape for t in _build(plan, values=False).model.outputs]
        except Exception:  # the user's code may raise anything
            return False
        same = shapes == [tensor.shape for tensor in workload.model.outputs]
        return same and not faithful.fault_of(workload, plan.edits, _refits(plan), "sizes")


def _build(plan: Coarsening, values: bool) -> Workload:
    workload = plan.analysis.workload
    result = edit.rewritten(workload, plan.edits, _refits(plan))
    for carry in plan.carries:
        for target, source in zip(carry.new.weights, carry.old.weights, strict=True):
            target.trainable = source.trainable
        (old, *others), (new, *targets) = carry.old.weights, carry.new.weights
        kernel = Matrix(carry.old, old, carry.columns)
        if values and kernel.has_value and worth_carrying(workload, old):
            new.assign(carry.convert(kernel).reshape(new.shape))
            for target, source in zip(targets, others, strict=True):
                copy_small(target, source)
    return result


def _by_drift(plans: list[Coarsening], batches: list[Any]) -> list[Coarsening]:
    """Each plan with its better kind of pooling, ordered by how far it moves the outputs."""
    original, tied = plans[0].analysis.workload.model, plans[0].tied
    analyses = {plan.pooling.in_blocks: plan.analysis for plan in plans}
    expected = probe.outputs(original, batches)

    def planned(pooling: Pooling) -> Coarsening:
        return Coarsening(analyses[pooling.in_blocks], pooling, tied)

    def drift(pooling: Pooling) -> tuple[float, Pooling]:
        with deferred.deferred_weights():
            model = _build(planned(pooling), values=True).model
        try:
            return probe.drift(expected, probe.outputs(model, batches)), pooling
        finally:
            edit.release(model, original)

    best = [min(drift(replace(plan.pooling, kind=kind)) for kind in _KINDS) for plan in plans]
    return [planned(pooling) for _, pooling in sorted(best)]


def _list(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more layers"
