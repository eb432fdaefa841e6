"""The operations that give each stored cell's coordinates, and the entry at given ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stook.core.operation import Shaped, Site, Spelling
from stook.ir import I64, Address, Builder, Size, Value, larger, smaller
from stook.primitives.loops import at_most
from stook.primitives.sort import Cargo, Keys
from stook.runtime.program import Program
from stook.sparse.pattern.kinds import INT64
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.structure import (
    ROW_WORK,
    PatternOperation,
    Span,
    Structure,
    cargo_of,
    plan_span,
)

_SEARCH_WORK = 256

Weights = tuple[int, int, int]  # of a cell's member, row and column
EACH_AXIS = ((1, 0, 0), (0, 1, 0), (0, 0, 1))


class Locating(NamedTuple):
    layout: Layout
    is_local: bool  # whether rows and columns count in the member, or in the stack
    weights: tuple[Weights, ...]


class Coordinates(PatternOperation[Locating]):
    """A row for each of the weights: that sum of each cell's member, row and column."""

    name = "sparse_coordinates"

    def result(self, how: Locating, operands: Sequence[Shaped]) -> Shaped:
        cells = operands[1].shape[0] * how.layout.height * how.layout.width
        return Shaped((len(how.weights), cells), INT64)

    def program(self, how: Locating, site: Site) -> Program:
        layout, out = how.layout, site.result
        s, block = Structure.of(layout, site.operands), layout.block or None
        arguments = (s, block, int(how.is_local), how.weights, out.buffer)
        work = 2 * out.nbytes + layout.all_rows * ROW_WORK
        return plan_span(list_coordinates, *arguments, count=s.count, work=work, target=site.target)


def list_coordinates(
    k: Builder,
    span: Span,
    s: Structure,
    block: tuple[Size, Size] | None,
    is_local: Size,
    weights: Sequence[tuple[Size, Size, Size]],
    out: Address,
) -> None:
    """out[n, cell] = weights[n] . (member, row, column), counted in its member or in the stack."""
    (height, width), (first, last) = block or (1, 1), span.bounds(k)
    lanes = 1 if block or k.target.is_gpu else 2 * k.target.lanes(I64)

    def write(cell: Value, member: Value, row: Value, column: Value) -> None:
        for number, (a, b, c) in enumerate(weights):
            place = out.of(I64).at(number * s.count * height * width + cell)
            place.store(column * c + (member * a + row * b))

    for member, row, begin, end in s.runs(k, first, last):
        top, left = (row - member.top * is_local) * height, member.left * (1 - is_local)
        position = k.var(begin)
        if lanes > 1:  # the next row overwrites the excess, so most rows take one turn
            for entry in k.range(begin, k.min(end, last - lanes + 1), lanes):
                write(entry, member.number, top, left + s.index_of(entry, lanes))
                position.set(entry + lanes)
        for cell, down, column in cells_of(k, s, height, width, position.get(), end):
            write(cell, member.number, top + down, left * width + column)


def cells_of(
    k: Builder, s: Structure, height: Size, width: Size, begin: Value, end: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """Each cell of some entries' blocks, with its row in its block and its column in its member."""
    for entry in k.range(begin, end):
        for down in k.range(0, height):
            for across in k.range(0, width):
                cell = (entry * height + down) * width + across
                yield cell, down, s.index_of(entry) * width + across


class Searching(NamedTuple):
    layout: Layout
    diagonal: tuple[int, int, int] | None = None  # its first row and index, and its length

    @property
    def operands(self) -> int:
        """Before the values."""
        return 2 if self.diagonal else 4


class _Rising(NamedTuple):
    """Keys that count up."""

    first: Size

    def read(self, k: Builder, position: Value) -> Value:
        key: Value = position + self.first
        return key


class Search(PatternOperation[Searching]):
    """The values, or else the positions, of some entries; if one is absent, 0 or their count.

    The operands are the offsets and indices; unless a diagonal is wanted, the stack's rows and a
    member's indices to look for; and perhaps values.
    """

    name = "sparse_search"

    def result(self, how: Searching, operands: Sequence[Shaped]) -> Shaped:
        values = operands[how.operands :]
        shape = how.diagonal[2:] if how.diagonal else operands[2].shape
        return Shaped(shape, values[0].dtype if values else INT64)

    def program(self, how: Searching, site: Site) -> Program:
        s = Structure.of(how.layout._replace(is_packed=False), site.operands)
        keys, values = site.operands[2 : how.operands], site.operands[how.operands :]
        wanted = map(_Rising, how.diagonal[:2]) if how.diagonal else (Keys.of(v, 0) for v in keys)
        arguments, count = (s, *wanted, cargo_of(values, site.result)), site.result.size
        return plan_span(
            find_entries, *arguments, count=count, work=count * _SEARCH_WORK, target=site.target
        )


def find_entries(
    k: Builder,
    span: Span,
    s: Structure,
    rows: Keys | _Rising,
    indices: Keys | _Rising,
    cargo: Cargo,
) -> None:
    """A binary search, down to a vector of indices that are compared at once."""
    lanes, stored = k.target.lanes(s.type), s.indices.of(s.type)
    absent = s.count.to(cargo.type) if cargo.source is None else k.constant(0, cargo.type)
    for position in span.positions(k):
        row, index = at_most(k, rows.read(k, position), s.all_rows - 1), indices.read(k, position)
        begin, end, found = k.var(s.offset(k, row)), s.offset(k, row + 1), k.var(absent)
        size = k.var(end - begin)
        with k.loop():
            k.break_if(size <= lanes)
            half = size >> 1
            begin += k.select(s.index_of(begin + half) <= index, half, 0)
            size -= half
        with k.when(size > 0):
            is_own = k.iota(lanes, s.type) < size.to(s.type)
            window = stored.at(begin).load(lanes, is_own if lanes > 1 else None)
            entry = begin + k.max(k.count(is_own & (window <= index.to(s.type))) - 1, 0)
            found.set(k.select(s.index_of(entry) == index, cargo.item(k, entry), absent))
        cargo.out.of(cargo.type)[position] = found


def _lower_diagonal(name: str, operands: Sequence[Shaped], columns: int, k: int) -> Searching:
    rows, top, left = operands[0].shape[0] - 1, larger(-k, 0), larger(k, 0)
    length = larger(smaller(rows - top, columns - left), 0)
    return Searching(Layout.uniform(1, rows, columns), (top, left, length))


COORDINATES, SEARCH = Coordinates(), Search()
DIAGONAL = Spelling("diagonal", SEARCH, _lower_diagonal)  # of one matrix without blocks
