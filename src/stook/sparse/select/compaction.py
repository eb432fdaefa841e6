"""Dropping the columns that no entry uses.

The used ones are marked in a bitmap, in which a count of bits gives each its new number. Where the
bitmap would cost more than sorting the entries, they are sorted, so the width bounds no cost.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stook.core import intake
from stook.core.operation import Array, DType, NDArray, Shaped, Site, View
from stook.ir import I64, U64, Address, Builder, Operand, Pointer, Step, Value, smaller
from stook.primitives.loops import at_most, ceil_div
from stook.primitives.rank_sort import OVERREAD
from stook.primitives.sort import Cargo, Keys
from stook.sparse.convert.assembly import reformatted
from stook.sparse.convert.interchange import moved
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import CSR, Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern
from stook.sparse.pattern.structure import PatternOperation, Span, Structure, cargo_of, plan_span
from stook.sparse.select.filter import plan_row_sort
from stook.sparse.select.keys import as_rows

_NAME = "compact"
BITMAP_SHARE = 1024  # columns for each entry, up to which the bitmap is cheaper than a sort
_ENTRY_WORK = 128
_FIRST, _OTHERS = 0, 2


class _Bitmaps(NamedTuple):
    """The first columns, and the others. For every 64, each set has their bits, then their rank."""

    address: Address
    places: Address  # in `first`, of each of that set

    def pair(self, which: Operand, column: Value) -> Pointer:
        pair: Pointer = self.address.of(U64).at((column >> 6) * 4 + which)
        return pair

    def add(self, which: int, column: Value) -> None:
        self.pair(which, column)[0] = self.pair(which, column)[0] | _bit(column)

    def has(self, which: int, column: Value) -> Value:
        return (self.pair(which, column)[0] & _bit(column)) != 0

    def rank(self, k: Builder, which: Operand, column: Value) -> Value:
        pair = self.pair(which, column)
        return (pair[1] + k.popcount(pair[0] & (_bit(column) - 1))).to(I64)


def _bit(column: Value) -> Value:
    return column.k.constant(1, U64) << (column & 63).to(U64)


class Compaction(PatternOperation[Layout]):
    """From the columns that come first, the pattern's arrays and perhaps values.

    It gives the new indices, the values or else old positions, and the number of columns followed
    by them.
    """

    name = "sparse_compaction"
    measures = True

    def results(self, layout: Layout, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        first, _, indices = operands[:3]
        used = smaller(first.shape[0] + indices.shape[0], layout.columns)
        return indices, operands[-1], Shaped((1 + used,), kinds.INT64)

    def program(self, layout: Layout, site: Site) -> list[Step]:
        (first, *arrays), (indices, items, columns) = site.operands, site.results
        s, target = Structure.of(layout, arrays), site.target

        def spare(size: int, dtype: DType) -> View:
            return site.scratch.array((size + OVERREAD,), dtype)

        words = ceil_div(layout.columns, 64)
        table, places = spare(4 * words, kinds.INT64), spare(first.size, indices.dtype)
        bitmaps, keys = _Bitmaps(table.buffer, places.buffer), Keys.of(first, layout.columns)
        sorts = first.size > 0  # the other columns keep their order
        numbers, cargo = (spare(s.count, out.dtype) if sorts else out for out in (indices, items))
        outs = (numbers.buffer, cargo_of(arrays[2:], cargo))
        plan = partial(plan_span, work=s.count * _ENTRY_WORK, target=target)
        steps = [
            Step.of(mark_columns, s, keys, bitmaps, columns.buffer, groups=1, work=table.nbytes),
            *plan(renumber_entries, s, bitmaps, *outs, count=s.count),
            *plan(list_columns, bitmaps, columns.buffer, count=words),
        ]
        if not sorts:
            return steps
        unsorted = s._replace(indices=numbers.buffer)
        return steps + plan_row_sort(unsorted, indices, cargo_of([cargo], items), target)

    def failure(self, name: str, layout: Layout, operands: Sequence[NDArray]) -> Exception:
        return _repeated(operands[0])


def _repeated(first: NDArray) -> ValueError:
    first = np.sort(first)
    return ValueError(f"{_NAME}: first has column {first[1:][first[1:] == first[:-1]][0]} twice")


def mark_columns(k: Builder, s: Structure, first: Keys, bitmaps: _Bitmaps, out: Address) -> None:
    """One task fills the bitmaps, and writes the number of columns and the first ones."""
    columns, leading, used = out.of(I64).at(1), k.var(0), k.var(first.count)
    for left in k.range(0, s.columns, 64):
        bitmaps.pair(_FIRST, left).store(k.constant(0, U64.vector(4)))
    for entry in k.range(0, s.count):
        bitmaps.add(_OTHERS, at_most(k, s.index_of(entry), s.columns - 1))
    for place in k.range(0, first.count):
        column = first.checked(k, place)
        k.fail_if(bitmaps.has(_FIRST, column))
        bitmaps.add(_FIRST, column)
        columns[place] = column
    for left in k.range(0, s.columns, 64):
        own, other = bitmaps.pair(_FIRST, left), bitmaps.pair(_OTHERS, left)
        bits = other[0] & ~own[0]
        own[1], other[0], other[1] = leading.to(U64), bits, used.to(U64)
        leading += k.popcount(own[0]).to(I64)
        used += k.popcount(bits).to(I64)
    for place in k.range(0, first.count):
        bitmaps.places.of(s.type)[bitmaps.rank(k, _FIRST, columns[place])] = place.to(s.type)
    out.of(I64)[0] = used


def renumber_entries(
    k: Builder, span: Span, s: Structure, bitmaps: _Bitmaps, numbers: Address, cargo: Cargo
) -> None:
    for entry in span.positions(k):
        column = at_most(k, s.index_of(entry), s.columns - 1)
        is_first = bitmaps.has(_FIRST, column)
        rank = bitmaps.rank(k, k.select(is_first, _FIRST, _OTHERS), column)
        place = bitmaps.places.of(s.type)[k.select(is_first, rank, 0)]
        numbers.of(s.type)[entry] = k.select(is_first, place, rank.to(s.type))
        cargo.out.of(cargo.type)[entry] = cargo.item(k, entry)


def list_columns(k: Builder, span: Span, bitmaps: _Bitmaps, out: Address) -> None:
    """Those after the first ones, a word of the bitmap at a time."""
    for word in span.positions(k):
        pair = bitmaps.pair(_OTHERS, word * 64)
        bits, first = k.var(pair[0]), 1 + pair[1].to(I64)
        for place in k.range(first, first + k.popcount(pair[0]).to(I64)):
            out.of(I64)[place] = word * 64 + k.popcount(~bits & (bits - 1)).to(I64)
            bits.set(bits & (bits - 1))


_COMPACTION = Compaction()


@untraced
def compacted(a: Matrices, first: Any) -> tuple[Matrices, Array]:
    """In CSR. An array on a device goes through the host."""
    if a.batch:
        raise ValueError(f"{_NAME}: b must be one matrix, but has shape {a.shape}")
    if intake.is_on_device(a.values):
        c, columns = compacted(moved(a, "cpu"), first)
        return moved(c, str(a.values.device)), intake.like(_NAME, a.values, columns)
    a = reformatted(_NAME, a, CSR)
    pattern, layout = a.pattern, a.pattern.layout
    leading = as_rows(_NAME, "first", [] if first is None else first, layout.columns, 1)
    if layout.columns <= BITMAP_SHARE * (len(leading) + pattern.count):
        c, columns = _compact(a, leading)
    else:
        used, numbers = np.unique(np.concatenate([leading, pattern.indices]), return_inverse=True)
        if np.bincount(numbers[: len(leading)]).max(initial=0) > 1:
            raise _repeated(leading)
        pattern = _with_columns(pattern, numbers[len(leading) :], len(used))
        c, columns = _compact(a.on(pattern, a.values), numbers[: len(leading)])
        columns = used[columns]
    return c, kinds.as_kind_of(a.values, columns)


def _compact(a: Matrices, first: NDArray) -> tuple[Matrices, NDArray]:
    operands = (first, *a.pattern.arrays, *kinds.carried(a.values))
    indices, items, columns = _COMPACTION(_NAME, a.pattern.layout, *operands)
    used = int(columns[0])
    narrow = _with_columns(a.pattern, indices, used)
    return a.on(narrow, kinds.delivered(a.values, items)), columns[1 : used + 1]


def _with_columns(pattern: Pattern, indices: NDArray, columns: int) -> Pattern:
    return Pattern.of(
        Frame(Layout.uniform(1, pattern.layout.rows, columns)), pattern.offsets, indices
    )
