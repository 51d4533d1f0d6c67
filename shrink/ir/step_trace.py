"""Traces what a model's own steps do with some of its layers, besides calling them."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from shrink.internals import keras_api, keras_calls
from shrink.ir.assemble import assemble_plainly, optimizer_apply, tracing_step
from shrink.ir.shapes import batch_specs
from shrink.ir.workload import Workload
from shrink.runtime.model import overrides


class StepTrace(NamedTuple):
    calls: list[keras.Layer]
    trained: set[keras.Layer]  # an optimizer gets a gradient for each weight that can train
    uses: Counter[int]  # of each weight by its id, apart from those calls and the optimizers


def trace_steps(workload: Workload, watched: Mapping[keras.Layer, keras.Layer]) -> StepTrace:
    """`watched` maps each layer to the one that it is recorded as. Raises what a step raises."""
    model, calls, applied = assemble_plainly(workload), list[keras.Layer](), set[int]()
    in_calls: set[tf.Operation] = set()

    def on_call(call: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        if layer not in watched:
            return call(layer, *args, **kwargs)
        calls.append(watched[layer])
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        results = call(layer, *args, **kwargs)
        in_calls.update(graph.get_operations()[start:])
        return results

    def on_apply(_: Any, __: Any, grads: Any, trainable_variables: Any = None) -> None:
        pairs = zip(grads, trainable_variables or (), strict=False)
        applied.update(id(variable) for gradient, variable in pairs if gradient is not None)

    def steps(batch: Any) -> None:
        calls.clear()  # a step that makes variables is traced twice
        with keras_calls.layer_call(on_call), optimizer_apply(on_apply):
            model.train_step(batch)
            for name in ("test_step", "predict_step"):
                if overrides(model, name):
                    getattr(model, name)(batch)

    with (
        tracing_step(model),
        keras_api.cudnn(False, model),
        warnings.catch_warnings(action="ignore"),
    ):
        traced = tf.function(steps, autograph=False).get_concrete_function(batch_specs(workload))
    weights = [weight for layer in (model, *watched.values()) for weight in layer.weights]
    by_handle = {id(weight.handle): id(weight) for weight in weights}
    uses = Counter(
        by_handle[id(handle)]
        for handle, inner in traced.graph.captures
        if id(handle) in by_handle
        for op in inner.consumers()
        if op not in in_calls and op.type != "VariableShape"
    )
    trained = {
        old for new, old in watched.items() if applied >= set(map(id, new.trainable_weights))
    }
    return StepTrace(calls, trained, uses)
