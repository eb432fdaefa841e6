"""Many matrices as one stack, and a stack as one block-diagonal matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stook.core.operation import Array, NDArray
from stook.sparse.convert.assembly import reformatted
from stook.sparse.convert.compressed import as_integers
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import MAX_EXTENT
from stook.sparse.pattern.matrices import Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern, Sizes


@untraced
def stacked(name: str, parts: Sequence[Matrices], is_packed: bool) -> Matrices:
    """In the format of the first. A packed stack takes in all the members of each part."""
    if not parts:
        raise ValueError(f"{name}: there must be at least one matrix")
    first, shape, dense_shape = parts[0], parts[0].shape, parts[0].dense_shape
    for number, part in enumerate(parts):
        kinds.need_cpu(name, part.values)
        is_alike = part.shape == shape and not part.is_packed
        if part.dense_shape != dense_shape or not (is_packed or is_alike):
            hint = "" if is_packed else "; packed=True lets the matrices' shapes differ"
            raise ValueError(
                f"{name}: array {number} has shape {part.shape}, but the first has {shape}{hint}"
            )
    format = first.format
    parts = [part if part.format == format else reformatted(name, part, format) for part in parts]
    members = sum(part.pattern.layout.members for part in parts)
    sizes: Sizes = member_shapes(*parts) if is_packed else first.largest
    frame = Frame.of(name, members, sizes, format.block, format.by_columns)
    batch = (members,) if is_packed else (len(parts), *first.batch)
    offsets, indices, values = end_to_end(name, parts, frame)
    return Matrices(Pattern(frame, offsets, indices), values, batch, format.by_columns)


def end_to_end(
    name: str, parts: Sequence[Matrices], frame: Frame
) -> tuple[NDArray, NDArray, Array]:
    """The offsets, indices and values of all their rows, in the integers that `frame` needs."""
    patterns = [part.pattern for part in parts]
    dtype = frame.layout.index_dtype(sum(pattern.count for pattern in patterns))
    offsets = np.empty(sum(pattern.layout.all_rows for pattern in patterns) + 1, dtype)
    top, first = 0, 0
    for pattern in patterns:
        bottom = top + pattern.layout.all_rows
        np.add(pattern.offsets, first, offsets[top : bottom + 1], dtype=dtype)
        top, first = bottom, first + pattern.count
    indices = np.concatenate([pattern.indices for pattern in patterns], dtype=dtype)
    return offsets, indices, kinds.joined(name, [part.values for part in parts])


def member_shapes(*parts: Matrices) -> NDArray:
    """(members, 2)."""
    return np.concatenate(
        [np.full((a.pattern.layout.members, 2), a.sizes, np.int64) for a in parts]
    )


@untraced
def as_block_diagonal(name: str, a: Matrices) -> Matrices:
    kinds.need_cpu(name, a.values)
    pattern, (_, lefts, firsts) = a.pattern, a.pattern.table
    frame = Frame.of(name, 1, a.totals, a.format.block, a.by_columns)
    dtype = frame.layout.index_dtype(pattern.count)
    indices = pattern.indices + np.repeat(lefts[:-1].astype(dtype), np.diff(firsts))
    return Matrices(Pattern.of(frame, pattern.offsets, indices), a.values, (), a.by_columns)


@untraced
def cut_into_members(name: str, a: Matrices, sizes: Any) -> Matrices:
    """`sizes` has each member's rows and columns, or one number for both."""
    kinds.need_cpu(name, a.values)
    if a.batch:
        raise ValueError(f"{name}: m must be one matrix, but has shape {a.shape}")
    sizes = as_sizes(name, "sizes", sizes)
    frame = Frame.of(name, len(sizes), sizes, a.format.block, a.by_columns)
    if (totals := tuple(sizes.sum(0).tolist())) != a.largest:
        raise ValueError(f"{name}: sizes add up to {totals}, but m has shape {a.largest}")
    assert frame.starts is not None
    pattern, (tops, lefts) = a.pattern, frame.starts
    counts = np.diff(pattern.offsets[tops])
    indices = pattern.indices - np.repeat(lefts[:-1], counts)
    is_outside = (indices < 0) | (indices >= np.repeat(np.diff(lefts), counts))
    if is_outside.any():
        cell = int(is_outside.argmax()) * a.layout.height * a.layout.width
        _, row, column = (int(each[cell]) for each in a.coordinates())
        raise ValueError(f"{name}: the entry at ({row}, {column}) is outside the diagonal blocks")
    return Matrices(
        Pattern.of(frame, pattern.offsets, indices), a.values, (len(sizes),), a.by_columns
    )


def as_sizes(name: str, what: str, given: Any) -> NDArray:
    """(members, 2), as int64."""
    sizes = as_integers(name, what, given)
    sizes = np.stack([sizes, sizes], axis=1) if sizes.ndim == 1 else sizes
    if sizes.shape[1:] != (2,):
        raise ValueError(
            f"{name}: {what} has shape {sizes.shape}, but must be (members,) or (members, 2)"
        )
    if (wrong := np.flatnonzero(((sizes < 0) | (sizes > np.int64(MAX_EXTENT))).any(1))).size:
        raise ValueError(
            f"{name}: {what}[{wrong[0]}] is {sizes[wrong[0]].tolist()}, but must be 0 to 2**62"
        )
    return sizes.astype(np.int64)
