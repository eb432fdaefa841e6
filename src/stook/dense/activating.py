"""An activation as a call of its own, so that autograd keeps the product for the backward pass."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from stook.core import intake
from stook.core.dispatch import invoke
from stook.core.operation import (
    CACHE_LINE,
    Array,
    Operation,
    Saved,
    Shape,
    Shaped,
    Site,
    Spelling,
    Tensor,
    View,
)
from stook.dense.activations import NEED_THEIR_ARGUMENT, activate, through
from stook.elementwise.map_kernels import plan_conversion
from stook.ir import Address, Builder, Type
from stook.primitives.elements import Element
from stook.primitives.workers import NANOSECOND, Crew
from stook.runtime.program import Program

_ELEMENT_WORK = NANOSECOND // 2


def is_better_apart(activation: Any, operands: Sequence[Array], out: Array | None) -> bool:
    """Whether a backward pass would otherwise compute the product again.

    A product in half precision would be rounded on the way, and change the result.
    """
    return (
        type(activation) is str
        and activation in NEED_THEIR_ARGUMENT
        and out is None
        and all(intake.is_tensor(t) and t.is_floating_point() and t.itemsize > 2 for t in operands)
        and any(tensor.requires_grad for tensor in operands)
        and sys.modules["torch"].is_grad_enabled()
    )


def activated(activation: str, x: Tensor) -> Tensor:
    return invoke(_ACTIVATE, (activation,), (x,))


class Activate(Operation[str]):
    """Of float32 or float64, into a new result."""

    name = "activate"

    def result(self, activation: str, operands: Sequence[Shaped]) -> Shaped:
        return operands[0]

    def order(self, activation: str, operands: Sequence[View]) -> Shape | None:
        return operands[0].order

    def program(self, activation: str, site: Site) -> Program:
        (x,), out, steps = site.operands, site.result, []
        if out.size == 0:
            return []
        if x.strides != out.strides:
            steps, x = plan_conversion(x, out, site.target), out
        crew = Crew.of(site, out.size, _ELEMENT_WORK, multiple=CACHE_LINE)
        arguments = Element.of(out.dtype).type, activation, x.buffer, out.buffer
        return [*steps, crew.step(site.target, activate_elements, *arguments)]

    def keeps_data(self, activation: str) -> bool:
        return True

    def keeps_result(self, activation: str) -> bool:
        return False

    def jvp(self, activation: str, saved: Saved, tangents: Sequence[Tensor | None]) -> Tensor:
        return through(activation, tangents[0], None, lambda: saved.operands[0])

    def vjp(self, activation: str, saved: Saved, gradient: Tensor) -> Sequence[Tensor | None]:
        return [self.jvp(activation, saved, [gradient])]

    def batch(
        self, activation: str, operands: Sequence[Tensor], batched: Sequence[bool], size: int
    ) -> Tensor:
        return activated(activation, operands[0])


def activate_elements(
    k: Builder, crew: Crew, type: Type, activation: str, x: Address, out: Address
) -> None:
    for share in crew.own_share(k):
        for index, lanes in k.strips(share.first, share.last, k.target.lanes(type)):
            out.of(type).at(index).store(activate(k, activation, x.of(type).at(index).load(lanes)))


_ACTIVATE = Spelling("activate", Activate())
