"""Sparse times dense: out[i] = values[e] * x[indices[e]], reduced over the entries e of row i.

Tasks take equal shares of the entries and row ends together, so neither one long row nor one
large member idles a thread. A share that stops inside a long row leaves a carry, which
`join_carries` adds. The cuts depend on the pattern alone, so the bits do not depend on the threads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stook.core.operation import CACHE_LINE, Scratch
from stook.ir import I64, Address, Builder, Fixed, Operand, Pointer, Size, Step, Target, Value
from stook.ir.values import Variable
from stook.primitives.elements import Element, dtype_holding
from stook.primitives.groups import item_each, own_position
from stook.primitives.loops import ceil_div, task_work
from stook.primitives.reductions import Reduction
from stook.sparse.kernels.walking import Structure, at_most

MIN_SHARE = 64  # steps: a share costs two binary searches, and perhaps a carry
ITEM_SHARE = 32  # on a device, where more shares mean more work-items
CACHED_BYTES = 1 << 20  # an x that stays in L2 needs no prefetching
_ENTRY_WORK = 48  # what an entry costs besides its row of x, in bytes moved
_PREFETCH_BYTES, _MAX_AHEAD = 4096, 24
_MAX_TILE_ROWS = 8
_VECTOR_SHARE = 4096  # its terms stay in L1
_CHAINS = 4  # independent sums that hide the latency of an addition in a long, narrow row
_NO_CARRY = -1


class Operands(NamedTuple):
    """Contiguous arrays. A complex number counts as two of the reduction's type."""

    values: Address
    x: Address
    x_element: Element
    out: Address
    width: Size  # of a row of x and of out
    block_height: Fixed
    block_width: Fixed
    copies: Size  # products that share the pattern
    values_stride: Size  # in bytes, from copy to copy; 0 if they share these too
    x_stride: Size
    reduction: Reduction


class Shares(NamedTuple):
    count: Size  # for each copy
    steps: Size
    cuts: Address  # for each share, the row of out that its carry belongs to
    carries: Address


class Tile(NamedTuple):
    """The totals that stay in registers: `rows` of a block, by `vectors` across a panel."""

    rows: Fixed
    lanes: Fixed
    vectors: Fixed
    panel: Size  # elements; the last vector moves left to fit
    ahead: Size | None  # entries to prefetch


