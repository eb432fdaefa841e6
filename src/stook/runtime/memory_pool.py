"""Reuses the memory of large results, because fresh pages fault as they are first written.

The pool remembers the blocks that it has handed out, and takes one back when it finds that nobody
else refers to it. So there are no finalisers, and forgetting a block is always safe: it then
lives exactly as long as its users. The limit covers all remembered blocks, in use or not.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from stook.runtime import environment, locks

POOLED_BYTES = 1 << 20  # malloc reuses smaller blocks well, and faster than we could
_MAX_BLOCKS = 64  # bounds the search
_SLACK = 1.25  # how much larger than the request a reused block may be
_HEADROOM = 1.125  # added when sizes creep upward, so that the next one still fits


class Block(ABC):
    capacity: int

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether nothing but this object can reach the memory."""

    def is_intact(self) -> bool:
        """Whether an idle block is still as it was made."""
        return True


B = TypeVar("B", bound=Block)
R = TypeVar("R")

_blocks: list[Block] = []  # least recently used first
_lock = locks.new()


@functools.cache
def limit() -> int:
    chosen = environment.integer_setting("STOOK_POOL_BYTES", 0, 1 << 62)
    return environment.memory_bytes() // 4 if chosen is None else chosen


def lease(kind: type[B], size: int, wrap: Callable[[B], R]) -> R:
    """`wrap(block)` for a block of at least `size` bytes. The result must refer to its memory."""
    with _lock:
        outgrown = []
        for block in _blocks[::-1]:
            near = size / _SLACK <= block.capacity <= size * _SLACK
            if not (near and type(block) is kind and block.is_idle()):
                continue
            if block.capacity >= size and block.is_intact():
                _blocks.remove(block)
                _blocks.append(block)
                return wrap(block)
            outgrown.append(block)
        creeping = any(block.capacity < size for block in outgrown)
        for block in outgrown:
            _blocks.remove(block)
        return wrap(_add(kind, int(size * _HEADROOM) if creeping else size))


def _add(kind: type[B], capacity: int) -> B:
    keep = capacity <= limit()
    while keep and _blocks and (len(_blocks) >= _MAX_BLOCKS or pool_bytes() + capacity > limit()):
        del _blocks[0]
    try:
        block = kind(capacity)
    except MemoryError:
        clear()
        block = kind(capacity)
    if keep:
        _blocks.append(block)
    return block


def pool_bytes() -> int:
    with _lock:
        return sum(block.capacity for block in _blocks)


def clear() -> None:
    with _lock:
        _blocks.clear()
