"""Ordering positions by integer keys on a GPU: stable, and with no atomics."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from stook.core.operation import Scratch
from stook.ir import I64, U16, Address, Builder, Pointer, Size, Step, Target, Type, Value
from stook.primitives.elements import dtype_holding
from stook.primitives.groups import group_each, item_each, own_position
from stook.primitives.loops import ceil_div
from stook.primitives.scan import plan_scan

RANKED_KEYS = 1024  # up to here, one quadratic launch beats three for each digit
_DIGIT_BITS = 4  # each work-item has a counter for each digit, in local memory
_DIGITS = 1 << _DIGIT_BITS
_ITEM_KEYS = 16


class _Pass(NamedTuple):
    keys: Address
    count: Size
    shift: Size
    starts: Address  # for each digit, for each group: first its count, then where its keys go
    groups: Size
    type: Type


def plan_radix_sort(
    keys: Address,
    order: Address,
    count: int,
    largest: int,
    type: Type,
    scratch: Scratch,
    target: Target,
) -> list[Step]:
    """order = the positions, sorted by keys from 0 to `largest`. The keys stay as they are."""
    if count <= RANKED_KEYS:
        return [item_each(rank_keys, keys, order, count, type, count=count, target=target)]
    groups, dtype = ceil_div(count, target.group_size * _ITEM_KEYS), dtype_holding(type)
    passes = max(1, ceil_div(largest.bit_length(), _DIGIT_BITS))
    starts = scratch.array((_DIGITS * groups + 1,), dtype).buffer
    *spare_keys, spare_order = (scratch.array((count,), dtype).buffer for _ in range(3))
    scan = plan_scan(starts, _DIGITS * groups, type, scratch, target)
    steps, source = [], order
    for number in range(passes):
        job = _Pass(keys, count, number * _DIGIT_BITS, starts, groups, type)
        keys, placed = spare_keys[number % 2], (spare_order, order)[(passes - number) % 2]
        steps += [
            group_each(count_digits, job, count=groups, target=target),
            *scan,
            group_each(place_by_digit, job, source, keys, placed, count=groups, target=target),
        ]
        source = placed
    return steps


def rank_keys(k: Builder, keys: Address, order: Address, count: Size, type: Type) -> None:
    keys = keys.of(type)
    for position in own_position(k, count):
        key, rank = keys[position], k.var(0)
        for other in k.range(0, count):
            rank += ((keys[other] < key) | ((keys[other] == key) & (other < position))).to(I64)
        order.of(type)[k.min(rank, count - 1)] = position.to(type)


def count_digits(k: Builder, job: _Pass) -> None:
    counters = _count_own_digits(k, job)
    for digit in k.range(k.item, _DIGITS, k.group_size):
        total = _scan_counters(k, counters, digit)
        job.starts.of(job.type)[digit * job.groups + k.group] = total.to(job.type)


def place_by_digit(
    k: Builder, job: _Pass, order: Address, placed_keys: Address, placed_order: Address
) -> None:
    counters = _count_own_digits(k, job)
    for digit in k.range(k.item, _DIGITS, k.group_size):
        _scan_counters(k, counters, digit)
    k.barrier()
    for position, key, digit in _own_keys(k, job):
        counter = counters.at(k.item * _DIGITS + digit)
        start = job.starts.of(job.type)[digit * job.groups + k.group].to(I64)
        place = k.clamp(start + counter[0].to(I64), 0, job.count - 1)
        counter[0] = counter[0] + 1
        original = k.var(position.to(job.type))
        with k.when(job.shift > 0):
            original.set(order.of(job.type)[position])
        placed_keys.of(job.type)[place], placed_order.of(job.type)[place] = key, original


def _own_keys(k: Builder, job: _Pass) -> Iterator[tuple[Value, Value, Value]]:
    """A run of its own keeps the sort stable, and is one cache line."""
    first = (k.group * k.group_size + k.item) * _ITEM_KEYS
    for position in k.range(first, k.min(first + _ITEM_KEYS, job.count)):
        key = job.keys.of(job.type)[position]
        yield position, key, (key.to(I64) >> job.shift) & (_DIGITS - 1)


def _count_own_digits(k: Builder, job: _Pass) -> Pointer:
    counters = k.local(k.group_size * _DIGITS, U16)
    own = counters.at(k.item * _DIGITS)
    own.store(k.constant(0, U16.vector(_DIGITS)))
    for _, _, digit in _own_keys(k, job):
        own[digit] = own[digit] + 1
    k.barrier()
    return counters


def _scan_counters(k: Builder, counters: Pointer, digit: Value) -> Value:
    total = k.var(k.constant(0, U16))
    for slot in k.range(digit, k.group_size * _DIGITS, _DIGITS):
        count, counters[slot] = counters[slot], total
        total += count
    return total.get()
