"""Finds the sub-models that a model's own `train_step` calls, and how it differentiates them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, keras_calls, tf_api
from shrink.ir.assemble import tracing_step
from shrink.runtime.capture.attributes import paths_in
from shrink.runtime.scheduling.planned_calls import may_take_over
from shrink.runtime.scheduling.tapes import following_tapes, has_outer_tape
from shrink.runtime.snapshot import Bundle, Snapshot


@dataclass
class StepCall:
    """One call of a layer or model by the step itself."""

    layer: keras.Layer
    path: str
    arguments: Any
    context: dict[str, Any]
    watched: list[bool] = field(default_factory=list)  # for each input, by a tape
    is_differentiated: bool = False
    is_differentiated_twice: bool = False  # as for a gradient penalty

    @property
    def inputs(self) -> list[tf.Tensor]:
        return [item for item in keras.tree.flatten(self.arguments) if isinstance(item, tf.Tensor)]


def find_calls(model: keras.Model, batch: Any) -> tuple[dict[str, list[StepCall]], set[str]]:
    """The calls in one step on `batch`, by the layer's path. Raises what the step raises.

    Also gives the paths of those that are made in a loop or a branch inside their tape.
    """
    paths, calls, nested = paths_in(model), dict[str, list[StepCall]](), set[str]()

    def watch(plain: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = keras_calls.is_outermost(layer) and layer in paths
        if not (is_ours and may_take_over(layer, (args, kwargs))):
            return plain(layer, *args, **kwargs)
        if has_outer_tape():
            nested.add(paths[layer])
            return plain(layer, *args, **kwargs)
        call = StepCall(layer, paths[layer], (args, kwargs), keras_calls.call_context())
        calls.setdefault(call.path, []).append(call)
        return _without_gradients(call, lambda: plain(layer, *args, **kwargs))

    def step(batch: Any) -> None:
        calls.clear()  # a step that makes variables is traced twice
        with keras_calls.settled_call(watch), following_tapes():
            model.train_step(batch)

    with (
        tracing_step(model),
        keras_api.cudnn(False, model),
        warnings.catch_warnings(action="ignore"),
    ):
        tf.function(step, autograph=False).get_concrete_function(batch)
    return calls, nested


def _without_gradients(call: StepCall, run: Any) -> Any:
    """The call's outputs, with gradients that only note whether, and how, they are asked for."""
    call.watched = list(map(tf_api.is_watched, call.inputs))
    weights = Snapshot(call.layer.trainable_variables).watched().values()
    sources = [*filter(tf_api.is_watched, call.inputs), *weights]

    def zeros() -> list[tf.Tensor]:
        return [tf.zeros_like(source) for source in sources]

    def second(*_: Any) -> list[tf.Tensor]:
        call.is_differentiated_twice = True
        return zeros()

    def first(*_: Any) -> list[tf.Tensor]:
        call.is_differentiated = True
        tf_api.record_gradient(gradients := zeros(), sources, second)
        return gradients

    with tf_api.unrecorded():
        outputs = run()
        results = Bundle(keras.tree.flatten(outputs))
        parts = [tf.stop_gradient(part) for part in results.parts]
    tf_api.record_gradient([part for part in parts if part.dtype.is_floating], sources, first)
    return keras.tree.pack_sequence_as(outputs, results.rebuild(parts))


def heaviest(calls: Sequence[StepCall]) -> StepCall | None:
    """Of one layer's calls, that to plan for. A block's gradients cannot be differentiated."""

    def weight(call: StepCall) -> tuple[bool, int, bool]:
        size = sum(tensor.shape.num_elements() or 0 for tensor in call.inputs)
        return call.is_differentiated, size, any(call.watched)

    return max((c for c in calls if not c.is_differentiated_twice), key=weight, default=None)
