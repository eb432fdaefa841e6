"""The table driver on the CPU: totals stay in memory, and entries come in any order.

It needs no grouping, which for narrow rows costs several times the whole sum. A *cell* is the run
of totals that one entry updates. The table is the result itself where that is possible, and
otherwise scratch memory in a wider type, which `finish_tables` hands to the sink.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple, Protocol

from stook.core.operation import CACHE_LINE
from stook.ir import F32, F64, I32, I64, U8, Address, Builder, Operand, Pointer, Size, Type, Value
from stook.ir.kernel import Fixed
from stook.primitives.chains import CARRIED_CHAIN, carry, with_carry
from stook.primitives.elements import Element
from stook.primitives.hashes import Numbering
from stook.primitives.reductions import Reduction
from stook.segments.contract import Groups
from stook.segments.sinks import Output
from stook.segments.sources import Updates


class Entry(NamedTuple):
    offset: Value  # of its cell, from the table's address
    row: Pointer
    number: Value


class Entries(Protocol):
    """Whoever gives them sees to it that no two tasks touch one total, so there are no atomics."""

    @property
    def width(self) -> Size:
        """The elements in a cell: `Fixed` where they are few, or one vector."""

    @property
    def lanes(self) -> Fixed: ...

    def columns(self, k: Builder) -> tuple[Operand, Operand] | None:
        """Those of every cell that fall to this task, unless it takes whole cells."""

    def each(self, k: Builder) -> Iterator[tuple[Entry, Entry | None]]:
        """This task's, in their given order, each with a later one to prefetch."""


class Counts(NamedTuple):
    """Updates for each cell of each table. In uint8, only whether there was any."""

    address: Address
    type: Type
    cells: Size
    shift: Size  # a cell has odd << shift bytes
    odd: Size
    carries: Address | None = None  # the tables again, in float64: each cell's finished chains

    def cell_at(self, offset: Value) -> Value:
        """An exact division is a product with the inverse modulo 2**64, which LLVM hoists."""
        inverse = self.odd  # right to three bits, which each of Newton's steps doubles
        for _ in range(5):
            inverse = inverse * (2 - self.odd * inverse)
        cell: Value = (offset >> self.shift) * inverse
        return cell

    def add(self, k: Builder, table: Table, cell: Value) -> Value:
        tally = self.address.of(self.type).at(k.select(table.spacing == 0, 0, k.group * self.cells))
        tally[cell] = count = k.constant(1, U8) if self.type == U8 else tally[cell] + 1
        return count


class Table(NamedTuple):
    address: Address  # of a cell in the first table
    element: Element
    reduction: Reduction
    first: Size  # that cell's offset in its table
    spacing: Size  # from one task's table to the next; 0 if they share one
    counts: Counts | None

    def term(
        self, k: Builder, updates: Updates, entry: Entry, column: Operand, lanes: int
    ) -> Value:
        place = (entry.offset + self.first) // self.element.bytes + column
        return updates.term(k, self.reduction, entry.row, entry.number, column, place, lanes)


def accumulate(k: Builder, entries: Entries, table: Table, updates: Updates) -> None:
    own, size, lanes = table.address + k.group * table.spacing, table.element.bytes, entries.lanes

    def combined(entry: Entry, column: Operand, lanes: int = lanes) -> Value:
        term = table.term(k, updates, entry, column, lanes)
        total = table.element.load(own + entry.offset + column * size, lanes)
        return table.reduction.combine(k, total, term)

    def prefetch(upcoming: Entry | None, column: Operand) -> None:
        if upcoming is not None:
            (own + upcoming.offset + column * size).prefetch()
            if updates.stride is None and lanes * size >= CACHE_LINE // 4:
                (upcoming.row + column * updates.element.bytes).prefetch()

    piece = entries.columns(k)
    left, right = piece or (0, entries.width)
    for entry, upcoming in entries.each(k):
        totals = own + entry.offset
        if isinstance(entries.width, Fixed):
            for start, part in _disjoint_vectors(entries.width, lanes):
                table.element.store(totals + start * size, combined(entry, start, part))
        else:
            # The last vector may overlap the one before it, so it is read before that is written.
            ending = combined(entry, right - lanes)
            for column in k.range(left, right - lanes, lanes):
                prefetch(upcoming, column)
                table.element.store(totals + column * size, combined(entry, column))
            table.element.store(totals + (right - lanes) * size, ending)
        prefetch(upcoming, right - 1)
        if table.counts is not None:
            with nullcontext() if piece is None else k.when(k.group == 0):
                count = table.counts.add(k, table, table.counts.cell_at(entry.offset + table.first))
            if table.counts.carries is not None:
                with k.when((count & (CARRIED_CHAIN - 1)) == 0, likely=False):
                    _carry(k, entries, table, k.group * table.spacing + entry.offset, count)


def _disjoint_vectors(width: int, lanes: int) -> Iterator[tuple[int, int]]:
    """Each one's first column and lanes. A load that overlaps two recent stores waits for both."""
    column = 0
    while column < width:
        lanes = min(lanes, 1 << (width - column).bit_length() - 1)
        yield column, lanes
        column += lanes


def _carry(k: Builder, entries: Entries, table: Table, offset: Value, count: Value) -> None:
    """Ends a cell's chain of additions. The carries of other cells are never touched."""
    assert table.counts is not None
    totals = (table.address + offset).of(F32)
    carries = (table.counts.carries + 2 * (table.first + offset)).of(F64)
    for column, lanes in k.strips(0, entries.width, entries.lanes):
        carry(k, carries.at(column), totals.at(column).load(lanes), count == CARRIED_CHAIN)
        totals.at(column).store(k.constant(-0.0, F32.vector(lanes)))


