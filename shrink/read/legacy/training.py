"""Carries over what an old file says of its optimizer, loss and metrics."""

import inspect
from typing import Any

import keras
import numpy as np

from shrink.errors import first_line
from shrink.internals import keras_io
from shrink.read.files.opened import Reading
from shrink.read.keras3 import left_out
from shrink.read.legacy.config import Origin
from shrink.read.legacy.layers import accepted_arguments, derives_from
from shrink.read.legacy.weights import Sources, StoredArray

Config = dict[str, Any]

_RENAMED = {
    "kullback_leibler_divergence": "kl_divergence",
    "logcosh": "log_cosh",
    "cosine_proximity": "cosine_similarity",
    "cosine": "cosine_similarity",
    "huber_loss": "huber",
}
# Keras 3's name for each kind of slot, in the order in which Keras 2 stored them.
_SLOTS = {
    "Adam": ("momentum", "velocity", "velocity_hat"),
    "AdamW": ("momentum", "velocity", "velocity_hat"),
    "Nadam": ("momentum", "velocity"),
    "Adamax": ("momentum", "norm"),
    "RMSprop": ("velocity", "momentum", "average_gradient"),
    "SGD": ("momentum",),
    "Lion": ("momentum",),
    "Adagrad": ("accumulator",),
    "Adadelta": ("accumulated_grad", "accumulated_delta_var"),
    "Ftrl": ("accumulator", "linear"),
}
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError)
STATE_DROPPED = "The optimizer's saved state was dropped, so it starts afresh."


def compile_model(
    model: keras.Model, training: Config, names: list[str], origin: Origin, reading: Reading
) -> None:
    """`names` are the outputs' names in the file. What cannot be read becomes a note."""
    try:
        optimizer = _optimizer(training.get("optimizer_config"), origin, reading)
        losses = _for_outputs(training.get("loss"), model, names)
        loss = _map(losses, lambda one: _loss_or_metric(one, "loss", reading))
        if any(one is None for one in keras.tree.flatten(loss)) and _lost_any(losses, loss):
            loss = None
        weights = _for_outputs(training.get("loss_weights"), model, names) if loss else None
        metrics = {
            key: _metrics(training.get(key), model, names, reading)
            for key in ("metrics", "weighted_metrics")
        }
        model.compile(optimizer, loss, loss_weights=weights, **metrics)
    except _UNREADABLE as error:
        reading.note(f"The saved optimizer and loss were left out: {first_line(error)}")


def _is_one(value: Any) -> bool:
    return not isinstance(value, list | tuple | dict) or "class_name" in value


def _map(value: Any, function: Any) -> Any:
    if _is_one(value):
        return None if value is None else function(value)
    if isinstance(value, dict):
        return {key: _map(item, function) for key, item in value.items()}
    return [_map(item, function) for item in value]


def _lost_any(stored: Any, loaded: Any) -> bool:
    present = keras.tree.flatten(_map(stored, lambda _: True))
    return sum(map(bool, present)) > sum(one is not None for one in keras.tree.flatten(loaded))


def _for_outputs(value: Any, model: keras.Model, names: list[str]) -> Any:
    """A dict keyed by the stored names of output layers, which may have changed, as a list."""
    if isinstance(value, dict) and not _is_one(value) and value.keys() <= set(names):
        value = [value.get(name) for name in names]
    if isinstance(value, list | tuple) and isinstance(getattr(model, "output", None), dict):
        return dict(zip(sorted(model.output), value, strict=True))
    return value[0] if isinstance(value, list | tuple) and len(value) == len(names) == 1 else value


def _metrics(stored: Any, model: keras.Model, names: list[str], reading: Reading) -> Any:
    def load(group: Any) -> list[Any]:
        found = keras.tree.flatten(_map(group, lambda m: _loss_or_metric(m, "metric", reading)))
        for metric in found:
            if isinstance(metric, keras.Metric) and len(names) > 1:  # `compile` prefixes them again
                prefixes = (f"{name}_" for name in names if metric.name.startswith(f"{name}_"))
                metric.name = metric.name.removeprefix(max(prefixes, key=len, default=""))
        return [metric for metric in found if metric is not None]

    if not stored:
        return None
    if len(names) <= 1:
        return load(stored) or None
    if _is_one(stored) or (isinstance(stored, list) and all(map(_is_one, stored))):
        stored = [stored] * len(names)  # Keras 2 applied a flat list to every output
    groups = _for_outputs(stored, model, names)
    if isinstance(groups, dict):
        return {key: load(group) for key, group in groups.items()}
    return [load(group) for group in groups]


def _loss_or_metric(stored: Any, kind: str, reading: Reading) -> Any:
    family = keras.losses if kind == "loss" else keras.metrics
    name, config = stored, None
    if not isinstance(stored, str):
        name, config = stored["class_name"], stored["config"]
    if config is not None and name in ("MeanMetricWrapper", "LossFunctionWrapper"):
        is_accuracy = str(config.get("name")).split("_")[-1] in ("accuracy", "acc")
        is_accuracy = is_accuracy and config["name"] != config["fn"] and "top_k" not in config["fn"]
        name, config = "accuracy" if is_accuracy else config["fn"], None
    try:
        found = reading.custom(name)
        if config is None and found is not None:
            return found() if inspect.isclass(found) else found
        if config is None:
            name = _RENAMED.get(name, name)
            if name not in ("accuracy", "acc", "crossentropy", "ce"):
                family.get(name)
            return name
        config = {key: value for key, value in config.items() if key != "fn"}
        if config.get("reduction") == "auto":
            config["reduction"] = "sum_over_batch_size"
        if found is None:
            found = getattr(family, name)
            accepted = inspect.signature(found).parameters
            config = {key: config[key] for key in config.keys() & accepted}
        return found.from_config(config)
    except _UNREADABLE:
        reading.note(left_out(kind, name))
        return None


