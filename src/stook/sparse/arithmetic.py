"""Element-wise arithmetic, comparisons, sums and softmax.

An absent entry stays absent, even beside NaN.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stook.core import intake
from stook.core.arguments import broadcast, is_one
from stook.core.operation import Array
from stook.formula.promotion import floating, rules_for
from stook.indexing.at import get_at
from stook.indexing.ids import Segments
from stook.indexing.segments import segment_softmax
from stook.sparse.convert.assembly import from_cells, reformatted
from stook.sparse.convert.placement import densified
from stook.sparse.pattern import kinds
from stook.sparse.pattern.matrices import Matrices, traced, unravelled, untraced
from stook.sparse.pattern.merge import merged
from stook.sparse.pattern.pattern import Frame, Pattern
from stook.sparse.select.filter import without_zeros
from stook.sparse.select.members import broadcast_to, check_same_sizes, with_one_batch

SIGNS = {"add": "a + b", "subtract": "a - b", "multiply": "a * b", "divide": "a / b"}
SIGNS |= {"equal": "a == b", "less": "a < b", "less_equal": "a <= b"}
SIGNS |= {"not_equal": "a != b", "greater": "a > b", "greater_equal": "a >= b"}
_STRICT = ("less", "greater", "not_equal")  # False where both are absent


def combine(op: str, a: Matrices, b: Matrices) -> Matrices:
    """In a's format: a product has the entries of both, and anything else those of either."""
    if a.pattern is b.pattern and (a.batch, a.by_columns) == (b.batch, b.by_columns):
        return a.holding(_combine_values(a, op, b.values))
    return _combine_patterns(op, a, b)


@traced
def _combine_values(a: Matrices, op: str, values: Array) -> Array:
    kinds.need_cpu(SIGNS[op], a.values)
    _check_dense_axes(op, a, a.holding(values))
    return kinds.compute(op, a.values, values)


def _check_dense_axes(op: str, a: Matrices, b: Matrices) -> None:
    if a.dense_shape != b.dense_shape:
        raise ValueError(f"{SIGNS[op]}: the dense axes {a.dense_shape} and {b.dense_shape} differ")


@untraced
def _combine_patterns(op: str, a: Matrices, b: Matrices) -> Matrices:
    name = SIGNS[op]
    kinds.need_cpu(name, a.values, b.values)
    _check_dense_axes(op, a, b)
    a, b = with_one_batch(name, a, b)
    check_same_sizes(name, a, b)
    b = reformatted(name, b, a.format)
    if kinds.promoted(name, a.values, b.values).kind == "b" and op == "subtract":
        raise TypeError(f"{name}: booleans cannot be subtracted")
    return merged(name, op, a, b)


def scale(op: str, a: Matrices, x: Any) -> Matrices:
    """Each stored element times, or over, the one of `x` that broadcasts to it."""
    if isinstance(x, kinds.NUMBERS):
        return a.holding(map_values(a, op, x))
    x = x if intake.is_tensor(x) else kinds.as_operand(SIGNS[op], a.values, x)
    own = (*a.batch, *(a.totals if a.is_packed else a.largest), *a.dense_shape)
    shape, core = broadcast(own, tuple(x.shape)), len(own) - len(a.batch)
    if shape is None or shape[-core:] != own[-core:] or (a.is_packed and shape != own):
        raise ValueError(f"{SIGNS[op]}: b of shape {tuple(x.shape)} does not broadcast to {own}")
    a = a if shape == own else broadcast_to(a, shape[:-core])
    return a.holding(map_values(a, op, x) if x.ndim <= len(a.dense_shape) else _scale(a, op, x))


def power(a: Matrices, exponent: Any) -> Matrices:
    """Of the stored elements, as in SciPy: the absent ones stay so even if it is negative."""
    if not (isinstance(exponent, int | float | complex) or getattr(exponent, "shape", None) == ()):
        raise TypeError(f"a ** p: p must be one number, not a {type(exponent).__name__}")
    if exponent == 0:
        raise ValueError("a ** 0: the absent entries would be 1, so the result would be dense")
    return a.holding(map_values(a, "power", exponent))


@traced
def map_values(a: Matrices, op: str, *operands: Any) -> Array:
    return kinds.compute(op, a.values, *operands)


