"""Uniform, exponential and normal numbers from random words.

Only correctly rounded operations are used, and none is fused, as those of `primitives.maths` are
on some processors. So every instruction set gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from stook.ir import F32, F64, I32, Builder, Value

FRACTION_BITS = {32: 23, 64: 52}
# Terms of each series, until the next is below the last place.
_LOG_TERMS = {32: 5, 64: 11}
_ANGLE_TERMS = {32: 5, 64: 9}


def uniform(word: Value, digits: int) -> Value:
    """A multiple of 2**-digits in [0, 1), as a float as wide as `word`."""
    integer = (word >> (word.type.bits - digits)).view(word.type.scalar.as_kind("int"))
    return integer.to(word.type.scalar.as_kind("float")) * 2.0**-digits


def exponential(k: Builder, word: Value) -> Value:
    """-ln u for a uniform u in (0, 1), with all the word's bits counting near both 0 and 1."""
    offset = _centred(word)  # u, or u - 1
    is_high = offset < 0
    rounded = k.select(is_high, offset + 1, offset)
    return k.select(is_high, (rounded - 1) - offset, 0) - _log(k, rounded)


def normal_pair(k: Builder, radial: Value, angular: Value) -> list[Value]:
    """Box and Muller's. The angle is within 45 degrees of an axis, which two more bits choose."""
    radius = k.sqrt(2 * exponential(k, radial))
    radius = k.select((angular & 1) == 0, radius, -radius)
    angle = _centred(angular | 3) * (math.pi / 2)
    terms, square = range(_ANGLE_TERMS[angle.type.bits]), angle * angle
    cosine = _series(k, square, [(-1) ** i / math.factorial(2 * i) for i in terms])
    sine = _series(k, square, [(-1) ** i / math.factorial(2 * i + 1) for i in terms]) * angle
    is_level = (angular & 2) == 0
    return [radius * k.select(is_level, cosine, sine), radius * k.select(is_level, sine, cosine)]


def _centred(word: Value) -> Value:
    """Uniform from -1/2 to 1/2, and never 0."""
    scalar = word.type.scalar
    signed = word.view(scalar.as_kind("int")).to(scalar.as_kind("float"))
    return (signed + 0.5) * 2.0**-scalar.bits


def _log(k: Builder, x: Value) -> Value:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)) for a positive, normal x = 2**n * m, with m near 1."""
    scalar, shift = x.type.scalar, FRACTION_BITS[x.type.bits]
    assert scalar in (F32, F64)
    bits = x.view(scalar.as_kind("int"))
    exponent = (bits - k.constant(math.sqrt(0.5), scalar).view(bits.type.scalar)) >> shift
    near_one = (bits - (exponent << shift)).view(scalar)
    ratio = (near_one - 1) / (near_one + 1)
    series = _series(k, ratio * ratio, [2 / (2 * i + 1) for i in range(_LOG_TERMS[scalar.bits])])
    return exponent.to(I32).to(scalar) * math.log(2) + series * ratio


def _series(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = k.constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
