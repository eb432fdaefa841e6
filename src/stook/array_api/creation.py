"""The functions that make an array. One that is made without a device follows the others."""

from __future__ import annotations

from typing import Any

import numpy as np

from stook.array import api
from stook.array.api import Sizes
from stook.array.array import Array
from stook.array_api.dtypes import default_dtype
from stook.core import intake
from stook.core.arguments import as_count, as_dtype, as_int, check_choice
from stook.core.arrays.resident import ANY_DEVICE
from stook.core.operation import DType, Shaped
from stook.elementwise.api import where
from stook.elementwise.concatenation import assign, concatenate
from stook.fusion.api import fuse

__all__ = [
    "arange", "asarray", "astype", "empty", "empty_like", "eye", "from_dlpack", "full",
    "full_like", "linspace", "meshgrid", "ones", "ones_like", "tril", "triu", "zeros",
    "zeros_like",
]  # fmt: skip

_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}


def _device(device: str | None) -> str:
    return ANY_DEVICE if device is None else device


def as_array(x: Any) -> Array:
    """An argument of a function. What is not an `Array` yet is taken where it lies."""
    return x if type(x) is Array else asarray(x)


def asarray(
    obj: Any, /, *, dtype: DType | None = None, device: str | None = None, copy: bool | None = None
) -> Array:
    """Convert to an array, sharing memory where the dtype and the device allow.

    >>> xp.asarray([1, 2], dtype=xp.float64).tolist()
    [1.0, 2.0]

    Args:
        obj: A number, nested lists, a buffer, or any library's array.
    """
    if type(obj) is Array and dtype is None and device is None and not copy:
        return obj
    if isinstance(obj, list | tuple) and obj and all(isinstance(each, Array) for each in obj):
        source: Any = concatenate([each[None] for each in obj])
    elif type(obj) in _KINDS or isinstance(obj, list | tuple | range):
        source = np.array(obj, dtype)
        if dtype is None and source.dtype.kind in "fc":
            dtype = default_dtype(source.dtype.kind, device)
    else:
        source = obj = intake.as_array("asarray", obj)
    is_new = source is not obj
    if device is None and not (isinstance(source, Array) or intake.is_on_device(source)):
        device = ANY_DEVICE
    own = source if isinstance(source, Array) else api.asarray(source)
    if own.dtype.kind in "SUMm":
        raise TypeError(f"asarray: the standard's arrays hold numbers, not {own.dtype}")
    is_moved = device is not None and not own._is_on(device)
    is_converted = dtype is not None and as_dtype("asarray", dtype) != own.dtype
    if copy is False and (is_new or is_moved or is_converted):
        raise ValueError("asarray: copy is False, but this dtype or device needs a copy")
    if is_moved:
        return api.asarray(own.to("cpu"), dtype, device=device)
    if not isinstance(source, Array):
        own._storage.follows, own._storage.is_exposed = device is ANY_DEVICE, not is_new
    return own.astype(dtype) if is_converted else own.copy() if copy and not is_new else own


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    """Another library's array, sharing its memory as `asarray` does.

    >>> xp.from_dlpack(np.arange(2)).tolist()
    [0, 1]
    """
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__")
    return asarray(x, device=device, copy=copy)


def astype(x: Array, dtype: DType, /, *, copy: bool = True, device: str | None = None) -> Array:
    """Convert `x` to another dtype.

    >>> xp.astype(xp.arange(2), xp.float64).tolist()
    [0.0, 1.0]

    Args:
        copy: Whether to copy even if nothing changes.
    """
    return asarray(x, dtype=as_dtype("astype", dtype), device=device, copy=copy or None)


def empty(shape: Sizes, *, dtype: DType | None = None, device: str | None = None) -> Array:
    """A new array whose elements are not initialised.

    >>> xp.empty((2, 3)).shape
    (2, 3)
    """
    dtype = default_dtype("f", device) if dtype is None else dtype
    return api.empty(shape, dtype, device=_device(device))


def full(
    shape: Sizes, fill_value: Any, *, dtype: DType | None = None, device: str | None = None
) -> Array:
    """An array of one value, which decides the dtype if that is None.

    >>> xp.full(2, 7).tolist()
    [7, 7]
    """
    if not isinstance(fill_value, Array):
        kind = _KINDS.get(type(fill_value))
        dtype = default_dtype(kind, device) if dtype is None and kind else dtype
        return api.full(shape, fill_value, dtype, device=_device(device))
    result = empty(shape, **_like(fill_value, dtype, device))
    assign(result, fill_value.to(result.device))
    return result


def zeros(shape: Sizes, *, dtype: DType | None = None, device: str | None = None) -> Array:
    """An array of zeros.

    >>> xp.zeros(2).tolist()
    [0.0, 0.0]
    """
    dtype = default_dtype("f", device) if dtype is None else dtype
    return api.zeros(shape, dtype, device=_device(device))


def ones(shape: Sizes, *, dtype: DType | None = None, device: str | None = None) -> Array:
    """An array of ones.

    >>> xp.ones(2).tolist()
    [1.0, 1.0]
    """
    return full(shape, 1.0, dtype=dtype, device=device)


def _like(x: Array, dtype: DType | None, device: str | None) -> dict[str, Any]:
    x = as_array(x)
    return {"dtype": x.dtype if dtype is None else dtype, "device": device or x.device}


