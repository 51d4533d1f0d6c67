"""Brief training runs, which put back the weights that they were not meant to change."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from shrink.errors import ShrinkError, first_line
from shrink.internals import hub, keras_api
from shrink.internals.keras_api import set_own_trainable
from shrink.ir.data import Data
from shrink.ir.host_weights import put_back
from shrink.ir.workload import Workload
from shrink.quality import scoring
from shrink.runtime.memory import donation

# Gives a compiled model over the workload's layers, with a fresh optimizer, within the budget.
Build = Callable[[Workload], keras.Model]

_LONGEST_SECONDS = 90
_LARGEST_STATE = 2**20  # elements


def batches(rows: int, batch_size: int, steps: int, seed: int) -> Iterator[np.ndarray]:
    """Shuffled row numbers, always a full batch, so that the step is traced once."""
    rng, size = np.random.default_rng(seed), min(batch_size, rows)
    for step in range(steps):
        place = step % (rows // size)
        if place == 0:
            order = rng.permutation(rows)
        yield order[place * size : (place + 1) * size]


def train(
    build: Build,
    workload: Workload,
    data: Data,
    schedule: Iterable[np.ndarray],
    targets: Sequence[np.ndarray] | None = None,
) -> list[float]:
    """The loss of each step, towards `targets` or else the labels. Ends early if it takes long."""
    model, losses, deadline = build(workload), [], time.monotonic() + _LONGEST_SECONDS
    try:
        for rows in schedule:
            x, y = data.take(rows)
            wanted = y if targets is None else [array[rows] for array in targets]
            model.reset_metrics()
            with donation.guarded(model), hub.without_preprocessing(model):
                logs = model.train_on_batch(
                    scoring.as_inputs(workload.model, x),
                    scoring.as_outputs(workload.model, wanted or ()),
                    scoring.weights(workload.model, data, rows) if targets is None else None,
                    return_dict=True,
                )
            losses.append(float(logs["loss"]))
            if time.monotonic() > deadline or not np.isfinite(losses[-1]):
                break
    finally:
        model.reset_metrics()
        # The next model needs the room that this one's optimizer takes.
        del model
        gc.collect()
    return losses


class SavedWeights:
    """The values of some variables, kept on the host."""

    def __init__(self, variables: Iterable[keras.Variable]) -> None:
        self._saved = [(variable, variable.numpy()) for variable in variables]

    def restore(self) -> None:
        try:
            put_back(self._saved)
        except tf.errors.OpError as error:  # no caller may take this for a failed trial
            raise ShrinkError(
                f"The weights could not be put back after a trial: {first_line(error)} "
                "Do not train this model. Build or load it again."
            ) from None


def may_change(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    """What training may change. A large frozen weight is not state, and is costly to copy."""
    return [v for v in variables if v.trainable or np.prod(v.shape) < _LARGEST_STATE]


@contextlib.contextmanager
def restored(variables: Iterable[keras.Variable]) -> Iterator[None]:
    snapshot = SavedWeights(variables)
    try:
        yield
    finally:
        snapshot.restore()


@contextlib.contextmanager
def only_training(model: keras.Model, weights: Sequence[keras.Variable]) -> Iterator[None]:
    """Inside, `weights` are the only variables of `model` that training changes for good."""
    own = set(map(id, weights))
    others = [variable for variable in model.variables if id(variable) not in own]
    frozen = [variable for variable in others if variable.trainable]
    # A frozen BatchNormalization keeps its statistics. Other state is put back afterwards.
    layers = [
        layer
        for layer in keras_api.all_layers(model)
        if layer.trainable and layer.weights and own.isdisjoint(map(id, layer.weights))
    ]
    state = may_change(variable for variable in others if not variable.trainable)

    def set_trainable(trainable: bool) -> None:
        for variable in frozen:
            variable.trainable = trainable
        for layer in layers:
            set_own_trainable(layer, trainable)

    set_trainable(False)
    try:
        with restored(state):
            yield
    finally:
        set_trainable(True)
