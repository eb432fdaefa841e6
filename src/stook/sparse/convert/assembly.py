"""Patterns from coordinates in any order, and with that, one format from another.

A counting sort puts the entries in their rows. Then each row is sorted, and its repeats are summed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stook.core import intake
from stook.core.arguments import as_shape
from stook.core.operation import Array, NDArray, Shape, Shaped, Site
from stook.core.public import profiled_as
from stook.indexing.api import take
from stook.indexing.at import update_at
from stook.indexing.segments import segment_reduce
from stook.ir import I64, U8, Address, Builder, Size, Step, Value
from stook.primitives.copies import copy_bytes
from stook.primitives.elements import Element
from stook.primitives.rank_sort import OVERREAD, Run, sort_run
from stook.primitives.reductions import wide
from stook.primitives.scan import plan_scan
from stook.primitives.sort import Cargo, Keys, plan_counting_sort, streamed
from stook.runtime.cpu.threads import get_num_threads
from stook.runtime.program import Program
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Format, Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern, check_blocks
from stook.sparse.pattern.structure import PatternOperation, Span, Structure, index_type, made_dense
from stook.sparse.pattern.transpose import TRANSPOSITION, parts_of, transposition

_SUMMED_DTYPES = "fdFDiIlLqQ"  # the kernel adds these as it goes; others are summed afterwards
_WORD_BYTES = (1, 2, 4, 8, 16)
_ENTRY_WORK = 128


class Listing(NamedTuple):
    layout: Layout
    limits: Shape  # of the coordinates, of which the last is the index and the rest count rows
    axes: Shape  # what a user calls each

    @staticmethod
    def of(layout: Layout) -> Listing:
        return Listing(layout, (layout.all_rows, layout.columns), (0, 1))


class _Listed(NamedTuple):
    """Entries to sort, by their coordinates. Those before the last count the rows, row-major."""

    axes: tuple[Keys, ...]
    limit: Size

    @property
    def count(self) -> Size:
        return self.axes[0].count

    def keys(self, k: Builder, first: Value, last: Value) -> Iterator[Value]:
        return (self._row(k, position) for position in streamed(k, first, last, *self.axes[:-1]))

    def entries(self, k: Builder, first: Value, last: Value) -> Iterator[tuple[Value, ...]]:
        for position in streamed(k, first, last, *self.axes):
            yield position, self._row(k, position), self.axes[-1].checked(k, position)

    def _row(self, k: Builder, position: Value) -> Value:
        row = self.axes[0].checked(k, position)
        for axis in self.axes[1:-1]:
            row = row * axis.limit + axis.checked(k, position)
        return row


class Assembly(PatternOperation[Listing]):
    """Offsets, with indices and sums that have room for every entry. The values are optional."""

    name = "sparse_assembly"
    measures = True

    def results(self, how: Listing, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        dtype = how.layout.index_dtype(operands[0].shape[0])
        offsets = Shaped((how.layout.all_rows + 1,), dtype)
        return offsets, Shaped(operands[0].shape, dtype), *operands[len(how.limits) :]

    def program(self, how: Listing, site: Site) -> Program:
        (offsets, indices, *sums), scratch, steps = site.results, site.scratch, list[Step]()
        listed = _Listed(tuple(map(Keys.of, site.operands, how.limits)), how.layout.all_rows)
        rows = scratch.array(offsets.shape, offsets.dtype).buffer
        unordered = scratch.array((indices.size + OVERREAD,), indices.dtype).buffer
        s = Structure(rows, unordered, index_type(indices), None, indices.size, *how.layout[:5])
        cargo = None
        if sums:
            values = made_dense(site.operands[-1], sums[0].dtype, site, steps)
            type = Element.of(values.dtype).type.vector(2 if values.dtype.kind == "c" else 1)
            cargo = Cargo(values.buffer, scratch.array(values.shape, values.dtype).buffer, type)
        steps += plan_counting_sort(
            listed, unordered, rows, s.type, scratch, get_num_threads(), cargo
        )
        moved = cargo and Cargo(cargo.out, sums[0].buffer, cargo.type)
        return steps + _plan_ordering(_Ordering(s, moved, offsets.buffer, indices.buffer), site)

    def failure(self, name: str, how: Listing, operands: Sequence[NDArray]) -> Exception:
        for axis, limit, given in zip(how.axes, how.limits, operands, strict=False):
            if (outside := np.flatnonzero((given < 0) | (given >= limit))).size:
                return ValueError(
                    f"{name}: index {given[outside[0]]} is out of range for axis {axis} "
                    f"of size {limit} (coords[{axis}, {outside[0]}])"
                )
        return super().failure(name, how, operands)


_ASSEMBLY = Assembly()


class _Ordering(NamedTuple):
    s: Structure  # in rows, but in no order within them. It is working memory, as the values are
    values: Cargo | None
    offsets: Address
    indices: Address

    def runs(self) -> tuple[Run, Run]:
        """The working memory, and the result."""
        own, out = self.s.indices.of(self.s.type), self.indices.of(self.s.type)
        if self.values is None:
            return Run(own), Run(out)
        source, target, type = self.values
        return Run(own, source and source.of(type)), Run(out, target.of(type))


def _plan_ordering(ordering: _Ordering, site: Site) -> list[Step]:
    s, count = ordering.s, ordering.s.count + ordering.s.all_rows
    span = Span.of(count + 1, work := count * _ENTRY_WORK)
    return [
        Step.of(order_rows, span, ordering, groups=span.tasks, work=work),
        *plan_scan(ordering.offsets, s.all_rows, s.type, site.scratch, site.target),
        Step.of(close_gaps, span, ordering, groups=span.tasks, work=work // 8),
    ]


def order_rows(k: Builder, span: Span, ordering: _Ordering) -> None:
    """Counts what each row keeps, and leaves that at the start of the task's working memory."""
    s, (top, bottom), (own, spare) = ordering.s, span.rows(k, ordering.s), ordering.runs()
    first, type = s.offset(k, top), own.items.element if own.items else U8
    cursor, begin = k.var(first), k.var(first)
    for row in k.range(top, bottom):
        end, before = k.max(s.offset(k, row + 1), begin), cursor.get()
        sort_run(k, own.at(begin), spare.at(begin), end - begin, may_repeat=True)
        previous, total = k.var(k.constant(-1, s.type)), k.var(k.constant(0, wide(type)))
        for position in k.range(begin, end):
            key = spare.keys[position]
            is_new = (key != previous) | (position == begin)
            cursor += is_new.to(I64)
            own.keys[cursor - 1] = key
            previous.set(key)
            if own.items is not None and spare.items is not None:
                item = spare.items[position].to(total.type.scalar)
                total.set(k.select(is_new, item, total + item))
                own.items[cursor - 1] = total.to(type.scalar)
        ordering.offsets.of(s.type)[row] = (cursor - before).to(s.type)
        begin.set(end)


