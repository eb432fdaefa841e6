"""Turns a program into the script that the native entry runs."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable

from stook.ir import Step, larger
from stook.runtime.cpu import compiler, threads
from stook.runtime.cpu.entry_code import DONE, FAILED, Header
from stook.runtime.cpu.native import native
from stook.runtime.program import Branch, Program, all_steps

# About 6 us. Below this, handing work to another core costs more than it saves.
THREADED_WORK = 384 << 10
# About 50 us. Below this, a worker that has gone to sleep would arrive too late.
WAKING_WORK = 3 << 20

_read_work_and_threads = struct.Struct(f"{8 * Header.WORK}x2q").unpack_from


def is_threaded(step: Step) -> bool:
    return step.groups > 1 and step.work >= THREADED_WORK


def start_threads(script: bytes) -> None:
    work, count = _read_work_and_threads(script)
    if work >= THREADED_WORK:
        threads.start(count)


def assemble(program: Program) -> list[int]:
    """Compile what `program` needs, and lay it out last step first, so every jump is known."""
    work = larger(0, *[step.work for step in all_steps(program)])
    words = [DONE, work, threads.get_num_threads(), THREADED_WORK, WAKING_WORK]

    def add_step(step: Step, following: int, on_failure: int) -> int:
        position, address = len(words), compiler.kernel_address(step.kernel)
        words.extend((address, step.groups, step.work, following, on_failure, *step.words))
        return position

    def add(nodes: Program, following: int) -> int:
        for node in reversed(nodes):
            if isinstance(node, Branch):
                then, otherwise = add(node.then, following), add(node.otherwise, following)
                following = then
                for step in reversed(node.probe):
                    following = add_step(step, following, otherwise)
            else:
                following = add_step(node, following, FAILED)
        return following

    words[Header.FIRST] = add(program, DONE)
    return words


def launcher(program: Program) -> Callable[..., int]:
    """For a program that belongs to no operation. Given the arrays, it runs and gives 0."""
    script = array("q", assemble(program)).tobytes()
    start_threads(script)
    return lambda *arrays: native().launch(script, arrays)
