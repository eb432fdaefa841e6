"""What row-wise kernels share: who takes which rows, and each row's draws in order.

A worker is a task on the CPU and a work-item on a device, so one kernel serves both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from stook.core.operation import CACHE_LINE, Site
from stook.ir import U8, Address, Builder, Operand, Pointer, Size, Step, Target, Type, Value
from stook.primitives.groups import item_each, own_position
from stook.primitives.loops import ceil_div, task_work
from stook.random.philox import BLOCK_BYTES, block_lanes
from stook.runtime.cpu.threads import get_num_threads

NANOSECOND = 64  # in the units of `Step.work`

_TASKS_A_THREAD = 16  # where each has a workspace: more share the work better, but start cold
_WORKSPACE_BYTES = 64 << 20  # for all workers together, unless that would leave threads idle
_BUFFERED_BLOCKS = 256  # enough to keep the vector units busy, and little of the first cache


class Share(NamedTuple):
    first: Value
    last: Value
    workspace: Pointer


class Crew(NamedTuple):
    """Workers that each take a run of rows. No result depends on how many there are."""

    rows: Size
    share: Size
    workers: Size
    work: Size
    workspaces: Address
    workspace_bytes: Size

    @staticmethod
    def of(site: Site, rows: int, row_work: int, workspace: int = 0, multiple: int = 1) -> Crew:
        """Each worker gets `workspace` bytes of its own, and on the CPU a `multiple` of rows."""
        is_gpu, work = site.target.is_gpu, rows * row_work
        workers = rows if is_gpu else ceil_div(work, task_work(work))
        if workspace:
            workspace = ceil_div(workspace, CACHE_LINE) * CACHE_LINE
            threads = 1 if is_gpu else get_num_threads()
            workers = min(workers, max(threads, _WORKSPACE_BYTES // workspace))
            workers = workers if is_gpu else min(workers, threads * _TASKS_A_THREAD)
        multiple = 1 if is_gpu else multiple
        share = ceil_div(rows, workers * multiple) * multiple
        workers = ceil_div(rows, share)
        room = (
            site.scratch.array((workers, workspace), np.dtype("u1")) if workspace else site.result
        )
        return Crew(rows, share, workers, work, room.buffer, workspace)

    def step(self, target: Target, kernel: Callable[..., None], *arguments: Any) -> Step:
        if target.is_gpu:
            return item_each(
                kernel, self, *arguments, count=self.workers, target=target, work=self.work
            )
        return Step.of(kernel, self, *arguments, groups=self.workers, work=self.work)

    def own_share(self, k: Builder) -> Iterator[Share]:
        for worker in own_position(k, self.workers):
            first, workspace = worker * self.share, self.workspaces + worker * self.workspace_bytes
            yield Share(first, k.min(first + self.share, self.rows), workspace)


class Piece(NamedTuple):
    """A row's draws from `start` up to `stop`."""

    start: Value
    stop: Value
    numbers: Pointer


class Draws:
    """`count` numbers for each row of a share, which must be read in order.

    `make(rows, blocks)` gives the lanes' blocks as numbers of `type`. The lanes take consecutive
    blocks, and run on from the end of one row into the next, so that they are all busy whether
    the rows are short or few.
    """

    def __init__(
        self,
        k: Builder,
        share: Share,
        count: Value,
        type: Type,
        make: Callable[[Value, Value], Value],
    ) -> None:
        self._k, self._last_row, self._count, self._make = k, share.last, count, make
        self._lanes, self._per_block = block_lanes(k.target), BLOCK_BYTES // type.bytes
        self._row_blocks = (count + (self._per_block - 1)) // self._per_block
        self._capacity = 1 if k.target.is_gpu else _BUFFERED_BLOCKS
        own_bytes = (self._capacity + self._lanes - 1) * BLOCK_BYTES
        self._buffer = k.local(k.group_size * own_bytes, U8).of(type) + k.item * own_bytes
        self._used, self._filled = k.var(0), k.var(0)

    def pieces(self, row: Value) -> Iterator[Piece]:
        k = self._k
        for block in k.range(0, self._row_blocks, self._capacity):
            blocks = k.min(self._capacity, self._row_blocks - block)
            with k.when(self._used == self._filled):
                self._refill(row, block, blocks)
            stop = k.min((block + blocks) * self._per_block, self._count)
            yield Piece(block * self._per_block, stop, self._buffer + self._used * BLOCK_BYTES)
            self._used += blocks

    def each(self, row: Value) -> Iterator[tuple[Value, Value]]:
        """(position, number)."""
        for start, stop, numbers in self.pieces(row):
            for position in self._k.range(start, stop):
                yield position, numbers[position - start]

    def _refill(self, row: Value, block: Value, wanted: Value) -> None:
        k, lanes, row_blocks = self._k, self._lanes, self._row_blocks
        self._used.set(0)
        if k.target.is_gpu:
            self._filled.set(1)
            self._buffer.store(self._make(row, block))
            return
        whole_rows = k.min(self._capacity // row_blocks, self._last_row - row)
        self._filled.set(k.max(whole_rows * row_blocks, wanted))
        ahead = k.iota(lanes) // row_blocks
        rows, blocks = k.var(row + ahead), k.var(block + k.iota(lanes) - ahead * row_blocks)
        for done in k.range(0, self._filled, lanes):
            (self._buffer + done * BLOCK_BYTES).store(self._make(rows.get(), blocks.get()))
            blocks += k.constant(lanes) % row_blocks
            wraps = blocks >= row_blocks
            rows += lanes // row_blocks + k.select(wraps, 1, 0)
            blocks -= k.select(wraps, row_blocks, 0)


def overlapping_strips(k: Builder, start: Operand, stop: Value) -> Iterator[tuple[Value, int]]:
    """As `k.strips`, for work that may be done twice: the last vector moves back to fit."""
    lanes = block_lanes(k.target)
    if lanes > 1:
        with k.when(stop - start >= lanes):
            for first in k.range(start, stop, lanes):
                yield k.min(first, stop - lanes), lanes
    with k.otherwise() if lanes > 1 else nullcontext():
        for position in k.range(start, stop):
            yield position, 1
