"""Compressed arrays as other libraries have them: end to end, or in batches padded to equal length.

Those from outside are copied, checked and put in order before any kernel reads them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stook.core.arguments import as_shape, check_choice
from stook.core.operation import Array, NDArray, Shaped
from stook.core.placement import empty_like
from stook.indexing.api import take
from stook.sparse.convert.assembly import assemble
from stook.sparse.pattern import kinds
from stook.sparse.pattern.matrices import FORMATS, Format, Matrices, untraced, upright
from stook.sparse.pattern.pattern import Frame, Pattern


def as_integers(name: str, what: str, given: Any) -> NDArray:
    """A private copy on the host."""
    array = kinds.host_integers(name, what, given)
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _spot(what: str, position: Any) -> str:
    return f"{what}[{', '.join(str(int(each)) for each in position)}]"


def _check_offsets(name: str, what: str, offsets: NDArray, rows: int, room: int) -> None:
    """Along the last axis. They may end before the `room` that the entries have."""
    if offsets.shape[-1:] != (rows + 1,):
        raise ValueError(
            f"{name}: {what} has shape {offsets.shape}, but its last axis must have {rows + 1} "
            "offsets: one more than the compressed axis has places"
        )
    if (found := _first(offsets[..., :1] != 0)) is not None:
        raise ValueError(f"{name}: {_spot(what, found)} is {offsets[found]}, but must be 0")
    if (found := _first(offsets[..., 1:] < offsets[..., :-1])) is not None:
        after = (*found[:-1], found[-1] + 1)
        raise ValueError(
            f"{name}: offsets must not decrease, but {_spot(what, found)} is {offsets[found]} "
            f"and {_spot(what, after)} is {offsets[after]}"
        )
    if (found := _first(offsets[..., -1:] > np.int64(room))) is not None:
        last = (*found[:-1], rows)
        raise ValueError(
            f"{name}: {_spot(what, last)} is {offsets[last]}, but there are only {room} entries"
        )


def _first(is_wrong: NDArray) -> tuple[Any, ...] | None:
    return np.unravel_index(is_wrong.argmax(), is_wrong.shape) if is_wrong.any() else None


def _in_order(
    name: str,
    frame: Frame,
    offsets: NDArray,
    indices: NDArray,
    values: Array,
    describe: Callable[[int], str],
) -> tuple[Pattern, Array]:
    """From private arrays whose offsets are right. `describe` names an entry's index to a user."""
    pattern, layout = Pattern.of(frame, offsets, indices), frame.layout
    offsets, limits = pattern.offsets, np.array(layout.columns)
    if frame.starts is not None:
        limits = np.repeat(np.diff(frame.starts[1]), np.diff(offsets[frame.starts[0]]))
    if (found := _first((indices < 0) | (indices >= limits))) is not None:
        size = np.broadcast_to(limits, indices.shape)[found]
        raise ValueError(
            f"{name}: index {indices[found]} is out of range for an axis of {size} "
            f"{'blocks' if layout.block else 'elements'} ({describe(int(found[0]))})"
        )
    rises = np.ones(len(indices) + 1, bool)
    np.greater(indices[1:], indices[:-1], out=rises[1:-1])
    rises[offsets] = True
    if rises.all():
        return pattern, values
    return assemble(name, frame, (pattern.rows_of_entries(), pattern.indices), values)


def from_compressed(
    name: str, frame: Frame, offsets: Any, indices: Any, values: Array, what: str
) -> tuple[Pattern, Array]:
    """From a stack's arrays, end to end. `what` is the user's name for the offsets."""
    offsets, indices = as_integers(name, what, offsets), as_integers(name, "indices", indices)
    if offsets.ndim != 1 or indices.ndim != 1 or values.shape[:1] != indices.shape:
        raise ValueError(
            f"{name}: {what}, indices and values have shapes {offsets.shape}, {indices.shape} and "
            f"{values.shape}, but must be vectors, with a row of values for each index"
        )
    _check_offsets(name, what, offsets, frame.layout.all_rows, len(indices))
    count = int(offsets[-1])
    return _in_order(name, frame, offsets, indices[:count], values[:count], "indices[{}]".format)


