"""Results as a picture: each case's ratio against the time that its fastest peer takes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from stook.bench.report import mean_ratio
from stook.bench.running import SuiteReport


def check_plottable(path: Path) -> None:
    """Fail now, not after minutes of measuring."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower()[1:] not in formats:
        raise ValueError(f"cannot plot to {path}: its suffix must be one of {', '.join(formats)}")


def write_plot(path: Path, reports: Sequence[SuiteReport]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(6.4 * len(reports), 5.4), layout="constrained")
    panels = figure.subplots(1, len(reports), squeeze=False, sharey=True)[0]
    for axes, report in zip(panels, reports, strict=True):
        for group in report.groups:
            results = [result for _, result in group.results if result.peers]
            if results:
                milliseconds = [min(result.peers.values()) * 1e3 for result in results]
                label = f"{group.title}: {mean_ratio(results):.1f}x"
                axes.scatter(
                    milliseconds, [r.ratio for r in results], s=16, alpha=0.75, label=label
                )
        axes.axhline(1, color="black", linewidth=1)
        axes.set(xscale="log", yscale="log", title=f"stook bench {report.name}")
        axes.set_xlabel("the fastest peer's time (ms)")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
        if axes.collections:
            place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.13)}
            axes.legend(title="geometric means", fontsize="small", frameon=False, ncols=2, **place)
    panels[0].set_ylabel("the fastest peer's time / stook's")
    figure.savefig(path, dpi=130)
