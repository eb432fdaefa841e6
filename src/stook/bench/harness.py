"""Checks every contender's result, then times them in turns."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import stook
from stook.bench.suite import Contest, Run
from stook.core.intake import is_tensor

OURS, LIMIT, PEAK = "stook", "streaming copy", "FMA peak"

_BATCH_SECONDS = 2e-4  # long enough for the clock
_TURN_SECONDS = 8e-3  # outlasts the spinning threads of the contender before
_CASE_SECONDS = 1.0
_ROUNDS = (3, 7)
# A peer that is this slow, and this many times slower than another, is timed only once.
_SLOW_SECONDS, _FAR_BEHIND = 0.1, 4
_CHECK_CHUNK = 1 << 22


class WrongResultError(RuntimeError):
    pass


class Result(NamedTuple):
    """Median seconds for one call."""

    ours: float
    peers: Mapping[str, float]
    limit: float | None = None
    with_out: Result | None = None
    share_of_peak: float | None = None

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        return min(self.peers.values()) / self.ours if self.peers else None


def measure(name: str, contest: Contest, quick: bool = False) -> Result:
    try:
        return _measure(name, contest, quick)
    finally:
        if contest.after:
            contest.after()


def _measure(name: str, contest: Contest, quick: bool) -> Result:
    runs = {OURS: contest.ours, **contest.peers}
    for contender, run in runs.items():
        if not _agrees(run(), contest.expected, contest.tolerance):
            raise WrongResultError(f"{contender} gave a wrong result for {name}")
    limits = {LIMIT: contest.limit, PEAK: contest.peak and contest.peak.burst}
    times = race(runs | {name: run for name, run in limits.items() if run}, quick, contest.rests)
    stook.empty_cache()
    with_out = measure(f"{name} with out=", contest.with_out, quick) if contest.with_out else None
    ours, limit = times.pop(OURS), times.pop(LIMIT, None)
    share = times.pop(PEAK) * contest.peak.bursts / ours if contest.peak else None
    return Result(ours, times, limit, with_out, share)


def race(
    runs: Mapping[str, Run], quick: bool = False, rests: Mapping[str, float] = {}
) -> dict[str, float]:
    """Median seconds a call. Contenders alternate, so that noise falls on all alike."""
    names = list(runs)
    first = {name: _seconds(runs[name], 1) for name in names}
    best = min(
        (seconds for name, seconds in first.items() if name not in (OURS, LIMIT, PEAK)), default=0
    )
    cutoff = max(_FAR_BEHIND * best, _SLOW_SECONDS)
    far_behind = {name: first[name] for name in names if name != OURS and first[name] > cutoff}
    names = [name for name in names if name not in far_behind]
    rounds = int(_CASE_SECONDS / sum(max(first[name], _TURN_SECONDS) for name in names))
    rounds = _ROUNDS[0] if quick else min(max(rounds, _ROUNDS[0]), _ROUNDS[1])
    turns: dict[str, list[float]] = {name: [] for name in names}
    gc.disable()
    try:
        for number in range(rounds):
            for name in names if number % 2 else reversed(names):
                turns[name].append(_turn(runs[name]))
                if name in rests:
                    time.sleep(rests[name])
    finally:
        gc.enable()
    return {name: statistics.median(turns[name]) for name in names} | far_behind


def _turn(run: Run) -> float:
    """The first half of a turn warms the caches and is not counted, unless one call fills it."""
    end = time.perf_counter() + _TURN_SECONDS
    samples, calls = [_seconds(run, 1)], 1
    while time.perf_counter() < end:
        calls = max(1, min(int(_BATCH_SECONDS / samples[-1]), 4 * calls))
        samples.append(_seconds(run, calls))
    return statistics.median(samples[len(samples) // 2 :])


def _seconds(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def on_host(array: Any) -> Any:
    return np.asarray(array.detach().cpu() if is_tensor(array) else array)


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
