"""The CPU time that planning takes, as ratios within one run.

    python benchmarks/planning.py [ROW ...] [--models NAME ...] [--baseline DIR]

trace     `estimate`, and `rewrite` without validation, against Keras's own trace of the step.
refusal   An impossible budget, against an easy plan.
tight     The smallest budget that a refusal names.
command   The README's command with its workers, against the checkout of shrink in --baseline.

hub_bert needs the `hub` extra. Plans are for a GPU, and budgets are shares of the plain peak.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import tomllib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
COMMAND = ["models/denoiser.py", "--budget", "8GB", "--batch-size", "24", "--device", "gpu"]
MODELS = {
    "trace": ("DenseNet121", "EfficientNetB4", "hub_bert"),
    "refusal": ("conv50", "dense50", "conv14"),
    "tight": ("conv14",),
}
REAL_PLAN, EASY, IMPOSSIBLE = 1 / 3, 0.6, 0.001


def build(name: str) -> Any:
    import keras
    from custom_workloads import hub_bert
    from keras import layers
    from workloads import Case

    def convolutions(width: int, count: int) -> list[keras.Layer]:
        return [layers.Conv2D(width, 3, padding="same", activation="relu") for _ in range(count)]

    def classifier(shape: tuple[int, ...], body: list[keras.Layer]) -> keras.Model:
        pool = layers.GlobalAveragePooling2D if len(shape) == 3 else layers.GlobalAveragePooling1D
        return keras.Sequential([keras.Input(shape), *body, pool(), layers.Dense(10, "softmax")])

    if name == "hub_bert":
        return hub_bert(False)
    if name == "conv50":
        model = classifier((64, 64, 3), convolutions(32, 48))
    elif name == "dense50":
        model = classifier((128, 256), [layers.Dense(256, "relu") for _ in range(48)])
    elif name == "conv14":
        stages = ([*convolutions(width, 2), layers.MaxPooling2D()] for width in (32, 64, 128, 256))
        model = classifier((256, 256, 3), [layer for stage in stages for layer in stage])
    else:
        model = getattr(keras.applications, name)(weights=None)
    model.compile("adam", "sparse_categorical_crossentropy")
    return Case(model, 32, classes=model.output_shape[-1])


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    started = time.process_time()
    result = function()
    return time.process_time() - started, result


def planning(case: Any) -> tuple[Callable[[], int], Callable[[float], Any]]:
    """Functions for the plain peak, and for a budget's passes or else the smallest budget."""
    import shrink
    import shrink.api  # so that no timing includes the import

    options = {"batch_size": case.batch_size, "device": "gpu", "data": case.data, "reserve": 0}

    warnings.simplefilter("ignore", shrink.ShrinkWarning)

    def plan(budget: float) -> Any:
        try:
            model = shrink.rewrite(case.model, budget, validate=False, verbose=False, **options)
        except shrink.BudgetError as error:
            return error.smallest_bytes
        return ", ".join(each["name"] for each in shrink.report(model).to_dict()["passes"])

    return lambda: shrink.estimate(case.model, **options).peak_bytes, plan


def trace(name: str) -> None:
    import tensorflow as tf

    case = build(name)
    model, (estimate, plan) = case.model, planning(case)
    model.optimizer.build(model.trainable_variables)
    batch = tf.nest.map_structure(lambda a: tf.TensorSpec(a.shape, a.dtype), case.batch())
    keras_seconds, _ = timed(lambda: tf.function(model.train_step).get_concrete_function(batch))
    estimating, peak = timed(estimate)
    rewriting, passes = timed(lambda: plan(int(REAL_PLAN * peak)))
    print(
        f"{name}: Keras takes {keras_seconds:.1f} s, estimate {estimating / keras_seconds:.2f}x,"
        f" rewrite {rewriting / keras_seconds:.2f}x ({passes})"
    )


def refusal(name: str) -> None:
    estimate, plan = planning(build(name))
    peak = estimate()
    easy, _ = timed(lambda: plan(int(EASY * peak)))
    refusing, smallest = timed(lambda: plan(int(IMPOSSIBLE * peak)))
    near, _ = timed(lambda: plan(smallest // 2))
    print(
        f"{name}: an easy plan takes {easy:.1f} s, a refusal {refusing / easy:.2f}x, "
        f"and one of half the smallest budget {near / easy:.2f}x"
    )


def tight(name: str) -> None:
    estimate, plan = planning(build(name))
    smallest = plan(int(IMPOSSIBLE * estimate()))
    seconds, passes = timed(lambda: plan(smallest))
    print(f"{name}: the smallest budget, {smallest} bytes, takes {seconds:.1f} s ({passes})")


def command_seconds(checkout: Path) -> float:
    """The checkout need not be installed: a folder of links stands in, with its entry points."""
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    with tempfile.TemporaryDirectory() as name:
        package, metadata = Path(name, "shrink"), Path(name, "keras_shrink-0.dist-info")
        package.mkdir(), metadata.mkdir()
        parts = {
            path.name: path for path in (*(checkout / "shrink").iterdir(), checkout / "passes")
        }
        for part, path in parts.items():
            (package / part).symlink_to(path.resolve())
        (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
        passes = (f"{k} = {v}\n" for k, v in project["entry-points"]["shrink.passes"].items())
        (metadata / "entry_points.txt").write_text("[shrink.passes]\n" + "".join(passes))
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(
            [sys.executable, "-P", "-m", "shrink", *COMMAND, "--out", Path(name, "out")],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": name},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=[*MODELS, "command"])
    parser.add_argument("--models", nargs="+", help="instead; any name in keras.applications too")
    parser.add_argument("--baseline", type=Path, help="a checkout of an earlier commit")
    args = parser.parse_args()
    if unknown := set(args.rows) - {*MODELS, "command"}:
        parser.error(f"there is no row {unknown.pop()!r}")
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for row in (row for row in args.rows if row in MODELS):
        names = args.models or MODELS[row]
        if len(names) == 1:
            {"trace": trace, "refusal": refusal, "tight": tight}[row](*names)
        for name in names if len(names) > 1 else ():  # none profits from an earlier one's caches
            subprocess.run([sys.executable, __file__, row, "--models", name], check=False)
    if "command" in args.rows:
        seconds = command_seconds(ROOT)
        share = f", {seconds / command_seconds(args.baseline):.2f}x" if args.baseline else ""
        print(f"The README's command takes {seconds:.1f} s{share}")


if __name__ == "__main__":
    main()
