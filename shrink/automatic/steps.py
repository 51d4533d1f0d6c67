"""Stands in for a model's `train_function`, `test_function` or `predict_function`.

It sees each batch just before the step does. So it plans with the script's real sizes and values,
and no data set or generator is read ahead. The rest of `fit` is Keras's, on the script's model.
"""

import contextlib
import dataclasses
import itertools
import weakref
from typing import Any

import keras

from shrink.automatic import cache
from shrink.automatic.batches import BatchShape, bytes_on_device, local_part
from shrink.automatic.messages import tell, warn
from shrink.automatic.rescue import Checkpoint
from shrink.automatic.room import in_use
from shrink.automatic.routes import Request, Route, find_route
from shrink.automatic.switch import Settings, settings_in_force
from shrink.automatic.traced_step import Make, TracedStep
from shrink.errors import BudgetError, InputError, ShrinkError, first_line, is_out_of_memory
from shrink.internals import deferred
from shrink.progress import progress
from shrink.runtime.feeding.rows import joined
from shrink.runtime.memory import donation
from shrink.runtime.model import has_own_step
from shrink.runtime.plan import StepKind

_MOST_RETRIES = 3
_MOST_ROUTES = 8
_announced = weakref.WeakSet[keras.Model]()


class PlannedSteps:
    """Keras drops it at each `compile`, and so the model is then planned again."""

    def __init__(self, model: keras.Model, kind: StepKind, make: Make) -> None:
        self._model, self._kind, self._make = model, kind, make
        self._settings: Settings | None = None
        self._steps: list[TracedStep] = []
        self._plain: TracedStep | None = None
        self._is_unplannable = False

    def __call__(self, batches: Any) -> Any:
        settings = settings_in_force()
        if settings is None:
            return self._plain_step().as_keras(batches)
        if settings != self._settings:
            self._settings, self._steps, self._is_unplannable = settings, [], False
        donation.refuse_if_lost(self._model)
        if self._is_unplannable:
            return self._plain_step()(batches)
        count = None if self._kind == "predict" else self._model.steps_per_execution
        taken = list(itertools.islice(batches, count))
        if not taken:
            raise StopIteration
        if len(taken) == 1:
            return self._run(taken[0], settings)
        results = [self._run(batch, settings) for batch in taken]
        return joined(results) if self._kind == "predict" else results[-1]

    def _plain_step(self) -> TracedStep:
        self._plain = self._plain or TracedStep(self._model, self._kind, self._make, None)
        return self._plain

    def _run(self, batch: Any, settings: Settings) -> Any:
        local = local_part(self._model, batch)
        request = Request(self._model, self._kind, local, settings, self._model in _announced)
        step = self._step_for(request)
        retries = 0
        while step.route is not None and step.in_use is None:
            checkpoint = Checkpoint(self._model, self._kind, step.route.stand_in)
            try:
                # Validation's traces count towards TensorFlow's warning about retracing.
                with checkpoint.watching(), deferred.outside_traces(), progress(False):
                    result = step([batch])
            except Exception as error:
                if not (is_out_of_memory(error) and checkpoint.is_whole):
                    raise
                self._steps.remove(step)
                route, failure = step.route, error.with_traceback(None)
            else:
                step.in_use = in_use() - bytes_on_device(local)
                if step.route.key:
                    cache.store(step.route.key, step.route.decision)
                return result
            del step  # its trace holds constants
            checkpoint.restore()
            del checkpoint
            if (retries := retries + 1) > _MOST_RETRIES:
                raise failure
            if settings.options.verbose:
                tell("The step ran out of memory. Planning tighter.")
            step = self._new_step(dataclasses.replace(request, failed=route))
        return step([batch])

    def _step_for(self, request: Request) -> TracedStep:
        shape = BatchShape.of(request.batch)
        self._steps = [step for step in self._steps if _is_current(step.route)]
        for step in reversed(self._steps):
            if step.route and step.route.covers(shape):
                is_crowded = self._is_crowded(step, request.batch)
                return self._with_less_room(step, request) if is_crowded else step
        if route := self._route_of_training(shape):
            return self._add(dataclasses.replace(route, key=None))
        outgrown = self._steps[-1].route if self._steps else None
        return self._new_step(dataclasses.replace(request, outgrown=outgrown))

    def _route_of_training(self, shape: BatchShape) -> Route | None:
        """It was validated for `evaluate` and `predict` too, unless the step is the user's own."""
        training = self._model.train_function
        if self._kind == "train" or not isinstance(training, PlannedSteps):
            return None
        if has_own_step(self._model) or training._settings != self._settings:
            return None
        routes = (step.route for step in reversed(training._steps))
        return next((r for r in routes if r and r.covers(shape) and _is_current(r)), None)

    def _is_crowded(self, step: TracedStep, batch: Any) -> bool:
        """Whether other models or tensors have since taken more than the route has to spare."""
        if step.route is None or step.in_use is None:
            return False
        spare = max(step.route.room.limit - step.route.decision.peak_bytes, 0)
        return in_use() - bytes_on_device(batch) - step.in_use > spare + step.route.room.slack

    def _with_less_room(self, step: TracedStep, request: Request) -> TracedStep:
        # A new trace would take the layers as they are frozen now, which Keras's would not.
        is_as_traced = step.trainable == list(map(id, self._model.trainable_weights))
        step.in_use = in_use()
        if step.route and not step.route.stand_in and is_as_traced:
            with contextlib.suppress(BudgetError):  # the step may well go on working
                return self._new_step(request)
        warn(f"Other tensors have taken memory that the plan of '{self._model.name}' counts on.")
        return step

    def _new_step(self, request: Request) -> TracedStep:
        try:
            route = find_route(request)
        except Exception as error:
            is_refusal = isinstance(error, ShrinkError) and not isinstance(error, InputError)
            donation.refuse_if_lost(self._model)
            if is_refusal or request.failed or is_out_of_memory(error):
                raise
            cause = error if isinstance(error, InputError) else first_line(error)
            warn(f"'{self._model.name}' runs with no plan, and may not fit. {cause}")
            self._is_unplannable = True
            return self._plain_step()
        _announced.add(self._model)
        return self._add(route)

    def _add(self, route: Route) -> TracedStep:
        """A route that is no different from an earlier one keeps that one's trace."""
        step = TracedStep(self._model, self._kind, self._make, route)
        if not route.decision.passes:
            step.share_trace(self._plain_step())
        others = [] if route.stand_in else self._steps
        kept = [s for s in others if s.route and s.route.shape.growth_over(route.shape) > 1]
        self._steps = [*kept, step][-_MOST_ROUTES:]
        return step


def _is_current(route: Route | None) -> bool:
    return route is None or route.stand_in is None or route.stand_in.is_current
