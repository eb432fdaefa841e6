"""Operations that only move and convert: `concatenate`, and assignment."""

# mypy: no-warn-return-any
from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from stook.core import intake
from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import as_int, broadcast, check_axis, holds
from stook.core.dispatch import invoke, recorded_as
from stook.core.operation import (
    MAX_RANK,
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
from stook.elementwise.operation import MAX_OPERANDS, as_operands
from stook.elementwise.part_lists import listed, plan_parts
from stook.elementwise.plan import plan_conversion
from stook.formula.promotion import common_dtype
from stook.primitives.elements import Element
from stook.runtime.program import Program

# Side by side, fewer parts than this go faster one after another than all a row at a time.
_MANY_PARTS = 9


class Assign(Operation[Shaped]):
    """The operand, broadcast to a shape and converted to a dtype. It has no rules."""

    name = "assign"
    in_place_operands = 1

    def result(self, result: Shaped, operands: Sequence[Shaped]) -> Shaped:
        return result

    def program(self, result: Shaped, site: Site) -> Program:
        return plan_conversion(site.operands[0], site.result, site.target)


def _lower_assign(name: str, operands: Sequence[Shaped], shape: Shape, dtype: DType) -> Shaped:
    (source,) = operands
    if broadcast(source.shape, shape) != shape:
        raise ValueError(f"{name}: values of shape {source.shape} do not broadcast to {shape}")
    _check_convertible(name, source.dtype, dtype)
    return Shaped(shape, dtype)


def _check_convertible(name: str, source: DType, dtype: DType) -> None:
    if source != dtype and not (Element.find(source) and Element.find(dtype)):
        raise TypeError(f"{name}: {source} cannot be converted to {dtype}; only numbers can")


_ASSIGN = Spelling("assignment", Assign(), _lower_assign)


def assign(out: Array, values: Array) -> Array:
    return invoke(_ASSIGN, (out.shape, out.dtype), (values,), out)


class Joining(NamedTuple):
    axis: int
    dtype: str | None  # None if the arrays agree


class Concatenate(Operation[Joining]):
    name = "concatenate"
    data_operands = sys.maxsize

    def result(self, how: Joining, operands: Sequence[Shaped]) -> Shaped:
        (shape, dtype), axis = operands[0], how.axis
        length = sum(operand.shape[axis] for operand in operands)
        dtype = dtype_named(how.dtype) if how.dtype else dtype
        return Shaped((*shape[:axis], length, *shape[axis + 1 :]), dtype)

    def order(self, how: Joining, operands: Sequence[View]) -> Shape | None:
        orders = {operand.order for operand in operands}
        return orders.pop() if len(orders) == 1 else None

    def program(self, how: Joining, site: Site) -> Program:
        steps, part = [], site.result
        for operand in site.operands:
            steps += plan_conversion(operand, part._replace(shape=operand.shape), site.target)
            length = operand.shape[how.axis] * part.strides[how.axis]
            part = part._replace(buffer=part.buffer.moved(length))
        return steps

    def jvp(self, how: Joining, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        dtype = self.result(how, saved.shapes).dtype
        model = next(t for t in tangents if t is not None)
        parts = [
            model.new_zeros(()).expand(shaped.shape) if tangent is None else tangent
            for shaped, tangent in zip(saved.shapes, tangents, strict=True)
        ]
        return invoke(_JOIN, (how._replace(dtype=dtype.name),), tuple(parts))

    def vjp(self, how: Joining, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        parts = gradient.split([shaped.shape[how.axis] for shaped in saved.shapes], how.axis)
        if how.dtype is None:
            return parts
        return [
            intake.astype(part if dtype.kind == "c" else part.real, dtype) if is_wanted else None
            for part, (_, dtype), is_wanted in zip(parts, saved.shapes, saved.wanted, strict=True)
        ]

    def batch(
        self, how: Joining, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        pairs = zip(operands, batched, strict=True)
        parts = tuple(
            part if is_batched else part.expand(size, *part.shape) for part, is_batched in pairs
        )
        return invoke(_JOIN, (how._replace(axis=how.axis + 1),), parts)


class JoinListed(Operation[tuple[int, int]]):
    """The same on the first part and the list of them all, given the axis and the length."""

    name = "join_listed"

    def result(self, how: tuple[int, int], operands: Sequence[Shaped]) -> Shaped:
        (shape, dtype), (axis, length) = operands[0], how
        return Shaped((*shape[:axis], length, *shape[axis:][1:]), dtype)

    def program(self, how: tuple[int, int], site: Site) -> Program:
        first = site.operands[0]
        if site.target.is_gpu:  # only to be shown: there each part has a launch like this one
            return plan_conversion(first, site.result._replace(shape=first.shape), site.target)
        return plan_parts(site, how[0] % len(first.shape))


def _lower_join(name: str, operands: Sequence[Shaped], axis: int, rules: str) -> Joining:
    first = operands[0].shape
    axis = check_axis(name, axis, len(first))
    for shape, dtype in operands:
        sizes = enumerate(zip(shape, first, strict=False))
        if len(shape) != len(first) or not all(a == axis or holds(m == n) for a, (m, n) in sizes):
            raise ValueError(f"{name}: shapes {first} and {shape} must agree except on axis {axis}")
        _check_convertible(name, dtype, operands[0].dtype)
    dtypes = list({operand.dtype for operand in operands})
    return Joining(axis, common_dtype(dtypes, rules).name if len(dtypes) > 1 else None)


_JOIN = Spelling("concatenate", Concatenate())
_CONCATENATE = Spelling("concatenate", _JOIN.operation, _lower_join)
_LISTED = Spelling("concatenate", JoinListed())


def concatenate(
    arrays: Sequence[ArrayLike[Kind]], axis: int = 0, *, out: Array | None = None
) -> Kind:
    """Join arrays along an existing axis.

    >>> stook.concatenate([[1, 2], [3.5]]).tolist()
    [1.0, 2.0, 3.5]

    Args:
        arrays: The arrays, whose shapes may differ only along `axis`.
        axis: The axis to join along.
        out: An array to write the result to.
    """
    parts = tuple(arrays)
    if not parts:
        raise ValueError("concatenate: arrays is empty, but must hold at least one")
    return _concatenate(*parts, axis=axis, out=out)


@public
def _concatenate(*arrays: Any, axis: int, out: Array | None) -> Array:
    axis = as_int("concatenate", "axis", axis)
    is_tensor = type(arrays[0]) is not ndarray and intake.is_tensor(arrays[0])
    may_list = out is None and not (is_tensor and intake.tensor_support().is_watched())
    suits = axis == 0 or (len(arrays) >= _MANY_PARTS and abs(axis) <= MAX_RANK)
    if may_list and suits and (found := listed(arrays, axis)):
        how, operands = ((axis, found[1]),), (arrays[0], found[0])
        if not (is_tensor and intake.tensor_support().wants_gradient(arrays)):
            return invoke(_LISTED, how, operands)
        whole = (Joining(axis % arrays[0].ndim, None),)
        return recorded_as(_JOIN, whole, arrays, lambda: invoke(_LISTED, how, operands))
    (rules, *_), parts = as_operands("concatenate", arrays)
    options = (axis, rules)
    while len(parts) > MAX_OPERANDS:
        starts = range(0, len(parts), MAX_OPERANDS)
        parts = tuple(invoke(_CONCATENATE, options, parts[i : i + MAX_OPERANDS]) for i in starts)
    return invoke(_CONCATENATE, options, parts, out)
