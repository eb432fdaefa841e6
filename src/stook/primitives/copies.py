"""Moving bytes: short and long copies, filling, and streaming past the cache.

No copy reads or writes a byte outside its range: a ragged end is a second, overlapping move.
"""

from __future__ import annotations

from stook.core.operation import CACHE_LINE
from stook.ir import (
    U8,
    Builder,
    Operand,
    Pointer,
    Target,
    Type,
    Value,
)

# Streaming stores spare the read of each line that an ordinary store begins with, but send the
# line to memory. So they pay only for what would not have stayed in the last-level cache,
STREAMED_BYTES = 16 << 20
KEPT_SHARE = 3 / 4  # of that cache
# and only in long runs, because each leaves a partial line at both ends.
STREAMED_RUN_BYTES = 1024
# From here on a string move is fastest: it writes whole lines without reading them first.
BLOCK_MOVE_BYTES = 2048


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
