"""Reductions, running totals, differences, and sums of products."""

# mypy: no-warn-return-any
from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

from stook.array.array import Array
from stook.array_api.creation import as_array, astype, full
from stook.array_api.dtypes import default_dtype
from stook.array_api.elementwise import conj, real
from stook.array_api.manipulation import Axes, along, as_axis, broadcast_to, concat, moveaxis
from stook.core.arguments import as_count, as_dtype
from stook.core.operation import DType
from stook.dense.matmul import matmul as dense_matmul
from stook.elementwise import reductions
from stook.elementwise.cumulative import accumulate
from stook.elementwise.reductions import as_axes, reduced_shape
from stook.formula.promotion import NUMPY
from stook.fusion.api import fuse

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumulative_prod", "cumulative_sum",
    "diff", "matmul", "max", "mean", "min", "prod", "std", "sum", "tensordot", "var", "vecdot",
]  # fmt: skip


def _reduce(name: str, x: Array, axis: Axes | None, keepdims: bool) -> Array:
    return reductions.reduce(name, as_array(x), axis, keepdims)


def _total_dtype(x: Array, dtype: DType | None) -> DType:
    return reductions.summed(x.dtype, NUMPY) if dtype is None else dtype


def _floating(x: Array) -> Array:
    x = as_array(x)
    return x.astype(default_dtype("f", x.device)) if x.dtype.kind in "biu" else x


def sum(
    x: Array, /, *, axis: Axes | None = None, dtype: DType | None = None, keepdims: bool = False
) -> Array:
    """The sum along an axis, several or all, of `x` converted to `dtype`.

    >>> xp.sum(xp.asarray([2, 3])).item()
    5
    """
    if dtype is None:
        return _reduce("sum", x, axis, keepdims)
    return astype(_reduce("sum", astype(x, dtype, copy=False), axis, keepdims), dtype, copy=False)


def prod(
    x: Array, /, *, axis: Axes | None = None, dtype: DType | None = None, keepdims: bool = False
) -> Array:
    """The product along an axis, several or all, of `x` converted to `dtype`.

    >>> xp.prod(xp.asarray([2, 3])).item()
    6
    """
    x = as_array(x) if dtype is None else astype(x, dtype, copy=False)
    if x.dtype.kind != "c":
        return astype(_reduce("prod", x, axis, keepdims), _total_dtype(x, dtype), copy=False)
    axes = as_axes("prod", axis, x.ndim)
    shape = reduced_shape(x.shape, axes, keepdims)
    rows = moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[a] for a in axes), *shape)
    return cumulative_prod(rows, axis=0, include_initial=True)[-1].copy()


