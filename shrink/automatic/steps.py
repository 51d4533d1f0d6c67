"""Stands in for a model's `train_function`, `test_function` or `predict_function`.

It sees each batch just before the step does. So it plans with the script's real sizes and values,
and no data set or generator is read ahead. The rest of `fit` is Keras's, on the script's model.
"""

import contextlib
import dataclasses
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.automatic import cache, lossy, messages
from shrink.automatic.batches import BatchShape, bytes_on_device, local_part
from shrink.automatic.building import build
from shrink.automatic.freezing import Frozen, KerasTraces
from shrink.automatic.rescue import Checkpoint
from shrink.automatic.room import in_use
from shrink.automatic.routes import Request, Route, find_route
from shrink.automatic.switch import Settings, settings_in_force
from shrink.automatic.traced_step import Make, OtherStepError, TracedStep, one_at_a_time
from shrink.errors import BudgetError, InputError, ShrinkError, first_line, is_out_of_memory
from shrink.progress import progress
from shrink.runtime.feeding.rows import joined
from shrink.runtime.memory import donation
from shrink.runtime.plan import Schedule, StepKind

_MOST_RETRIES = 3
_MOST_ROUTES = 8
_ITERATORS = (tf.data.Iterator, tf.distribute.DistributedIterator)
_announced = weakref.WeakSet[keras.Model]()


@dataclass(eq=False)
class _RouteInUse:
    route: Route
    step: TracedStep
    in_use: int | None = None  # on the device after its first step

    def serves(self, request: Request) -> bool:
        return self.step.frozen == request.frozen and self.route.covers(request.shape)


