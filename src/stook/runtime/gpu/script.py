"""A device's program as words: for each launch its number of groups, and then its record.

A tape gives those words for any sizes. All that they lack is known only at the call, such as an
array's address, and is added to them in one step. So new sizes cost no Python for each argument.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stook.ir import IMMEDIATE, POINTER, Step
from stook.runtime.gpu.driver import Driver, Words
from stook.runtime.gpu.kernels import Built, Kernels

# A launch's operand: memory and an offset in it, or an immediate's bytes.
Argument: TypeAlias = Any

_MAX_GROUPS = 2**31 - 1
# What may be added to a word. Each argument follows with two values, as an immediate needs.
_NOTHING, _STATUS, _LAUNCHED, _ARGUMENTS = range(4)
_halves = struct.Struct("2q").unpack


class _Launch(NamedTuple):
    built: Built
    group_size: int
    start: int  # of its words
    slots: tuple[int, ...]  # of its buffers


class Script:
    """What a program's launches are for all sizes. Its caller holds the devices' lock."""

    def __init__(self, driver: Driver, launches: Sequence[_Launch], addends: Sequence[int]) -> None:
        self.launches, self._addends = launches, np.array(addends, np.intp)
        self.fallible = [number for number, each in enumerate(launches, 1) if each.built.can_fail]
        self._words = np.empty(len(addends), np.int64)
        ends = [*(each.start for each in launches), len(addends)][1:]
        self._bound = [
            driver.bind(each.built.handle, each.group_size, self._words[each.start : end])
            for each, end in zip(launches, ends, strict=True)
        ]

    def words_in(self, replayed: bytes) -> Words:
        return np.frombuffer(replayed, np.int64, len(self._words))

    def launch(
        self, driver: Driver, words: Words, arguments: Sequence[Argument], status: Any, before: int
    ) -> None:
        """`before` is the number of launches that the queue has had."""
        has_addresses = driver.dialect.has_addresses
        values, buffers = [0, status if has_addresses else 0, before], []
        for argument in arguments:
            if type(argument) is bytes:
                values += _halves(argument)
            else:
                values += argument[0] + argument[1] if has_addresses else argument[1], 0
        np.add(words, np.array(values, np.int64)[self._addends], self._words)
        if not has_addresses:
            buffers = [[status, *[arguments[s][0] for s in each.slots]] for each in self.launches]
        driver.launch(self._bound, buffers)


class Scripts:
    """Equal programs share a script, on all the queues of a device."""

    def __init__(self, name: str, driver: Driver, kernels: Kernels) -> None:
        self._name, self._driver, self._kernels = name, driver, kernels
        self._known: dict[Any, Script] = {}

    def assemble(self, operation: str, steps: Sequence[Step]) -> tuple[Script, list[int]]:
        """Builds the kernels. If one launch fails, those after it will do nothing."""
        words: list[int] = []
        addends: list[int] = []
        launches, first_fallible = [], 0
        for number, step in enumerate(steps, 1):
            self._check_size(operation, step)
            built, given = self._kernels.get(operation, step.kernel), iter(step.words)
            start, slots = len(words), []
            words += step.groups, 0, number, first_fallible or number  # the groups, then a `Header`
            addends += _NOTHING, _STATUS, _LAUNCHED, _LAUNCHED
            first_fallible = first_fallible or number * built.can_fail
            for kind in built.parameters:
                if kind == POINTER:
                    slots.append(int(next(given)))
                    addends.append(_ARGUMENTS + 2 * slots[-1])
                elif kind == IMMEDIATE:
                    low = _ARGUMENTS + 2 * int(next(given))
                    addends += [low, low + 1]
                    words.append(0)
                else:
                    addends.append(_NOTHING)
                words.append(next(given))
            launches.append(_Launch(built, step.kernel.group_size, start, tuple(slots)))
        key = *(step.kernel for step in steps), *addends
        if key not in self._known:
            self._known[key] = Script(self._driver, launches, addends)
        return self._known[key], words

    def _check_size(self, operation: str, step: Step) -> None:
        size = step.kernel.group_size
        if step.groups > min(_MAX_GROUPS, self._driver.properties.launch_items // size):
            raise ValueError(
                f"{operation}: {step.groups * size:,} work-items are too many for one launch on "
                f"{self._name}; split the work"
            )
