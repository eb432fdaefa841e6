"""The default schedule: a register tile from the cost model, inside blocks for the caches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stook.dense.loops import GROUP, A, Axis, B, Contraction, size_of
from stook.dense.schedule.api import Directive
from stook.dense.schedule.costs import TileShape, ranked_tiles, work_of
from stook.ir import Target, at_least, larger, smaller
from stook.primitives.loops import MIN_TASK_WORK, ceil_div
from stook.runtime.cpu.threads import get_num_threads

# A visit to a tile should sum enough to repay loading and storing it,
DEPTH_BYTES = 4096
# over a block of `b` that stays in half of a small second cache,
BLOCK_BYTES = 256 << 10
# for enough rows to repay fetching it.
BLOCK_ROWS = 192
# A `b` that is read where it lies, from beyond the cache, is read so many rows abreast.
STREAMED_DEPTH = 64
# Under a row or two of `a`, or from beyond the last cache, only bandwidth counts: few rows, each
# read in runs as long as can be.
SWEPT_DEPTH, SWEPT_ROWS, SWEPT_BYTES = 8, 2, 16 << 20
# So too if its rows are a multiple of this apart: they share a set of the first cache's 8 ways.
_WAY_BYTES = 4096
# From this many rows on, a copy of `b` in panels repays itself. Each task makes its own, in its
# first cache, unless the rows are so many that tasks would repeat each other's.
STAGING_ROWS, PACKING_ROWS = 9, 257
PANEL_BYTES = 32 << 10
# A transposed `a` has a cache line for each term. It is packed if this many columns will use it;
# otherwise a visit is kept so short that the next tile finds those lines in the first cache.
PACKING_COLUMNS, ACROSS_DEPTH = 192, 192
# Sums this long repay turning their results around, and with so many terms for each row of the
# result, that costs less than packing a transposed `b`.
MIRRORING_DEPTH, MIRRORING_TERMS = 256, 6
# A `b` this small stays in the first cache, however its rows are spaced.
RESIDENT_BYTES = 32 << 10
# So few rows have tiles of their own, and read a transposed `b` as it lies, along the sum. More
# rows all get one tile, so that a changing batch does not compile. So do any under a small `b`,
# and all but a single row under a `b` that stays in the second cache, and an image's pixels.
FEW_ROWS = 8
SMALL_BYTES = 64 << 10
# The innermost loop is unrolled to hide its own upkeep. Any longer, and LLVM spills as it reorders.
MAX_UNROLL, UNROLLED_FMAS = 4, 48
# But a tap's few terms are written out whole, up to this many: entering a loop would take as long.
WHOLE_FMAS = 144
# Threads that all read a `b` this small share out the rows, and so keep theirs from layer to layer.
SHARED_BYTES = 640 << 10
_TASKS_PER_THREAD = 8
_VARYING_VECTORS = (2, 4)  # across a tile: one wastes little of a short row, one is the fastest
_STREAMED_ROWS = 6  # of a matrix times a vector: they and the vector fit one set of the first cache
_INNER_DEPTH = 4  # blocks: each visit to such a tile ends by adding up every vector's lanes


class Choice(NamedTuple):
    """`form` is as for `ranked_tiles`, or "transposed": "outer" with the vectors along the rows."""

    form: str
    shape: TileShape


def choices(contraction: Contraction, target: Target, will_be_packed: bool = False) -> list[Choice]:
    """Best first."""
    form, lanes = _form(contraction, target, will_be_packed), target.lanes(contraction.type)
    rows, columns = contraction.rows.extent, contraction.columns.extent
    if form == "transposed":
        rows, columns = columns, rows
    if form != "inner":
        lanes = smaller(lanes, 1 << columns.bit_length() - 1)
    matrices = size_of(axis for axis in contraction.batches if axis.moves(B))
    size, few = matrices * contraction.depth * columns * contraction.dtype.itemsize, None
    is_even = len(contraction.rows.parts) == 1
    has_own_tile = rows <= FEW_ROWS and (
        form != "outer" or (is_even and size > (BLOCK_BYTES if rows > 1 else SMALL_BYTES))
    )
    if has_own_tile:
        few = rows if rows <= 2 else 4
    if form == "inner" and few is None and columns == 1:
        few = _STREAMED_ROWS
    shapes = ranked_tiles(few, columns, lanes, "outer" if form == "transposed" else form, target)
    if contraction.columns_vary:
        shapes = [shape for shape in shapes if shape.vectors in _VARYING_VECTORS] or shapes
    return [Choice(form, shape) for shape in shapes]


def _form(contraction: Contraction, target: Target, will_be_packed: bool) -> str:
    if contraction.is_depthwise:
        return "depthwise"
    if will_be_packed:
        return "outer"
    rows, columns, last = contraction.rows, contraction.columns, contraction.axes[-1]
    is_contiguous, lanes = contraction.is_contiguous, target.lanes(contraction.type)
    is_narrow = columns.extent <= lanes // 2
    is_along_sum = is_contiguous(last, A) and is_contiguous(last, B) and last.extent >= 2 * lanes
    is_short = rows.extent <= FEW_ROWS and not is_contiguous(columns, B)
    if is_along_sum and (is_narrow or is_short):
        return "inner"
    is_matrix = len(contraction.reductions) == len(rows.parts) == 1
    if is_narrow and is_matrix and is_contiguous(rows, A) and rows.extent >= lanes:
        return "transposed"
    return "outer"


def supply(contraction: Contraction) -> str:
    """How `b` best reaches vectors along its columns: "packed", "staged" or "in place"."""
    if contraction.columns.extent > 1 and not contraction.is_contiguous(contraction.columns, B):
        return "packed"
    if contraction.depth * abs(contraction.axes[-1].strides[B]) <= RESIDENT_BYTES:
        return "in place"
    rows = contraction.rows.extent
    if contraction.is_in_parts and rows >= STAGING_ROWS:
        return "staged"
    if rows * size_of(axis for axis in contraction.batches if not axis.moves(B)) >= PACKING_ROWS:
        return "packed"
    return "staged" if rows >= STAGING_ROWS else "in place"


def packs_a(contraction: Contraction) -> bool:
    """Whether enough columns use `a` to repay packing it, should it lie badly."""
    # Packing a convolution's image would repeat each pixel for every tap.
    is_matrix = len(contraction.reductions) == len(contraction.rows.parts) == 1
    return (
        is_matrix and contraction.columns.extent >= PACKING_COLUMNS and not contraction.is_in_parts
    )


def is_better_mirrored(contraction: Contraction) -> bool:
    """Whether a large operand is better read as the other one, with the result transposed."""
    rows, columns, depth = contraction.rows, contraction.columns, contraction.depth
    if len(rows.parts) > 1 or contraction.margins is not None or contraction.is_depthwise:
        return False
    longer = larger(rows.extent, columns.extent)
    if depth < MIRRORING_DEPTH or depth * longer * contraction.dtype.itemsize <= BLOCK_BYTES:
        return False
    if rows.extent >= 2 * columns.extent:  # a transposed `a` is staged as `b`
        return contraction.lies_across(A) and columns.extent < PACKING_COLUMNS
    # A transposed `b` needs no packing as `a`.
    most = smaller(columns.extent // 2, depth // MIRRORING_TERMS, PACKING_ROWS)
    is_along_sum = contraction.is_contiguous(contraction.axes[-1], B)
    is_widened = contraction.element(B).bytes < contraction.dtype.itemsize
    return is_along_sum and not is_widened and FEW_ROWS < rows.extent <= most


def interleaved_groups(contraction: Contraction) -> Axis | None:
    """Groups of channels that lie within each pixel, and so share its cache lines."""
    reach = abs(contraction.rows.strides[A])
    groups = (axis for axis in contraction.batches if axis.name == GROUP)
    return next((axis for axis in groups if abs(axis.strides[A]) < reach), None)


def groups_in_a_task(contraction: Contraction) -> int:
    """If all their weights stay in the cache, a tile's pixels go through every group in turn."""
    groups = interleaved_groups(contraction)
    if groups is None or supply(contraction) == "staged":
        return 1
    weights = contraction.depth * contraction.columns.extent * contraction.dtype.itemsize
    return groups.extent if groups.extent * weights <= BLOCK_BYTES else 1


