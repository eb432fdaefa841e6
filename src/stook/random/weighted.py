"""Weighted draws, from weights of any dtype and size.

Without replacement, by an exponential race: each item arrives at an exponential time divided by its
weight. The order of arrival is distributed as drawing one item after another is, so a row is its k
earliest, in order. With replacement, by a search of the weights' running sums, kept as integers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stook.core.operation import NDArray, Site, View
from stook.ir import (
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    Address,
    Builder,
    Pointer,
    Size,
    Step,
    Target,
    Type,
    Value,
)
from stook.ir.recorded import larger
from stook.primitives.elements import Element
from stook.primitives.rank_sort import rank_tile
from stook.primitives.workers import NANOSECOND, Workers
from stook.random import variates
from stook.random.fill import Words, plan_fill
from stook.random.philox import (
    Draws,
    Philox,
    Source,
    block_lanes,
    halves,
    in_order,
    overlapping_strips,
    wide_product,
)
from stook.random.variates import FRACTION_BITS
from stook.sorting.network import median

_BIASES = {32: 127, 64: 1023}
TOO_FEW = -1  # as a failure's column: the row has too few positive weights
_ITEM_WORK = 3 * NANOSECOND
# An arrival is an int64: the time as a float32 with a wider exponent, then the item's number.
ITEM_BITS = 28  # a longer row takes the time's last bits too
NEVER = 1280 << (23 + ITEM_BITS)  # later than the slowest clock over the least float64
_FEW_WANTED = 6  # if no more than one in so many is wanted, the pivot is the least of three
_GOLDEN = 0x9E3779B1
_SUM_WORK = 2 * NANOSECOND
_PROBE_WORK = NANOSECOND
_NO_EXPONENT = -(1 << 20)  # of a weight of zero
_TOP_BIT = 62


class Weight(NamedTuple):
    """significand * 2**exponent, where the significand is from 1 to 2, unless `is_zero`.

    Apart, no quotient of the two overflows, and no subnormal weight is flushed to zero.
    """

    significand: Value
    exponent: Value
    is_zero: Value


class Weights(NamedTuple):
    address: Address
    element: Element
    items: Size
    row_stride: Size
    step: Size | None  # None if contiguous

    @staticmethod
    def of(p: View) -> Weights:
        row_stride, step = (0, *p.strides)[-2:]
        is_contiguous = step == p.dtype.itemsize
        element = Element.of(p.dtype)
        return Weights(p.buffer, element, p.shape[-1], row_stride, None if is_contiguous else step)

    def read(self, k: Builder, row: Value, item: Value, lanes: int) -> Weight:
        """Fails unless they are finite and not negative."""
        line = self.address.of(self.element.raw) + row * self.row_stride
        if self.step is None:
            raw = line.at(item).load(lanes)
        else:
            raw = line.gather([(item + lane) * self.step for lane in range(lanes)])
        real = F64 if self.element.type == F64 else F32
        integer, shift, bias = real.as_kind("int"), FRACTION_BITS[real.bits], _BIASES[real.bits]
        bits = self.element.decode(k, raw).to(real).view(integer)
        is_zero, infinity = (bits << 1) == 0, (2 * bias + 1) << shift
        evidence = (row, item, raw.to(I64)) if lanes == 1 else ()
        k.fail_if(k.any(~(is_zero | bits.below(infinity))), *evidence)
        # A subnormal number's bits, read as an integer, are a normal number.
        whole = ((bits | ((bias + shift) << shift)).view(real) - 2.0**shift).view(integer)
        bits = k.select(bits < 1 << shift, whole - ((bias + shift - 1) << shift), bits)
        significand = ((bits & ((1 << shift) - 1)) | (bias << shift)).view(real)
        return Weight(significand, ((bits >> shift) - bias).to(I64), is_zero)


def refusal(name: str, p: NDArray, needed: int) -> ValueError:
    table = np.atleast_2d(p)
    table = table[:1] if table.strides[0] == 0 else table
    with np.errstate(invalid="ignore"):
        is_wrong, counts = ~((table >= 0) & np.isfinite(table)), (table > 0).sum(1)
    if is_wrong.any():
        row, item = divmod(int(is_wrong.argmax()), table.shape[1])
        return _wrong_weight(name, p.ndim, row, item, table[row, item])
    row = int((counts < needed).argmax())
    return _too_few(name, p.ndim, row, int(counts[row]), needed)


def reported_refusal(name: str, p: View, needed: int, evidence: Sequence[int]) -> ValueError:
    row, item, number, *_ = evidence
    if item == TOO_FEW:
        return _too_few(name, len(p.shape), row, number, needed)
    weight = np.array(number).astype(f"u{p.dtype.itemsize}").view(p.dtype)[()]
    return _wrong_weight(name, len(p.shape), row, item, weight)


def _wrong_weight(name: str, rank: int, row: int, item: int, weight: object) -> ValueError:
    place = f"{row}, {item}" if rank == 2 else item
    return ValueError(f"{name}: p[{place}] is {weight!s}, but weights must be finite and 0 or more")


def _too_few(name: str, rank: int, row: int, count: int, needed: int) -> ValueError:
    which = f"p[{row}]" if rank == 2 else "p"
    reason = f"k is {needed}" if needed > 1 else "a draw needs one"
    return ValueError(
        f"{name}: {which} has {count} positive weight{'s' * (count != 1)}, but {reason}"
    )


def _ranked_run(target: Target) -> int:
    """Up to this many arrivals, comparing all pairs is quicker than another split."""
    return 3 * block_lanes(target) + 4


class _Track(NamedTuple):
    """One worker's memory."""

    arrivals: Pointer
    spare: Pointer  # as long
    ranked: Pointer  # a run in order, and one more slot for the lanes that are not in it


