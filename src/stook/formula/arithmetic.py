"""Kernel code for the operators, with NumPy's answers at the edges and no traps."""

from __future__ import annotations

import math

from stook.ir import U8, Builder, Value
from stook.primitives import maths


def maximum(k: Builder, a: Value, b: Value) -> Value:
    """Unlike a reduction, it keeps a NaN's bits."""
    return k.select(a != a, a, k.max(a, b))


def minimum(k: Builder, a: Value, b: Value) -> Value:
    return k.select(a != a, a, k.min(a, b))


def floor_divide(k: Builder, a: Value, b: Value) -> Value:
    return (_float_divmod if a.type.kind == "float" else _integer_divmod)(k, a, b)[0]


def remainder(k: Builder, a: Value, b: Value) -> Value:
    return (_float_divmod if a.type.kind == "float" else _integer_divmod)(k, a, b)[1]


def _integer_divmod(k: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """Rounding down. Dividing by 0 gives 0, and the lowest integer by -1 wraps."""
    is_signed = a.type.kind == "int"
    divisor = k.select((b == 0) | (b == -1) if is_signed else b == 0, 1, b)
    quotient, remainder = a // divisor, a % divisor
    if is_signed:
        is_above = (remainder != 0) & ((remainder ^ b) < 0)
        quotient = k.select(b == -1, -a, quotient - is_above.to(a.type.scalar))
        remainder = k.select(is_above, remainder + b, remainder)
    return k.select(b == 0, 0, quotient), remainder


def _float_divmod(k: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    remainder = a % b
    is_above = (remainder != 0) & ((remainder < 0) != (b < 0))
    quotient = maths.nearest(k, (a - remainder) / b - is_above.to(a.type.scalar))
    quotient = k.select(b == 0, a / b, maths.with_sign_of(quotient, a / b))
    return quotient, maths.with_sign_of(k.select(is_above, remainder + b, remainder), b)


def power(k: Builder, base: Value, exponent: Value) -> Value:
    """Of integers, by squaring. There a negative power is 0, unless the base is 1 or -1."""
    if base.type.kind == "float":
        return maths.power(k, base, exponent)
    result, square = k.var(k.constant(1, base.type)), k.var(base)
    rest = k.var(k.select(exponent < 0, exponent & 1, exponent))
    with k.loop():
        k.break_if(~k.any(rest != 0))
        result.set(k.select((rest & 1) != 0, result * square, result))
        square.set(square * square)
        rest.set(rest >> 1)
    return k.select((exponent < 0) & (base != 1) & (base != -1), 0, result)


def left_shift(k: Builder, value: Value, places: Value) -> Value:
    return k.select(places.below(value.type.bits), value << (places & (value.type.bits - 1)), 0)


def right_shift(k: Builder, value: Value, places: Value) -> Value:
    inside = places.below(value.type.bits)
    shifted = value >> k.select(inside, places, value.type.bits - 1)
    return shifted if value.type.kind == "int" else k.select(inside, shifted, 0)


def sign(k: Builder, x: Value) -> Value:
    return k.select(x > 0, 1, k.select(x < 0, -1, maths.absolute(k, x)))


def signbit(k: Builder, x: Value) -> Value:
    return (maths.is_signed(x) if x.type.kind == "float" else x < 0).to(U8)


def is_infinite(k: Builder, x: Value) -> Value:
    return ((x - x != 0) & (x == x)).to(U8)


def nextafter(k: Builder, x: Value, toward: Value) -> Value:
    """Floats of one sign are in the order of their bits."""
    bits = maths.bits_of(x)
    stepped = k.select((x == 0) | ((x < toward) == (x > 0)), bits + 1, bits - 1).view(x.type.scalar)
    stepped = k.select(x == 0, maths.with_sign_of(stepped, toward), stepped)
    return k.select(x == toward, toward, k.select((x < toward) | (x > toward), stepped, math.nan))
