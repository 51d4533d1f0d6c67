"""What the lossy passes cost in quality, on real data and on rows that shrink never sees.

    python benchmarks/quality.py                      # every row, three seeds
    python benchmarks/quality.py low-rank --seeds 1

Prints a Markdown table, and exits 1 if a row misses its goal. Needs the `bench` extra.
"""

import os

# Set before TensorFlow loads. The GPU's allocator on the CPU makes peaks measurable.
os.environ.update(
    TF_CPP_MIN_LOG_LEVEL="3",
    TF_CPU_ALLOCATOR_USE_BFC="true",
    TF_ENABLE_ONEDNN_OPTS="0",
    CUDA_VISIBLE_DEVICES="",
)

import argparse
import gc
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from quality_tasks import CNN, DENOISER, MLP, Task, resized, uniform_svd

import shrink

# The plan aims this far under a row's limit, since the limit is on the measured peak.
_AIM = 0.95


@dataclass(frozen=True)
class Outcome:
    """Of one seed."""

    before: float
    after: float
    peak: float  # measured, as a share of the original's
    plan: str
    rivals: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    task: Task
    run: Callable[[Task, int, Any], Outcome]
    most_peak: float | None
    most_loss: float


def measured_peak(task: Task, model: keras.Model) -> int:
    """The weights, and all that two training steps allocate. The weights are put back."""
    weights, config = model.get_weights(), model.get_compile_config()
    model.compile_from_config(config)  # a fresh optimizer, so that its state is counted
    x, y = (array[: task.batch_size] for array in task.data().train)
    gc.collect()
    resident = tf.config.experimental.get_memory_info("CPU:0")["current"]
    # Some versions of Keras build the optimizer when they compile.
    resident -= sum(variable.numpy().nbytes for variable in model.optimizer.variables)
    tf.config.experimental.reset_memory_stats("CPU:0")
    for _ in range(2):
        model.train_on_batch(x, y)
    peak = tf.config.experimental.get_memory_info("CPU:0")["peak"]
    model.set_weights(weights)
    return int(peak - resident + sum(weight.nbytes for weight in weights))


def rewritten(task: Task, model: keras.Model, share: float | None, **options: Any) -> keras.Model:
    """Rewrite for `share` of the model's peak or, without one, for the least within reach."""
    options = {"batch_size": task.batch_size, "device": "cpu", "reserve": 0, **options}
    options["verbose"] = False
    if share:
        peak = shrink.estimate(model, batch_size=task.batch_size, device="cpu").peak_bytes
        limit = int(_AIM * share * peak)  # validation needs room beyond it, for fragmentation
        return shrink.rewrite(model, 2 * limit, **{**options, "reserve": limit})
    # That is planned for a GPU: on a CPU, float16 saves too little to be chosen.
    options["device"] = "gpu"
    try:
        return shrink.rewrite(model, "1kB", **options)
    except shrink.BudgetError as error:
        return shrink.rewrite(model, error.smallest_bytes, **options)


def outcome(task: Task, model: keras.Model, small: keras.Model, **rivals: keras.Model) -> Outcome:
    scores = {name.replace("_", " "): task.score(rival) for name, rival in rivals.items()}
    before, after = task.score(model), task.score(small)
    report = shrink.report(small).to_dict()
    plan = " + ".join(applied["name"] for applied in report["passes"])
    # Validation's fresh process, where there was one, has none of this one's holes.
    peak = report["validation"]["measured_peak_bytes"] or measured_peak(task, small)
    return Outcome(before, after, peak / measured_peak(task, model), plan, scores)


def gated(task: Task) -> dict[str, Any]:
    return {"data": task.data().train, "validation_data": task.data().validation}


def low_rank(task: Task, seed: int, share: float) -> Outcome:
    model = task.trained(seed)
    small = rewritten(task, model, share, passes=["low-rank"], **gated(task))
    return outcome(task, model, small, plain_SVD=uniform_svd(model, small.count_params()))


