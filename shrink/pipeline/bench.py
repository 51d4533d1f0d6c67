"""Answers the planner's questions about a model, in numbers. No weight is read or made."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shrink.errors import InputError, ShrinkError, first_line
from shrink.estimator.layers import LayerProfiler
from shrink.estimator.profiles import guarded_peak
from shrink.estimator.simulate import Simulation, without_collection
from shrink.estimator.step import abstract_model, estimate_step, profile_of, resident_bytes
from shrink.internals import deferred, keras_api
from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.options import Options
from shrink.pass_api.passes import SchedulePass
from shrink.pass_api.rewrites import Alternatives, Declined, Rewrite
from shrink.planner import offers
from shrink.planner.candidates import Candidate, list_candidates
from shrink.planner.ladder import Choice, Stack
from shrink.planner.search import Trial, search
from shrink.registry import load_passes
from shrink.runtime.model import has_own_compile
from shrink.runtime.plan import Schedule
from shrink.runtime.scheduling.factored import factorable_nodes
from shrink.tiers import TIERS, Tier

# Each of these works on the result of those before it. Other passes follow, by name.
_ORDER = ("early-pool", "low-rank", "int8", "float16", "optimizer-state")
_LEAN = "lean-update"
_MANY_LAYERS = 250  # tracing the step of so many takes several seconds
_AS_IT_IS = Candidate(Schedule(), False, 0, 0)
_FIELDS = {
    offers.Recomputation: "recompute",
    offers.RowSplit: "rows",
    offers.Tiling: "tile",
    offers.Chunking: "chunk",
}


class Variant:
    """The workload after some changes, with what has been worked out about it."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.proposals: dict[str, Any] = {}
        self.children: list[tuple[Rewrite, Variant]] = []
        self.candidates: dict[Any, list[Candidate]] = {}
        self._estimates: dict[tuple[Schedule, bool], Simulation] = {}

    @functools.cached_property
    def resident_bytes(self) -> int:
        return resident_bytes(self.workload)

    @functools.cached_property
    def layout(self) -> ShapeInfo:
        return ShapeInfo(self.workload, abstract_model(self.workload))

    def estimate(self, schedule: Schedule = Schedule(), lean: bool = False) -> Simulation:  # noqa: B008
        if (schedule, lean) not in self._estimates:
            workload = dataclasses.replace(self.workload, lean_update=lean)
            self._estimates[schedule, lean] = estimate_step(workload, schedule)
        return self._estimates[schedule, lean]


