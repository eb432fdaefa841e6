"""What a trace is made of: values that overload Python's operators, and instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from stook.ir.types import BOOL, I64, POINTER, Type
from stook.ir.verifier import KernelError, check_store

if TYPE_CHECKING:
    from stook.ir.builder import Builder

Operand: TypeAlias = "Value | int | float"


class Instruction(NamedTuple):
    op: str
    result: Value | None
    args: tuple[Value, ...]
    detail: Any = None  # what is fixed at trace time: a constant, a name, a lane order
    blocks: tuple[list[Instruction], ...] = ()


class Function(NamedTuple):
    """A finished trace. A kernel runs once for each work-group; a host function is called."""

    name: str
    parameters: tuple[Value, ...]
    body: list[Instruction]
    returns: Type | None  # None for a kernel
    group_size: int = 1

    def instructions(self) -> Iterator[Instruction]:
        """All of them, at any depth."""
        blocks = [self.body]
        while blocks:
            for instruction in blocks.pop():
                blocks += instruction.blocks
                yield instruction


def _operator(op: str, *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return self.k.binary(op, other, self) if swap else self.k.binary(op, self, other)

    return method


class Value:
    """A scalar or vector. Python numbers adopt its type, and scalars spread over its lanes.

    Integers wrap. `//` and `%` round toward zero, as in C.
    """

    __slots__ = ("block", "id", "k", "type")

    def __init__(self, k: Builder, type: Type) -> None:
        self.k, self.type, self.id, self.block = k, type, k.new_id(), k.block

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __floordiv__, __rfloordiv__ = _operator("div"), _operator("div", swap=True)
    __mod__ = _operator("rem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self.k.binary("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self.k.binary("ne", self, other)

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise KernelError("a traced value has no truth at trace time; use k.when or k.select")

    def get(self) -> Value:
        """The value at this point of the program."""
        return self

    def to(self, scalar: Type) -> Value:
        """Convert each lane numerically."""
        return self._retype("convert", scalar.vector(self.type.lanes))

    def view(self, scalar: Type) -> Value:
        """Read the same bits as lanes of another type."""
        lanes = self.type.bits * self.type.lanes // scalar.bits
        return self._retype("bitcast", scalar.vector(lanes))

    def below(self, limit: Operand) -> Value:
        """0 <= self < limit, in one comparison."""
        a, b = self.k.unify(self, limit)
        unsigned = a.type.as_kind("uint")
        return a.view(unsigned) < b.view(unsigned)

    def _retype(self, op: str, type: Type) -> Value:
        return self.get() if type == self.type else self.k.emit(op, type, self)


class Variable(Value):
    """A value that can be assigned, with `set`, `+=` or `-=`. Each use reads it anew."""

    __slots__ = ()

    def get(self) -> Value:
        result = Value(self.k, self.type)
        self.k.append(Instruction("read", result, (self,)))
        return result

    def set(self, value: Operand) -> None:
        self.k.append(Instruction("write", None, (self, self.k.coerce(value, self.type))))

    def __iadd__(self, other: Operand) -> Self:
        self.set(self + other)
        return self

    def __isub__(self, other: Operand) -> Self:
        self.set(self - other)
        return self

    def _refuse(self, other: Operand) -> Self:
        raise KernelError("this would rebind the Python name and leave the variable; use `set`")

    __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _refuse
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _refuse


class Pointer:
    """An address. `p + n` moves by bytes, `p[i]` by elements; nothing needs alignment."""

    __slots__ = ("address", "element", "k")

    def __init__(self, address: Value, element: Type) -> None:
        self.address, self.element, self.k = address, element, address.k

    def of(self, element: Type) -> Pointer:
        """The same address, holding another type."""
        return Pointer(self.address, element)

    def __add__(self, offset: Operand) -> Pointer:
        moved = self.k.emit("offset", POINTER, self.address, self.k.coerce(offset, I64))
        return Pointer(moved, self.element)

    def at(self, index: Operand) -> Pointer:
        return self + index * self.element.bytes

    def __getitem__(self, index: Operand) -> Value:
        return self.at(index).load()

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.at(index).store(self.k.coerce(value, self.element))

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Neighbouring elements. Lanes outside `mask` touch no memory and give zero."""
        type = self.element.vector(self.element.lanes * lanes)
        return self.k.emit("load", type, self.address, *self._masks(mask, lanes))

    def store(self, value: Value, mask: Value | None = None) -> None:
        check_store(self.element, value.type)
        self.k.effect("store", self.address, value, *self._masks(mask, value.type.lanes))

    def stream(self, value: Value) -> None:
        """Store past the cache. This address alone must be aligned to the value's size."""
        check_store(self.element, value.type)
        self.k.effect("stream", self.address, value)

    def gather(self, offsets: Sequence[Operand]) -> Value:
        """A vector with one element from each byte offset.

        Scalar loads and inserts: on Zen 5 the gather instruction takes 1.4 to 2 times as long.
        """
        return self.k.pack([(self + offset).load() for offset in offsets])

    def copy_from(self, source: Pointer, size: Value) -> None:
        """The platform's block move, which for kilobytes in the cache beats any loop."""
        self.k.effect("copy", self.address, source.address, size)

    def prefetch(self) -> None:
        """Ask for this address's cache line. Any address will do: it cannot fault."""
        self.k.effect("prefetch", self.address)

    def to_integer(self) -> Value:
        return self.k.emit("convert", I64, self.address)

    def _masks(self, mask: Value | None, lanes: int) -> tuple[Value, ...]:
        return () if mask is None else (self.k.coerce(mask, BOOL.vector(lanes)),)
