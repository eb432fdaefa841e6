"""Compressing a pattern by its columns instead: a stable sort of its entries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stook.core.operation import Array, Shaped, Site
from stook.ir import Address, Builder, Size, Step, Type, Value
from stook.primitives.elements import index_dtype
from stook.primitives.loops import at_most
from stook.primitives.radix_sort import plan_radix_sort
from stook.primitives.sort import Cargo, plan_counting_sort
from stook.runtime.cpu.threads import get_num_threads
from stook.runtime.program import Program
from stook.segments.runs import Sorted, plan_key_offsets
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.structure import (
    PatternOperation,
    Span,
    Structure,
    index_type,
    made_dense,
    plan_span,
)

_AHEAD = 24
_ENTRY_WORK = 48


class _ByColumn(NamedTuple):
    """A pattern's entries to sort: each one's key is its column, and its item is its row."""

    s: Structure

    @property
    def count(self) -> Size:
        return self.s.count

    @property
    def limit(self) -> Size:
        return self.s.all_columns

    def keys(self, k: Builder, first: Value, last: Value) -> Iterator[Value]:
        s = self.s
        with k.when(first < last):
            for member in s.members_over(k, s.row_of(k, first), s.row_of(k, last - 1) + 1):
                begin, end = s.offset(k, member.first), s.offset(k, member.last)
                for entry in k.range(k.max(begin, first), k.min(end, last)):
                    yield s.column(k, member, entry)

    def entries(self, k: Builder, first: Value, last: Value) -> Iterator[tuple[Value, ...]]:
        for start, size, rows, columns, tops in self.s.batches(k, first, last):
            for n in k.range(0, size):
                yield start + n, columns[n], rows[n] - tops[n], columns[n + _AHEAD]


class Transposition(PatternOperation[Layout]):
    """One array: the transposed pattern's offsets, its indices, and each entry's old position.

    On the CPU, values of one word each may follow the pattern's arrays. They are then moved to a
    second result, and there are no positions.
    """

    name = "sparse_turn"

    def results(self, layout: Layout, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        count, values = operands[1].shape[0], operands[layout.arrays :]
        dtype = index_dtype(count, layout.rows, layout.all_columns)
        return Shaped((layout.all_columns + 1 + (2 - len(values)) * count,), dtype), *values

    def program(self, layout: Layout, site: Site) -> Program:
        s, type, steps = Structure.of(layout, site.operands), index_type(site.result), list[Step]()
        offsets = site.result.buffer
        indices = offsets.moved((s.all_columns + 1) * type.bytes)
        cargo = Cargo(None, indices.moved(s.count * type.bytes), type)
        if site.target.is_gpu:
            return _plan_on_device(s, offsets, indices, cargo.out, site)
        for moved in site.results[1:]:
            values = made_dense(site.operands[-1], moved.dtype, site, steps)
            cargo = Cargo(values.buffer, moved.buffer, Type.raw(moved.dtype.itemsize))
        place = (indices, offsets, type, site.scratch)
        return steps + plan_counting_sort(_ByColumn(s), *place, get_num_threads(), cargo)


TRANSPOSITION = Transposition()


def transposition(layout: Layout, arrays: Sequence[Array]) -> Array:
    return TRANSPOSITION("transposing a sparse array", layout, *arrays)


def parts_of(layout: Layout, count: int, found: Array) -> tuple[Array, Array, Array]:
    """The offsets, indices and old positions in what `transposition` gave for `layout`."""
    start = layout.all_columns + 1
    return found[:start], found[start : start + count], found[start + count :]


def _plan_on_device(
    s: Structure, offsets: Address, indices: Address, order: Address, site: Site
) -> list[Step]:
    keys, rows = (site.scratch.array((s.count,), site.result.dtype).buffer for _ in range(2))
    type, target = index_type(site.result), site.target
    sizes = {"count": s.count, "work": s.count * _ENTRY_WORK}
    return [
        *plan_span(list_columns, s, keys, rows, type, **sizes, target=target),
        *plan_radix_sort(keys, order, s.count, s.all_columns, type, site.scratch, target),
        plan_key_offsets(Sorted(keys, order, s.count, type), offsets, s.all_columns, target),
        *plan_span(reorder_rows, rows, order, indices, type, **sizes, target=target),
    ]


def list_columns(
    k: Builder, span: Span, s: Structure, keys: Address, rows: Address, type: Type
) -> None:
    for member, row, first, last in s.runs(k, *span.bounds(k)):
        for entry in k.range(first, last):
            keys.of(type)[entry] = s.column(k, member, entry).to(type)
            rows.of(type)[entry] = (row - member.top).to(type)


def reorder_rows(
    k: Builder, span: Span, rows: Address, order: Address, out: Address, type: Type
) -> None:
    for place in span.positions(k):
        out.of(type)[place] = rows.of(type)[at_most(k, order.of(type)[place], span.count - 1)]