@untraced
def unpadded(
    name: str, labels: tuple[str, str], arrays: tuple[Any, Any, Any], shape: Any, format: str
) -> Matrices:
    """Reads both styles. `labels` are the user's names for the first two `arrays`."""
    check_choice(name, "format", format, FORMATS)
    compressed, plain = (as_integers(name, *pair) for pair in zip(labels, arrays, strict=False))
    values, shape = kinds.as_data(name, arrays[2]), as_shape(name, shape)
    kinds.need_cpu(name, values)
    rank, block_rank = compressed.ndim - 1, 2 * (format[0] == "b")
    batch, block = shape[: max(rank, 0)], tuple(values.shape[rank + 1 :][:block_rank])
    expected = (*batch, *plain.shape[-1:], *block, *shape[rank + 2 :])
    is_whole = 0 <= rank <= len(shape) - 2 and plain.ndim == rank + 1 and len(block) == block_rank
    if not (
        is_whole
        and compressed.shape[:-1] == plain.shape[:-1] == batch
        and tuple(values.shape) == expected
    ):
        raise ValueError(
            f"{name}: {labels[0]}, {labels[1]} and values of shapes {compressed.shape}, "
            f"{plain.shape} and {tuple(values.shape)} are not a {format} array of shape {shape}"
        )
    chosen = Format.of(name, format, block or None)
    sizes, members, room = (shape[rank], shape[rank + 1]), math.prod(batch), plain.shape[-1]
    frame = Frame.of(name, members, sizes, chosen.block, chosen.by_columns)
    _check_offsets(name, labels[0], compressed, frame.layout.rows, room)
    compressed = compressed.reshape(members, frame.layout.rows + 1).astype(np.int64)
    offsets = np.concatenate([[0], np.cumsum(np.diff(compressed))])
    sources = np.flatnonzero(np.arange(room) < compressed[:, -1:])
    values = values.reshape((members * room, *values.shape[rank + 1 :]))
    values = take(upright(values, chosen), sources, 0)

    def describe(entry: int) -> str:
        return _spot(labels[1], np.unravel_index(sources[entry], plain.shape))

    parts = _in_order(name, frame, offsets, plain.reshape(-1)[sources], values, describe)
    return Matrices(*parts, batch, chosen.by_columns)


@untraced
def padded(name: str, a: Matrices, style: str) -> tuple[NDArray, NDArray, Array]:
    """New arrays. A packed stack's members are taken to be as large as the largest."""
    check_choice(name, "style", style, ("tail", "zeros"))
    kinds.need_cpu(name, a.values)
    a = _unpacked(name, a) if a.is_packed else a
    a = _with_equal_counts(name, a) if style == "zeros" else a
    pattern, (tops, _, firsts) = a.pattern, a.pattern.table
    counts, dtype = np.diff(firsts), pattern.offsets.dtype
    longest, rows = int(counts.max(initial=0)), pattern.layout.rows
    compressed = pattern.offsets[tops[:-1, None] + np.arange(rows + 1)] - firsts[:-1, None]
    sources = empty_like(name, firsts, Shaped((len(counts), longest), kinds.INT64))
    np.add(firsts[:-1, None], np.arange(longest), out=sources)
    sources[sources >= firsts[1:, None]] = pattern.count
    sources = sources.reshape(*a.batch, longest)
    plain, values = (
        take(each, sources, 0, mode="fill") for each in (pattern.indices, a.upright_values)
    )
    return compressed.astype(dtype).reshape(*a.batch, rows + 1), plain, values


def _unpacked(name: str, a: Matrices) -> Matrices:
    frame = Frame.of(name, a.layout.members, a.largest, a.format.block, a.by_columns)
    pattern, tops = a.pattern, a.pattern.table[0]
    rows = np.minimum(tops[:-1, None] + np.arange(frame.layout.rows), tops[1:, None])
    offsets = pattern.offsets[np.append(rows, tops[-1])]
    return a.on(Pattern(frame, offsets, pattern.indices), a.values)


def _with_equal_counts(name: str, a: Matrices) -> Matrices:
    """The t-th free place of a member is t, plus its entries that have at most t free before."""
    pattern, layout, firsts = a.pattern, a.pattern.layout, a.pattern.table[2]
    counts = np.diff(firsts)
    longest = int(counts.max(initial=0))
    if (counts == longest).all():
        return a
    # No place past `longest` is needed, so distances are capped, and cannot overflow.
    cap, rows = 2 * longest, pattern.rows_of_entries()
    members, own_rows = np.divmod(rows, layout.rows)
    columns = min(layout.columns, cap)
    rows_before = np.minimum(own_rows, cap // columns + 1)
    places = rows_before * columns + np.minimum(pattern.indices, np.int64(cap))
    free_before = np.minimum(places - (np.arange(pattern.count) - firsts[members]), longest)
    owners, turns = kinds.expanded(longest - counts)
    keys = members * (longest + 1) + free_before
    passed = np.searchsorted(keys, owners * (longest + 1) + turns, "right") - firsts[owners]
    new_rows, new_indices = np.divmod(turns + passed, columns)
    zeros = kinds.zeros(name, a.values, (len(owners), *a.values.shape[1:]))
    rows = np.concatenate([rows, owners * layout.rows + new_rows])
    indices = np.concatenate([pattern.indices, new_indices])
    return a.on(
        *assemble(name, pattern.frame, (rows, indices), kinds.joined(name, [a.values, zeros]))
    )
