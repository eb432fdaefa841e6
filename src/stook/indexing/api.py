"""The public functions that read by index, and those that update: gathers, `roll` and scatters."""

# mypy: no-warn-return-any
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from stook.core import intake
from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import (
    as_int,
    as_ints,
    as_scalar,
    as_values,
    broadcast,
    check_axis,
    check_choice,
)
from stook.core.autograd import autocast
from stook.core.dispatch import invoke
from stook.core.operation import Array, DType, Shaped, Spelling
from stook.core.public import Symbolic, public
from stook.indexing import lowering
from stook.indexing.access import Access
from stook.indexing.lowering import GATHER_MODES, SCATTER_MODES, IndexDims, as_dims, as_mode
from stook.indexing.operation import GATHER, SCATTER, GroupedGather, Scattering
from stook.primitives.elements import Element
from stook.primitives.reductions import OPERATORS

_GENERALITY = {"bool": 0, "uint": 1, "int": 1, "float": 2, "bfloat": 2}


def take(
    x: ArrayLike[Kind],
    indices: Array,
    axis: int | None = None,
    *,
    mode: str = "raise",
    fill_value: Any = 0,
    out: Array | None = None,
    sparse_grad: bool = False,
) -> Kind:
    """Gather the slices at `indices` along an axis, as `np.take` does.

    >>> stook.take(np.array([[1, 2], [3, 4], [5, 6]]), [2, 0], axis=0).tolist()
    [[5, 6], [1, 2]]

    Args:
        x: The array to read from.
        indices: Integers of any shape, or a `Segments`, which saves the gradient from sorting them.
            Negative indices count from the end, except under `mode="clip"`.
        axis: The axis that the indices address, or None for the flattened array.
        mode: What an index out of range does: "raise", "clip" to the nearest end, "wrap" around the
            axis, or "fill".
        fill_value: What an index out of range gives under `mode="fill"`.
        out: An array to write the result to.
        sparse_grad: Whether a tensor `x` gets a coalesced sparse COO gradient of only the rows that
            were taken. It needs `axis=0` and the default mode.
    """
    if sparse_grad:
        if axis != 0 or mode != "raise":
            raise ValueError(
                f"take: sparse_grad needs axis=0 and mode='raise', not {axis} and {mode!r}"
            )
        from stook.indexing.labels.tables import used_rows  # a plain take starts without sorting

        x, indices = used_rows("take", x, indices)
    if type(x) is ndarray and (type(axis) is int or axis is None) and mode != "fill":
        return invoke(_TAKE, (axis, mode), (x, indices), out)
    if isinstance(x, Symbolic):
        return x.stand_in("take", x, indices, axis, mode=mode, out=out)
    if isinstance(indices, intake.Grouped):
        return _take_grouped(x, *indices._unpacked(), axis, mode, fill_value, out)
    return _take(x, indices, axis, mode, fill_value, out)


@public
def _take(x: Array, indices: Array, axis: Any, mode: str, fill_value: Any, out: Any) -> Array:
    if type(axis) is int and mode != "fill":
        return invoke(_TAKE, (axis, mode), (x, indices), out)
    axis = None if axis is None else as_int("take", "axis", axis)
    return read(_TAKE, (axis, mode), x, (indices,), mode, fill_value, out)


@public
def _take_grouped(
    x: Array, packed: Array, count: int, segments: int, axis: Any, *rest: Any
) -> Array:
    ids, (mode, _, out) = intake.first_of(packed, count), rest
    may_help = type(axis) is int and mode == "raise" and intake.is_tensor(x)
    if may_help and x.shape[check_axis("take", axis, x.ndim)] == segments:
        return invoke(_TAKE_GROUPED, (axis, mode), (x, ids, packed), out)
    return _take(x, ids, axis, *rest)


