"""One visit to a contraction's register tile: its addresses, its sum, and its results."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from stook.core.operation import CACHE_LINE
from stook.dense.epilogue import is_short
from stook.dense.loops import MARGINS, OUT, OUTSIDE, A, B
from stook.dense.schedule.nest import Level
from stook.dense.tile import Cell, Tile, add_products, new_tile, spill
from stook.formula.emission import emit
from stook.formula.graph import Formula
from stook.ir import I32, I64, Address, Builder, Fixed, Pointer, Size, Value, Variable
from stook.primitives.elements import Element
from stook.primitives.loops import Loop, ceil_div

Offsets: TypeAlias = list[Any]  # by stream

STAGED_BYTES = 32 << 10  # on the stack
# Fewer accumulators than this wait on each other, so a still shorter tile would save nothing.
_BUSY_ACCUMULATORS = 8


@dataclass(frozen=True, slots=True)
class Edge:
    axis: int
    slots: int
    lanes: int
    divides: bool  # the axis has no tail


@dataclass(frozen=True, slots=True)
class Code:
    """Not a tuple, so that its numbers are compiled in."""

    elements: tuple[Element, ...]  # by stream
    epilogue: Formula | None
    edges: tuple[Edge, ...]  # one of vectors comes last
    packed: tuple[int | None, ...]  # the axis along which a, and b, lie in panels
    prefetch: int
    is_staged: bool  # each task copies the panel of b that it is about to use
    is_brief: bool  # a visit sums only a few terms
    peels: bool  # tiles with no tail have code of their own


class Walk(NamedTuple):
    """A `Level` as the kernel takes it: the sizes of blocks arrive at run time."""

    axis: Fixed
    step: Size
    turns: Size
    unroll: Fixed
    lanes: Fixed
    is_reduction: bool
    is_whole: bool = False  # the axis has exactly `unroll` positions

    @staticmethod
    def of(level: Level, is_reduction: bool = False) -> Walk:
        _, axis, step, turns, unroll, lanes = level
        return Walk(Fixed(axis), step, turns, Fixed(unroll), Fixed(lanes), is_reduction)


class Errand(NamedTuple):
    """Memory that a later step will read. With each term of a sum, a task asks for a little."""

    start: Address
    share: Size  # the bytes for each task
    pace: Size  # and for each term


class Launch(NamedTuple):
    code: Code
    buffers: tuple[Address, ...]
    margins: Size | None
    extents: tuple[Size, ...]
    parts: tuple[tuple[Loop, ...], ...]
    parallel: tuple[Walk, ...]
    serial: tuple[Walk, ...]
    summed: tuple[Walk, ...]
    last_part: tuple[Fixed, Size] | None
    errand: Errand | None


class Place(NamedTuple):
    """Where the loops around a tile have got to."""

    starts: list[Value]  # by axis
    offsets: dict[int, list[Offsets]]  # by axis and slot
    is_first: Value  # of the visits to this tile, when a reduction stands outside `summed`
    is_last: Value

    def at(self, axis: int, position: Value) -> Place:
        return self._replace(starts=[*self.starts[:axis], position, *self.starts[axis + 1 :]])


class _Cursor(NamedTuple):
    """Inside the sum: the operands' lines, and the margins of those of `a` yet to be checked."""

    starts: list[Value]
    lines: tuple[dict[Cell, Pointer], ...]
    margins: dict[Cell, Value] | None
    lanes: Value | None = None  # those that are terms, in a sum's last vector


