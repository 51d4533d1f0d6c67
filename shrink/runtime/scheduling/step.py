"""The loss and gradients of one batch, by gradient accumulation or with a chunked head."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, keras_fit
from shrink.runtime.analysis.objective import Objective, kept_share
from shrink.runtime.outgrown import warn_outgrown
from shrink.runtime.plan import Schedule
from shrink.runtime.scheduling.accumulate import Accumulator, MicroBatch, over_rows
from shrink.runtime.scheduling.dropout import fused_dropout
from shrink.runtime.scheduling.executor import Executor
from shrink.runtime.scheduling.factored import FactoredKernels
from shrink.runtime.scheduling.head import Head
from shrink.runtime.scheduling.lean_update import OuterProduct
from shrink.runtime.snapshot import Bundle, Snapshot, auxiliary_losses_in, gradients_of
from shrink.runtime.tiling.grid import reshape_leading, zeros_after
from shrink.runtime.tiling.windows import larger, size_of
from shrink.runtime.updates.blocks import scaled

Tensors = dict[int, Any]  # by the id of a variable


@dataclass
class _Result:
    """What a micro-batch adds to the step. Loss and gradients are still to be divided by `mass`."""

    loss: tf.Tensor
    mass: tf.Tensor
    gradients: Tensors
    state: Tensors
    outputs: list[Any]


@dataclass(frozen=True)
class StepResult:
    loss: tf.Tensor
    gradients: list[Any]  # one for each trainable weight
    outputs: Any  # None where the compiled metrics have seen them already


class Step:
    """One step of training, evaluation or prediction, run by a schedule.

    Layers run on a snapshot of their variables, and their state is written back once at the end.
    The caller applies the gradients.
    """

    def __init__(
        self,
        model: keras.Model,
        executor: Executor,
        schedule: Schedule,
        objective: Objective,
        opened: Callable[..., Executor],
        *,
        training: bool,
        factor_kernels: bool,
    ) -> None:
        """`executor` has the model's graph as it stands. `opened` gives the one that runs."""
        self._opened = functools.partial(opened, executor, training=training)
        self._model, self._executor, self._graph = model, executor, executor.graph
        self._schedule, self._objective, self._training = schedule, objective, training
        self._snapshot = snapshot = Snapshot(objective.variables)
        trainable = model.trainable_weights if training else []
        self._weights = {id(w): snapshot.values[snapshot.key_of(w)] for w in trainable}
        self._keys = {id(w): snapshot.key_of(w) for w in trainable}
        self._zero = tf.zeros((), keras.config.floatx())
        self._scale = model.optimizer.scale_loss(self._zero + 1) if training else None
        self._factor_kernels, self._factored = factor_kernels, FactoredKernels(None)
        nodes = self._graph.nodes
        self._owners = {part: n for n in nodes for part in keras_api.all_layers(n.operation)}

    def run(self, inputs: Sequence[Any], targets: Any, weights: Any) -> StepResult:
        batch: Any = (list(inputs), targets, weights)
        keys = map(self._snapshot.key_of, self._objective.written)
        state = {key: self._snapshot.values[key] for key in keys}
        if not self._schedule.micro_rows:
            result = self._loss_and_gradients(batch, 1.0, state, measure=False)
        elif self._objective.weighting == "coupled":
            result = self._two_passes(batch, state)
        else:
            result = self._one_pass(batch, state)
        self._snapshot.commit(result.state)
        loss, gradients = result.loss, result.gradients
        if self._objective.weighting == "masked":
            factor = tf.math.divide_no_nan(self._zero + 1, result.mass)
            loss, gradients = loss * factor, {k: _scaled(g, factor) for k, g in gradients.items()}
        loss, gradients = self._regularized(loss, gradients, result.state)
        outputs = self._graph.pack_outputs(result.outputs) if result.outputs else None
        return StepResult(loss, [gradients.get(key) for key in self._weights], outputs)

    def predict(self, inputs: Sequence[Any]) -> list[Any]:
        result = self._all_outputs(inputs, self._snapshot.seeds)
        self._snapshot.commit(result.state)
        return result.outputs

    def _all_outputs(self, inputs: Sequence[Any], state: Tensors) -> _Result:
        def forward(rows: MicroBatch, state: Tensors) -> _Result:
            outputs, auxiliary, state = self._forward(rows.take(inputs), rows.share, state)
            return _Result(auxiliary, self._zero, {}, state, outputs)

        return self._loop(inputs, forward, state, collect=True, differentiate=False)

    def _one_pass(self, batch: Any, state: Tensors) -> _Result:
        """Each micro-batch takes its own share of the loss."""
        measure = self._objective.metrics_add_up

        def compute(rows: MicroBatch, state: Tensors) -> _Result:
            return self._loss_and_gradients(rows.take(batch), rows.share, state, measure=measure)

        return self._loop(batch[0], compute, state, collect=not measure)

    def _two_passes(self, batch: Any, state: Tensors) -> _Result:
        """For a loss that couples the rows: all outputs first, then each micro-batch's gradient."""
        inputs, targets, weights = batch
        first = self._all_outputs(inputs, state)
        whole = Bundle(first.outputs)
        floats = [part for part in whole.parts if part.dtype.is_floating]
        with self._tape() as tape:
            tape.watch(floats)
            outputs = whole.rebuild(whole.parts)
            loss, _, first.state = self._loss(targets, outputs, weights, 1.0, first.state)
        first.loss += loss
        if not self._weights:
            return first
        incoming, direct = gradients_of(tape, [(loss, self._scale)], (floats, self._weights))
        incoming = [None if g is None else tf.convert_to_tensor(g) for g in incoming]

        def backward(rows: MicroBatch, state: Tensors) -> _Result:
            with self._tape() as tape:
                outputs, auxiliary, state = self._forward(rows.take(inputs), rows.share, state)
                parts = [p for p in Bundle(outputs).parts if p.dtype.is_floating]
            seeds = [*zip(parts, rows.take(incoming), strict=True), (auxiliary, self._scale)]
            gradients = gradients_of(tape, seeds, self._weights)
            return _Result(self._zero, self._zero, gradients, state, [])

        second = self._loop(inputs, backward, state, after=incoming)
        first.gradients = _merged(second.gradients, direct)
        return first

    def _loop(
        self,
        inputs: Sequence[Any],
        compute: Callable[[MicroBatch, Tensors], _Result],
        state: Tensors,
        *,
        collect: bool = False,
        differentiate: bool = True,
        after: Sequence[Any] = (),
    ) -> _Result:
        """Add up `compute` over the micro-batches, and with `collect` gather its outputs."""
        total = size_of(next(tensor for tensor in inputs if tensor is not None), 0)
        most = self._schedule.micro_rows or 1
        weights = self._weights if differentiate else {}
        sums = Accumulator(weights, self._objective.sparse, total, most, after)
        wholes, template = [], None
        if collect:  # only the shapes of this run are used, so the graph optimiser drops it
            template = Bundle(self._forward(MicroBatch(0, 1, total).take(inputs), 1.0, state)[0])
            wholes = [zeros_after(part, {0: total}) for part in template.parts]

        def step(rows: MicroBatch, carried: Any) -> Any:
            loss, mass, gradients, state, wholes = carried
            with fused_dropout():
                result = compute(rows, state)
            parts = Bundle(result.outputs).parts if collect else []
            return (
                loss + result.loss,
                mass + result.mass,
                sums.add(gradients, result.gradients, rows),
                result.state,
                [rows.put(whole, part) for whole, part in zip(wholes, parts, strict=True)],
            )

        initial = (self._zero, self._zero, sums.initial, state, wholes)
        loss, mass, gradients, state, wholes = over_rows(total, most, step, initial)
        outputs = template.rebuild(wholes) if template else []
        return _Result(loss, mass, sums.result(gradients), state, outputs)

    def _loss_and_gradients(
        self, batch: Any, share: Any, state: Tensors, *, measure: bool
    ) -> _Result:
        inputs, targets, weights = batch
        executor = self._opened(inputs)
        head = self._head_of(executor)
        self._factored = FactoredKernels(executor.graph if self._factor_kernels else None)
        with self._tape() as tape:
            outputs, auxiliary, state = self._forward(inputs, share, state, executor, head)
            if head is None:
                loss, mass, state = self._loss(targets, outputs, weights, share, state)
                result, seed = _Result(loss, mass, {}, state, outputs), (loss, self._scale)
        if head is not None:
            (features,) = outputs
            with self._averaging_positions(features):
                result = self._head(head, features, (targets, weights), share, state)
            seed = (features, result.outputs.pop() if result.outputs else None)
        elif measure:
            self._measure(targets, result.outputs, weights)
        if self._weights:
            sources = (self._weights, self._factored.sources)
            gradients, factors = gradients_of(tape, [seed, (auxiliary, self._scale)], sources)
            gradients = _merged(gradients, result.gradients)
            result.gradients = self._factored.complete(gradients, factors)
        result.loss, result.state = result.loss + auxiliary, state
        return result

    def _head_of(self, executor: Executor) -> Head | None:
        if not self._schedule.head_rows or executor.head_start is None:
            return None
        head = executor.head(executor.head_start, self._training)
        if reason := head.obstacle(self._objective):
            warn_outgrown(f"its outputs must exist whole, as {reason}")
        return None if reason else head

    @contextlib.contextmanager
    def _averaging_positions(self, features: tf.Tensor) -> Iterator[None]:
        """Rescale mean metrics, which count a row once but get each position from the head."""
        metrics = getattr(keras_fit.compiled_metrics(self._model), "metrics", [])
        means = [m for m in metrics if isinstance(m, keras.metrics.Mean) and features.ndim > 2]
        sums = [(v, tf.convert_to_tensor(v)) for mean in means for v in (mean.total, mean.count)]
        for variable, before in sums:
            variable.assign(tf.zeros_like(before))
        yield
        positions = larger(math.prod(size_of(features, a) for a in range(1, features.ndim - 1)), 1)
        for variable, before in sums:
            variable.assign(before + variable / tf.cast(positions, before.dtype))

    def _head(
        self, head: Head, features: tf.Tensor, labels: Any, share: Any, state: Tensors
    ) -> _Result:
        """The last nodes and the loss, some positions at a time. Outputs the features' gradient."""
        own = {self._snapshot.key_of(v) for v in head.variables if self._snapshot.has(v)}
        kernels = {key: value for key, value in self._weights.items() if self._keys[key] in own}
        flat = _positions(features, keras_api.mask_of(features), *labels)
        total, most = size_of(flat[0], 0), self._schedule.head_rows or 1
        sums = Accumulator(kernels, {}, total, most, [features])

        def step(rows: MicroBatch, carried: Any) -> Any:
            part, mask, target, weight = rows.take(flat)
            with self._tape() as tape:
                tape.watch(part)
                keras_api.set_mask(part, mask)
                with self._snapshot.scope(state):
                    output = head(part)
                loss, mass, _ = self._loss(target, [output], weight, share * rows.share, state)
            self._measure(target, [output], weight)
            gradients, wholes = carried[2:]
            if self._weights:
                found, own = gradients_of(tape, [(loss, self._scale)], (kernels, part))
                gradients, wholes = sums.add(gradients, found, rows), [rows.put(wholes[0], own)]
            return carried[0] + loss, carried[1] + mass, gradients, wholes

        wholes = [zeros_after(flat[0], after=[features])] if self._weights else []
        initial = (self._zero, self._zero, sums.initial, wholes)
        loss, mass, gradients, wholes = over_rows(total, most, step, initial)
        outputs = [tf.reshape(whole, tf.shape(features)) for whole in wholes]
        return _Result(loss, mass, sums.result(gradients), {}, outputs)

    def _tape(self) -> tf.GradientTape:
        tape = tf.GradientTape(watch_accessed_variables=False)
        with tape:
            tape.watch(self._weights)
        self._active_tape = tape
        return tape

    def _forward(
        self,
        inputs: Sequence[Any],
        share: Any,
        state: Tensors,
        executor: Executor | None = None,
        head: Head | None = None,
    ) -> tuple[list[Any], tf.Tensor, Tensors]:
        """The outputs or the head's input, these rows' auxiliary loss, and the new state."""
        executor = executor or self._opened(inputs)
        keras_api.clear_losses(self._model)
        replaced = self._factored.replacements(lambda tensor: self._active_tape.watch(tensor))
        with self._snapshot.scope(state) as scope:
            values = executor.run(inputs, self._training, head.start if head else None, replaced)
        total = self._zero
        for layer, auxiliary in auxiliary_losses_in(scope, list(self._owners)):
            summed = (
                self._executor.traits(self._owners[layer], self._training).auxiliary_loss == "sum"
            )
            total += keras_fit.auxiliary_term(self._model, auxiliary) * (1.0 if summed else share)
        ends = executor.graph.outputs if head is None else [head.features]
        return [values[end] for end in ends], total, {k: scope.state_mapping[k] for k in state}

    def _loss(
        self, targets: Any, outputs: list[Any], weights: Any, share: Any, state: Tensors
    ) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
        """The loss times these rows' mass, that mass, and the new state."""
        compiled, weighting = keras_fit.compiled_loss(self._model), self._objective.weighting
        mass = self._zero + (1.0 if weighting == "sum" else share)
        if compiled is None:
            return self._zero, mass, state
        with self._snapshot.scope(state) as scope:  # a loss may read weights, and keep state
            loss = compiled(targets, self._graph.pack_outputs(outputs), weights)
            if weighting == "masked":
                mass *= kept_share(keras_fit.resolved_losses(self._model)[0], targets, outputs[0])
        loss = tf.cast(loss, mass.dtype) * mass
        return loss, mass, {key: scope.state_mapping[key] for key in state}

    def _measure(self, targets: Any, outputs: list[Any], weights: Any) -> None:
        if (metrics := keras_fit.compiled_metrics(self._model)) is not None:
            metrics.update_state(targets, self._graph.pack_outputs(outputs), weights)

    def _regularized(
        self, loss: tf.Tensor, gradients: Tensors, state: Tensors
    ) -> tuple[tf.Tensor, Tensors]:
        regularized = [w for w in self._model.trainable_weights if w.regularizer is not None]
        penalties, seeds = [], []
        with self._tape() as tape, self._snapshot.scope(state):
            for weight in regularized:
                penalty = weight.regularizer(keras_api.current_value(weight))
                penalties.append(keras_fit.auxiliary_term(self._model, penalty))
                if not self._factored.hold_back(gradients.get(id(weight)), penalties[-1]):
                    seeds.append((penalties[-1], self._scale))
        gradients = _merged(gradients, gradients_of(tape, seeds, self._weights))
        return tf.add_n([loss, *penalties]), gradients


