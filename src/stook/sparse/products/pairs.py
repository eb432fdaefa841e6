"""Sparse times sparse (SpGEMM), row by row (Gustavson's method): count, then multiply.

A task sums a row in a table with a place for each column. A row's sums are always taken in the
same order, so the tasks may follow the number of threads. Derivatives stay on the three patterns.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stook.core import intake
from stook.core.autograd import autocast
from stook.core.operation import (
    Saved,
    Scratch,
    Shaped,
    Site,
    Tensor,
    View,
    dtype_named,
)
from stook.core.public import profiled_as
from stook.ir import F64, I64, Address, Builder, Pointer, Size, Step, Type, Value, Variable
from stook.ir.recorded import larger, smaller
from stook.primitives.chains import CHAIN
from stook.primitives.elements import dtype_holding, index_dtype
from stook.primitives.loops import at_most, ceil_div
from stook.primitives.rank_sort import OVERREAD, Run, sort_run
from stook.primitives.reductions import Reduction, wide
from stook.primitives.scan import plan_scan
from stook.runtime import environment
from stook.runtime.cpu.threads import get_num_threads
from stook.runtime.program import Program
from stook.sparse.convert.assembly import reformatted
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import CSR, Format, Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern
from stook.sparse.pattern.structure import (
    PatternOperation,
    Span,
    Structure,
    index_type,
    made_dense,
)
from stook.sparse.products.operation import (
    Bilinear,
    as_gradient,
    doubled,
    reduction_in,
    summed_dtype,
)
from stook.sparse.select.members import with_one_batch

_NAME = "matmul"
# The tables have a place for each column. Past so many for each entry, the unused ones are dropped.
TABLE_COLUMNS, _COLUMNS_AN_ENTRY = 1 << 20, 4
MIN_TASK_PRODUCTS = 1 << 13
_TASKS_A_THREAD = 8  # more even out the rows' costs, but each clears tables of its own
_PRODUCTS_A_COLUMN = 8  # which should be a small part of its work
# A row's n columns are put in order by a scan of the table if they span less than n times
# n / 4, or n times this. Otherwise sorting them is faster.
_SCANNED_SPAN = 128
_PRODUCT_WORK = 64

Meetings = Callable[[], Iterator[tuple[Value, Value, Value]]]


class Pairing(NamedTuple):
    layouts: tuple[Layout, ...]  # of a, b and perhaps their product c
    dtype: str = ""
    entries: int = 0  # of the result
    wanted: str = "c"

    def structures(self, arrays: Sequence[View]) -> list[Structure]:
        size = self.layouts[0].arrays
        return [Structure.of(each, arrays[size * n :]) for n, each in enumerate(self.layouts)]


class Triple(NamedTuple):
    """c = a @ b: three patterns, and their contiguous values."""

    a: Structure
    b: Structure
    c: Structure
    a_values: Address
    b_values: Address
    c_values: Address
    reduction: Reduction

    @staticmethod
    def of(patterns: Sequence[Structure], values: Sequence[View]) -> Triple:
        (a, b, c), (x, y, z) = patterns, values
        return Triple(a, b, c, x.buffer, y.buffer, z.buffer, reduction_in(z.dtype))

    @property
    def item(self) -> Type:
        return self.reduction.type.vector(self.reduction.least_lanes)


def _products(a: Structure, b: Structure) -> int:
    """With a step for each entry and row of a; if b's rows were all alike."""
    products: int = a.count + a.all_rows + a.count * b.count // larger(b.all_rows, 1)
    return products


