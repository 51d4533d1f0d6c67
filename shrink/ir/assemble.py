"""Makes the compiled model that runs a workload by a schedule."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import deferred, inlining, keras_api, keras_fit
from shrink.internals.patching import Patch
from shrink.ir.workload import Workload
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.analysis.stock import is_stock
from shrink.runtime.model import compile_in_keras, copy_of, has_own_compile, with_plan
from shrink.runtime.optimizers import holding_optimizers, optimizers_of, untracked
from shrink.runtime.plan import Plan, Schedule
from shrink.runtime.signature import describe_inputs

optimizer_apply = Patch(keras.Optimizer, "apply")


def plan_for(workload: Workload, schedule: Schedule) -> Plan:
    is_called = workload.wraps_call and keras_api.functional(workload.subject) is None
    return Plan(
        schedule,
        tuple(node.name for node in Graph(workload.model).nodes)
        if schedule.counts_graph_nodes
        else (),
        workload.compact_optimizer,
        workload.loss_scaling,
        inputs=describe_inputs(workload.model.input) if is_called else None,
    )


def assemble(workload: Workload, schedule: Schedule | None = None) -> keras.Model:
    """The model shares the workload's layers. Its optimizers are new, and not built."""
    model = with_plan(workload.subject, plan_for(workload, schedule or Schedule()))
    _compile(model, workload)
    return model


def assemble_plainly(workload: Workload) -> keras.Model:
    """The same, but as Keras runs it: nothing of shrink's takes part in its steps."""
    model = copy_of(workload.subject)
    _compile(model, workload)
    return model


def _compile(model: keras.Model, workload: Workload) -> None:
    for name, value in _with_fresh_optimizers(model).items():
        setattr(model, name, value)
    if has_own_compile(model):  # it may take anything, so the model stays as it was compiled
        return
    arguments = dict(workload.compile_arguments)
    for name in ("metrics", "weighted_metrics"):
        arguments[name] = keras.tree.map_structure(_fresh_metric, arguments.get(name))
    optimizer = keras_fit.copy_optimizer_settings(workload.optimizer)
    if workload.loss_scaler is not None:
        optimizer = keras_fit.copy_optimizer_settings(workload.loss_scaler, optimizer)
    elif workload.loss_scaling:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    arguments |= {"jit_compile": workload.jit_compile, "auto_scale_loss": False}
    compile_in_keras(model, optimizer, **arguments)


@contextlib.contextmanager
def sparing_inner_optimizers(model: keras.Model) -> Iterator[None]:
    """The models inside `model` are shared, and a trial must neither build nor step theirs."""
    parts = keras_api.all_layers(model)[1:]
    saved = [(part, holding_optimizers(part)) for part in parts]
    try:
        for part in parts:
            vars(part).update(_with_fresh_optimizers(part))
        yield
    finally:
        for part, attributes in saved:
            vars(part).update(attributes)


@contextlib.contextmanager
def tracing_step(model: keras.Model) -> Iterator[Collection[keras.Optimizer]]:
    """For a trace of `train_step` that is never run. It builds no optimizer of the user's.

    Gives the optimizers that the trace used in the end, whose variables it does not keep alive.
    """
    with sparing_inner_optimizers(model):
        held = [o for part in keras_api.all_layers(model) for o in optimizers_of(part).values()]
        used = {id(o): o for each in held for o in (each, getattr(each, "inner_optimizer", each))}

        def apply(original: Any, optimizer: keras.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if id(optimizer) not in used and not optimizer.built:  # such as a global one
                with tf.init_scope():
                    used[id(optimizer)] = keras_fit.copy_optimizer_settings(optimizer)
            return original(used.get(id(optimizer), optimizer), *args, **kwargs)

        with deferred.deferred_weights(), inlining.inlining_functions(), optimizer_apply(apply):
            yield used.values()


def _with_fresh_optimizers(layer: keras.Layer) -> dict[str, Any]:
    known = {id(each): each for each in optimizers_of(layer).values()}
    fresh = {key: keras_fit.copy_optimizer_settings(each) for key, each in known.items()}
    held = untracked(holding_optimizers(layer))
    return dict(keras.tree.map_structure(lambda item: fresh.get(id(item), item), held))


def _fresh_metric(metric: Any) -> Any:
    """A strategy needs metrics made in its scope. Only a stock one's config is mostly whole."""
    if not isinstance(metric, keras.Metric) or not is_stock(metric):
        return metric  # sharing it is harmless: Keras resets metrics before each use
    function, settings = keras_fit.wrapped_function(metric)
    if type(metric) is keras.metrics.MeanMetricWrapper:
        return type(metric)(function, metric.name, metric.dtype, **settings)
    fresh = type(metric).from_config(metric.get_config())
    # Keras 3.13 leaves the axis of CosineSimilarity out of its config.
    return fresh if keras_fit.wrapped_function(fresh)[1] == settings else metric