def close_gaps(k: Builder, span: Span, ordering: _Ordering) -> None:
    s, (top, bottom), (own, out) = ordering.s, span.rows(k, ordering.s), ordering.runs()
    first, last = (ordering.offsets.of(s.type)[row].to(I64) for row in (top, bottom))
    for target, source in zip(out.at(first), own.at(s.offset(k, top)), strict=True):
        if target is not None and source is not None:
            copy_bytes(k, target, source, (last - first) * target.element.bytes)


def assemble(
    name: str,
    frame: Frame,
    coordinates: Sequence[NDArray],
    values: Array,
    how: Listing | None = None,
) -> tuple[Pattern, Array]:
    """By default, from the stack's rows and a member's indices, in blocks. Repeats are summed."""
    how = how or Listing.of(frame.layout)
    if _is_plain_vector(values) and kinds.dtype_of(values).char in _SUMMED_DTYPES:
        pattern, (sums,) = _run(name, frame, how, *coordinates, kinds.plain(name, values))
        return pattern, kinds.as_kind_of(values, sums)
    pattern, _ = _run(name, frame, how, *coordinates)
    rows = coordinates[0].astype(np.int64, copy=False)
    for axis, limit in zip(coordinates[1:-1], how.limits[1:], strict=False):
        rows = rows * limit + axis.astype(np.int64)
    places = pattern.find(rows, coordinates[-1])
    if pattern.count == len(places):  # nothing to add, so any dtype will do
        order = np.empty_like(places)
        order[places] = np.arange(len(places))
        return pattern, take(values, order, 0)
    if Element.find(kinds.dtype_of(values)) is None:
        raise TypeError(f"{name}: some entries repeat, and {values.dtype} cannot be summed")
    return pattern, segment_reduce(values, places, pattern.count, dtype=kinds.dtype_of(values))


def _is_plain_vector(values: Array) -> bool:
    if type(values) is np.ndarray or values.ndim != 1:
        return bool(values.ndim == 1)
    return not (intake.needs_rules(values) or intake.is_on_device(values))


