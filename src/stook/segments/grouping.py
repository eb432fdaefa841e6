"""Grouping entries by their ids, on the CPU or a device, into the array that `Segments` holds."""

from __future__ import annotations

from typing import NamedTuple

from stook.core.arguments import is_symbol
from stook.core.operation import Scratch, Shaped, View
from stook.ir import I64, Address, Builder, Size, Step, Target, Type
from stook.primitives.elements import Element, dtype_holding, index_dtype
from stook.primitives.groups import item_each, own_position
from stook.primitives.hashes import Numbering
from stook.primitives.loops import MAX_TASK_WORK, ceil_div, first_where
from stook.primitives.radix_sort import plan_radix_sort
from stook.primitives.sort import Keys, plan_counting_sort, plan_offsets_if_sorted
from stook.runtime.cpu.threads import get_num_threads
from stook.runtime.program import Branch, Program
from stook.segments.contract import Groups
from stook.segments.runs import Sorted, plan_key_offsets

_SHARE = MAX_TASK_WORK // 16


class Grouping(NamedTuple):
    """The parts of the packed array: ids, order, offsets, and whether the ids are known to rise."""

    ids: Address
    groups: Groups
    is_sorted: Address

    @staticmethod
    def of(packed: View, count: int, segments: int) -> Grouping:
        size = packed.dtype.itemsize
        starts = (0, count, 2 * count, 2 * count + segments + 1)
        ids, order, offsets, flag = (packed.buffer.moved(start * size) for start in starts)
        return Grouping(ids, Groups(count, segments, offsets, order, Type("int", 8 * size)), flag)

    @staticmethod
    def shaped(count: int, segments: int) -> Shaped:
        type = I64 if is_symbol(count) or is_symbol(segments) else index_type(count, segments)
        return Shaped((2 * count + segments + 2,), dtype_holding(type))

    @property
    def columns(self) -> list[Address]:
        """In a kernel: the ids, the order, the offsets and the flag, with their type."""
        parts = (self.ids, self.groups.order, self.groups.offsets, self.is_sorted)
        return [part.of(self.groups.type) for part in parts]  # type: ignore[union-attr]


def index_type(count: int, segments: int) -> Type:
    return Element.of(index_dtype(count, segments)).type


def plan_grouping(
    keys: Keys, packed: View, scratch: Scratch, target: Target, tag: int = 0
) -> Program:
    """It fails as `plan_checked_ids` does."""
    grouping = Grouping.of(packed, keys.count, keys.limit)
    (count, segments, offsets, order, type), ids = (
        grouping.groups,
        packed._replace(shape=(keys.count,)),
    )
    copy = plan_checked_ids(keys, ids, target, tag, grouping.is_sorted)
    if target.is_gpu:
        sort = plan_radix_sort(ids.buffer, order, count, segments, type, scratch, target)
        runs = Sorted(ids.buffer, order, count, type)
        return [copy, *sort, plan_key_offsets(runs, offsets, segments, target)]
    keys = Keys.of(ids, segments)
    sort = plan_counting_sort(keys, order, offsets, type, scratch, get_num_threads())
    if count == 0:
        return [copy, *sort]
    in_order = Step.of(count_up, grouping, groups=ceil_div(count, _SHARE), work=4 * count)
    return [copy, Branch(plan_offsets_if_sorted(keys, offsets, type), [in_order], sort)]


