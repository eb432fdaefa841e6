"""The gather kernels: selection[row, column] = x[row's offset + column's offset], for any strides.

All of them move *cells*: as many bytes as lie together in both arrays, whatever their dtype. They
work a block of columns at a time, first turning its indices into checked offsets, then moving.
So the moves have no checks among them, can look ahead, and can reuse the offsets for every row
that has the same indices.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from stook.core.operation import CACHE_LINE
from stook.indexing.nest import SELECTION, Fold, Nest, X
from stook.indexing.offsets import (
    bounded,
    indices_at,
    locate_columns,
    locate_row,
    read_indices,
    shift,
)
from stook.ir import BOOL, I64, U8, Address, Builder, Fixed, Operand, Pointer, Size, Type, Value
from stook.primitives.copies import (
    copy_both_ends,
    copy_bytes,
    copy_in_cache,
    copy_lines,
    repeat_item,
)
from stook.primitives.loops import Loop, Tiling, walk
from stook.primitives.transposes import transposed

BLOCK = 2048  # columns located at a time: 16 KiB of offsets, which stay in L1
MAX_AHEAD = 32
SHARES = 16  # the parts in which a large result is divided between cached and streamed stores
TABLE_BYTES = 32 << 10  # of turned rows, on the stack


class Fill(NamedTuple):
    item: Address
    itemsize: Size


class Copy(NamedTuple):
    nest: Nest
    tiling: Tiling
    cell: Size
    block: Size  # columns to locate at a time, up to BLOCK
    fold: Fold
    same_columns: Size  # 1 if all of a tile's blocks have the same offsets
    ahead: Size  # how many cells ahead to prefetch, up to MAX_AHEAD; 0 if x is in the cache
    next_row: Size  # bytes of x to prefetch from where the next run starts
    fill: Fill | None


class Run(NamedTuple):
    """Cells to move, from `x + offsets[j]` to `target + j * stride`."""

    x: Pointer
    offsets: Pointer
    target: Pointer
    stride: Value
    cells: Value
    next_indices: list[Pointer]  # of the block after this one, for each term

    def source(self, j: Operand) -> Pointer:
        return self.x + self.offsets[j]


class Pieces(NamedTuple):
    """Of one long row. The last takes what is left over."""

    number: Size
    size: Size


def copy_rows(k: Builder, copy: Copy, pieces: Pieces | None, cached_shares: Size | None) -> None:
    """Cells of a line or more: aligned stores, while the same line of a later row is prefetched.

    Long rows are cut into pieces, and one piece of every row is copied before the next. That
    gives a few huge rows to many threads, and keeps rows that repeat in the cache. With
    `cached_shares`, only that many of every `SHARES` tasks write to the cache; the rest stream.
    """
    piece, tile = k.group // copy.tiling.tiles, k.group % copy.tiling.tiles
    streams = cached_shares is not None
    prefetches = copy.ahead > 0 if cached_shares is None else k.group % SHARES >= cached_shares

    def part(run: Run, j: Value) -> tuple[Pointer, Operand, Value]:
        row = run.target + j * run.stride
        if pieces is None:
            return row, 0, copy.cell
        skew = row.to_integer() & (CACHE_LINE - 1)  # cut where the target's lines end
        start = k.select(piece == 0, 0, piece * pieces.size - skew)
        stop = k.select(piece == pieces.number - 1, copy.cell, (piece + 1) * pieces.size - skew)
        return row + start, start, stop - start

    for run in runs_of(k, copy, tile):
        with k.when(prefetches):
            for j in k.range(0, run.cells):
                target, start, size = part(run, j)
                source, upcoming = run.source(j) + start, run.source(j + copy.ahead) + start
                upcoming.prefetch()
                (upcoming + (size - 1)).prefetch()
                copy_lines(k, target, source, size, streams=streams, upcoming=upcoming)
        with k.otherwise():
            for j in k.range(0, run.cells):
                target, start, size = part(run, j)
                copy_in_cache(k, target, run.source(j) + start, size)


def copy_short_rows(k: Builder, copy: Copy, width: Fixed) -> None:
    """Cells of `width` to 2 * `width` bytes: two overlapping moves each, and no inner loop."""
    for run in runs_of(k, copy, k.group):
        for j in k.range(0, run.cells):
            with k.when(copy.ahead > 0):
                upcoming = run.source(j + copy.ahead)
                for offset in (*range(0, width + 1, CACHE_LINE), copy.cell - 1):
                    (upcoming + offset).prefetch()
            copy_both_ends(run.target + j * run.stride, run.source(j), copy.cell, width)


def gather_elements(k: Builder, copy: Copy, type: Type) -> None:
    """Cells of 1, 2, 4 or 8 bytes that are neighbours in the result: one store for a vector."""
    for run in runs_of(k, copy, k.group, type):
        for j, lanes in k.strips(0, run.cells, min(k.target.lanes(type), 8)):
            with k.when(copy.ahead > 0):
                for lane in range(lanes):
                    run.source(j + copy.ahead + lane).prefetch()
            for indices in run.next_indices:  # reading them in bursts defeats the hardware
                indices.at(j).prefetch()
            offsets = [run.offsets[j + lane] for lane in range(lanes)]
            run.target.of(type).at(j).store(run.x.of(type).gather(offsets))


def pick_elements(k: Builder, copy: Copy, type: Type) -> None:
    """The same, where each index is used once on a row that is in the cache.

    Offsets would then cost more to store than to use, so each element is a load, a comparison, a
    load and a store. An index that is negative or too large has a branch of its own, unless the
    mode expects those.
    """
    nest, tile, (term,) = copy.nest, copy.tiling.tile(k, k.group), copy.nest.column_terms
    filler = None if copy.fill is None else _filler(k, copy.fill, type)
    for row in walk(k, nest.outer, tile):
        offset, row_usable = locate_row(k, nest, row)
        x, out = (nest.x + offset).of(type), (nest.selection + row[SELECTION]).of(type)
        indices = (term.indices + row[term.stream]).of(term.type)
        if term.mode != "raise":
            for strip, lanes in k.strips(tile.first, tile.last, 8):
                places, usable, _ = bounded(k, term, indices.at(strip).load(lanes).to(I64))
                picked = k.pack([x[place] for place in _each_lane(k, places)])
                if filler is not None:
                    picked = k.select(usable & row_usable, picked, filler)
                out.at(strip).store(picked)
            continue
        for strip, count in k.strips(tile.first, tile.last, 4):
            chosen = [k.var(indices[strip + step].to(I64)) for step in range(count)]
            for step, index in enumerate(chosen):
                with k.when(~index.below(term.limit), likely=False):
                    index.set(locate_columns(k, nest, row, strip + step, 1)[0] // type.bytes)
            for step, index in enumerate(chosen):
                out[strip + step] = x[index]


def step_through_rows(k: Builder, copy: Copy, type: Type, is_reversed: bool) -> None:
    """The same, where no index chooses the columns: they are a fixed stride apart in `x`."""
    nest, tile, stride = copy.nest, copy.tiling.tile(k, k.group), copy.nest.inner.strides[X]
    widest = k.target.lanes(type) if is_reversed else min(k.target.lanes(type), 8)
    for row in walk(k, nest.outer, tile):
        x, out = nest.x + locate_row(k, nest, row)[0], (nest.selection + row[SELECTION]).of(type)
        for j, lanes in k.strips(tile.first, tile.last, widest):
            first = (x + j * stride).of(type)
            if is_reversed and lanes > 1:
                elements = k.shuffle(first.at(1 - lanes).load(lanes), range(lanes)[::-1])
            else:
                elements = first.gather([stride * lane for lane in range(lanes)])
            out.at(j).store(elements)


def permute_elements(k: Builder, copy: Copy, type: Type, parts: Fixed) -> None:
    """Elements, where a row of `x` fits in `parts` pairs of registers: permutes replace loads."""
    lanes, (term,) = k.target.lanes(type), copy.nest.column_terms
    inside = [k.iota(2 * lanes, type) + 2 * lanes * p < term.limit.to(type) for p in range(parts)]
    for run in runs_of(k, copy, k.group, type, by_element=True):
        row, out = run.x.of(type), run.target.of(type)
        table = [row.at(2 * lanes * p).load(2 * lanes, inside[p]) for p in range(parts)]
        whole = run.cells & -lanes
        for j in k.range(0, whole, lanes):
            out.at(j).store(_pick(k, table, run.offsets.at(j).load(lanes)))
        rest = k.iota(lanes, type) < (run.cells - whole).to(type)
        out.at(whole).store(_pick(k, table, run.offsets.at(whole).load(lanes)), rest)


def _pick(k: Builder, table: list[Value], positions: Value) -> Value:
    picked = k.permute(table[0], positions)
    for number, part in enumerate(table[1:], 1):
        picked = k.select(positions >= number * part.type.lanes, k.permute(part, positions), picked)
    return picked


def transpose_elements(
    k: Builder, copy: Copy, type: Type, side: Fixed, down: Loop, rows: Size
) -> None:
    """Elements, where the rows share their indices and `x` is contiguous along `down`.

    One load takes a column of a square, for all its rows, and a transposition in registers turns
    the columns into rows. That is several times fewer instructions than a load for each element.
    The last squares overlap.
    """
    top = k.group // copy.tiling.tiles * rows
    for run in runs_of(k, copy, k.group % copy.tiling.tiles):
        for j, width in k.strips(0, run.cells, side):
            columns = [run.source(j + n).of(type) for n in range(width)]
            for start in k.range(top, k.min(top + rows, down.extent), side):
                row = k.min(start, down.extent - side)
                _write(k, run, down, row, j, [column.at(row).load(side) for column in columns])


def look_up_columns(
    k: Builder, copy: Copy, type: Type, side: Fixed, down: Loop, rows: Size
) -> None:
    """The same, where `x` is contiguous along the indexed axis: `side` rows are first turned."""
    top, limit = k.group // copy.tiling.tiles * rows, copy.nest.column_terms[0].limit
    table: Pointer = k.local(TABLE_BYTES).of(type.vector(side))
    for run in runs_of(k, copy, k.group % copy.tiling.tiles):
        for start in k.range(top, k.min(top + rows, down.extent), side):
            row = k.min(start, down.extent - side)
            for first in k.range(0, limit, side):
                corner = (run.x + row * down.strides[X]).of(type).at(k.min(first, limit - side))
                _prefetch_square(run.x + (row + side) * down.strides[X], first, table.element)
                square = [(corner + n * down.strides[X]).load(side) for n in range(side)]
                for n, column in enumerate(transposed(k, square)):
                    table[k.min(first, limit - side) + n] = column

            def write(j: Value, width: int, run: Run = run, row: Value = row) -> None:
                columns = [(table + run.offsets[j + n] * side).load() for n in range(width)]
                _write(k, run, down, row, j, columns)

            following = run.target + (row + side) * down.strides[SELECTION]
            with k.when(run.cells >= side):
                for j in k.range(0, run.cells, side):
                    _prefetch_square(following, j, table.element)
                    write(k.min(j, run.cells - side), side)
            with k.otherwise():
                for j in k.range(0, run.cells):
                    write(j, 1)


def _prefetch_square(rows: Pointer, column: Value, vector: Type) -> None:
    """As many bytes of the next rows, in memory's order: the hardware loses track of short ones."""
    for line in range(0, vector.lanes * vector.bytes, CACHE_LINE):
        (rows + (column * vector.bytes + line)).prefetch()


