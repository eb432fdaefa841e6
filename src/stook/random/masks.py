"""Masks: each row's size and subset are drawn as bits, which are then written as numbers.

A size is given, uniform, or follows the Shapley kernel. All three are exact.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from stook.core.operation import CACHE_LINE, Site, View
from stook.ir import I64, U32, U64, Address, Builder, Pointer, Size, Step, Target, Type, Value
from stook.ir.recorded import larger
from stook.primitives.copies import kept_bytes
from stook.primitives.elements import Element
from stook.primitives.groups import Space, divide, item_each, own_position
from stook.primitives.loops import Loop
from stook.primitives.workers import NANOSECOND, Workers
from stook.random.philox import TURN, Philox, Source, block_lanes, narrow_product
from stook.random.subsets import PLANES, WORD_BITS, Planes, Width, choose, chosen_words, low_bits

MAX_ITEMS = 2**31 - 1  # so that one random word holds a size and a coin
_DIGIT_BITS = 16
_ITEM_WORK = NANOSECOND // 5
_ROW_WORK = 8 * NANOSECOND
_ALIGNED_ROWS = CACHE_LINE  # so many rows of any width fill whole cache lines
_ALIGNED_FROM = 1024  # rows; with fewer, such shares would leave threads idle


class GivenSizes(NamedTuple):
    address: Address
    element: Element
    space: Space

    @staticmethod
    def of(sizes: View) -> GivenSizes:
        loops = [Loop(n, (stride,)) for n, stride in zip(sizes.shape, sizes.strides, strict=True)]
        return GivenSizes(sizes.buffer, Element.of(sizes.dtype), Space.of(loops, 1))

    def draw(self, philox: Philox, rows: Value, first: Value, items: Value) -> Value:
        """`rows` are the lanes' counters, and `first` is the first lane's row in the result."""
        k, sizes = philox.k, []
        for lane in range(rows.type.lanes):
            row = k.min(first + lane, self.space.size - 1)
            size = self.element.load(self.address + self.space.offsets(k, row)[0]).to(I64)
            k.fail_if(~size.below(items + 1), size, row)
            sizes.append(size)
        return k.pack(sizes)


class UniformSizes(NamedTuple):
    def draw(self, philox: Philox, rows: Value, first: Value, items: Value) -> Value:
        return philox.integers(rows, 0, [items + 1], U32)[0].view(I64)


class ShapleySizes(NamedTuple):
    """1 / (s (n - s)) is in proportion to 1 / s + 1 / (n - s): j ~ 1 / j, or else n - j.

    To draw j, take an octave 2**e to 2**(e + 1) - 1 and then a j in it, both uniformly, and keep
    it with probability 2**e / j. That is whether a uniform real number times j is below 2**e, and
    the number's digits are drawn 16 bits at a time until they tell.
    """

    choices: Size  # of an octave and a digit together
    spare_words: Size  # 2**32 mod choices

    @staticmethod
    def of(items: int) -> ShapleySizes:
        choices = (items - 1).bit_length() << _DIGIT_BITS
        return ShapleySizes(choices, 2**32 % choices)

    def draw(self, philox: Philox, rows: Value, first: Value, items: Value) -> Value:
        k, place = philox.k, philox.k.var(0)
        # j is kept with probability margin / j: so it is refused at 0, and certain from j on.
        j, margin, flips = (k.var(k.constant(start, rows.type)) for start in (1, 0, 0))
        with k.loop():
            words = philox.words(rows, place)
            for word, bits in zip(words[::2], words[1::2], strict=True):
                choice, low = narrow_product(word, self.choices.view(U64))
                least = (k.constant(1, U64) << (choice >> _DIGIT_BITS)).view(I64)
                proposal, is_new = least | (bits.view(I64) & (least - 1)), margin <= 0
                j.set(k.select(is_new, proposal, j))
                flips.set(k.select(is_new, (bits >> 31).view(I64), flips))
                before = k.select(is_new, k.select(proposal < items, least, 0), k.min(margin, j))
                digit = choice.view(I64) & ((1 << _DIGIT_BITS) - 1)
                after = (before << _DIGIT_BITS) - digit * (j & MAX_ITEMS)
                margin.set(k.select(low.view(I64) < self.spare_words, margin, after))
            k.break_if(~k.any(margin < j))
            place += TURN
        return k.select(flips == 0, j, items - j)


Sizes = GivenSizes | UniformSizes | ShapleySizes


class Units(NamedTuple):
    """A unit is a row, or if `is_paired` an even row and its complement after it."""

    source: Source
    sizes: Sizes
    width: Width
    is_paired: bool

    def lanes(self, target: Target) -> int:
        """Units drawn at once: more, if their packed words would not fill a vector."""
        if self.width.is_long:
            return 1
        return larger(block_lanes(target), target.lanes(self.width.packed))

    def unit_start(self, row: Value) -> Value:
        """The first row of its unit: -1 if the result begins in the middle of a pair."""
        return row - ((self.source.first_row() + row) & 1) if self.is_paired else row

    def choose(self, philox: Philox, first: Value, planes: Planes) -> Value:
        """In each lane one of the units from row `first` on."""
        lanes = philox.k.iota(self.lanes(philox.k.target))
        rows = self.source.first_row() + first + lanes * (1 + self.is_paired)
        sizes = self.sizes.draw(philox, rows, first, self.width.items)
        return choose(philox, rows, sizes, self.width, planes)


class Output(NamedTuple):
    address: Address
    type: Type
    one: Size  # the bits of the number 1

    @staticmethod
    def of(result: View) -> Output:
        size = result.dtype.itemsize
        one = int(np.ones((), result.dtype).view(f"u{size}"))
        return Output(result.buffer, Type.raw(size), one)


def plan_masks(site: Site, source: Source, sizes: Sizes, is_paired: bool = False) -> list[Step]:
    result, target = site.result, site.target
    items = result.shape[-1]
    rows = math.prod(result.shape[:-1])
    units = Units(source, sizes, Width.of(items, target), is_paired)
    row_work, words = items * _ITEM_WORK + _ROW_WORK, units.width.words or 0
    if target.is_gpu:
        count = rows // 2 + 1 if is_paired else rows
        bits = site.scratch.array((larger(words * PLANES, 1), count), np.dtype(np.uint64)).buffer
        writing = units, bits, count, Output.of(result), result.size, result.size < 1 << 32
        return [
            item_each(
                choose_bits, units, bits, count, count=count, target=target, work=rows * row_work
            ),
            item_each(write_bits, *writing, count=result.size, target=target),
        ]
    lanes, streams = units.lanes(target), result.nbytes > kept_bytes(target)
    is_aligned = streams and rows >= _ALIGNED_FROM
    multiple = _ALIGNED_ROWS if is_aligned else lanes << is_paired
    workers = Workers.of(site, rows, row_work, words * PLANES * lanes * U64.bytes, multiple)
    return [workers.step(target, draw_masks, units, Output.of(result), int(streams))]


def draw_masks(k: Builder, workers: Workers, units: Units, out: Output, streams: Size) -> None:
    """The rows' bits are joined end to end, so that stores are whole vectors at any width."""
    philox, lanes, items = Philox(k, units.source), units.lanes(k.target), units.width.items
    unit_rows, packed = 1 + units.is_paired, k.local(lanes, U64)
    for share in workers.own_share(k):
        writer = _BitWriter(k, out, share.first * items, streams != 0)
        for first in k.range(units.unit_start(share.first), share.last, lanes * unit_rows):
            planes = Planes.of(share.workspace, units.width, lanes)
            packed.store(units.choose(philox, first, planes))
            stop = k.min(first + lanes * unit_rows, share.last)
            for row in k.range(k.max(first, share.first), stop):
                lane = (row - first) >> units.is_paired
                flip = -((row - first) & units.is_paired).view(U64)
                planes = Planes.of(share.workspace + lane * U64.bytes, units.width, lanes)
                for item, word in chosen_words(k, packed[lane], units.width, planes):
                    count = k.min(items - item, WORD_BITS)
                    writer.append(word ^ (flip & low_bits(k, count)), count)
        writer.finish()


