"""Vectorised circular and hyperbolic functions, accurate for every finite argument."""

from __future__ import annotations

import functools
import math

from stook.ir import I32, U64, Builder, Value
from stook.primitives import maths

_PI_BITS = 1400  # enough of them to reduce the largest float64
_LIMB = 2**32 - 1
_SERIES_TERMS = {32: 5, 64: 9}
_ARC_TERMS = {32: 9, 64: 20}
_NEAR = {32: 2.0**17, 64: 2.0**30}  # up to here, three floats hold enough of pi / 2


def sin(k: Builder, x: Value) -> Value:
    quadrant, angle = _reduced(k, maths.absolute(k, x))
    return _sine(k, quadrant + (maths.is_signed(x).to(quadrant.type.scalar) << 1), angle)


def cos(k: Builder, x: Value) -> Value:
    quadrant, angle = _reduced(k, maths.absolute(k, x))
    return _sine(k, quadrant + 1, angle)


def tan(k: Builder, x: Value) -> Value:
    quadrant, angle = _reduced(k, maths.absolute(k, x))
    sine, cosine = _series(k, angle)
    is_odd = (quadrant & 1) != 0
    result = k.select(is_odd, -cosine, sine) / k.select(is_odd, sine, cosine)
    return k.select(maths.is_signed(x), -result, result)


def atan2(k: Builder, y: Value, x: Value) -> Value:
    """A series within pi / 8 of an axis or a diagonal, which is then reflected."""
    across, up = k.unify(maths.absolute(k, x), maths.absolute(k, y))
    is_steep = up > across
    small, large = k.select(is_steep, across, up), k.select(is_steep, up, across)
    is_diagonal = small > large * (math.sqrt(2) - 1)
    scale = k.select(large > 1, 0.5, k.constant(1, large.type))
    rise = k.select(is_diagonal, (small - large) * scale, small)
    run = k.select(is_diagonal, small * scale + large * scale, large)
    t = k.select(small == large, 0, rise / run)  # also for two zeros, or two infinities
    terms = range(1, _ARC_TERMS[x.type.bits] + 1)
    series = maths.polynomial(k, t * t, [(-1) ** i / (2 * i + 1) for i in terms])
    angle = k.multiply_add(t * t * t, series, t)
    angle = k.select(is_diagonal | (small == math.inf), angle + math.pi / 4, angle)
    angle = k.select(is_steep, math.pi / 2 - angle, angle)
    return maths.with_sign_of(k.select(maths.is_signed(x), math.pi - angle, angle), y)


def atan(k: Builder, x: Value) -> Value:
    return atan2(k, x, k.constant(1, x.type))


def asin(k: Builder, x: Value) -> Value:
    return atan2(k, x, k.sqrt((1 - x) * (1 + x)))


def acos(k: Builder, x: Value) -> Value:
    return atan2(k, k.sqrt((1 - x) * (1 + x)), x)


def sinh(k: Builder, x: Value) -> Value:
    size, terms = maths.absolute(k, x), range(1, _SERIES_TERMS[x.type.bits] + 1)
    series = maths.polynomial(k, x * x, [1 / math.factorial(2 * i + 1) for i in terms])
    near, half = k.multiply_add(size * x * x, series, size), maths.exp(k, size, 0.5)
    return maths.with_sign_of(k.select(size < 1, near, half - 0.25 / half), x)


def cosh(k: Builder, x: Value) -> Value:
    half = maths.exp(k, maths.absolute(k, x), 0.5)
    return half + 0.25 / half


def asinh(k: Builder, x: Value) -> Value:
    size = maths.absolute(k, x)
    excess = size + x * x / (1 + k.sqrt(k.multiply_add(x, x, 1)))
    return maths.with_sign_of(_log1p_or_doubled(k, excess, size), x)


def acosh(k: Builder, x: Value) -> Value:
    excess = x - 1 + k.sqrt((x - 1) * (x + 1))
    return k.select(x < 1, math.nan, _log1p_or_doubled(k, excess, x))


def _log1p_or_doubled(k: Builder, excess: Value, x: Value) -> Value:
    """log(1 + excess); or log 2x, where that is the same and the excess may have overflowed."""
    is_large = x > 2.0**28
    result = maths.log1p(k, k.select(is_large, x - 1, excess))
    return k.select(is_large, result + math.log(2), result)


def atanh(k: Builder, x: Value) -> Value:
    size = maths.absolute(k, x)
    return maths.with_sign_of(0.5 * maths.log1p(k, 2 * size / (1 - size)), x)


def _sine(k: Builder, quadrant: Value, r: Value) -> Value:
    """sin(quadrant * pi / 2 + r), where |r| <= pi / 4."""
    sine, cosine = _series(k, r)
    result = k.select((quadrant & 1) != 0, cosine, sine)
    return k.select((quadrant & 2) != 0, -result, result)


