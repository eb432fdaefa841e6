"""The standard's names for the element-wise functions. They work on tensors and in `fuse` too."""

# mypy: no-warn-return-any
from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from stook.array.array import Array
from stook.core.annotations import ArrayLike, Kind
from stook.elementwise import api
from stook.elementwise.api import call

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "ceil", "clip", "conj", "copysign", "cos", "cosh", "divide", "equal", "exp", "expm1", "floor",
    "floor_divide", "greater", "greater_equal", "hypot", "imag", "isfinite", "isinf", "isnan",
    "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative",
    "nextafter", "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "round", "sign",
    "signbit", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip


class Unary(Protocol):
    def __call__(self, x: ArrayLike[Kind], /) -> Kind:
        """Computes on each element of `x`."""


class Binary(Protocol):
    def __call__(self, x1: ArrayLike[Kind], x2: ArrayLike[Kind], /) -> Kind:
        """Computes on each pair of elements of `x1` and `x2`, which broadcast together."""


def _named(function: Any, name: str, text: str, example: str) -> Any:
    """`example` is "arguments -> result"."""
    arguments, result = example.split(" -> ")
    arrays = ", ".join(f"xp.asarray({each})" for each in arguments.split(", "))
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{text}\n\n>>> xp.{name}({arrays}).item()\n{result}"
    return function


def _unary(name: str, text: str, example: str, op: str = "") -> Unary:
    op = op or name
    return _named(lambda x, /: call(op, None, x), name, text, example)


def _binary(name: str, text: str, example: str, op: str = "", swaps: bool = False) -> Binary:
    op = op or name

    def function(x1: ArrayLike[Kind], x2: ArrayLike[Kind], /) -> Kind:
        return call(op, None, x2, x1) if swaps else call(op, None, x1, x2)

    return _named(function, name, text, example)


abs = _unary("abs", "|x|; of a complex number, its modulus.", "-0.5 -> 0.5")
acos = _unary("acos", "The inverse cosine.", "0.5 -> 1.047...")
acosh = _unary("acosh", "The inverse hyperbolic cosine.", "2.0 -> 1.316...")
asin = _unary("asin", "The inverse sine.", "0.5 -> 0.523...")
asinh = _unary("asinh", "The inverse hyperbolic sine.", "0.5 -> 0.481...")
atan = _unary("atan", "The inverse tangent.", "0.5 -> 0.463...")
atanh = _unary("atanh", "The inverse hyperbolic tangent.", "0.5 -> 0.549...")
bitwise_invert = _unary("bitwise_invert", "Every bit flipped.", "5 -> -6", "invert")
ceil = _unary("ceil", "The next whole number up.", "0.5 -> 1.0")
conj = _unary("conj", "The complex conjugate.", "1+2j -> (1-2j)", "conjugate")
cos = _unary("cos", "The cosine.", "0.5 -> 0.877...")
cosh = _unary("cosh", "The hyperbolic cosine.", "0.5 -> 1.127...")
exp = _unary("exp", "e to the power of x.", "0.5 -> 1.648...")
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0.", "0.5 -> 0.648...")
floor = _unary("floor", "The next whole number down.", "0.5 -> 0.0")
imag = _unary("imag", "The imaginary part.", "1+2j -> 2.0", "imaginary")
isfinite = _unary("isfinite", "Whether x is neither infinite nor NaN.", "0.5 -> True")
isinf = _unary("isinf", "Whether x is infinite.", "0.5 -> False")
isnan = _unary("isnan", "Whether x is NaN.", "0.5 -> False")
log = _unary("log", "The natural logarithm.", "0.5 -> -0.693...")
log1p = _unary("log1p", "log(1 + x), accurate near 0.", "0.5 -> 0.405...")
log2 = _unary("log2", "The logarithm to base 2.", "0.5 -> -1.0")
log10 = _unary("log10", "The logarithm to base 10.", "100.0 -> 2.0")
logical_not = _unary("logical_not", "Whether x is zero.", "True -> False")
negative = _unary("negative", "-x.", "0.5 -> -0.5")
positive = _unary("positive", "+x.", "0.5 -> 0.5")
real = _unary("real", "The real part.", "1+2j -> 1.0")
reciprocal = _unary("reciprocal", "1 / x.", "0.5 -> 2.0")
round = _unary("round", "The nearest whole number; of two, the even one.", "2.5 -> 2.0")
sign = _unary("sign", "x / |x|, or 0.", "-0.5 -> -1.0")
signbit = _unary("signbit", "Whether the sign bit is set, as it is in -0.", "-0.5 -> True")
sin = _unary("sin", "The sine.", "0.5 -> 0.479...")
sinh = _unary("sinh", "The hyperbolic sine.", "0.5 -> 0.521...")
sqrt = _unary("sqrt", "The square root.", "4.0 -> 2.0")
square = _unary("square", "x * x.", "0.5 -> 0.25")
tan = _unary("tan", "The tangent.", "0.5 -> 0.546...")
tanh = _unary("tanh", "The hyperbolic tangent.", "0.5 -> 0.462...")
trunc = _unary("trunc", "The next whole number toward 0.", "-1.5 -> -1.0")

