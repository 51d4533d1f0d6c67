"""The plans that shrink makes for the benchmark workloads, recorded as regression tests.

    python -m tests.golden.plans [--write] [NAME ...]

A plan for a GPU is the same on every machine. One for a CPU assumes no oneDNN, and a cache of one
size, since the scratch memory of Conv3D follows that.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from unittest import mock

FOLDER = Path(__file__).parent
_CACHE_BYTES = 32 * 2**20
_EXACT = {"allow": "exact", "reserve": 0}
# By workload: the budgets at full size on a GPU and at a small size on a CPU, with exact passes.
_EXACT_BUDGETS = {
    "denoiser": (4e9, 2.2e8),
    "long_signal": (1.5e9, 9e7),
    "wide_autoencoder": (7.8e9, 1.5e9),
    "text_classifier": (4e9, 3.6e8),
    "volume_unet": (4e9, 6e8),
    "image_unet": (1.5e9, 8e7),
    "photograph": (8e9, 5e7),
    "resnet50": (5e9, 3.6e8),
    "long_attention": (3e9, 7e7),
    "big_softmax": (1.5e9, 5e7),
}
# Likewise with every pass and the default reserve.
_DEFAULT_BUDGETS = {
    "denoiser": (8e9, 4e8),
    "long_signal": (4e9, 2e8),
    "wide_autoencoder": (4e9, 6e8),
    "text_classifier": (3e9, 3.5e8),
    "volume_unet": (8e9, 1.2e9),
}
# By name: the workload, whether it is small, and the arguments of `rewrite`.
SETTINGS = {
    f"{workload}-{device}-{label}": (
        workload,
        device == "cpu",
        {"budget": budget, "device": device, **options},
    )
    for label, table, options in (("exact", _EXACT_BUDGETS, _EXACT), ("any", _DEFAULT_BUDGETS, {}))
    for workload, budgets in table.items()
    for device, budget in zip(("gpu", "cpu"), budgets, strict=True)
}
SETTINGS |= {
    f"{workload}-gpu-{only}": (
        workload,
        False,
        {"budget": budget, "device": "gpu", "passes": only, "reserve": 0},
    )
    for workload, only, budget in (
        ("denoiser", "float16", 15.8e9),
        ("denoiser", "early-pool", 12e9),
        ("text_classifier", "int8", 4.5e9),
    )
}


def plan(name):
    """What a saved file would hold of the plan, with the passes and the estimated peak."""
    import keras

    import shrink
    from benchmarks.workloads import CASES
    from shrink.internals.deferred import lazy_weights

    workload, small, options = SETTINGS[name]
    keras.backend.clear_session()  # layers are numbered from the start
    keras.utils.set_random_seed(0)
    with lazy_weights():  # a full size has gigabytes of them
        case = CASES[workload](small)
    options = {"batch_size": case.batch_size, "fresh_weights": True, **options}
    with mock.patch("shrink.estimator.costs.scratch.working_set_3d", lambda: _CACHE_BYTES):
        model = shrink.rewrite(case.model, validate=False, verbose=False, **options)
    stored = model.get_config()["shrink"]
    report = json.loads(stored.pop("report"))
    passes = {each["name"]: each["tier"] for each in report["passes"]}
    found = {"passes": passes, "peak_bytes": report["after"]["peak_bytes"], "stored": stored}
    return json.loads(json.dumps(found))


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("names", nargs="*", default=list(SETTINGS), metavar="NAME")
    parser.add_argument("--write", action="store_true", help="record the plans as they are now")
    args, changed = parser.parse_args(), False
    os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPP_MIN_LOG_LEVEL": "3"}
    for name in args.names:
        found = plan(name)
        if args.write:
            (FOLDER / f"{name}.json").write_text(json.dumps(found) + "\n")
        differing = [key for key, value in recorded(name).items() if found[key] != value]
        changed |= bool(differing)
        print(name, *found["passes"], f"DIFFERS in {differing}" if differing else "", flush=True)
    return int(changed)


if __name__ == "__main__":
    sys.exit(main())
