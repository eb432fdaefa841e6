"""Python's operators on `stook.Array`."""

# mypy: no-warn-return-any
from __future__ import annotations

from collections.abc import Callable
from sys import modules
from typing import Any, Self

from stook.core.arrays import resident
from stook.core.arrays.resident import Resident
from stook.core.public import is_being_read, outside_graph
from stook.dense.matmul import matmul
from stook.elementwise import operand_code
from stook.elementwise.api import spelling_of
from stook.elementwise.operation import apply
from stook.formula.graph import Operator, Operators, Symbol

_NAME = "stook.Array"


def _direct(op: str, *, swap: bool = False) -> Operator:
    """Two Python calls shorter than an operator of `Operators`."""
    spelling = spelling_of(op, 2)

    def method(self: Arithmetic, other: Any) -> Any:
        operands = (other, self) if swap else (self, other)
        is_read = "torch._dynamo" in modules and is_being_read()
        result = None if is_read else operand_code.try_apply(spelling, operands)
        return self._compute(op, *operands) if result is None else result

    return method


def _in_place(op: str) -> Operator:
    def method(self: Arithmetic, other: Any) -> Any:
        apply(spelling_of(op, 2), (self, *self._to_write(other)), self, self._dtype)
        return self

    return method


class Arithmetic(Resident, Operators):
    """The operators of `Array`, which adds the rest."""

    __slots__ = ()
    to: Callable[..., Any]
    to_device: Callable[..., Any]

    def _compute(self, op: str, *operands: Any) -> Any:
        if "torch._dynamo" in modules and is_being_read():
            return outside_graph(Arithmetic._compute, self, op, *operands)
        spelling = spelling_of(op, len(operands))
        if (result := operand_code.try_apply(spelling, operands)) is not None:
            return result
        for operand in operands:
            is_foreign_text = isinstance(operand, str) and self._dtype.kind not in "SU"
            if operand is None or is_foreign_text or isinstance(operand, Symbol):
                return NotImplemented
            if getattr(operand, "__array_ufunc__", True) is None:  # it has operators of its own
                return NotImplemented
        return apply(spelling, operands)

    def _to_write(self, *sources: Any) -> tuple[Any, ...]:
        """What a write to this array reads. With no named device, it goes to theirs if it can."""
        if resident.repeats_elements(self):
            raise ValueError(f"{_NAME}: a broadcast view cannot be written to; copy it first")
        if not (storage := self._storage).follows:
            return sources
        if storage.is_exposed:
            return tuple(a.to("cpu") if isinstance(a, Arithmetic) else a for a in sources)
        for source in sources:
            if isinstance(source, Resident) and (device := source._storage.device):
                resident.settle(_NAME, storage, device)
        return sources

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __matmul__(self, other: Any) -> Self:
        declines = getattr(other, "__array_ufunc__", True) is None  # as a sparse array does
        return NotImplemented if declines else matmul(self, other)

    def __rmatmul__(self, other: Any) -> Self:
        return matmul(other, self)

    def __imatmul__(self, other: Any) -> Self:
        matmul(self, self._to_write(other)[0], out=self)
        return self

    __add__, __radd__ = _direct("add"), _direct("add", swap=True)
    __sub__, __rsub__ = _direct("subtract"), _direct("subtract", swap=True)
    __mul__, __rmul__ = _direct("multiply"), _direct("multiply", swap=True)
    __truediv__, __rtruediv__ = _direct("divide"), _direct("divide", swap=True)

    __iadd__ = _in_place("add")
    __isub__ = _in_place("subtract")
    __imul__ = _in_place("multiply")
    __itruediv__ = _in_place("divide")
    __ifloordiv__ = _in_place("floor_divide")
    __imod__ = _in_place("remainder")
    __ipow__ = _in_place("power")
    __iand__ = _in_place("bitwise_and")
    __ior__ = _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")
    __ilshift__ = _in_place("left_shift")
    __irshift__ = _in_place("right_shift")