def _series(k: Builder, r: Value) -> tuple[Value, Value]:
    terms, square = range(1, _SERIES_TERMS[r.type.bits] + 1), r * r
    odd = maths.polynomial(k, square, [(-1) ** i / math.factorial(2 * i + 1) for i in terms[:-1]])
    even = maths.polynomial(k, square, [(-1) ** i / math.factorial(2 * i) for i in terms])
    return k.multiply_add(r * square, odd, r), k.multiply_add(square, even, 1)


def _reduced(k: Builder, x: Value) -> tuple[Value, Value]:
    """The nearest multiple of pi / 2 to x >= 0, modulo 4, and what is left (Cody and Waite)."""
    shifted, n = maths.rounded_product(k, x, 2 / math.pi)
    quadrant, angle = k.var(maths.bits_of(shifted)), k.var(x)
    for part in _parts_of_half_pi(maths.fraction_bits(x) + 1):
        angle.set(k.multiply_add(n, -part, angle))
    is_far = x > (_NEAR[x.type.bits] if maths.has_fused_multiply_add(k) else 0.75)
    with k.when(k.any(is_far), likely=False):
        far_quadrant, far_angle = _reduced_in_integers(k, x)
        quadrant.set(k.select(is_far, far_quadrant.to(quadrant.type.scalar), quadrant))
        angle.set(k.select(is_far, far_angle + x * 0, angle))  # NaN for infinity
    return quadrant.get(), angle.get()


def _reduced_in_integers(k: Builder, x: Value) -> tuple[Value, Value]:
    """The same for any x >= 1/2 (Payne and Hanek): x * 2 / pi modulo 4, in limbs of 32 bits.

    With x = m * 2^e, the leading bits of 2 / pi only add multiples of 4, and are left out.
    """
    fraction, words = maths.fraction_bits(x), x.type.bits // 32
    bias = 2 ** (x.type.bits - fraction - 2) - 1
    bits = x.view(x.type.scalar.as_kind("uint")).to(U64)
    significand = (bits & (2**fraction - 1)) | 2**fraction
    # Three times the width of x covers its own bits, the result's, and those that may cancel.
    window = _bits_of_two_over_pi(k, (bits >> fraction) - (bias - 1), bias + 2, fraction, 3 * words)
    limbs = [significand & 0] * len(window)
    for word in range(words):
        factor, carry = (significand >> 32 * word) & _LIMB, significand & 0
        for place in range(word, len(limbs)):
            total = factor * window[place - word] + limbs[place] + carry
            limbs[place], carry = total & _LIMB, total >> 32
    is_above_half = (limbs[-1] >> 29) & 1
    quadrant = (limbs[-1] >> 30) + is_above_half
    limbs = [limb ^ (is_above_half * _LIMB) for limb in limbs]  # the distance to the next multiple
    limbs[-1] = limbs[-1] & (2**30 - 1)
    angle = x * 0
    for limb in limbs:
        angle = angle * 2.0**-32 + limb.to(x.type.scalar)
    angle = angle * (math.pi / 2**31)
    return quadrant.to(I32), k.select(is_above_half != 0, -angle, angle)


def _bits_of_two_over_pi(k: Builder, start: Value, last: int, lead: int, count: int) -> list[Value]:
    """`count` limbs of 2 / pi, the lowest first, from bit `start`, which is at most `last`.

    Bit 0 is worth 2^(lead + 2). The language has no tables, so each bit of the index shifts the
    limbs in turn.
    """
    index, levels = start >> 5, (last >> 5).bit_length()
    length = 2**levels + count
    known = (2 << _PI_BITS + 32 * length - lead - 3) // _scaled_pi()
    limbs = [k.constant(known >> 32 * i & _LIMB, start.type) for i in reversed(range(length))]
    for step in (2**level for level in reversed(range(levels))):
        moves = (index & step) != 0
        limbs = [k.select(moves, *pair) for pair in zip(limbs[step:], limbs, strict=False)]
    pairs = [(limbs[i] << 32) | limbs[i + 1] for i in reversed(range(count))]
    return [(pair << (start & 31)) >> 32 for pair in pairs]


def _parts_of_half_pi(precision: int) -> list[float]:
    """Three numbers of `precision` bits, whose sum is pi / 2 to three times as many."""
    rest, parts = _scaled_pi() >> 1, []
    for _ in range(3):
        unit = 1 << abs(rest).bit_length() - precision
        part = (rest + unit // 2) // unit * unit
        parts.append(part / 2**_PI_BITS)
        rest -= part
    return parts


@functools.cache
def _scaled_pi() -> int:
    """pi * 2^_PI_BITS, by Machin's formula."""

    def arccot(n: int) -> int:
        return sum((1 << _PI_BITS) // (i * n**i) * (2 - i % 4) for i in range(1, _PI_BITS // 2, 2))

    return 16 * arccot(5) - 4 * arccot(239)
