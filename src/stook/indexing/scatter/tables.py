"""Chooses where a scatter accumulates: in its result, or in scratch tables."""

from __future__ import annotations

import numpy as np

from stook.core.operation import CACHE_LINE, DType, View
from stook.indexing.bounds import checks
from stook.indexing.gather.plan import plan_copy
from stook.indexing.scatter import crowding
from stook.indexing.scatter.cpu import Cells
from stook.indexing.scatter.request import Request
from stook.indexing.scatter.tasks import (
    PIECE_BYTES,
    all_cells,
    overlapping_axes,
    plan_accumulation,
    private_tables,
)
from stook.ir import I32, I64, U8, Step
from stook.primitives.chains import CHAIN
from stook.primitives.elements import Element, dtype_holding
from stook.primitives.hashes import Numbering
from stook.primitives.loops import ceil_div, task_work
from stook.runtime.program import Branch, Program
from stook.segments import table as kernels
from stook.segments.table import Counts, Table, Tables, Touched

SPARSE_SHARE = 8  # updates this much fewer than the elements visit only their own
CHAINED_CELL_BYTES = 64  # from here, counting the terms of a cell costs less than widening them


def plan_scatter(request: Request) -> Program:
    """A float32 sum pays for accuracy only if some place turns out to get very many terms."""
    access, scratch, result = request.access, request.scratch, request.result
    is_short = not request.reduction.drifts or crowding.most_terms(access) < CHAIN
    if is_short or request.is_idle or result.size == 0:
        return _plan(request)
    crowded, cells = request._replace(in_float64=True), all_cells(request, result)
    if overlapping_axes(access):  # a place has terms from many indices, which no probe adds up
        return _plan(crowded)
    table = View.dense(result.buffer, result.shape, _table_item(request))
    cell = all_cells(request, table, counted=True).width * request.reduction.type.bytes
    if CHAINED_CELL_BYTES <= cell < PIECE_BYTES and not _is_sparse(request):
        crowded = request._replace(in_chains=True, groups=None)
    probe = crowding.plan_probe(request, cells.nest)
    with scratch.lending():  # only one of the two runs
        plain = _plan(request)
    return [Branch([probe], plain, _plan(crowded))]


def _plan(request: Request) -> list[Step]:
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
        if _is_sparse(request):
            check = request.check_first and not request.in_place  # else nothing is written early
            return [*_start(request, x, check), _through_touched_cells(request)]
        return _through_tables(request)
    cells = all_cells(request, result)
    if private_tables(request, cells) > 1:
        return _through_tables(request)
    table = Table(
        cells.nest.x, request.elements[0], request.reduction, first=0, spacing=0, counts=None
    )
    return [*_start(request, x, request.check_first), *plan_accumulation(request, cells, table)]


def _is_sparse(request: Request) -> bool:
    return request.updates.size * SPARSE_SHARE < request.result.size


def _start(request: Request, x: View, check: bool) -> list[Step]:
    """Make the result equal to x."""
    checked = (
        checks(request.access, request.result, request.indices, request.target) if check else []
    )
    return checked if request.in_place else checked + plan_copy(x, request.result, request.target)


def _through_tables(request: Request) -> list[Step]:
    """The result is written only after every index has passed, so none is checked ahead."""
    scratch, result, reduction = request.scratch, request.result, request.reduction
    groups = request.groups if request.needs_counts else None
    first_table = scratch.array(result.shape, _table_item(request))
    counted = request.needs_counts and groups is None
    cells = None if request.is_idle else all_cells(request, first_table, counted)
    count = 1 if cells is None else private_tables(request, cells)
    spacing = scratch.used - first_table.buffer.offset + CACHE_LINE
    scratch.array((count - 1, spacing), np.dtype(np.uint8))  # the other tables follow the first
    width = cells.width if cells and counted else request.parts
    if groups is not None:
        width *= result.size // result.shape[0]
    places = result.size * request.parts // width
    counts = _new_counts(request, places, width, count, spacing) if counted else None
    if cells is None:
        accumulating = checks(request.access, result, request.indices, request.target)
    else:
        table = _table(request, cells, first_table, spacing if count > 1 else 0, counts)
        accumulating = plan_accumulation(request, cells, table, count)

    work = places * width * reduction.type.bytes * (count + 1)
    share = ceil_div(places, ceil_div(work, task_work(work)))
    shares = ceil_div(places, share)
    tables = Tables(first_table.buffer, reduction, count, spacing, places, share, counts, groups)
    clear = Step.of(
        kernels.clear_tables, tables, width, shares, groups=count * shares, work=work // 2
    )
    steps = [clear, *accumulating]

    out = result if result.is_dense else scratch.array(result.shape, result.dtype)
    base = request.x if request.reduce != "arg" else None
    if base is not None and any(base.strides) and not base.is_dense:
        steps += plan_copy(base, out, request.target)
        base = out
    finish = (tables, request.sink(base, out), width, request.needs_counts and width > 1)
    steps.append(Step.of(kernels.finish_tables, *finish, groups=shares, work=work))
    return steps if out is result else steps + plan_copy(out, result, request.target)


def _through_touched_cells(request: Request) -> Step:
    """In the result, which holds x already."""
    result, reduction, scratch = request.result, request.reduction, request.scratch
    cells = all_cells(request, result, bool(overlapping_axes(request.access)))._replace(ahead=None)
    places = cells.nest.rows * cells.nest.inner.extent
    touched = Touched(
        Numbering.of(places, scratch),
        scratch.array((places,), dtype_holding(I64)).buffer,
        scratch.array((places, cells.width), dtype_holding(reduction.type)).buffer,
    )
    table, sink = _table(request, cells, result, 0, None), request.sink(result, result)
    arguments = (cells, table, request.source(cells.stride), touched, sink)
    return Step.of(kernels.reduce_touched, *arguments, groups=1, work=4 * request.updates.nbytes)


def _table_item(request: Request) -> DType:
    return np.dtype(f"V{request.reduction.type.bytes * request.parts}")


def _table(
    request: Request, cells: Cells, view: View, spacing: int, counts: Counts | None
) -> Table:
    reduction, first = request.reduction, cells.nest.x.offset - view.buffer.offset
    return Table(cells.nest.x, Element.holding(reduction.type), reduction, first, spacing, counts)


def _new_counts(request: Request, places: int, width: int, tables: int, spacing: int) -> Counts:
    only_flags = request.reduce != "mean" and not request.in_chains
    type = U8 if only_flags else I32 if request.updates.size < 2**31 - 1 else I64
    places = ceil_div(places, CACHE_LINE) * CACHE_LINE
    address = request.scratch.array((tables, places), dtype_holding(type)).buffer
    cell_bytes = width * request.reduction.type.bytes
    shift = (cell_bytes & -cell_bytes).bit_length() - 1
    wide = (tables, 2 * spacing)
    carries = request.scratch.array(wide, np.dtype(np.uint8)).buffer if request.in_chains else None
    return Counts(address, type, places, shift, cell_bytes >> shift, carries)
