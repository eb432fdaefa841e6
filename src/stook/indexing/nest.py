"""An access over real strides, as the loop nest that the kernels walk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from stook.core.operation import View
from stook.indexing.access import NOWHERE, ROLLING_MODES, Access, Lookup
from stook.ir import Address, Buffer, Fixed, Size, Type
from stook.primitives.loops import Loop, merge

# The streams of a nest's loops. Each term has one after these; a rolling term has a second,
# which counts positions along the rolled axis.
X, SELECTION, FIRST_TERM = 0, 1, 2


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

    def varies_in(self, loop: Loop) -> bool:
        return any(loop.strides[self.stream : self.stream + 1 + (self.mode in ROLLING_MODES)])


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
        streams = FIRST_TERM + sum(1 + (term.mode in ROLLING_MODES) for term in terms)
        streams = len(loops[0].strides) if loops else streams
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
