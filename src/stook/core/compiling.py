"""How a public function enters a `torch.compile` graph. Imported only while one is traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from stook.core import tensors
from stook.core.public import FUNCTIONS


def record(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The first argument that is more than a number decides what kind of array comes back."""
    data = [value for value in (*args, *kwargs.values()) if not isinstance(value, int | float)]
    if any(isinstance(value, torch.Tensor) for value in (data[:1] if args else data)):
        return _in_graph(name, *args, **kwargs)[0]
    return outside_graph(FUNCTIONS[name], *args, **kwargs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Also returns each size that was read from the data: the compiler must see its origin."""
    counts: list[int] = []
    token = tensors.counts_read.set(counts)
    try:
        return FUNCTIONS[name](*args, **kwargs), *counts
    finally:
        tensors.counts_read.reset(token)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For what the graph cannot hold: NumPy arrays, say, would come back from it as tensors."""
    return function(*args, **kwargs)
