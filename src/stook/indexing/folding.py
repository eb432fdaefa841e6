"""Joining short rows end to end, so that one block of columns spans many of them."""

from __future__ import annotations

from typing import NamedTuple

from stook.indexing.nest import FIRST_TERM, SELECTION, Nest, X
from stook.ir import I64, Builder, Pointer, Size, Value
from stook.primitives.loops import Loop

SHORT_COLUMNS = 48  # in shorter rows, starting a row costs more than its cells
ENOUGH_ROWS = 16  # fewer do not repay working out the pattern
BLOCK = 256  # small, because each task works out the pattern anew


class Fold(NamedTuple):
    """The two loops that the inner one stands for. In `x` they do not merge, so it walks these."""

    columns: Size = 0  # of one short row; 0 if nothing is folded
    row_stride: Size = 0
    column_stride: Size = 0

    @property
    def block(self) -> int:
        """Whole short rows."""
        columns: int = BLOCK // self.columns * self.columns
        return columns

    def pattern(self, k: Builder, block: Value) -> Pointer:
        """Where each column of a block lies in `x`, before its index is added."""
        places, row = k.local(BLOCK, I64), k.var(0)
        for first in k.range(0, k.select(self.columns > 0, block, 0), self.columns):
            for column in k.range(0, self.columns):
                places[first + column] = row + column * self.column_stride
            row += self.row_stride
        return places

    def advance(self, k: Builder, columns: Value) -> Value:
        """How far `x` moves over `columns` columns, which are whole short rows."""
        distance: Value = columns // k.max(self.columns, 1) * self.row_stride
        return distance


def folded(nest: Nest, *, or_repeated: bool) -> tuple[Nest, Fold]:
    """Folds rows whose selections and indices follow each other, `or_repeated` indices."""
    (*outer, rows), inner = nest.outer, nest.inner
    pairs = zip(rows.strides, inner.strides, strict=True)
    follows = [row == column * inner.extent for row, column in pairs]
    indices_fit = all(follows[FIRST_TERM:]) or (or_repeated and nest.repeats_columns)
    is_short = inner.extent <= SHORT_COLUMNS and rows.extent >= ENOUGH_ROWS
    if not (is_short and follows[SELECTION] and indices_fit) or nest.row_terms:
        return nest, Fold()
    long = Loop(rows.extent * inner.extent, (0, *inner.strides[1:]))
    outer = outer or [Loop(1, (0,) * len(inner.strides))]
    fold = Fold(inner.extent, rows.strides[X], inner.strides[X])
    return nest._replace(outer=tuple(outer), inner=long), fold
