"""Prefix sums."""

from __future__ import annotations

from stook.core.operation import Scratch
from stook.ir import Address, Builder, Operand, Pointer, Size, Step, Target, Type, Value
from stook.primitives.elements import dtype_holding
from stook.primitives.groups import fold_group, group_each, scan_group
from stook.primitives.loops import ceil_div

_ITEM_COUNTS = 16  # a work-item's own run


def exclusive_scan(k: Builder, counts: Pointer, size: Operand) -> Value:
    """Replace counts[i] by counts[0] + ... + counts[i - 1]; returns the total."""
    total = k.var(k.constant(0, counts.element))
    for i in k.range(0, size):
        count = counts[i]
        counts[i] = total
        total += count
    return total.get()


def plan_scan(
    counts: Address, size: int, type: Type, scratch: Scratch, target: Target
) -> list[Step]:
    """The same on a GPU. The total goes to counts[size]."""
    groups = ceil_div(size + 1, target.group_size * _ITEM_COUNTS)
    if groups == 1:
        return [group_each(scan_shares, counts, size, counts, 0, type, count=1, target=target)]
    totals = scratch.array((groups + 1,), dtype_holding(type)).buffer
    return [
        group_each(total_shares, counts, size, totals, type, count=groups, target=target),
        *plan_scan(totals, groups, type, scratch, target),
        group_each(scan_shares, counts, size, totals, 1, type, count=groups, target=target),
    ]


def total_shares(k: Builder, counts: Address, size: Size, totals: Address, type: Type) -> None:
    total = fold_group(k, Value.__add__, _own_total(k, counts.of(type), size)[1])
    with k.when(k.item == 0):
        totals.of(type)[k.group] = total


def scan_shares(
    k: Builder, counts: Address, size: Size, starts: Address, has_starts: Size, type: Type
) -> None:
    counts = counts.of(type)
    first, own = _own_total(k, counts, size)
    running = k.var(scan_group(k, own)[0])
    with k.when(has_starts != 0):
        running += starts.of(type)[k.group]
    for position in k.range(first, k.min(first + _ITEM_COUNTS, size)):
        count, counts[position] = counts[position], running
        running += count
    with k.when((size - first).below(_ITEM_COUNTS)):
        counts[size] = running


def _own_total(k: Builder, counts: Pointer, size: Value) -> tuple[Value, Value]:
    first, total = (
        (k.group * k.group_size + k.item) * _ITEM_COUNTS,
        k.var(k.constant(0, counts.element)),
    )
    for position in k.range(first, k.min(first + _ITEM_COUNTS, size)):
        total += counts[position]
    return first, total.get()
