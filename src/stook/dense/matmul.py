"""`matmul`: its shapes, its contraction and its rules."""

# mypy: no-warn-return-any
from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import as_values, broadcast, holds, is_one
from stook.core.autograd import autocast
from stook.core.dispatch import invoke
from stook.core.operation import (
    Array,
    Saved,
    Shape,
    Shaped,
    Site,
    Spelling,
    Tensor,
    View,
    dtype_named,
)
from stook.core.public import public
from stook.core.rules import each_of, unbroadcast, with_rank
from stook.dense.contraction.panels import Prepacked
from stook.dense.contraction.plan import plan_contraction
from stook.dense.epilogue import Epilogue
from stook.dense.loops import Contraction, axis, loop, reduction
from stook.dense.operation import Fused, Fusion, check_broadcasts, fusion_of
from stook.dense.pairs import PAIRS, can_pair, in_pairs, lies_in_pairs
from stook.dense.schedule import default
from stook.dense.schedule.api import MATMUL_LOOPS, Outline, Schedule, text_of
from stook.dense.weights import Packed, operands_of
from stook.dense.workspace import Workspace, with_axis
from stook.formula.promotion import NUMPY, rules_for
from stook.primitives.elements import working_dtype
from stook.primitives.loops import merge

# A copy of a narrow `b`, column by column, is repaid by this many rows.
_COPYING_ROWS = 32
# A half-precision `a` is widened anew for each tile of columns. With more, a copy is cheaper.
_WIDENING_COLUMNS = 4
# So many uses of each number repay a copy that interleaves bfloat16 into pairs.
_PAIRING_USES = 24


def result_shape(name: str, a: Shape, b: Shape) -> Shape:
    if not (a and b):
        raise ValueError(f"{name}: a has shape {a} and b has shape {b}, but each needs an axis")
    rows = b[-2] if len(b) > 1 else b[0]
    if not holds(a[-1] == rows):
        raise ValueError(
            f"{name}: a has shape {a} and b has shape {b}, but a's {a[-1]} columns must match "
            f"b's {rows} rows"
        )
    batch = broadcast(a[:-2], b[:-2])
    if batch is None:
        raise ValueError(
            f"{name}: a has shape {a} and b has shape {b}, whose batches do not broadcast"
        )
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def contraction_of(a: View, b: View, out: View, epilogue: Epilogue, how: Fusion) -> Contraction:
    results = [out, *epilogue.operands]
    if len(b.shape) == 1:
        b, *results = (with_axis(view, len(view.shape)) for view in (b, *results))
    if len(a.shape) == 1:
        a, *results = (with_axis(view, len(view.shape) - 1) for view in (a, *results))
    *batch, m, n = results[0].shape
    (*sa, ai, ak), (*sb, bk, bj) = (
        view.broadcast((*batch, *view.shape[-2:])).strides[:-2] + view.strides[-2:]
        for view in (a, b)
    )
    *so, oi, oj = zip(*(view.strides for view in results), strict=True)
    batches = merge(map(loop, batch, sa, sb, so))
    rows = [loop(m, a=ai, out=oi)]
    # Batches that share `b` are just more rows. Only the default schedule lets them be uneven.
    while batches and batches[-1].strides[1] == 0:
        longer = merge([batches[-1], *rows])
        if len(longer) > 1 and how.schedule is not None:
            break
        rows, _ = longer, batches.pop()
    *outer, last = batches or [loop(1)]
    axes = (
        *(axis(f"(batch {number})", part) for number, part in enumerate(outer)),
        axis("b", last),
        axis("i", *rows),
        axis("j", loop(n, b=bj, out=oj)),
        reduction("k", loop(a.shape[-1], a=ak, b=bk)),
    )
    return Contraction.of(axes, (a, b, *results), epilogue.formula)


def _is_better_by_columns(a: View, b: View, lanes: int) -> bool:
    """Whether `b` is too narrow to fill a vector, so that a copy should let them run along k."""
    if len(b.shape) != 2 or a.strides[-1] != a.dtype.itemsize or b.strides[0] == b.dtype.itemsize:
        return False
    depth, columns = b.shape
    return 0 < 2 * columns <= lanes <= depth // 4 and a.size >= _COPYING_ROWS * depth


