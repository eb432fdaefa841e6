"""What the back end took from each graph, what it left, and why."""

from __future__ import annotations

import textwrap
from collections import Counter, deque
from dataclasses import dataclass, field

_MOST_GRAPHS = 256


@dataclass
class Part:
    """A region that stook took. It counts its calls as they are made."""

    title: str
    operators: list[str]  # PyTorch's, which it replaces
    source: str = ""
    calls: int = 0
    handed_back: Counter[str] = field(default_factory=Counter)  # calls, by their reason


@dataclass
class Report:
    origin: str
    taken: list[Part] = field(default_factory=list)
    left: dict[str, Counter[str]] = field(default_factory=dict)  # operators, by their reason

    def lines(self, code: bool) -> list[str]:
        lines = [f"graph of {self.origin}"]
        alike: dict[tuple[str, ...], list[Part]] = {}
        for part in self.taken:
            alike.setdefault((part.title, ", ".join(part.operators), part.source), []).append(part)
        for (title, operators, source), parts in alike.items():
            calls = sum(part.calls for part in parts)
            lines.append(f"  took {_times(title, len(parts))} ({operators}); calls: {calls}")
            for reason, count in sum((part.handed_back for part in parts), Counter()).items():
                lines.append(f"    calls handed back, since {reason}: {count}")
            lines += textwrap.indent(source, "      ").splitlines() if code else []
        for reason, names in self.left.items():
            listed = ", ".join(_times(name, count) for name, count in names.items())
            lines.append(f"  left {listed}: {reason}")
        return lines


REPORTS: deque[Report] = deque(maxlen=_MOST_GRAPHS)


def _times(name: str, count: int) -> str:
    return name if count == 1 else f"{count} x {name}"


def report(*, code: bool = False, clear: bool = False) -> str:
    """What `torch.compile(backend="stook")` took from each graph, what it left, and why.

    >>> import torch
    >>> _ = stook.torch.report(clear=True)
    >>> _ = torch.compile(lambda x: x.cumsum(0), backend="stook")(torch.ones(3))
    >>> print(stook.torch.report())
    graph of ...
      left cumsum: there is nothing to gain

    It covers the last 256 graphs that this process compiled.

    Args:
        code: Whether to add the function that each region became.
        clear: Whether to forget these graphs, so that the next report has only later ones.
    """
    text = "\n".join(line for each in list(REPORTS) for line in each.lines(code))
    if clear:
        REPORTS.clear()
    return text
