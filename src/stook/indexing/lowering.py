"""Restates the spellings that take one index array as an `Access`, or says why it cannot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from stook.core.arguments import as_ints, broadcast, check_axis, check_choice, is_one
from stook.core.operation import Shape, Shaped
from stook.indexing.access import NOWHERE, Access, Lookup, Walk, check_integers

GATHER_MODES = ("raise", "clip", "wrap", "fill")
SCATTER_MODES = ("raise", "clip", "wrap", "drop")


class IndexDims(NamedTuple):
    """How `gather` and `scatter` address an array: JAX's dimension numbers, in their order.

    >>> rows = stook.IndexDims(window_dims=(1,), collapsed_dims=(0,), index_map=(0,))
    >>> stook.gather([[1, 2], [3, 4]], [[1]], rows, slice_sizes=(1, 2)).tolist()
    [[3, 4]]

    Args:
        window_dims: The axes of the result (or the updates) that run over a window of `x`.
        collapsed_dims: The axes of `x` whose window has size 1 and is left out.
        index_map: The axis of `x` that each entry of an index vector addresses.
        operand_batch_dims: Batch axes of `x`, each position of which has its own indices.
        index_batch_dims: The axes of `indices` that pair up with those.
    """

    window_dims: Sequence[int]
    collapsed_dims: Sequence[int]
    index_map: Sequence[int]
    operand_batch_dims: Sequence[int] = ()
    index_batch_dims: Sequence[int] = ()


IndexDims.__module__ = "stook"  # which pickles name


def as_dims(name: str, dims: Any) -> IndexDims:
    """`dims` with hashable fields. JAX's own records are welcome."""
    if not (isinstance(dims, tuple) and 3 <= len(dims) <= 5):
        raise TypeError(f"{name}: dims must be a stook.IndexDims, not {dims!r}")
    return IndexDims(
        *(as_ints(name, *field) for field in zip(IndexDims._fields, dims, strict=False))
    )


def as_mode(name: str, mode: Any, allowed: Sequence[str]) -> str:
    check_choice(name, "mode", mode, allowed)
    return "skip" if mode in ("fill", "drop") else str(mode)


def along_one_axis(name: str, x: Shape, indices: Shaped, axis: int | None, mode: str) -> Access:
    """`np.take`: the axes of `indices` stand in for `axis`, or for all axes if it is None."""
    check_integers(name, "indices", [indices])
    if axis is None or (not x and axis in (0, -1)):
        first, last = 0, len(x)
    else:
        first = check_axis(name, axis, len(x))
        last = first + 1
    rank = len(indices.shape)
    after = range(first + rank, first + rank + len(x) - last)
    walks = (*map(Walk, range(first)), *[Walk()] * (last - first), *map(Walk, after))
    lookup = Lookup(0, tuple(range(first, last)), tuple(range(first, first + rank)))
    return Access(x, (*x[:first], *indices.shape, *x[last:]), walks, (lookup,), mode)


def slice_by_slice(name: str, x: Shape, indices: Shaped, axis: int | None, mode: str) -> Access:
    """`np.take_along_axis`: each slice along `axis` has its own indices."""
    rank = 1 if axis is None else len(x)
    if len(indices.shape) != rank:
        raise ValueError(
            f"{name}: indices has shape {indices.shape}, but must have {rank} "
            f"{'axis' if rank == 1 else 'axes'} for x of shape {x} and axis={axis}"
        )
    if axis is None:
        return along_one_axis(name, x, indices, None, mode)
    check_integers(name, "indices", [indices])
    axis = check_axis(name, axis, rank)
    shape = broadcast((*x[:axis], 1, *x[axis + 1 :]), indices.shape)
    if shape is None:
        raise _ShapeError(
            f"{name}: indices of shape {indices.shape} and x of shape {x} "
            f"do not broadcast on the axes other than {axis}"
        )
    walks = tuple(Walk(NOWHERE if a == axis or is_one(x[a]) else a) for a in range(rank))
    return Access(x, shape, walks, (Lookup(0, (axis,), tuple(range(rank))),), mode)


class _ShapeError(ValueError, IndexError):
    """A wrong shape of indices, for which NumPy raises IndexError."""


