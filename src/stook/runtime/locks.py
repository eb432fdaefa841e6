"""Makes a fork, and the interpreter's exit, wait until no other thread is halfway through a job.

A child has only the thread that forked: a lock that another held is never released there, and a
module that another was importing is never finished. An exit destroys a compiler's static objects
under any daemon thread that is still inside it. So both first take every lock that is listed here.
"""

from __future__ import annotations

import _imp
import atexit
import contextlib
import functools
import importlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

# It and `logging` take a lock at a fork, and would hold it against an import that we wait for.
# Hooks run in the reverse of their order, so theirs must be there before ours.
importlib.import_module("concurrent.futures.thread")

T = TypeVar("T")

_POLL_SECONDS = 0.001
# A whole program may run inside an import, and wait for the fork. We stop waiting for imports once
# none has begun or ended for this many polls.
_PATIENCE = 2000

# Python's own: a weak reference to the lock of each module that is being imported, by name.
_module_locks: dict[str, Any] = vars(importlib._bootstrap).get("_module_locks", {})
_endless_imports: weakref.WeakSet[Any] = weakref.WeakSet()
_locks: list[Any] = []
_held: dict[int, contextlib.ExitStack] = {}  # by each thread that is forking

# Each waits for threads that are not Python's, such as a driver's. They run under all the locks.
on_pause: list[Callable[[], None]] = []


def new() -> threading.RLock:
    """A lock that lives as long as the process, and that no child inherits held."""
    return guard(threading.RLock())


def guard(lock: threading.RLock) -> threading.RLock:
    """As `new`, for a lock that exists already."""
    _locks.append(lock)
    return lock


def cached_property(method: Callable[[Any], T]) -> functools.cached_property[T]:
    """Use this one: before Python 3.12, each of functools' has a lock that all instances share."""
    cached = functools.cached_property(method)
    if hasattr(cached, "lock"):
        guard(cached.lock)
    return cached


def _take_all(held: contextlib.ExitStack) -> bool:
    """Threads nest these locks in any order, so a caller that fails must let go and try again."""
    for lock in _locks:
        if not lock.acquire(timeout=10 * _POLL_SECONDS):
            return False
        held.callback(_release, lock)
    for wait in on_pause:
        wait()
    return True


def _release(lock: Any) -> None:
    with contextlib.suppress(RuntimeError):  # in a child, its owner may have reset it
        lock.release()


def _imports_of_others() -> set[Any]:
    locks = (reference() for reference in _module_locks.copy().values())
    return {lock for lock in locks if lock and lock.owner != threading.get_ident()}


def _wait_for_imports() -> None:
    before: set[int] = set()
    polls = 0
    # Only ids are kept, because a reference to a lock would keep it in Python's table.
    while now := set(map(id, _imports_of_others().difference(_endless_imports))):
        before, polls = now, polls + 1 if now == before else 0
        if polls == _PATIENCE:
            _endless_imports.update(_imports_of_others())
        time.sleep(_POLL_SECONDS)


def _before_fork() -> None:
    while True:
        _wait_for_imports()  # with no lock held: an import may need one
        with contextlib.ExitStack() as held:
            count = len(_locks)
            if _take_all(held):
                _imp.acquire_lock()  # now no import can begin
                held.callback(_imp.release_lock)
                if count == len(_locks) and _imports_of_others().issubset(_endless_imports):
                    _held[threading.get_ident()] = held.pop_all()
                    return
        time.sleep(_POLL_SECONDS)


def _after_fork() -> None:
    _held.pop(threading.get_ident(), contextlib.ExitStack()).close()


def _in_child() -> None:
    for lock in _imports_of_others():  # those that were given up on
        _module_locks.pop(lock.name, None)
    _after_fork()


class _LastAtExit:
    """Takes the locks for good. Exit handlers may need a thread's work, so it waits for them all:
    Python drops the handlers once the last has run. It also drops them, unrun, in some children.
    """

    is_exiting = False

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        while self.is_exiting:
            with contextlib.ExitStack() as held:
                if _take_all(held):
                    held.pop_all()
                    return
            time.sleep(_POLL_SECONDS)


guard(vars(logging)["_lock"])  # its holder may import, so it must be taken before imports stop
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
atexit.register(_LastAtExit())
