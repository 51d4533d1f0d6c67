"""Keras's private APIs behind `compile`, `fit` and the optimizers."""

import contextlib
import copy
import inspect
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from keras.src.losses.loss import unscale_loss_for_distribution
from keras.src.trainers import data_adapters

if TYPE_CHECKING:
    from keras import Model as _Base
else:
    _Base = object

_SLOT_LISTS = {
    keras.optimizers.SGD: {"momentum": "momentums"},
    keras.optimizers.Adam: {
        "momentum": "_momentums",
        "velocity": "_velocities",
        "velocity_hat": "_velocity_hats",
    },
    keras.optimizers.RMSprop: {
        "velocity": "_velocities",
        "momentum": "_momentums",
        "average_gradient": "_average_gradients",
    },
}


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What `compile` was given. Empty for a model that is not compiled."""
    config = getattr(model, "_compile_config", None)
    return dict(config.config) if config else {}


def forget_compile(model: keras.Model) -> None:
    """Undo `compile`, which by itself keeps an earlier call's loss and metrics."""
    for name in ("optimizer", "_compile_config", "_compiled_trainable_state", "history"):
        vars(model).pop(name, None)
    empty = ("loss", "_compile_loss", "_compile_metrics", "_loss_tracker", "_jit_compile")
    vars(model).update(dict.fromkeys(empty), compiled=False)


@contextlib.contextmanager
def sparing_loss_and_metrics(model: keras.Model) -> Iterator[None]:
    """Keep a trial batch from building the loss and metrics, which fixes what "accuracy" means."""
    loss, metrics = model._compile_loss, model._compile_metrics
    try:
        if loss is not None and not loss.built:
            given = (loss._user_loss, loss._user_loss_weights)
            vars(model)["_compile_loss"] = type(loss)(*given, output_names=loss.output_names)
        if metrics is not None and not metrics.built:
            given = (metrics._user_metrics, metrics._user_weighted_metrics)
            fresh = type(metrics)(*given, output_names=metrics.output_names)
            vars(model)["_compile_metrics"] = fresh
        yield
    finally:
        vars(model).update(_compile_loss=loss, _compile_metrics=metrics)


def compiled_loss(model: keras.Model) -> Any:
    """The callable that applies `compile`'s losses and loss weights, or None."""
    return model._compile_loss


def resolved_losses(model: keras.Model) -> list[keras.losses.Loss]:
    """One Loss for each output that has one, once the compiled loss has been called."""
    return [entry.loss for entry in model._compile_loss._flat_losses]


def compiled_metrics(model: keras.Model) -> Any:
    """The Metric that holds `compile`'s metrics, or None."""
    return model._compile_metrics


def auxiliary_term(model: keras.Model, loss: tf.Tensor) -> tf.Tensor:
    """What an auxiliary loss adds to this replica's loss."""
    return tf.cast(model._aggregate_additional_loss(loss), keras.config.floatx())


def track_loss(model: keras.Model, loss: tf.Tensor, rows: Any) -> None:
    model._loss_tracker.update_state(unscale_loss_for_distribution(loss), sample_weight=rows)


def wrapped_function(wrapper: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside a stock loss or metric, if there is one, and its keywords."""
    function = getattr(wrapper, "fn", None) or getattr(wrapper, "_fn", None)
    return function, dict(getattr(wrapper, "_fn_kwargs", {}))


def copy_optimizer_settings(optimizer: keras.Optimizer, inner: Any = None) -> keras.Optimizer:
    """An unbuilt clone, with what `get_config` leaves out or cannot bring back.

    The clone of a LossScaleOptimizer wraps `inner`, if that is given.
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = inner or copy_optimizer_settings(optimizer.inner_optimizer)
        clone = type(optimizer)(inner, name=optimizer.name)
    else:
        rate, shim = optimizer._learning_rate, object.__new__(type(optimizer))
        # A schedule need not have a config, so the clone is given the same object.
        vars(shim).update(vars(optimizer), _learning_rate=1.0 if callable(rate) else rate)
        clone = type(optimizer).from_config(shim.get_config())
        if callable(rate):
            clone = type(optimizer)(**{**clone.get_config(), "learning_rate": rate})
        copy_decay_exclusions(optimizer, clone)
    vars(clone).update(plain_settings(optimizer) | _own_settings(optimizer))
    return clone


def _own_settings(optimizer: keras.Optimizer) -> dict[str, Any]:
    """A subclass's stored arguments and, if it is unbuilt, its public attributes, of any type."""
    classes = [cls for cls in type(optimizer).__mro__ if issubclass(cls, keras.Optimizer)]
    classes = [cls for cls in classes if not cls.__module__.startswith("keras.")]
    arguments = {name for cls in classes for name in inspect.signature(cls).parameters}
    if not classes:
        return {}
    state = (keras.Variable, tf.Variable, keras.Optimizer)
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name.lstrip("_") in arguments or not (optimizer.built or name.startswith("_"))
        if not isinstance(value, dict | list | set) or value  # an empty one is filled by `build`
        if not any(isinstance(item, state) for item in keras.tree.flatten(value))
    }