def plan_product(s: Structure, job: Operands, scratch: Scratch, target: Target) -> list[Step]:
    type, parts = job.reduction.type, job.reduction.least_lanes
    steps, row_bytes = s.count + s.all_rows, job.width * type.bytes
    step_work = row_bytes * max(job.block_height, job.block_width) + _ENTRY_WORK
    work = job.copies * steps * step_work
    size = ITEM_SHARE if target.is_gpu else max(task_work(work) // step_work, MIN_SHARE)
    is_vector = (job.width, job.block_height, job.block_width) == (1, 1, 1) and type.bits >= 32
    size = min(size, _VECTOR_SHARE) if is_vector else size
    shares = Shares(ceil_div(steps, size), size, job.out, job.out)
    count = job.copies * shares.count
    if shares.count > 1:
        cuts = scratch.array((count,), np.dtype(np.int64))
        carries = scratch.array((count, job.block_height, job.width), dtype_holding(type))
        shares = shares._replace(cuts=cuts.buffer, carries=carries.buffer)
    if target.is_gpu:
        tile = Tile(_tile_rows(job.block_height), Fixed(parts), Fixed(1), Fixed(parts), None)
        items = count * job.width // parts
        main = item_each(
            multiply_columns, s, job, shares, tile, count=items, target=target, work=work
        )
        join = item_each(join_columns, job, shares, count=items * job.block_height, target=target)
        return [main, join] if shares.count > 1 else [main]
    if is_vector:
        job = job._replace(width=Fixed(1))
        main = Step.of(multiply_vector, s, job, shares, groups=count, work=work)
    else:
        tile = _register_tile(s, job, target)
        if isinstance(tile.panel, Fixed) and tile.panel == job.width:
            job = job._replace(width=tile.panel)
        note = f"{tile.rows} x {tile.vectors} vectors of {tile.lanes}"
        main = Step.of(multiply_rows, s, job, shares, tile, groups=count, work=work, note=note)
    join = Step.of(join_carries, job, shares, groups=1, work=count * CACHE_LINE)
    return [main, join] if shares.count > 1 else [main]


def _tile_rows(height: int) -> Fixed:
    return Fixed(max(rows for rows in range(1, _MAX_TILE_ROWS + 1) if height % rows == 0))


def _register_tile(s: Structure, job: Operands, target: Target) -> Tile:
    type, width, rows = job.reduction.type, job.width, _tile_rows(job.block_height)
    lanes = min(max(target.lanes(type), job.reduction.least_lanes), 1 << (width.bit_length() - 1))
    registers = 16 if target.isa in ("avx512", "neon") else 8  # half of them
    panels = ceil_div(width, lanes * max(1, registers // rows))
    vectors = ceil_div(width, lanes * panels)
    panel = Fixed(lanes * vectors) if lanes * vectors <= width else width
    row_bytes = width * job.x_element.bytes * job.block_width
    misses = s.all_columns * row_bytes > CACHED_BYTES and row_bytes >= CACHE_LINE // 2
    ahead = max(2, min(_PREFETCH_BYTES // row_bytes, _MAX_AHEAD)) if misses else None
    return Tile(rows, Fixed(lanes), Fixed(vectors), panel, ahead)


def multiply_rows(k: Builder, s: Structure, job: Operands, shares: Shares, tile: Tile) -> None:
    """Vectors run across the row, whose totals stay in registers until it ends."""
    s = s.exact(k)
    for part in _own_parts(k, s, job, shares, k.group, k.item == 0):
        for row in part.rows(k, s):
            for left in _steps(k, job.width, tile.panel):
                _multiply_panel(k, s, job, tile, part, row, k.min(left, job.width - tile.panel))


def multiply_vector(k: Builder, s: Structure, job: Operands, shares: Shares) -> None:
    """All the terms first, then vectors along each row: neither branches on a short row's length."""
    s, reduction, size = s.exact(k), job.reduction, job.x_element.bytes
    type, lanes = reduction.type, k.target.lanes(reduction.type)
    room, counting = 2 * _VECTOR_SHARE, type.as_kind("int")
    terms, nothing = k.local(room + 2 * lanes, type), _start(k, reduction, lanes)
    for part in _own_parts(k, s, job, shares, k.group, k.item == 0):
        count = at_most(k, k.min(s.offset(k, part.bottom), part.last) - part.first, room)
        for place, step in k.strips(0, count, lanes):
            entry = part.first + place
            places = [at_most(k, s.index(entry + n), part.last_index) * size for n in range(step)]
            factors = job.x_element.decode(k, part.x.of(job.x_element.raw).gather(places))
            terms.at(place).store(part.values.of(type).at(entry).load(step) * factors)
        for row in part.rows(k, s):
            place, end = (at_most(k, entry - part.first, count) for entry in (row.first, row.last))
            place, totals = k.var(place), [k.var(nothing), k.var(nothing)]
            with k.loop():
                k.break_if(end - place <= 2 * lanes)
                for n, total in enumerate(totals):
                    total.set(reduction.combine(k, total, terms.at(place + n * lanes).load(lanes)))
                place += 2 * lanes
            for n, total in enumerate(totals):
                is_own = k.iota(lanes, counting) + n * lanes < (end - place).to(counting)
                rest = k.select(is_own, terms.at(place + n * lanes).load(lanes), nothing)
                total.set(reduction.combine(k, total, rest))
            combine = functools.partial(reduction.combine, k)
            _deliver(
                k, s, reduction, part, row, [(k.constant(0), k.fold(combine, combine(*totals)))]
            )


def multiply_columns(k: Builder, s: Structure, job: Operands, shares: Shares, tile: Tile) -> None:
    """A work-item has one column of one share, so that neighbours read neighbouring memory."""
    for position in own_position(k, job.copies * shares.count * job.width // tile.lanes):
        share, left = position * tile.lanes // job.width, position * tile.lanes % job.width
        for part in _own_parts(k, s, job, shares, share, left == 0):
            for row in part.rows(k, s):
                _multiply_panel(k, s, job, tile, part, row, left)


class _Row(NamedTuple):
    """The entries of one row that fall to one share."""

    number: Value
    first: Value
    last: Value


class _Part(NamedTuple):
    """The rows of one member that fall to one share, and where their totals go."""

    top: Value
    bottom: Value
    first: Value
    last: Value  # of the whole share
    values: Pointer
    x: Pointer  # the member's own rows
    last_index: Value
    out: Pointer
    row_size: Size
    carried_row: Value
    carry: Pointer

    def rows(self, k: Builder, s: Structure) -> Iterator[_Row]:
        begin = k.var(self.first)
        for row in k.range(self.top, self.bottom):
            end = at_most(k, s.offsets.of(s.type.as_kind("uint"))[row + 1], self.last)
            yield _Row(row, begin.get(), end)
            begin.set(end)


def _own_parts(
    k: Builder, s: Structure, job: Operands, shares: Shares, share: Value, reports: Value
) -> Iterator[_Part]:
    copy, number = share // shares.count, share % shares.count
    top, first, _ = _cut(k, s, shares, number)
    bottom, last, is_inside = _cut(k, s, shares, number + 1)
    with k.when(reports & (shares.count > 1)):
        shares.cuts.of(I64)[share] = k.select(is_inside, copy * s.all_rows + bottom, _NO_CARRY)
    size, type = job.block_height * job.width, job.reduction.type
    values, carry = job.values + copy * job.values_stride, shares.carries.of(type).at(share * size)
    results = (job.out.of(type).at(copy * s.all_rows * size), size, bottom, carry)
    row_bytes = job.block_width * job.width * job.x_element.bytes
    for member in s.members_over(k, top, bottom + is_inside.to(I64)):
        entries = (k.max(s.offset(k, member.first), first), last)
        x = job.x + (copy * job.x_stride + member.left * row_bytes)
        operands = (values, x, s.all_columns - 1 - member.left)
        yield _Part(member.first, member.last, *entries, *operands, *results)


def _cut(k: Builder, s: Structure, shares: Shares, number: Value) -> tuple[Value, Value, Value]:
    """A share's first row and entry, and whether it is inside that row. Short rows stay whole."""
    row = s.row_after(k, number * shares.steps)
    begin, entry = s.offset(k, row), k.min(number * shares.steps - row, s.count)
    is_inside = (entry - begin > shares.steps >> 1) & (row < s.all_rows)
    return row, k.select(is_inside, entry, begin), is_inside


def _multiply_panel(
    k: Builder, s: Structure, job: Operands, tile: Tile, part: _Part, row: _Row, left: Value
) -> None:
    reduction = job.reduction
    columns = [v * tile.lanes for v in range(tile.vectors - 1)] + [tile.panel - tile.lanes]
    x, size = part.x + left * job.x_element.bytes, job.x_element.bytes
    row_bytes = job.width * size

    def new_totals() -> list[list[Variable]]:
        start = _start(k, reduction, tile.lanes)
        return [[k.var(start) for _ in columns] for _ in range(tile.rows)]

    def add(totals: list[list[Variable]], top: Operand, entry: Value) -> None:
        source = x + at_most(k, s.index(entry), part.last_index) * (job.block_width * row_bytes)
        if tile.ahead is not None:
            later = s.index(k.min(entry + tile.ahead, s.count - 1))
            upcoming = x + later * (job.block_width * row_bytes)
        for depth in _steps(k, job.block_width, Fixed(1)):
            if tile.ahead is not None:
                for offset in range(0, tile.vectors * tile.lanes * size, CACHE_LINE):
                    (upcoming + (depth * row_bytes + offset)).prefetch()
                (upcoming + (depth * row_bytes + tile.panel * size - 1)).prefetch()
            line = source + depth * row_bytes
            factors = [job.x_element.load(line + column * size, tile.lanes) for column in columns]
            for number, row_totals in enumerate(totals):
                cell = (entry * job.block_height + top + number) * job.block_width + depth
                weight = _weight(k, reduction, part.values, cell, tile.lanes)
                for total, factor in zip(row_totals, factors, strict=True):
                    total.set(accumulate(k, reduction, total, weight, factor))

    for top in _steps(k, job.block_height, tile.rows):
        totals, position = new_totals(), k.var(row.first)
        chains = 1 if k.target.is_gpu else _CHAINS // (tile.rows * tile.vectors)
        if chains > 1:
            with k.when(row.last - position >= 2 * _CHAINS):
                sums = [totals, *(new_totals() for _ in range(chains - 1))]
                whole = position + ((row.last - position) & -chains)
                for entry in k.range(position, whole, chains):
                    for step, chain in enumerate(sums):
                        add(chain, top, entry + step)
                position.set(whole)
                for chain in sums[1:]:
                    for total, other in zip(_flat(totals), _flat(chain), strict=True):
                        total.set(reduction.combine(k, total, other))
        for entry in k.range(position, row.last):
            add(totals, top, entry)
        places = [(top + n) * job.width + left + c for n in range(tile.rows) for c in columns]
        _deliver(k, s, reduction, part, row, list(zip(places, _flat(totals), strict=True)))


def _deliver(
    k: Builder,
    s: Structure,
    reduction: Reduction,
    part: _Part,
    row: _Row,
    totals: list[tuple[Value, Value]],
) -> None:
    with k.when(row.number == part.carried_row, likely=False):
        for place, total in totals:
            part.carry.at(place).store(total)
    with k.otherwise():
        for place, total in totals:
            if reduction.op != "sum":
                is_empty = s.offset(k, row.number) == s.offset(k, row.number + 1)
                total = k.select(is_empty, 0, total)
            part.out.at(row.number * part.row_size + place).store(total)


def _start(k: Builder, reduction: Reduction, lanes: int) -> Value:
    """A sum starts from +0.0, which is what an empty row gives."""
    if reduction.op == "sum":
        return k.constant(0, reduction.type.vector(lanes))
    return reduction.identity(k, lanes)


def _weight(k: Builder, reduction: Reduction, values: Pointer, cell: Value, lanes: int) -> Value:
    if reduction.is_complex:
        return k.shuffle(values.of(reduction.type).at(2 * cell).load(2), [0, 1] * (lanes // 2))
    return k.splat(values.of(reduction.type)[cell], lanes)


def accumulate(k: Builder, reduction: Reduction, total: Value, a: Value, b: Value) -> Value:
    """`total` combined with a * b."""
    if reduction.is_complex:
        return total + Reduction("prod", reduction.type, True).combine(k, a, b)
    if reduction.op == "sum" and reduction.type.kind == "float":
        return k.multiply_add(a, b, total)
    return reduction.combine(k, total, a * b)


def _steps(k: Builder, stop: Size, step: Size) -> Iterable[Value]:
    """A loop from 0, unless it is known to have one turn."""
    if isinstance(stop, int) and isinstance(step, int) and stop <= step:
        return [k.constant(0)]
    return k.range(0, stop, step)


def _flat(totals: list[list[Variable]]) -> list[Variable]:
    return [total for row in totals for total in row]


def join_carries(k: Builder, job: Operands, shares: Shares) -> None:
    reduction, size = job.reduction, k.coerce(job.block_height * job.width, I64)
    for share in k.range(0, job.copies * shares.count):
        with k.when(_begins_carries(k, shares, share)):
            for place, lanes in k.strips(
                0, size, k.target.lanes(reduction.type), reduction.least_lanes
            ):
                _join(k, job, shares, share, place, lanes)


def join_columns(k: Builder, job: Operands, shares: Shares) -> None:
    lanes, size = job.reduction.least_lanes, job.block_height * job.width
    for position in own_position(k, job.copies * shares.count * size // lanes):
        share = position * lanes // size
        with k.when(_begins_carries(k, shares, share)):
            _join(k, job, shares, share, position * lanes % size, lanes)


def _begins_carries(k: Builder, shares: Shares, share: Value) -> Value:
    cuts = shares.cuts.of(I64)
    is_first: Value = (share == 0) | (cuts[k.max(share - 1, 0)] != cuts[share])
    return (cuts[share] != _NO_CARRY) & is_first  # type: ignore[no-any-return]


def _join(k: Builder, job: Operands, shares: Shares, share: Value, at: Value, lanes: int) -> None:
    """Adds the carries of one row, in order, to what the share that ended it wrote."""
    reduction, size, cuts = job.reduction, job.block_height * job.width, shares.cuts.of(I64)
    out = job.out.of(reduction.type).at(cuts[share] * size + at)
    total = k.var(out.load(lanes))
    for other in k.range(share, job.copies * shares.count):
        k.break_if(cuts[other] != cuts[share])
        carry = shares.carries.of(reduction.type).at(other * size + at).load(lanes)
        total.set(reduction.combine(k, total, carry))
    out.store(total)
