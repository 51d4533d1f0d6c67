"""The loss and targets that suit a workload, and sample batches for it."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from shrink.internals import keras_api
from shrink.ir.samples import pad_some_rows, random_inputs
from shrink.ir.shapes import output_shapes, pack_batch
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


def guess_targets(workload: Workload, *, labels: bool = False) -> TargetSpecs:
    """Shaped as the outputs, or as integer labels for a sparse loss or with `labels`."""
    names = loss_names(workload.model, workload.compile_arguments.get("loss"))
    shapes = output_shapes(workload.model, workload.input_shapes)
    return tuple(
        (shape[:-1], "int32") if labels or "sparse" in name else (shape, keras.config.floatx())
        for name, shape in zip(names, shapes, strict=True)
    )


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
        if data is None:  # a task's preprocessor makes sample weights
            specs = workload.weight_specs or ()
            weights = [each and np.ones((len(rows), *each[0]), each[1]) for each in specs]
    return pack_batch(workload, inputs, targets or _random_targets(workload), weights)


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
