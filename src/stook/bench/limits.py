"""The machine's own limit, to hold a kernel against."""

from __future__ import annotations

import numpy as np

from stook.bench.datasets import aligned_empty
from stook.bench.suite import Run
from stook.core.operation import CACHE_LINE
from stook.ir import Address, Buffer, Builder, Size, Step, Type
from stook.primitives.loops import MAX_TASK_WORK, ceil_div
from stook.runtime.cpu.native import native
from stook.runtime.cpu.script import assemble

_LONGEST_BYTES = 1 << 30  # more is copied in several passes; no cache holds even one


def streaming_copy(size: int) -> Run:
    """Copies `size` bytes between two warm, aligned buffers, on all threads, past the cache."""
    passes = ceil_div(size, _LONGEST_BYTES)
    size = size // passes & -CACHE_LINE
    source, target = (aligned_empty(size, np.uint8) for _ in range(2))
    source.fill(1)
    step = Step.of(
        _copy, Buffer(0), Buffer(1), size, groups=ceil_div(size, MAX_TASK_WORK), work=size
    )
    script = assemble([step] * passes)
    native().launch(script, source, target)
    return lambda: native().launch(script, source, target)


def _copy(k: Builder, source: Address, target: Address, size: Size) -> None:
    vector, start = Type.raw(k.target.vector_bytes), k.group * MAX_TASK_WORK
    for offset in k.range(start, k.min(start + MAX_TASK_WORK, size), vector.bytes):
        (target + offset).stream((source + offset).of(vector).load())