class _BitWriter:
    """Collects bits, and writes each 64 of them as zeros and ones."""

    def __init__(self, k: Builder, out: Output, position: Value, streams: Value) -> None:
        self._k, self._type, self._one = k, out.type, out.one.to(out.type)
        self._out: Pointer = out.address.of(out.type).at(position)
        self._streams = streams & ((self._out.to_integer() & (k.target.vector_bytes - 1)) == 0)
        self._written, self._held, self._bits = k.var(0), k.var(0), k.var(k.constant(0, U64))

    def append(self, word: Value, count: Value) -> None:
        held = self._held.view(U64)
        self._bits.set(self._bits | (word << held))
        self._held += count
        with self._k.when(self._held >= WORD_BITS):
            self._write(self._bits.get())
            self._bits.set(word >> 1 >> (held ^ (WORD_BITS - 1)))  # a shift by 64 is undefined
            self._held -= WORD_BITS
            self._written += WORD_BITS

    def finish(self) -> None:
        for bit in self._k.range(0, self._held):
            is_set = ((self._bits >> bit.view(U64)) & 1) != 0
            self._out[self._written + bit] = self._k.select(is_set, self._one, 0)

    def _write(self, bits: Value) -> None:
        k, type, lanes = self._k, self._type, self._k.target.lanes(self._type)
        parts, vectors = bits.view(type), {}
        for first in range(0, WORD_BITS, lanes):
            items = range(first, first + lanes)
            spread = k.blend(parts, parts, [item // type.bits for item in items])
            own = k.constant([1 << item % type.bits for item in items], type)
            vectors[first] = k.select((spread & own) == own, self._one, 0)
        target = self._out.at(self._written)
        with k.when(self._streams):
            for first, vector in vectors.items():
                target.at(first).stream(vector)
        with k.otherwise():
            for first, vector in vectors.items():
                target.at(first).store(vector)


def choose_bits(k: Builder, units: Units, bits: Address, count: Size) -> None:
    """On a device, a work-item for each unit. It leaves its words in the first plane."""
    for unit in own_position(k, count):
        planes = Planes.of(bits + unit * U64.bytes, units.width, count)
        first = units.unit_start(unit << units.is_paired)
        packed = units.choose(Philox(k, units.source), first, planes)
        for item, word in chosen_words(k, packed, units.width, planes):
            planes.at(item >> 6)[0].store(word)


def write_bits(
    k: Builder, units: Units, bits: Address, count: Size, out: Output, size: Size, is_narrow: bool
) -> None:
    """A work-item for each number, so that neighbours write neighbouring addresses."""
    for position in own_position(k, size):
        row = divide(position, units.width.items, is_narrow)
        item, first = position - row * units.width.items, units.unit_start(row)
        unit = (first + units.is_paired) >> units.is_paired
        planes = Planes.of(bits + unit * U64.bytes, units.width, count)
        word = planes.at(item >> 6)[0].load().view(I64)
        is_set = ((word >> (item & (WORD_BITS - 1))) & 1) != row - first
        out.address.of(out.type)[position] = k.select(is_set, out.one, 0).to(out.type)
