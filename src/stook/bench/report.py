"""A suite's results as tables, and as JSON."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stook.bench.harness import OURS, Result
from stook.bench.runner import GroupReport, SuiteReport

JSON_FORMAT = 2  # 1 also had a target for each group and figure, and had no doubts
_NOTICEABLE_SECONDS = 20e-6


def print_report(console: Console, report: SuiteReport) -> None:
    for group in report.groups:
        console.print(_cases(group))
        for name, result in group.results:
            if result.doubts:
                console.print(Text(f"? {name}: {'; '.join(result.doubts)}", "yellow"))
    summary = [row for group in report.groups for row in _summary(group)] + _limit_summary(report)
    if report.counts_wins and report.groups:
        console.print(_wins(report))
    rows = [*summary, *report.figures]
    console.print(_table(f"Summary of {report.name}", ("work", "measured"), rows))


def write_json(path: Path, machine: Mapping[str, Any], reports: Sequence[SuiteReport]) -> None:
    content = {"format": JSON_FORMAT, "machine": machine, "suites": as_suites(reports)}
    path.write_text(json.dumps(content, indent=1) + "\n")


def read_suites(path: Path) -> Any:
    """The suites of a JSON file of any format so far."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or content.get("format") not in range(1, JSON_FORMAT + 1):
        raise ValueError(f"{path} is not from stook bench --json, in format 1 to {JSON_FORMAT}")
    return content["suites"]


def as_suites(reports: Sequence[SuiteReport]) -> dict[str, Any]:
    return {
        report.name: {
            "groups": [
                {
                    "title": group.title,
                    "geometric_mean": mean_ratio(result for _, result in group.results),
                    "cases": [{"name": name, **_as_dict(result)} for name, result in group.results],
                }
                for group in report.groups
            ],
            "figures": [figure._asdict() for figure in report.figures],
        }
        for report in reports
    }


def mean_ratio(results: Iterable[Result]) -> float | None:
    ratios = [result.ratio for result in results if result.ratio]
    return statistics.geometric_mean(ratios) if ratios else None


def _as_dict(result: Result) -> dict[str, Any]:
    return {
        "seconds": {OURS: result.ours, **result.peers},
        "fastest_peer": result.fastest_peer,
        "ratio": result.ratio,
        "streaming_copy_seconds": result.limit,
        "share_of_peak": result.share_of_peak,
        "doubts": result.doubts,
        "with_out": _as_dict(result.with_out) if result.with_out else None,
    }


def _cases(group: GroupReport) -> Table:
    headers = ["case", OURS, "fastest peer", "its time", "ratio"]
    has_large = any(result.limit or result.with_out for _, result in group.results)
    has_peak = any(result.share_of_peak for _, result in group.results)
    headers += ["of peak"] * has_peak
    rows = []
    for name, result in group.results:
        peer = result.fastest_peer
        row = [name, _time(result.ours), peer or "none installed"]
        row.append(_time(result.peers[peer]) if peer else "")
        row.append("? " * bool(result.doubts) + _times(result.ratio))
        row += [f"{result.share_of_peak or 0:.0%}"] * has_peak
        if has_large:
            row.append(_times(result.with_out.ratio) if result.with_out else "")
            row.append(f"{result.limit / result.ours:.0%}" if result.limit else "")
        rows.append(row)
    return _table(group.title, headers + ["with out=", "of a copy"] * has_large, rows)


def _summary(group: GroupReport) -> list[tuple[str, str]]:
    results = [result for _, result in group.results if result.ratio]
    if not results:
        return []
    lowest = min(result.ratio or 0 for result in results)
    measured = f"mean {_times(mean_ratio(results))}, lowest {_times(lowest)}"
    slow = [r.ratio or 0 for r in results if min(r.peers.values()) > _NOTICEABLE_SECONDS]
    if 0 < len(slow) < len(results):
        measured += f" ({_times(min(slow))} from 20 us)"
    if doubted := sum(bool(result.doubts) for result in results):
        measured += f"; {doubted} in doubt"
    return [(f"{group.title} ({len(results)})", measured)]


def _limit_summary(report: SuiteReport) -> list[tuple[str, str]]:
    rows = []
    for group in report.groups:
        shares = [result.limit / result.ours for _, result in group.results if result.limit]
        if shares:
            title = f"{group.title}: 40 MB and more, share of a streaming copy ({len(shares)})"
            measured = f"mean {statistics.geometric_mean(shares):.0%}, lowest {min(shares):.0%}"
            if given := mean_ratio(r.with_out for _, r in group.results if r.with_out):
                measured += f"; {_times(given)} with out="
            rows.append((title, measured))
    return rows


def _wins(report: SuiteReport) -> Table:
    """No one spelling is the fastest in NumPy, PyTorch or JAX; this counts how far from it."""
    overall: dict[str, list[float]] = defaultdict(list)
    among_peers: dict[str, list[float]] = defaultdict(list)
    names = {OURS: None}
    for _, result in (case for group in report.groups for case in group.results):
        names |= dict.fromkeys(result.peers)
        for wins, times in (
            (overall, {OURS: result.ours, **result.peers}),
            (among_peers, result.peers),
        ):
            if len(times) > 1:
                best, second = sorted(times, key=times.__getitem__)[:2]
                wins[best].append(times[second] / times[best])

    def cells(margins: list[float]) -> tuple[str, str]:
        return str(len(margins)), _times(statistics.median(margins) if margins else None)

    rows = [
        (name, *cells(overall[name]), *(cells(among_peers[name]) if name != OURS else ("", "")))
        for name in names
    ]
    headers = ("spelling", "wins", "median margin", "wins without stook", "median margin")
    return _table("Which spelling wins", headers, rows)


def _table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for number, header in enumerate(headers):
        table.add_column(header, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # Text, so that a file's name is never read as markup
    return table


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"
