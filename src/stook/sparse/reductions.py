"""Sums, means and extremes along axes, in which absent entries count as zeros."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core import intake
from stook.core.operation import Array, NDArray, Shape
from stook.elementwise import reductions
from stook.elementwise.api import where
from stook.formula.promotion import floating, rules_for
from stook.indexing.ids import Segments
from stook.indexing.segments import segment_reduce
from stook.sparse.convert.placement import row_totals
from stook.sparse.pattern import kinds
from stook.sparse.pattern.matrices import Matrices, traced, unravelled, untraced

ROWS_AN_ENTRY = 2  # with more, scattering the entries costs less than summing every row


class _Axes(NamedTuple):
    kept: list[int]  # of the batch and the sparse axes; a packed stack keeps just one of them
    dense: list[int]  # those that are reduced, as axes of the cells
    sizes: Shape  # of the batch and the sparse axes; in a packed stack, end to end

    @staticmethod
    def of(name: str, a: Matrices, axis: Any) -> _Axes:
        rank, axes = len(a.batch) + 2, reductions.as_axes(name, axis, len(a.shape))
        kept = [n for n in range(rank) if n not in axes]
        if a.is_packed and kept:
            if kept[0] != 0 or len(kept) == 3:
                raise ValueError(
                    f"{name}: axis is {axis}, but a packed stack is reduced over its members' rows "
                    "(1), their columns (2), both, or everything"
                )
            kept = kept[-1:]
        sizes = (*a.batch, *(a.totals if a.is_packed else a.largest))
        return _Axes(kept, [n - rank + 1 for n in axes if n >= rank], sizes)

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes[n] for n in self.kept)

    def keep_rows(self, a: Matrices) -> bool:
        """Whether there is a result for each row of a pattern without blocks."""
        members = [] if a.is_packed else range(len(a.batch))
        return self.kept == [*members, len(a.batch) + a.by_columns] and not a.format.block

    def terms(self, a: Matrices) -> NDArray:
        """How many places of the batch and the sparse axes each result covers, as floats."""
        if not a.is_packed:
            reduced = [size for n, size in enumerate(self.sizes) if n not in self.kept]
            return np.array(math.prod(map(float, reduced)), float)
        sizes = np.asarray(a.sizes)
        if self.kept in ([1], [2]):
            return np.repeat(sizes[:, 2 - self.kept[0]].astype(float), sizes[:, self.kept[0] - 1])
        areas = sizes.prod(1, dtype=float)
        return np.asarray(areas if self.kept else areas.sum())


@traced
def total(a: Matrices, axis: Any) -> Array:
    """A dense array. A packed stack gives its members' rows, or columns, end to end."""
    axes, dtype = _Axes.of("sum", a, axis), kinds.promoted("sum", a.values)
    dtype = reductions.summed(dtype, rules_for(a.values))
    (kept, dense, sizes), cells = axes, kinds.converted(a.cells, dtype)
    if not kept:
        return reductions.sum(cells, (0, *dense))
    cells = reductions.sum(cells, dense) if dense else cells
    if axes.keep_rows(a) and a.pattern.layout.all_rows <= ROWS_AN_ENTRY * a.pattern.count:
        sums = row_totals("sum", a, cells)
    else:
        sums = segment_reduce(cells, _places_along(a, kept, sizes), math.prod(axes.shape))
    return sums.reshape((*axes.shape, *sums.shape[1:]))


@untraced
def mean(a: Matrices, axis: Any) -> Array:
    axes = _Axes.of("mean", a, axis)
    dtype = floating(kinds.promoted("mean", a.values), rules_for(a.values))
    wide = np.dtype(np.float32) if dtype.itemsize == 2 else dtype  # a half's sum could overflow
    sums = total(a.holding(kinds.converted(a.values, wide)), axis)
    terms = axes.terms(a) * math.prod(a.cells.shape[n] for n in axes.dense)
    terms = _aligned(sums, np.asarray(terms, wide.char.lower()))
    return kinds.converted(kinds.compute("divide", sums, terms), dtype)


@untraced
def extreme(name: str, a: Matrices, axis: Any) -> Array:
    """`name` is "min" or "max"."""
    axes, dtype, cells = _Axes.of(name, a, axis), kinds.promoted(name, a.values), a.cells
    if dtype.kind == "c":
        raise TypeError(f"{name}: {dtype} has no order")
    terms = axes.terms(a)
    if not (terms.all() and all(cells.shape[n] for n in axes.dense)):
        raise ValueError(
            f"{name}: axis is {axis}, along which an array of shape {a.shape} is empty"
        )
    along = reductions.max if name == "max" else reductions.min
    if cells.shape[0] and not axes.kept:
        found = along(cells, (0, *axes.dense))[None]
        is_full = np.array(cells.shape[0] == terms)
    else:
        cells = along(cells, axes.dense) if axes.dense else cells
        if axes.keep_rows(a) and not intake.needs_rules(cells):
            found, offsets = row_totals(name, a, cells), a.pattern.offsets
        else:
            places = Segments(_places_along(a, axes.kept, axes.sizes), math.prod(axes.shape))
            found, offsets = segment_reduce(cells, places, reduce=name), places.offsets
        terms = terms.clip(max=2**62).astype(np.int64)
        is_full = kinds.compute("equal", offsets[1:] - offsets[:-1], _aligned(offsets, terms))
    zero = kinds.zeros(name, found, ())
    found = where(_aligned(found, is_full), found, kinds.compute(f"{name}imum", found, zero))
    return found.reshape((*axes.shape, *found.shape[1:]))


def _aligned(results: Array, array: Array) -> Array:
    """A number for each of the results' first axis, or one for all, to broadcast with them."""
    shape = (*array.shape, *(1,) * (results.ndim - array.ndim))
    return intake.like("sparse", results, array.reshape(shape))


def _places_along(a: Matrices, axes: Sequence[int], sizes: Shape) -> Array:
    """Each cell's flat position in an array that has only these of the sparse axes."""
    strides, stride = [0] * len(sizes), 1
    for axis in reversed(axes):
        strides[axis], stride = stride, stride * sizes[axis]
    *batch, row, column = strides
    is_plain = not (a.is_packed or a.format.block or any(batch))
    if is_plain and a.weights(0, row, column) == (0, 0, 1):
        return a.pattern.indices
    if len(batch) <= 1:
        return a.places(sum(batch), row, column, is_local=not a.is_packed)
    members = unravelled(a.places(1, 0, 0), a.batch)
    return sum(map(operator.mul, members, batch), a.places(0, row, column))
