"""Joining matrices along an axis that they have."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stook.core.arguments import as_int, check_axis
from stook.core.operation import Array, Shape, Shaped, Site
from stook.ir import I32, I64, Address, Builder, Size, Step, Value
from stook.primitives.sort import Cargo
from stook.sparse.convert.assembly import reformatted
from stook.sparse.convert.stacks import end_to_end, member_shapes, stacked
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Format, Matrices, untraced
from stook.sparse.pattern.pattern import Frame, Pattern, Sizes
from stook.sparse.pattern.structure import (
    ROW_WORK,
    PatternOperation,
    Span,
    Structure,
    cargo_of,
    plan_span,
)
from stook.sparse.select.members import members_at


@untraced
def concatenated(name: str, parts: Sequence[Matrices], axis: Any) -> Matrices:
    """In the format of the first.

    The parts' members are laid end to end, and put in order. Along the compressed axis, those that
    belong together are then one matrix already. Along the other, their rows take turns.
    """
    if not parts:
        raise ValueError(f"{name}: there must be at least one matrix")
    first, rank = parts[0], len(parts[0].batch)
    axis = check_axis(name, as_int(name, "axis", axis), len(first.shape))
    _check_fit(name, parts, axis)
    # Blocks need only divide the result, so they stay only if all the parts have them.
    block = first.format.block if len({part.format.block for part in parts}) == 1 else ()
    format = Format(first.by_columns, block)
    parts = [reformatted(name, part, format) for part in parts]
    batch, sizes = _joined_shape(parts, axis)
    frame = Frame.of(name, math.prod(batch), sizes, format.block, format.by_columns)
    if axis == rank + 1 - format.by_columns:
        offsets, indices, values = _side_by_side(name, parts, frame)
    elif math.prod(batch[:axis]) <= 1:  # the members are in order
        offsets, indices, values = end_to_end(name, parts, frame)
    else:
        offsets, indices, values = _by_turns(name, parts, axis)
    joined = Matrices(Pattern.of(frame, offsets, indices), values, batch, format.by_columns)
    return reformatted(name, joined, first.format)


def _check_fit(name: str, parts: Sequence[Matrices], axis: int) -> None:
    first = parts[0]
    if axis >= len(first.batch) + 2:
        raise ValueError(f"{name}: axis {axis} is dense; join the values, and use with_values")
    for number, part in enumerate(parts):
        kinds.need_cpu(name, part.values)
        one, other = (each.shape[:axis] + each.shape[axis + 1 :] for each in (first, part))
        if one != other or (len(part.batch), part.is_packed) != (len(first.batch), first.is_packed):
            raise ValueError(
                f"{name}: array {number} has shape {part.shape} and the first has {first.shape}, "
                f"but they may differ only on axis {axis}"
            )
        if first.is_packed and axis:
            sizes = [member_shapes(each)[:, 2 - axis] for each in (first, part)]
            if (unfit := np.flatnonzero(sizes[0] != sizes[1])).size:
                raise ValueError(
                    f"{name}: in member {unfit[0]}, array {number} has {sizes[1][unfit[0]]} on "
                    f"axis {3 - axis}, but the first has {sizes[0][unfit[0]]}"
                )


def _joined_shape(parts: Sequence[Matrices], axis: int) -> tuple[Shape, Sizes]:
    """The result's batch, and its members' sizes."""
    first = parts[0]
    if not first.is_packed:
        shape = [*first.batch, *first.largest]
        shape[axis] = sum(part.shape[axis] for part in parts)
        return tuple(shape[:-2]), (shape[-2], shape[-1])
    if axis == 0:
        return (sum(part.batch[0] for part in parts),), member_shapes(*parts)
    sizes = member_shapes(first)
    exact = sum(member_shapes(part)[:, axis - 1].astype(object) for part in parts)
    sizes[:, axis - 1] = np.minimum(exact, np.iinfo(np.int64).max)  # which a frame refuses
    return first.batch, sizes


def _by_turns(name: str, parts: Sequence[Matrices], axis: int) -> tuple[Array, Array, Array]:
    """For each place on the batch axes before `axis`, every part's members in turn."""
    starts = np.cumsum([0, *(math.prod(part.batch) for part in parts)])
    places = math.prod(parts[0].batch[:axis])
    ids = np.hstack([np.arange(*pair).reshape(places, -1) for pair in itertools.pairwise(starts)])
    whole = members_at(stacked(name, parts, is_packed=True), ids.reshape(-1), (ids.size,))
    return whole.pattern.offsets, whole.pattern.indices, whole.values


