"""What a register tile costs on a target: the model that picks one, and the plan's account."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from stook.dense.contraction import OUT, A, B, Contraction, size_of
from stook.dense.nest import Level, Nest, Side
from stook.ir import Target
from stook.primitives.loops import ceil_div

# Cores since Haswell, Zen 2 and Neoverse start two FMAs and two loads a cycle, and an FMA's
# result is ready four cycles later.
_PORTS, _LATENCY = 2, 4
# Even loads that have a port to themselves sometimes miss the first cache; vectors more often.
_VECTOR_LOAD_CYCLES, _SCALAR_LOAD_CYCLES = 0.125, 0.04
_LOOP_ADDRESSES = 4  # the innermost loop's two offsets, a stride and its bound
_MAX_ROWS = 8  # rows a power of two apart share one set of the first cache, which has eight ways
_WORK_PER_FMA = 10  # the bytes that could be copied meanwhile


class Registers(NamedTuple):
    vector: int
    address: int


class Shape(NamedTuple):
    """A tile of `rows` by `vectors`, each of `lanes`."""

    rows: int
    vectors: int
    lanes: int


def available(target: Target) -> Registers:
    return Registers(32 if target.isa in ("avx512", "neon") else 16, 15 if target.is_x86 else 29)


def work_of(products: int, lanes: int) -> int:
    """A step's `work`, for so many scalar multiply-adds."""
    return products * _WORK_PER_FMA // lanes


def total_work(contraction: Contraction, lanes: int) -> int:
    """The products, or where each number is used only once or twice, reading it."""
    axes = contraction.axes
    read = sum(
        contraction.element(stream).bytes * size_of(axis for axis in axes if axis.moves(stream))
        for stream in (A, B)
        if len(contraction.reductions) == 1  # a convolution's taps read the same pixels
    )
    return max(work_of(size_of(axes), lanes), read)


def _vector_registers(accumulators: int, loads: tuple[int, int], target: Target) -> int:
    """The sums, the operand that waits, the one that passes, and without FMA the product."""
    if target.isa == "neon":  # an FMA takes its scalar from a register, so all are loaded early
        return accumulators + sum(loads)
    is_memory_operand = target.is_x86 and max(loads) >= accumulators
    return accumulators + min(loads) + (not is_memory_operand) + (target.isa == "baseline")


def fits_registers(m: int, n: int, target: Target) -> bool:
    """Whether m values by n, and their sums, do."""
    return _vector_registers(m * n, (m, n), target) <= available(target).vector


@functools.lru_cache(1024)
def ranked_tiles(
    rows: int | None, columns: int, lanes: int, form: str, target: Target
) -> list[Shape]:
    """The tiles that fit the registers, fastest first. `rows` is None for many.

    `form` is "outer" (scalars of a by vectors of b), "depthwise" (a vector of a for each sum), or
    "inner" (vectors run along the sum, and a column takes the place of a vector).
    """
    limit, costs = available(target), {}
    needed = columns if form == "inner" else ceil_div(columns, lanes)
    for m in range(1, min(rows or _MAX_ROWS, _MAX_ROWS) + 1):
        for n in range(1, min(needed, limit.vector) + 1):
            loads = (m * n if form == "depthwise" else m, n)
            lines = m + (n if form == "inner" or columns % (n * lanes) else 1)
            spare = limit.address - _LOOP_ADDRESSES - lines * (2 if form == "depthwise" else 1)
            if spare < 0 or _vector_registers(m * n, loads, target) > limit.vector:
                continue
            cycles = max(m * n / _PORTS, sum(loads) / _PORTS, _LATENCY) + n * _VECTOR_LOAD_CYCLES
            cycles += loads[A] * (_SCALAR_LOAD_CYCLES if form == "outer" else _VECTOR_LOAD_CYCLES)
            cycles += m * (form == "depthwise")  # each tap's lines are fetched from the stack
            cycles += (lines - m) * _SCALAR_LOAD_CYCLES
            row_tiles = ceil_div(rows, m) if rows else 1 / m
            costs[Shape(m, n, lanes)] = cycles * row_tiles * ceil_div(needed, n)
    return sorted(costs, key=costs.__getitem__)