class Bench:
    def __init__(self, workload: Workload, options: Options, say: Callable[[str], None]) -> None:
        self._root, self._say = Variant(workload), say
        self._guards = options.reserve is None
        self._surveyor = LayerProfiler(profile_of(workload))
        rank = {name: position for position, name in enumerate(_ORDER)}
        found = sorted(load_passes().items(), key=lambda item: rank.get(item[0], len(rank)))
        self.passes = dict(found)
        self.excluded = {
            name: reason
            for name, each in found
            if (reason := _exclusion(name, each, workload, options))
        }
        self.rejected: list[Rewrite] = []  # rungs that failed validation
        self.micro_statistics = options.allow != "exact"
        try:
            self.before = self._root.estimate()
        except (ValueError, TypeError, AttributeError, tf.errors.OpError) as error:
            if any(map(keras_api.remat_mode, keras_api.all_layers(workload.model))):
                raise InputError(
                    "The model was built under keras.RematScope, and Keras cannot trace its "
                    f"training step on TensorFlow: {first_line(error)} Build it without that "
                    "scope. shrink recomputes by itself."
                ) from error
            raise InputError(
                f"The model's training step cannot be traced: {first_line(error)} Check that `fit` "
                "works on it, or give data, so that the shapes of the targets are known."
            ) from error

    def demand(self, found: Simulation) -> int:
        """What must fit the budget less its reserve."""
        margin = found.margin_bytes if self._guards else 0
        return guarded_peak(self._root.workload.device, found.peak_bytes, margin)

    def variant(self, stack: Stack) -> Variant:
        variant = self._root
        for rewrite in stack:
            child = next((child for known, child in variant.children if known == rewrite), None)
            if child is None:
                child = Variant(self.apply(variant.workload, rewrite, values=False))
                variant.children.append((rewrite, child))
            variant = child
        return variant

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        with deferred.deferred_weights():
            result: Workload = self.passes[rewrite.name].apply(workload, rewrite, values=values)
        if _signature(result) != _signature(workload):
            raise ShrinkError(
                f"The pass {rewrite.name!r} changed the model's inputs or outputs from "
                f"{_signature(workload)} to {_signature(result)}."
            )
        return result

    def proposal(self, stack: Stack, name: str) -> Any:
        if name in self.excluded:
            return Declined(self.excluded[name])
        variant, each = self.variant(stack), self.passes[name]
        if name not in variant.proposals:
            layout = [variant.layout] if isinstance(each, SchedulePass) else []
            variant.proposals[name] = each.propose(variant.workload, *layout)
            is_lean = name == _LEAN and isinstance(variant.proposals[name], Alternatives)
            if is_lean and (reason := variant.layout.objective.obstacle):
                variant.proposals[name] = Declined(f"the model takes Keras's own step, as {reason}")
        return variant.proposals[name]

    def names(self, tier: Tier) -> Sequence[str]:
        return [name for name, each in self.passes.items() if each.tier == tier]

    def ladder(self, stack: Stack, name: str) -> Alternatives | None:
        proposal = self.proposal(stack, name)
        if not isinstance(proposal, Alternatives):
            return None
        rewrites = [rung for rung in proposal.rewrites if rung not in self.rejected]
        return dataclasses.replace(proposal, rewrites=rewrites) if rewrites else None

    def has_statistics(self) -> bool:
        if not self.micro_statistics or self._root.workload.replicas > 1:
            return False
        rows = self._offers(()).rows
        return rows is not None and rows.with_micro_statistics

    def resident_bytes(self, stack: Stack) -> int:
        return self.variant(stack).resident_bytes

    def schedule(self, stack: Stack, micro_statistics: bool, limit: int) -> Choice:
        variant = self.variant(stack)

        def estimate(candidate: Candidate) -> Trial:
            names = [*(rewrite.name for rewrite in stack), *sorted(candidate.passes)]
            self._say(f"Planning: {', '.join(names) or 'the model as it is'}")
            found = variant.estimate(candidate.schedule, candidate.lean_update)
            return Trial(candidate, self.demand(found), found.seconds)

        trial = estimate(_AS_IT_IS)
        if trial.peak_bytes > limit:
            candidates = self.candidates(stack, micro_statistics)
            costly = len(keras_api.all_layers(variant.workload.model)) > _MANY_LAYERS
            trial = search(candidates, estimate, variant.resident_bytes, limit, costly=costly)
        return Choice(stack, trial, trial.seconds / self.before.seconds)

    @without_collection()
    def candidates(self, stack: Stack, micro_statistics: bool) -> list[Candidate]:
        variant, key = self.variant(stack), (micro_statistics, frozenset(self.excluded))
        if key not in variant.candidates:
            offered = self._offers(stack)
            variant.candidates[key] = [_AS_IT_IS]
            if offered != offers.Offers():
                batch_size, resident = variant.workload.batch_size, variant.resident_bytes
                survey = self._surveyor.survey(variant.layout, batch_size, resident)
                variant.candidates[key] = list_candidates(survey, offered, micro_statistics)
        return variant.candidates[key]

    def _offers(self, stack: Stack) -> offers.Offers:
        proposals = {name: self.proposal(stack, name) for name in self.names("exact")}
        found: dict[str, Any] = {
            _FIELDS[type(p)]: p for p in proposals.values() if type(p) in _FIELDS
        }
        if isinstance(proposals.get(_LEAN), Alternatives):
            graph = self.variant(stack).layout.graph
            factored = frozenset(map(graph.nodes.index, factorable_nodes(graph)))
            found["lean"] = offers.LeanUpdate(factored)
        return offers.Offers(**found)


def _exclusion(name: str, each: Any, workload: Workload, options: Options) -> str | None:
    if options.passes is not None and name not in options.passes:
        return "it is not among the chosen passes"
    if TIERS.index(each.tier) > TIERS.index(options.allow):
        return f"it is {each.tier}, and nothing harsher than {options.allow} is allowed"
    own = workload.own_step
    if own is None:
        return None
    if isinstance(each, SchedulePass):
        has_graph = keras_api.is_stock_graph(own)
        return None if has_graph else "the model has its own training step and its own `call`"
    if name == "optimizer-state" and not has_own_compile(own):
        return None
    return "the model has its own training step, which may rely on the layers and optimizer it has"


def _signature(workload: Workload) -> list[tuple[Any, ...]]:
    return [tuple(tensor.shape) for tensor in (*workload.model.inputs, *workload.model.outputs)]
