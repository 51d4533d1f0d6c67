"""The Markdown of a comparison: shrink beside its rivals, at a budget for each row."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from best_shot import NOT_APPLICABLE, fits
from measure import Facts

Describe = Callable[[Facts, Facts], str]  # a method's figures, given the plain model's
_MARKS = "¹²³⁴⁵⁶⁷⁸⁹"


@dataclass(frozen=True)
class Row:
    workload: str
    budget: float
    plain: Facts
    methods: dict[str, Facts]  # shrink, and then its rivals


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def ratio(value: float) -> str:
    return "time unknown" if math.isnan(value) else f"{value:.2f}\N{MULTIPLICATION SIGN}"


def markdown(rows: list[Row], describe: Describe) -> str:
    """A cell is bold where it is within the budget, and marked where the arithmetic differs."""
    notes: dict[str, str] = {}

    def cell(facts: Facts, row: Row) -> str:
        if error := facts.get("error"):
            return error if error in (NOT_APPLICABLE, "no plan fits", "not made") else "fails"
        text = describe(facts, row.plain)
        text = f"**{text}**" if fits(facts, row.budget) else text
        if "micro_steps" in facts:
            text += f" in {facts['micro_steps']} steps"
        if "inexact" in facts:
            text += " " + notes.setdefault(facts["inexact"], _MARKS[len(notes)])
        return text

    rivals = [method for method in rows[0].methods if method != "shrink"]
    lines = [["Workload", "Budget", "Plain", "shrink", "Its estimate", *rivals]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        plan = row.methods["shrink"]
        estimate = ratio(plan["estimated_slowdown"]) if "estimated_slowdown" in plan else ""
        first = [row.workload, size(row.budget), cell(row.plain, row), cell(plan, row), estimate]
        lines.append([*first, *(cell(row.methods[rival], row) for rival in rivals)])
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    legend = "\n".join(f"- {mark} {note}." for note, mark in notes.items())
    return f"{table}\n\n{legend}".rstrip()


def failures(rows: list[Row]) -> list[str]:
    """Why each cell that says "fails" does."""
    found = (
        f"{row.workload}, {method}: {facts['error']}"
        for row in rows
        for method, facts in {"plain": row.plain, **row.methods}.items()
        if facts.get("error", NOT_APPLICABLE) not in (NOT_APPLICABLE, "not made")
    )
    return list(dict.fromkeys(found))
