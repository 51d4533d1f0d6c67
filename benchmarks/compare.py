"""Measured peak and step time on the CPU, with oneDNN: shrink's exact plans beside three rivals.

    python benchmarks/compare.py [NAME ...] [--keep FILE] [--torch PYTHON]

The workloads are at their small size. Prints Markdown. Exits 1 if a plain step or a plan fails.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import table
from best_shot import best_shots
from measure import Facts, Job, Measurements
from table import Row

BUDGETS = {
    "resnet50": 450e6,
    "denoiser": 300e6,
    "long_attention": 120e6,
    "image_unet": 120e6,
    "long_signal": 100e6,
}
TORCH_CASES = "image_unet", "resnet50"
_PAIRS = 3


def compare(name: str, measured: Measurements) -> Row:
    job, budget = Job(name, small=True, onednn=True), BUDGETS[name]
    plain = measured(job)
    if "error" in plain:
        raise SystemExit(f"{name}, plain: {plain['error']}")
    timed = dataclasses.replace(job, steps=1, pairs=_PAIRS)
    plan = measured(dataclasses.replace(timed, budget=budget, allow="exact", tight=True))
    rivals = best_shots(measured, timed, plain, budget, "slowdown")
    return Row(name, budget, plain, {"shrink": plan, **rivals})


def describe(facts: Facts, plain: Facts) -> str:
    time = f"{facts['step_seconds']:.2f} s" if facts is plain else table.ratio(facts["slowdown"])
    return f"{table.size(facts['peak_bytes'])}, {time}"


def in_torch(python: str, name: str) -> str:
    """What `torch.utils.checkpoint` does to the same architecture in PyTorch."""
    command = [python, str(Path(__file__).with_name("torch_rival.py")), name]
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    plain, checkpointed = (
        json.loads(subprocess.check_output([*command, *flags], env=environment))
        for flags in ([], ["--checkpoint"])
    )
    before, after = (table.size(facts["peak_bytes"]) for facts in (plain, checkpointed))
    time = table.ratio(checkpointed["step_seconds"] / plain["step_seconds"])
    return f"In PyTorch, checkpoints take {name} from {before} to {after}, at {time}."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"among {', '.join(BUDGETS)} (default: all)")
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--keep", type=Path, help="a file of results, to resume from")
    args = parser.parse_args()
    if unknown := set(args.cases) - BUDGETS.keys():
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    measured, rows = Measurements(args.keep), []
    for name in args.cases or BUDGETS:
        print(name, file=sys.stderr, flush=True)
        rows.append(compare(name, measured))
    print("Peaks and times are measured on the CPU, with oneDNN.\n")
    print(table.markdown(rows, describe), flush=True)
    for row in rows:
        if args.torch and row.workload in TORCH_CASES:
            print(f"\n{in_torch(args.torch, row.workload)}")
    for line in table.failures(rows):
        print(line, file=sys.stderr)
    return int(any("error" in row.methods["shrink"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
