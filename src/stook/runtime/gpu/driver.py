"""The protocol that a back end implements, and its errors."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stook.codegen.c_dialects import Dialect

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
