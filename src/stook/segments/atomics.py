"""The table driver on a device, for reductions whose result cannot depend on the entries' order.

Those are minima, maxima and sums of integers. The table holds uint32, the one width whose atomics
every OpenCL device has, in a code in which zero is the identity and larger is more extreme.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from stook.core.operation import Scratch
from stook.ir import F32, I32, I64, U32, Address, Builder, Pointer, Size, Step, Target, Value
from stook.primitives.elements import dtype_holding
from stook.primitives.groups import divide, item_each, own_position
from stook.primitives.radix_sort import KeySource
from stook.primitives.reductions import Reduction
from stook.segments.contract import Panel, Tile

_SIGN, _ALL = 1 << 31, (1 << 32) - 1


def commutes(reduction: Reduction) -> bool:
    exact = ("min", "max") if reduction.type.kind == "float" else ("min", "max", "sum")
    return reduction.op in exact and reduction.type.bits <= 32


class Table(NamedTuple):
    """A word for each column of each segment, and then one for each that says if it has entries."""

    keys: KeySource  # each entry's segment; one past the last is skipped
    ends: Any  # the source and the sink, with one lane
    reduction: Reduction
    tile: Tile
    segments: Size
    words: Address

    @staticmethod
    def of(
        keys: KeySource,
        ends: Any,
        reduction: Reduction,
        tile: Tile,
        segments: int,
        scratch: Scratch,
    ) -> Table:
        words = scratch.array((segments, tile.width + 1), dtype_holding(U32))
        return Table(keys, ends, reduction, tile, segments, words.buffer)

    def cell(self, panel: Panel) -> Pointer:
        cell: Pointer = self.words.of(U32).at(panel.segment * self.tile.width + panel.left)
        return cell

    def flag(self, panel: Panel) -> Pointer:
        flag: Pointer = self.words.of(U32).at(self.segments * self.tile.width + panel.segment)
        return flag

    def encoded(self, k: Builder, value: Value) -> Value:
        op, kind = self.reduction.op, value.type.kind
        if op == "sum":
            return value.to(U32)
        if kind == "float":
            word = value.view(U32) ^ ((value.view(I32) >> 31).view(U32) | _SIGN)
            return k.select(value != value, _ALL, ~word if op == "min" else word)
        word = value.to(U32) ^ (_SIGN if kind == "int" else 0)
        return ~word if op == "min" else word

    def decoded(self, k: Builder, word: Value) -> Value:
        """NaN's code, all ones, comes back as a NaN under either order."""
        op, type = self.reduction.op, self.reduction.type
        if op == "sum":
            return word.to(type)
        word = ~word if op == "min" else word
        if type.kind == "float":
            return (word ^ ((~word.view(I32) >> 31).view(U32) | _SIGN)).view(F32)
        return (word ^ (_SIGN if type.kind == "int" else 0)).to(type)


def plan_atomically(table: Table, count: int, target: Target) -> list[Step]:
    """Only the last step writes through the sink."""
    width, segments = table.tile.width, table.segments
    size, is_narrow = segments * (width + 1), (count + segments) * width < 1 << 32
    combining = table, count, is_narrow
    work = count * width * U32.bytes
    return [
        item_each(clear_words, table.words, size, count=size, target=target),
        item_each(combine_entries, *combining, count=count * width, target=target, work=work),
        item_each(store_cells, table, is_narrow, count=segments * width, target=target),
    ]


def clear_words(k: Builder, words: Address, size: Size) -> None:
    for position in own_position(k, size):
        words.of(U32)[position] = 0


def combine_entries(k: Builder, table: Table, count: Size, is_narrow: bool) -> None:
    for entry, panel in _own_cell(k, table, count, is_narrow):
        panel = panel._replace(segment=table.keys.key(k, entry))
        with k.when(panel.segment.below(table.segments)):
            ((term,),) = table.ends.reader(k, panel)(entry, None)
            op = "add" if table.reduction.op == "sum" else "max"
            k.combine_into(op, table.cell(panel), table.encoded(k, term))
            with k.when(panel.left == 0):
                k.combine_into("max", table.flag(panel), 1)


def store_cells(k: Builder, table: Table, is_narrow: bool) -> None:
    for _, panel in _own_cell(k, table, table.segments, is_narrow):
        count, total = table.flag(panel).load().to(I64), table.decoded(k, table.cell(panel).load())
        total = k.select(count == 0, table.reduction.identity(k, 1), total)
        table.ends.store(k, panel, [total], count)


def _own_cell(
    k: Builder, table: Table, rows: Value, is_narrow: bool
) -> Iterator[tuple[Value, Panel]]:
    width, zero = table.tile.width, k.constant(0)
    for number in own_position(k, rows * width):
        row = divide(number, width, is_narrow)
        yield row, Panel(table.tile, zero, row, zero, number - row * width)