@public
def take_along_axis(
    x: ArrayLike[Kind],
    indices: Array,
    axis: int | None = -1,
    *,
    mode: str = "raise",
    fill_value: Any = 0,
    out: Array | None = None,
) -> Kind:
    """Gather with separate indices for each slice, as `np.take_along_axis` and `torch.gather` do.

    >>> stook.take_along_axis(np.array([[1, 2], [3, 4]]), [[1], [0]], axis=1).tolist()
    [[2], [3]]

    Args:
        x: The array to read from.
        indices: Integers with as many axes as `x`. The two broadcast on all axes but `axis`.
        axis: The axis that the indices address, or None for the flattened array.
        mode: What an index out of range does: "raise", "clip", "wrap" or "fill", as in `take`.
        fill_value: What an index out of range gives under `mode="fill"`.
        out: An array to write the result to.
    """
    axis = None if axis is None else as_int("take_along_axis", "axis", axis)
    return read(_TAKE_ALONG_AXIS, (axis, mode), x, (indices,), mode, fill_value, out)


@public
def gather(
    x: ArrayLike[Kind],
    indices: Array,
    dims: IndexDims,
    slice_sizes: Sequence[int],
    *,
    mode: str = "raise",
    fill_value: Any = 0,
    out: Array | None = None,
) -> Kind:
    """Read a window of `slice_sizes` at each index vector: XLA's gather.

    >>> dims = stook.IndexDims(window_dims=(1,), collapsed_dims=(), index_map=(0,))
    >>> stook.gather(np.arange(10), [[0], [6]], dims, (3,)).tolist()
    [[0, 1, 2], [6, 7, 8]]

    Args:
        x: The array to read from.
        indices: Integers whose last axis is the index vector, which says where a window starts.
        dims: How the index vectors and the windows map to the axes of `x`.
        slice_sizes: The size of a window along each axis of `x`.
        mode: What a window that is not wholly inside `x` does (a negative start too): "raise",
            "clip" to move it inside, or "fill".
        fill_value: What an index out of range gives under `mode="fill"`.
        out: An array to write the result to.
    """
    options = (as_dims("gather", dims), as_ints("gather", "slice_sizes", slice_sizes), mode)
    return read(_GATHER, options, x, (indices,), mode, fill_value, out)


@public
def roll(x: ArrayLike[Kind], shifts: Array, axis: int = -1) -> Kind:
    """Rotate each slice along `axis` toward its end, by one shift or by its own.

    >>> stook.roll(np.array([[1, 2, 3], [4, 5, 6]]), [1, -1]).tolist()
    [[3, 1, 2], [5, 6, 4]]

    Args:
        x: The array to rotate.
        shifts: Integers that broadcast to the shape of `x` without `axis`, or with a 1 in its
            place.
        axis: The axis to rotate along.
    """
    return invoke(_ROLL, (as_int("roll", "axis", axis),), (x, shifts))


def read(
    spelling: Spelling,
    options: tuple[Any, ...],
    x: Array,
    indices: Sequence[Array],
    mode: str,
    fill_value: Any,
    out: Array | None,
) -> Array:
    """Invoke a spelling of gather. The fill is an operand, so one plan serves every value."""
    if mode != "fill":
        return invoke(spelling, options, (x, *indices), out)
    dtype = intake.dtype_of(spelling.name, x)
    fill = as_scalar(spelling.name, "fill_value", fill_value, dtype)
    return invoke(spelling, options, (x, *indices, fill), out)


def _lower_take(name: str, operands: Sequence[Shaped], axis: int | None, mode: str) -> Access:
    mode = as_mode(name, mode, GATHER_MODES)
    return lowering.along_one_axis(name, operands[0].shape, operands[1], axis, mode)


def _lower_along(name: str, operands: Sequence[Shaped], axis: int | None, mode: str) -> Access:
    mode = as_mode(name, mode, GATHER_MODES)
    return lowering.slice_by_slice(name, operands[0].shape, operands[1], axis, mode)


def _lower_gather(
    name: str, operands: Sequence[Shaped], dims: IndexDims, sizes: tuple[int, ...], mode: str
) -> Access:
    mode = as_mode(name, mode, ("raise", "clip", "fill"))
    return lowering.windows(name, operands[0].shape, operands[1], dims, sizes, mode)


def _lower_roll(name: str, operands: Sequence[Shaped], axis: int) -> Access:
    return lowering.rolled(name, operands[0].shape, operands[1], axis)


