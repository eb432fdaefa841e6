"""Chooses a scatter's driver. Whole rows with one id each may be grouped, and use registers."""

from __future__ import annotations

import math

from stook.core.operation import View
from stook.indexing.access import Lookup, Walk
from stook.indexing.gather.plan import plan_copy
from stook.indexing.scatter.gpu import plan_scatter as plan_scatter_on_device
from stook.indexing.scatter.request import Request
from stook.indexing.scatter.tables import plan_scatter
from stook.indexing.scatter.tasks import CACHED_SHARE, PRIVATE_REUSE, PRIVATE_TABLE_BYTES
from stook.ir import Address, Builder, Step, Type, smaller
from stook.primitives.copies import kept_bytes
from stook.primitives.elements import dtype_holding
from stook.primitives.loops import at_most
from stook.primitives.reductions import Reduction
from stook.primitives.sort import Keys, plan_counting_sort, plan_offsets_if_sorted
from stook.runtime.cpu.threads import get_num_threads
from stook.runtime.program import Branch, Program
from stook.segments.contract import Groups
from stook.segments.grouping import Grouping, index_type
from stook.segments.sources import Rows, plan_rows

PROBED_IDS = 1024  # for fewer, the second set of kernels is not worth compiling,
PROBED_BYTES = 512 << 10  # unless it spares this much the passes through a scratch table
SEGMENT_BYTES = 16  # in a shorter segment, finding its ends costs more than registers save
ORDERED_ROW_BYTES = 32  # shorter rows read faster in memory's order than in their segments'
SORTED_ROW_BYTES = 192  # for longer rows, sorting the ids costs less than it saves,
TABLE_REUSE = 64  # unless a table that stays in L2 is updated this often
ARG_ROW_BYTES = 32  # shorter rows find their extremes' positions faster in a table
FAR_ROW_BYTES = 1024  # out of order, shorter rows come from memory at half its speed


def plan_reduction(request: Request, packed: View | None = None) -> Program:
    """Any scatter. `packed` is its `Segments`, if it has one."""
    if request.reduce == "logsumexp":
        return _logsumexp(request, packed)
    if request.reduce == "arg" and request.x is not None and not request.x.is_dense:
        dense = request.scratch.array(request.result.shape, request.x.dtype)
        copy = plan_copy(request.x, dense, request.target)
        return [*copy, *plan_reduction(request._replace(x=dense), packed)]
    if request.target.is_gpu:
        return plan_scatter_on_device(request, packed)
    if not _reduces_rows(request):
        return plan_scatter(request)
    count, segments = request.updates.shape[0], request.result.shape[0]
    row_bytes = math.prod(request.updates.shape[1:]) * request.updates.dtype.itemsize
    are_short = count * row_bytes < segments * SEGMENT_BYTES
    if packed is not None and packed.is_dense:
        return _grouped(request, Grouping.of(packed, count, segments), row_bytes, are_short)
    spares_a_table = request.needs_table and request.updates.nbytes >= PROBED_BYTES
    if are_short or (count < PROBED_IDS and not spares_a_table):
        return plan_scatter(request)
    type = index_type(count, segments)
    offsets = request.scratch.array((segments + 1,), dtype_holding(type)).buffer
    keys, groups = (
        Keys.of(request.indices[0], segments),
        Groups(count, segments, offsets, None, type),
    )
    unsorted: Program = plan_scatter(request)  # also takes ids that are negative or skipped
    small_table = _is_cached(request) and count >= segments * TABLE_REUSE
    table_wins = request.reduce != "arg" and (small_table or _streams(request, row_bytes))
    if row_bytes >= SORTED_ROW_BYTES and not table_wins:
        order = request.scratch.array((count,), dtype_holding(type)).buffer
        sort = plan_counting_sort(keys, order, offsets, type, request.scratch, get_num_threads())
        unsorted = [Branch(sort, _in_registers(request, groups._replace(order=order)), unsorted)]
    in_order = _in_registers(request, groups)
    return [Branch(plan_offsets_if_sorted(keys, offsets, type), in_order, unsorted)]


