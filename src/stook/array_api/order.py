"""Sorting, searching, and the distinct values of an array. Only counts are read from a device."""

# mypy: no-warn-return-any
from __future__ import annotations

from typing import NamedTuple

from stook.array.array import Array
from stook.array_api.creation import as_array, astype, full
from stook.array_api.dtypes import result_type
from stook.array_api.elementwise import imag, real
from stook.array_api.manipulation import concat, take, take_along_axis
from stook.array_api.statistics import cumulative_sum, diff
from stook.indexing.at import at
from stook.indexing.masks.operation import positions_of
from stook.sorting import api as sorting

__all__ = [
    "argsort", "nonzero", "searchsorted", "sort", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip


def argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The positions that sort each line along `axis`. Ties always keep their order.

    >>> xp.argsort(xp.asarray([3, 1, 3])).tolist()
    [1, 0, 2]

    NaN is the largest. Complex numbers go by their real parts, and then their imaginary ones.
    """
    if (x := as_array(x)).dtype.kind != "c":
        return sorting.argsort(x, axis, descending=descending, nan_first=descending)
    first = argsort(imag(x), axis=axis, descending=descending)
    second = argsort(take_along_axis(real(x), first, axis=axis), axis=axis, descending=descending)
    return take_along_axis(first, second, axis=axis)


def sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """Each line along `axis` in order. NaN is the largest, and -0 is below 0.

    >>> xp.sort(xp.asarray([3, 1, 3])).tolist()
    [1, 3, 3]
    """
    if (x := as_array(x)).dtype.kind == "c":
        return take_along_axis(x, argsort(x, axis=axis, descending=descending), axis=axis)
    return sorting.sort(x, axis, descending=descending, nan_first=descending)


def searchsorted(
    x1: Array, x2: Array, /, *, side: str = "left", sorter: Array | None = None
) -> Array:
    """The positions at which values would be inserted into a sorted array.

    >>> xp.searchsorted(xp.asarray([1, 3, 3]), xp.asarray([3, 4])).tolist()
    [1, 3]

    Args:
        x1: The sorted array, of one axis.
        x2: The values to look for.
        side: "left" puts a value before its equals, and "right" after them.
        sorter: The positions that sort `x1`, if it is not sorted.
    """
    table, values = as_array(x1) if sorter is None else take(x1, sorter), as_array(x2)
    dtype = result_type(table, values)
    table, values = (astype(each, dtype, copy=False) for each in (table, values))
    return sorting.searchsorted(table, values, side)


def nonzero(x: Array, /) -> tuple[Array, ...]:
    """The positions of the elements that are not zero, as one array for each axis.

    >>> xp.nonzero(xp.asarray([3, 0, 3]))[0].tolist()
    [0, 2]
    """
    if (x := as_array(x)).ndim == 0:
        raise ValueError("nonzero: x has no axes, but needs one")
    rest, positions = positions_of(x != 0 if x.dtype.kind == "c" else x), []
    for size in x.shape[:0:-1]:
        quotient = rest // size
        positions.append(rest - quotient * size)
        rest = quotient
    return (rest, *reversed(positions))


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def _run_starts(ordered: Array) -> Array:
    """Whether each element differs from the one before it. Every NaN does."""
    first = full(min(ordered.size, 1), True, device=ordered.device)
    return concat([first, ordered[1:] != ordered[:-1]])


def _run_lengths(starts: Array, size: int) -> Array:
    return diff(starts, append=full(1, size, device=starts.device))


def unique_values(x: Array, /) -> Array:
    """The distinct values, rising. Each NaN counts as one of its own.

    >>> xp.unique_values(xp.asarray([3, 1, 3])).tolist()
    [1, 3]
    """
    ordered = sort(as_array(x).reshape(-1))
    return ordered[_run_starts(ordered)]


def unique_counts(x: Array, /) -> UniqueCountsResult:
    """The distinct values, and how often each occurs.

    >>> [part.tolist() for part in xp.unique_counts(xp.asarray([3, 1, 3]))]
    [[1, 3], [1, 2]]
    """
    ordered = sort(as_array(x).reshape(-1))
    starts = positions_of(_run_starts(ordered))
    return UniqueCountsResult(take(ordered, starts), _run_lengths(starts, ordered.size))


def unique_all(x: Array, /) -> UniqueAllResult:
    """The distinct values, where each is first, which one each element is, and their counts.

    >>> [part.tolist() for part in xp.unique_all(xp.asarray([3, 1, 3]))]
    [[1, 3], [1, 0], [1, 0, 1], [1, 2]]
    """
    flat = (x := as_array(x)).reshape(-1)
    order = argsort(flat)
    is_start = _run_starts(take(flat, order))
    starts, numbers = positions_of(is_start), cumulative_sum(is_start)
    numbers -= 1
    inverse = at(order)[order].set(numbers).reshape(x.shape)
    firsts = take(order, starts)
    return UniqueAllResult(take(flat, firsts), firsts, inverse, _run_lengths(starts, x.size))


def unique_inverse(x: Array, /) -> UniqueInverseResult:
    """The distinct values, and which of them each element is.

    >>> [part.tolist() for part in xp.unique_inverse(xp.asarray([3, 1, 3]))]
    [[1, 3], [1, 0, 1]]
    """
    found = unique_all(x)
    return UniqueInverseResult(found.values, found.inverse_indices)