class Visit:
    def __init__(
        self, k: Builder, launch: Launch, zeros: Pointer | None, fetched: Variable
    ) -> None:
        self.k, self.launch, self.zeros, self.fetched = k, launch, zeros, fetched
        self.edges, self.type = launch.code.edges, launch.code.elements[OUT].type
        self.cells = list(itertools.product(*[range(edge.slots) for edge in self.edges]))
        self.vector = self.edges[-1] if self.edges and self.edges[-1].lanes > 1 else None
        self.summed_vector = (
            launch.summed[-1] if launch.summed and launch.summed[-1].lanes > 1 else None
        )
        self.lanes = self.vector.lanes if self.vector else 1
        staged = launch.code.elements[B].type
        self.panel = k.local(STAGED_BYTES).of(staged) if launch.code.is_staged else None

    def without_tail(self) -> Visit:
        """Its vectors are a fixed distance apart, so that one address serves a row of them."""
        edges = (*self.edges[:-1], replace(self.edges[-1], divides=True))
        code = replace(self.launch.code, edges=edges, peels=False)
        return Visit(self.k, self.launch._replace(code=code), self.zeros, self.fetched)

    def stage(self, place: Place) -> None:
        """Copy what the tiles of these columns will read of `b`, in the order that they read it."""
        assert self.panel is not None
        row, used = self.cells[: self.edges[-1].slots], self.k.var(0)
        lines = (dict[Cell, Pointer](), {row[0]: self._address(place, row[0], B)})
        for cursor in self._terms(self.launch.summed, _Cursor(place.starts, lines, None)):
            for cell in row:
                self.panel.at(used).store(self._operand(place, cursor, cell, B))
                used += self.lanes

    def compute(self, place: Place) -> None:
        k, lanes = self.k, self.summed_vector.lanes if self.summed_vector else self.lanes
        sums = new_tile(k, self.type.vector(lanes), *[edge.slots for edge in self.edges])
        self._fetch_results(place)
        if (height := self._short_height()) is None:
            self._sum(place, sums)
        else:
            axis = self.edges[0].axis
            with k.when(place.starts[axis] + height < self.launch.extents[axis], likely=True):
                self._sum(place, sums)
            with k.otherwise():
                self._sum(place, {cell: sums[cell] for cell in sums if cell[0] < height})
                for cell in self.cells:
                    sums[cell].set(sums[min(cell[0], height - 1), *cell[1:]])
        if self.summed_vector:
            sums = {cell: k.var(k.fold(Value.__add__, total)) for cell, total in sums.items()}
        self._finish(place, sums)

    def _fetch_results(self, place: Place) -> None:
        """Their cache lines, and those of a residual, then arrive during the sum."""
        if self.vector is None or self.launch.code.is_brief:
            return
        for stream in range(OUT, len(self.launch.buffers)):
            if not any(_is(self._stride(edge.axis, stream), 0) for edge in self.edges):
                for cell in self.cells:
                    if cell[-1] * self.lanes * self.type.bytes % CACHE_LINE == 0:
                        self._address(place, cell, stream).prefetch()

    def _short_height(self) -> int | None:
        """The rows of a second, shorter tile, which wastes less at the end of a short axis."""
        if len(self.edges) != 2 or not self.vector or len(self.cells) > 4 * _BUSY_ACCUMULATORS:
            return None
        rows, vectors = (edge.slots for edge in self.edges)
        height = max(rows // 2, ceil_div(_BUSY_ACCUMULATORS, vectors))
        return height if height < rows else None

    # Addresses

    def _stride(self, axis: int, stream: int) -> Any:
        return self.launch.parts[axis][-1].strides[stream]

    def _key(self, cell: Cell, stream: int) -> Cell:
        """Cells with the same key read the same numbers from `stream`."""
        slots = zip(self.edges, cell, strict=True)
        streams = (A, MARGINS) if stream == A else (stream,)
        return tuple(
            0 if all(_is(self._stride(edge.axis, each), 0) for each in streams) else slot
            for edge, slot in slots
        )

    def _line(self, key: Cell) -> Cell:
        """The first vector of its row."""
        return (*key[:-1], 0) if self.vector else key

    def _offset(self, place: Place, cell: Cell, stream: int) -> Any:
        slots = {edge.axis: slot for edge, slot in zip(self.edges, cell, strict=True)}
        later = self.vector.axis if self.vector and self.zeros and stream == A else None  # _padded
        offsets = (
            each[slots.get(axis, 0)] for axis, each in place.offsets.items() if axis != later
        )
        return sum(each[stream] for each in offsets)

    def _address(self, place: Place, cell: Cell, stream: int) -> Pointer:
        line = self.launch.buffers[stream] + self._offset(place, self._line(cell), stream)
        return self._along(place, line, cell, stream)

    def _along(self, place: Place, line: Pointer, cell: Cell, stream: int) -> Pointer:
        if self.vector is None:
            return line
        slots = place.offsets[self.vector.axis]
        distance: Value = slots[cell[-1]][stream] - slots[0][stream]
        return line + distance

    def _load(self, address: Pointer, stream: int, count: Value | None = None) -> Value:
        """A vector, or a scalar to broadcast. Lanes from `count` on are zero."""
        element = self.launch.code.elements[stream]
        return element.decode(self.k, self._bits(address.of(element.raw), stream, count))

    def _bits(self, address: Pointer, stream: int, count: Value | None) -> Value:
        k = self.k
        vector = self.vector or (self.summed_vector if stream in (A, B) else None)
        if vector is None:
            return address.load()
        stride, lanes = self._stride(vector.axis, stream), int(vector.lanes)
        mask = None if count is None else k.iota(lanes, I32) < count.to(I32)
        is_packed = stream in (A, B) and self.launch.code.packed[stream] == vector.axis
        if is_packed or _is(stride, address.element.bytes):
            return address.load(lanes, mask)
        if count is None or mask is None:
            offsets = [lane * stride for lane in range(lanes)]
            return address.load() if _is(stride, 0) else address.gather(offsets)
        offsets = [k.min(lane, count - 1) * stride for lane in range(lanes)]
        return k.select(mask, address.gather(offsets), 0)

    # The sum

    def _sum(self, place: Place, sums: Tile) -> None:
        k, launch, margins, used = self.k, self.launch, None, self.k.var(0)
        keys = {cell: (self._key(cell, A), self._key(cell, B)) for cell in sums}
        lines = tuple(
            {line: self._address(place, line, stream) for line in map(self._line, own)}
            for stream, own in enumerate(zip(*keys.values(), strict=True))
        )
        if launch.margins is not None:
            margins = {key: launch.margins + self._offset(place, key, MARGINS) for key in lines[A]}

        def operand(cursor: _Cursor, stream: int, key: Cell) -> Value:
            if stream == A or self.panel is None:
                return self._operand(place, cursor, key, stream)
            return self.panel.at(used + key[-1] * self.lanes).load(self.lanes)

        for cursor in self._terms(launch.summed, _Cursor(place.starts, lines, margins), place):
            a, b = (partial(operand, cursor, stream) for stream in (A, B))
            add_products(k, sums, a, b, keys.__getitem__)
            if self.panel is not None:
                used += self.edges[-1].slots * self.lanes
            if launch.errand is not None:
                (launch.errand.start + self.fetched).prefetch()
                self.fetched += launch.errand.pace

    def _operand(self, place: Place, cursor: _Cursor, key: Cell, stream: int) -> Value:
        address = self._along(place, cursor.lines[stream][self._line(key)], key, stream)
        ahead = self.launch.code.prefetch if stream == B else 0
        if ahead and key[-1] * self.lanes * self.launch.code.elements[B].bytes % CACHE_LINE == 0:
            (address + ahead).prefetch()
        return self._load(address, stream, cursor.lanes)

    def _terms(
        self, walks: Sequence[Walk], cursor: _Cursor, place: Place | None = None
    ) -> Iterator[_Cursor]:
        """The loops of the sum, with the cursor in each copy of their body."""
        if place and cursor.margins and all(_is(self._stride(w.axis, MARGINS), 0) for w in walks):
            cursor = self._padded(place, cursor, cursor.margins)
        if not walks:
            yield cursor
            return
        axis = walks[0].axis
        for offset, count in self._turns(walks[0], self.launch.extents[axis] - cursor.starts[axis]):
            starts = [s + offset if a == axis else s for a, s in enumerate(cursor.starts)]
            a, b, margin = (offset * self._stride(axis, stream) for stream in (A, B, MARGINS))
            lines = tuple(
                {key: line + move for key, line in own.items()}
                for own, move in zip(cursor.lines, (a, b), strict=True)
            )
            margins = cursor.margins and {key: m + margin for key, m in cursor.margins.items()}
            yield from self._terms(walks[1:], _Cursor(starts, lines, margins, count), place)

    def _turns(self, walk: Walk, left: Value) -> Iterator[tuple[Any, Value | None]]:
        """Each turn's offset; and how many lanes count, in a last vector that is not whole."""
        k, unroll = self.k, int(walk.unroll)
        if walk.is_whole:
            yield from ((turn, None) for turn in range(unroll))
            return
        stop, done = k.min(left, walk.turns * walk.step), k.constant(0)
        whole = stop & -walk.lanes
        if unroll > 1:
            done = whole - whole % (unroll * walk.step)
            for offset in k.range(0, done, unroll * walk.step):
                yield from ((offset + turn * walk.step, None) for turn in range(unroll))
        for offset in k.range(done, whole, walk.step):
            yield offset, None
        if walk.lanes > 1:
            with k.when(whole < stop):
                yield whole, stop - whole

    def _padded(self, place: Place, cursor: _Cursor, margins: dict[Cell, Value]) -> _Cursor:
        """Lines of `a` that lie in the padding point at zeros instead."""
        assert self.zeros is not None
        lines = {}
        for key, line in cursor.lines[A].items():
            chosen = self.k.select((margins[key] & OUTSIDE) == 0, line.address, self.zeros.address)
            lines[key] = Pointer(chosen, line.element)
        if self.vector:  # only now, so that one choice serves all the channels
            column = place.offsets[self.vector.axis][0][A]
            lines = {key: line + column for key, line in lines.items()}
        return cursor._replace(lines=(lines, cursor.lines[B]), margins=None)

    # The result

    def _finish(self, place: Place, sums: Tile) -> None:
        """Tails overlap, so every load comes before any store."""
        k, launch = self.k, self.launch
        if any(walk.is_reduction for walk in launch.serial):
            with k.when(~place.is_first):
                for total, earlier in zip(sums.values(), self._values(place, OUT), strict=True):
                    total += earlier
        if launch.code.epilogue is not None:
            with k.when(place.is_last):
                self._apply(place, sums, launch.code.epilogue)

        vector = self.vector
        if vector is None or (vector.divides and self._is_dense(vector)):
            self._store(place, sums)
            return
        # A last vector may reach back into another tile, whose sums may be further along.
        foreign = k.max(place.starts[vector.axis] + vector.lanes - launch.extents[vector.axis], 0)
        if not self._is_dense(vector):
            self._store_lanes(place, sums, foreign, vector)
            return
        with k.when((foreign == 0) | (place.is_first & place.is_last), likely=True):
            self._store(place, sums)
        with k.otherwise():
            self._store_lanes(place, sums, foreign, vector)

    def _is_dense(self, vector: Edge) -> bool:
        return _is(self._stride(vector.axis, OUT), self.type.bytes)

    def _values(self, place: Place, stream: int) -> list[Value]:
        """For each cell."""
        keys = [self._key(cell, stream) for cell in self.cells]
        found = {
            key: self._load(self._address(place, key, stream), stream) for key in sorted({*keys})
        }
        return [found[key] for key in keys]

    def _apply(self, place: Place, sums: Tile, formula: Formula) -> None:
        k, totals = self.k, list[Any](sums.values())
        operands = [
            self._values(place, stream) for stream in range(OUT + 1, len(self.launch.buffers))
        ]
        if is_short(formula):
            for total, *others in zip(totals, *operands, strict=True):
                total.set(emit(k, formula, [total.get(), *others])[0])
            return
        # A long one needs the registers, and runs on whole vectors however narrow the tile's are.
        lanes = k.target.lanes(self.type)
        spilled = [spill(k, values, self.lanes, lanes) for values in [totals, *operands]]
        for index in k.range(0, len(sums) * self.lanes, lanes):
            (result,) = emit(k, formula, [each.at(index).load(lanes) for each in spilled])
            spilled[0].at(index).store(result)
        for number, total in enumerate(totals):
            total.set(spilled[0].at(number * self.lanes).load(self.lanes))

    def _store(self, place: Place, sums: Tile) -> None:
        for cell, total in sums.items():
            self._address(place, cell, OUT).store(total)

    def _store_lanes(self, place: Place, sums: Tile, first: Value, vector: Edge) -> None:
        k, out, stride = self.k, self.launch.buffers[OUT], self._stride(vector.axis, OUT)
        spilled, offsets = spill(k, [*sums.values()], self.lanes), k.local(len(sums), I64)
        for number, cell in enumerate(sums):
            offsets[number] = self._offset(place, cell, OUT)
        for index in k.range(0, len(sums)):
            start = out + offsets[index]
            for lane in k.range(first, self.lanes):
                (start + lane * stride).store(spilled[index * self.lanes + lane])


def _is(stride: Any, number: int) -> bool:
    """Whether a stride is known, at trace time, to be `number`."""
    return isinstance(stride, Fixed) and stride == number
