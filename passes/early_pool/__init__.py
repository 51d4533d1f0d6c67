"""Pool early in a convolutional model, repair what follows, and carry the weights over.

The rungs differ in where the pooling goes, in its size, and in whether later downsampling is
dropped to make up for it. With trained weights and data, a few rows go through each, with
average and with maximum pooling, and the rungs are ordered by how far they move the outputs.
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
from shrink.ir.weights import Matrix, copy_small, is_trained, worth_carrying
from shrink.ir.workload import Workload
from shrink.pass_api.passes import ModelPass
from shrink.pass_api.rewrites import Alternatives, Declined, Rewrite

from . import spatial
from .coarsen import Coarsening, GridAnalysis, Pooling, UnplannableError

_RUNGS = 8
_KINDS = ("average", "max")
_EARLY_DEPTHS = 4
_WORTHWHILE = 0.95  # a more harmful rung must leave less than this of what the one before leaves


class EarlyPool(ModelPass):
    name = "early-pool"
    tier = "structural"

    def propose(self, workload: Workload) -> Alternatives | Declined:
        if reason := edit.obstacle(workload):
            return Declined(reason)
        layout = GridAnalysis(workload)
        if not layout.convolutions:
            return Declined("the model has no stock convolution")
        plans = _plans(layout, edit.tied_layers(workload.model, workload))
        whole = workload.batch_size * sum(map(probe.elements, layout.shapes))
        whole += 4 * sum(math.prod(weight.shape) for weight in workload.model.weights)
        front, left = [], float(whole)
        for plan in sorted(plans, key=lambda plan: (_harm(plan), -plan.saved)):
            if whole - plan.saved < _WORTHWHILE * left:
                front.append(plan)
                left = whole - plan.saved
        if not front:
            return Declined("nowhere could pooling be repaired and still save memory")
        places = np.unique(np.linspace(0, len(front) - 1, _RUNGS).round().astype(int))
        chosen = [front[place] for place in places]
        if is_trained(workload) and (pieces := list(probe.data_pieces(workload, 128, most=3))):
            chosen = _by_drift(chosen, pieces)
        return Alternatives([self._rewrite(plan) for plan in chosen], descending=False)

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        pooling, tied = Pooling(**rewrite.settings), edit.tied_layers(workload.model, workload)
        return replace(
            workload, model=_build(Coarsening(GridAnalysis(workload), pooling, tied), values)
        )

    def _rewrite(self, plan: Coarsening) -> Rewrite:
        pooling = plan.pooling
        steps = [f"Adds {pooling.kind} pooling by {pooling.factor} before {_list(plan.sites)}"]
        steps += ["drops later downsampling to match"] * pooling.moved
        steps += [f"adapts {_list(plan.repaired)}"] * bool(plan.repaired)
        steps += [f"upsamples before {_list(plan.upsampled)}"] * bool(plan.upsampled)
        names = tuple(dict.fromkeys([*plan.sites, *plan.repaired, *plan.upsampled]))
        return Rewrite(self.name, self.tier, names, "; ".join(steps) + ".", asdict(pooling))


def _plans(layout: GridAnalysis, tied: set[int]) -> list[Coarsening]:
    nodes = layout.graph.nodes
    depths = {layout.depths[node] for node in nodes if spatial.family(node.operation) == "flatten"}
    depths |= set(range(_EARLY_DEPTHS))
    one_axis = all(node.operation.rank == 1 for node in layout.convolutions)
    factors = (2, 4, 8, 16) if one_axis else (2, 4)
    plans = []
    for depth, factor, moved in itertools.product(sorted(depths), factors, (False, True)):
        with contextlib.suppress(UnplannableError):
            plans.append(Coarsening(layout, Pooling(depth, factor, moved), tied))
    return plans


def _harm(plan: Coarsening) -> float:
    """The share of layers that see less detail. Detail lost at the input or output counts extra."""
    layout, merged = plan.layout, plan.pooling.factor - 1
    learning = sum(bool(getattr(node.operation, "weights", None)) for node in layout.graph.nodes)
    return plan.blur / learning + merged * ((plan.pooling.depth == 0) + bool(plan.upsampled)) / 2


def _build(plan: Coarsening, values: bool) -> keras.Model:
    workload = plan.layout.workload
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


def _by_drift(plans: list[Coarsening], pieces: list[Any]) -> list[Coarsening]:
    """Each plan with its better kind of pooling, ordered by how far it moves the outputs."""
    layout, tied = plans[0].layout, plans[0].tied
    expected = probe.outputs(layout.workload.model, pieces)

    def drift(pooling: Pooling) -> tuple[float, Pooling]:
        with deferred.deferred_weights():
            model = _build(Coarsening(layout, pooling, tied), values=True)
        try:
            return probe.drift(expected, probe.outputs(model, pieces)), pooling
        finally:
            edit.release(model, layout.workload.model)

    best = [min(drift(replace(plan.pooling, kind=kind)) for kind in _KINDS) for plan in plans]
    return [Coarsening(layout, pooling, tied) for _, pooling in sorted(best)]


def _list(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more layers"
