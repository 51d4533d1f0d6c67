"""The batches that a workload trains on: their shapes, and random ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import keras_api
from shrink.ir.samples import pad_some_rows, random_inputs
from shrink.ir.workload import Workload
from shrink.runtime.analysis.graph import Graph, pack_outputs

TargetSpecs = tuple[tuple[tuple[int, ...], str], ...]


def suitable_loss(model: keras.Model) -> Any:
    """A loss for each output, judged by the activation that makes it."""
    graph = Graph(model)
    makers = {value_id: node.operation for node in graph.nodes for value_id in node.outputs}

    def suited(value_id: int) -> str:
        maker = makers.get(value_id)
        maker = maker.layer if isinstance(maker, keras.layers.TimeDistributed) else maker
        name = getattr(getattr(maker, "activation", None), "__name__", type(maker).__name__).lower()
        if name == "softmax":
            return "sparse_categorical_crossentropy"
        return "binary_crossentropy" if name == "sigmoid" else "mean_squared_error"

    losses = [suited(value_id) for value_id in graph.outputs]
    return losses[0] if len(set(losses)) == 1 else pack_outputs(model, losses)


def loss_names(model: keras.Model, loss: Any) -> list[str]:
    """For each output, its loss's name in lower case and without underscores."""
    graph: Any = keras_api.functional(model)
    if isinstance(loss, Mapping):
        keys = [path[-1:] for path, _ in keras.tree.flatten_with_path(graph.output)]
        names = zip(keys, graph.output_names, strict=True)
        losses = [loss.get(key[0] if key and key[0] in loss else name) for key, name in names]
    else:
        losses = keras.tree.flatten(loss)
        losses = losses if len(losses) == len(model.outputs) else losses[:1] * len(model.outputs)
    texts = (
        getattr(item, "__name__", item if isinstance(item, str) else type(item).__name__)
        for item in losses
    )
    return [text.lower().replace("_", "") for text in texts]


def output_shapes(
    model: keras.Model, input_shapes: Sequence[tuple[int, ...]]
) -> list[tuple[int, ...]]:
    shapes = [tuple(tensor.shape[1:]) for tensor in model.outputs]
    if any(None in shape for shape in shapes):
        pairs = zip(input_shapes, model.inputs, strict=True)
        specs = [tf.TensorSpec((t.shape[0] or 2, *shape), t.dtype) for shape, t in pairs]
        call = tf.function(lambda inputs: model(pack_inputs(model, inputs)), autograph=False)
        outputs = keras.tree.flatten(call.get_concrete_function(specs).structured_outputs)
        shapes = [tuple(size or 1 for size in output.shape[1:]) for output in outputs]
    return shapes


def guess_targets(workload: Workload, *, labels: bool = False) -> TargetSpecs:
    """Shaped as the outputs, or as integer labels for a sparse loss or with `labels`."""
    names = loss_names(workload.model, workload.compile_arguments.get("loss"))
    return tuple(
        (shape[:-1], "int32") if labels or "sparse" in name else (shape, keras.config.floatx())
        for name, shape in zip(
            names, output_shapes(workload.model, workload.input_shapes), strict=True
        )
    )


def pack_inputs(model: keras.Model, inputs: Sequence[Any]) -> Any:
    graph: Any = keras_api.functional(model)
    return keras.tree.pack_sequence_as(graph.input, list(inputs))


def _pack_batch(workload: Workload, inputs: Any, targets: Any, weights: Any) -> Any:
    """As `fit` hands a batch to a step."""

    def as_outputs(values: Any) -> Any:
        same_count = len(values) == len(workload.model.outputs)
        return pack_outputs(workload.model, values) if same_count else tuple(values)

    y = as_outputs(targets) if targets else None
    weight = (
        (weights[0] if len(weights) == 1 else as_outputs(weights)) if targets and weights else None
    )
    parts = keras.tree.lists_to_tuples((pack_inputs(workload.model, inputs), y, weight))
    return keras.utils.pack_x_y_sample_weight(*parts)


def batch_specs(workload: Workload) -> Any:
    def spec(shape: Any, dtype: str) -> tf.TensorSpec:
        return tf.TensorSpec((workload.batch_size, *shape), dtype)

    if workload.step_data is not None:
        return keras.tree.map_structure(lambda c: c and spec(c.shape, c.dtype), workload.step_data)
    pairs = zip(workload.input_shapes, workload.model.inputs, strict=True)
    targets, weights = (
        [each and spec(*each) for each in specs or ()]
        for specs in (workload.target_specs, workload.weight_specs)
    )
    return _pack_batch(workload, [spec(shape, t.dtype) for shape, t in pairs], targets, weights)


def sample_batch(workload: Workload) -> Any:
    """One batch of the user's data where that has the workload's shapes, or else a random one."""
    rows, data, weights = np.arange(workload.batch_size), workload.data, []
    if workload.step_data is not None:
        return keras.tree.map_structure(
            lambda column: column and column.take(rows % column.array.shape[0]), workload.step_data
        )
    if data is not None and data.shapes == workload.input_shapes:
        inputs, targets = data.take(rows % data.rows)
        given = keras.tree.flatten(data.sample_weight) if workload.weight_specs else []
        weights = [None if each is None else each[rows % data.rows] for each in given]
    else:
        inputs, targets = random_inputs(workload.model, workload.input_shapes, len(rows)), None
        pad_some_rows(workload.model, inputs)
    return _pack_batch(workload, inputs, targets or _random_targets(workload), weights)


def _random_targets(workload: Workload) -> list[np.ndarray]:
    rng, model, targets = np.random.default_rng(1), workload.model, []
    names = loss_names(model, workload.compile_arguments.get("loss"))
    for (shape, dtype), name, output in zip(
        workload.target_specs or (), names, model.outputs, strict=False
    ):
        size = (workload.batch_size, *shape)
        if np.dtype(dtype).kind in "iub" or "sparse" in name:
            values: Any = rng.integers(max(output.shape[-1] or 2, 2), size=size)
        elif "categorical" in name:
            values = np.arange(size[-1]) == rng.integers(size[-1], size=(*size[:-1], 1))
        else:
            values = rng.random(size, dtype=np.float32)
        targets.append(values.astype(dtype, copy=False))
    return targets
