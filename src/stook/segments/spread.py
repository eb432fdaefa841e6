"""From segments back to entries, on the CPU: out[i, j] = f(source[i, j], table[ids[i], j])."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from stook.core.operation import View
from stook.ir import Address, Builder, Fixed, Size, Step, Value
from stook.primitives.copies import copy_bytes, move
from stook.primitives.elements import Element
from stook.primitives.loops import ceil_div, task_work
from stook.primitives.sort import Keys

Function: TypeAlias = Callable[[Builder, Value, Value], Value]

_BLOCK = 1024  # elements whose segments' values are laid out at a time
_ELEMENT_WORK = 16


class Spread(NamedTuple):
    """All three arrays are contiguous, and the table has the type that the source is read as."""

    function: Function
    source: Address
    source_element: Element
    table: Address
    ids: Keys
    out: Address
    out_element: Element
    width: Size  # Fixed if a row is one move
    size: Size

    def apply(self, k: Builder, position: Value, beside: Value) -> None:
        source, out = self.source_element, self.out_element
        value = source.load(self.source + position * source.bytes, beside.type.lanes)
        out.store(self.out + position * out.bytes, self.function(k, value, beside))


def plan_spread(function: Function, source: View, table: View, ids: Keys, out: View) -> Step:
    width, work = out.size // ids.count, out.size * _ELEMENT_WORK
    arrays = (source.buffer, Element.of(source.dtype), table.buffer, ids, out.buffer)
    job = Spread(function, *arrays, Element.of(out.dtype), width, out.size)
    share = ceil_div(task_work(work) // _ELEMENT_WORK, _BLOCK) * _BLOCK
    job = job._replace(width=Fixed(width)) if width in (1, 2, 4, 8, 16) else job
    return Step.of(spread_blocks, job, share, groups=ceil_div(out.size, share), work=work)


def spread_blocks(k: Builder, job: Spread, share: Size) -> None:
    """Lays a block's table rows side by side first, so that narrow rows fill whole vectors too."""
    type = job.source_element.type
    beside, table = k.local(_BLOCK, type), job.table.of(type)
    for first in k.range(k.group * share, k.min((k.group + 1) * share, job.size), _BLOCK):
        last = k.min(first + _BLOCK, job.size)
        for row in k.range(first // job.width, (last + job.width - 1) // job.width):
            segment, start = job.ids.checked(k, row), row * job.width
            if isinstance(job.width, Fixed):
                move(
                    beside.at(start - first), table.at(segment * job.width), job.width * type.bytes
                )
            else:
                begin, end = k.max(start, first), k.min(start + job.width, last)
                source = table.at(segment * job.width + begin - start)
                copy_bytes(k, beside.at(begin - first), source, (end - begin) * type.bytes)
        for position, lanes in k.strips(first, last, k.target.lanes(type)):
            job.apply(k, position, beside.at(position - first).load(lanes))