def plain_settings(optimizer: keras.Optimizer) -> dict[str, Any]:
    """The optimizer's numbers, strings and functions, whether or not its config has them."""
    plain = (int, float, str, types.FunctionType)
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, plain) and name != "built" and not name.startswith("_self_")
    }


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """The place of `variable`, or of one replica of it, among those the optimizer is built for."""
    optimizer._check_variables_are_known([variable])
    return int(optimizer._get_variable_index(variable))


def stock_slot(optimizer: keras.Optimizer, variable: Any, name: str) -> keras.Variable:
    """The state called `name` that one of Keras's own optimizers keeps for `variable`."""
    lists = next(lists for kind, lists in _SLOT_LISTS.items() if isinstance(optimizer, kind))
    return getattr(optimizer, lists[name])[variable_index(optimizer, variable)]


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Whether weight decay applies to `variable`."""
    return optimizer.weight_decay is not None and bool(optimizer._use_weight_decay(variable.value))


def copy_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """Repeat `exclude_from_weight_decay`, which an optimizer's config leaves out."""
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(source, name):
            setattr(target, name, copy.copy(getattr(source, name)))


def learning_rate_setting(optimizer: keras.Optimizer) -> Any:
    """The number, schedule or function, where `learning_rate` gives only the present value."""
    rate = optimizer._learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else rate


def optimizer_strategy(optimizer: keras.Optimizer) -> tf.distribute.Strategy:
    """The strategy in whose scope the optimizer was made."""
    return optimizer._distribution_strategy


def has_several_workers(strategy: tf.distribute.Strategy) -> bool:
    return bool(trainer._collective_all_reduce_multi_worker(strategy))


@contextlib.contextmanager
def keras_batches(x: Any, batch_size: int) -> Iterator[tuple[Iterator[Any], int | None]]:
    """One pass over anything that Keras's `predict` takes, and its number of batches."""
    adapter = data_adapters.get_data_adapter(x, batch_size=batch_size)
    dataset = adapter.get_tf_dataset()
    adapter.on_epoch_begin()
    try:
        yield iter(dataset), adapter.num_batches
    finally:
        adapter.on_epoch_end()


def concatenate_like_keras(tensors: list[Any]) -> Any:
    """Join batches of results that are ragged, sparse, scalar or of differing shapes."""
    return trainer.potentially_ragged_concat(tensors)


class ReplicaRepairs(_Base):
    """A model mixin. Keras's `fit` fails on several workers, and on an unevenly shared batch."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras averages the replicas' batches, only to learn their shapes.
        if iterator is not None and self._distribute_strategy is not None:
            _, _, batches = next(iter(iterator))
            data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(data_batch=data_batch)

    def _make_function(self, step_function: Callable[[Any], Any]) -> Any:
        if not has_several_workers(self.distribute_strategy):
            return super()._make_function(step_function)

        def step_with_stacked_logs(data: Any) -> Any:
            # Keras averages the workers' logs along a first axis.
            return keras.tree.map_structure(lambda log: tf.expand_dims(log, 0), step_function(data))

        return super()._make_function(step_with_stacked_logs)
