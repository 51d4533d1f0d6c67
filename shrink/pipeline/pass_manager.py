"""Runs the passes, checks what they return, and names the one at fault in any error."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import keras

from shrink.estimator.step import abstract_model, resident_bytes
from shrink.garbage import without_collection
from shrink.internals import deferred
from shrink.ir.reach import refusals_of
from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.options import Options
from shrink.pass_api import (
    Alternatives,
    Declined,
    ModelPass,
    Rewrite,
    ScheduleOptions,
    SchedulePass,
)
from shrink.pass_api.passes import Pass, Proposal, running
from shrink.pass_api.registry import load_passes
from shrink.pipeline.contract import check_result, check_rewrite, check_type, leaving_alone
from shrink.planner.ownership import flatten, passes_of
from shrink.planner.policy import Stack
from shrink.runtime.plan import Schedule
from shrink.tiers import Tier, why_not_permitted


@dataclass(eq=False)
class Variant:
    """The workload after some rewrites, without values for the weights that they made."""

    workload: Workload
    proposals: dict[str, Proposal] = field(default_factory=dict)
    children: list[tuple[Rewrite, "Variant"]] = field(default_factory=list)

    @functools.cached_property
    def shapes(self) -> ShapeInfo:
        return ShapeInfo(self.workload, self._compiled[0])

    @property
    def resident_bytes(self) -> int:
        return self._compiled[1]

    @functools.cached_property
    def _compiled(self) -> tuple[keras.Model, int]:
        model = abstract_model(self.workload)
        return model, resident_bytes(self.workload, model)  # before a trace builds more of it


class PassManager:
    """Holds the passes in their order, and asks each at most once about each variant of a model.

    A stack of rewrites names a variant. The empty stack is the user's own model.
    """

    def __init__(self, workload: Workload, options: Options) -> None:
        self.workload, self._root = workload, Variant(workload)
        self.passes = load_passes()
        self.kept_from_own_step: set[str] = set()
        self.excluded: dict[str, str] = {}  # with the reason. Failed validations add to it.
        self.rejected: list[Rewrite] = []  # single settings that failed validation
        for name, each in self.passes.items():
            reason = why_not_permitted(name, each.tier, options.allow, options.passes)
            if not reason and workload.own_step is not None:
                with running(name):
                    if reason := each.why_not_with_own_step(workload):
                        self.kept_from_own_step.add(name)
            if reason:
                self.excluded[name] = reason

    def variant(self, stack: Stack) -> Variant:
        variant = self._root
        for rewrite in stack:
            child = next((child for known, child in variant.children if known == rewrite), None)
            if child is None:
                child = Variant(self.apply(variant.workload, rewrite, values=False))
                variant.children.append((rewrite, child))
            variant = child
        return variant

    def proposal(self, stack: Stack, name: str) -> Proposal:
        if name in self.excluded:
            return Declined(self.excluded[name])
        variant = self.variant(stack)
        if name not in variant.proposals:
            variant.proposals[name] = _propose(self.passes[name], variant)
        return variant.proposals[name]

    def names(self, tier: Tier) -> list[str]:
        """The model passes of a tier."""
        return [n for n, p in self.passes.items() if isinstance(p, ModelPass) and p.tier == tier]

    def alternatives(self, stack: Stack, name: str) -> Alternatives | None:
        proposal = self.proposal(stack, name)
        if not isinstance(proposal, Alternatives):
            return None
        rewrites = [rewrite for rewrite in proposal.rewrites if rewrite not in self.rejected]
        return dataclasses.replace(proposal, rewrites=rewrites) if rewrites else None

    def schedule_options(self, stack: Stack) -> dict[str, ScheduleOptions]:
        names = (name for name, each in self.passes.items() if isinstance(each, SchedulePass))
        proposals = {name: self.proposal(stack, name) for name in names}
        return {name: p for name, p in proposals.items() if isinstance(p, ScheduleOptions)}

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        with leaving_alone(rewrite.name, workload.model), deferred.deferred_weights():
            result = self._model_pass(rewrite.name).apply(workload, rewrite, values=values)
        check_result(rewrite, workload, result)
        return result

    def describe(self, before: Workload, after: Workload, rewrite: Rewrite) -> Rewrite:
        """A rewrite of the model, as it turned out."""
        with leaving_alone(rewrite.name, before.model):
            described = self._model_pass(rewrite.name).describe(before, after, rewrite)
        return check_rewrite(self.passes[rewrite.name], "describe", described)

    def describe_schedule(self, stack: Stack, schedule: Schedule) -> Iterator[Rewrite]:
        """What each pass does in a schedule."""
        for name, options in self.schedule_options(stack).items():
            if name in passes_of(schedule):
                blocks = [block for block in flatten(schedule.blocks) if name in block.owners]
                with running(name):
                    described = options.describe(schedule, blocks)
                tier = "approximate" if schedule.is_approximate else None
                yield check_rewrite(self.passes[name], "describe", described, tier)

    def obstacles(self) -> Iterator[str]:
        passes = (each for name, each in self.passes.items() if name not in self.excluded)
        if any(isinstance(each, SchedulePass) for each in passes):
            yield from self._root.shapes.refusals
        else:
            yield from refusals_of(self.workload)
        for name, each in self.passes.items():
            if isinstance(each, SchedulePass) and name not in self.excluded:
                shapes = self._root.shapes
                with running(name):
                    found = list(each.obstacles(self.workload, shapes))
                yield from found

    def _model_pass(self, name: str) -> ModelPass:
        each = self.passes[name]
        assert isinstance(each, ModelPass)  # only those propose rewrites
        return each


@without_collection()
def _propose(each: Pass, variant: Variant) -> Proposal:
    if isinstance(each, SchedulePass):
        shapes = variant.shapes
        with leaving_alone(each.name, variant.workload.model):
            options = each.propose(variant.workload, shapes)
        check_type(each.name, "propose", options, ScheduleOptions, Declined)
        check_type(each.name, "nodes", getattr(options, "nodes", ()), Collection)
        return options
    assert isinstance(each, ModelPass)  # the registry has checked
    with leaving_alone(each.name, variant.workload.model):
        found = each.propose(variant.workload)
        check_type(each.name, "propose", found, Alternatives, Declined)
        for rewrite in found.rewrites if isinstance(found, Alternatives) else ():
            check_rewrite(each, "propose", rewrite)
    return found
