"""Transposing a square of vectors in registers, and whole arrays by such squares."""

from __future__ import annotations

from stook.core.operation import View
from stook.ir import (
    Address,
    Builder,
    Size,
    Step,
    Target,
    Type,
    Value,
    larger,
    smaller,
)
from stook.primitives.groups import Space
from stook.primitives.loops import Loop, ceil_div, merge, task_work

_RUN = 64  # lines of the target in use at once; more would evict each other


def square_side(target: Target, type: Type) -> int:
    """A vector's lanes, or fewer where so many rows would not fit in the registers."""
    return smaller(target.lanes(type), 16 if target.isa == "avx512" else 8)


def transposed(k: Builder, rows: list[Value]) -> list[Value]:
    """Swaps the off-diagonal blocks of each size in turn."""
    lanes, block = len(rows), 1
    while block < lanes:
        low = [lane + lanes - block if lane & block else lane for lane in range(lanes)]
        high = [lane + block for lane in low]
        rows = [
            k.blend(rows[row & ~block], rows[row | block], high if row & block else low)
            for row in range(lanes)
        ]
        block *= 2
    return rows


def plan_transpose(source: View, out: View, target: Target) -> Step | None:
    """None unless the two are contiguous along different loops, each at least a vector long."""
    size = out.dtype.itemsize
    is_copy = (source.shape, source.dtype) == (out.shape, out.dtype)
    if target.is_gpu or not is_copy or size not in (1, 2, 4, 8):
        return None
    type = Type("float", 8 * size) if size >= 4 else Type.raw(size)
    type = type.vector(square_side(target, type))
    loops = merge(Loop(out.shape[a], (source.strides[a], out.strides[a])) for a in out.order)
    read, written = (
        next((loop for loop in loops if loop.strides[side] == size), None) for side in range(2)
    )
    if not read or not written or read is written or out.size == 0:
        return None
    if smaller(read.extent, written.extent) < type.lanes:
        return None
    # Two more streams count the positions along `read` and along `written`.
    others = [loop for loop in loops if loop is not read and loop is not written]
    outer = [Loop(extent, (*strides, 0, 0)) for extent, strides in others]
    outer = outer or [Loop(1, (0,) * 4)]  # so that a batch of one needs no kernel of its own
    blocks = [
        Loop(ceil_div(read.extent, _RUN), (0, 0, _RUN, 0)),
        Loop(ceil_div(written.extent, _RUN), (0, 0, 0, _RUN)),
    ]
    points = out.size // (read.extent * written.extent) * blocks[0].extent * blocks[1].extent
    space, work = Space((*outer, *blocks), points, points < 1 << 32), 3 * out.nbytes
    chunk = larger(1, task_work(work) * points // work)
    arguments = (type, source.buffer, out.buffer, read, written, space, chunk)
    return Step.of(transpose_blocks, *arguments, groups=ceil_div(points, chunk), work=work)


def transpose_blocks(
    k: Builder,
    vector: Type,
    source: Address,
    out: Address,
    read: Loop,
    written: Loop,
    space: Space,
    chunk: Size,
) -> None:
    """`read` is the loop along which the source is contiguous. Last squares overlap."""
    lanes, size = vector.lanes, vector.scalar.bytes
    for point in k.range(k.group * chunk, k.min((k.group + 1) * chunk, space.size)):
        offset, place, first, start = space.offsets(k, point)
        for position in k.range(start, k.min(start + _RUN, written.extent), lanes):
            column = k.min(position, written.extent - lanes)
            for other in k.range(first, k.min(first + _RUN, read.extent), lanes):
                row = k.min(other, read.extent - lanes)
                corner = (source + (offset + row * size + column * written.strides[0])).of(vector)
                square = [(corner + lane * written.strides[0]).load() for lane in range(lanes)]
                corner = out + (place + row * read.strides[1] + column * size)
                for lane, value in enumerate(transposed(k, square)):
                    (corner + lane * read.strides[1]).store(value)
