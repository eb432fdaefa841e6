"""Grouped products on the CPU, a block of results at a time.

A block's sums lie on the stack. For each stretch of terms and each panel of columns, the tiles run
down its rows. Rows are gathered by their addresses, or while a panel is packed, and scattered by
the epilogue, so nothing is ever copied into sorted order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from stook.core.operation import CACHE_LINE, View
from stook.dense.epilogue import Output, dot
from stook.dense.schedule.costs import TileShape, ranked_tiles, work_of
from stook.dense.tile import Matrix, add_products, new_tile, tiles_in, whole_vectors
from stook.dense.workspace import Workspace
from stook.ir import (
    F32,
    Address,
    Builder,
    Fixed,
    Pointer,
    Size,
    Step,
    Type,
    Value,
    larger,
    smaller,
)
from stook.primitives.chains import CARRIED_CHAIN
from stook.primitives.elements import Element, working_dtype
from stook.primitives.loops import ceil_div, first_where, task_work
from stook.primitives.transposes import square_side, transposed
from stook.runtime.cpu.threads import get_num_threads
from stook.segments.contract import Groups

# A packed panel stays in the first cache, and a block's sums in the second.
PANEL_BYTES, SUMS_BYTES = 32 << 10, 72 << 10
# So many rows repay packing a panel.
BLOCK_ROWS = 96
# Under one tile of rows, only bandwidth counts: so many rows of the weights are read abreast.
SWEPT_DEPTH = 16
_GROUP_ROWS = 8  # fetching a group's weights takes as long as multiplying so many rows by them
_TASKS_PER_THREAD = 4
_AHEAD_BYTES = 256
_LONGEST_STRETCH = 256  # terms that are summed in registers, where rounding errors add up


@dataclass(frozen=True, slots=True)
class _Code:
    """Not a tuple, so that its numbers are compiled in."""

    type: Type
    shape: TileShape
    element: Element  # of b
    is_transposed: bool  # whether b is contiguous along its terms, and not its columns

    @property
    def width(self) -> int:
        return self.shape.vectors * self.shape.lanes


class _Tasks(NamedTuple):
    """Each has a share of the rows, and a range of the columns."""

    share: Size
    columns: Size
    ranges: Size
    range_columns: Size

    @staticmethod
    def of(code: _Code, share: int, shares: int, columns: int, work: int) -> _Tasks:
        """Columns are cut only if the shares are too few. No sum depends on that."""
        wanted = smaller(_TASKS_PER_THREAD * get_num_threads(), ceil_div(work, task_work(work)))
        each = ceil_div(ceil_div(columns, code.width), ceil_div(wanted, shares)) * code.width
        return _Tasks(share, columns, ceil_div(columns, each), each)

    def own(self, k: Builder) -> tuple[Value, Value, tuple[Value, Value]]:
        first = k.group // self.ranges * self.share
        left = k.group % self.ranges * self.range_columns
        return first, first + self.share, (left, k.min(left + self.range_columns, self.columns))


def plan_rows(work: Workspace, x: View, w: View, groups: Groups, out: Output) -> None:
    (rows, depth), columns, x = x.shape, w.shape[2], work.by_rows(x, x.dtype)
    code, w = _code_for(work, x, w, can_transpose=True)
    row_work = work_of(depth * columns, code.shape.lanes) + (depth + columns) * code.type.bytes
    # Groups lie on a line, on which each takes its rows and some more for its weights.
    length, used = rows + _GROUP_ROWS * groups.segments, smaller(groups.segments, rows)
    total = (rows + _GROUP_ROWS * used) * row_work
    share = larger(task_work(total) // row_work, _GROUP_ROWS)
    tasks = _Tasks.of(code, share, larger(used, rows // BLOCK_ROWS), columns, total)
    strides = list(w.strides)
    strides[1 if code.is_transposed else 2] = Fixed(code.element.bytes)
    arguments = code, Matrix(x.buffer, x.strides[0], None, code.type), w.buffer, (*strides,), depth
    count = ceil_div(length, share) * tasks.ranges
    step = Step.of(multiply_groups, *arguments, groups, out, tasks, groups=count, work=total)
    work.steps.append(step.noting("tiles of {} rows by {} vectors of {} lanes", *code.shape))


def plan_outer(work: Workspace, x: View, y: View, groups: Groups, out: Output) -> None:
    (rows, inputs), columns = x.shape, y.shape[1]
    code, y = _code_for(work, x, y, can_transpose=False)
    results, blocks = inputs * columns, groups.segments * ceil_div(inputs, BLOCK_ROWS)
    written = groups.segments * results * code.type.bytes
    total = work_of(rows * results, code.shape.lanes) + 2 * written
    share = larger(task_work(total) * blocks // total, 1)
    tasks = _Tasks.of(code, share, ceil_div(blocks, share), columns, total)
    inputs_by_row = Matrix(x.buffer, x.strides[0], x.strides[1], code.type)
    arguments = code, inputs_by_row, y.buffer, y.strides[0], inputs
    count = ceil_div(blocks, share) * tasks.ranges
    work.steps.append(
        Step.of(sum_outer_products, *arguments, groups, out, tasks, groups=count, work=total)
    )


def _code_for(work: Workspace, a: View, b: View, can_transpose: bool) -> tuple[_Code, View]:
    """Also `b`, in a layout and dtype that packing takes. Packing widens half precision."""
    type, columns = Element.of(a.dtype).type, b.shape[-1]
    if not (b.dtype.kind != "b" and working_dtype(b.dtype) == a.dtype):
        b = work.typed(b, a.dtype)
    lanes = smaller(square_side(work.target, type), 1 << columns.bit_length() - 1)
    shape = ranked_tiles(None, columns, lanes, "outer", work.target)[0]
    is_along_sum = b.strides[-2] == b.dtype.itemsize != b.strides[-1] and b.shape[-2] >= lanes
    is_transposed = can_transpose and bool(is_along_sum)
    code = _Code(type, shape, Element.of(b.dtype), is_transposed)
    return code, b if is_transposed else work.by_rows(b, b.dtype)


def multiply_groups(
    k: Builder,
    code: _Code,
    x: Matrix,
    w: Address,
    strides: tuple[Size, ...],
    depth: Size,
    groups: Groups,
    out: Output,
    tasks: _Tasks,
) -> None:
    def line(top: Value, row: Value) -> Callable[[Value], Value]:
        return x.at(groups.entry(k, top + row)).__getitem__

    def weights(group: Value, term: Value, column: Value) -> Pointer:
        place: Pointer = w + dot((group, term, column), strides)
        return place

    first, last, columns = tasks.own(k)
    for group, top, rows in _blocks_starting_in(k, groups, first, last, code.shape.rows):
        a, b = partial(line, top), partial(weights, group)
        block = _Block(k, code, rows, depth, tasks.columns, a, b)
        for row, span in block.sum(*columns, None if code.is_transposed else strides[1]):
            block.finish(row, *span, out.at(group, groups.entry(k, top + row)))


def _blocks_starting_in(
    k: Builder, groups: Groups, first: Value, last: Value, height: int
) -> Iterator[tuple[Value, Value, Value]]:
    """(group, first sorted row, rows). A group is cut into equal blocks, whatever the tasks are."""

    def start(group: Value) -> Value:
        return groups.offset(k, group) + group * _GROUP_ROWS

    earliest = first_where(k, 0, groups.segments, lambda group: start(group + 1) > first)
    latest = first_where(k, earliest, groups.segments, lambda group: start(group) >= last)
    for group in k.range(earliest, latest):
        top, origin = groups.offset(k, group), start(group)
        rows = groups.offset(k, group + 1) - top
        with k.when(rows > 0):
            each = tiles_in(rows, tiles_in(rows, BLOCK_ROWS // height * height) * height) * height
            begin = tiles_in(k.max(first - origin, 0), each) * each
            for row in k.range(begin, k.min(last - origin, rows), each):
                yield group, top + row, k.min(each, rows - row)


def sum_outer_products(
    k: Builder,
    code: _Code,
    x: Matrix,
    y: Address,
    y_row_bytes: Size,
    inputs: Size,
    groups: Groups,
    out: Output,
    tasks: _Tasks,
) -> None:
    """A group's rows are the terms, and the columns of x are the result's rows."""

    def line(start: Value, top: Value, row: Value) -> Callable[[Value], Value]:
        column = x.starting(0, top + row)
        return lambda term: column.at(groups.entry(k, start + term)).load()

    def gathered(start: Value, term: Value, column: Value) -> Pointer:
        row = groups.entry(k, start + term)
        place: Pointer = y + (row * y_row_bytes + column * code.element.bytes)
        return place

    (first, last, columns), blocks = tasks.own(k), tiles_in(inputs, BLOCK_ROWS)
    for number in k.range(first, k.min(last, groups.segments * blocks)):
        group, top = number // blocks, number % blocks * BLOCK_ROWS
        start, rows = groups.offset(k, group), k.min(BLOCK_ROWS, inputs - top)
        a, b = partial(line, start, top), partial(gathered, start)
        block = _Block(k, code, rows, groups.offset(k, group + 1) - start, tasks.columns, a, b)
        for row, span in block.sum(*columns):
            block.finish(row, *span, out.at(group, top + row))


class _Block:
    """a @ b for some rows, where `line(row)(term)` is a's number and `b(term, column)` an address.

    The last vector of the columns moves back to fit, but has its own place among the sums.
    """

    def __init__(
        self,
        k: Builder,
        code: _Code,
        rows: Value,
        depth: Value,
        columns: Value,
        line: Callable[[Value], Callable[[Value], Value]],
        b: Callable[[Value, Value], Pointer],
    ) -> None:
        self.k, self.code, self.rows, self.depth, self.columns = k, code, rows, depth, columns
        self.line, self.b, self.lanes = line, b, code.shape.lanes
        self.sums = k.local(SUMS_BYTES).of(code.type)
        self.panel = Matrix(k.local(PANEL_BYTES), code.width * code.type.bytes, None, code.type)

    def sum(
        self, first: Value, last: Value, term_bytes: Value | None = None
    ) -> Iterator[tuple[Value, tuple[Value, Value]]]:
        """Yields each row and range of columns once its sums are whole.

        If b's terms are `term_bytes` apart, it is read in place where packing would not repay.
        """
        k, code, depth = self.k, self.code, self.depth
        held = tiles_in(self.rows, code.shape.rows) * code.shape.rows
        panels = k.min(
            SUMS_BYTES // self.panel.row_bytes // held, tiles_in(last - first, code.width)
        )
        self.span = panels * code.width
        most = k.constant(min(PANEL_BYTES // self.panel.row_bytes, _LONGEST_STRETCH))
        is_in_place = None
        if term_bytes is not None:
            is_small = depth * k.max(term_bytes, -term_bytes) <= PANEL_BYTES
            is_swept = ~is_small & (self.rows <= code.shape.rows)
            most = k.select(is_swept, SWEPT_DEPTH, most)
            if code.element == Element.holding(code.type):
                is_in_place = is_small | is_swept
        stretches = k.max(tiles_in(depth, most), 1)
        for left in k.range(first, last, self.span):
            right = k.min(left + self.span, last)
            for stretch, is_first in self._in_short_chains(stretches, held * self.span):
                terms = stretch * depth // stretches, (stretch + 1) * depth // stretches
                for column in k.range(left, right, code.width):
                    panel = self._panel(*terms, column, is_in_place, term_bytes)
                    self._run_tiles(panel, *terms, column - left, is_first)
            yield from ((row, (left, right)) for row in k.range(0, self.rows))

    def finish(self, row: Value, left: Value, right: Value, out: Output) -> None:
        k = self.k
        for column in k.range(left, right, self.lanes):
            total = self._sum_at(row, column - left).load(self.lanes)
            out.at(0, 0, k.min(column, self.columns - self.lanes)).finish(k, total)

    def _sum_at(self, row: Value, column: Value) -> Pointer:
        return self.sums.at(row * self.span + column)

    def _in_short_chains(self, stretches: Value, count: Value) -> Iterator[tuple[Value, Value]]:
        """Each stretch, and whether it starts the sums anew: a long float32 sum would drift."""
        k = self.k
        if self.code.type != F32:
            yield from ((stretch, stretch == 0) for stretch in k.range(0, stretches))
            return
        carries = k.local(SUMS_BYTES).of(F32)
        for first in k.range(0, stretches, CARRIED_CHAIN):
            for stretch in k.range(first, k.min(first + CARRIED_CHAIN, stretches)):
                yield stretch, stretch == first
            with k.when(stretches > CARRIED_CHAIN, likely=False):
                for index in k.range(0, count, self.lanes):
                    places = self.sums.at(index), carries.at(index)
                    total, carry = (place.load(self.lanes) for place in places)
                    for place in places:
                        place.store(total + k.select(first == 0, 0, carry))

    def _panel(
        self, first: Value, last: Value, column: Value, is_in_place: Value | None, step: Size
    ) -> Matrix:
        """A tile's width of b for those terms."""
        k, code = self.k, self.code
        address, row_bytes = k.var(self.panel.address.address), k.var(self.panel.row_bytes)
        if is_in_place is None:
            self._pack(first, last, column)
        else:
            with k.when(is_in_place & (column + code.width <= self.columns)):
                address.set(self.b(first, column).address)
                row_bytes.set(step)
            with k.otherwise():
                self._pack(first, last, column)
        return Matrix(Pointer(address.get(), code.type), row_bytes.get(), None, code.type)

    def _pack(self, first: Value, last: Value, column: Value) -> None:
        k, lanes, element = self.k, self.lanes, self.code.element
        if self.code.is_transposed:
            for slot in k.range(0, self.code.width, lanes):
                start = k.min(column + slot, self.columns - lanes)
                for term in whole_vectors(k, first, last, lanes):
                    sources = [self.b(term, start + lane) for lane in range(lanes)]
                    square = [element.load(source, lanes) for source in sources]
                    for source in sources:
                        (source + _AHEAD_BYTES).prefetch()
                    for row, value in enumerate(transposed(k, square)):
                        self.panel.at(term - first + row, slot).store(value)
            return
        for term in k.range(first, last):
            for place in range(0, self.code.width, lanes):
                source = self.b(term, k.min(column + place, self.columns - lanes))
                if place * element.bytes % CACHE_LINE == 0:
                    (source + _AHEAD_BYTES).prefetch()
                self.panel.at(term - first, place).store(element.load(source, lanes))

    def _run_tiles(
        self, panel: Matrix, first: Value, last: Value, column: Value, is_first: Value
    ) -> None:
        k, (_, vectors, lanes) = self.k, self.code.shape
        for top, height in _tiles(k, self.rows, self.code.shape.rows):
            lines = [self.line(k.min(top + row, self.rows - 1)) for row in range(height)]
            tile = new_tile(k, self.code.type.vector(lanes), height, vectors)
            for term in k.range(first, last):
                add_products(
                    k,
                    tile,
                    lambda i: lines[i](term),  # noqa: B023
                    lambda j: panel.at(term - first, j * lanes).load(lanes),  # noqa: B023
                )
            places = [self._sum_at(top + i, column + j * lanes) for i, j in tile]
            with k.when(~is_first):
                for place, total in zip(places, tile.values(), strict=True):
                    total += place.load(lanes)
            for place, total in zip(places, tile.values(), strict=True):
                place.store(total)


def _tiles(k: Builder, rows: Value, height: int) -> Iterator[tuple[Value, int]]:
    """(first row, height): whole tiles, and for a short remainder, one of half the height."""
    half = ceil_div(height, 2)
    for top in k.range(0, rows, height):
        with k.when(rows - top > half, likely=True):
            yield top, height
        with k.otherwise():
            yield top, half
