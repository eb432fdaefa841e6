"""Kernel code for complex numbers, which are pairs of real values.

The sign of a zero chooses the side of a branch cut, and infinities follow C99, as in NumPy. The
inverse functions and `tanh` use Kahan's forms, which do not cancel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from stook.ir import U8, Builder, Value
from stook.primitives import maths, trigonometry


class Complex(NamedTuple):
    real: Value
    imaginary: Value


def where(k: Builder, condition: Value, z: Complex, w: Complex) -> Complex:
    return Complex(*(k.select(condition != 0, *pair) for pair in zip(z, w, strict=True)))


def equal(k: Builder, z: Complex, w: Complex) -> Value:
    return ((z.real == w.real) & (z.imaginary == w.imaginary)).to(U8)


def not_equal(k: Builder, z: Complex, w: Complex) -> Value:
    return equal(k, z, w) ^ 1


def negative(k: Builder, z: Complex) -> Complex:
    return Complex(-z.real, -z.imaginary)


def conjugate(k: Builder, z: Complex) -> Complex:
    return Complex(z.real, -z.imaginary)


def add(k: Builder, z: Complex, w: Complex) -> Complex:
    return Complex(z.real + w.real, z.imaginary + w.imaginary)


def subtract(k: Builder, z: Complex, w: Complex) -> Complex:
    return Complex(z.real - w.real, z.imaginary - w.imaginary)


def multiply(k: Builder, z: Complex, w: Complex) -> Complex:
    (a, b), (c, d) = z, w
    return Complex(a * c - b * d, a * d + b * c)


def divide(k: Builder, z: Complex, w: Complex) -> Complex:
    """Smith's method, which squares nothing."""
    (a, b), (c, d) = z, k.unify(*w)
    is_flat = maths.absolute(k, c) >= maths.absolute(k, d)
    large, small = k.select(is_flat, c, d), k.select(is_flat, d, c)
    ratio = k.select(large == 0, 0, small / large)
    real = k.select(is_flat, a + b * ratio, a * ratio + b)
    imaginary = k.select(is_flat, b - a * ratio, b * ratio - a)
    return Complex(real / (large + small * ratio), imaginary / (large + small * ratio))


def modulus(k: Builder, z: Complex) -> Value:
    return maths.hypot(k, *z)


def is_infinite(k: Builder, z: Complex) -> Value:
    return (_is_infinite(z.real) | _is_infinite(z.imaginary)).to(U8)


def nearest(k: Builder, z: Complex) -> Complex:
    return Complex(*(maths.nearest(k, part) for part in z))


def sign(k: Builder, z: Complex) -> Complex:
    size = modulus(k, z)
    return Complex(*(k.select(size == 0, 0, part / size) for part in z))


def sqrt(k: Builder, z: Complex) -> Complex:
    (a, b), size = z, maths.absolute(k, z.real)
    is_large = (size > 1) | (maths.absolute(k, b) > 1)
    # The root of a scale that keeps sums in range.
    root = k.select(is_large, 0.5, k.constant(2.0**16, a.type))
    sum_ = size * root * root + maths.hypot(k, a * root * root, b * root * root)
    large = k.select(_is_infinite(b), math.inf, k.sqrt(sum_ * 0.5) / root)
    small = k.select(_is_infinite(b) | (large == 0), large, maths.absolute(k, b) / (2 * large))
    return Complex(
        k.select(a < 0, small, large), maths.with_sign_of(k.select(a < 0, large, small), b)
    )


def exp(k: Builder, z: Complex) -> Complex:
    (a, b), size = z, maths.exp(k, z.real)
    return _turned(k, size, size, Complex(a, k.select((a == -math.inf) & (b * 0 != 0), 0, b)))


def expm1(k: Builder, z: Complex) -> Complex:
    (a, b), (real, imaginary) = z, exp(k, z)
    half = trigonometry.sin(k, b * 0.5)
    near = maths.expm1(k, a) * (1 - 2 * half * half) - 2 * half * half
    return Complex(k.select(maths.absolute(k, a) < 1, near, real - 1), imaginary)


def log(k: Builder, z: Complex, base: int | None = None) -> Complex:
    a, b = maths.absolute(k, z.real), maths.absolute(k, z.imaginary)
    large, small = k.max(a, b), k.min(a, b)
    near = 0.5 * maths.log1p(k, (large - 1) * (large + 1) + small * small)
    halving = (large > 2).to(a.type.scalar)  # so that the modulus cannot overflow
    far = maths.log(k, maths.hypot(k, *(part * (1 - 0.5 * halving) for part in z)))
    real = k.select((large > 0.5) & (a < 2) & (b < 2), near, far + halving * math.log(2))
    scale = 1 if base is None else 1 / math.log(base)
    return Complex(real * scale, trigonometry.atan2(k, z.imaginary, z.real) * scale)


def log1p(k: Builder, z: Complex) -> Complex:
    (a, b), (real, imaginary) = z, log(k, Complex(1 + z.real, z.imaginary))
    near = 0.5 * maths.log1p(k, a * (2 + a) + b * b)
    return Complex(k.select(a * a + b * b < 0.25, near, real), imaginary)


