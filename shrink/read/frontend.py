"""Turns what the user gave into a workload, and says what had to be assumed."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink import card
from shrink.errors import InputError, first_line
from shrink.internals import deferred, keras_api, keras_fit
from shrink.ir import carry, targets, wrap
from shrink.ir.data import Data
from shrink.ir.shapes import output_shapes
from shrink.ir.workload import Shape, Workload
from shrink.options import Options
from shrink.read.data.matching import as_fit_gives, read_data
from shrink.read.data.preprocessing import load_for, preprocessed_sample
from shrink.read.files.opened import Opened
from shrink.read.files.user_code import split_function
from shrink.read.model import open_model
from shrink.read.shapes import input_shapes, with_input_shapes
from shrink.read.untrained import looks_untrained
from shrink.runtime.memory import donation
from shrink.runtime.model import (
    has_own_compile,
    has_own_step,
    overrides,
    plan_of,
    planned_inputs,
    without_plan,
)
from shrink.runtime.optimizers import optimizers_of

_USUAL_BATCH_SIZE = 32
_KEPT_ARGUMENTS = ("loss", "loss_weights", "metrics", "weighted_metrics")


@dataclass(frozen=True)
class Job:
    """One call's model, data and options, read and checked. The planner gets only `workload`."""

    opened: Opened
    workload: Workload
    batch_size: int  # over all replicas
    validation_data: Data | None
    notes: list[str]
    alerts: list[str]
    # The user's own object, where it is compiled as the workload is, and no option overrules it.
    original: keras.Model | None
    keeps_optimizer: bool
    is_untrained: bool = False


def read_job(
    source: Any, options: Options, gpu: card.Card | None = None, *, values: bool = True
) -> Job:
    """`source` is a model or a path. Without `values`, a file's weights are left unread."""
    if isinstance(source, keras.Model):
        donation.check_weights(source, refuse=values)
    opened = open_model(
        source,
        weights=options.weights,
        custom_objects=options.custom_objects,
        trust_code=options.trust_code,
        task=options.task,
        values=values,
        on_host=values and options.mode == "train" and _plans_for_own_card(options),
    )
    given, plain, notes = opened.model, without_plan(opened.model), list(opened.notes)
    compiled = keras_fit.compile_arguments(given)
    own_step = plain if has_own_step(plain) else None
    loss = compiled.get("loss") if options.loss is None else options.loss
    _named(keras.losses, options.loss, "loss")  # the model keeps it as it was given
    sources = [load_for(plain, source) for source in (options.data, options.validation_data)]
    first = next((source for source in sources if source is not None), None)
    model, wraps_call = plain, False
    if not keras_api.is_stock_graph(plain):
        inputs = _inputs_for(plain, planned_inputs(given), options, first)
        model, wraps_call = _graph_to_plan(plain, inputs)
    if own_step is not None and type(model) is type(plain):
        own_step = model  # a Sequential that now has its Input
    training = options.mode == "train"
    if loss is None and own_step is None and not _has_only_auxiliary_losses(given, compiled):
        loss = targets.suitable_loss(model)
        if training:
            notes.append(f"The model has no loss, so {loss} is assumed. Set it with loss.")
    step_data = as_fit_gives(first) if own_step is not None and first is not None else None
    data, held_out = (_matched(source, model, loss, step_data, training) for source in sources)
    notes += dict.fromkeys(note for found in (data, held_out) if found for note in found.notes)
    example = data or held_out or _preprocessors_example(plain, options)
    shapes = input_shapes(model, options.input_shape, example)
    batch_size = _batch_size(model, options, sources[0], notes)
    replicas = options.replicas or strategy_of(given).num_replicas_in_sync
    assumed = notes if training and not own_step else []
    optimizer, scaler, scaled = _optimizer(given, options, assumed)
    arguments = {key: compiled[key] for key in _KEPT_ARGUMENTS if key in compiled} | {"loss": loss}
    device = card.resolve_device(options.device)
    workload = Workload(
        model=_resized(model, shapes),
        optimizer=optimizer,
        compile_arguments=arguments | {"steps_per_execution": given.steps_per_execution},
        batch_size=math.ceil(batch_size / replicas),
        input_shapes=shapes,
        device=device,
        fresh_weights=options.fresh_weights,
        own_loop=options.own_loop,
        data=data,
        loss_scaling=scaled,
        loss_scaler=scaler,
        replicas=replicas,
        own_step=own_step,
        jit_compile=_jit_compile(given, options, is_live=given is source or _is_builder(source)),
        wraps_call=wraps_call,
        step_data=step_data,
        card=gpu if device == "gpu" else None,
    )
    if training and step_data is None:
        workload = _with_targets(workload, example)
    alerts = []
    if given.run_eagerly and not has_own_compile(given):
        alerts.append("run_eagerly is turned off: an eager step takes more memory than planned.")
    as_compiled = own_step is not None or (given.compiled and loss is compiled.get("loss"))
    original = given if as_compiled and workload.subject is given else None
    keeps_optimizer, is_untrained = options.optimizer is None, opened.is_untrained
    if is_untrained is None:
        is_untrained = values and looks_untrained(plain)
    return Job(
        opened,
        workload,
        batch_size,
        held_out,
        notes,
        alerts,
        original,
        keeps_optimizer,
        is_untrained,
    )


