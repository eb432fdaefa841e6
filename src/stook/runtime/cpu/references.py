"""How compiled code calls Python, and makes and reads objects that have `__slots__`."""

from __future__ import annotations

import ctypes
from typing import Any

from stook.ir import I64, POINTER, Pointer, Value
from stook.ir.host import HostBuilder
from stook.runtime.cpu import objects

_MOST_HELD = 32


class References:
    """Those that a builtin holds, and drops however it ends."""

    def __init__(self, k: HostBuilder) -> None:
        self.k, self.held, self.count = k, k.local(_MOST_HELD, POINTER), k.var(0)

    def hold(self, made: Value) -> Value:
        """A new reference. A null one is an exception, which ends the call."""
        self.k.return_if(made.to(I64) == 0, lambda k: self._leave(made))
        self.held[self.count] = made
        self.count += 1
        return made

    def called(self, function: Value, *arguments: Value) -> Value:
        k, listed = self.k, self.k.local(len(arguments) + 1, POINTER)
        for place, argument in enumerate(arguments):
            listed[place] = argument
        count, no_names = k.constant(len(arguments)), k.constant(0).to(POINTER)
        made = k.call("PyObject_Vectorcall", POINTER, function, listed.address, count, no_names)
        return self.hold(made)

    def new_tuple(self, size: Value) -> Value:
        return self.hold(self.k.call("PyTuple_New", POINTER, size))

    def new(self, kind: type, slots: dict[str, Value]) -> Value:
        """The class must have been imported under its name."""
        k = self.k
        made = k.call("PyType_GenericAlloc", POINTER, k.symbol(kind.__name__), k.constant(0))
        self.hold(made)
        for name, value in slots.items():
            slot(made, kind, name).store(objects.shared(k, value))
        return made

    def give(self, result: Value) -> Value:
        """What to return."""
        return self._leave(objects.shared(self.k, result))

    def give_if(self, condition: Value, result: Value) -> None:
        self.k.return_if(condition, lambda k: self.give(result))

    def _leave(self, result: Value) -> Value:
        for place in self.k.range(0, self.count):
            self.k.call("Py_DecRef", None, self.held[place])
        return result


def is_same(k: HostBuilder, python_object: Value, name: str) -> Value:
    """Whether it is the object that was imported under that name."""
    return python_object.to(I64) == k.symbol(name).to(I64)


def slot(python_object: Value, kind: Any, name: str) -> Pointer:
    """Where it keeps one of its class's `__slots__`, which a mark in a blank instance shows."""
    blank, mark = object.__new__(kind), object()
    setattr(blank, name, mark)
    words = (ctypes.c_void_p * (kind.__basicsize__ // 8)).from_address(id(blank))
    return Pointer(python_object, POINTER).at(list(words).index(id(mark)))
