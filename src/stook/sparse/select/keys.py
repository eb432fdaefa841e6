"""What a key means: members on the batch axes, then a submatrix or single elements."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy import ndarray

from stook.core import intake
from stook.core.arguments import as_int, broadcast
from stook.core.dispatch import invoke
from stook.core.operation import Array, NDArray
from stook.indexing.api import take
from stook.sparse.convert.assembly import reformatted
from stook.sparse.convert.placement import densified
from stook.sparse.pattern import kinds
from stook.sparse.pattern.coordinates import DIAGONAL
from stook.sparse.pattern.layout import MAX_EXTENT
from stook.sparse.pattern.matrices import CSR, Matrices, unravelled, untraced
from stook.sparse.select.filter import without_zeros
from stook.sparse.select.members import NAME, as_parts, check_same_sizes, member_ids, members_at
from stook.sparse.select.submatrices import Choice, take_columns, take_rows, without_blocks

_ALL = slice(None)


@untraced
def indexed(a: Matrices, key: Any) -> Matrices | Array:
    """Dense if a sparse axis has an integer, or an array that pairs with another."""
    parts, rank = as_parts(NAME, key), len(a.batch)
    axes = sum(map(_axes_of, parts))
    if axes <= rank and EllipsisType not in map(type, parts[:-1]):
        return _members(a, parts)
    parts = _one_for_each_axis(a, parts, axes)
    (*batch, rows, columns), dense = parts[: rank + 2], parts[rank + 2 :]
    if dense:
        a = a.holding(_dense_part(a, dense))
    picks_members = ndarray in map(type, batch)
    if type(rows) is type(columns) is ndarray and not picks_members and _are_outer(rows, columns):
        rows, columns = rows.reshape(-1), columns.reshape(-1)
    elif slice not in (type(rows), type(columns)) or any(
        type(part) is ndarray and (picks_members or part.ndim > 1) for part in (rows, columns)
    ):
        return _elements(a, [*batch, rows, columns])
    b = a if all(map(_is_all, batch)) else _members(a, batch)
    b = _submatrix(b, rows, columns, rank)
    if type(rows) is int or type(columns) is int:
        return densified(b)[(_ALL,) * (len(b.batch) + (type(columns) is int)) + (0,)]
    return a.holding(intake.copy(a.values)) if b is a else b


def _members(a: Matrices, parts: Sequence[Any]) -> Matrices:
    ids = member_ids(NAME, a, parts)
    return members_at(a, ids.reshape(-1), ids.shape)


def _axes_of(part: Any) -> int:
    if type(part) is ndarray:
        return part.ndim if part.dtype.kind == "b" else 1
    return int(part is not None and part is not Ellipsis)


def _is_all(part: Any) -> bool:
    return type(part) is slice and part.start is part.stop is part.step is None


def _are_outer(rows: NDArray, columns: NDArray) -> bool:
    """As from `np.ix_`."""
    return rows.shape[1:] == (1,) and columns.shape[:-1] in ((), (1,))


def _one_for_each_axis(a: Matrices, parts: Sequence[Any], axes: int) -> list[Any]:
    """Integers, slices and arrays of integers. Only a packed stack's sparse axes keep masks."""
    shape = a.shape
    if (spare := len(shape) - axes) < 0:
        raise IndexError(f"{NAME}: too many indices for an array of shape {shape}")
    if list(map(type, parts)).count(EllipsisType) > 1:
        raise IndexError(f"{NAME}: a key can have only one ...")
    found: list[Any] = []
    for part in parts:
        if part is Ellipsis:
            found += [_ALL] * spare
        elif type(part) in (int, slice):
            found.append(part)
        elif part is None or (part.ndim == 0 and part.dtype.kind == "b"):
            raise IndexError(f"{NAME}: a key that goes past the batch axes cannot add an axis")
        else:
            found += _as_positions(part, shape, len(found))
    return found + [_ALL] * (len(shape) - len(found))


def _as_positions(part: NDArray, shape: Sequence[int | None], axis: int) -> Sequence[Any]:
    if part.dtype.kind in "iu":
        return [part if part.ndim else int(part)]
    if part.dtype != bool:
        raise IndexError(f"{NAME}: indices must be integers or booleans, not {part.dtype}")
    sizes = tuple(shape[axis : axis + part.ndim])
    if sizes != (None,) and sizes != part.shape:
        raise IndexError(f"{NAME}: a mask of shape {part.shape} is on axes of shape {sizes}")
    return [part] if sizes == (None,) else part.nonzero()


def _dense_part(a: Matrices, parts: Sequence[Any]) -> Array:
    if ndarray in map(type, parts):
        raise IndexError(f"{NAME}: the dense axes take only integers and slices")
    values = a.values
    for axis, part in zip(range(-len(parts), 0), parts, strict=True):
        if not _is_all(part):
            positions = _listed(part, values.shape[axis], len(a.shape) + axis)
            values = take(values, positions, axis)
    return values


