"""Plans a call, on plain integers or on recorded ones, as a template that its words fill in.

A call with `out` also gets its hazards: the operands that each `out` may overlap.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from stook.core.arrays.kind import Allocate, Call, Form, Launch
from stook.core.operation import (
    Declined,
    Scratch,
    Shape,
    Shaped,
    Site,
    Spelling,
    View,
    dense_strides,
)
from stook.ir import Target
from stook.runtime.cpu.key_code import MAX_ARRAYS
from stook.runtime.gpu.driver import GroupTooLarge
from stook.runtime.program import Program


class Hazard(NamedTuple):
    """An array overlaps an `out` if the distance between their addresses lies within its bounds."""

    slot: int
    out: int
    may_coincide: bool  # the same elements in the same order, which the operation allows


def check_outs(name: str, outs: Sequence[Shaped], results: Sequence[Shaped]) -> None:
    if len(outs) != len(results):
        raise ValueError(
            f"{name}: out has {len(outs)} arrays, but there are {len(results)} results"
        )
    for out, result in zip(outs, results, strict=True):
        if out.shape != result.shape:
            raise ValueError(
                f"{name}: out has shape {out.shape}, but the result has {result.shape}"
            )
        if out.dtype != result.dtype:
            raise TypeError(f"{name}: out has dtype {out.dtype}, but the result has {result.dtype}")


def hazards_of(
    spelling: Spelling, views: Sequence[View], first_out: int
) -> dict[Hazard, tuple[int, int]]:
    """With the bounds of each."""
    hazards, spans = {}, [view.span for view in views]
    for place, out in enumerate(views[first_out:], first_out):
        if out.size and _overlaps_itself(out):
            raise ValueError(
                f"{spelling.name}: out has elements that may share memory "
                f"(shape {out.shape}, strides {out.strides} in bytes)"
            )
        for slot, other in enumerate(views[:place]):
            if out.size and other.size:
                may_coincide = slot < min(spelling.operation.in_place_operands, first_out) and (
                    other.shaped == out.shaped
                    and other.broadcast(out.shape).strides == out.broadcast(out.shape).strides
                )
                bounds = spans[place][0] - spans[slot][1], spans[place][1] - spans[slot][0]
                hazards[Hazard(slot, place, may_coincide)] = bounds
    return hazards


def _overlaps_itself(view: View) -> bool:
    """Slicing and transposing leave each axis stepping over all the shorter ones."""
    reach = view.dtype.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


# After the two steps come each hazard of a call with `out`, between its bounds, and the remark.
Plan: TypeAlias = tuple[Allocate, Launch, Sequence[tuple[int, Hazard, int]], Any]

_BYTE = np.dtype(np.uint8)


class Draft:
    """A call that has been lowered, and whose results have been laid out."""

    def __init__(self, call: Call, options: tuple[Any, ...], views: Sequence[View]) -> None:
        name, first = call.spelling.name, len(views) - call.outs
        spelling, own, self.operands = call.spelling.restated(options, views[:first])
        self.call, self.operation, self.results = call, spelling.operation, views[first:]
        operands = [view.shaped for view in self.operands]
        self.parameters, shapes = spelling.lowered(own, operands)
        self.remark = call.spelling.remark(options, operands, self.parameters)
        if first + len(shapes) >= MAX_ARRAYS:  # the last is for the working memory
            raise ValueError(f"{name}: a call takes at most {MAX_ARRAYS - 1} arrays and results")
        self.orders: list[Shape | None] = []
        if call.outs:
            check_outs(name, [view.shaped for view in self.results], shapes)
        else:
            self.orders = self.operation.orders(self.parameters, self.operands, len(shapes))
            new = zip(itertools.count(first), shapes, self.orders)
            self.results = [call.kind.new_view(name, *each) for each in new]
        self.hazards = hazards_of(spelling, views, first) if call.outs else {}

    def program(self, target: Target) -> tuple[Program, int]:
        """With the bytes of working memory that it needs."""
        call, scratch = self.call, Scratch(len(self.operands) + len(self.results))
        in_place = call.in_place and any(hazard.may_coincide for hazard in self.hazards)
        site = Site(self.operands, self.results, scratch, target, call.outs > 0, in_place)
        return self.operation.program(self.parameters, site), scratch.size

    def new_results(self) -> Any:
        kind, name = self.call.kind, self.call.spelling.name
        pairs = zip(self.results, self.orders, strict=True)
        results = tuple(kind.empty(name, view.shaped, order) for view, order in pairs)
        return results if len(results) > 1 else results[0]


class Template(NamedTuple):
    """What the plans of one tape share. It holds no size, only where each is among the words."""

    outline: Any
    sizes: struct.Struct  # the working memory's, the hazards' bounds, then each new result's
    hazards: Sequence[Hazard]
    results: Sequence[tuple[Any, ...]]
    remark: Any

    def plan(self, call: Call, words: bytes) -> Plan:
        outline, layout, hazards, results, remark = self
        kind, sizes, is_transient = call.kind, layout.unpack(words), call.is_transient
        launch, allocators = kind.launcher(call, outline, words, sizes[0]), []
        if call.outs:
            bounded = list(zip(sizes[1::2], hazards, sizes[2::2], strict=True))
            return tuple, kind.writing(launch), bounded, remark
        for form, size, shape, strides in results:
            allocate = kind.allocator(form, sizes[size], sizes[shape], sizes[strides], is_transient)
            allocators.append(allocate)
        if len(allocators) > 1:
            return lambda: tuple(map(operator.call, allocators)), launch, (), remark
        return allocate, launch, (), remark


class Refusal:
    """The template of calls that are declined, so that finding out costs no more than a plan."""

    def plan(self, call: Call, words: bytes) -> Plan:
        return decline, decline, (), None


def decline(*arguments: Any) -> NoReturn:
    raise Declined


def compiled(
    call: Call, options: tuple[Any, ...], views: Sequence[View]
) -> tuple[Template | Refusal, list[int]]:
    """The template, and its words: the program's, then the sizes."""
    kind, name = call.kind, call.spelling.name
    try:
        draft = Draft(call, options, views)
    except Declined:
        return Refusal(), []
    new, target = () if call.outs else draft.results, kind.target()
    while True:
        program, scratch = draft.program(target)
        kind.check_room(name, lambda: "the working memory", scratch, _BYTE)
        try:
            outline, words = kind.encode(name, program, new)
            break
        except GroupTooLarge:
            if target.group_size == 1:
                raise
            target = dataclasses.replace(target, group_size=target.group_size // 2)
    sizes, results = [scratch, *(n for bounds in draft.hazards.values() for n in bounds)], []
    for view, order in zip(new, draft.orders, strict=True):
        start, rank = len(sizes), len(view.shape)
        sizes += view.nbytes, *view.shape, *dense_strides(view.shape, 1, order)
        axes = slice(start + 1, start + 1 + rank), slice(start + 1 + rank, len(sizes))
        is_row_major = order in (None, tuple(range(rank)))
        results.append((Form(view.dtype, is_row_major), start, *axes))
    layout = struct.Struct(f"{8 * len(words)}x{len(sizes)}q")
    return Template(outline, layout, list(draft.hazards), results, draft.remark), [*words, *sizes]