add = _binary("add", "x1 + x2.", "3.0, 2.0 -> 5.0")
atan2 = _binary("atan2", "The angle of the point (x2, x1), from -pi to pi.", "3.0, 2.0 -> 0.982...")
bitwise_and = _binary("bitwise_and", "x1 & x2.", "6, 3 -> 2")
bitwise_left_shift = _binary("bitwise_left_shift", "x1 << x2.", "6, 3 -> 48", "left_shift")
bitwise_or = _binary("bitwise_or", "x1 | x2.", "6, 3 -> 7")
bitwise_right_shift = _binary("bitwise_right_shift", "x1 >> x2.", "6, 3 -> 0", "right_shift")
bitwise_xor = _binary("bitwise_xor", "x1 ^ x2.", "6, 3 -> 5")
copysign = _binary("copysign", "|x1| with the sign of x2.", "3.0, -2.0 -> -3.0")
divide = _binary("divide", "x1 / x2.", "3.0, 2.0 -> 1.5")
equal = _binary("equal", "x1 == x2.", "3.0, 2.0 -> False")
floor_divide = _binary("floor_divide", "x1 // x2.", "3.0, 2.0 -> 1.0")
greater = _binary("greater", "x1 > x2.", "3.0, 2.0 -> True", "less", swaps=True)
greater_equal = _binary("greater_equal", "x1 >= x2.", "3.0, 2.0 -> True", "less_equal", swaps=True)
hypot = _binary("hypot", "sqrt(x1**2 + x2**2), without overflow.", "3.0, 4.0 -> 5.0")
less = _binary("less", "x1 < x2.", "3.0, 2.0 -> False")
less_equal = _binary("less_equal", "x1 <= x2.", "3.0, 2.0 -> False")
logaddexp = _binary(
    "logaddexp", "log(exp(x1) + exp(x2)), without overflow.", "3.0, 2.0 -> 3.313..."
)
logical_and = _binary("logical_and", "Whether neither is zero.", "True, False -> False")
logical_or = _binary("logical_or", "Whether either is not zero.", "True, False -> True")
logical_xor = _binary("logical_xor", "Whether exactly one is zero.", "True, False -> True")
maximum = _binary("maximum", "The larger; NaN if either is.", "3.0, 2.0 -> 3.0")
minimum = _binary("minimum", "The smaller; NaN if either is.", "3.0, 2.0 -> 2.0")
multiply = _binary("multiply", "x1 * x2.", "3.0, 2.0 -> 6.0")
nextafter = _binary("nextafter", "The float next to x1, toward x2.", "0.0, 1.0 -> 5e-324")
not_equal = _binary("not_equal", "x1 != x2.", "3.0, 2.0 -> True")
pow = _binary("pow", "x1 ** x2.", "3.0, 2.0 -> 9.0", "power")
remainder = _binary("remainder", "x1 % x2, with the sign of x2.", "3.0, 2.0 -> 1.0")
subtract = _binary("subtract", "x1 - x2.", "3.0, 2.0 -> 1.0")


def where(condition: ArrayLike[Kind], x1: ArrayLike[Kind], x2: ArrayLike[Kind], /) -> Kind:
    """x1 where `condition` is not zero, else x2.

    >>> xp.where(xp.asarray([True, False]), xp.asarray([1, 2]), -1).tolist()
    [1, -1]

    Args:
        condition: An array that chooses for each element.
    """
    return call("where", None, condition, x1, x2)


def clip(x: ArrayLike[Kind], /, min: Any = None, max: Any = None) -> Kind:
    """Limit x to the range from `min` to `max`, in its own dtype.

    >>> xp.clip(xp.asarray([-5, 1, 5]), 0, 2).tolist()
    [0, 1, 2]

    Args:
        min: The lower bound: an array, a number, or None for no bound.
        max: The upper bound, likewise.
    """
    if not isinstance(x, Array):
        return api.clip(x, min, max)
    if x.dtype.kind in "iu":  # a bound that no element can pass need not fit
        limits = np.iinfo(x.dtype)
        min = None if type(min) is int and min < limits.min else min
        max = None if type(max) is int and max > limits.max else max
    result = api.clip(x, min, max)
    keeps_values = (result.dtype.kind == "f") == (x.dtype.kind == "f")
    return result.astype(x.dtype) if result.dtype != x.dtype and keeps_values else result