def _is_widened_in_place(view: View, uses: int, site: Site) -> bool:
    """Whether it is half precision, and the result's sums use each element at most `uses` times."""
    out, depth = site.result, site.operands[0].shape[-1]
    return (
        not site.target.is_gpu
        and view.dtype.itemsize == 2
        and working_dtype(view.dtype) == working_dtype(out.dtype) == np.float32
        and view.nbytes > default.RESIDENT_BYTES
        and out.size * depth <= uses * view.size
    )


def summed_axes(operands: Sequence[Shaped | View]) -> tuple[int, int]:
    return len(operands[0].shape) - 1, max(len(operands[1].shape) - 2, 0)


def _is_better_in_pairs(how: Fusion, site: Site) -> bool:
    depth = site.operands[0].shape[-1]
    if not can_pair(site.operands, how.dtype, depth, site.target):
        return False
    if how.form is not None:
        return site.operands[-1].dtype == PAIRS
    return all(
        lies_in_pairs(view, axis) or site.result.size * depth >= _PAIRING_USES * view.size
        for view, axis in zip(site.operands, summed_axes(site.operands), strict=False)
    )


class Matmul(Fused[Fusion]):
    name = "matmul"

    def result(self, how: Fusion, operands: Sequence[Shaped]) -> Shaped:
        shape = result_shape(self.name, operands[0].shape, operands[1].shape)
        return Shaped(shape, dtype_named(how.dtype))

    def as_read(self, how: Fusion, work: Workspace, site: Site, out: View) -> Sequence[View]:
        if _is_better_in_pairs(how, site):
            operands = site.operands[:2]
            return list(map(partial(in_pairs, work), operands, summed_axes(operands)))
        # Staging and packing widen `b` as they copy it.
        limits = zip(site.operands, (_WIDENING_COLUMNS, out.size), strict=False)
        return [
            view if _is_widened_in_place(view, uses, site) else work.typed(view, out.dtype)
            for view, uses in limits
        ]

    def plan(
        self, how: Fusion, work: Workspace, site: Site, a: View, b: View, out: View, end: Epilogue
    ) -> None:
        prepacked = Prepacked.find(how.form, site, self.name, b)
        lanes = work.target.vector_bytes // out.dtype.itemsize
        if prepacked is None and how.schedule is None and _is_better_by_columns(a, b, lanes):
            b = work.copy(b, working_dtype(b.dtype), (1, 0))
        plan_contraction(work, contraction_of(a, b, out, end, how), how.directives, prepacked)

    def again(self, how: Fusion, saved: Saved, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
        return invoke(_AGAIN, (Fusion(how.dtype, bool(bias)),), (a, b, *bias))

    def transposes(
        self, how: Fusion, saved: Saved, a: Tensor, b: Tensor, gradient: Tensor
    ) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * (2 + how.has_bias)
        if how.has_bias and saved.wanted[2]:
            found[2] = unbroadcast(gradient, saved.shapes[2].shape)
        left, right, gradient = _as_matrices(a, b, gradient, (a.ndim == 1, b.ndim == 1))
        product = partial(self.again, how, saved)
        if saved.wanted[0]:
            found[0] = _gradient_of(a, left, product, gradient, right.mT)
        if saved.wanted[1]:
            if right.ndim == 2 < left.ndim:  # one long sum, in place of a product for each batch
                left, gradient = left.flatten(0, -2), gradient.flatten(0, -2)
            found[1] = _gradient_of(b, right, product, left.mT, gradient)
        return found

    def batch(
        self, how: Fusion, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        a, b, *bias = operands[: 2 + how.has_bias]
        shapes = [tuple(each.shape[own:]) for each, own in zip((a, b), batched, strict=False)]
        shape, are_vectors = result_shape(self.name, *shapes), [len(each) == 1 for each in shapes]
        spread = None
        if bias:
            spread = with_rank(bias[0], len(shape) + 1) if batched[2] else bias[0]
            spread = spread.expand(size, *shape)
        a, b, spread = _as_matrices(a, b, spread, are_vectors)
        rank = 1 + len(shape) + sum(are_vectors)
        a = with_rank(a if batched[0] else a.expand(size, *a.shape), rank)
        b = with_rank(b, rank) if batched[1] else b
        result = invoke(_AGAIN, (how._replace(form=None),), (a, b, spread)[: 2 + how.has_bias])
        return each_of(result, lambda each: each.reshape(size, *shape))


def _gradient_of(operand: Tensor, matrices: Tensor, product: Any, a: Tensor, b: Tensor) -> Tensor:
    """a @ b, transposed in memory if the operand is, or autograd would copy it to be so."""
    is_transposed = is_one(matrices.stride(-2)) and not is_one(matrices.stride(-1))
    gradient = product(b.mT, a.mT).mT if is_transposed else product(a, b)
    if gradient.ndim > 2:
        gradient = unbroadcast(gradient, matrices.shape)
    return gradient.reshape(operand.shape) if operand.ndim == 1 else gradient


def _as_matrices(
    a: Tensor, b: Tensor, result: Tensor | None, are_vectors: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """With the axes that a vector lacks."""
    if are_vectors[1]:
        b, result = b.unsqueeze(-1), None if result is None else result.unsqueeze(-1)
    if are_vectors[0]:
        a, result = a.unsqueeze(-2), None if result is None else result.unsqueeze(-2)
    return a, b, result


def _lower(name: str, operands: Sequence[Shaped], *options: Any) -> Fusion:
    how = fusion_of(name, operands, *options)
    check_broadcasts(name, how, operands, result_shape(name, operands[0].shape, operands[1].shape))
    Outline(name, MATMUL_LOOPS, how.directives or ())
    return how


_AGAIN = Spelling("matmul", Matmul())
MATMUL = Spelling("matmul", _AGAIN.operation, _lower)


def matmul(
    a: ArrayLike[Kind],
    b: ArrayLike[Kind] | Packed,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    schedule: Schedule | None = None,
    out: Array | None = None,
) -> Kind:
    """The matrix product activation(a @ b + bias), in one pass. Shapes are as in `np.matmul`.

    >>> stook.matmul([[1.0, 2.0]], [[3.0, -3.0], [4.0, -4.0]], bias=[1, 1], activation="relu")
    array([[12.,  0.]])

    Args:
        a: Matrices of shape (..., m, k), or a vector. Pass transposes and other views as they are.
        b: Matrices of shape (..., k, n), a vector, or weights from `pack`. Batches broadcast.
        bias: Anything that broadcasts to the result.
        activation: None, "relu", "elu", "gelu", "silu" or "tanh", which is applied after the bias.
        schedule: A `Schedule` for the loops on the CPU, in place of the default.
        out: An array to write the result to.
    """
    if type(bias) is int:
        _check_fits(bias, a, b)
    operands: tuple[Array, ...] = (a, b) if bias is None else (a, b, bias)
    if type(a) is type(b) is ndarray and schedule is None:
        return invoke(MATMUL, (activation, None, None, NUMPY), operands, out)
    operands, form = operands_of(*operands)
    text = None if schedule is None else text_of("matmul", schedule)
    return _matmul(*operands, options=(activation, text, form), out=out)


def _check_fits(bias: int, a: Any, b: Any) -> None:
    """A number widens no dtype, so it must not wrap in one."""
    dtypes = [getattr(each, "dtype", None) for each in (a, b)]
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iu" for dtype in dtypes):
        as_values("matmul", "bias", bias, np.result_type(*dtypes))


@public
def _matmul(*operands: Array, options: tuple[Any, ...], out: Array | None) -> Array:
    if out is None:  # panels hold float32 for half precision too
        operands = autocast.cast("matmul", "lower", operands, options[-1] is not None)
    return invoke(MATMUL, (*options, rules_for(*operands[:2])), operands, out)
