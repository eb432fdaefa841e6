"""The part of the language that only the CPU runtime is written in: calls, atomics, spinning."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from stook.ir.builder import Builder
from stook.ir.target import Target
from stook.ir.types import I64, POINTER, Type
from stook.ir.values import Function, Operand, Pointer, Value


class HostBuilder(Builder):
    def call(self, callee: str | Value, returns: Type | None, *args: Value) -> Value:
        """Call a C function, by name or by address."""
        result = returns or I64
        if isinstance(callee, str):
            return self.emit("call", result, *args, detail=(callee, returns))
        return self.emit("call", result, callee.to(POINTER), *args, detail=(None, returns))

    def symbol(self, name: str) -> Value:
        """The address of something that is imported by name."""
        return self.emit("symbol", POINTER, detail=name)

    def return_if(self, condition: Value, result: Callable[[HostBuilder], Value]) -> None:
        with self.when(condition, likely=False):
            self.effect("return", result(self))

    def switch(self, number: Value, cases: Mapping[Any, Callable[[], object]]) -> None:
        """Traces each case under a chain of tests, which LLVM turns into one jump."""
        with ExitStack() as others:
            for key, case in cases.items():
                with self.when(number == key):
                    case()
                others.enter_context(self.otherwise())

    def atomic(self, op: str, word: Pointer, value: Operand) -> Value:
        """Apply "add" or "xchg" in sequentially consistent order; returns the old word."""
        return self.emit("atomic", I64, word.address, self.coerce(value, I64), detail=op)

    def atomic_load(self, word: Pointer) -> Value:
        return self.emit("atomic_load", I64, word.address)

    def pause(self) -> None:
        """Idle for some tens of nanoseconds inside a spin loop."""
        self.effect("pause")

    def float_mode(self) -> Value:
        """This thread's rounding and denormal settings."""
        return self.emit("float_mode", I64)

    def set_float_mode(self, mode: Value) -> None:
        self.effect("set_float_mode", mode)


def trace_host(function: Callable[..., Value], target: Target, *signature: Type) -> Function:
    """Trace `function(k, *parameters)`, which returns its result."""
    k = HostBuilder(target)
    parameters = tuple(Value(k, type) for type in signature)
    result = function(k, *parameters)
    k.effect("return", result)
    name = function.__name__
    return Function(name, parameters, k.finish(name), result.type)
