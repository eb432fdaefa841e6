"""Arrays of other libraries, such as JAX and CuPy: read through DLPack, and given back."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stook.core.arrays import dlpack
from stook.core.operation import Array


def cupy_of(value: Any) -> Any:
    """CuPy, if `value` is one of its arrays."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(value, cupy.ndarray) else None


def is_on_device(value: Any) -> bool:
    return _device(value)[0] != dlpack.CPU


def way_back(value: Any) -> Callable[[Array], Array] | None:
    namespace = cupy_of(value)
    if namespace is None and not hasattr(value, "__array_namespace__"):
        return None
    namespace = namespace or value.__array_namespace__()
    convert: Callable[[Array], Array] = (
        namespace.from_dlpack if is_on_device(value) else namespace.asarray
    )
    return convert


def _device(value: Any) -> tuple[int, int]:
    kind, index = (
        value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (dlpack.CPU, 0)
    )
    return int(kind), index


def read(name: str, value: Any) -> Array:
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(f"{name}: a {type(value).__name__} has no memory to read; is JAX tracing?")
    kind, index = _device(value)
    if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        stream = cupy.cuda.get_current_stream(index).ptr if (cupy := cupy_of(value)) else 0
        return dlpack.import_cuda(name, value, index, stream)
    if kind != dlpack.CPU:
        raise TypeError(
            f"{name}: this {type(value).__name__} is not in the CPU's memory, or CUDA's"
        )
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):  # NumPy's DLPack has no bfloat16
        if hasattr(value, "__array__"):
            return np.asarray(value)
        raise
