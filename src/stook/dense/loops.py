"""The one description of a product: loops, and how far each moves in every array.

    out[...] = epilogue(the sum over the reductions of a[...] * b[...], operands[...])

Every address is affine in the loops' counters. That covers batches, broadcasting and transposes,
and a convolution's strides, dilation and groups.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stook.core.operation import DType, View
from stook.dense.epilogue import MAX_OPERANDS, Output
from stook.formula.graph import Formula
from stook.ir import Buffer, Type
from stook.primitives.elements import Element
from stook.primitives.loops import Loop

# The streams of addresses. The epilogue's operands follow the result.
A, B, OUT, MARGINS = 0, 1, 2, -1
GROUP = "(group)"  # the loop over a convolution's groups; no schedule can name one in brackets

# Zero padding is affine too. One word holds the distances to an image's four edges, each taken
# from 2^15 - 1, so a position is in the padding exactly when one of these bits is set.
OUTSIDE = 0x8000_8000_8000_8000 - (1 << 64)
MAX_MARGIN = 1 << 14
ZERO_BYTES = 16 << 10  # what is read in place of the padding lies on the stack


class Axis(NamedTuple):
    """A named loop. One of several parts counts through them all, the last fastest."""

    name: str
    parts: tuple[Loop, ...]
    is_reduction: bool = False

    @property
    def extent(self) -> int:
        return math.prod([part.extent for part in self.parts])

    @property
    def strides(self) -> tuple[int, ...]:
        return self.parts[-1].strides

    def moves(self, stream: int) -> bool:
        return any(part.strides[stream] for part in self.parts)


def loop(extent: int, a: int = 0, b: int = 0, out: Sequence[int] = (), margins: int = 0) -> Loop:
    """`out` has the strides of the result, and of the epilogue's operands."""
    return Loop(extent, (a, b, *out, *[0] * (1 + MAX_OPERANDS - len(out)), margins))


def axis(name: str, *parts: Loop) -> Axis:
    return Axis(name, parts)


def reduction(name: str, part: Loop) -> Axis:
    return Axis(name, (part,), True)


class Contraction(NamedTuple):
    """The axes are any batches, the rows (of a), the columns (of b), and then the reductions."""

    axes: tuple[Axis, ...]
    buffers: tuple[Buffer, ...]  # by stream
    dtype: DType  # of them all, unless `halves` says otherwise
    epilogue: Formula | None = None
    margins: int | None = None  # at the first position, if `a` is read as if padded with zeros
    packed: tuple[bool, bool] = (False, False)  # whether a, and b, lie in panels as wide as a tile
    longest_chain: int | None = None  # of additions, where rounding matters more than usual
    # If the first axis counts parts of a reduction: which that is, and its extent in the last part.
    last_part: tuple[int, int] | None = None
    # Of an a, or b, that is in half precision or in pairs.
    halves: tuple[Element | None, ...] = (None, None)
    columns_vary: bool = False  # they count pixels, so few kernels should serve any number of them

    @staticmethod
    def of(axes: Sequence[Axis], views: Sequence[View], epilogue: Formula | None) -> Contraction:
        """`views` are by stream."""
        dtype, buffers = views[OUT].dtype, tuple(view.buffer for view in views)
        halves = tuple(None if v.dtype == dtype else Element.of(v.dtype) for v in views[:OUT])
        return Contraction(tuple(axes), buffers, dtype, epilogue, halves=halves)

    def element(self, stream: int) -> Element:
        return (self.halves[stream] if stream in (A, B) else None) or Element.of(self.dtype)

    def is_contiguous(self, axis: Axis, stream: int) -> bool:
        return axis.strides[stream] == self.element(stream).bytes

    def lies_across(self, stream: int) -> bool:
        """Whether a's rows, or b's columns, are neighbours in memory, and its terms are not."""
        own, terms = self.axes[self.own_axis(stream)], self.axes[-1]
        return self.is_contiguous(own, stream) and abs(terms.strides[stream]) > own.strides[stream]

    @property
    def type(self) -> Type:
        return Element.of(self.dtype).type

    @property
    def reductions(self) -> list[Axis]:
        return [each for each in self.axes if each.is_reduction]

    @property
    def column_axis(self) -> int:
        return len(self.axes) - len(self.reductions) - 1

    def own_axis(self, stream: int) -> int:
        """The number of a's rows, or of b's columns."""
        return self.column_axis - 1 + stream

    @property
    def result_axes(self) -> tuple[Axis, ...]:
        return self.axes[: self.column_axis + 1]

    @property
    def batches(self) -> tuple[Axis, ...]:
        return self.axes[: self.own_axis(A)]

    @property
    def rows(self) -> Axis:
        return self.axes[self.own_axis(A)]

    @property
    def columns(self) -> Axis:
        return self.axes[self.column_axis]

    @property
    def depth(self) -> int:
        """The number of terms in each sum."""
        return size_of(self.reductions)

    def size(self, stream: int) -> int:
        """The elements of an operand, or of the result."""
        return size_of(each for each in self.axes if each.moves(stream))

    @property
    def is_in_parts(self) -> bool:
        return self.last_part is not None

    @property
    def is_depthwise(self) -> bool:
        """Whether each column has an `a` of its own, so that no load of `a` is shared."""
        return self.columns.moves(A)

    def output(self, strides: Sequence[int]) -> Output:
        """For vectors along which the result, and the epilogue's operands, have these strides."""
        pairs = zip(self.buffers[OUT:], strides, strict=False)
        return Output.of(self.epilogue, [View(each, (), (s,), self.dtype) for each, s in pairs])


def mirrored(contraction: Contraction) -> Contraction:
    """The same sums with a and b, and so rows and columns, exchanged."""
    axes = [
        each._replace(parts=tuple(Loop(n, (s[B], s[A], *s[OUT:])) for n, s in each.parts))
        for each in contraction.axes
    ]
    column, (a, b, *rest) = contraction.column_axis, contraction.buffers
    axes[column - 1], axes[column] = axes[column], axes[column - 1]
    halves = contraction.halves[::-1]
    return contraction._replace(axes=tuple(axes), buffers=(b, a, *rest), halves=halves)


def in_usual_form(contraction: Contraction) -> Contraction:
    """With a batch, and no other loop of one turn, so that different operations share kernels.

    The loops over images and their rows stay, or a batch of one would have a kernel of its own.
    """
    *taps, terms = contraction.reductions
    batches = [each for each in contraction.batches if each.name in ("n", "y") or each.extent != 1]
    batches = batches or [axis("(one)", loop(1))]
    taps = [each for each in taps if each.extent != 1]
    sides = contraction.rows, contraction.columns
    return contraction._replace(axes=(*batches, *sides, *taps, terms))


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod([each.extent for each in axes])


def margin_step(dimension: int) -> int:
    """How the margins change with one step down (dimension 0) or to the right (1)."""
    return ((1 << 16) - 1) << 32 * dimension


def margins_at(y: int, x: int, height: int, width: int) -> int:
    distances = (y, height - 1 - y, x, width - 1 - x)
    *fields, top = (0x7FFF - distance for distance in distances)
    fields.append((top + 0x8000) % 0x10000 - 0x8000)  # the word is signed
    return sum(field << 16 * place for place, field in enumerate(fields))
