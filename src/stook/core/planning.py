"""Planning a call, on plain integers or on recorded ones, and making a plan of its words."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stook.core import writing
from stook.core.arrays.kind import Allocate, Call, Form, Launch
from stook.core.operation import Declined, Scratch, Shape, Site, View, dense_strides
from stook.core.writing import Hazard
from stook.ir import Target
from stook.runtime.cpu.key_code import MAX_ARRAYS
from stook.runtime.program import Program

# The last part holds each hazard of a call with `out`, between its two bounds.
Plan: TypeAlias = tuple[Allocate, Launch, Sequence[tuple[int, Hazard, int]]]

_BYTE = np.dtype(np.uint8)


class Draft:
    """A call that has been lowered, and whose results have been laid out."""

    def __init__(self, call: Call, options: tuple[Any, ...], views: Sequence[View]) -> None:
        name, first = call.spelling.name, len(views) - call.outs
        spelling, options, self.operands = call.spelling.restated(options, views[:first])
        self.call, self.operation, self.results = call, spelling.operation, views[first:]
        self.parameters, shapes = spelling.lowered(options, [v.shaped for v in self.operands])
        if first + len(shapes) >= MAX_ARRAYS:  # the last is for the working memory
            raise ValueError(f"{name}: a call takes at most {MAX_ARRAYS - 1} arrays and results")
        self.order: Shape | None = None
        if call.outs:
            writing.check_outs(name, [view.shaped for view in self.results], shapes)
        else:
            self.order = self.operation.order(self.parameters, self.operands)
            new = enumerate(shapes, first)
            self.results = [call.kind.new_view(name, *each, self.order) for each in new]
        self.hazards = writing.hazards_of(spelling, views, first) if call.outs else {}

    def program(self, target: Target) -> tuple[Program, int]:
        """With the bytes of working memory that it needs."""
        call, scratch = self.call, Scratch(len(self.operands) + len(self.results))
        in_place = call.in_place and any(hazard.may_coincide for hazard in self.hazards)
        site = Site(self.operands, self.results, scratch, target, call.outs > 0, in_place)
        return self.operation.program(self.parameters, site), scratch.size

    def new_results(self) -> Any:
        kind, name = self.call.kind, self.call.spelling.name
        results = tuple(kind.empty(name, view.shaped, self.order) for view in self.results)
        return results if len(results) > 1 else results[0]


class Template(NamedTuple):
    """What the plans of one tape share. It holds no size, only where each is among the words."""

    outline: Any
    sizes: struct.Struct  # the working memory's, the hazards' bounds, then each new result's
    hazards: Sequence[Hazard]
    results: Sequence[tuple[Any, ...]]

    def plan(self, call: Call, words: bytes) -> Plan:
        outline, layout, hazards, results = self
        kind, sizes, is_fleeting, allocators = call.kind, layout.unpack(words), call.is_fleeting, []
        launch = kind.launcher(call, outline, words, sizes[0])
        if call.outs:
            bounded = list(zip(sizes[1::2], hazards, sizes[2::2], strict=True))
            return tuple, kind.writing(launch), bounded
        for form, size, shape, strides in results:
            allocate = kind.allocator(form, sizes[size], sizes[shape], sizes[strides], is_fleeting)
            allocators.append(allocate)
        if len(allocators) > 1:
            return lambda: tuple([each() for each in allocators]), launch, ()
        return allocate, launch, ()


class Refusal:
    """The template of calls that are declined, so that finding out costs no more than a plan."""

    def plan(self, call: Call, words: bytes) -> Plan:
        return self._decline, self._decline, ()

    def _decline(self, *arguments: Any) -> Any:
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
    program, scratch = draft.program(kind.target())
    kind.check_room(name, lambda: "the working memory", scratch, _BYTE)
    new = () if call.outs else draft.results
    outline, words = kind.encode(name, program, new)
    sizes, results = [scratch, *(n for bounds in draft.hazards.values() for n in bounds)], []
    for view in new:
        start, rank = len(sizes), len(view.shape)
        sizes += view.nbytes, *view.shape, *dense_strides(view.shape, 1, draft.order)
        axes = slice(start + 1, start + 1 + rank), slice(start + 1 + rank, len(sizes))
        results.append((Form(view.dtype, draft.order is None), start, *axes))
    layout = struct.Struct(f"{8 * len(words)}x{len(sizes)}q")
    return Template(outline, layout, list(draft.hazards), results), [*words, *sizes]
