"""Choosing members of a stack. Their sizes are worked out on the host; their entries stay put."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core import intake
from stook.core.arguments import broadcast
from stook.core.operation import Array, DType, NDArray, Shape, Shaped, Site
from stook.runtime.program import Program
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern
from stook.sparse.pattern.structure import PatternOperation
from stook.sparse.select.runs import EXCERPT, Runs, plan_runs

NAME = "SparseArray[...]"
_ROWS, _COLUMNS, _ENTRIES = range(3)


class Room(NamedTuple):
    """The result's sizes."""

    rows: int
    entries: int
    dtype: DType  # of the offsets and indices


class Selection(PatternOperation[Room]):
    """The offsets and indices of some members, and their values or else their old positions.

    `runs` is (2, 3, members + 1): their rows of `Pattern.table`, first the new, then the old.
    """

    name = "sparse_selection"

    def results(self, how: Room, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        offsets = Shaped((how.rows + 1,), how.dtype)
        moved = operands[3].dtype if len(operands) > 3 else kinds.INT64
        return offsets, Shaped((how.entries,), offsets.dtype), Shaped((how.entries,), moved)

    def program(self, how: Room, site: Site) -> Program:
        (offsets, indices, runs, *values), size = site.operands, site.operands[2].shape[-1]
        new, old = ([runs.buffer.moved(8 * size * (3 * n + i)) for i in range(3)] for n in (0, 1))
        entries = (new[_ENTRIES], old[_ENTRIES])
        return [
            *plan_runs(
                Runs(size, new[_ROWS], old[_ROWS], entries), [offsets], site.results[:1], site
            ),
            *plan_runs(Runs(size, *entries), [indices, *values], site.results[1:], site),
        ]


_SELECTION = Selection()


def _runs(table: NDArray, ids: NDArray) -> NDArray:
    """One more run, from the old start, ends the new offsets."""
    runs = np.zeros((2, len(table), len(ids) + 1), np.int64)
    runs[1, :, :-1] = old = table.take(ids, axis=1)
    np.add.accumulate(table.take(ids + 1, axis=1) - old, axis=1, out=runs[0, :, 1:])
    return runs


def members_at(a: Matrices, ids: NDArray, batch: Shape) -> Matrices:
    """The members `ids`, which are in range, with the batch axes `batch`."""
    pattern, values, layout = a.pattern, a.values, a.pattern.layout
    runs = _runs(pattern.table, ids)
    rows, columns, count = runs[0, :, -1].tolist()
    if layout.is_packed and batch:
        frame = Frame.packed(runs[0, :_ENTRIES], layout.block)
    elif layout.is_packed:
        frame = Frame(Layout.uniform(1, rows, columns, layout.block))
    else:
        frame = Frame(Layout.uniform(len(ids), layout.rows, layout.columns, layout.block))
    room = Room(rows, count, frame.layout.index_dtype(count))
    operands = (*pattern.arrays[:2], runs, *kinds.carried(values))
    offsets, indices, moved = _SELECTION(NAME, room, *operands)
    chosen = Pattern(frame, offsets, indices)
    chosen.kept("table", lambda: runs[0])
    return Matrices(chosen, kinds.delivered(values, moved), batch, a.by_columns)


@untraced
def broadcast_to(a: Matrices, batch: Shape) -> Matrices:
    """`batch` is one that a's broadcasts to."""
    if math.prod(batch) == math.prod(a.batch):
        return Matrices(a.pattern, a.values, batch, a.by_columns)
    return members_at(a, spread_ids(a.batch, batch), batch)


def with_one_batch(name: str, a: Matrices, b: Matrices) -> tuple[Matrices, Matrices]:
    """Packed stacks pair member with member; other batches broadcast."""
    if (a.batch, a.is_packed) == (b.batch, b.is_packed):
        return a, b
    batch = None if a.is_packed or b.is_packed else broadcast(a.batch, b.batch)
    if batch is None:
        raise ValueError(f"{name}: the batches of shapes {a.shape} and {b.shape} do not match")
    return broadcast_to(a, batch), broadcast_to(b, batch)


def check_same_sizes(
    name: str, a: Matrices, b: Matrices, error: type[Exception] = ValueError
) -> None:
    """Of two stacks with one batch."""
    if not a.is_packed:
        if a.largest != b.largest:
            raise error(f"{name}: matrices of shapes {a.largest} and {b.largest} differ")
    elif (unfit := np.flatnonzero(np.not_equal(a.sizes, b.sizes).any(1))).size:
        one, other = (tuple(np.asarray(each.sizes)[unfit[0]].tolist()) for each in (a, b))
        raise error(f"{name}: in member {unfit[0]}, the shapes {one} and {other} differ")


def spread_ids(own: Shape, batch: Shape) -> NDArray:
    """For each member of `batch`, the one of `own` that broadcasts to it."""
    return np.broadcast_to(np.arange(math.prod(own)).reshape(own), batch).reshape(-1)


@untraced
def packed_rows(a: Matrices, key: Any) -> Array:
    if not a.batch:
        raise IndexError("packed_rows: one matrix has no batch axes")
    ids = member_ids("packed_rows", a, as_parts("packed_rows", key)).reshape(-1)
    runs = _runs(a.pattern.table[int(a.by_columns), None], ids)[:, 0]
    if a.pattern.layout.block:
        runs *= a.layout.height
    placed = a.pattern.placed(runs)
    count = int(runs[0, -1])
    return kinds.as_kind_of(a.values, EXCERPT("packed_rows", (count, True), placed))


def member_ids(name: str, a: Matrices, parts: Sequence[Any]) -> NDArray:
    """NumPy's meaning of a key's parts, on the batch axes."""
    members = a.pattern.kept("members", lambda: np.arange(a.pattern.layout.members))
    try:
        ids = np.asarray(members.reshape(a.batch)[tuple(parts)])
    except (IndexError, TypeError, OverflowError) as error:
        raise IndexError(f"{name}: the batch axes have shape {a.batch}: {error}") from None
    if a.is_packed and ids.ndim > 1:
        raise IndexError(f"{name}: a packed stack has one batch axis, but this gives {ids.shape}")
    return ids


def as_parts(name: str, key: Any) -> list[Any]:
    """Integers, slices, None, the ellipsis, and arrays on the host."""
    return [_as_key(name, part) for part in (key if type(key) is tuple else (key,))]


def _as_key(name: str, part: Any) -> Any:
    if type(part) in (int, slice) or part is None or part is Ellipsis:
        return part
    if type(part) is np.ndarray and part.dtype.kind in "bi":
        return part
    array = kinds.on_host(name, intake.as_indices(name, part))
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:  # NumPy would wrap it
        raise IndexError(f"{name}: index {array.max()} is out of range")
    return array
