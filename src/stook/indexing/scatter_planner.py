"""Chooses where a scatter accumulates: in its result, or in scratch tables."""

from __future__ import annotations

import numpy as np

from stook.core.operation import CACHE_LINE, DType, View
from stook.indexing import scatter_kernels as kernels
from stook.indexing.checking import checks
from stook.indexing.gather_planner import plan_copy
from stook.indexing.scatter_kernels import Counts, Job, Table
from stook.indexing.scatter_request import Request
from stook.indexing.scatter_tasks import plan_accumulation, private_tables, whole_job
from stook.indexing.table_kernels import Tables, clear_tables, finish_tables
from stook.ir import I32, I64, U8, Step
from stook.primitives.elements import Element, dtype_holding
from stook.primitives.loops import ceil_div, task_work

SPARSE_SHARE = 8  # updates this much fewer than the elements visit only their own
MIRRORED_GAPS = 8  # a table for a strided result reserves addresses for its gaps too


def plan_scatter(request: Request) -> list[Step]:
    access, x, result = request.access, request.x, request.result
    if result.size * result.dtype.itemsize == 0:
        return checks(access, result, request.indices, request.target)
    if x is None or request.reduce in ("exp", "arg"):
        return _through_tables(request)
    if request.is_idle:
        return [
            *checks(access, result, request.indices, request.target),
            *_start(request, x, check=False),
        ]
    if request.needs_table:
        if request.updates.size * SPARSE_SHARE < result.size and _can_mirror(result):
            check = request.check_first and not request.in_place  # else nothing is written early
            return [*_start(request, x, check), *_through_touched_cells(request)]
        return _through_tables(request)
    job = whole_job(request, result)
    if private_tables(request, job) > 1:
        return _through_tables(request)
    table = Table(request.elements[0], request.reduction, first=0, spacing=0, counts=None)
    return [*_start(request, x, request.check_first), *plan_accumulation(request, job, table)]


def _start(request: Request, x: View, check: bool) -> list[Step]:
    """Make the result equal to x."""
    checked = (
        checks(request.access, request.result, request.indices, request.target) if check else []
    )
    return checked if request.in_place else checked + plan_copy(x, request.result, request.target)


def _through_tables(request: Request) -> list[Step]:
    """The result is written only after every index has passed, so none is checked ahead."""
    scratch, result, reduction = request.scratch, request.result, request.reduction
    offsets = request.offsets if request.needs_counts else None
    first_table = scratch.array(result.shape, _table_item(request))
    counted = request.needs_counts and offsets is None
    job = None if request.is_idle else whole_job(request, first_table, counted)
    count = 1 if job is None else private_tables(request, job)
    spacing = scratch.size - first_table.buffer.offset + CACHE_LINE
    scratch.array((count - 1, spacing), np.dtype(np.uint8))  # the other tables follow the first
    width = job.width if job and counted else request.parts
    if offsets is not None:
        width *= result.size // result.shape[0]
    cells = result.size * request.parts // width
    counts = _new_counts(request, cells, width, count) if counted else None
    if job is None:
        accumulating = checks(request.access, result, request.indices, request.target)
    else:
        table = _table(request, job, first_table, spacing if count > 1 else 0, counts)
        accumulating = plan_accumulation(request, job, table, count)

    work = cells * width * reduction.type.bytes * (count + 1)
    share = ceil_div(cells, ceil_div(work, task_work(work)))
    shares = ceil_div(cells, share)
    tables = Tables(first_table.buffer, reduction, count, spacing, cells, share, counts, offsets)
    clear = Step.of(clear_tables, tables, width, shares, groups=count * shares, work=work // 2)
    steps = [clear, *accumulating]

    out = result if result.is_dense else scratch.array(result.shape, result.dtype)
    base = request.x if request.reduce != "arg" else None
    if base is not None and any(base.strides) and not base.is_dense:
        steps += plan_copy(base, out, request.target)
        base = out
    finish = (tables, request.ending(base, out, width), request.needs_counts and width > 1)
    steps.append(Step.of(finish_tables, *finish, groups=shares, work=work))
    return steps if out is result else steps + plan_copy(out, result, request.target)


def _through_touched_cells(request: Request) -> list[Step]:
    """The table mirrors the result's layout. Only the parts that get updates are ever touched."""
    result, item = request.result, _table_item(request)
    size = result.dtype.itemsize
    span = result.span[1] // size
    strides = tuple(stride // size * item.itemsize for stride in result.strides)
    view = View(request.scratch.array((span,), item).buffer, result.shape, strides, item)
    job = whole_job(request, view, counted=True)
    cells = ceil_div(span * request.parts, job.width)
    table = _table(request, job, view, 0, _new_counts(request, cells, job.width, 1))
    ending = request.ending(request.result, request.result, job.width)
    *choosing, accumulate = plan_accumulation(request, job, table, flags_every_cell=True)
    return [
        Step.of(kernels.reset_touched, job, table, groups=1, work=accumulate.work // 2),
        *choosing,
        accumulate,
        Step.of(kernels.finish_touched, job, table, ending, groups=1, work=accumulate.work // 2),
    ]


def _can_mirror(result: View) -> bool:
    size = result.dtype.itemsize
    regular = all(stride >= 0 and stride % size == 0 for stride in result.strides)
    return regular and result.span[1] - size < MIRRORED_GAPS * result.size * size


def _table_item(request: Request) -> DType:
    return np.dtype(f"V{request.reduction.type.bytes * request.parts}")


def _table(request: Request, job: Job, view: View, spacing: int, counts: Counts | None) -> Table:
    reduction, first = request.reduction, job.nest.x.offset - view.buffer.offset
    return Table(Element.holding(reduction.type), reduction, first, spacing, counts)


def _new_counts(request: Request, cells: int, width: int, tables: int) -> Counts:
    type = U8 if request.reduce != "mean" else I32 if request.updates.size < 2**31 - 1 else I64
    cells = ceil_div(cells, CACHE_LINE) * CACHE_LINE
    address = request.scratch.array((tables, cells), dtype_holding(type)).buffer
    cell_bytes = width * request.reduction.type.bytes
    shift = (cell_bytes & -cell_bytes).bit_length() - 1
    return Counts(address, type, cells, shift, cell_bytes >> shift)
