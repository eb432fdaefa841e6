"""Dense to sparse: count each piece of a row, take the prefix sum, then compress each to its place.

Memory's speed is the limit. So on the CPU a task compresses what it counts into a draft, and only
one whose draft was too small reads its pieces again. On a device a piece is a work-item's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core import intake
from stook.core.arguments import as_count, broadcast
from stook.core.operation import Array, Shape, Shaped, Site, View
from stook.core.placement import empty_like
from stook.core.public import profiled_as
from stook.elementwise.api import where
from stook.elementwise.concatenation import assign
from stook.indexing.at import get_at
from stook.ir import I64, U8, U32, Address, Buffer, Builder, Size, Step, Type, Value
from stook.ir.recorded import larger
from stook.ir.values import Variable
from stook.primitives.copies import copy_bytes
from stook.primitives.elements import Element
from stook.primitives.loops import at_most, ceil_div
from stook.primitives.scan import plan_scan
from stook.runtime.program import Program
from stook.sparse.convert.assembly import reformatted
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Format, Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern
from stook.sparse.pattern.structure import (
    PatternOperation,
    Span,
    index_type,
    plan_span,
    store_before,
)

TASK_PIECE = 1 << 14  # elements: a longer row is shared between tasks
ITEM_PIECE = 64
DRAFT_SHARE = 4  # a draft has room for one word in so many
_PIECE_WORK = 64
_PREFETCH_BYTES = 2048
_NAME = "from_dense"
_BOOL = np.dtype(bool)


class Marks(NamedTuple):
    """A contiguous matrix of words, of which the nonzero ones are to be stored."""

    address: Address
    type: Type
    significant: Size  # the bits that make a word nonzero: all but a float's sign
    rows: Size
    columns: Size
    pieces: Size  # in each row
    length: Size  # of a piece

    @staticmethod
    def of(x: View, rows: int, is_gpu: bool) -> Marks:
        """A contiguous `x` as `rows` rows of words."""
        size, element = _word_bytes(x.dtype), Element.find(x.dtype)
        is_signed = element is not None and element.kind in ("float", "bfloat")
        significant = (1 << 8 * size - 1) - 1 if is_signed else -1
        columns = x.nbytes // size // max(rows, 1)
        return Marks(
            x.buffer, Type.raw(size), significant, rows, columns, *_pieces(columns, is_gpu)
        )

    def read(self, row: Value, column: Value, lanes: int) -> tuple[Value, Value]:
        """The words, and which of them are kept."""
        address = self.address.of(self.type).at(row * self.columns + column)
        if lanes > 1:
            (address + _PREFETCH_BYTES).prefetch()
        words = address.load(lanes)
        return words, (words & self.significant.to(self.type)) != 0

    @property
    def work(self) -> int:
        work: int = self.rows * (self.columns * self.type.bytes + self.pieces * _PIECE_WORK)
        return work

    def plan(self, site: Site, kernel: Callable[..., None], *arguments: Any) -> list[Step]:
        count = self.rows * self.pieces
        return plan_span(kernel, self, *arguments, count=count, work=self.work, target=site.target)


def _word_bytes(dtype: Any) -> int:
    return math.gcd(dtype.itemsize // (2 if dtype.kind == "c" else 1), 8)


def _pieces(columns: int, is_gpu: bool) -> tuple[int, int]:
    """How many a row has, and their length."""
    length = ITEM_PIECE if is_gpu else TASK_PIECE
    return larger(1, ceil_div(columns, length)), length


class Compressed(NamedTuple):
    indices: Address
    type: Type
    words: Address | None  # the kept words themselves, if they are the values
    room: Size  # in entries

    @staticmethod
    def of(arrays: Sequence[View]) -> Compressed | None:
        """None for a device's draft, which has no arrays."""
        if not arrays:
            return None
        indices, words = arrays[0], arrays[1].buffer if arrays[1:] else None
        return Compressed(indices.buffer, index_type(indices), words, indices.shape[-1])


class Counting(NamedTuple):
    layout: Layout
    is_gpu: bool
    keeps_words: bool
    entries: int = 0  # the nonzero words, once they are counted

    def marks(self, x: View) -> Marks:
        return Marks.of(x, self.layout.all_rows, self.is_gpu)

    def room(self, shape: Shape, x: Shaped) -> list[Shaped]:
        """For indices, and perhaps the words."""
        dtypes = [self.layout.index_dtype(self.entries), x.dtype]
        return [Shaped(shape, dtype) for dtype in dtypes[: 1 + self.keeps_words]]