@traced
def _scale(a: Matrices, op: str, x: Array) -> Array:
    rank = len(a.batch) + 2
    shape = (1,) * (len(a.shape) - x.ndim) + tuple(x.shape)
    moving = [axis for axis in range(rank) if not is_one(shape[axis])]
    factors = x.reshape((*(shape[axis] for axis in moving), *shape[rank:]))
    if moving:
        members, rows, columns = a.coordinates(is_local=not a.is_packed)
        coordinates = [*unravelled(members, a.batch), rows, columns]
        factors = get_at(factors, tuple(coordinates[axis] for axis in moving), "raise", 0, None)
    return a.holding_cells(kinds.compute(op, a.cells, factors)).values


@traced
def normalised(a: Matrices) -> Array:
    """The values of the softmax over each row's stored elements."""
    dtype = kinds.promoted("softmax", a.values)
    if dtype.kind == "c":
        raise TypeError(f"softmax: a must be real, not {dtype}")
    cells = kinds.converted(a.cells, floating(dtype, rules_for(a.values)))
    rows = a.pattern.kept(
        ("rows", a.by_columns), lambda: Segments(a.places(0, 1, 0, is_local=False), a.totals[0])
    )
    return a.holding_cells(segment_softmax(cells, rows)).values


@untraced
def with_diagonal(a: Matrices, diagonal: Any) -> Matrices:
    name = "add_diagonal"
    kinds.need_cpu(name, a.values)
    lengths: Any = np.min(a.sizes, 1) if a.is_packed else min(a.largest)
    count = int(lengths.sum() if a.is_packed else a.pattern.layout.members * lengths)
    shape = (*((count,) if a.is_packed else (*a.batch, lengths)), *a.dense_shape)
    if not isinstance(diagonal, kinds.NUMBERS):
        diagonal = kinds.as_operand(name, a.values, diagonal)
        kinds.need_cpu(name, diagonal)
        if broadcast(tuple(diagonal.shape), shape) != shape:
            raise ValueError(
                f"{name}: v of shape {tuple(diagonal.shape)} does not broadcast to {shape}"
            )
    cells = kinds.compute("add", kinds.zeros(name, a.values, shape), diagonal)
    cells = cells.reshape((count, *a.dense_shape))
    if a.is_packed or a.format.block:
        members, places = kinds.expanded(np.broadcast_to(lengths, a.pattern.layout.members))
        b = from_cells(name, a, a.format, (members, places, places), cells)
    else:
        b = Matrices(_diagonals(a.pattern.frame), cells, a.batch, a.by_columns)
    return merged(name, "add", a, b)


def _diagonals(frame: Frame) -> Pattern:
    """Of members that have one shape and no blocks."""
    members, rows, columns = frame.layout[:3]
    length = min(rows, columns)
    offsets = np.arange(members * rows + 1, dtype=frame.layout.index_dtype(max(members, 1) * rows))
    if length < rows:
        offsets = offsets // rows * length + np.minimum(offsets % rows, length)
    indices = offsets[:length]  # which count from 0
    return Pattern.of(frame, offsets, indices if members == 1 else np.tile(indices, members))


@untraced
def compare(op: str, a: Matrices, b: Any) -> Matrices:
    """With other matrices, or with a number. Only what is True is stored, as in SciPy."""
    name = SIGNS[op]
    if op not in ("equal", "not_equal") and kinds.dtype_of(a.values).kind == "c":
        raise TypeError(f"{name}: {kinds.dtype_of(a.values)} has no order")
    if isinstance(b, Matrices):
        c, holds_at_zero = combine(op, a, b), op not in _STRICT
    else:
        c = a.holding(kinds.compute(op, a.values, b))
        holds_at_zero = kinds.compute(op, kinds.zeros(name, a.values, (1,)), b)[0]
    if holds_at_zero and c.cells.shape[0] < _places(c):
        raise ValueError(
            f"{name}: the absent entries would be True, so the result would be dense; "
            "make the opposite comparison, or use a.to_dense()"
        )
    return without_zeros(name, c)


def compare_dense(op: str, a: Matrices, x: Array) -> Array:
    if a.is_packed:
        raise ValueError(f"{SIGNS[op]}: a packed stack has no one shape; use a.to_dense()")
    return kinds.compute(op, densified(a), kinds.as_operand(SIGNS[op], a.values, x))


def _places(a: Matrices) -> int:
    if a.is_packed:
        return int(np.asarray(a.sizes, object).prod(1).sum())
    return a.totals[0] * a.largest[1]