def wrapped(name: str, indices: Any, size: Any, axis: int) -> Any:
    """An int, or int64, from 0 on. `size` may be an array, with one for each index."""
    if type(size) is int:
        if type(indices) is int:
            if -size <= indices < size:
                return indices % size
        else:
            indices = indices.astype(np.int64, copy=False)
            if indices.view(np.uint64).max(initial=0) < size:
                return indices
    indices, size = np.broadcast_arrays(indices, size)
    if (is_wrong := (indices < -size) | (indices >= size)).any():
        raise IndexError(
            f"{name}: index {indices[is_wrong][0]} is out of range for axis {axis} "
            f"of size {size[is_wrong][0]}"
        )
    return np.where(indices < 0, indices + size, indices).astype(np.int64)


def _sliced(part: slice, size: int) -> range:
    try:
        chosen = range(size)[part]
    except (TypeError, ValueError) as error:
        raise type(error)(f"{NAME}: {error}") from None
    if len(chosen) > 1:
        return chosen
    return range(chosen.start, chosen.start + 1) if chosen else range(0)  # its step may be huge


def _listed(part: Any, size: int, axis: int) -> Any:
    if type(part) is slice:
        return Choice(_sliced(part, size)).listed
    return wrapped(NAME, part, size, axis)


def as_rows(name: str, what: str, given: Any, size: int, axis: int) -> NDArray:
    """A vector of positions, from one of integers, a mask or a slice."""
    if type(given) is slice:
        return Choice(_sliced(given, size)).listed
    (part,) = as_parts(name, (given,))
    if type(part) is not ndarray or part.ndim != 1 or part.dtype.kind not in "biu":
        raise TypeError(f"{name}: {what} must be a vector of integers, a mask or a slice")
    if part.dtype == bool and len(part) != size:
        raise IndexError(f"{name}: {what} is a mask of {len(part)}, on an axis of size {size}")
    positions: NDArray = (
        part.nonzero()[0] if part.dtype == bool else wrapped(name, part, size, axis)
    )
    return positions


def _submatrix(a: Matrices, rows: Any, columns: Any, axis: int) -> Matrices:
    """The compressed axis comes first, since that leaves the other fewer entries to pass over."""
    if _is_all(rows) and _is_all(columns):
        return a
    a = without_blocks(NAME, a)
    for side, choose in ((int(a.by_columns), take_rows), (1 - a.by_columns, take_columns)):
        if not _is_all(part := (rows, columns)[side]):
            a = choose(NAME, a, _choice(a, part, side, axis + side))
    return a


def _choice(a: Matrices, part: Any, side: int, axis: int) -> Choice:
    if not a.is_packed:
        size = a.largest[side]
        if type(part) is slice:
            return Choice(_sliced(part, size))
        if type(part) is not int and part.dtype == bool:  # for one member of a packed stack
            return Choice(as_rows(NAME, "the key", part, size, axis))
        found = wrapped(NAME, part, size, axis)
        return Choice(range(found, found + 1) if type(part) is int else found)
    sizes = np.asarray(a.sizes)[:, side]
    starts = np.cumsum(sizes) - sizes
    if type(part) is slice:
        chosen = [_sliced(part, size) for size in sizes.tolist()]
        numbers = np.array([(each.start, each.step, len(each)) for each in chosen], np.int64)
        firsts, steps, lengths = numbers.reshape(-1, 3).T
        members, turns = kinds.expanded(lengths)
        return Choice((starts + firsts)[members] + steps[members] * turns, lengths)
    if type(part) is ndarray and part.dtype == bool:
        positions = as_rows(NAME, "the key", part, int(sizes.sum()), axis)
        return Choice(positions, np.diff(np.searchsorted(positions, starts), append=len(positions)))
    local = wrapped(NAME, np.reshape(part, -1), sizes[:, None], axis)
    return Choice((starts[:, None] + local).reshape(-1), np.full(len(sizes), np.size(part)))


def _elements(a: Matrices, parts: list[Any]) -> Array:
    """NumPy's result, whose arrays broadcast together."""
    if a.is_packed and any(type(p) is slice or np.asarray(p).dtype == bool for p in parts[1:]):
        raise IndexError(
            f"{NAME}: the members differ in shape, so arrays that pair up need integers on both "
            "sparse axes; for a submatrix, index one axis at a time"
        )
    shapes = [part.shape for part in parts if type(part) is ndarray]
    if (paired := shapes[0] if len(set(shapes)) == 1 else broadcast(*shapes)) is None:
        raise IndexError(f"{NAME}: indices of shapes {shapes} do not broadcast together")
    if slice in map(type, parts):
        parts = _without_slices(parts, a.shape, len(paired))
    *batch, rows, columns = parts
    members = 0
    for axis, (part, size) in enumerate(zip(batch, a.batch, strict=True)):
        members = members * size + wrapped(NAME, part, size, axis)
    height, width = np.moveaxis(np.asarray(a.sizes)[members], -1, 0) if a.is_packed else a.largest
    rows = wrapped(NAME, rows, height, len(batch))
    return _values_at(a, members, rows, wrapped(NAME, columns, width, len(batch) + 1))


