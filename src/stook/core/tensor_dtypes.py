"""PyTorch's dtypes as NumPy's, which is all that planners know."""

from __future__ import annotations

import numpy as np
import torch

from stook.core.operation import DType

_to_torch: dict[DType, torch.dtype] = {}
_to_numpy: dict[torch.dtype, DType] = {}


def to_numpy(dtype: torch.dtype) -> DType:
    found = _to_numpy.get(dtype)
    if found is None:
        found = _translate(str(dtype).removeprefix("torch."), dtype.itemsize)
        _to_torch[found], _to_numpy[dtype] = dtype, found
    return found


def to_torch(dtype: DType) -> torch.dtype:
    found = _to_torch.get(dtype) or getattr(torch, dtype.name, None)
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
