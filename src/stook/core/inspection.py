"""Looking inside: what a call would run, and what the library has done and holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stook.codegen.c import print_c
from stook.codegen.c_dialects import DIALECTS
from stook.codegen.llvm import print_llvm
from stook.core import cache
from stook.core.arguments import check_choice
from stook.core.call import dry_run
from stook.core.templates import Draft
from stook.ir import Step, Target
from stook.ir.kernel import Details
from stook.runtime import memory_pool
from stook.runtime.cpu import compiler, native, script
from stook.runtime.cpu.pool_code import State
from stook.runtime.cpu.targets import host_target
from stook.runtime.gpu import device, registry
from stook.runtime.gpu import kernels as gpu_kernels
from stook.runtime.program import Branch, Program, all_steps


class Plan:
    """The launches that a call would make. Print it to see them all."""

    def __init__(self, title: str, calls: Sequence[Draft]) -> None:
        self._title, self._calls, self._kind = title, calls, calls[-1].call.kind
        self._program = [node for d in calls for node in d.program(d.call.kind.target())[0]]

    @property
    def kernel(self) -> str | None:
        """The name of the kernel that does the most work, or None if there is no work."""
        step = _main_step(self._program)
        return None if step is None else step.kernel.name

    @property
    def loads_per_fma(self) -> float | None:
        """In a contraction's innermost loop; None for any other operation."""
        return next((each.loads_per_fma for each in self._details() if each.registers), None)

    @property
    def registers(self) -> int | None:
        """The vector registers that a contraction's innermost loop needs."""
        return next((each.registers for each in self._details() if each.registers), None)

    def _details(self) -> Iterator[Details]:
        return (step.details for step in all_steps(self._program) if step.details is not None)

    def source(self, language: str = "llvm") -> str:
        """The code of the kernel that does the most work.

        >>> "copy_rows" in stook.plan(stook.take, np.zeros((9, 256)), [3, 1], axis=0).source()
        True

        Args:
            language: "llvm" (before optimisation), "asm", "opencl" or "cuda". It need not be that
                of the arrays' device: the call is then planned for it.
        """
        check_choice("source", "language", language, ("llvm", "asm", *DIALECTS))
        target = self._kind.target()
        if target.isa != language:
            target = DIALECTS[language].target if language in DIALECTS else host_target()
        step = _main_step([node for call in self._calls for node in call.program(target)[0]])
        if step is None:
            return ""
        function = step.kernel.trace(target)
        if language in DIALECTS:
            return print_c(function, DIALECTS[language])
        if language == "llvm":
            return print_llvm([function], target)
        return compiler.assembly(function, target)

    def __repr__(self) -> str:
        name, target = self._kind.place, self._kind.target()
        lines = _describe(self._program, target) or ["nothing to run"]
        where = name if target.is_gpu else f"{name} ({target.isa})"
        return "\n  ".join([f"{self._title} on {where}", *lines])


def _main_step(program: Program) -> Step | None:
    return max(reversed(list(all_steps(program))), key=lambda step: step.work, default=None)


def _describe(program: Program, target: Target) -> list[str]:
    lines = []
    repeats = Counter(node.kernel for node in program if isinstance(node, Step) and node.details)
    for node in program:
        if isinstance(node, Branch):
            lines.append(f"if {' and '.join(step.kernel.name for step in node.probe)} passes:")
            lines += [f"  {line}" for line in _describe(node.then, target)]
            lines.append("else:")
            lines += [f"  {line}" for line in _describe(node.otherwise, target)]
        elif node.details is None or node.kernel in repeats:
            unit = "group" if target.is_gpu else "task"
            shape = f"{node.groups:,} {unit}{'s' * (node.groups != 1)}"
            if target.is_gpu:
                shape += f" of {node.kernel.group_size}"
            else:
                shape += ", threaded" if script.is_threaded(node) else ", on the calling thread"
            if (count := repeats.pop(node.kernel, 1)) > 1:
                shape += f", the first of {count:,} launches"
            lines.append(f"{node.kernel.name}: {shape}{node.note() and ': '}{node.note()}")
            lines += [f"  {line}" for line in node.details.lines()] if node.details else []
    return lines


def plan(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """What `operation(*args, **kwargs)` would run. Its kernels are not compiled or run.

    >>> print(stook.plan(stook.take, np.zeros((100, 256), np.float32), [3, 1], axis=0).kernel)
    copy_rows

    Only where a shape depends on the data (a mask's count) is that data read.

    Args:
        operation: One of stook's operations, or a function that calls some.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.
    """
    with dry_run() as programs:
        operation(*args, **kwargs)
    title = getattr(operation, "__name__", type(operation).__name__)
    if not programs:
        raise TypeError(f"plan: {title} is not one of stook's operations, and calls none")
    return Plan(title, programs)


@dataclass(frozen=True)
class Stats(Mapping[str, int]):
    """What `stats` returns. Read a count by attribute or by name.

    Attributes:
        compilations: Runs of the compiler. Code that is found in the disk cache does not count.
        launches: Calls that reached compiled code, on the CPU or a device.
        uploads: Copies to a device.
        downloads: Copies from a device.
        pool_bytes: The memory that the pools hold, in use or not.
    """

    compilations: int
    launches: int
    uploads: int
    downloads: int
    pool_bytes: int

    def __getitem__(self, name: str) -> int:
        count: int = vars(self)[name]
        return count

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def stats() -> Stats:
    """The compilations, launches and transfers since the process began, and the pools' memory.

    >>> stook.stats()
    Stats(compilations=..., launches=..., uploads=..., downloads=..., pool_bytes=...)
    """
    return Stats(
        compilations=compiler.compilations + gpu_kernels.compilations,
        launches=int(native.state[State.LAUNCHES]) + device.counts["launches"],
        uploads=device.counts["uploads"],
        downloads=device.counts["downloads"],
        pool_bytes=memory_pool.pool_bytes() + sum(d.pool.held_bytes for d in registry.in_use()),
    )


def empty_cache() -> None:
    """Give back the pools' idle memory, and forget all plans. Compiled code stays.

    >>> stook.empty_cache()
    """
    memory_pool.clear()
    cache.clear()
    registry.clear_pools()
