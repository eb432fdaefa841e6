"""Keeping some of a pattern's entries: mark them, sum each block's marks, and compress them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from stook.core.operation import Array, Shaped, Site, View
from stook.elementwise import reductions
from stook.ir import I32, I64, U8, U32, Address, Builder, Fixed, Size, Step, Target, Value
from stook.primitives.elements import dtype_holding
from stook.primitives.loops import at_most, ceil_div
from stook.primitives.rank_sort import OVERREAD, Run, sort_run
from stook.primitives.scan import plan_scan
from stook.primitives.sort import Cargo
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern
from stook.sparse.pattern.structure import (
    PatternOperation,
    Span,
    Structure,
    cargo_of,
    plan_span,
    store_before,
)

_ENTRY_WORK = 8
_SORT_WORK = 128


class Rule(NamedTuple):
    """Which entries stay, and their new indices.

    "mask": those that a boolean for each marks, with their own. "table": those whose index a table
    maps to below `width`. "range": those with one of the `width` indices from `low`, less that.
    """

    form: str
    low: Size = 0
    width: Size = 0
    sorts: bool = False  # on the CPU: whether to put each row's new, different indices in order


class _Sieve(NamedTuple):
    rule: Rule
    s: Structure
    selector: Address  # the mask or the table
    marks: Address  # a byte for each entry: whether it stays
    block: Fixed  # the entries of one vector
    ranks: Address  # for each block: how many of its entries stay, then how many before it do

    def entries(self, k: Builder, blocks: Span) -> tuple[Value, Value]:
        first, last = blocks.bounds(k)
        return first * self.block, k.min(last * self.block, self.s.count)

    def stays(self, entry: Value, lanes: int) -> Value:
        marks: Value = self.marks.of(U8).at(entry).load(lanes)
        return marks != 0

    def new_indices(self, k: Builder, entry: Value, lanes: int) -> Value:
        type = self.s.type
        if self.rule.form != "table":
            indices: Value = self.s.indices.of(type).at(entry).load(lanes) - self.rule.low.to(type)
            return indices
        places = [at_most(k, self.s.index_of(entry + n), self.s.columns - 1) for n in range(lanes)]
        return k.pack([self.selector.of(type)[place] for place in places])


class Filter(PatternOperation[tuple[Layout, Rule]]):
    """Offsets; and with room for every entry, the indices, and the values or else old positions.

    The operands are the offsets, the indices, the mask or the table, and perhaps values.
    """

    name = "sparse_filter"
    measures = True

    def results(self, how: tuple[Layout, Rule], operands: Sequence[Shaped]) -> Sequence[Shaped]:
        offsets, indices, _, *values = operands
        return offsets, indices, values[0] if values else indices

    def program(self, how: tuple[Layout, Rule], site: Site) -> list[Step]:
        (layout, rule), (*arrays, selector), target = how, site.operands[:3], site.target
        s, (offsets, *outs) = Structure.of(layout._replace(is_packed=False), arrays), site.results

        def spare(like: View) -> View:
            return site.scratch.array((s.count + OVERREAD,), like.dtype)

        block = Fixed(target.lanes(s.type))
        blocks = ceil_div(s.count, block)
        marks = site.scratch.array((s.count + block,), dtype_holding(U8))
        ranks = site.scratch.array((blocks + 1,), offsets.dtype)
        sieve = _Sieve(rule, s, selector.buffer, marks.buffer, block, ranks.buffer)
        indices, items = map(spare, outs) if rule.sorts else outs
        cargo = cargo_of(site.operands[3:], items)
        plan = partial(plan_span, work=(s.count + s.all_rows) * _ENTRY_WORK, target=target)
        steps = [
            *plan(mark_entries, sieve, count=blocks),
            *plan_scan(sieve.ranks, blocks, s.type, site.scratch, target),
            *plan(shift_offsets, sieve, offsets.buffer, count=offsets.size),
            *plan(compress_entries, sieve, indices.buffer, cargo, count=blocks),
        ]
        if not rule.sorts:
            return steps
        kept = s._replace(offsets=offsets.buffer, indices=indices.buffer)
        return steps + plan_row_sort(kept, outs[0], cargo_of([items], outs[1]), target)


def mark_entries(k: Builder, span: Span, sieve: _Sieve) -> None:
    type, block = sieve.s.type, sieve.block
    last_count = k.var(0)  # of a block that is not full
    for entry, lanes in k.strips(*sieve.entries(k, span), block):
        if sieve.rule.form == "mask":
            stays = sieve.selector.of(U8).at(entry).load(lanes) != 0
        else:
            stays = sieve.new_indices(k, entry, lanes).below(sieve.rule.width.to(type))
        sieve.marks.of(U8).at(entry).store(stays.to(U8))
        count = k.count(stays)
        if lanes < block:
            last_count += count
            count = last_count.get()
        sieve.ranks.of(type)[entry // block] = count.to(type)


def shift_offsets(k: Builder, span: Span, sieve: _Sieve, out: Address) -> None:
    type, block = sieve.s.type, sieve.block
    for row in span.positions(k):
        entry = sieve.s.offset(k, row)
        is_before = k.iota(block, I32) < (entry % block).to(I32)
        before = k.count(sieve.stays(entry & -block, block) & is_before)
        out.of(type)[row] = sieve.ranks.of(type)[entry // block] + before.to(type)


def compress_entries(k: Builder, span: Span, sieve: _Sieve, indices: Address, cargo: Cargo) -> None:
    type = sieve.s.type
    wide = cargo.type if cargo.type.bits >= 32 else U32  # narrow lanes have no compress
    place, end = (k.var(sieve.ranks.of(type)[block].to(I64)) for block in span.bounds(k))
    for entry, lanes in k.strips(*sieve.entries(k, span), min(sieve.block, k.target.lanes(wide))):
        stays = sieve.stays(entry, lanes)
        kept = k.compress(sieve.new_indices(k, entry, lanes), stays)
        items = k.compress(cargo.item(k, entry, lanes).to(wide), stays).to(cargo.type)
        stores = [(indices.of(type), kept), (cargo.out.of(cargo.type), items)]
        store_before(k, stores, place.get(), end.get())
        place += k.count(stays)


def plan_row_sort(s: Structure, indices: View, cargo: Cargo, target: Target) -> list[Step]:
    """On the CPU. The indices of `s` and the cargo's source are scratch, padded by `OVERREAD`."""
    count, arguments = s.count + s.all_rows, (s, indices.buffer, cargo)
    return plan_span(sort_rows, *arguments, count=count, work=count * _SORT_WORK, target=target)


