"""Reuses the memory of large results, because fresh pages fault as they are first written.

The pool remembers the blocks that it has handed out, and takes one back when it finds that nobody
else refers to it. So there are no finalisers, and forgetting a block is always safe: it then
lives exactly as long as its users. The limit covers all remembered blocks, in use or not.

The pool also stays near the peak, the most bytes that results have needed at once. It does so by
giving the pages at a block's end back to the system, so a later result faults in only those.
A size that keeps coming back, as a network's activations do, gets a block of its own instead.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from stook.runtime import environment, locks

POOLED_BYTES = 1 << 20  # malloc reuses smaller blocks well, and faster than we could
TRANSIENT_BYTES = 4 << 20  # the same for ever new sizes, to each of which a block must be fitted
_MAX_BLOCKS = 64  # bounds the search
_SPARE = 0.4  # of the peak, kept beyond it. Rounding to huge pages may bring that to a half
_LEAST_SPARE = 4 << 20  # giving back less would cost more in faults than it is worth
# A size that has found no exact fit so often is regular. The pool keeps this much spare for those.
_REGULAR_MISSES, _REGULAR_SPARE = 3, 64 << 20
_HEADROOM = 1.5  # of address space, when sizes creep upward, so that the next ones still fit

madvise = ctypes.CDLL(None).madvise
madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Block(ABC):
    address: int
    slack = 4  # how many times larger than a result its block may be

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.resident = capacity  # the bytes past this are zero, and take no memory
        self.leased = 0  # the size of its last result

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether nothing but this object can reach the memory."""

    def is_intact(self) -> bool:
        """Whether an idle block is still as it was made."""
        return True

    def cost(self, size: int) -> int:
        """The bytes that must be faulted in, or cleared, for a result of `size` bytes."""
        return max(0, size - self.resident)

    def trim(self, size: int) -> None:
        """Give back the pages past `size` bytes. The block must be idle and intact."""
        start, end = self.address + size, self.address + self.resident
        if start >= end:
            return
        first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        # Only Linux promises that such pages come back as zeros.
        may_drop = first < last and sys.platform == "linux"
        if may_drop and madvise(first, last - first, mmap.MADV_DONTNEED) == 0:
            ctypes.memset(last, 0, end - last)
            end = first
        ctypes.memset(start, 0, end - start)
        self.resident = size


B = TypeVar("B", bound=Block)
R = TypeVar("R")

_blocks: list[Block] = []  # least recently used first
_peak = 0
_misses: Counter[int] = Counter()  # by size
_lock = locks.new()


@functools.cache
def limit() -> int:
    return environment.pool_limit(environment.memory_bytes())


def lease(kind: type[B], size: int, wrap: Callable[[B], R]) -> R:
    """`wrap(block)` for a block of at least `size` bytes. The result must refer to its memory."""
    with _lock:
        for block in reversed(_blocks):  # an exact fit changes no totals, so a repeat is quick
            fits = block.resident == size and type(block) is kind
            if fits and block.is_idle() and block.is_intact() and _suits(block, size):
                _blocks.remove(block)
                break
        else:
            block = _fitted(kind, size)
        block.leased = size
        if block.resident <= limit():
            _blocks.append(block)
        return wrap(block)  # type: ignore[arg-type]


def _suits(block: Block, size: int) -> bool:
    return size <= block.capacity <= size * block.slack


def _fitted(kind: type[Block], size: int) -> Block:
    """An unlisted block for `size` bytes, for which the others have made room."""
    global _peak
    idle, live, waste = [], size, 0
    for block in _blocks[:]:
        if not block.is_idle():
            live, waste = live + block.leased, waste + block.resident - block.leased
        elif block.is_intact():
            idle.append(block)
        else:
            _blocks.remove(block)
    _peak, is_regular = max(_peak, live), _note_miss(size)
    spare = max(int(_SPARE * _peak), _LEAST_SPARE)
    room = min(_peak + max(spare, _REGULAR_SPARE * is_regular), limit()) - size
    suitable = [b for b in idle if type(b) is kind and _suits(b, size)]
    if is_regular and pool_bytes() <= room:
        block, suitable = _new(kind, size, []), []
    elif suitable:
        block = min(reversed(suitable), key=lambda b: b.cost(size))  # the latest is in the cache
        _blocks.remove(block)
        idle.remove(block)
    else:
        block = _new(kind, size, idle)
    block.trim(size + max(0, spare - waste))  # now, since it cannot be while the result lives
    if suitable and block.resident >= size:  # the pool does not grow
        return block
    block.resident = size
    if size <= limit():
        _shrink(idle, room)
        while len(_blocks) >= _MAX_BLOCKS or pool_bytes() + size > limit():
            del _blocks[0]
    return block


def _note_miss(size: int) -> bool:
    """Whether that size is regular."""
    if size not in _misses and len(_misses) >= _MAX_BLOCKS:
        _misses.clear()
    _misses[size] += 1
    return _misses[size] >= _REGULAR_MISSES


def _new(kind: type[Block], size: int, idle: list[Block]) -> Block:
    is_creeping = any(size / _HEADROOM < b.capacity < size and type(b) is kind for b in idle)
    try:
        block = kind(int(size * _HEADROOM) if is_creeping else size)
    except MemoryError:
        _shrink(idle, 0)
        block = kind(size)
    block.trim(size)
    return block


def _shrink(idle: list[Block], room: int) -> None:
    """Trim the idle blocks, oldest first, until the pool fits in `room` bytes."""
    while idle and (excess := pool_bytes() - room) > 0:
        kept = idle[0].resident - excess
        if kept >= POOLED_BYTES:
            idle[0].trim(kept)
        else:
            idle[0].trim(0)  # or malloc might keep its pages
            _blocks.remove(idle.pop(0))


def pool_bytes() -> int:
    with _lock:
        return sum(block.resident for block in _blocks)


def clear() -> None:
    global _peak
    with _lock:
        _blocks.clear()
        _misses.clear()
        _peak = 0