def _write(k: Builder, run: Run, down: Loop, row: Value, j: Value, columns: list[Value]) -> None:
    """A whole square, or one column."""
    type = columns[0].type
    corner = run.target + (row * down.strides[SELECTION] + j * type.scalar.bytes)
    lines = transposed(k, columns) if len(columns) > 1 else _each_lane(k, columns[0])
    for lane, line in enumerate(lines):
        (corner + lane * down.strides[SELECTION]).store(line)


def _each_lane(k: Builder, vector: Value) -> list[Value]:
    lanes = vector.type.lanes
    return [k.shuffle(vector, [lane]) for lane in range(lanes)] if lanes > 1 else [vector]


def fill_elements(k: Builder, nest: Nest, tiling: Tiling, type: Type, streams: bool) -> None:
    """One element of `x`, over a contiguous result."""
    tile, lanes = tiling.tile(k, k.group), k.target.lanes(type)
    out, value = nest.selection.of(type), nest.x.of(type).load()
    address = out.at(tile.first).to_integer()
    aligned = k.min(tile.first + (-address & (CACHE_LINE - 1)) // type.bytes, tile.last)
    for j in k.range(tile.first, aligned):
        out[j] = value
    for j, count in k.strips(aligned, tile.last, lanes):
        with k.when((address % type.bytes == 0) & (streams and count > 1)):
            out.at(j).stream(k.splat(value, count))
        with k.otherwise():
            out.at(j).store(k.splat(value, count))


def rotate_rows(k: Builder, nest: Nest, tiling: Tiling, cell: Size, streams: bool) -> None:
    """Roll, where the rolled axis is contiguous in both arrays: each row is two plain copies."""
    tile, (term,) = tiling.tile(k, k.group), nest.column_terms
    for row in walk(k, nest.outer, tile):
        by = shift(k, term, read_indices(k, term, row[term.stream], k.constant(0), 1))
        seam = k.clamp(by, tile.first, tile.last)
        for first, last, back in ((tile.first, seam, by - term.limit), (seam, tile.last, by)):
            target = nest.selection + (row[SELECTION] + first * cell)
            source = nest.x + (row[X] + (first - back) * cell)
            copy_bytes(k, target, source, (last - first) * cell, streams=streams)


def runs_of(
    k: Builder, copy: Copy, number: Value, element: Type | None = None, by_element: bool = False
) -> Iterator[Run]:
    """The cells of tile `number`. Where each is one `element`, offsets may be `by_element`."""
    nest, tile = copy.nest, copy.tiling.tile(k, number)
    stride = nest.inner.strides[SELECTION]
    fold, block = copy.fold, _Block(k, copy, element if by_element else None)
    skipped, block_stride = fold.advance(k, tile.first), fold.advance(k, copy.block)
    next_run = k.select(fold.columns > 0, block_stride, nest.outer[-1].strides[X])
    for row in walk(k, nest.outer, tile):
        offset, row_usable = locate_row(k, nest, row)
        start_in_x = k.var(offset + skipped)
        for first in k.range(tile.first, tile.last, copy.block):
            count = k.min(copy.block, tile.last - first)
            x = nest.x + start_in_x
            start_in_x += block_stride
            for line in k.range(0, copy.next_row, CACHE_LINE):
                (x + (next_run + line)).prefetch()
            with k.when(~block.is_current):
                block.locate(row, first, count)
                block.is_current.set(copy.same_columns != 0)
            target = nest.selection + (row[SELECTION] + first * stride)
            following = [indices_at(nest, term, row, first + count) for term in nest.column_terms]
            run = Run(x, block.offsets, target, stride, count, following)
            yield run
            if copy.fill is not None:
                with k.when(~(row_usable & block.all_usable)):
                    _fill_skipped(k, run, copy, block.usable, row_usable, element)


class _Block:
    """The checked offsets of a block of columns, in local memory."""

    def __init__(self, k: Builder, copy: Copy, position_type: Type | None) -> None:
        self.k, self.copy, self.position_type = k, copy, position_type
        self.offsets = k.local(BLOCK + MAX_AHEAD, position_type or I64)
        self.usable = k.local(BLOCK, U8)
        self.is_current, self.all_usable = k.var(k.constant(0, BOOL)), k.var(k.constant(1, BOOL))
        self.places = copy.fold.pattern(k, copy.block)

    def locate(self, row: list[Value], first: Value, count: Value) -> None:
        k, copy, fold = self.k, self.copy, self.copy.fold
        self.all_usable.set(1)
        # Where folded rows share their indices, the first row is located and the others follow it.
        repeats = (fold.columns > 0) & (copy.same_columns != 0)
        first, located = k.select(repeats, 0, first), k.select(repeats, fold.columns, count)
        for j, lanes in k.strips(0, located, k.target.lanes(I64)):
            found, usable = locate_columns(k, copy.nest, row, first + j, lanes)
            offsets = k.var(found)
            with k.when(fold.columns > 0):
                offsets += self.places.at(j).load(lanes)
            type = self.position_type
            self.offsets.at(j).store(offsets if type is None else (offsets // type.bytes).to(type))
            if copy.fill is not None:
                self.usable.at(j).store(usable.to(U8))
                self.all_usable.set(self.all_usable & ~k.any(~usable))
        if self.position_type is None:
            for j in k.range(located, count):
                self.offsets[j] = self.offsets[j - located] + fold.row_stride
                if copy.fill is not None:
                    self.usable[j] = self.usable[j - located]
        # Looking past the end should find a harmless address, not whatever the stack held.
        self.offsets.at(count).store(k.splat(self.offsets[count - 1], MAX_AHEAD))


def _fill_skipped(
    k: Builder, run: Run, copy: Copy, usable: Pointer, row_usable: Value, element: Type | None
) -> None:
    """Skipped cells were copied from a harmless place like any other; now overwrite them."""
    assert copy.fill is not None
    if element is None:
        for j in k.range(0, run.cells):
            with k.when(~row_usable | (usable[j] == 0)):
                repeat_item(k, run.target + j * run.stride, copy.cell, *copy.fill)
        return
    filler = _filler(k, copy.fill, element)
    for j, lanes in k.strips(0, run.cells, k.target.lanes(element)):
        place, keeps = run.target.of(element).at(j), (usable.at(j).load(lanes) != 0) & row_usable
        place.store(k.select(keeps, place.load(lanes), filler))


def _filler(k: Builder, fill: Fill, element: Type) -> Value:
    """An element may be several of the array's items."""
    room = k.local(CACHE_LINE)
    repeat_item(k, room, k.constant(element.bytes), *fill)
    return room.of(element).load()
