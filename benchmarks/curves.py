"""Draw each workload's frontier: compiled peak against modelled time."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from table import Row

_COLUMNS = 4
_MARKERS = "os^Dv"


def draw(rows: list[Row], path: Path) -> None:
    """`rows` has each workload's budgets together, the table's first."""
    groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row.workload)]
    lines = -(-len(groups) // _COLUMNS)
    figure = Figure(figsize=(12, 0.8 + 2.5 * lines), layout="constrained")
    legend = {}
    for number, group in enumerate(groups, start=1):
        axes, plain = figure.add_subplot(lines, min(_COLUMNS, len(groups)), number), group[0].plain
        (legend["plain"],) = axes.plot(plain["peak_bytes"] / 1e9, 1, "k*", markersize=11, zorder=3)
        for index, method in enumerate(group[0].methods):
            found = [row.methods[method] for row in group if "error" not in row.methods[method]]
            found.sort(key=lambda facts: facts["peak_bytes"])
            peaks = [facts["peak_bytes"] / 1e9 for facts in found]
            times = [facts["update_seconds"] / plain["update_seconds"] for facts in found]
            style = {"color": f"C{index}", "marker": _MARKERS[index]}
            hollow = any("inexact" in facts for facts in found)
            axes.plot(peaks, times, fillstyle="none" if hollow else "full", **style)
            legend[method] = Line2D([], [], **style)
        legend["the table's budget"] = axes.axvline(group[0].budget / 1e9, color="gray", ls=":")
        axes.set(title=group[0].workload, xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    legend["other arithmetic"] = Line2D([], [], color="gray", marker="o", fillstyle="none", ls="")
    figure.supxlabel("compiled peak, GB")
    figure.supylabel("modelled time / the plain step's")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
    figure.savefig(path, dpi=90)
