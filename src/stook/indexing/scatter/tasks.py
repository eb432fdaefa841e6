"""Cuts a scatter's updates into tasks that keep out of each other's way.

Private tables change how a sum is cut, so that choice looks only at the inputs. Slices and owners
add each cell's updates in their given order, so those may follow the number of threads.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stook.core.operation import CACHE_LINE, View
from stook.indexing.access import NOWHERE, SKIPPING_MODES, Access
from stook.indexing.nest import (
    FIRST_TERM,
    SELECTION,
    Nest,
    Term,
    X,
    first_element,
    folded,
    loops_of,
    terms_of,
)
from stook.indexing.scatter import cpu as kernels
from stook.indexing.scatter.cpu import BLOCK, MAX_AHEAD, Cells
from stook.indexing.scatter.request import Request
from stook.ir import Fixed, Step, at_least, larger, smaller
from stook.primitives.loops import Loop, Tiling, ceil_div, merge, task_work
from stook.runtime.cpu.threads import get_num_threads
from stook.segments.sources import Updates
from stook.segments.table import Table, accumulate

CELL_WORK = 12  # locating and reading a cell costs about as much as moving this many bytes
SHARED_WORK = 640 << 10  # less does not repay tables, or owners that each read every index
ENOUGH_SLICES = 8  # with fewer, some threads would wait for the others
SLICE_COLUMNS_BYTES = 256  # narrower slices would fetch lines that their neighbours use
PRIVATE_TABLE_BYTES = 8 << 20  # a table for each task pays while it stays in the cache,
PRIVATE_REUSE = 4  # and its updates are this many times the work of clearing it
PIECE_BYTES = 16 << 10  # of a wide cell: long enough to stream, and stays in L1 if it repeats
FIXED_WIDTH = 8  # a loop over so few elements would cost more than they do
MAX_TABLES = 16
MAX_OWNERS = 8  # every owner reads every index
CACHED_SHARE = 3 / 4  # of L2: smaller tables and updates need no prefetching
HISTOGRAM_BYTES = 2 << 20  # up to here its short loop beats both prefetching and owners
PREFETCH_BYTES = 2048


def all_cells(request: Request, table: View, counted: bool = False) -> Cells:
    """The whole scatter as one task."""
    access, updates = request.access, request.updates
    loops = loops_of(access, table, updates, request.indices)
    if request.reduce == "arg":  # one more stream, which counts the ids
        along = access.lookups[0].follows[-1]
        loops = [Loop(n, (*strides, int(a == along))) for a, (n, strides) in enumerate(loops)]
    start, terms = first_element(access, table), terms_of(access, table, request.indices)
    loops = merge(_ordered(access, loops, terms))

    items, item = 1, table.dtype.itemsize
    if loops and loops[-1].strides[X] == item and not any(loops[-1].strides[FIRST_TERM:]):
        moves = [loop.strides[X] for loop in loops[:-1]] + [
            a.strides[0] for t in terms for a in t.axes
        ]
        moves += start.offset - table.buffer.offset, table.size * item
        tiles_table = (move % (loops[-1].extent * item) == 0 for move in moves)
        keeps_parts = request.parts == 1 or loops[-1].strides[SELECTION] == updates.dtype.itemsize
        if keeps_parts and (not counted or all(tiles_table)):
            items, stride = loops[-1].extent, loops.pop().strides[SELECTION]
    width, reduction = items * request.parts, request.reduction
    lanes = smaller(request.target.lanes(reduction.type), 1 << (width.bit_length() - 1))
    nest = Nest.of(start, updates.buffer, loops, terms)
    touched = larger(nest.reach, updates.size * updates.dtype.itemsize * (items > 1))
    cached = touched <= int(CACHED_SHARE * request.target.l2_bytes)
    cached |= items * item >= PIECE_BYTES  # or so long that the hardware prefetches it
    return Cells(
        nest=nest,
        tiling=Tiling.of(nest.rows, nest.inner.extent, nest.rows, nest.inner.extent),
        width=Fixed(width) if width <= FIXED_WIDTH or width == lanes else width,
        lanes=Fixed(lanes),
        stride=None if items == 1 or stride == updates.dtype.itemsize else stride or Fixed(0),
        same_columns=at_least(BLOCK, nest.inner.extent) * nest.repeats_columns,
        ahead=None if cached else larger(1, smaller(PREFETCH_BYTES // (items * item), MAX_AHEAD)),
        bounds=None,
        skips=access.mode in SKIPPING_MODES,
    )


def _ordered(access: Access, loops: Sequence[Loop], terms: Sequence[Term]) -> list[Loop]:
    """In the order of the table's memory, but with the updates of each place in their own."""
    if windows := overlapping_axes(access):  # the later index wins, wherever the windows' axes are
        return [loops[axis] for axis in sorted(range(len(loops)), key=windows.__contains__)]

    def distance(loop: Loop) -> int:
        jumps = [axis.strides[0] for term in terms if term.varies_in(loop) for axis in term.axes]
        return abs(loop.strides[X]) or larger(0, *map(abs, jumps)) or 2**63

    loops = [loop for loop in loops if loop.extent > 1]
    colliding = (loop for loop in loops if loop.strides[X] == 0)
    by_distance = sorted(loops, key=distance, reverse=True)
    return [next(colliding) if loop.strides[X] == 0 else loop for loop in by_distance]


