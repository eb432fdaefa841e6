"""Some rows, or some columns, of every member. The patterns have no blocks.

Rows are runs of entries, so their time follows the result. Columns take a pass over all entries.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stook.core import intake
from stook.core.operation import Array, NDArray, Shaped, Site
from stook.ir import I64, Address, Builder, Size, Step
from stook.primitives.loops import at_most
from stook.primitives.scan import plan_scan
from stook.primitives.sort import Keys
from stook.sparse.convert.assembly import reformatted
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Format, Matrices
from stook.sparse.pattern.pattern import Frame, Pattern
from stook.sparse.pattern.structure import ROW_WORK, PatternOperation, Span, Structure, plan_span
from stook.sparse.select.filter import Rule, filtered
from stook.sparse.select.runs import EXCERPT

_AHEAD = 32  # rows
TABLE_SHARE = 8  # with more columns than this for each entry, a search costs less than a table


class Choice(NamedTuple):
    """Some of the rows, or columns, of every member."""

    positions: NDArray | range  # in each member; in a packed stack, through the members end to end
    lengths: NDArray | None = None  # how many each member of a packed stack keeps

    @property
    def listed(self) -> NDArray:
        some = self.positions
        return np.arange(some.start, some.stop, some.step) if isinstance(some, range) else some


class RowRuns(PatternOperation[tuple[Layout, int]]):
    """Where some rows start if they lie end to end with at most so many entries each; where they
    start now; and how long they are now. A last column has the total.
    """

    name = "sparse_row_runs"
    measures = True

    def result(self, how: tuple[Layout, int], operands: Sequence[Shaped]) -> Shaped:
        return Shaped((3, operands[0].shape[0] + 1), kinds.INT64)

    def program(self, how: tuple[Layout, int], site: Site) -> list[Step]:
        (rows, *arrays), out, target = site.operands, site.result.buffer, site.target
        arguments = (Structure.of(how[0], arrays), Keys.of(rows, 0), how[1], out)
        work = rows.size * 2 * ROW_WORK
        return [
            *plan_span(measure_rows, *arguments, count=rows.size + 1, work=work, target=target),
            *plan_scan(out, rows.size, I64, site.scratch, target),
        ]


def measure_rows(
    k: Builder, span: Span, s: Structure, rows: Keys, most: Size, out: Address
) -> None:
    new, old, lengths = (out.of(I64).at(n * span.count) for n in range(3))
    first, last = span.bounds(k)
    for position in k.range(first, k.min(last, rows.count)):
        if not k.target.is_gpu:
            s.offsets.of(s.type).at(
                rows.read(k, k.min(position + _AHEAD, rows.count - 1))
            ).prefetch()
        row = at_most(k, rows.read(k, position), s.all_rows - 1)
        begin, end = s.offset(k, row), s.offset(k, row + 1)
        length = k.max(end - begin, 0)
        new[position], old[position], lengths[position] = k.min(length, most), begin, length
    with k.when((first < last) & (last == span.count)):
        old[rows.count], lengths[rows.count] = 0, 0


_ROW_RUNS = RowRuns()


def without_blocks(name: str, a: Matrices) -> Matrices:
    if not a.pattern.layout.block:
        return a
    kinds.need_cpu(name, a.values)
    return reformatted(name, a, Format(a.by_columns, ()))


def row_runs(name: str, pattern: Pattern, rows: NDArray, most: int = 2**62) -> Array:
    return _ROW_RUNS(name, (pattern.layout, most), pattern.placed(rows), *pattern.arrays)


def take_rows(name: str, a: Matrices, choice: Choice) -> Matrices:
    """Those of the pattern, which in CSC are a user's columns."""
    pattern, layout, some = a.pattern, a.pattern.layout, choice.positions
    if isinstance(some, range) and some.step == layout.members == 1:
        return _row_range(a, some)
    rows = choice.listed
    if pattern.frame.starts is not None and choice.lengths is not None:
        tops = np.append(0, choice.lengths).cumsum()
        frame = Frame.packed(np.stack([tops, pattern.frame.starts[1]]), ())
    else:
        frame = Frame.of(name, layout.members, (len(rows), layout.columns), (), False)
        if layout.members != 1:
            rows = (np.arange(layout.members)[:, None] * layout.rows + rows).reshape(-1)
    return rows_at(name, a, rows, frame)


def rows_at(name: str, a: Matrices, rows: NDArray, frame: Frame) -> Matrices:
    """The stack's `rows`, end to end."""
    runs, values = row_runs(name, a.pattern, rows), kinds.carried(a.values)
    count = int(runs[0, -1])
    indices, moved = EXCERPT(name, (count, not values), runs, a.pattern.indices, *values)
    offsets = runs[0].astype(frame.layout.index_dtype(count))  # a copy: runs is freed
    return a.on(Pattern.of(frame, offsets, indices), kinds.delivered(a.values, moved))


def _row_range(a: Matrices, rows: range) -> Matrices:
    """Neighbouring rows of one matrix."""
    offsets = a.pattern.offsets[rows.start : rows.stop + 1]
    first, last = int(offsets[0]), int(offsets[-1])
    frame = Frame(Layout.uniform(1, len(rows), a.pattern.layout.columns))
    pattern = Pattern.of(frame, offsets - first, a.pattern.indices[first:last].copy())
    return a.on(pattern, intake.copy(a.values[first:last]))


def take_columns(name: str, a: Matrices, choice: Choice) -> Matrices:
    """Those of the pattern. Where a filter is not enough, they are the rows of its transpose."""
    pattern, layout, wanted = a.pattern, a.pattern.layout, choice.positions
    if layout.is_packed:
        return _by_transpose(name, a, choice)
    frame = Frame.of(name, layout.members, (layout.rows, len(wanted)), (), False)
    if isinstance(wanted, range) and wanted.step == 1:
        return filtered(name, a, frame, Rule("range", wanted.start, len(wanted)), pattern.indices)
    wanted = choice.listed
    if layout.columns > TABLE_SHARE * (pattern.count + len(wanted)) or len(wanted) > layout.columns:
        used, wanted = np.unique(wanted, return_inverse=True)
        return _by_transpose(name, _searched(name, a, used), Choice(wanted))
    table = np.full(layout.columns, -1, pattern.indices.dtype)
    table[wanted] = numbers = np.arange(len(wanted), dtype=table.dtype)
    is_rising, own = (wanted[1:] > wanted[:-1]).all(), table[wanted]
    sorts = not (is_rising or intake.is_on_device(a.values) or (own != numbers).any())
    b = filtered(name, a, frame, Rule("table", 0, len(wanted), sorts), pattern.placed(table))
    return b if is_rising or sorts else _by_transpose(name, b, Choice(own))


def _by_transpose(name: str, a: Matrices, choice: Choice) -> Matrices:
    turned = reformatted(name, a, Format(not a.by_columns, ()))
    return reformatted(name, take_rows(name, turned, choice), a.format)


def _searched(name: str, a: Matrices, columns: NDArray) -> Matrices:
    """The rising `columns`, with no table: each entry is looked for in a row that holds them."""
    pattern, layout = a.pattern, a.pattern.layout
    frame = Frame(Layout.uniform(1, 1, layout.columns))
    row = Pattern.of(frame, np.array([0, len(columns)]), columns).moved(pattern.placed)
    numbers = row.find(kinds.zeros(name, pattern.indices, (pattern.count,)), pattern.indices)
    renumbered = a.on(Pattern.of(pattern.frame, pattern.offsets, numbers), a.values)
    return take_columns(name, renumbered, Choice(range(len(columns))))
