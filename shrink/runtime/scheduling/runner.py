"""Runs a model by its plan, as far as the plan is still exact for it."""

import dataclasses
import itertools
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, keras_calls, keras_fit, tf_api
from shrink.runtime.analysis.graph import CallGraph, Graph, is_bypassed
from shrink.runtime.analysis.objective import Objective, analyze_loss
from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.outgrown import warn_outgrown
from shrink.runtime.plan import Plan, Schedule
from shrink.runtime.scheduling.executor import Executor
from shrink.runtime.scheduling.lean_update import apply_in_blocks, why_not_in_blocks
from shrink.runtime.scheduling.planned_calls import PlannedCalls
from shrink.runtime.scheduling.step import Step

_OWN_LOOP = "it is called under your own GradientTape, and some of its savings are in `train_step`"


class Runner:
    """All that a rewritten model has beyond its class's. Keras neither tracks nor saves it."""

    def __init__(self, model: keras.Model, plan: Plan, *, has_graph: bool, own_step: bool) -> None:
        self._model, self._plan, self._has_graph, self._own_step = model, plan, has_graph, own_step
        self._executor: Executor | None = None
        if has_graph:
            graph = Graph(model, plan.order)
            self._plan = _with_implied_nodes(plan, graph)
            self._executor = self._executor_of(graph)
        self._wholes: dict[Any, Executor] = {}  # for a model with a `call` of its own
        self._objectives: dict[Any, Objective] = {}
        self.calls = PlannedCalls(model, lambda: self._plan)
        self.requested_jit: bool | str = "auto"
        self.warned: set[str] = set()

    @property
    def plan(self) -> Plan:
        self.follow_edits()
        return self._plan

    def amend(self, **changes: Any) -> None:
        self._plan = dataclasses.replace(self.plan, **changes)

    def forget_proofs(self) -> None:
        """After `compile`, which Keras too asks for once a layer has been changed."""
        self.calls.forget()
        self._wholes.clear()
        self._objectives.clear()
        if executor := self.follow_edits():
            executor.forget_proofs()

    def follow_edits(self) -> Executor | None:
        """The executor of the model's graph as it is now, if it has one."""
        old = self._executor
        if old is None or old.graph.is_current():
            return old
        if keras_api.functional(self._model) is None:  # a Sequential in the middle of an edit
            return None
        graph = Graph(self._model)
        pairs = zip(old.graph.nodes, graph.nodes, strict=False)
        same = (
            (a.operation is b.operation or (a.is_implied and b.is_implied)) and a.inputs == b.inputs
            for a, b in pairs
        )
        kept = next((i for i, is_same in enumerate([*same, False]) if not is_same), 0)
        blocks, is_captured = self._plan.schedule.blocks, bool(self._plan.schedule.calls)
        blocks = tuple(block for block in blocks if is_captured or block.stop <= kept)
        schedule = dataclasses.replace(
            self._plan.schedule, blocks=blocks, head_start=None, head_rows=None
        )
        order = tuple(node.name for node in graph.nodes) if blocks and not is_captured else ()
        self._plan = dataclasses.replace(self._plan, schedule=schedule, order=order)
        self._executor = executor = self._executor_of(graph)
        separable = (executor.traits(node, False).independent for node in graph.nodes)
        if (allowance := self._plan.allowance) and not all(separable):
            allowance = dataclasses.replace(allowance, predict_rows=None)
            self._plan = dataclasses.replace(self._plan, allowance=allowance)
        self._objectives.clear()
        warn_outgrown("its layers have changed since it was planned")
        return self._executor

    def _executor_of(self, graph: Graph) -> Executor:
        """Captured calls have the blocks, if there are any."""
        return Executor(graph, Plan() if self._plan.schedule.calls else self._plan)

    def own_call(self, args: Any, kwargs: Any) -> Any:
        """For a `call` of the user's: the outputs, or None where it must run itself."""
        self._check_tape()
        return self.calls.run(self._model, "", args, kwargs)

    def _check_tape(self) -> None:
        schedule, model = self._plan.schedule, self._model
        needs_step = schedule.micro_rows or schedule.head_rows or schedule.lean_update
        is_theirs = not (self.calls.is_stepping or is_bypassed(model) or _OWN_LOOP in self.warned)
        if needs_step and is_theirs and tf_api.is_recording():
            self.warned.add(_OWN_LOOP)
            warn_outgrown(_OWN_LOOP, "Call shrink.rewrite on it with own_loop=True")

    def call(self, inputs: Any, training: bool | None, mask: Any) -> Any:
        """The outputs, or None where Keras's own call serves."""
        executor = self.follow_edits()
        if executor is None or is_bypassed(self._model):
            return None
        if self._own_step and self._plan.schedule.calls:
            return self.own_call((inputs,), {"training": training, "mask": mask})
        self._check_tape()
        is_scheduled = self._plan.schedule.blocks or self._plan.schedule.changes_nodes
        if not (is_scheduled or has_free_size(self._model)):
            return None
        flat = executor.graph.flatten_inputs(inputs)
        for tensor, given in zip(flat, keras.tree.flatten(mask), strict=False):
            if given is not None:
                keras_api.set_mask(tensor, given)
        if not keras_calls.is_inferring_shapes() and _are_dense(flat):
            executor = self.calls.opened(executor, flat, training)
        values = executor.run(self._on_the_card(flat), training)
        return executor.graph.pack_outputs([values[output] for output in executor.graph.outputs])

    def step(self, data: Any, *, training: bool) -> bool:
        """Train or evaluate on a batch, and track its metrics. False where Keras's step serves."""
        model, schedule = self._model, self.plan.schedule
        lean = training and schedule.lean_update
        if lean and (reason := why_not_in_blocks(model.optimizer)):
            warn_outgrown(f"weights cannot be updated in blocks: {reason}")
            lean = False
        if self._own_step or not (lean or schedule.micro_rows or schedule.head_rows):
            return False
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        y, sample_weight = _as_tensors((y, sample_weight))
        if not (executor := self._executor_for(x, (y, sample_weight), training)):
            return False
        batch = (executor.graph.flatten_inputs(x), y, sample_weight)
        objective = self._objective(executor, batch, training)
        if objective.obstacle:
            warn_outgrown(f"it takes Keras's own step, as {objective.obstacle}")
            return False
        rows = next(tensor for tensor in batch[0] if tensor is not None)
        schedule = self._safe_schedule(executor, objective, rows.shape[0], training)
        factor = lean and not schedule.micro_rows
        step = Step(
            model,
            executor,
            schedule,
            objective,
            self.calls.opened,
            training=training,
            factor_kernels=factor,
        )
        batch = self._on_the_card(batch)
        outcome = step.run(*batch)
        keras_fit.track_loss(model, outcome.loss, tf.shape(rows)[0])
        if outcome.gradients:
            self.update(outcome.gradients, lean)
        if outcome.outputs is not None:  # after the update, as in Keras
            model.compute_metrics(x, batch[1], outcome.outputs, sample_weight=batch[2])
        return True

    def update(self, gradients: list[Any], lean: bool) -> None:
        optimizer, weights = self._model.optimizer, self._model.trainable_weights
        if lean:
            apply_in_blocks(optimizer, gradients, weights)
        else:
            optimizer.apply_gradients(zip(gradients, weights, strict=True))

    def predict(self, data: Any) -> Any:
        """The outputs, or None where Keras's step serves."""
        x = keras.utils.unpack_x_y_sample_weight(data)[0]
        executor = self.plan.schedule.micro_rows and self._executor_for(x, (), False)
        if not executor:
            return None
        inputs = executor.graph.flatten_inputs(x)
        key = (executor, "predict", _signature(inputs))
        if key not in self._objectives:
            batch = (inputs, None, None)
            self._objectives[key] = analyze_loss(
                self._model, executor.graph, batch, False, scored=False
            )
        objective, rows = self._objectives[key], next(t for t in inputs if t is not None).shape[0]
        schedule = self._safe_schedule(executor, objective, rows, False)
        if objective.obstacle or not schedule.micro_rows:
            return None
        step = Step(
            self._model,
            executor,
            schedule,
            objective,
            self.calls.opened,
            training=False,
            factor_kernels=False,
        )
        return executor.graph.pack_outputs(step.predict(self._on_the_card(inputs)))

    def predicts_in_windows(self) -> bool:
        """Whether a larger image than planned takes `predict` no more memory."""
        executor = has_free_size(self._model) and self._plan.allowance and self.follow_edits()
        if executor and self._plan.schedule.calls and not self._own_step:
            specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self._model.inputs]
            executor = self.calls.opened(executor, specs, False)
        return bool(executor and any(block.kind == "split" for block in executor.widest_tiles()))

    def _on_the_card(self, tensors: Any) -> Any:
        """`fit` hands over host tensors, which a loop would send again in every iteration."""
        devices = (keras_api.storage_of(weight).device for weight in self._model.weights)
        device = next((name for name in devices if "GPU" in name), None)
        if device is None or tf.executing_eagerly() or tf_api.tracing_for_xla():
            return tensors

        def moved(tensor: Any) -> Any:
            if not isinstance(tensor, tf.Tensor) or tensor.dtype == tf.string:
                return tensor
            copy = tf.identity(tensor)
            keras_api.set_mask(copy, moved(keras_api.mask_of(tensor)))
            return copy

        with tf.device(device):
            return tf.nest.map_structure(moved, tensors)

    def _executor_for(self, x: Any, rest: Any, training: bool) -> Executor | None:
        executor = self.follow_edits()
        inputs = executor.graph.flatten_inputs(x) if executor else _as_tensors(x)
        if not _are_dense((inputs, rest)):
            warn_outgrown("a batch with sparse or ragged tensors runs whole")
            return None
        if self._has_graph:
            return executor
        if (key := (training, _signature(inputs))) not in self._wholes:
            try:
                graph = CallGraph(self._model, ((inputs,), {}), training)
                self._wholes[key] = Executor(graph, Plan())
            except UntraceableError:  # Keras's own step raises the model's error as it is
                warn_outgrown("its `call` cannot be traced on such a batch")
                return None
        return self._wholes[key]

    def _objective(self, executor: Executor, batch: Any, training: bool) -> Objective:
        trainable = tuple(map(id, self._model.trainable_weights))
        frozen = tuple(layer.trainable for layer in keras_api.all_layers(self._model))
        # A class's own `compile` may call Keras's by name, and so pass `forget_proofs` by.
        scoring = keras_fit.compiled_loss(self._model), keras_fit.compiled_metrics(self._model)
        key = (executor, training, trainable, frozen, scoring, _signature(batch))
        if key not in self._objectives:
            effects = [executor.effects(node, training) for node in executor.graph.nodes]
            self._objectives[key] = analyze_loss(
                self._model, executor.graph, batch, training, effects
            )
        return self._objectives[key]

    def _safe_schedule(
        self, executor: Executor, objective: Objective, rows: int | None, training: bool
    ) -> Schedule:
        """The planned schedule, less what a later `compile` or another batch has made inexact."""
        schedule = self._plan.schedule
        if schedule.head_rows and objective.scored and not objective.positionwise:
            warn_outgrown("with this loss or these metrics, the logits must exist whole")
            schedule = dataclasses.replace(schedule, head_start=None, head_rows=None)
        if not schedule.micro_rows or (rows is not None and rows <= schedule.micro_rows):
            return dataclasses.replace(schedule, micro_rows=None)
        if objective.why_batch_whole:
            warn_outgrown(f"it now needs the whole batch, as {objective.why_batch_whole}")
            return dataclasses.replace(schedule, micro_rows=None)
        for node in executor.graph.nodes:
            traits = executor.traits(node, training)
            excused = traits.tallies or (traits.normalizes and schedule.micro_statistics)
            reason = "" if excused else traits.why_coupled
            if objective.weighting == "coupled":
                reason = reason or traits.why_not_replayable
            if reason:
                warn_outgrown(f"the layer '{node.name}' now needs the whole batch, as {reason}")
                return dataclasses.replace(schedule, micro_rows=None)
        allowance = self._plan.allowance
        if objective.why_outputs_whole and allowance and not allowance.whole_outputs:
            warn_outgrown(f"it keeps the whole batch's outputs, as {objective.why_outputs_whole}")
        return schedule


