"""The functions that move elements: views where strides allow, else gathers and copies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from stook.array import views
from stook.array.array import Array
from stook.array_api.creation import as_array, zeros
from stook.array_api.dtypes import DTYPES
from stook.core.arguments import as_count, as_int, as_shape, broadcast, check_axis
from stook.core.arrays.resident import view_of
from stook.core.operation import Shaped
from stook.elementwise import reductions
from stook.elementwise.concatenation import concatenate
from stook.elementwise.cumulative import accumulate
from stook.elementwise.reductions import as_axes
from stook.indexing import api as indexing
from stook.indexing.at import at

__all__ = [
    "broadcast_arrays", "broadcast_to", "concat", "expand_dims", "flip", "matrix_transpose",
    "moveaxis", "permute_dims", "repeat", "reshape", "roll", "squeeze", "stack", "take",
    "take_along_axis", "tile", "unstack",
]  # fmt: skip

Axes = int | Sequence[int]


def as_axis(name: str, axis: Any, rank: int) -> int:
    return check_axis(name, as_int(name, "axis", axis), rank)


def along(axis: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, key)


def broadcast_to(x: Array, /, shape: Sequence[int]) -> Array:
    """A view that repeats `x` to fill `shape`. If it does repeat, it cannot be assigned to.

    >>> xp.broadcast_to(xp.arange(2), (2, 2)).tolist()
    [[0, 1], [0, 1]]
    """
    return as_array(x)._broadcast("broadcast_to", as_shape("broadcast_to", shape))


def broadcast_arrays(*arrays: Array) -> list[Array]:
    """Views of the arrays with the shape that they broadcast to together.

    >>> [view.shape for view in xp.broadcast_arrays(xp.empty((2, 1)), xp.empty(3))]
    [(2, 3), (2, 3)]
    """
    given = list(map(as_array, arrays))
    shapes = [each.shape for each in given]
    if (shape := broadcast(*shapes)) is None:
        raise ValueError(f"broadcast_arrays: arrays of shapes {shapes} do not broadcast together")
    return [each._broadcast("broadcast_arrays", shape) for each in given]


def concat(arrays: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    """Join arrays along an existing axis; with `axis=None`, flattened first.

    >>> xp.concat([xp.arange(2), xp.arange(3)]).tolist()
    [0, 1, 0, 1, 2]
    """
    parts = [as_array(each).reshape(-1) if axis is None else as_array(each) for each in arrays]
    return concatenate(parts, 0 if axis is None else axis)


def stack(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    """Join arrays of one shape along a new axis, which is `axis` of the result.

    >>> xp.stack([xp.arange(2), xp.arange(2)]).tolist()
    [[0, 1], [0, 1]]
    """
    return concat([expand_dims(each, axis=axis) for each in arrays], axis=axis)


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view for each position along `axis`.

    >>> [row.tolist() for row in xp.unstack(xp.asarray([[1, 2], [3, 4]]))]
    [[1, 2], [3, 4]]
    """
    return tuple(moveaxis(x, axis, 0))


def expand_dims(x: Array, /, axis: Axes = 0) -> Array:
    """A view with a new axis of size 1, at position `axis` of the result.

    >>> xp.expand_dims(xp.arange(2), axis=1).shape
    (2, 1)
    """
    x = as_array(x)
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new = as_axes("expand_dims", axis, rank)
    return x[tuple(None if each in new else slice(None) for each in range(rank))]


def squeeze(x: Array, /, axis: Axes) -> Array:
    """A view without the given axes, which must have size 1.

    >>> xp.squeeze(xp.empty((1, 3)), axis=0).shape
    (3,)
    """
    axes = as_axes("squeeze", axis, (x := as_array(x)).ndim)
    if any(x.shape[each] != 1 for each in axes):
        raise ValueError(f"squeeze: x has shape {x.shape}, but axis {axis} must have size 1")
    return x[tuple(0 if each in axes else slice(None) for each in range(x.ndim))]


def flip(x: Array, /, *, axis: Axes | None = None) -> Array:
    """A view that runs backward along the given axes, or all.

    >>> xp.flip(xp.arange(3)).tolist()
    [2, 1, 0]
    """
    axes = as_axes("flip", axis, (x := as_array(x)).ndim)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    """A view with the axes in another order.

    >>> xp.permute_dims(xp.empty((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)

    Args:
        axes: The axes of `x`, in their new order.
    """
    if len(order := as_axes("permute_dims", axes, (x := as_array(x)).ndim)) != x.ndim:
        raise ValueError(f"permute_dims: {axes} must name each of the {x.ndim} axes once")
    return x.transpose(order)


def matrix_transpose(x: Array, /) -> Array:
    """A view with the last two axes exchanged.

    >>> xp.matrix_transpose(xp.empty((2, 3, 4))).shape
    (2, 4, 3)
    """
    return as_array(x).mT


