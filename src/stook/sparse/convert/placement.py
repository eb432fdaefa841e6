"""A pattern's values in a dense array: each cell at a place of its own, or reduced with its row.

Both are scatters that follow the pattern itself, so nobody lists the places but their gradient.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stook.core.dispatch import invoke
from stook.core.operation import Array, Operation, Saved, Shaped, Site, Tensor, View, spelled
from stook.indexing.api import take
from stook.indexing.gather.plan import plan_copy
from stook.ir import Address, Builder, Fixed, Size, Step, Type
from stook.primitives.elements import Element
from stook.primitives.loops import at_most
from stook.primitives.reductions import Reduction
from stook.runtime.program import Program
from stook.segments.contract import Groups
from stook.segments.sinks import Output
from stook.segments.sources import Rows, Updates, plan_rows
from stook.sparse.pattern.coordinates import COORDINATES, Locating, Weights, cells_of
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Matrices, traced
from stook.sparse.pattern.structure import (
    ROW_WORK,
    Span,
    Structure,
    index_type,
    made_dense,
    plan_span,
)

_ZERO = np.zeros((), np.int64)  # as bits, the zero of any real number
_CELL_WORK = 16


class Placing(NamedTuple):
    layout: Layout
    places: int
    is_local: bool  # as in `Locating`
    weights: Weights


class _Placement(Operation[Placing]):
    """(cells, *dense axes), a zero and the pattern's arrays, to (places, *dense axes)."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelled(spelling, self)

    @abstractmethod
    def steps(self, how: Placing, site: Site, cells: View) -> list[Step]:
        """`cells` are contiguous, and the result is not empty."""

    def __call__(self, how: Placing, cells: Array, *arrays: Array) -> Array:
        return invoke(self.spelling, (how,), (cells, _ZERO, *arrays))

    def result(self, how: Placing, operands: Sequence[Shaped]) -> Shaped:
        shape, dtype = operands[0]
        return Shaped((how.places, *shape[1:]), dtype)

    def program(self, how: Placing, site: Site) -> Program:
        if site.result.nbytes == 0:
            return []
        copying = list[Step]()
        cells = made_dense(site.operands[0], site.result.dtype, site, copying)
        return copying + self.steps(how, site, cells)

    def jvp(self, how: Placing, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        return self(how, tangents[0], *saved.operands[2:])

    def vjp(self, how: Placing, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        locating = Locating(how.layout, how.is_local, (how.weights,))
        return [take(gradient, COORDINATES(self.name, locating, *saved.operands[2:])[0], 0)]

    def batch(
        self, how: Placing, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        return self(how, operands[0].movedim(0, -1), *operands[2:]).movedim(-1, 0)


class Spreading(_Placement):
    name = "sparse_spreading"

    def steps(self, how: Placing, site: Site, cells: View) -> list[Step]:
        (_, zero, *arrays), out, target = site.operands, site.result, site.target
        size = out.nbytes // how.places
        word = np.dtype(f"u{math.gcd(size, 8)}")
        blank = View.dense(out.buffer, (out.nbytes // word.itemsize,), word)
        words = Fixed(1) if size == word.itemsize else size // word.itemsize
        s = Structure.of(how.layout, arrays)
        source = (cells.buffer, Type.raw(word.itemsize), words)
        arguments = (s, how.layout.block or None, source, how.weights, out.buffer, how.places)
        work = cells.shape[0] * (size + _CELL_WORK) + s.all_rows * ROW_WORK
        return [
            *plan_copy(zero._replace(dtype=word), blank, target),
            *plan_span(place_cells, *arguments, count=s.count, work=work, target=target),
        ]


def place_cells(
    k: Builder,
    span: Span,
    s: Structure,
    block: tuple[Size, Size] | None,
    cells: tuple[Address, Type, Size],
    weights: Weights,
    out: Address,
    places: Size,
) -> None:
    """out[weights . (member, row, column)] = cells[cell], which has so many words of a type."""
    (height, width), (a, b, c), (source, type, words) = block or (1, 1), weights, cells
    for member, row, begin, end in s.runs(k, *span.bounds(k)):
        start = member.number * a + (row - member.top) * height * b
        for cell, down, column in cells_of(k, s, height, width, begin, end):
            place = at_most(k, start + down * b + column * c, places - 1)
            for word, lanes in k.strips(0, words, k.target.lanes(type)):
                target = out.of(type).at(place * words + word)
                target.store(source.of(type).at(cell * words + word).load(lanes))


class RowTotals(_Placement):
    """Without blocks a row's cells are neighbours. The rules are a sum's, and no extreme's."""

    name = "sparse_row_sums"

    def steps(self, how: Placing, site: Site, cells: View) -> list[Step]:
        offsets, out = site.operands[2], site.result
        element, size = Element.of(out.dtype), out.nbytes // how.places
        groups = Groups(cells.shape[0], how.places, offsets.buffer, None, index_type(offsets))
        reduction = Reduction(self.spelling.name, element.type)  # a complex sum is two real ones
        rows = Rows(cells.buffer, size, Updates(element), reduction)
        sink = Output(out.buffer, element, reduction)
        return plan_rows(groups, rows, sink, size // element.bytes, site.scratch, site.target)


_SPREADING = Spreading("to_dense")
_ROW_TOTALS = {op: RowTotals(op) for op in ("sum", "min", "max")}


@traced
def densified(a: Matrices) -> Array:
    """The members of a packed stack are padded to the largest."""
    (rows, columns), layout, cells = a.largest, a.pattern.layout, a.cells
    weights = a.weights(rows * columns, columns, 1)
    how = Placing(layout, layout.members * rows * columns, True, weights)
    filled = _SPREADING(how, cells, *a.pattern.operands(cells))
    return filled.reshape((*a.batch, rows, columns, *a.dense_shape))


def row_totals(op: str, a: Matrices, cells: Array) -> Array:
    """For each row of a pattern without blocks, through all its members."""
    layout = a.pattern.layout
    how = Placing(layout, layout.all_rows, False, (0, 1, 0))
    return _ROW_TOTALS[op](how, cells, *a.pattern.operands(cells))
