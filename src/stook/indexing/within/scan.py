"""The running sum within segments (a segmented scan), in the rows' own order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stook.core.dispatch import invoke
from stook.core.operation import Saved, Shaped, Site, Tensor, View, dtype_named, spelled
from stook.indexing.gather.plan import plan_copy
from stook.indexing.softmax import RowMap
from stook.ir import F64, I64, Address, Builder, Fixed, Size, Step, Type, larger
from stook.primitives.elements import Element, dtype_holding
from stook.primitives.groups import item_each, own_position
from stook.primitives.loops import ceil_div
from stook.primitives.sort import Keys
from stook.runtime.program import Program
from stook.segments.grouping import Grouping

PIECE = 64  # columns for each task on the CPU: narrower pieces of rows read slowly


class Scan(NamedTuple):
    segments: int
    dtype: str
    reverse: bool
    grouped: bool = False  # the last operand is the array of a `Segments`


class Matrix(NamedTuple):
    """Contiguous rows."""

    address: Address
    element: Element

    @staticmethod
    def of(view: View) -> Matrix:
        return Matrix(view.buffer, Element.of(view.dtype))

    def at(self, position: Size) -> Address:
        return self.address + position * self.element.bytes


class Cumsum(RowMap[Scan]):
    """result[i] = the sum of values[j] over j <= i (or j >= i) with ids[j] == ids[i]."""

    name = "segment_cumsum"

    def result(self, how: Scan, operands: Sequence[Shaped]) -> Shaped:
        return Shaped(operands[0].shape, dtype_named(how.dtype))

    def steps(
        self, how: Scan, site: Site, ids: View, segments: int, packed: View | None
    ) -> Program:
        keys = Keys.of(ids, segments)
        values, scratch, target = site.operands[0], site.scratch, site.target
        steps: Program = []
        if not values.is_dense:
            steps = plan_copy(values, values := scratch.array(*values.shaped), target)
        source, out = Matrix.of(values), Matrix.of(site.result)
        width = values.nbytes // source.element.bytes // keys.count
        if not target.is_gpu:
            type = F64 if out.element.type.kind == "float" else I64
            table = scratch.array((keys.limit, width), dtype_holding(type)).buffer
            sweep = keys, source, out, table, type, Fixed(1) if width == 1 else width
            tasks, work = ceil_div(width, PIECE), 2 * site.result.nbytes
            return [*steps, Step.of(run_totals, *sweep, how.reverse, groups=tasks, work=work)]

        assert packed is not None
        grouping, size = Grouping.of(packed, keys.count, keys.limit), keys.count * width
        rooms = [
            Matrix.of(scratch.array((size,), dtype_holding(out.element.type))) for _ in range(2)
        ]
        doublings = range(larger(1, (keys.count - 1).bit_length()))
        for turn in doublings:
            sums = out if turn == doublings[-1] else rooms[turn % 2]
            arguments = grouping, source, sums, width, (1 if how.reverse else -1) << turn
            steps = [*steps, item_each(add_distant_rows, *arguments, count=size, target=target)]
            source = sums
        return steps

    def jvp(self, how: Scan, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        return invoke(spelled(self.name, self), (how,), (tangents[0], *saved.operands[1:]))

    def vjp(self, how: Scan, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        return [self.jvp(how._replace(reverse=not how.reverse), saved, [gradient])]


def run_totals(
    k: Builder,
    ids: Keys,
    values: Matrix,
    out: Matrix,
    table: Address,
    type: Type,
    width: Size,
    reverse: bool,
) -> None:
    """One sweep, with each segment's total so far in a table. In 64 bits, no long sum drifts."""
    first = k.constant(0) if isinstance(width, Fixed) else k.group * PIECE
    last, widest, table = k.min(first + PIECE, width), k.target.lanes(type), table.of(type)
    for segment in k.range(0, ids.limit):
        for column, lanes in k.strips(first, last, widest):
            table.at(segment * width + column).store(k.constant(0, type.vector(lanes)))
    for turn in k.range(0, ids.count):
        row = ids.count - 1 - turn if reverse else turn
        segment = ids.checked(k, row)
        for column, lanes in k.strips(first, last, widest):
            place, position = table.at(segment * width + column), row * width + column
            total = place.load(lanes) + values.element.load(values.at(position), lanes).to(type)
            place.store(total)
            out.element.store(out.at(position), total)


def add_distant_rows(
    k: Builder, grouping: Grouping, source: Matrix, out: Matrix, width: Size, distance: Size
) -> None:
    """Hillis and Steele's step: each row adds the one `distance` from it in the sorted order."""
    groups, ids, type = grouping.groups, grouping.columns[0], out.element.type
    for item in own_position(k, groups.count * width):
        position, column = item // width, item % width
        row = groups.entry(k, position)
        total = k.var(source.element.load(source.at(row * width + column)).to(type))
        with k.when((position + distance).below(groups.count)):
            other = groups.entry(k, position + distance)
            with k.when(ids[other] == ids[row]):
                total += source.element.load(source.at(other * width + column)).to(type)
        out.element.store(out.at(row * width + column), total.get())


CUMSUM = Cumsum()
