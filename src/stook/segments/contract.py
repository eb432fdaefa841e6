"""What every driver of the engine is given: groups, a source, a reduction, a sink and a tile."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from stook.ir import I64, Address, Builder, Fixed, Operand, Pointer, Size, Target, Type, Value
from stook.ir.recorded import larger, smaller
from stook.ir.values import Variable
from stook.primitives.groups import item_lanes
from stook.primitives.loops import at_most, ceil_div
from stook.primitives.reductions import Reduction, Term

MAX_TILE_ROWS = 8
ONE = Fixed(1)

# From an entry and a later one to prefetch, to lists of terms, each with one for every total.
Read: TypeAlias = Callable[[Value, Value | None], Iterable[Sequence[Term]]]


class Groups(NamedTuple):
    """Segment s holds the entries order[offsets[s]] to order[offsets[s + 1] - 1]."""

    count: Size
    segments: Size
    offsets: Address  # None for one segment
    order: Address | None  # None if the entries are in order already
    type: Type

    @staticmethod
    def of_all(count: int) -> Groups:
        return Groups(count, 1, None, None, I64)

    def offset(self, k: Builder, segment: Operand, limit: Size = None) -> Value:
        if self.offsets is None:
            offset = segment * self.count
        else:
            offset = self.offsets.of(self.type.as_kind("uint"))[segment]
        return at_most(k, offset, self.count if limit is None else limit)

    def entry(self, k: Builder, position: Value) -> Value:
        if self.order is None:
            return position
        return at_most(k, self.order.of(self.type.as_kind("uint"))[position], self.count - 1)


class Tile(NamedTuple):
    """A segment has `planes` results of `height` x `width`, which are totalled a panel at a time.

    A panel is `rows` x `span` of each plane, and stays in registers until its segment ends.
    """

    planes: Fixed
    height: Fixed
    width: Size
    rows: Fixed
    span: Size
    lanes: Fixed
    vectors: Fixed
    copies: Size  # reductions that share the groups

    @staticmethod
    def of(
        width: int,
        reduction: Reduction,
        target: Target,
        *,
        height: int = 1,
        planes: int = 1,
        copies: int = ONE,
        most_rows: int = MAX_TILE_ROWS,
    ) -> Tile:
        rows = max(rows for rows in range(1, most_rows + 1) if height % rows == 0)
        if target.is_gpu:
            lanes = larger(item_lanes(target, reduction.type.bytes, width), reduction.least_lanes)
            vectors = 1
        else:
            lanes = larger(target.lanes(reduction.type), reduction.least_lanes)
            lanes = Fixed(smaller(lanes, 1 << (width.bit_length() - 1)))
            most_vectors = max(1, target.vector_registers // 2 // (rows * planes))
            vectors = ceil_div(width, lanes * ceil_div(width, lanes * most_vectors))
        lanes, vectors = Fixed(lanes), Fixed(vectors)
        span = Fixed(lanes * vectors) if lanes * vectors <= width else width
        if not target.is_gpu and lanes * vectors == width:
            width = span
        return Tile(Fixed(planes), Fixed(height), width, Fixed(rows), span, lanes, vectors, copies)

    @property
    def size(self) -> Size:
        return self.planes * self.height * self.width

    @property
    def totals(self) -> int:
        return self.planes * self.rows * self.vectors


class Panel(NamedTuple):
    """The part of one segment's result that is being totalled."""

    tile: Tile
    copy: Value
    segment: Value
    top: Size
    left: Size

    @property
    def columns(self) -> list[Value]:
        """Where each vector begins. The last moves left to fit, and repeats a little work."""
        _, _, _, _, span, lanes, vectors, _ = self.tile
        return [
            self.left + start for start in (*range(0, lanes * vectors, lanes)[:-1], span - lanes)
        ]

    @property
    def places(self) -> list[Value]:
        """The same for every row of a plane, counted from the plane's first element."""
        lines = [(self.top + row) * self.tile.width for row in range(self.tile.rows)]
        return [line + column for line in lines for column in self.columns]

    def within(self, totals: Pointer, number: Value) -> list[Pointer]:
        """Where each of its totals lies in the `number`-th of some whole results."""
        planes, height, width = self.tile[:3]
        starts = [(number * planes + plane) * height * width for plane in range(planes)]
        return [totals.at(start + place) for start in starts for place in self.places]


class Source(Protocol):
    """One whose addresses change from some segments to the next also has `stretches`.

    One that must read indices to know what to prefetch has `anticipate(k, entry)`, which the CPU
    calls as far ahead again.
    """

    def reader(self, k: Builder, panel: Panel) -> Read:
        """What is the same for all entries of the segment is worked out here, once."""


class Scalars(Source, Protocol):
    """A source of one number for each entry.

    One that has a faster way for some runs of segments also has `bands(k, copy, top, bottom)`. It
    yields the totals and counts of those from `top` on, a lane for each, for as long as it can.
    """

    def along(self, k: Builder, first: Value, lanes: int) -> Term:
        """The terms of neighbouring entries."""


class Sink(Protocol):
    def store(self, k: Builder, panel: Panel, totals: Sequence[Value], count: Value) -> None:
        """`count` is of the segment's entries. Under `Scalars`, lanes may be whole segments."""


class Reducer(NamedTuple):
    groups: Groups
    source: Source
    reduction: Reduction
    sink: Sink
    tile: Tile
    depth: Fixed = ONE  # the lists of terms that an entry gives

    def stretches(
        self, k: Builder, copy: Value, top: Value, bottom: Value
    ) -> Iterable[tuple[Source, Value, Value]]:
        """The segments from `top` to `bottom` in runs, each with the source that serves it."""
        own = getattr(self.source, "stretches", None)
        return own(k, copy, top, bottom) if own else [(self.source, top, bottom)]

    def new_totals(self, k: Builder, tile: Tile | None = None) -> list[Variable]:
        tile = tile or self.tile
        return [k.var(self.reduction.identity(k, tile.lanes)) for _ in range(tile.totals)]

    def include(
        self, k: Builder, totals: Sequence[Variable], lists: Iterable[Sequence[Term]]
    ) -> None:
        for terms in lists:
            for total, term in zip(totals, terms, strict=True):
                total.set(self.reduction.include(k, total, term))


class Traffic(NamedTuple):
    """What the planner should know of a source."""

    work: Size  # for each entry, in bytes moved. It decides the cuts, and so the bits of a long sum
    ahead: Size | None = None  # entries to prefetch
    is_scalar: bool = False  # it is `Scalars`
    is_chained: bool = False  # a few totals would wait for the latency of their multiply-adds
    extra_work: Size = 0  # which only helps to decide whether threads are worth waking


def steps_to(k: Builder, stop: Size, step: Size) -> Iterable[Value]:
    """A loop from 0, unless it is known to have one turn."""
    if isinstance(stop, int) and isinstance(step, int) and stop <= step:
        return [k.constant(0, I64)]
    return k.range(0, stop, step)
