"""The activations that a product can end with: their kernel code, and their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable

from stook.core.operation import Array, Tensor
from stook.elementwise.functions import exp, where
from stook.elementwise.fusing import fuse
from stook.ir import Builder, Value
from stook.primitives import maths

ACTIVATIONS = ("relu", "elu", "gelu", "silu", "tanh")
NEED_THEIR_ARGUMENT = ("elu", "gelu", "silu")  # the result does not give their slope accurately


def activate(k: Builder, activation: str | None, x: Value) -> Value:
    match activation:
        case "relu":
            return k.max(0, x)  # in this order NaN passes through
        case "elu":
            return maths.elu(k, x)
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
            return _through_relu(change, result)
        case "elu":
            return _through_elu(change, argument())  # result + 1 would cancel
        case "gelu":
            x = argument()
            return _through_gelu(change, x, (x * -math.sqrt(0.5)).erfc())
        case "silu":
            x = argument()
            return _through_silu(change, x, x.sigmoid())
        case "tanh":
            return _through_tanh(change, result)
    return change


@fuse
def _through_relu(change: Array, result: Array) -> Array:
    return where(result <= 0, 0, change)


@fuse
def _through_elu(change: Array, x: Array) -> Array:
    return change * exp(where(x > 0, 0, x))


@fuse
def _through_gelu(change: Array, x: Array, erfc: Array) -> Array:
    return change * (0.5 * erfc + x * exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))


@fuse
def _through_silu(change: Array, x: Array, share: Array) -> Array:
    return change * share * (1 + x * (1 - share))


@fuse
def _through_tanh(change: Array, result: Array) -> Array:
    return change * (1 - result * result)
