"""How many ones a mask has: as given, uniform, or by the Shapley kernel. All three are exact."""

from __future__ import annotations

from typing import NamedTuple

from stook.core.operation import View
from stook.ir import I64, U64, Address, Size, Value
from stook.primitives.elements import Element
from stook.primitives.groups import Space
from stook.primitives.loops import Loop
from stook.random.philox import TURN, Philox, narrow_product

MAX_ITEMS = 2**31 - 1  # so that a size times a random word fits in int64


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
        return philox.integers(rows, 0, [items + 1], is_wide=False)[0].view(I64)


class ShapleySizes(NamedTuple):
    """1 / (s (n - s)) is in proportion to 1 / s + 1 / (n - s): j ~ 1 / j, or else n - j.

    To draw j, take an octave 2**e to 2**(e + 1) - 1 and then a j in it, both uniformly, and keep
    it with probability 2**e / j. That is whether a uniform real number times j is below 2**e, and
    the number's digits are drawn 32 at a time until they tell.
    """

    octaves: Size
    spare_words: Size  # 2**32 mod octaves

    @staticmethod
    def of(items: int) -> ShapleySizes:
        octaves = (items - 1).bit_length()
        return ShapleySizes(octaves, 2**32 % octaves)

    def draw(self, philox: Philox, rows: Value, first: Value, items: Value) -> Value:
        k, place = philox.k, philox.k.var(0)
        # j is kept with probability margin / j: so it is refused at 0, and certain from j on.
        j, margin, size = (k.var(k.constant(start, rows.type)) for start in (1, 0, 0))
        with k.loop():
            for_octave, for_j, for_keeping, coin = philox.words(rows, place)
            octave, low = narrow_product(for_octave, self.octaves.view(U64))
            least = (k.constant(1, U64) << octave).view(I64)
            proposal = least | (for_j.view(I64) & (least - 1))
            is_fair = (proposal < items) & (low.view(I64) >= self.spare_words)
            is_new = margin <= 0
            j.set(k.select(is_new, proposal, j))
            size.set(k.select(is_new, k.select((coin & 1) == 0, proposal, items - proposal), size))
            margin.set(k.select(is_new, k.select(is_fair, least, 0), k.min(margin, j)))
            margin.set((margin << 32) - for_keeping.view(I64) * (j & MAX_ITEMS))
            k.break_if(~k.any(margin < j))
            place += TURN
        return size.get()


Sizes = GivenSizes | UniformSizes | ShapleySizes
