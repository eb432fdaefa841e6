"""Whether PyTorch is following a call, which decides the way that it takes."""

from __future__ import annotations

from sys import modules
from typing import Any

from stook.core import intake
from stook.core.operation import Array, NDArray
from stook.random.streams import as_tensors


def is_tracked(x: Any, *others: Any, has_categories: bool) -> bool:
    """Whether the call must be made of operations on tensors. Categories cannot be."""
    if not intake.is_tensor(x):
        return False
    if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
        return x.requires_grad or not has_categories
    return intake.needs_rules(x, *others)


def constants(*arrays: NDArray) -> tuple[Array, ...]:
    """Tensors, if PyTorch is loaded: it cannot compile `torch.func.grad` over a NumPy array."""
    if (tensors := as_tensors(*arrays)) is None:
        return arrays
    # `torch.export.save` fails on an empty tensor from NumPy.
    return tuple(each if each.numel() else each.clone() for each in tensors)