def _positions(features: tf.Tensor, mask: Any, targets: Any, weights: Any) -> list[Any]:
    """Flatten batch and time into one axis, in the features, mask, targets and weights."""
    lead = features.shape.rank - 1
    sizes = [size_of(features, axis) for axis in range(lead)]
    (targets,), (weights,) = keras.tree.flatten(targets), keras.tree.flatten(weights)
    if weights is not None:
        padded = [size_of(weights, a) if a < weights.shape.rank else 1 for a in range(lead)]
        weights = tf.broadcast_to(tf.reshape(weights, padded), sizes)
    tensors = (features, mask, targets, weights)
    return [None if tensor is None else reshape_leading(tensor, [-1], lead) for tensor in tensors]


def _scaled(gradient: Any, factor: tf.Tensor) -> Any:
    is_factored = isinstance(gradient, OuterProduct)
    return FactoredKernels.scaled(gradient, factor) if is_factored else scaled(gradient, factor)


def _merged(gradients: Tensors, more: Tensors) -> Tensors:
    merged = dict(gradients)
    for key, gradient in more.items():
        if merged.get(key) is None:
            merged[key] = gradient
        elif all(isinstance(each, tf.IndexedSlices) for each in (merged[key], gradient)):
            pair = (merged[key], gradient)
            indices = tf.concat([tf.cast(each.indices, tf.int64) for each in pair], axis=0)
            values = tf.concat([each.values for each in pair], axis=0)
            merged[key] = tf.IndexedSlices(values, indices, gradient.dense_shape)
        elif gradient is not None:
            merged[key] = tf.convert_to_tensor(merged[key]) + tf.convert_to_tensor(gradient)
    return merged
