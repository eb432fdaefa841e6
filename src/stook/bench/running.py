"""Runs suites, with a progress bar, and collects what they measured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import stook
from stook.bench import conv, device, gather, matmul, sampling, scatter, shapley, sparse, training
from stook.bench.harness import Result, measure
from stook.bench.peers import Peers
from stook.bench.suite import Contest, Figure, Settings, Suite

SUITES: dict[str, Callable[[Settings], Suite]] = {
    "gather": gather.suite,
    "scatter": scatter.suite,
    "sampling": sampling.suite,
    "device": device.suite,
    "sparse": sparse.suite,
    "matmul": matmul.suite,
    "conv": conv.suite,
    "torch": training.suite,
    "shapley": shapley.suite,
}
_HOST_ONLY = ("np.", "NumPy", "SciPy")  # how the names of peers that cannot use a GPU begin


class GroupReport(NamedTuple):
    title: str
    target: str
    results: Sequence[tuple[str, Result]]


class SuiteReport(NamedTuple):
    name: str
    groups: Sequence[GroupReport]
    figures: Sequence[Figure]
    counts_wins: bool


def run_suite(name: str, settings: Settings, only: str = "") -> SuiteReport:
    """With `only`, just the cases whose name or group contains it."""
    suite = SUITES[name](settings)
    chosen = [
        (group, [case for case in group.cases if only in case.name or only in group.title])
        for group in suite.groups
    ]
    probes = [] if only else suite.probes
    label = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label)
    groups: list[GroupReport] = []
    figures: list[Figure] = []
    # Redrawn only between cases: a refreshing thread would disturb the timing.
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task(name, total=sum(len(cases) for _, cases in chosen) + len(probes))
        for group, cases in chosen:
            results = []
            for case in cases:
                bar.update(task, description=case.name, refresh=True)
                results.append(
                    (
                        case.name,
                        measure(
                            case.name, _for_device(case.build(), settings.peers), settings.quick
                        ),
                    )
                )
                stook.empty_cache()
                bar.advance(task)
            if results:
                groups.append(GroupReport(group.title, group.target, results))
        for probe in probes:
            bar.update(task, description="conditions", refresh=True)
            figures += probe()
            bar.advance(task)
    return SuiteReport(name, groups, figures, suite.counts_wins)


def _for_device(contest: Contest, peers: Peers) -> Contest:
    if peers.device == "cpu":
        return contest
    rivals = dict(contest.peers)
    if peers.on_cuda:
        rivals = {
            n: peers.finished(run) for n, run in rivals.items() if not n.startswith(_HOST_ONLY)
        }
    return Contest(contest.expected, peers.finished(contest.ours), rivals, contest.tolerance)
