"""The operations: sorting along an axis, and searching a sorted array. Neither has a derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stook.core.dispatch import invoke
from stook.core.operation import Operation, Shaped, Site, Tensor, View, spelled
from stook.elementwise.plan import plan_conversion, plan_map
from stook.ir import I64, Address, Builder, Size, Value
from stook.primitives.elements import INT32_LIMIT, Element
from stook.primitives.workers import NANOSECOND, Workers
from stook.runtime.program import Program
from stook.sorting import cpu, gpu
from stook.sorting.keys import Ordering, from_keys, key_bits, to_keys

_INT64 = np.dtype(np.int64)
_SEARCHES = 16  # side by side in a task, so that their misses in the cache overlap
_SEARCH_WORK = 16 * NANOSECOND


class Sorting(NamedTuple):
    axis: int
    ordering: Ordering


class Sort(Operation[Sorting]):
    """The elements become keys with the axis last, which are sorted, and turned back."""

    name = "sort"

    def result(self, how: Sorting, operands: Sequence[Shaped]) -> Shaped:
        return Shaped(operands[0].shape, _INT64) if how.ordering.gives_positions else operands[0]

    def program(self, how: Sorting, site: Site) -> Program:
        x, result = (_with_axis_last(view, how.axis) for view in (site.operands[0], site.result))
        if x.size == 0:
            return []
        bits, ordering, target = key_bits(x.dtype), how.ordering, site.target
        is_narrow = bits <= 32 and x.size <= INT32_LIMIT
        keys = site.scratch.array(x.shape, np.dtype(np.uint32 if is_narrow else np.uint64))
        encoding = plan_map(to_keys(x.dtype, ordering, keys.dtype), [x], [keys], target)
        if target.is_gpu:
            steps, found = gpu.plan_sort(site, keys, ordering.gives_positions, bits)
        else:
            found = result._replace(dtype=keys.dtype)
            if not (result.is_dense and result.dtype.itemsize == keys.dtype.itemsize):
                found = site.scratch.array(x.shape, keys.dtype)
            steps = cpu.plan_sort(site, keys, found, ordering.gives_positions)
        if ordering.gives_positions:
            return encoding + steps + plan_conversion(found, result, target)
        decoding = from_keys(x.dtype, ordering, keys.dtype)
        return encoding + steps + plan_map(decoding, [found], [result], target)

    def batch(
        self, how: Sorting, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        return invoke(spelled("sort", self), (how._replace(axis=how.axis + 1),), tuple(operands))


def _with_axis_last(view: View, axis: int) -> View:
    shape, strides = ((*each[:axis], *each[axis + 1 :], each[axis]) for each in view[1:3])
    return view._replace(shape=shape, strides=strides)


class Search(Operation[str]):
    """Operands: a sorted array, and values of its dtype. The parameter is the side."""

    name = "searchsorted"
    data_operands = 2

    def result(self, side: str, operands: Sequence[Shaped]) -> Shaped:
        return Shaped(operands[1].shape, _INT64)

    def program(self, side: str, site: Site) -> Program:
        if site.result.size == 0:
            return []
        (x, values), steps = site.operands, []
        if not values.is_dense:
            dense = site.scratch.array(values.shape, values.dtype)
            steps, values = plan_conversion(values, dense, site.target), dense
        table = Table(x.buffer, x.strides[0], x.shape[0], Element.of(x.dtype), side)
        workers = Workers.of(site, values.size, _SEARCH_WORK, multiple=_SEARCHES)
        arguments = table, values.buffer, Element.of(values.dtype), site.result.buffer
        return [*steps, workers.step(site.target, search_table, *arguments)]


class Table(NamedTuple):
    address: Address
    stride: Size
    length: Size
    element: Element
    side: str

    def comes_before(self, k: Builder, position: Value, value: Value) -> Value:
        """Whether the entry at `position` is on the left of the value's place. NaN is largest."""
        offsets, lanes = position * self.stride, position.type.lanes
        each = [k.shuffle(offsets, [lane]) for lane in range(lanes)] if lanes > 1 else [offsets]
        entry = self.element.decode(k, self.address.of(self.element.raw).gather(each))
        if self.side == "right":
            return (entry <= value) | (value != value)
        return ~(value <= entry) & (entry == entry)


def search_table(
    k: Builder, workers: Workers, table: Table, values: Address, element: Element, out: Address
) -> None:
    """Binary search without branches: the range's length halves whatever the comparisons give."""
    for share in workers.own_share(k):
        for first, lanes in k.strips(share.first, share.last, 1 if k.target.is_gpu else _SEARCHES):
            value = element.load(values + first * element.bytes, lanes)
            place, left = k.var(k.constant(0, I64.vector(lanes))), k.var(table.length + 1)
            with k.loop():
                k.break_if(left <= 1)
                half = left >> 1
                is_later = table.comes_before(k, place + (half - 1), value)
                place.set(k.select(is_later, place + half, place))
                left -= half
            out.of(I64).at(first).store(place)