def has_free_size(model: keras.Model) -> bool:
    inputs = model.inputs if keras_api.functional(model) else ()
    return any(None in tensor.shape[1:] for tensor in inputs)


def _with_implied_nodes(plan: Plan, graph: Graph) -> Plan:
    """A loaded Sequential's masks are made by nodes of other names, or on a later Keras by none."""
    if not plan.order:
        return plan

    def prefix(name: str) -> str:
        return name[: name.rfind("/") + 1]

    names: dict[str, str | None] = {n.name: n.name for n in graph.nodes if not n.is_implied}
    for place in graph.sequentials:
        old = [name for name in plan.order if name not in names and prefix(name) == place]
        new = [node.name for node in graph.nodes if node.is_implied and prefix(node.name) == place]
        if len(new) in (0, len(old)):
            names.update(itertools.zip_longest(old, new))
    return plan.renamed([names.get(name, name) for name in plan.order])


def _are_dense(tensors: Any) -> bool:
    return all(t is None or isinstance(t, tf.Tensor) for t in tf.nest.flatten(tensors))


def _as_tensors(values: Any) -> Any:
    return tf.nest.map_structure(
        lambda v: v if v is None or tf.is_tensor(v) else tf.convert_to_tensor(v), values
    )


def _signature(tensors: Any) -> str:
    return str(tf.nest.map_structure(lambda t: t if t is None else (t.dtype, t.shape), tensors))
