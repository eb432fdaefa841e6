"""Ordering positions by integer keys on a GPU: stable, and the same on every run.

Each pass sorts by one digit, which has as many values as a group has work-items. A group counts
the digits of its tile of keys; then it sorts the tile in local memory, and writes out runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from stook.core.operation import Scratch
from stook.ir import (
    I32,
    I64,
    U8,
    U16,
    U32,
    Address,
    Builder,
    Pointer,
    Size,
    Step,
    Target,
    Type,
    Value,
    larger,
)
from stook.primitives.elements import dtype_holding
from stook.primitives.groups import group_each, item_each, own_position, scan_group
from stook.primitives.loops import ceil_div
from stook.primitives.rank_sort import rank_tile
from stook.primitives.scan import plan_scan

RANKED_KEYS = 1024  # up to here, one quadratic launch beats two for each digit
SUMMED_TILES = 128  # up to here each group adds up the others' counts, which spares a scan
_ITEM_KEYS = 8
_COHORT = 32  # work-items that compare their digits with each other: a mask's bits
_ONES = 0x01010101


class KeySource(Protocol):
    def key(self, k: Builder, position: Value) -> Value:
        """An int64. It may fail, and is then sorted as any other."""


class _Pass(NamedTuple):
    keys: Address
    count: Size
    shift: Size
    counts: Address  # of each digit in each tile
    tiles: Size
    is_scanned: bool  # then they lie by digit, and become the places where those keys go
    type: Type

    def tally(self, k: Builder, tile: Value) -> Pointer:
        """Of this work-item's digit."""
        slot = k.item * self.tiles + tile if self.is_scanned else tile * k.group_size + k.item
        counts: Pointer = self.counts.of(self.type)
        return counts.at(slot)

    def digit(self, k: Builder, key: Value) -> Value:
        digit: Value = (key >> self.shift.to(self.type)).to(I64) & (k.group_size - 1)
        return digit


def plan_radix_sort(
    keys: Address,
    order: Address,
    count: int,
    largest: int,
    type: Type,
    scratch: Scratch,
    target: Target,
    made_by: KeySource | None = None,
) -> list[Step]:
    """order = the positions, sorted by keys from 0 to `largest`. The keys stay as they are.

    With `made_by`, the first launch works the keys out too, and stores them.
    """
    digits = target.group_size
    if count <= RANKED_KEYS or digits < U32.bytes:
        ranking = item_each(rank_keys, keys, order, count, type, count=count, target=target)
        if made_by is None:
            return [ranking]
        making = item_each(make_keys, made_by, keys, count, type, count=count, target=target)
        return [making, ranking]
    tiles, dtype = ceil_div(count, digits * _ITEM_KEYS), dtype_holding(type)
    bits = digits.bit_length() - 1
    passes = larger(1, ceil_div(largest.bit_length(), bits))
    # Where launches cost most, a pass counts the next one's digits as it places the keys.
    is_chained = tiles <= SUMMED_TILES and type.bits == 32
    tables, table_bytes = passes if is_chained else 1, digits * tiles * type.bytes
    counts = scratch.array((tables * digits * tiles + 1,), dtype).buffer
    *spare_keys, spare_order = (scratch.array((count,), dtype).buffer for _ in range(3))
    scan = plan_scan(counts, digits * tiles, type, scratch, target) if tiles > SUMMED_TILES else []
    steps, source = [], order
    for number in range(passes):
        own = counts.moved(number * table_bytes * is_chained)
        job = _Pass(keys, count, number * bits, own, tiles, bool(scan), type)
        keys, placed = spare_keys[number % 2], (spare_order, order)[(passes - number) % 2]
        if number == 0 or not is_chained:
            counting = job, None if number else made_by, tables
            steps += [group_each(count_digits, *counting, count=tiles, target=target), *scan]
        placing = job, source, keys, placed, int(is_chained and number < passes - 1)
        steps.append(group_each(place_by_digit, *placing, count=tiles, target=target))
        source = placed
    return steps


def rank_keys(k: Builder, keys: Address, order: Address, count: Size, type: Type) -> None:
    for position in own_position(k, count):
        rank = rank_tile(k, keys.of(type), count, position, 1, may_repeat=True)[0].to(I64)
        order.of(type)[k.min(rank, count - 1)] = position.to(type)


def make_keys(k: Builder, source: KeySource, keys: Address, count: Size, type: Type) -> None:
    for position in own_position(k, count):
        keys.of(type)[position] = source.key(k, position).to(type)


def count_digits(k: Builder, job: _Pass, source: KeySource | None, tables: Size) -> None:
    """Also clears the tables of counts that follow its own."""
    for table in k.range(1, tables):
        job.tally(k, table * job.tiles + k.group)[0] = 0
    tile = _Tile(k, job, source)
    job.tally(k, k.group).store(tile.scan_cohorts().to(job.type))


