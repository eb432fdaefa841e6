"""The protocol that a back end implements, its errors, and the pool of its memory."""

from __future__ import annotations

import ctypes
import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stook.codegen.c_dialects import Dialect
from stook.runtime import environment

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]  # contiguous
Words: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
STAGED_BYTES = 1 << 20  # a larger upload is worth waiting for, to spare a second copy


class DeviceError(RuntimeError):
    """A device, or its driver, cannot be used."""


class GroupTooLarge(DeviceError):
    """A kernel, once built, allows fewer work-items in a group than it was planned for."""


class Properties(NamedTuple):
    description: str
    identity: str  # of the device and compiler: all that a binary depends on, besides its source
    memory_bytes: int
    buffer_bytes: int  # the most in one allocation
    argument_bytes: int
    group_size: int
    has_float64: bool
    launch_items: int = 2**63 - 1  # the most work-items in one launch


class Driver(ABC):
    """One in-order queue on one device. Its caller holds a lock."""

    dialect: Dialect
    properties: Properties

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """Memory: an address if the dialect has them, else a handle. May raise MemoryError."""

    @abstractmethod
    def free(self, memory: Any) -> None:
        """Queued work may still be using it."""

    @abstractmethod
    def upload(self, memory: Any, source: Bytes) -> None:
        """`source` may change as soon as this returns."""

    @abstractmethod
    def download(self, target: Bytes, memory: Any) -> None:
        """Waits for all that is queued."""

    @abstractmethod
    def compile(self, source: str) -> bytes:
        """A binary for `load`."""

    @abstractmethod
    def load(self, binary: bytes, name: str) -> Any:
        """A kernel for `launch`, valid on every queue of this device."""

    @abstractmethod
    def bind(self, kernel: Any, group_size: int, words: Words) -> Any:
        """A launch for any queue. Each time, it reads its number of groups and then its record."""

    @abstractmethod
    def launch(self, launches: Sequence[Any], buffers: Sequence[Sequence[Any]]) -> None:
        """In order. Each has a list of buffers, unless the dialect has addresses."""

    @abstractmethod
    def wait(self, everything: bool = False) -> None:
        """For this queue, or for other libraries' queues on the device too."""

    def finish(self) -> None:
        """Waits for this queue alone, which must still exist if it is another library's."""
        self.wait()

    def largest_group(self, kernel: Any) -> int:
        """A kernel that needs many registers may allow less than the device does."""
        return self.properties.group_size

    def refuse_capture(self) -> None:  # noqa: B027
        """Raises if another library is recording this queue's work, instead of running it."""

    def marker(self) -> Callable[[], bool]:
        """Tells whether the work queued so far has ended."""
        self.wait()
        return lambda: True

    def new_alarm(self) -> ctypes.c_int64 | None:
        """A zero on the host that kernels can write to, if the device allows that."""
        return None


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
        chosen = environment.integer_setting("STOOK_POOL_BYTES", 0, 1 << 62)
        self._limit = driver.properties.memory_bytes // 4 if chosen is None else chosen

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
