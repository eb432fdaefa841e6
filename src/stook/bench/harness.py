"""Checks every contender's result, times them in turns, and says when the times are in doubt."""

from __future__ import annotations

import gc
import hashlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import stook
from stook.bench.peers import Form
from stook.bench.suite import WARM_UP_ROUNDS, Contest, Run, Stream

OURS, LIMIT, PEAK = "stook", "streaming copy", "FMA peak"

_BATCH_SECONDS = 2e-4  # long enough for the clock
_TURN_SECONDS = 8e-3  # outlasts the spinning threads of the contender before
_CASE_SECONDS = 1.5
_ROUNDS = (3, 7)
# A peer that is this many times slower than another gets two turns, or one if a call is this slow.
_FAR_BEHIND, _SLOW_SECONDS = 4, 0.1
# Threads have stalled if they make a call this many times slower, beyond the time to wake them.
_STALLED, _WAKING_SECONDS = 3, 1e-4
_NEAR = 2  # a stall matters in a peer that is within this factor of the fastest
_UNSTEADY = 2  # the median turn over the quickest
_PROBE_SECONDS, _IDLE_SHARE = 0.04, 0.75
_CHECK_CHUNK = 1 << 22

Forms = Callable[[str], Sequence[Form]]  # a contender's forms: on all threads, then on one
Turns = dict[str, dict[Form, list[float]]]  # seconds a call, in each turn


class WrongResultError(RuntimeError):
    pass


class Result(NamedTuple):
    """Median seconds for one call."""

    ours: float
    peers: Mapping[str, float]
    limit: float | None = None
    with_out: Result | None = None
    share_of_peak: float | None = None
    doubts: Sequence[str] = ()

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        return min(self.peers.values()) / self.ours if self.peers else None


def _one_form(name: str) -> Sequence[Form]:
    return [nullcontext]


def measure(name: str, contest: Contest, quick: bool = False, forms: Forms = _one_form) -> Result:
    """The same call, again and again."""
    entrants, runs = _entrants(contest, forms), _runs(contest)
    for contender, run in runs.items():
        with entrants[contender][0]():
            _check(name, contender, run(), contest)
    for limit, burst in ((LIMIT, contest.limit), (PEAK, contest.peak and contest.peak.burst)):
        if burst:
            runs[limit], entrants[limit] = burst, [nullcontext]
    turns = _take_turns(entrants, _repeated(runs, quick))
    stook.empty_cache()
    out = contest.with_out and measure(f"{name} with out=", contest.with_out, quick, forms)
    times = _medians(turns)
    ours, copy = times.pop(OURS), times.pop(LIMIT, None)
    share = times.pop(PEAK) * contest.peak.bursts / ours if contest.peak else None
    return Result(ours, times, copy, out, share, [*_doubts(turns, times)])


def measure_stream(name: str, stream: Stream, forms: Forms = _one_form) -> Result:
    """Each call once. Every result of the warm-up is checked, and then the last of each turn."""
    for contest in itertools.chain.from_iterable(itertools.islice(stream, WARM_UP_ROUNDS)):
        entrants = _entrants(contest, forms)
        for contender, run in _runs(contest).items():
            # A peer's last form is on one thread, which leaves none spinning to be waited for.
            with entrants[contender][-1]():
                _check(name, contender, run(), contest)

    def turn(contests: Sequence[Contest], contender: str) -> float:
        """The first quarter wakes the threads, and is not counted."""
        (*runs, last), lead = (_runs(each)[contender] for each in contests), len(contests) // 4
        for run in runs[:lead]:
            run()
        start = time.perf_counter()
        for run in runs[lead:]:
            run()
        result, end = last(), time.perf_counter()
        _check(name, contender, result, contests[-1])
        return (end - start) / (len(contests) - lead)

    before = stook.stats().compilations
    turns = _take_turns(entrants, (partial(turn, contests) for contests in stream))
    times = _medians(turns)
    ours = times.pop(OURS)
    doubts = [*_doubts(turns, times)]
    if compiled := stook.stats().compilations - before:
        doubts.append(f"a median may hide stook's compilations after the warm-up ({compiled})")
    return Result(ours, times, doubts=doubts)


def race(
    runs: Mapping[str, Run], quick: bool = False, forms: Forms = _one_form
) -> dict[str, float]:
    """Median seconds a call, with nothing checked, after a call of each that may compile."""
    for run in runs.values():
        run()
    return _medians(_take_turns({name: forms(name) for name in runs}, _repeated(runs, quick)))


