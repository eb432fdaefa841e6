"""Each row's draws in order, for the row-wise kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

from stook.ir import U8, Builder, Operand, Pointer, Type, Value
from stook.primitives.workers import Share
from stook.random.philox import BLOCK_BYTES, block_lanes

_BUFFERED_BLOCKS = 256  # enough to keep the vector units busy, and little of the first cache


class Piece(NamedTuple):
    """A row's draws from `start` up to `stop`."""

    start: Value
    stop: Value
    numbers: Pointer


class Draws:
    """`count` numbers for each row of a share, which must be read in order.

    `make(rows, blocks)` gives the lanes' blocks as numbers of `type`. The lanes take consecutive
    blocks, and run on from the end of one row into the next, so that they are all busy whether
    the rows are short or few.
    """

    def __init__(
        self,
        k: Builder,
        share: Share,
        count: Value,
        type: Type,
        make: Callable[[Value, Value], Value],
    ) -> None:
        self._k, self._last_row, self._count, self._make = k, share.last, count, make
        self._lanes, self._per_block = block_lanes(k.target), BLOCK_BYTES // type.bytes
        self._row_blocks = (count + (self._per_block - 1)) // self._per_block
        self._capacity = 1 if k.target.is_gpu else _BUFFERED_BLOCKS
        own_bytes = (self._capacity + self._lanes - 1) * BLOCK_BYTES
        self._buffer = k.local(k.group_size * own_bytes, U8).of(type) + k.item * own_bytes
        self._used, self._filled = k.var(0), k.var(0)

    def pieces(self, row: Value) -> Iterator[Piece]:
        k = self._k
        for block in k.range(0, self._row_blocks, self._capacity):
            blocks = k.min(self._capacity, self._row_blocks - block)
            with k.when(self._used == self._filled):
                self._refill(row, block, blocks)
            stop = k.min((block + blocks) * self._per_block, self._count)
            yield Piece(block * self._per_block, stop, self._buffer + self._used * BLOCK_BYTES)
            self._used += blocks

    def each(self, row: Value) -> Iterator[tuple[Value, Value]]:
        """(position, number)."""
        for start, stop, numbers in self.pieces(row):
            for position in self._k.range(start, stop):
                yield position, numbers[position - start]

    def _refill(self, row: Value, block: Value, wanted: Value) -> None:
        k, lanes, row_blocks = self._k, self._lanes, self._row_blocks
        self._used.set(0)
        if k.target.is_gpu:
            self._filled.set(1)
            self._buffer.store(self._make(row, block))
            return
        whole_rows = k.min(self._capacity // row_blocks, self._last_row - row)
        self._filled.set(k.max(whole_rows * row_blocks, wanted))
        ahead = k.iota(lanes) // row_blocks
        rows, blocks = k.var(row + ahead), k.var(block + k.iota(lanes) - ahead * row_blocks)
        for done in k.range(0, self._filled, lanes):
            (self._buffer + done * BLOCK_BYTES).store(self._make(rows.get(), blocks.get()))
            blocks += k.constant(lanes) % row_blocks
            wraps = blocks >= row_blocks
            rows += lanes // row_blocks + k.select(wraps, 1, 0)
            blocks -= k.select(wraps, row_blocks, 0)


def overlapping_strips(k: Builder, start: Operand, stop: Value) -> Iterator[tuple[Value, int]]:
    """As `k.strips`, for work that may be done twice: the last vector moves back to fit."""
    lanes = block_lanes(k.target)
    if lanes > 1:
        with k.when(stop - start >= lanes):
            for first in k.range(start, stop, lanes):
                yield k.min(first, stop - lanes), lanes
    with k.otherwise() if lanes > 1 else nullcontext():
        for position in k.range(start, stop):
            yield position, 1
