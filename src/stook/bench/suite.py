"""What a suite is made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from stook.bench.datasets import Graph
from stook.bench.peers import Peers

T = TypeVar("T")
Run = Callable[[], Any]


class Settings(NamedTuple):
    peers: Peers
    quick: bool = False
    large: bool = False  # include the cases with an array of gigabytes
    graphs: Sequence[Graph] = ()

    def some(self, cases: Sequence[T]) -> Sequence[T]:
        return cases[:1] if self.quick else cases


class Peak(NamedTuple):
    """A burst of multiply-adds on registers alone, and how many such bursts a job is worth."""

    burst: Run
    bursts: float


class Contest(NamedTuple):
    """One job, done by stook and by each peer in its best form."""

    expected: Any  # or, where results are random, a function that tells if one is right
    ours: Run
    peers: Mapping[str, Run]
    tolerance: float = 0  # relative to the largest expected value; 0 asks for equality
    with_out: Contest | None = None  # the same with the result's memory given to both sides
    limit: Run | None = None  # a plain copy of as many bytes
    peak: Peak | None = None
    rests: Mapping[str, float] = {}  # the seconds to wait after a contender's turn
    after: Run | None = None  # undoes whatever the contenders switch on


class Case(NamedTuple):
    name: str
    build: Callable[[], Contest]  # called just before timing, so one case's data lives at a time


class Group(NamedTuple):
    title: str
    target: str
    cases: Sequence[Case]


class Figure(NamedTuple):
    title: str
    measured: str
    target: str


class Suite(NamedTuple):
    groups: Sequence[Group]
    probes: Sequence[Callable[[], Sequence[Figure]]] = ()  # what is not a race between peers
    counts_wins: bool = False