def place_by_digit(
    k: Builder,
    job: _Pass,
    order: Address,
    placed_keys: Address,
    placed_order: Address,
    counts_next: Size,
) -> None:
    tile = _Tile(k, job)
    start, _ = scan_group(k, tile.scan_cohorts().to(I32))
    starts, moves = k.local(k.group_size, U16), k.local(k.group_size, job.type)
    starts[k.item], moves[k.item] = start.to(U16), _first_place(k, job) - start.to(job.type)
    k.barrier()
    sources = k.local(tile.size, U16)
    for slot, digit in tile.own_digits():
        place = starts[digit] + tile.counter(digit).load() + tile.ranks[slot]
        sources[place.to(I64)] = slot.to(U16)
    k.barrier()
    for slot in k.range(k.item, k.min(job.count - tile.first, tile.size), k.group_size):
        position = k.min(tile.first + sources[slot].to(I64), job.count - 1)
        key, original = job.keys.of(job.type)[position], k.var(position.to(job.type))
        with k.when(job.shift > 0):
            original.set(order.of(job.type)[position])
        place = k.clamp((moves[job.digit(k, key)] + slot.to(job.type)).to(I64), 0, job.count - 1)
        placed_keys.of(job.type)[place], placed_order.of(job.type)[place] = key, original
        with k.when(counts_next != 0):
            digit = job._replace(shift=job.shift + (k.group_size.bit_length() - 1)).digit(k, key)
            row = job.tiles + (place >> (tile.size.bit_length() - 1))
            k.combine_into("add", job.counts.of(U32).at(row * k.group_size + digit), 1)


def _first_place(k: Builder, job: _Pass) -> Value:
    """Where this tile's keys with this work-item's digit go."""
    if job.is_scanned:
        return job.tally(k, k.group).load()
    before, total = (k.var(k.constant(0, job.type)) for _ in range(2))
    for tile in k.range(0, job.tiles):
        count = job.tally(k, tile).load()
        before += k.select(tile < k.group, count, 0)
        total += count
    return scan_group(k, total.get())[0] + before


class _Tile:
    """A group's keys, each with its rank among those of its cohort that share its digit.

    A cohort has a run of the tile, and takes it in rounds of a key for each member.
    Past the last key, the largest digit fills the tile.
    """

    def __init__(self, k: Builder, job: _Pass, source: KeySource | None = None) -> None:
        self.k, self.size, self.members = k, k.group_size * _ITEM_KEYS, min(_COHORT, k.group_size)
        self.first, self.member = k.group * self.size, k.item & (self.members - 1)
        self.digits, self.ranks = k.local(self.size, U8), k.local(self.size, U16)
        self.counters = k.local(k.group_size // self.members * k.group_size, U16)
        for slot in self._own_slots():
            position, found = self.first + slot, k.var(k.group_size - 1)
            with k.when(position < job.count):
                if source is not None:
                    job.keys.of(job.type)[position] = source.key(k, position).to(job.type)
                found.set(job.digit(k, job.keys.of(job.type)[position]))
            self._digit_at(slot).store(found.to(U8))
        for counter in self._own_counters():
            counter[0] = 0
        k.barrier()
        word, byte = self._place
        own = k.constant(1, U32) << (8 * byte + word).to(U32)
        for slot, digit in self.own_digits():
            peers = self._peers(slot - self.member, digit)
            earlier = k.popcount(peers & (own - 1)).to(U16)
            self.ranks[slot] = rank = self.counter(digit).load() + earlier
            k.barrier()
            with k.when((peers ^ own) < own):  # the last of them
                self.counter(digit).store(rank + 1)
            k.barrier()

    def own_digits(self) -> Iterator[tuple[Value, Value]]:
        return ((slot, self._digit_at(slot).load().to(I64)) for slot in self._own_slots())

    def counter(self, digit: Value) -> Pointer:
        """This cohort's."""
        cohort = self.k.item >> (self.members.bit_length() - 1)
        return self.counters.at(cohort * self.k.group_size + digit)

    def scan_cohorts(self) -> Value:
        """The count of this work-item's digit. Each counter becomes the sum of those before it."""
        total = self.k.var(self.k.constant(0, U16))
        for counter in self._own_counters():
            count, counter[0] = counter[0], total
            total += count
        return total.get()

    def _own_slots(self) -> Iterator[Value]:
        first = (self.k.item - self.member) * _ITEM_KEYS + self.member
        return (first + turn * self.members for turn in self.k.range(0, _ITEM_KEYS))

    def _own_counters(self) -> Iterator[Pointer]:
        k, cohorts = self.k, self.k.group_size // self.members
        return (self.counters.at(cohort * k.group_size + k.item) for cohort in range(cohorts))

    @property
    def _place(self) -> tuple[Value, Value]:
        """A round's digits are dealt to its words in turn, so that `_peers` keeps their order."""
        words = self.members // U32.bytes
        return self.member & (words - 1), self.member >> (words.bit_length() - 1)

    def _digit_at(self, slot: Value) -> Pointer:
        word, byte = self._place
        return self.digits.at(slot - self.member + word * U32.bytes + byte)

    def _peers(self, first: Value, digit: Value) -> Value:
        """A mask of the members with this digit, found four at a time."""
        words = self.members // U32.bytes
        mask = self.k.constant(0, U32)
        for word in range(words):
            difference = self.digits.at(first).of(U32)[word] ^ (digit.to(U32) * _ONES)
            nonzero = ((difference & 0x7F * _ONES) + 0x7F * _ONES) | difference
            mask = mask | ((~nonzero & 0x80 * _ONES) >> (7 - word))
        return mask
