"""Lets a plan with other layers train the script's model.

Fewer bits: a stand-in takes the steps, on the model's own trainable weights. The model keeps its
float weights, and so saves and loads as before. Another architecture: the model takes it on.
"""

import dataclasses
import weakref

import keras
import tensorflow as tf

from shrink import card
from shrink.automatic.messages import warn
from shrink.errors import ShrinkError
from shrink.internals import deferred, keras_api, keras_fit, keras_hooks, tf_api
from shrink.ir.host_weights import on_host
from shrink.ir.strip import strip
from shrink.options import Options
from shrink.pass_api.registry import load_passes
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.model import compile_in_keras, drop_plan, plan_of
from shrink.runtime.optimizers import holding_optimizers

_NOT_OF_THE_GRAPH = ("build", "history", "name", "_inbound_nodes", "_outbound_nodes")
# By model: its weights that wait on the host, while a stand-in has them in fewer bits.
_parked = weakref.WeakKeyDictionary[keras.Model, list[keras.Variable]]()
# By the optimizer of the script: the one with 8-bit moments that takes its steps.
_in_eight_bits = weakref.WeakKeyDictionary[keras.Optimizer, keras.Optimizer]()


def needs_stand_in(model: keras.Model, result: keras.Model) -> bool:
    plan = plan_of(result)
    ours, theirs = (list(map(id, keras_api.all_layers(m)[1:])) for m in (result, model))
    return ours != theirs or bool(plan and (plan.compact_optimizer or plan.loss_scaling))


class StandIn:
    """`result` reports to the metrics of `model`, and follows its learning rate."""

    def __init__(self, model: keras.Model, result: keras.Model) -> None:
        self.model = result
        shared = {id(keras_api.storage_of(variable)) for variable in result.variables}
        self._own = [v for v in model.variables if id(keras_api.storage_of(v)) not in shared]
        if trained := [variable for variable in self._own if variable.trainable]:
            raise _another_model(f"it would not train the weight '{trained[0].path}'")
        vars(result).update(keras_hooks.compiled_state(model))
        unused = _link_optimizers(model, result)
        drop_plan(result)  # each traced step lends it one
        if card.holds_gpu() and model.distribute_strategy.num_replicas_in_sync == 1:
            _parked[model] = [*self._own, *unused]
            with on_host():
                for variable in _parked[model]:
                    deferred.remake(variable)
        self._values = self._read()

    def _read(self) -> list[tf.Tensor]:
        return [keras_api.storage_of(variable).value() for variable in self._own]

    @property
    def is_current(self) -> bool:
        """False once the script has given other values to a weight that was converted."""
        values = self._read()
        is_same = all(
            tf_api.buffer_of(old) == tf_api.buffer_of(new) or (old.numpy() == new.numpy()).all()
            for old, new in zip(self._values, values, strict=True)
            if old.dtype.is_floating
        )
        self._values = values if is_same else self._values
        return is_same


def _link_optimizers(model: keras.Model, result: keras.Model) -> list[keras.Variable]:
    """Gives the state of the model's optimizer that `result` has no use for."""
    plan, scaler = plan_of(result), keras.optimizers.LossScaleOptimizer
    given: keras.Optimizer = getattr(model, "optimizer", None)
    if plan and plan.compact_optimizer:
        ours, theirs = (getattr(o, "inner_optimizer", o) for o in (result.optimizer, given))
        if theirs.use_ema:
            raise _another_model("`fit` would not find the moving averages of an 8-bit optimizer")
        keras_hooks.share_progress(ours, theirs)
        ours = _in_eight_bits.setdefault(theirs, ours)
        if isinstance(result.optimizer, scaler):
            with model.distribute_strategy.scope():
                ours = keras_fit.copy_optimizer_settings(result.optimizer, ours)
        result.optimizer = ours
        return [variable for variable in theirs.variables if variable.ndim]
    leave_eight_bits(model)
    if isinstance(getattr(result, "optimizer", None), scaler) and not isinstance(given, scaler):
        with model.distribute_strategy.scope():
            result.optimizer = scaler(given)
    else:
        vars(result).update(holding_optimizers(model))
    return []


def _inner_optimizer(model: keras.Model) -> keras.Optimizer | None:
    optimizer = getattr(model, "optimizer", None)
    return getattr(optimizer, "inner_optimizer", optimizer)


def sparing_moments(model: keras.Model, options: Options) -> Options:
    """An 8-bit optimizer starts afresh, so it must not replace one that has float moments."""
    optimizer = _inner_optimizer(model)
    if options.allow == "exact" or optimizer is None or optimizer in _in_eight_bits:
        return options
    if not (optimizer.built and int(optimizer.iterations)):
        return options
    names = load_passes() if options.passes is None else options.passes
    return dataclasses.replace(options, passes=[n for n in names if n != "optimizer-state"])


def eight_bit_bytes(model: keras.Model) -> int:
    """Of the state that a new plan for `model` may take over."""
    optimizer = _inner_optimizer(model)
    ours = optimizer and _in_eight_bits.get(optimizer)
    return sum(map(variable_bytes, ours.variables)) if ours else 0


def leave_eight_bits(model: keras.Model) -> None:
    """Before the model's own optimizer takes a step."""
    optimizer = _inner_optimizer(model) if _in_eight_bits else None
    if optimizer is not None and _in_eight_bits.pop(optimizer, None) is not None:
        bring_back(model)
        warn(f"The optimizer of '{model.name}' starts its moments afresh: they were in 8 bits.")


def bring_back(model: keras.Model) -> None:
    """Before a new plan, which may train the weights that were parked."""
    for variable in _parked.pop(model, ()):
        deferred.remake(variable)


def take_architecture(model: keras.Model, result: keras.Model) -> None:
    """Give `model` the layers of `result`, as stock Keras layers, and compile it as it was."""
    stock = strip(result)
    if type(stock) is not type(model):
        raise _another_model("its class cannot hold the new layers")
    arguments = keras_fit.compile_arguments(model) | {"optimizer": model.optimizer}
    if model.optimizer.built:
        arguments["optimizer"] = keras_fit.copy_optimizer_settings(model.optimizer)
    with model.distribute_strategy.scope():
        compile_in_keras(stock, **arguments)
    state = vars(stock).items()
    vars(model).update(
        {k: v for k, v in state if k not in _NOT_OF_THE_GRAPH and not k.endswith("_function")}
    )


def _another_model(reason: str) -> ShrinkError:
    return ShrinkError(
        f"The plan that fits cannot be used on the script's own model, as {reason}. "
        "`shrink.rewrite` returns it as a new model."
    )
