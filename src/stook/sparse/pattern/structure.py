"""How kernels see a pattern: its members, rows and entries, and even shares of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from stook.core.dispatch import invoke
from stook.core.operation import Array, DType, Operation, P, Shaped, Site, View, spelled
from stook.elementwise.plan import plan_conversion
from stook.indexing.gather.plan import plan_copy
from stook.ir import I32, I64, Address, Builder, Operand, Pointer, Size, Step, Target, Type, Value
from stook.ir.recorded import larger
from stook.primitives.groups import item_each
from stook.primitives.loops import at_most, ceil_div, first_where, task_work
from stook.primitives.sort import Cargo
from stook.sparse.pattern.layout import Layout

BATCH, BATCH_SPARE = 512, 32  # what is spelled out for so many entries stays in L1
ROW_WORK = 32  # of passing from one row to the next


def index_type(view: View) -> Type:
    return Type("int", 8 * view.dtype.itemsize)


def cargo_of(values: Sequence[View], out: View) -> Cargo:
    """From an operation's `kinds.carried` operands."""
    return Cargo(values[0].buffer if values else None, out.buffer, Type.raw(out.dtype.itemsize))


class Member(NamedTuple):
    """One matrix, and the rows of it that a walk covers. All count from the stack's start."""

    number: Value
    top: Value
    left: Value
    first: Value
    last: Value


class Batch(NamedTuple):
    """Entries in a run. After the last, BATCH_SPARE more columns are zero."""

    start: Value
    size: Value
    rows: Pointer
    columns: Pointer  # bounded, and like the rows counted from the stack's start
    tops: Pointer  # of their members


