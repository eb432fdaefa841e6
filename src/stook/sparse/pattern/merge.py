"""The union, or the intersection, of two patterns: count each row, then write it.

A row is merged a vector at a time, with no branch for each entry: lane d finds by bisection how
many of the first d entries come from a (the merge path).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core.operation import Array, Shaped, Site, View
from stook.indexing.api import take
from stook.ir import Address, Builder, Step, Type, Value
from stook.primitives.scan import plan_scan
from stook.primitives.sort import Cargo
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Matrices
from stook.sparse.pattern.pattern import Pattern
from stook.sparse.pattern.structure import (
    PatternOperation,
    Span,
    Structure,
    cargo_of,
    index_type,
    plan_span,
)

_STEP_WORK = 128


class Merging(NamedTuple):
    layout: Layout
    needs_both: bool  # an intersection; else a union
    entries: int  # of the result or, until they are counted, the most that it can have


class Merge(NamedTuple):
    a: Structure
    b: Structure
    needs_both: bool

    @staticmethod
    def of(how: Merging, arrays: Sequence[View]) -> Merge:
        a, b = (Structure.of(how.layout, arrays[n:]) for n in (0, how.layout.arrays))
        return Merge(a, b, how.needs_both)

    @property
    def type(self) -> Type:
        """One that holds the indices of both."""
        return max(self.a.type, self.b.type, key=lambda type: type.bits)

    def plan(self, site: Site, kernel: Callable[..., None], *arguments: Any) -> list[Step]:
        count = self.a.count + self.b.count + self.a.all_rows
        work = count * _STEP_WORK
        return plan_span(kernel, self, *arguments, count=count, work=work, target=site.target)


class MergeCounts(PatternOperation[Merging]):
    """The result's offsets."""

    name = "sparse_merge_counts"
    measures = True

    def result(self, how: Merging, operands: Sequence[Shaped]) -> Shaped:
        return Shaped(operands[0].shape, how.layout.index_dtype(how.entries))

    def program(self, how: Merging, site: Site) -> list[Step]:
        offsets, type = site.result.buffer, index_type(site.result)
        return [
            *Merge.of(how, site.operands).plan(site, count_merged, offsets, type),
            *plan_scan(offsets, how.layout.all_rows, type, site.scratch, site.target),
        ]


