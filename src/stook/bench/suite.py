"""What a suite is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stook.bench.datasets import Graph, GraphSet, NDArray
from stook.bench.peers import HOST_ONLY, Form, Peers

T = TypeVar("T")
Run = Callable[[], Any]
TOLERANCE, SUM_TOLERANCE = 1e-4, 1e-3  # for float32 rounding; for long sums in another order
WARM_UP_ROUNDS = 2  # of a stream


class Settings(NamedTuple):
    peers: Peers
    quick: bool = False
    large: bool = False  # include the cases with an array of gigabytes
    graphs: Sequence[Graph] = ()
    dataset: GraphSet | None = None

    def some(self, cases: Sequence[T]) -> Sequence[T]:
        return cases[:1] if self.quick else cases

    def rounds(self, timed: int) -> int:
        """Of a stream, with its warm-up."""
        return WARM_UP_ROUNDS + (1 if self.quick else timed)

    def cases(self, name: str, build: Build, table: Sequence[Sequence[Any]]) -> list[Case]:
        """`build(peers, *row)` for each row of the table, whose fields also fill in `name`."""
        return [Case(name.format(*row), build, self.peers, *row) for row in self.some(table)]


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
    around: Form = nullcontext  # holds during stook's turns


# Rounds of contests, each of which is run only once. All rounds are about as much work.
Stream = Iterator[Sequence[Contest]]
Build = Callable[..., Contest | Stream]


class Rivals(dict[str, Run]):
    """The peers of one job, by name. Each is given the job's arrays, in its library's form."""

    def __init__(self, peers: Peers, *arrays: NDArray) -> None:
        self._peers, self._arrays = peers, arrays
        self.tensors = peers.tensors(*arrays) if peers.torch else []

    def numpy(self, name: str, function: Callable[..., Any]) -> None:
        self[name] = partial(function, *self._arrays)

    def torch(self, name: str, function: Callable[..., Any]) -> None:
        if self._peers.torch:
            self[name] = partial(function, *self.tensors)

    def jax(self, function: Callable[..., Any]) -> None:
        """`function(jax.numpy, *arrays)`, compiled, with its arguments in place."""
        if jax := self._peers.jax:
            arguments = [jax.device_put(array) for array in self._arrays]
            compiled = jax.jit(lambda *given: function(jax.numpy, *given))
            self["JAX"] = lambda: jax.block_until_ready(compiled(*arguments))

    def against(self, ours: Callable[..., Any], tolerance: float = 0, truth: Any = None) -> Contest:
        """Without `truth`, everyone must give the first rival's result."""
        expected = next(iter(self.values()))() if truth is None else truth
        return Contest(expected, partial(ours, *self._peers.ours(*self._arrays)), self, tolerance)


class Unread(NamedTuple):
    """A result that is downloaded or transposed only if it is checked."""

    read: Run

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.read()


class Case:
    """`build(*arguments)` is called late, so that one case's data lives at a time."""

    def __init__(self, name: str, build: Build, *arguments: Any) -> None:
        self.name, self.build = name, partial(build, *arguments)


class Group(NamedTuple):
    title: str
    cases: Iterable[Case]


class Figure(NamedTuple):
    title: str
    measured: str


class Suite(NamedTuple):
    groups: Sequence[Group]
    probes: Mapping[str, Callable[[], Sequence[Figure]]] = {}  # what is not a race, by name
    counts_wins: bool = False


def trained(build: Callable[..., Contest], peers: Peers, *arguments: Any) -> Contest:
    """`build(peers, *arguments)` on tensors, forward and backward to every array of floats."""
    floats = [a for a in arguments if isinstance(a, np.ndarray) and a.dtype.kind == "f"]
    leaves = {id(a): peers.tensors(a)[0].requires_grad_() for a in floats}
    contest, inputs = build(peers.without_jax(leaves), *arguments), [*leaves.values()]

    def both_ways(run: Run) -> tuple[Any, ...]:
        result = run()
        detached = result.detach()
        return detached, *peers.torch.autograd.grad(result, inputs, detached)

    rivals = {
        name: partial(both_ways, run)
        for name, run in contest.peers.items()
        if not name.startswith(HOST_ONLY)
    }
    expected = (contest.expected, *next(iter(rivals.values()))()[1:])
    return Contest(expected, partial(both_ways, contest.ours), rivals, SUM_TOLERANCE)
