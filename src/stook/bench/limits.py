"""The machine's own limit, to hold a kernel against."""

from __future__ import annotations

import numpy as np

from stook.bench.harness import race
from stook.bench.peers import Peers
from stook.bench.suite import Contest, Figure, Peak, Run
from stook.core.arrays.ndarrays import aligned_empty
from stook.core.operation import CACHE_LINE, DType
from stook.ir import Address, Buffer, Builder, Size, Step, Type
from stook.primitives.loops import MAX_TASK_WORK, ceil_div
from stook.runtime.cpu.script import launcher
from stook.runtime.cpu.targets import host_target
from stook.runtime.cpu.threads import get_num_threads

_LONGEST_BYTES = 1 << 30  # more is copied in several passes; no cache holds even one
_CHAINS, _TURNS, _TASKS_PER_THREAD = 12, 20_000, 32  # more chains than FMAs in flight


def streaming_copy(size: int) -> Run:
    """Copies `size` bytes between two warm, aligned buffers, on all threads, past the cache."""
    passes = ceil_div(size, _LONGEST_BYTES)
    size = size // passes & -CACHE_LINE
    source, target = (aligned_empty(size, np.uint8) for _ in range(2))
    source.fill(1)
    step = Step.of(
        _copy, Buffer(0), Buffer(1), size, groups=ceil_div(size, MAX_TASK_WORK), work=size
    )
    run = launcher([step] * passes)
    run(source, target)
    return lambda: run(source, target)


def _copy(k: Builder, source: Address, target: Address, size: Size) -> None:
    vector, start = Type.raw(k.target.vector_bytes), k.group * MAX_TASK_WORK
    for offset in k.range(start, k.min(start + MAX_TASK_WORK, size), vector.bytes):
        (target + offset).stream((source + offset).of(vector).load())


def fma_peak(products: int, dtype: DType) -> Peak:
    """What so many multiply-adds would take on all threads, if they needed no memory."""
    type, tasks = Type("float", 8 * dtype.itemsize), _TASKS_PER_THREAD * get_num_threads()
    lanes = host_target().lanes(type)
    run = launcher([Step.of(_multiply, type, Buffer(0), _TURNS, groups=tasks, work=1 << 30)])
    numbers = np.zeros((tasks, _CHAINS, lanes), dtype)
    return Peak(lambda: run(numbers), products / (numbers.size * _TURNS))


def with_peak(peers: Peers, contest: Contest, depth: int) -> Contest:
    """Counts `depth` products for each element of the result, so Winograd can pass 100%."""
    size, dtype = contest.expected.size, contest.expected.dtype
    return contest._replace(peak=fma_peak(size * depth, dtype) if peers.device == "cpu" else None)


def peak_figures() -> list[Figure]:
    peaks = {name: fma_peak(10**9, np.dtype(name)) for name in ("float32", "float64")}
    times = race({name: peak.burst for name, peak in peaks.items()})
    rates = {name: 2 / (times[name] * peak.bursts) for name, peak in peaks.items()}
    return [Figure(f"The FMA peak, {name}", f"{rate:.0f} GFLOP/s") for name, rate in rates.items()]


def _multiply(k: Builder, type: Type, numbers: Address, turns: Size) -> None:
    own = numbers.of(type.vector(k.target.lanes(type))).at(k.group * _CHAINS)
    factor, sums = own[0], [k.var(own[chain]) for chain in range(_CHAINS)]
    for _ in k.range(0, turns):
        for total in sums:
            total.set(k.multiply_add(total, factor, factor))
    for chain, total in enumerate(sums):
        own[chain] = total
