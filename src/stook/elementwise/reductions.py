"""`sum`, `mean`, `max`, `min`, `argmax` and their kin: one operation, with its rules."""

# mypy: no-warn-return-any
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import as_int, as_ints, check_axis, holds
from stook.core.dispatch import invoke
from stook.core.operation import (
    Array,
    DType,
    Operation,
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
from stook.elementwise.line_kernels import AxisReduction, plan_reduction
from stook.elementwise.plan import plan_conversion
from stook.formula.promotion import NUMPY, check_numeric, floating, rules_for
from stook.ir import Type
from stook.primitives.elements import Element
from stook.primitives.loops import Loop, merge
from stook.primitives.reductions import Reduction
from stook.runtime.program import Program

Axis = int | Sequence[int] | None
_IN_OTHER_TERMS = {"mean": ("sum", "value"), "all": ("min", "truth"), "any": ("max", "truth")}


class Summary(NamedTuple):
    op: str
    axes: tuple[int, ...]  # in order
    keepdims: bool
    dtype: str

    def kept_shape(self, shape: Shape) -> Shape:
        return reduced_shape(shape, self.axes, keepdims=True)


def reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    return tuple(1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes)


class Reduce(Operation[Summary]):
    name = "reduce"

    def result(self, how: Summary, operands: Sequence[Shaped]) -> Shaped:
        shape = reduced_shape(operands[0].shape, how.axes, how.keepdims)
        return Shaped(shape, dtype_named(how.dtype))

    def program(self, how: Summary, site: Site) -> Program:
        (x,), result, scratch, target = site.operands, site.result, site.scratch, site.target
        if result.size == 0:
            return []
        out = View.dense(result.buffer, how.kept_shape(x.shape), result.dtype)
        count = math.prod(x.shape[axis] for axis in how.axes)
        if not how.op.startswith("arg"):
            op, form = _IN_OTHER_TERMS.get(how.op, (how.op, "value"))
            reduction = Reduction(op, Element.of(out.dtype).type)
            divisor = count if how.op == "mean" else None
            task = AxisReduction(_as_real(x), _as_real(out), reduction, form, divisor=divisor)
            return plan_reduction(task, scratch, target)
        steps = []
        if not _counts_in_memory_order(x, how.axes):
            steps = plan_conversion(x, x := scratch.array(x.shape, x.dtype), target)
        extreme = Reduction(
            how.op.removeprefix("arg"), _beside_positions(Element.of(x.dtype).type, count)
        )
        return steps + plan_reduction(AxisReduction(x, out, extreme, "position"), scratch, target)

    def keeps_data(self, how: Summary) -> bool:
        return how.op in ("max", "min")

    def jvp(self, how: Summary, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        if not self.keeps_data(how):
            return invoke(_REDUCE, (how,), (tangents[0],))
        return invoke(_REDUCE, (how._replace(op="sum"),), (_among_ties(how, saved, tangents[0]),))

    def vjp(self, how: Summary, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        shape = saved.shapes[0].shape
        if how.op == "mean":
            gradient = gradient / math.prod(shape[axis] for axis in how.axes)
        spread = gradient.reshape(how.kept_shape(shape)).expand(shape)
        return [_among_ties(how, saved, spread) if self.keeps_data(how) else spread]

    def batch(
        self, how: Summary, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        moved = how._replace(axes=tuple(axis + 1 for axis in how.axes))
        return invoke(_REDUCE, (moved,), tuple(operands))


_REDUCE = Spelling("reduce", Reduce())


def _among_ties(how: Summary, saved: Saved, change: Tensor) -> Tensor:
    """Elements that tie for the extreme share its derivative equally."""
    x = saved.operands[0]
    ties = (x == saved.result.reshape(how.kept_shape(x.shape))) | x.isnan()
    count = invoke(_REDUCE, (Summary("sum", how.axes, True, "int64"),), (ties,))
    wide = change.float() if change.dtype.itemsize < 4 else change  # a half cannot count far
    return (wide / count).to(change.dtype).where(ties, 0)


def _as_real(view: View) -> View:
    """A complex sum is two real ones."""
    if view.dtype.kind != "c":
        return view
    real = np.dtype(view.dtype.char.lower()).newbyteorder(view.dtype.byteorder)
    return View(view.buffer, (*view.shape, 2), (*view.strides, real.itemsize), real)


def _beside_positions(type: Type, count: int) -> Type:
    """Values are compared in lanes as wide as their positions need."""
    return Type(type.kind, 32 if type.bits <= 32 and count < 2**31 else 64)


def _counts_in_memory_order(x: View, axes: Sequence[int]) -> bool:
    in_memory = [axis for axis in x.order if axis in axes and x.shape[axis] > 1]
    loops = (Loop(x.shape[axis], (x.strides[axis],)) for axis in axes)
    return in_memory == sorted(in_memory) and len(merge(loops)) <= 1


def summed(dtype: DType, rules: str) -> DType:
    """What a sum has: integers and booleans are summed in 64 bits."""
    if dtype.kind not in "biu":
        return dtype
    return np.dtype(np.uint64 if dtype.kind == "u" and rules == NUMPY else np.int64)


def _as_integers(name: str, axis: Any) -> int | tuple[int, ...] | None:
    if axis is None or type(axis) is int:
        return axis
    is_many = isinstance(axis, Sequence) and not name.startswith("arg")
    return as_ints(name, "axis", axis) if is_many else as_int(name, "axis", axis)


def as_axes(name: str, axis: Any, rank: int) -> list[int]:
    """One axis, several, or with None all, counted from 0."""
    axis = _as_integers(name, axis)
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = [check_axis(name, each, rank) for each in given]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}: axis {axis} names an axis twice")
    return axes


def _lower(name: str, operands: Sequence[Shaped], axis: Any, keepdims: bool, rules: str) -> Summary:
    ((shape, dtype),) = operands
    check_numeric(name, dtype)
    axes = tuple(sorted(as_axes(name, axis, len(shape))))
    if name in ("sum", "mean") or (name == "prod" and dtype.kind != "c"):
        dtype = (floating if name == "mean" else summed)(dtype, rules)
    elif dtype.kind == "c":
        raise TypeError(f"{name}: {dtype} has no order")
    elif not all(holds(shape[each] > 0) for each in axes):
        raise ValueError(f"{name}: x has shape {shape}, so there is nothing to choose along {axes}")
    own = {"argmax": "int64", "argmin": "int64", "all": "bool", "any": "bool"}
    return Summary(name, axes, keepdims, own.get(name, dtype.name))


_SPELLINGS = {
    op: Spelling(op, _REDUCE.operation, _lower, widens=op == "sum")
    for op in ("sum", "mean", "prod", "max", "min", "argmax", "argmin", "all", "any")
}


def reduce(name: str, x: Array, axis: Any, keepdims: bool) -> Array:
    """Also "argmin", "all", "any" and "prod", of real numbers that need no gradient."""
    return invoke(_SPELLINGS[name], (_as_integers(name, axis), bool(keepdims), rules_for(x)), (x,))


@public
def sum(x: ArrayLike[Kind], axis: Axis = None, keepdims: bool = False) -> Kind:
    """The sum of the elements. Integers are summed in 64 bits.

    >>> stook.sum([[1, 2], [3, 4]], axis=0).tolist()
    [4, 6]

    Args:
        x: The array to reduce.
        axis: The axis to reduce, a tuple of axes, or None for all.
        keepdims: Whether reduced axes stay, with size 1.
    """
    return reduce("sum", x, axis, keepdims)


@public
def mean(x: ArrayLike[Kind], axis: Axis = None, keepdims: bool = False) -> Kind:
    """The mean of the elements, in floating point; NaN if there are none.

    >>> stook.mean([[1, 2], [3, 4]], axis=0).tolist()
    [2.0, 3.0]

    Args:
        x: The array to reduce.
        axis: The axis to reduce, a tuple of axes, or None for all.
        keepdims: Whether reduced axes stay, with size 1.
    """
    return reduce("mean", x, axis, keepdims)


@public
def max(x: ArrayLike[Kind], axis: Axis = None, keepdims: bool = False) -> Kind:
    """The largest element; NaN if any is.

    >>> stook.max([[1, 2], [3, 4]], axis=0).tolist()
    [3, 4]

    Args:
        x: The array to reduce.
        axis: The axis to reduce, a tuple of axes, or None for all.
        keepdims: Whether reduced axes stay, with size 1.
    """
    return reduce("max", x, axis, keepdims)


@public
def min(x: ArrayLike[Kind], axis: Axis = None, keepdims: bool = False) -> Kind:
    """The smallest element; NaN if any is.

    >>> stook.min([[1, 2], [3, 4]], axis=0).tolist()
    [1, 2]

    Args:
        x: The array to reduce.
        axis: The axis to reduce, a tuple of axes, or None for all.
        keepdims: Whether reduced axes stay, with size 1.
    """
    return reduce("min", x, axis, keepdims)


@public
def argmax(x: ArrayLike[Kind], axis: int | None = None, keepdims: bool = False) -> Kind:
    """The position of the first largest element, or of the first NaN.

    >>> stook.argmax([[1, 5], [3, 4]], axis=0).tolist()
    [1, 0]

    Args:
        x: The array to search.
        axis: The axis to search along, or None for a position in the flattened array.
        keepdims: Whether reduced axes stay, with size 1.
    """
    return reduce("argmax", x, axis, keepdims)
