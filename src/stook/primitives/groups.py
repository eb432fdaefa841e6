"""Work-groups on a GPU: a work-item for each position, and what a group does together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from stook.ir import I64, U32, Builder, Fixed, Operand, Size, Step, Target, Value, larger, smaller
from stook.primitives.loops import Loop, ceil_div, merge

_MOST_LANES = 8  # each is a copy of the kernel's code
_RAGGED_RUNS = 8  # in a shorter loop, a last run that goes element by element costs too much


def item_each(
    kernel: Callable[..., None], *arguments: Any, count: int, target: Target, work: int = 0
) -> Step:
    """A launch with a work-item for each of `count` positions."""
    return group_each(
        kernel, *arguments, count=ceil_div(count, target.group_size), target=target, work=work
    )


def group_each(
    kernel: Callable[..., None], *arguments: Any, count: int, target: Target, work: int = 0
) -> Step:
    return Step.of(kernel, *arguments, groups=count, work=work, group_size=target.group_size)


def own_position(k: Builder, count: Operand) -> Iterator[Value]:
    """This work-item's, unless it is one of the last group's spare ones."""
    position = k.group * k.group_size + k.item
    with k.when(position < count):
        yield position


class Space(NamedTuple):
    """A loop nest whose positions are numbered, the inner loop counting fastest."""

    loops: tuple[Loop, ...]
    size: Size
    is_narrow: bool  # a GPU divides 32 bits several times faster than 64

    @staticmethod
    def of(loops: Iterable[Loop], streams: int) -> Space:
        merged = merge(loops) or [Loop(1, (0,) * streams)]
        size = math.prod(loop.extent for loop in merged)
        return Space(tuple(merged), size, size < 1 << 32)

    def offsets(self, k: Builder, number: Value) -> list[Value]:
        """Where each stream is at that position."""
        counters = []
        for loop in self.loops[:0:-1]:
            quotient = divide(number, loop.extent, self.is_narrow)
            counters.append(number - quotient * loop.extent)
            number = quotient
        turns = list(zip([*counters, number], self.loops[::-1], strict=True))
        return [
            k.coerce(sum(counter * loop.strides[stream] for counter, loop in turns), I64)
            for stream in range(len(self.loops[0].strides))
        ]


def item_lanes(target: Target, itemsize: int, dividing: int = 0) -> int:
    """How many neighbouring items a work-item should take, to fill one access to memory.

    Fewer where that would not divide a row of `dividing` items.
    """
    return _dividing(dividing, larger(1, smaller(target.access_bytes // itemsize, _MOST_LANES)))


def _dividing(size: int, power_of_two: int) -> int:
    """Their greatest common divisor. `math.gcd` would pin the size."""
    return (size | power_of_two) & -(size | power_of_two)


class Runs(NamedTuple):
    """A loop nest whose inner loop is cut into runs of `lanes`, for a work-item each.

    One element each would leave too few bytes in flight, and spend the time on finding them.
    """

    space: Space  # of the runs; one more stream counts along the inner loop
    inner: Loop
    lanes: Fixed

    @staticmethod
    def of(outer: Sequence[Loop], inner: Loop, lanes: int) -> Runs:
        if outer and inner.extent < _RAGGED_RUNS * lanes:
            lanes = _dividing(inner.extent, lanes)
        strides = (*inner.strides, Fixed(1))
        steps = tuple(Fixed(s * lanes) if isinstance(s, Fixed) else s * lanes for s in strides)
        loops = [Loop(extent, (*strides, Fixed(0))) for extent, strides in outer]
        loops.append(Loop(ceil_div(inner.extent, lanes), steps))
        size = math.prod(loop.extent for loop in loops)
        return Runs(Space(tuple(loops), size, size < 1 << 32), inner, Fixed(lanes))

    def own(self, k: Builder) -> Iterator[tuple[list[Value], Value, int]]:
        """Each stream's offset, the position in the inner loop, and the lanes: two traces."""
        for number in own_position(k, self.space.size):
            *offsets, first = self.space.offsets(k, number)
            if self.lanes == 1:
                yield offsets, first, 1
                continue
            with k.when(first + self.lanes <= self.inner.extent):
                yield offsets, first, self.lanes
            with k.otherwise():
                for lane in k.range(0, self.inner.extent - first):
                    yield self.moved(offsets, lane), first + lane, 1

    def moved(self, offsets: Sequence[Value], lane: Operand) -> list[Value]:
        return [o + lane * stride for o, stride in zip(offsets, self.inner.strides, strict=True)]


def divide(number: Value, divisor: Value, is_narrow: bool) -> Value:
    return (number.to(U32) // divisor.to(U32)).to(I64) if is_narrow else number // divisor


def fold_team(
    k: Builder,
    combine: Callable[[Value, Value], Value],
    value: Value,
    member: Value,
    members: Operand,
    spacing: Operand = 1,
) -> Value:
    """All of a team's values, combined in a fixed tree. The whole group must call it.

    A team is a power of two of `members`, whose work-items are `spacing` apart.
    """
    slots, half = k.local(k.group_size, value.type), k.var(members)
    slots[k.item] = value
    with k.loop():
        k.barrier()
        half.set(half >> 1)
        k.break_if(half == 0)
        with k.when(member < half):
            slots[k.item] = combine(slots[k.item], slots[k.item + half * spacing])
    total = slots[k.item - member * spacing]
    k.barrier()
    return total


def fold_group(k: Builder, combine: Callable[[Value, Value], Value], value: Value) -> Value:
    return fold_team(k, combine, value, k.item, k.group_size)


def scan_group(k: Builder, value: Value) -> tuple[Value, Value]:
    """The sum over the work-items before this one, and over all. The whole group must call it."""
    width = 1 << (k.group_size.bit_length() // 2)
    rows = k.group_size // width
    slots, row_totals = k.local(k.group_size, value.type), k.local(rows, value.type)
    slots[k.item] = value
    k.barrier()
    with k.when(k.item < rows):
        running = k.var(k.constant(0, value.type))
        for slot in k.range(k.item * width, (k.item + 1) * width):
            own, slots[slot] = slots[slot], running
            running += own
        row_totals[k.item] = running
    k.barrier()
    before, total = k.var(slots[k.item]), k.var(k.constant(0, value.type))
    for row in k.range(0, rows):
        before += k.select((row + 1) * width <= k.item, row_totals[row], 0)
        total += row_totals[row]
    k.barrier()
    return before.get(), total.get()
