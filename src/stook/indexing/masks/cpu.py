"""Mask compaction: count each chunk, take the prefix sum, then compress each chunk to its place.

A mask is a run of problems (more than one only under vmap), each cut into equal chunks. A
problem's *tally* holds where each chunk's kept entries start, then their total, then the most
that any chunk keeps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from stook.indexing.access import ABSENT
from stook.ir import I64, U8, U32, Address, Builder, Pointer, Size, Type, Value
from stook.primitives.scan import exclusive_scan

TALLY_EXTRA = 2
_SPARSE = 64  # where fewer than one in so many are kept, skipping repays its mispredicted branches


class Mask(NamedTuple):
    entries: Address
    type: Type
    significant: Size  # the bits that make an entry nonzero: all but a float's sign
    size: Size  # entries in one problem
    chunks: Size  # in one problem
    length: Size  # of a chunk; the last may be shorter
    all_chunks: Size
    chunks_per_task: Size
    tallies: Address
    tally_type: Type

    def keeps(self, chunk: Chunk, position: Value, lanes: int) -> Value:
        entries = self.entries.of(self.type).at(chunk.problem * self.size + position).load(lanes)
        kept: Value = (entries & self.significant.to(self.type)) != 0
        return kept

    def tally(self, problem: Value) -> Pointer:
        tally: Pointer = self.tallies.of(self.tally_type).at(problem * (self.chunks + TALLY_EXTRA))
        return tally

    def tallied(self, k: Builder, count: Value) -> Value:
        """`count` in the tally's type. Fails if it does not fit."""
        k.fail_if(count.to(self.tally_type).to(I64) != count)
        return count.to(self.tally_type)

    def chunk(self, k: Builder, problem: Value, number: Value) -> Chunk:
        first = k.min(number * self.length, self.size)
        return Chunk(problem, number, first, k.min(first + self.length, self.size))


class Chunk(NamedTuple):
    problem: Value
    number: Value
    first: Value
    last: Value


def count_chunks(k: Builder, mask: Mask) -> None:
    for chunk in _own_chunks(k, mask):
        kept = k.var(0)
        for position, lanes in k.strips(chunk.first, chunk.last, k.target.lanes(mask.type)):
            kept += k.count(mask.keeps(chunk, position, lanes))
        mask.tally(chunk.problem)[chunk.number] = mask.tallied(k, kept)


def sum_counts(k: Builder, mask: Mask) -> None:
    tally, total, most = mask.tally(k.group), k.var(0), k.var(0)
    for chunk in k.range(0, mask.chunks):
        total += tally[chunk].to(I64)
        most.set(k.max(most, tally[chunk].to(I64)))
    tally[mask.chunks] = mask.tallied(k, total)
    exclusive_scan(k, tally, mask.chunks)
    tally[mask.chunks + 1] = most.to(mask.tally_type)


def compress_positions(k: Builder, mask: Mask, out: Address, size: Size) -> None:
    """out = the positions of the kept entries. Fails if there are more than `size`."""
    _compress(k, mask, out.of(I64), size, lambda position, lanes: position + k.iota(lanes))


def mark_absent(k: Builder, mask: Mask, out: Address, size: Size) -> None:
    """It serves devices too."""
    total = mask.tally(k.group)[mask.chunks].to(I64)
    for slot in k.range(k.max(total, 0) + k.item, size, k.group_size):
        out.of(I64)[k.group * size + slot] = ABSENT


def compress_elements(
    k: Builder, mask: Mask, out: Address, size: Size, x: Address, stride: Size | None, type: Type
) -> None:
    """out = x[mask], for elements of up to 8 bytes, `stride` apart or else contiguous."""

    def read(position: Value, lanes: int) -> Value:
        elements: Pointer = x.of(type)
        if stride is None:
            return elements.at(position).load(lanes)
        return elements.gather([(position + lane) * stride for lane in range(lanes)])

    _compress(k, mask, out.of(type), size, read)


def set_where(
    k: Builder, x: Address, type: Type, value: Address, mask: Address, size: Size, share: Size
) -> None:
    """Other elements are not even written back, since another thread may be setting them."""
    first, item = k.group * share, value.of(type).load()
    for position, lanes in k.strips(first, k.min(first + share, size), k.target.lanes(type)):
        chosen, place = mask.of(U8).at(position).load(lanes) != 0, x.of(type).at(position)
        with k.when(k.count(chosen) == lanes):
            place.store(k.splat(item, lanes))
        if lanes > 1:
            with k.otherwise(), k.when(k.any(chosen)):
                place.store(k.splat(item, lanes), chosen)


def _compress(
    k: Builder, mask: Mask, out: Pointer, size: Value, read: Callable[[Value, int], Value]
) -> None:
    """Whole vectors are stored while there is room: the next store overwrites their excess."""
    wide = out.element if out.element.bits >= 32 else U32  # narrow lanes have no compress
    lanes, stretch = k.target.lanes(wide), k.target.lanes(U8)
    for chunk in _own_chunks(k, mask):
        tally, target = mask.tally(chunk.problem), out.at(chunk.problem * size)
        cursor, end = k.var(tally[chunk.number].to(I64)), tally[chunk.number + 1].to(I64)
        k.fail_if((cursor < 0) | (end > size))
        is_sparse, first = (end - cursor) * _SPARSE < chunk.last - chunk.first, k.var(chunk.first)
        with k.loop():
            with k.when(is_sparse), k.loop():
                k.break_if(first + stretch > chunk.last)
                k.break_if(k.any(mask.keeps(chunk, first, stretch)))
                first += stretch
            k.break_if(first >= chunk.last)
            last = k.select(is_sparse, k.min(first + stretch, chunk.last), chunk.last)
            for position, step in k.strips(first, last, lanes):
                keeps = mask.keeps(chunk, position, step)
                kept = k.compress(read(position, step).to(wide), keeps).to(out.element)
                with k.when(cursor + step <= end):
                    target.at(cursor).store(kept)
                if step > 1:
                    with k.otherwise():
                        room = k.max(end - cursor, 0).to(wide)
                        target.at(cursor).store(kept, k.iota(step, wide) < room)
                cursor += k.count(keeps)
            first.set(last)
        k.fail_if(cursor != end)  # the mask has changed since it was counted


def _own_chunks(k: Builder, mask: Mask) -> Iterator[Chunk]:
    start = k.group * mask.chunks_per_task
    problem, number = k.var(start // mask.chunks), k.var(start % mask.chunks)
    for _ in k.range(start, k.min(start + mask.chunks_per_task, mask.all_chunks)):
        yield mask.chunk(k, problem.get(), number.get())
        number += 1
        with k.when(number == mask.chunks):
            number.set(0)
            problem += 1
