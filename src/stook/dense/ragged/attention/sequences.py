"""Attention's operands as kernels see them, and the checked table of its sequences."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from stook.core.operation import View
from stook.dense.workspace import Workspace
from stook.ir import I64, Address, Builder, Operand, Pointer, Size, Step, Type, Value
from stook.primitives.elements import Element
from stook.primitives.groups import item_each, own_position
from stook.primitives.loops import first_where
from stook.primitives.sort import Keys

QUERIES, KEYS = range(2)
# Rows after the last sequence are two more: queries without keys, and keys without queries.
SPARE = 2


class Heads(NamedTuple):
    """An array of (rows, heads, width), which is contiguous along its width."""

    address: Address
    row_bytes: Size
    head_bytes: Size
    width: Size
    type: Type

    @staticmethod
    def of(view: View) -> Heads:
        row_bytes, head_bytes, _ = view.strides
        return Heads(view.buffer, row_bytes, head_bytes, view.shape[2], Element.of(view.dtype).type)

    def at(self, row: Operand, head: Operand) -> Pointer:
        place: Pointer = self.address + (row * self.row_bytes + head * self.head_bytes)
        return place.of(self.type)


class Sequence(NamedTuple):
    first_query: Value
    queries: Value
    first_key: Value
    keys: Value

    def keys_seen(self, k: Builder, query: Value, is_causal: bool) -> Value:
        """How many of the first keys that query of the sequence attends to."""
        return k.max(query + 1 + self.keys - self.queries, 0) if is_causal else self.keys


class Sequences(NamedTuple):
    table: Address  # for each boundary, its row among the queries and among the keys
    count: Size

    def boundary(self, number: Operand, side: int) -> Value:
        value: Value = self.table.of(I64)[2 * number + side]
        return value

    def get(self, k: Builder, number: Value) -> Sequence:
        """Its sizes are bounded, in case another thread changed an offset while it was checked."""
        (query, key), (last_query, last_key) = (
            [self.boundary(number + end, side) for side in (QUERIES, KEYS)] for end in range(2)
        )
        return Sequence(query, k.max(last_query - query, 0), key, k.max(last_key - key, 0))

    def holding(self, k: Builder, row: Value, side: int) -> Sequence:
        return self.get(
            k, first_where(k, 0, self.count, lambda s: self.boundary(s + 1, side) > row)
        )


class Problem(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    out: Heads
    statistics: Heads  # each query's largest score, and the reciprocal of its sum of exponentials
    sequences: Sequences
    key_heads: Size
    sharing: Size  # the heads of q for each of k
    scale_bits: Size
    is_causal: bool

    @property
    def scale(self) -> Value:
        type = self.q.type
        scale: Value = self.scale_bits.to(type.as_kind("int")).view(type)
        return scale

    def queries_per_head(self, sequence: Sequence) -> Value:
        """Of each key head, for which the heads of q that share it are more queries."""
        count: Value = sequence.queries * self.sharing
        return count


class Gradients(NamedTuple):
    out: Heads  # given
    q: Heads
    k: Heads
    v: Heads


def shift_for(k: Builder, largest: Value) -> Value:
    """What a query's scores are taken from before `exp`. One that sees no key must not give NaN."""
    return k.select(largest == -math.inf, 0, largest)


def plan_sequences(work: Workspace, offsets: tuple[View, ...], rows: tuple[int, ...]) -> Sequences:
    """It fails on a bad offset. Kernels then read only this copy, which no other thread changes."""
    given, count = tuple(map(Keys.of, offsets, rows)), offsets[0].size - 1 + SPARE
    sequences = Sequences(work.array((count + 1, 2), np.dtype(np.int64)).buffer, count)
    if work.target.is_gpu:
        step = item_each(check_each_offset, given, sequences, count=count + 1, target=work.target)
    else:
        step = Step.of(check_offsets, given, sequences, groups=1, work=32 * count)
    work.steps.append(step)
    return sequences


def check_offsets(k: Builder, given: tuple[Keys, ...], sequences: Sequences) -> None:
    for boundary in k.range(0, sequences.count + 1):
        _copy_boundary(k, given, sequences, boundary)


def check_each_offset(k: Builder, given: tuple[Keys, ...], sequences: Sequences) -> None:
    for boundary in own_position(k, sequences.count + 1):
        _copy_boundary(k, given, sequences, boundary)


def _copy_boundary(k: Builder, given: tuple[Keys, ...], table: Sequences, boundary: Value) -> None:
    for side, offsets in enumerate(given):
        own = k.min(boundary, offsets.count - 1)
        before, offset = offsets.read(k, k.max(own - 1, 0)), offsets.read(k, own)
        is_wrong = (offset < before) | ~offset.below(offsets.limit + 1) | (own == 0) & (offset != 0)
        k.fail_if(is_wrong, side, own, before, offset)
        is_end = boundary >= offsets.count + side
        table.table.of(I64)[2 * boundary + side] = k.select(is_end, offsets.limit, offset)


def offset_error(
    name: str, rows: int, side: int, entry: int, before: Any, offset: Any
) -> Exception:
    what, array = (("offsets", "q"), ("key_offsets", "k"))[side]
    if entry == 0:
        return ValueError(f"{name}: {what} must start at 0, not at {offset}")
    if offset < before:
        return ValueError(
            f"{name}: {what} must not decrease, but {what}[{entry - 1}] is {before} "
            f"and {what}[{entry}] is {offset}"
        )
    return ValueError(f"{name}: {what}[{entry}] is {offset}, but {array} has {rows} rows")