class Structure(NamedTuple):
    offsets: Address  # all_rows + 1 of them
    indices: Address  # columns, local to each member
    type: Type
    starts: Address | None  # of a packed stack: each member's top, then each member's left
    count: Size
    members: Size
    rows: Size
    columns: Size
    all_rows: Size
    all_columns: Size

    @staticmethod
    def of(layout: Layout, arrays: Sequence[View]) -> Structure:
        offsets, indices = arrays[:2]
        starts = arrays[2].buffer if layout.is_packed else None
        place = (offsets.buffer, indices.buffer, index_type(indices), starts)
        return Structure(*place, indices.size, *layout[:5])

    def offset(self, k: Builder, row: Operand) -> Value:
        return at_most(k, self.offsets.of(self.type.as_kind("uint"))[row], self.count)

    def index_of(self, entry: Operand, lanes: int = 1) -> Value:
        """Not yet bounded."""
        index: Value = self.indices.of(self.type.as_kind("uint")).at(entry).load(lanes).to(I64)
        return index

    def column(self, k: Builder, member: Member, entry: Value) -> Value:
        """Counted from the stack's start."""
        return at_most(k, member.left + self.index_of(entry), self.all_columns - 1)

    def row_of(self, k: Builder, entry: Value) -> Value:
        return first_where(k, 0, self.all_rows - 1, lambda row: self.offset(k, row + 1) > entry)

    def find(self, k: Builder, begin: Value, end: Value, index: Value) -> Value:
        """The first of a row's entries whose index is not smaller."""
        return first_where(k, begin, end, lambda entry: self.index_of(entry) >= index)

    def members_over(self, k: Builder, first: Value, last: Value) -> Iterator[Member]:
        """Those that hold the rows from `first` to `last`."""
        row, number = k.var(first), k.var(self._member_of(k, first))
        with k.loop():
            k.break_if(row >= last)
            end = k.clamp(self._top(number + 1), row, last)
            end = k.select(number + 1 < self.members, end, last)
            yield Member(number.get(), self._top(number), self._left(k, number), row.get(), end)
            row.set(end)
            number += 1

    def filled_rows(self, k: Builder, member: Member) -> Iterator[tuple[Value, Value]]:
        """Each with its end, not yet bounded. The CPU passes over empty rows a vector at a time."""
        if k.target.is_gpu:
            for row in k.range(member.first, member.last):
                yield row, self.offset(k, row + 1)
            return
        rows, ends = (k.local(BATCH + BATCH_SPARE, self.type) for _ in range(2))
        for top in k.range(member.first, member.last, BATCH):
            offsets, count = self.offsets.of(self.type).at(top), k.var(0)
            for n, lanes in k.strips(0, k.min(member.last - top, BATCH), k.target.lanes(self.type)):
                numbers = k.iota(lanes, self.type) + n.to(self.type)
                end = offsets.at(n + 1).load(lanes)
                is_filled = end != offsets.at(n).load(lanes)
                rows.at(count).store(k.compress(numbers, is_filled))
                ends.at(count).store(k.compress(end, is_filled))
                count += k.count(is_filled)
            for n in k.range(0, count):
                yield top + rows[n].to(I64), ends[n].to(I64)

    def runs(
        self, k: Builder, first: Value, last: Value
    ) -> Iterator[tuple[Member, Value, Value, Value]]:
        """The entries from `first` to `last`, row by row: member, row, first entry and last."""
        with k.when(first < last):
            top, bottom = self.row_of(k, first), self.row_of(k, last - 1) + 1
            begin = k.var(first)
            for member in self.members_over(k, top, bottom):
                for row, end in self.filled_rows(k, member):
                    end = k.clamp(end, begin, last)
                    yield member, row, begin.get(), end
                    begin.set(end)

    def batches(self, k: Builder, first: Value, last: Value) -> Iterator[Batch]:
        """The same entries with their places spelled out, for loops that need no branch a row."""
        lanes = max(2 * k.target.lanes(I64), 4)
        rows, columns, tops = (k.local(BATCH + BATCH_SPARE, I64) for _ in range(3))
        for start in k.range(first, last, BATCH):
            count = k.min(last - start, BATCH)
            for member, row, begin, end in self.runs(k, start, start + count):
                spread = [(rows, row), (columns, member.left), (tops, member.top)]
                place = k.var(begin - start)
                with k.loop():  # the next row overwrites the excess, so most rows take one turn
                    for local, value in spread:
                        local.at(place).store(k.splat(value, lanes))
                    place += lanes
                    k.break_if(place >= end - start)
            for n, step in k.strips(0, count, lanes):
                column = columns.at(n).load(step) + self.index_of(start + n, step)
                columns.at(n).store(at_most(k, column, self.all_columns - 1))
            columns.at(count).store(k.constant(0, I64.vector(BATCH_SPARE)))
            yield Batch(start, count, rows, columns, tops)

    def _member_of(self, k: Builder, row: Value) -> Value:
        if self.starts is None:
            return k.min(row // k.max(self.rows, 1), self.members - 1)
        return first_where(k, 0, self.members - 1, lambda number: self._top(number + 1) > row)

    def _top(self, number: Value) -> Value:
        top: Value = number * self.rows if self.starts is None else self.starts.of(I64)[number]
        return top

    def _left(self, k: Builder, number: Value) -> Value:
        if self.starts is None:
            left: Value = number * self.columns
            return left
        return at_most(k, self.starts.of(I64)[self.members + 1 + number], self.all_columns - 1)


class Span(NamedTuple):
    """`count` positions, in runs of `share`: one for each task, or for each work-item."""

    count: Size
    share: Size

    @staticmethod
    def of(count: int, work: int) -> Span:
        """For the CPU's tasks."""
        return Span(count, larger(1, task_work(work) * count // larger(work, 1)))

    @property
    def tasks(self) -> int:
        return ceil_div(self.count, self.share)

    def bounds(self, k: Builder) -> tuple[Value, Value]:
        first = k.min((k.group * k.group_size + k.item) * self.share, self.count)
        return first, k.min(first + self.share, self.count)

    def positions(self, k: Builder) -> Iterator[Value]:
        return k.range(*self.bounds(k))

    def rows(self, k: Builder, *patterns: Structure) -> tuple[Value, Value]:
        """Whole rows, if each of the `patterns`' entries and each row's end is a position."""

        def row_from(position: Value) -> Value:
            def is_past(row: Value) -> Value:
                return sum((s.offset(k, row) for s in patterns), row) >= position

            return first_where(k, 0, patterns[0].all_rows, is_past)

        first, last = self.bounds(k)
        return row_from(first), row_from(last)


def plan_span(
    kernel: Callable[..., None], *arguments: Any, count: int, work: int, target: Target
) -> list[Step]:
    """`kernel(k, span, *arguments)` over `count` positions, on the CPU or a device."""
    if count == 0:
        return []
    if target.is_gpu:
        span = Span(count, 1)
        return [item_each(kernel, span, *arguments, count=count, target=target, work=work)]
    span = Span.of(count, work)
    return [Step.of(kernel, span, *arguments, groups=span.tasks, work=work)]


def store_before(k: Builder, stores: list[tuple[Pointer, Value]], at: Value, end: Value) -> None:
    """Whole vectors while they end before `end`: the next store overwrites their excess."""
    lanes = stores[0][1].type.lanes
    with k.when(at + lanes <= end, likely=True):
        for target, value in stores:
            target.at(at).store(value)
    if lanes > 1:
        with k.otherwise(), k.when(at < end):
            for target, value in stores:
                target.at(at).store(value, k.iota(lanes, I32) < (end - at).to(I32))


def made_dense(view: View, dtype: DType, site: Site, steps: list[Step]) -> View:
    """`view` as a contiguous array of `dtype`. If that takes a copy, it is added to `steps`."""
    if view.size == 0 or (view.is_dense and view.dtype == dtype):
        return view._replace(dtype=dtype)
    copy = site.scratch.array(view.shape, dtype)
    steps += (plan_copy if view.dtype == dtype else plan_conversion)(view, copy, site.target)
    return copy


class PatternOperation(Operation[P]):
    """One that reads or makes patterns, with no derivative. It defines `result` or `results`."""

    def result(self, how: P, operands: Sequence[Shaped]) -> Shaped:
        return self.results(how, operands)[0]

    def __call__(self, name: str, how: P, *operands: Array) -> Any:
        return invoke(spelled(name, self), (how,), operands)
