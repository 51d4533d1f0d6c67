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
from shrink.ir import edit, probe
from shrink.ir.weights import TRAINING_COPIES, Matrix, copy_small, is_trained, worth_carrying
from shrink.ir.workload import Workload
from shrink.pass_api import Alternatives, Declined, ModelPass, Rewrite

from . import spatial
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
        analysis = GridAnalysis(workload)
        if not analysis.convolutions:
            return Declined("the model has no stock convolution")
        plans = _plans(analysis, edit.tied_layers(workload.model, workload))
        whole = workload.batch_size * sum(map(probe.elements, analysis.shapes))
        whole += TRAINING_COPIES * sum(math.prod(weight.shape) for weight in workload.model.weights)
        front, left = [], float(whole)
        for plan in sorted(plans, key=lambda plan: (_quality_loss(plan), -plan.saved)):
            if whole - plan.saved < _WORTHWHILE * left:
                front.append(plan)
                left = whole - plan.saved
        if not front:
            return Declined("pooling early would not lower this model's peak")
        places = np.unique(np.linspace(0, len(front) - 1, _MOST_ALTERNATIVES).round().astype(int))
        chosen = [front[place] for place in places]
        if is_trained(workload) and (batches := list(probe.micro_batches(workload, 128, most=3))):
            chosen = _by_drift(chosen, batches)
        return Alternatives([self._rewrite(plan) for plan in chosen], descending=False)

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        pooling, tied = Pooling(**rewrite.settings), edit.tied_layers(workload.model, workload)
        plan = Coarsening(GridAnalysis(workload), pooling, tied)
        return replace(workload, model=_build(plan, values))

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
        return Rewrite(self.name, self.tier, names, "; ".join(steps) + ".", asdict(pooling))


def _plans(analysis: GridAnalysis, tied: set[int]) -> list[Coarsening]:
    flattens = (n for n in analysis.graph.nodes if spatial.family(n.operation) == "flatten")
    depths = {*range(_EARLY_DEPTHS), *(analysis.depths[node] for node in flattens)}
    one_axis = all(node.operation.rank == 1 for node in analysis.convolutions)
    factors = (2, 4, 8, 16) if one_axis else (2, 4)
    plans = []
    for depth, factor, moved in itertools.product(sorted(depths), factors, (False, True)):
        with contextlib.suppress(UnplannableError):
            plans.append(Coarsening(analysis, Pooling(depth, factor, moved), tied))
    return plans


def _quality_loss(plan: Coarsening) -> float:
    """A proxy that ranks plans: the pixels merged, on average over the layers with weights.

    Detail that is lost at the input, or at the output, adds half of the pixels merged there.
    """
    analysis, merged = plan.analysis, plan.pooling.factor - 1
    learning = sum(bool(getattr(node.operation, "weights", None)) for node in analysis.graph.nodes)
    return plan.blur / learning + merged * ((plan.pooling.depth == 0) + bool(plan.upsampled)) / 2


def _build(plan: Coarsening, values: bool) -> keras.Model:
    workload = plan.analysis.workload
    model = edit.rebuild(workload.model, plan.edits)
    for carry in plan.carries:
        for target, source in zip(carry.new.weights, carry.old.weights, strict=True):
            target.trainable = source.trainable
        (old, *others), (new, *targets) = carry.old.weights, carry.new.weights
        kernel = Matrix(carry.old, old, carry.columns)
        if values and kernel.has_value and worth_carrying(workload, old):
            new.assign(carry.convert(kernel).reshape(new.shape))
            for target, source in zip(targets, others, strict=True):
                copy_small(target, source)
    return model


def _by_drift(plans: list[Coarsening], batches: list[Any]) -> list[Coarsening]:
    """Each plan with its better kind of pooling, ordered by how far it moves the outputs."""
    analysis, tied = plans[0].analysis, plans[0].tied
    expected = probe.outputs(analysis.workload.model, batches)

    def drift(pooling: Pooling) -> tuple[float, Pooling]:
        with deferred.deferred_weights():
            model = _build(Coarsening(analysis, pooling, tied), values=True)
        try:
            return probe.drift(expected, probe.outputs(model, batches)), pooling
        finally:
            edit.release(model, analysis.workload.model)

    best = [min(drift(replace(plan.pooling, kind=kind)) for kind in _KINDS) for plan in plans]
    return [Coarsening(analysis, pooling, tied) for _, pooling in sorted(best)]


def _list(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more layers"