@public
def scatter(
    x: ArrayLike[Kind],
    indices: Array,
    updates: ArrayLike[Kind],
    dims: IndexDims,
    *,
    reduce: str = "set",
    include_self: bool = True,
    mode: str = "raise",
    out: Array | None = None,
) -> Kind:
    """Update a window of a copy of `x` at each index vector: XLA's scatter.

    >>> dims = stook.IndexDims(window_dims=(1,), collapsed_dims=(), index_map=(0,))
    >>> stook.scatter(np.zeros(4, int), [[0], [1]], [[1, 2], [3, 4]], dims, reduce="sum").tolist()
    [1, 5, 4, 0]

    Args:
        x: The array to start from. The result has its shape and dtype.
        indices: Integers whose last axis is the index vector, which says where a window starts.
        updates: A window of values for each index vector.
        dims: How the index vectors and the windows map to the axes of `x`.
        reduce: How updates combine: "set" (the last one wins), "sum", "prod", "mean", "min" or
            "max".
        include_self: Whether the value in `x` takes part, in an element that gets updates.
        mode: What a window that is not wholly inside `x` does: "raise", "clip" to move it inside,
            or "drop".
        out: An array to write the result to; `out=x` updates in place.
    """
    options = (as_dims("scatter", dims), reduce, bool(include_self), mode)
    return write(_SCATTER, options, x, updates, (indices,), reduce, out)


@public
def scatter_along_axis(
    x: ArrayLike[Kind],
    indices: Array,
    updates: ArrayLike[Kind],
    axis: int | None = -1,
    *,
    reduce: str = "set",
    include_self: bool = True,
    mode: str = "raise",
    out: Array | None = None,
) -> Kind:
    """Update a copy of `x` with separate indices for each slice, as `torch.scatter_reduce` does.

    >>> x = np.zeros((2, 2), int)
    >>> stook.scatter_along_axis(x, [[1, 0]], [[1, 2], [3, 4]], axis=1, reduce="sum").tolist()
    [[2, 1], [4, 3]]

    Args:
        x: The array to start from. The result has its shape and dtype.
        indices: Integers that broadcast with `x` on all axes but `axis`. Negative ones count from
            the end.
        updates: The values to write, which broadcast to the shape of the selection.
        axis: The axis that the indices address, or None for the flattened array.
        reduce: How updates combine: "set" (the last one wins), "sum", "prod", "mean", "min" or
            "max".
        include_self: Whether the value in `x` takes part, in an element that gets updates.
        mode: What an index out of range does: "raise", "clip", "wrap" or "drop".
        out: An array to write the result to; `out=x` updates in place.
    """
    axis = None if axis is None else as_int("scatter_along_axis", "axis", axis)
    options = (axis, reduce, bool(include_self), mode)
    return write(_ALONG_AXIS, options, x, updates, (indices,), reduce, out)


def write(
    spelling: Spelling,
    options: tuple[Any, ...],
    x: Array,
    updates: Any,
    indices: Sequence[Array],
    reduce: str,
    out: Array | None,
) -> Array:
    """Invoke a spelling of scatter. The result keeps the dtype of `x`."""
    name = spelling.name
    dtype = intake.dtype_of(name, x)
    if isinstance(updates, np.generic) or not (
        hasattr(updates, "dtype") or hasattr(updates, "__array__")
    ):
        updates = as_values(name, "updates", updates, dtype)
        if updates.ndim and intake.is_on_device(x):  # a list is on no device of its own
            updates = intake.like(name, intake.as_array(name, x), updates)
    elif (given := intake.dtype_of(name, array := intake.as_array(name, updates))) != dtype:
        check_castable(name, given, dtype)
        if not dtype.isnative and intake.is_tensor(array):  # the result is a tensor too
            x = x.astype(dtype := dtype.newbyteorder("="))
        if out is None and autocast.device_under_autocast((x,)):
            x, updates = _, array = autocast.cast(name, "widest", (x, array))
            dtype, given = (intake.dtype_of(name, each) for each in (x, array))
        if not kernel_converts(given, dtype, reduce):
            updates = intake.astype(array, dtype)
    return invoke(spelling, options, (x, updates, *indices), out)


