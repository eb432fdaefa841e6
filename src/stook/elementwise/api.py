"""The public element-wise functions. Inside a fused function they record themselves."""

# mypy: no-warn-return-any
from __future__ import annotations

import functools
from sys import modules
from typing import Any

from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import check_choice
from stook.core.arrays.resident import Resident
from stook.core.operation import Array, Spelling
from stook.core.public import is_being_read, public
from stook.elementwise import operand_code
from stook.elementwise.operation import apply, spelling_for
from stook.formula.graph import Formula, Graph, Symbol

# That of the fused function which `torch.compile` is reading, for calls such as `stook.sqrt(2)`.
# It is filled only in the compiler's own picture of this list, so no other thread sees it.
compiled_graphs: list[Graph] = []
_PUBLIC_NAMES = {
    "clip_below": "clip",
    "clip_above": "clip",
    "scaled_elu": "elu",
    "scaled_softplus": "softplus",
    "tanh_gelu": "gelu",
}


@functools.cache
def spelling_of(op: str, arity: int) -> Spelling:
    return spelling_for(_PUBLIC_NAMES.get(op, op), Formula.of(op, arity))


def call(op: str, out: Array | None, *operands: Any) -> Array:
    """A row of the table of functions, on arrays and numbers, or recorded on symbols."""
    for operand in operands:
        if type(operand) is Symbol:
            if out is not None:
                raise TypeError(f"{op}: there is no out= inside a fused function; return the value")
            return operand.graph.call(op, *operands)
    if "torch._dynamo" in modules and is_being_read():
        if compiled_graphs:
            return compiled_graphs[-1].call(op, *operands)
        return _recorded(*operands, op=op, out=out)
    spelling = spelling_of(op, len(operands))
    is_own = out is None and isinstance(operands[0], Resident)
    result = operand_code.try_apply(spelling, operands) if is_own else None
    return apply(spelling, operands, out) if result is None else result


@public
def _recorded(*operands: Any, op: str, out: Array | None) -> Array:
    return apply(spelling_of(op, len(operands)), operands, out)


def _is_one(parameter: Any) -> bool:
    return isinstance(parameter, int | float) and parameter == 1


