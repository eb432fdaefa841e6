"""The grouped driver on a device: a work-item totals one panel of one segment.

Every result has one writer, so there are no atomics and the bits never change. A long segment does
not fall to one work-item: aligned blocks of 64, 4096, ... entries that lie inside one are totalled
first, two levels a launch, and the segment's work-item takes the largest blocks that fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stook.core.operation import Scratch
from stook.ir import I64, Address, Builder, Pointer, Size, Step, Target, Value, Variable
from stook.ir.recorded import larger, smaller
from stook.primitives.elements import dtype_holding
from stook.primitives.groups import divide, group_each, item_each, own_position
from stook.primitives.loops import ceil_div, first_where
from stook.segments.contract import Groups, Panel, Read, Reducer, Traffic
from stook.segments.runs import Sorted, find_key_offsets, plan_key_offsets

BLOCK_BITS = 6
_SECTOR_BYTES = 32  # the least that a GPU fetches at once


class Blocks(NamedTuple):
    address: Address  # for each copy, level after level
    count: Size  # for each copy
    bits: Size  # a block has 2**bits of the level below
    is_narrow: bool  # the work-items can be numbered in 32 bits

    def totals(self, job: Reducer, panel: Panel, number: Value) -> list[Pointer]:
        return panel.within(self.address.of(job.reduction.type), panel.copy * self.count + number)


class Level(NamedTuple):
    """Blocks of 2**shift entries, stored from `start`; or, with no shift, the entries."""

    shift: Size
    start: Size


def plan_on_device(
    job: Reducer, traffic: Traffic, scratch: Scratch, target: Target, keys: Sorted | None = None
) -> list[Step]:
    """With the entries' `keys`, the first launch also finds the offsets from them."""
    steps, blocks = _plan_blocks(job, scratch, target, keys)
    if keys is not None and not steps:
        steps = [plan_key_offsets(keys, job.groups.offsets, job.groups.segments, target)]
    groups, items = job.groups, job.groups.segments * _panels(job)
    work = (groups.count + groups.segments) * traffic.work
    return [*steps, item_each(reduce_segments, job, blocks, count=items, target=target, work=work)]


def plan_spreading(job: Reducer, scratch: Scratch, target: Target) -> list[Step]:
    """The sink is given each entry of a segment in turn, in place of their count.

    It must not write what the source reads.
    """
    steps, blocks = _plan_blocks(job, scratch, target)
    items = (job.groups.segments + (job.groups.count >> BLOCK_BITS)) * _panels(job)
    work = 2 * job.groups.count * job.tile.size * job.reduction.type.bytes
    return [*steps, item_each(spread_segments, job, blocks, count=items, target=target, work=work)]


