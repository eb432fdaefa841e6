"""Numbering rows of integer keys in the order of their first appearance, on the CPU.

One open-addressed table serves all threads, in rounds of ever more rows. In a round the threads
look their rows up, and write nothing to the table; then one task inserts those that were not found,
in order. So the numbers do not depend on the threads, and where keys repeat, most work is shared.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stook.core.operation import Scratch, View
from stook.ir import BOOL, I32, I64, U64, Address, Builder, Fixed, Size, Step, Type, Value, larger
from stook.primitives.elements import Element, dtype_holding
from stook.primitives.hashes import hashed
from stook.primitives.loops import ceil_div, task_work

FIRST_BITS = 14  # a sparse table spares a few keys the mispredicted branches of collisions
CACHED_BITS = 16  # a smaller table stays in L2, and needs no prefetching
_SLOTS_A_KEY = 4  # with fewer, the table grows as many times
_ROUNDS = (64, 16, 8, 4, 2, 1)  # each ends after one in so many of the rows
_BLOCK = 1024
_FIXED_WIDTH = 4  # a loop over the words of so short a key would cost more than they do
_AHEAD = 32  # rows between the prefetch of a slot, that of its key, and their use
_WORD_WORK = 64
_FREE = -1
_SEED = int.from_bytes(os.urandom(7))  # so that no keys can be made to collide; no result shows it


class Columns(NamedTuple):
    """One array of keys, with `width` of them in a row."""

    address: Address
    element: Element
    stride: Size
    width: Size
    step: Size

    @staticmethod
    def of(view: View) -> Columns:
        stride, element = view.strides[0], Element.of(view.dtype)
        stride = Fixed(stride) if stride == element.bytes else stride
        width, step = (view.shape[1], view.strides[1]) if view.shape[1:] else (Fixed(1), Fixed(0))
        if width <= _FIXED_WIDTH and view.is_dense:
            stride, width, step = Fixed(width * element.bytes), Fixed(width), Fixed(element.bytes)
        return Columns(view.buffer, element, stride, width, step)


class Table(NamedTuple):
    keys: tuple[Columns, ...]
    known: Columns  # the key of each number, in words of one signed type
    slots: Address  # each holds a number, or is free
    bits: Address  # 2**bits slots are in use
    most_bits: Size
    seed: Size
    ids: Address
    type: Type  # of slots and ids
    firsts: Address  # the count of numbers, then the first row of each

    @property
    def word(self) -> Type:
        return self.known.element.type

    def key(self, number: Value) -> Address:
        return (self.known.address + number.to(I64) * self.known.stride).of(self.word)

    def slot(
        self, k: Builder, keys: Sequence[Columns], row: Value, lanes: int, bits: Value
    ) -> Value:
        mixed = k.var(k.splat(self.seed, lanes))
        for _, word in _words(k, keys, self.word, row, lanes):
            mixed.set(hashed(k, mixed ^ word.to(I64), 64))
        return (mixed.view(U64) >> (64 - bits).view(U64)).view(I64)


def plan_numbering(keys: Sequence[View], ids: View, firsts: View, scratch: Scratch) -> list[Step]:
    """The memory is for rows that all differ, but only the part that is needed is touched."""
    rows, columns, int64 = ids.size, tuple(map(Columns.of, keys)), dtype_holding(I64)
    words, most_bits = sum(each.width for each in columns), rows.bit_length() + 1
    word = dtype_holding(I32 if all(each.element.bytes <= 4 for each in columns) else I64)
    known = Columns.of(scratch.array((rows, words), word))
    slots, bits = scratch.array((1 << most_bits,), ids.dtype), scratch.array((), int64)
    numbers = ids.buffer, Element.of(ids.dtype).type, firsts.buffer
    table = Table(columns, known, slots.buffer, bits.buffer, most_bits, _SEED, *numbers)
    row_work = (words + 1) * _WORD_WORK
    share = ceil_div(task_work(rows * row_work), row_work * _BLOCK) * _BLOCK
    steps = [Step.of(start_table, table, groups=1, work=0)]
    for first, last in itertools.pairwise([0, *(rows // part for part in _ROUNDS)]):
        tasks, work = larger(1, ceil_div(last - first, share)), (last - first) * row_work
        steps.append(Step.of(look_up_keys, table, first, last, share, groups=tasks, work=work))
        steps.append(Step.of(insert_keys, table, first, last, groups=1, work=work))
    return steps


def start_table(k: Builder, table: Table) -> None:
    table.firsts.of(I64)[0] = 0
    _rebuild(k, table, k.min(table.most_bits, FIRST_BITS), k.constant(0))


def look_up_keys(k: Builder, table: Table, first: Size, last: Size, share: Size) -> None:
    start = first + k.group * share
    for block in k.range(start, k.min(start + share, last), _BLOCK):
        for row, _, number in _search(k, table, block, k.min(block + _BLOCK, last), False):
            table.ids.of(table.type)[row] = number


def insert_keys(k: Builder, table: Table, first: Size, last: Size) -> None:
    firsts, ids, slots = table.firsts.of(I64), table.ids.of(table.type), table.slots.of(table.type)
    count = k.var(firsts[0])
    for block in k.range(first, last, _BLOCK):
        bits = table.bits.of(I64).load()
        is_full = (count + _BLOCK) * _SLOTS_A_KEY > k.constant(1) << bits
        with k.when(is_full & (bits < table.most_bits)):
            _rebuild(k, table, k.min(bits + 2, table.most_bits), count.get())
        for row, slot, number in _search(k, table, block, k.min(block + _BLOCK, last), True):
            ids[row] = number
            with k.when(number == _FREE):
                ids[row] = slots[slot] = count.to(table.type)
                for place, word in _words(k, table.keys, table.word, row):
                    table.key(count.get())[place] = word
                count += 1
                firsts[count] = row
    firsts[0] = count


def _search(
    k: Builder, table: Table, first: Value, last: Value, only_missing: bool
) -> Iterator[tuple[Value, Value, Value]]:
    """Each row of a block, with the slot that holds its key or is free for it, and what is there.

    The block is hashed first, so that later rows' slots can be prefetched.
    """
    bits, slots = table.bits.of(I64).load(), table.slots.of(table.type)
    widest, count = k.target.lanes(I64), k.var(0)
    rows, homes = (k.local(_BLOCK + widest, I64) for _ in range(2))
    for row, lanes in k.strips(first, last, widest):
        is_wanted = k.constant(1, BOOL.vector(lanes))
        if only_missing:
            is_wanted = table.ids.of(table.type).at(row).load(lanes) == _FREE
        with k.when(k.any(is_wanted)):
            rows.at(count).store(k.compress(row + k.iota(lanes), is_wanted))
            homes.at(count).store(
                k.compress(table.slot(k, table.keys, row, lanes, bits), is_wanted)
            )
            count += k.count(is_wanted)

    def prefetch(turn: Value) -> None:
        far, near = (homes[k.clamp(turn + n * _AHEAD, 0, count - 1)] for n in (2, 1))
        slots.at(far).prefetch()
        table.key(slots[near]).prefetch()
        (table.key(slots[near]) + (table.known.stride - 1)).prefetch()

    with k.when((bits > CACHED_BITS) & (count > 0)):
        for turn in k.range(-2 * _AHEAD, 0):
            prefetch(turn)
    for turn in k.range(0, count):
        with k.when(bits > CACHED_BITS):
            prefetch(turn)
        row, slot = rows[turn], k.var(homes[turn])
        with k.loop():
            k.break_if(slots[slot] == _FREE)
            key, difference = table.key(slots[slot]), k.var(k.constant(0, table.word))
            for place, word in _words(k, table.keys, table.word, row):
                difference.set(difference | (key[place] ^ word))
            k.break_if(difference == 0)
            slot.set((slot + 1) & ((k.constant(1) << bits) - 1))
        yield row, slot.get(), slots[slot]


def _rebuild(k: Builder, table: Table, bits: Value, count: Value) -> None:
    slots, size = table.slots.of(table.type), k.constant(1) << bits
    table.bits.of(I64).store(bits)
    for slot, lanes in k.strips(0, size, k.target.lanes(table.type)):
        slots.at(slot).store(k.constant(_FREE, table.type.vector(lanes)))
    for number in k.range(0, count):
        later = k.min(number + _AHEAD, count - 1)
        slots.at(table.slot(k, [table.known], later, 1, bits)).prefetch()
        slot = k.var(table.slot(k, [table.known], number, 1, bits))
        with k.loop():
            k.break_if(slots[slot] == _FREE)
            slot.set((slot + 1) & (size - 1))
        slots[slot] = number.to(table.type)


def _words(
    k: Builder, keys: Sequence[Columns], word: Type, row: Value, lanes: int = 1
) -> Iterator[tuple[Value, Value]]:
    """The place of each word in a key, and that word of neighbouring rows."""
    before = 0
    for address, element, stride, width, step in keys:
        for column in k.range(0, width):
            first = (address + (row * stride + column * step)).of(element.raw)
            if isinstance(stride, Fixed) and stride == element.bytes:
                bits = first.load(lanes)
            else:
                bits = first.gather([lane * stride for lane in range(lanes)])
            yield before + column, element.decode(k, bits).to(word)
        before += width
