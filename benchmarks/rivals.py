"""What a Keras user can do today without shrink. Each takes a saved model and its batch."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from shrink.runtime.analysis.graph import Graph

Batch = tuple[Any, ...]
ACCUMULATED_PIECES = 4


def remat_scope(path: Path, batch: Batch) -> tuple[keras.Model, tf.data.Dataset]:
    with keras.RematScope("activations"):  # its other modes raise in `fit`
        return keras.saving.load_model(path), tf.data.Dataset.from_tensors(batch)


def accumulation(path: Path, batch: Batch) -> tuple[keras.Model, tf.data.Dataset]:
    """One update from smaller batches."""
    model = keras.saving.load_model(path)
    config = {**model.optimizer.get_config(), "gradient_accumulation_steps": ACCUMULATED_PIECES}
    model.compile(type(model.optimizer).from_config(config), model.loss)
    rows = len(batch[0]) // ACCUMULATED_PIECES
    return model, tf.data.Dataset.from_tensor_slices(batch).batch(rows, drop_remainder=True)


class Checkpointed(keras.Model):
    """`tf.recompute_grad` around every run of about the square root of the layers."""

    def __init__(self, inner: keras.Model) -> None:
        super().__init__()
        self.inner, self.graph, self.built = inner, Graph(inner), True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        nodes, values = self.graph.nodes, {self.graph.inputs[0]: inputs}
        length = math.ceil(math.sqrt(len(nodes)))
        last = (len(nodes) - 1) // length * length
        for start in range(0, last, length):
            taken, handed = self.graph.boundary(start, start + length)
            run = tf.recompute_grad(
                _segment(nodes[start : start + length], taken, handed, training)
            )
            values.update(zip(handed, run(*(values[slot] for slot in taken)), strict=True))
        for node in nodes[last:]:  # its gradients are due at once
            node.run(values, training)
        return values[self.graph.outputs[0]]


def _segment(nodes: Any, taken: list[int], handed: list[int], training: bool | None) -> Any:
    def run(*inputs: Any) -> list[Any]:
        values = dict(zip(taken, inputs, strict=True))
        for node in nodes:
            node.run(values, training)
        return [values[slot] for slot in handed]

    return run


def recompute_grad(path: Path, batch: Batch) -> tuple[keras.Model, tf.data.Dataset]:
    plain = keras.saving.load_model(path)
    model = Checkpointed(plain)
    model.compile(type(plain.optimizer).from_config(plain.optimizer.get_config()), plain.loss)
    return model, tf.data.Dataset.from_tensors(batch)


RIVALS: dict[str, Callable[[Path, Batch], tuple[keras.Model, tf.data.Dataset]]] = {
    "RematScope": remat_scope,
    "recompute_grad": recompute_grad,
    "accumulation": accumulation,
}