def empty_like(x: Array, /, *, dtype: DType | None = None, device: str | None = None) -> Array:
    """`empty`, with the shape of `x`, and by default its dtype and device.

    >>> xp.empty_like(xp.arange(2)).shape
    (2,)
    """
    return empty(x.shape, **_like(x, dtype, device))


def full_like(
    x: Array, /, fill_value: Any, *, dtype: DType | None = None, device: str | None = None
) -> Array:
    """`full`, with the shape of `x`, and by default its dtype and device.

    >>> xp.full_like(xp.arange(2), 7).tolist()
    [7, 7]
    """
    return full(x.shape, fill_value, **_like(x, dtype, device))


def zeros_like(x: Array, /, *, dtype: DType | None = None, device: str | None = None) -> Array:
    """`zeros`, with the shape of `x`, and by default its dtype and device.

    >>> xp.zeros_like(xp.arange(2)).tolist()
    [0, 0]
    """
    return zeros(x.shape, **_like(x, dtype, device))


def ones_like(x: Array, /, *, dtype: DType | None = None, device: str | None = None) -> Array:
    """`ones`, with the shape of `x`, and by default its dtype and device.

    >>> xp.ones_like(xp.arange(2)).tolist()
    [1, 1]
    """
    return ones(x.shape, **_like(x, dtype, device))


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Array | np.generic) else value


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Array:
    """The numbers start, start + step, ... that come before `stop`.

    >>> xp.arange(1, 7, 2).tolist()
    [1, 3, 5]

    Args:
        start: The first number. Given alone it is `stop`, and the range starts at 0.
        stop: The end of the range, which is not included.
        step: The difference between neighbours.
    """
    bounds = [_number(each) for each in (start, stop, step)]
    if dtype is None:
        dtype = default_dtype("f" if float in map(type, bounds) else "i", device)
    return api.arange(bounds[0], bounds[1], bounds[2], dtype, device=_device(device))


@fuse
def _spaced(counts: Array, start: Any, step: Any, stop: Any, last: Any) -> Any:
    return where(counts == last, stop, start + counts * step)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Array:
    """Evenly spaced numbers from `start` to `stop`.

    >>> xp.linspace(0, 1, 3).tolist()
    [0.0, 0.5, 1.0]

    Args:
        start: The first number.
        stop: The end of the range.
        num: How many numbers to give.
        endpoint: Whether the last number is `stop`, or one step before it.
    """
    start, stop, num = _number(start) * 1.0, _number(stop) * 1.0, as_count("linspace", "num", num)
    steps = num - 1 if endpoint else num
    counts = arange(num, dtype=default_dtype("f", device), device=device)
    result: Array = _spaced(counts, start, (stop - start) / (steps or 1), stop, steps or -1)
    return result if dtype is None else astype(result, dtype, copy=False)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: str | None = None,
) -> Array:
    """A matrix of zeros, with ones on one diagonal.

    >>> xp.eye(2, k=1).tolist()
    [[0.0, 1.0], [0.0, 0.0]]

    Args:
        n_rows: The number of rows.
        n_cols: The number of columns; by default, `n_rows`.
    """
    result = zeros((n_rows, n_rows if n_cols is None else n_cols), dtype=dtype, device=device)
    (rows, columns), k = result.shape, as_int("eye", "k", k)
    if (count := min(rows + min(k, 0), columns - max(k, 0))) > 0:
        first, step = max(k, -k * columns), columns + 1
        diagonal = result.reshape(-1)[first : first + count * step : step]
        assign(diagonal, np.ones((), result.dtype))
    return result


_BELOW = fuse(lambda x, row, column, k: where(column - row <= k, x, False))
_ABOVE = fuse(lambda x, row, column, k: where(column - row >= k, x, False))


def _triangle(name: str, keep: Any, x: Array, k: int) -> Array:
    if (x := as_array(x)).ndim < 2:
        raise ValueError(f"{name}: x has shape {x.shape}, but needs two axes")
    rows, columns = (arange(size, device=x.device) for size in x.shape[-2:])
    return keep(x, rows[:, None], columns, as_int(name, "k", k))  # type: ignore[no-any-return]


def tril(x: Array, /, *, k: int = 0) -> Array:
    """The lower triangle of each matrix: elements above diagonal `k` become zero.

    >>> xp.tril(xp.asarray([[1, 2], [3, 4]])).tolist()
    [[1, 0], [3, 4]]
    """
    return _triangle("tril", _BELOW, x, k)


def triu(x: Array, /, *, k: int = 0) -> Array:
    """The upper triangle of each matrix: elements below diagonal `k` become zero.

    >>> xp.triu(xp.asarray([[1, 2], [3, 4]])).tolist()
    [[1, 2], [0, 4]]
    """
    return _triangle("triu", _ABOVE, x, k)


def meshgrid(*arrays: Array, indexing: str = "xy") -> list[Array]:
    """Coordinate grids: each array repeated along the axes of the others.

    >>> [grid.tolist() for grid in xp.meshgrid(xp.arange(2), xp.arange(1))]
    [[[0, 1]], [[0, 0]]]

    Args:
        indexing: "ij" keeps the axes in the arrays' order, and "xy" exchanges the first two.
    """
    check_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    lines, axes = [as_array(each).reshape(-1) for each in arrays], list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = tuple(lines[axis].size for axis in axes)
    turned = [
        line.reshape([line.size if a == own else 1 for a in axes]) for own, line in enumerate(lines)
    ]
    return [line._copied("meshgrid", Shaped(shape, line.dtype)) for line in turned]