def _side_by_side(name: str, parts: Sequence[Matrices], frame: Frame) -> tuple[Array, Array, Array]:
    old_offsets, indices, values = end_to_end(name, parts, frame)
    offsets = np.zeros(frame.layout.all_rows + 1, indices.dtype)
    for part in parts:
        offsets += part.pattern.offsets
    members = np.arange(frame.layout.members + 1)
    lefts = np.array([part.pattern.frame.first(1, members) for part in parts])
    operands = (
        old_offsets,
        lefts,
        *Pattern(frame, offsets, indices).arrays,
        *kinds.carried(values),
    )
    indices, moved = _INTERLEAVING(name, frame.layout, *operands)
    return offsets, indices, kinds.delivered(values, moved)


class Interleaving(PatternOperation[Layout]):
    """The indices of rows that take turns, and their values or else old positions.

    The operands are the parts' offsets end to end; for each part, its members' first columns; the
    result's arrays, but with the parts' indices; and perhaps values.
    """

    name = "sparse_interleaving"

    def results(self, layout: Layout, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        indices, values = operands[3], operands[2 + layout.arrays :]
        return indices, values[0] if values else indices

    def program(self, layout: Layout, site: Site) -> list[Step]:
        (old_offsets, lefts, *arrays), (indices, moved) = site.operands, site.results
        out = Structure.of(layout, arrays)
        old, out = out._replace(offsets=old_offsets.buffer), out._replace(indices=indices.buffer)
        arguments = (
            old,
            lefts.shape[0],
            lefts.buffer,
            out,
            cargo_of(arrays[layout.arrays :], moved),
        )
        count, work = (
            out.count + out.all_rows,
            2 * (indices.nbytes + moved.nbytes) + old_offsets.size * ROW_WORK,
        )
        return plan_span(interleave_rows, *arguments, count=count, work=work, target=site.target)


def interleave_rows(
    k: Builder,
    span: Span,
    old: Structure,
    parts: Size,
    lefts: Address,
    out: Structure,
    cargo: Cargo,
) -> None:
    (top, bottom), widest = span.rows(k, out), k.target.lanes(I32)
    place, last = k.var(out.offset(k, top)), out.offset(k, bottom)

    def move(begin: Value, end: Value, left: Value, lanes: int) -> None:
        for entry in k.range(begin, end, lanes):
            indices = old.indices.of(old.type).at(entry).load(lanes) + left.to(old.type)
            out.indices.of(out.type).at(place + entry - begin).store(indices)
            cargo.out.of(cargo.type).at(place + entry - begin).store(cargo.item(k, entry, lanes))

    for member in out.members_over(k, top, bottom):
        for row, _ in out.filled_rows(k, member):
            left = k.var(0)
            for part in k.range(0, parts):
                begin, end = (old.offset(k, part * out.all_rows + row + n) for n in (0, 1))
                has_room = (end + widest <= old.count) & (place + end - begin + widest <= last)
                with k.when(has_room, likely=True):  # the next row overwrites the excess
                    move(begin, end, left, widest)
                with k.otherwise():
                    move(begin, end, left, 1)
                columns = lefts.of(I64).at(part * (out.members + 1) + member.number)
                place += end - begin
                left += columns[1] - columns[0]


_INTERLEAVING = Interleaving()
