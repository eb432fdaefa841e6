"""The types of values: a kind, a width in bits, and a number of vector lanes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["bool", "int", "uint", "float", "pointer"]


@dataclass(frozen=True, slots=True)
class Type:
    kind: Kind
    bits: int
    lanes: int = 1

    @property
    def bytes(self) -> int:
        """The size in memory, all lanes together."""
        return self.bits // 8 * self.lanes

    @property
    def scalar(self) -> Type:
        return self.vector(1)

    def vector(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    def as_kind(self, kind: Kind) -> Type:
        return Type(kind, self.bits, self.lanes)

    @staticmethod
    def raw(size: int) -> Type:
        """A type that moves `size` bytes, a power of two, without looking at them."""
        return Type("uint", 8 * size) if size <= 8 else Type("uint", 64, size // 8)

    def __repr__(self) -> str:
        name = self.kind if self.kind in ("bool", "pointer") else f"{self.kind}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


BOOL = Type("bool", 1)
I32, I64, I128 = (Type("int", bits) for bits in (32, 64, 128))
U8, U16, U32, U64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
POINTER = Type("pointer", 64)
IMMEDIATE = Type("pointer", 128)  # a kernel's parameter that holds the bytes it points to
