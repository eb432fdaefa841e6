"""Mask compaction on a device: the same tallies as on the CPU, with a work-group for each chunk."""

from __future__ import annotations

from stook.indexing.masks.cpu import Chunk, Mask
from stook.ir import I32, I64, Address, Builder, Size, Value
from stook.primitives.groups import fold_group, scan_group


def count_chunks(k: Builder, mask: Mask) -> None:
    chunk, kept = _own_chunk(k, mask), k.var(0)
    for position in k.range(chunk.first + k.item, chunk.last, k.group_size):
        kept += mask.keeps(chunk, position, 1).to(I64)
    total = fold_group(k, Value.__add__, kept)
    with k.when(k.item == 0):
        mask.tally(chunk.problem)[chunk.number] = mask.tallied(k, total)


def sum_counts(k: Builder, mask: Mask) -> None:
    tally, total, most = mask.tally(k.group), k.var(0), k.var(0)
    for first in k.range(0, mask.chunks, k.group_size):
        count, inside = k.var(0), first + k.item < mask.chunks
        with k.when(inside):
            count.set(tally[first + k.item].to(I64))
        before, here = scan_group(k, count.get())
        with k.when(inside):
            tally[first + k.item] = (total + before).to(mask.tally_type)
        total += here
        most.set(k.max(most, count))
    longest = fold_group(k, k.max, most)
    with k.when(k.item == 0):
        tally[mask.chunks] = mask.tallied(k, total)
        tally[mask.chunks + 1] = longest.to(mask.tally_type)


def compress_positions(k: Builder, mask: Mask, out: Address, size: Size) -> None:
    chunk = _own_chunk(k, mask)
    tally, target = mask.tally(chunk.problem), out.of(I64).at(chunk.problem * size)
    cursor = k.var(tally[chunk.number].to(I64))
    for first in k.range(chunk.first, chunk.last, k.group_size):
        position = first + k.item
        keeps = (position < chunk.last) & mask.keeps(chunk, k.min(position, chunk.last - 1), 1)
        before, here = scan_group(k, keeps.to(I32))
        with k.when(keeps & (cursor + before.to(I64)).below(size)):
            target[cursor + before.to(I64)] = position
        cursor += here.to(I64)
    kept = tally[mask.chunks].to(I64)
    k.fail_if((k.item == 0) & (kept > size), kept)


def _own_chunk(k: Builder, mask: Mask) -> Chunk:
    return mask.chunk(k, k.group // mask.chunks, k.group % mask.chunks)
