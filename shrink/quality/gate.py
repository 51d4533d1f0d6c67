"""Measures a lossy training plan for the quality gate, after distillation has repaired it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import deferred, keras_api
from shrink.ir import probe
from shrink.ir.data import Data
from shrink.ir.host_weights import is_on_host
from shrink.ir.samples import random_inputs
from shrink.ir.shapes import output_shapes
from shrink.ir.weights import is_trained
from shrink.ir.workload import Workload
from shrink.quality import scoring, training
from shrink.quality.distill import distill
from shrink.quality.training import Build
from shrink.quality.verdict import Verdict, decide, drift

_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 5000
_COPIED_ELEMENTS = 2**28  # of the user's data, which may be a file far larger than memory
_DRIFT_ELEMENTS, _DRIFT_BATCHES = 2**22, 16  # the most outputs that are compared
_TRIAL_STEPS = 100
_MOST_TRIAL_WEIGHTS = 10**8
_MOST_MULTIPLICATIONS = 5e12  # for a perplexity: a few minutes on a laptop's processor


def hold_out(data: Data, seed: int = 0) -> tuple[Data | None, Data]:
    """Rows for distillation, and a random fifth to score on."""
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
    """Compare the two. Distillation may change the weights that only `rewritten` has."""
    if original.own_step is not None:
        original, rewritten = _by_its_call(original), _by_its_call(rewritten)
    if held_out is None and train is not None:
        train, held_out = hold_out(train, seed)
    if not is_trained(original):
        return _judge_untrained(original, rewritten, build, train, held_out, max_quality_loss, seed)
    # Neither model trains here, so the original need not fit.
    old, new = (scoring.predictor(build(workload)) for workload in (original, rewritten))
    rows = probe.micro_batch_rows(original) or 1
    if held_out is None:
        x = random_inputs(original.model, original.input_shapes, min(rows, 32), seed)
        made, expected = ([np.asarray(output) for output in run(x)] for run in (new, old))
        return decide(made, expected, None, max_quality_loss, inputs="random inputs", strict=False)

    sample, shapes = held_out, output_shapes(original.model, original.input_shapes)
    width = sum(map(probe.elements, shapes))
    compared = min(held_out.rows, max(1, _DRIFT_ELEMENTS // width), _DRIFT_BATCHES * rows)

    def outputs(predict: scoring.Predict) -> list[np.ndarray]:
        made = [predict(sample.take(batch)[0]) for batch in scoring.slices(compared, rows)]
        return [np.concatenate(parts) for parts in zip(*made, strict=True)]

    def repair(quality_loss: Callable[[], float], enough: float) -> str | None:
        if train is None:
            return None
        return distill(original, rewritten, build, old, train, quality_loss, enough, seed)

    expected, scores, repaired = outputs(old), None, None
    if held_out.y is None:
        repaired = repair(lambda: drift(outputs(new), expected), math.inf)
    else:
        arguments = original.compile_arguments
        scorer = scoring.PerplexityScorer.for_model(original.model, arguments, held_out, rows)
        if isinstance(scorer, scoring.PerplexityScorer):
            held_out = scorer.data = _affordable(held_out, original)
        before, history = scorer.score(old), []

        def quality_loss() -> float:
            history.append(scorer.score(new))
            return history[-1].loss_from(before)

        if math.isfinite(before.value) and (repaired := repair(quality_loss, max_quality_loss)):
            repaired += f" Before that, the {before.metric} was {history[0].value:.4g}."
        scores = before, scorer.score(new)
    inputs = f"{held_out.rows:,} held-out rows" if scores else "the data"
    verdict = decide(outputs(new), expected, scores, max_quality_loss, inputs=inputs, strict=False)
    note = verdict.summary
    if verdict.metric:
        note += " If the original was trained on those rows, they flatter it."
        if "acc" in verdict.metric and held_out.rows * max_quality_loss < 1:
            note += " They are so few that one row can decide the verdict."
    return replace(verdict, notes=(note, repaired) if repaired else (note,))


def _affordable(data: Data, workload: Workload) -> Data:
    """The first rows, for a language model whose original may have to run on the host."""
    work = workload.model.count_params() * max(map(probe.elements, workload.input_shapes))
    rows = max(1, int(_MOST_MULTIPLICATIONS // work))
    return data if data.rows <= rows else data.subset(np.arange(rows))


def _by_its_call(workload: Workload) -> Workload:
    """A step of the user's cannot be given other targets. Keras's runs here, without the plan."""
    graph: Any = keras_api.functional(workload.model)
    rows = min(workload.batch_size, probe.micro_batch_rows(workload) or 1)
    plain = replace(workload, own_step=None, step_data=None, wraps_call=False, batch_size=rows)
    return replace(plain, model=keras.Model(graph.input, graph.output))


def _judge_untrained(
    original: Workload,
    rewritten: Workload,
    build: Build,
    train: Data | None,
    held_out: Data | None,
    max_quality_loss: float,
    seed: int,
) -> Verdict:
    """Fresh weights have no score to keep, so train both briefly and compare their progress."""

    def unmeasured(why: str) -> Verdict:
        return Verdict(
            True, notes=(f"Quality was not measured: the weights are fresh, and {why}.",)
        )

    if held_out is None or held_out.y is None:
        return unmeasured("there is no data with targets to train on")
    is_off_card = any(map(is_on_host, original.model.weights))
    if is_off_card or original.model.count_params() > _MOST_TRIAL_WEIGHTS:
        return unmeasured("the original has too many to train beside it")
    # Both train at a batch size that the original can afford.
    rows = probe.micro_batch_rows(original)
    if not rows:
        return unmeasured("one sample is too large for the original")
    if train is None or train.y is None:
        train, held_out = hold_out(held_out, seed)
    if train is None:
        return unmeasured("one row is too little to train on")
    scorer = scoring.Scorer(original.model, original.compile_arguments, held_out, rows)
    size = min(original.batch_size, 4 * rows)
    deferred.materialize(original.model.variables)

    def trial(workload: Workload, steps: int) -> tuple[list[float], float]:
        workload = replace(workload, batch_size=size)
        predict = scoring.predictor(build(workload))
        with training.restored(training.may_change(workload.model.variables)):
            batches = training.batches(train.rows, size, steps, seed)
            return training.train(build, workload, train, batches), scorer.loss(predict)

    while True:
        try:
            old_curve, before = trial(original, _TRIAL_STEPS)
            break
        except tf.errors.ResourceExhaustedError:
            if size == 1:
                return unmeasured("the original cannot train at any size")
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
