"""Compiled peak against modelled time on a GPU: shrink's exact plans beside four rivals.

    python benchmarks/gpu.py [NAME ...]                        # for an A100; needs no card
    python benchmarks/gpu.py --programs DIR                    # keep the steps, and resume
    python benchmarks/gpu.py --programs DIR --frontier 3 --plot docs/curves.png
    python benchmarks/gpu.py --programs DIR --real card.json   # add what replay.py measured

Prints Markdown. Exits 1 if a plain step or a plan fails, or if a plan is over its budget.
"""

import argparse
import dataclasses
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import table
from best_shot import best_shots, fits
from measure import Facts, Job
from programs import Programs, name_of
from table import Row

BUDGETS = {
    "workloads": {
        "resnet50": 5e9,
        "denoiser": 4e9,
        "volume_unet": 4e9,
        "long_attention": 3e9,
        "image_unet": 1.5e9,
        "photograph": 8e9,
        "long_signal": 1.5e9,
    },
    "custom_workloads": {
        "block_transformer": 1.5e9,
        "subclassed_unet": 4e9,
        "diffusion_unet": 4e9,
        "vae": 4e9,
        "gan": 5e9,
        "hub_bert": 4e9,
    },
}
JOBS = {name: Job(name, device="gpu", cases=cases) for cases in BUDGETS for name in BUDGETS[cases]}
NEEDS = {"hub_bert": "keras_hub"}


def available(name: str, programs: Programs) -> bool:
    """Whether its steps can be lowered here, or another environment has done so."""
    if name not in NEEDS or importlib.util.find_spec(NEEDS[name]):
        return True
    return programs.read(name_of(JOBS[name])) is not None


def budgets(least: float, plain_bytes: float, more: int) -> list[float]:
    """`least`, and `more` at equal ratios from there towards the plain peak, to two digits."""
    shares = [step / (more + 1) for step in range(1, more + 1)]
    return [least, *(float(f"{least * (plain_bytes / least) ** share:.2g}") for share in shares)]


def compare(job: Job, budget: float, plans: Programs, others: Programs) -> Row:
    plain = others(job)
    methods = {
        "shrink": plans(dataclasses.replace(job, budget=budget, allow="exact", tight=True)),
        "XLA": others.on_card(job, budget),
        **best_shots(others, job, plain, budget, "update_seconds"),
    }
    return Row(job.case, budget, plain, methods)


def add_real(rows: list[Row], files: list[Path]) -> str:
    """Put each replayed result under `real`, unless its step has changed. Gives the card."""
    runs = [json.loads(path.read_text()) for path in files]
    cards = {run["card"] for run in runs}
    if len(cards) > 1:
        raise SystemExit(f"Times from different cards do not compare: {', '.join(sorted(cards))}.")
    results = {(name, real["digest"]): real for run in runs for name, real in run["steps"].items()}
    for row in rows:
        for facts in (row.plain, *row.methods.values()):
            if real := results.get((facts.get("name"), facts.get("digest"))):
                facts["real"] = real
    return str(cards.pop())


def describe(facts: Facts, plain: Facts) -> str:
    def figures(own: Facts, base: Facts) -> str:
        seconds = own["update_seconds"]
        if own is base or "update_seconds" not in base:
            return f"{table.size(own['peak_bytes'])}, {seconds * 1e3:.1f} ms"
        return f"{table.size(own['peak_bytes'])}, {table.ratio(seconds / base['update_seconds'])}"

    text, real = figures(facts, plain), facts.get("real")
    if real:
        text += f" (real: {'fails' if 'error' in real else figures(real, plain.get('real', {}))})"
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"among {', '.join(JOBS)} (default: all)")
    parser.add_argument("--programs", type=Path, help="a folder for the steps and their results")
    parser.add_argument(
        "--make",
        choices=("all", "shrink", "rivals", "nothing"),
        default="all",
        help="which of the steps that the folder lacks to make; rivals include the plain step",
    )
    parser.add_argument("--frontier", type=int, default=0, metavar="N", help="N more budgets each")
    parser.add_argument("--plot", type=Path, help="draw the frontiers in this file")
    parser.add_argument(
        "--real", type=Path, action="append", help="a file from replay.py; may be repeated"
    )
    args = parser.parse_args()
    if unknown := set(args.cases) - JOBS.keys():
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if missing := [str(path) for path in args.real or () if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    if args.real and not args.programs:
        parser.error("--real needs the --programs that were replayed")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib, from the optional group bench")
    return args


def main() -> int:
    args = parse_arguments()
    rows, frontier, problems = [], [], []
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.programs or Path(temporary)
        plans = Programs(folder, make=args.make in ("all", "shrink"))
        others = Programs(folder, make=args.make in ("all", "rivals"))
        for name in args.cases or [name for name in JOBS if available(name, others)]:
            print(name, file=sys.stderr, flush=True)
            job = JOBS[name]
            plain = others(job)
            if "error" in plain:
                problems.append(f"{name}, plain: {plain['error']}")
                continue
            least, *more = budgets(BUDGETS[job.cases][name], plain["peak_bytes"], args.frontier)
            rows.append(row := compare(job, least, plans, others))
            frontier += [row, *(compare(job, budget, plans, others) for budget in more)]
            shown = [facts for facts in (plain, *row.methods.values()) if "error" not in facts]
            others.show(name, {facts["name"]: fits(facts, least) for facts in shown})
            plan = row.methods["shrink"]
            if plan.get("error") != "not made" and not fits(plan, least):
                problems.append(f"{name}: shrink is not within the budget")
    if rows:
        card = f" Real figures are measured on an {add_real(rows, args.real)}." if args.real else ""
        print(f"Peaks are compiled and times are modelled, for an A100.{card}\n")
        print(table.markdown(rows, describe))
    if rows and args.plot:
        import curves

        curves.draw(frontier, args.plot)
    for line in (*table.failures(frontier), *problems):
        print(line, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
