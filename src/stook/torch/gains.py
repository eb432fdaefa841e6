"""What taking over a call would save, judged from its arguments as cheaply as Python can.

The unit is what we save on one element of `index_add`: about a tenth of a nanosecond.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stook.core.operation import Tensor

# Between a model's kernels the caches are cold, and our way through Python takes this long.
WORTHWHILE = 1 << 20
_INDEX = 7  # an index takes as long as this many elements
_SERIAL, _ATOMIC = 8, 32  # how much slower PyTorch's general loops are than its `index_add`
# PyTorch sorts the indices before it adds up rows of this width, at this cost for each.
_SORTED_WIDTH, _SORTING = 16, 256


def of_slices(x: Tensor, dim: int, index: Tensor, *rest: Any, **named: Any) -> int:
    if not (-x.ndim <= dim < x.ndim and (length := x.size(dim))):
        return 0
    return int(index.numel() * (x.numel() // length + _INDEX))


def of_selecting(x: Tensor, dim: int, index: Tensor) -> int:
    return of_slices(x, dim, index) // 2  # both sides copy at the speed of the cache


def of_elements(x: Tensor, dim: int, index: Tensor, *rest: Any, **named: Any) -> int:
    return int(index.numel() * (1 if 0 in index.stride() else 1 + _INDEX))


def of_gathering(x: Tensor, dim: int, index: Tensor, **named: Any) -> int:
    count: int = index.numel()
    return count // 2 if 0 in index.stride() else count * (1 + _INDEX)


def of_adding_slices(x: Tensor, dim: int, index: Tensor, *rest: Any, **named: Any) -> int:
    is_sorted = dim == 0 and x.ndim > 1 and x.stride(0) >= _SORTED_WIDTH
    return of_slices(x, dim, index) + is_sorted * _SORTING * int(index.numel())


def of_adding_elements(x: Tensor, dim: int, index: Tensor, *rest: Any, **named: Any) -> int:
    is_sorted = dim == 0 and index.stride()[1:] == (0,) and index.size(1) >= _SORTED_WIDTH
    return of_elements(x, dim, index) + (_SORTING * index.size(0) if is_sorted else 0)


def of_copying(*arguments: Any) -> int:
    return _SERIAL * of_slices(*arguments)


def of_setting(*arguments: Any) -> int:
    return _SERIAL * of_elements(*arguments)


def of_taking(x: Tensor, index: Tensor) -> int:
    return of_elements(x, 0, index)


def of_embedding(gradient: Tensor, ids: Tensor, words: int, *rest: Any) -> int:
    return int(_SERIAL * (gradient.numel() + _INDEX * ids.numel()) + words)


def of_key(
    x: Tensor, key: Sequence[Tensor | None], values: Any = None, adds: bool = False, *rest: Any
) -> int:
    """A mask is taken to be all true."""
    row, count, axis = x.numel(), 0, 0
    for array in key:
        span = array.ndim if array is not None and array.dtype is torch.bool else 1
        if array is not None:
            row //= x.shape[axis : axis + span].numel() or 1
            count = max(count, array.numel())
        axis += span
    return int(count * (row + _INDEX) * (_ATOMIC if adds else _SERIAL))