def _panels(job: Reducer) -> Size:
    """Of one segment."""
    tile = job.tile
    return tile.copies * (tile.height // tile.rows) * (tile.width // tile.lanes)


def _plan_blocks(
    job: Reducer, scratch: Scratch, target: Target, keys: Sorted | None = None
) -> tuple[list[Step], Blocks]:
    groups, tile, panels = job.groups, job.tile, _panels(job)
    count = 0 if job.reduction.op == "set" else groups.count  # which needs only the last entry
    room = count // ((1 << BLOCK_BITS) - 1)
    totals = scratch.array((tile.copies, room, tile.size), dtype_holding(job.reduction.type))
    is_narrow = (groups.segments + groups.count) * panels < 1 << 32
    blocks = Blocks(totals.buffer, room, BLOCK_BITS, is_narrow)
    # A group has the blocks of one larger block, in so many neighbouring panels.
    abreast = max(
        target.group_size >> BLOCK_BITS, _SECTOR_BYTES // job.reduction.type.bytes // tile.lanes, 1
    )
    abreast = smaller(abreast, panels)
    steps, below, start = list[Step](), Level(0, 0), 0
    for shift in range(BLOCK_BITS, count.bit_length(), 2 * BLOCK_BITS):
        lower, upper = Level(shift, start), Level(shift + BLOCK_BITS, start + (count >> shift))
        launched = ceil_div(count >> shift, 1 << BLOCK_BITS) * ceil_div(panels, abreast)
        offsets = 0 if keys is None or steps else groups.segments + 1
        launched = larger(launched, ceil_div(offsets, target.group_size))
        arguments = job, blocks, below, lower, upper, abreast, keys, offsets
        steps.append(group_each(total_blocks, *arguments, count=launched, target=target))
        below, start = upper, upper.start + (count >> upper.shift)
    return steps, blocks


def total_blocks(
    k: Builder,
    job: Reducer,
    blocks: Blocks,
    below: Level,
    lower: Level,
    upper: Level,
    abreast: Size,
    keys: Sorted | None,
    offsets: Size,
) -> None:
    """A group totals the blocks of the lower level that make up one of the upper, then that one."""
    if keys is not None:
        find_key_offsets(k, keys, job.groups.offsets, offsets)
    panels, is_narrow = k.coerce(_panels(job), I64), blocks.is_narrow
    strips = divide(panels + abreast - 1, abreast, is_narrow)
    large = divide(k.group, strips, is_narrow)
    for turn in k.range(0, 2):
        level = Level(*(k.select(turn == 0, a, b) for a, b in zip(lower, upper, strict=True)))
        parts = Level(*(k.select(turn == 0, a, b) for a, b in zip(below, lower, strict=True)))
        bits = k.select(turn == 0, blocks.bits, 0)
        for slot in k.range(k.item, abreast << bits, k.group_size):
            row = divide(slot, abreast, is_narrow=True)
            block = (large << bits) + row
            number = (k.group - large * strips - row) * abreast + slot
            with k.when((number < panels) & (block < job.groups.count >> level.shift)):
                _, panel = _panel(k, job, number, k.constant(1), is_narrow)
                _total_block(k, job, blocks, panel, level, parts, block, keys)
        k.barrier(is_global=True)


def _total_block(
    k: Builder,
    job: Reducer,
    blocks: Blocks,
    panel: Panel,
    level: Level,
    below: Level,
    block: Value,
    keys: Sorted | None,
) -> None:
    first, last = block << level.shift, (block + 1) << level.shift
    if keys is None:
        segment = _segment_of(k, job.groups, first)
        is_inside = last <= job.groups.offset(k, segment + 1)
    else:
        segment = keys.key(k, first)
        is_inside = (keys.key(k, last - 1) == segment) & segment.below(job.groups.segments)
    with k.when(is_inside):
        panel, totals = panel._replace(segment=segment), job.new_totals(k)
        for source, _, _ in job.stretches(k, panel.copy, segment, segment + 1):
            parts = first >> below.shift, last >> below.shift
            _take_in(k, job, blocks, panel, source.reader(k, panel), totals, below, *parts)
        places = blocks.totals(job, panel, level.start + block)
        for place, total in zip(places, totals, strict=True):
            place.store(total)


def reduce_segments(k: Builder, job: Reducer, blocks: Blocks) -> None:
    groups = job.groups
    for number in own_position(k, groups.segments * _panels(job)):
        segment, panel = _panel(k, job, number, groups.segments, blocks.is_narrow)
        begin, end = groups.offset(k, segment), groups.offset(k, segment + 1)
        job.sink.store(k, panel, _total_segment(k, job, blocks, panel, begin, end), end - begin)


def spread_segments(k: Builder, job: Reducer, blocks: Blocks) -> None:
    """A segment's work-item stores for the entries at its two ends.

    Each whole block between them has a work-item of its own, which totals the segment again.
    """
    groups, size = job.groups, k.constant(1) << blocks.bits
    rows = groups.segments + (groups.count >> blocks.bits)
    for number in own_position(k, rows * _panels(job)):
        row, panel = _panel(k, job, number, rows, blocks.is_narrow)
        segment, is_block = k.var(row), row >= groups.segments
        first = (row - groups.segments) * size
        with k.when(is_block):
            segment.set(_segment_of(k, groups, first))
        panel = panel._replace(segment=segment.get())
        begin, end = groups.offset(k, segment), groups.offset(k, segment + 1)
        with k.when(~is_block | ((begin <= first) & (first + size <= end))):
            totals = _total_segment(k, job, blocks, panel, begin, end)
            gap = k.min((begin + size - 1) & -size, end)
            skipped = k.select(is_block, 0, k.max((end & -size) - gap, 0))
            start, stop = k.select(is_block, first, begin), k.select(is_block, first + size, end)
            for position in k.range(start, stop - skipped):
                entry = groups.entry(k, position + k.select(position < gap, 0, skipped))
                job.sink.store(k, panel, totals, entry)


def _segment_of(k: Builder, groups: Groups, position: Value) -> Value:
    return first_where(k, 0, groups.segments - 1, lambda s: groups.offset(k, s + 1) > position)


def _total_segment(
    k: Builder, job: Reducer, blocks: Blocks, panel: Panel, begin: Value, end: Value
) -> Sequence[Value]:
    position = k.var(k.max(begin, end - 1) if job.reduction.op == "set" else begin)
    totals, size = job.new_totals(k), k.constant(1) << blocks.bits
    for source, _, _ in job.stretches(k, panel.copy, panel.segment, panel.segment + 1):
        read = source.reader(k, panel)
        with k.loop():
            k.break_if(position >= end)
            level = _largest_level(k, blocks, job.groups.count, position.get(), end)
            # Blocks of this size, until a larger one fits or no more do.
            first, most = position >> level.shift, end >> level.shift
            boundary = (first | (size - 1)) + 1
            last = k.select(boundary + size <= most, boundary, most)
            _take_in(k, job, blocks, panel, read, totals, level, first, last)
            position.set(last << level.shift)
    return totals


def _panel(
    k: Builder, job: Reducer, number: Value, rows: Value, is_narrow: bool
) -> tuple[Value, Panel]:
    """With its row. Columns count fastest, so that neighbouring work-items read neighbours."""
    tile, counters = job.tile, []
    for extent in (tile.width // tile.lanes, tile.height // tile.rows, rows):
        quotient = divide(number, k.coerce(extent, number.type), is_narrow)
        counters.append(number - quotient * extent)
        number = quotient
    left, top, row = counters
    return row, Panel(tile, number, row, top * tile.rows, left * tile.lanes)


def _largest_level(k: Builder, blocks: Blocks, count: Value, first: Value, last: Value) -> Level:
    """Of those that have a block which begins at `first` and ends by `last`."""
    shift, start, following = k.var(0), k.var(0), k.var(0)
    with k.loop():
        size = k.constant(1) << (shift + blocks.bits)
        k.break_if(((first & (size - 1)) != 0) | (first + size > last))
        shift += blocks.bits
        start.set(following)
        following += count >> shift
    return Level(shift.get(), start.get())


def _take_in(
    k: Builder,
    job: Reducer,
    blocks: Blocks,
    panel: Panel,
    read: Read,
    totals: Sequence[Variable],
    level: Level,
    first: Value,
    last: Value,
) -> None:
    """These loops are plain, so that the compiler unrolls them and their loads overlap."""
    with k.when(level.shift == 0):
        for position in k.range(first, last):
            own = totals if job.depth == 1 else job.new_totals(k)  # so that chains stay short
            job.include(k, own, read(job.groups.entry(k, position), None))
            job.include(k, totals, [] if own is totals else [own])
    with k.otherwise():
        for number in k.range(level.start + first, level.start + last):
            places = blocks.totals(job, panel, number)
            job.include(k, totals, [[place.load(job.tile.lanes) for place in places]])
