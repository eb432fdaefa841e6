"""Exchanges memory with other libraries: DLPack for CUDA and for bfloat16, which NumPy's own does
not know, and the CUDA array interface.

To export, we let NumPy make a capsule that keeps the array alive, and then correct its record.
To import, we read the record and keep the capsule unconsumed, so that dropping it frees the array.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from stook.core.arrays import ndarrays, resident
from stook.core.arrays.resident import Resident, Storage
from stook.core.operation import DType, NDArray, View, dtype_named
from stook.ir import Buffer
from stook.runtime.cpu.native import python_function
from stook.runtime.gpu import registry
from stook.runtime.gpu.device import Device, lock
from stook.runtime.gpu.pool import Block

CPU, CUDA, OPENCL, CUDA_MANAGED = 1, 2, 4, 13
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_BFLOAT = 4
_READ_ONLY, _IS_COPIED = 1, 2  # flags
_VERSION = (1, 0)
_LEGACY_STREAM, _UNORDERED = 1, -1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _records(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    """The second is None for a capsule from before DLPack 1.0."""
    name = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule)
    read = python_function(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    if name == b"dltensor":
        return _Tensor.from_address(read(capsule, name)), None
    header = _Versioned.from_address(read(capsule, name))
    return header.tensor, header


def device_code(array: Resident) -> tuple[int, int]:
    kind, _, index = array.device.partition(":")
    return {"cpu": CPU, "cuda": CUDA, "opencl": OPENCL}[kind], int(index or 0)


def export(
    array: Resident, stream: int | None, max_version: tuple[int, int] | None, is_copy: bool
) -> Any:
    """A capsule that shares the memory of an array on the CPU or CUDA."""
    is_bfloat = array.dtype.name == "bfloat16"
    array._storage.check_not_held("__dlpack__")
    stand_in = resident.on_host(array) if array.device == "cpu" else _shared(array, stream or 0)
    stand_in = stand_in.view(np.uint16) if is_bfloat else stand_in
    record, header = _records(capsule := stand_in.__dlpack__(max_version=max_version))
    record.device_type, record.device_id = device_code(array)
    record.code = _BFLOAT if is_bfloat else record.code
    if header is not None and is_copy:
        header.flags |= _IS_COPIED
    return capsule


def export_interface(array: Resident) -> dict[str, Any]:
    """`__cuda_array_interface__`. Some consumers ignore its stream, so we wait for ours first."""
    array._storage.check_not_held("__cuda_array_interface__")
    stand_in = _shared(array, None)
    return {
        "version": 3,
        "shape": array.shape,
        "strides": None if stand_in.flags.c_contiguous else array.strides,
        "typestr": array.dtype.str,
        "descr": array.dtype.descr,
        "data": (stand_in.ctypes.data if array.size else 0, array._storage.is_read_only),
        "stream": None,
    }


def _shared(array: Resident, stream: int | None) -> NDArray:
    """An ndarray with the device's address, ready for work on `stream`, or on any if it is None."""
    storage, device = array._storage, array._storage.device
    assert device is not None
    with lock:
        device.raise_failure()  # the other library would not
        storage.to_device()
        storage.is_shared = True
        storage.written_on_device()
        if stream is None or not registry.is_stream(device, stream):
            if isinstance(storage.owner, Block):
                device.pool.lend(storage.owner, storage.nbytes)
            if stream != _UNORDERED:
                device.wait(everything=True)
    address, layout = storage.memory + array._offset, resident.view_of(0, array)
    return ndarrays.at_address(storage, address, layout, storage.is_read_only)


def import_cuda(name: str, value: Any, index: int, stream: Any = None) -> Any:
    """`value` in place. Its library makes our queue wait for whatever it must.

    That queue is `stream`, if the library has one (CuPy's), on which it also reuses memory.
    """
    device, handle = registry.open_cuda(name, index), 0 if stream is None else stream.ptr
    ours = _LEGACY_STREAM if handle in registry.OUR_STREAMS else handle
    try:
        capsule = value.__dlpack__(stream=ours, max_version=_VERSION)
    except TypeError:  # how a producer says that it is older
        capsule = value.__dlpack__(stream=ours)
    record, header = _records(capsule)
    if header is not None and header.major != _VERSION[0]:
        raise BufferError(f"{name}: an array speaks DLPack {header.major}, and stook only 1")
    shape, dtype = tuple(record.shape[: record.ndim]), _dtype(name, record)
    layout = View.dense(Buffer(0), shape, dtype)
    if record.strides:
        strides = tuple(stride * dtype.itemsize for stride in record.strides[: record.ndim])
        layout = layout._replace(strides=strides)
    address = record.data + record.byte_offset
    array = borrow(name, registry.on_stream(device, handle, stream), address, layout, capsule)
    # An older capsule cannot say, so as in NumPy it is not written. CuPy's arrays are mutable.
    array._storage.is_read_only = bool(header.flags & _READ_ONLY) if header else stream is None
    array._storage.order = "held" if stream is None else "stream"
    return array


def import_interface(name: str, value: Any) -> Any:
    """An object with `__cuda_array_interface__`, in place."""
    given = value.__cuda_array_interface__
    if given.get("mask") is not None:
        raise TypeError(f"{name}: a masked array would lose its mask; fill its null values first")
    dtype, (address, is_read_only) = np.dtype(given["typestr"]), given["data"]
    if dtype.kind == "V" and any(field[0] for field in given.get("descr", ())):
        dtype = np.dtype(given["descr"])
    if dtype.hasobject or not dtype.isnative:
        raise TypeError(f"{name}: an array on a GPU cannot have the dtype {dtype}")
    layout = View.dense(Buffer(0), tuple(map(int, given["shape"])), dtype)
    if given.get("strides") is not None:
        layout = layout._replace(strides=tuple(map(int, given["strides"])))
    index = registry.gpu_holding(name, address) if layout.size else 0
    array = borrow(name, registry.open_cuda(name, index), address, layout, value)
    array._storage.is_read_only = bool(is_read_only)
    is_ordered = given.get("stream") in (None, *registry.OUR_STREAMS)
    array._storage.order = "held" if is_ordered else "waited"
    return array


def borrow(name: str, device: Device, address: int, layout: View, owner: Any) -> Any:
    """An array on memory that `owner` keeps alive."""
    _, shape, strides, dtype = layout
    if layout.size:
        moves = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
        check_aligned(name, math.gcd(address, *moves), dtype.itemsize)
    low, high = layout.span
    storage = Storage(device, high - low, owner, address + low, is_shared=True)
    return resident.new(storage, -low, shape, strides, dtype)


def check_aligned(name: str, address: int, itemsize: int) -> None:
    if address % min(itemsize & -itemsize, 8):
        raise ValueError(f"{name}: an array on a GPU is not aligned to its dtype; copy it")


def _dtype(name: str, record: _Tensor) -> DType:
    if (record.code, record.bits, record.lanes) == (_BFLOAT, 16, 1):
        return dtype_named("bfloat16")
    for kind, code in _CODES.items():
        if (code, 1, 0) == (record.code, record.lanes, record.bits % 8):
            return dtype_named(f"{kind}{record.bits // 8}")
    raise TypeError(f"{name}: DLPack's dtype {record.code} of {record.bits} bits is not supported")
