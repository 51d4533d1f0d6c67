"""The report as text, and the tables and paragraphs that all printed output is made of."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from shrink.reporting.contents import ReportData
from shrink.sizes import format_size

WIDTH = 100
PASS_HEADINGS = ("Pass", "Tier", "Saves", "What it does")
_TWO_NAMES = 32  # characters
_WEIGHTS = {"trained": "carried over", "fresh": "untrained, or free to be initialised anew"}


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    from rich.console import Console
    from rich.table import Table

    grid = Table(*headings, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        grid.add_row(*row)
    # Names come from the user's file, so nothing in them counts as markup.
    console = Console(
        width=WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None,
        force_jupyter=False,
    )
    with console.capture() as captured:
        console.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def paragraph(label: str, text: str) -> str:
    return textwrap.fill(f"{label}: {text}", WIDTH, subsequent_indent="  ")


def some_of(names: Sequence[str]) -> str:
    shown = names[:2] if sum(map(len, names[:2])) <= _TWO_NAMES else names[:1]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")


def facts(report: ReportData) -> list[tuple[str, str]]:
    """The headline figures, each with how it was arrived at."""
    before, after, checked = report["before"], report["after"], report["validation"]
    quality, measured = checked and checked.get("quality"), "not measured"
    if checked and (peak := checked.get("measured_peak_bytes")):
        measured = f"{format_size(peak)} on the {checked['device'].upper()}"
    budget = (
        f"{format_size(report['budget_bytes'])} on the {report['device'].upper()}, "
        f"{format_size(report['reserve_bytes'])} of it in reserve; "
        f"batch size {report['batch_size']}"
    )
    estimated = (
        f"{format_size(before['peak_bytes'])} before, {format_size(after['peak_bytes'])} after, "
        f"at {after['slowdown']:.2f} times the step time"
    )
    rows = [
        ("Budget", budget),
        ("Estimated peak", estimated),
        ("Measured peak", measured),
        ("Tier", report["tier"] if report["passes"] else "exact: the model fits as it is"),
    ]
    if report["tier"] != "exact":
        scores = quality and "{metric} {before:.4g} before, {after:.4g} after".format(**quality)
        rows.append(("Quality", scores or "not measured"))
        rows.append(("Weights", _WEIGHTS[report["weights"]]))
    if export := report["export"]:
        compared = f"within {export['error']:.1e} of Keras" if export.get("size_bytes") else ""
        rows.append(
            ("ONNX", export.get("failure") or f"{format_size(export['size_bytes'])}, {compared}")
        )
    return rows


def all_notes(report: ReportData) -> list[str]:
    checked = report["validation"]
    return [*report["notes"], *(checked.get("notes", ()) if checked else ())]


def pass_rows(report: ReportData) -> list[tuple[str, ...]]:
    return [
        (each["name"], each["tier"], format_size(each["saved_bytes"]), each["summary"])
        for each in report["passes"]
    ]


def lines(report: ReportData) -> Iterator[str]:
    yield table(["", ""], facts(report))
    if report["passes"]:
        yield "\n" + table(PASS_HEADINGS, pass_rows(report))
    if notes := all_notes(report):
        yield "\n" + "\n".join(paragraph("Note", note) for note in notes)
    yield from ("\n" + paragraph("WARNING", warning) for warning in report["warnings"])
