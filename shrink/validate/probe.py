"""Runs one of a model's own steps, records all that it did, and leaves the model as it was."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import inlining, keras_api, keras_fit, tf_graphs
from shrink.internals.patching import overriding
from shrink.runtime.analysis.coupling import DRAWS
from shrink.runtime.model import runner_of
from shrink.runtime.optimizers import optimizers_of
from shrink.runtime.scheduling.lean_update import multiplied_out
from shrink.runtime.snapshot import is_seed
from shrink.validate.float64 import run_in_float64

Method = Literal["fit", "evaluate", "predict"]
_UNIFORM_DRAW, _NORMAL_DRAW = 0.9, 0.5  # the first keeps whatever a dropout may drop


class Item(NamedTuple):
    """One thing that a step gives or changes."""

    kind: Literal["gradient", "slices", "state", "log", "metric", "prediction"]
    name: str
    number: Any = 0  # tells equal names apart

    def __str__(self) -> str:
        return {
            "gradient": "the gradient of '{}'",
            "slices": "the rows of the sparse gradient of '{}'",
            "state": "the change of '{}'",
            "log": "the logged '{}'",
            "metric": "the state of the metric '{}'",
            "prediction": "the prediction{}",
        }[self.kind].format(self.name)


Record = dict[Item, np.ndarray]


class Probe:
    """A step, traced without XLA or randomness. Gradients are recorded, and not applied.

    An optimizer could hide a wrong scale, as Adam does, or skip the step, as loss scaling does.
    """

    def __init__(self, model: keras.Model, stage: Method, batch: Any) -> None:
        self._model, self._stage = model, stage
        self._items: list[Item] = []
        step = tf.function(self._step, autograph=False)
        specs = tf.nest.map_structure(tf.type_spec_from_value, batch)
        with without_randomness(model), keras_api.cudnn(False, model):
            self._function = step.get_concrete_function(specs, tf.TensorSpec(()))

    def run(self, batch: Any, scale: float, *, wide: bool = False) -> Record:
        """With the loss times `scale`, and with `wide` in float64."""
        leaves = (m for each in self._model.metrics for m in getattr(each, "metrics", [each]))
        metrics = [(m, v) for m in leaves for v in m.variables]
        tallies = {id(keras_api.storage_of(v)): keras_api.storage_of(v) for _, v in metrics}
        used = {id(variable): variable for variable in self._function.graph.variables}
        with _put_back([*used.values(), *tallies.values()]) as before:
            self._model.reset_metrics()
            arguments = (batch, tf.constant(scale))
            if wide:
                results, after = run_in_float64(self._function, arguments)
            else:
                results, after = self._function(*arguments), used
            record = dict(zip(self._items, (_array(result) for result in results), strict=True))
            for number, (metric, variable) in enumerate(metrics):
                if self._stage != "predict":
                    storage = keras_api.storage_of(variable)
                    value = after.get(id(storage), storage).numpy()
                    record[Item("metric", metric.name, number)] = value
            for key, variable in used.items():
                if key not in tallies and not is_seed(variable) and variable.dtype.is_numeric:
                    new, old = _view(after[key].read_value()), _view(before[key])
                    if not np.array_equal(new, old, equal_nan=True):
                        name = self._name_of(variable)
                        record[Item("state", name, key)] = new.astype(np.float64) - old
        return record

    def _name_of(self, storage: tf.Variable) -> str:
        paths = (v.path for v in self._model.variables if keras_api.storage_of(v) is storage)
        return str(next(paths, storage.name.removesuffix(":0")))

    def _step(self, batch: Any, scale: tf.Tensor) -> list[tf.Tensor]:
        model, found = self._model, dict[Item, Any]()

        def record(gradients: Any, variables: Any) -> None:
            update = len({item.number[0] for item in found})
            for gradient, variable in zip(gradients, variables, strict=True):
                if gradient is None:
                    continue
                name = getattr(variable, "path", variable.name)
                gradient = multiplied_out(gradient, variable, scale)
                found[Item("gradient", name, (update, id(variable)))] = gradient
                if isinstance(gradient, tf.IndexedSlices):  # optimizers square each on its own
                    squares = keras.ops.square(gradient)
                    found[Item("slices", name, (update, id(variable)))] = squares

        with _recording_updates(model, record, scale):
            if self._stage == "predict":
                outputs = model.predict_step((keras.utils.unpack_x_y_sample_weight(batch)[0],))
                for path, output in keras.tree.flatten_with_path(outputs):
                    found[Item("prediction", f" {list(path)}" if path else "")] = output
            else:
                logs = (model.train_step if self._stage == "fit" else model.test_step)(batch)
                for path, value in keras.tree.flatten_with_path(logs):
                    found[Item("log", "/".join(map(str, path)))] = value
        found = {item: value for item, value in found.items() if value is not None}
        self._items = list(found)
        return list(map(_dense, found.values()))


def _dense(value: Any) -> tf.Tensor:
    if isinstance(value, tf.RaggedTensor):
        return value.to_tensor()
    is_sparse = isinstance(value, tf.SparseTensor)
    return tf.sparse.to_dense(value) if is_sparse else tf.convert_to_tensor(value)


def _array(tensor: tf.Tensor) -> np.ndarray:
    return np.asarray(tensor.numpy())


def _view(tensor: tf.Tensor) -> np.ndarray:
    """Without a copy, which a model's largest weight may have no room for."""
    is_native = tensor.dtype in (tf.float32, tf.float64)
    return np.asarray(memoryview(tensor)) if is_native else _array(tensor)