class _Tasks(NamedTuple):
    count: Size
    work: Size
    span: Span
    size: Size  # of each of a task's tables
    marks: Address  # for each column, the last row that had it
    type: Type  # can hold any row of a and any column of b

    @staticmethod
    def of(a: Structure, b: Structure, scratch: Scratch) -> _Tasks:
        steps, products, threads = a.count + a.all_rows, _products(a, b), get_num_threads()
        turns = products // (threads * _PRODUCTS_A_COLUMN * b.columns + 1) + 1
        count = larger(
            1, smaller(threads * smaller(turns, _TASKS_A_THREAD), products // MIN_TASK_PRODUCTS)
        )
        size = ceil_div(b.columns, OVERREAD) * OVERREAD + OVERREAD
        marks = scratch.array((count, size), index_dtype(a.all_rows, 2 * b.columns))
        span = Span(steps, ceil_div(steps, count))
        return _Tasks(count, products * _PRODUCT_WORK, span, size, marks.buffer, index_type(marks))

    def table(self, k: Builder, address: Address, type: Type, fill: int | None = None) -> Pointer:
        table: Pointer = address.of(type).at(k.group * self.size)
        if fill is not None:
            scalars = table.of(type.scalar)
            for place, lanes in k.strips(0, self.size * type.lanes, k.target.lanes(type)):
                scalars.at(place).store(k.constant(fill, type.scalar.vector(lanes)))
        return table


def _pairs_of_rows(
    k: Builder, a: Structure, b: Structure, top: Value, bottom: Value
) -> Iterator[tuple[Value, Meetings]]:
    """Each row of a, with its entries, and the first and last of b's that each of those meets."""

    def meetings() -> Iterator[tuple[Value, Value, Value]]:
        for entry in k.range(a.offset(k, row), a.offset(k, row + 1)):
            inner = a.column(k, member, entry)
            yield entry, b.offset(k, inner), b.offset(k, inner + 1)

    for member in a.members_over(k, top, bottom):
        for row in k.range(member.first, member.last):
            yield row, meetings


def _lie_in_order(k: Builder, b: Structure, meetings: Meetings) -> tuple[Value, Value]:
    """Whether each row of b that is met lies right of the one before; and if so, their entries.

    Then there is nothing to sum or sort, as in a product with a diagonal or a selection of rows.
    """
    count, previous, is_in_order = k.var(0), k.var(-1), k.var(k.constant(0) == 0)
    for _, first, last in meetings():
        with k.when(first < last):
            is_in_order.set(b.index_of(first) > previous)
            previous.set(b.index_of(last - 1))
            count += last - first
        k.break_if(~is_in_order)
    return is_in_order.get(), count.get()


class PairCounts(PatternOperation[Pairing]):
    """The offsets of a @ b, as int64."""

    name = "sparse_pair_counts"
    measures = True

    def result(self, how: Pairing, operands: Sequence[Shaped]) -> Shaped:
        return Shaped(operands[0].shape, kinds.INT64)

    def program(self, how: Pairing, site: Site) -> Program:
        (a, b), offsets = how.structures(site.operands), site.result.buffer
        own = _Tasks.of(a, b, site.scratch)
        return [
            Step.of(count_pairs, a, b, own, offsets, groups=own.count, work=own.work),
            *plan_scan(offsets, a.all_rows, I64, site.scratch, site.target),
        ]


def count_pairs(k: Builder, a: Structure, b: Structure, own: _Tasks, offsets: Address) -> None:
    marks = own.table(k, own.marks, own.type, fill=-1)
    for row, meetings in _pairs_of_rows(k, a, b, *own.span.rows(k, a)):
        is_in_order, entries = _lie_in_order(k, b, meetings)
        count, mark = k.var(k.select(is_in_order, entries, 0)), row.to(own.type)
        with k.when(~is_in_order):
            for _, first, last in meetings():
                for other in k.range(first, last):
                    column = at_most(k, b.index_of(other), b.columns - 1)
                    count += (marks[column] != mark).to(I64)
                    marks[column] = mark
        offsets.of(I64)[row] = count


class PairProduct(PatternOperation[Pairing]):
    """The indices and values of a @ b, from their values, its offsets and their arrays."""

    name = "sparse_pair_product"

    def results(self, how: Pairing, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        return [Shaped((how.entries,), t) for t in (operands[2].dtype, dtype_named(how.dtype))]

    def program(self, how: Pairing, site: Site) -> Program:
        (*factors, offsets), (indices, out), steps = site.operands[:3], site.results, list[Step]()
        values = [made_dense(each, out.dtype, site, steps) for each in factors]
        a, b = how.structures(site.operands[3:])
        c = Structure.of(Layout.uniform(1, a.all_rows, b.columns), [offsets, indices])
        triple, own = Triple.of([a, b, c], [*values, out]), _Tasks.of(a, b, site.scratch)

        def tables(type: Type) -> Address:
            return site.scratch.array(
                (own.count, own.size, type.lanes), dtype_holding(type.scalar)
            ).buffer

        sums = tuple(map(tables, dict.fromkeys([triple.item, wide(triple.item)])))
        arguments = (triple, own, sums, tables(own.type), tables(own.type))
        return [*steps, Step.of(multiply_pairs, *arguments, groups=own.count, work=own.work)]


def multiply_pairs(
    k: Builder,
    triple: Triple,
    own: _Tasks,
    tables: tuple[Address, ...],
    found: Address,
    ordered: Address,
) -> None:
    """A second of the `tables` is for long rows of float32, which are summed in float64."""
    a, b, c, item = triple.a, triple.b, triple.c, triple.item
    marks, sums = own.table(k, own.marks, own.type, fill=-1), own.table(k, tables[0], item, fill=0)
    found, ordered = own.table(k, found, own.type), own.table(k, ordered, own.type)

    def terms(
        meetings: Meetings, count: Variable, mark: Value
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Each one's column, whether it is the first there, and its two factors."""
        for entry, first, last in meetings():
            weight = triple.a_values.of(item)[entry]
            for other in k.range(first, last):
                column = at_most(k, b.index_of(other), b.columns - 1)
                found[count] = column.to(own.type)  # kept only if it is new
                is_new = marks[column] != mark
                count += is_new.to(I64)
                marks[column] = mark
                yield column, is_new, weight, triple.b_values.of(item)[other]

    def sum_in_table(row: Value, meetings: Meetings) -> None:
        count, mark = k.var(0), row.to(own.type)
        is_short = (a.offset(k, row + 1) - a.offset(k, row) <= CHAIN) | (len(tables) == 1)
        with k.when(is_short, likely=True):
            for column, _, weight, value in terms(meetings, count, mark):
                sums[column] = triple.reduction.include(k, sums[column], (weight, value))
        if len(tables) > 1:
            with k.otherwise():
                doubles = own.table(k, tables[1], wide(item))
                for column, is_new, weight, value in terms(meetings, count, mark):
                    term = triple.reduction.include(k, k.constant(0, item), (weight, value))
                    doubles[column] = k.select(is_new, 0, doubles[column]) + term.to(F64)
                    sums[column] = doubles[column].to(item.scalar)
        begin = c.offset(k, row)
        k.fail_if(begin + count > c.count)
        _order_columns(k, found, ordered, count.get(), marks, mark)
        for place in k.range(0, count):
            column = ordered[place].to(I64)
            c.indices.of(c.type)[begin + place] = column.to(c.type)
            triple.c_values.of(item)[begin + place], sums[column] = sums[column], 0

    for row, meetings in _pairs_of_rows(k, a, b, *own.span.rows(k, a)):
        is_in_order, entries = _lie_in_order(k, b, meetings)
        with k.when(is_in_order):
            k.fail_if(c.offset(k, row) + entries > c.count)
            _lay_end_to_end(k, triple, meetings, k.var(c.offset(k, row)))
        with k.otherwise():
            sum_in_table(row, meetings)


def _lay_end_to_end(k: Builder, triple: Triple, meetings: Meetings, place: Variable) -> None:
    b, c, item = triple.b, triple.c, triple.item
    for entry, first, last in meetings():
        for other in k.range(first, last):
            term = triple.a_values.of(item)[entry], triple.b_values.of(item)[other]
            c.indices.of(c.type)[place] = b.index_of(other).to(c.type)
            triple.c_values.of(item)[place] = triple.reduction.include(k, k.constant(0, item), term)
            place += 1


def _order_columns(
    k: Builder, found: Pointer, ordered: Pointer, count: Value, marks: Pointer, mark: Value
) -> None:
    type, lanes = found.element, k.target.lanes(found.element)
    low, high = k.var(0), k.var(-1)
    with k.when(count > 2 * lanes):
        least, most = k.var(found.load(lanes)), k.var(found.load(lanes))
        for place in k.range(lanes, count, lanes):
            columns = found.at(k.min(place, count - lanes)).load(lanes)
            least.set(k.min(least, columns))
            most.set(k.max(most, columns))
        low.set(k.fold(k.min, least).to(I64))
        high.set(k.fold(k.max, most).to(I64))
    with k.when((high - low).below(count * k.min(count >> 2, _SCANNED_SPAN))):
        cursor = k.var(0)
        for column in k.range(low & -lanes, high + 1, lanes):
            is_marked = marks.at(column).load(lanes) == mark
            ordered.at(cursor).store(k.compress(k.iota(lanes, type) + column.to(type), is_marked))
            cursor += k.count(is_marked)
    with k.otherwise():
        sort_run(k, Run(found), Run(ordered), count, may_repeat=False)


class Contraction(Bilinear[Pairing]):
    """Of the values of a, b and c, the `wanted` ones from the other two.

    All three are derivatives of the sum of a[i, k] * b[k, j] * c[i, j], so they are closed under
    differentiation.
    """

    name = "sparse_contraction"

    def result(self, how: Pairing, operands: Sequence[Shaped]) -> Shaped:
        indices = operands[3 + how.layouts[0].arrays * "abc".index(how.wanted)]
        return Shaped(indices.shape, dtype_named(how.dtype))

    def program(self, how: Pairing, site: Site) -> Program:
        out, steps = site.result, list[Step]()
        values = [made_dense(each, out.dtype, site, steps) for each in site.operands[:2]]
        values.insert("abc".index(how.wanted), out)
        triple = Triple.of(how.structures(site.operands[2:]), values)
        count, products = triple.a.count + triple.a.all_rows, _products(triple.a, triple.b)
        # Every row of a adds to the same rows of b, so one task does that, in order.
        tasks = 1 if how.wanted == "b" else larger(1, products // MIN_TASK_PRODUCTS)
        arguments = (Span(count, ceil_div(count, tasks)), triple, how.wanted)
        return [
            *steps,
            Step.of(contract_triple, *arguments, groups=tasks, work=products * _PRODUCT_WORK),
        ]

    def vjp(self, how: Pairing, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        names, found = "abc".replace(how.wanted, ""), [None, None]
        for slot in (0, 1):
            if saved.wanted[slot]:
                known = {how.wanted: gradient, names[1 - slot]: saved.operands[1 - slot].conj()}
                values = [known[name] for name in sorted(known)]
                change = self(how._replace(wanted=names[slot]), *values, *saved.operands[2:])
                found[slot] = as_gradient(change, saved.shapes[slot])
        return found

    def batch(
        self, how: Pairing, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        columns = [
            each if is_batched else [each] * size
            for each, is_batched in zip(operands, batched, strict=True)
        ]
        return sys.modules["torch"].stack([self(how, *call) for call in zip(*columns, strict=True)])


def contract_triple(k: Builder, span: Span, triple: Triple, wanted: str) -> None:
    a, b, c = triple.a, triple.b, triple.c
    top, bottom = span.rows(k, a)
    values = dict(zip("abc", (each.of(triple.item) for each in triple[3:6]), strict=True))
    own = {"a": a, "c": c}.get(wanted)
    cleared = (0, b.count) if own is None else (own.offset(k, top), own.offset(k, bottom))
    for place in k.range(*cleared):
        values[wanted][place] = 0
    for row, meetings in _pairs_of_rows(k, a, b, top, bottom):
        begin, end = c.offset(k, row), c.offset(k, row + 1)
        for entry, first, last in meetings():
            for other in k.range(first, last):
                place = c.find(k, begin, end, b.index_of(other))
                with k.when(place < end):
                    places = zip(values.items(), (entry, other, place), strict=True)
                    terms = {name: array.at(at) for (name, array), at in places}
                    total = terms.pop(wanted)
                    factors = (term.load() for term in terms.values())
                    total.store(triple.reduction.include(k, total.load(), tuple(factors)))


_COUNTS, _PRODUCT, _CONTRACT = PairCounts(), PairProduct(), Contraction()


@untraced
@profiled_as("matmul")
def multiply_sparse(a: Matrices, b: Matrices) -> Matrices:
    """In a's format. An entry is stored wherever two meet, even if their sum is zero."""
    kinds.need_cpu("a @ b", a.values, b.values)
    if a.dense_shape or b.dense_shape:
        raise ValueError(
            f"{_NAME}: shapes {a.shape} and {b.shape} have dense axes; a product needs none"
        )
    values = autocast.cast(_NAME, "lower", (a.values, b.values))
    a, b = with_one_batch(_NAME, a.holding(values[0]), b.holding(values[1]))
    if a.is_packed:
        left, right = np.asarray(a.sizes), np.asarray(b.sizes)
        sizes = np.stack([left[:, 0], right[:, 1]], axis=1)
        if (unfit := np.flatnonzero(left[:, 1] != right[:, 0])).size:
            one, other = (tuple(each[unfit[0]].tolist()) for each in (left, right))
            raise ValueError(f"{_NAME}: in member {unfit[0]}, {one} cannot multiply {other}")
    elif a.largest[1] != b.largest[0]:
        raise ValueError(f"{_NAME}: a matrix of shape {a.largest} cannot multiply {b.largest}")
    shape = sizes if a.is_packed else (a.largest[0], b.largest[1])
    frame = Frame.of(_NAME, a.layout.members, shape, (), a.by_columns)
    factors = (b.mT, a.mT) if a.by_columns else (a, b)
    parts = _multiply_rows(frame, *(reformatted(_NAME, each, CSR) for each in factors))
    block = (a.layout.height, b.layout.width) if a.layout.block else ()
    return reformatted(_NAME, a.on(*parts), Format(a.by_columns, block))


def _multiply_rows(frame: Frame, a: Matrices, b: Matrices) -> tuple[Pattern, Tensor]:
    dtype = kinds.promoted(_NAME, a.values, b.values)
    layout, arrays, used = b.pattern.layout, b.pattern.arrays, None
    if layout.columns > max(TABLE_COLUMNS, _COLUMNS_AN_ENTRY * b.pattern.count):
        used, narrowed = np.unique(b.pattern.indices, return_inverse=True)
        layout = layout._replace(columns=len(used))
        arrays = (arrays[0], narrowed.astype(used.dtype), *arrays[2:])
    how, arrays = Pairing((a.pattern.layout, layout)), a.pattern.arrays + arrays
    entry_bytes = dtype.itemsize + 4  # or more, with its index
    room = environment.memory_bytes() // entry_bytes
    _check_room(_least_entries(a.pattern, b.pattern, room), room)  # counting them might not end
    counted = _COUNTS(_NAME, how, *arrays)
    _check_room(int(counted[-1]), room)
    how = Pairing(how.layouts, kinds.name_of(summed_dtype(dtype)), int(counted[-1]))
    needs_rules = intake.needs_rules(a.values, b.values)
    data = [
        np.zeros(each.pattern.count, how.dtype) if needs_rules else kinds.plain(_NAME, each.values)
        for each in (a, b)
    ]
    offsets = kinds.converted(counted, layout.index_dtype(how.entries))
    indices, values = _PRODUCT(_NAME, how, *data, offsets, *arrays)
    c = Pattern.of(frame, offsets, indices if used is None else used[indices])
    if needs_rules:
        patterns = (a.pattern, b.pattern, c)
        tensors = [t for each in patterns for t in each.operands(a.values, b.values)]
        how = Pairing(tuple(each.layout for each in patterns), kinds.name_of(doubled(dtype)))
        values = _CONTRACT(how, a.values, b.values, *tensors)
    else:
        values = kinds.as_kind_of(b.values if intake.is_tensor(b.values) else a.values, values)
    return c, kinds.converted(values, dtype)


def _least_entries(a: Pattern, b: Pattern, room: int) -> int:
    """A lower bound on those of a @ b, in linear time; 0 if they surely fit in `room`."""
    if min(a.layout.all_rows * b.layout.columns, a.count * b.count) <= room:
        return 0
    lengths = np.diff(b.offsets)
    if a.count * int(lengths.max()) <= room:
        return 0
    met = lengths[a.coordinates(False, ((0, 0, 1),))[0]]
    # A row is as long as any row of b that it meets,
    longest = np.maximum.reduceat(met, a.offsets[:-1][np.diff(a.offsets) > 0]).sum(dtype=float)
    if longest > room or (terms := met.sum(dtype=float)) <= room:
        return int(longest)
    # and no entry has more terms than its column of b has entries.
    return int(terms // np.unique(b.indices, return_counts=True)[1].max())


def _check_room(entries: int, room: int) -> None:
    if entries > room:
        raise MemoryError(
            f"{_NAME}: the product has at least {entries:,} entries, but memory holds {room:,}"
        )
