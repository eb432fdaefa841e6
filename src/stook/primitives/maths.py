"""Vectorised maths for float32 and float64.

`exp`, `log` and `elu` are within 2 units in the last place of the exact value, and `tanh` within 3,
subnormal numbers included. All treat zeros, infinities and NaN as NumPy does.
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


_FORMATS = {32: _Format(23, 127, 8, 4), 64: _Format(52, 1023, 14, 10)}

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4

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


def exp(k: Builder, x: Value) -> Value:
    """e^x = 2^n * e^r."""
    form = _FORMATS[x.type.bits]
    reach = (form.bias + form.fraction_bits + 2) * math.log(2)  # past this, 0 or infinity
    n, r = _split_by_ln2(k, x, reach)
    result = _polynomial(k, r, [1 / math.factorial(i) for i in range(form.exp_terms)])
    for part in (n >> 1, n - (n >> 1)):  # 2^n may not be a normal number, but each half of it is
        result = result * _power_of_two(part)
    return result


def small_expm1(k: Builder, x: Value) -> Value:
    """e^x - 1. Beyond 40, x counts as 40."""
    n, r = _split_by_ln2(k, x, 40)
    return _scaled_expm1(k, _power_of_two(n), r)


def elu(k: Builder, x: Value) -> Value:
    """x, or below 0, e^x - 1. There 2^n shrinks the error of n ln 2, so ln 2 needs no low part."""
    form, integer = _FORMATS[x.type.bits], x.type.scalar.as_kind("int")
    bounded = k.max(-40, x)  # in this order NaN passes through
    whole = k.constant(1.5 * 2**form.fraction_bits + form.bias, x.type)
    shifted = k.multiply_add(bounded, 1 / math.log(2), whole)
    r = k.multiply_add(shifted - whole, -math.log(2), bounded)
    scale = (shifted.view(integer) << form.fraction_bits).view(x.type.scalar)
    return k.select(x.view(integer) < 0, _scaled_expm1(k, scale, r), x)


def _scaled_expm1(k: Builder, scale: Value, r: Value) -> Value:
    """scale * e^r - 1 = scale * (e^r - 1) + (scale - 1), which is exact near 0."""
    series = _polynomial(k, r, _EXPM1_SERIES[r.type.bits])
    return k.multiply_add(scale, k.multiply_add(r * r, series, r), scale - 1)


def tanh(k: Builder, x: Value) -> Value:
    grown = small_expm1(k, 2 * absolute(k, x))
    return with_sign_of(grown / (grown + 2), x)


def erfc_of_positive(k: Builder, x: Value) -> Value:
    """erfc x = e^(-x^2) p(u) / (x + 3) for x >= 0, where u = (x - 3) / (x + 3)."""
    share = 1 / (x + 3)
    series = _polynomial(k, k.multiply_add(share, -6, 1), _ERFC_SERIES[x.type.bits])
    return exp(k, -x * x) * share * series


def _split_by_ln2(k: Builder, x: Value, reach: float) -> tuple[Value, Value]:
    """The integer n nearest to x / ln 2, and r = x - n ln 2, so that |r| <= 0.35."""
    integer = x.type.scalar.as_kind("int")
    bounded = k.min(reach, k.max(-reach, x))  # in this order NaN passes through
    # Adding `whole` leaves no room for a fraction, and puts n in the low bits.
    whole = k.constant(1.5 * 2 ** _FORMATS[x.type.bits].fraction_bits, x.type)
    shifted = k.multiply_add(bounded, 1 / math.log(2), whole)
    n = shifted - whole
    r = k.multiply_add(n, -_LN2_LOW, k.multiply_add(n, -_LN2_HIGH, bounded))
    return shifted.view(integer) - whole.view(integer), r


def _power_of_two(n: Value) -> Value:
    form = _FORMATS[n.type.bits]
    return ((n + form.bias) << form.fraction_bits).view(n.type.scalar.as_kind("float"))


def log(k: Builder, x: Value) -> Value:
    """ln x = n ln 2 + 2 atanh(s), where x = 2^n * m, m is near 1, and s = (m - 1) / (m + 1)."""
    form, scalar = _FORMATS[x.type.bits], x.type.scalar
    integer = scalar.as_kind("int")
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = k.select(subnormal, x * 2.0**form.fraction_bits, x).view(integer)
    exponent = (bits - k.constant(math.sqrt(0.5), x.type).view(integer)) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).view(scalar) - 1
    n = k.select(subnormal, exponent - form.fraction_bits, exponent).to(scalar)
    s = f / (f + 2)
    tail = s * s * _polynomial(k, s * s, [2 / (2 * i + 3) for i in range(form.log_terms)])
    # 2s = f - s f, which leaves the rounding of s in the smaller term.
    result = k.multiply_add(n, _LN2_HIGH, f + k.multiply_add(n, _LN2_LOW, s * (tail - f)))
    special = k.select(x == 0, -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), result, special)


def power(k: Builder, base: Value, exponent: Value) -> Value:
    """In float32 on the CPU, by way of float64, which has bits to spare; else C's `pow`."""
    if k.target.is_gpu or base.type.scalar != F32:
        return k.power(base, exponent)
    size = absolute(k, base)
    result = exp(k, exponent.to(F64) * log(k, size.to(F64))).to(F32)
    result = k.select(
        (exponent == 0) | (base == 1) | ((size == 1) & (exponent == exponent)), 1, result
    )
    is_whole = nearest(k, exponent) == exponent
    is_odd = is_whole & (nearest(k, exponent * 0.5) != exponent * 0.5)
    has_no_root = (base < 0) & (size < math.inf) & ~is_whole
    return k.select(has_no_root, math.nan, k.select(is_odd, with_sign_of(result, base), result))


def absolute(k: Builder, x: Value) -> Value:
    if x.type.kind != "float":
        return k.select(x < 0, -x, x) if x.type.kind == "int" else x
    return (x.view(x.type.scalar.as_kind("uint")) & ((1 << x.type.bits - 1) - 1)).view(
        x.type.scalar
    )


def with_sign_of(x: Value, model: Value) -> Value:
    bits, sign = x.type.scalar.as_kind("uint"), 1 << x.type.bits - 1
    return ((x.view(bits) & (sign - 1)) | (model.view(bits) & sign)).view(x.type.scalar)


def nearest(k: Builder, x: Value) -> Value:
    """The nearest whole number; of two, the even one."""
    size, whole = absolute(k, x), 2.0 ** _FORMATS[x.type.bits].fraction_bits
    return k.select(size < whole, with_sign_of((size + whole) - whole, x), x)


def _polynomial(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    result = k.constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        result = k.multiply_add(result, x, coefficient)
    return result
