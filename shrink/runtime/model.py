"""The rewritten model: a copy of the user's, over the same layers, with a plan for running them."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import deferred, keras_api, keras_copies, keras_fit, tf_api
from shrink.runtime import records, tuning
from shrink.runtime.analysis.stock import decline_cudnn, is_users_attribute, without_cudnn
from shrink.runtime.analysis.traits import leaves
from shrink.runtime.compile_state import restore_attributes, stored_attributes
from shrink.runtime.feeding.host_fed import HostFed
from shrink.runtime.memory import allowance, donation, growth
from shrink.runtime.optimizers import compact, why_not_compact
from shrink.runtime.outgrown import warn_outgrown
from shrink.runtime.own_methods import wrapped_methods
from shrink.runtime.plan import Plan
from shrink.runtime.scheduling.runner import Runner
from shrink.runtime.signature import inputs_from
from shrink.runtime.snapshot import loops_in_turn

_STEP_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")


class Rewritten(HostFed):
    """The mixin that makes a model follow its plan, by handing calls and steps to a `Runner`.

    Among a class's bases it comes after the user's class, whose methods therefore still win, and
    before Keras's, whose steps serve wherever the plan changes nothing.
    """

    _shrink: Runner
    train_function: Any
    test_function: Any
    predict_function: Any
    _stock_class: Any  # the class that this one adds a plan to

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        outputs = self._shrink.call(inputs, training, mask)
        return super().call(inputs, training=training, mask=mask) if outputs is None else outputs

    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        optimizer, plan = keras.optimizers.get(optimizer), self._shrink.plan
        if optimizer is not None and plan.compact_optimizer:
            if reason := why_not_compact(optimizer):
                warn_outgrown(f"the optimizer's state cannot be kept in 8 bits: {reason}")
            else:
                optimizer = compact(optimizer)
        scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        wanted = plan.loss_scaling and kwargs.get("auto_scale_loss", True)
        if optimizer is not None and wanted and not scaled:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        super().compile(optimizer, *args, **kwargs)
        self._shrink.forget_proofs()
        self._shrink.requested_jit = kwargs.get("jit_compile", "auto")

    def get_compile_config(self) -> dict[str, Any]:
        config = dict(super().get_compile_config() or {})
        if config and not _loads_by_own_compile(self):
            # Keras stores what "auto" meant on this machine, but the plan is for another.
            config["jit_compile"] = self._shrink.requested_jit
            scaled = isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer)
            config["auto_scale_loss"] = scaled
            if attributes := stored_attributes(self, original_class(self)):
                config["shrink_attributes"] = attributes
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        _compile_from_config(self, config)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> Any:
        _check_batch_size(self, data)
        with self._shrink.calls.stepping():
            if self._shrink.step(data, training=True):
                return self.get_metrics_result()
            with loops_in_turn():
                return super().train_step(data)

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> Any:
        with self._shrink.calls.stepping():
            if self._shrink.step(data, training=False):
                return self.get_metrics_result()
            return super().test_step(data)

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Any) -> Any:
        with self._shrink.calls.stepping():
            outputs = self._shrink.predict(data)
            return super().predict_step(data) if outputs is None else outputs

    def make_train_function(self, force: bool = False) -> Any:
        donation.refuse_if_lost(self)
        if force or self.train_function is None:
            super().make_train_function(force)
            self.train_function = _watching(self, self.train_function)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        donation.refuse_if_lost(self)
        if force or self.test_function is None:
            super().make_test_function(force)
            self.test_function = _watching(self, self.test_function)
        return self.test_function

    def make_predict_function(self, force: bool = False) -> Any:
        donation.refuse_if_lost(self)
        if force or self.predict_function is None:
            super().make_predict_function(force)
            function = self.predict_function

            def watched(batches: Any) -> Any:
                if isinstance(batches, list) and not self._shrink.predicts_in_windows():
                    _check_batch_size(self, batches[0], rows=False)  # `predict` splits the rows
                return function(batches)

            self.predict_function = watched
        return self.predict_function

    def save(self, *args: Any, **kwargs: Any) -> Any:
        donation.refuse_if_lost(self)  # which would overwrite the last good checkpoint
        return super().save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        donation.refuse_if_lost(self)
        return super().save_weights(*args, **kwargs)

    def _check_batch(self, rows: int, training: bool) -> None:
        planned = self._shrink.plan.allowance
        if planned is None:
            return
        rows = math.ceil(rows / self.distribute_strategy.num_replicas_in_sync)
        cause = allowance.why_state_outgrown(self, planned) if training else None
        more = allowance.training_bytes(self) - planned.training_bytes if training else 0
        if cause := cause or allowance.why_too_many_rows(planned, rows, more=more):
            self._shrink.warned.add(cause)
            warn_outgrown(cause)

    def _predict_rows(self) -> int | None:
        planned = self._shrink.plan.allowance
        return planned.predict_rows if planned else None

    def _default_batch_size(self) -> int:
        planned, default = self._shrink.plan.allowance, super()._default_batch_size()
        replicas: int = self.distribute_strategy.num_replicas_in_sync
        return min(default, planned.batch_size * replicas) if planned else default

    def unscheduled(self) -> keras.Model:
        """A model of the original class over the same layers."""
        clone = copy_of(self, self._stock_class)
        del vars(clone)["_shrink"]
        return clone

    def get_config(self) -> dict[str, Any]:
        with records.as_built(self):
            config = super().get_config()
        return {**config, "shrink": _stored_plan(self)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> keras.Model:
        config = dict(config)
        plan = Plan.from_config(config.pop("shrink"))
        report = json.loads(plan.report or "{}")
        if report.get("device") == "gpu":  # before the weights pin smaller regions
            growth.claim_block(report["after"]["peak_bytes"])
        # The layers that are about to be replaced must never get their weights.
        defers = bool(plan.replacements) and not deferred.is_deferring()
        with deferred.lazy_weights() if defers else contextlib.nullcontext():
            model = _built_from(cls._stock_class, config, plan, custom_objects)
            tuning.restore(model, plan.tuning)
        if defers:
            deferred.materialize(model.variables)
        decline_cudnn(model, plan.without_cudnn)
        return _planned(model, dataclasses.replace(plan, replacements=(), tuning=()))


# Keras saves and loads a model's attributes in the order of their names, so this one comes last.
setattr(Rewritten, "~adapters", property(tuning.Adapters.of))


class _Editable(Rewritten):
    """Drops a Sequential's traced steps when it is edited, or they would run its old layers."""

    def add(self, layer: Any, rebuild: bool = True) -> None:
        super().add(layer, rebuild)
        self.train_function = self.test_function = self.predict_function = None

    def pop(self, *args: Any, **kwargs: Any) -> Any:
        self.train_function = self.test_function = self.predict_function = None
        return super().pop(*args, **kwargs)