class MergedEntries(PatternOperation[Merging]):
    """Given the result's offsets: its indices, and a's and b's values there, or else positions.

    A side that lacks an entry gives 0, or one past its last position.
    """

    name = "sparse_merged_entries"

    def results(self, how: Merging, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        offsets, values = operands[0], operands[1 + 2 * how.layout.arrays :]
        return [
            Shaped((how.entries,), each.dtype) for each in (offsets, *(values or [offsets] * 2))
        ]

    def program(self, how: Merging, site: Site) -> list[Step]:
        (offsets, *arrays), (indices, *moved) = site.operands, site.results
        out = Structure.of(how.layout, [offsets, indices, *arrays[2:]])
        values = arrays[2 * how.layout.arrays :]
        cargos = tuple(cargo_of(values[n:], moved[n]) for n in (0, 1))
        return Merge.of(how, arrays).plan(site, write_merged, out, cargos)


_COUNTS, _ENTRIES = MergeCounts(), MergedEntries()


def merged(
    name: str, a: Matrices, b: Matrices, needs_both: bool, may_pad: bool = False
) -> tuple[Pattern, Array, Array]:
    """With a's values on it, and b's: zeros, where that side lacks an entry.

    A union that `may_pad` is not counted first. Its rows end in entries that neither side has,
    which the caller must drop.
    """
    layout, arrays = a.pattern.layout, a.pattern.arrays + b.pattern.arrays
    how = Merging(layout, needs_both, a.pattern.count + b.pattern.count)
    if may_pad:
        offsets = np.add(
            a.pattern.offsets, b.pattern.offsets, dtype=layout.index_dtype(how.entries)
        )
    else:
        offsets = _COUNTS(name, how, *arrays)
    how, values = Merging(layout, needs_both, int(offsets[-1])), kinds.carried(a.values, b.values)
    indices, left, right = _ENTRIES(name, how, offsets, *arrays, *values)
    if not values:
        left, right = take(a.values, left, 0, mode="fill"), take(b.values, right, 0, mode="fill")
    return Pattern.of(a.pattern.frame, offsets, indices), left, right


class _Stretch(NamedTuple):
    """A vector of a row's entries in order. One that both sides have takes two lanes."""

    are_kept: Value
    indices: Value
    firsts: tuple[Value, Value]  # the entry of a, and of b, at which it begins
    steps: tuple[Value, Value]  # from those to each lane's; -1 where the side lacks it


def _before(k: Builder, vector: Value) -> Value:
    """Each lane's left neighbour. The first stays."""
    return k.shuffle(vector, [0, *range(vector.type.lanes - 1)])


def _merge_path(k: Builder, left: Value, right: Value) -> tuple[Value, Value]:
    """For each lane of the merged order, how many of `left` come before it, and of `right`.

    Two common cases need no bisection: equal vectors, and just one of `right`, as in a diagonal.
    """
    lanes = left.type.lanes
    lane = k.iota(lanes, left.type.scalar)
    from_left, from_right = k.var(lane), k.var(lane)
    with k.when(k.any(left != right)):
        first, second = (k.shuffle(right, [n % lanes] * lanes) for n in (0, 1))
        from_left.set(k.select((lane > 0) & (_before(k, left) > first), lane - 1, lane))
        with k.when(k.any(left > second)):
            from_left.set(k.constant(0, lane.type))
            for bit in reversed(range(lanes.bit_length() - 1)):
                more = from_left + (1 << bit)
                precedes = k.permute(left, more - 1) <= k.permute(right, lane - more)
                from_left.set(k.select(precedes & (more <= lane), more, from_left))
        from_right.set(lane - from_left)
    return from_left.get(), from_right.get()


def _stretches(k: Builder, job: Merge, row: Value) -> Iterator[_Stretch]:
    a, b, type = job.a, job.b, job.type
    lanes, past = k.target.lanes(type), (1 << type.bits - 1) - 1
    lane, i, j = k.iota(lanes, type), k.var(a.offset(k, row)), k.var(b.offset(k, row))
    a_end, b_end = a.offset(k, row + 1), b.offset(k, row + 1)

    def upcoming(s: Structure, first: Value, end: Value) -> Value:
        """After the row's end they are `past`, which no index reaches."""
        is_own = lane < (end - first).to(type)
        return k.select(is_own, s.indices.of(s.type).at(first).load(lanes, is_own).to(type), past)

    def all_before(own: Value, other: Value) -> Value:
        return k.count(own < k.shuffle(other, [0] * lanes)) == lanes

    with k.loop():
        k.break_if((k.min if job.needs_both else k.max)(a_end - i, b_end - j) <= 0)
        left, right = upcoming(a, i, a_end), upcoming(b, j, b_end)
        all_a, all_b = all_before(left, right), all_before(right, left)
        with k.when(all_a | all_b):
            if not job.needs_both:
                steps = k.select(all_a, lane, -1), k.select(all_b, lane, -1)
                yield _Stretch(lane >= 0, k.select(all_a, left, right), (i.get(), j.get()), steps)
            i += k.select(all_a, lanes, 0)
            j += k.select(all_b, lanes, 0)
        with k.otherwise():
            from_a, from_b = _merge_path(k, left, right)
            x, y = k.permute(left, from_a), k.permute(right, from_b)
            indices = k.min(x, y)
            is_new = (lane == 0) | ((indices != _before(k, indices)) & (indices != past))
            steps = k.select(x <= y, from_a, -1), k.select(y <= x, from_b, -1)
            are_kept = is_new & (x == y) if job.needs_both else is_new
            yield _Stretch(are_kept, indices, (i.get(), j.get()), steps)
            i += k.count(is_new & (x <= y))
            j += k.count(is_new & (y <= x))


def count_merged(k: Builder, span: Span, job: Merge, offsets: Address, type: Type) -> None:
    for row in k.range(*span.rows(k, job.a, job.b)):
        count = k.var(0)
        for stretch in _stretches(k, job, row):
            count += k.count(stretch.are_kept)
        offsets.of(type)[row] = count.to(type)


def write_merged(
    k: Builder, span: Span, job: Merge, out: Structure, cargos: Sequence[Cargo]
) -> None:
    top, bottom = span.rows(k, job.a, job.b)
    lanes, room = k.target.lanes(job.type), out.offset(k, bottom)
    arrays = [out.indices.of(out.type), *(cargo.out.of(cargo.type) for cargo in cargos)]
    absent = [
        k.splat((s.count if cargo.source is None else k.constant(0)).to(cargo.type), lanes)
        for s, cargo in zip((job.a, job.b), cargos, strict=True)
    ]

    def items(side: int, stretch: _Stretch) -> Value:
        (source, _, type), first = cargos[side], stretch.firsts[side]
        steps = k.compress(stretch.steps[side], stretch.are_kept)
        if source is None:
            return k.select(steps >= 0, steps.to(type) + first.to(type), absent[side])
        are_stored = k.iota(lanes, job.type) < ((job.a, job.b)[side].count - first).to(job.type)
        window = source.of(type).at(first).load(lanes, are_stored)
        return k.select(steps >= 0, k.permute(window, steps.to(type)), absent[side])

    def write(place: Value, *vectors: Value) -> None:
        """Later entries overwrite the excess, which must not reach another task's."""
        with k.when(place + lanes <= room, likely=True):
            for array, vector in zip(arrays, vectors, strict=True):
                array.at(place).store(vector)
        with k.otherwise():
            for array, vector in zip(arrays, vectors, strict=True):
                array.at(place).store(vector, k.iota(lanes) < room - place)

    for row in k.range(top, bottom):
        place = k.var(out.offset(k, row))
        for stretch in _stretches(k, job, row):
            with k.when(k.any(stretch.are_kept)):
                indices = k.compress(stretch.indices, stretch.are_kept).to(out.type)
                write(place, indices, items(0, stretch), items(1, stretch))
            place += k.count(stretch.are_kept)
        for rest in k.range(place, out.offset(k, row + 1), lanes):
            write(rest, k.constant(0, out.type.vector(lanes)), *absent)