def _is_cached(request: Request) -> bool:
    return request.result.nbytes <= int(CACHED_SHARE * request.target.l2_bytes)


def _streams(request: Request, row_bytes: int) -> bool:
    """Whether the updates are past the caches, while a table for each of two tasks is not.

    Only a plain sum in a table keeps up with memory.
    """
    if request.reduction.op != "sum" or request.updates.dtype.itemsize < 4:
        return False
    size, table = request.updates.nbytes, request.result.nbytes
    fits = table <= smaller(PRIVATE_TABLE_BYTES // 2, size // (2 * PRIVATE_REUSE))
    return row_bytes < FAR_ROW_BYTES and size > kept_bytes(request.target) and fits


def _grouped(request: Request, grouping: Grouping, row_bytes: int, are_short: bool) -> Program:
    groups, in_order = grouping.groups, grouping.groups._replace(order=None)
    unsorted: Program
    table_wins = _streams(request, row_bytes) and _is_cached(request)
    if row_bytes >= ORDERED_ROW_BYTES and not table_wins:
        unsorted = _in_registers(request, groups)
    else:
        unsorted = plan_scatter(request._replace(groups=in_order))
        if not are_short and groups.count >= PROBED_IDS:
            probe = Step.of(has_hub, grouping, groups=1, work=0)
            unsorted = [Branch([probe], _in_registers(request, groups), unsorted)]
    if are_short:
        return unsorted
    probe = Step.of(was_sorted, grouping.is_sorted, groups.type, groups=1, work=0)
    return [Branch([probe], _in_registers(request, in_order), unsorted)]


def was_sorted(k: Builder, flag: Address, type: Type) -> None:
    k.fail_if(flag.of(type).load() == 0)


def has_hub(k: Builder, grouping: Grouping) -> None:
    """A segment with most of the rows. In a table, each addition would wait for the one before."""
    groups, ids = grouping.groups, grouping.columns[0]
    middle = at_most(k, ids[groups.entry(k, groups.count >> 1)], groups.segments - 1)
    k.fail_if(groups.offset(k, middle + 1) - groups.offset(k, middle) <= groups.count >> 1)


def _logsumexp(request: Request, packed: View | None) -> Program:
    """First each segment's maximum, -inf if it is empty, in the type that it is computed in."""
    maxima = request.scratch.array(request.result.shape, dtype_holding(request.elements[1].type))
    only_updates = request._replace(reduce="max", include_self=False, x=None, result=maxima)
    steps = plan_reduction(only_updates._replace(in_place=False, check_first=False), packed)
    return [*steps, *plan_reduction(request._replace(reduce="exp", x=maxima), packed)]


def _reduces_rows(request: Request) -> bool:
    access, x, updates, reduction = request.access, request.x, request.updates, request.reduction
    whole_rows = (
        access.lookups == (Lookup(0, (0,), (0,)),)
        and access.walks == (Walk(), *map(Walk, range(1, len(access.shape))))
        and access.shape[1:] == access.x_shape[1:]
        and request.indices[0].shape == access.shape[:1]
    )
    if not whole_rows or updates.size * request.result.size == 0:
        return False
    return (
        request.reduce != "set"
        and (request.reduce != "arg" or updates.nbytes >= updates.shape[0] * ARG_ROW_BYTES)
        and not (reduction.op == "prod" and reduction.is_complex)
        and View(updates.buffer, updates.shape[1:], updates.strides[1:], updates.dtype).is_dense
        and request.result.is_dense
        and not request.in_place
        and (x is None or x.is_dense or not any(x.strides))
    )


def _in_registers(request: Request, groups: Groups) -> list[Step]:
    updates, result = request.updates, request.result
    sink, width = request.sink(request.x, result), result.size // groups.segments * request.parts
    if request.reduce == "arg":  # narrower positions fill more lanes
        sink = sink._replace(reduction=Reduction("min", groups.type))
    rows = Rows(updates.buffer, updates.strides[0], request.source(), sink.reduction)
    return plan_rows(groups, rows, sink, width, request.scratch, request.target)
