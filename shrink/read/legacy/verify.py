"""Checks a converted model, layer by layer, against what Keras 2 computes."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.errors import InputError
from shrink.internals import keras_api
from shrink.ir.samples import random_inputs
from shrink.read.legacy.layers import OUTPUT_SUFFIX
from shrink.runtime.analysis.graph import Graph, Node

# Relative to the largest value. Rounding errors are larger inside a model than at its end.
OUTPUT_TOLERANCE = 1e-4
LAYER_TOLERANCE = 1e-3
_16_BIT_SLACK = 500  # multiplies both, in a model with 16-bit tensors

_EXCERPT = 4096
_FREE_SIZES = (32, 96, 256)
_LARGE_SAMPLE, _LARGEST_SAMPLE = 200_000, 50_000_000


@dataclass(frozen=True)
class Keras2Reference:
    """What the original model computed in tf-keras, as excerpts."""

    trial: int  # which inputs were used
    # By layer, the outputs of each call; under "", the model's. Random ones are left out.
    calls: dict[str, list[list[np.ndarray]]]
    # Only for tensorflow-model-optimization: weights by attribute, and roundings by layer.
    arrays: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict)
    rounding: dict[str, Any] = field(default_factory=dict)


def excerpt(tensor: Any) -> np.ndarray:
    """A tensor's number of elements, followed by a fixed random sample of its values."""
    if not isinstance(tensor, tf.Tensor) or tensor.dtype == tf.string:
        return np.zeros(1)
    flat = tensor.numpy().ravel()
    if flat.size > _EXCERPT:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_EXCERPT)]
    return np.concatenate([[math.prod(tensor.shape)], np.real(flat).astype(np.float64)])


def make_trials(model: keras.Model) -> list[list[np.ndarray]]:
    """Inputs to try in turn, with ever larger sizes for free dimensions."""
    trials = []
    patterns = [tensor.shape[1:] for tensor in model.inputs]
    for free in _FREE_SIZES if any(None in pattern for pattern in patterns) else (0,):
        shapes = [tuple(size or free for size in pattern) for pattern in patterns]
        elements = sum(map(math.prod, shapes))
        rows = model.inputs[0].shape[0] or (1 if elements > _LARGE_SAMPLE else 3)
        if rows * elements > _LARGEST_SAMPLE or any(t.dtype == "string" for t in model.inputs):
            break
        trials.append(random_inputs(model, shapes, rows))
        for array in trials[-1]:
            if rows > 1 and array.ndim in (2, 3):
                array[-1, (array.shape[1] + 1) // 2 :] = 0  # padding, so that masks matter
    return trials


def compare(
    model: keras.Model, inputs: list[np.ndarray], reference: Keras2Reference
) -> float | None:
    """The error of the outputs, or None if they are random. Raises if any layer differs."""
    graph = Graph(model)
    last_use = {value_id: node for node in graph.nodes for value_id in node.inputs}
    names = {node.name.split("#")[0] for node in graph.nodes}
    slack = _16_BIT_SLACK if any("16" in tensor.dtype for tensor in graph.tensors) else 1
    errors = []
    # After a row's end, cuDNN writes zeros where the CPU repeats the last output.
    with keras.StatelessScope(), full_precision(), keras_api.cudnn(False, model), on_host(model):
        values = dict(zip(graph.inputs, map(tf.constant, inputs), strict=True))
        for node in graph.nodes:
            _run(node, values)
            name = "/".join(step.split("#")[0] for step in node.name.split("/"))
            if name + OUTPUT_SUFFIX not in names or name + OUTPUT_SUFFIX in reference.calls:
                name = name if name in reference.calls else name.removesuffix(OUTPUT_SUFFIX)
                if calls := reference.calls.get(name):
                    outputs = [excerpt(values[value_id]) for value_id in node.outputs]
                    errors.append((name, min(_error(outputs, call) for call in calls)))
            for value_id in set(node.inputs) - set(graph.outputs):
                if last_use[value_id] is node:
                    del values[value_id]
    outputs = [excerpt(values[value_id]) for value_id in graph.outputs]
    final = _error(outputs, reference.calls[""][0]) if "" in reference.calls else None
    is_wrong = (final or 0) > slack * OUTPUT_TOLERANCE  # then find the first layer that is off
    tolerance = slack * (OUTPUT_TOLERANCE if is_wrong else LAYER_TOLERANCE)
    for name, error in (*errors, (model.name, final or 0)):
        if error > tolerance:
            raise InputError(
                f"In Keras 3 the model answers differently than in Keras 2. The first layer that "
                f"differs is {name!r}, by {error:.2g} of its largest value. Write a class for that "
                "layer which computes what it did, and pass it with --custom-objects."
            )
    return final


def _run(node: Node, values: dict[int, Any]) -> None:
    def outputs(given: dict[int, Any]) -> dict[int, Any]:
        node.run(given := dict(given), False)
        return {value_id: given[value_id] for value_id in node.outputs}

    try:
        node.run(values, False)
    except (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError):
        # On a CPU, Keras 3.13 runs channels-first convolutions only under XLA.
        inputs = {value_id: values[value_id] for value_id in node.inputs}
        values.update(tf.function(outputs, jit_compile=True, autograph=False)(inputs))


def _error(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    errors = [0.0]
    for ours, theirs in zip(found, expected, strict=False):
        is_finite = np.isfinite(theirs)
        if ours[0] != theirs[0] or (np.isfinite(ours) != is_finite).any():
            return math.inf
        ours, theirs = ours[is_finite][1:], theirs[is_finite][1:]
        # A saturated sigmoid gives tiny values, whose relative error means nothing.
        errors.append(np.abs(ours - theirs).max(initial=0) / np.abs(theirs).max(initial=1e-2))
    return float(max(errors))


def on_host(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Run `model` on the CPU if it can, since the card may be full and rounds differently."""
    # With a GPU in sight, Keras leaves channels-first layers to kernels that the CPU lacks.
    layers = keras_api.all_layers(model)
    first = any(getattr(layer, "data_format", "") == "channels_first" for layer in layers)
    return contextlib.nullcontext() if first else tf.device("CPU:0")


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """A recent GPU multiplies float32 with ten bits of mantissa, unless it is told not to."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
