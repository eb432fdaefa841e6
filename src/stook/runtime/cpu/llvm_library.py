"""llvmlite, imported at first use, and what all use of it must hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from stook.runtime import locks, signals

P = ParamSpec("P")
R = TypeVar("R")

lock = locks.new()  # LLVM is not thread-safe


def uses_llvm(function: Callable[P, R]) -> Callable[P, R]:
    """For each function that calls `llvm`, or whose callees do. It must drop LLVM's objects too.

    An exception from a signal handler, such as Ctrl-C, can leave llvmlite's own lock held, or make
    it free a string twice. So handlers run when the function has returned.
    """

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        with lock, signals.deferred():
            return function(*args, **kwargs)

    return guarded


@functools.cache
def llvm() -> Any:
    from llvmlite import binding

    locks.guard(binding.ffi.lib._lock._lock)  # Numba takes it too
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding
