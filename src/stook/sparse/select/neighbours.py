"""Neighbour sampling: some entries of each of some rows, drawn without replacement.

A few uniform draws take time for each draw, however long the row. Many draws, and weighted ones,
take time for each entry: those run an exponential race, and the earliest stay.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stook.core import intake
from stook.core.arguments import as_count
from stook.core.operation import Array, NDArray, Shaped, Site, View
from stook.indexing.api import take
from stook.ir import F32, I64, U8, U32, U64, Address, Builder, Pointer, Size, Step, Value
from stook.primitives.elements import Element
from stook.primitives.loops import at_most
from stook.primitives.sort import Cargo
from stook.primitives.workers import NANOSECOND, Workers
from stook.random import Generator, variates
from stook.random.philox import Philox, Source, block_lanes, overlapping_strips
from stook.random.weighted import ITEM_BITS, NEVER, Weight, Weights, arrival_time
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern
from stook.sparse.pattern.structure import PatternOperation, Span, Structure, cargo_of, plan_span
from stook.sparse.select.filter import masked
from stook.sparse.select.keys import as_rows
from stook.sparse.select.submatrices import row_runs, rows_at, without_blocks

# Drawing is quadratic in k. Unlike a tuning threshold, this decides which entries a seed gives.
MAX_DRAWS = 64
_NAME = "sample_neighbors"
_DRAW_WORK = 3 * NANOSECOND
_RACE_WORK = 16 * NANOSECOND


def _source(words: View) -> Source:
    return Source(words.buffer, words.buffer.moved(I64.bytes))


class Draws(PatternOperation[tuple[int, int]]):
    """The indices of the drawn entries, and their values or else old positions.

    It is given k and their count; `row_runs`, two words, the old indices and perhaps values.
    """

    name = "sparse_draws"

    def results(self, how: tuple[int, int], operands: Sequence[Shaped]) -> Sequence[Shaped]:
        return Shaped((how[1],), operands[2].dtype), Shaped((how[1],), operands[-1].dtype)

    def program(self, how: tuple[int, int], site: Site) -> list[Step]:
        (runs, words, indices, *values), (draws, count) = site.operands, how
        if count == 0:
            return []
        lanes = block_lanes(site.target)
        workspace = (draws + 1) * lanes * I64.bytes
        workers = Workers.of(site, runs.shape[1] - 1, draws * _DRAW_WORK, workspace, lanes)
        cargos = tuple(map(cargo_of, ([indices], values), site.results))
        arguments = (_source(words), runs.buffer, draws, cargos, (indices.size, count))
        return [workers.step(site.target, draw_entries, *arguments)]


def draw_entries(
    k: Builder,
    workers: Workers,
    source: Source,
    runs: Address,
    draws: Size,
    cargos: Sequence[Cargo],
    counts: tuple[Size, Size],
) -> None:
    """Each lane has a row, and keeps its drawn entries in order, each as the free ones before it.

    A draw picks one of the free entries by its number t. Those drawn with more than t free ones
    before them move up a place and lose one, and it takes the place that they leave. So there is
    no branch, no entry is drawn twice, and nothing is left to sort.
    """
    philox, lanes, (entries, room) = Philox(k, source), block_lanes(k.target), counts
    new, old, lengths = (runs.of(I64).at(n * (workers.rows + 1)) for n in range(3))
    for share in workers.own_share(k):
        gaps = share.workspace.of(I64.vector(lanes))
        for first in k.range(share.first, share.last, lanes):
            sizes = k.pack([lengths[k.min(first + lane, share.last - 1)] for lane in range(lanes)])
            rows = source.first_row() + first + k.iota(lanes)
            for done in k.range(0, draws, 2):
                bounds = [k.max(sizes - done - turn, 1) for turn in range(2)]
                for turn, drawn in enumerate(philox.integers(rows, done >> 1, bounds, U64)):
                    with k.when(done + turn < draws):
                        _insert(k, gaps, done + turn, drawn.view(I64))
            for row in k.range(first, k.min(first + lanes, share.last)):
                if not k.target.is_gpu:
                    later = k.min(row + lanes, workers.rows)
                    _prefetch_row(cargos, old[later], lengths[later])
                begin, start, is_whole = k.max(new[row], 0), old[row], lengths[row] <= draws
                for place in k.range(0, k.min(k.min(new[row + 1], room) - begin, draws)):
                    gap = k.select(is_whole, 0, gaps.of(I64)[place * lanes + row - first])
                    entry = at_most(k, start + place + gap, entries - 1)
                    for cargo in cargos:
                        cargo.out.of(cargo.type)[begin + place] = cargo.item(k, entry)


def _prefetch_row(cargos: Sequence[Cargo], start: Value, length: Value) -> None:
    """Its start, middle and end, which is all of a short one."""
    for source, _, type in cargos:
        if source is not None:
            for entry in (start, start + (length >> 1), start + length - 1):
                source.of(type).at(entry).prefetch()


def _insert(k: Builder, gaps: Pointer, count: Value, drawn: Value) -> None:
    moving = k.var(drawn)
    for place in k.range(0, count):
        gap = gaps[place]
        gaps[place] = k.min(gap, moving)
        moving.set(k.max(gap - 1, drawn))
    gaps[count] = moving


class Race(PatternOperation[tuple[Layout, int]]):
    """A mask of each row's k earliest entries. From the pattern, two words and perhaps weights."""

    name = "sparse_race"
    measures = True

    def result(self, how: tuple[Layout, int], operands: Sequence[Shaped]) -> Shaped:
        return Shaped(operands[1].shape, np.dtype(bool))

    def program(self, how: tuple[Layout, int], site: Site) -> list[Step]:
        s, (words, *weights) = Structure.of(how[0], site.operands), site.operands[2:]
        arrivals = site.scratch.array((s.count,), kinds.INT64).buffer
        timing = (_source(words), Weights.of(weights[0]) if weights else None, arrivals)
        choosing = (s, arrivals, how[1], site.result.buffer)
        plan = partial(plan_span, work=s.count * _RACE_WORK, target=site.target)
        return [
            *plan(time_entries, *timing, count=s.count),
            *plan(mark_earliest, *choosing, count=s.count + s.all_rows),
        ]

    def failure(self, name: str, how: tuple[Layout, int], operands: Sequence[NDArray]) -> Exception:
        weights = operands[3]
        return _refusal(weights[~((weights >= 0) & np.isfinite(weights))][0])

    def device_failure(
        self, name: str, how: tuple[Layout, int], operands: Sequence[View], evidence: Sequence[int]
    ) -> Exception:
        dtype = operands[3].dtype
        return _refusal(np.array(evidence[2]).astype(f"u{dtype.itemsize}").view(dtype)[()])


