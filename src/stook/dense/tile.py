"""The register tile: m + n loads feed m * n multiply-adds, and the sums stay in registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from stook.ir import F32, Address, Builder, Operand, Pointer, Size, Type, Value, Variable

Cell: TypeAlias = tuple[int, ...]  # a position along each side of a tile
Tile: TypeAlias = dict[Cell, Variable]
Sizes: TypeAlias = tuple[Size, Size, Size]  # of a product: rows, depth and columns
Term: TypeAlias = Callable[[Value, Value], Value]  # a vector, for a row and a first column


def new_tile(k: Builder, vector: Type, *shape: int) -> Tile:
    return {cell: k.var(k.constant(0, vector)) for cell in itertools.product(*map(range, shape))}


def add_products(
    k: Builder,
    tile: Tile,
    a: Callable[[Any], Value],
    b: Callable[[Any], Value],
    factors: Callable[[Cell], Sequence[Any]] = lambda cell: cell,
) -> None:
    """One term of every sum: tile[cell] += a(i) * b(j), where (i, j) = factors(cell).

    The operand with fewer values waits in registers while the other's pass through one.
    """
    loads, cells = (a, b), [(total, factors(cell)) for cell, total in tile.items()]
    wanted = [dict.fromkeys(keys[side] for _, keys in cells) for side in range(2)]
    held, passing = sorted((1, 0), key=lambda side: len(wanted[side]))
    waiting = {key: loads[held](key) for key in wanted[held]}
    for key in wanted[passing]:
        value = loads[passing](key)
        for total, keys in cells:
            if keys[passing] == key:
                accumulate(k, total, value, waiting[keys[held]])


def accumulate(k: Builder, total: Variable, a: Value, b: Value) -> None:
    if total.type.kind != "float":
        total.set(a * b + total)
    elif a.type.kind == "float":
        total.set(k.multiply_add(a, b, total))
    else:  # each word holds two neighbouring terms, in bfloat16
        total.set(k.multiply_pairs(a, b, total))


def tiles_in(extent: Size, size: Size) -> Value:
    """Rounded up. `ceil_div` is for planners: a kernel's division rounds toward zero."""
    count: Value = (extent + (size - 1)) // size
    return count


def tile_lines(k: Builder, count: Size, height: int) -> Iterator[list[Value]]:
    """The rows of each tile. Those past the end repeat the last, so that no loop has a tail."""
    for first in k.range(0, count, height):
        yield [k.min(first + line, count - 1) for line in range(height)]


def whole_vectors(k: Builder, start: Size, stop: Value, lanes: int) -> Iterator[Value]:
    """Where each begins. The last moves back, and overlaps the one before."""
    for first in k.range(start, stop, lanes):
        yield k.min(first, stop - lanes)


def move_up(tile: Tile) -> None:
    """Registers have no index, so a loop over the rows takes the first, and moves the others up."""
    for (row, column), total in tile.items():
        total.set(tile.get((row + 1, column), total))


def spill(k: Builder, values: Sequence[Value], lanes: int, spare: int = 0) -> Pointer:
    """A vector of each on the stack, then `spare` zeros: for code too long to repeat for each."""
    type = values[0].type.scalar
    spilled = k.local(len(values) * lanes + spare, type)
    if spare:
        spilled.at(len(values) * lanes).store(k.constant(0, type.vector(spare)))
    for number, value in enumerate(values):
        spilled.at(number * lanes).store(k.splat(value, lanes))
    return spilled


class Matrix(NamedTuple):
    address: Address
    row_bytes: Size
    column_bytes: Size | None = None  # None if contiguous
    type: Type = F32

    def at(self, row: Operand, column: Operand = 0) -> Pointer:
        step = self.type.bytes if self.column_bytes is None else self.column_bytes
        place: Pointer = (self.address + row * self.row_bytes + column * step).of(self.type)
        return place

    def starting(self, row: Operand, column: Operand = 0) -> Matrix:
        return self._replace(address=self.at(row, column))

    @property
    def transposed(self) -> Matrix:
        return self._replace(row_bytes=self.type.bytes, column_bytes=self.row_bytes)


def multiply(
    k: Builder,
    a: Matrix,
    b: Matrix,
    sizes: Sizes,
    initial: Term | None = None,
    added: Term | None = None,
) -> Iterator[tuple[Value, Value, Value]]:
    """(row, column, vector) of initial + a @ b + added, for matrices that are in the cache.

    b's rows are padded to whole vectors, and a tile is two vectors wide. It reads all its terms
    before it yields, so they may be overwritten.
    """
    rows, depth, columns = sizes
    lanes, height = k.target.lanes(b.type), 8 if k.target.vector_registers > 16 else 6
    for first, width in k.strips(0, (columns + (lanes - 1)) & -lanes, 2 * lanes, lanes):
        starts = [first + lane for lane in range(0, width, lanes)]
        for lines in tile_lines(k, rows, height):
            tile = new_tile(k, b.type.vector(lanes), height, len(starts))
            if initial is not None:
                for (i, j), total in tile.items():
                    total.set(initial(lines[i], starts[j]))
            for term in k.range(0, depth):
                add_products(
                    k,
                    tile,
                    lambda i: a.at(lines[i], term).load(),  # noqa: B023
                    lambda j: b.at(term, starts[j]).load(lanes),  # noqa: B023
                )
            if added is not None:
                for (i, j), total in tile.items():
                    total += added(lines[i], starts[j])
            yield from ((lines[i], starts[j], total.get()) for (i, j), total in tile.items())