def moveaxis(x: Array, source: Axes, destination: Axes, /) -> Array:
    """A view with some axes moved, and the others in their old order.

    >>> xp.moveaxis(xp.empty((2, 3, 4)), 0, -1).shape
    (3, 4, 2)

    Args:
        source: The axis or axes to move.
        destination: Their new positions.
    """
    rank = (x := as_array(x)).ndim
    moved, places = (as_axes("moveaxis", each, rank) for each in (source, destination))
    if len(moved) != len(places):
        raise ValueError(
            f"moveaxis: source {source} and destination {destination} differ in length"
        )
    if moved == places:
        return x
    chosen = dict(zip(places, moved, strict=True))
    others = (axis for axis in range(rank) if axis not in moved)
    return x.transpose(
        [chosen[place] if place in chosen else next(others) for place in range(rank)]
    )


def reshape(x: Array, /, shape: Axes, *, copy: bool | None = None) -> Array:
    """The elements in row-major order, in a shape of which one size may be -1. A view if it can be.

    >>> xp.reshape(xp.arange(4), (2, -1)).tolist()
    [[0, 1], [2, 3]]
    """
    x, shape = as_array(x), shape if isinstance(shape, Sequence) else (shape,)
    if copy is False and not views.reshaped(view_of(0, x), views.resolved_shape(x.shape, shape)):
        raise ValueError(f"reshape: copy is False, but strides of {x.strides} need a copy")
    return (x.copy("C") if copy else x).reshape(shape)


def roll(x: Array, /, shift: Axes, *, axis: Axes | None = None) -> Array:
    """Rotate `x` toward the end of each given axis; with no axis, as if it were flat.

    >>> xp.roll(xp.arange(3), 1).tolist()
    [2, 0, 1]

    Args:
        shift: How many places to rotate by: one number, or one for each axis.
    """
    x = as_array(x)
    if axis is None:
        return roll(x.reshape(-1), shift, axis=0).reshape(x.shape)
    axes = axis if isinstance(axis, Sequence) else (axis,)
    shifts = shift if isinstance(shift, Sequence) else [shift] * len(axes)
    if len(shifts) != len(axes):
        raise ValueError(f"roll: shift {shift} and axis {axis} differ in length")
    for places, each in zip(shifts, axes, strict=True):
        size = x.shape[as_axis("roll", each, x.ndim)]
        x = indexing.roll(x, as_int("roll", "shift", places) % max(size, 1), each)
    return x if axes else x.copy()


def tile(x: Array, repetitions: Sequence[int], /) -> Array:
    """Repeat the whole of `x` along each axis.

    >>> xp.tile(xp.arange(2), (2,)).tolist()
    [0, 1, 0, 1]

    Args:
        repetitions: A count for each axis. Of these and the shape, the shorter gets ones in front.
    """
    x, counts = as_array(x), as_shape("tile", repetitions)
    rank = max(len(counts), x.ndim)
    pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (counts, x.shape)), strict=True))
    # Axes of size 1 are left out, or the copy could have twice as many as are allowed.
    sizes = [(own, n) for count, size in pairs for own, n in ((1, count), (size, size)) if n != 1]
    source, shape = x.reshape(tuple(own for own, _ in sizes)), tuple(n for _, n in sizes)
    return source._copied("tile", Shaped(shape, x.dtype)).reshape(tuple(map(math.prod, pairs)))


def repeat(x: Array, repeats: int | Array, /, *, axis: int | None = None) -> Array:
    """Repeat each slice along `axis`; with no axis, each element of the flattened array.

    >>> xp.repeat(xp.arange(2), 2).tolist()
    [0, 0, 1, 1]

    Args:
        repeats: One count, or an array with a count for each slice.
    """
    x = as_array(x).reshape(-1) if axis is None else as_array(x)
    axis = as_axis("repeat", axis or 0, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not hasattr(repeats, "__len__"):
        count = as_count("repeat", "repeats", repeats)
        spread = Shaped((*before, size, count, *after), x.dtype)
        copied = x[along(axis + 1, None)]._copied("repeat", spread)
        return copied.reshape(*before, size * count, *after)
    counts = broadcast_to(as_array(repeats), (size,))
    if counts.dtype.kind not in "iu":
        raise TypeError(f"repeat: repeats must be integers, not {counts.dtype}")
    if size == 0:
        return x.copy()
    ends = accumulate("sum", counts, 0, DTYPES["int64"])
    lowest = [reductions.min(each, keepdims=True).astype(ends.dtype) for each in (counts, ends)]
    *least, total = concatenate([*lowest, ends[-1:]]).tolist()  # a sum that wraps is negative
    if min(least) < 0:
        raise ValueError("repeat: repeats must be 0 or more, and their sum must fit 64 bits")
    # The slice to take goes up by one wherever a slice's repeats end.
    marks = zeros(total + 1, dtype=ends.dtype, device=ends.device)
    at(marks)[ends].add(1, out=marks)
    return take(x, accumulate("sum", marks[:total], 0, ends.dtype), axis=axis)


def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    """The slices at `indices` along `axis`.

    >>> xp.take(xp.asarray([5, 6, 7]), xp.asarray([2, 0])).tolist()
    [7, 5]
    """
    return indexing.take(as_array(x), indices, axis)


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    """For each line along `axis`, the elements at its own `indices`.

    >>> xp.take_along_axis(xp.asarray([[1, 2], [3, 4]]), xp.asarray([[1], [0]])).tolist()
    [[2], [3]]
    """
    return indexing.take_along_axis(as_array(x), indices, axis)