class PlannedSteps:
    """Keras drops it at each `compile`, and so the model is then planned again."""

    def __init__(self, model: keras.Model, kind: StepKind, make: Make) -> None:
        self._model, self._kind, self._make = model, kind, make
        self._settings: Settings | None = None
        self._routes: list[_RouteInUse] = []
        self._plain: dict[Frozen, TracedStep] = {}
        self._traces = KerasTraces(model)
        self._is_unplannable = False

    def __call__(self, batches: Any) -> Any:
        settings = settings_in_force()
        if settings is None:
            return self._plain_step(self._traces.latest if self._routes else None).as_keras(batches)
        if settings != self._settings:
            self._settings, self._routes, self._is_unplannable = settings, [], False
        donation.refuse_if_lost(self._model)
        count = None if self._kind == "predict" else self._model.steps_per_execution
        taken = list(itertools.islice(batches, count))
        if not taken:
            raise StopIteration
        is_one_trace = count != 1 and isinstance(batches, _ITERATORS)
        results = [self._run(batch, settings, is_one_trace) for batch in taken]
        return joined(results) if self._kind == "predict" else results[-1]

    def _plain_step(self, frozen: Frozen | None) -> TracedStep:
        frozen = frozen or next(reversed(self._plain), None) or Frozen(self._model)
        if self._kind == "train":
            lossy.leave_eight_bits(self._model)
        if frozen not in self._plain:
            step = TracedStep(self._model, self._kind, self._make, Schedule(), frozen)
            self._plain[frozen] = step
        return self._plain[frozen]

    def _run(self, batch: Any, settings: Settings, is_one_trace: bool) -> Any:
        local = local_part(self._model, batch)
        shape = BatchShape.of(local)
        if not (self._routes or self._is_unplannable or self._model.run_eagerly):
            with one_at_a_time, contextlib.suppress(Exception):  # the step raises it again
                build(self._model, self._kind, local)
        frozen = self._traces.frozen_for(shape, is_one_trace=is_one_trace)
        request = Request(self._model, self._kind, local, shape, frozen, settings)
        found, retries = None if self._is_unplannable else self._route_for(request), 0
        while found is not None and found.in_use is None:
            try:
                return self._first_step(found, batch, request)
            except OtherStepError:
                request = dataclasses.replace(request, may_be_cached=False)
            except _Undone as undone:
                if (retries := retries + 1) > _MOST_RETRIES:
                    raise undone.error from None
                if settings.options.verbose:
                    messages.tell("The step ran out of memory. Planning tighter.")
                failed = dataclasses.replace(found.route, stand_in=None)
                request = dataclasses.replace(request, earlier=failed, has_failed=True)
            self._routes.remove(found)
            self._plain.clear()
            del found  # its trace holds constants
            found = self._new_route(request)
        if found is None:
            return self._plain_step(frozen).run([batch])
        return found.step.run([batch], found.route.decision.predict_rows)

    def _first_step(self, found: _RouteInUse, batch: Any, request: Request) -> Any:
        route, step, decision = found.route, found.step, found.route.decision
        with one_at_a_time, request.frozen.again():
            checkpoint = Checkpoint(step.model, self._kind)
        try:
            with progress(False):  # validation's traces count towards a warning about retracing
                result = step.run(
                    [batch], decision.predict_rows, decision.digest, checkpoint.watching
                )
        except Exception as error:
            if is_out_of_memory(error) and checkpoint.is_whole:
                checkpoint.restore()
                raise _Undone(error.with_traceback(None)) from None
            if decision.digest is not None and step.digest is None:  # it could not be traced
                raise OtherStepError from error
            raise
        found.in_use = in_use() - bytes_on_device(request.batch)
        if route.key and decision.digest is None:
            cache.store(route.key, dataclasses.replace(decision, digest=step.digest))
        for warning in decision.warnings:
            messages.warn(warning)
        training = self._route_of_training()
        is_news = decision.passes and not (training and training.decision.passes == decision.passes)
        if request.settings.options.verbose and (is_news or self._model not in _announced):
            rows = request.shape.rows * self._model.distribute_strategy.num_replicas_in_sync
            line = messages.outcome(decision, self._kind, rows, route.room.budget)
            messages.tell(f"'{self._model.name}' {line}.")
        _announced.add(self._model)
        return result

    def _route_for(self, request: Request) -> _RouteInUse | None:
        self._routes = [each for each in self._routes if each.route.is_current]
        if found := next((each for each in self._routes[::-1] if each.serves(request)), None):
            is_crowded = _is_crowded(found, request.batch)
            return self._with_less_room(found, request) if is_crowded else found
        if self._routes:
            outgrown = dataclasses.replace(self._routes[-1].route, stand_in=None)
            request = dataclasses.replace(request, earlier=outgrown)
        if self._kind == "train":  # there is one stand-in at a time
            self._routes = [each for each in self._routes if not each.route.stand_in]
        return self._new_route(request)

    def _with_less_room(self, found: _RouteInUse, request: Request) -> _RouteInUse | None:
        found.in_use = in_use()
        if not found.route.stand_in:
            with contextlib.suppress(BudgetError):  # the step may well go on working
                return self._new_route(request)
        name = self._model.name
        messages.warn(f"Other tensors have taken memory that the plan of '{name}' counts on.")
        return found

    def _new_route(self, request: Request) -> _RouteInUse | None:
        """None for a model that cannot be planned."""
        request = dataclasses.replace(request, training=self._route_of_training())
        try:
            with one_at_a_time, request.frozen.again():
                route = find_route(request)
        except Exception as error:
            is_refusal = isinstance(error, ShrinkError) and not isinstance(error, InputError)
            donation.refuse_if_lost(self._model)
            if is_refusal or request.has_failed or is_out_of_memory(error):
                raise
            cause = error if isinstance(error, InputError) else first_line(error)
            messages.warn(f"'{self._model.name}' runs with no plan, and may not fit. {cause}")
            self._is_unplannable = True
            return None
        found = _RouteInUse(route, self._step_for(route, request.frozen))
        others = (each for each in self._routes if each.route.shape.growth_over(route.shape) > 1)
        self._routes = [*others, found][-_MOST_ROUTES:]
        return found

    def _route_of_training(self) -> Route | None:
        training = self._model.train_function
        if self._kind == "train" or not (isinstance(training, PlannedSteps) and training._routes):
            return None
        latest = training._routes[-1].route
        return latest if training._settings == self._settings and latest.is_current else None

    def _step_for(self, route: Route, frozen: Frozen) -> TracedStep:
        schedule = route.decision.schedule
        if route.stand_in is None and schedule == Schedule():
            return self._plain_step(frozen)
        if route.stand_in is None and self._kind == "train":
            lossy.leave_eight_bits(self._model)
        model = route.stand_in.model if route.stand_in else self._model
        return TracedStep(model, self._kind, self._make, schedule, frozen)


class _Undone(Exception):
    """A step ran out of memory, and its model is as it was before."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _is_crowded(found: _RouteInUse, batch: Any) -> bool:
    """Whether other models or tensors have since taken more than the route has to spare."""
    if found.in_use is None:
        return False
    room = found.route.room
    spare = max(room.limit - found.route.decision.peak_bytes, 0)
    return in_use() - bytes_on_device(batch) - found.in_use > spare + room.slack
