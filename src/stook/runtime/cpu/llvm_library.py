"""llvmlite, imported at first use, and the lock that all use of it holds."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

# LLVM is not thread-safe, and a child must not inherit it halfway through a job, or its import.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@functools.cache
def llvm() -> Any:
    with lock:
        from llvmlite import binding

        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    return binding
