"""Products with dense arrays: their shapes, batches and formats, lowered to two operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from stook.core import intake
from stook.core.arguments import broadcast, check_choice
from stook.core.autograd import autocast
from stook.core.dispatch import invoke
from stook.core.operation import Array, DType, NDArray, Shape, Shaped, Spelling
from stook.core.optional import needed_by
from stook.formula.promotion import NUMPY, check_numeric, common_dtype, floating, rules_for
from stook.indexing.api import take
from stook.indexing.segments import segment_reduce
from stook.sparse.convert.stacks import as_block_diagonal
from stook.sparse.pattern import kinds
from stook.sparse.pattern.layout import Layout
from stook.sparse.pattern.matrices import Matrices, traced, untraced
from stook.sparse.pattern.pattern import Pattern
from stook.sparse.products.operation import PRODUCT, SAMPLED, Multiplying, summed_dtype
from stook.sparse.select.members import broadcast_to, spread_ids

REDUCTIONS = ("sum", "mean", "min", "max")
_NAME, _SAMPLED = "matmul", "sampled_matmul"


def _lower_direct(name: str, operands: Sequence[Shaped], layout: Layout, rules: str) -> Multiplying:
    values, x = operands[:2]
    _check_inner(layout.all_columns * layout.width, x.shape, layout.is_packed)
    check_numeric(name, values.dtype)
    check_numeric(name, x.dtype)
    return Multiplying(layout, common_dtype([values.dtype, x.dtype], rules).name)


_DIRECT = Spelling(_NAME, PRODUCT, _lower_direct)


def is_direct(a: Matrices) -> bool:
    """Whether a product with an ndarray is the operation itself, with nothing to reshape."""
    return type(a.values) is ndarray and _is_one_by_rows(a)


def _is_one_by_rows(a: Matrices) -> bool:
    pattern, values, batch, by_columns = a
    has_dense_axes = values.ndim > 1 + len(pattern.layout.block)
    return (pattern.layout.is_packed or not batch) and not (by_columns or has_dense_axes)


def multiply_directly(a: Matrices, x: NDArray) -> Array:
    return invoke(_DIRECT, (a.pattern.layout, NUMPY), (a.values, x, *a.pattern.arrays))


def multiply(a: Matrices, x: Any, reduce: str = "sum") -> Array:
    """a @ x."""
    x = _as_operand(_NAME, a, x)
    if x.ndim > 2 and a.batch and not a.is_packed:
        batch = _batch_of(_NAME, a.batch, tuple(x.shape[:-2]))[-len(a.batch) :]
        a = a if batch == a.batch else broadcast_to(a, batch)
    return _multiply(a, x, reduce)


def multiply_left(x: Any, a: Matrices) -> Array:
    """x @ a."""
    x = _as_operand(_NAME, a, x)
    rows = a.totals[0] if a.is_packed else a.largest[0]
    if x.ndim == 0 or x.shape[-1] != rows:
        raise ValueError(
            f"{_NAME}: x has shape {tuple(x.shape)}, but its last axis must match "
            f"the sparse array's {rows} rows"
        )
    if x.ndim == 1:
        return multiply(a.mT, x)
    return kinds.swapped(multiply(a.mT, kinds.swapped(x, -1, -2)), -1, -2)


def _as_operand(name: str, a: Matrices, x: Any) -> Array:
    return x if type(x) is ndarray or intake.is_tensor(x) else kinds.as_operand(name, a.values, x)


def _batch_of(name: str, *batches: Shape) -> Shape:
    batch = broadcast(*batches)
    if batch is None:
        shapes = " and ".join(map(str, batches))
        raise ValueError(f"{name}: batches of shapes {shapes} do not broadcast together")
    return batch


def _check_inner(columns: int, shape: Shape, is_packed: bool) -> None:
    if not shape or shape[-2:][0] != columns:
        whose = "the members' {} columns end to end" if is_packed else "the {} sparse columns"
        raise ValueError(
            f"{_NAME}: x has shape {shape}, but needs a row for each of {whose.format(columns)}"
        )


@traced
def _multiply(a: Matrices, x: Array, reduce: str) -> Array:
    check_choice(_NAME, "reduce", reduce, REDUCTIONS)
    if reduce == "sum":  # PyTorch's other reductions keep their dtype
        values, x = autocast.cast(_NAME, "lower", (a.values, x))
        a = a if values is a.values else a.holding(values)
    if reduce == "sum" and x.ndim == 2 and _is_one_by_rows(a):  # then all checks are the plan's
        operands = (a.values, x, *a.pattern.operands(a.values, x, may_transpose=True))
        return invoke(_DIRECT, (a.pattern.layout, rules_for(a.values, x)), operands)
    if a.dense_shape:
        raise ValueError(f"{_NAME}: a has the dense axes {a.dense_shape}; a product needs none")
    _check_inner((a.totals if a.is_packed else a.largest)[1], tuple(x.shape), a.is_packed)
    dtype, is_vector = kinds.promoted(_NAME, a.values, x), x.ndim == 1
    if dtype.kind == "c" and reduce in ("min", "max"):
        raise TypeError(f"{_NAME}: {dtype} has no order, so reduce cannot be {reduce!r}")
    pattern, values = _by_rows(a)
    x = x[:, None] if is_vector else x
    if a.is_packed or not a.batch:
        result = _reduce_rows(pattern, values, x, reduce, dtype)
    else:
        x, is_shared = _end_to_end(x, a.batch)
        result = _reduce_rows(pattern.stacked() if is_shared else pattern, values, x, reduce, dtype)
        result = result.reshape((*x.shape[:-2], *a.batch, a.largest[0], x.shape[-1]))
    return result[..., 0] if is_vector else result


def _by_rows(a: Matrices) -> tuple[Pattern, Array]:
    if not a.by_columns:
        return a.pattern, a.values
    pattern, order = a.pattern.transposed()
    return pattern, take(a.upright_values, order, 0)


def _end_to_end(x: Array, batch: Shape) -> tuple[Array, bool]:
    """The rows of a matrix for each of `batch`, or of one that all share. Further axes stay."""
    *axes, rows, width = x.shape
    split = max(len(axes) - len(batch), 0)
    leading, own = axes[:split], tuple(axes[split:])
    count, members = math.prod(own), math.prod(batch)
    if count not in (1, members):
        x = take(x.reshape((*leading, count, rows, width)), spread_ids(own, batch), -3)
    return x.reshape((*leading, rows if count == 1 else members * rows, width)), count == 1


def _reduce_rows(pattern: Pattern, values: Array, x: Array, reduce: str, dtype: DType) -> Array:
    if reduce == "mean":
        return _mean(pattern, values, x, dtype)
    if reduce != "sum" and intake.needs_rules(values, x):
        return _extremes_with_rules(pattern, values, x, reduce)
    arrays = pattern.operands(values, x, may_transpose=True)
    return PRODUCT(Multiplying(pattern.layout, kinds.name_of(dtype), reduce), values, x, *arrays)


def _mean(pattern: Pattern, values: Array, x: Array, dtype: DType) -> Array:
    dtype, layout = floating(dtype, rules_for(values, x)), pattern.layout
    wide = summed_dtype(dtype)
    sums = _reduce_rows(pattern, values, x, "sum", wide)
    offsets = pattern.operands(values, x)[0]
    counts = kinds.converted(offsets[1:] - offsets[:-1], kinds.INT64) * layout.width
    counts = kinds.converted(kinds.compute("maximum", counts, 1), np.dtype(wide.char.lower()))
    blocks = sums.reshape((*sums.shape[:-2], layout.all_rows, layout.height, sums.shape[-1]))
    means = kinds.compute("divide", blocks, counts[:, None, None])
    return kinds.converted(means, dtype).reshape(sums.shape)


def _extremes_with_rules(pattern: Pattern, values: Array, x: Array, reduce: str) -> Array:
    """The terms are kept, a row of x for each entry, so that the gradient can find the winners."""
    _, rows, columns = (found := pattern.coordinates(is_local=False))[0], found[1], found[2]
    terms = kinds.compute("multiply", values.reshape((rows.shape[0], 1)), take(x, columns, -2))
    height = pattern.layout.all_rows * pattern.layout.height
    return segment_reduce(terms.movedim(-2, 0), rows, height, reduce=reduce).movedim(0, -2)


def sample(a: Matrices, x: Any, y: Any) -> Matrices:
    """(x @ y) at a's entries."""
    x, y = _as_operand(_SAMPLED, a, x), _as_operand(_SAMPLED, a, y)
    x_shape, y_shape = tuple(x.shape), tuple(y.shape)
    rows, columns = a.totals if a.is_packed else a.largest
    fits = min(x.ndim, y.ndim) >= 2 and not (a.is_packed and max(x.ndim, y.ndim) > 2)
    if not (fits and (*x_shape[-2:], y_shape[-1]) == (rows, y_shape[-2], columns)):
        dots = "" if a.is_packed else "..., "
        raise ValueError(
            f"{_SAMPLED}: x and y have shapes {x_shape} and {y_shape}, "
            f"but this pattern needs ({dots}{rows}, k) and ({dots}k, {columns})"
        )
    if x.ndim > 2 or y.ndim > 2:
        batch = _batch_of(_SAMPLED, a.batch, x_shape[:-2], y_shape[:-2])
        a = a if batch == a.batch else broadcast_to(a, batch)
    return a.holding(_sample(a, x, y))


