"""The operation that applies a formula, with its rules, and the one way to call it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from stook.core import intake
from stook.core.arguments import broadcast, is_one
from stook.core.arrays.resident import Resident, has_float64, narrowed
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
from stook.core.rules import unbroadcast, with_rank
from stook.elementwise.plan import plan_map
from stook.formula.derivatives import derivative
from stook.formula.graph import Formula, Node
from stook.formula.promotion import (
    FLOATING,
    HUGE_INT,
    NUMPY,
    NUMPY_SCALAR,
    OWN_SCALAR,
    WIDENED,
    Hint,
    UnfitError,
    category,
    hint_for,
    promote,
    rules_for,
)
from stook.runtime.program import Program

MAX_OPERANDS = 64
_LINEAR = ("input", "add", "subtract", "negative", "convert", "astype")
# Under CUDA's autocast, these give float32.
_AUTOCAST = ("exp", "expm1", "log", "log1p", "power", "rsqrt", "softplus", "scaled_softplus")
_ON_SIGN_BITS = {"abs": ("bitwise_and", 0x7FFF), "negative": ("bitwise_xor", 0x8000)}
_BITS = np.dtype(np.uint16)
_SCALAR_DTYPES = {type: np.dtype(type) for type in (bool, int, float, complex)}
_NUMPY_SCALAR = Hint(NUMPY_SCALAR)


class Map(Operation[Formula]):
    """result[p] = formula(each operand at p), with the operands broadcast together."""

    name = "map"
    data_operands = in_place_operands = MAX_OPERANDS

    def result(self, formula: Formula, operands: Sequence[Shaped]) -> Shaped:
        return self.results(formula, operands)[0]

    def results(self, formula: Formula, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        shape = broadcast(*(operand.shape for operand in operands))
        assert shape is not None
        return [Shaped(shape, dtype_named(formula.nodes[r].dtype)) for r in formula.results]

    def order(self, formula: Formula, operands: Sequence[View]) -> Shape | None:
        """That of the largest operands, so that column-major arrays are never transposed."""
        shape = broadcast(*(operand.shape for operand in operands))
        orders = {operand.order for operand in operands if operand.shape == shape}
        return orders.pop() if len(orders) == 1 else None

    def program(self, formula: Formula, site: Site) -> Program:
        if (on_bits := _on_sign_bits(formula)) and all(
            view.dtype.isnative for view in (*site.operands, site.result)
        ):
            views = [[view._replace(dtype=_BITS) for view in each] for each in site[:2]]
            return plan_map(on_bits, views[0], views[1], site.target)
        return plan_map(formula, site.operands, site.results, site.target)

    def keeps_data(self, formula: Formula) -> bool:
        return any(node.op not in _LINEAR for node in formula.nodes)

    def keeps_result(self, formula: Formula) -> bool:
        return False

    def jvp(self, formula: Formula, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        results = self.results(formula, saved.shapes)
        shape, changes = results[0].shape, []
        given = {slot: t.expand(shape) for slot, t in enumerate(tangents) if t is not None}
        for place, (_, dtype) in enumerate(results):
            total = _total([_change(formula, place, saved, *each, dtype) for each in given.items()])
            if total is None and category(dtype) >= FLOATING:
                total = intake.astype(next(iter(given.values())).new_zeros(shape), dtype)
            changes.append(total)
        return tuple(changes) if len(changes) > 1 else changes[0]

    def vjp(self, formula: Formula, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        """Each result depends on one element of an operand, so forward mode gives the gradient."""
        is_complex = any(node.dtype.startswith("complex") for node in formula.nodes)
        rule, found = _complex_gradient if is_complex else _change, list[Tensor]()
        gradients = gradient if type(gradient) is tuple else (gradient,)
        given = {place: each for place, each in enumerate(gradients) if each is not None}
        rank = max(len(each.shape) for each in saved.shapes)
        for slot, (shape, dtype) in enumerate(saved.shapes):
            is_summed = len(given) > 1 or len(shape) < rank or any(map(is_one, shape))
            wide = np.dtype(np.float32) if is_summed and dtype.itemsize < 4 else dtype
            wanted = given if saved.wanted[slot] else {}
            total = _total([rule(formula, at, saved, slot, wanted[at], wide) for at in wanted])
            found.append(None if total is None else intake.astype(unbroadcast(total, shape), dtype))
        return found

    def batch(
        self, formula: Formula, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        pairs = list(zip(operands, batched, strict=True))
        rank = 1 + max(operand.ndim - is_batched for operand, is_batched in pairs)
        return invoke(_MAP, (formula,), tuple(with_rank(o, rank) if b else o for o, b in pairs))


MAP = Map()
_MAP = Spelling("map", MAP)


def _on_sign_bits(formula: Formula) -> Formula | None:
    """`abs(x)` or `-x` in half precision as arithmetic on bits, which spares two conversions."""
    x, last = formula.nodes[0], formula.nodes[-1]
    is_half = x.op == "input" and x.dtype == last.dtype in ("float16", "bfloat16")
    is_alone = len(formula.nodes) == 2 and formula.results == (1,)
    if not (is_half and is_alone and last.op in _ON_SIGN_BITS):
        return None
    op, mask = _ON_SIGN_BITS[last.op]
    constant = Node("constant", (), _BITS.name, str(mask))
    return Formula((x._replace(dtype=_BITS.name), constant, Node(op, (0, 1), _BITS.name)), (2,))


def _total(terms: Sequence[Tensor | None]) -> Tensor | None:
    found = [term for term in terms if term is not None]
    return sum(found[1:], found[0]) if found else None


def _change(
    formula: Formula, place: int, saved: Saved, slot: int, change: Tensor, dtype: DType
) -> Tensor | None:
    found = derivative(formula, place, slot, intake.dtype_of("map", change).name, dtype.name)
    if found is None:
        return None
    return invoke(_MAP, (found[0],), (*[saved.operands[each] for each in found[1]], change))


def _complex_gradient(
    formula: Formula, place: int, saved: Saved, slot: int, gradient: Tensor, dtype: DType
) -> Tensor | None:
    """PyTorch's convention: the gradients of the real and imaginary parts, as one number."""
    total: Tensor = 0
    result_dtype = intake.dtype_of("map", gradient)
    for direction in (1, 1j) if dtype.kind == "c" else (1,):
        unit = intake.astype(gradient.real.new_ones(()), dtype) * direction
        change = _change(formula, place, saved, slot, unit.expand(gradient.shape), result_dtype)
        if change is None:
            return None
        total = total + (change.conj() * gradient).real * direction
    return intake.astype(total, dtype)


