"""Arrays of other libraries, such as JAX, CuPy and Numba: read in place, and given back."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stook.core.arrays import dlpack
from stook.core.operation import Array

_STANDARD = ("__array_namespace__", "__dlpack__")


def cupy_of(value: Any) -> Any:
    """CuPy, if `value` is one of its arrays."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(value, cupy.ndarray) else None


def is_on_device(value: Any) -> bool:
    return not hasattr(value, "__dlpack__") or _device(value)[0] != dlpack.CPU


def way_back(value: Any) -> Callable[[Array], Array] | None:
    namespace = cupy_of(value)
    if namespace is None and not all(hasattr(value, name) for name in _STANDARD):
        return None
    namespace = namespace or value.__array_namespace__()
    convert: Callable[[Array], Array] = (
        namespace.from_dlpack if is_on_device(value) else namespace.asarray
    )
    return convert


def _device(value: Any) -> tuple[int, int]:
    if not hasattr(value, "__dlpack_device__"):
        return dlpack.CPU, 0
    kind, index = value.__dlpack_device__()
    return int(kind), index


def without_dlpack(name: str, library: str, value: Any) -> Any:
    """For Arrow's arrays, of which DLPack takes only plain numbers, and SciPy's sparse ones."""
    if library.startswith("scipy"):
        raise TypeError(
            f"{name}: a SciPy {type(value).__name__} is sparse, but this takes dense arrays; "
            "pass its .toarray(), index it with SciPy, or see stook.sparse.from_scipy"
        )
    if not hasattr(value, "null_count"):
        return value
    if value.null_count:
        raise ValueError(
            f"{name}: {value.null_count} of this Arrow array's values are null; "
            "use its .fill_null(...) or .drop_null() first"
        )
    array = np.asarray(value)  # it copies only what NumPy lays out otherwise, such as booleans
    if array.dtype.hasobject:
        raise TypeError(
            f"{name}: Arrow's {value.type} has no fixed-size dtype in NumPy; for labels, pass "
            "pyarrow.array(labels).dictionary_encode().indices, and for text, "
            "np.array(text.to_pylist())"
        )
    return array


def read(name: str, value: Any) -> Array:
    if not hasattr(value, "__dlpack__"):
        return dlpack.import_interface(name, value)
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(f"{name}: a {type(value).__name__} has no memory to read; is JAX tracing?")
    kind, index = _device(value)
    if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        stream = cupy.cuda.get_current_stream(index) if (cupy := cupy_of(value)) else None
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