def is_streamed(contraction: Contraction) -> bool:
    """Whether `b`, left where it lies, comes from beyond the second cache."""
    size = contraction.depth * contraction.columns.extent * contraction.dtype.itemsize
    return size > BLOCK_BYTES and not contraction.is_depthwise


def _rows_collide(contraction: Contraction) -> bool:
    """Whether the rows of `b` share sets of the first cache, and are long enough to sweep."""
    row_bytes = contraction.columns.extent * contraction.element(B).bytes
    return contraction.axes[-1].strides[B] % _WAY_BYTES == 0 and row_bytes >= _WAY_BYTES


def blocked(
    contraction: Contraction, choice: Choice, source: str, quarters: int = 4
) -> list[Directive]:
    """parallel (batches, blocks of columns and of rows): blocks of the sum: tiles: the sum.

    A block of the sum is so many `quarters` of its usual length.
    """
    (form, (m, n, lanes)), size = choice, contraction.dtype.itemsize
    rows, columns = contraction.rows, contraction.columns
    if form == "transposed":
        rows, columns = columns, rows
    width = n if form == "inner" else n * lanes
    is_staged = form == "outer" and source == "staged"
    is_in_place = form == "outer" and source == "in place"
    streams = form == "transposed" or (is_in_place and is_streamed(contraction))
    is_far = contraction.depth * columns.extent * size * size_of(contraction.batches) > SWEPT_BYTES
    collides = is_in_place and _rows_collide(contraction)
    sweeps = streams and (
        larger(rows.extent, m) <= SWEPT_ROWS or (is_far and rows.extent <= m) or collides
    )
    if streams:
        most = SWEPT_DEPTH if sweeps else STREAMED_DEPTH
    elif is_staged:
        most = PANEL_BYTES // (width * size)
    else:
        most = DEPTH_BYTES // size * (_INNER_DEPTH if form == "inner" else 1)
    is_across = form == "outer" and contraction.lies_across(A) and not packs_a(contraction)
    if is_across:
        most = smaller(most, ACROSS_DEPTH)
    most = smaller(most, contraction.longest_chain or most)
    directives, outside, inside, depth = _cut_sum(contraction, choice, most * quarters // 4)

    block_bytes = BLOCK_BYTES // 2 if is_across else BLOCK_BYTES  # to leave room for `a`
    block_columns = larger(block_bytes // (depth * size * width), 1)
    block_rows = ceil_div(PACKING_ROWS if is_staged else BLOCK_ROWS, m)
    if contraction.is_in_parts:  # the parts are the tasks
        block_rows, block_columns = rows.extent, columns.extent
    sides = (rows, m, block_rows), (columns, width, block_columns)
    tiles = _block(
        contraction,
        sides,
        lanes,
        is_staged,
        1 if sweeps or contraction.is_in_parts else _TASKS_PER_THREAD,
    )
    r, c = rows.name, columns.name
    for name, edge, count in ((r, m, tiles[0]), (c, width, tiles[1])):
        directives.append(("split", name, f"{name}_tile", f"{name}i", edge))
        directives.append(("split", f"{name}_tile", f"{name}_block", f"{name}_tile", count))
    batches = [axis.name for axis in contraction.batches if not axis.name.startswith("(")]
    blocks = [f"{c}_block", f"{r}_block"]
    if source == "packed" and contraction.size(B) * size <= SHARED_BYTES:
        blocks.reverse()
    threaded = [*batches, *blocks]
    # The operand that comes from further away is the one to use again at once.
    crossing = [f"{r}_tile", f"{c}_tile"]
    if streams or is_staged or (form == "inner" and columns.extent > rows.extent):
        crossing.reverse()
    order = [*threaded, *outside, *crossing, *inside, f"{r}i", f"{c}i"]
    directives += [("reorder", *order), ("parallel", *threaded), ("unroll", f"{r}i", f"{c}i")]
    return [*directives, ("vectorize", inside[-1] if form == "inner" else f"{c}i", lanes)]


def _cut_sum(
    contraction: Contraction, choice: Choice, most: int
) -> tuple[list[Directive], list[str], list[str], int]:
    """The reductions outside the tiles, those inside, and the terms in one visit to a tile."""
    reductions, depth = contraction.reductions, 1
    if choice.form == "depthwise" and contraction.depth <= most:
        names = [axis.name for axis in reductions]
        short = [axis.name for axis in reductions if 1 < axis.extent <= MAX_UNROLL]
        return [("unroll", *short)] if short else [], [], names, larger(contraction.depth, 1)
    cut = len(reductions) - 1
    while cut > 0 and depth * reductions[cut].extent <= most:
        depth, cut = depth * larger(reductions[cut].extent, 1), cut - 1
    name, extent = reductions[cut].name, larger(reductions[cut].extent, 1)
    turns = ceil_div(extent, ceil_div(extent, most // depth))
    directives: list[Directive] = [("split", name, f"{name}_block", name, turns)]
    outside = [*(axis.name for axis in reductions[:cut]), f"{name}_block"]
    inside = [axis.name for axis in reductions[cut:]]
    if choice.form != "depthwise":
        last = inside[-1]
        factor = (
            choice.shape.lanes if choice.form == "inner" else _unroll(contraction, choice.shape)
        )
        directives.append(("split", last, last, f"{last}i", factor))
        directives += [("unroll", f"{last}i")] * (choice.form != "inner")
        inside.append(f"{last}i")
    return directives, outside, inside, depth * turns


def _unroll(contraction: Contraction, shape: TileShape) -> int:
    fmas, terms = shape.rows * shape.vectors, contraction.axes[-1].extent
    # Around lines that may point at the padding's zeros, LLVM spills a longer body.
    is_tap = terms < contraction.depth and contraction.margins is None
    if is_tap and 1 < terms <= WHOLE_FMAS // fmas:
        return terms
    return MAX_UNROLL if fmas * MAX_UNROLL <= UNROLLED_FMAS else MAX_UNROLL // 2


def _block(
    contraction: Contraction,
    sides: Sequence[tuple[Axis, int, int]],
    lanes: int,
    is_staged: bool,
    tasks_per_thread: int,
) -> list[int]:
    """The tiles in a task along each (axis, tile's edge, most tiles). No sum depends on them."""
    tiles = [ceil_div(axis.extent, edge) for axis, edge, _ in sides]
    blocks = [ceil_div(count, most) for count, (_, _, most) in zip(tiles, sides, strict=True)]
    affordable = work_of(size_of(contraction.axes), lanes) // (2 * MIN_TASK_WORK)
    threads, batches = (
        get_num_threads(),
        size_of(contraction.batches) // groups_in_a_task(contraction),
    )
    most = tasks_per_thread * threads if threads > 1 else 0
    wanted = smaller(affordable, most)
    for _ in range(most.bit_length()):  # halve the longer blocks, while there are too few tasks
        can_halve = [at_least(tiles[i] - 1, blocks[i]) for i in range(2)]
        height, width = (can_halve[i] * sides[i][0].extent * blocks[1 - i] for i in range(2))
        is_wider = at_least(width - 1, 0 if is_staged else height)
        are_few = at_least(wanted - 1, batches * blocks[0] * blocks[1])
        for i, is_longer in enumerate((1 - is_wider, is_wider)):
            blocks[i] = smaller(blocks[i] << are_few * is_longer, tiles[i])
    return [ceil_div(count, parts) for count, parts in zip(tiles, blocks, strict=True)]