def rolled(name: str, x: Shape, shifts: Shaped, axis: int) -> Access:
    check_integers(name, "shifts", [shifts])
    axis = check_axis(name, axis, len(x))
    follows = [a for a in range(len(x)) if a != axis or len(shifts.shape) == len(x)]
    slices = tuple(1 if a == axis else x[a] for a in follows)
    if broadcast(shifts.shape, slices) != slices:
        raise ValueError(
            f"{name}: shifts has shape {shifts.shape}, but must broadcast to "
            f"{(*x[:axis], *x[axis + 1 :])}: one shift for each slice of {x} along axis {axis}"
        )
    lookup = Lookup(0, (axis,), tuple(follows[len(follows) - len(shifts.shape) :]))
    return Access.whole(x)._replace(lookups=(lookup,), mode="roll")


def windows(
    name: str, x: Shape, indices: Shaped, dims: IndexDims, sizes: Shape, mode: str
) -> Access:
    """XLA's gather: a window of `sizes` at each index vector."""
    spanned = spanned_axes(name, x, indices, dims)
    if len(sizes) != len(x):
        raise ValueError(f"{name}: slice_sizes is {sizes}, but x of shape {x} needs {len(x)}")
    for axis, size in enumerate(sizes):
        if axis in spanned and not 0 <= size <= x[axis]:
            raise ValueError(
                f"{name}: a window of {size} does not fit axis {axis} of x, of shape {x}"
            )
        is_empty_batch = axis in dims.operand_batch_dims and size == x[axis] == 0
        if axis not in spanned and size != 1 and not is_empty_batch:
            raise ValueError(
                f"{name}: slice_sizes[{axis}] is {size}, but must be 1 on a collapsed or batch axis"
            )
        if axis in dims.collapsed_dims and axis not in dims.index_map and x[axis] == 0:
            raise ValueError(
                f"{name}: axis {axis} of x, of shape {x}, is empty and cannot collapse"
            )

    rank = len(indices.shape) - 1 + len(dims.window_dims)
    index_axes = [axis for axis in range(rank) if axis not in dims.window_dims]
    shape = dict(zip(index_axes, indices.shape[:-1], strict=True))
    walks = [Walk()] * len(x)
    for axis, follows in zip(spanned, dims.window_dims, strict=True):
        walks[axis], shape[follows] = Walk(follows), sizes[axis]
    for axis, index_axis in zip(dims.operand_batch_dims, dims.index_batch_dims, strict=True):
        walks[axis] = Walk(index_axes[index_axis])
    lookups = tuple(
        Lookup(0, (axis,), (*index_axes, NOWHERE), component)
        for component, axis in enumerate(dims.index_map)
    )
    return Access(x, tuple(shape[a] for a in range(rank)), tuple(walks), lookups, mode, False)


def spanned_axes(name: str, x: Shape, indices: Shaped, dims: IndexDims) -> list[int]:
    """The axes of `x` that a window keeps, once `dims` is known to fit the arrays."""
    check_integers(name, "indices", [indices])
    if not indices.shape or indices.shape[-1] != len(dims.index_map):
        raise ValueError(
            f"{name}: indices has shape {indices.shape}, but its last axis must have one entry "
            f"for each axis in index_map={dims.index_map}"
        )
    batch_rank = len(indices.shape) - 1
    ranks = (batch_rank + len(dims.window_dims), len(x), len(x), len(x), batch_rank)
    for field, axes, rank in zip(dims._fields, dims, ranks, strict=True):
        if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
            raise ValueError(f"{name}: {field} is {axes}, but must be distinct axes below {rank}")
    if list(dims.window_dims) != sorted(dims.window_dims):
        raise ValueError(f"{name}: window_dims is {dims.window_dims}, but must be in order")
    if set(dims.operand_batch_dims) & {*dims.collapsed_dims, *dims.index_map}:
        raise ValueError(f"{name}: a batch axis cannot be collapsed or indexed too, in {dims}")
    batches = [x[axis] for axis in dims.operand_batch_dims]
    if batches != [indices.shape[axis] for axis in dims.index_batch_dims]:
        raise ValueError(
            f"{name}: the batch axes {dims.operand_batch_dims} of x, of shape {x}, do not match "
            f"the batch axes {dims.index_batch_dims} of indices, of shape {indices.shape}"
        )
    gone = {*dims.collapsed_dims, *dims.operand_batch_dims}
    spanned = [axis for axis in range(len(x)) if axis not in gone]
    if len(spanned) != len(dims.window_dims):
        raise ValueError(
            f"{name}: window_dims is {dims.window_dims}, but x of shape {x} has {len(spanned)} "
            "axes that are neither collapsed nor batch axes"
        )
    return spanned
