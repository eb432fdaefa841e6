"""Joining any number of contiguous arrays on the host, as one operation on a list of them.

The list is an array of addresses and lengths. So neither the number of parts nor their sizes is
part of a plan, and each part costs a few nanoseconds besides its bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stook.core.operation import CACHE_LINE, Array, NDArray, Site
from stook.ir import I32, I64, POINTER, U8, Address, Builder, Pointer, Size, Step, Value
from stook.ir.host import HostBuilder
from stook.primitives.copies import copy_bytes
from stook.primitives.loops import ceil_div, first_where, task_work
from stook.runtime.cpu import objects
from stook.runtime.cpu.native import builtin
from stook.runtime.cpu.objects import Field

_ADDRESS, _END = range(2)  # of each part in the list; ends count along the axis


def listed(parts: tuple[Array, ...], axis: int) -> tuple[NDArray, int] | None:
    """The list, and the result's length. The caller must keep `parts` while it uses the list.

    None unless the parts fit each other, are row-major, and have one dtype and one kind.
    """
    table = np.empty(2 * len(parts), np.int64)
    length = builtin(list_parts)(parts, axis, table)
    return None if length is None else (table, length)


def list_parts(k: HostBuilder, state_array: Value, arguments: Value, count: Value) -> Value:
    parts, given_axis, given_table = (Pointer(arguments, POINTER)[i] for i in range(3))
    state, table = objects.array_data(state_array), objects.array_data(given_table)
    first, part, length = k.local(Field.SIZE, I64), k.local(Field.SIZE, I64), k.var(0)

    def refuse_if(condition: Value) -> None:
        k.return_if(condition, objects.none)

    refuse_if(~objects.read_array(k, state, objects.items(parts)[0], first))
    rank, axis = first[Field.RANK], k.call("PyLong_AsLongLong", I64, given_axis)
    axis = k.select(axis < 0, axis + rank, axis)
    refuse_if(~axis.below(rank))
    for number in k.range(0, objects.length(parts)):
        refuse_if(~objects.read_array(k, state, objects.items(parts)[number], part))
        refuse_if((part[Field.RANK] != rank) | (part[Field.CODE] != first[Field.CODE]))
        dtypes = [each.of(POINTER)[Field.DTYPE] for each in (first, part)]
        with k.when(part[Field.DTYPE] != first[Field.DTYPE]):
            refuse_if((part[Field.DTYPE] == 0) | (first[Field.DTYPE] == 0))
            refuse_if(k.call("PyObject_RichCompareBool", I32, *dtypes, k.constant(2, I32)) != 1)
        (shape, strides), dense = objects.axes_of(part), k.var(part[Field.ITEMSIZE])
        gaps = k.var(0)
        for turn in k.range(0, rank):
            own = rank - 1 - turn
            refuse_if((own != axis) & (shape[own] != objects.axes_of(first)[0][own]))
            gaps += ((shape[own] > 1) & (strides[own] * part[Field.UNIT] != dense)).to(I64)
            dense.set(dense * shape[own])
        length += shape[axis]
        refuse_if((length < 0) | ((gaps != 0) & (dense != 0)))
        table[2 * number + _ADDRESS], table[2 * number + _END] = part[Field.DATA], length
    return objects.new_int(k, length)


class Parts(NamedTuple):
    """A row of the result is a run of each part, with `unit` bytes for each step along the axis."""

    table: Address
    count: Size
    unit: Size
    row: Size


def plan_parts(site: Site, axis: int) -> Sequence[Step]:
    (_, table), result = site.operands, site.result
    if result.nbytes == 0:
        return []
    unit = math.prod(result.shape[axis + 1 :]) * result.dtype.itemsize
    parts = Parts(table.buffer, table.size // 2, unit, unit * result.shape[axis])
    size = result.nbytes
    share = ceil_div(task_work(size), CACHE_LINE) * CACHE_LINE
    groups = ceil_div(size, share)
    return [Step.of(copy_parts, parts, result.buffer, size, share, groups=groups, work=size)]


def copy_parts(k: Builder, parts: Parts, out: Address, size: Size, share: Size) -> None:
    """A task writes `share` bytes of the result, from whichever parts and rows they are."""
    table, position = parts.table.of(I64), k.var(k.group * share)
    last, row = k.min(position + share, size), k.var(position // parts.row)

    def end_of(part: Value) -> Value:
        end: Value = table[2 * part + _END] * parts.unit
        return end

    part = k.var(first_where(k, 0, parts.count, lambda p: end_of(p) > position % parts.row))
    begin = k.var(k.select(part == 0, 0, end_of(k.max(part - 1, 0))))
    with k.loop():
        k.break_if(position >= last)
        end, column = end_of(part), position - row * parts.row
        run = Pointer(table[2 * part + _ADDRESS].to(POINTER), U8) + row * (end - begin)
        source, count = run + (column - begin), k.min(end - column, last - position)
        copy_bytes(k, out + position, source, count)
        position += count
        ends_row = part + 1 == parts.count
        part.set(k.select(ends_row, 0, part + 1))
        begin.set(k.select(ends_row, 0, end))
        row += ends_row.to(I64)
