"""What matmul, convolution and the grouped product share: dtypes, options, and their rules.

All are activation(product(a, b) + bias), with a product that is linear in each operand. Their
operands are a, b, the bias if there is one, and then any panels from `stook.pack`. A call that
needs no rules may have a formula as its activation, and that formula's operands in place of a bias.
"""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar, cast

from stook.core import intake
from stook.core.arguments import broadcast, check_choice, holds
from stook.core.dispatch import invoke
from stook.core.operation import (
    Operation,
    Saved,
    Shape,
    Shaped,
    Site,
    Tensor,
    View,
    dtype_named,
    spelled,
)
from stook.dense.epilogue import (
    ACTIVATIONS,
    MAX_OPERANDS,
    Epilogue,
    activated,
    through_slope,
    traced,
)
from stook.dense.schedule.api import Directive, directives_of
from stook.dense.workspace import Workspace, with_axis
from stook.elementwise.operation import MAP
from stook.formula.graph import Formula
from stook.formula.promotion import COMPLEX, FLOATING, category, check_numeric, common_dtype
from stook.primitives.elements import working_dtype
from stook.runtime.program import Program

P = TypeVar("P")  # a `Fusion`, or a record that has one as its `fusion`
_RESULT, _ARGUMENT = 1, 2  # among a slope's operands


class Fusion(NamedTuple):
    dtype: str
    has_bias: bool = False
    activation: str | Formula | None = None
    schedule: str | None = None  # a `Schedule`'s text
    form: str | None = None  # of the panels
    keeps_product: bool = False  # a second result is the activation's argument

    @property
    def directives(self) -> Sequence[Directive] | None:
        return None if self.schedule is None else directives_of(self.schedule)

    @property
    def slope(self) -> Formula | None:
        name = self.activation
        return through_slope(name, self.dtype) if isinstance(name, str) else None


def fusion_of(
    name: str,
    operands: Sequence[Shaped],
    activation: str | Formula | None,
    schedule: str | None,
    form: str | None,
    rules: str,
) -> Fusion:
    given = operands[: len(operands) - (form is not None)]
    for operand in given:
        check_numeric(name, operand.dtype)
    dtypes = [operand.dtype for operand in given[:2]]
    dtype = common_dtype(dtypes, rules)
    for shape, own in given[2:]:  # one number widens nothing, unless it is of a higher kind
        if shape or category(own) > category(dtype):
            dtype = common_dtype([*dtypes, own], rules)
    if isinstance(activation, Formula):
        if any(activation.nodes[n].dtype != dtype.name for n in activation.inputs):
            raise TypeError(f"{name}: the epilogue must be traced for {dtype}")
        return Fusion(dtype.name, False, activation, schedule, form)
    if activation is not None:
        check_choice(name, "activation", activation, ACTIVATIONS)
        if category(dtype) == COMPLEX or (category(dtype) < FLOATING and activation != "relu"):
            raise TypeError(f"{name}: {activation} is not defined for {dtype}; use a real float")
    return Fusion(dtype.name, len(given) > 2, activation, schedule, form)


def check_broadcasts(name: str, fusion: Fusion, operands: Sequence[Shaped], shape: Shape) -> None:
    """The bias, or a formula's operands."""
    for own, _ in operands[2 : len(operands) - (fusion.form is not None)]:
        both = broadcast(shape, own)
        fits = both is not None and len(both) == len(shape)
        if not (fits and all(map(holds, map(operator.eq, both or (), shape)))):
            raise ValueError(
                f"{name}: bias has shape {own}, which does not broadcast to the result's, {shape}"
            )


def _fusion(how: Any) -> Fusion:
    fusion: Fusion = how if type(how) is Fusion else how.fusion
    return fusion


