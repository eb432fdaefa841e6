"""Vectorised maths for float32 and float64.

The tests hold each function to a few units in the last place of the exact value, subnormal numbers
included. All treat zeros, infinities and NaN as NumPy does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from stook.ir import F32, F64, Builder, Value


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    exp_terms: int  # of the series, until the next is below a tenth of the last place
    log_terms: int
    erf_terms: int


_FORMATS = {32: _Format(23, 127, 8, 4, 11), 64: _Format(52, 1023, 14, 10, 19)}

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4
_LOGS_OF_2 = {2: (1, 0), 10: (1233 / 4096, 4.6050389811952137389e-6)}  # in two parts, by base

# (e^r - 1 - r) / r^2. For float32 a minimax fit, which leaves e^r - 1 a relative error of 2e-8.
_EXPM1_SERIES = {
    32: (0.49999997, 0.16666543, 0.0416672, 0.008366538, 0.0013882518),
    64: tuple(1 / math.factorial(i) for i in range(2, 15)),
}

# Chebyshev fits, out to where erfc underflows, with errors of 6e-9 and 1e-17.
# fmt: off
_ERFC_SERIES = {
    32: (
        1.074006905, -0.8833944696, 0.5902284809, -0.3104663347, 0.1195269045, -0.02683879514,
        -0.001217948662, 0.003082170918, -0.0004936284502, -0.0003318628209,
    ),
    64: (
        1.0740069070883398, -0.8833944531698837, 0.5902283571041004, -0.3104672619005527,
        0.11952776128738794, -0.026827234624950198, -0.0012124166297047625, 0.003034062007973329,
        -0.000548309659577885, -0.0002767778983471239, 0.00010756124911146757,
        3.0398391001005668e-05, -1.7469493531903413e-05, -4.74978324582527e-06,
        2.76233565354979e-06, 9.995012088631186e-07, -4.0247942021736004e-07,
        -2.3318719338409497e-07, 4.009259410305053e-08, 4.8813017932609656e-08,
        2.4829562265305744e-09, -6.384304468234438e-09, -1.6131849000325598e-09,
    ),
}
# fmt: on


def exp(k: Builder, x: Value, times: Value | float | None = None) -> Value:
    """e^x = 2^n * e^r. A factor of 1/4096 to 4096 goes in before 2^n can overflow or underflow."""
    reach = _reach(_FORMATS[x.type.bits])
    n, r = _split_by_ln2(k, x, -reach, reach)
    result = _small_exp(k, r)
    result = result if times is None else result * times
    for part in (n >> 1, n - (n >> 1)):  # 2^n may not be a normal number, but each half of it is
        result = result * _power_of_two(part)
    return result


def _reach(form: _Format) -> float:
    """Past this, e^x is 0 or infinity, even with a factor."""
    return (form.bias + form.fraction_bits + 14) * math.log(2)


def _small_exp(k: Builder, r: Value) -> Value:
    terms = range(_FORMATS[r.type.bits].exp_terms)
    return polynomial(k, r, [1 / math.factorial(i) for i in terms])


def expm1(k: Builder, x: Value) -> Value:
    n, r = _split_by_ln2(k, x, -40, (_FORMATS[x.type.bits].bias + 2) * math.log(2))
    first = k.min(n, 64)  # past this the 1 is lost anyway, and 2^n alone may overflow
    return with_sign_of(_scaled_expm1(k, _power_of_two(first), r) * _power_of_two(n - first), x)


def elu(k: Builder, x: Value) -> Value:
    """x, or below 0, e^x - 1. There 2^n shrinks the error of n ln 2, so ln 2 needs no low part."""
    form = _FORMATS[x.type.bits]
    bounded = k.max(-40, x)  # in this order NaN passes through
    whole = k.constant(1.5 * 2**form.fraction_bits + form.bias, x.type)
    shifted = k.multiply_add(bounded, 1 / math.log(2), whole)
    r = k.multiply_add(shifted - whole, -math.log(2), bounded)
    scale = (bits_of(shifted) << form.fraction_bits).view(x.type.scalar)
    return k.select(is_signed(x), _scaled_expm1(k, scale, r), x)


def _scaled_expm1(k: Builder, scale: Value, r: Value) -> Value:
    """scale * e^r - 1 = scale * (e^r - 1) + (scale - 1), which is exact near 0."""
    series = polynomial(k, r, _EXPM1_SERIES[r.type.bits])
    return k.multiply_add(scale, k.multiply_add(r * r, series, r), scale - 1)


def tanh(k: Builder, x: Value) -> Value:
    n, r = _split_by_ln2(k, 2 * absolute(k, x), -40, 40)
    grown = _scaled_expm1(k, _power_of_two(n), r)
    return with_sign_of(grown / (grown + 2), x)


def sigmoid(k: Builder, x: Value) -> Value:
    small = exp(k, -absolute(k, x))
    return k.select(x < 0, small, 1) / (1 + small)


def silu(k: Builder, x: Value) -> Value:
    """x / (1 + e^-x). Where e^-x could overflow the 1 is lost anyway, and x takes part of 2^n."""
    form = _FORMATS[x.type.bits]
    n, r = _split_by_ln2(k, -x, -40, _reach(form))
    first = k.min(n, form.bias // 2 + 1)
    below = k.multiply_add(_small_exp(k, r), _power_of_two(first), 1)
    return k.max(x, -1000) * _power_of_two(first - n) / below


def softplus(k: Builder, x: Value) -> Value:
    return k.max(0, x) + log1p(k, exp(k, -absolute(k, x)))


def gelu(k: Builder, x: Value) -> Value:
    size = k.min(40, absolute(k, x))
    return k.max(0, x) - _normal_tail(k, size, size)


def normal_cdf(k: Builder, x: Value) -> Value:
    tail = _normal_tail(k, k.min(40, absolute(k, x)), 1)
    return k.select(x < 0, tail, 1 - tail)


def _normal_tail(k: Builder, x: Value, times: Value | float) -> Value:
    """erfc(x / sqrt 2) / 2. The rounding of x^2 is made good, since exp magnifies it."""
    square = x * x
    half = k.multiply_add(_square_error(k, x, square), -0.25, 0.5)
    return exp(k, square * -0.5, _scaled_erfc(k, x * math.sqrt(0.5)) * half * times)


def erf(k: Builder, x: Value) -> Value:
    size, terms = k.min(6, absolute(k, x)), range(_FORMATS[x.type.bits].erf_terms)
    series = [2 / math.sqrt(math.pi) * (-1) ** i / (math.factorial(i) * (2 * i + 1)) for i in terms]
    near = k.multiply_add(size, polynomial(k, size * size, [series[0] - 1, *series[1:]]), size)
    far = 1 - exp(k, -size * size) * _scaled_erfc(k, size)
    return with_sign_of(k.select(size < 1, near, far), x)


def _scaled_erfc(k: Builder, x: Value) -> Value:
    """e^(x^2) erfc x = p(u) / (x + 3) for x >= 0, where u = (x - 3) / (x + 3)."""
    share = 1 / (x + 3)
    return share * polynomial(k, (x - 3) * share, _ERFC_SERIES[x.type.bits])


def _square_error(k: Builder, x: Value, square: Value) -> Value:
    """x^2 - square. Half of the bits of x have an exact square."""
    if has_fused_multiply_add(k):
        return k.multiply_add(x, x, -square)
    low_bits = fraction_bits(x) // 2 + 1
    high = (bits_of(x) & -(1 << low_bits)).view(x.type.scalar)
    return (high * high - square) + (x - high) * (x + high)


def rounded_product(k: Builder, x: Value, factor: float) -> tuple[Value, Value]:
    """The whole number n nearest to x * factor: in the low bits of a float, and as one.

    Adding a large number leaves no room for a fraction.
    """
    whole = 1.5 * 2 ** fraction_bits(x)
    shifted = k.multiply_add(x, factor, whole)
    return shifted, shifted - whole


def _split_by_ln2(k: Builder, x: Value, low: float, high: float) -> tuple[Value, Value]:
    """The integer n nearest to x / ln 2, and r = x - n ln 2, so that |r| <= 0.35."""
    bounded = k.min(high, k.max(low, x))  # in this order NaN passes through
    shifted, n = rounded_product(k, bounded, 1 / math.log(2))
    whole = k.constant(1.5 * 2 ** fraction_bits(x), x.type)
    r = k.multiply_add(n, -_LN2_LOW, k.multiply_add(n, -_LN2_HIGH, bounded))
    return bits_of(shifted) - bits_of(whole), r


def _power_of_two(n: Value) -> Value:
    form = _FORMATS[n.type.bits]
    return ((n + form.bias) << form.fraction_bits).view(n.type.scalar.as_kind("float"))


def log(k: Builder, x: Value, base: int | None = None) -> Value:
    """To the base e, 2 or 10; exact at the powers of those.

    ln x = n ln 2 + 2 atanh(s), where x = 2^n * m, m is near 1, and s = (m - 1) / (m + 1).
    """
    form, scalar = _FORMATS[x.type.bits], x.type.scalar
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = bits_of(k.select(subnormal, x * 2.0**form.fraction_bits, x))
    exponent = (bits - bits_of(k.constant(math.sqrt(0.5), x.type))) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).view(scalar) - 1
    n = k.select(subnormal, exponent - form.fraction_bits, exponent).to(scalar)
    s = f / (f + 2)
    tail = s * s * polynomial(k, s * s, [2 / (2 * i + 3) for i in range(form.log_terms)])
    # 2s = f - s f, which leaves the rounding of s in the smaller term.
    if base is None:
        result = k.multiply_add(n, _LN2_HIGH, f + k.multiply_add(n, _LN2_LOW, s * (tail - f)))
    else:
        (high, low), scale = _LOGS_OF_2[base], 1 / math.log(base)
        result = k.multiply_add(f, scale, k.multiply_add(n, low, s * (tail - f) * scale))
        result = k.multiply_add(n, high, result)
    special = k.select(x == 0, -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), result, special)


def log1p(k: Builder, x: Value) -> Value:
    """ln(1 + x), and what the rounding of 1 + x lost times the logarithm's slope."""
    total = 1 + x
    lost = k.select((total > 0) & (total < math.inf), (x - (total - 1)) / total, 0)
    return k.select(total == 1, x, log(k, total) + lost)


