"""Knowledge distillation: fine-tune the layers that a rewrite made to imitate the original."""

import math
from collections.abc import Callable
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import keras_fit
from shrink.ir import edit
from shrink.ir.data import Data
from shrink.ir.probe import elements
from shrink.ir.workload import Workload
from shrink.quality import scoring, training

_EPOCHS = 8
_FEWEST_STEPS, _MOST_STEPS = 100, 600
_TARGET_ELEMENTS = 2**27  # of the original's outputs, kept on the host


def distill(
    original: Workload,
    rewritten: Workload,
    build: training.Build,
    teacher: scoring.Predict,
    data: Data,
    quality_loss: Callable[[], float],
    tolerance: float,
    seed: int,
) -> str | None:
    """Keep the weights with the least `quality_loss()`, and say how. Stops at `tolerance`."""
    weights = [w for w in edit.own_weights(rewritten.model, original.model) if w.trainable]
    if not weights or (least := quality_loss()) <= 0:
        return None
    targets = _teacher_outputs(teacher, data, original.batch_size)
    rows = len(targets[0])
    steps = min(_MOST_STEPS, max(_FEWEST_STEPS, _EPOCHS * rows // rewritten.batch_size))
    losses = [_imitation_loss(array, rewritten) for array in targets]
    imitating = replace(
        rewritten, compile_arguments={"loss": scoring.as_outputs(rewritten.model, losses)}
    )
    # The user's learning rate suited training from scratch, and may be too high for a repair.
    attempts: list[tuple[list[np.ndarray] | None, float]] = [(targets, 1.0), (targets, 0.1)]
    if data.y is not None:
        attempts.append((None, 0.3))  # towards the labels
    best, done = training.SavedWeights(weights), []
    for wanted, share in attempts:
        workload = replace(
            rewritten if wanted is None else imitating,
            optimizer=_annealed(rewritten.optimizer, share, steps),
        )
        schedule = training.batches(rows, rewritten.batch_size, steps, seed)
        try:
            with training.only_training(rewritten.model, weights):
                taken = len(training.train(build, workload, data, schedule, wanted))
            reached = quality_loss()
        except tf.errors.ResourceExhaustedError:
            best.restore()
            return "Fine-tuning ran out of memory beside the original model, and was cut short."
        if reached < least:
            least, best = reached, training.SavedWeights(weights)
            goal = "original's outputs" if wanted else "labels"
            done.append(f"{taken} steps towards the {goal}")
        else:
            best.restore()
        if least <= tolerance:
            break
    if not done:
        return "Fine-tuning the new layers did not help, so they keep the weights carried over."
    return f"The new layers were fine-tuned for {', then '.join(done)}."


def _teacher_outputs(teacher: scoring.Predict, data: Data, batch_size: int) -> list[np.ndarray]:
    """The original's outputs for the first rows: as many as are used and fit on the host."""
    made, size = [], 0
    for rows in scoring.slices(min(data.rows, _MOST_STEPS * batch_size), batch_size):
        made.append([np.asarray(output) for output in teacher(data.take(rows)[0])])
        size += sum(elements(output.shape) for output in made[-1])
        if size > _TARGET_ELEMENTS:
            break
    return [np.concatenate(parts) for parts in zip(*made, strict=True)]


def _imitation_loss(targets: np.ndarray, workload: Workload) -> str:
    if targets.min() >= 0 and targets.max() <= 1:
        if targets.shape[-1] > 1 and np.allclose(targets.sum(axis=-1), 1, atol=1e-3):
            return "categorical_crossentropy"
        if "binary" in str(workload.compile_arguments.get("loss")).lower():
            return "binary_crossentropy"
    return "mean_squared_error"


def _annealed(optimizer: keras.Optimizer, share: float, steps: int) -> keras.Optimizer:
    """The same optimizer, so the same memory, with a warm-up and a cosine decay."""
    warmup = math.ceil(steps / 10)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=share * _highest_rate(optimizer), warmup_steps=warmup
    )
    annealed = keras_fit.copy_optimizer_settings(optimizer)
    annealed.learning_rate = rate
    return annealed


def _highest_rate(optimizer: keras.Optimizer) -> float:
    schedule = keras_fit.learning_rate_setting(optimizer)
    if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return float(optimizer.learning_rate)
    steps = (tf.constant(n, optimizer.iterations.dtype) for n in (0, 10, 100, 1000, 10_000))
    return max(filter(math.isfinite, (float(schedule(step)) for step in steps)), default=0.0)
