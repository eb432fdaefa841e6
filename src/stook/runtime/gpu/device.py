"""A device: a queue with its memory, its kernels, and the failures that nobody has seen yet."""

from __future__ import annotations

import ctypes
import functools
import os
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from stook.codegen.c import Status
from stook.ir import U8, Address, Buffer, Builder, Kernel, Size, Step
from stook.runtime import locks
from stook.runtime.gpu.driver import Bytes, DeviceError, Driver, Words
from stook.runtime.gpu.kernels import Kernels
from stook.runtime.gpu.pool import Block, Pool
from stook.runtime.gpu.script import Argument, Script, Scripts

Explain: TypeAlias = Callable[[Sequence[int]], Exception]

MAX_QUEUED = 4096  # launches; it bounds what the queue, and the record of them, can hold

counts: Counter[str] = Counter()  # of launches, uploads and downloads
# One lock for all devices. Setting a kernel's arguments is not thread-safe, a program's launches
# must have consecutive numbers, and arrays change their state under it.
lock = locks.new()
_forks: list[None] = []
os.register_at_fork(after_in_child=lambda: _forks.append(None))


def generation() -> int:
    return len(_forks)


def forked_error(name: str) -> DeviceError:
    return DeviceError(
        f"{name} was opened before this process was forked, and cannot be used in it; start "
        "workers with the 'spawn' method, or keep device work in the parent"
    )


def or_zeros(step: Step, result: Buffer, size: int) -> Step:
    """`step`, which clears `result` instead if an earlier launch of its call has failed."""
    function, structure, group_size = step.kernel
    own = Step.of(_or_zeros(function), result, size, step.groups * group_size, groups=1, work=0)
    kernel = Kernel(own.kernel.function, (*own.kernel.structure, structure), group_size)  # type: ignore[misc]
    return step._replace(kernel=kernel, words=own.words + step.words)


@functools.cache
def _or_zeros(function: Callable[..., None]) -> Callable[..., None]:
    def kernel(k: Builder, result: Address, size: Size, items: Size, arguments: Any) -> None:
        with k.when(k.has_failed):
            for byte in k.range(k.group * k.group_size + k.item, size, items):
                result.of(U8)[byte] = 0
        with k.otherwise():
            function(k, *arguments)

    kernel.__name__ = f"{function.__name__}_or_zeros"
    return kernel


class Device:
    """Every method but `check` must be called under `lock`."""

    def __init__(self, name: str, driver: Driver, home: Device | None = None) -> None:
        self.name, self.driver, self.pool = name, driver, Pool(name, driver)
        self.home: Device = home or self  # itself, unless this is a stream of another library's
        self.kernels: Kernels = home.kernels if home else Kernels(name, driver)
        self.scripts: Scripts = home.scripts if home else Scripts(name, driver, self.kernels)
        self._generation = generation()
        self._status: Block | None = None
        self._is_clear = False
        self._launched = self._seen = 0
        self._fallible: dict[int, Explain] = {}  # by launch, since the status was last read
        self._failure: Exception | None = None
        self._alarm: ctypes.c_int64 | None = None  # spares a download while all is well
        self._held: deque[tuple[Callable[[], bool], object]] = deque()

    @property
    def is_usable(self) -> bool:
        return self._generation == len(_forks)

    def check(self) -> None:
        if self._generation != len(_forks):
            raise forked_error(self.name)

    def upload(self, memory: Any, source: Bytes) -> None:
        self.check()
        if source.size:
            self.driver.upload(memory, source)
            counts["uploads"] += 1

    def download(self, target: Bytes, memory: Any) -> None:
        self.check()
        self.raise_failure()
        if target.size:
            self.driver.download(target, memory)
            counts["downloads"] += 1
            self._let_go()

    def run(
        self, script: Script, words: Words, arguments: Sequence[Argument], explain: Explain
    ) -> None:
        """Queue a program."""
        before = self._launched
        if before - self._seen >= MAX_QUEUED:
            self.wait()
        self._let_go()
        status = self._clear_status()
        for number in script.fallible:
            self._fallible[before + number] = explain
        self._launched += len(script.launches)
        script.launch(self.driver, words, arguments, status, before)
        counts["launches"] += 1

    def hold(self, owners: object) -> None:
        """Keeps other libraries' arrays alive until the work that is queued has ended."""
        self._held.append((self.driver.marker(), owners))

    def _let_go(self) -> None:
        while self._held and self._held[0][0]():
            self._held.popleft()

    def wait(self, everything: bool = False) -> None:
        """Until the queue is empty. A failure is kept for `raise_failure`."""
        self.check()
        # With no status, nothing of ours has run. If it must be read, that waits too.
        if everything or (self._status is not None and not self._fallible):
            self.driver.wait(everything)
        self._read_status()
        self._seen = self._launched
        self._let_go()

    def raise_failure(self, is_current: bool = False) -> None:
        """Raise, once, the error of the first launch that failed. Waits if any still might.

        `is_current` says that the queue has just been used, and so still exists.
        """
        self._read_status(is_current)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _read_status(self, is_current: bool = False) -> None:
        if not self._fallible or self._status is None:
            return
        if self._alarm is not None:
            self.driver.finish() if is_current else self.driver.wait()
            self._seen = self._launched
            if not self._alarm:
                self._fallible.clear()
                return
            self._alarm.value = 0
        words = np.empty(Status.SIZE, np.int64)
        self.home.driver.download(words.view(np.uint8), self._status.memory)
        if words[Status.CLAIMED]:
            explain = self._fallible[int(words[Status.FIRST])]
            self._failure = self._failure or explain(words[Status.EVIDENCE :].tolist())
            self._is_clear = False
        self._fallible.clear()

    def _clear_status(self) -> Any:
        if self._status is None:
            self._alarm = self.driver.new_alarm()
            self._status = self.pool.allocator(8 * Status.SIZE)()
        if not self._is_clear:
            words = np.zeros(Status.SIZE, np.int64)
            words[Status.ALARM] = 0 if self._alarm is None else ctypes.addressof(self._alarm)
            self.driver.upload(self._status.memory, words.view(np.uint8))
            self._is_clear = True
        return self._status.memory
