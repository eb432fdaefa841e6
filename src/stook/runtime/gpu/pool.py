"""A queue's pool of device memory. Blocks are kept by size class, and used again without a wait."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from stook.runtime import environment
from stook.runtime.gpu.driver import Driver

_SMALLEST, _KEPT_BITS = 512, 4


def size_class(size: int) -> int:
    """Rounded up to its leading bits, which adds an eighth at most."""
    step = max(1 << max(size.bit_length() - _KEPT_BITS, 0), _SMALLEST)
    return -(-max(size, 1) // step) * step


class Block:
    """Returns its memory to the pool when it is dropped.

    The finaliser runs no Python code, in which a Ctrl-C would be swallowed. It is atomic, so it
    needs no lock, whichever thread it is on.
    """

    __slots__ = ("__del__", "memory")

    def __init__(self, memory: Any, idle: list[Any]) -> None:
        self.memory, self.__del__ = memory, functools.partial(idle.append, memory)


class Pool:
    def __init__(self, name: str, driver: Driver) -> None:
        self._name, self._driver = name, driver
        self._idle: dict[int, list[Any]] = defaultdict(list)
        self._returned: list[tuple[int, Any]] = []  # from other libraries, with their capacities
        self.held_bytes = 0  # in use or idle
        self._limit = environment.pool_limit(driver.properties.memory_bytes)

    def check_fits(self, name: str, what: Callable[[], str], size: int) -> None:
        limit = self._driver.properties.buffer_bytes
        if size > limit:
            raise MemoryError(
                f"{name}: {what()} needs {size:,} bytes, but one buffer on {self._name} holds at "
                f"most {limit:,}; split the work, or use another device"
            )

    def allocator(self, size: int) -> Callable[[], Block]:
        """Gives a block of that size at each call."""
        capacity = self._capacity(size)
        idle = self._idle[capacity]
        return lambda: Block(idle.pop() if idle else self._allocate(capacity), idle)

    def lend(self, block: Block, size: int) -> None:
        """Another queue may still use `block` when it is dropped, so its reuse needs a wait."""
        block.__del__ = functools.partial(
            self._returned.append, (self._capacity(size), block.memory)
        )

    def _capacity(self, size: int) -> int:
        return min(size_class(size), self._driver.properties.buffer_bytes)

    def _allocate(self, capacity: int) -> Any:
        if returned := len(self._returned):
            self._driver.wait(everything=True)
            self._take_back(returned)
            if self._idle[capacity]:
                return self._idle[capacity].pop()
        total = self._driver.properties.memory_bytes
        if self.idle_bytes > self._limit or self.held_bytes + capacity > total:
            self.clear()
        # OpenCL would promise the memory, and fail in some later launch.
        if self.held_bytes + capacity > total:
            raise MemoryError(
                f"{self._name} has {total:,} bytes, and arrays hold {self.held_bytes:,} of them: "
                f"no room for {capacity:,} more; delete some, or use another device"
            )
        try:
            memory = self._driver.allocate(capacity)
        except MemoryError:
            self.clear()
            memory = self._driver.allocate(capacity)
        self.held_bytes += capacity
        return memory

    @property
    def idle_bytes(self) -> int:
        return sum(capacity * len(idle) for capacity, idle in self._idle.items())

    def _take_back(self, count: int) -> None:
        for _ in range(count):
            capacity, memory = self._returned.pop(0)
            self._idle[capacity].append(memory)

    def clear(self) -> None:
        self._take_back(len(self._returned))  # `free` waits
        for capacity, idle in self._idle.items():
            while idle:
                self._driver.free(idle.pop())
                self.held_bytes -= capacity