class _Subclassed(Rewritten):
    """What a model of the user's own class needs besides."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Mirror what `call` sets on the original, whose method a loss or a Lambda may hold."""
        super().__setattr__(name, value)
        values = leaves(value) if is_users_attribute(name) and name in vars(self) else ()
        if values and all(isinstance(item, tf.Tensor | int | float) for item in values):
            for source in keras_api.sources_of(self):
                vars(source)[name] = vars(self)[name]

    def __getattr__(self, name: str) -> Any:
        """Keras gives these two only to a model with a graph."""
        if name not in ("input_shape", "output_shape") or (inputs := planned_inputs(self)) is None:
            return object.__getattribute__(self, name)
        tensors = inputs if name == "input_shape" else self.compute_output_spec(inputs)
        return keras.tree.map_structure(lambda tensor: tensor.shape, tensors)

    def __reduce__(self) -> Any:
        """This class has no name that pickle could find."""
        return keras_api.unpickler(RewrittenModel), super().__reduce__()[1]


@keras.saving.register_keras_serializable(package="shrink")
class RewrittenModel(Rewritten, keras_api.Functional):
    _stock_class = keras_api.Functional


@keras.saving.register_keras_serializable(package="shrink")
class RewrittenSequential(_Editable, keras.Sequential):
    _stock_class = keras.Sequential


def original_class(model: keras.Model) -> type:
    """The model's class, without the mixin that a rewrite adds to it."""
    return getattr(model, "_stock_class", type(model))


def overrides(model: keras.Model, name: str) -> bool:
    """Whether the model, or its class, has its own method of this name."""
    method = getattr(original_class(model), name)
    return name in vars(model) or method is not getattr(keras.Model, name)


def has_graph(model: keras.Model) -> bool:
    """Whether the model is a graph of layers, with no `call` of its own."""
    return keras_api.is_stock_graph(without_plan(model))


def has_own_step(model: keras.Model) -> bool:
    """Whether the model decides how it is trained or scored."""
    return any(overrides(model, name) for name in _STEP_METHODS)


def has_own_compile(model: keras.Model) -> bool:
    """Whether the model's own step has its own `compile`, whose work shrink then leaves alone.

    Keras's step reads only what reached Keras's `compile`, and that part can be redone.
    """
    return overrides(model, "compile") and has_own_step(model)