def _optimizer(stored: Any, origin: Origin, reading: Reading) -> keras.Optimizer:
    if not isinstance(stored, dict):
        return keras.optimizers.get(stored or "adam")
    name, config = stored["class_name"], dict(stored["config"])
    short = name.split(">")[-1]
    if short.startswith("LossScaleOptimizer"):
        inner = _optimizer(config.get("inner_optimizer") or config["optimizer"], origin, reading)
        return keras.optimizers.LossScaleOptimizer(inner)
    cls: Any = reading.custom(name) or getattr(keras.optimizers, short, None)
    if not derives_from(cls, keras.Optimizer):
        reading.note(left_out("optimizer", name))
        return keras.optimizers.Adam()
    rate = config.pop("lr", config.pop("learning_rate", None))
    if isinstance(rate, dict):
        schedule = reading.custom(rate["class_name"])
        schedule = schedule or getattr(keras.optimizers.schedules, rate["class_name"], None)
        if schedule is None:
            reading.note(left_out("learning-rate schedule", rate["class_name"]))
        rate = schedule and schedule.from_config(
            {key: value for key, value in rate["config"].items() if value is not None}
        )
    decay = config.pop("decay", 0)
    if decay and short != "Nadam" and isinstance(rate, float):  # rate / (1 + decay * step)
        rate = keras.optimizers.schedules.InverseTimeDecay(rate, 1, decay)
    if not origin.is_tf_keras:
        config["global_clipnorm"] = config.pop("clipnorm", None)  # what that name meant then
        if short == "Adagrad":
            config["initial_accumulator_value"] = 0.0
    if short in ("RMSprop", "Adagrad") and "use_ema" not in config and not config.get("momentum"):
        reading.note(f"{short} now adds its epsilon inside the square root, and not after it.")
    if short == "Nadam" and "use_ema" not in config:
        config.pop("schedule_decay", None)
        reading.note("Nadam now warms its momentum up faster than it did.")
    config = {key: value for key, value in config.items() if value is not None}
    accepted = accepted_arguments(cls) - {"name"}
    for key in config.keys() - accepted - {"name", "jit_compile", "is_legacy_optimizer"}:
        if config[key]:
            reading.note(f"The optimizer's {key}={config[key]!r} is unsupported and was left out.")
    config = {key: config[key] for key in config.keys() & accepted}
    return cls(**config) if rate is None else cls(**config, learning_rate=rate)


def restore_state(
    model: keras.Model,
    stored: list[StoredArray],
    weights: list[keras.Variable],
    sources: Sources,
    layout: str,
) -> bool:
    """Assign the optimizer's state, if every array finds its place.

    `weights` are the trainable ones in the file's order. `layout` is "keras3", "by weight" (the
    optimizers of Keras 2.11 and later) or "by kind" (those before).
    """
    optimizer = model.optimizer
    kinds = _SLOTS.get(type(optimizer).__name__)
    if kinds is None and layout != "keras3":
        return False
    optimizer.build(model.trainable_variables)
    if layout == "keras3":
        return _assign_all(optimizer.variables, stored, exact=True)
    slots = {
        kind: dict(zip(map(id, model.trainable_variables), found, strict=True))
        for kind in kinds or ()
        if (found := [v for v in optimizer.variables if v.name.endswith(f"_{kind}")])
    }
    counters = [optimizer.iterations]
    if isinstance(optimizer, keras.optimizers.Nadam):
        counters.append(keras_io.momentum_product(optimizer))
        if layout == "by weight" and not stored[0].shape:  # it was not stored
            steps = np.arange(1, min(int(stored[0].read()), 10_000) + 1)
            counters.pop().assign(np.prod(optimizer.beta_1 * (1 - 0.5 * 0.96**steps)))
    is_paired = layout == "by weight" and not isinstance(optimizer, keras.optimizers.RMSprop)
    paired = 2 if is_paired else 0
    columns = list(slots.values())
    # Early Keras 2 sorted the weights by name, and some of its optimizers stored no step count.
    for order in (weights, sorted(weights, key=lambda weight: sources[id(weight)].name)):
        targets = [column[id(weight)] for weight in order for column in columns[:paired]]
        targets += [column[id(weight)] for column in columns[paired:] for weight in order]
        if any(_assign_all([*counters[:n], *targets], stored) for n in (2, 1, 0) if targets or n):
            return True
    return False


def _assign_all(targets: list[Any], stored: list[StoredArray], exact: bool = False) -> bool:
    # What Keras 2 stored beyond the targets are slots that its settings left unused.
    shapes = [array.shape for array in (stored if exact else stored[: len(targets)])]
    if shapes != [tuple(target.shape) for target in targets]:
        return False
    for target, array in zip(targets, stored, strict=False):
        target.assign(np.asarray(array.read()).astype(target.dtype, copy=False))
    return True