class Touched(NamedTuple):
    """A count and a row of totals for each cell that gets updates."""

    numbering: Numbering  # of the cells' offsets
    counts: Address
    totals: Address


def reduce_touched(
    k: Builder, entries: Entries, table: Table, updates: Updates, touched: Touched, sink: Output
) -> None:
    """A few updates cost no time or memory in the rest of a large result, which is the table."""
    reduction, counts, width = table.reduction, touched.counts.of(I64), entries.width
    cells, vector = touched.numbering.clear(k), (entries.lanes, reduction.least_lanes)

    def totals(number: Value, column: Value) -> Pointer:
        place: Pointer = touched.totals.of(reduction.type).at(number * width + column)
        return place

    for entry, _ in entries.each(k):
        known = cells.get()
        number = touched.numbering.number(k, entry.offset, cells)
        with k.when(number == known):
            counts[number] = 0
            for column, lanes in k.strips(0, width, *vector):
                totals(number, column).store(reduction.identity(k, lanes))
        counts[number] = counts[number] + 1
        for column, lanes in k.strips(0, width, *vector):
            term, total = table.term(k, updates, entry, column, lanes), totals(number, column)
            total.store(reduction.combine(k, total.load(lanes), term))
    for number in k.range(0, cells):
        here = sink.in_place_at(table.address + touched.numbering.keys.of(I64)[number])
        for column, lanes in k.strips(0, width, *vector):
            here.write(k, column, totals(number, column).load(lanes), counts[number])


class Tables(NamedTuple):
    """`count` tables of `cells` cells, `spacing` bytes apart. A task takes `share` cells."""

    address: Address
    reduction: Reduction
    count: Size
    spacing: Size
    cells: Size
    share: Size
    counts: Counts | None
    groups: Groups | None = None  # in place of counts, where the entries have been grouped

    def totals(self, table: Operand) -> Pointer:
        totals: Pointer = (self.address + table * self.spacing).of(self.reduction.type)
        return totals

    def tallies(self, table: Operand) -> Pointer:
        assert self.counts is not None
        tallies: Pointer = self.counts.address.of(self.counts.type).at(table * self.counts.cells)
        return tallies

    def read(self, k: Builder, table: Operand, cell: Value, position: Value, lanes: int) -> Value:
        total = k.var(self.totals(table).at(position).load(lanes))
        if self.counts is not None and self.counts.carries is not None:
            with k.when(self.tallies(table)[cell] >= CARRIED_CHAIN, likely=False):
                carries = (self.counts.carries + 2 * table * self.spacing).of(F64)
                total.set(with_carry(carries.at(position), total))
        return total.get()


def clear_tables(k: Builder, tables: Tables, width: Size, shares: Size) -> None:
    """Tasks go table by table, so a thread tends to clear the tables that it will fill."""
    table, reduction = k.group // shares, tables.reduction
    first = k.group % shares * tables.share
    last = k.min(first + tables.share, tables.cells)
    for position, lanes in k.strips(
        first * width, last * width, k.target.lanes(reduction.type), reduction.least_lanes
    ):
        tables.totals(table).at(position).store(reduction.identity(k, lanes))
    if (counts := tables.counts) is not None:
        for cell, lanes in k.strips(first, last, k.target.lanes(counts.type)):
            tables.tallies(table).at(cell).store(k.constant(0, counts.type.vector(lanes)))


def finish_tables(k: Builder, tables: Tables, sink: Output, width: Size, by_cell: bool) -> None:
    """`by_cell` if a count serves several elements; else vectors run straight through."""
    reduction, first = tables.reduction, k.group * tables.share
    last = k.min(first + tables.share, tables.cells)

    def merged(read: Callable[[Operand], Value], combine: Callable[[Value, Value], Value]) -> Value:
        total = k.var(read(0))
        for table in k.range(1, tables.count):
            total.set(combine(total, read(table)))
        return total.get()

    def count_of(cell: Value, lanes: int) -> Value | None:
        if tables.groups is not None:
            offsets: Pointer = tables.groups.offsets.of(tables.groups.type)
            return offsets.at(cell + 1).load(lanes) - offsets.at(cell).load(lanes)
        if tables.counts is None:
            return None
        wide = I64 if tables.counts.type == I64 else I32
        return merged(
            lambda table: tables.tallies(table).at(cell).load(lanes).to(wide), Value.__add__
        )

    def write(position: Value, lanes: int, cell: Value, count: Value | None) -> None:
        total = merged(
            lambda table: tables.read(k, table, cell, position, lanes),
            lambda a, b: reduction.combine(k, a, b),
        )
        if count is not None and not by_cell and reduction.op in ("min", "max"):
            # `accumulate_elements` flags only the cells that it may leave at the identity.
            count = count | (total != reduction.identity(k, lanes)).to(count.type.scalar)
        sink.write(k, position, total, count)

    vector = (k.target.lanes(reduction.type), reduction.least_lanes)
    if by_cell:
        for cell in k.range(first, last):
            count = count_of(cell, 1)
            for position, lanes in k.strips(cell * width, (cell + 1) * width, *vector):
                write(position, lanes, cell, count)
    else:
        for position, lanes in k.strips(first * width, last * width, *vector):
            write(position, lanes, position, count_of(position, lanes))
