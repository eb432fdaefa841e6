"""PyTorch's dtypes as NumPy's, which is all that planners know."""

from __future__ import annotations

import functools

import numpy as np
import torch

from stook.core.operation import DType

_met: dict[DType, torch.dtype] = {}


@functools.cache
def to_numpy(dtype: torch.dtype | DType) -> DType:
    if isinstance(dtype, np.dtype):
        return dtype
    found = _translate(str(dtype).removeprefix("torch."), dtype.itemsize)
    _met[found] = dtype
    return found


@functools.cache
def to_torch(dtype: DType) -> torch.dtype:
    found = _met.get(dtype) or getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"PyTorch has no dtype like {dtype}")
    return found


def _translate(name: str, itemsize: int) -> DType:
    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    if hasattr(ml_dtypes, name) and np.dtype(getattr(ml_dtypes, name)).itemsize == itemsize:
        return np.dtype(name)
    return np.dtype([(name, f"V{itemsize}")])  # opaque: it can be moved, and nothing more
