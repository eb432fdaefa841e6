"""Philox4x32-10 (Salmon et al., 2011), and unbiased integers from its words.

A block of four words is a pure function of a 64-bit key and a 128-bit counter. The key names the
call. The counter's high half names the row, and its low half a `place` in that row's draws. So
any lane, thread or device can make any draw, and none keeps a state.

Each 32-bit word sits in a 64-bit lane, where one instruction gives both halves of a product.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stook.ir import I64, U32, U64, Address, Builder, Operand, Target, Value

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_LOW = 0xFFFF_FFFF

BLOCK_BYTES = 16
# A place is block + turn * TURN + stage * STAGE. A draw that must be repeated takes the next turn.
TURN, STAGE = 1 << 40, 1 << 60
# Up to this bound an integer takes 32 bits. Past it they would be refused too often, and it takes
# 64. Unlike a tuning threshold, this decides which numbers a seed gives.
NARROW_BOUND = 1 << 24


def block_lanes(target: Target) -> int:
    """Blocks made at once: two vectors of them hide the latency of the multiplications."""
    return 1 if target.is_gpu else 2 * target.lanes(U64)


class Source(NamedTuple):
    """Two int64 operands: the call's key, and the counter of the result's first row."""

    key: Address
    origin: Address

    def first_row(self) -> Value:
        row: Value = self.origin.of(I64).load()
        return row


class Philox:
    def __init__(self, k: Builder, source: Source) -> None:
        self.k, key = k, source.key.of(U64).load()
        self._round_keys = [
            (key + number * _KEY_STEPS[0], (key >> 32) + number * _KEY_STEPS[1])
            for number in range(_ROUNDS)
        ]

    def words(self, row: Value, place: Operand, is_wide: bool = False) -> list[Value]:
        """The block as uint64: four words below 2**32, or two wide ones."""
        low, high = self.k.unify(place)[0].view(U64), row.view(U64)
        a, b, c, d = low, low >> 32, high, high >> 32
        for first_key, second_key in self._round_keys:  # the lanes' high halves hold junk
            first, second = (a & _LOW) * _MULTIPLIERS[0], (c & _LOW) * _MULTIPLIERS[1]
            a, c = (second >> 32) ^ (b ^ first_key), (first >> 32) ^ (d ^ second_key)
            b, d = second, first
        if is_wide:
            return [(a & _LOW) | (b << 32), (c & _LOW) | (d << 32)]
        return [word & _LOW for word in (a, b, c, d)]

    def integers(
        self, row: Value, place: Operand, bounds: Sequence[Value], is_wide: bool
    ) -> list[Value]:
        """For each of the block's words, an integer below its bound; a wide 0 stands for 2**64.

        The integer is the high half of word * bound. A low half below 2**bits mod bound is where
        the bias would come from (Lemire, 2019), so then the whole block is drawn again.
        """
        k, bounds = self.k, [bound.view(U64) for bound in bounds]
        place = k.var(k.coerce(place, row.type))
        results = [k.var(row.view(U64)) for _ in bounds]
        with k.loop():
            lows = []
            words = self.words(row, place, is_wide)
            for word, bound, result in zip(words, bounds, results, strict=False):
                high, low = wide_product(word, bound) if is_wide else narrow_product(word, bound)
                result.set(k.select(bound == 0, word, high) if is_wide else high)
                lows.append(low)
            # The remainder is below the bound, so nearly always no division is needed.
            k.break_if(~k.any(_any_below(lows, bounds, is_wide)))
            spares = [_spare_words(k, bound, is_wide) for bound in bounds]
            is_biased = _any_below(lows, spares, is_wide)
            k.break_if(~k.any(is_biased))
            place += k.select(is_biased, TURN, 0)
        return [result.get() for result in results]


def narrow_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The high and low 32 bits."""
    product = (a & _LOW) * (b & _LOW)
    return product >> 32, product & _LOW


def wide_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The high and low 64 bits."""
    lowest = (a & _LOW) * (b & _LOW)
    across = (a >> 32) * (b & _LOW) + (lowest >> 32)
    middle = (a & _LOW) * (b >> 32) + (across & _LOW)
    high = (a >> 32) * (b >> 32) + (across >> 32) + (middle >> 32)
    return high, (middle << 32) | (lowest & _LOW)


def _spare_words(k: Builder, bound: Value, is_wide: bool) -> Value:
    """2**bits mod bound."""
    bound = bound if is_wide else bound.to(U32)
    return (-bound % k.max(bound, 1)).to(U64)


def _any_below(values: Sequence[Value], limits: Sequence[Value], is_wide: bool) -> Value:
    type = U64 if is_wide else I64  # AVX2 compares only signed lanes
    found, *others = (a.view(type) < b.view(type) for a, b in zip(values, limits, strict=True))
    for other in others:
        found = found | other
    return found


def in_order(k: Builder, parts: Sequence[Value]) -> Value:
    """One vector of all the blocks' numbers, block after block."""
    if len(parts) == 1:
        return parts[0]
    even, odd = in_order(k, parts[::2]), in_order(k, parts[1::2])
    lanes = even.type.lanes
    return k.blend(even, odd, [i // 2 + i % 2 * lanes for i in range(2 * lanes)])
