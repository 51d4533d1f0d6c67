"""Finds a plan within a budget, or says why there is none."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import keras
import tensorflow as tf

from shrink.errors import BudgetError
from shrink.estimator.profiles import default_reserve
from shrink.estimator.simulate import Simulation
from shrink.internals import deferred, keras_api, keras_fit
from shrink.ir.workload import Workload
from shrink.options import Options
from shrink.pipeline.bench import Bench
from shrink.pipeline.explain import obstacles
from shrink.planner.ladder import Planner
from shrink.runtime.analysis import stock
from shrink.sizes import format_size

T = TypeVar("T")


def reserve_for(budget: int, workload: Workload, options: Options) -> int:
    if options.reserve is not None:
        return int(options.reserve)
    return default_reserve(workload.device, budget, workload.card)


def budget_for(peak: int, workload: Workload, options: Options) -> int:
    """The least budget that holds `peak` and its own reserve."""
    budget = peak
    while budget - reserve_for(budget, workload, options) < peak:
        budget = peak + reserve_for(budget, workload, options)
    return budget


def nothing_fits(bench: Bench, budget: int, options: Options) -> BudgetError:
    workload = bench.variant(()).workload
    best = Planner(bench, 0, options.allow, options.max_slowdown).smallest()
    candidate = best.trial.candidate
    after = bench.variant(best.stack).estimate(candidate.schedule, candidate.lean_update)
    smallest = budget_for(best.trial.peak_bytes, workload, options)
    names = [*(rewrite.name for rewrite in best.stack), *sorted(candidate.passes)]
    reserve = reserve_for(budget, workload, options)
    lines = [
        f"No plan fits {format_size(budget)}, of which {format_size(reserve)} is held in reserve.",
        f"As it is, the model takes {describe(bench.before)}",
        *([f"With {', '.join(names)} it takes {describe(after)}"] if names else []),
        # Rounded up, so that the printed figure is itself within reach.
        f"The smallest budget within reach is {format_size(smallest * 1.005)}.",
    ]
    lines += obstacles(bench)
    if workload.own_step is not None:
        reasons = {reason for reason in bench.excluded.values() if "own training step" in reason}
        lines += [f"Passes were left out because {reason}." for reason in sorted(reasons)]
    return BudgetError("\n".join(lines), smallest)


def describe(simulation: Simulation) -> str:
    parts = sorted(simulation.parts.items(), key=lambda part: -part[1])
    shares = ", ".join(f"{name} {format_size(size)}" for name, size in parts if size)
    largest = simulation.live[0]
    return (
        f"{format_size(simulation.peak_bytes)}: {shares}. The largest tensor is "
        f"{list(largest.shape)} in {largest.layer} ({format_size(largest.bytes)})."
    )


def on_one_device(function: Callable[[], T]) -> T:
    """Call `function` outside any strategy's scope. Scopes belong to a thread."""
    if not tf.distribute.has_strategy():
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def undistributed(workload: Workload) -> Workload:
    """For planning: the workload, or its twin without weights if those are on several devices."""
    storage = map(keras_api.storage_of, workload.model.variables)
    if not any(isinstance(variable, tf.distribute.DistributedValues) for variable in storage):
        return workload
    classes = {type(layer).__name__: type(layer) for layer in keras_api.all_layers(workload.model)}
    with deferred.deferred_weights(), keras.saving.custom_object_scope(classes):
        clone = keras.models.clone_model(workload.model, recursive=True)
    stock.decline_cudnn(clone, stock.without_cudnn(workload.model))
    optimizer = keras_fit.copy_optimizer_settings(workload.optimizer)
    own_step = workload.own_step and (clone.layers[-1] if workload.wraps_call else clone)
    return dataclasses.replace(workload, model=clone, optimizer=optimizer, own_step=own_step)
