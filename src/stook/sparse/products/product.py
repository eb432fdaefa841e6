"""Sparse times dense (SpMM) on the segment engine: row i reduces values[e] * x[indices[e]]."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from stook.core.operation import CACHE_LINE, Scratch
from stook.ir import Address, Builder, Fixed, Size, Step, Target, Value
from stook.primitives.chains import CHAIN
from stook.primitives.elements import Element
from stook.primitives.loops import at_most
from stook.primitives.reductions import Reduction, Term
from stook.primitives.transposes import transposed
from stook.segments.contract import Groups, Panel, Read, Reducer, Tile, Traffic, steps_to
from stook.segments.plan import plan_grouped
from stook.segments.sinks import Output
from stook.segments.sources import outgrows_cache, prefetch, rows_ahead
from stook.sparse.pattern.structure import Structure

_ENTRY_WORK = 48  # what an entry costs besides its row of x, in bytes moved
_BAND_ROWS = 8  # with more at a time, the transposition costs more than the products
_STREAM_AHEAD = 1024  # entries
_STREAMED_CACHES = 4  # with fewer L2s of entries, prefetching them only pushes x out of L1


class Products(NamedTuple):
    """The source. Its arrays are contiguous, and a complex number counts as two real ones."""

    s: Structure
    values: Address
    x: Address
    x_element: Element
    block_width: Fixed
    values_stride: Size  # in bytes, from one copy of the pattern to the next; 0 if they share it
    x_stride: Size
    row_bytes: Size  # of x
    reduction: Reduction
    is_streamed: bool = False  # the entries of a vector product far outgrow L2
    last_index: Size = 0  # in a stretch, whose `x` is its member's own rows

    def stretches(
        self, k: Builder, copy: Value, top: Value, bottom: Value
    ) -> Iterator[tuple[Products, Value, Value]]:
        values = (self.values + copy * self.values_stride).of(self.reduction.type)
        for member in self.s.members_over(k, top, bottom):
            x = self.x + (copy * self.x_stride + member.left * self.block_width * self.row_bytes)
            last_index = self.s.all_columns - 1 - member.left
            yield (
                self._replace(values=values, x=x, last_index=last_index),
                member.first,
                member.last,
            )

    def reader(self, k: Builder, panel: Panel) -> Read:
        tile, element, columns = panel.tile, self.x_element, panel.columns
        row_bytes = tile.width * element.bytes

        def read(entry: Value, upcoming: Value | None) -> Iterator[list[Term]]:
            top = at_most(k, self.s.index_of(entry), self.last_index) * self.block_width
            for depth in steps_to(k, self.block_width, 1):
                if upcoming is not None:
                    later = self.s.index_of(upcoming) * self.block_width + depth
                    prefetch(
                        self.x + later * row_bytes + panel.left * element.bytes, tile, element.bytes
                    )
                line = self.x + (top + depth) * row_bytes
                factors = [element.load(line + c * element.bytes, tile.lanes) for c in columns]
                rows = [entry * tile.height + panel.top + row for row in range(tile.rows)]
                weights = [
                    self._weight(k, row * self.block_width + depth, tile.lanes) for row in rows
                ]
                yield [(weight, factor) for weight in weights for factor in factors]

        return read

    def along(self, k: Builder, first: Value, lanes: int) -> Term:
        if lanes > 1:
            self._prefetch_entries(first)
        indices = [at_most(k, self.s.index_of(first + n), self.last_index) for n in range(lanes)]
        factors = [self.x_element.load(self.x + index * self.x_element.bytes) for index in indices]
        return self.values.at(first).load(lanes), k.pack(factors)

    def bands(
        self, k: Builder, copy: Value, top: Value, bottom: Value
    ) -> Iterator[tuple[Value, Value]]:
        """In a band, such as a stencil's, each row is the one above it moved a column right.

        With a lane for each row, a diagonal's factors then lie side by side in x: no gather.
        """
        s, lanes = self.s, min(k.target.lanes(self.reduction.type), _BAND_ROWS)
        for source, _, last in self.stretches(k, copy, top, bottom):
            length = s.offset(k, top + 1) - s.offset(k, top)
            k.break_if(~(length - 1).below(CHAIN) | (source.last_index < lanes))
            for row in k.range(top, last - lanes + 1, lanes):
                offsets, first = s.offsets.of(s.type).at(row), s.offset(k, row)
                counts = offsets.at(1).load(lanes) - offsets.load(lanes)
                k.break_if(k.any(counts != length.to(s.type)))
                k.break_if(first + (lanes + 1) * length + lanes > s.count)
                k.break_if(s.index_of(first + lanes * length) - s.index_of(first) != lanes)
                totals, is_band = source._along_diagonals(k, first, length, lanes)
                k.break_if(~is_band)
                yield totals, counts
            k.break_if(top < last)  # a band ends with its member

    def _along_diagonals(
        self, k: Builder, first: Value, length: Value, lanes: int
    ) -> tuple[Value, Value]:
        """The totals of some rows if they are a band, and whether they and the next one are."""
        element, indices = self.x_element, self.s.indices.of(self.s.type).at(first)
        totals = k.var(self.reduction.identity(k, lanes))
        misfits = k.var(k.constant(0, self.s.type.vector(lanes)))
        for start in k.range(0, length, lanes):
            rows = [self.values.at(first + start + n * length).load(lanes) for n in range(lanes)]
            for n, weights in enumerate(transposed(k, rows)):
                k.break_if((diagonal := start + n) >= length)
                left = at_most(k, self.s.index_of(first + diagonal), self.last_index + 1 - lanes)
                factors = element.load(self.x + left * element.bytes, lanes)
                totals.set(self.reduction.include(k, totals, (weights, factors)))
                # The rows have a vector of indices for each diagonal, so check one in each turn.
                above = indices.at(diagonal * lanes)
                misfits.set(misfits | (above.at(length).load(lanes) - above.load(lanes) - 1))
                self._prefetch_entries(first + diagonal * lanes)
        return totals.get(), ~k.any(misfits != 0)

    def _prefetch_entries(self, entry: Value) -> None:
        """Their loads start and stop, which the hardware's prefetcher does not follow."""
        if self.is_streamed:
            for stream in (self.values, self.s.indices.of(self.s.type)):
                stream.at(entry + _STREAM_AHEAD).prefetch()

    def _weight(self, k: Builder, cell: Value, lanes: int) -> Value:
        if self.reduction.is_complex:
            return k.shuffle(self.values.at(2 * cell).load(2), [0, 1] * (lanes // 2))
        return k.splat(self.values[cell], lanes)


def plan_product(
    source: Products, out: Address, tile: Tile, scratch: Scratch, target: Target
) -> list[Step]:
    s, reduction, depth = source.s, source.reduction, source.block_width
    groups = Groups(s.count, s.all_rows, s.offsets, None, s.type)
    sink = Output(out, Element.holding(reduction.type), reduction, segments=s.all_rows)
    read_bytes = source.row_bytes * depth
    misses = outgrows_cache(s.all_columns * read_bytes, target) and read_bytes >= CACHE_LINE // 2
    traffic = Traffic(
        work=tile.width * reduction.type.bytes * max(tile.height, depth) + _ENTRY_WORK,
        ahead=rows_ahead(read_bytes) if misses else None,
        is_scalar=tile.height == depth == 1 and tile.width == 1,
        is_chained=True,
    )
    entry_bytes = s.type.bytes + reduction.type.bytes
    if traffic.is_scalar and outgrows_cache(s.count * entry_bytes // _STREAMED_CACHES, target):
        source = source._replace(is_streamed=True)
    return plan_grouped(
        Reducer(groups, source, reduction, sink, tile, depth), traffic, scratch, target
    )
