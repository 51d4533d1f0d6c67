"""What the tests of the lossy passes share."""

import keras
import numpy as np

from shrink.internals import deferred
from shrink.ir.workload import Workload
from shrink.read.data.matching import read_data


def workload(model, data=None, loss="mse", metrics=None, **settings):
    defaults = {"batch_size": 8, "input_shapes": tuple(t.shape[1:] for t in model.inputs)}
    return Workload(
        model=model,
        optimizer=keras.optimizers.Adam(),
        compile_arguments={"loss": loss, "metrics": metrics},
        device="cpu",
        data=None if data is None else read_data(data, model, loss=loss),
        **{**defaults, **settings},
    )


def applied(pass_, before, rung=0):
    """Apply a rewrite, or the pass's alternative of that index, as the pass manager does."""
    if isinstance(rung, int):
        rung = pass_.propose(before).rewrites[rung]
    with deferred.deferred_weights():
        after = pass_.apply(before, rung, values=True)
    deferred.materialize(after.model.variables)
    return after


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")
