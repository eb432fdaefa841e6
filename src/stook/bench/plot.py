"""Results as a picture: the ratio of every case, group by group."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stook.bench.datasets import printable
from stook.bench.report import read_suites

_GOLDEN = 0.618  # its multiples spread a row's dots evenly


def check_plottable(path: Path) -> None:
    """Fail now, not after minutes of measuring."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower()[1:] not in formats:
        raise ValueError(f"cannot plot to {path}: its suffix must be one of {', '.join(formats)}")


def write_plot(path: Path, suites: Mapping[str, Any]) -> None:
    """`suites` is as in the JSON file. Each group is a row, with a dot for each case."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    rows = [
        (name, f"C{number}", group)
        for number, (name, suite) in enumerate(suites.items())
        for group in suite["groups"]
        if group["geometric_mean"]
    ]
    figure = Figure(figsize=(10, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for row, (_, colour, group) in enumerate(rows):
        ratios = [case["ratio"] for case in group["cases"] if case["ratio"]]
        spread = [row + (number * _GOLDEN % 1 - 0.5) * 0.6 for number in range(len(ratios))]
        axes.scatter(ratios, spread, s=9, color=colour, alpha=0.6, linewidths=0)
        axes.vlines(group["geometric_mean"], row - 0.42, row + 0.42, color="black", linewidth=2)
    labels = [printable(f"{name}: {group['title']}") for name, _, group in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize="small", parse_math=False)
    means = [f"{group['geometric_mean']:.2f}x" for *_, group in rows]
    axes.secondary_yaxis("right").set_yticks(range(len(rows)), means, fontsize="small")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("the fastest peer's time / stook's (dots: cases; bars: geometric means)")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="x", alpha=0.25)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":  # PICTURE RESULTS.json ...: one picture of several runs
    runs = [read_suites(Path(name)) for name in sys.argv[2:]]
    write_plot(Path(sys.argv[1]), {name: suite for run in runs for name, suite in run.items()})
