"""Hold the estimator against measurements, and check that plans said to fit do.

    python benchmarks/accuracy.py --device cpu    # small sizes, really trained under hard caps
    python benchmarks/accuracy.py --device dry    # full sizes, by `fit` on a dry GPU

Each workload is measured as it is, and then rewritten without validation for budgets that leave it
shares of that peak, the reserve aside. Prints Markdown. Exits 1 if a plan fails within its budget.
"""

import argparse
import statistics
import sys
from pathlib import Path

from measure import Facts, Job, Measurements

SHARES = {"cpu": (0.7, 0.4), "dry": (0.4,)}
_SMALLEST_CARD = 4e9  # of the dry GPU's generation
_NO_PLAN = "no plan fits"


def budget_leaving(usable: float, device: str) -> float:
    """The least whole number of megabytes that leaves `usable` bytes after the reserve."""
    from shrink.estimator.profiles import default_reserve

    megabytes, device = int(usable // 1e6), "cpu" if device == "cpu" else "gpu"
    while megabytes * 1e6 - default_reserve(device, megabytes * 10**6) < usable:
        megabytes += 1
    return megabytes * 1e6


def error(facts: Facts) -> float | None:
    if "peak_bytes" not in facts or "estimated_bytes" not in facts:
        return None
    return float(facts["estimated_bytes"] / facts["peak_bytes"] - 1)


def cell(facts: Facts) -> str:
    if (relative := error(facts)) is None:
        return str(facts["error"])
    failure = f", {facts['error']}" if "error" in facts else ""
    return f"{facts['peak_bytes'] / 1e6:,.0f} ({relative:+.1%}){failure}"


def summary(label: str, rows: list[Facts]) -> str:
    errors = [relative for facts in rows if (relative := error(facts)) is not None]
    if not errors:
        return f"| {label} | 0 | | | |"
    median = statistics.median(map(abs, errors))
    return f"| {label} | {len(errors)} | {median:.1%} | {min(errors):+.1%} | {max(errors):+.1%} |"


def main() -> int:
    from workloads import GROUPS

    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("cases", nargs="*", help="names from workloads.py (default: all)")
    parser.add_argument("--device", choices=SHARES, default="cpu")
    parser.add_argument("--shares", type=float, nargs="*", help="of the peak, to rewrite for")
    parser.add_argument("--no-xla", action="store_true", help="on the dry GPU")
    parser.add_argument("--keep", type=Path, help="a file of results, to resume from")
    args = parser.parse_args()
    if unknown := set(args.cases) - GROUPS.keys():
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    shares = SHARES[args.device] if args.shares is None else args.shares
    measured, where = Measurements(args.keep), {"device": args.device, "steps": 2}
    where |= {"small": args.device == "cpu", "no_xla": args.no_xla}

    columns = ["Workload", "Set", "As it is", *(f"Rewritten for {share:.0%}" for share in shares)]
    print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns))
    originals: dict[str, list[Facts]] = {"used in tuning": [], "held out": []}
    plans: dict[str, list[Facts]] = {"used in tuning": [], "held out": []}
    for name in args.cases or GROUPS:
        original = measured(Job(name, estimate=True, **where))
        peaks = [share * original["peak_bytes"] for share in shares if "peak_bytes" in original]
        budgets = [budget_leaving(peak, args.device) for peak in peaks]
        least = _SMALLEST_CARD if args.device == "dry" else 0
        rewritten = [measured(Job(name, budget=b, cap=max(b, least), **where)) for b in budgets]
        cells = name, GROUPS[name], cell(original), *map(cell, rewritten)
        print("|", " | ".join(cells), "|", flush=True)
        group = "held out" if GROUPS[name] == "held out" else "used in tuning"
        originals[group].append(original)
        plans[group] += [facts for facts in rewritten if facts.get("error") != _NO_PLAN]

    print("\n| Steps | Count | Median error | Lowest | Highest |\n|" + " --- |" * 5)
    for group in originals:
        print(summary(f"As they are, {group}", originals[group]))
        print(summary(f"Rewritten, {group}", plans[group]))
    every_plan = [facts for rows in plans.values() for facts in rows]
    failures = sum("error" in facts for facts in every_plan)
    print(f"\n{len(every_plan)} plans were tried, and {failures} of them failed.")
    if moved := [facts["batches_moved"] for facts in every_plan if "batches_moved" in facts]:
        print(f"A step of theirs moved at most {max(moved)} batches between host and card.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