def plan_accumulation(request: Request, cells: Cells, table: Table, tables: int = 1) -> list[Step]:
    updates = request.source(cells.stride)
    near = cells._replace(ahead=None)
    if _is_histogram(near, table, updates) and cells.nest.reach <= HISTOGRAM_BYTES:
        cells = near
    steps, work, threads = [], _work(request, cells), get_num_threads()
    rows, columns, groups, how = cells.tiling.rows, cells.tiling.columns, None, "in order"
    if tables > 1:
        tiling, how = _even_tiles(rows, columns, tables), "a table for each task"
    elif work < SHARED_WORK or threads == 1 or overlapping_axes(request.access):
        tiling = cells.tiling
    elif (pieces := cells.width * table.element.bytes // PIECE_BYTES) > 1:
        tiling, groups, how = cells.tiling, pieces, "a piece of every cell for each task"
        cells = cells._replace(piece=cells.width // pieces & -CACHE_LINE, last_piece=pieces - 1)
    elif (sliced := _slices(request, cells, threads)) is not None:
        tiling, how = sliced, "independent slices"
    elif cells.ahead is None and cells.width * table.element.bytes < CACHE_LINE:
        tiling = cells.tiling  # such cells cost an owner as much to pass over as to update
    else:
        tiling, groups, how = cells.tiling, smaller(threads, MAX_OWNERS), "a range for each task"
        bounds = request.scratch.array((groups + 1,), np.dtype(np.int64))
        cells = cells._replace(bounds=bounds.buffer, same_columns=0)
        steps.append(Step.of(kernels.choose_bounds, cells, groups, groups=1, work=0))
    cells = _with_short_rows_folded(cells._replace(tiling=tiling))
    is_histogram = _is_histogram(cells, table, updates)
    kernel = kernels.accumulate_elements if is_histogram else accumulate
    groups = groups or tiling.tiles
    step = Step.of(kernel, cells, table, updates, groups=groups, work=work)
    return [*steps, step.noting("{:,} x {:,} cells of {:,}, {}", rows, columns, cells.width, how)]


def _is_histogram(cells: Cells, table: Table, updates: Updates) -> bool:
    nest = cells.nest
    if cells.width != 1 or cells.bounds or cells.fold or cells.ahead or updates.reference:
        return False
    if nest.row_terms or len(nest.column_terms) != 1:
        return False
    (term,) = nest.column_terms
    return (
        not term.swapped
        and [axis.strides for axis in term.axes] == [(table.element.bytes,)]
        and nest.inner.strides == (0, updates.element.bytes, term.type.bytes)
    )


def _with_short_rows_folded(cells: Cells) -> Cells:
    nest, fold = folded(cells.nest, or_repeated=False)
    tiling = cells.tiling
    if not fold.columns or len(cells.nest.outer) > 1 or tiling.column_tiles > 1:
        return cells
    tiling = Tiling.of(1, nest.inner.extent, 1, tiling.tile_rows * fold.columns)
    return cells._replace(nest=nest, tiling=tiling, same_columns=0, block=fold.block, fold=fold)


def private_tables(request: Request, cells: Cells) -> int:
    reduction, size = request.reduction, request.result.size * request.parts
    if reduction.op == "set" or (reduction.op == "prod" and reduction.is_complex):
        return 1  # these have no identity that leaves every value as it is
    if size * reduction.type.bytes > PRIVATE_TABLE_BYTES or _slices(request, cells, ENOUGH_SLICES):
        return 1
    if cells.width * reduction.type.bytes >= ENOUGH_SLICES * PIECE_BYTES:
        return 1
    work, table_bytes = _work(request, cells), size * reduction.type.bytes
    most = smaller(work // table_bytes // PRIVATE_REUSE, work * 2 // SHARED_WORK, MAX_TABLES)
    if most < 2:
        return 1
    # Past two, only as many as cost next to nothing to clear and merge.
    reuse = request.updates.size // request.result.size
    cheap = smaller(most, reuse // PRIVATE_REUSE**2, 4 * PRIVATE_TABLE_BYTES // table_bytes)
    wanted = 1 << larger(1, cheap.bit_length() - 1)
    return _even_tiles(cells.tiling.rows, cells.tiling.columns, wanted).tiles  # type: ignore[no-any-return]


def _slices(request: Request, cells: Cells, wanted: int) -> Tiling | None:
    """Tiles that share no cell, if the nest has `wanted` or more, or very wide rows."""
    if overlapping_axes(request.access):
        return None
    nest, slices = cells.nest, 1
    for loop in nest.outer:
        if loop.strides[X] == 0 and loop.extent > 1:
            break
        slices *= loop.extent
    rows, columns, work = nest.rows, nest.inner.extent, _work(request, cells)
    if slices >= smaller(wanted, ENOUGH_SLICES):
        together = larger(1, slices * task_work(work) // work)
        return Tiling.of(rows, columns, rows // slices * together, columns)
    cell = cells.width * request.reduction.type.bytes
    if nest.inner.strides[X] != 0 and columns * cell >= 2 * SLICE_COLUMNS_BYTES:
        narrowest = ceil_div(SLICE_COLUMNS_BYTES, cell)
        return Tiling.of(rows, columns, rows, ceil_div(columns, wanted * narrowest) * narrowest)
    return None


def _even_tiles(rows: int, columns: int, count: int) -> Tiling:
    if rows >= count:
        return Tiling.of(rows, columns, ceil_div(rows, count), columns)
    return Tiling.of(rows, columns, rows, ceil_div(columns, count))


def overlapping_axes(access: Access) -> set[int]:
    """The selection's axes along which two windows can partly cover each other."""
    wide = [a for a in access.lookups if access.window(a) > 1 and access.limit(a) > 1]
    return {access.walks[lookup.axes[0]].follows for lookup in wide} - {NOWHERE}


def _work(request: Request, cells: Cells) -> int:
    cell: int = cells.width * request.reduction.type.bytes + CELL_WORK
    count: int = cells.tiling.rows * cells.tiling.columns
    return count * cell
