"""Weighted draws without replacement, by an exponential race.

Each item arrives at an exponential time divided by its weight. The order of arrival is
distributed as drawing one item after another is, so a row is its k earliest, in order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from stook.core.operation import Site, View
from stook.ir import F32, I32, I64, U32, Address, Builder, Pointer, Size, Step, Target, Type, Value
from stook.ir.recorded import larger
from stook.primitives.workers import NANOSECOND, Crew
from stook.random import variates
from stook.random.philox import Philox, Source, block_lanes, halves, in_order
from stook.random.rows import Draws, overlapping_strips
from stook.random.weights import TOO_FEW, Weight, Weights

_ITEM_WORK = 3 * NANOSECOND
# An arrival is an int64: the time as a float32 with a wider exponent, then the item's number.
_ITEM_BITS = 28  # a longer row takes the time's last bits too
_NEVER = 1280 << (23 + _ITEM_BITS)  # later than the slowest clock over the least float64
_LAST = 2**63 - 1
_FEW_WANTED = 6  # if no more than one in so many is wanted, the pivot is the least of three
_GOLDEN = 0x9E3779B1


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
    crew = Crew.of(site, rows, (items + count) * _ITEM_WORK, memory)
    numbering = (1 << larger((items - 1).bit_length(), _ITEM_BITS)) - 1
    out = site.result.buffer, Type.raw(site.result.dtype.itemsize)
    return crew.step(target, run_races, source, Weights.of(p), numbering, *out, count)


def run_races(
    k: Builder,
    crew: Crew,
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

    for share in crew.own_share(k):
        clocks, memory = Draws(k, share, items, F32, exponentials), share.workspace.of(I64)
        track = _Track(memory, memory.at(items), memory.at(2 * items + block_lanes(k.target)))
        for row in k.range(share.first, share.last):
            for start, stop, numbers in clocks.pieces(row):
                for item, lanes in overlapping_strips(k, start, stop):
                    clock = numbers.at(item - start).load(lanes)
                    weight = weights.read(k, row, item, lanes)
                    arrival = (_time(k, clock, weight) & ~numbering) | (item + k.iota(lanes))
                    track.arrivals.at(item).store(arrival)

            def deliver(place: Value, arrival: Value, row: Value = row) -> None:
                k.fail_if(arrival >= _NEVER, row, TOO_FEW, place)
                out.of(type)[row * count + place] = (arrival & numbering).to(type)

            _earliest(k, track, items, count, deliver)


def _time(k: Builder, clock: Value, weight: Weight) -> Value:
    """Positive floats are in the order of their bits."""
    quotient = (clock / weight.significand.to(F32)).view(I32).to(I64)
    return k.select(weight.is_zero, _NEVER, (quotient - (weight.exponent << 23)) << _ITEM_BITS)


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
    median = k.max(k.min(a, b), k.min(k.max(a, b), c))
    return k.select(wanted * _FEW_WANTED <= length, k.min(k.min(a, b), c), median)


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
    lanes = block_lanes(k.target)
    for first in k.range(low, high, lanes):
        own = k.select(first + k.iota(lanes) < high, track.arrivals.at(first).load(lanes), _LAST)
        ranks = k.var(own & 0)
        for other in k.range(low, high):
            ranks += (track.arrivals[other] < own).to(I64)
        for lane in range(lanes):
            track.ranked[k.blend(ranks, ranks, [lane])] = k.blend(own, own, [lane])
