"""The source that reads an array, a row of it for each entry; and how any source prefetches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from stook.core.operation import CACHE_LINE, Scratch
from stook.ir import Address, Builder, Operand, Pointer, Size, Step, Target, Value, larger, smaller
from stook.primitives import maths
from stook.primitives.elements import Element
from stook.primitives.reductions import Reduction, finite_or_zero
from stook.segments.contract import Groups, Panel, Read, Reducer, Sink, Tile, Traffic
from stook.segments.plan import plan_grouped

CACHED_SHARE = 1  # of L2: rows that stay there need no prefetching
PREFETCH_BYTES = 8192
_MAX_AHEAD = 48
_LEAD_BYTES = 512  # a row longer than PREFETCH_BYTES prefetches itself, this far on
_ROW_WORK = 8


class Updates(NamedTuple):
    """What is reduced of a row. Every driver makes its terms here."""

    element: Element
    stride: Size | None = None  # along the row; None if it is contiguous
    # Its "value", its "exp" relative to the reference, or ("arg") its entry's number where it
    # equals the reference. The reference is laid out as the result is.
    form: str = "value"
    reference: Address = None
    reference_element: Element | None = None

    def term(
        self,
        k: Builder,
        reduction: Reduction,
        row: Pointer,
        number: Value,
        column: Operand,
        place: Operand,
        lanes: int,
    ) -> Value:
        """From `column` on. It belongs at `place` in the result."""
        row = row.of(self.element.raw)
        if self.stride is None:
            bits = row.at(column).load(lanes)
        else:
            bits = row.gather([(column + lane) * self.stride for lane in range(lanes)])
        value, element = self.element.decode(k, bits), self.reference_element
        if element is None:
            return reduction.admit(k, value)
        reference = element.load(self.reference + place * element.bytes, lanes)
        if self.form == "exp":
            return reduction.admit(k, maths.exp(k, value - finite_or_zero(k, reference)))
        matches = (value == reference) | (value != value)
        return k.select(matches, number.to(reduction.type), reduction.identity(k, lanes))


class Rows(NamedTuple):
    """Contiguous rows, `stride` bytes apart."""

    values: Address
    stride: Size
    updates: Updates
    reduction: Reduction
    lead: Size = 0  # how many bytes further on to prefetch

    def reader(self, k: Builder, panel: Panel) -> Read:
        columns, tile, size = panel.columns, panel.tile, self.updates.element.bytes
        places = [(column, panel.segment * tile.width + column) for column in columns]

        def read(entry: Value, upcoming: Value | None) -> Iterator[list[Value]]:
            if upcoming is not None:
                start = self.values + (upcoming * self.stride + self.lead + panel.left * size)
                prefetch(start, tile, size)
            row = self.values + entry * self.stride
            yield [self.updates.term(k, self.reduction, row, entry, *p, tile.lanes) for p in places]

        return read

    def along(self, k: Builder, first: Value, lanes: int) -> Value:
        return self.updates.term(k, self.reduction, self.values, first, first, 0, lanes)


def outgrows_cache(nbytes: Size, target: Target) -> bool:
    """Whether rows that are picked from `nbytes` should be prefetched."""
    return bool(nbytes > CACHED_SHARE * target.l2_bytes)


def rows_ahead(row_bytes: Size) -> Size:
    """How early to prefetch a picked row. An entry that computes takes about twice a plain one."""
    return larger(2, smaller(PREFETCH_BYTES // larger(row_bytes, 1), _MAX_AHEAD) // 2)


def prefetch(start: Pointer, tile: Tile, itemsize: int) -> None:
    """Every cache line that one row of a panel may touch."""
    for offset in range(0, tile.vectors * tile.lanes * itemsize, CACHE_LINE):
        (start + offset).prefetch()
    if tile.lanes > 1:
        (start + (tile.span * itemsize - 1)).prefetch()


def plan_rows(
    groups: Groups, rows: Rows, sink: Sink, width: int, scratch: Scratch, target: Target
) -> list[Step]:
    size = rows.updates.element.bytes
    work = width * size + _ROW_WORK
    ahead = smaller(PREFETCH_BYTES // work, _MAX_AHEAD)
    is_scalar = rows.updates.form == "value" and width == 1 and rows.stride == size
    rows = rows._replace(lead=_LEAD_BYTES * (1 - smaller(ahead, 1)))
    job = Reducer(groups, rows, rows.reduction, sink, Tile.of(width, rows.reduction, target))
    return plan_grouped(job, Traffic(work, ahead, is_scalar), scratch, target)
