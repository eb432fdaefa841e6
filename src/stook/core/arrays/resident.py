"""An array that lives on a device, as the core sees it. `stook.Array` adds the operators."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stook.core.arrays import ndarrays
from stook.core.arrays.storage import Storage
from stook.core.operation import DType, NDArray, Shape, View
from stook.ir import Buffer
from stook.runtime.gpu.device import Device, lock
from stook.runtime.gpu.kernels import no_float64


class Resident:
    """Elements of a storage, `_offset` bytes in. Strides are in bytes."""

    __slots__ = ("__weakref__", "_dtype", "_ndarray", "_offset", "_shape", "_storage", "_strides")
    _storage: Storage
    _offset: int
    _shape: Shape
    _strides: Shape
    _dtype: DType
    _ndarray: NDArray | None  # on the CPU, once it has been asked for

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def strides(self) -> Shape:
        """In bytes, as NumPy's are."""
        return self._strides

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def device(self) -> str:
        device = self._storage.device
        return "cpu" if device is None else device.name


@functools.cache
def _array_class() -> Any:
    """By name, since it stands on the families, and is loaded only when it is needed."""
    return sys.modules["stook"].Array


def new(storage: Storage, offset: int, shape: Shape, strides: Shape, dtype: DType) -> Any:
    array = object.__new__(_array_class())
    array._storage, array._offset, array._ndarray = storage, offset, None
    array._shape, array._strides, array._dtype = shape, strides, dtype
    return array


def view_of(slot: int, array: Resident) -> View:
    return View(Buffer(slot), array._shape, array._strides, array._dtype)


def covers_storage(array: Resident) -> bool:
    """Views never repeat an element, so their size tells."""
    storage = array._storage
    return array.size * array._dtype.itemsize == storage.nbytes and not storage.is_shared


def on_cpu(array: NDArray) -> Any:
    """Shares its memory."""
    resident = new(Storage.on_cpu(array), 0, array.shape, array.strides, array.dtype)
    resident._ndarray = array
    return resident


def check_storable(
    name: str, device: Device, what: Callable[[], str], size: int, dtype: DType
) -> None:
    if dtype.char in "dD" and not device.driver.properties.has_float64:
        raise no_float64(name, device.name)
    device.pool.check_fits(name, what, size)


def allocator(
    device: Device, nbytes: int, shape: Shape, strides: Shape, dtype: DType
) -> Callable[[], Any]:
    lease = device.pool.lessor(nbytes)

    def allocate() -> Any:
        with lock:
            device.check()
            block = lease()
        return new(Storage(device, nbytes, block, block.memory), 0, shape, strides, dtype)

    return allocate


def bound_for(name: str, device: Device, array: NDArray) -> Any:
    """`array` as the host's copy of a new device array, to be uploaded at its first use.

    Its order of axes in memory is kept. Its memory is shared where that needs no copy.
    """
    layout = ndarrays.view(name, 0, array)
    dtype = array.dtype.newbyteorder("=") if array.dtype.names is None else array.dtype
    order = layout.order
    layout = View.dense(layout.buffer, array.shape, dtype, order)
    check_storable(name, device, lambda: f"an array of shape {array.shape}", layout.nbytes, dtype)
    resident = allocator(device, layout.nbytes, *layout[1:])()
    dense = np.ascontiguousarray(array.transpose(order), dtype)
    as_bytes = View.dense(layout.buffer, (layout.nbytes,), np.dtype(np.uint8))
    resident._storage.mirror = ndarrays.reinterpret(dense, 0, as_bytes)
    resident._storage.state = "host"
    return resident


def on_host(array: Resident, keeps_content: bool = True) -> NDArray:
    """A view of the host's copy. Whoever writes to it must tell the storage."""
    if array._ndarray is not None:
        return array._ndarray
    storage = array._storage
    with lock:
        mirror = storage.to_host(keeps_content)
    view = ndarrays.reinterpret(mirror, array._offset, view_of(0, array))
    if storage.device is None:
        array._ndarray = view
    return view
