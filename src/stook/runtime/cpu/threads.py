"""The thread pool's Python half: how many threads there are, starting them, and finding PyTorch's
OpenMP runtime, so that the pool can borrow its threads while they spin.

GNU OpenMP hangs in the forked child of a process that has a team. So a forked child never borrows,
and since borrowing may create the team, we disband it before each fork.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from stook.runtime import environment
from stook.runtime.cpu import llvm_library
from stook.runtime.cpu.native import address_in, native, python_function, state
from stook.runtime.cpu.pool_code import MAX_THREADS, Slot, State

_START_FAILED = ctypes.c_ulong(-1).value
_TORCH_COUNT = "_ZN2at15get_num_threadsEv"  # at::get_num_threads

_chosen: int | None = None
_running = 0  # threads with a slot, the caller included
_is_started: bool | None = None  # None if not; else whether PyTorch's team has been offered too

# Called when plans made so far may assume the wrong threads.
on_change: list[Callable[[], None]] = []


def get_num_threads() -> int:
    """The most threads that one operation uses, the calling thread included.

    >>> stook.get_num_threads() >= 1
    True

    Once PyTorch is imported this follows `torch.set_num_threads`, unless `set_num_threads` or
    `STOOK_NUM_THREADS` has chosen a number.
    """
    if chosen := _chosen or _from_environment():
        return chosen
    default, most = _default_and_most()
    if not hasattr(torch := sys.modules.get("torch"), "get_num_threads"):
        return default
    state[State.FOLLOWED] = _address_of_torch_count()
    return min(int(torch.get_num_threads()), most)  # type: ignore[union-attr]


def set_num_threads(n: int) -> None:
    """Limit the threads of each operation, in the whole process. No result depends on it.

    >>> stook.set_num_threads(1)
    >>> stook.get_num_threads()
    1

    Args:
        n: The most threads for one call, from 1 to 256.
    """
    global _chosen
    try:
        count = operator.index(n)
    except TypeError:
        raise TypeError(f"set_num_threads: n must be an integer, not {n!r}") from None
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"set_num_threads: n is {count}, but must be from 1 to {MAX_THREADS}")
    with llvm_library.lock:
        _chosen, state[State.FOLLOWED] = count, 0
        _announce()


def start(wanted: int) -> None:
    """Have that many threads running. If the system refuses some, those we have do the work."""
    global _is_started
    has_torch = "torch" in sys.modules
    if _is_started is has_torch and wanted <= _running:
        return
    is_offered = offer_team()
    with llvm_library.lock:
        _is_started = None
        while _running < wanted and _add_slot():
            pass
        state[State.THREADS] = _running
        _is_started = has_torch if is_offered == has_torch else None


def _add_slot() -> bool:
    global _running
    pointer, number = ctypes.c_void_p, _running
    slot = state[State.SLOTS + number * Slot.SIZE :]
    if not slot[Slot.LOCK]:  # else an interrupt cut this function short, and the slot is ready
        lock = python_function("PyThread_allocate_lock", pointer)()
        python_function("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 1)
        slot[Slot.NUMBER], slot[Slot.LOCK] = number, lock
    new_thread = python_function("PyThread_start_new_thread", ctypes.c_ulong, pointer, pointer)
    worker, address = native().worker_address, slot.ctypes.data
    _running += 1  # first, so that no interrupt can lead to two threads on one slot
    if number > 0 and new_thread(worker, address) == _START_FAILED:
        _running -= 1
        return False
    return True


@functools.cache
def _from_environment() -> int | None:
    return environment.integer_setting("STOOK_NUM_THREADS", 1, MAX_THREADS)


@functools.cache
def _default_and_most() -> tuple[int, int]:
    """The second bounds PyTorch's count, whose default knows nothing of a container's quota."""
    # OpenMP's variable lists a count for each level of nesting, and is not ours to reject.
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    count, cpus = int(outermost) if outermost.isdecimal() else 0, environment.usable_cpus()
    return min(count or cpus, MAX_THREADS), min(max(count, cpus), MAX_THREADS)


@functools.cache
def _address_of_torch_count() -> int:
    """Each thread has its own count, so it is part of every call's key (see `key_code`)."""
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    return address_in(library, _TORCH_COUNT) if hasattr(library, _TORCH_COUNT) else 0


def _announce() -> None:
    global _is_started
    _is_started = None
    for listener in on_change:
        listener()


def _forget_workers() -> None:
    """A forked child has none of its parent's threads, and may have other settings."""
    global _running
    _running = 0
    _from_environment.cache_clear()
    _default_and_most.cache_clear()
    state[[State.THREADS, State.TAKEN, State.TEAM_OWNER]] = 0
    state[State.JOB :] = 0
    _announce()


os.register_at_fork(after_in_child=_forget_workers)


_FUNCTIONS = {
    State.GOMP_PARALLEL: "GOMP_parallel",
    State.OMP_GET_THREAD_NUM: "omp_get_thread_num",
    State.OMP_GET_MAX_THREADS: "omp_get_max_threads",
    State.PTHREAD_GETCPUCLOCKID: "pthread_getcpuclockid",
}
_NO_CLOCK = 2**31 - 1
_OMP_PAUSE_SOFT = 1
_PF_FORKNOEXEC = 0x40  # in the flags of /proc/self/stat


def offer_team() -> bool:
    """Let the main thread borrow its team. False if this is another, or PyTorch is not imported."""
    can_offer = hasattr(sys.modules.get("torch"), "get_num_threads") and _is_main_thread()
    if can_offer:
        _offer_once()
    return can_offer


@functools.cache
def _offer_once() -> None:
    torch = sys.modules["torch"]
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        library = ctypes.CDLL(torch._C.__file__)  # finds the symbols of its dependencies too
        functions = {word: address_in(library, name) for word, name in _FUNCTIONS.items()}
        disband = library.omp_pause_resource_all
    except (OSError, AttributeError):  # not Linux, or a build without OpenMP
        return
    if flags & _PF_FORKNOEXEC:
        return
    torch.get_num_threads()  # makes PyTorch size the team before we can start it
    state[list(functions)] = list(functions.values())
    state[State.JOIN], state[State.TEAM_CLOCK] = native().join_address, _NO_CLOCK

    def before_fork() -> None:
        if state[State.TEAM_OWNER] == threading.get_ident():
            disband(_OMP_PAUSE_SOFT)

    os.register_at_fork(before=before_fork)
    state[State.TEAM_OWNER] = threading.get_ident()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
