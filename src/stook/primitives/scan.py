"""Prefix sums."""

from __future__ import annotations

from stook.ir import Builder, Operand, Pointer, Value


def exclusive_scan(k: Builder, counts: Pointer, size: Operand) -> Value:
    """Replace counts[i] by counts[0] + ... + counts[i - 1]; returns the total."""
    total = k.var(k.constant(0, counts.element))
    for i in k.range(0, size):
        count = counts[i]
        counts[i] = total
        total += count
    return total.get()