def power(k: Builder, z: Complex, w: Complex) -> Complex:
    real, imaginary = exp(k, multiply(k, w, log(k, z)))
    is_one = (w.real == 0) & (w.imaginary == 0)
    is_zero = (z.real == 0) & (z.imaginary == 0) & (w.real > 0)
    real = k.select(is_one, 1, k.select(is_zero, 0, real))
    return Complex(real, k.select(is_one | is_zero, 0, imaginary))


def sinh(k: Builder, z: Complex) -> Complex:
    return _turned(k, trigonometry.sinh(k, z.real), trigonometry.cosh(k, z.real), z)


def cosh(k: Builder, z: Complex) -> Complex:
    return _turned(k, trigonometry.cosh(k, z.real), trigonometry.sinh(k, z.real), z)


def cos(k: Builder, z: Complex) -> Complex:
    return cosh(k, Complex(-z.imaginary, z.real))


def _turned(k: Builder, x: Value, y: Value, z: Complex) -> Complex:
    """(x cos b, y sin b), for functions x and y of a. Exact zeros and infinities survive NaN."""
    a, b = z
    cosine, sine = trigonometry.cos(k, b), trigonometry.sin(k, b)
    is_lost, is_axis = cosine != cosine, (cosine != cosine) & (a == 0)
    real = k.select(
        is_lost & _is_infinite(a), math.inf, k.select(is_axis & (x == 0), x, x * cosine)
    )
    at_zero = k.select(maths.is_signed(y), -b, b)
    return Complex(real, k.select(b == 0, at_zero, k.select(is_axis & (y == 0), y, y * sine)))


def tanh(k: Builder, z: Complex) -> Complex:
    a, b = z
    tangent, s = trigonometry.tan(k, b), trigonometry.sinh(k, a)
    secant_squared = 1 + tangent * tangent
    divisor = 1 + secant_squared * s * s
    real = k.select(a == 0, a, secant_squared * k.sqrt(1 + s * s) * s / divisor)
    tail = 4 * tangent / secant_squared * maths.exp(k, -2 * maths.absolute(k, a))
    tail = k.select(tail == tail, tail, k.select(_is_infinite(a), 0, tail))
    is_flat = (maths.absolute(k, a) > 20) & (tail == tail)
    real = k.select(is_flat, maths.with_sign_of(k.constant(1, a.type), a), real)
    return Complex(real, k.select(b == 0, b, k.select(is_flat, tail, tangent / divisor)))


def asin(k: Builder, z: Complex) -> Complex:
    (p, q), (r, s), is_far, depth = _roots_about_one(k, z)
    run = k.select(is_far, maths.absolute(k, z.imaginary), p * r - q * s)
    return Complex(k.select(z.real == 0, z.real, trigonometry.atan2(k, z.real, run)), depth)


def acos(k: Builder, z: Complex) -> Complex:
    (p, _), (r, _), is_far, depth = _roots_about_one(k, z)
    rise, run = k.select(is_far, maths.absolute(k, z.imaginary), p), k.select(is_far, z.real, r)
    angle = trigonometry.atan2(k, rise, run)
    angle = k.select(z.real == 0, math.pi / 2, k.select(is_far, angle, 2 * angle))
    return Complex(angle, -depth)


def _roots_about_one(k: Builder, z: Complex) -> tuple[Complex, Complex, Value, Value]:
    """sqrt(1 - z) and sqrt(1 + z); whether the 1 is lost beside z; the imaginary part of asin z."""
    (a, b), size = z, modulus(k, Complex(z.real * 0.5, z.imaginary * 0.5))
    below, above = sqrt(k, Complex(1 - a, -b)), sqrt(k, Complex(1 + a, b))
    near = trigonometry.asinh(k, below.real * above.imaginary - below.imaginary * above.real)
    is_far = size > 2.0**28
    depth = k.select(is_far, maths.log(k, size) + math.log(4), near)
    return below, above, is_far, maths.with_sign_of(depth, b)


def acosh(k: Builder, z: Complex) -> Complex:
    angle, depth = acos(k, z)
    return Complex(maths.absolute(k, depth), maths.with_sign_of(angle, z.imaginary))


def atanh(k: Builder, z: Complex) -> Complex:
    a, b = maths.absolute(k, z.real), z.imaginary
    gap, size = maths.hypot(k, 1 - a, b), modulus(k, z)
    near = 0.25 * maths.log1p(k, 4 * (a / gap / gap))
    real = k.select(gap < 2.0**-28, 0.5 * (math.log(2) - maths.log(k, gap)), near)
    is_far = size > 2.0**28
    run = k.select(is_far, -size, (1 - a) * (1 + a) - b * b)
    angle = 0.5 * trigonometry.atan2(k, k.select(is_far & (b == b), 0, 2 * b), run)
    real = k.select((size == math.inf) | (a == 0), 0, real)
    return Complex(maths.with_sign_of(real, z.real), maths.with_sign_of(angle, b))


def _mirrored(function: Callable[..., Complex]) -> Callable[..., Complex]:
    """-i f(iz). For an odd function that is real on the real axis, the parts only change places."""
    return lambda k, z: Complex(*function(k, Complex(*z[::-1]))[::-1])


sin, tan, asinh, atan = map(_mirrored, (sinh, tanh, asin, atanh))


def _is_infinite(x: Value) -> Value:
    return (x == math.inf) | (x == -math.inf)