def _run(
    name: str, frame: Frame, how: Listing, *operands: NDArray
) -> tuple[Pattern, list[NDArray]]:
    offsets, *entries = _ASSEMBLY(name, how, *operands)
    indices, *sums = (kinds.trimmed(each, int(offsets[-1])) for each in entries)
    return Pattern.of(frame, offsets, indices), sums


@untraced
@profiled_as("from_coo")
def from_coordinates(name: str, coords: Any, values: Any, shape: Any, format: Format) -> Matrices:
    values, shape = kinds.as_data(name, values), as_shape(name, shape)
    rank = len(shape) - (values.ndim - 1)
    if values.ndim == 0 or rank < 2 or tuple(values.shape[1:]) != shape[rank:]:
        raise ValueError(
            f"{name}: values of shape {tuple(values.shape)} must have a row for each entry, "
            f"shaped as the axes of {shape} that follow two or more sparse ones"
        )
    kinds.need_cpu(name, values)
    axes = _as_coordinates(name, coords, rank, values.shape[0])
    batch, sizes = shape[: rank - 2], (shape[rank - 2], shape[rank - 1])
    check_blocks(name, sizes, format.block)
    frame = Frame.of(name, math.prod(batch), sizes, (), format.by_columns)
    order = (*range(rank - 2), rank - 2 + format.by_columns, rank - 1 - format.by_columns)
    how = Listing(frame.layout, tuple(shape[axis] for axis in order), order)
    parts = assemble(name, frame, [axes[axis] for axis in order], values, how)
    a = Matrices(*parts, batch, format.by_columns)
    return reformatted(name, a, format) if format.block else a


def _as_coordinates(name: str, coords: Any, rank: int, count: int) -> list[NDArray]:
    as_host = partial(kinds.host_integers, name, "coords")
    rows = list(map(as_host, coords)) if isinstance(coords, tuple | list) else as_host(coords)
    shapes = [row.shape for row in rows] if isinstance(rows, list) or rows.ndim else []
    if shapes != [(count,)] * rank:
        given = shapes[:4] if isinstance(rows, list) else rows.shape
        raise ValueError(
            f"{name}: coords has shape {given}, but must be ({rank}, {count}): "
            "a row for each sparse axis, and a column for each of the values"
        )
    return list(rows)


def from_cells(
    name: str, model: Matrices, format: Format, coordinates: Sequence[NDArray], cells: Array
) -> Matrices:
    """Matrices of `model`'s shape, from cells that differ in member, row or column."""
    frame = Frame.of(name, model.layout.members, model.sizes, format.block, format.by_columns)
    members, rows, columns = coordinates
    if format.by_columns:
        rows, columns = columns, rows
    if not format.block:
        parts = assemble(name, frame, (frame.first(0, members) + rows, columns), cells)
        return Matrices(*parts, model.batch, format.by_columns)
    layout = frame.layout
    (rows, down), (columns, across) = divmod(rows, layout.height), divmod(columns, layout.width)
    places = (frame.first(0, members) + rows, columns)
    pattern, _ = _run(name, frame, Listing.of(layout), *places)
    blank = kinds.zeros(name, cells, (pattern.count, *layout.block, *cells.shape[1:]))
    values = update_at(blank, (pattern.find(*places), down, across), cells, "set", "raise", None)
    return Matrices(pattern, values, model.batch, format.by_columns)


@untraced
def reformatted(name: str, a: Matrices, format: Format) -> Matrices:
    """The same stored elements; in larger blocks, with zeros beside them."""
    if format.block != a.format.block:
        return from_cells(name, a, format, a.coordinates(), a.cells)
    return a if format.by_columns == a.by_columns else _transposed(name, a)


def _transposed(name: str, a: Matrices) -> Matrices:
    pattern, values, layout = a.pattern, a.values, a.pattern.layout
    if _is_plain_vector(values) and kinds.dtype_of(values).itemsize in _WORD_BYTES:
        turned, moved = TRANSPOSITION(name, layout, *pattern.arrays, kinds.plain(name, values))
        offsets, indices, _ = parts_of(layout, pattern.count, turned)
        values = kinds.as_kind_of(values, moved)
    else:
        *views, order = parts_of(layout, pattern.count, transposition(layout, pattern.arrays))
        offsets, indices = (view.copy() for view in views)  # or they would keep the order alive
        values = take(kinds.swapped(values, 1, 2) if layout.block else values, order, 0)
    by_columns = Pattern.of(pattern.frame.transposed, offsets, indices)
    return Matrices(by_columns, values, a.batch, not a.by_columns)