def logaddexp(k: Builder, a: Value, b: Value) -> Value:
    gap = k.select(a == b, 0, absolute(k, a - b))  # equal infinities have none
    return k.max(a, b) + log1p(k, exp(k, -gap))


def hypot(k: Builder, a: Value, b: Value) -> Value:
    """It squares neither, and is infinite if either is, even beside NaN."""
    a, b = k.unify(absolute(k, a), absolute(k, b))
    large, small = k.select(a < b, b, a), k.select(a < b, a, b)
    ratio = k.select(large == 0, small, small / large)
    is_infinite = (a == math.inf) | (b == math.inf)
    return k.select(is_infinite, math.inf, large * k.sqrt(1 + ratio * ratio))


def power(k: Builder, base: Value, exponent: Value) -> Value:
    """In float32 on the CPU, by way of float64, which has bits to spare; else C's `pow`."""
    if k.target.is_gpu or base.type.scalar != F32:
        return k.power(base, exponent)
    size = absolute(k, base)
    result = exp(k, exponent.to(F64) * log(k, size.to(F64))).to(F32)
    is_one = (exponent == 0) | (base == 1) | ((size == 1) & (exponent == exponent))
    result = k.select(is_one, 1, result)
    is_whole = nearest(k, exponent) == exponent
    is_odd = is_whole & (nearest(k, exponent * 0.5) != exponent * 0.5)
    has_no_root = (base < 0) & (size < math.inf) & ~is_whole
    return k.select(has_no_root, math.nan, k.select(is_odd, with_sign_of(result, base), result))


