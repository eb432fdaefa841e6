"""Reductions: how two partial results combine, and how the last one becomes the answer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from stook.ir import F32, I64, U64, Address, Builder, Size, Type, Value
from stook.primitives import maths
from stook.primitives.elements import Element


@dataclass(frozen=True, slots=True)
class Reduction:
    op: str  # "set", "sum", "prod", "min" or "max"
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
        type = self.type.vector(lanes)
        if self.op == "prod":
            return k.constant([1, 0] * (lanes // 2) if self.is_complex else 1, type)
        if self.op == "sum":
            return k.constant(-0.0 if type.kind == "float" else 0, type)  # -0.0 + 0.0 is 0.0
        if type.kind == "float":
            return k.constant(math.inf if self.op == "min" else -math.inf, type)
        return k.constant(integer_limits(type)[self.op == "min"], type)

    def admit(self, k: Builder, value: Value) -> Value:
        """`value` in the reduction's type. An integer that is to be compared must not wrap."""
        if self.op in ("min", "max") and "float" not in (value.type.kind, self.type.kind):
            (low, high), (own_low, own_high) = integer_limits(self.type), integer_limits(value.type)
            value = k.clamp(value, max(low, own_low), min(high, own_high))
        return value.to(self.type)

    def combine(self, k: Builder, earlier: Value, later: Value) -> Value:
        if self.op == "set":
            return later
        if self.op == "sum":
            return earlier + later
        if self.op == "prod":
            return _complex_product(k, earlier, later) if self.is_complex else earlier * later
        extreme = (k.min if self.op == "min" else k.max)(earlier, later)
        if self.type.kind != "float":
            return extreme
        # Given `earlier` itself, LLVM would update it with a masked store, which AMD's run slowly.
        return k.select(earlier != earlier, earlier + earlier, extreme)


def integer_limits(type: Type) -> tuple[int, int]:
    lowest = -(1 << (type.bits - 1)) if type.kind == "int" else 0
    return lowest, lowest + (1 << type.bits) - 1


def _complex_product(k: Builder, a: Value, b: Value) -> Value:
    lanes = range(a.type.lanes)
    real, imaginary = (k.shuffle(a, [lane & ~1 | part for lane in lanes]) for part in (0, 1))
    turned = k.shuffle(b, [lane ^ 1 for lane in lanes]) * k.constant(
        [-1, 1] * (len(lanes) // 2), a.type
    )
    return real * b + imaginary * turned


class Ending(NamedTuple):
    """Turns totals into a contiguous result, together with the values `base` that were there."""

    out: Address
    element: Element
    base: Address
    base_is_scalar: bool  # else it is laid out as `out` is
    base_element: Element
    include_base: bool
    form: str  # "total", "mean", "log" (of the total, plus the base) or "position"
    width: Size  # elements that share a count

    def write(
        self, k: Builder, reduction: Reduction, position: Value, total: Value, count: Value | None
    ) -> None:
        """`count` is of the updates in `total`. Without it, every place is taken to have one."""
        target, lanes = self.out + position * self.element.bytes, total.type.lanes
        if self.form == "position":
            none = total == reduction.identity(k, lanes)
            self.element.store(target, k.select(none, -1, total))
            return
        untouched = self._base_bits(k, reduction, position, lanes)
        base = self.base_element.decode(k, untouched).to(reduction.type)
        if self.form == "log":
            self.element.store(target, maths.log(k, total) + finite_or_zero(k, base))
            return
        if self.include_base:
            total = reduction.combine(k, base, total)
        if self.form == "mean":
            assert count is not None
            total = _mean(k, total, k.max(count + int(self.include_base), 1))
        bits = self.element.encode(k, total)
        target.store(bits if count is None else k.select(count == 0, untouched, bits))

    def _base_bits(self, k: Builder, reduction: Reduction, position: Value, lanes: int) -> Value:
        base = self.base.of(self.base_element.raw)
        if not self.base_is_scalar:
            bits: Value = base.at(position).load(lanes)
            return bits
        if reduction.is_complex:
            return k.shuffle(base.load(2), [0, 1] * (lanes // 2))
        return k.splat(base.load(), lanes)


def finite_or_zero(k: Builder, value: Value) -> Value:
    return k.select(value - value == 0, value, 0)


def _mean(k: Builder, total: Value, count: Value) -> Value:
    if total.type.kind == "float":
        return total / count.to(total.type.scalar)
    if total.type.bits <= 64:
        return floor_divide(total, count.to(total.type.scalar))
    # The sum of 64-bit integers has 128 bits. Most fit in 64, and need no long division.
    narrow = total.to(I64)
    quotient = k.var(floor_divide(narrow, count.to(I64)))
    with k.when(k.any(narrow.to(total.type.scalar) != total)):
        bias = k.select(total < 0, count.to(total.type.scalar) << 63, 0)  # so none is negative
        unbiased = _long_divide(
            k, total + bias, k.coerce(count.to(U64), narrow.type.as_kind("uint"))
        )
        quotient.set(unbiased.view(I64) ^ k.select(total < 0, integer_limits(I64)[0], 0))
    return quotient.get()


def floor_divide(a: Value, b: Value) -> Value:
    """For a positive `b`."""
    return a // b - (a % b < 0).to(a.type.scalar)


def _long_divide(k: Builder, wide: Value, divisor: Value) -> Value:
    """Bit by bit, for a quotient of 64 bits: LLVM would call a helper that the process may lack."""
    remainder, bits = k.var((wide >> 64).to(U64)), k.var(wide.to(U64))
    for _ in k.range(0, 64):
        doubled = (remainder << 1) | (bits >> 63)
        fits = doubled >= divisor
        remainder.set(k.select(fits, doubled - divisor, doubled))
        bits.set((bits << 1) | fits.to(U64))
    return bits.get()