def _refusal(weight: object) -> ValueError:
    return ValueError(f"{_NAME}: a value is {weight!s}, but weights must be finite and 0 or more")


def time_entries(
    k: Builder, span: Span, source: Source, weights: Weights | None, arrivals: Address
) -> None:
    """An arrival's last bits are its entry's number, which breaks ties."""
    philox, zero = Philox(k, source), k.constant(0)
    for first, lanes in overlapping_strips(k, *span.bounds(k)):
        entries = first + k.iota(lanes)
        clock = variates.exponential(k, philox.words(source.first_row() + entries, 0)[0].to(U32))
        weight = Weight(k.constant(1, F32), zero, zero != 0)
        if weights is not None:
            weight = weights.read(k, zero, first, lanes)
        arrival = arrival_time(k, clock, weight) | (entries & ((1 << ITEM_BITS) - 1))
        arrivals.of(I64).at(first).store(arrival)


def mark_earliest(
    k: Builder, span: Span, s: Structure, arrivals: Address, most: Size, out: Address
) -> None:
    """Bisects for a time by which just `most` have arrived. A weight of zero never arrives."""
    arrivals, widest = arrivals.of(I64), k.target.lanes(I64)
    for row in k.range(*span.rows(k, s)):
        begin, end = s.offset(k, row), s.offset(k, row + 1)
        low, high, time = k.var(-NEVER), k.var(NEVER), k.var(NEVER - 1)
        with k.loop():
            count = k.var(0)
            for entry, lanes in k.strips(begin, end, widest):
                count += k.count(arrivals.at(entry).load(lanes) <= time)
            low.set(k.select(count <= most, time, low))
            high.set(k.select(count <= most, high, time))
            k.break_if((count == most) | (high - low <= 1))
            time.set((low + high) >> 1)
        for entry in k.range(begin, end):
            out.of(U8)[entry] = (arrivals[entry] <= low).to(U8)


_DRAWS, _RACE = Draws(), Race()


@untraced
def sampled(
    a: Matrices, rows: Any, k: Any, generator: Generator | None, is_weighted: bool
) -> Matrices:
    """In CSR."""
    _check(a, generator, is_weighted)
    a, k = without_blocks(_NAME, a), min(as_count(_NAME, "k", k), 2**62)
    rows = as_rows(_NAME, "rows", rows, a.largest[0], 0)
    words = intake.as_array(_NAME, (generator or Generator()).integers(0, 2**62, 2))
    words = a.pattern.placed(kinds.on_host(_NAME, words))
    pattern, order = a.pattern.transposed() if a.by_columns else (a.pattern, None)
    frame, races = Frame(Layout.uniform(1, len(rows), a.largest[1])), is_weighted or k > MAX_DRAWS
    b = Matrices(pattern, a.values if order is None else order, (), False)
    b = rows_at(_NAME, b, rows, frame) if races else _drawn(b, rows, frame, k, words)
    b = b if order is None else b.holding(take(a.values, b.values, 0))
    if not races:
        return b
    weights = [kinds.plain(_NAME, b.values)] if is_weighted else []
    return masked(_NAME, b, _RACE(_NAME, (frame.layout, k), *b.pattern.arrays, words, *weights))


def _drawn(a: Matrices, rows: NDArray, frame: Frame, k: int, words: Array) -> Matrices:
    runs = row_runs(_NAME, a.pattern, rows, k)
    count, operands = int(runs[0, -1]), (a.pattern.indices, *kinds.carried(a.values))
    indices, moved = _DRAWS(_NAME, (k, count), runs, words, *operands)
    offsets = runs[0].astype(frame.layout.index_dtype(count))
    return a.on(Pattern.of(frame, offsets, indices), kinds.delivered(a.values, moved))


def _check(a: Matrices, generator: Any, is_weighted: bool) -> None:
    if a.batch:
        raise ValueError(
            f"{_NAME}: a must be one matrix, but has shape {a.shape}; use a.block_diagonal()"
        )
    if not isinstance(generator, Generator | None):
        raise TypeError(
            f"{_NAME}: generator must be a stook.random.Generator, not {type(generator).__name__}"
        )
    dtype = kinds.dtype_of(a.values)
    if is_weighted and (a.dense_shape or dtype.kind == "c" or Element.find(dtype) is None):
        raise TypeError(
            f"{_NAME}: weights are one real number for each entry, but the values are {dtype} "
            f"of shape {tuple(a.values.shape)}"
        )