def absolute(k: Builder, x: Value) -> Value:
    if x.type.kind != "float":
        return k.select(x < 0, -x, x) if x.type.kind == "int" else x
    bits, sign = x.type.scalar.as_kind("uint"), 1 << x.type.bits - 1
    return (x.view(bits) & (sign - 1)).view(x.type.scalar)


def with_sign_of(x: Value, model: Value) -> Value:
    bits, sign = x.type.scalar.as_kind("uint"), 1 << x.type.bits - 1
    result = ((x.view(bits) & (sign - 1)) | (model.view(bits) & sign)).view(x.type.scalar)
    # LLVM would merge a select that follows into this vpternlog, and get its truth table wrong.
    return x.k.emit("fence", result.type, result) if x.k.target.isa == "avx512" else result


def is_signed(x: Value) -> Value:
    """Whether a float's sign bit is set, as it is in -0."""
    return bits_of(x) < 0


def bits_of(x: Value) -> Value:
    """A float's bits, as a signed integer."""
    return x.view(x.type.scalar.as_kind("int"))


def fraction_bits(x: Value) -> int:
    return _FORMATS[x.type.bits].fraction_bits


def has_fused_multiply_add(k: Builder) -> bool:
    return k.target.isa != "baseline"


def nearest(k: Builder, x: Value) -> Value:
    """The nearest whole number; of two, the even one."""
    size, whole = absolute(k, x), 2.0 ** fraction_bits(x)
    return k.select(size < whole, with_sign_of((size + whole) - whole, x), x)


def floor(k: Builder, x: Value) -> Value:
    whole = nearest(k, x)
    return k.select(whole > x, whole - 1, whole)


def ceil(k: Builder, x: Value) -> Value:
    return -floor(k, -x)


def truncated(k: Builder, x: Value) -> Value:
    return with_sign_of(floor(k, absolute(k, x)), x)


def polynomial(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    result = k.constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        result = k.multiply_add(result, x, coefficient)
    return result
