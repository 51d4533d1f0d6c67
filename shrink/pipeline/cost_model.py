"""Answers the planner's questions about a model, in numbers. No weight is read or made."""

import contextlib
import functools
from dataclasses import replace

import tensorflow as tf

from shrink.errors import InputError, first_line
from shrink.estimator.layers import LayerProfiler
from shrink.estimator.profiles import guarded_peak
from shrink.estimator.simulate import Simulation
from shrink.estimator.step import estimate_step, profile_of
from shrink.garbage import without_collection
from shrink.internals import keras_api
from shrink.ir.workload import Workload
from shrink.options import Options, Say
from shrink.pass_api.costs import LayerProfile
from shrink.pass_api.passes import running
from shrink.pipeline.pass_manager import PassManager, Variant
from shrink.planner.candidates import Candidate, list_candidates
from shrink.planner.choice import Choice
from shrink.planner.lean import fewest_rows, with_blocks_at
from shrink.planner.ownership import passes_of
from shrink.planner.policy import Stack
from shrink.planner.search import Trial, fewest_rows_of, leanest, search
from shrink.runtime.plan import Schedule

_MANY_LAYERS = 250  # tracing the step of so many takes several seconds
_AS_IT_IS = Candidate(Schedule(), 0, 0)


class CostModel:
    """The peak and time of a training step, for any stack of rewrites and any schedule.

    It is the tier policy's `PlanSpace`. A profile of single layers ranks the schedules, and the
    estimator then traces the few that are worth it. Nothing is worked out twice.
    """

    def __init__(self, manager: PassManager, options: Options, say: Say) -> None:
        self._manager, self._say, self._guards = manager, say, options.reserve is None
        self.names, self.alternatives = manager.names, manager.alternatives
        self.may_approximate = options.allow != "exact"  # in a schedule
        self._profiler = LayerProfiler(profile_of(manager.workload))
        self._profiles: dict[Variant, LayerProfile] = {}
        self._estimates: dict[tuple[Variant, Schedule], Simulation] = {}
        self._candidates: dict[
            tuple[Variant, bool, tuple[str, ...], int | None], list[Candidate]
        ] = {}
        try:
            self.before = self.estimate((), Schedule())
        except (ValueError, TypeError, AttributeError, tf.errors.OpError) as error:
            raise _untraceable(manager.workload, error) from error

    def estimate(self, stack: Stack, schedule: Schedule) -> Simulation:
        variant = self._manager.variant(stack)
        if (variant, schedule) not in self._estimates:
            names = ", ".join([*(rewrite.name for rewrite in stack), *sorted(passes_of(schedule))])
            # The model as it is can be traced, so an error lies with what the passes made of it.
            with running(names) if names else contextlib.nullcontext():
                self._estimates[variant, schedule] = estimate_step(variant.workload, schedule)
        return self._estimates[variant, schedule]

    def demand(self, found: Simulation) -> int:
        """What must fit the budget less its reserve."""
        margin = found.margin_bytes if self._guards else 0
        return guarded_peak(self._manager.workload.device, found.peak_bytes, margin)

    def resident_bytes(self, stack: Stack) -> int:
        return self._manager.variant(stack).resident_bytes

    def has_approximate_schedules(self) -> bool:
        if not self.may_approximate:
            return False
        return any(each.approximation for each in self._manager.schedule_options(()).values())

    def schedule(self, stack: Stack, approximate: bool, limit: int) -> Choice:
        estimate = functools.partial(self._trial, stack)
        trial = estimate(_AS_IT_IS)
        if trial.peak_bytes <= limit:
            return _choice(stack, trial, self.before)
        candidates, resident = self.candidates(stack, approximate), self.resident_bytes(stack)
        trial = search(candidates, estimate, resident, limit, costly=self.is_costly(stack))
        if trial.peak_bytes > limit:  # a refusal names these, so they must be tried before one
            found = self.lean_candidates(stack, approximate)
            lean = map(estimate, [*leanest(found), fewest_rows_of(found)])
            trial = next((each for each in lean if each.peak_bytes <= limit), trial)
        return _choice(stack, trial, self._baseline())

    def is_costly(self, stack: Stack) -> bool:
        """Whether an estimate takes so long that it is worth some loss to do without one."""
        layers = keras_api.all_layers(self._manager.variant(stack).workload.model)
        return len(layers) > _MANY_LAYERS

    def choice(self, stack: Stack, candidate: Candidate) -> Choice:
        """The plan with this schedule, whatever its peak."""
        return _choice(stack, self._trial(stack, candidate), self._baseline())

    def as_it_is(self) -> Choice:
        return _choice((), self._trial((), _AS_IT_IS), self.before)

    def candidates(self, stack: Stack, approximate: bool) -> list[Candidate]:
        return self._listed(stack, approximate, None)

    def unblocked_candidates(self, stack: Stack, approximate: bool) -> list[Candidate]:
        """Those without blocks, which take no solving."""
        return self._listed(stack, approximate, 0)

    def lean_candidates(self, stack: Stack, approximate: bool) -> list[Candidate]:
        """With blocks only in the smallest micro-batch, which is where the least memory is."""
        variant, options = self._manager.variant(stack), self._manager.schedule_options(stack)
        if not options or variant.workload.own_loop:
            return self.candidates(stack, approximate)
        rows, sizes = fewest_rows(self._profile(variant), options, approximate)
        return self._listed(stack, approximate, rows if sizes > 1 else None)

    def _trial(self, stack: Stack, candidate: Candidate) -> Trial:
        names = [*(rewrite.name for rewrite in stack), *sorted(candidate.passes)]
        self._say(f"Planning: {', '.join(names) or 'the model as it is'}")
        found = self.estimate(stack, candidate.schedule)
        return Trial(candidate, self.demand(found), found.seconds)

    def _baseline(self) -> Simulation:
        """The step that a schedule's slowdown counts from."""
        if any(each.is_baseline for each in self._manager.schedule_options(()).values()):
            return self.estimate((), self.unblocked_candidates((), False)[0].schedule)
        return self.before

    def _profile(self, variant: Variant) -> LayerProfile:
        if variant not in self._profiles:
            rows, resident = variant.workload.batch_size, variant.resident_bytes
            self._profiles[variant] = self._profiler.profile(variant.shapes, rows, resident)
        return self._profiles[variant]

    @without_collection()
    def _listed(self, stack: Stack, approximate: bool, rows: int | None) -> list[Candidate]:
        """With `rows`, there are blocks only where the layers see so many at once."""
        variant, options = self._manager.variant(stack), self._manager.schedule_options(stack)
        if not options:
            return [_AS_IT_IS]
        if (key := (variant, approximate, tuple(options), rows)) not in self._candidates:
            offered = options if rows is None else with_blocks_at(options, rows)
            profile, whole_step = self._profile(variant), not variant.workload.own_loop
            self._candidates[key] = [
                replace(each, schedule=each.schedule.counting(variant.shapes.calls))
                for each in list_candidates(profile, offered, approximate, whole_step)
            ]
        return self._candidates[key]


def _choice(stack: Stack, trial: Trial, plain: Simulation) -> Choice:
    slowdown = trial.seconds / plain.seconds
    return Choice(stack, trial.candidate, trial.peak_bytes, trial.seconds, slowdown)


def _untraceable(workload: Workload, error: Exception) -> InputError:
    if any(map(keras_api.remat_mode, keras_api.all_layers(workload.model))):
        return InputError(
            "The model was built under keras.RematScope, and Keras cannot trace its training step "
            f"on TensorFlow: {first_line(error)} Build it without that scope. shrink does gradient "
            "checkpointing by itself."
        )
    return InputError(
        f"The model's training step cannot be traced: {first_line(error)} Check that `fit` works "
        "on it, or give data, so that the shapes of the targets are known."
    )
