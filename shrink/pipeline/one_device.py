"""Planning is for one device, also where the user trains on several."""

import contextlib
import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

import keras
import tensorflow as tf

from shrink.internals import deferred, keras_api, keras_fit, tf_building
from shrink.ir.carry import is_sealed
from shrink.ir.workload import Workload
from shrink.read.frontend import strategy_of
from shrink.runtime import records
from shrink.runtime.analysis import stock
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.analysis.sharing import sharing_proofs
from shrink.runtime.capture.attributes import likeness

A = ParamSpec("A")
T = TypeVar("T")


def on_one_device(function: Callable[A, T], *args: A.args, **kwargs: A.kwargs) -> T:
    """Run a part of planning, outside any strategy's scope. Scopes belong to a thread."""

    def planning() -> T:
        with tf_building.reusing_recipes(), sharing_proofs(likeness):
            return function(*args, **kwargs)

    if not tf.distribute.has_strategy():
        return planning()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(planning).result()


def in_its_strategy(model: keras.Model) -> contextlib.AbstractContextManager[object]:
    """The scope in which new weights and optimizers for `model` must be made."""
    strategy = strategy_of(model)
    return (
        contextlib.nullcontext() if strategy is tf.distribute.get_strategy() else strategy.scope()
    )


def undistributed(workload: Workload) -> Workload:
    """For planning: the workload, or its clone without weights if those are on several devices."""
    storage = map(keras_api.storage_of, workload.model.variables)
    if not any(isinstance(variable, tf.distribute.DistributedValues) for variable in storage):
        return workload
    classes = {type(layer).__name__: type(layer) for layer in keras_api.all_layers(workload.model)}
    with deferred.deferred_weights(), keras.saving.custom_object_scope(classes):
        clone = _clone_of(workload.model)
    stock.decline_cudnn(clone, stock.without_cudnn(workload.model))
    optimizer = keras_fit.copy_optimizer_settings(workload.optimizer)
    own_step = workload.own_step and (clone.layers[-1] if workload.wraps_call else clone)
    return dataclasses.replace(workload, model=clone, optimizer=optimizer, own_step=own_step)


def _clone_of(model: keras.Model) -> keras.Model:
    replacements = records.records_of(model)
    with records.as_built(model):
        if is_sealed(model):  # `clone_model` would drop its class and its attributes
            with contextlib.suppress(Exception):  # the user's class may have no config
                clone = records.restore(type(model).from_config(model.get_config()), replacements)
                for ours, theirs in zip(_named_parts(clone), _named_parts(model), strict=True):
                    ours.name = theirs.name  # a plan finds them by these
                return clone
        return records.restore(keras.models.clone_model(model, recursive=True), replacements)


def _named_parts(model: keras.Model) -> list[keras.Operation]:
    return [*keras_api.all_layers(model), *(node.operation for node in Graph(model).nodes)]