def plan_race(site: Site, source: Source, p: View) -> Step:
    (rows, count), items, target = site.result.shape, p.shape[-1], site.target
    memory = (2 * items + block_lanes(target) + _ranked_run(target) + 1) * I64.bytes
    workers = Workers.of(site, rows, (items + count) * _ITEM_WORK, memory)
    numbering = (1 << larger((items - 1).bit_length(), ITEM_BITS)) - 1
    out = site.result.buffer, Type.raw(site.result.dtype.itemsize)
    return workers.step(target, run_races, source, Weights.of(p), numbering, *out, count)


def run_races(
    k: Builder,
    workers: Workers,
    source: Source,
    weights: Weights,
    numbering: Size,
    out: Address,
    type: Type,
    count: Size,
) -> None:
    philox, origin, items = Philox(k, source), source.first_row(), weights.items

    def exponentials(rows: Value, blocks: Value) -> Value:
        words = halves(k, philox.words(origin + rows, blocks))
        return variates.exponential(k, in_order(k, *words))

    for share in workers.own_share(k):
        clocks, memory = Draws(k, share, items, F32, exponentials), share.workspace.of(I64)
        track = _Track(memory, memory.at(items), memory.at(2 * items + block_lanes(k.target)))
        for row in k.range(share.first, share.last):
            for start, stop, numbers in clocks.pieces(row):
                for item, lanes in overlapping_strips(k, start, stop):
                    clock = numbers.at(item - start).load(lanes)
                    weight = weights.read(k, row, item, lanes)
                    arrival = (arrival_time(k, clock, weight) & ~numbering) | (item + k.iota(lanes))
                    track.arrivals.at(item).store(arrival)

            def deliver(place: Value, arrival: Value, row: Value = row) -> None:
                k.fail_if(arrival >= NEVER, row, TOO_FEW, place)
                out.of(type)[row * count + place] = (arrival & numbering).to(type)

            _earliest(k, track, items, count, deliver)


def arrival_time(k: Builder, clock: Value, weight: Weight) -> Value:
    """Positive floats are in the order of their bits."""
    quotient = (clock / weight.significand.to(F32)).view(I32).to(I64)
    return k.select(weight.is_zero, NEVER, (quotient - (weight.exponent << 23)) << ITEM_BITS)


def _earliest(
    k: Builder, track: _Track, items: Value, count: Value, deliver: Callable[[Value, Value], None]
) -> None:
    """Deliver the first `count` arrivals in order: a quicksort that drops what comes after them.

    It needs no stack, since a run that waits its turn keeps its end in its first spare slot.
    """
    low, high, jitter = k.var(0), k.var(items), k.var(k.constant(0, U32))
    with k.loop():
        with k.loop():
            k.break_if(high - low <= _ranked_run(k.target))
            jitter += _GOLDEN
            pivot = _pivot(k, track.arrivals.at(low), high - low, count - low, jitter.to(I64))
            middle = _split(k, track, low.get(), high.get(), pivot)
            with k.when(middle < count):
                for moved, lanes in k.strips(0, high - middle, k.target.lanes(I64)):
                    track.arrivals.at(middle + moved).store(track.spare.at(low + moved).load(lanes))
                track.spare[middle] = high
            high.set(middle)
        _rank(k, track, low.get(), high.get())
        for place in k.range(low, k.min(high, count)):
            deliver(place, track.ranked[place - low])
        low.set(high)
        k.break_if(low >= count)
        high.set(track.spare[low])


def _pivot(k: Builder, run: Pointer, length: Value, wanted: Value, jitter: Value) -> Value:
    """From one arrival in each third, and never the latest of them, so both sides get some."""
    third = length // 3
    a, b, c = (run[part * third + ((jitter * third) >> 32)] for part in range(3))
    return k.select(wanted * _FEW_WANTED <= length, k.min(k.min(a, b), c), median(k, a, b, c))


