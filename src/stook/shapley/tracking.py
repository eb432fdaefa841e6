"""Whether PyTorch is following a call, which decides the way that it takes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import modules
from typing import Any, TypeVar, cast

from stook.core import intake
from stook.core.operation import Array, NDArray
from stook.core.public import is_frame_skipped
from stook.random.streams import as_tensors

F = TypeVar("F", bound=Callable[..., Any])


def _is_compiling() -> bool:
    return "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling()


def never_compiled(function: F) -> F:
    """For what runs the user's Python, or computes in NumPy: `torch.compile` breaks its graph."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or ("torch._dynamo" in modules and is_frame_skipped()):
            from stook.core.compiling import outside_graph

            return outside_graph(function, *args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)


def is_tracked(x: Any, *others: Any, has_categories: bool) -> bool:
    """Whether the call must be made of operations on tensors. Categories cannot be."""
    if not intake.is_tensor(x):
        return False
    if _is_compiling():
        return x.requires_grad or not has_categories
    return intake.needs_rules(x, *others)


def constants(*arrays: NDArray) -> tuple[Array, ...]:
    """Tensors, if PyTorch is loaded: it cannot compile `torch.func.grad` over a NumPy array."""
    return as_tensors(*arrays) or arrays
