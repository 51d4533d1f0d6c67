"""Finds how a model is to take steps of some size: from the cache, or by planning."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink import card
from shrink.automatic import cache, lossy, messages
from shrink.automatic.batches import BatchShape
from shrink.automatic.decision import Decision
from shrink.automatic.fingerprint import fingerprint
from shrink.automatic.room import Room, room_for
from shrink.automatic.switch import Settings
from shrink.errors import BudgetError, InputError
from shrink.internals import deferred, keras_api, keras_hooks
from shrink.ir.host_weights import waits_on_host
from shrink.options import Options, Say
from shrink.progress import transient_progress
from shrink.runtime.memory import growth
from shrink.runtime.model import has_own_step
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


@dataclass(frozen=True)
class Request:
    model: keras.Model
    kind: StepKind
    batch: Any  # one device's
    settings: Settings
    is_quiet: bool  # a model that fits is not worth another line
    failed: Route | None = None  # whose first step ran out of memory
    outgrown: Route | None = None


def find_route(request: Request) -> Route:
    model, kind, settings = request.model, request.kind, request.settings
    if model.run_eagerly:
        raise InputError("It is compiled with run_eagerly, whose memory cannot be foreseen.")
    if card.holds_gpu() and waits_on_host(model):
        raise InputError("Its weights were placed on the CPU.")
    with deferred.outside_traces():
        _build(model, kind, request.batch)
    earlier = request.failed or request.outgrown
    if kind == "train" and not (earlier and earlier.stand_in):
        lossy.bring_back(model)
    with keras_hooks.sparing_seeds_and_names():
        shape, room = BatchShape.of(request.batch), room_for(model, kind, request.batch, settings)
        gpu = room.gpu and (room.gpu.name, room.gpu.total_bytes, room.gpu.capability)
        replicas = model.distribute_strategy.num_replicas_in_sync
        key = fingerprint(model, kind, shape, settings, gpu, replicas)
        known = None if request.failed else cache.load(key)
        if known and _still_holds(known, room):
            _announce(request, known, room, " (cached)")
            return Route(shape, known, room)
        with transient_progress(settings.options.verbose) as say:
            decision, stand_in = _planned(request, room, say)
    _announce(request, decision, room)
    is_kept = stand_in is None and decision.tier != "structural"  # the gate must see the weights
    return Route(shape, decision, room, key if is_kept else None, stand_in)


def _still_holds(known: Decision, room: Room) -> bool:
    if known.needed_bytes > room.limit + room.slack:
        return False
    if known.passes and room.limit > _SAME_LIMIT * known.limit + room.slack and not known.is_final:
        return False
    return not card.holds_gpu() or growth.claim_block(known.peak_bytes - known.resident_bytes)


def _planned(request: Request, room: Room, say: Say) -> tuple[Decision, lossy.StandIn | None]:
    earlier, options = request.failed or request.outgrown, request.settings.options
    if earlier and (request.failed or earlier.decision.passes):
        found = earlier.decision
        ceiling = min(found.peak_bytes, room.limit) if request.failed else room.limit
        tight = found.resident_bytes + _TIGHTER * (ceiling - found.resident_bytes)
        # A little room for longer batches is not worth fewer bits.
        gentle = options if request.failed else dataclasses.replace(options, allow=found.tier)
        try:
            return _final(_within(request, room.within(tight), gentle, say))
        except BudgetError as error:
            if request.failed:
                least = room.within(tight).limit + error.smallest_bytes - room.budget
                if least >= found.peak_bytes:
                    raise
                return _final(_within(request, room.within(least), options, say))
    return _within(request, room, options, say)


def _final(found: tuple[Decision, lossy.StandIn | None]) -> tuple[Decision, lossy.StandIn | None]:
    return dataclasses.replace(found[0], is_final=True), found[1]


def _within(
    request: Request, room: Room, options: Options, say: Say
) -> tuple[Decision, lossy.StandIn | None]:
    from shrink.automatic import planning  # a restart needs none of the pipeline

    model, batch, earlier = request.model, request.batch, request.failed or request.outgrown
    source = earlier.stand_in.model if earlier and earlier.stand_in else model
    if request.kind != "train":
        planner = planning.ForwardPlanner(model, request.kind, batch, room, options, say)
        return planner.decide(), None
    decision, result = planning.plan_training(source, batch, room, options, say)
    if decision.tier == "structural":
        lossy.take_architecture(model, result)
        del result
        options = dataclasses.replace(options, allow="approximate")
        after, result = planning.plan_training(model, batch, room, options, say)
        passes = tuple(dict.fromkeys((*decision.passes, *after.passes)))
        notes = (*decision.warnings, *after.warnings)
        decision = dataclasses.replace(
            after,
            passes=passes,
            tier="structural",
            plain_bytes=decision.plain_bytes,
            warnings=notes,
        )
    needs_stand_in = lossy.needs_stand_in(model, result)
    return decision, lossy.StandIn(model, result) if needs_stand_in else None


def _build(model: keras.Model, kind: StepKind, batch: Any) -> None:
    """Make the weights that Keras would make in the first step, with the same seeds."""
    layers = keras_api.all_layers(model)
    if kind != "predict" and has_own_step(model):
        if not all(layer.built for layer in layers[1:]):
            specs = keras.tree.map_structure(_spec, batch)
            step = getattr(model, f"{kind}_step")
            tf.function(lambda data: step(data), autograph=False).get_concrete_function(specs)
    elif not keras_api.functional(model) and not all(layer.built for layer in layers):
        x = keras.tree.map_structure(_spec, keras.utils.unpack_x_y_sample_weight(batch)[0])
        mode = {"training": kind == "train"} if keras_api.takes_training(model) else {}
        tf.function(lambda x: model(x, **mode), autograph=False).get_concrete_function(x)


def _spec(leaf: Any) -> Any:
    return None if leaf is None else tf.type_spec_from_value(leaf)


def _announce(request: Request, found: Decision, room: Room, source: str = "") -> None:
    for warning in found.warnings:
        messages.warn(warning)
    if request.settings.options.verbose and (found.passes or not request.is_quiet):
        model = request.model
        rows = BatchShape.of(request.batch).rows * model.distribute_strategy.num_replicas_in_sync
        line = messages.outcome(found, request.kind, rows, room.budget)
        messages.tell(f"'{model.name}' {line}{source}.")
