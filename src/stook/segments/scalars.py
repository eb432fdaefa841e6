"""The grouped driver where an entry is one number: vectors run along the entries."""

from __future__ import annotations

import functools
from typing import cast

from stook.ir import I64, Builder, Fixed, Pointer, Value
from stook.primitives.chains import carried
from stook.primitives.reductions import Reduction
from stook.segments.contract import Panel, Reducer, Scalars
from stook.segments.shares import Share, Shares

BATCH = 256  # segments: with more, their terms leave L1; with fewer, loops start and stop too often
LONG_RUNS = 20  # entries in a segment on average, from which a loop over each segment pays
_ROOM = BATCH * LONG_RUNS  # for a batch's terms


def reduce_scalars(k: Builder, job: Reducer, shares: Shares) -> None:
    """Goes through a share in batches of segments. One that the share cuts is a batch by itself."""
    share = shares.own(k, job.groups, k.group)
    top, size = k.var(share.top), k.var(BATCH)
    with k.loop():
        if hasattr(job.source, "bands"):
            size.set(k.min(2 * size, BATCH))
            with k.when(top >= share.whole):
                for totals, counts in job.source.bands(k, share.copy, top.get(), share.bottom):
                    _store(k, job, share.copy, top.get(), totals, counts)
                    top += totals.type.lanes
                    size.set(totals.type.lanes)  # the next band is likely to begin soon
        k.break_if(top >= share.end)
        are_whole = (top >= share.whole) & (top < share.bottom)
        end = k.select(are_whole, k.min(top + size, share.bottom), top + 1)
        first, last = job.groups.offset(k, top), job.groups.offset(k, end)
        with k.when(are_whole & (last - first).below((end - top) * LONG_RUNS)):
            _reduce_short(k, job, share._replace(top=top.get(), end=end, first=first, last=last))
        with k.otherwise():
            _reduce_long(k, job, share._replace(top=top.get(), end=end))
        top.set(end)


def _store(k: Builder, job: Reducer, copy: Value, top: Value, totals: Value, counts: Value) -> None:
    """Each lane is a segment."""
    lanes, zero = Fixed(totals.type.lanes), k.constant(0)
    panel = Panel(job.tile._replace(lanes=lanes, span=lanes), copy, top, zero, zero)
    job.sink.store(k, panel, [totals], counts)


def _reduce_long(k: Builder, job: Reducer, batch: Share) -> None:
    """A segment's last vector moves back to fit, and the lanes that are not its own are ignored."""
    reduction, zero = job.reduction, k.constant(0)
    lanes, counting = k.target.lanes(reduction.type), reduction.type.as_kind("int")
    for source, segment, first, last in batch.segments(k, job):
        along, total = cast(Scalars, source).along, k.var(reduction.identity(k, lanes))
        rest = first + (k.max(last - first - 1, 0) & -lanes)
        for chain in carried(k, reduction, [total], first, rest, lanes):
            for position in k.range(*chain, lanes):
                total.set(reduction.include(k, total, along(k, position, lanes)))
        start = k.max(last - lanes, 0)
        places = k.iota(lanes, counting) + (start - rest).to(counting)
        is_own = places.below(k.max(last - rest, 0).to(counting))
        total.set(k.select(is_own, reduction.include(k, total, along(k, start, lanes)), total))
        folded = k.fold(functools.partial(reduction.combine, k), total)
        panel = Panel(job.tile, batch.copy, segment, zero, zero)
        batch.deliver(k, job, panel, [folded], last - first)


def _reduce_short(k: Builder, job: Reducer, batch: Share) -> None:
    """All of the terms are made first; then many segments are reduced at once, under masks.

    A loop over each segment's few entries would spend most of its time on mispredicted exits.
    """
    groups, type = job.groups, job.reduction.type
    lanes, counting = k.target.lanes(type), type.as_kind("int")
    count, segments = batch.last - batch.first, batch.end - batch.top
    terms, totals = k.local(_ROOM + 2 * lanes, type), k.local(BATCH, type)
    # The batch's segment s has the terms from starts[s] to starts[s + 1].
    starts, offsets = k.local(BATCH + lanes, counting), groups.offsets.of(groups.type)
    for segment, step in k.strips(0, segments, lanes):
        start = offsets.at(batch.top + segment).load(step) - batch.first.to(groups.type)
        starts.at(segment).store(k.clamp(start, 0, count.to(groups.type)).to(counting))
    starts.at(segments).store(k.splat(count.to(counting), lanes))
    for source, *bounds in job.stretches(k, batch.copy, batch.top, batch.end):
        first, last = (k.clamp(groups.offset(k, s) - batch.first, 0, count) for s in bounds)
        for place, step in k.strips(first, last, lanes):
            term = cast(Scalars, source).along(k, batch.first + place, step)
            terms.at(place).store(job.reduction.admit(k, term))
    # Few outgrow a head of so many: none if most are empty, one if they average 2/3 of a vector.
    vectors = (2 * count > segments).to(I64) + (3 * count > 2 * lanes * segments).to(I64)
    for each in range(3):
        with k.when(vectors == each):
            _reduce_terms(k, job.reduction, terms, starts, segments, totals, each)
    for segment, step in k.strips(0, segments, lanes):
        counts = starts.at(segment + 1).load(step) - starts.at(segment).load(step)
        _store(k, job, batch.copy, batch.top + segment, totals.at(segment).load(step), counts)


def _reduce_terms(
    k: Builder,
    reduction: Reduction,
    terms: Pointer,
    starts: Pointer,
    segments: Value,
    totals: Pointer,
    vectors: int,
) -> None:
    """First the `vectors` that begin each segment, for many at once; then any long one's rest."""
    counting, lanes = starts.element, k.target.lanes(terms.element)
    combine, identity = functools.partial(reduction.combine, k), reduction.identity(k, lanes)
    head, step = vectors * lanes, max(vectors, 1) * lanes

    def masked(start: Value, length: Value) -> Value:
        """`length` terms from `start` on, but no more than a step."""
        own = terms.at(start.to(I64))
        parts = [
            k.select(k.iota(lanes, counting) + n < length, own.at(n).load(lanes), identity)
            for n in range(0, step, lanes)
        ]
        return functools.reduce(combine, parts)

    sizes, long_ones = (k.local(BATCH + lanes, counting) for _ in range(2))
    found = k.var(0)
    for segment in k.range(0, segments, lanes):
        lengths = starts.at(segment + 1).load(lanes) - starts.at(segment).load(lanes)
        sizes.at(segment).store(lengths)
        numbers = k.iota(lanes, counting) + segment.to(counting)
        long_ones.at(found).store(k.compress(numbers, lengths > head))
        found += k.count(lengths > head)
    for segment in k.range(0, segments, lanes):
        heads = [masked(starts.at(segment)[n], sizes.at(segment)[n]) for n in range(lanes)]
        totals.at(segment).store(reduction.fold_each(k, heads) if head else identity)
    for number in k.range(0, found):
        segment = long_ones[number].to(I64)
        place, end = k.var(starts[segment].to(I64) + head), starts[segment + 1].to(I64)
        rests = [k.var(identity) for _ in range(step // lanes)]
        with k.loop():
            k.break_if(end - place <= step)
            for vector, rest in enumerate(rests):
                rest.set(combine(rest, terms.at(place + vector * lanes).load(lanes)))
            place += step
        total = functools.reduce(combine, rests, masked(place, (end - place).to(counting)))
        totals[segment] = combine(totals[segment], k.fold(combine, total))