def sort_rows(k: Builder, span: Span, s: Structure, indices: Address, cargo: Cargo) -> None:
    source = Run(s.indices.of(s.type), cargo.source and cargo.source.of(cargo.type))
    out = Run(indices.of(s.type), cargo.out.of(cargo.type))
    for row in k.range(*span.rows(k, s)):
        begin = s.offset(k, row)
        sort_run(k, source.at(begin), out.at(begin), s.offset(k, row + 1) - begin, may_repeat=False)


_FILTER = Filter()


def filtered(name: str, a: Matrices, frame: Frame, rule: Rule, selector: Array) -> Matrices:
    """`selector` is contiguous. A table has the dtype of the indices, and a range ignores it."""
    operands = (*a.pattern.arrays[:2], selector, *kinds.carried(a.values))
    offsets, indices, moved = _FILTER(name, (a.pattern.layout, rule), *operands)
    count = int(offsets[-1])
    values = kinds.delivered(a.values, kinds.trimmed(moved, count))
    return a.on(Pattern.of(frame, offsets, kinds.trimmed(indices, count)), values)


def masked(name: str, a: Matrices, mask: Array) -> Matrices:
    return filtered(name, a, a.pattern.frame, Rule("mask"), mask)


@untraced
def without_zeros(name: str, a: Matrices) -> Matrices:
    """A block, or a dense part, stays if any of it is not zero."""
    mask = kinds.plain(name, a.values)
    if not (mask.dtype.kind == "b" and kinds.are_words(mask)):
        mask = kinds.compute("not_equal", mask, 0)
    if mask.ndim > 1:
        mask = kinds.compute("less", 0, reductions.sum(mask, tuple(range(1, mask.ndim))))
    return masked(name, a, mask)
