"""Grouped products on OpenCL and CUDA: a work-item for each small tile of results.

A tile's columns are spread across the result, so that neighbouring work-items read and write
neighbouring memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from stook.core.operation import View
from stook.dense.epilogue import Output, dot
from stook.dense.tile import Sizes, add_products, move_up, new_tile, tiles_in
from stook.dense.workspace import Workspace
from stook.ir import Address, Builder, Size, Type, Value
from stook.primitives.chains import chained
from stook.primitives.elements import Element
from stook.primitives.groups import item_each, own_position
from stook.primitives.loops import ceil_div, first_where
from stook.segments.contract import Groups

SIDE = 4  # of a work-item's tile


class _Array(NamedTuple):
    address: Address
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    type: Type

    @staticmethod
    def of(view: View) -> _Array:
        return _Array(view.buffer, view.shape, view.strides, Element.of(view.dtype).type)

    def read(self, *place: Value) -> Value:
        value: Value = (self.address + dot(place, self.strides)).of(self.type).load()
        return value


def plan_rows(work: Workspace, x: View, w: View, groups: Groups, out: Output) -> None:
    _plan(work, multiply_group_tiles, x, w, groups, out, x.shape[0] // SIDE + groups.segments)


def plan_outer(work: Workspace, x: View, y: View, groups: Groups, out: Output) -> None:
    _plan(work, sum_outer_tiles, x, y, groups, out, groups.segments * ceil_div(x.shape[1], SIDE))


def _plan(
    work: Workspace,
    kernel: Callable[..., None],
    a: View,
    b: View,
    groups: Groups,
    out: Output,
    row_tiles: int,
) -> None:
    arrays, across = map(_Array.of, (a, work.typed(b, a.dtype))), ceil_div(b.shape[-1], SIDE)
    count, products = row_tiles * across, a.size * b.shape[-1]
    arguments = *arrays, groups, out, count, across
    work.steps.append(item_each(kernel, *arguments, count=count, target=work.target, work=products))


def multiply_group_tiles(
    k: Builder, x: _Array, w: _Array, groups: Groups, out: Output, count: Size, across: Size
) -> None:
    """Group g's tiles are numbered from offsets[g] // SIDE + g, which leaves room for them all."""

    def of_x(rows: list[Value], term: Value, i: int) -> Value:
        return x.read(rows[i], term)

    def ends_by(tile: Value, group: Value) -> Value:
        return groups.offset(k, group + 1) // SIDE + group >= tile

    for item in own_position(k, count):
        tile = item // across
        group = first_where(k, 0, groups.segments - 1, partial(ends_by, tile))
        first = groups.offset(k, group)
        top, last = first + (tile - group - first // SIDE) * SIDE, groups.offset(k, group + 1)
        with k.when(top < last):
            rows = [groups.entry(k, k.min(top + i, last - 1)) for i in range(SIDE)]
            a, b = partial(of_x, rows), partial(w.read, group)
            sizes = last - top, x.shape[1], w.shape[2]
            for row, column, total in _sums(k, x.type, sizes, item % across, across, a, b):
                out.at(group, groups.entry(k, top + row), column).finish(k, total)


def sum_outer_tiles(
    k: Builder, x: _Array, y: _Array, groups: Groups, out: Output, count: Size, across: Size
) -> None:
    inputs = x.shape[1]

    def of_x(first: Value, top: Value, term: Value, i: int) -> Value:
        return x.read(groups.entry(k, first + term), k.min(top + i, inputs - 1))

    def of_y(first: Value, term: Value, column: Value) -> Value:
        return y.read(groups.entry(k, first + term), column)

    for item in own_position(k, count):
        tile, down = item // across, tiles_in(inputs, SIDE)
        group, top = tile // down, tile % down * SIDE
        first = groups.offset(k, group)
        a, b = partial(of_x, first, top), partial(of_y, first)
        sizes = inputs - top, groups.offset(k, group + 1) - first, y.shape[1]
        for row, column, total in _sums(k, x.type, sizes, item % across, across, a, b):
            out.at(group, top + row, column).finish(k, total)


def _sums(
    k: Builder,
    type: Type,
    sizes: Sizes,
    first: Value,
    step: Value,
    a: Callable[[Value, int], Value],
    b: Callable[[Value, Value], Value],
) -> Iterator[tuple[Value, Value, Value]]:
    """(row, column, sum) of a(term, row) * b(term, column), for columns `step` apart."""
    (rows, depth, columns), tile = sizes, new_tile(k, type, SIDE, SIDE)
    places = [first + j * step for j in range(SIDE)]
    for term in chained(k, [*tile.values()], 0, depth):
        of_b = [b(term, k.min(column, columns - 1)) for column in places]
        add_products(k, tile, partial(a, term), of_b.__getitem__)
    for row in k.range(0, k.min(rows, SIDE)):
        for j, column in enumerate(places):
            with k.when(column < columns):
                yield row, column, tile[0, j].get()
        move_up(tile)
