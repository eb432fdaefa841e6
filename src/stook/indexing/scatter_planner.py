"""Chooses how a scatter accumulates, and how its tasks keep out of each other's way.

Private tables change how a sum is cut, so that choice looks only at the inputs. Slices and owners
add each cell's updates in their given order, so those may follow the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stook.core.operation import CACHE_LINE, DType, Scratch, View
from stook.indexing import scatter_kernels as kernels
from stook.indexing.access import NOWHERE, SKIPPING_MODES, Access
from stook.indexing.checking import checks
from stook.indexing.folding import folded
from stook.indexing.gather_planner import plan_copy
from stook.indexing.nest import FIRST_TERM, SELECTION, Nest, X, first_element, loops_of, terms_of
from stook.indexing.scatter_kernels import BLOCK, MAX_AHEAD, Counts, Job, Table, Updates
from stook.indexing.table_kernels import Tables, clear_tables, finish_tables
from stook.ir import I32, I64, U8, U64, Fixed, Step
from stook.primitives.elements import Element, dtype_holding
from stook.primitives.loops import Loop, Tiling, ceil_div, merge, task_work
from stook.primitives.reductions import Ending, Reduction
from stook.runtime.cpu.script import THREADED_WORK
from stook.runtime.cpu.targets import host_target
from stook.runtime.cpu.threads import get_num_threads

CELL_WORK = 12  # locating and reading a cell costs about as much as moving this many bytes
ENOUGH_SLICES = 8  # with fewer, some threads would wait for the others
SLICE_COLUMNS_BYTES = 256  # narrower slices would fetch lines that their neighbours use
PRIVATE_TABLE_BYTES = 8 << 20  # a table for each task pays while it stays in the cache,
PRIVATE_REUSE = 4  # and each of its cells is updated this often
MAX_TABLES = 16
MAX_OWNERS = 8  # every owner reads every index
SPARSE_SHARE = 8  # in place, updates this much fewer than the elements visit only their own
CACHED_BYTES = 512 << 10  # smaller tables and updates need no prefetching
PREFETCH_BYTES = 2048


class Request(NamedTuple):
    """result = x, with `updates` reduced into it through `access`.

    Besides the public reductions there is "exp" (the log of the sum of exponentials; `x` holds
    the maxima) and "arg" (the first position of an update that equals `x`).
    """

    access: Access
    reduce: str
    include_self: bool
    x: View | None  # may be 0-d; without it, a place with no update gets the identity
    updates: View  # of the selection's shape
    indices: Sequence[View]
    result: View
    scratch: Scratch
    in_place: bool = False
    check_first: bool = False

    @property
    def parts(self) -> int:
        """The elements in one item of the result."""
        return self.result.dtype.itemsize // self.elements[0].bytes

    @property
    def elements(self) -> tuple[Element, Element]:
        """Of the result and of the updates."""
        dtype = self.result.dtype
        if self.reduce == "set" and dtype == self.updates.dtype:
            word = Element("uint", math.gcd(dtype.itemsize, 8))
            return word, word
        return _element(dtype), _element(self.updates.dtype)

    @property
    def reduction(self) -> Reduction:
        type = self.elements[0].type
        op = {"mean": "sum", "exp": "sum", "arg": "min"}.get(self.reduce, self.reduce)
        if self.reduce == "mean" and type.kind != "float":
            type = U64 if type == U64 else I64
        elif self.elements[0].kind == "bool":
            op = {"sum": "max", "prod": "min"}.get(op, op)
        return Reduction(op, type, self.result.dtype.kind == "c" and op != "set")

    @property
    def needs_counts(self) -> bool:
        replaces = not self.include_self and self.x is not None
        return self.reduce == "mean" or (replaces and self.reduce not in ("set", "exp", "arg"))

    def ending(self, base: View | None, out: View, width: int) -> Ending:
        base = base or out
        return Ending(
            out=out.buffer,
            element=_element(out.dtype),
            base=base.buffer,
            base_is_scalar=not any(base.strides),
            base_element=_element(base.dtype),
            include_base=self.include_self and self.x is not None,
            form={"mean": "mean", "exp": "log", "arg": "position"}.get(self.reduce, "total"),
            width=width,
        )


def plan_scatter(request: Request) -> list[Step]:
    access, result = request.access, request.result
    if result.size * result.dtype.itemsize == 0:
        return checks(access, result, request.indices)
    checked = checks(access, result, request.indices) if request.check_first else []
    element, reduction = request.elements[0], request.reduction
    widens = request.reduce != "set" and reduction.type.bytes != element.bytes
    if widens or request.needs_counts or request.reduce in ("exp", "arg") or request.x is None:
        return _through_tables(request, checked)
    started = [] if request.in_place else plan_copy(request.x, result)
    if _is_idle(request):
        return [*checks(access, result, request.indices), *started]
    job = _job(request, result)
    if _private_tables(request, job) > 1:
        return _through_tables(request, checked)
    return [*checked, *started, *_accumulate(request, job, Table(element, reduction, 0, 0, None))]


def _through_tables(request: Request, checked: list[Step]) -> list[Step]:
    """Accumulate in scratch memory, so the result is written only after every index has passed."""
    scratch, result, reduction = request.scratch, request.result, request.reduction
    size = result.size * request.parts
    item = np.dtype(f"V{reduction.type.bytes * request.parts}")
    sparse = (
        request.in_place and result.is_dense and request.updates.size * SPARSE_SHARE < result.size
    )
    counted = request.needs_counts or sparse
    first_table = scratch.array(result.shape, item)
    idle = _is_idle(request)
    job = None if idle else _job(request, first_table, counted)
    count = 1 if job is None or sparse else _private_tables(request, job)
    spacing = scratch.size - first_table.buffer.offset + CACHE_LINE
    scratch.array((count - 1, spacing), np.dtype(np.uint8))  # the other tables follow the first

    width = int(job.width) if job and counted else request.parts
    cells, counts = size // width, None
    if counted:
        type = U8 if request.reduce != "mean" else I32 if request.updates.size < 2**31 - 1 else I64
        padded = ceil_div(cells, CACHE_LINE) * CACHE_LINE
        tallies = scratch.array((count, padded), dtype_holding(type))
        counts = Counts(tallies.buffer, type, padded, *_exact_divisor(width * reduction.type.bytes))
    if job is None:
        steps = checks(request.access, result, request.indices)
    else:
        first = job.nest.x.offset - first_table.buffer.offset
        table = Table(
            Element.holding(reduction.type), reduction, first, spacing * (count > 1), counts
        )
        steps = _accumulate(request, job, table, count)
        if sparse:
            visit = {"groups": 1, "work": steps[-1].work}
            reset = Step.of(kernels.reset_touched, job, table, **visit)  # type: ignore[arg-type]
            ending = request.ending(result, result, width)
            return [reset, *steps, Step.of(kernels.finish_touched, job, table, ending, **visit)]  # type: ignore[arg-type]

    work = size * reduction.type.bytes * (count + 1)
    share = ceil_div(cells, ceil_div(work, task_work(work)))
    shares = ceil_div(cells, share)
    tables = Tables(first_table.buffer, reduction, count, spacing, cells, share, counts)
    steps.insert(
        0, Step.of(clear_tables, tables, width, shares, groups=count * shares, work=work // 2)
    )
    out = result if result.is_dense else scratch.array(result.shape, result.dtype)
    base = request.x if request.reduce != "arg" else None
    if base is not None and any(base.strides) and not base.is_dense:
        steps += plan_copy(base, out)
        base = out
    ending = request.ending(base, out, width)
    steps.append(
        Step.of(finish_tables, tables, ending, counted and width > 1, groups=shares, work=work)
    )
    return steps if out is result else steps + plan_copy(out, result)


def _is_idle(request: Request) -> bool:
    access = request.access
    return request.updates.size == 0 or any(access.limit(lookup) == 0 for lookup in access.lookups)


def _job(request: Request, table: View, counted: bool = False) -> Job:
    """The whole scatter as one task."""
    access, updates = request.access, request.updates
    loops = loops_of(access, table, updates, request.indices)
    if request.reduce == "arg":  # one more stream, which counts the ids
        along = access.lookups[0].follows[-1]
        loops = [Loop(n, (*strides, int(a == along))) for a, (n, strides) in enumerate(loops)]
    # Where windows overlap, the later index wins, whichever way the updates' axes are ordered.
    windows = _overlapping_axes(access)
    loops = merge(loops[a] for a in sorted(range(len(loops)), key=windows.__contains__))
    start, terms = first_element(access, table), terms_of(access, table, request.indices)

    items, item = 1, table.dtype.itemsize
    if loops and loops[-1].strides[X] == item and not any(loops[-1].strides[FIRST_TERM:]):
        moves = [loop.strides[X] for loop in loops[:-1]] + [
            a.strides[0] for t in terms for a in t.axes
        ]
        moves += start.offset - table.buffer.offset, table.size * item
        tiles_table = all(move % (loops[-1].extent * item) == 0 for move in moves)
        keeps_parts = request.parts == 1 or loops[-1].strides[SELECTION] == updates.dtype.itemsize
        if keeps_parts and (tiles_table or not counted):
            items, stride = loops[-1].extent, loops.pop().strides[SELECTION]
    width, reduction = items * request.parts, request.reduction
    lanes = min(host_target().lanes(reduction.type), 1 << (width.bit_length() - 1))
    nest = Nest.of(start, updates.buffer, loops, terms)
    cached = max(nest.reach, updates.size * updates.dtype.itemsize * (items > 1)) <= CACHED_BYTES
    return Job(
        nest=nest,
        tiling=Tiling.of(nest.rows, nest.inner.extent, nest.rows, nest.inner.extent),
        width=Fixed(width) if width == lanes else width,
        lanes=Fixed(lanes),
        stride=None if items == 1 or stride == updates.dtype.itemsize else stride or Fixed(0),
        same_columns=int(nest.inner.extent <= BLOCK and nest.repeats_columns),
        ahead=None if cached else max(1, min(PREFETCH_BYTES // (items * item), MAX_AHEAD)),
        bounds=None,
        skips=access.mode in SKIPPING_MODES,
    )


def _accumulate(request: Request, job: Job, table: Table, tables: int = 1) -> list[Step]:
    element, reference = (
        request.elements[1],
        request.x if request.reduce in ("exp", "arg") else None,
    )
    updates = Updates(element)
    if reference is not None:
        assert reference.is_dense
        updates = Updates(element, request.reduce, reference.buffer, _element(reference.dtype))
    steps, work, threads = [], _work(request, job), get_num_threads()
    rows, columns, groups, how = job.tiling.rows, job.tiling.columns, None, "in order"
    if tables > 1:
        tiling, how = _even_tiles(rows, columns, tables), "a table for each task"
    elif work < THREADED_WORK or threads == 1 or _overlapping_axes(request.access):
        tiling = job.tiling
    elif (sliced := _slices(request, job, threads)) is not None:
        tiling, how = sliced, "independent slices"
    else:
        tiling, groups, how = job.tiling, min(threads, MAX_OWNERS), "a range for each task"
        bounds = request.scratch.array((groups + 1,), np.dtype(np.int64))
        job = job._replace(bounds=bounds.buffer, same_columns=0)
        steps.append(Step.of(kernels.choose_bounds, job, groups, groups=1, work=0))
    note = f"{rows:,} x {columns:,} cells of {int(job.width):,}, {how}"
    arguments = (_with_short_rows_folded(job._replace(tiling=tiling)), table, updates)
    return [
        *steps,
        Step.of(
            kernels.accumulate, *arguments, groups=groups or tiling.tiles, work=work, note=note
        ),
    ]


def _with_short_rows_folded(job: Job) -> Job:
    nest, fold = folded(job.nest, or_repeated=False)
    tiling = job.tiling
    if not fold.columns or len(job.nest.outer) > 1 or tiling.column_tiles > 1:
        return job
    tiling = Tiling.of(1, nest.inner.extent, 1, tiling.tile_rows * fold.columns)
    return job._replace(nest=nest, tiling=tiling, same_columns=0, block=fold.block, fold=fold)


def _private_tables(request: Request, job: Job) -> int:
    reduction, size = request.reduction, request.result.size * request.parts
    if reduction.op == "set" or (reduction.op == "prod" and reduction.is_complex):
        return 1  # these have no identity that leaves every value as it is
    if size * reduction.type.bytes > PRIVATE_TABLE_BYTES or _slices(request, job, ENOUGH_SLICES):
        return 1
    reuse = request.updates.size // request.result.size // PRIVATE_REUSE
    most = min(reuse, _work(request, job) * 2 // THREADED_WORK, MAX_TABLES)
    if most < 2:
        return 1
    # Past two, only as many as cost next to nothing to clear and merge.
    cheap = min(
        most, reuse // PRIVATE_REUSE, 4 * PRIVATE_TABLE_BYTES // (size * reduction.type.bytes)
    )
    wanted = 1 << max(1, cheap.bit_length() - 1)
    return int(_even_tiles(job.tiling.rows, job.tiling.columns, wanted).tiles)


def _slices(request: Request, job: Job, wanted: int) -> Tiling | None:
    """Tiles that share no cell, if the nest has `wanted` or more, or very wide rows."""
    if _overlapping_axes(request.access):
        return None
    nest, slices = job.nest, 1
    for loop in nest.outer:
        if loop.strides[X] == 0 and loop.extent > 1:
            break
        slices *= loop.extent
    rows, columns, work = nest.rows, nest.inner.extent, _work(request, job)
    if slices >= min(wanted, ENOUGH_SLICES):
        together = max(1, slices * task_work(work) // work)
        return Tiling.of(rows, columns, rows // slices * together, columns)
    cell = int(job.width) * request.reduction.type.bytes
    if nest.inner.strides[X] != 0 and columns * cell >= 2 * SLICE_COLUMNS_BYTES:
        narrowest = ceil_div(SLICE_COLUMNS_BYTES, cell)
        return Tiling.of(rows, columns, rows, ceil_div(columns, wanted * narrowest) * narrowest)
    return None


def _even_tiles(rows: int, columns: int, count: int) -> Tiling:
    if rows >= count:
        return Tiling.of(rows, columns, ceil_div(rows, count), columns)
    return Tiling.of(rows, columns, rows, ceil_div(columns, count))


def _overlapping_axes(access: Access) -> set[int]:
    """The selection's axes along which two windows can partly cover each other."""
    wide = [a for a in access.lookups if access.window(a) > 1 and access.limit(a) > 1]
    return {access.walks[lookup.axes[0]].follows for lookup in wide} - {NOWHERE}


def _work(request: Request, job: Job) -> int:
    cells: int = job.tiling.rows * job.tiling.columns
    return cells * (int(job.width) * request.reduction.type.bytes + CELL_WORK)


def _exact_divisor(divisor: int) -> tuple[int, int]:
    shift = (divisor & -divisor).bit_length() - 1
    inverse = pow(divisor >> shift, -1, 2**64)
    return shift, inverse - 2**64 * (inverse >= 2**63)


def _element(dtype: DType) -> Element:
    element = Element.of(dtype)
    assert element is not None
    return element