def early_pool(task: Task, seed: int, share: float) -> Outcome:
    model = task.trained(seed)
    small = rewritten(task, model, share, passes=["early-pool"], **gated(task))

    def peak(candidate: keras.Model) -> int:
        return int(shrink.estimate(task.compiled(candidate), batch_size=task.batch_size).peak_bytes)

    limit = _AIM * share * shrink.estimate(model, batch_size=task.batch_size).peak_bytes
    side = next(side for side in range(26, 6, -2) if peak(resized(model, side)) <= limit)
    keras.utils.set_random_seed(seed)
    retrained = task.fit(task.compiled(keras.models.clone_model(resized(model, side))), seed)
    rivals = {"resized_input": resized(model, side), "resized_and_trained_anew": retrained}
    return outcome(task, model, small, **rivals)


def from_scratch(**options: Any) -> Callable[[Task, int, Any], Outcome]:
    """Rewrite before training. Both models start from the same weights and see the same batches."""

    def run(task: Task, seed: int, share: float) -> Outcome:
        small = rewritten(task, task.fresh(seed), share, fresh_weights=True, **options)
        return outcome(task, task.trained(seed), task.fit(small, seed))

    return run


def float16(task: Task, seed: int, share: None) -> Outcome:
    model = task.trained(seed)
    small = rewritten(task, model, share, passes=["float16"], **gated(task))
    return outcome(task, model, small)


def int8(task: Task, seed: int, share: None) -> Outcome:
    model = keras.models.clone_model(task.trained(seed))
    model.set_weights(task.trained(seed).get_weights())
    for layer in model.layers[:-1]:
        layer.trainable = False
    small = rewritten(task, task.compiled(model), share, passes=["int8"], **gated(task))
    return outcome(task, model, small)


ROWS = {
    "low-rank": Row(MLP, low_rank, 0.15, 1.0),
    "early-pool": Row(CNN, early_pool, 0.5, 1.0),
    "optimizer-state": Row(MLP, from_scratch(passes=["optimizer-state"]), 0.65, 0.5),
    "float16": Row(CNN, float16, None, 0.5),
    "int8": Row(CNN, int8, None, 0.5),
    "planner": Row(DENOISER, from_scratch(), 0.25, 0.3),
}


def summarise(name: str, row: Row, outcomes: list[Outcome]) -> tuple[str, list[str]]:
    """The row of the table, and the goals that it misses."""
    before, after = (np.mean([getattr(o, when) for o in outcomes]) for when in ("before", "after"))
    peak = max(o.peak for o in outcomes)
    rivals = {rival: np.mean([o.rivals[rival] for o in outcomes]) for rival in outcomes[0].rivals}
    misses = [f"worse than {rival}" for rival, score in rivals.items() if score > after]
    if row.most_peak and peak > row.most_peak:
        misses.append("peak")
    if not before - after <= row.most_loss:
        misses.append("quality")
    cells = (
        name,
        row.task.name,
        ", ".join(sorted({o.plan for o in outcomes})),
        f"{peak:.2f} ({row.most_peak or 'any'})",
        f"{before:.2f}",
        f"{after:.2f}",
        f"{before - after:.2f} ({row.most_loss}) {row.task.unit}",
        ", ".join(f"{o.before - o.after:.2f}" for o in outcomes),
        "; ".join(f"{rival} {score:.2f}" for rival, score in rivals.items()),
    )
    return f"| {' | '.join(cells)} |", [f"{name}: {miss}" for miss in misses]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    # One region, as on a GPU. An allocator that grows piecemeal pads tensors by up to half.
    tf.raw_ops.Empty(shape=[2**12, 2**20], dtype=tf.uint8)
    tf.get_logger().setLevel("ERROR")
    heads = [
        "Row",
        "Model",
        "Plan",
        "Peak (limit)",
        "Before",
        "After",
        "Loss (limit)",
        "By seed",
        "Rivals",
    ]
    print(f"| {' | '.join(heads)} |\n|{' --- |' * len(heads)}", flush=True)
    missed = []
    for name in args.rows or ROWS:
        row = ROWS[name]
        outcomes = [row.run(row.task, seed, row.most_peak) for seed in range(args.seeds)]
        line, misses = summarise(name, row, outcomes)
        print(line, flush=True)
        missed += misses
    for miss in missed:
        print(f"Missed: {miss}", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
