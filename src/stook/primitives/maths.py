"""Vectorised `exp` and `log` for float32 and float64.

Both are within 2 units in the last place of the exact value, subnormal numbers included, and
treat zeros, infinities and NaN as NumPy does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from stook.ir import Builder, Value


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    exp_terms: int  # of the series, until the next is below a tenth of the last place
    log_terms: int


_FORMATS = {32: _Format(23, 127, 8, 4), 64: _Format(52, 1023, 14, 10)}

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4


def exp(k: Builder, x: Value) -> Value:
    """e^x = 2^n * e^r, with n the integer nearest to x / ln 2, so that |r| <= 0.35."""
    form, integer = _FORMATS[x.type.bits], x.type.scalar.as_kind("int")
    reach = (form.bias + form.fraction_bits + 2) * math.log(2)  # past this, 0 or infinity
    bounded = k.min(reach, k.max(-reach, x))  # in this order NaN passes through
    # Adding `whole` leaves no room for a fraction, and puts n in the low bits.
    whole = k.constant(1.5 * 2**form.fraction_bits, x.type)
    shifted = k.multiply_add(bounded, 1 / math.log(2), whole)
    n = shifted - whole
    r = k.multiply_add(n, -_LN2_LOW, k.multiply_add(n, -_LN2_HIGH, bounded))
    result = _polynomial(k, r, [1 / math.factorial(i) for i in range(form.exp_terms)])
    # 2^n may not be a normal number, but each half of it is.
    exponent = shifted.view(integer) - whole.view(integer)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        result = result * ((part + form.bias) << form.fraction_bits).view(x.type.scalar)
    return result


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


def _polynomial(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    result = k.constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        result = k.multiply_add(result, x, coefficient)
    return result
