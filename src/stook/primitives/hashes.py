"""Hashing integers, and a hash table that numbers them in the order of their first appearance."""

from __future__ import annotations

from typing import NamedTuple

from stook.core.operation import Scratch
from stook.ir import I64, U64, Address, Builder, Operand, Size, Value, Variable
from stook.primitives.elements import dtype_holding

GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio
_FREE = -1


def hashed(k: Builder, key: Value, bits: Operand) -> Value:
    """A number below 2**bits. With one product alone, some strides of keys would bunch up."""
    mixed = key.view(U64) * GOLDEN
    mixed = (mixed ^ (mixed >> 32)) * GOLDEN
    return (mixed >> k.coerce(64 - bits, I64).view(U64)).view(I64)


class Numbering(NamedTuple):
    """For one task. It probes linearly, and is never more than half full."""

    slots: Address  # 2**bits numbers
    bits: Size
    keys: Address  # by number

    @staticmethod
    def of(most_keys: int, scratch: Scratch) -> Numbering:
        bits, dtype = most_keys.bit_length() + 1, dtype_holding(I64)
        slots, keys = (scratch.array((size,), dtype).buffer for size in (1 << bits, most_keys))
        return Numbering(slots, bits, keys)

    def clear(self, k: Builder) -> Variable:
        """Gives the count of keys, for `number` to keep."""
        for slot, lanes in k.strips(0, k.constant(1) << self.bits, k.target.lanes(I64)):
            self.slots.of(I64).at(slot).store(k.constant(_FREE, I64.vector(lanes)))
        return k.var(0)

    def number(self, k: Builder, key: Value, count: Variable) -> Value:
        slots, keys = self.slots.of(I64), self.keys.of(I64)
        slot = k.var(hashed(k, key, self.bits))
        with k.loop():
            with k.when(slots[slot] == _FREE):
                slots[slot], keys[count] = count, key
                count += 1
            k.break_if(keys[slots[slot]] == key)
            slot.set((slot + 1) & ((k.constant(1) << self.bits) - 1))
        number: Value = slots[slot]
        return number