def abs(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The absolute value of each element; of a complex number, its modulus.

    >>> stook.abs([-1.5, 2.0]).tolist()
    [1.5, 2.0]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("abs", out, x)


def exp(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """e to the power of x, within 2 units in the last place.

    >>> stook.exp([0.0, 1.0]).round(4).tolist()
    [1.0, 2.7183]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("exp", out, x)


def log(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The natural logarithm, within 2 units in the last place; NaN below zero.

    >>> stook.log([1.0, 2.0]).round(4).tolist()
    [0.0, 0.6931]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("log", out, x)


def sqrt(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The square root; NaN below zero.

    >>> stook.sqrt([4.0, -1.0]).tolist()
    [2.0, nan]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("sqrt", out, x)


def tanh(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The hyperbolic tangent, within 3 units in the last place.

    >>> stook.tanh([0.0, 1.0]).round(4).tolist()
    [0.0, 0.7616]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("tanh", out, x)


def log1p(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """log(1 + x), accurate near 0; NaN below -1.

    >>> stook.log1p([1e-20, 0.0]).tolist()
    [1e-20, 0.0]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("log1p", out, x)


def expm1(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """exp(x) - 1, accurate near 0.

    >>> stook.expm1([1e-20, -np.inf]).tolist()
    [1e-20, -1.0]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("expm1", out, x)


def rsqrt(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The reciprocal square root, 1 / sqrt(x).

    >>> stook.rsqrt([4.0, 0.0]).tolist()
    [0.5, inf]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("rsqrt", out, x)


def sin(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The sine of an angle in radians, however large.

    >>> stook.sin([0.0, 1e22]).round(4).tolist()
    [0.0, -0.8522]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("sin", out, x)


def cos(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The cosine of an angle in radians, however large.

    >>> stook.cos([0.0, 1e22]).round(4).tolist()
    [1.0, 0.5232]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("cos", out, x)


def erf(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The error function.

    >>> stook.erf([-1.0, np.inf]).round(4).tolist()
    [-0.8427, 1.0]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("erf", out, x)


def sigmoid(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The logistic function, 1 / (1 + exp(-x)).

    >>> stook.sigmoid([0.0, -np.inf]).tolist()
    [0.5, 0.0]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("sigmoid", out, x)


def relu(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """x where it is positive, else 0. Its slope at 0 is 0.

    >>> stook.relu([-2, 3]).tolist()
    [0, 3]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("relu", out, x)


def leaky_relu(
    x: ArrayLike[Kind], negative_slope: Array = 0.01, *, out: Array | None = None
) -> Kind:
    """x where it is positive, else x times `negative_slope`, which is also the slope at 0.

    >>> stook.leaky_relu([-2.0, 3.0], 0.25).tolist()
    [-0.5, 3.0]

    Args:
        x: An array or a number.
        negative_slope: The factor where x is not positive: a number or an array.
        out: An array to write the result to.
    """
    return call("leaky_relu", out, x, negative_slope)


def elu(x: ArrayLike[Kind], alpha: Array = 1.0, *, out: Array | None = None) -> Kind:
    """x where it is positive, else alpha * (exp(x) - 1).

    >>> stook.elu([-np.inf, 3.0], alpha=2.0).tolist()
    [-2.0, 3.0]

    Args:
        x: An array or a number.
        alpha: The scale of the negative side: a number or an array.
        out: An array to write the result to.
    """
    return call("elu", out, x) if _is_one(alpha) else call("scaled_elu", out, x, alpha)


def silu(x: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """x * sigmoid(x), also called swish.

    >>> stook.silu([0.0, 1.0]).round(4).tolist()
    [0.0, 0.7311]

    Args:
        x: An array or a number.
        out: An array to write the result to.
    """
    return call("silu", out, x)


def gelu(x: ArrayLike[Kind], approximate: str = "none", *, out: Array | None = None) -> Kind:
    """The Gaussian error linear unit: x times the standard normal distribution function of x.

    >>> stook.gelu([-1.0, 1.0]).round(4).tolist()
    [-0.1587, 0.8413]

    Args:
        x: An array or a number.
        approximate: "none", or "tanh" for the form that GPT-2 was trained with.
        out: An array to write the result to.
    """
    check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return call("gelu" if approximate == "none" else "tanh_gelu", out, x)


def softplus(x: ArrayLike[Kind], beta: Array = 1.0, *, out: Array | None = None) -> Kind:
    """log(1 + exp(beta * x)) / beta, without overflow.

    >>> stook.softplus([0.0, 1000.0]).round(4).tolist()
    [0.6931, 1000.0]

    Args:
        x: An array or a number.
        beta: How sharp the bend is: a number or an array.
        out: An array to write the result to.
    """
    if _is_one(beta):
        return call("softplus", out, x)
    return call("scaled_softplus", out, x, beta)


def clip(
    x: ArrayLike[Kind],
    min: ArrayLike[Kind] | None = None,
    max: ArrayLike[Kind] | None = None,
    *,
    out: Array | None = None,
) -> Kind:
    """Limit x to the range from `min` to `max`; NaN if any of the three is NaN.

    >>> stook.clip([-5, 1, 5], 0, 2).tolist()
    [0, 1, 2]

    On a bound, x gets the whole gradient. Where `min` is above `max`, the result is `max`.

    Args:
        x: An array or a number.
        min: The lower bound: an array, a number, or None for no bound.
        max: The upper bound, likewise.
        out: An array to write the result to.
    """
    if min is None:
        return call("positive", out, x) if max is None else call("clip_above", out, x, max)
    return call("clip_below", out, x, min) if max is None else call("clip", out, x, min, max)


def maximum(x: ArrayLike[Kind], y: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The larger of each pair; NaN if either is.

    >>> stook.maximum(np.array([-1.5, 2.0]), 0).tolist()
    [0.0, 2.0]

    Args:
        x: An array or a number.
        y: Another, which broadcasts with `x`.
        out: An array to write the result to.
    """
    return call("maximum", out, x, y)


def minimum(x: ArrayLike[Kind], y: ArrayLike[Kind], *, out: Array | None = None) -> Kind:
    """The smaller of each pair; NaN if either is.

    >>> stook.minimum(np.array([-1.5, 2.0]), 0).tolist()
    [-1.5, 0.0]

    Args:
        x: An array or a number.
        y: Another, which broadcasts with `x`.
        out: An array to write the result to.
    """
    return call("minimum", out, x, y)


def where(
    condition: ArrayLike[Kind], x: ArrayLike[Kind], y: ArrayLike[Kind], *, out: Array | None = None
) -> Kind:
    """`x` where `condition` is nonzero, else `y`.

    >>> stook.where([True, False], [1, 2], -1).tolist()
    [1, -1]

    Args:
        condition: An array that chooses for each element. All three broadcast together.
        x: The values where it is nonzero: an array or a number.
        y: The values elsewhere.
        out: An array to write the result to.
    """
    return call("where", out, condition, x, y)
