"""Looking inside: what a call would run, and what the library has done and holds."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stook.codegen.llvm import print_llvm
from stook.core import prepared
from stook.core.arguments import check_choice
from stook.ir import Step
from stook.runtime import memory_pool
from stook.runtime.cpu import compiler, native, script
from stook.runtime.cpu.pool_state import State
from stook.runtime.cpu.targets import host_target
from stook.runtime.program import Branch, Program, all_steps


class Plan:
    """The launches that a call would make. Print it to see them all."""

    def __init__(self, title: str, program: Program) -> None:
        self._title, self._program = title, program

    @property
    def kernel(self) -> str | None:
        """The name of the kernel that does the most work, or None if there is no work."""
        step = self._main_step()
        return None if step is None else step.kernel.name

    def source(self, language: str = "llvm") -> str:
        """That kernel as "llvm" (before optimisation) or "asm"."""
        check_choice("source", "language", language, ("llvm", "asm"))
        step, target = self._main_step(), host_target()
        if step is None:
            return ""
        function = step.kernel.trace(target)
        if language == "llvm":
            return print_llvm([function], target)
        return compiler.assembly(function, target)

    def __repr__(self) -> str:
        lines = _describe(self._program) or ["nothing to run"]
        return "\n  ".join([f"{self._title} on cpu ({host_target().isa})", *lines])

    def _main_step(self) -> Step | None:
        return max(reversed(list(all_steps(self._program))), key=lambda s: s.work, default=None)


def _describe(program: Program) -> list[str]:
    lines = []
    for node in program:
        if isinstance(node, Branch):
            lines.append(f"if {' and '.join(step.kernel.name for step in node.probe)} passes:")
            lines += [f"  {line}" for line in _describe(node.then)]
            lines.append("else:")
            lines += [f"  {line}" for line in _describe(node.otherwise)]
        else:
            where = "threaded" if script.is_threaded(node) else "on the calling thread"
            tasks = f"{node.groups:,} task{'s' * (node.groups != 1)}"
            lines.append(f"{node.kernel.name}: {tasks}, {where}{node.note and ': '}{node.note}")
    return lines


def plan(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """What `operation(*args, **kwargs)` would run. Nothing is compiled, and nothing written.

    >>> print(stook.plan(stook.take, np.zeros((100, 256), np.float32), [3, 1], axis=0).kernel)
    copy_rows

    Only where a shape depends on the data (a mask's count) is that data read.
    """
    thread = threading.get_ident()
    if thread in prepared.recorders:
        raise RuntimeError("plan: one plan cannot be made inside another")
    programs: list[Program] = []
    try:
        prepared.recorders[thread] = programs
        operation(*args, **kwargs)
    finally:
        prepared.recorders.pop(thread, None)
    title = getattr(operation, "__name__", type(operation).__name__)
    if not programs:
        raise TypeError(f"plan: {title} is not one of stook's operations, and calls none")
    return Plan(title, [node for program in programs for node in program])


@dataclass(frozen=True)
class Stats(Mapping[str, int]):
    """Read a count by attribute or by name."""

    compilations: int  # runs of the compiler; code found in the disk cache does not count
    launches: int  # native calls
    uploads: int  # copies to a device
    downloads: int  # copies from a device
    pool_bytes: int  # memory that the pool remembers, in use or not

    def __getitem__(self, name: str) -> int:
        count: int = vars(self)[name]
        return count

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def stats() -> Stats:
    """Counts since the process began."""
    launches = int(native.state[State.LAUNCHES])
    return Stats(compiler.compilations, launches, 0, 0, memory_pool.pool_bytes())


def empty_cache() -> None:
    """Give back the pool's idle memory, and forget all plans. Compiled code stays."""
    memory_pool.clear()
    prepared.cache.clear()
