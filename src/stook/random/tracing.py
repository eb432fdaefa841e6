"""How a draw enters a `torch.compile` graph. Imported only while one is traced.

The graph reads the stream's key and counts it up, as it would any tensor that it changes. So every
run draws anew, and draws what the uncompiled code would.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from numpy import ndarray

from stook.core.arguments import as_dtype
from stook.core.operation import Array, Tensor
from stook.random import calls
from stook.random.streams import Stream


def can_record(stream: Stream, model: Array, function: Callable[..., Array], *args: Any) -> bool:
    """Whether the result will be a tensor."""
    keeps_its_kind = function is calls.permuted and not isinstance(args[0], list | tuple | ndarray)
    deciding = args if model is None or keeps_its_kind else (model,)
    return stream.tensors is not None and any(isinstance(a, torch.Tensor) for a in deciding)


def record(stream: Stream, model: Array, function: Callable[..., Array], *args: Any) -> Tensor:
    assert stream.tensors is not None
    (counter, origin), (*others, dtype, first_row) = stream.tensors, args
    key = _take_key(counter)
    dtype = dtype if function is calls.permuted else _dtype_name(dtype)
    return _in_graph(function.__name__, model, key, origin, *others, dtype, first_row)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _take_key(counter: Tensor) -> Tensor:
    with torch._C._DisableFuncTorch():  # `grad` forbids changing a tensor from outside
        key = counter.clone()
        counter.add_(1)
    return key


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _dtype_name(dtype: Any) -> str:
    return as_dtype("Generator", dtype).name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(name: str, *args: Any) -> Tensor:
    return getattr(calls, name)(*args)
