"""Shows a check as it runs, and saves it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from stook.check.case import Case
from stook.check.runner import Outcome, run_cases

JSON_FORMAT = 1


def watch(console: Console, cases: Sequence[Case], device: str) -> list[Outcome]:
    outcomes = []
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as progress:
        for outcome in progress.track(run_cases(cases, device), len(cases)):
            outcomes.append(outcome)
            if outcome.is_wrong:
                console.print(f"FAILED {outcome.name}: {outcome.message}", soft_wrap=True)
    reasons = Counter(each.message for each in outcomes if each.status == "skipped")
    for reason, count in reasons.items():
        console.print(f"skipped {count}: {reason}")
    passed = sum(each.status == "passed" for each in outcomes)
    wrong, seconds = sum(each.is_wrong for each in outcomes), sum(each.seconds for each in outcomes)
    console.print(f"{passed} passed and {wrong} failed, in {seconds:.0f} s")
    return outcomes


def write_json(path: Path, machine: Mapping[str, str], outcomes: Sequence[Outcome]) -> None:
    cases = [outcome._asdict() for outcome in outcomes]
    content = {"format": JSON_FORMAT, "machine": machine, "cases": cases}
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
