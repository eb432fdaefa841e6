"""A stable quicksort of unsigned keys, a vector at a time, with branch-free leaves.

Compressing a vector keeps its lanes in order, so a partition by compressions is stable.
Each range knows bounds on its keys. So equal keys end the recursion, and if sampled pivots keep
failing, halving the bounds ends it within 64 more levels.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from stook.core.operation import Site, View
from stook.ir import I64, U8, Address, Builder, Pointer, Size, Step, Type, Value, smaller
from stook.primitives.elements import Element
from stook.primitives.rank_sort import OVERREAD, rank_run
from stook.primitives.workers import NANOSECOND, Workers
from stook.runtime.cpu.threads import get_num_threads
from stook.sorting.network import median, sorted_vectors

RANKED_KEYS = 64  # of a leaf with items: ranking is quadratic, but has no branch to mispredict
_NETWORKS = (4, 8, 16)  # vectors that a leaf without items is sorted in
SHARED_KEYS = 1 << 15  # from here, a few rows are split so that every thread has ranges to sort
SAMPLED_LEVELS = 64  # deeper than this, the samples are being misled
_NEVER_SAMPLED = 1 << 32  # a level
_RANGES_A_THREAD_BITS = 2
_OVERREAD = 256  # keys past its end that a leaf may read
_KEY_WORK = 4 * NANOSECOND


class Columns(NamedTuple):
    """All rows end to end. `out` gets the sorted keys or, if there are items, those."""

    keys: Address
    items: Address | None
    out: Address
    type: Type
    length: Size  # of a row
    spacing: Size  # so many places after each key, and each item, is room for another

    def moved(self) -> list[Pointer]:
        return [column.of(self.type) for column in (self.keys, self.items) if column]

    def leaf_size(self, k: Builder) -> int:
        return RANKED_KEYS if self.items else _NETWORKS[-1] * k.target.lanes(self.type)


class Range(NamedTuple):
    size: Value
    start: Value  # where its keys are
    spare: Value  # where it has room for as many
    goal: Value  # where they belong in the result
    low: Value  # no key is smaller, and none is larger than `high`
    high: Value
    level: Value

    def store(self, table: Pointer, slot: Value) -> None:
        for field, value in enumerate(self):
            table.of(I64)[slot * len(self) + field] = value.to(I64)

    @staticmethod
    def load(table: Pointer, slot: Value, type: Type) -> Range:
        fields = range(len(Range._fields))
        own = Range(*(table.of(I64)[slot * len(fields) + field] for field in fields))
        return own._replace(low=own.low.to(type), high=own.high.to(type))


def plan_sort(site: Site, keys: View, out: View, gives_positions: bool) -> list[Step]:
    """`out` gets the sorted keys or their positions. `keys` is scratch, and is spoilt."""
    length, scratch = keys.shape[-1], site.scratch
    rows, levels = keys.size // length, 0
    if length >= SHARED_KEYS and get_num_threads() > 1:
        wanted = get_num_threads() << _RANGES_A_THREAD_BITS
        levels = ((wanted - 1) // smaller(rows, wanted)).bit_length()
    spare = scratch.array(keys.shape, keys.dtype)
    spacing = (spare.buffer.offset - keys.buffer.offset) // keys.dtype.itemsize
    items = scratch.array((spacing + keys.size,), keys.dtype).buffer if gives_positions else None
    scratch.array((_OVERREAD,), keys.dtype)
    columns = Columns(keys.buffer, items, out.buffer, Element.of(keys.dtype).type, length, spacing)
    # Row r is range rows + r, and range n splits into 2n and 2n + 1.
    ranges = scratch.array(
        (rows << levels + 1 if levels else 0, len(Range._fields)), np.dtype("i8")
    )
    steps = []
    for level in range(levels + 1):
        workers = Workers.of(site, rows << level, (length >> level) * _KEY_WORK + _KEY_WORK)
        arguments = columns, ranges.buffer, level, levels, SAMPLED_LEVELS
        steps.append(workers.step(site.target, sort_ranges, *arguments))
    return steps


def sort_ranges(
    k: Builder,
    workers: Workers,
    columns: Columns,
    ranges: Address,
    level: Size,
    last_level: Size,
    sampled_levels: Size,
) -> None:
    """Before the last level, each range is split once. At the last, it is sorted."""
    type = columns.type
    stack = k.local((SAMPLED_LEVELS + type.bits + 2) * len(Range._fields), I64)
    for share in workers.own_share(k):
        for number in k.range(share.first, share.last):
            slot, waiting = workers.rows + number, k.var(1)
            with k.when(level == 0):
                _whole_row(k, columns, number).store(stack, waiting - 1)
            with k.otherwise():
                Range.load(ranges, slot, type).store(stack, waiting - 1)
            with k.loop():
                k.break_if(waiting == 0)
                waiting -= 1
                own = Range.load(stack, waiting.get(), type)
                is_leaf = (own.size <= columns.leaf_size(k)) | (own.low == own.high)
                with k.when(is_leaf & (level == last_level)):
                    _finish(k, columns, own)
                with k.otherwise():
                    left, right = _split(k, columns, own, own.level < sampled_levels)
                    with k.when(level < last_level):
                        left.store(ranges, 2 * slot)
                        right.store(ranges, 2 * slot + 1)
                    with k.otherwise():
                        right.store(stack, waiting.get())
                        left.store(stack, waiting + 1)
                        waiting += 2


def _whole_row(k: Builder, columns: Columns, row: Value) -> Range:
    """Also numbers its items."""
    type, start = columns.type, row * columns.length
    for items in columns.moved()[1:]:
        for position, lanes in k.strips(0, columns.length, k.target.lanes(type)):
            items.at(start + position).store(position.to(type) + k.iota(lanes, type))
    # A row that is in order passes for one of equal keys: it is never split, and only copied.
    largest, in_order = ~k.constant(0, type), _is_in_order(k, columns, start)
    low, level = k.select(in_order, largest, 0), k.select(in_order, _NEVER_SAMPLED, 0)
    return Range(columns.length, start, start + columns.spacing, start, low, largest, level)


def _is_in_order(k: Builder, columns: Columns, start: Value) -> Value:
    """False for a row that is one leaf, for which the question would cost too much."""
    keys, lanes = columns.moved()[0].at(start), k.target.lanes(columns.type)
    rises = k.var(columns.length > columns.leaf_size(k))
    for position in k.range(0, columns.length - 1, lanes):
        k.break_if(~rises)
        pair = keys.at(k.min(position, columns.length - 1 - lanes))
        rises.set(~k.any(pair.at(1).load(lanes) < pair.load(lanes)))
    return rises.get()


def _split(k: Builder, columns: Columns, own: Range, samples: Value) -> tuple[Range, Range]:
    """Keys up to the pivot close up where they are, and the others move to the spare room.

    What each half leaves free is as large as the other half, whose spare room it becomes.
    """
    moved, lows = columns.moved(), k.var(0)
    sampled = k.min(_ninther(k, moved[0], own), k.max(own.high, own.low + 1) - 1)
    pivot = k.select(samples, sampled, own.low + ((own.high - own.low) >> 1))
    for position, lanes in k.strips(0, own.size, k.target.lanes(columns.type)):
        vectors = [column.at(own.start + position).load(lanes) for column in moved]
        is_low = vectors[0] <= pivot
        for column, vector in zip(moved, vectors, strict=True):
            column.at(own.start + lows).store(k.compress(vector, is_low))
            column.at(own.spare + position - lows).store(k.compress(vector, ~is_low))
        lows += k.count(is_low)
    highs, level = own.size - lows, own.level + 1
    return (
        Range(lows.get(), own.start, own.spare + highs, own.goal, own.low, pivot, level),
        Range(highs, own.spare, own.start + lows, own.goal + lows, pivot + 1, own.high, level),
    )


def _ninther(k: Builder, keys: Pointer, own: Range) -> Value:
    """The median of three medians of three."""
    step = own.size // 9
    samples = [keys[own.start + (step >> 1) + step * number] for number in range(9)]
    return median(k, *(median(k, *samples[first::3]) for first in range(3)))


def _finish(k: Builder, columns: Columns, own: Range) -> None:
    keys, *items = (column.at(own.start) for column in columns.moved())
    out = columns.out.of(columns.type).at(own.goal)
    with k.when(own.low == own.high):
        out.copy_from(items[0] if items else keys, own.size * columns.type.bytes)
    with k.otherwise():
        if items:
            _by_ranks(k, keys, items[0], own.size, out)
        else:
            lanes = k.target.lanes(columns.type)
            for fewer, vectors in itertools.pairwise((0, *_NETWORKS)):
                with k.when((own.size > fewer * lanes) & (own.size <= vectors * lanes)):
                    _by_network(k, keys, own.size, out, vectors)


def _by_ranks(k: Builder, keys: Pointer, items: Pointer, count: Value, out: Pointer) -> None:
    """Equal keys get one rank, and take the places from there in turn."""
    ranks, taken = k.local(RANKED_KEYS + OVERREAD, keys.element), k.local(RANKED_KEYS, U8)
    rank_run(k, keys, count, ranks, may_repeat=False)
    taken.store(k.constant(0, U8.vector(RANKED_KEYS)))
    for position in k.range(0, count):
        rank = ranks[position].to(I64)
        turn = taken[rank]
        out[rank + turn.to(I64)], taken[rank] = items[position], turn + 1


def _by_network(k: Builder, keys: Pointer, count: Value, out: Pointer, vectors: int) -> None:
    """The places past the last key hold the largest that there can be."""
    type, lanes = keys.element, k.target.lanes(keys.element)
    starts, largest = range(0, vectors * lanes, lanes), ~k.constant(0, type)
    padded = [
        k.select(k.iota(lanes, type) + start < count.to(type), keys.at(start).load(lanes), largest)
        for start in starts
    ]
    found = k.local(vectors * lanes, type)
    for start, vector in zip(starts, sorted_vectors(k, padded), strict=True):
        found.at(start).store(vector)
    out.copy_from(found, count * type.bytes)
