"""Turns whatever a caller passes into an exact ndarray or a tensor, copying no array."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stook.core.operation import Array, DType, NDArray, Spelling

_DLPACK_CPU = 1


def is_tensor(array: object) -> bool:
    """Nobody has a tensor unless PyTorch is loaded, so this need not load it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


@functools.cache
def tensor_support() -> ModuleType:
    from stook.core import tensors

    return tensors


@functools.cache
def tensor_calls() -> ModuleType:
    from stook.core import tensor_calls

    return tensor_calls


def as_array(name: str, value: Any) -> Array:
    if type(value) is np.ndarray or is_tensor(value):
        return value
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        raise TypeError(f"{name}: a masked array would lose its mask; pass its .data or .filled()")
    if _is_foreign(value):
        return _read_foreign(name, value)
    if is_symbolic(value):
        return tensor_support().from_symbols(value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name}: an argument is not an array: {error}") from None


def is_symbolic(value: Any) -> bool:
    """Whether `torch.compile` is tracing this call, and does not know `value`."""
    if "stook.core.compiling" not in sys.modules:
        return False
    support = tensor_support()
    return support.counts_read.get(None) is not None and bool(support.is_symbolic(value))


def as_indices(name: str, value: Any) -> Array:
    """As `as_array`, but an empty list holds integers."""
    array = as_array(name, value)
    if type(array) is np.ndarray and not hasattr(value, "dtype"):
        if array.size == 0:
            return array.astype(np.int64)
        if array.dtype.hasobject and all(isinstance(item, int) for item in array.flat):
            raise IndexError(f"{name}: index {max(array.flat, key=abs)} does not fit in 64 bits")
    return array


def as_operands(spelling: Spelling, values: Sequence[Any]) -> list[Array]:
    name, data = spelling.name, spelling.operation.data_operands
    return [(as_array if i < data else as_indices)(name, value) for i, value in enumerate(values)]


def like(name: str, model: Array, array: Array) -> Array:
    """`array` as the same kind of array as `model`."""
    if is_tensor(model) == is_tensor(array):
        return array
    support = tensor_support()
    return support.as_tensor(name, array) if is_tensor(model) else support.as_ndarray(name, array)


def needs_rules(*arrays: Array) -> bool:
    """Whether PyTorch must see a call on `arrays`, to differentiate, batch or trace it."""
    return any(map(is_tensor, arrays)) and tensor_support().needs_rules(arrays)


def read_count(array: Array, position: int, bound: int | None = None) -> int:
    """array[position] as an int. Under vmap it has many values, and `bound` stands in."""
    if is_tensor(array):
        return tensor_support().read_count(array[position], bound)  # type: ignore[no-any-return]
    return int(array[position])


def astype(array: Array, dtype: DType) -> Array:
    return array.to(tensor_support().to_torch(dtype)) if is_tensor(array) else array.astype(dtype)


def copy(array: Array) -> Array:
    return array.clone() if is_tensor(array) else array.copy()


def detached(array: Array) -> Array:
    return array.detach() if is_tensor(array) else array


def dtype_of(name: str, value: Any) -> DType:
    array = value if type(value) is np.ndarray else as_array(name, value)
    dtype: DType = (
        array.dtype if type(array) is np.ndarray else tensor_support().numpy_dtype(name, array)
    )
    return dtype


def way_back(value: Any) -> Callable[[NDArray], Array] | None:
    """How a result returns to the library of `value`, if that is neither NumPy nor PyTorch."""
    if _is_foreign(value) and hasattr(value, "__array_namespace__"):
        convert: Callable[[NDArray], Array] = value.__array_namespace__().asarray
        return convert
    return None


def _is_foreign(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not (isinstance(value, np.ndarray) or is_tensor(value))


def _read_foreign(name: str, value: Any) -> NDArray:
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(f"{name}: a {type(value).__name__} has no memory to read; is JAX tracing?")
    device, _ = value.__dlpack_device__()
    if device != _DLPACK_CPU:
        raise TypeError(f"{name}: this {type(value).__name__} is not in the CPU's memory")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):  # NumPy's DLPack has no bfloat16
        if hasattr(value, "__array__"):
            return np.asarray(value)
        raise