def _plans_for_own_card(options: Options) -> bool:
    return card.holds_gpu() and options.device != "cpu" and not tf.distribute.has_strategy()


def strategy_of(model: keras.Model) -> tf.distribute.Strategy:
    return (
        tf.distribute.get_strategy() if tf.distribute.has_strategy() else model.distribute_strategy
    )


def _named(module: Any, name: Any, what: str) -> Any:
    try:
        return module.get(name) if isinstance(name, str) else name
    except ValueError as error:
        raise InputError(f"Keras has no {what} named {name!r}. Check its spelling.") from error


def _has_only_auxiliary_losses(model: keras.Model, compiled: dict[str, Any]) -> bool:
    """A model compiled without a loss trains on what its custom layers pass to `add_loss`."""
    layers = keras_api.all_layers(model)[1:]
    custom = any(not type(layer).__module__.startswith("keras.") for layer in layers)
    return bool(compiled) and (custom or not keras_api.is_stock_graph(model))


def _preprocessors_example(model: keras.Model, options: Options) -> Data | None:
    """Without data, a task's preprocessor tells the shapes that `fit` will see."""
    example = preprocessed_sample(model)
    if example is None or options.input_shape is None:
        return example
    if (shapes := input_shapes(model, options.input_shape, None)) == example.shapes:
        return example
    if options.mode == "infer":  # the ONNX file has no preprocessor
        return None
    raise InputError(
        f"The input shapes are {list(shapes)}, but the task's preprocessor gives "
        f"{list(example.shapes)}. Leave out --input-shape, and set its sequence_length or "
        "image_size instead."
    )


def _matched(
    source: Any, model: keras.Model, loss: Any, step_data: Any, training: bool
) -> Data | None:
    """The data as the model takes it. A step of the user's own may take anything else."""
    if source is None or step_data is None:
        return source and read_data(source, model, loss=loss)
    if training and loss is not None:  # the quality gate needs the targets
        with contextlib.suppress(InputError):
            return read_data(source, model, loss=loss)
    try:
        return read_data(_inputs_in(as_fit_gives(source), "array"), model, targets=False)
    except InputError:
        return None


def _inputs_in(step_data: Any, field: str) -> Any:
    x = step_data[0] if isinstance(step_data, tuple) else step_data
    return (keras.tree.map_structure(lambda column: column and getattr(column, field), x),)


def _resized(model: keras.Model, shapes: Sequence[Shape]) -> keras.Model:
    resized = with_input_shapes(model, shapes)
    if resized is not model:
        if reason := carry.why_not_rebuilt(model):
            raise InputError(
                f"The model cannot be rebuilt for inputs of shape {list(shapes)}: {reason}. "
                "Build it for that size."
            )
        carry.carry_over(model, resized)
    return resized


def _graph_to_plan(model: keras.Model, inputs: Any) -> tuple[keras.Model, bool]:
    """A graph for a model that has none, and whether the model is its one layer."""
    is_sequential = type(model).call is keras.Sequential.call
    as_layer = not (is_sequential and isinstance(inputs, keras.KerasTensor))
    try:
        if overrides(model, "call"):
            with deferred.deferred_weights():
                return wrap.with_graph(model, inputs, as_layer=as_layer), as_layer
    except InputError:
        if not overrides(model, "train_step"):  # which may prepare its batches first
            raise
    if not has_own_step(model):
        raise InputError("The model has neither a `call` nor a `train_step`. Give it one.")
    return keras.Model(inputs, keras.tree.map_structure(keras.ops.copy, inputs)), False


