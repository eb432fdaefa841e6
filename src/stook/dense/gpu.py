"""The same contractions on OpenCL and CUDA."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stook.dense.activations import activate
from stook.dense.contraction import BIAS, OUT, STREAMS, A, Axis, B, Contraction, size_of
from stook.dense.tile import accumulate
from stook.ir import I64, Address, Builder, Pointer, Size, Step, Target, Type, Value, Variable
from stook.primitives.groups import Space, item_each, own_position
from stook.primitives.loops import Loop, ceil_div

ITEMS = 8  # along each side of a group
# A work-item's tile is square. The larger one halves the loads, if the result can fill it.
SMALL_TILE, LARGE_TILE = 4, 8
LARGE_FROM = 64  # rows and columns
DEPTH_BYTES = 128  # of each row of a tile, in local memory at once
NARROW = 4  # a result with fewer rows or columns has too little to share


@dataclass(frozen=True, slots=True)
class _Code:
    type: Type
    activation: str | None
    tile: int = 1
    is_contiguous: tuple[bool, ...] = ()  # whether a, and b, are along the sum


class _Sides(NamedTuple):
    batches: Space
    rows: Space
    columns: Space
    terms: tuple[Space, ...]  # in a, and in b: apart, more of their loops merge
    row_tiles: Size
    column_tiles: Size


class Tiles(NamedTuple):
    """For `stook.plan`."""

    tile: int
    depth: int

    @property
    def loads_per_fma(self) -> float:
        return 2 / self.tile

    @property
    def registers(self) -> int:
        return self.tile * self.tile + self.tile + 1

    def lines(self) -> list[str]:
        side, tile = ITEMS * self.tile, self.tile
        costs = f"{self.loads_per_fma:.2f} loads per FMA; {self.registers} registers for numbers"
        if tile == 1:
            return ["each work-item: one sum", costs]
        return [
            f"each group: {side} x {side} results, {self.depth} terms at a time in local memory",
            f"  each work-item: {tile} x {tile} sums in registers",
            costs,
        ]


def plan(contraction: Contraction, target: Target) -> Step:
    rows, columns, work = contraction.rows, contraction.columns, size_of(contraction.axes)
    shortest, type = min(rows.extent, columns.extent), contraction.type
    has_little_reuse = contraction.is_depthwise or shortest < NARROW or contraction.depth == 0
    if has_little_reuse or target.group_size < ITEMS * ITEMS:
        places = _space(contraction.axes[: contraction.column_axis + 1])
        sums = tuple(axis.parts[0] for axis in contraction.reductions)
        arguments = _Code(type, contraction.activation), contraction.buffers, places, sums
        step = item_each(contract_each, *arguments, count=places.size, target=target, work=work)
        return step._replace(details=Tiles(1, 1))
    tile = LARGE_TILE if shortest >= LARGE_FROM else SMALL_TILE
    terms = tuple(
        Space.of([Loop(axis.extent, (axis.strides[s],)) for axis in contraction.reductions], 1)
        for s in (A, B)
    )
    is_contiguous = tuple(
        abs(terms[s].loops[-1].strides[0]) < abs(side.strides[s])
        for s, side in ((A, rows), (B, columns))
    )
    counts = [ceil_div(side.extent, ITEMS * tile) for side in (rows, columns)]
    sides = _Sides(_space(contraction.batches), _space([rows]), _space([columns]), terms, *counts)
    step = Step.of(
        contract_tiles,
        _Code(type, contraction.activation, tile, is_contiguous),
        contraction.buffers,
        sides,
        groups=sides.batches.size * counts[0] * counts[1],
        work=work,
        group_size=ITEMS * ITEMS,
    )
    return step._replace(details=Tiles(tile, _depth(type)))


def _space(axes: Sequence[Axis]) -> Space:
    return Space.of([part for axis in axes for part in axis.parts], len(STREAMS))


def _depth(type: Type) -> int:
    return DEPTH_BYTES // max(type.bytes, 4)


def contract_each(
    k: Builder, code: _Code, buffers: Sequence[Address], places: Space, sums: Sequence[Loop]
) -> None:
    """A work-item for each result."""

    def add(total: Variable, loops: Sequence[Loop], a: Pointer, b: Pointer) -> None:
        if not loops:
            accumulate(k, total, a.of(code.type).load(), b.of(code.type).load())
            return
        for turn in k.range(0, loops[0].extent):
            add(total, loops[1:], a + turn * loops[0].strides[A], b + turn * loops[0].strides[B])

    for position in own_position(k, places.size):
        offsets, total = places.offsets(k, position), k.var(k.constant(0, code.type))
        add(total, sums, buffers[A] + offsets[A], buffers[B] + offsets[B])
        _finish(k, code, buffers, offsets, total.get())


def contract_tiles(k: Builder, code: _Code, buffers: Sequence[Address], sides: _Sides) -> None:
    """A group copies a slab of each operand to local memory, and its items multiply the slabs."""
    tile, side, depth = code.tile, ITEMS * code.tile, _depth(code.type)
    spaces, rest = (sides.rows, sides.columns), k.group // sides.column_tiles
    firsts = (rest % sides.row_tiles * side, k.group % sides.column_tiles * side)
    base = sides.batches.offsets(k, rest // sides.row_tiles)
    lines, slabs = [k.local(side, I64) for _ in spaces], []
    for stream, space in enumerate(spaces):
        slabs.append(k.local(depth * side, code.type))
        with k.when(k.item < side):
            line = k.min(firsts[stream] + k.item, space.size - 1)
            lines[stream][k.item] = base[stream] + space.offsets(k, line)[stream]

    sums = [[k.var(k.constant(0, code.type)) for _ in range(tile)] for _ in range(tile)]
    for start in k.range(0, sides.terms[A].size, depth):
        k.barrier()
        for s in (A, B):
            _fill(k, code, s, slabs[s], buffers[s], lines[s], sides.terms[s], start)
        k.barrier()
        own = _own(k, tile)
        for term in k.range(0, depth * side, side):
            a, b = ([slabs[s][term + own[s] + i] for i in range(tile)] for s in (A, B))
            for i, row in enumerate(sums):
                for j, total in enumerate(row):
                    accumulate(k, total, a[i], b[j])

    # Registers have no index, so the rows move up in turn. That keeps the code short.
    top, left = (first + offset for first, offset in zip(firsts, _own(k, tile), strict=True))
    for position in k.range(top, k.min(top + tile, sides.rows.size)):
        down = sides.rows.offsets(k, position)
        for j, total in enumerate(sums[0]):
            with k.when(left + j < sides.columns.size):
                across = sides.columns.offsets(k, left + j)
                offsets = [base[s] + down[s] + across[s] for s in STREAMS]
                _finish(k, code, buffers, offsets, total.get())
        for upper, lower in itertools.pairwise(sums):
            for total, following in zip(upper, lower, strict=True):
                total.set(following)


def _own(k: Builder, tile: int) -> tuple[Value, Value]:
    """The first row and column of this work-item's tile, within its group's."""
    return k.item // ITEMS * tile, k.item % ITEMS * tile


def _fill(
    k: Builder,
    code: _Code,
    stream: int,
    slab: Pointer,
    source: Pointer,
    lines: Pointer,
    terms: Space,
    start: Value,
) -> None:
    """Neighbouring work-items read neighbouring memory. Terms past the end are zero."""
    side, depth = ITEMS * code.tile, _depth(code.type)

    def locate(term: Value) -> tuple[Pointer, Value]:
        (offset,) = terms.offsets(k, k.min(start + term, terms.size - 1))
        return (source + offset).of(code.type), start + term < terms.size

    if code.is_contiguous[stream]:
        term = k.item % depth
        address, exists = locate(term)
        for line in k.range(k.item // depth, side, k.group_size // depth):
            slab[term * side + line] = k.select(exists, (address + lines[line]).load(), 0)
    else:
        line = k.item % side
        for term in k.range(k.item // side, depth, k.group_size // side):
            address, exists = locate(term)
            slab[term * side + line] = k.select(exists, (address + lines[line]).load(), 0)


def _finish(
    k: Builder, code: _Code, buffers: Sequence[Address], offsets: Sequence[Value], total: Value
) -> None:
    if buffers[BIAS] is not None:
        total = total + (buffers[BIAS] + offsets[BIAS]).of(code.type).load()
    (buffers[OUT] + offsets[OUT]).store(activate(k, code.activation, total))
