"""Weighted draws with replacement: a search of the weights' running sums, kept as integers."""

from __future__ import annotations

import numpy as np

from stook.core.operation import Site, View
from stook.ir import I64, U64, Address, Builder, Pointer, Size, Step, Type, Value
from stook.primitives.workers import NANOSECOND, Crew
from stook.random.fill_kernels import Words, plan_fill
from stook.random.philox import Source, block_lanes, wide_product
from stook.random.rows import overlapping_strips
from stook.random.variates import FRACTION_BITS
from stook.random.weights import TOO_FEW, Weight, Weights

_ITEM_WORK = 2 * NANOSECOND
_PROBE_WORK = NANOSECOND
_NO_EXPONENT = -(1 << 20)  # of a weight of zero
_TOP_BIT = 62


def plan_lookups(site: Site, source: Source, p: View) -> list[Step]:
    result, target, weights = site.result, site.target, Weights.of(p)
    (rows, count), items, uint64 = result.shape, weights.items, np.dtype(np.uint64)
    tables = rows if weights.row_stride else 1
    sums = site.scratch.array((tables, items), uint64)
    words = site.scratch.array(result.shape, uint64)
    search_work = items.bit_length() * _PROBE_WORK
    summing = Crew.of(site, tables, items * _ITEM_WORK)
    searching = Crew.of(site, result.size, search_work, multiple=block_lanes(target))
    table_draws, type = count if tables > 1 else result.size, Type.raw(result.dtype.itemsize)
    return [
        summing.step(target, sum_weights, weights, sums.buffer, items.bit_length()),
        plan_fill(site, source, Words(), words),
        searching.step(
            target, search_sums, sums.buffer, items, table_draws, words.buffer, result.buffer, type
        ),
    ]


def sum_weights(k: Builder, crew: Crew, weights: Weights, sums: Address, headroom: Size) -> None:
    """In fixed point, scaled so that a row of its largest weight would just fit in 63 bits."""
    items, width = weights.items, block_lanes(k.target)
    for share in crew.own_share(k):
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
    crew: Crew,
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

    for share in crew.own_share(k):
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
