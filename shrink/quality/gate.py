"""The quality gate: what a lossy plan costs, and whether that is too much."""

import functools
import math
from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import deferred
from shrink.ir import probe
from shrink.ir.data import Data
from shrink.ir.samples import random_inputs
from shrink.ir.weights import is_trained
from shrink.ir.workload import Workload
from shrink.quality import scoring, training
from shrink.quality.distill import distill
from shrink.quality.training import Build

_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 5000
_COPIED_ELEMENTS = 2**28  # of the user's data, which may be a file far larger than memory
_DRIFT_ELEMENTS = 2**22
_TRIAL_STEPS = 100
_MOST_TRIAL_WEIGHTS = 10**8


@dataclass(frozen=True)
class Verdict:
    """What was not measured is None."""

    passed: bool
    metric: str | None = None
    before: float | None = None
    after: float | None = None
    relative_loss: float | None = None  # negative where the rewrite is better
    output_drift: float | None = None  # the norm of the outputs' change over that of the outputs
    notes: tuple[str, ...] = ()
    # The loss at each step of the original and the rewrite, where both were trained afresh.
    curves: tuple[tuple[float, ...], tuple[float, ...]] | None = None


def hold_out(data: Data, seed: int = 0) -> tuple[Data | None, Data]:
    """Rows for recovery, and a random fifth to score on."""
    most = max(5, _COPIED_ELEMENTS // sum(map(probe.elements, data.shapes)))
    order = np.random.default_rng(seed).permutation(data.rows)[:most]
    count = min(_MOST_HELD_OUT, math.ceil(_HELD_OUT_SHARE * len(order)))
    held, rest = order[:count], order[count:]
    return data.subset(rest) if len(rest) else None, data.subset(held)


def judge(
    original: Workload,
    rewritten: Workload,
    build: Build,
    *,
    train: Data | None,
    held_out: Data | None,
    max_quality_loss: float,
    seed: int = 0,
) -> Verdict:
    """Compare the two. Recovery may improve, in place, the weights that only `rewritten` has."""
    if held_out is None and train is not None:
        train, held_out = hold_out(train, seed)
    if not is_trained(original):
        return _judge_untrained(original, rewritten, build, train, held_out, max_quality_loss, seed)
    # Neither model trains here, so the original need not fit.
    old, new = (scoring.predictor(build(workload)) for workload in (original, rewritten))
    rows = probe.piece_rows(original) or 1
    if held_out is None:
        x = random_inputs(original.model, original.input_shapes, min(rows, 32), seed)
        drift = probe.drift(old(x), new(x))
        note = f"Quality was not measured: there is no data. On random inputs, {_moved(drift)}."
        return Verdict(math.isfinite(drift), output_drift=drift, notes=(note,))

    width = sum(probe.elements(tensor.shape) for tensor in original.model.outputs)
    compared = min(held_out.rows, max(1, _DRIFT_ELEMENTS // width), 16 * rows)

    def outputs(predict: scoring.Predict) -> list[np.ndarray]:
        made = [predict(held_out.take(piece)[0]) for piece in scoring.pieces(compared, rows)]
        return [np.concatenate(parts) for parts in zip(*made, strict=True)]

    def moved() -> float:
        return probe.drift(expected, outputs(new))

    expected = outputs(old)
    repair = functools.partial(distill, original, rewritten, build, old)
    if held_out.y is None:
        recovery = repair(train, moved, math.inf, seed) if train else None
        drift = moved()
        note = f"Quality was not measured: the data has no targets. On its rows, {_moved(drift)}."
        return Verdict(math.isfinite(drift), output_drift=drift, notes=_said(note, recovery))

    scorer = scoring.Scorer(original.model, original.compile_arguments, held_out, rows)
    before, scores = scorer.score(old), []
    if not math.isfinite(before.value):
        drift = moved()
        note = f"Quality was not measured: the original's {before.metric} is {before.value}."
        return Verdict(math.isfinite(drift), output_drift=drift, notes=(note,))

    def harm() -> float:
        scores.append(scorer.score(new))
        return scores[-1].loss_from(before)

    recovery = repair(train, harm, max_quality_loss, seed) if train else None
    after = scorer.score(new)
    if recovery:
        recovery += f" Before that, the {before.metric} was {scores[0].value:.4g}."
    coarse = "acc" in before.metric and held_out.rows * max_quality_loss < 1
    notes = _said(
        f"Scored on {held_out.rows:,} rows. If the original was trained on them, they flatter it.",
        "They are so few that one row can decide the verdict." if coarse else None,
        recovery,
    )
    loss, drift = after.loss_from(before), moved()
    passed = loss <= max_quality_loss + 1e-6  # metrics are float32
    return Verdict(passed, before.metric, before.value, after.value, loss, drift, notes)


def _judge_untrained(
    original: Workload,
    rewritten: Workload,
    build: Build,
    train: Data | None,
    held_out: Data | None,
    max_quality_loss: float,
    seed: int,
) -> Verdict:
    def unmeasured(reason: str) -> Verdict:
        return Verdict(True, notes=(f"Quality was not measured: {reason}.",))

    if held_out is None or held_out.y is None:
        return unmeasured("the weights are fresh, and there is no data with targets to train on")
    if original.model.count_params() > _MOST_TRIAL_WEIGHTS:
        return unmeasured("the weights are fresh, and the original has too many to train beside it")
    # Both train at a batch size that the original can afford.
    rows = probe.piece_rows(original)
    if not rows:
        return unmeasured("the weights are fresh, and one sample is too large for the original")
    if train is None or train.y is None:
        train, held_out = hold_out(held_out, seed)
    if train is None:
        return unmeasured("the weights are fresh, and one row is too little to train on")
    scorer = scoring.Scorer(original.model, original.compile_arguments, held_out, rows)
    size = min(original.batch_size, 4 * rows)
    deferred.materialize(original.model.variables)

    def trial(workload: Workload, steps: int) -> tuple[list[float], float]:
        workload = replace(workload, batch_size=size)
        predict = scoring.predictor(build(workload))
        with training.restored(_changing(workload.model)):
            curve = training.train(
                build, workload, train, training.batches(train.rows, size, steps, seed)
            )
            return curve, scorer.loss(predict)

    while True:
        try:
            old_curve, before = trial(original, _TRIAL_STEPS)
            break
        except tf.errors.ResourceExhaustedError:
            if size == 1:
                return unmeasured(
                    "the weights are fresh, and the original cannot train at any size"
                )
            size = max(1, size // 4)
    if not math.isfinite(before):
        return unmeasured(f"the original's loss is {before} after {len(old_curve)} steps")
    new_curve, after = trial(rewritten, len(old_curve))
    loss = scoring.Score("loss", after, False).loss_from(scoring.Score("loss", before, False))
    # Early curves differ by chance far more than any tolerance, so only a failure to learn counts.
    # They are the training losses, since moving statistics are still far off after so few steps.
    tail = max(1, len(old_curve) // 5)
    old_end, new_end = float(np.mean(old_curve[-tail:])), float(np.mean(new_curve[-tail:]))
    allowed = max((old_curve[0] - old_end) / 2, max_quality_loss * abs(old_end))
    note = (
        f"The weights are fresh, so both models trained for {len(old_curve)} steps on the same "
        f"batches of {min(size, train.rows)}, and those weights were thrown away. The original's "
        f"training loss went from {old_curve[0]:.4g} to {old_end:.4g}, and the rewrite's from "
        f"{new_curve[0]:.4g} to {new_end:.4g}. This proves little about the end of a full "
        "training: it refuses only a rewrite that makes less than half the original's progress."
    )
    curves = tuple(old_curve), tuple(new_curve)
    passed = math.isfinite(after) and new_end - old_end <= allowed
    return Verdict(passed, "loss", before, after, loss, None, (note,), curves)


def _changing(model: keras.Model) -> list[keras.Variable]:
    """All that training may change. A frozen table is too large to copy for nothing."""
    return [v for v in model.variables if v.trainable or probe.elements(v.shape) < 2**20]


def _moved(drift: float) -> str:
    return (
        f"the outputs moved by {drift:.2%}"
        if math.isfinite(drift)
        else "the outputs are not finite"
    )


def _said(*notes: str | None) -> tuple[str, ...]:
    return tuple(note for note in notes if note)
