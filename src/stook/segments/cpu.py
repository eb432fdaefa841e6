"""The grouped driver on the CPU: each task totals its share of the segments in registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from stook.core.operation import Scratch
from stook.ir import Builder, Fixed, Size, Step, Target, Value, Variable, larger, smaller
from stook.primitives.chains import CARRIED_CHAIN, carried
from stook.primitives.elements import dtype_holding
from stook.primitives.loops import ceil_div, task_work
from stook.segments.contract import Panel, Read, Reducer, Traffic, steps_to
from stook.segments.scalars import reduce_scalars
from stook.segments.shares import Shares, join_cut_segments

MIN_SHARE = 32  # steps: a share costs two binary searches, and perhaps a partial total
MIN_PIECE_BYTES = 16 << 10  # shorter pieces of rows defeat the hardware's prefetcher
_MAX_SHARES = 256  # each has room for two partial totals
_CHAINS = 4  # independent sums that hide the latency of a multiply-add


def plan_on_cpu(job: Reducer, traffic: Traffic, scratch: Scratch, target: Target) -> list[Step]:
    groups, tile, type = job.groups, job.tile, job.reduction.type
    steps = groups.count + groups.segments
    work = tile.copies * steps * traffic.work
    size = larger(task_work(work) // traffic.work, ceil_div(steps, _MAX_SHARES), MIN_SHARE)
    is_scalar = traffic.is_scalar and groups.order is None and type.bits in (32, 64)
    count = ceil_div(steps, size)
    tasks = tile.copies * count
    cuts = scratch.array((tasks,), np.dtype(np.int64))
    partials = scratch.array((tasks * smaller(count - 1, 1), 2, tile.size), dtype_holding(type))
    shares = Shares(count, size, cuts.buffer, partials.buffer)

    if is_scalar and groups.count >= target.lanes(type):
        main = Step.of(reduce_scalars, job, shares, groups=tasks, work=work)
    else:
        # Where even the fewest entries are several tasks' work, each takes a piece of the columns.
        most_pieces = tile.width * type.bytes // MIN_PIECE_BYTES
        pieces = larger(1, smaller(work // tasks // task_work(work), most_pieces))
        piece = ceil_div(tile.width, pieces * tile.span) * tile.span
        chains = Fixed(max(_CHAINS // tile.totals, 1) if traffic.is_chained else 1)
        tasks_in_all = tasks * ceil_div(tile.width, piece)
        arguments = (job, shares, piece, traffic.ahead, chains)
        main = Step.of(reduce_rows, *arguments, groups=tasks_in_all, work=work)
        main = main.noting(
            "{} x {} vectors of {}", tile.planes * tile.rows, tile.vectors, tile.lanes
        )
    main = main._replace(work=work + groups.count * traffic.extra_work)
    if count == 1:
        return [main]
    return [main, Step.of(join_cut_segments, job, shares, groups=tasks - 1, work=partials.nbytes)]


def reduce_rows(
    k: Builder, job: Reducer, shares: Shares, piece: Size, ahead: Size | None, chains: Fixed
) -> None:
    """Vectors run across the row. The last panel moves left to fit, and repeats a little work."""
    groups, tile = job.groups, job.tile
    is_one_panel = isinstance(tile.width, Fixed) and tile.width == tile.span
    pieces = 1 if is_one_panel else (tile.width + piece - 1) // piece
    share, start = shares.own(k, groups, k.group // pieces), k.group % pieces * piece
    columns = tile.width if is_one_panel else k.min(piece, tile.width - start)
    turns = max(CARRIED_CHAIN // job.depth, 1)
    for source, segment, first, last in share.segments(k, job):
        for top in steps_to(k, tile.height, tile.rows):
            for left in steps_to(k, columns, tile.span):
                left = k.min(start + left, tile.width - tile.span)
                panel, totals = Panel(tile, share.copy, segment, top, left), job.new_totals(k)
                read = source.reader(k, panel)
                include = functools.partial(_include, k, job, read, ahead)
                for begin, end in carried(k, job.reduction, totals, first, last, turns=turns):
                    rest = _in_chains(k, job, totals, begin, end, chains, include)
                    for position in k.range(rest, end):
                        include(totals, position)
                share.deliver(k, job, panel, totals, last - first)


def _include(
    k: Builder, job: Reducer, read: Read, ahead: Size, totals: Sequence[Variable], position: Value
) -> None:
    def entry(steps: Size) -> Value:
        return job.groups.entry(k, k.min(position + steps, job.groups.count - 1))

    if ahead is not None and job.groups.order is not None and hasattr(job.source, "anticipate"):
        job.source.anticipate(k, entry(2 * ahead))
    upcoming = None if ahead is None else entry(ahead)
    job.include(k, totals, read(job.groups.entry(k, position), upcoming))


def _in_chains(
    k: Builder,
    job: Reducer,
    totals: Sequence[Variable],
    first: Value,
    last: Value,
    chains: int,
    include: Callable[[Sequence[Variable], Value], None],
) -> Value:
    """Deals a long run's entries out among independent totals. Gives where the rest begins."""
    rest = k.var(first)
    if chains > 1:
        with k.when(last - first >= 2 * _CHAINS):
            others = [job.new_totals(k) for _ in range(chains - 1)]
            rest += (last - first) & -chains
            for position in k.range(first, rest, chains):
                for step, chain in enumerate([totals, *others]):
                    include(chain, position + step)
            job.include(k, totals, others)
    return rest.get()
