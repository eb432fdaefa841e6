"""Kernels and their launches: which arguments are compiled in, and which arrive at run time.

A planner passes a kernel any nesting of tuples. Each `int` becomes an int64 parameter and each
`Buffer` a pointer, so the kernel sees the planner's own records with traced values in them.
Everything else (types, flags, names, functions, `Fixed` numbers) is compiled in.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from numbers import Number
from typing import Any, NamedTuple, Protocol, TypeAlias

from stook.ir.builder import Builder
from stook.ir.recorded import Recorded
from stook.ir.target import Target
from stook.ir.types import I64, IMMEDIATE, POINTER, U8
from stook.ir.values import Function, Pointer, Value

Size: TypeAlias = Any  # an int in a planner, a Value in a kernel
Address: TypeAlias = Any  # a Buffer in a planner, a Pointer in a kernel


class Fixed(int):
    """A number to compile in."""

    __slots__ = ()


class Buffer(NamedTuple):
    """A place in one of the call's arrays."""

    slot: int
    offset: int = 0

    def moved(self, offset: int) -> Buffer:
        return type(self)(self.slot, self.offset + offset)


class Immediate(Buffer):
    """A host operand that reaches a device among the launch's arguments, with no upload."""

    __slots__ = ()
    BYTES = 16


class Kernel(NamedTuple):
    """A function with all that is compiled into it. Equal kernels share their machine code."""

    function: Callable[..., None]
    structure: Hashable
    group_size: int = 1

    @property
    def name(self) -> str:
        return self.function.__name__

    def trace(self, target: Target) -> Function:
        k = Builder(target, self.group_size)
        parameters: list[Value] = []
        self.function(k, *_bind(self.structure, k, parameters))
        return Function(self.name, tuple(parameters), k.finish(self.name), None, self.group_size)


class Details(Protocol):
    """What `stook.plan` shows of a step beyond its note. It is worked out only when asked for."""

    @property
    def loads_per_fma(self) -> float | None: ...

    @property
    def registers(self) -> int | None: ...

    def lines(self) -> list[str]: ...


class Step(NamedTuple):
    """One launch. `words` holds each size, and the slot and offset of each buffer, in order."""

    kernel: Kernel
    words: tuple[int, ...]
    groups: int
    work: int  # roughly the bytes moved: decides whether threads are worth waking
    note: Callable[[], str] = str
    details: Details | None = None

    @staticmethod
    def of(
        function: Callable[..., None],
        *arguments: Any,
        groups: int,
        work: int,
        group_size: int = 1,
    ) -> Step:
        words: list[int] = []
        kernel = Kernel(function, _split(arguments, words), group_size)
        return Step(kernel, tuple(words), groups, work)

    def noting(self, text: str, *values: Any) -> Step:
        """With a note for `stook.plan`. It is formatted only then, since that pins a size."""
        return self._replace(note=functools.partial(text.format, *values))


_PARAMETER_TYPES = {int: I64, Buffer: POINTER, Immediate: IMMEDIATE}


def _split(arguments: tuple[Any, ...], words: list[int]) -> Hashable:
    """Move the run-time leaves into `words`, and return the structure that is left."""
    structure: list[Hashable] = [type(arguments)]
    for node in arguments:
        kind: Any = type(node)
        if kind is int or kind is Recorded:
            words.append(node)
            structure.append(int)
        elif kind is Buffer or kind is Immediate:
            words += node
            structure.append(kind)
        else:
            structure.append(_split(node, words) if isinstance(node, tuple) else node)
    return tuple(structure)


def _bind(structure: Any, k: Builder, parameters: list[Value]) -> Any:
    if structure is int or structure is Buffer or structure is Immediate:
        parameters.append(Value(k, _PARAMETER_TYPES[structure]))
        return parameters[-1] if structure is int else Pointer(parameters[-1], U8)
    if isinstance(structure, tuple):
        fields = [_bind(field, k, parameters) for field in structure[1:]]
        return tuple(fields) if structure[0] is tuple else structure[0](*fields)
    if isinstance(structure, Number) and not isinstance(structure, bool | Fixed):
        raise TypeError(f"{structure!r} would be compiled in; pass an int, or a Fixed on purpose")
    return structure