class Report(NamedTuple):
    """A nest's loops and costs, for `stook.plan`."""

    contraction: Contraction
    nest: Nest
    target: Target
    is_staged: bool

    @property
    def loads_per_fma(self) -> float:
        """In the innermost loop. A vector that is not contiguous takes a load for each lane."""
        loads = [
            self._values(s) * (self.nest.lanes if self._is_strided(s) else self._parts(s))
            for s in (A, B)
        ]
        return sum(loads) / (self.nest.accumulators * self._parts(OUT))

    @property
    def registers(self) -> int:
        """The vector registers that the innermost loop needs."""
        held = tuple(self._values(stream) * self._parts(stream) for stream in (A, B))
        sums = self.nest.accumulators * self._parts(OUT)
        return _vector_registers(sums, (held[A], held[B]), self.target)

    @property
    def address_registers(self) -> int:
        return _LOOP_ADDRESSES + sum(map(self._addresses, (A, B)))

    def _sides(self, stream: int) -> list[Side]:
        return [side for side in self.nest.tile if self.contraction.axes[side.axis].moves(stream)]

    def _values(self, stream: int) -> int:
        return math.prod(side.slots for side in self._sides(stream))

    def _vector_stride(self, stream: int) -> int:
        vector, contraction = self.nest.vector, self.contraction
        if vector is None:
            return 0
        is_own_side = vector.axis == contraction.column_axis - 1 + stream
        if stream != OUT and contraction.packed[stream] and is_own_side:
            return contraction.element(stream).bytes
        return contraction.axes[vector.axis].strides[stream]

    def _is_strided(self, stream: int) -> bool:
        return self._vector_stride(stream) not in (0, self.contraction.element(stream).bytes)

    def _parts(self, stream: int) -> int:
        """The registers that one of the stream's values fills."""
        if stream != OUT and self._vector_stride(stream) == 0:
            return 1
        return ceil_div(self.nest.lanes, self.target.lanes(self.contraction.type))

    def _addresses(self, stream: int) -> int:
        if self.contraction.packed[stream] or (stream == B and self.is_staged):
            return 1
        count = math.prod(side.slots for side in self._sides(stream) if side.lanes == 1)
        for side in self._sides(stream):
            if side.lanes > 1 and self._is_strided(stream):
                count *= side.width
            elif side.lanes > 1 and self.contraction.axes[side.axis].extent % side.width:
                count += side.slots - 1
        return count

    def lines(self) -> list[str]:
        limit = available(self.target)
        loops = [f"{'  ' * depth}{line}" for depth, line in enumerate(self._loops())]
        return [
            *loops,
            f"{self.loads_per_fma:.2f} loads per FMA; {self.registers} of {limit.vector} vector "
            f"registers; {self.address_registers} of {limit.address} address registers",
            *(f"warning: {warning}" for warning in self._warnings(limit)),
        ]

    def _loops(self) -> Iterator[str]:
        nest = self.nest
        yield from (f"parallel {_heading(level)}" for level in nest.parallel)
        yield from (f"for {_heading(level)}" for level in nest.serial)
        for level in nest.summed:
            vectors = f" vectors of {level.lanes}" * (level.lanes > 1)
            yield f"{'unrolled' if level.unroll > 1 else 'for'} {_heading(level)}{vectors}"
        for side in nest.tile:
            if side.lanes == 1:
                yield f"unrolled {side.name} in {side.slots}"
            else:
                yield f"vectorised {side.name} in {side.slots} x {side.lanes} lanes"
        a, b = ("packed " * is_packed for is_packed in self.contraction.packed)
        yield f"sum += {a}a * {'staged ' if self.is_staged else b}b"

    def _warnings(self, limit: Registers) -> Iterator[str]:
        nest, busy = self.nest, _PORTS * _LATENCY
        if self.registers > limit.vector:
            yield f"the tile spills: {self.registers - limit.vector} vectors live in memory"
        if (excess := self.address_registers - limit.address) > 0:
            yield f"addresses spill: {excess} are reloaded in each turn"
        for stream, what in ((A, "loads of a"), (B, "loads of b"), (OUT, "stores")):
            if nest.vector and self._is_strided(stream):
                yield (
                    f"strided vector {what}: the lanes of {nest.vector.name} are "
                    f"{abs(self._vector_stride(stream)):,} bytes apart, so each moves by itself"
                )
        if nest.vector is None:
            yield "no loop is vectorised"
        if not nest.summed and self.contraction.depth > 1:
            yield "no reduction stands just outside the tile, so every term goes through memory"
        elif nest.accumulators * self._parts(OUT) < busy:
            yield f"each FMA waits for the one before; {busy} accumulators would keep the core busy"


def _heading(level: Level) -> str:
    return f"{level.name} in {level.turns:,}"