def compile_in_keras(model: keras.Model, /, *args: Any, **kwargs: Any) -> None:
    """Compile beneath the class's own `compile`, which has had its say on these arguments."""
    (Rewritten if isinstance(model, Rewritten) else keras.Model).compile(model, *args, **kwargs)


def compile_as_saved(model: keras.Model, config: dict[str, Any]) -> None:
    """`compile_from_config`, which Keras itself skips for any class with its own `compile`."""
    is_skipped = overrides(model, "compile") and not _loads_by_own_compile(model)
    if is_skipped:
        _compile_from_config(model, config)
    else:
        model.compile_from_config(config)


def _compile_from_config(model: keras.Model, config: dict[str, Any]) -> None:
    config = dict(config)
    attributes = config.pop("shrink_attributes", {})
    arguments = keras.saving.deserialize_keras_object(config)
    if _loads_by_own_compile(model):
        model.compile(**arguments)
    else:
        compile_in_keras(model, **arguments)
    if model.optimizer is not None and model.built:
        model.optimizer.build(model.trainable_variables)
    restore_attributes(model, original_class(model), attributes)


def _loads_by_own_compile(model: keras.Model) -> bool:
    stores = overrides(model, "get_compile_config") or overrides(model, "compile_from_config")
    return has_own_compile(model) or (stores and overrides(model, "compile"))


def copy_of(model: keras.Model, cls: type | None = None) -> keras.Model:
    """Another model with `model`'s layers and attributes, not compiled.

    What a `compile` of the user's set besides stays. For a step of their own, all of it does.
    """
    clone = keras_api.shallow_copy(model, cls or type(model))
    if not has_own_compile(model):
        keras_fit.forget_compile(clone)
    if "generate_function" in vars(clone):  # KerasHub's trace, which is bound to `model`
        vars(clone)["generate_function"] = None
    return clone


def with_plan(model: keras.Model, plan: Plan) -> keras.Model:
    """A model of `model`'s class that shares its layers and runs them by `plan`."""
    return _planned(copy_of(model), plan)


