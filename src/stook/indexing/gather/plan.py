"""Chooses a gather's kernel, tiles and prefetch distance from its strides and sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stook.core.operation import CACHE_LINE, View
from stook.indexing.access import ROLLING_MODES, SKIPPING_MODES, Access
from stook.indexing.bounds import checks
from stook.indexing.gather import cpu, gpu
from stook.indexing.gather.cpu import BLOCK, MAX_AHEAD, SHARES, Copy, Fill, Pieces
from stook.indexing.nest import (
    FIRST_TERM,
    SELECTION,
    Fold,
    Nest,
    Term,
    X,
    first_element,
    folded,
    loops_of,
    terms_of,
)
from stook.ir import Fixed, Step, Target, Type, at_least, either, larger, smaller
from stook.primitives import copies
from stook.primitives.loops import Loop, Tiling, ceil_div, merge, task_work
from stook.primitives.transposes import square_side

CELL_WORK = 12  # locating a cell costs about as much as copying this many bytes
SHORT_ROW_BYTES = 256  # up to here, straight-line moves beat a loop's mispredicted exit
CACHED_SHARE = 1 / 2  # of L2: within this reach, prefetching only adds work
PREFETCH_BYTES = 4096  # about what memory delivers in the time that one miss takes
NEXT_ROW_BYTES = 16 << 10  # a longer next row would push the current one out of L1
FAR_BYTES = 4 << 20  # fewer rows are in the last cache, and come soon enough unasked
TRANSPOSED_COLUMNS = 32  # lines of a transposed x in use at once; more would evict each other
REUSED_BYTES = 512 << 10  # the pieces of rows that repeat should fit in L2 together
PIECE_BYTES = (8 << 10, 64 << 10)  # shorter pieces defeat the hardware's prefetcher
PICKED_BYTES = 4 << 20  # in a longer row, prefetching gains more than a shorter loop
OFFSET_REUSE = 4  # rows that share their indices, from which locating those once pays
MAX_TABLE_PARTS = 4  # past this, a chain of permutes loses to loads
DOWN_RUN = 128  # lines of a transposed result in use at once; more would evict each other
ALIASED_STRIDE, ALIASED_RUN = 1024, 16  # rows a multiple of this apart share a few cache sets
TABLE_SIDE = 8  # as many streams of stores as the cache takes well
TABLE_WASTE = 3  # turning pays while a row has at most this many elements for each that is taken
_WORD = Type.raw(4)


def plan_gather(
    access: Access,
    x: View,
    indices: Sequence[View],
    result: View,
    target: Target,
    fill: View | None = None,
    check_first: bool = False,
) -> list[Step]:
    if result.size * result.dtype.itemsize == 0:
        return checks(access, x, indices, target)
    if any(access.limit(lookup) == 0 for lookup in access.lookups):
        filling = plan_copy(fill, result, target) if fill else []
        return checks(access, x, indices, target) + filling
    loops = loops_of(access, x, result, indices)
    loops.sort(key=lambda loop: -abs(loop.strides[SELECTION]))
    start, terms = x._replace(buffer=first_element(access, x)), terms_of(access, x, indices)
    filler = Fill(fill.buffer, x.dtype.itemsize) if fill and access.mode in SKIPPING_MODES else None
    planner = gpu.plan_gather if target.is_gpu else _plan_on_cpu
    step = planner(start, result, loops, terms, filler, target)
    return [*checks(access, x, indices, target), step] if check_first else [step]


def plan_copy(source: View, out: View, target: Target) -> list[Step]:
    """A gather with no indices: copies, transposes and broadcasts."""
    return plan_gather(Access.whole(out.shape), source.broadcast(out.shape), (), out, target)


def _plan_on_cpu(
    x: View, result: View, loops: list[Loop], terms: list[Term], fill: Fill | None, target: Target
) -> Step:
    loops = merge(loops)
    cell, last = x.dtype.itemsize, loops[-1].strides if loops else ()
    if last[:FIRST_TERM] == (cell, cell) and not any(last[FIRST_TERM:]):
        cell *= loops.pop().extent
    nest = Nest.of(x.buffer, result.buffer, loops, terms)
    copy = _tiled(nest, cell, fill, target)
    # Most specialised first. The last two take any strides, and between them any cell.
    return (
        _rotation(copy, target)
        or _filling(copy, target)
        or _permutation(copy, target)
        or _squares(nest, cell, fill, target)
        or _striding(copy)
        or _picking(copy)
        or _elements(copy)
        or _short_rows(copy)
        or _rows(copy, target)
    )


def _tiled(nest: Nest, cell: int, fill: Fill | None, target: Target) -> Copy:
    next_row, same_columns = _next_row(nest, cell), int(nest.repeats_columns)
    next_row *= at_least(nest.rows * next_row, FAR_BYTES)
    # Elements come with their neighbours' lines, but each longer cell is a miss of its own.
    reach = nest.reach * (nest.rows if cell > 8 else 1)
    in_cache = at_least(int(CACHED_SHARE * target.l2_bytes), reach)
    nest, fold = folded(nest, or_repeated=True) if cell <= SHORT_ROW_BYTES else (nest, Fold())
    rows, columns, block = nest.rows, nest.inner.extent, BLOCK
    cells = task_work(rows * columns * (cell + CELL_WORK)) // (cell + CELL_WORK)
    if fold.columns:
        block = smaller(fold.block, columns)
        tiling = Tiling.in_order(rows, columns, cells, multiple=block)
        adjacent = next_row == fold.row_stride
        next_row = smaller(block // fold.columns * next_row, NEXT_ROW_BYTES) if adjacent else 0
    else:
        tiling = Tiling.in_order(rows, columns, cells)
        transposed = not nest.column_terms and cell < CACHE_LINE <= abs(nest.inner.strides[X])
        if transposed and rows > 1 and columns > TRANSPOSED_COLUMNS:
            tiling = Tiling.of(rows, columns, cells // TRANSPOSED_COLUMNS, TRANSPOSED_COLUMNS, True)
        is_one_block = at_least(BLOCK, tiling.tile_columns)
        same_columns, next_row = same_columns * is_one_block, next_row * is_one_block
    ahead = larger(1, smaller(PREFETCH_BYTES // cell, MAX_AHEAD))
    ahead = either(larger(in_cache, at_least(next_row, 1)), 0, ahead)
    return Copy(nest, tiling, cell, block, fold, same_columns, ahead, next_row, fill)


def _next_row(nest: Nest, cell: int) -> int:
    """Indices jump about in a row, which hides from the hardware that the rows come in order."""
    if nest.row_terms or len(nest.column_terms) != 1 or nest.outer[-1].strides[X] == 0:
        return 0
    (term,) = nest.column_terms
    span: int = term.limit * term.axes[0].strides[0]
    mostly_read = nest.inner.extent * larger(cell, CACHE_LINE) >= span
    return span if mostly_read and 0 < span <= NEXT_ROW_BYTES else 0


def _result_bytes(copy: Copy) -> int:
    size: int = copy.tiling.rows * copy.tiling.columns * copy.cell
    return size


def _streams(copy: Copy, run_bytes: int) -> bool:
    return _result_bytes(copy) >= copies.STREAMED_BYTES and run_bytes >= copies.STREAMED_RUN_BYTES


def _are_elements(copy: Copy) -> bool:
    extent, strides = copy.nest.inner
    return copy.cell in (1, 2, 4, 8) and (strides[SELECTION] == copy.cell or extent == 1)


def _step(
    kernel: Callable[..., None],
    copy: Copy,
    *arguments: object,
    pieces: int = 1,
    streams: bool = False,
) -> Step:
    rows, columns = copy.tiling.rows, copy.tiling.columns
    work = rows * columns * (copy.cell + CELL_WORK)
    if copy.fold.columns:  # each short row brings lines of its own
        lines = smaller(abs(copy.fold.row_stride), copy.fold.columns * CACHE_LINE)
        work += rows * columns // copy.fold.columns * lines
    step = Step.of(kernel, copy, *arguments, groups=copy.tiling.tiles * pieces, work=work)
    note = "{:,} x {:,} cells of {:,} bytes" + ", streamed" * streams
    return step.noting(note, rows, columns, copy.cell)


def _plain_copies(
    kernel: Callable[..., None], copy: Copy, target: Target, run_bytes: int, *arguments: object
) -> Step:
    """For kernels that locate nothing cell by cell."""
    rows, columns = copy.tiling.rows, copy.tiling.columns
    work = _result_bytes(copy) + 2 * rows * CELL_WORK
    tiling = Tiling.in_order(rows, columns, task_work(work) // copy.cell)
    streams = _streams(copy, run_bytes) and _result_bytes(copy) > copies.kept_bytes(target)
    return Step.of(kernel, copy.nest, tiling, *arguments, streams, groups=tiling.tiles, work=work)


def _rotation(copy: Copy, target: Target) -> Step | None:
    nest, cell = copy.nest, copy.cell
    if len(nest.column_terms) != 1 or nest.column_terms[0].mode not in ROLLING_MODES:
        return None
    if nest.inner.strides != (0, cell, 0, 1) or nest.column_terms[0].axes[0].strides != (cell,):
        return None
    if cell >= PIECE_BYTES[1] or copy.fold.columns:
        return None
    return _plain_copies(cpu.rotate_rows, copy, target, nest.inner.extent * cell // 2, cell)


def _filling(copy: Copy, target: Target) -> Step | None:
    nest = copy.nest
    if nest.column_terms or nest.rows > 1 or nest.inner.strides[X] or copy.fold.columns:
        return None
    if not _are_elements(copy) or nest.inner.extent == 1:
        return None
    return _plain_copies(cpu.fill_elements, copy, target, _result_bytes(copy), Type.raw(copy.cell))


def _permutation(copy: Copy, target: Target) -> Step | None:
    nest, lanes = copy.nest, target.lanes(_WORD)
    if not (target.isa == "avx512" and _are_elements(copy) and copy.cell == _WORD.bytes):
        return None
    if not nest.picks_from_a_row(copy.cell) or copy.fold.columns or nest.inner.extent < lanes:
        return None
    limit = nest.column_terms[0].limit
    if limit > 2 * lanes * MAX_TABLE_PARTS:
        return None
    parts = Fixed(1 if limit <= 2 * lanes else MAX_TABLE_PARTS)
    return _step(cpu.permute_elements, copy, _WORD, parts)


def _squares(nest: Nest, cell: int, fill: Fill | None, target: Target) -> Step | None:
    """Register transposes. They need the nest as it was before its short rows were folded."""
    if fill is not None or cell not in (1, 2, 4, 8) or nest.inner.strides[SELECTION] != cell:
        return None
    type, columns = Type.raw(cell), nest.inner.extent
    side = square_side(target, type)
    shared = [loop for loop in nest.outer if not any(loop.strides[FIRST_TERM:])]
    for down in shared:
        if down.strides[X] == cell and smaller(down.extent, columns) >= side:
            is_aliased = down.strides[SELECTION] % ALIASED_STRIDE == 0
            run = smaller(down.extent, ALIASED_RUN if is_aliased else DOWN_RUN)
            return _square_step(cpu.transpose_elements, nest, down, type, side, run, 3 * cell)
    if not shared or not nest.picks_from_a_row(cell):
        return None
    down, side, limit = shared[-1], smaller(side, TABLE_SIDE), nest.column_terms[0].limit
    fits = limit <= smaller(cpu.TABLE_BYTES // (side * cell), TABLE_WASTE * columns)
    if not fits or smaller(down.extent, columns, limit) < side:
        return None
    work = ceil_div((2 * columns + limit) * cell, columns)
    rows = task_work(nest.rows * columns * work) // (smaller(columns, BLOCK) * work)
    run = smaller(ceil_div(rows + 1, side) * side, down.extent)
    return _square_step(cpu.look_up_columns, nest, down, type, side, run, work)


def _square_step(
    kernel: Callable[..., None], nest: Nest, down: Loop, type: Type, side: int, run: int, work: int
) -> Step:
    """A task takes `run` turns of `down`, over a tile of the others. `work` is an element's."""
    others = [loop for loop in nest.outer if loop is not down]
    nest = nest._replace(outer=tuple(others) or (Loop(1, (0,) * len(down.strides)),))
    rows, columns = nest.rows, nest.inner.extent
    total = rows * columns * down.extent * work
    tiling = Tiling.in_order(rows, columns, task_work(total) // (run * work), CACHE_LINE)
    same_columns = nest.repeats_columns * at_least(BLOCK, tiling.tile_columns)
    copy = Copy(nest, tiling, type.bytes, BLOCK, Fold(), same_columns, 0, 0, None)
    groups = tiling.tiles * ceil_div(down.extent, run)
    return Step.of(kernel, copy, type, Fixed(side), down, run, groups=groups, work=total)


def _striding(copy: Copy) -> Step | None:
    nest = copy.nest
    if nest.column_terms or copy.fold.columns or copy.fill is not None or not _are_elements(copy):
        return None
    is_reversed = nest.inner.strides[X] == -copy.cell
    return _step(cpu.step_through_rows, copy, Type.raw(copy.cell), is_reversed)


def _picking(copy: Copy) -> Step | None:
    nest = copy.nest
    if not (_are_elements(copy) and nest.picks_from_a_row(copy.cell)) or copy.fold.columns:
        return None
    (term,), reuse = nest.column_terms, copy.tiling.tile_rows if copy.same_columns else 1
    is_plain = not term.swapped and nest.inner.strides[term.stream] == term.type.bytes
    if not is_plain or term.mode not in ("raise", "clip", "skip") or nest.reach > PICKED_BYTES:
        return None
    if smaller(reuse, nest.rows) >= OFFSET_REUSE:
        return None
    return _step(cpu.pick_elements, copy, Type.raw(copy.cell))


def _elements(copy: Copy) -> Step | None:
    return _step(cpu.gather_elements, copy, Type.raw(copy.cell)) if _are_elements(copy) else None


def _short_rows(copy: Copy) -> Step | None:
    if copy.cell > SHORT_ROW_BYTES:
        return None
    width = 1 << larger(0, (copy.cell - 1).bit_length() - 1)
    return _step(cpu.copy_short_rows, copy, Fixed(width))


def _rows(copy: Copy, target: Target) -> Step:
    nest, cell, size = copy.nest, copy.cell, _result_bytes(copy)
    streams, piece, cached_shares = _streams(copy, cell), PIECE_BYTES[1], SHARES
    if streams:
        read = smaller(size, (nest.reach + cell) * nest.rows) if nest.column_terms else size
        cached_shares = SHARES * larger(0, copies.kept_bytes(target) - read) // size
        if len(nest.column_terms) == 1 and nest.inner.extent > nest.column_terms[0].limit:
            reused = REUSED_BYTES // nest.column_terms[0].limit
            piece = smaller(larger(reused, PIECE_BYTES[0]), piece)
    if cell >= copies.BLOCK_MOVE_BYTES:
        copy = copy._replace(ahead=int(streams))
    count = 1 if copy.fill is not None else larger(1, cell // piece)
    piece = cell // count & -CACHE_LINE
    if count > 1:
        cells = task_work(size) // piece
        copy = copy._replace(tiling=Tiling.in_order(nest.rows, nest.inner.extent, cells))
    arguments = (Pieces(count, piece) if count > 1 else None, cached_shares if streams else None)
    return _step(cpu.copy_rows, copy, *arguments, pieces=count, streams=streams)