def _without_slices(parts: list[Any], shape: Sequence[int], paired: int) -> list[Any]:
    """Each slice gets an axis of the result. The arrays' go first, unless they are neighbours."""
    others = [axis for axis, part in enumerate(parts) if type(part) is not slice]
    before = others[0] if others[-1] - others[0] < len(others) else 0
    slices, found = len(parts) - len(others), list[Any]()
    for axis, part in enumerate(parts):
        if type(part) is slice:
            slices -= 1
            later = slices + (paired if axis < before else 0)
            found.append(_listed(part, shape[axis], axis).reshape((-1,) + (1,) * later))
        else:
            found.append(
                np.reshape(part, np.shape(part) + (1,) * (len(parts) - len(others) - before))
            )
    return found


def _values_at(a: Matrices, members: Any, rows: Any, columns: Any) -> Array:
    """The coordinates are in range, and broadcast together."""
    pattern, layout = a.pattern, a.pattern.layout
    if a.by_columns:
        rows, columns = columns, rows
    if not layout.block:
        moved = _found(a, members, rows, columns, *kinds.carried(a.values))
        return kinds.delivered(a.values, moved)
    (rows, down), (columns, across) = divmod(rows, layout.height), divmod(columns, layout.width)
    within = pattern.placed(np.asarray(down * layout.width + across))
    cells = _found(a, members, rows, columns) * (layout.height * layout.width) + within
    return take(a.cells, cells, 0, mode="fill")


def _found(a: Matrices, members: Any, rows: Any, indices: Any, *values: Array) -> Array:
    """`Pattern.find`, for a member's rows, and in the shape that the coordinates broadcast to."""
    pattern = a.pattern
    rows = np.asarray(rows + pattern.frame.first(0, members) if a.batch else rows)
    if rows.shape != (indices := np.asarray(indices)).shape:
        rows, indices = np.broadcast_arrays(rows, indices)
    found = pattern.find(pattern.placed(rows.ravel()), pattern.placed(indices.ravel()), *values)
    return found.reshape(rows.shape)


def diagonal(a: Matrices, k: Any) -> Array:
    """A packed stack gives its members' end to end."""
    pattern, values, batch, by_columns = a
    is_plain = not (batch or pattern.layout.block) and kinds.are_words(values)
    if is_plain and type(k) is int and abs(k) <= MAX_EXTENT:
        options = pattern.layout.columns, -k if by_columns else k
        return invoke(DIAGONAL, options, (*pattern.arrays, values))
    return _any_diagonal(a, k)


@untraced
def _any_diagonal(a: Matrices, k: Any) -> Array:
    k = max(-MAX_EXTENT, min(as_int("diagonal", "k", k), MAX_EXTENT))
    (top, left), layout = (max(-k, 0), max(k, 0)), a.pattern.layout
    if layout.is_packed:
        members, places = kinds.expanded((np.asarray(a.sizes) - (top, left)).min(1).clip(0))
    elif a.batch or layout.block:
        members, (rows, columns) = np.arange(layout.members).reshape(*a.batch, 1), a.largest
        places = np.arange(max(min(rows - top, columns - left), 0))
    else:
        found = invoke(DIAGONAL, (layout.columns, -k if a.by_columns else k), a.pattern.arrays)
        return take(a.values, found, 0, mode="fill")
    return _values_at(a, members, places + top, places + left)


@untraced
def nonzero(name: str, a: Matrices) -> list[Array]:
    a = without_zeros(name, reformatted(name, without_blocks(name, a), CSR))
    members, rows, columns = a.coordinates()
    return [*unravelled(members, a.batch), rows, columns]


def under_mask(a: Matrices, mask: Matrices) -> tuple[Array, ...]:
    """The key that a sparse mask stands for."""
    if kinds.dtype_of(mask.values).kind != "b" or mask.shape != a.shape[: len(a.batch) + 2]:
        raise IndexError(
            f"{NAME}: a sparse key must be booleans of shape {a.shape[: len(a.batch) + 2]}, "
            f"not {mask.values.dtype} of shape {mask.shape}"
        )
    check_same_sizes(NAME, a, mask, IndexError)
    return tuple(nonzero(NAME, mask))