def lend_plan(
    model: keras.Model, plan: Plan
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Gives blocks within which `model` itself follows `plan`. Outside them it is as it was."""
    try:
        planned = _lent_subclass(_planned(model, plan).__class__)
    finally:
        runner = drop_plan(model)

    @contextlib.contextmanager
    def following() -> Iterator[None]:
        try:
            vars(model)["_shrink"] = runner
            object.__setattr__(model, "__class__", planned)
            yield
        finally:
            drop_plan(model)

    return following


@functools.cache
def _lent_subclass(planned: Any) -> Any:
    """Another thread may call `predict` meanwhile, which must not count on the plan."""
    stock = planned._stock_class

    def as_stock(name: str) -> Any:
        return lambda self, /, *args, **kwargs: getattr(stock, name)(self, *args, **kwargs)

    names = ("fit", "evaluate", "predict", "make_test_function", "make_predict_function")
    members = {name: as_stock(name) for name in names}
    return type(planned.__name__, (planned,), {**members, "_is_lent": True})


def is_lent(model: keras.Model) -> bool:
    return hasattr(type(model), "_is_lent")


def drop_plan(model: keras.Model) -> Runner | None:
    """Give `model` its original class back, in place."""
    object.__setattr__(model, "__class__", original_class(model))
    return vars(model).pop("_shrink", None)  # type: ignore[no-any-return]


def without_plan(model: keras.Model) -> keras.Model:
    return model.unscheduled() if isinstance(model, Rewritten) else model


def plan_of(model: keras.Model) -> Plan | None:
    return model._shrink.plan if isinstance(model, Rewritten) else None


def planned_inputs(model: keras.Model) -> Any:
    """The inputs of a rewritten model that has no graph to state them, or None."""
    plan = plan_of(model)
    return inputs_from(plan.inputs) if plan and plan.inputs else None


def runner_of(model: keras.Model) -> Runner | None:
    return model._shrink if isinstance(model, Rewritten) else None


def report_in(model: keras.Model) -> dict[str, Any]:
    """The report that a model carries. Empty if it has none."""
    plan = plan_of(model)
    return dict(json.loads(plan.report)) if plan and plan.report else {}


def amend_plan(model: keras.Model, **changes: Any) -> None:
    """Change what the plan records, as opposed to how it runs."""
    model._shrink.amend(**changes)


def _stored_plan(model: keras.Model) -> dict[str, Any]:
    plan: Plan = model._shrink.plan
    found = {"without_cudnn": without_cudnn(model), "replacements": records.records_of(model)}
    found["tuning"] = tuning.tuning_of(model, original_class(model))
    return dataclasses.replace(plan, **found).to_config()  # type: ignore[arg-type]


def _built_from(stock: Any, config: dict[str, Any], plan: Plan, custom_objects: Any) -> keras.Model:
    is_amended = plan.replacements or plan.tuning
    with keras_copies.building_at_once() if is_amended else contextlib.nullcontext():
        if "shrink_class" in config:
            named = {**config.pop("shrink_class"), "config": config}
            model = keras.saving.deserialize_keras_object(named, custom_objects)
        else:
            stock = keras.Model if stock is keras_api.Functional else stock
            model = stock.from_config(config, custom_objects)
    if plan.inputs and not model.built:  # Keras itself would try float32 inputs
        model(inputs_from(plan.inputs))
    elif isinstance(model, keras.Sequential) and keras_api.functional(model) is None:
        model.build(config["layers"][0]["config"]["batch_shape"])
    if not plan.replacements:
        return model
    with keras.saving.custom_object_scope(custom_objects):
        return records.restore(model, plan.replacements)


def _planned(model: keras.Model, plan: Plan) -> keras.Model:
    """Give `model` a plan in place, which changes its class."""
    cls: Any = type(model)
    is_graph, own_step = has_graph(model), has_own_step(model)
    stock = {keras_api.Functional: RewrittenModel, keras.Sequential: RewrittenSequential}
    object.__setattr__(model, "__class__", stock.get(cls) or _rewritten_subclass(cls))
    vars(model)["_shrink"] = Runner(model, plan, has_graph=is_graph, own_step=own_step)
    return model


@functools.cache
def _rewritten_subclass(cls: Any) -> Any:
    """The user's class with shrink's runtime beneath it, so that their methods still come first."""
    base = next((b for b in (keras.Sequential, keras_api.Functional) if issubclass(cls, b)), None)
    stock_call = base is not None and cls.call is base.call
    editable = [_Editable] if base is keras.Sequential else []
    beneath = type("Rewritten", (_Subclassed, *editable, base or keras.Model), {})

    def get_config(self: keras.Model) -> dict[str, Any]:
        with records.as_built(self):
            stock = keras.saving.serialize_keras_object(self.unscheduled())
        named = {key: stock[key] for key in ("module", "class_name", "registered_name")}
        plan = _stored_plan(self)
        # These go into a model that is built.
        if plan.keys() & {"replacements", "tuning"} and not plan["inputs"]:
            named["build_config"] = stock.get("build_config")
        return {**stock["config"], "shrink": plan, "shrink_class": named}

    def from_config(_: Any, config: dict[str, Any], *args: Any, **kwargs: Any) -> keras.Model:
        reader = RewrittenModel if "shrink" in config else cls
        return reader.from_config(config, *args, **kwargs)

    members = {"__module__": __name__, "_stock_class": cls, "get_config": get_config}
    members |= {"from_config": classmethod(from_config)}
    members |= wrapped_methods(cls, has_call=not stock_call)
    # It is saved under the registered class's name, whose from_config makes it anew.
    members["__qualname__"] = cls.__qualname__
    return type(keras.saving.get_registered_name(RewrittenModel), (cls, beneath), members)


def _check_batch_size(model: keras.Model, batch: Any, *, rows: bool = True) -> None:
    runner, planned = model._shrink, model._shrink.plan.allowance
    cause = planned and allowance.why_batch_outgrown(model, planned, batch, rows=rows)
    if cause and cause not in runner.warned:
        runner.warned.add(cause)
        warn_outgrown(cause)


def _watching(model: keras.Model, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Check each batch against the plan. Once sizes vary, the traced step knows none of them."""

    @donation.guarded(model)
    @tf_api.without_swapping()
    def watched(batches: Any) -> Any:
        is_distributed = isinstance(batches, tf.distribute.DistributedIterator)
        specs = tf.nest.flatten(batches.element_spec) if hasattr(batches, "element_spec") else []
        shapes = [spec.shape[1:] for spec in specs if isinstance(spec, tf.TensorSpec)]
        if shapes and all(shape.is_fully_defined() for shape in shapes):
            _check_batch_size(model, batches.element_spec)
            return function(batches)
        if is_distributed and not shapes:
            return function(batches)
        taken = list(itertools.islice(batches, model.steps_per_execution))
        if not taken:
            raise StopIteration
        for batch in taken:
            _check_batch_size(model, batch)
        return function(taken)

    return watched
