"""The public functions. `shrink/__init__.py` loads this module, and TensorFlow, on first use."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import keras

from shrink import card as cards
from shrink.errors import InputError
from shrink.internals import deferred
from shrink.options import Options
from shrink.pipeline.run import Run
from shrink.pipeline.sizing import size_up
from shrink.progress import progress
from shrink.read.frontend import read_job
from shrink.read.model import open_model
from shrink.reporting.estimate import Estimate
from shrink.reporting.report import Report
from shrink.runtime.model import report_in
from shrink.runtime.outgrown import ShrinkWarning
from shrink.tiers import Tier

Source: TypeAlias = keras.Model | str | os.PathLike[str]


def rewrite(
    model: Source,
    budget: str | float | None = None,
    *,
    batch_size: int | None = None,
    input_shape: Any = None,
    data: Any = None,
    validation_data: Any = None,
    device: str = "auto",
    card: str | None = None,
    reserve: str | float | None = None,
    optimizer: Any = None,
    loss: Any = None,
    jit_compile: bool | None = None,
    replicas: int | None = None,
    allow: Tier = "structural",
    passes: str | Sequence[str] | None = None,
    max_slowdown: float = 3.0,
    max_quality_loss: float = 0.01,
    fresh_weights: bool = False,
    validate: bool = True,
    weights: str | os.PathLike[str] | None = None,
    custom_objects: Any = None,
    trust_code: bool = False,
    mode: str = "train",
    verbose: bool = True,
) -> keras.Model:
    """A compiled model that trains within `budget`, changed as little as possible.

    `model` is a Keras model, or a path as the command takes it. Without a budget, the plan is for
    the card in sight, or the one that `card` names. The result shares every weight that no pass
    changed with `model`, and with it the optimizer's state. The keywords are the command's flags:
    see docs/reference.md. With `mode="infer"`, the budget is met by the file that `export_onnx`
    writes for the result.

    Raises `BudgetError` if no plan fits, and `ValidationError` if none that fits passes its checks.
    """
    options = Options(**{k: v for k, v in locals().items() if k not in ("model", "budget")})
    gpu = cards.find(card, options.device, budget)
    size = cards.resolve_budget(budget, gpu)
    with progress(verbose) as say:
        job = read_job(model, options, gpu)
        if mode == "train":
            return Run(job, size, options, say).finish(in_users_process=True)
        # Training needs no onnx, which a notebook may be unable to import until it restarts.
        from shrink.inference.rewrite import plan_inference

        say("Planning and exporting for inference")
        with tempfile.TemporaryDirectory(prefix="shrink-") as folder:
            planned = plan_inference(job, size, options, Path(folder, "model.onnx"))
    for alert in report_in(planned)["warnings"]:
        warnings.warn(alert, ShrinkWarning, stacklevel=2)
    return planned


def estimate(
    model: Source,
    budget: str | float | None = None,
    *,
    batch_size: int | None = None,
    input_shape: Any = None,
    data: Any = None,
    device: str = "auto",
    card: str | None = None,
    mode: str = "train",
    reserve: str | float | None = None,
    optimizer: Any = None,
    loss: Any = None,
    jit_compile: bool | None = None,
    replicas: int | None = None,
    custom_objects: Any = None,
    trust_code: bool = False,
) -> Estimate:
    """The peak memory of one step, what takes it, and which cards hold it. Allocates no weights."""
    options = Options(**{k: v for k, v in locals().items() if k not in ("model", "budget")})
    gpu = cards.find(card, options.device, budget)
    size = cards.budget_if_any(budget, gpu)
    with progress(False):
        return size_up(read_job(model, options, gpu, values=False), size, options)


def load(
    path: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    custom_objects: Any = None,
    trust_code: bool = False,
) -> keras.Model:
    """Open a rewritten model, or any other that the command reads, as a Keras 3 model."""
    opened = open_model(path, weights=weights, custom_objects=custom_objects, trust_code=trust_code)
    deferred.materialize(opened.model.variables)
    for note in opened.warnings:
        warnings.warn(note, ShrinkWarning, stacklevel=2)
    return opened.model


def report(model: keras.Model) -> Report:
    """What `rewrite` did to make `model`. It is saved with the model."""
    if not (contents := report_in(model)):
        raise InputError("This model has no report: it did not come from shrink.rewrite.")
    return Report(contents)
