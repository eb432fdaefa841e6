"""Merging the rows of two patterns: count, then write. Which side is next is never a branch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stook.ir import I64, Address, Builder, Size, Step, Type, Value
from stook.ir.values import Variable
from stook.primitives.loops import ceil_div, first_where, task_work
from stook.sparse.kernels.compressing import sum_counts
from stook.sparse.kernels.walking import Structure, at_most

_STEP_WORK = 64


class Merge(NamedTuple):
    a: Structure
    b: Structure
    needs_both: bool  # an intersection; else a union


class _Row(NamedTuple):
    """What is left of one row on each side."""

    number: Value
    i: Variable
    a_end: Value
    j: Variable
    b_end: Value

    def meetings(self, k: Builder, job: Merge) -> Iterator[tuple[Value, Value, Value]]:
        """Until one side ends: the least index left, and whether a and b have it."""
        with k.loop():
            k.break_if((self.i >= self.a_end) | (self.j >= self.b_end))
            left, right = job.a.index_of(self.i), job.b.index_of(self.j)
            yield k.min(left, right), left <= right, right <= left
            self.i.set(self.i + (left <= right).to(I64))
            self.j.set(self.j + (right <= left).to(I64))


def plan_merge_counts(job: Merge, offsets: Address) -> list[Step]:
    rows = job.a.all_rows
    scan = Step.of(sum_counts, offsets, rows, groups=1, work=8 * rows)
    return [_step(count_merged, job, offsets), scan]


def plan_merge(
    job: Merge, counted: Address, out: Structure, sources: tuple[Address, Address], type: Type
) -> list[Step]:
    return [_step(write_merged, job, counted, out, sources, type)]


def _step(kernel: Callable[..., None], job: Merge, *arguments: Any) -> Step:
    """Tasks take whole rows, with equal shares of the entries and row ends together."""
    steps = job.a.count + job.b.count + job.a.all_rows
    share = task_work(steps * _STEP_WORK) // _STEP_WORK
    groups = max(1, ceil_div(steps, share))
    return Step.of(kernel, job, share, *arguments, groups=groups, work=steps * _STEP_WORK)


def _own_rows(k: Builder, job: Merge, share: Size) -> Iterator[_Row]:
    a, b = job.a, job.b

    def row_after(steps: Value) -> Value:
        return first_where(k, 0, a.all_rows, lambda r: a.offset(k, r) + b.offset(k, r) + r >= steps)

    for row in k.range(row_after(k.group * share), row_after((k.group + 1) * share)):
        i, j = k.var(a.offset(k, row)), k.var(b.offset(k, row))
        yield _Row(row, i, a.offset(k, row + 1), j, b.offset(k, row + 1))


def count_merged(k: Builder, job: Merge, share: Size, offsets: Address) -> None:
    for row in _own_rows(k, job, share):
        entries, shared = row.a_end - row.i + row.b_end - row.j, k.var(0)
        for _, in_a, in_b in row.meetings(k, job):
            shared += (in_a & in_b).to(I64)
        offsets.of(I64)[row.number] = shared if job.needs_both else entries - shared


def write_merged(
    k: Builder,
    job: Merge,
    share: Size,
    counted: Address,
    out: Structure,
    sources: tuple[Address, Address],
    type: Type,
) -> None:
    a, b, place = job.a, job.b, k.var(0)

    def write(index: Value, *positions: Value) -> None:
        out.indices.of(out.type)[place] = index.to(out.type)
        for source, position in zip(sources, positions, strict=True):
            source.of(type)[place] = position.to(type)

    with k.when(k.group == 0):
        out.offsets.of(out.type)[0] = 0
    for row in _own_rows(k, job, share):
        begin, end = (at_most(k, counted.of(I64)[row.number + n], out.count) for n in range(2))
        out.offsets.of(out.type)[row.number + 1] = end.to(out.type)
        place.set(begin)
        for index, in_a, in_b in row.meetings(k, job):
            k.break_if(place >= end)
            write(index, k.select(in_a, row.i, a.count), k.select(in_b, row.j, b.count))
            place += (in_a & in_b).to(I64) if job.needs_both else 1
        if not job.needs_both:
            for entry in k.range(row.i, k.min(row.a_end, row.i + end - place)):
                write(a.index_of(entry), entry, b.count)
                place += 1
            for entry in k.range(row.j, k.min(row.b_end, row.j + end - place)):
                write(b.index_of(entry), a.count, entry)
                place += 1
