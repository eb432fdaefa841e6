"""What the process is given: settings from the environment, and the machine's limits."""

from __future__ import annotations

import functools
import os
from pathlib import Path


def integer_setting(name: str, low: int, high: int) -> int | None:
    """The environment variable `name` as an integer, or None if it is unset."""
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and low <= int(text) <= high):
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {text!r}")
    return int(text)


def pool_limit(memory: int) -> int:
    """The most bytes that a pool may keep, of `memory` in all."""
    chosen = integer_setting("STOOK_POOL_BYTES", 0, 1 << 62)
    return memory // 4 if chosen is None else chosen


def usable_cpus() -> int:
    """The CPUs that this process may run on, within its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    match _numbers("/sys/fs/cgroup/cpu.max"):
        case [quota, period]:
            return min(count, -(-quota // period))
    return count


@functools.cache
def memory_bytes() -> int:
    """The machine's memory, within the container's limit."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return min([physical, *(limit for path in limits for limit in _numbers(path))])


def _numbers(path: str) -> list[int]:
    try:
        return [int(word) for word in Path(path).read_text().split()]
    except (OSError, ValueError):  # no such controller, or "max"
        return []