def _inputs_for(model: keras.Model, planned: Any, options: Options, source: Any) -> Any:
    """Symbolic inputs, in the structure and the types of the data or else of an earlier call."""
    step_data = None if source is None else as_fit_gives(source)
    data = None if step_data is None else read_data(_inputs_in(step_data, "array"), keras.Model())
    given, dtypes, rows = options.input_shape, wrap.recorded_dtypes(model, planned), None
    if keras_api.functional(model) is None and step_data is not None:
        (dtypes,) = _inputs_in(step_data, "dtype")
    elif keras_api.functional(model) is None and planned is not None:
        given = given or [tensor.shape[1:] for tensor in keras.tree.flatten(planned)]
    if any(getattr(layer, "stateful", False) for layer in keras_api.all_layers(model)):
        built = keras_api.built_shape(model)
        rows = options.batch_size or (built and keras.tree.flatten(built)[0])
    inputs = wrap.symbolic_inputs(dtypes, input_shapes(model, given, data), batch_size=rows)
    return keras.tree.lists_to_tuples(inputs)


def _batch_size(model: keras.Model, options: Options, source: Any, notes: list[str]) -> int:
    fixed = model.inputs[0].shape[0]
    if fixed and options.batch_size not in (None, fixed):
        raise InputError(f"The model only takes batches of {fixed}, not of {options.batch_size}.")
    size = options.batch_size or fixed or (source.batch_size if source else None)
    if size is None:
        size = _USUAL_BATCH_SIZE if options.mode == "train" else 1
        notes.append(f"No batch size was given, so {size} is assumed. Set it with batch_size.")
    return int(size)


def _optimizer(model: keras.Model, options: Options, notes: list[str]) -> tuple[Any, Any, bool]:
    """The optimizer, the user's loss scaling around it, and whether shrink must add its own."""
    optimizer = getattr(model, "optimizer", None)
    mixed = any(layer.compute_dtype == "float16" for layer in keras_api.all_layers(model))
    if options.optimizer is not None:
        optimizer = _named(keras.optimizers, options.optimizer, "optimizer")
    elif optimizer is None:
        optimizer = keras.optimizers.Adam()
        notes.append("The model has no optimizer, so Adam is assumed. Set it with optimizer.")
    else:  # whoever compiled the model chose whether to scale the loss
        mixed = bool((plan := plan_of(model)) and plan.loss_scaling)
    for each in (optimizer, *optimizers_of(model).values()):
        try:
            keras_fit.copy_optimizer_settings(each)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InputError(
                f"The optimizer {type(each).__name__} cannot be copied: {first_line(error)} "
                "Have its get_config return its constructor's arguments."
            ) from error
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return optimizer.inner_optimizer, optimizer, mixed
    return optimizer, None, mixed


def _is_builder(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and split_function(source)[0].suffix == ".py"


def _jit_compile(model: keras.Model, options: Options, *, is_live: bool) -> bool | str:
    if options.jit_compile is not None:
        return options.jit_compile
    if plan_of(model):
        return model.get_compile_config().get("jit_compile", "auto")  # type: ignore[no-any-return]
    # Keras resolves "auto" when it compiles, so False is the user's choice only with a GPU.
    found = model.jit_compile if model.compiled else "auto"
    if found is False and is_live and card.has_gpu():
        return False
    if found is True and is_live:
        return True
    return False if _has_one_replica(model) else "auto"


def _has_one_replica(model: keras.Model) -> bool:
    """Whether the model is under a strategy of one replica, where Keras turns XLA off too."""
    is_distributed = tf.distribute.has_strategy() or (
        model.distribute_strategy is not tf.distribute.get_strategy()
    )
    return is_distributed and strategy_of(model).num_replicas_in_sync == 1


def _with_targets(workload: Workload, data: Data | None) -> Workload:
    given = (
        keras.tree.flatten(data.sample_weight) if data and data.sample_weight is not None else []
    )
    weights = tuple(None if each is None else (each.shape[1:], "float32") for each in given)
    specs = _target_specs(workload, data)
    return dataclasses.replace(workload, target_specs=specs, weight_specs=weights or None)


def _target_specs(workload: Workload, data: Data | None) -> targets.TargetSpecs | None:
    if data is not None and data.y is not None and data.shapes == workload.input_shapes:
        return tuple((array.shape[1:], array.dtype.name) for array in data.take([0])[1] or ())
    loss = workload.compile_arguments["loss"]
    if loss is None:
        return None
    guess = targets.guess_targets(workload)
    if len(guess) > 1 or not callable(loss) or _accepts(loss, guess[0], workload):
        return guess
    return targets.guess_targets(workload, labels=True)


def _accepts(loss: Any, target: tuple[Shape, str], workload: Workload) -> bool:
    """Whether a loss of the user's own can be traced on such targets."""
    (output,) = output_shapes(workload.model, workload.input_shapes)
    specs = tf.TensorSpec((5, *target[0])), tf.TensorSpec((5, *output))
    try:
        function = tf.function(lambda y, y_pred: loss(y, y_pred), autograph=False)
        function.get_concrete_function(*specs)
    except (ValueError, TypeError):
        return False
    return True
