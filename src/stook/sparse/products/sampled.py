"""The sampled product: out[e] = x[row of e] . y[column of e], for each stored cell e.

Tasks take equal numbers of entries, whatever their rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from stook.core.operation import CACHE_LINE
from stook.ir import I64, Address, Builder, Fixed, Pointer, Size, Step, Target, Value
from stook.ir.recorded import larger, smaller
from stook.primitives.chains import CHAIN, chained
from stook.primitives.elements import Element
from stook.primitives.groups import item_lanes
from stook.primitives.loops import at_most, ceil_div
from stook.primitives.reductions import Reduction
from stook.segments.sources import outgrows_cache
from stook.sparse.pattern.structure import Span, Structure, plan_span

_UNROLLED_VECTORS = 8  # a longer dot product is a loop
_MAX_LANES = 16  # as many dot products are traced side by side
_AHEAD = 16
_ENTRY_WORK = 64


class Factors(NamedTuple):
    """Contiguous arrays. A complex number counts as two of the reduction's type."""

    x: Address
    y: Address  # a row for each column of the pattern
    element: Element
    out: Address
    depth: Size
    block_height: Fixed
    block_width: Fixed
    x_stride: Size  # in bytes, from one copy of the pattern to the next
    y_stride: Size
    reduction: Reduction
    is_long: bool = False  # a lane has more terms than one chain should add

    @property
    def cells(self) -> int:
        return self.block_height * self.block_width


def plan_sampled(s: Structure, job: Factors, copies: int, target: Target) -> list[Step]:
    count, row_bytes = copies * s.count, job.depth * job.element.bytes
    work = count * job.cells * (row_bytes + _ENTRY_WORK)
    if target.is_gpu or job.depth == 0:
        lanes = 2 if job.reduction.is_complex else item_lanes(target, job.element.bytes, job.depth)
        return plan_span(dot_cells, s, job, Fixed(lanes), count=count, work=work, target=target)
    widest = smaller(
        larger(target.lanes(job.reduction.type), job.reduction.least_lanes), _MAX_LANES
    )
    lanes = smaller(widest, 1 << (job.depth.bit_length() - 1))
    if job.depth % lanes == 0 and job.depth <= lanes * _UNROLLED_VECTORS:
        job = job._replace(depth=Fixed(job.depth))
    job = job._replace(is_long=bool(job.depth > lanes * CHAIN))
    prefetches = outgrows_cache(s.all_columns * job.block_width * row_bytes, target)
    arguments = (s, job, Fixed(lanes), prefetches)
    return plan_span(dot_rows, *arguments, count=count, work=work, target=target)


def dot_cells(k: Builder, span: Span, s: Structure, job: Factors, lanes: Fixed) -> None:
    """One cell at a time."""
    unit, size = job.reduction.least_lanes, job.element.bytes
    for x, y, out, first, last in _own_copies(k, span, s, job):
        for member, row, begin, end in s.runs(k, first, last):
            for cell in k.range(begin * job.cells, end * job.cells):
                top = row * job.block_height + cell // job.block_width % job.block_height
                left = s.column(k, member, cell // job.cells) * job.block_width
                left = left + cell % job.block_width
                total = k.var(k.constant(0, job.reduction.type.vector(lanes)))
                for place in chained(k, [total], 0, job.depth, lanes):
                    a = job.element.load(x + (top * job.depth + place) * size, lanes)
                    b = job.element.load(y + (left * job.depth + place) * size, lanes)
                    total.set(job.reduction.include(k, total, (a, b)))
                out.at(cell * unit).store(total if lanes == unit else k.fold(Value.__add__, total))


def dot_rows(
    k: Builder, span: Span, s: Structure, job: Factors, lanes: Fixed, prefetches: bool
) -> None:
    """A vector's worth of cells at a time, across row ends: their sums share their shuffles."""
    unit, row_bytes = job.reduction.least_lanes, job.depth * job.element.bytes
    group = lanes // unit
    for x, y, out, first, last in _own_copies(k, span, s, job):
        for start, count, tops, lefts, _ in s.batches(k, first, last):
            for place, step in k.strips(0, count, k.target.lanes(I64)):  # to offsets in bytes
                top = at_most(k, tops.at(place).load(step), s.all_rows - 1)
                tops.at(place).store(top * (job.block_height * row_bytes))
                lefts.at(place).store(lefts.at(place).load(step) * (job.block_width * row_bytes))
            tops.at(count).store(k.constant(0, I64.vector(group)))
            for cell in k.range(0, count * job.cells, group):
                totals = []
                for number in range(group):
                    entry, within = (cell + number) // job.cells, (cell + number) % job.cells
                    a = x + (tops[entry] + within // job.block_width * row_bytes)
                    b = y + (lefts[entry] + within % job.block_width * row_bytes)
                    later = y + (lefts[entry + _AHEAD] + within % job.block_width * row_bytes)
                    totals.append(_dot(k, job, a, b, lanes, later if prefetches else None))
                sums = job.reduction.fold_each(k, totals)
                target, rest = out.at((start * job.cells + cell) * unit), count * job.cells - cell
                with k.when(rest >= group, likely=True):
                    target.store(sums)
                if group > 1:
                    with k.otherwise():
                        target.store(sums, k.iota(lanes) < rest * unit)


def _own_copies(
    k: Builder, span: Span, s: Structure, job: Factors
) -> Iterator[tuple[Pointer, Pointer, Pointer, Value, Value]]:
    """For each copy that the span meets: its x, y and out, and its first entry and last."""
    first, last = span.bounds(k)
    for copy in k.range(first // s.count, (last + s.count - 1) // s.count):
        before = copy * s.count
        out = job.out.of(job.reduction.type).at(before * (job.cells * job.reduction.least_lanes))
        x, y = job.x + copy * job.x_stride, job.y + copy * job.y_stride
        yield x, y, out, k.max(first - before, 0), k.min(last - before, s.count)


def _dot(
    k: Builder, job: Factors, a: Pointer, b: Pointer, lanes: int, later: Pointer | None
) -> Value:
    """Its lanes are still to be summed."""
    size, zero = job.element.bytes, k.constant(0, job.reduction.type.vector(lanes))
    total, is_unrolled = k.var(zero), isinstance(job.depth, Fixed)

    def with_products(place: Size) -> Value:
        left, right = (job.element.load(row + place * size, lanes) for row in (a, b))
        return job.reduction.include(k, total, (left, right))

    vectors_a_line = ceil_div(CACHE_LINE, lanes * size)
    whole = job.depth & -lanes
    loop = partial(chained, k, [total]) if job.is_long else k.range
    for place in range(0, whole, lanes) if is_unrolled else loop(0, whole, lanes):
        if later is not None and not (is_unrolled and place // lanes % vectors_a_line):
            (later + place * size).prefetch()
        total.set(with_products(place))
    if later is not None:
        (later + (job.depth * size - 1)).prefetch()
    if not is_unrolled:
        with k.when(whole < job.depth):  # the last vector moves left, and its first lanes repeat
            counting = job.reduction.type.as_kind("int")
            is_new = k.iota(lanes, counting) >= (whole + lanes - job.depth).to(counting)
            total.set(k.select(is_new, with_products(job.depth - lanes), total))
    return total.get()
