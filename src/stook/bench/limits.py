"""The machine's own limit, to hold a kernel against."""

from __future__ import annotations

import numpy as np

from stook.bench.suite import Run
from stook.core.operation import CACHE_LINE, NDArray
from stook.ir import Address, Buffer, Builder, Size, Step, Type
from stook.primitives.loops import MAX_TASK_WORK, ceil_div
from stook.runtime.cpu.native import native
from stook.runtime.cpu.script import assemble


def streaming_copy(size: int) -> Run:
    """Copies `size` bytes between two warm, aligned buffers, on all threads, past the cache."""
    size -= size % CACHE_LINE
    source, target = _aligned(size), _aligned(size)
    groups = ceil_div(size, MAX_TASK_WORK)
    script = assemble([Step.of(_copy, Buffer(0), Buffer(1), size, groups=groups, work=size)])
    return lambda: native().launch(script, source, target)


def _copy(k: Builder, source: Address, target: Address, size: Size) -> None:
    vector, start = Type.raw(k.target.vector_bytes), k.group * MAX_TASK_WORK
    for offset in k.range(start, k.min(start + MAX_TASK_WORK, size), vector.bytes):
        (target + offset).stream((source + offset).of(vector).load())


def _aligned(size: int) -> NDArray:
    memory = np.ones(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :]
