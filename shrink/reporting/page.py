"""`report.html`, and what a notebook shows. Charts are inline SVG, and there is no script."""

import math
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from shrink.reporting.contents import ReportData
from shrink.reporting.text import PASS_HEADINGS, all_notes, facts, pass_rows
from shrink.sizes import format_size

_WIDTH, _HEIGHT, _TICKS = 640, 200, 4

HeadedRows = tuple[Sequence[str], Sequence[Sequence[str]]]


def render(report: ReportData) -> str:
    losses = report["validation"].get("losses", {}) if report["validation"] else {}
    return _template("page.html").render(
        report=report,
        facts=facts(report),
        notes=all_notes(report),
        memory=_memory_chart(report),
        losses=_chart(losses, "{:.3g}".format),
        width=_WIDTH,
        height=_HEIGHT,
    )


def render_for_notebook(report: ReportData) -> str:
    return fragment(
        f"shrink: {report['model']}",
        [((), facts(report)), (PASS_HEADINGS, pass_rows(report))],
        all_notes(report),
        warnings=report["warnings"],
        chart=_memory_chart(report),
    )


def fragment(
    title: str,
    tables: Sequence[HeadedRows],
    notes: Sequence[str],
    *,
    sentences: Sequence[str] = (),
    warnings: Sequence[str] = (),
    chart: dict[str, Any] | None = None,
) -> str:
    """HTML to go inside a notebook's page."""
    return _template("notebook.html").render(
        title=title,
        tables=tables,
        notes=notes,
        sentences=sentences,
        warnings=warnings,
        chart=chart,
        width=_WIDTH,
        height=_HEIGHT,
    )


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["size"] = format_size
    return environment.from_string(resources.files(__package__).joinpath(name).read_text("utf-8"))


def _memory_chart(report: ReportData) -> dict[str, Any] | None:
    before, after = report["before"].get("timeline"), report["after"].get("timeline")
    return _chart({"before": before, "after": after}, format_size, report["budget_bytes"])


def _chart(
    series: Mapping[str, Sequence[float] | None],
    label: Callable[[float], str],
    level: float | None = None,
) -> dict[str, Any] | None:
    """Each series spans the full width. The vertical axis includes zero and `level`."""
    drawn = {name: list(filter(math.isfinite, found or ())) for name, found in series.items()}
    drawn = {name: values for name, values in drawn.items() if len(values) > 1}
    if not drawn:
        return None
    everything = [0, level or 0, *(value for values in drawn.values() for value in values)]
    low, high = min(everything), max(everything) * 1.05
    rough = (high - low or 1) / _TICKS
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first, last = math.floor(low / step), max(math.ceil(high / step), 1)

    def y(value: float) -> float:
        return round(float(_HEIGHT * (last - value / step) / (last - first)), 1)

    def points(values: Sequence[float]) -> str:
        across = _WIDTH / (len(values) - 1)
        return " ".join(f"{index * across:.1f},{y(value)}" for index, value in enumerate(values))

    return {
        "lines": [(name, len(values), points(values)) for name, values in drawn.items()],
        "ticks": [(y(index * step), label(index * step)) for index in range(first, last + 1)],
        "level": None if level is None else y(level),
    }
