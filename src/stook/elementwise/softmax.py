"""`softmax` and `log_softmax` along an axis: one operation, with its rules."""

# mypy: no-warn-return-any
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from stook.core.annotations import ArrayLike, Kind
from stook.core.arguments import as_int, check_axis
from stook.core.dispatch import invoke
from stook.core.operation import (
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
from stook.elementwise.line_kernels import AxisReduction, plan_reduction, plan_softmax
from stook.elementwise.plan import plan_map
from stook.formula.graph import TypedGraph
from stook.formula.promotion import check_numeric, floating, rules_for
from stook.primitives.elements import Element, dtype_holding
from stook.primitives.reductions import Reduction
from stook.runtime.program import Program


class Normalising(NamedTuple):
    axis: int
    form: str  # "plain" or "log"
    dtype: str


class Softmax(Operation[Normalising]):
    """result = exp(x - m) / sum(exp(x - m)), or its logarithm, where m is the line's maximum."""

    name = "softmax"

    def result(self, how: Normalising, operands: Sequence[Shaped]) -> Shaped:
        return Shaped(operands[0].shape, dtype_named(how.dtype))

    def order(self, how: Normalising, operands: Sequence[View]) -> Shape:
        return operands[0].order

    def program(self, how: Normalising, site: Site) -> Program:
        (x,), result = site.operands, site.result
        if result.size == 0:
            return []
        step = plan_softmax(x, result, how.axis, how.form, site.target)
        return _in_three_passes(how, site) if step is None else [step]

    def keeps_result(self, how: Normalising) -> bool:
        return True

    def jvp(self, how: Normalising, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        change: Tensor = tangents[0]
        shares = _shares(how, saved)
        centred = change - (shares * change).sum(how.axis, keepdim=True)
        return centred if how.form == "log" else shares * centred

    def vjp(self, how: Normalising, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        if how.form == "log":
            return [gradient - _shares(how, saved) * gradient.sum(how.axis, keepdim=True)]
        return [self.jvp(how, saved, [gradient])]  # the Jacobian is symmetric

    def batch(
        self, how: Normalising, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        return invoke(_AGAIN, (how._replace(axis=how.axis + 1),), tuple(operands))


def _shares(how: Normalising, saved: Saved) -> Tensor:
    """A line of only -inf is NaN, which must not reach a gradient that ignores it."""
    if how.form == "log":
        return saved.result.where(saved.result == saved.result, -math.inf).exp()
    return saved.result.nan_to_num()


def _in_three_passes(how: Normalising, site: Site) -> Program:
    (x,), scratch, target = site.operands, site.scratch, site.target
    type = Element.of(site.result.dtype).type
    shape = (*x.shape[: how.axis], 1, *x.shape[how.axis + 1 :])
    maxima, sums = (scratch.array(shape, dtype_holding(type)) for _ in range(2))
    graph, operands = TypedGraph(), (x, maxima, sums)
    inputs = [graph.input(slot, view.dtype.name) for slot, view in enumerate(operands)]
    value, maximum, total = (each.converted(maxima.dtype.name) for each in inputs)
    if how.form == "log":
        result = value - maximum - graph.call("log", total)
    else:
        result = graph.call("exp", value - maximum) / total
    return [
        *plan_reduction(AxisReduction(x, maxima, Reduction("max", type)), scratch, target),
        *plan_reduction(
            AxisReduction(x, sums, Reduction("sum", type), "exp", maxima), scratch, target
        ),
        *plan_map(graph.formula([result.number]), operands, site.results, target),
    ]


def _lower(name: str, operands: Sequence[Shaped], axis: int, rules: str) -> Normalising:
    ((shape, dtype),) = operands
    check_numeric(name, dtype)
    if dtype.kind == "c":
        raise TypeError(f"{name}: x must be real, not {dtype}")
    form = "log" if name == "log_softmax" else "plain"
    return Normalising(check_axis(name, axis, len(shape)), form, floating(dtype, rules).name)


_AGAIN = Spelling("softmax", Softmax())
_SOFTMAX = Spelling("softmax", _AGAIN.operation, _lower, widens=True)
_LOG_SOFTMAX = Spelling("log_softmax", _AGAIN.operation, _lower, widens=True)


@public
def softmax(x: ArrayLike[Kind], axis: int = -1) -> Kind:
    """exp(x) divided by its sum along `axis`, without overflow.

    >>> stook.softmax([1000.0, 1000.0, -np.inf]).tolist()
    [0.5, 0.5, 0.0]

    Args:
        x: The scores.
        axis: The axis to normalise along.
    """
    return invoke(_SOFTMAX, (as_int("softmax", "axis", axis), rules_for(x)), (x,))


@public
def log_softmax(x: ArrayLike[Kind], axis: int = -1) -> Kind:
    """The logarithm of `softmax`, accurate even where the softmax would round to 0.

    >>> stook.log_softmax([0.0, -1000.0]).tolist()
    [0.0, -1000.0]

    Args:
        x: The scores.
        axis: The axis to normalise along.
    """
    return invoke(_LOG_SOFTMAX, (as_int("log_softmax", "axis", axis), rules_for(x)), (x,))
