"""Runs a model on a few rows, node by node, to look at the values of its tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import keras_api
from shrink.ir import reach
from shrink.ir.shapes import sample_shapes
from shrink.ir.workload import Workload
from shrink.runtime.analysis.graph import Graph, Node

# The largest tensor of one micro-batch. A probe runs beside the weights, outside any plan.
_MICRO_BATCH_ELEMENTS = 2**22
_LARGEST_SAMPLE = 2**26


def elements(shape: Sequence[int | None]) -> int:
    return math.prod(size or 1 for size in shape)


def micro_batch_rows(workload: Workload) -> int:
    """The rows in one micro-batch of a probe. 0 where even one row is too large to probe."""
    largest = max(map(elements, sample_shapes(reach.graph_of(workload), workload)))
    if largest > _LARGEST_SAMPLE:
        return 0
    if fixed := fixed_rows(workload.model):
        return fixed
    return max(1, min(_MICRO_BATCH_ELEMENTS // largest, workload.batch_size))


def fixed_rows(model: keras.Model) -> int | None:
    """The one batch size that the model takes, if it is stateful."""
    stateful = any(getattr(layer, "stateful", False) for layer in keras_api.all_layers(model))
    return model.inputs[0].shape[0] if stateful else None


def micro_batches(workload: Workload, rows: int, most: int) -> Iterator[list[np.ndarray]]:
    """The inputs of up to `rows` rows spread over the data, in at most `most` micro-batches."""
    step = micro_batch_rows(workload)
    if workload.data is not None and step:
        count = min(rows, most * step, workload.data.rows)
        if fixed_rows(workload.model):
            count = math.ceil(count / step) * step
        chosen = np.linspace(0, workload.data.rows - 1, count).astype(int)
        for start in range(0, count, step):
            yield workload.data.take(chosen[start : start + step])[0]


def run(
    graph: Graph, inputs: Sequence[np.ndarray], training: bool = False
) -> Iterator[tuple[Node, dict[int, Any]]]:
    """Each node just after it ran, with the live tensors. No state of the model changes."""
    values = {}
    for value_id, array in zip(graph.inputs, inputs, strict=True):
        tensor = graph.tensors[value_id]
        values[value_id] = keras.ops.convert_to_tensor(array, tensor.dtype)
        if values[value_id].ndim == tensor.ndim - 1:
            values[value_id] = tf.expand_dims(values[value_id], -1)
    last_use = {value_id: node for node in graph.nodes for value_id in node.inputs}
    for node in graph.nodes:
        with keras.StatelessScope():
            node.run(values, training)
        yield node, values
        for value_id in node.inputs:
            if last_use[value_id] is node and value_id not in graph.outputs:
                values.pop(value_id, None)


def run_opened(
    workload: Workload, inputs: Sequence[np.ndarray], training: bool = False
) -> Iterator[tuple[Node, dict[int, Any]]]:
    """As `run`, also through the layers inside blocks."""
    pairs = zip(inputs, workload.model.inputs, strict=True)
    shapes = [(*array.shape, 1)[: tensor.ndim] for array, tensor in pairs]
    return run(reach.graph_for(workload, shapes, training), inputs, training)


def outputs(model: keras.Model, batches: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Each of the model's outputs over all the micro-batches."""
    graph, results = Graph(model), []
    for inputs in batches:
        *_, (_, values) = run(graph, inputs)
        results.append([np.asarray(values[value_id]) for value_id in graph.outputs])
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def drift(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """The norm of the difference over that of `expected`, for the output where it is largest."""
    ratios = []
    for old, new in zip(expected, actual, strict=True):
        old, new = np.asarray(old, np.float64), np.asarray(new, np.float64)
        ratios.append(np.linalg.norm(new - old) / max(float(np.linalg.norm(old)), 1e-12))
    return float(np.max(np.nan_to_num(ratios, nan=np.inf, posinf=np.inf)))