def reducing(
    name: str, access: Access, operands: Sequence[Shaped], reduce: str, include_self: bool = True
) -> Scattering:
    """The operation's parameters, once the updates are known to fit."""
    x, updates = operands[:2]
    check_choice(name, "reduce", reduce, ("set", *OPERATORS, "mean"))
    check_reducible(name, reduce, x.dtype)
    if broadcast(updates.shape, access.shape) != access.shape:
        raise ValueError(
            f"{name}: updates of shape {updates.shape} do not broadcast to the "
            f"selection's shape {access.shape}"
        )
    return Scattering(access, reduce, include_self or reduce == "set")


def check_reducible(name: str, reduce: str, dtype: DType) -> None:
    element = Element.find(dtype)
    if reduce == "set":
        return
    kinds = OPERATORS.get(reduce, OPERATORS["sum" if reduce == "mean" else "max"]).kinds
    if element is None or dtype.kind.replace("V", "f") not in kinds:  # bfloat16 is a "V"
        raise TypeError(f"{name}: {reduce} is not defined for {dtype}")
    if reduce in ("logsumexp", "softmax") and element.type.kind != "float":
        raise TypeError(f"{name}: {reduce} needs floating-point values, not {dtype}")


def check_castable(
    name: str, given: DType, wanted: DType, what: str = "updates", where: str = "x"
) -> None:
    source, target = Element.find(given), Element.find(wanted)
    if source and target:
        narrower = _GENERALITY[source.kind] <= _GENERALITY[target.kind]
        allowed = narrower and (given.kind != "c" or wanted.kind == "c")
    else:
        allowed = np.can_cast(given, wanted, "safe" if wanted.kind in "SU" else "same_kind")
    if not allowed:
        raise TypeError(f"{name}: {what} of {given} would lose their value in {where} of {wanted}")


def kernel_converts(given: DType, wanted: DType, reduce: str) -> bool:
    source, target = Element.find(given), Element.find(wanted)
    if source is None or target is None or (given.kind == "c") != (wanted.kind == "c"):
        return False
    if reduce == "mean" and target.type.kind != "float":
        return source.kind == "bool" or np.can_cast(given, wanted)  # its sum is wider than x
    rounds_twice = target.bytes < target.type.bytes < source.bytes
    return not (reduce == "set" and rounds_twice)


def _lower_scatter(
    name: str,
    operands: Sequence[Shaped],
    dims: IndexDims,
    reduce: str,
    include_self: bool,
    mode: str,
) -> Scattering:
    x, updates, indices = operands
    spanned = lowering.spanned_axes(name, x.shape, indices, dims)
    others = tuple(n for axis, n in enumerate(updates.shape) if axis not in dims.window_dims)
    if len(updates.shape) != len(others) + len(spanned) or others != indices.shape[:-1]:
        raise ValueError(
            f"{name}: updates has shape {updates.shape}, but must have window axes at "
            f"{dims.window_dims} and otherwise the shape {indices.shape[:-1]} of the index vectors"
        )
    sizes = [1] * len(x.shape)
    for axis, window_axis in zip(spanned, dims.window_dims, strict=True):
        sizes[axis] = updates.shape[window_axis]
    mode = as_mode(name, mode, ("raise", "clip", "drop"))
    access = lowering.windows(name, x.shape, indices, dims, tuple(sizes), mode)
    return reducing(name, access, operands, reduce, include_self)


def _lower_along_axis(
    name: str,
    operands: Sequence[Shaped],
    axis: int | None,
    reduce: str,
    include_self: bool,
    mode: str,
) -> Scattering:
    mode = as_mode(name, mode, SCATTER_MODES)
    access = lowering.slice_by_slice(name, operands[0].shape, operands[2], axis, mode)
    return reducing(name, access, operands, reduce, include_self)


_TAKE = Spelling("take", GATHER, _lower_take)
_TAKE_GROUPED = Spelling("take", GroupedGather(), _lower_take)
_TAKE_ALONG_AXIS = Spelling("take_along_axis", GATHER, _lower_along)
_GATHER = Spelling("gather", GATHER, _lower_gather)
_ROLL = Spelling("roll", GATHER, _lower_roll)
_SCATTER = Spelling("scatter", SCATTER, _lower_scatter)
_ALONG_AXIS = Spelling("scatter_along_axis", SCATTER, _lower_along_axis)
