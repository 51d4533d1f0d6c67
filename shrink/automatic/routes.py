"""Finds how a model is to take steps of some size: from the cache, or by planning."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink import card
from shrink.automatic import cache, lossy
from shrink.automatic.batches import BatchShape
from shrink.automatic.decision import Decision
from shrink.automatic.fingerprint import fingerprint
from shrink.automatic.freezing import Frozen
from shrink.automatic.room import Room, room_for
from shrink.automatic.switch import Settings
from shrink.errors import BudgetError, InputError
from shrink.internals import keras_hooks
from shrink.ir.host_weights import waits_on_host
from shrink.options import Options, Say
from shrink.progress import transient_progress
from shrink.runtime.memory import growth
from shrink.runtime.plan import StepKind

_TIGHTER = 0.6  # of the working memory, after a step has run out of it or a batch has grown
_SAME_LIMIT = 1.1  # with more room than this, a faster plan may fit


@dataclass(frozen=True)
class Route:
    """A decision, with what it was made for."""

    shape: BatchShape
    decision: Decision
    room: Room
    key: str | None = None  # under which the cache is to keep it
    stand_in: lossy.StandIn | None = None

    def covers(self, shape: BatchShape) -> bool:
        found, times = self.decision, shape.growth_over(self.shape)
        peak = found.resident_bytes + times * max(found.peak_bytes - found.resident_bytes, 1)
        return times == 1 or peak <= min(found.limit, self.room.limit)

    @property
    def is_current(self) -> bool:
        return self.stand_in is None or self.stand_in.is_current


@dataclass(frozen=True)
class Request:
    model: keras.Model
    kind: StepKind
    batch: Any  # one device's
    shape: BatchShape
    frozen: Frozen
    settings: Settings
    earlier: Route | None = None  # that the batch has outgrown, or whose first step has failed
    has_failed: bool = False
    training: Route | None = None  # for `evaluate` and `predict`: how the model trains
    may_be_cached: bool = True


def find_route(request: Request) -> Route:
    model, kind, settings = request.model, request.kind, request.settings
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise InputError("It runs eagerly (run_eagerly), so its memory cannot be foreseen.")
    if kind == "train":
        lossy.bring_back(model)
    stand_in = request.training and request.training.stand_in
    if card.holds_gpu() and not stand_in and waits_on_host(model):
        raise InputError("Its weights were placed on the CPU.")
    with keras_hooks.sparing_seeds_and_names():
        room = room_for(stand_in.model if stand_in else model, kind, request.batch, settings)
        gpu = room.gpu and (room.gpu.name, room.gpu.total_bytes, room.gpu.capability)
        replicas = model.distribute_strategy.num_replicas_in_sync
        key = fingerprint(model, kind, request.shape, settings, gpu, replicas)
        if request.may_be_cached and not (request.has_failed or stand_in):
            known = cache.load(key)
            if known and _still_holds(known, room):
                return Route(request.shape, known, room, key)
        with transient_progress(settings.options.verbose) as say:
            route = _planned(request, room, say)
    # The quality gate must see the weights.
    is_kept = route.stand_in is None and route.decision.tier != "structural"
    return dataclasses.replace(route, room=room, key=key if is_kept else None)


def _still_holds(known: Decision, room: Room) -> bool:
    if known.needed_bytes > room.limit + room.slack:
        return False
    if known.passes and room.limit > _SAME_LIMIT * known.limit + room.slack and not known.is_final:
        return False
    return not card.holds_gpu() or growth.claim_block(known.peak_bytes - known.resident_bytes)


def _planned(request: Request, room: Room, say: Say) -> Route:
    """After a failure the plan is tighter. After a longer batch, it leaves room for the next."""
    earlier, options = request.earlier and request.earlier.decision, request.settings.options
    if not earlier or not (request.has_failed or earlier.passes):
        return _within(request, room, options, say)
    ceiling = min(earlier.peak_bytes, room.limit) if request.has_failed else room.limit
    tight = room.within(earlier.resident_bytes + _TIGHTER * (ceiling - earlier.resident_bytes))
    # A little room for longer batches is not worth fewer bits.
    gentle = options if request.has_failed else dataclasses.replace(options, allow=earlier.tier)
    try:
        route = _within(request, tight, gentle, say)
    except BudgetError as error:
        least = tight.limit + error.smallest_bytes - room.budget
        if request.has_failed and least >= earlier.peak_bytes:
            raise
        route = _within(request, room.within(least) if request.has_failed else room, options, say)
    return dataclasses.replace(route, decision=dataclasses.replace(route.decision, is_final=True))


def _within(request: Request, room: Room, options: Options, say: Say) -> Route:
    from shrink.automatic import planning  # a restart needs none of the pipeline

    model, batch, training = request.model, request.batch, request.training
    if request.kind != "train":
        stand_in = training.stand_in if training else None
        source = stand_in.model if stand_in else model
        planner = planning.ForwardPlanner(source, request.kind, batch, room, options, say)
        is_alike = training is not None and training.covers(request.shape)
        decision = planner.decide(training.decision if training and is_alike else None)
        return Route(request.shape, decision, room, stand_in=stand_in)
    options = lossy.sparing_moments(model, options)
    decision, result = planning.plan_training(model, batch, room, options, say)
    if decision.tier == "structural":
        lossy.take_architecture(model, result)
        del result
        options = dataclasses.replace(options, allow="approximate")
        after, result = planning.plan_training(model, batch, room, options, say)
        decision = dataclasses.replace(
            after,
            passes=tuple(dict.fromkeys((*decision.passes, *after.passes))),
            tier="structural",
            plain_bytes=decision.plain_bytes,
            warnings=(*decision.warnings, *after.warnings),
        )
    stand_in = lossy.StandIn(model, result) if lossy.needs_stand_in(model, result) else None
    return Route(request.shape, decision, room, stand_in=stand_in)