def busy_machine(threads: int) -> list[str]:
    """Keeps that many threads at work for a moment. A doubt, if others took much of their time."""
    block, used, start = bytes(1 << 18), time.process_time(), time.perf_counter()

    def work(_: int) -> None:
        while time.perf_counter() < start + _PROBE_SECONDS:
            hashlib.sha256(block)  # which releases the interpreter's lock

    with ThreadPoolExecutor(threads) as pool:
        pool.map(work, range(threads))
    cores = (time.process_time() - used) / (time.perf_counter() - start)
    doubt = f"the machine is busy: {threads} threads got {cores:.1f} cores"
    return [doubt] if cores < _IDLE_SHARE * threads else []


def _runs(contest: Contest) -> dict[str, Run]:
    return {OURS: contest.ours, **contest.peers}


def _entrants(contest: Contest, forms: Forms) -> dict[str, Sequence[Form]]:
    return {OURS: [contest.around], **{name: forms(name) for name in contest.peers}}


def _take_turns(
    entrants: Mapping[str, Sequence[Form]], rounds: Iterable[Callable[[str], float]]
) -> Turns:
    """A round times a named contender's turn. They alternate, so that noise falls on all alike."""
    turns: Turns = {name: {form: [] for form in forms} for name, forms in entrants.items()}
    order = [(name, form) for name, forms in entrants.items() for form in forms]
    for number, turn in enumerate(rounds):
        order.reverse()
        for name, form in order:
            with form():
                gc.disable()
                try:
                    turns[name][form].append(turn(name))
                finally:
                    gc.enable()
        peers = {
            (n, form): min(turns[n][form]) for n, form in order if n not in (OURS, LIMIT, PEAK)
        }
        cutoff = max(_FAR_BEHIND * min(peers.values(), default=0), 0 if number else _SLOW_SECONDS)
        order = [entrant for entrant in order if peers.get(entrant, 0) <= cutoff]
    return turns


def _medians(turns: Turns) -> dict[str, float]:
    return {name: min(map(statistics.median, forms.values())) for name, forms in turns.items()}


def _doubts(turns: Turns, peers: Mapping[str, float]) -> Iterator[str]:
    for name, best in peers.items():
        medians = [statistics.median(seconds) for seconds in turns[name].values()]
        threaded, alone = medians[0], medians[-1]
        could_win = best <= _NEAR * min(peers.values())
        if could_win and threaded > _STALLED * alone + _WAKING_SECONDS:
            yield f"the threads of {name} stalled: {threaded / alone:.0f} times its time on one"
    for name in (OURS, *sorted(peers, key=peers.__getitem__)[:1]):
        seconds = min(turns[name].values(), key=statistics.median)
        if (spread := statistics.median(seconds) / min(seconds)) > _UNSTEADY:
            yield f"{name} was unsteady: its median turn took {spread:.1f} times its quickest"


def _repeated(runs: Mapping[str, Run], quick: bool) -> Iterator[Callable[[str], float]]:
    end = time.perf_counter() + _CASE_SECONDS
    for number in range(_ROUNDS[not quick]):
        if number < _ROUNDS[0] or time.perf_counter() < end:
            yield lambda name: _turn(runs[name])


def _turn(run: Run) -> float:
    """The first half of a turn warms the caches and is not counted, unless one call fills it."""
    end = time.perf_counter() + _TURN_SECONDS
    samples, calls = [seconds_a_call(run, 1)], 1
    while time.perf_counter() < end:
        calls = max(1, min(int(_BATCH_SECONDS / samples[-1]), 4 * calls))
        samples.append(seconds_a_call(run, calls))
    return statistics.median(samples[len(samples) // 2 :])


def seconds_a_call(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def on_host(array: Any) -> Any:
    if not hasattr(array, "detach"):
        return np.asarray(array)
    tensor = array.detach().cpu()
    return np.asarray(tensor.float() if "bfloat16" in str(tensor.dtype) else tensor)


def _check(name: str, contender: str, result: Any, contest: Contest) -> None:
    if not _agrees(result, contest.expected, contest.tolerance):
        raise WrongResultError(f"{contender} gave a wrong result for {name}")


def _agrees(result: Any, expected: Any, tolerance: float) -> bool:
    if callable(expected):
        return bool(expected(on_host(result)))
    if isinstance(expected, tuple):
        return all(_agrees(*pair, tolerance) for pair in zip(result, expected, strict=True))
    result, expected = on_host(result), on_host(expected)
    if result.shape != expected.shape:
        return False
    allowed = tolerance * float(np.abs(expected).max(initial=0)) if tolerance else 0
    result, expected = result.reshape(-1), expected.reshape(-1)
    for start in range(0, result.size, _CHECK_CHUNK):
        got, wanted = result[start : start + _CHECK_CHUNK], expected[start : start + _CHECK_CHUNK]
        if not (np.abs(got - wanted) <= allowed if tolerance else got == wanted).all():
            return False
    return True
