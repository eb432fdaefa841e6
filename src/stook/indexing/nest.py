"""An access over real strides, as the loop nest that the kernels walk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from stook.core.operation import View
from stook.indexing.access import NOWHERE, ROLLING_MODES, Access, Lookup
from stook.ir import I64, Address, Buffer, Builder, Fixed, Pointer, Size, Type, Value
from stook.primitives.loops import Loop, merge

# The streams of a nest's loops. Each term has one after these; a rolling term has a second,
# which counts positions along the rolled axis.
X, SELECTION, FIRST_TERM = 0, 1, 2
SHORT_COLUMNS = 48  # in shorter rows, starting a row costs more than its cells
ENOUGH_ROWS = 16  # fewer do not repay working out the pattern
FOLDED_BLOCK = 256  # small, because each task works out the pattern anew


class Term(NamedTuple):
    """A lookup: where its indices are, which are valid, and how far each moves in `x`."""

    indices: Address
    stream: Fixed
    type: Type
    swapped: bool
    mode: str
    from_end: bool
    limit: Size
    axes: tuple[Loop, ...]  # more than one only if a flat index meets axes that do not merge

    @property
    def streams(self) -> int:
        return 2 if self.mode in ROLLING_MODES else 1

    def varies_in(self, loop: Loop) -> bool:
        return any(loop.strides[self.stream : self.stream + self.streams])


class Nest(NamedTuple):
    """Rows (the outer loops together) by columns (the inner loop).

    Indices that stay the same along a row are read once for it.
    """

    x: Address
    selection: Address
    outer: tuple[Loop, ...]
    inner: Loop
    row_terms: tuple[Term, ...]
    column_terms: tuple[Term, ...]

    @staticmethod
    def of(x: Buffer, selection: Buffer, loops: Sequence[Loop], terms: Sequence[Term]) -> Nest:
        """Every nest gets two loops or more, so that small ranks share one compiled kernel."""
        streams = len(loops[0].strides) if loops else FIRST_TERM + sum(t.streams for t in terms)
        *outer, inner = [Loop(1, (0,) * streams)] * (2 - len(loops)) + list(loops)
        by_row = [not term.varies_in(inner) and any(map(term.varies_in, outer)) for term in terms]
        row_terms = tuple(term for term, row in zip(terms, by_row, strict=True) if row)
        column_terms = tuple(term for term, row in zip(terms, by_row, strict=True) if not row)
        return Nest(x, selection, tuple(outer), inner, row_terms, column_terms)

    @property
    def rows(self) -> int:
        return math.prod(loop.extent for loop in self.outer)

    @property
    def reach(self) -> int:
        """The bytes of `x` that the indices jump about in."""
        axes = [axis for term in (*self.row_terms, *self.column_terms) for axis in term.axes]
        return sum((axis.extent - 1) * abs(axis.strides[0]) for axis in axes)

    @property
    def repeats_columns(self) -> bool:
        """Whether every row has the same column indices."""
        return not any(term.varies_in(loop) for term in self.column_terms for loop in self.outer)

    def picks_from_a_row(self, cell: int) -> bool:
        """Whether one index alone chooses each column's cell, among contiguous ones."""
        axes = [axis.strides for term in self.column_terms for axis in term.axes]
        return axes == [(cell,)] and self.inner.strides[X] == 0


def first_element(access: Access, x: View) -> Buffer:
    """Where the walks begin, before any index is added."""
    axes = zip(access.walks, x.strides, strict=True)
    return x.buffer.moved(sum(walk.start * stride for walk, stride in axes))


def terms_of(access: Access, x: View, indices: Sequence[View]) -> list[Term]:
    terms = []
    for number, lookup in enumerate(access.lookups):
        array = indices[lookup.operand]
        place = zip(lookup.follows, array.strides, strict=True)
        offset = sum(lookup.component * stride for follows, stride in place if follows == NOWHERE)
        signed = array.dtype.kind == "i"
        axes = merge(Loop(x.shape[axis], (x.strides[axis],)) for axis in lookup.axes)
        terms.append(
            Term(
                indices=array.buffer.moved(offset),
                stream=Fixed(FIRST_TERM + number),
                type=Type("int" if signed else "uint", 8 * array.dtype.itemsize),
                swapped=not array.dtype.isnative,
                mode=access.mode,
                from_end=access.from_end and signed,
                limit=access.limit(lookup),
                axes=tuple(axes) or (Loop(1, (0,)),),
            )
        )
    return terms


def loops_of(access: Access, x: View, selection: View, indices: Sequence[View]) -> list[Loop]:
    """One loop for each axis of the selection."""
    rank = len(access.shape)
    x_strides, turns = [0] * rank, [0] * rank
    rolled = access.lookups[0].axes[0] if access.mode in ROLLING_MODES else None
    for axis, (walk, stride) in enumerate(zip(access.walks, x.strides, strict=True)):
        if axis == rolled:
            turns[walk.follows] = 1
        elif walk.follows != NOWHERE:
            x_strides[walk.follows] += walk.step * stride
    streams = [x_strides, selection.strides]
    streams += [_index_strides(lookup, indices[lookup.operand], rank) for lookup in access.lookups]
    if rolled is not None:
        streams.append(turns)
    return list(map(Loop, access.shape, zip(*streams, strict=True)))


def _index_strides(lookup: Lookup, array: View, rank: int) -> list[int]:
    strides = [0] * rank
    for follows, size, stride in zip(lookup.follows, array.shape, array.strides, strict=True):
        if follows != NOWHERE and size > 1:
            strides[follows] = stride
    return strides


class Fold(NamedTuple):
    """The two loops that the inner one stands for. In `x` they do not merge, so it walks these."""

    columns: Size = 0  # of one short row; 0 if nothing is folded
    row_stride: Size = 0
    column_stride: Size = 0

    @property
    def block(self) -> int:
        """Whole short rows."""
        columns: int = FOLDED_BLOCK // self.columns * self.columns
        return columns

    def pattern(self, k: Builder, block: Value) -> Pointer:
        """Where each column of a block lies in `x`, before its index is added."""
        places, row = k.local(FOLDED_BLOCK, I64), k.var(0)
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
    """Joins short rows end to end, so that one block of columns spans many of them.

    Their selections must follow each other, and their indices too, `or_repeated` for every row.
    """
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
