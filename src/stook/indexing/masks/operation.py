"""The operations on masks: tallying one, listing its positions, compacting and setting by it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stook.core import intake
from stook.core.dispatch import invoke
from stook.core.operation import (
    Array,
    DType,
    NDArray,
    Operation,
    Shaped,
    Site,
    Spelling,
    Tensor,
    View,
)
from stook.indexing.access import Access, Lookup, Walk
from stook.indexing.gather.plan import plan_copy, plan_gather
from stook.indexing.masks import cpu, gpu
from stook.indexing.masks.cpu import TALLY_EXTRA, Mask
from stook.ir import Step, Type, larger
from stook.primitives.groups import group_each
from stook.primitives.loops import Loop, ceil_div, merge, task_work
from stook.runtime.program import Program

FLAT_CHUNKS = 64  # a constant, so that the tally's shape does not depend on a symbolic size
_CHUNK_MULTIPLE = 64  # whole vectors
_MIN_CHUNK = 4096
INT64 = np.dtype(np.int64)


class Cut(NamedTuple):
    """How a mask is cut into chunks, and how many entries the result has room for."""

    by_rows: bool  # a chunk for each row of a (batch, length) mask, tallied in int32
    size: int = 0
    is_static: bool = False  # the size is the caller's, not the mask's, so vmap can map the mask
    problem_axes: int = 0


class Tally(Operation[Cut]):
    """The mask's tally: see `cpu.py`."""

    name = "tally"
    measures = True

    def result(self, cut: Cut, operands: Sequence[Shaped]) -> Shaped:
        shape = operands[0].shape
        chunks = shape[-2] if cut.by_rows else FLAT_CHUNKS
        dtype = np.dtype(np.int32) if cut.by_rows else INT64
        return Shaped((*shape[: cut.problem_axes], chunks + TALLY_EXTRA), dtype)

    def program(self, cut: Cut, site: Site) -> Program:
        (entries,), tally = site.operands, site.result
        steps, mask, groups = _read(cut, site, entries, tally, entry_work=1)
        work, problems = entries.nbytes, math.prod(tally.shape[:-1])
        kernels, target = gpu if site.target.is_gpu else cpu, site.target
        return [
            *steps,
            group_each(kernels.count_chunks, mask, count=groups, target=target, work=work),
            group_each(kernels.sum_counts, mask, count=problems, target=target, work=tally.size),
        ]

    def failure(self, name: str, cut: Cut, operands: Sequence[NDArray]) -> Exception:
        return ValueError(f"{name}: the mask keeps more entries than int32 offsets can count")

    def device_failure(
        self, name: str, cut: Cut, operands: Sequence[View], evidence: Sequence[int]
    ) -> Exception:
        return self.failure(name, cut, ())

    def batch(
        self, cut: Cut, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        if not cut.is_static:
            return super().batch(cut, operands, batched, size)
        return _for_each_problem(UNPAD_TALLY, cut, operands)


class Positions(Operation[Cut]):
    """The flat positions that a mask keeps, then `ABSENT`. Operands: the mask and its tally."""

    name = "positions"

    def result(self, cut: Cut, operands: Sequence[Shaped]) -> Shaped:
        return Shaped((*operands[0].shape[: cut.problem_axes], cut.size), INT64)

    def program(self, cut: Cut, site: Site) -> Program:
        entries, tally = site.operands
        return _list_positions(cut, site, entries, tally, site.result)

    def failure(self, name: str, cut: Cut, operands: Sequence[NDArray]) -> Exception:
        kept = int(operands[1][..., -TALLY_EXTRA].max())
        return self.device_failure(name, cut, (), [kept])

    def device_failure(
        self, name: str, cut: Cut, operands: Sequence[View], evidence: Sequence[int]
    ) -> Exception:
        if evidence[0] > cut.size:
            return ValueError(
                f"{name}: the mask keeps {evidence[0]} entries, but size is {cut.size}"
            )
        return super().failure(name, cut, ())

    def batch(
        self, cut: Cut, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        return _for_each_problem(UNPAD_POSITIONS, cut, operands)  # a tally is batched like its mask


class Compact(Operation[Cut]):
    """x[mask], for a mask over the first axes. Operands: x, the mask and its tally."""

    name = "compact"

    def result(self, cut: Cut, operands: Sequence[Shaped]) -> Shaped:
        x, mask, _ = operands
        return Shaped((cut.size, *x.shape[len(mask.shape) :]), x.dtype)

    def program(self, cut: Cut, site: Site) -> Program:
        (x, entries, tally), result = site.operands, site.result
        rank, itemsize = len(entries.shape), x.dtype.itemsize
        if result.size * itemsize == 0:
            return []
        loops = [Loop(size, (stride,)) for size, stride in zip(x.shape, x.strides, strict=True)]
        masked, cell = merge(loops[:rank]), itemsize * math.prod(x.shape[rank:])
        together = all(loop.strides == (itemsize,) for loop in merge(loops[rank:]))
        if cell in (1, 2, 4, 8) and together and len(masked) == 1 and not site.target.is_gpu:
            steps, mask, groups = _read(cut, site, entries, tally, entry_work=cell)
            stride = None if masked[0].strides == (cell,) else masked[0].strides[0]
            arguments = (mask, result.buffer, cut.size, x.buffer, stride, Type.raw(cell))
            work = entries.size * (cell + 1)
            return [*steps, Step.of(cpu.compress_elements, *arguments, groups=groups, work=work)]
        positions = site.scratch.array((cut.size,), INT64)
        access = first_axes(x.shape, rank, cut.size, "raise")
        listing = _list_positions(cut, site, entries, tally, positions)
        return [*listing, *plan_gather(access, x, [positions], result, site.target)]


class SetWhere(Operation[tuple[()]]):
    """x[mask] = value, in place. Operands: x, a 0-d value and the mask; dense, on the CPU."""

    name = "set_where"
    data_operands = 2
    in_place_operands = 1

    def result(self, parameters: tuple[()], operands: Sequence[Shaped]) -> Shaped:
        return operands[0]

    def program(self, parameters: tuple[()], site: Site) -> Program:
        (_, value, mask), x = site.operands, site.result
        work, entry_work = x.nbytes + mask.size, x.dtype.itemsize + 1
        share = ceil_div(task_work(work), entry_work * _CHUNK_MULTIPLE) * _CHUNK_MULTIPLE
        arguments = (x.buffer, Type.raw(x.dtype.itemsize), value.buffer, mask.buffer, x.size, share)
        return [Step.of(cpu.set_where, *arguments, groups=ceil_div(x.size, share), work=work)]


TALLY, POSITIONS, COMPACT = Tally(), Positions(), Compact()
_TALLY, _POSITIONS = Spelling("at", TALLY), Spelling("at", POSITIONS)
UNPAD_TALLY, UNPAD_POSITIONS = Spelling("unpad", TALLY), Spelling("unpad", POSITIONS)
_FLAT = (Cut(by_rows=False),)


def first_axes(x: tuple[int, ...], rank: int, count: int, mode: str) -> Access:
    """`count` flat indices into the first `rank` axes."""
    walks = (*[Walk()] * rank, *map(Walk, range(1, 1 + len(x) - rank)))
    return Access(x, (count, *x[rank:]), walks, (Lookup(0, tuple(range(rank)), (0,)),), mode)


def tally_of(mask: Array) -> tuple[Array, int]:
    """The tally of a mask taken flat, and how many entries it keeps."""
    tally = invoke(_TALLY, _FLAT, (mask,))
    return tally, intake.read_count(tally, FLAT_CHUNKS)


def positions_of(mask: Array) -> Array:
    """`np.flatnonzero(mask)`."""
    tally, count = tally_of(mask)
    return invoke(_POSITIONS, (Cut(by_rows=False, size=count),), (mask, tally))


def is_mask_dtype(dtype: DType) -> bool:
    return (dtype.kind in "biuf" and dtype.itemsize <= 8) or dtype.name == "bfloat16"


def _for_each_problem(spelling: Spelling, cut: Cut, operands: Sequence[Tensor]) -> Tensor:
    more = cut._replace(problem_axes=cut.problem_axes + 1)
    return invoke(spelling, (more,), tuple(operands))


def _list_positions(cut: Cut, site: Site, entries: View, tally: View, out: View) -> list[Step]:
    steps, mask, groups = _read(cut, site, entries, tally, entry_work=4)
    arguments, problems = (mask, out.buffer, cut.size), math.prod(tally.shape[:-1])
    target, work = site.target, 4 * entries.size
    compress = gpu.compress_positions if target.is_gpu else cpu.compress_positions
    steps.append(group_each(compress, *arguments, count=groups, target=target, work=work))
    if cut.by_rows:
        steps.append(group_each(cpu.mark_absent, *arguments, count=problems, target=target))
    return steps


def _read(
    cut: Cut, site: Site, entries: View, tally: View, entry_work: int
) -> tuple[list[Step], Mask, int]:
    """Steps that make the mask and tally contiguous, the kernels' record, and their tasks."""
    steps, dense = [], []
    for view in (entries, tally):
        dense.append(view if view.is_dense else site.scratch.array(view.shape, view.dtype))
        steps += [] if view.is_dense else plan_copy(view, dense[-1], site.target)
    dtype, size = entries.dtype, math.prod(entries.shape[cut.problem_axes :])
    if cut.by_rows:
        chunks, length = entries.shape[-2:]
    else:
        length = ceil_div(size, FLAT_CHUNKS * _CHUNK_MULTIPLE) * _CHUNK_MULTIPLE
        chunks, length = FLAT_CHUNKS, larger(length, _MIN_CHUNK)
    all_chunks = chunks * math.prod(entries.shape[: cut.problem_axes])
    per_task = ceil_div(task_work(entries.size * entry_work), larger(1, length * entry_work))
    per_task = 1 if site.target.is_gpu else per_task
    mask = Mask(
        entries=dense[0].buffer,
        type=Type.raw(dtype.itemsize),
        significant=_significant_bits(dtype),
        size=size,
        chunks=chunks,
        length=length,
        all_chunks=all_chunks,
        chunks_per_task=per_task,
        tallies=dense[1].buffer,
        tally_type=Type("int", 8 * tally.dtype.itemsize),
    )
    return steps, mask, ceil_div(all_chunks, per_task)


def _significant_bits(dtype: DType) -> int:
    if dtype.kind in "biu":
        return -1
    sign = 8 * dtype.itemsize - 1 if dtype.isnative else 7
    return ~(1 << sign) if sign < 63 else (1 << 63) - 1