@contextlib.contextmanager
def _put_back(variables: list[tf.Variable]) -> Iterator[dict[int, tf.Tensor]]:
    # On the host, a read shares the variable's memory until something writes to it.
    before = {id(variable): tf.identity(variable.read_value()) for variable in variables}
    try:
        yield before
    finally:
        for variable in variables:
            now, old = _view(tf.identity(variable.read_value())), _view(before[id(variable)])
            if not np.array_equal(now, old):
                variable.assign(before[id(variable)])


@contextlib.contextmanager
def _recording_updates(model: keras.Model, record: Any, scale: tf.Tensor) -> Iterator[None]:
    """By class, since a step of the user's may reach its optimizers in any way."""
    thread = threading.get_ident()

    def apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
        record(grads, trainable_variables or keras_fit.optimized_variables(optimizer))

    def scale_loss(optimizer: Any, loss: Any) -> Any:
        return loss * tf.cast(scale, loss.dtype)

    def in_this_thread(ours: Any, theirs: Any) -> Any:
        return lambda *a, **k: (ours if threading.get_ident() == thread else theirs)(*a, **k)

    classes = {keras.Optimizer, keras.optimizers.LossScaleOptimizer}
    classes |= set(map(type, optimizers_of(model).values()))
    with contextlib.ExitStack() as stack:
        for cls in classes:
            for ours in (apply, scale_loss):
                method = in_this_thread(ours, getattr(cls, ours.__name__))
                stack.enter_context(overriding(cls, **{ours.__name__: method}))
        if runner := runner_of(model):
            weights = model.trainable_weights
            stack.enter_context(overriding(runner, update=lambda g, _: record(g, weights)))
        yield


@contextlib.contextmanager
def without_randomness(model: keras.Model) -> Iterator[None]:
    """What is traced inside draws one fixed number, so it is the same however it is split."""

    def fixed(op: tf.Operation) -> tf.Tensor | None:
        if op.type == "RandomShuffle":
            return tf.identity(op.inputs[0])
        if op.type not in DRAWS:
            return None
        value = _UNIFORM_DRAW if "Uniform" in op.type else _NORMAL_DRAW
        value = op.inputs[-2] if "Int" in op.type else tf.constant(value, op.outputs[0].dtype)
        return tf.ensure_shape(tf.fill(op.inputs[0], value), op.outputs[0].shape)

    with contextlib.ExitStack() as stack:
        for layer in keras_api.all_layers(model):
            if isinstance(layer, keras.layers.Dropout):  # in tiles it draws by a hash
                stack.enter_context(overriding(layer, rate=0.0))
        stack.enter_context(tf_graphs.replacing_results(fixed))
        stack.enter_context(inlining.inlining_functions())
        yield