def plan_checked_ids(
    keys: Keys, ids: View, target: Target, tag: int = 0, cleared: Address | None = None
) -> Step:
    """Copies the keys, and fails if one is out of range. A device's evidence ends with `tag`."""
    arguments = (keys, ids.buffer, Element.of(ids.dtype).type, cleared)
    if target.is_gpu:
        return item_each(copy_id, *arguments, tag, count=keys.count + 1, target=target)
    return Step.of(copy_ids, *arguments, groups=keys.count // _SHARE + 1, work=8 * keys.count)


def copy_ids(k: Builder, keys: Keys, ids: Address, type: Type, cleared: Address | None) -> None:
    last = k.min((k.group + 1) * _SHARE, keys.count)
    for position, lanes in k.strips(k.group * _SHARE, last, 2 * k.target.lanes(I64)):
        key = keys.read(k, position, lanes)
        k.fail_if(k.any(~key.below(keys.limit)))
        ids.of(type).at(position).store(key.to(type))
    if cleared is not None:
        cleared.of(type)[0] = 0


def copy_id(
    k: Builder, keys: Keys, ids: Address, type: Type, cleared: Address | None, tag: Size
) -> None:
    stride = keys.element.bytes if keys.stride is None else keys.stride
    for position in own_position(k, keys.count):
        key = keys.read(k, position)
        k.fail_if(~key.below(keys.limit), key, 0, position * stride, tag)
        ids.of(type)[position] = key.to(type)
    if cleared is not None:
        for _ in own_position(k, 1):
            cleared.of(type)[0] = 0


def count_up(k: Builder, grouping: Grouping) -> None:
    """The order of ids that rise."""
    (_, order, _, flag), type = grouping.columns, grouping.groups.type
    last = k.min((k.group + 1) * _SHARE, grouping.groups.count)
    for position, lanes in k.strips(k.group * _SHARE, last, k.target.lanes(type)):
        order.at(position).store(position.to(type) + k.iota(lanes, type))
    flag[0] = 1


def plan_expansion(offsets: Keys, packed: View, target: Target) -> list[Step]:
    """The grouping of entries that lie segment by segment. The offsets span `limit` - 1."""
    grouping = Grouping.of(packed, offsets.limit - 1, offsets.count - 1)
    if not target.is_gpu:
        work = 8 * (offsets.limit + offsets.count)
        return [Step.of(expand_offsets, offsets, grouping, groups=1, work=work)]
    return [
        item_each(copy_offsets, offsets, grouping, count=offsets.count, target=target),
        item_each(find_ids, offsets, grouping, count=offsets.limit - 1, target=target),
    ]


def expand_offsets(k: Builder, given: Keys, grouping: Grouping) -> None:
    (ids, order, offsets, flag), type, begin = grouping.columns, grouping.groups.type, k.var(0)
    origin = given.read(k, k.constant(0))
    k.fail_if(origin < 0)
    for boundary in k.range(0, given.count):
        end = given.read(k, boundary) - origin
        k.fail_if((end < begin) | (end >= given.limit))
        offsets[boundary] = end.to(type)
        for position, lanes in k.strips(begin, end, k.target.lanes(I64)):
            ids.at(position).store(k.splat((boundary - 1).to(type), lanes))
            order.at(position).store((position + k.iota(lanes)).to(type))
        begin.set(end)
    k.fail_if(begin != given.limit - 1)
    flag[0] = 1


def copy_offsets(k: Builder, given: Keys, grouping: Grouping) -> None:
    *_, offsets, flag = grouping.columns
    for boundary in own_position(k, given.count):
        before, end = given.read(k, k.max(boundary - 1, 0)), given.read(k, boundary)
        k.fail_if((end < before) | (end < 0), boundary, before, end)
        offsets[boundary] = (end - given.read(k, k.constant(0))).to(offsets.element)
    for _ in own_position(k, 1):
        flag[0] = 1


def find_ids(k: Builder, given: Keys, grouping: Grouping) -> None:
    ids, order, offsets, _ = grouping.columns
    for row in own_position(k, given.limit - 1):
        end = first_where(k, 1, given.count - 1, lambda boundary: offsets[boundary].to(I64) > row)  # noqa: B023
        ids[row], order[row] = (end - 1).to(ids.element), row.to(ids.element)


def plan_renumbering(keys: Keys, out: Address, scratch: Scratch, target: Target) -> list[Step]:
    """int64 ids that are below the number of keys, and equal where the keys are."""
    count = keys.count
    if not target.is_gpu:
        return [Step.of(renumber, keys, Numbering.of(count, scratch), out, groups=1, work=0)]
    ids, order = (scratch.array((count,), dtype_holding(I64)) for _ in range(2))
    runs = Sorted(ids.buffer, order.buffer, count, I64)
    return [
        plan_checked_ids(keys, ids, target),
        *plan_radix_sort(runs.keys, runs.order, count, keys.limit, I64, scratch, target),
        item_each(rank_ids, runs, out, count=count, target=target),
    ]


def renumber(k: Builder, keys: Keys, numbering: Numbering, out: Address) -> None:
    count = numbering.clear(k)
    for row in k.range(0, keys.count):
        out.of(I64)[row] = numbering.number(k, keys.checked(k, row), count)


def rank_ids(k: Builder, sorted: Sorted, out: Address) -> None:
    """Each key becomes the rank at which its like begin."""
    for row in own_position(k, sorted.count):
        out.of(I64)[row] = sorted.first_above(k, sorted.keys.of(I64)[row] - 1)
