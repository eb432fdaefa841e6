"""Moving bytes: short and long copies, filling, streaming past the cache, and transposing.

No copy reads or writes a byte outside its range: a ragged end is a second, overlapping move.
"""

from __future__ import annotations

from stook.core.operation import CACHE_LINE, View
from stook.ir import (
    U8,
    Address,
    Builder,
    Operand,
    Pointer,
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

# Streaming stores spare the read of each line that an ordinary store begins with, but send the
# line to memory. So they pay only for what would not have stayed in the last-level cache,
STREAMED_BYTES = 16 << 20
KEPT_SHARE = 3 / 4  # of that cache
# and only in long runs, because each leaves a partial line at both ends.
STREAMED_RUN_BYTES = 1024
# From here on a string move is fastest: it writes whole lines without reading them first.
BLOCK_MOVE_BYTES = 2048
_RUN = 64  # lines of the target in use at once; more would evict each other


def kept_bytes(target: Target) -> int:
    """How much of what a call reads and writes stays in the last-level cache."""
    return int(KEPT_SHARE * target.l3_bytes)


def move(target: Pointer, source: Pointer, size: int) -> None:
    """Copy a power of two of bytes, known at trace time."""
    target.of(U8).store(source.of(Type.raw(size)).load())


def copy_both_ends(target: Pointer, source: Pointer, size: Operand, width: int) -> None:
    """Copy `width` to 2 * `width` bytes, without a branch."""
    move(target, source, width)
    move(target + (size - width), source + (size - width), width)


def copy_under_a_line(k: Builder, target: Pointer, source: Pointer, size: Value) -> None:
    if k.target.isa == "avx512":
        mask = k.iota(CACHE_LINE, U8) < size.to(U8)
        target.of(U8).store(source.of(U8).load(CACHE_LINE, mask), mask)
        return

    def ladder(width: int) -> None:
        with k.when(size >= width):
            copy_both_ends(target, source, size, width)
        if width > 1:
            with k.otherwise():
                ladder(width // 2)

    ladder(CACHE_LINE // 2)


def copy_lines(
    k: Builder,
    target: Pointer,
    source: Pointer,
    size: Value,
    *,
    streams: bool = False,
    upcoming: Pointer | None = None,
) -> None:
    """Copy a line or more with aligned stores, prefetching as much from `upcoming`."""
    head = -target.to_integer() & (CACHE_LINE - 1)
    whole = head + ((size - head) & -CACHE_LINE)
    if streams:
        copy_under_a_line(k, target, source, head)
    else:
        move(target, source, CACHE_LINE)
    for offset in k.range(head, whole, CACHE_LINE):
        if upcoming is not None:
            (upcoming + offset).prefetch()
        if streams:
            _stream_line(k, target + offset, source + offset)
        else:
            move(target + offset, source + offset, CACHE_LINE)
    if streams:
        copy_under_a_line(k, target + whole, source + whole, size - whole)
    else:
        move(target + (size - CACHE_LINE), source + (size - CACHE_LINE), CACHE_LINE)


def copy_in_cache(k: Builder, target: Pointer, source: Pointer, size: Value) -> None:
    """Copy a line or more that needs no prefetching."""
    with k.when(size < BLOCK_MOVE_BYTES):
        copy_lines(k, target, source, size)
    with k.otherwise():
        target.copy_from(source, size)


def copy_bytes(
    k: Builder, target: Pointer, source: Pointer, size: Value, *, streams: bool = False
) -> None:
    with k.when(size < CACHE_LINE):
        copy_under_a_line(k, target, source, size)
    with k.otherwise():
        if streams:
            copy_lines(k, target, source, size, streams=True)
        else:
            copy_in_cache(k, target, source, size)


def _stream_line(k: Builder, target: Pointer, source: Pointer) -> None:
    part = Type.raw(k.target.vector_bytes)
    for offset in range(0, CACHE_LINE, part.bytes):
        (target + offset).of(U8).stream((source + offset).of(part).load())


def repeat_item(k: Builder, target: Pointer, size: Value, item: Pointer, itemsize: Value) -> None:
    """Fill `size` bytes with copies of one item, doubling what is filled at each turn."""
    copy_bytes(k, target, item, itemsize)
    done = k.var(itemsize)
    with k.loop():
        k.break_if(done >= size)
        more = k.min(done, size - done)
        copy_bytes(k, target + done, target, more)
        done += more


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
