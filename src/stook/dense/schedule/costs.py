"""What a register tile costs on a target: the model that picks one."""

from __future__ import annotations

import functools
from typing import NamedTuple

from stook.dense.loops import A, B, Contraction, size_of
from stook.ir import Target
from stook.primitives.loops import ceil_div

# Cores since Haswell, Zen 2 and Neoverse start two FMAs and two loads a cycle, and an FMA's
# result is ready four cycles later.
PORTS, LATENCY = 2, 4
# Even loads that have a port to themselves sometimes miss the first cache; vectors more often.
_VECTOR_LOAD_CYCLES, _SCALAR_LOAD_CYCLES = 0.125, 0.04
LOOP_ADDRESSES = 4  # the innermost loop's two offsets, a stride and its bound
_MAX_ROWS = 8  # rows a power of two apart share one set of the first cache, which has eight ways
_MANY_VECTORS = 32  # across more, a tail wastes so little that all widths get one tile
_WORK_PER_FMA = 10  # the bytes that could be copied meanwhile


class Registers(NamedTuple):
    vector: int
    address: int


class TileShape(NamedTuple):
    """A tile of `rows` by `vectors`, each of `lanes`."""

    rows: int
    vectors: int
    lanes: int


def available(target: Target) -> Registers:
    return Registers(target.vector_registers, 15 if target.is_x86 else 29)


def work_of(products: int, lanes: int) -> int:
    """A step's `work`, for so many scalar multiply-adds."""
    return products * _WORK_PER_FMA // lanes


def total_work(contraction: Contraction, lanes: int) -> int:
    """The products, or where each number is used only once or twice, reading it."""
    read = sum(
        contraction.element(stream).bytes * contraction.size(stream)
        for stream in (A, B)
        if len(contraction.reductions) == 1  # a convolution's taps read the same pixels
    )
    return max(work_of(size_of(contraction.axes), lanes), read)


def vector_registers(accumulators: int, loads: tuple[int, int], target: Target) -> int:
    """The sums, the operand that waits, the one that passes, and without FMA the product."""
    if target.isa == "neon":  # an FMA takes its scalar from a register, so all are loaded early
        return accumulators + sum(loads)
    is_memory_operand = target.is_x86 and max(loads) >= accumulators
    return accumulators + min(loads) + (not is_memory_operand) + (target.isa == "baseline")


def fits_registers(m: int, n: int, target: Target) -> bool:
    """Whether m values by n, and their sums, do."""
    return vector_registers(m * n, (m, n), target) <= available(target).vector


def ranked_tiles(
    rows: int | None, columns: int, lanes: int, form: str, target: Target
) -> list[TileShape]:
    """The tiles that fit the registers, fastest first. `rows` is None for many.

    `form` is "outer" (scalars of a by vectors of b), "depthwise" (a vector of a for each sum), or
    "inner" (vectors run along the sum, and a column takes the place of a vector).
    """
    needed = columns if form == "inner" else ceil_div(columns, lanes)
    if needed > _MANY_VECTORS:
        return _ranked(rows and int(rows), 2 * _MANY_VECTORS, False, int(lanes), form, target)
    return _ranked(rows and int(rows), int(needed), columns % lanes > 0, int(lanes), form, target)


@functools.lru_cache(1024)
def _ranked(
    rows: int | None, needed: int, has_tail: bool, lanes: int, form: str, target: Target
) -> list[TileShape]:
    limit, costs = available(target), {}
    for m in range(1, min(rows or _MAX_ROWS, _MAX_ROWS) + 1):
        for n in range(1, min(needed, limit.vector) + 1):
            loads = (m * n if form == "depthwise" else m, n)
            lines = m + (n if form == "inner" or has_tail or needed % n else 1)
            spare = limit.address - LOOP_ADDRESSES - lines * (2 if form == "depthwise" else 1)
            if spare < 0 or vector_registers(m * n, loads, target) > limit.vector:
                continue
            cycles = max(m * n / PORTS, sum(loads) / PORTS, LATENCY) + n * _VECTOR_LOAD_CYCLES
            cycles += loads[A] * (_SCALAR_LOAD_CYCLES if form == "outer" else _VECTOR_LOAD_CYCLES)
            cycles += m * (form == "depthwise")  # each tap's lines are fetched from the stack
            cycles += (lines - m) * _SCALAR_LOAD_CYCLES
            row_tiles = ceil_div(rows, m) if rows else 1 / m
            costs[TileShape(m, n, lanes)] = cycles * row_tiles * ceil_div(needed, n)
    return sorted(costs, key=costs.__getitem__)
