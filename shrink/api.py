"""The public functions. `shrink/__init__.py` loads this module, and TensorFlow, on first use."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras

from shrink.errors import InputError
from shrink.options import DataSource, InputShape, Options
from shrink.pipeline.run import run
from shrink.pipeline.sizing import size_up
from shrink.progress import progress, transient_progress
from shrink.read.files.user_code import CustomObjects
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
    input_shape: InputShape | None = None,
    data: DataSource | None = None,
    validation_data: DataSource | None = None,
    device: str = "auto",
    card: str | None = None,
    reserve: str | float | None = None,
    optimizer: keras.Optimizer | str | None = None,
    loss: keras.Loss | Callable[..., object] | str | None = None,
    jit_compile: bool | None = None,
    replicas: int | None = None,
    allow: Tier = "structural",
    passes: str | Sequence[str] | None = None,
    max_slowdown: float = 3.0,
    max_quality_loss: float = 0.01,
    own_loop: bool = False,
    fresh_weights: bool = False,
    validate: bool = True,
    weights: str | os.PathLike[str] | None = None,
    custom_objects: CustomObjects = None,
    trust_code: bool = False,
    task: str | None = None,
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
    with progress(verbose) as say:
        rewritten = run(model, budget, options, say)
    for warning in report_in(rewritten)["warnings"]:
        warnings.warn(warning, ShrinkWarning, stacklevel=2)
    return rewritten


def estimate(
    model: Source,
    budget: str | float | None = None,
    *,
    batch_size: int | None = None,
    input_shape: InputShape | None = None,
    data: DataSource | None = None,
    device: str = "auto",
    card: str | None = None,
    mode: str = "train",
    reserve: str | float | None = None,
    optimizer: keras.Optimizer | str | None = None,
    loss: keras.Loss | Callable[..., object] | str | None = None,
    jit_compile: bool | None = None,
    replicas: int | None = None,
    custom_objects: CustomObjects = None,
    trust_code: bool = False,
    task: str | None = None,
) -> Estimate:
    """The peak memory of one step, what takes it, and which cards hold it. Allocates no weights."""
    options = Options(**{k: v for k, v in locals().items() if k not in ("model", "budget")})
    with transient_progress(True):
        return size_up(model, budget, options)


def report(model: keras.Model) -> Report:
    """What `rewrite` did to make `model`. It is saved with the model."""
    if not (contents := report_in(model)):
        raise InputError("This model has no report: it did not come from shrink.rewrite.")
    return Report(contents)
