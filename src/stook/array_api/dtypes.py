"""The standard's dtypes, which are NumPy's, and questions about them and about devices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from stook.array import api
from stook.array.array import Array
from stook.core.arguments import as_dtype
from stook.core.arrays.resident import ANY_DEVICE
from stook.core.operation import MAX_RANK, DType
from stook.runtime.gpu.registry import open_device

__all__ = ["__array_namespace_info__", "can_cast", "finfo", "iinfo", "isdtype", "result_type"]

_INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_NAMES = ["bool", *_INTEGERS, "float32", "float64", "complex64", "complex128"]
DTYPES = {name: np.dtype(name) for name in _NAMES}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(name: str, array_or_dtype: Any) -> DType:
    is_array = isinstance(array_or_dtype, Array | np.ndarray)
    return as_dtype(name, array_or_dtype.dtype if is_array else array_or_dtype)


def finfo(type: Array | DType, /) -> FloatInfo:
    """The limits of a floating-point dtype, as Python numbers.

    >>> xp.finfo(xp.float32).eps == 2**-23
    True
    """
    info = np.finfo(_dtype_of("finfo", type))
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo._make([info.bits, *limits, info.dtype])


def iinfo(type: Array | DType, /) -> IntegerInfo:
    """The limits of an integer dtype.

    >>> xp.iinfo(xp.int8).max
    127
    """
    info = np.iinfo(dtype := _dtype_of("iinfo", type))
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def can_cast(from_: Array | DType, to: DType, /) -> bool:
    """Whether promotion can take one dtype to another.

    >>> xp.can_cast(xp.int64, xp.int32)
    False

    Args:
        from_: A dtype, or an array that has it.
        to: The dtype to promote to.
    """
    return np.can_cast(_dtype_of("can_cast", from_), to)


def isdtype(dtype: DType, kind: Any) -> bool:
    """Whether a dtype is of some kind.

    >>> xp.isdtype(xp.uint8, "integral")
    True

    Args:
        dtype: The dtype to test.
        kind: A dtype, a name such as "integral" or "real floating", or a tuple of those.
    """
    return bool(np.isdtype(dtype, kind))


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that the arguments are promoted to together.

    >>> xp.result_type(xp.int8, xp.uint8)
    dtype('int16')

    Args:
        *arrays_and_dtypes: Arrays, dtypes and Python numbers.
    """
    given = [each.dtype if isinstance(each, Array) else each for each in arrays_and_dtypes]
    return np.result_type(*given)


def has_float64(device: str | None) -> bool:
    opened = None if device is None else open_device("array_api", device)
    return opened is None or opened.driver.properties.has_float64


def default_dtype(kind: str, device: str | None) -> DType:
    """For one of NumPy's letters. Floats have 64 bits on any device that has those."""
    if kind in "fc" and not has_float64(device):
        return DTYPES["float32" if kind == "f" else "complex64"]
    return DTYPES[{"b": "bool", "f": "float64", "c": "complex128"}.get(kind, "int64")]


class Info:
    """What `__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        """Which optional parts of the standard there are, and the most axes."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        """The CPU, until the array meets one on another device."""
        return ANY_DEVICE

    def devices(self) -> list[str]:
        """The names of the devices that work here."""
        return api.devices()

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """The dtype that each kind of number gets on `device`."""
        kinds = {"real floating": "f", "complex floating": "c", "integral": "i", "indexing": "i"}
        return {name: default_dtype(kind, device) for name, kind in kinds.items()}

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """The dtypes that `device` has, of a `kind` as in `isdtype`."""
        lacking = () if has_float64(device) else ("float64", "complex128")
        return {
            name: dtype
            for name, dtype in DTYPES.items()
            if name not in lacking and (kind is None or isdtype(dtype, kind))
        }


def __array_namespace_info__() -> Info:
    """The standard's inspection object: devices, their dtypes, and optional capabilities.

    >>> xp.__array_namespace_info__().capabilities()["boolean indexing"]
    True
    """
    return Info()