@traced
def _sample(a: Matrices, x: Array, y: Array) -> Array:
    if not (type(a.values) is type(x) is ndarray):
        if intake.is_on_device(a.values) != intake.is_on_device(x):
            one, other = a.values.device, x.device
            raise ValueError(f"{_SAMPLED}: the pattern is on {one} and x on {other}; move one")
        x = x if intake.is_tensor(x) or intake.is_tensor(y) else intake.like(_SAMPLED, a.values, x)
    dtype, pattern, y = kinds.promoted(_SAMPLED, x, y), a.pattern, kinds.swapped(y, -1, -2)
    x, y = (y, x) if a.by_columns else (x, y)
    if a.batch and not a.is_packed:
        (x, is_x_shared), (y, is_y_shared) = _end_to_end(x, a.batch), _end_to_end(y, a.batch)
        if is_x_shared and pattern.layout.members != 1:
            copies = take(x[None], np.zeros(pattern.layout.members, int), 0)
            x = copies.reshape((pattern.layout.members * x.shape[0], x.shape[1]))
        pattern = pattern.stacked() if is_y_shared else pattern
    arrays = pattern.operands(x, y, may_transpose=True)
    return SAMPLED(Multiplying(pattern.layout, kinds.name_of(dtype)), x, y, *arrays)


@untraced
def as_linear_operator(a: Matrices) -> Any:
    """A stack stands for its block-diagonal matrix."""
    name = "as_linear_operator"
    kinds.need_cpu(name, a.values)
    linalg = needed_by(name, "scipy.sparse.linalg")
    if a.dense_shape:
        raise ValueError(f"{name}: a has the dense axes {a.dense_shape}; an operator needs none")
    a = a.holding(kinds.on_host(name, a.values))
    a = as_block_diagonal(name, a) if a.batch else a

    def forward(x: NDArray) -> Any:
        return multiply(a, x)

    def adjoint(x: NDArray) -> Any:
        return multiply(a.mT, x.conj()).conj()

    products = {"matvec": forward, "matmat": forward, "rmatvec": adjoint, "rmatmat": adjoint}
    return linalg.LinearOperator(a.largest, dtype=a.values.dtype, **products)