class Activated(Operation[P]):
    """The rules of activation(product + bias), from those of the product."""

    @abstractmethod
    def again(self, how: P, saved: Saved, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
        """The saved call on other operands, without its activation, schedule or panels."""

    @abstractmethod
    def spread(self, how: P, saved: Saved, bias: Tensor) -> Tensor:
        """What a bias adds, with the result's shape and dtype."""

    @abstractmethod
    def transposes(
        self, how: P, saved: Saved, a: Tensor, b: Tensor, gradient: Tensor
    ) -> list[Tensor | None]:
        """The wanted gradients of the product's operands and the bias; a and b are conjugated."""

    def results(self, how: P, operands: Sequence[Shaped]) -> Sequence[Shaped]:
        return [self.result(how, operands)] * (1 + self.residuals(how))

    def _store(self, how: P, work: Workspace, site: Site, sums: View) -> None:
        """Rounds the sums to the last result. If that is a kept product, they are activated too."""
        fusion = _fusion(how)
        work.assign(site.results[-1], sums)
        if fusion.keeps_product and (alone := activated(fusion.activation, False, sums.dtype.name)):
            work.apply(alone, [sums], site.result)

    def with_residuals(self, how: P, operands: Sequence[Shaped]) -> P:
        """Keeps a product that the slope needs."""
        fusion = _fusion(how)
        if _ARGUMENT in _slots_of(fusion.slope):
            kept = fusion._replace(keeps_product=True)
            return cast(P, kept if how is fusion else cast(Any, how)._replace(fusion=kept))
        return how

    def residuals(self, how: P) -> int:
        return _fusion(how).keeps_product

    def keeps_data(self, how: P) -> bool:
        return True

    def keeps_result(self, how: P) -> bool:
        return _RESULT in _slots_of(_fusion(how).slope)

    def only_measured(self, how: P, wanted: Sequence[bool]) -> Sequence[int]:
        """Each factor is read for the other's gradient, and the bias for none."""
        return [slot for slot in (0, 1) if not wanted[1 - slot]] + [2] * _fusion(how).has_bias

    def jvp(self, how: P, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        (a, b, *_), fusion = saved.operands, _fusion(how)
        pairs = compress(((tangents[0], b), (a, tangents[1])), saved.wanted)
        terms = [self.again(how, saved, *pair) for pair in pairs]
        if fusion.has_bias and tangents[2] is not None:
            terms.append(self.spread(how, saved, tangents[2]))
        change = sum(terms[1:], terms[0])
        through = self._through_activation(how, saved, change)
        return (through, change) if fusion.keeps_product else through

    def vjp(self, how: P, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        a, b = (each.conj() if each.is_complex() else each for each in saved.operands[:2])
        gradient, of_product = gradient if type(gradient) is tuple else (gradient, None)
        if gradient is not None:
            gradient = self._through_activation(how, saved, gradient)
        if of_product is not None:  # from a derivative of the slope
            gradient = of_product if gradient is None else gradient + of_product
        found = self.transposes(how, saved, a, b, gradient)
        return [
            each
            if each is None or each.dtype == operand.dtype
            else (each if operand.is_complex() else each.real).to(operand.dtype)
            for each, operand in zip(found, saved.operands, strict=False)
        ]

    def _through_activation(self, how: P, saved: Saved, change: Tensor) -> Tensor:
        fusion, argument = _fusion(how), saved.results[-1]
        if (slope := fusion.slope) is None:
            return change
        if _ARGUMENT in slope.slots and not fusion.keeps_product:
            argument = self.again(how, saved, *saved.operands[: 2 + fusion.has_bias])
        known = intake.astype(change, dtype_named(fusion.dtype)), saved.result, argument
        operands = [known[slot if slot in slope.slots else 0] for slot in range(len(known))]
        return invoke(spelled(self.name, MAP), (slope,), tuple(operands))


class Fused(Activated[P]):
    """Matmul and convolution."""

    data_operands = 3 + MAX_OPERANDS

    @abstractmethod
    def plan(
        self, how: P, work: Workspace, site: Site, a: View, b: View, out: View, end: Epilogue
    ) -> None:
        """The steps for real numbers. `out` has a dtype that kernels compute in."""

    @abstractmethod
    def as_read(self, how: P, work: Workspace, site: Site, out: View) -> Sequence[View]:
        """a and b, in dtypes that `plan` takes: that of `out`, or any that it reads as it lies."""

    def axes_after_bias(self, how: P) -> int:
        """How many of the result's axes follow the last of the bias."""
        return 0

    def spread(self, how: P, saved: Saved, bias: Tensor) -> Tensor:
        shape, dtype = self.result(how, saved.shapes)
        return intake.astype(bias[(..., *[None] * self.axes_after_bias(how))], dtype).expand(shape)

    def program(self, how: P, site: Site) -> Program:
        fusion, work = _fusion(how), Workspace(self.name, site.scratch, site.target)
        out, dtype = site.results[-1], working_dtype(site.result.dtype)
        operands = list(site.operands[2 : len(site.operands) - (fusion.form is not None)])
        for _ in range(self.axes_after_bias(how) * fusion.has_bias):
            operands[0] = with_axis(operands[0], len(operands[0].shape))
        formula = None if fusion.keeps_product else fusion.activation
        if not isinstance(formula, Formula):
            formula = activated(formula, fusion.has_bias, dtype.name)
        common = out.dtype if out.dtype.kind == "c" else dtype
        epilogue = Epilogue(formula, tuple(work.typed(view, common) for view in operands))
        epilogue = epilogue.with_each(lambda view: view.broadcast(out.shape))
        if out.dtype.kind == "c":
            self._plan_complex(how, work, site, epilogue)
        else:
            sums = out if out.dtype == dtype else work.array(out.shape, dtype, out.order)
            a, b = self.as_read(how, work, site, sums)
            self.plan(how, work, site, a, b, sums, epilogue)
            self._store(how, work, site, sums)
        return work.steps if out.size else []  # even an empty call has had its schedule checked

    def _plan_complex(self, how: P, work: Workspace, site: Site, epilogue: Epilogue) -> None:
        """Four real products. The epilogue can only add a bias."""
        out = site.result
        a, b = (_parts(work.typed(view, out.dtype)) for view in site.operands[:2])
        first, second = (work.array(out.shape, a[0].dtype, out.order) for _ in range(2))
        for part, join in enumerate((operator.sub, operator.add)):
            biased = epilogue._replace(operands=tuple(_parts(v)[part] for v in epilogue.operands))
            self.plan(how, work, site, a[0], b[part], first, biased)
            self.plan(how, work, site, a[1], b[1 - part], second, Epilogue())
            work.apply(traced(join, *[first.dtype.name] * 2), [first, second], _parts(out)[part])


def _slots_of(formula: Formula | None) -> Sequence[int]:
    return () if formula is None else formula.slots


def _parts(view: View) -> tuple[View, View]:
    real = view._replace(dtype=working_dtype(view.dtype))
    return real, real._replace(buffer=view.buffer.moved(real.dtype.itemsize))
