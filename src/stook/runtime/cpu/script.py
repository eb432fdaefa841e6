"""Turns a program into the script that the native entry runs."""

from __future__ import annotations

import struct

from stook.ir import Step
from stook.runtime.cpu import compiler, threads
from stook.runtime.cpu.entry_code import DONE, FAILED, LONG, Header
from stook.runtime.program import Branch, Program

# About 10 us. Below this, handing work to another core costs more than it saves.
THREADED_WORK = 640 << 10
# About 50 us. Below this, a worker that has gone to sleep would arrive too late.
WAKING_WORK = 3 << 20


def is_threaded(step: Step) -> bool:
    return step.groups > 1 and step.work >= THREADED_WORK


def assemble(program: Program) -> bytes:
    """Compile what `program` needs, and lay it out last step first, so every jump is known."""
    words = [0] * Header.SIZE

    def add_step(step: Step, following: int, on_failure: int) -> int:
        threaded = is_threaded(step)
        if threaded:
            threads.start()
        words[Header.RELEASES_GIL] |= step.work >= THREADED_WORK
        position, address = len(words), compiler.kernel_address(step.kernel)
        sharing = LONG if threaded and step.work >= WAKING_WORK else int(threaded)
        words.extend((address, step.groups, sharing, following, on_failure, *step.words))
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
    return struct.pack(f"{len(words)}q", *words)
