"""Finds PyTorch's OpenMP runtime, so that the pool can borrow its threads while they spin.

GNU OpenMP hangs in the forked child of a process that has a team. So a forked child never borrows,
and since borrowing may create the team, we disband it before each fork.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from pathlib import Path

from stook.runtime.cpu.native import address_in, native, state
from stook.runtime.cpu.pool_state import State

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