def max(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """The largest element along an axis, several or all; NaN if any is.

    >>> xp.max(xp.asarray([2, 3])).item()
    3
    """
    return _reduce("max", x, axis, keepdims)


def min(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """The smallest element along an axis, several or all; NaN if any is.

    >>> xp.min(xp.asarray([2, 3])).item()
    2
    """
    return _reduce("min", x, axis, keepdims)


def argmax(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first largest element, or the first NaN; without `axis`, a flat one.

    >>> xp.argmax(xp.asarray([2, 3])).item()
    1
    """
    return _reduce("argmax", x, axis, keepdims)


def argmin(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first smallest element, or the first NaN; without `axis`, a flat one.

    >>> xp.argmin(xp.asarray([2, 3])).item()
    0
    """
    return _reduce("argmin", x, axis, keepdims)


def mean(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """The mean along an axis, several or all; NaN if there are no elements.

    >>> xp.mean(xp.asarray([2.0, 3.0])).item()
    2.5
    """
    return _reduce("mean", _floating(x), axis, keepdims)


_SQUARED_DISTANCE = fuse(lambda x, centre: real((x - centre) * conj(x - centre)))


def var(
    x: Array, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False
) -> Array:
    """The variance along an axis, several or all.

    >>> xp.var(xp.asarray([2.0, 3.0])).item()
    0.25
    """
    x = _floating(x)
    centre = _reduce("mean", x, axis, keepdims=True)
    squares = _SQUARED_DISTANCE(x, centre)
    freedom = float(x.size // (centre.size or 1) - correction)
    return _reduce("sum", squares, axis, keepdims) / (freedom if freedom > 0 else math.nan)


def std(
    x: Array, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False
) -> Array:
    """The standard deviation, which is the square root of `var`.

    >>> xp.std(xp.asarray([2.0, 3.0])).item()
    0.5
    """
    return var(x, axis=axis, correction=correction, keepdims=keepdims) ** 0.5


def _truth(x: Array) -> Array:
    return x if (x := as_array(x)).dtype.kind == "b" else x != 0


def _quantify(name: str, x: Array, axis: Axes | None, keepdims: bool) -> Array:
    if (x := as_array(x)).size:
        return _reduce(name, _truth(x) if x.dtype.kind == "c" else x, axis, keepdims)
    shape = reduced_shape(x.shape, as_axes(name, axis, x.ndim), keepdims)
    return full(shape, name == "all", device=x.device)


def all(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """Whether every element is nonzero, along an axis, several or all.

    >>> xp.all(xp.asarray([True, False])).item()
    False
    """
    return _quantify("all", x, axis, keepdims)


def any(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """Whether some element is nonzero, along an axis, several or all.

    >>> xp.any(xp.asarray([True, False])).item()
    True
    """
    return _quantify("any", x, axis, keepdims)


def count_nonzero(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """The number of nonzero elements, along an axis, several or all.

    >>> xp.count_nonzero(xp.asarray([True, False])).item()
    1
    """
    return _reduce("sum", _truth(x), axis, keepdims)


def _cumulative(op: str, x: Array, axis: int | None, dtype: DType | None, initial: bool) -> Array:
    name, x = f"cumulative_{op}", as_array(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"{name}: x has shape {x.shape}, so axis must be given")
    x = x if x.ndim else x[None]
    axis = as_axis(name, axis or 0, x.ndim)
    result: Array = accumulate(op, x, axis, as_dtype(name, _total_dtype(x, dtype)))
    if not initial:
        return result
    shape = reduced_shape(x.shape, [axis], keepdims=True)
    first = full(shape, int(op == "prod"), dtype=result.dtype, device=x.device)
    return concat([first, result], axis=axis)


def cumulative_sum(
    x: Array,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Array:
    """The running sum along `axis`, in `dtype`. With `include_initial` it begins with a 0.

    >>> xp.cumulative_sum(xp.asarray([2, 3])).tolist()
    [2, 5]
    """
    return _cumulative("sum", x, axis, dtype, include_initial)


def cumulative_prod(
    x: Array,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Array:
    """The running product along `axis`, in `dtype`. With `include_initial` it begins with a 1.

    >>> xp.cumulative_prod(xp.asarray([2, 3])).tolist()
    [2, 6]
    """
    return _cumulative("prod", x, axis, dtype, include_initial)


def diff(
    x: Array,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Array | None = None,
    append: Array | None = None,
) -> Array:
    """Each element minus the one before it along `axis`.

    >>> xp.diff(xp.asarray([1, 4, 9])).tolist()
    [3, 5]

    Args:
        n: How many times to take the differences.
        prepend: Values to join before `x` first.
        append: Values to join after `x` first.
    """
    axis = as_axis("diff", axis, (x := as_array(x)).ndim)
    if prepend is not None or append is not None:
        parts = [as_array(each) for each in (prepend, x, append) if each is not None]
        edge = reduced_shape(x.shape, [axis], keepdims=True)
        x = concat([each if each.ndim else broadcast_to(each, edge) for each in parts], axis=axis)
    for _ in range(builtins.min(as_count("diff", "n", n), x.shape[axis])):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x


def matmul(x1: Array, x2: Array, /) -> Array:
    """The matrix product, with leading axes broadcast.

    >>> xp.matmul(xp.ones((2, 3)), xp.ones(3)).tolist()
    [3.0, 3.0]

    Args:
        x2: An array of shape (..., k, n) or (k,), where k is the last size of `x1`.
    """
    return dense_matmul(as_array(x1), as_array(x2))


def tensordot(x1: Array, x2: Array, /, *, axes: int | Sequence[Any] = 2) -> Array:
    """Sums of products over pairs of axes: a tensor contraction.

    >>> xp.tensordot(xp.ones((2, 3)), xp.ones(3), axes=1).tolist()
    [3.0, 3.0]

    Args:
        x2: Another, whose summed axes have the same sizes.
        axes: How many of the last axes of `x1` and first of `x2` to sum over; or two lists of axes.
    """
    a, b = as_array(x1), as_array(x2)
    if not isinstance(axes, Sequence):
        count = as_count("tensordot", "axes", axes)
        axes = range(-count, 0), range(count)
    ours, theirs = as_axes("tensordot", axes[0], a.ndim), as_axes("tensordot", axes[1], b.ndim)
    if (summed := [a.shape[axis] for axis in ours]) != [b.shape[axis] for axis in theirs]:
        raise ValueError(f"tensordot: shapes {a.shape} and {b.shape} differ on the axes {axes}")
    rows, columns = reduced_shape(a.shape, ours, False), reduced_shape(b.shape, theirs, False)
    if not (rows or columns) and ours == theirs:
        return matmul(a.reshape(-1), b.reshape(-1))
    a = moveaxis(a, ours, range(-len(ours), 0)).reshape(math.prod(rows), math.prod(summed))
    b = moveaxis(b, theirs, range(len(theirs))).reshape(math.prod(summed), math.prod(columns))
    return matmul(a, b).reshape(rows + columns)


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The sum of conj(x1) * x2 along `axis`, with the other axes broadcast.

    >>> xp.vecdot(xp.ones(3), xp.ones(3)).item()
    3.0
    """
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    return matmul((conj(a) if a.dtype.kind == "c" else a)[..., None, :], b[..., None])[..., 0, 0]
