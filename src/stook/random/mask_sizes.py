"""How many ones a mask has: as given, uniform, or by the Shapley kernel. All three are exact."""

from __future__ import annotations

from typing import NamedTuple

from stook.core.operation import View
from stook.ir import I64, U32, U64, Address, Size, Value
from stook.primitives.elements import Element
from stook.primitives.groups import Space
from stook.primitives.loops import Loop
from stook.random.philox import TURN, Philox, narrow_product

MAX_ITEMS = 2**31 - 1  # so that one random word holds a size and a coin
_DIGIT_BITS = 16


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
