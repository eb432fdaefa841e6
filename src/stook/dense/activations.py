"""The activations that a product can end with: their kernel code, and their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable

from stook.core.operation import Tensor
from stook.ir import Builder, Value
from stook.primitives import maths

ACTIVATIONS = ("relu", "elu", "gelu", "silu", "tanh")


def activate(k: Builder, activation: str | None, x: Value) -> Value:
    match activation:
        case "relu":
            return k.max(0, x)  # in this order NaN passes through
        case "elu":
            return k.select(x > 0, x, maths.small_expm1(k, x))
        case "gelu":
            tail = 0.5 * maths.erfc_of_positive(k, maths.absolute(k, x) * math.sqrt(0.5))
            return x * k.select(x < 0, tail, 1 - tail)
        case "silu":
            return x / (1 + maths.exp(k, -x))
        case "tanh":
            return maths.tanh(k, x)
    return x


def through(
    activation: str | None, change: Tensor, result: Tensor, argument: Callable[[], Tensor]
) -> Tensor:
    """`change` times the activation's slope. Where the result hides it, `argument` is asked for."""
    match activation:
        case "relu":
            return change.masked_fill(result <= 0, 0)
        case "elu":
            return change * argument().clamp(max=0).exp()  # result + 1 would cancel
        case "gelu":
            x = argument()
            density = (-0.5 * x * x).exp() / math.sqrt(2 * math.pi)
            return change * (0.5 * (x * -math.sqrt(0.5)).erfc() + x * density)
        case "silu":
            share = (x := argument()).sigmoid()
            return change * share * (1 + x * (1 - share))
        case "tanh":
            return change * (1 - result * result)
    return change
