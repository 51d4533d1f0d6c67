"""Holds a pass to its contract, as far as validation could not."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from shrink.internals import keras_api
from shrink.internals.patching import Patch
from shrink.ir.workload import Workload
from shrink.pass_api import Rewrite
from shrink.pass_api.passes import Pass, PassError, running
from shrink.runtime.analysis.stock import is_stock

# The rest says how the user will train, and the plan must be for that.
_MAY_CHANGE = ("model", "optimizer", "loss_scaling", "compact_optimizer")
_SETTINGS = (int, float, str, types.FunctionType)
_assign = Patch(keras.Variable, "assign")


@contextlib.contextmanager
def leaving_alone(name: str, model: keras.Model) -> Iterator[None]:
    """Run a pass's code, which must not change `model`. What it did change is put back.

    Validation would see no difference, since the original shares the changed layers.
    """
    theirs = {id(keras_api.storage_of(variable)) for variable in model.variables}

    def assign(original: Callable[..., object], variable: keras.Variable, value: object) -> object:
        is_real = not (keras_api.stateless_scope() or tf.inside_function())
        if is_real and id(keras_api.storage_of(variable)) in theirs:
            raise PassError(name, f"assigned to '{variable.path}', which the given model uses.")
        return original(variable, value)

    settings = list(_settings(model))
    changed = []
    try:
        with running(name), _assign(assign):
            yield
    finally:
        for owner, key, value in settings:
            if _differs(value, getattr(owner, key, None)):
                changed.append(f"the {key} of '{owner.name}'")
                setattr(owner, key, value)
    if changed:
        raise PassError(name, f"changed {changed[0]}, which the given model uses.")


def _settings(model: keras.Model) -> Iterator[tuple[keras.Layer | keras.Variable, str, object]]:
    """The attributes that are watched, each as its owner, its name and its value."""
    layers = keras_api.all_layers(model)
    for layer in filter(is_stock, layers):  # any other may set attributes when it is called
        # A model fills in what it has left at None when it predicts or evaluates.
        watched = _SETTINGS if isinstance(layer, keras.Model) else (*_SETTINGS, types.NoneType)
        for key, value in vars(layer).items():
            if isinstance(value, watched) and not key.startswith("_"):
                yield layer, key, value
    for each in (*layers, *model.weights):
        yield each, "trainable", each.trainable


def _differs(before: object, now: object) -> bool:
    if before is None:  # a layer may fill in its own state, such as a tensor
        return isinstance(now, _SETTINGS)
    return now is not before and now != before  # NaN is unequal to itself


def check_result(rewrite: Rewrite, given: Workload, result: Workload) -> None:
    name = rewrite.name
    check_type(name, "apply", result, Workload)
    check_type(name, "apply", result.model, keras.Model)
    follows = given.own_step is not None and result.own_step in (result.model, *result.model.layers)
    may_change = (*_MAY_CHANGE, "own_step") if follows else _MAY_CHANGE
    for field in (field.name for field in dataclasses.fields(Workload)):
        if field not in may_change and getattr(result, field) is not getattr(given, field):
            raise PassError(name, f"changed the workload's {field}.")
    with running(name):
        old, new = _signature(given.model), _signature(result.model)
    if old != new:
        raise PassError(name, f"changed the model's inputs or outputs from {old} to {new}.")
    same_weights = set(map(id, given.model.weights)) == set(map(id, result.model.weights))
    if rewrite.tier == "exact" and not same_weights:
        raise PassError(name, "is exact, so it must keep the model's weights, and add none.")


def check_rewrite(each: Pass, method: str, rewrite: Rewrite, tier: str | None = None) -> Rewrite:
    """`tier` is one that it may have besides the pass's own."""
    check_type(each.name, method, rewrite, Rewrite)
    if rewrite.name != each.name or rewrite.tier not in (each.tier, tier):
        raise PassError(each.name, f"gave a rewrite with another name or tier: {rewrite}.")
    return rewrite


def check_type(name: str, method: str, result: object, *expected: type) -> None:
    if not isinstance(result, expected):
        wanted, found = " or ".join(kind.__name__ for kind in expected), type(result).__name__
        raise PassError(name, f"must give {wanted} in `{method}`, but gave {found}.")


def _signature(model: keras.Model) -> list[tuple[str, tuple[int | None, ...]]]:
    return [(tensor.dtype, tuple(tensor.shape)) for tensor in (*model.inputs, *model.outputs)]