def widened(formula: Formula) -> Formula:
    """Its element-wise functions as they are under CUDA's autocast."""
    nodes = [n._replace(detail=WIDENED) if n.op in _AUTOCAST else n for n in formula.nodes]
    return Formula(tuple(nodes), formula.results)


def spelling_for(name: str, formula: Formula) -> Spelling:
    wide = Spelling(name, MAP, functools.partial(_lower, widened(formula)))
    return Spelling(name, MAP, functools.partial(_lower, formula), widens=wide)


def _lower(
    formula: Formula,
    name: str,
    operands: Sequence[Shaped],
    rules: str,
    into: DType | None,
    *hints: Hint | None,
) -> Formula:
    if broadcast(*(operand.shape for operand in operands)) is None:
        shapes = [str(o.shape) for o, hint in zip(operands, hints, strict=True) if not hint]
        raise ValueError(f"{name}: arrays of shapes {', '.join(shapes)} do not broadcast together")
    typed = promote(name, formula, operands, hints, rules)
    if into is None:
        return typed
    natural = dtype_named(typed.nodes[typed.results[0]].dtype)
    if category(natural) > category(into) or (natural.kind, into.kind) == ("i", "u"):
        raise TypeError(
            f"{name}: a result of {natural} cannot be kept in place in an array of {into}"
        )
    return Formula((*typed.nodes, Node("astype", typed.results, into.name)), (len(typed.nodes),))


def apply(
    spelling: Spelling, values: Sequence[Any], out: Any = None, into: DType | None = None
) -> Array:
    """A spelling on arrays and numbers. `into` converts its result, as `+=` does."""
    options, operands = as_operands(spelling.name, values, into)
    try:
        return invoke(spelling, options, operands, out)
    except UnfitError as error:
        raise error.naming(spelling.name, values) from None


def as_operands(
    name: str, values: Sequence[Any], into: DType | None = None
) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
    """The options and operands for `invoke`. A number becomes a 0-d array, read at run time."""
    options: list[Any] = [NUMPY, into]
    operands: list[Array] = []
    lists, tensor = [], None
    for value in values:
        kind, hint = type(value), None
        if kind is ndarray:
            pass
        elif isinstance(value, Resident):
            hint = None if value._shape or ndarray in map(type, values) else OWN_SCALAR
            if not has_float64(value) and not {float, complex}.isdisjoint(map(type, values)):
                options[0] = "float32"  # PyTorch's rules, by which Python's floats need no more
        elif kind in _SCALAR_DTYPES:
            value, hint = python_scalar(value)
        elif intake.is_tensor(value):
            tensor = value
        elif isinstance(value, np.generic):
            value, hint = np.asarray(value), _NUMPY_SCALAR
        elif hasattr(value, "__dlpack__"):
            pass
        elif intake.is_symbolic(value) and not isinstance(value, list | tuple):
            value, hint = intake.tensor_support().symbol_as_tensor(value), hint_for(0.0)
        else:
            lists += [] if hasattr(value, "dtype") else [len(operands)]
            value = intake.as_array(name, value)
        operands.append(value)
        options.append(hint)
    if tensor is not None:
        options[0] = rules_for(tensor)
    for slot in lists:  # a list is on no device of its own
        model = next(filter(intake.is_on_device, operands), None)
        if model is not None:
            listed = operands[slot] if has_float64(model) else narrowed(operands[slot])
            operands[slot] = intake.like(name, intake.as_array(name, model), listed)
    return tuple(options), tuple(operands)


def python_scalar(value: Any) -> tuple[Array, Hint]:
    dtype: DType = _SCALAR_DTYPES[type(value)]
    if type(value) is int and not -(2**63) <= value < 2**63:
        if not 0 < value < 2**64:
            size = float(abs(value)) if value.bit_length() < 1024 else math.inf
            return np.array(size if value > 0 else -size), HUGE_INT
        dtype = np.dtype(np.uint64)
    return np.array(value, dtype), hint_for(value)