def _split(k: Builder, track: _Track, low: Value, high: Value, pivot: Value) -> Value:
    """Arrivals up to the pivot close ranks, and the others go to the spare slots from `low`."""
    early, late = k.var(low), k.var(low)
    for position, lanes in k.strips(low, high, k.target.lanes(I64)):
        arrivals = track.arrivals.at(position).load(lanes)
        is_late = arrivals > pivot
        track.arrivals.at(early).store(k.compress(arrivals, ~is_late))
        track.spare.at(late).store(k.compress(arrivals, is_late))
        early += lanes - k.count(is_late)
        late += k.count(is_late)
    return early.get()


def _rank(k: Builder, track: _Track, low: Value, high: Value) -> None:
    """Order a short run with no branch on its data: each one's rank is how many come before it."""
    run, size, lanes = track.arrivals.at(low), high - low, k.target.lanes(I64)
    vectors = block_lanes(k.target) // lanes
    for first in k.range(0, size, vectors * lanes):
        for vector, ranks in enumerate(rank_tile(k, run, size, first, vectors, may_repeat=False)):
            start = first + vector * lanes
            places = k.select(start + k.iota(lanes) < size, ranks, size)
            for lane in range(lanes):
                track.ranked[k.blend(places, places, [lane])] = run[start + lane]


def plan_lookups(site: Site, source: Source, p: View) -> list[Step]:
    result, target, weights = site.result, site.target, Weights.of(p)
    (rows, count), items, uint64 = result.shape, weights.items, np.dtype(np.uint64)
    tables = rows if weights.row_stride else 1
    sums = site.scratch.array((tables, items), uint64)
    words = site.scratch.array(result.shape, uint64)
    search_work = items.bit_length() * _PROBE_WORK
    summing = Workers.of(site, tables, items * _SUM_WORK)
    searching = Workers.of(site, result.size, search_work, multiple=block_lanes(target))
    table_draws, type = count if tables > 1 else result.size, Type.raw(result.dtype.itemsize)
    return [
        summing.step(target, sum_weights, weights, sums.buffer, items.bit_length()),
        plan_fill(site, source, Words(), words),
        searching.step(
            target, search_sums, sums.buffer, items, table_draws, words.buffer, result.buffer, type
        ),
    ]


def sum_weights(
    k: Builder, workers: Workers, weights: Weights, sums: Address, headroom: Size
) -> None:
    """In fixed point, scaled so that a row of its largest weight would just fit in 63 bits."""
    items, width = weights.items, block_lanes(k.target)
    for share in workers.own_share(k):
        for row in k.range(share.first, share.last):
            line = sums.of(U64).at(row * items)
            exponents = k.var(k.constant(_NO_EXPONENT, I64.vector(width)))
            for item, lanes in overlapping_strips(k, 0, items):
                _, exponent, is_zero = weights.read(k, row, item, lanes)
                exponents.set(k.max(exponents, k.select(is_zero, _NO_EXPONENT, exponent)))
            largest = k.fold(k.max, exponents.get())
            k.fail_if(largest == _NO_EXPONENT, row, TOO_FEW, 0)
            for item, lanes in overlapping_strips(k, 0, items):
                weight = weights.read(k, row, item, lanes)
                line.at(item).store(_fixed_point(k, weight, largest + headroom))
            total = k.var(k.constant(0, U64))
            for item in k.range(0, items):
                total += line[item]
                line[item] = total


def _fixed_point(k: Builder, weight: Weight, top: Value) -> Value:
    """In units of 2**(top - 62), rounded down."""
    real = weight.significand.type.scalar
    shift = FRACTION_BITS[real.bits]
    fraction = weight.significand.view(real.as_kind("uint")).to(U64) & ((1 << shift) - 1)
    digits = (fraction | (1 << shift)) << (_TOP_BIT - shift)
    return k.select(weight.is_zero, 0, digits >> k.clamp(top - weight.exponent, 0, 63).view(U64))


def search_sums(
    k: Builder,
    workers: Workers,
    sums: Address,
    items: Size,
    table_draws: Size,
    words: Address,
    out: Address,
    type: Type,
) -> None:
    """The first sum above word * total / 2**64. A vector of searches goes in step, unbranching."""
    lanes, sums = block_lanes(k.target), sums.of(I64)

    def gather(table: Pointer, positions: Value) -> Value:
        offsets = positions * table.element.bytes
        return table.gather([k.blend(offsets, offsets, [lane]) for lane in range(lanes)])

    for share in workers.own_share(k):
        for first in k.range(share.first, share.last, lanes):
            draws = k.min(first + k.iota(lanes), share.last - 1)
            starts = draws // table_draws * items
            totals = gather(sums, starts + (items - 1)).view(U64)
            points = wide_product(gather(words.of(U64), draws), totals)[0].view(I64)
            lows, length = k.var(starts), k.var(items)
            with k.loop():
                half = length >> 1
                k.break_if(half == 0)
                lows += k.select(gather(sums.at(half - 1), lows.get()) > points, 0, half)
                length -= half
            found = (lows - starts).to(type)
            for lane in range(lanes):
                out.of(type)[k.blend(draws, draws, [lane])] = k.blend(found, found, [lane])
