"""Scatter on a device: number each update's place, sort by that key, and reduce each run of keys.

The axes along which no index changes are the columns of an update, and the others make its key.
Where the order of the updates cannot matter, atomics take the place of the sort.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stook.core.operation import View
from stook.indexing.access import NOWHERE
from stook.indexing.bounds import checks
from stook.indexing.gather.plan import plan_copy
from stook.indexing.nest import FIRST_TERM, Term, X, first_element, loops_of, terms_of
from stook.indexing.offsets import locate_position
from stook.indexing.scatter.request import Request
from stook.ir import I64, I128, U8, U64, Address, Buffer, Builder, Fixed, Size, Step, Value
from stook.primitives.elements import dtype_holding
from stook.primitives.groups import Space, item_lanes
from stook.primitives.loops import Loop, merge
from stook.primitives.radix_sort import plan_radix_sort
from stook.primitives.reductions import Reduction
from stook.segments.atomics import Table, commutes, plan_atomically
from stook.segments.contract import ONE, Groups, Panel, Read, Reducer, Tile, Traffic
from stook.segments.gpu import plan_on_device
from stook.segments.grouping import Grouping, index_type
from stook.segments.runs import Sorted, plan_run_offsets
from stook.segments.sinks import Output, floor_divide
from stook.segments.sources import Updates

_MAX_WIDE_MEAN = 2**31 - 2
_RESULT, _UPDATES = range(2)  # the streams of places and columns
_HALF = 32


class Ends(NamedTuple):
    """The engine's source and its sink. An update, and a place, are each a row of columns."""

    sorted: Sorted | None
    by_key: Size  # 1 if there is a segment for each key; else there is one for each rank
    values: Address
    updates: Updates
    sources: Space  # by update: its offset, and its number along the ids
    places: Space  # by key
    columns: Space  # in runs of a vector
    output: Output
    fills: bool  # places with no update get the identity
    covers: Size  # 1 if they are written at all
    is_split: bool  # a sum of 64-bit integers, kept exact in two planes of 32 bits each

    def locate(self, k: Builder, panel: Panel) -> tuple[Value, list[Value]]:
        """The panel's key, and its offset in each stream."""
        key = k.var(panel.segment)
        if self.sorted is not None:
            with k.when(self.by_key == 0):
                key.set(self.sorted.key(k, panel.segment))
        place = self.places.offsets(k, key.get())
        column = self.columns.offsets(k, panel.left // panel.tile.lanes)
        return key.get(), [a + b for a, b in zip(place, column, strict=True)]

    def reader(self, k: Builder, panel: Panel) -> Read:
        (_, offsets), lanes = self.locate(k, panel), panel.tile.lanes
        place, reduction = offsets[_RESULT] // self.output.element.bytes, self.output.reduction

        def read(entry: Value, upcoming: Value | None) -> Iterator[list[Value]]:
            offset, number = self.sources.offsets(k, entry)
            row = self.values + (offset + offsets[_UPDATES])
            if self.is_split:
                yield _halves(self.updates.element.load(row))
            else:
                yield [self.updates.term(k, reduction, row, number, 0, place, lanes)]

        return read

    def store(self, k: Builder, panel: Panel, totals: Sequence[Value], count: Value) -> None:
        key, offsets = self.locate(k, panel)
        with k.when((count + self.covers > 0) & key.below(self.places.size)):
            place = offsets[_RESULT] // self.output.element.bytes
            if self.is_split:
                self._store_wide_mean(self.output.out + offsets[_RESULT], totals, count)
            else:
                self.output.write(k, place, totals[0], None if self.fills else count)

    def _store_wide_mean(self, out: Address, totals: Sequence[Value], count: Value) -> None:
        """Long division, in two digits."""
        (high, low), element = totals, self.output.element
        if self.output.base and self.output.base.is_included:
            base_high, base_low = _halves(element.load(out))
            high, low, count = high + base_high, low + base_low, count + 1
        upper = floor_divide(high, count)
        lower = (((high - upper * count) << _HALF) + low).view(U64) // count.view(U64)
        element.store(out, (upper << _HALF) + lower.view(I64))


def _halves(value: Value) -> list[Value]:
    wide = value if value.type == U64 else value.to(I64)
    return [(wide >> _HALF).to(I64), (wide & (2**_HALF - 1)).to(I64)]


class Keyed(NamedTuple):
    """Each update's key. The space's `x` has a byte for each place, so an offset in it is one."""

    space: Space
    terms: Sequence[Term]
    first: Size
    skipped: Size  # the key of an update that is skipped, which sorts last

    @staticmethod
    def of(request: Request, places: int) -> Keyed:
        access, result, indices = request.access, request.result, request.indices
        free = _free_axes(request)
        shape = tuple(1 if axis in free else size for axis, size in enumerate(result.shape))
        keyed = View.dense(Buffer(0), shape, dtype_holding(U8)).broadcast(result.shape)
        loops, columns = enumerate(loops_of(access, keyed, request.updates, indices)), free.values()
        terms = tuple(terms_of(access, keyed, indices))
        kept = (Loop(n, (s[X], 0, *s[FIRST_TERM:])) for a, (n, s) in loops if a not in columns)
        first = first_element(access, keyed).offset
        return Keyed(Space.of(kept, FIRST_TERM + len(terms)), terms, first, places)

    def key(self, k: Builder, update: Value) -> Value:
        streams = self.space.offsets(k, update)
        offset, usable = locate_position(k, self.terms, streams)
        return k.select(usable, self.first + streams[X] + offset, self.skipped)


def plan_scatter(request: Request, packed: View | None) -> list[Step]:
    """`packed` is the grouping of the indices, if they are a `Segments`."""
    access, x, result, target = request.access, request.x, request.result, request.target
    fills = x is None or request.reduce in ("exp", "arg")
    copy_x = [] if fills or request.in_place or x is None else plan_copy(x, result, target)
    if result.nbytes == 0 or (request.is_idle and not fills):
        return [*checks(access, result, request.indices, target), *copy_x]

    free, sources = _free_axes(request), _sources(request)
    places, columns, lanes = _places_and_columns(request, free)
    # With more places than updates, only those that get one have a segment.
    by_key = packed is not None or fills or places.size <= sources.size
    is_grouped = packed is not None and packed.is_dense
    needs_offsets = by_key and not is_grouped
    is_atomic = needs_offsets and request.reduce != "mean" and commutes(request.reduction)
    if is_atomic:  # neighbouring work-items should update neighbouring words
        narrow = request._replace(target=replace(target, access_bytes=0))
        places, columns, lanes = _places_and_columns(narrow, free)

    out = result.buffer.moved(sum(access.walks[axis].start * result.strides[axis] for axis in free))
    is_whole = out == result.buffer and places.size * columns.size * lanes == result.size
    covers = bool(copy_x) and by_key and is_whole and _serves_as_base(request)
    output = request.sink(x if covers or request.reduce == "exp" else None, result)
    if covers:
        copy_x = []
    else:
        output = output._replace(out=out) if fills else output.in_place_at(out)
    if is_split := output.reduction.type == I128:
        output = output._replace(reduction=Reduction("sum", I64))
        if sources.size > _MAX_WIDE_MEAN:
            raise ValueError(
                f"a device takes the mean of at most {_MAX_WIDE_MEAN:,} 64-bit integers"
            )
    updates = (request.updates.buffer, request.source(), sources, places, columns)
    ends = Ends(None, int(by_key), *updates, output, fills, int(fills or covers), is_split)
    tile = Tile(Fixed(1 + is_split), ONE, columns.size * lanes, ONE, lanes, lanes, ONE, ONE)
    if is_atomic:
        keys = Keyed.of(request, places.size)
        table = Table.of(keys, ends, output.reduction, tile, places.size, request.scratch)
        *steps, last = plan_atomically(table, sources.size, target)
        return [*steps, *copy_x, last]
    if packed is not None and is_grouped:
        ids, groups, _ = Grouping.of(packed, sources.size, places.size)
        steps, sorted = list[Step](), Sorted(ids, groups.order, groups.count, groups.type)
    else:
        steps, sorted, groups = _plan_groups(request, sources.size, places.size, by_key)
    ends = ends._replace(sorted=sorted)
    reducer = Reducer(groups, ends, output.reduction, ends, tile)
    traffic = Traffic(tile.width * request.elements[1].bytes)
    unsettled = sorted if needs_offsets else None
    return [*steps, *copy_x, *plan_on_device(reducer, traffic, request.scratch, target, unsettled)]


def _serves_as_base(request: Request) -> bool:
    """Whether the sink can read `x` where it lies, which spares the launch that copies it."""
    x, result = request.x, request.result
    assert x is not None
    is_plain = request.parts == 1 and request.reduction.type != I128
    return is_plain and (not any(x.strides) or (x.is_dense and result.is_dense))


def _plan_groups(
    request: Request, count: int, places: int, by_key: bool
) -> tuple[list[Step], Sorted, Groups]:
    """The offsets of keys are left to the engine, which spares a launch."""
    scratch, target, type = request.scratch, request.target, index_type(count, places + 1)
    segments = places if by_key else count
    keys, order, offsets = (
        scratch.array((size,), dtype_holding(type)).buffer for size in (count, count, segments + 1)
    )
    sorted, made_by = Sorted(keys, order, count, type), Keyed.of(request, places)
    steps = plan_radix_sort(keys, order, count, places, type, scratch, target, made_by)
    if not by_key:
        steps.append(plan_run_offsets(sorted, offsets, segments, target))
    return steps, sorted, Groups(count, segments, offsets, order, type)


def _free_axes(request: Request) -> dict[int, int]:
    """The axes of `x`, each with the selection's, along which no index changes: the columns."""
    access = request.access
    indexed = {axis for lookup in access.lookups for axis in lookup.axes}
    loops = loops_of(access, request.result, request.updates, request.indices)
    return {
        axis: walk.follows
        for axis, walk in enumerate(access.walks)
        if axis not in indexed
        and walk.follows != NOWHERE
        and not any(loops[walk.follows].strides[FIRST_TERM:])
    }


def _places_and_columns(request: Request, free: dict[int, int]) -> tuple[Space, Space, Fixed]:
    """Also the numbers in each column: several, where both arrays are contiguous."""
    access, result, updates = request.access, request.result, request.updates
    places, columns = [], []
    for axis, (size, walk) in enumerate(zip(result.shape, access.walks, strict=True)):
        if axis in free:
            strides = (walk.step * result.strides[axis], updates.strides[walk.follows])
            columns.append(Loop(access.shape[walk.follows], strides))
        else:
            places.append(Loop(size, (result.strides[axis], 0)))
    columns.sort(key=lambda loop: -abs(loop.strides[_RESULT]))
    adjacent, lanes = tuple(each.bytes for each in request.elements), request.reduction.least_lanes
    columns.append(Loop(request.parts // lanes, adjacent))
    *outer, inner = merge(columns) or columns[-1:]
    if inner.strides == adjacent and lanes == 1 and request.reduction.type != I128:
        lanes = item_lanes(request.target, max(adjacent), inner.extent)
        inner = Loop(inner.extent // lanes, tuple(stride * lanes for stride in adjacent))
    return Space.of(places, 2), Space.of([*outer, inner], 2), Fixed(lanes)


def _sources(request: Request) -> Space:
    access, free = request.access, _free_axes(request).values()
    along = access.lookups[0].follows[-1] if request.reduce == "arg" else None
    strides = [(stride, int(axis == along)) for axis, stride in enumerate(request.updates.strides)]
    return Space.of((Loop(n, strides[a]) for a, n in enumerate(access.shape) if a not in free), 2)