class Tally(PatternOperation[Counting]):
    """Where each piece of a row starts among the nonzero words, and a draft for each task."""

    name = "sparse_tally"
    measures = True

    def results(self, how: Counting, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        marks = how.marks(View.dense(Buffer(0), *operands[0]))
        pieces = marks.rows * marks.pieces
        span = Span.of(pieces, marks.work)
        drafts = span.tasks, span.share * marks.columns // marks.pieces // DRAFT_SHARE
        tallies = Shaped((pieces + 1,), kinds.INT64)
        return [tallies, *([] if how.is_gpu else how.room(drafts, operands[0]))]

    def program(self, how: Counting, site: Site) -> Program:
        marks, (tallies, *draft) = how.marks(site.operands[0]), site.results
        return [
            *marks.plan(site, count_pieces, tallies.buffer, Compressed.of(draft)),
            *plan_scan(tallies.buffer, tallies.size - 1, I64, site.scratch, site.target),
        ]


def count_pieces(
    k: Builder, span: Span, marks: Marks, tallies: Address, draft: Compressed | None
) -> None:
    cursor = k.var(0 if draft is None else k.group * draft.room)
    for piece, row, first, last in _own_pieces(k, span, marks):
        before = cursor.get()
        _compress(k, marks, row, first, last, cursor, draft, draft and (k.group + 1) * draft.room)
        tallies.of(I64)[piece] = cursor - before


class Compression(PatternOperation[Counting]):
    """The indices of the nonzero words, and perhaps the words, given their tally."""

    name = "sparse_compression"

    def results(self, how: Counting, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        return how.room((how.entries,), operands[0])

    def program(self, how: Counting, site: Site) -> Program:
        (x, tallies, *draft), out = site.operands, Compressed.of(site.results)
        return how.marks(x).plan(site, compress_pieces, tallies.buffer, Compressed.of(draft), out)


def compress_pieces(
    k: Builder,
    span: Span,
    marks: Marks,
    tallies: Address,
    draft: Compressed | None,
    out: Compressed,
) -> None:
    tallies = tallies.of(I64)
    begin, end = (at_most(k, tallies[piece], out.room) for piece in span.bounds(k))
    with k.when(end - begin > (0 if draft is None else draft.room)):
        cursor = k.var(begin)
        for piece, row, first, last in _own_pieces(k, span, marks):
            _compress(k, marks, row, first, last, cursor, out, end)
            k.fail_if(cursor != tallies[piece + 1])  # x has changed since it was counted
    if draft is not None:
        with k.otherwise():
            count, own = k.max(end - begin, 0), k.group * draft.room
            indices = draft.indices.of(draft.type).at(own)
            for place, lanes in k.strips(0, count, k.target.lanes(out.type)):
                target = out.indices.of(out.type).at(begin + place)
                target.store(indices.at(place).load(lanes).to(out.type))
            if out.words is not None and draft.words is not None:
                size = marks.type.bytes
                copy_bytes(k, out.words + begin * size, draft.words + own * size, count * size)


def _compress(
    k: Builder,
    marks: Marks,
    row: Value,
    first: Value,
    last: Value,
    cursor: Variable,
    out: Compressed | None,
    end: Size,
) -> None:
    """Moves `cursor` past a piece's entries, and stores those that come before `end`."""
    wide = marks.type if marks.type.bits >= 32 else U32  # narrow lanes have no compress
    widest = min(k.target.lanes(wide), k.target.lanes(wide if out is None else out.type))
    for column, lanes in k.strips(first, last, widest):
        words, keeps = marks.read(row, column, lanes)
        if out is not None:
            indices = k.iota(lanes, out.type) + column.to(out.type)
            stores = [(out.indices.of(out.type), k.compress(indices, keeps))]
            if out.words is not None:
                kept = k.compress(words.to(wide), keeps).to(marks.type)
                stores.append((out.words.of(marks.type), kept))
            store_before(k, stores, cursor.get(), end)
        cursor += k.count(keeps)


def _own_pieces(
    k: Builder, span: Span, marks: Marks
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Each with its row, and its first column and last."""
    start, stop = span.bounds(k)
    row, column = k.var(start // marks.pieces), k.var(start % marks.pieces * marks.length)
    for piece in k.range(start, stop):
        last = k.min(column + marks.length, marks.columns)
        yield piece, row.get(), column.get(), last
        row += (last == marks.columns).to(I64)
        column.set(k.select(last == marks.columns, 0, last))


class MarkCells(PatternOperation[Layout]):
    """Whether each block, with its dense axes, has an element that is not zero."""

    name = "sparse_cells"
    measures = True

    def result(self, layout: Layout, operands: Sequence[Shaped]) -> Shaped:
        return Shaped((layout.all_rows, layout.columns), _BOOL)

    def program(self, layout: Layout, site: Site) -> list[Step]:
        (x,), out, target = site.operands, site.result, site.target
        marks = Marks.of(x, layout.all_rows * layout.height, target.is_gpu)
        cell = (layout.columns, layout.height, marks.columns // max(layout.columns, 1))
        sizes = {"count": out.size, "work": x.nbytes + 32 * out.size}
        return plan_span(mark_cells, marks, *cell, out.buffer, **sizes, target=target)


def mark_cells(
    k: Builder, span: Span, x: Marks, across: Size, height: Size, length: Size, out: Address
) -> None:
    """Whether each cell of `height` rows by `length` words has a nonzero one."""
    for cell in span.positions(k):
        top, left = cell // across * height, cell % across * length
        found = k.var(k.constant(0, x.type))
        for row in k.range(top, top + height):
            for column in k.range(left, left + length):
                found.set(found | x.read(row, column, 1)[0])
        out.of(U8)[cell] = ((found & x.significant.to(x.type)) != 0).to(U8)


_TALLY, _COMPRESSION, _MARK_CELLS = Tally(), Compression(), MarkCells()


@untraced
@profiled_as("from_dense")
def compressed(format: Format, x: Any, dense_dims: Any, mask: Any) -> Matrices:
    x, dense_dims = kinds.as_data(_NAME, x), as_count(_NAME, "dense_dims", dense_dims)
    rank, shape = x.ndim - dense_dims, tuple(x.shape)
    if rank < 2:
        raise ValueError(
            f"{_NAME}: x has shape {shape}, but needs 2 sparse axes before its {dense_dims} dense"
        )
    batch, sizes = shape[: rank - 2], (shape[rank - 2], shape[rank - 1])
    frame = Frame.of(_NAME, math.prod(batch), sizes, format.block, False)
    mask = None if mask is None else _as_mask(mask, x, shape[:rank])
    marks = _contiguous(kinds.plain(_NAME, x), shape) if mask is None else mask
    if marks.dtype.kind in "fc" and Element.find(marks.dtype) is None:
        marks = marks != 0  # a long double has bytes that are no part of its value
    is_one_word = marks.ndim == rank and marks.dtype.itemsize == _word_bytes(marks.dtype)
    if format.block or not is_one_word:
        marks = _MARK_CELLS(_NAME, frame.layout, marks)
    are_values = mask is None and is_one_word and not format.block and not intake.needs_rules(x)
    pattern, words = _nonzero_words(frame, marks, are_values and marks.dtype == kinds.dtype_of(x))
    a = Matrices(pattern, None, batch, False)
    if words:
        return reformatted(_NAME, a.holding(kinds.as_kind_of(x, words[0])), format)
    members, rows, columns = a.coordinates()
    flat = (frame.layout.members, *sizes)
    cells = get_at(x.reshape(flat + shape[rank:]), (members, rows, columns), "raise", 0, None)
    if mask is not None and format.block:  # a block's other elements are not chosen
        chosen = get_at(mask.reshape(flat), (members, rows, columns), "raise", 0, None)
        chosen = kinds.as_kind_of(x, chosen.reshape((-1,) + (1,) * dense_dims))
        cells = where(chosen, cells, kinds.zeros(_NAME, cells, ()))
    return reformatted(_NAME, a.holding_cells(cells), format)


def _nonzero_words(frame: Frame, marks: Array, keeps_words: bool) -> tuple[Pattern, list[Array]]:
    how = Counting(frame.layout, intake.is_on_device(marks), keeps_words)
    tally = _TALLY(_NAME, how, marks)
    tallies, *draft = (tally,) if how.is_gpu else tally
    found = _COMPRESSION(_NAME, how._replace(entries=int(tallies[-1])), marks, tallies, *draft)
    indices, *words = found if keeps_words else (found,)
    offsets = tallies[:: _pieces(frame.layout.columns, how.is_gpu)[0]].astype(indices.dtype)
    return Pattern(frame, offsets, indices), words


def _contiguous(array: Array, shape: Shape) -> Array:
    """Broadcast to `shape`."""
    if array.shape == shape and View(Buffer(0), shape, array.strides, array.dtype).is_dense:
        return array
    return assign(empty_like(_NAME, array, Shaped(shape, array.dtype)), array)


def _as_mask(mask: Any, x: Array, shape: Shape) -> Array:
    """Contiguous booleans of `shape`, where `x` is."""
    mask = kinds.plain(_NAME, kinds.as_data(_NAME, mask))
    if mask.dtype != _BOOL and mask.size:
        raise TypeError(f"{_NAME}: mask must be boolean, not {mask.dtype}")
    if broadcast(mask.shape, shape) != shape:
        raise ValueError(
            f"{_NAME}: a mask of shape {mask.shape} does not broadcast to the sparse axes {shape}"
        )
    if intake.is_on_device(x):
        mask = intake.like(_NAME, kinds.plain(_NAME, intake.detached(x)), mask)
    else:
        kinds.need_cpu(_NAME, mask)
    return _contiguous(kinds.converted(mask, _BOOL), shape)
