"""The few best rows of each segment, in one sweep on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stook.core.operation import NDArray, Operation, Shaped, Site
from stook.indexing.gather.plan import plan_copy
from stook.indexing.grouping import GROUP_IDS
from stook.ir import I64, Address, Builder, Fixed, Size, Step, Value
from stook.primitives.elements import Element, dtype_holding
from stook.primitives.sort import Keys
from stook.runtime.program import Program

MOST_KEPT = 64  # past this, a list is too long to move for each row that enters it: sort instead
_AHEAD = 16


class Top(NamedTuple):
    segments: int
    kept: int
    largest: bool


class TopRows(Operation[Top]):
    """(segments, kept): the rows with the best values, then -1. Operands: the values and ids."""

    name = "segment_topk"

    def result(self, how: Top, operands: Sequence[Shaped]) -> Shaped:
        return Shaped((how.segments, how.kept), np.dtype(np.int64))

    def program(self, how: Top, site: Site) -> Program:
        (values, ids), scratch = site.operands, site.scratch
        element, lanes = Element.of(values.dtype), Fixed(1 << max((how.kept - 1).bit_length(), 3))
        best, rows = (
            scratch.array((how.segments, lanes), dtype_holding(t)) for t in (element.type, I64)
        )
        source = Keys.of(ids, how.segments), values.buffer, values.strides[0], element
        lists = best.buffer, rows.buffer, lanes, how.kept
        return [
            Step.of(insert_rows, *source, *lists, how.largest, groups=1, work=16 * ids.size),
            *plan_copy(rows._replace(shape=site.result.shape), site.result, site.target),
        ]

    def failure(self, name: str, how: Top, operands: Sequence[NDArray]) -> Exception:
        return GROUP_IDS.failure(name, how.segments, operands[1:])


def insert_rows(
    k: Builder,
    ids: Keys,
    values: Address,
    stride: Size,
    element: Element,
    best: Address,
    rows: Address,
    lanes: Fixed,
    kept: Size,
    largest: bool,
) -> None:
    """A segment's list is a sorted vector. Most rows lose to its last; others enter by a shift."""
    best, rows = best.of(element.type), rows.of(I64)

    def beats(value: Value, place: Value, count: int) -> Value:
        other: Value = best.at(place).load(count)
        is_better: Value = value > other if largest else value < other
        is_free: Value = rows.at(place).load(count) < 0
        return is_better | is_free | ((other != other) & (value == value))

    for start in k.range(0, ids.limit * lanes, lanes):
        best.at(start).store(k.constant(0, element.type.vector(lanes)))
        rows.at(start).store(k.constant(-1, I64.vector(lanes)))
    for row in k.range(0, ids.count):
        segment, value = ids.checked(k, row), element.load(values + row * stride)
        later = ids.read(k, k.min(row + _AHEAD, ids.count - 1)) * lanes
        best.at(later).prefetch()
        rows.at(later).prefetch()
        with k.when(beats(value, segment * lanes + (kept - 1), 1)):
            moves = beats(value, segment * lanes, lanes)
            is_own = k.iota(lanes) == lanes - k.count(moves)
            for table, new in ((best, value), (rows, row)):
                old = table.at(segment * lanes).load(lanes)
                shifted = k.select(moves, k.shuffle(old, [0, *range(lanes - 1)]), old)
                table.at(segment * lanes).store(k.select(is_own, new, shifted))


TOP_ROWS = TopRows()
