"""Reductions: how two partial results combine. Every kernel that reduces takes them from here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from stook.ir import F32, F64, Builder, Type, Value

Term: TypeAlias = Value | tuple[Value, Value]  # a value, or the two factors of one


class Operator(NamedTuple):
    combine: Callable[[Builder, Value, Value], Value]  # of an earlier total and a later one
    identity: Callable[[Type], float]
    kinds: str = "biuf"  # of the dtypes that it is defined for, by NumPy's letters
    empty: int = 0  # what a segment with no rows gives


def integer_limits(type: Type) -> tuple[int, int]:
    lowest = -(1 << (type.bits - 1)) if type.kind == "int" else 0
    return lowest, lowest + (1 << type.bits) - 1


def _limits(type: Type) -> tuple[float, float]:
    return (-math.inf, math.inf) if type.kind == "float" else integer_limits(type)


def _keeping_nan(k: Builder, later: Value, extreme: Value) -> Value:
    """`extreme` has kept an earlier NaN. Testing the later term adds nothing to a total's chain."""
    if later.type.kind != "float":
        return extreme
    # Given `later` itself, LLVM could choose it by a masked store, which AMD's run slowly.
    return k.select(later != later, later + later, extreme)


OPERATORS = {
    # Its identity is -0.0, since -0.0 + 0.0 is 0.0.
    "sum": Operator(lambda k, a, b: a + b, lambda t: -0.0 if t.kind == "float" else 0, "biufc"),
    "prod": Operator(lambda k, a, b: a * b, lambda t: 1, "biufc", empty=1),
    "min": Operator(lambda k, a, b: _keeping_nan(k, b, k.min(b, a)), lambda t: _limits(t)[1]),
    "max": Operator(lambda k, a, b: _keeping_nan(k, b, k.max(b, a)), lambda t: _limits(t)[0]),
}
_LAST = Operator(lambda k, a, b: b, lambda t: 0)


@dataclass(frozen=True, slots=True)
class Reduction:
    op: str  # one of OPERATORS, or "set", which keeps the last
    type: Type
    is_complex: bool = False  # lanes are pairs of real and imaginary parts

    @property
    def least_lanes(self) -> int:
        return 2 if self.is_complex else 1

    @property
    def drifts(self) -> bool:
        """Whether the rounding errors of a long chain add up to something that matters."""
        return self.op == "sum" and self.type == F32

    def identity(self, k: Builder, lanes: int) -> Value:
        real = OPERATORS.get(self.op, _LAST).identity(self.type)
        parts = [real, 0] if self.is_complex and self.op == "prod" else [real]
        return k.constant(parts * (lanes // len(parts)), self.type)

    def combine(self, k: Builder, earlier: Value, later: Value) -> Value:
        if self.is_complex and self.op == "prod":
            return _complex_product(k, earlier, later)
        return OPERATORS.get(self.op, _LAST).combine(k, earlier, later)

    def admit(self, k: Builder, term: Term) -> Value:
        """`term` in the reduction's type. An integer that is to be compared must not wrap."""
        if isinstance(term, tuple):
            return _complex_product(k, *term) if self.is_complex else term[0] * term[1]
        if self.op in ("min", "max") and "float" not in (term.type.kind, self.type.kind):
            (low, high), (own_low, own_high) = integer_limits(self.type), integer_limits(term.type)
            term = k.clamp(term, max(low, own_low), min(high, own_high))
        return term.to(self.type)

    def include(self, k: Builder, total: Value, term: Term) -> Value:
        is_real_sum = self.op == "sum" and self.type.kind == "float" and not self.is_complex
        if isinstance(term, tuple) and is_real_sum:
            return k.multiply_add(*term, total)
        return self.combine(k, total, self.admit(k, term))

    def fold_each(self, k: Builder, totals: Sequence[Value]) -> Value:
        """A vector whose j-th number is all those of totals[j] combined. There are 2**n totals."""
        while half := len(totals) // 2:  # a transposition, which combines at each stage
            lanes, run = totals[0].type.lanes, half * self.least_lanes
            low = [lane + lanes - run if lane & run else lane for lane in range(lanes)]
            high = [lane + run for lane in low]
            pairs = zip(totals[:half], totals[half:], strict=True)
            totals = [self.combine(k, k.blend(a, b, low), k.blend(a, b, high)) for a, b in pairs]
        return totals[0]


def _complex_product(k: Builder, a: Value, b: Value) -> Value:
    lanes = range(a.type.lanes)
    real, imaginary = (k.shuffle(a, [lane & ~1 | part for lane in lanes]) for part in (0, 1))
    swapped = k.shuffle(b, [lane ^ 1 for lane in lanes])
    turned = swapped * k.constant([-1, 1] * (len(lanes) // 2), a.type)  # i times b
    return real * b + imaginary * turned


def finite_or_zero(k: Builder, value: Value) -> Value:
    return k.select(value - value == 0, value, 0)


def wide(type: Type) -> Type:
    """What a sum of any length can be kept in."""
    return F64.vector(type.lanes) if type.scalar == F32 else type
